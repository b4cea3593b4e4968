"""Steps and their stages: by VisualDL's rule in a Paddle trace, and else from our phases."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from steplens.compat.visualdl.tree import Tree, Type
from steplens.core.arrays import NONE, Ints, group_sums, index_of, renumbering, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals, window_index
from steplens.core.numbers import whole_number
from steplens.core.trees import nearest_ancestor
from steplens.readers.steps.tiling import HostSteps
from steplens.store.capture import Tables
from steplens.store.schema import Phase

WHOLE_STEP = Type.ProfileStep.name


class Stage(IntEnum):
    Dataloader = 0
    Forward = 1
    Backward = 2
    Optimization = 3
    Other = 4


_STAGE_OF_PHASE = {
    Phase.OTHER: Stage.Other,
    Phase.FORWARD: Stage.Forward,
    Phase.BACKWARD: Stage.Backward,
    Phase.OPTIMIZER: Stage.Optimization,
    Phase.INPUT: Stage.Dataloader,
}


@dataclass(frozen=True)
class Ranges:
    """The calls of one stage on the host."""

    step: Ints
    time_ns: Ints


@dataclass(frozen=True)
class Stages:
    """A step is referred to by its position in `numbers`."""

    numbers: list[int]
    host_ns: Ints
    device_ns: Ints
    """The length of each step that device work is measured against."""
    ranges: dict[Stage, Ranges]
    step: Ints
    """Of each event, or none."""
    stage: Ints
    """Of each event; none if it does not count."""

    def host_per_step(self, stage: Stage) -> Ints:
        return group_sums(self.ranges[stage].step, self.ranges[stage].time_ns, len(self.numbers))


def _with_other(ranges: dict[Stage, Ranges], host_ns: Ints) -> dict[Stage, Ranges]:
    present = {stage: own for stage, own in sorted(ranges.items()) if len(own.step)}
    staged = sum(group_sums(own.step, own.time_ns, len(host_ns)) for own in present.values())
    return present | {Stage.Other: Ranges(np.arange(len(host_ns)), host_ns - staged)}


def stages_of_ranges(tree: Tree) -> Stages:
    """A stage is a range directly inside a step."""
    events = tree.events
    steps = tree.rows(Type.ProfileStep)
    is_main = events.track == events.track[steps[0]]
    steps = steps[is_main[steps]]
    position = renumbering(steps, len(events))
    named = np.full(len(events), NONE, np.int8)
    for each in set(Stage) - {Stage.Other}:
        named[tree.type == Type[each.name]] = each
    own = np.flatnonzero((named >= 0) & (take_or(position, events.parent) >= 0))

    parent = events.parent.copy()
    strays = np.flatnonzero(~is_main & (parent < 0) & (tree.type <= Type.CudaRuntime))
    for homes in (steps, own):
        home = _containing(tree, homes, strays)
        parent[strays[home >= 0]] = home[home >= 0]
    is_stage = (named >= 0) & ((parent < 0) | (take_or(position, parent) >= 0))
    # Work has no parent if its launch has none, and the launch may just have been given one.
    rows = np.where(tree.is_work, events.launch, np.arange(len(events)))
    step = take_or(position, nearest_ancestor(parent, position >= 0, rows))
    stage = take_or(named, nearest_ancestor(parent, is_stage, rows), Stage.Other)

    host_ns = events.duration_ns[steps]
    calls = {each: own[named[own] == each] for each in Stage}
    ranges = {each: Ranges(step[rows], events.duration_ns[rows]) for each, rows in calls.items()}
    stated = (whole_number((events.name[row] or "").rpartition("#")[2]) for row in steps)
    numbers = [at if number is None else number for at, number in enumerate(stated)]
    return Stages(numbers, host_ns, host_ns, _with_other(ranges, host_ns), step, stage)


def _containing(tree: Tree, homes: Ints, rows: Ints) -> Ints:
    (opens, closes) = tree.events.spans(homes)
    (start, end) = tree.events.spans(rows)
    at = window_index(opens, closes, start)
    return np.where(end <= take_or(closes, at), take_or(homes, at), NONE)


def stages_of_phases(tree: Tree, tables: Tables, is_compiled: bool) -> Stages:
    """A stage has one call in each step where it occurs."""
    events = tables.events
    steps = tables.steps.take(np.flatnonzero(~tables.steps.is_pause))
    markers = HostSteps.of(steps)
    step = index_of(markers.number, events.step)
    stage = np.array([_STAGE_OF_PHASE[phase] for phase in Phase], np.int8)[events.phase]
    stage[tree.type == Type.Dataloader] = Stage.Dataloader
    stage[step < 0] = NONE

    ranges = {}
    taken = NO_INTERVALS
    for phase in sorted(set(Phase) - {Phase.OTHER}, reverse=True):
        if is_compiled:
            # Its phases table holds the times of device work too.
            spans = events.spans(np.flatnonzero(tree.is_span & (stage == _STAGE_OF_PHASE[phase])))
        else:
            own = tables.phases.phase == phase
            spans = tables.phases.start_ns[own], tables.phases.end_ns[own]
        stretches = Intervals.covering(*spans) - taken
        taken |= stretches
        time_ns = stretches.length_within(markers.start, markers.end)
        launched = step[tree.is_work & (stage == _STAGE_OF_PHASE[phase])]
        present = np.union1d(np.flatnonzero(time_ns), launched)
        ranges[_STAGE_OF_PHASE[phase]] = Ranges(present, time_ns[present])

    host_ns = markers.end - markers.start
    device_ns = np.zeros(len(markers.start), np.int64)
    np.maximum.at(device_ns, index_of(markers.number, steps.step), steps.duration_ns)
    numbers = markers.number.tolist()
    return Stages(numbers, host_ns, device_ns, _with_other(ranges, host_ns), step, stage)
