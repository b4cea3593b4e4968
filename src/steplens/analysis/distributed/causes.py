"""Why one rank is later than its peers: their steps, compared part by part."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median

import numpy as np

from steplens.analysis.replay.change import Change
from steplens.analysis.replay.timeline import Timeline
from steplens.analysis.replay.workload import Work, Workload
from steplens.core.arrays import Ints, sums
from steplens.core.intervals import Intervals

_SLOWER = 1.1
# The part of the lateness that a cause must account for.
_ENOUGH = 0.3


class Cause(StrEnum):
    SLOW_DEVICE = "slow_device"
    MORE_WORK = "more_work"
    INPUT = "input"
    HOST_PAUSE = "host_pause"
    SLOW_HOST = "slow_host"
    LINK = "link"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    extra_ns: int
    """Per step, beyond the peers' median."""
    slowdown: float | None
    """Of the same work, where there is any."""
    rows: Ints
    """The events that show it."""
    change: Change | None
    """What would make the rank like its peers."""


def explain(timeline: Timeline, peers: Sequence[Timeline], late_ns: int) -> Explanation:
    found = [*_of_compute(timeline, peers), *_of_host(timeline, peers)]
    best = max(found, key=lambda each: each.extra_ns)
    if best.extra_ns >= _ENOUGH * late_ns and best.extra_ns > 0:
        return best
    return Explanation(Cause.UNKNOWN, 0, None, best.rows[:0], None)


def _of_compute(timeline: Timeline, peers: Sequence[Timeline]) -> list[Explanation]:
    own, others = timeline.workload, [peer.workload for peer in peers]
    calls, times = own.calls(), own.undisturbed_ns()
    pairs, differing = [], []
    for other in others:
        their_calls, their_times = other.calls(), other.undisturbed_ns()
        same = {k: min(calls[k], their_calls[k]) for k in times.keys() & their_times.keys()}
        pairs.append([sum(n * each[k] for k, n in same.items()) for each in (times, their_times)])
        differing.append(_unshared_ns(own, their_calls) - _unshared_ns(other, calls))
    ratios = [mine / theirs for mine, theirs in pairs if theirs]
    slowdown = float(median(ratios)) if ratios else None
    slower = own.per_step_ns * (1 - 1 / slowdown) if slowdown and slowdown > _SLOWER else 0
    longest = own.rows[np.argsort(-timeline.events.duration_ns[own.rows], kind="stable")]
    return [
        Explanation(cause, round(extra), slowdown, longest, _scaled(timeline, peers, extra))
        for cause, extra in ((Cause.SLOW_DEVICE, slower), (Cause.MORE_WORK, median(differing)))
    ]


def _unshared_ns(work: Workload, their_calls: dict[Work, float]) -> float:
    """Per step, the time of the calls that the other rank does not make."""
    totals = sums(work.kind, work.events.duration_ns[work.rows], len(work.kinds))
    shares = [max(1 - their_calls.get(kind, 0) / n, 0) for kind, n in work.calls().items()]
    return float(totals @ np.array(shares)) / work.steps


def _scaled(timeline: Timeline, peers: Sequence[Timeline], extra_ns: float) -> Change:
    work = timeline.workload
    if not timeline.excerpt.on_cpu:
        # Step by step, since a device may throttle in only some.
        usual = np.median([peer.workload.ns_by_step for peer in peers], axis=0)
        factors = np.minimum(usual / np.maximum(work.ns_by_step, 1), 1)
        return Change(work=work.rows, work_factor=factors[work.step])
    factor = 1 - extra_ns / work.per_step_ns if work.per_step_ns else 1
    return Change.of_compute(timeline, work.rows, factor)


def _stretches(timeline: Timeline) -> dict[Cause, Intervals]:
    """Only host time that left the device idle can have made the rank late."""
    excerpt, loading = timeline.excerpt, timeline.host.loading
    whole = Intervals.between(excerpt.start, excerpt.host_end)
    rest = whole - timeline.waiting - loading - timeline.pauses
    if excerpt.on_cpu:
        rest -= excerpt.time_of(timeline.computing)
    return {
        Cause.INPUT: loading,
        Cause.HOST_PAUSE: timeline.pauses - loading,
        Cause.SLOW_HOST: rest,
    }


def _of_host(timeline: Timeline, peers: Sequence[Timeline]) -> list[Explanation]:
    def idle_ns(each: Timeline, time: Intervals) -> float:
        return each.per_step((time - each.computing_time).length)

    theirs, found = [_stretches(peer) for peer in peers], []
    for cause, time in _stretches(timeline).items():
        pairs = list(zip(peers, theirs, strict=True))
        total = timeline.per_step(time.length)
        longer = total - median(peer.per_step(own[cause].length) for peer, own in pairs)
        idler = idle_ns(timeline, time) - median(idle_ns(peer, own[cause]) for peer, own in pairs)
        # With no host events, all that is known is that the device stood still.
        extra = min(longer, idler) if timeline.host.is_traced else 0
        rows = timeline.host.loaders if cause == Cause.INPUT else timeline.host.after(time)
        change = Change(host=time, host_factor=1 - longer / total if total else 1)
        found.append(Explanation(cause, round(extra), None, rows, change))
    return found
