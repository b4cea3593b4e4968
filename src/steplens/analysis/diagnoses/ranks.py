"""One rank holds up the rest."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.distributed.causes import Cause, Explanation
from steplens.analysis.distributed.imbalance import imbalance_of
from steplens.core.arrays import Ints
from steplens.core.units import format_share, format_time

_WHY = {
    Cause.INPUT: (
        "It waits {} longer for input.",
        "Look at that rank's storage and loader workers.",
    ),
    Cause.HOST_PAUSE: (
        "Its host runs no op for {} longer.",
        "Look at what that rank does in the pause, such as logging, I/O or garbage collection.",
    ),
    Cause.SLOW_HOST: (
        "Its host takes {} longer over the same calls.",
        "Check that node's CPU load, affinity and NUMA placement.",
    ),
    Cause.SLOW_DEVICE: (
        "The same work takes it {} longer.",
        "Check that device's clocks, power and temperature, and what else runs on it.",
    ),
    Cause.MORE_WORK: (
        "It has {} more work, in other shapes or more calls.",
        "Pack batches by length, or balance the routing.",
    ),
}
_UNKNOWN = (
    "The trace does not show why.",
    "Examine that rank's work just before these collectives.",
)


def _late(subject: RuleContext, why: Explanation, title: str) -> Candidate:
    late = subject.comparison.lateness[subject.timeline.rank]
    reason, fix = _WHY.get(why.cause, _UNKNOWN)
    return Candidate(
        title=title,
        detail=f"It is last into {format_share(late.last_share)} of its group's collectives, and "
        f"the others wait {format_time(late.late_ns)} a step. "
        + reason.format(format_time(why.extra_ns)),
        fix=fix,
        evidence=np.append(why.rows[:2], _own_calls(subject, late.calls)),
        size_ns=late.late_ns,
        change=why.change if subject.timeline.host.is_traced else None,
        at_most_ns=late.late_ns,
        holds_up_others=True,
    )


def _own_calls(subject: RuleContext, calls: Ints) -> Ints:
    here = {call: row for row, call in enumerate(subject.member.call.tolist())}
    rows = [here[call] for call in calls.tolist() if call in here]
    return subject.excerpt.tables.collectives.event[rows]


@idle_time_diagnosis
def straggler(subject: RuleContext) -> Candidate | None:
    why = subject.explanation
    if not why or why.cause == Cause.MORE_WORK:
        return None
    if why.cause == Cause.SLOW_DEVICE and not subject.excerpt.on_cpu:
        return None
    return _late(subject, why, f"Rank {subject.timeline.rank} keeps the others waiting")


@diagnosis
def slow_gpu(subject: RuleContext) -> Candidate | None:
    why = subject.explanation
    if not why or why.cause != Cause.SLOW_DEVICE or subject.excerpt.on_cpu:
        return None
    owner = f"Rank {subject.timeline.rank}'s {subject.platform.device}"
    title = f"{owner} runs the same kernels {why.slowdown:.2f}× slower"
    return _late(subject, why, title)


@idle_time_diagnosis
def uneven_work(subject: RuleContext) -> Candidate | None:
    why = subject.explanation
    if why and why.cause == Cause.MORE_WORK:
        return _late(subject, why, f"Rank {subject.timeline.rank} is given more work than the rest")
    if not (uneven := imbalance_of(subject.scene, subject.comparison, subject.timeline)):
        return None
    return Candidate(
        title="Ranks get unequal work, and each step waits for the busiest",
        detail=f"The busiest rank changes from step to step. It has other shapes or more calls, "
        f"and {format_time(uneven.excess_ns)} more compute than the mean.",
        fix=_WHY[Cause.MORE_WORK][1],
        evidence=uneven.rows,
        size_ns=uneven.excess_ns,
        change=uneven.change,
        at_most_ns=uneven.excess_ns,
    )
