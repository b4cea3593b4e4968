"""Lays steps and pauses end to end on the host's clock, from the best markers for each stretch."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import tee
from typing import Self

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, lower_median
from steplens.readers.steps.loop import Loop
from steplens.readers.steps.markers import WHOLE, Finder, Markers, named_finders
from steplens.readers.steps.repetition import repeated_markers
from steplens.store.columns import Text
from steplens.store.schema import Steps, StepSource
from steplens.taxonomy.steps import Sign

# A pause is this many times the usual time between markers, besides being longer than a step.
_FAR_BEYOND = 3
# The last step is cut if the work that it lacks usually takes this share of a step.
_NOTICEABLE = 0.02
# Stretches that no marker reaches, of which only the longest so many are searched for steps.
_MAX_SEARCHES = 64
# And only those with this share of the calls of a step.
_MIN_SIZE = 0.1
# Unmarked steps beside marked ones must be passes of the same model: this share of their calls
# occurs in a marked step, and they have this share of its kinds of call.
_MIN_KNOWN_CALLS = 0.7
_MIN_KINDS_OF_CALL = 0.15
_MIN_TRAINING_SIZE = 0.6
_EVER = 2**62


@dataclass(frozen=True)
class HostSteps:
    """The host parts of steps and pauses, sorted and disjoint."""

    number: Ints
    """None for a pause."""
    name: Text
    source: Ints
    start: Ints
    end: Ints
    marker_ns: Ints
    cut: Flags
    """The capture began or ended in the middle of it."""

    @classmethod
    def of(cls, steps: Steps) -> Self:
        own = steps.take(np.flatnonzero(steps.device.codes == steps.device.codes[0]))
        times = (own.host_start_ns, own.host_end_ns, own.host_ns)
        return cls(own.step, own.name, own.source, *times, ~own.complete)

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints) -> Self:
        return type(self)(*(getattr(self, column.name).take(rows) for column in fields(self)))


@dataclass(frozen=True)
class _Series:
    """The steps of one series of markers. Long stretches between them are left open."""

    markers: Markers
    start: Ints
    end: Ints
    cut: Flags
    step_ns: int
    """The usual length of a step."""


def host_steps(loop: Loop, step_marker: re.Pattern[str] | None) -> HostSteps:
    """With no marker and no cycle, the capture is one window."""
    found = list(_cover(loop, named_finders(loop, step_marker), -_EVER, _EVER, None, step_marker))
    if not found:
        start, end = np.array([loop.bounds]).T
        return as_marked(Markers.unnamed(StepSource.WINDOW, start, end))
    return _joined(loop, found)


def as_marked(markers: Markers) -> HostSteps:
    """Steps that are their markers and no more, for a log that lists them."""
    length = markers.end - markers.start
    source = np.full(len(markers), markers.source, np.uint8)
    number = _numbered(markers.numbers)
    name = Text.of(markers.name)
    return HostSteps(number, name, source, markers.start, markers.end, length, markers.cut)


def _cover(
    loop: Loop,
    finders: Iterator[Finder],
    start: int,
    end: int,
    best: _Series | None,
    step_marker: re.Pattern[str] | None = None,
) -> Iterator[_Series]:
    """The best series between two times, then what lesser ones find where it does not reach."""
    markers = next(filter(None, (find(start, end) for find in finders)), None)
    if not markers:
        markers = repeated_markers(loop, start, end)
        if not markers or (best and not _is_same_model(loop, markers, best)):
            return
        markers = replace(markers, end=np.minimum(markers.end, end))
    yield (series := _tiled(loop, markers, end))
    if step_marker and markers.source == StepSource.MARKER:
        return
    open_from = np.append(start, series.end)
    open_until = np.append(series.start, end)
    holes = np.flatnonzero(open_until > open_from)
    middle = len(markers) // 2
    size = loop.events_between(series.start[middle:][:1], series.end[middle:][:1])[0]
    holes = holes[loop.events_between(open_from[holes], open_until[holes]) > _MIN_SIZE**2 * size]
    if not len(holes):
        return
    calls = loop.calls.count(open_from[holes], open_until[holes])
    has_room = calls > _MIN_SIZE * lower_median(loop.calls.count(series.start, series.end))
    if best:
        # Only what lies before and after is searched again, so that the search ends.
        has_room &= (holes == 0) | (holes == len(markers))
    holes = holes[has_room][np.argsort(-calls[has_room], kind="stable")[:_MAX_SEARCHES]]
    for at, lesser in zip(holes.tolist(), tee(finders, len(holes)), strict=True):
        yield from _cover(loop, lesser, int(open_from[at]), int(open_until[at]), best or series)


def _is_same_model(loop: Loop, markers: Markers, best: _Series) -> bool:
    """Building a model repeats itself too, and so do the micro-batches of a step that was cut."""

    def middle(start: Ints, end: Ints) -> Ints:
        return loop.calls.between(start[len(start) // 2], end[len(end) // 2]).token

    own, known = middle(markers.start, markers.end), middle(best.start, best.end)
    if not len(own) or not len(known):
        return False
    if (loop.signs_of(own) & Sign.BACKWARD).any() and len(own) < _MIN_TRAINING_SIZE * len(known):
        return False
    has_variety = len(np.intersect1d(own, known)) >= _MIN_KINDS_OF_CALL * len(np.unique(known))
    return has_variety and bool(np.isin(own, known).mean() >= _MIN_KNOWN_CALLS)


def _tiled(loop: Loop, markers: Markers, limit: int) -> _Series:
    start, cut = markers.start.copy(), markers.cut.copy()
    end = np.append(start[1:], markers.end[-1])
    if len(markers) == 1:
        end[0] = _with_unlinked_work(loop, markers, limit)
        return _Series(markers, start, end, cut, int(loop.finish(end)[0] - start[0]))
    host_gap = start[1:] - markers.end[:-1]
    host_step = lower_median(np.diff(start))
    if host_gap.max() <= _NOTICEABLE * host_step:
        return _Series(markers, start, end, cut, host_step)

    # A host that runs ahead waits between markers for its own steps, which is no pause.
    began, finished = loop.finish(start), loop.finish(markers.end)
    own_ns = finished - began
    gap = np.maximum(start[1:] - finished[:-1], 0)
    step_ns = int(own_ns.max()) if markers.closes and len(markers) < 3 else 0
    step_ns = max(step_ns, lower_median(np.diff(began)))
    usual_gap = 0 if markers.closes else lower_median(gap)
    is_long = gap > _FAR_BEYOND * usual_gap
    is_long &= gap - usual_gap > np.maximum(own_ns[:-1], min(step_ns, own_ns.max() + usual_gap))
    # Nor is any time after a launch whose work outlasts the capture.
    is_long &= start[1:] <= loop.events.start_ns[loop.cpu_queue.unfinished].min(initial=_EVER)
    step_ns = min(step_ns, int(own_ns.max()) + usual_gap)
    if markers.closes:
        end[:-1][is_long] = markers.end[:-1][is_long]
        return _Series(markers, start, end, cut, step_ns)

    usual_ns = lower_median(host_gap)
    usual_calls = lower_median(loop.calls.count(markers.end[:-1], start[1:]))
    tail = partial(_usual_work, loop, usual_calls)
    for at in np.flatnonzero(is_long).tolist():
        latest = min(int(markers.end[at]) + usual_ns, int(start[at + 1]))
        end[at] = min(max(tail(markers.end[at], start[at + 1], usual_ns)[0], latest), end[at])
        later = loop.calls.between(markers.end[at], end[at]).start[usual_calls:]
        end[at] = later[0] if len(later) else end[at]
    end[-1], calls = tail(markers.end[-1], limit, usual_ns)
    lacks_ns = lower_median(began[1:] - finished[:-1]) - (loop.finish(end[-1:]) - finished[-1])[0]
    cut[-1] |= calls < WHOLE * usual_calls and lacks_ns > _NOTICEABLE * step_ns
    return _Series(markers, start, end, cut, step_ns)


def _usual_work(loop: Loop, most: int, after: int, limit: int, usual_ns: int) -> tuple[int, int]:
    """When the calls that usually follow a marker have ended, and how many of them came."""
    limit = min(limit, after + 2 * usual_ns)
    ends = loop.calls.between(after, limit).end[:most]
    return min(int(ends.max(initial=after)), limit), len(ends)


def _with_unlinked_work(loop: Loop, markers: Markers, limit: int) -> int:
    """Where work names no launch, all that follows a lone marker on the host is its work."""
    end = int(markers.end[0])
    is_unlinked = len(loop.work) and not loop.has_launches
    if not is_unlinked or limit != _EVER or markers.source != StepSource.SERVING:
        return end
    return max(end, int(loop.events.spans(loop.work)[1].max()))


def _joined(loop: Loop, found: list[_Series]) -> HostSteps:
    """Each stretch that is still open becomes a pause, or a part of the step beside it."""

    def column(values: Iterable[Ints]) -> Ints:
        return np.concatenate(list(values))

    def each(values: Iterable[int]) -> Ints:
        return np.repeat(list(values), [len(series.start) for series in found])

    order = np.lexsort(
        (column(series.end for series in found), column(series.start for series in found))
    )
    steps = HostSteps(
        number=column(series.markers.numbers for series in found),
        name=Text.of(name for series in found for name in series.markers.name),
        source=each(series.markers.source for series in found).astype(np.uint8),
        start=column(series.start for series in found),
        end=column(series.end for series in found),
        marker_ns=column(series.markers.end - series.markers.start for series in found),
        cut=np.concatenate([series.cut for series in found]),
    ).take(order)
    steps = replace(steps, number=_numbered(steps.number))
    if not len(holes := np.flatnonzero(steps.start[1:] > steps.end[:-1])):
        return steps
    closes = each(series.markers.closes for series in found)[order]
    step_ns = each(series.step_ns for series in found)[order]
    idle_from, until = loop.finish(steps.end[holes]), steps.start[holes + 1]
    idle_from = np.minimum(idle_from, until)
    unexplained = until - idle_from - loop.loading.length_within(idle_from, until)
    is_pause = unexplained > np.maximum(step_ns[holes], step_ns[holes + 1])
    for at in holes[is_pause].tolist():
        steps.start[at + 1] = _before_loading(loop, int(steps.end[at]), int(steps.start[at + 1]))
    later = holes[~is_pause & closes[holes + 1]]
    steps.marker_ns[later + 1] += steps.start[later + 1] - steps.end[later]
    steps.start[later + 1] = steps.end[later]
    earlier = holes[~is_pause]
    steps.end[earlier] = steps.start[earlier + 1]
    return with_pauses(steps, holes[is_pause])


def _before_loading(loop: Loop, pause_start: int, step_start: int) -> int:
    """The wait for the first batch after a pause is part of the step that gets it."""
    at = int(np.searchsorted(loop.loading.ends, step_start, side="right")) - 1
    if at < 0 or loop.loading.starts[at] <= pause_start:
        return step_start
    start, end = int(loop.loading.starts[at]), int(loop.loading.ends[at])
    return start if step_start - end < end - start else step_start


def with_pauses(steps: HostSteps, before: Ints) -> HostSteps:
    rows = np.sort(np.append(np.arange(len(steps)), before))
    pauses = before + np.arange(1, len(before) + 1)
    found = steps.take(rows)
    found.start[pauses], found.end[pauses] = steps.end[before], steps.start[before + 1]
    found.marker_ns[pauses] = found.end[pauses] - found.start[pauses]
    found.number[pauses] = NONE
    found.name.codes[pauses] = NONE
    found.cut[pauses] = False
    return found


def _numbered(stated: Ints) -> Ints:
    """Markers keep their numbers if these rise. Other steps take the free ones, or later ones."""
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
