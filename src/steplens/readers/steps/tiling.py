"""Lays steps and pauses end to end on the host's clock, from the best markers for each interval."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import tee

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, lower_median
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.steps.loop import LoopActivity
from steplens.readers.steps.markers import MIN_COMPLETE_SHARE, MarkerFinder, Markers, marker_finders
from steplens.readers.steps.repetition import infer_markers
from steplens.store.columns import Text
from steplens.store.schema import Steps, StepSource
from steplens.taxonomy.serving import VLLM_EMPTY_RANGE
from steplens.taxonomy.steps import Signal

# A pause is this many times the usual time between markers, besides being longer than a step.
_MIN_PAUSE_RATIO = 3
# The last step is cut if the work that it lacks usually takes this share of a step.
_MIN_NOTICEABLE_SHARE = 0.02
# Of the gaps that no marker covers, only this many of the longest are searched for steps.
_MAX_SEARCHES = 64
# A gap is searched only if it has this share of the calls of a step.
_MIN_GAP_SHARE = 0.1
# Unmarked steps beside marked ones must be passes of the same model: this share of their calls
# occurs in a marked step, and they have this share of its kinds of call.
_MIN_KNOWN_CALL_SHARE = 0.7
_MIN_VARIETY_SHARE = 0.15
_MIN_TRAINING_SHARE = 0.6
_MAX_TIME_NS = 2**62


@dataclass(frozen=True)
class HostSteps:
    """The host parts of steps and pauses, sorted and disjoint."""

    number: Ints
    """`NONE` for a pause."""
    name: Text
    source: Ints
    start: Ints
    end: Ints
    marker_ns: Ints
    cut: Flags
    """Whether the capture began or ended in the middle of each."""

    @classmethod
    def of(cls, steps: Steps) -> Self:
        first = steps.take(np.flatnonzero(steps.device.codes == steps.device.codes[0]))
        times = (first.host_start_ns, first.host_end_ns, first.host_ns)
        return cls(first.step, first.name, first.source, *times, ~first.complete)

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints) -> Self:
        return type(self)(*(getattr(self, column.name).take(rows) for column in fields(self)))


@dataclass(frozen=True)
class _StepSeries:
    """The steps of one series of markers. Long gaps between them are left unassigned."""

    markers: Markers
    start: Ints
    end: Ints
    cut: Flags
    step_ns: int
    """The usual length of a step."""


def find_host_steps(loop: LoopActivity, chosen: Markers | None, marked_only: bool) -> HostSteps:
    """Finds all steps and pauses. With no marker and no cycle, the capture is one window.

    `chosen` replaces all other markers. With `marked_only`, no steps are inferred beside marked
    ones.
    """
    finders = marker_finders(loop, chosen)
    all_series = list(_cover(loop, finders, -_MAX_TIME_NS, _MAX_TIME_NS, None, marked_only))
    if not all_series:
        start, end = np.array([loop.bounds]).T
        return steps_from_markers(Markers.unnamed(StepSource.WINDOW, start, end))
    return _merge_series(loop, all_series)


def steps_from_markers(markers: Markers) -> HostSteps:
    """Makes steps that coincide with their markers, as for a log that lists them."""
    length = markers.end - markers.start
    source = np.full(len(markers), markers.source, np.uint8)
    number = _number_steps(markers.numbers)
    name = Text.of(markers.name)
    return HostSteps(number, name, source, markers.start, markers.end, length, markers.cut)


def _cover(
    loop: LoopActivity,
    finders: Iterator[MarkerFinder],
    start: int,
    end: int,
    best: _StepSeries | None,
    marked_only: bool = False,
) -> Iterator[_StepSeries]:
    """Yields the best series between two times, then what other finders find in its gaps."""
    markers = next(filter(None, (find(start, end) for find in finders)), None)
    if not markers:
        markers = infer_markers(loop, start, end)
        if not markers or (best and not _is_same_model(loop, markers, best)):
            return
        markers = replace(markers, end=np.minimum(markers.end, end))
    yield (series := _tile(loop, markers, end))
    if marked_only and markers.source == StepSource.MARKER:
        return
    open_from = np.append(start, series.end)
    open_until = np.append(series.start, end)
    gaps = np.flatnonzero(open_until > open_from)
    middle = len(markers) // 2
    size = loop.events_between(series.start[middle:][:1], series.end[middle:][:1])[0]
    gaps = gaps[loop.events_between(open_from[gaps], open_until[gaps]) > _MIN_GAP_SHARE**2 * size]
    if not len(gaps):
        return
    calls = loop.calls.count(open_from[gaps], open_until[gaps])
    has_room = calls > _MIN_GAP_SHARE * lower_median(loop.calls.count(series.start, series.end))
    if best:
        # Only what lies before and after is searched again, so that the search ends.
        has_room &= (gaps == 0) | (gaps == len(markers))
    gaps = gaps[has_room][np.argsort(-calls[has_room], kind="stable")[:_MAX_SEARCHES]]
    for at, fallbacks in zip(gaps.tolist(), tee(finders, len(gaps)), strict=True):
        yield from _cover(loop, fallbacks, int(open_from[at]), int(open_until[at]), best or series)


def _is_same_model(loop: LoopActivity, markers: Markers, best: _StepSeries) -> bool:
    """Whether inferred steps resemble the marked ones. Set-up and cut steps repeat work too."""

    def middle(start: Ints, end: Ints) -> Ints:
        return loop.calls.between(start[len(start) // 2], end[len(end) // 2]).token

    tokens = middle(markers.start, markers.end)
    known = middle(best.start, best.end)
    if not len(tokens) or not len(known):
        return False
    trains = (loop.signals_of(tokens) & Signal.BACKWARD).any()
    if trains and len(tokens) < _MIN_TRAINING_SHARE * len(known):
        return False
    has_variety = len(np.intersect1d(tokens, known)) >= _MIN_VARIETY_SHARE * len(np.unique(known))
    return has_variety and bool(np.isin(tokens, known).mean() >= _MIN_KNOWN_CALL_SHARE)


def _tile(loop: LoopActivity, markers: Markers, limit: int) -> _StepSeries:
    """Extends each marker to the next one's start, except across gaps that may be pauses."""
    start = markers.start.copy()
    cut = markers.cut.copy()
    end = np.append(start[1:], markers.end[-1])
    if len(markers) == 1:
        end[0] = _end_with_unlinked_work(loop, markers, limit)
        return _StepSeries(markers, start, end, cut, int(loop.drain_time(end)[0] - start[0]))
    host_gap = start[1:] - markers.end[:-1]
    host_step = lower_median(np.diff(start))
    if host_gap.max() <= _MIN_NOTICEABLE_SHARE * host_step:
        return _StepSeries(markers, start, end, cut, host_step)

    # A host that runs ahead waits between markers for its own steps, which is no pause.
    began = loop.drain_time(start)
    finished = loop.drain_time(markers.end)
    busy_ns = finished - began
    gap = np.maximum(start[1:] - finished[:-1], 0)
    step_ns = int(busy_ns.max()) if markers.closes and len(markers) < 3 else 0
    step_ns = max(step_ns, lower_median(np.diff(began)))
    typical_gap = 0 if markers.closes else lower_median(gap)
    is_long = gap > _MIN_PAUSE_RATIO * typical_gap
    step_ns = min(step_ns, int(busy_ns.max()) + typical_gap)
    is_long &= gap - typical_gap > np.maximum(busy_ns[:-1], step_ns)
    # The time after a launch whose work outlasts the capture is not a pause either.
    unfinished = loop.events.start_ns[loop.cpu_queue.unfinished]
    is_long &= start[1:] <= unfinished.min(initial=_MAX_TIME_NS)
    if markers.closes:
        end[:-1][is_long] = markers.end[:-1][is_long]
        return _StepSeries(markers, start, end, cut, step_ns)

    typical_ns = lower_median(host_gap)
    typical_calls = lower_median(loop.calls.count(markers.end[:-1], start[1:]))
    tail = partial(_trailing_work, loop, typical_calls)
    for at in np.flatnonzero(is_long).tolist():
        latest = min(int(markers.end[at]) + typical_ns, int(start[at + 1]))
        end[at] = min(max(tail(markers.end[at], start[at + 1], typical_ns)[0], latest), end[at])
        later = loop.calls.between(markers.end[at], end[at]).start[typical_calls:]
        end[at] = later[0] if len(later) else end[at]
    end[-1], calls = tail(markers.end[-1], limit, typical_ns)
    tail_ns = (loop.drain_time(end[-1:]) - finished[-1])[0]
    is_short = lower_median(began[1:] - finished[:-1]) - tail_ns > _MIN_NOTICEABLE_SHARE * step_ns
    # Nothing is sampled after an empty batch.
    is_empty = bool(VLLM_EMPTY_RANGE.match(markers.name[-1] or ""))
    cut[-1] |= calls < MIN_COMPLETE_SHARE * typical_calls and is_short and not is_empty
    return _StepSeries(markers, start, end, cut, step_ns)


def _trailing_work(
    loop: LoopActivity, max_calls: int, after: int, limit: int, typical_ns: int
) -> tuple[int, int]:
    """When the calls that usually follow a marker have ended, and how many of them came."""
    limit = min(limit, after + 2 * typical_ns)
    ends = loop.calls.between(after, limit).end[:max_calls]
    return min(int(ends.max(initial=after)), limit), len(ends)


def _end_with_unlinked_work(loop: LoopActivity, markers: Markers, limit: int) -> int:
    """The end of a lone marker's step, with all later device work if that names no launches."""
    end = int(markers.end[0])
    is_unlinked = len(loop.work) and not loop.has_launches
    if not is_unlinked or limit != _MAX_TIME_NS or markers.source != StepSource.SERVING:
        return end
    return max(end, int(loop.events.spans(loop.work)[1].max()))


def _merge_series(loop: LoopActivity, all_series: list[_StepSeries]) -> HostSteps:
    """Merges series by time. Each remaining gap becomes a pause or a part of an adjacent step."""

    def per_step(values: Iterable[int]) -> Ints:
        return np.repeat(list(values), [len(series.start) for series in all_series])

    steps = HostSteps(
        number=np.concatenate([series.markers.numbers for series in all_series]),
        name=Text.of(name for series in all_series for name in series.markers.name),
        source=per_step(series.markers.source for series in all_series).astype(np.uint8),
        start=np.concatenate([series.start for series in all_series]),
        end=np.concatenate([series.end for series in all_series]),
        marker_ns=np.concatenate([each.markers.end - each.markers.start for each in all_series]),
        cut=np.concatenate([series.cut for series in all_series]),
    )
    order = np.lexsort((steps.end, steps.start))
    steps = steps.take(order)
    steps = replace(steps, number=_number_steps(steps.number))
    if not len(gaps := np.flatnonzero(steps.start[1:] > steps.end[:-1])):
        return steps
    closes = per_step(series.markers.closes for series in all_series)[order]
    step_ns = per_step(series.step_ns for series in all_series)[order]
    idle_from = loop.drain_time(steps.end[gaps])
    until = steps.start[gaps + 1]
    idle_from = np.minimum(idle_from, until)
    unexplained = until - idle_from - loop.loading.length_within(idle_from, until)
    is_pause = unexplained > np.maximum(step_ns[gaps], step_ns[gaps + 1])
    for at in gaps[is_pause].tolist():
        steps.start[at + 1] = _start_with_loading(loop, steps.end[at], steps.start[at + 1])
    later = gaps[~is_pause & closes[gaps + 1]]
    steps.marker_ns[later + 1] += steps.start[later + 1] - steps.end[later]
    steps.start[later + 1] = steps.end[later]
    earlier = gaps[~is_pause]
    steps.end[earlier] = steps.start[earlier + 1]
    return insert_pauses(steps, gaps[is_pause])


def _start_with_loading(loop: LoopActivity, pause_start: int, step_start: int) -> int:
    """Moves a step's start after a pause back, to include the wait for its first batch."""
    at = int(np.searchsorted(loop.loading.ends, step_start, side="right")) - 1
    if at < 0 or loop.loading.starts[at] <= pause_start:
        return step_start
    start = int(loop.loading.starts[at])
    end = int(loop.loading.ends[at])
    return start if step_start - end < end - start else step_start


def insert_pauses(steps: HostSteps, before: Ints) -> HostSteps:
    """Inserts a pause after each of the steps at the positions `before`."""
    rows = np.sort(np.append(np.arange(len(steps)), before))
    pauses = before + np.arange(1, len(before) + 1)
    result = steps.take(rows)
    result.start[pauses] = steps.end[before]
    result.end[pauses] = steps.start[before + 1]
    result.marker_ns[pauses] = result.end[pauses] - result.start[pauses]
    result.number[pauses] = NONE
    result.name.codes[pauses] = NONE
    result.cut[pauses] = False
    return result


def _number_steps(stated: Ints) -> Ints:
    """Keeps the markers' numbers if they rise. Other steps take the free numbers, or later ones."""
    is_stated = stated != NONE
    known = np.flatnonzero(is_stated)
    if not len(known) or (np.diff(stated[known]) <= 0).any():
        return np.arange(len(stated))
    number = stated.copy()
    if known[0] <= stated[known[0]]:
        number[: known[0]] = stated[known[0]] - known[0] + np.arange(known[0])
    rest = number == NONE
    number[rest] = number.max() + 1 + np.arange(np.count_nonzero(rest))
    return number
