"""Diagnoses of one rank, or one pipeline stage, that holds up the rest."""

from collections import defaultdict

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.distributed.stragglers import Explanation, StragglerCause, find_imbalance
from steplens.analysis.replay.changes import Change
from steplens.core.arrays import Ints
from steplens.core.units import format_share, format_time

_MIN_HEAVY_STAGE_RATIO = 1.2
_REASON_AND_FIX = {
    StragglerCause.INPUT: (
        "It waits {} longer for input.",
        "Look at that rank's storage and loader workers.",
    ),
    StragglerCause.HOST_PAUSE: (
        "Its host runs no op for {} longer.",
        "Look at what that rank does in the pause, such as logging, I/O or garbage collection.",
    ),
    StragglerCause.SLOW_HOST: (
        "Its host takes {} longer over the same calls.",
        "Check that node's CPU load, affinity and NUMA placement.",
    ),
    StragglerCause.SLOW_DEVICE: (
        "The same work takes it {} longer.",
        "Check that device's clocks, power and temperature, and what else runs on it.",
    ),
    StragglerCause.MORE_WORK: (
        "It has {} more work, in other shapes or more calls.",
        "Pack batches by length, or balance the routing.",
    ),
}
_UNKNOWN_REASON_AND_FIX = (
    "The trace does not show why.",
    "Examine that rank's work just before these collectives.",
)


def _late_rank_candidate(context: RuleContext, explanation: Explanation, title: str) -> Candidate:
    late = context.comparison.lateness[context.timeline.rank]
    reason, fix = _REASON_AND_FIX.get(explanation.cause, _UNKNOWN_REASON_AND_FIX)
    return Candidate(
        title=title,
        detail=f"It is last into {format_share(late.last_share)} of its group's collectives, and "
        f"the others wait {format_time(late.late_ns)} a step. "
        + reason.format(format_time(explanation.extra_ns)),
        fix=fix,
        evidence=np.append(explanation.rows[:2], _events_of_calls(context, late.calls)),
        size_ns=late.late_ns,
        change=explanation.change if context.timeline.host.is_traced else None,
        at_most_ns=late.late_ns,
        holds_up_others=True,
    )


def _events_of_calls(context: RuleContext, calls: Ints) -> Ints:
    """The events of those of the job's collective calls that are in this window."""
    row_of_call = {call: row for row, call in enumerate(context.replay_rank.call.tolist())}
    rows = [row_of_call[call] for call in calls.tolist() if call in row_of_call]
    return context.window.tables.collectives.event[rows]


@idle_time_diagnosis
def straggler(context: RuleContext) -> Candidate | None:
    explanation = context.explanation
    if not explanation or explanation.cause == StragglerCause.MORE_WORK:
        return None
    if explanation.cause == StragglerCause.SLOW_DEVICE and not context.window.on_cpu:
        return None
    title = f"Rank {context.timeline.rank} keeps the others waiting"
    return _late_rank_candidate(context, explanation, title)


@diagnosis
def slow_gpu(context: RuleContext) -> Candidate | None:
    explanation = context.explanation
    if not explanation or explanation.cause != StragglerCause.SLOW_DEVICE or context.window.on_cpu:
        return None
    owner = f"Rank {context.timeline.rank}'s {context.platform.device}"
    title = f"{owner} runs the same kernels {explanation.slowdown:.2f}× slower"
    return _late_rank_candidate(context, explanation, title)


@diagnosis
def heavy_stage(context: RuleContext) -> Candidate | None:
    timeline = context.timeline
    by_stage = defaultdict(list)
    for other in context.model.timelines:
        by_stage[context.comparison.stages.get(other.rank)].append(other.workload.per_step_ns)
    # A stage is as heavy as its lightest rank: the rest is a straggler's doing.
    loads = {stage: min(times) for stage, times in by_stage.items()}
    heaviest = max(loads, key=loads.__getitem__)
    mean = np.mean(list(loads.values()))
    load = loads[context.comparison.stages.get(timeline.rank)]
    if loads[heaviest] <= _MIN_HEAVY_STAGE_RATIO * mean or not load:
        return None
    return Candidate(
        title=f"Pipeline stage {heaviest} has more work than the others, which wait for it",
        detail=f"It computes for {format_time(loads[heaviest])} a step, against a mean of "
        f"{format_time(float(mean))}.",
        fix="Move layers from that stage to lighter ones.",
        evidence=context.longest_first(timeline.workload.rows),
        size_ns=max(load - mean, 0),
        change=Change.of_compute(timeline, timeline.computing, float(mean / load)),
    )


@idle_time_diagnosis
def uneven_work(context: RuleContext) -> Candidate | None:
    explanation = context.explanation
    if explanation and explanation.cause == StragglerCause.MORE_WORK:
        title = f"Rank {context.timeline.rank} is given more work than the rest"
        return _late_rank_candidate(context, explanation, title)
    if not (imbalance := find_imbalance(context.model, context.comparison, context.timeline)):
        return None
    return Candidate(
        title="Ranks get unequal work, and each step waits for the busiest",
        detail=f"The busiest rank changes from step to step. It has other shapes or more calls, "
        f"and {format_time(imbalance.excess_ns)} more compute than the mean.",
        fix=_REASON_AND_FIX[StragglerCause.MORE_WORK][1],
        evidence=imbalance.rows,
        size_ns=imbalance.excess_ns,
        change=imbalance.change,
        at_most_ns=imbalance.excess_ns,
    )
