"""Gives every idle instant of a device one cause."""

import numpy as np

from steplens.analysis.replay.graph import Tie
from steplens.analysis.replay.streams import PROMPTLY
from steplens.analysis.replay.timeline import Timeline
from steplens.analysis.replay.waits import Wait
from steplens.core.arrays import MISSING, follow
from steplens.core.intervals import NEVER, Intervals

CAUSES = ("input_wait", "launch", "sync", "stream_wait", "host_pause", "between_kernels", "unknown")


def idle_by_cause(timeline: Timeline, device: str) -> dict[str, Intervals]:
    own = timeline.steps.device.where(device.__eq__)
    windows = Intervals.covering(timeline.steps.start_ns[own], timeline.steps.end_ns[own])
    gaps = windows - timeline.activities[device].busy
    waits = timeline.waits
    drains = np.isin(waits.why, (Wait.SYNC, Wait.COPY, Wait.POLL))
    on_host = np.unique(waits.wait[timeline.streams.on_host[waits.awaited]])
    after_sync = Intervals.covering(waits.start[drains], waits.end[drains])
    layers = [
        ("unknown", unrecorded(timeline)),
        ("input_wait", timeline.host.loading),
        *([] if timeline.excerpt.on_cpu else _with_work_queued(timeline, device, gaps)),
        ("stream_wait", Intervals.covering(waits.start[on_host], waits.end[on_host])),
        ("host_pause", timeline.pauses),
        ("sync", gaps.take(after_sync.touches(gaps.starts, gaps.ends))),
        ("launch" if timeline.host.is_traced else "unknown", gaps),
    ]
    found = dict.fromkeys(CAUSES, NEVER)
    for cause, time in layers:
        found[cause] |= gaps & time
        gaps -= time
    return found


def unrecorded(timeline: Timeline) -> Intervals:
    """When the device may have been running work that the trace lacks."""
    streams, excerpt = timeline.streams, timeline.excerpt
    launched = timeline.events.start_ns[timeline.lost_launches]
    order = np.argsort(streams.issued, kind="stable")
    following = np.searchsorted(streams.issued[order], launched, side="right")
    until = np.append(streams.start[order], timeline.steps.end_ns.max())[following]
    blind = Intervals.between(excerpt.start, streams.blind_until)
    return Intervals.covering(launched, until) | blind


def _with_work_queued(
    timeline: Timeline, device: str, gaps: Intervals
) -> list[tuple[str, Intervals]]:
    """The end of each gap, from when the work that closes it had been issued."""
    streams, events, edges = timeline.streams, timeline.events, timeline.edges
    tracks = timeline.excerpt.tables.tracks.device.take(events.track[streams.rows])
    own = np.flatnonzero(tracks.where(device.__eq__))
    own = own[np.argsort(streams.start[own], kind="stable")]
    at = np.searchsorted(streams.start[own], gaps.ends)
    is_closed = follow(streams.start[own], np.where(at < len(own), at, -1), MISSING) == gaps.ends
    gaps, work = gaps.take(is_closed), own[at[is_closed]]
    queued = Intervals(np.maximum(gaps.starts, streams.issued[work]), gaps.ends)
    was_ready, is_brief = queued.starts == gaps.starts, queued.ends - queued.starts <= PROMPTLY

    across = edges.take(np.flatnonzero(edges.tie == Tie.OTHER_STREAM))
    released = np.full(len(timeline.measured), MISSING)
    np.maximum.at(released, across.target, timeline.measured[across.source])
    was_held = released[2 * work] >= queued.starts
    parts = (
        ("stream_wait", was_held),
        ("between_kernels", was_ready & is_brief),
        ("unknown", ~is_brief),
    )
    return [
        (cause, Intervals.covering(queued.starts[chosen], queued.ends[chosen]))
        for cause, chosen in parts
    ]
