"""Turns a user's name for some work into a change."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from steplens.analysis.kernel_kinds import kernel_families
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.timeline import Timeline
from steplens.analysis.short_names import short_kernel
from steplens.core.arrays import Ints
from steplens.core.errors import SteplensError
from steplens.core.intervals import Intervals
from steplens.store.schema import DEVICE_WORK, FRAMES, NAMED_SPANS, Kind, among

KINDS = ("compute", "communication", "copy", "input", "host")
_SLOWEST = 0.001


def changes_for(name: str, speedup: float, timelines: Sequence[Timeline]) -> dict[Timeline, Change]:
    """`name` is a kind, a sort of kernel, or the name of an op, kernel, annotation or module."""
    if not speedup >= _SLOWEST:
        raise SteplensError(f"a speed-up must be {_SLOWEST} or more; pass 2 for twice as fast")
    if name in KINDS:
        return {timeline: _of_kind(name, 1 / speedup, timeline) for timeline in timelines}
    for pattern in (name, f"*{name}*"):
        found = {timeline: _named(pattern, timeline) for timeline in timelines}
        if name and any(map(len, found.values())):
            return {t: _of_events(rows, 1 / speedup, t) for t, rows in found.items()}
    raise SteplensError(
        f"nothing in the replayed steps is called {name!r}; pass a name that `path` lists, a "
        f"pattern with *, or one of {', '.join(KINDS)}"
    )


def _of_kind(kind: str, factor: float, timeline: Timeline) -> Change:
    excerpt, events = timeline.excerpt, timeline.events
    if kind == "compute":
        return Change.of_compute(timeline, timeline.computing, factor)
    if kind == "input":
        return Change(host=timeline.host.loading, host_factor=factor)
    if kind == "host":
        time = Intervals.between(excerpt.start, excerpt.host_end) - timeline.host.loading
        return Change(time - timeline.computing_time if excerpt.on_cpu else time, factor)
    kinds = (Kind.COPY, Kind.MEMSET) if kind == "copy" else (Kind.COLLECTIVE, Kind.HOST_COLLECTIVE)
    return Change(work=events.of_kind(*kinds), work_factor=factor)


def _named(pattern: str, timeline: Timeline) -> Ints:
    def fits(*names: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    events = timeline.events
    spans, work = events.of_kind(*NAMED_SPANS, *FRAMES), events.of_kind(*DEVICE_WORK)
    return np.append(
        spans[events.name.take(spans).where(lambda n: fits(n, n.removeprefix("nn.Module: ")))],
        work[
            events.name.take(work).where(lambda n: fits(n, short_kernel(n)))
            | kernel_families(timeline.excerpt.tables, work).where(pattern.__eq__)
        ],
    )


def _of_events(rows: Ints, factor: float, timeline: Timeline) -> Change:
    """A span on the host speeds up together with the work that it launches."""
    excerpt, events, streams = timeline.excerpt, timeline.events, timeline.streams
    in_frames = excerpt.time_of(rows[among(events.kind[rows], *FRAMES)]).holds(streams.issued)
    work = streams.rows[(excerpt.holder(streams.rows, rows) >= 0) | in_frames]
    return Change(excerpt.time_of(rows[streams.number[rows] < 0]), factor, work, factor)
