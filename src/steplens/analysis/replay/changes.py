"""What a replay does differently from the recording, and how a `--what-if` name becomes that."""

from collections.abc import Sequence
from dataclasses import field
from fnmatch import fnmatchcase

import numpy as np

from steplens.analysis.replay.graph import CUT, EdgeKind, Edges
from steplens.analysis.replay.timeline import RankTimeline
from steplens.core.arrays import Floats, Ints, take_or
from steplens.core.errors import SteplensError
from steplens.core.intervals import NO_INTERVALS, Intervals
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store.schema import DEVICE_WORK, FRAMES, NAMED_SPANS, Kind, among
from steplens.taxonomy.events import MODULE_FRAME_PREFIX

WORK_CATEGORIES = {
    "compute": (Kind.KERNEL,),
    "communication": (Kind.COLLECTIVE, Kind.HOST_COLLECTIVE),
    "copy": (Kind.COPY, Kind.MEMSET),
}
_CATEGORIES = (*WORK_CATEGORIES, "input", "host")
_MIN_SPEEDUP = 0.001


def _no_rows() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Change:
    """An edit to one rank. A factor multiplies durations: 0 is free, and 0.5 is twice as fast."""

    host: Intervals = NO_INTERVALS  # The host time to scale, on the rank's own clock.
    host_factor: Floats | float = 0  # One for all of `host`, or one for each interval.
    work: Ints = field(default_factory=_no_rows)  # The kernels, copies or collectives to scale.
    work_factor: Floats | float = 0  # One for all of `work`, or one for each.
    removed: Ints = field(default_factory=_no_rows)  # Work with no time, latency or peer left.
    unblocked: Ints = field(default_factory=_no_rows)  # Calls that no longer block the host.

    @classmethod
    def of_compute(cls, timeline: RankTimeline, rows: Ints, factor: Floats | float) -> Self:
        """Scales some kernels, or on a CPU some ops, by one factor or by one for each."""
        if not timeline.window.on_cpu:
            return cls(work=rows, work_factor=factor)
        time = timeline.events.time_of(rows)
        if isinstance(factor, np.ndarray):
            # Ops that touch share an interval.
            start, end = timeline.events.spans(rows)
            at = np.maximum(np.searchsorted(time.starts, start, "right") - 1, 0)
            size = len(time.starts)
            total = np.maximum(np.bincount(at, end - start, size), 1)
            factor = (np.bincount(at, (end - start) * factor, size) / total)[:size]
        return cls(host=time, host_factor=factor)

    def host_factors(self, starts: Ints, ends: Ints) -> Floats:
        """The mean factor over each interval of host time."""
        if isinstance(self.host_factor, np.ndarray) and len(self.host.starts):
            saved = (self.host.ends - self.host.starts) * (1 - self.host_factor)
            edges = np.column_stack([self.host.starts, self.host.ends]).ravel()
            total = np.column_stack([np.cumsum(saved) - saved, np.cumsum(saved)]).ravel()
            within = np.interp(ends, edges, total) - np.interp(starts, edges, total)
            return np.asarray(1 - within / np.maximum(ends - starts, 1))
        covered = self.host.length_within(starts, ends) / np.maximum(ends - starts, 1)
        return np.asarray(1 - (1 - self.host_factor) * covered)

    def apply(self, timeline: RankTimeline, edges: Edges, delay: Ints, measured: Ints) -> Ints:
        """The new delays of a rank's edges. `measured` gives each node's time on its clock."""
        kind = edges.kind
        factor = np.ones(len(delay))
        if len(self.host.starts):
            on_host = (kind == EdgeKind.HOST) | ((kind == EdgeKind.SYNC) & (delay > 0))
            start = measured[edges.source[on_host]]
            factor[on_host] = self.host_factors(start, measured[edges.target[on_host]])
        by_event = np.ones(len(timeline.events))
        by_event[self.work] = self.work_factor
        is_work = (kind == EdgeKind.WORK) | (kind == EdgeKind.TRANSFER)
        # Work that overlaps the one before it gains less from the overlap as it shrinks.
        scaled = np.flatnonzero(is_work | ((kind == EdgeKind.STREAM) & (delay < 0)))
        factor[scaled] = take_or(by_event, edges.event[scaled], 1)
        is_cut = delay == CUT
        if len(self.removed):
            is_removed = take_or(timeline.events.mask(self.removed), edges.event, False)
            factor[is_removed] = 0
            is_cut |= is_removed & (kind == EdgeKind.TRANSFER)
        if len(self.unblocked):
            is_unblocked = take_or(timeline.events.mask(self.unblocked), edges.event, False)
            is_cut |= is_unblocked & (kind == EdgeKind.SYNC)
        factor *= delay
        return np.where(is_cut, CUT, np.rint(factor, out=factor).astype(np.int64))


def what_if_changes(
    name: str, speedup: float, timelines: Sequence[RankTimeline]
) -> dict[RankTimeline, Change]:
    """For each rank, the change that makes the work called `name` `speedup` times as fast.

    `name` is a category such as "compute", a kernel family, or the name or glob of an op, kernel,
    annotation or module. If nothing has exactly that name, any name that contains it matches.
    """
    if not speedup >= _MIN_SPEEDUP:
        raise SteplensError(f"a speed-up must be {_MIN_SPEEDUP} or more; pass 2 for twice as fast")
    if name in _CATEGORIES:
        return {timeline: _scale_category(name, 1 / speedup, timeline) for timeline in timelines}
    for pattern in (name, f"*{name}*"):
        found = {timeline: _find_events(pattern, timeline) for timeline in timelines}
        if name and any(map(len, found.values())):
            return {t: _scale_events(rows, 1 / speedup, t) for t, rows in found.items()}
    raise SteplensError(
        f"nothing in the replayed steps is called {name!r}; pass a name that `path` lists, a "
        f"pattern with *, or one of {', '.join(_CATEGORIES)}"
    )


def _scale_category(category: str, factor: float, timeline: RankTimeline) -> Change:
    if category == "compute":
        return Change.of_compute(timeline, timeline.computing, factor)
    if category == "input":
        return Change(host=timeline.host.loading, host_factor=factor)
    if category == "host":
        time = timeline.window.host_time - timeline.host.loading
        return Change(time - timeline.computing_time if timeline.window.on_cpu else time, factor)
    return Change(work=timeline.events.of_kind(*WORK_CATEGORIES[category]), work_factor=factor)


def _find_events(pattern: str, timeline: RankTimeline) -> Ints:
    def fits(name: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    def span_name_fits(name: str) -> bool:
        return fits(name) or fits(name.removeprefix(MODULE_FRAME_PREFIX))

    events = timeline.events
    spans = events.of_kind(*NAMED_SPANS, *FRAMES)
    span_fits = events.name.take(spans).where(span_name_fits)
    work = events.of_kind(*DEVICE_WORK)
    work_fits = events.name.take(work).where(fits) | events.names_of(work).short_name.where(fits)
    work_fits |= timeline.window.tables.kernel_families(work).is_in(pattern)
    return np.append(spans[span_fits], work[work_fits])


def _scale_events(rows: Ints, factor: float, timeline: RankTimeline) -> Change:
    """A span on the host speeds up together with the work that it launches."""
    events = timeline.events
    streams = timeline.streams
    in_frames = events.time_of(rows[among(events.kind[rows], *FRAMES)]).contains(streams.issued)
    work = streams.rows[(timeline.window.enclosing(streams.rows, rows) >= 0) | in_frames]
    return Change(events.time_of(rows[streams.number[rows] < 0]), factor, work, factor)
