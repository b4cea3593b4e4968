"""Pipeline stages that wait for each other."""

from collections import defaultdict

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.distributed.calls import POINT_TO_POINT
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import Ints
from steplens.core.intervals import Intervals
from steplens.core.units import format_time

_LARGE_BUBBLE = 0.1
_HEAVY = 1.2


@idle_time_diagnosis
def pipeline_bubble(subject: RuleContext) -> Candidate | None:
    stages, timelines = subject.comparison.stages, subject.scene.timelines
    if len({stages.get(timeline.rank) for timeline in timelines}) < 2:
        return None
    # One heavy stage never waits. A bubble idles them all.
    bubble = min(timeline.per_step(_without_work(timeline).length) for timeline in timelines)
    waits = (
        t.per_step((_without_work(t) & t.excerpt.time_of(_sends(t))).length) for t in timelines
    )
    bubble, transfers = min(bubble, max(waits)), _sends(subject.timeline)
    if bubble < _LARGE_BUBBLE * subject.step_ns or not len(transfers):
        return None
    return Candidate(
        title="Every pipeline stage idles while the pipeline fills and drains",
        detail=f"Even the busiest of {len(set(stages.values()))} stages has no work for "
        f"{format_time(bubble)} a step. The estimate takes twice the microbatches, half as large.",
        fix="Use more microbatches, or an interleaved schedule.",
        evidence=subject.longest(transfers),
        size_ns=bubble,
        at_most_ns=bubble / 2,
    )


@diagnosis
def heavy_stage(subject: RuleContext) -> Candidate | None:
    stages, timeline = subject.comparison.stages, subject.timeline
    by_stage = defaultdict(list)
    for each in subject.scene.timelines:
        by_stage[stages.get(each.rank)].append(each.workload.per_step_ns)
    # A stage is as heavy as its lightest rank: the rest is a straggler's doing.
    loads = {stage: min(times) for stage, times in by_stage.items()}
    heaviest, mean = max(loads, key=loads.__getitem__), np.mean(list(loads.values()))
    if loads[heaviest] <= _HEAVY * mean or not (own := loads[stages.get(timeline.rank)]):
        return None
    return Candidate(
        title=f"Pipeline stage {heaviest} has more work than the others, which wait for it",
        detail=f"It computes for {format_time(loads[heaviest])} a step, against a mean of "
        f"{format_time(float(mean))}.",
        fix="Move layers from that stage to lighter ones.",
        evidence=subject.longest(timeline.workload.rows),
        size_ns=max(own - mean, 0),
        change=Change.of_compute(timeline, timeline.computing, float(mean / own)),
    )


def _sends(timeline: Timeline) -> Ints:
    """And receives."""
    table = timeline.excerpt.tables.collectives
    return table.event[table.operation.where(POINT_TO_POINT.__contains__)]


def _without_work(timeline: Timeline) -> Intervals:
    others = np.setdiff1d(timeline.excerpt.tables.collectives.event, _sends(timeline))
    steps = Intervals.covering(timeline.steps.start_ns, timeline.steps.end_ns)
    return steps - timeline.computing_time - timeline.excerpt.time_of(others)
