"""Gives every idle instant of a device exactly one cause."""

import numpy as np

from steplens.analysis.replay.graph import EdgeKind
from steplens.analysis.replay.streams import MAX_LATENCY_NS, start_nodes
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.replay.waits import WaitKind
from steplens.core.arrays import MISSING, NONE, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals

CAUSES = ("input_wait", "launch", "sync", "stream_wait", "host_pause", "between_kernels", "unknown")


def idle_by_cause(timeline: RankTimeline, device: str) -> dict[str, Intervals]:
    """Splits the time in which a device is idle during the steps among all of `CAUSES`.

    Each layer below takes the idle time that it covers and that no earlier layer took. What is
    left in the end is time in which the host had not yet launched the next work.
    """
    gaps = timeline.activities[device].idle(timeline.steps.on_device(device))
    waits = timeline.waits
    drains = np.isin(waits.kind, (WaitKind.SYNC, WaitKind.COPY, WaitKind.POLL))
    syncing = Intervals.union_of(waits.start[drains], waits.end[drains])
    for_gloo = np.unique(waits.wait[timeline.streams.on_host[waits.awaited]])
    layers = [
        ("unknown", _unrecorded_time(timeline)),
        ("input_wait", timeline.host.loading),
        *([] if timeline.window.on_cpu else _idle_with_work_queued(timeline, device, gaps)),
        ("stream_wait", Intervals.union_of(waits.start[for_gloo], waits.end[for_gloo])),
        ("host_pause", timeline.pauses),
        ("sync", gaps.take(syncing.overlaps(gaps.starts, gaps.ends))),
        ("launch" if timeline.host.is_traced else "unknown", gaps),
    ]
    found = dict.fromkeys(CAUSES, NO_INTERVALS)
    for cause, time in layers:
        found[cause] |= gaps & time
        gaps -= time
    return found


def _unrecorded_time(timeline: RankTimeline) -> Intervals:
    """When the device may have been running work that the trace lacks."""
    streams = timeline.streams
    launched = timeline.events.start_ns[timeline.lost_launches]
    following = np.searchsorted(streams.issued[streams.issue_order], launched, side="right")
    until = np.append(streams.start[streams.issue_order], timeline.steps.end_ns.max())[following]
    blind = Intervals.between(timeline.window.start, streams.blind_until)
    return Intervals.union_of(launched, until) | blind


def _idle_with_work_queued(
    timeline: RankTimeline, device: str, gaps: Intervals
) -> list[tuple[str, Intervals]]:
    """Layers for the end of each gap, from when the work that closes it had been issued."""
    streams = timeline.streams
    own = np.flatnonzero(streams.is_on(device))
    own = own[np.argsort(streams.start[own], kind="stable")]
    at = np.searchsorted(streams.start[own], gaps.ends)
    is_closed = take_or(streams.start[own], np.where(at < len(own), at, NONE), MISSING) == gaps.ends
    gaps = gaps.take(is_closed)
    work = own[at[is_closed]]
    queued_at = np.maximum(gaps.starts, streams.issued[work])
    is_brief = gaps.ends - queued_at <= MAX_LATENCY_NS

    across = timeline.edges.take(np.flatnonzero(timeline.edges.kind == EdgeKind.OTHER_STREAM))
    released_at = np.full(len(timeline.measured), MISSING)
    np.maximum.at(released_at, across.target, timeline.measured[across.source])
    masks = {
        "stream_wait": released_at[start_nodes(work)] >= queued_at,
        "between_kernels": (queued_at == gaps.starts) & is_brief,
        "unknown": ~is_brief,
    }
    return [(cause, Intervals.union_of(queued_at[m], gaps.ends[m])) for cause, m in masks.items()]
