"""Steps that someone marked: the user, a trainer or engine, or the optimizer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, lower_median, split_by
from steplens.readers.builder.capture import INFERRED_STEP_CATEGORY
from steplens.readers.steps.cycles import common_length
from steplens.readers.steps.loop import Calls, Loop
from steplens.store.columns import Text
from steplens.store.schema import FRAMES, KERNELS, NAMED_SPANS, Events, Kind, StepSource
from steplens.taxonomy import steps as names
from steplens.taxonomy.steps import Sign

_MAX_OPTIMIZERS = 8
# A step has all its work if it has this share of the usual calls.
WHOLE = 0.9
_OPENING_CALLS = 32
# A marker with nothing in it may still have this many events, of the profiler and of Python.
_FEW_EVENTS = 100


@dataclass(frozen=True)
class Markers:
    """One series of markers, as sorted and disjoint stretches of host time."""

    source: StepSource
    name: list[str | None]
    start: Ints
    end: Ints
    cut: Flags
    """The capture began or ended in the middle of it."""
    closes: bool = False
    """Each ends its step, so what lies between two belongs to the later one."""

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
        """The number in each name, or none. Only a user's markers count steps."""
        if self.source != StepSource.MARKER:
            return np.full(len(self), NONE)
        found = ([*names.STEP_NUMBER.finditer(name or "")] for name in self.name)
        return np.array([int(each[-1]["number"]) if each else NONE for each in found], np.int64)


Finder = Callable[[int, int], Markers | None]
"""Finds markers between two times."""


def outermost(events: Events, rows: Ints) -> tuple[Ints, Ints, Ints]:
    """In order of time, without those inside another, and each ending by the next one's start.

    Threads that each drive a device write their markers side by side. Then one thread's count.
    """
    rows = rows[np.lexsort((-events.duration_ns[rows], events.start_ns[rows]))]
    start, end = events.spans(rows)
    track = events.track[rows]
    is_beside = (start[1:] < end[:-1]) & (track[1:] != track[:-1])
    if 4 * np.count_nonzero(is_beside) > len(rows):
        return outermost(events, rows[track == np.bincount(track).argmax()])
    kept = np.append(True, end[1:] > np.maximum.accumulate(end)[:-1])[: len(rows)]
    rows, start, end = rows[kept], start[kept], end[kept]
    end[:-1] = np.minimum(end[:-1], start[1:])
    return rows, start, end


def named_finders(loop: Loop, step_marker: re.Pattern[str] | None) -> Iterator[Finder]:
    """The best first. Of one standing, the series that covers the most time is the outer one."""
    events = loop.events
    if step_marker and (chosen := chosen_markers(loop, step_marker)):
        yield _opening(loop, chosen)
        return
    stated = events.of_kind(Kind.STEP)
    step_like = _matching(events, names.STEP_RANGE.fullmatch, *NAMED_SPANS)
    own = series_among(events, np.append(stated, step_like))
    for markers in _outer_first(events, [(StepSource.MARKER, rows) for rows in own]):
        yield _opening(loop, markers)
    written = _written(events, names.ENGINE_RANGES, names.TRAINER_RANGES, NAMED_SPANS)
    if not written:
        called = _written(events, names.ENGINE_FRAMES, names.TRAINER_FRAMES, FRAMES)
        written = [_with_work(loop, markers) for markers in called]
    for markers in written:
        yield _opening(loop, markers)
    for pattern in names.OPTIMIZER_RANGES:
        rows = _matching(events, pattern.match, Kind.ANNOTATION, Kind.SPAN)
        # An optimizer that runs in backward's hooks steps once per parameter.
        in_hook = events.name.take(events.parent[rows]).where(names.runs_gradient_hooks)
        rows = rows[~(events.has_parent_of(rows, Kind.OP) & in_hook)]
        if len(rows):
            yield _closing(loop, Markers.of_rows(StepSource.OPTIMIZER, events, rows))
    rows = events.of_kind(Kind.PROFILER)
    if len(rows := rows[events.category.take(rows).where(INFERRED_STEP_CATEGORY.__eq__)]):
        inferred = Markers.unnamed(StepSource.REPETITION, *outermost(events, rows)[1:])
        inferred.cut[-1] = True
        yield inferred.within


def _written(
    events: Events,
    engines: Sequence[re.Pattern[str]],
    trainers: Sequence[re.Pattern[str]],
    kinds: Sequence[Kind],
) -> list[Markers]:
    known = [(StepSource.SERVING, pattern) for pattern in engines]
    known += [(StepSource.TRAINER, pattern) for pattern in trainers]
    either = re.compile("|".join(pattern.pattern for _, pattern in known))
    rows = _matching(events, either.match, *kinds)
    own = events.name.take(rows)
    return _outer_first(events, [(source, rows[own.where(p.match)]) for source, p in known])


def _with_work(loop: Loop, markers: Markers) -> Markers:
    """An engine's functions also run when there is nothing to do."""
    calls = loop.of_rows(loop.program_calls) if len(loop.program_calls) else loop.calls
    return markers.take(np.flatnonzero(calls.count(markers.start, markers.end)))


def chosen_markers(loop: Loop, pattern: re.Pattern[str]) -> Markers | None:
    """Ranges or ops with the pattern in their name; else Python functions; else kernels."""
    events = loop.events
    for kinds in ((Kind.STEP, *NAMED_SPANS), FRAMES, KERNELS):
        if len(rows := _matching(events, pattern.search, *kinds)):
            if kinds != KERNELS:
                return Markers.of_rows(StepSource.MARKER, events, rows)
            origin = events.origin_of(rows)
            rows = origin[origin >= 0] if (origin >= 0).any() else rows
            return Markers.unnamed(StepSource.MARKER, *outermost(events, rows)[1:])
    return None


def series_among(events: Events, rows: Ints) -> list[Ints]:
    """The rows of each name, with serial numbers left aside."""
    return split_by(rows, events.name.take(rows).relabelled(names.series_of).codes)


def _matching(events: Events, test: Callable[[str], object], *kinds: Kind) -> Ints:
    """Tries the names first, since nearly always none matches and no row need be looked at."""
    is_wanted = np.array([*(bool(test(name)) for name in events.name.values), False])
    if not is_wanted.any():
        return np.empty(0, np.int64)
    rows = events.of_kind(*kinds)
    return rows.compress(is_wanted.take(events.name.codes.take(rows)))


def _outer_first(events: Events, found: Iterable[tuple[StepSource, Ints]]) -> list[Markers]:
    series = [Markers.of_rows(source, events, rows) for source, rows in found if len(rows)]
    return sorted(series, key=lambda markers: -int((markers.end - markers.start).sum()))


def _opening(loop: Loop, series: Markers) -> Finder:
    def find(start: int, end: int) -> Markers | None:
        markers = series.within(start, end)
        if len(markers) == 1 and _is_empty_stub(loop, markers):
            return None
        if len(markers) < 2:
            return markers
        if _come_last(loop, markers, start, end):
            return _closing(loop, markers)(start, end)
        return replace(markers, cut=_stubs(loop, markers))

    return find


def _is_empty_stub(loop: Loop, marker: Markers) -> bool:
    """One call of `prof.step()` after all the work leaves a marker around nothing."""
    return len(loop.calls) > 0 and bool(loop.calls.end.max() <= marker.start[0])


def _come_last(loop: Loop, markers: Markers, start: int, end: int) -> bool:
    """A range called `step` may hold the optimizer alone, with the step's work before it."""
    gaps = markers.start[1:] - markers.end[:-1]
    if markers.source != StepSource.MARKER or 20 * np.median(gaps) < np.median(
        np.diff(markers.end)
    ):
        return False
    inside = np.median(loop.calls.count(markers.start, markers.end))
    before, *between, after = loop.calls.count(
        np.append(start, markers.end), np.append(markers.start, end)
    )
    usual = np.median(between)
    return bool(usual > inside and before >= WHOLE * usual and 2 * after < usual)


def _stubs(loop: Loop, markers: Markers) -> Flags:
    """Stopping the profiler closes the open marker, and starting it may catch half a step."""
    cut = np.zeros(len(markers), bool)
    before, last = loop.events_between(markers.start[-2:], markers.end[-2:])
    if last > max(WHOLE * before, _FEW_EVENTS) and (loop.has_launches or not len(loop.work)):
        return cut
    length = markers.end - markers.start
    calls = loop.calls.count(markers.start, markers.end)
    is_slight = not calls[-1] or length[-1] < np.median(length[:-1])
    is_last = not len(loop.calls) or loop.calls.start[-1] < markers.end[-1]
    if markers.source == StepSource.MARKER and is_slight and is_last:
        cut[-1] = 2 * calls[-1] < calls[:-1].min()
    # A device that marks its own steps marks the parts of them that the capture holds.
    if len(loop.work) and not loop.has_launches and len(markers) > 2:
        fewest = WHOLE * calls[1:-1].min()
        cut[0] = calls[0] < fewest and loop.calls.start[0] >= markers.start[0]
        cut[-1] |= calls[-1] < fewest and is_last
    return cut


def _closing(loop: Loop, series: Markers) -> Finder:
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
            markers.cut[0] = calls[0] < WHOLE * calls[1:].min()
            _drop_other_work(loop, markers, calls)
        return markers

    return find


def _first_host_time(loop: Loop) -> int:
    older = loop.work[loop.is_older]
    if not len(older):
        return loop.bounds[0]
    is_on_host = (loop.tracks.device.codes < 0).take(loop.events.track)
    return max(loop.bounds[0], int(loop.events.start_ns[is_on_host].min()))


def _last_of_each_step(loop: Loop, markers: Markers, first: int) -> Markers:
    """Optimizers may take turns, as a GAN's do, or one may step once for each of its groups."""
    calls = loop.calls
    backward = calls.take(loop.signs_of(calls.token) & Sign.BACKWARD > 0)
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


def _drop_other_work(loop: Loop, markers: Markers, calls: Ints) -> None:
    """Starts a long step where its usual work does, after any set-up, evaluation or checkpoint."""
    length = np.diff(loop.finish(np.append(markers.start[0], markers.end)))
    usual_ns = lower_median(length[1:])
    alike = 1 + np.flatnonzero(calls[1:] == lower_median(calls[1:]))
    usual = alike[np.argsort(length[alike], kind="stable")[(len(alike) - 1) // 2]]
    model = loop.calls.between(markers.start[usual], markers.end[usual])
    if not len(model):
        return
    lead_ns = int(model.start[0] - markers.start[usual])
    for at in np.flatnonzero(length > 2 * usual_ns).tolist():
        own = loop.calls.between(markers.start[at], markers.end[at])
        if (first := _opening_among(own, model)) is not None:
            first += _logging_before_a_break(loop, own.take(slice(first, None)), usual_ns)
            earlier = int(own.end[:first].max(initial=markers.start[at]))
            start = min(max(int(own.start[first]) - lead_ns, earlier), int(own.start[first]))
            if start - markers.start[at] > usual_ns:
                markers.start[at] = start


def _logging_before_a_break(loop: Loop, calls: Calls, step_ns: int) -> int:
    """How many calls still belong to the step before, if a long break follows the first few."""
    few = calls.take(slice(max(len(calls) // 10, 1) + 1))
    has_begun = np.logical_or.accumulate(loop.signs_of(few.token) & Sign.INPUT > 0)[:-1]
    breaks = np.flatnonzero((few.start[1:] - loop.finish(few.end[:-1]) > step_ns) & ~has_begun)
    return int(breaks[-1]) + 1 if len(breaks) else 0


def _opening_among(calls: Calls, model: Calls) -> int | None:
    """The place at which the calls begin as a usual step does, with a step's worth left.

    A step's very first calls are the logging of the one before, so the search skips some.
    """
    skipped = len(model) // 10
    opening = model.token[skipped:][: min(_OPENING_CALLS, max(len(model) // 4, 1))]
    left = len(model) - skipped
    places = np.arange(max(len(calls) - max(int(WHOLE * left), len(opening)) + 1, 0))
    for offset, token in enumerate(opening.tolist()):
        places = places[calls.token[places + offset] == token]
    if not len(places):
        return None
    place = int(places[np.abs(len(calls) - places - left).argmin()])
    return place - common_length(calls.token[:place][::-1], model.token[:skipped][::-1])
