"""Finds the steps that were marked by the user, by a trainer or engine, or by the optimizer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, group_ordinals, lower_median, split_by
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.builder.capture import INFERRED_STEP_CATEGORY
from steplens.readers.steps.loop import CallSequence, LoopActivity, common_prefix_length
from steplens.store.columns import Text
from steplens.store.schema import FRAMES, KERNELS, NAMED_SPANS, Events, Kind, StepSource
from steplens.taxonomy import steps as names
from steplens.taxonomy.steps import Signal

_MAX_OPTIMIZERS = 8
# A step has all its work if it has this share of the usual calls.
MIN_COMPLETE_SHARE = 0.9
_MAX_OPENING_CALLS = 32
# A marker with nothing in it may still have this many events, of the profiler and of Python.
_MAX_EMPTY_MARKER_EVENTS = 100


@dataclass(frozen=True)
class Markers:
    """One series of markers, as sorted and disjoint intervals of host time."""

    source: StepSource
    name: list[str | None]
    start: Ints
    end: Ints
    cut: Flags
    """Whether the capture began or ended in the middle of each."""
    closes: bool = False
    """Whether each marker ends its step, so that the time between two belongs to the later one."""

    @classmethod
    def unnamed(cls, source: StepSource, start: Ints, end: Ints) -> Self:
        return cls(source, [None] * len(start), start, end, np.zeros(len(start), bool))

    @classmethod
    def of_rows(cls, source: StepSource, events: Events, rows: Ints) -> Self:
        rows, start, end = outermost(events, rows)
        return cls(source, events.name.take(rows).tolist(), start, end, np.zeros(len(rows), bool))

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints) -> Self:
        name = [self.name[row] for row in rows.tolist()]
        return replace(
            self, name=name, start=self.start[rows], end=self.end[rows], cut=self.cut[rows]
        )

    def within(self, start: int, end: int) -> Self:
        return self.take(np.flatnonzero((self.start >= start) & (self.end <= end)))

    @property
    def numbers(self) -> Ints:
        """The number in each name, or `NONE`. Only a user's markers number their steps."""
        if self.source != StepSource.MARKER:
            return np.full(len(self), NONE)
        matches = ([*names.STEP_NUMBER.finditer(name or "")] for name in self.name)
        return np.array([int(hits[-1]["number"]) if hits else NONE for hits in matches], np.int64)


MarkerFinder = Callable[[int, int], Markers | None]
"""Finds markers between two times."""


def outermost(events: Events, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """Sorts spans by time, drops nested ones and clips overlaps. Returns rows, starts and ends.

    Threads that each drive a device write their markers side by side. Then only one thread's are
    used.
    """
    rows = rows[np.lexsort((-events.duration_ns[rows], events.start_ns[rows]))]
    start, end = events.spans(rows)
    track = events.track[rows]
    is_beside = (start[1:] < end[:-1]) & (track[1:] != track[:-1])
    if 4 * np.count_nonzero(is_beside) > len(rows):
        return outermost(events, rows[track == np.bincount(track).argmax()])
    kept = np.append(True, end[1:] > np.maximum.accumulate(end)[:-1])[: len(rows)]
    rows = rows[kept]
    start = start[kept]
    end = end[kept]
    end[:-1] = np.minimum(end[:-1], start[1:])
    return rows, start, end


def marker_finders(loop: LoopActivity, chosen: Markers | None) -> Iterator[MarkerFinder]:
    """Yields a finder for each series of markers, in order of preference.

    `chosen` overrides all others. Among series of equal rank, the one that covers most time is
    first.
    """
    events = loop.events
    if chosen:
        yield _opening_finder(loop, chosen)
        return
    stated = events.of_kind(Kind.STEP)
    step_like = _rows_matching(events, names.STEP_RANGE.fullmatch, *NAMED_SPANS)
    user_series = group_by_series(events, np.append(stated, step_like))
    for markers in _sort_by_coverage(events, [(StepSource.MARKER, rows) for rows in user_series]):
        yield _opening_finder(loop, markers)
    by_library = _library_markers(events, names.ENGINE_RANGES, names.TRAINER_RANGES, NAMED_SPANS)
    if not by_library:
        called = _library_markers(events, names.ENGINE_FRAMES, names.TRAINER_FRAMES, FRAMES)
        by_library = [_drop_idle_markers(loop, markers) for markers in called]
    for markers in by_library:
        yield _opening_finder(loop, markers)
    if iterations := loop.sampled_iterations:
        markers = Markers.unnamed(StepSource.REPETITION, iterations.start, iterations.end)
        yield replace(markers, cut=iterations.cut).within
    if passes := loop.generation:
        # In reinforcement learning, the optimizer closes only the training between these.
        yield Markers.unnamed(StepSource.REPETITION, passes.start, passes.end).within
    for pattern in names.OPTIMIZER_RANGES:
        rows = _rows_matching(events, pattern.match, Kind.ANNOTATION, Kind.SPAN)
        # An optimizer that runs in backward's hooks steps once per parameter.
        in_hook = events.name.take(events.parent[rows]).where(names.runs_gradient_hooks)
        rows = rows[~(events.has_parent_of(rows, Kind.OP) & in_hook)]
        if len(rows):
            yield _closing_finder(loop, Markers.of_rows(StepSource.OPTIMIZER, events, rows))
    rows = events.of_kind(Kind.PROFILER)
    if len(rows := rows[events.category.take(rows).is_in(INFERRED_STEP_CATEGORY)]):
        inferred = Markers.unnamed(StepSource.REPETITION, *outermost(events, rows)[1:])
        inferred.cut[-1] = True
        yield inferred.within


def _library_markers(
    events: Events,
    engines: Sequence[re.Pattern[str]],
    trainers: Sequence[re.Pattern[str]],
    kinds: Sequence[Kind],
) -> list[Markers]:
    known = [(StepSource.SERVING, pattern) for pattern in engines]
    known += [(StepSource.TRAINER, pattern) for pattern in trainers]
    any_pattern = re.compile("|".join(pattern.pattern for _, pattern in known))
    rows = _rows_matching(events, any_pattern.match, *kinds)
    rows = drop_draft_passes(events, rows)
    candidates = [(source, events.with_name(rows, pattern.match)) for source, pattern in known]
    return _sort_by_coverage(events, _drop_hand_overs(events, candidates))


def _drop_hand_overs(
    events: Events, candidates: list[tuple[StepSource, Ints]]
) -> list[tuple[StepSource, Ints]]:
    """Drops an engine's series on other threads than its longest: they only queue the batches."""
    serving = [rows for source, rows in candidates if source == StepSource.SERVING and len(rows)]
    if len(serving) < 2:
        return candidates
    threads = events.track[max(serving, key=lambda rows: int(events.duration_ns[rows].sum()))]
    return [
        (source, rows)
        for source, rows in candidates
        if source != StepSource.SERVING or np.isin(events.track[rows], threads).any()
    ]


def drop_draft_passes(events: Events, rows: Ints) -> Ints:
    """Drops the ranges of a draft model that SGLang named like those of the target.

    Only the draft decodes, and it repeats each prefill. Each thread's `rows` must be in order.
    """
    if not len(events.with_name(rows, names.VERIFY_RANGE.match)):
        return rows
    extends = events.with_name(rows, names.EXTEND_RANGE.match)
    repeats = extends[group_ordinals(events.name.codes[extends]) % 2 == 1]
    repeats = repeats[np.isin(repeats, extends[1:][np.diff(events.name.codes[extends]) == 0])]
    is_draft = events.name.take(rows).where(names.DRAFT_DECODE_RANGE.match)
    return rows[~is_draft & ~np.isin(rows, repeats)]


def _drop_idle_markers(loop: LoopActivity, markers: Markers) -> Markers:
    """Drops markers with no calls: an engine's functions also run when there is nothing to do."""
    calls = loop.of_rows(loop.program_calls) if len(loop.program_calls) else loop.calls
    return markers.take(np.flatnonzero(calls.count(markers.start, markers.end)))


def find_chosen_markers(loop: LoopActivity, pattern: re.Pattern[str]) -> Markers | None:
    """Finds a user's pattern among ranges and ops, or else Python functions, or else kernels."""
    events = loop.events
    for kinds in ((Kind.STEP, *NAMED_SPANS), FRAMES, KERNELS):
        if len(rows := _rows_matching(events, pattern.search, *kinds)):
            if kinds != KERNELS:
                return Markers.of_rows(StepSource.MARKER, events, rows)
            origin = events.origin_of(rows)
            rows = origin[origin >= 0] if (origin >= 0).any() else rows
            return Markers.unnamed(StepSource.MARKER, *outermost(events, rows)[1:])
    return None


def group_by_series(events: Events, rows: Ints) -> list[Ints]:
    """Groups rows by their name, ignoring serial numbers."""
    return split_by(rows, events.name.take(rows).map_text(names.series_name).codes)


def _rows_matching(events: Events, test: Callable[[str], object], *kinds: Kind) -> Ints:
    """The rows of these kinds whose name passes `test`. Usually none does, so names go first."""
    is_wanted = np.array([*(bool(test(name)) for name in events.name.values), False])
    if not is_wanted.any():
        return np.empty(0, np.int64)
    rows = events.of_kind(*kinds)
    return rows.compress(is_wanted.take(events.name.codes.take(rows)))


def _sort_by_coverage(
    events: Events, candidates: Iterable[tuple[StepSource, Ints]]
) -> list[Markers]:
    series = [Markers.of_rows(source, events, rows) for source, rows in candidates if len(rows)]
    return sorted(series, key=lambda markers: -int((markers.end - markers.start).sum()))


def _opening_finder(loop: LoopActivity, series: Markers) -> MarkerFinder:
    def find(start: int, end: int) -> Markers | None:
        markers = series.within(start, end)
        if len(markers) == 1 and _is_empty_stub(loop, markers):
            return None
        if len(markers) < 2:
            return markers
        if _markers_close_steps(loop, markers, start, end):
            return _closing_finder(loop, markers)(start, end)
        return replace(markers, cut=_cut_markers(loop, markers))

    return find


def _is_empty_stub(loop: LoopActivity, marker: Markers) -> bool:
    """Whether the marker follows all the work, as one final call of `prof.step()` leaves it."""
    return len(loop.calls) > 0 and bool(loop.calls.end.max() <= marker.start[0])


def _markers_close_steps(loop: LoopActivity, markers: Markers, start: int, end: int) -> bool:
    """Whether the work precedes each marker, as when a range `step` holds only the optimizer."""
    gaps = markers.start[1:] - markers.end[:-1]
    periods = np.diff(markers.end)
    if markers.source != StepSource.MARKER or 20 * np.median(gaps) < np.median(periods):
        return False
    inside = np.median(loop.calls.count(markers.start, markers.end))
    before, *between, after = loop.calls.count(
        np.append(start, markers.end), np.append(markers.start, end)
    )
    typical = np.median(between)
    return bool(typical > inside and before >= MIN_COMPLETE_SHARE * typical and 2 * after < typical)


def _cut_markers(loop: LoopActivity, markers: Markers) -> Flags:
    """Marks the first or last marker if starting or stopping the profiler has cut it short."""
    cut = np.zeros(len(markers), bool)
    before, last = loop.events_between(markers.start[-2:], markers.end[-2:])
    is_full = last > max(MIN_COMPLETE_SHARE * before, _MAX_EMPTY_MARKER_EVENTS)
    if is_full and (loop.has_launches or not len(loop.work)):
        return cut
    length = markers.end - markers.start
    calls = loop.calls.count(markers.start, markers.end)
    is_short = not calls[-1] or length[-1] < np.median(length[:-1])
    is_last = not len(loop.calls) or loop.calls.start[-1] < markers.end[-1]
    if markers.source == StepSource.MARKER and is_short and is_last:
        cut[-1] = 2 * calls[-1] < calls[:-1].min()
    # A device that marks its own steps marks the parts of them that the capture holds.
    if len(loop.work) and not loop.has_launches and len(markers) > 2:
        min_calls = MIN_COMPLETE_SHARE * calls[1:-1].min()
        cut[0] = calls[0] < min_calls and loop.calls.start[0] >= markers.start[0]
        cut[-1] |= calls[-1] < min_calls and is_last
    return cut


def _closing_finder(loop: LoopActivity, series: Markers) -> MarkerFinder:
    def find(start: int, end: int) -> Markers | None:
        if not len(markers := series.within(start, end)):
            return None
        first = min(max(start, _first_host_time(loop)), int(markers.start[0]))
        if markers.source == StepSource.OPTIMIZER:
            markers = _last_of_each_step(loop, markers, first)
            markers = replace(markers, name=[None] * len(markers))
        markers = replace(markers, start=np.append(first, markers.end[:-1]), closes=True)
        if len(markers) > 1:
            calls = loop.calls.count(markers.start, markers.end)
            markers.cut[0] = calls[0] < MIN_COMPLETE_SHARE * calls[1:].min()
            _trim_long_steps(loop, markers, calls)
        return markers

    return find


def _first_host_time(loop: LoopActivity) -> int:
    if not loop.is_older.any():
        return loop.bounds[0]
    is_on_host = (loop.tracks.device.codes < 0).take(loop.events.track)
    return max(loop.bounds[0], int(loop.events.start_ns[is_on_host].min()))


def _last_of_each_step(loop: LoopActivity, markers: Markers, first: int) -> Markers:
    """Keeps each step's last optimizer range. Optimizers may take turns, or step once per group."""
    calls = loop.calls
    backward = calls.take(loop.signals_of(calls.token) & Signal.BACKWARD > 0)
    if len(backward):
        leading = backward.count(np.append(first, markers.end[:-1]), markers.end)
        if leading[1:].any() or (leading[0] and len(markers) > 1):
            markers = markers.take(np.flatnonzero(np.append(leading[1:] > 0, True)))
        calls = backward
    leading = calls.count(markers.end[:-1], markers.end[1:])
    name = Text.of(markers.name).codes
    periods = range(1, _MAX_OPTIMIZERS + 1)
    by_name = [p for p in periods if 2 * p <= len(name) and np.array_equal(name[p:], name[:-p])]
    by_name = by_name or [len(name) if len(set(name)) == len(name) else 1]
    by_work = (
        p for p in by_name if len(leading) > p and np.allclose(leading[p:], leading[:-p], rtol=0.1)
    )
    period = next(by_work, by_name[0])
    return markers.take(np.arange((len(markers) - 1) % period, len(markers), period))


def _trim_long_steps(loop: LoopActivity, markers: Markers, calls: Ints) -> None:
    """Starts a long step where its typical work does, after set-up, evaluation or saving."""
    length = np.diff(loop.drain_time(np.append(markers.start[0], markers.end)))
    typical_ns = lower_median(length[1:])
    peers = 1 + np.flatnonzero(calls[1:] == lower_median(calls[1:]))
    typical = peers[np.argsort(length[peers], kind="stable")[(len(peers) - 1) // 2]]
    reference = loop.calls.between(markers.start[typical], markers.end[typical])
    if not len(reference):
        return
    lead_ns = int(reference.start[0] - markers.start[typical])
    for at in np.flatnonzero(length > 2 * typical_ns).tolist():
        step_calls = loop.calls.between(markers.start[at], markers.end[at])
        if (first := _find_step_start(step_calls, reference)) is not None:
            first += _count_trailing_calls(loop, step_calls.take(slice(first, None)), typical_ns)
            earlier = int(step_calls.end[:first].max(initial=markers.start[at]))
            first_call = int(step_calls.start[first])
            start = min(max(first_call - lead_ns, earlier), first_call)
            if start - markers.start[at] > typical_ns:
                markers.start[at] = start


def _count_trailing_calls(loop: LoopActivity, calls: CallSequence, step_ns: int) -> int:
    """How many calls still belong to the previous step, if a long break follows the first few."""
    few = calls.take(slice(max(len(calls) // 10, 1) + 1))
    has_begun = np.logical_or.accumulate(loop.signals_of(few.token) & Signal.INPUT > 0)[:-1]
    breaks = np.flatnonzero((few.start[1:] - loop.drain_time(few.end[:-1]) > step_ns) & ~has_begun)
    return int(breaks[-1]) + 1 if len(breaks) else 0


def _find_step_start(calls: CallSequence, reference: CallSequence) -> int | None:
    """The position at which `calls` begin like the `reference` step, with a step's worth left.

    A step's very first calls may be the logging of the previous one, so the search skips some.
    """
    skipped = len(reference) // 10
    opening = reference.token[skipped:][: min(_MAX_OPENING_CALLS, max(len(reference) // 4, 1))]
    left = len(reference) - skipped
    places = np.arange(max(len(calls) - max(int(MIN_COMPLETE_SHARE * left), len(opening)) + 1, 0))
    for offset, token in enumerate(opening.tolist()):
        places = places[calls.token[places + offset] == token]
    if not len(places):
        return None
    place = int(places[np.abs(len(calls) - places - left).argmin()])
    return place - common_prefix_length(calls.token[:place][::-1], reference.token[:skipped][::-1])
