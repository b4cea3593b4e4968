"""Splits each step of a device in two ways that each add up to it: by activity, and by phase."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.activity import Activity, device_activity
from steplens.analysis.selection import select_steps
from steplens.core.arrays import Ints
from steplens.core.intervals import NO_INTERVALS, Intervals
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Kind, Phase, Steps

PARTS = ("compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns")
DETAILS = ("overlapped_comm_ns", "input_wait_ns")
PHASES = {
    "input_ns": Phase.INPUT,
    "forward_ns": Phase.FORWARD,
    "backward_ns": Phase.BACKWARD,
    "optimizer_ns": Phase.OPTIMIZER,
    "other_ns": Phase.OTHER,
}
FIGURES = (*PARTS, *DETAILS, *PHASES)


@dataclass(frozen=True)
class Breakdown:
    """The figures of each step of one device in one capture."""

    device: str
    steps: Steps
    activity: Activity | None
    """None if the trace does not show the device's work."""
    figures: dict[str, Ints]
    """A value per step, for each of `FIGURES` that can be known."""


def break_down(tables: Tables, wanted: NumberSet | None) -> list[Breakdown]:
    """The breakdown of each device of a capture, for the wanted steps or else for all."""
    breakdowns = []
    for row, measured in enumerate(tables.devices.measured):
        device = tables.devices.device[row] or ""
        steps = select_steps(tables.steps, device, wanted)
        activity = device_activity(tables, device) if measured else None
        figures = _split_by_activity(tables, activity, steps) if activity else {}
        if (activity or device == HOST) and len(tables.phases):
            figures |= _split_by_phase(tables, activity, steps)
        breakdowns.append(Breakdown(device, steps, activity, figures))
    return breakdowns


def _split_by_activity(tables: Tables, activity: Activity, steps: Steps) -> dict[str, Ints]:
    def length(time: Intervals) -> Ints:
        return time.length_within(steps.start_ns, steps.end_ns)

    compute = length(activity.compute.time)
    busy = length(activity.busy)
    exposed_comm = length(activity.compute_or_communication) - compute
    figures = {
        "compute_ns": compute,
        "exposed_comm_ns": exposed_comm,
        "exposed_copy_ns": busy - compute - exposed_comm,
        "idle_ns": steps.duration_ns - busy,
        "overlapped_comm_ns": length(activity.communication.time) - exposed_comm,
    }
    if len(loaders := tables.events.of_kind(Kind.LOADER)):
        loading = tables.events.time_of(loaders)
        figures["input_wait_ns"] = length(activity.busy | loading) - busy
    return figures


def _split_by_phase(tables: Tables, activity: Activity | None, steps: Steps) -> dict[str, Ints]:
    """A busy instant has the phase of the work that runs, and an idle one that of the host."""
    by_priority = sorted(Phase, reverse=True)
    on_device = [activity.compute, activity.communication, activity.copies] if activity else []
    layers = [(phase, work.time_in(phase)) for work in on_device for phase in by_priority]
    layers += [(phase, tables.phases.time_in(phase)) for phase in by_priority]

    totals = {phase: np.zeros(len(steps), np.int64) for phase in Phase}
    covered = NO_INTERVALS
    covered_ns: Ints = np.zeros(len(steps), np.int64)
    for phase, time in layers:
        if len(time.starts):
            covered = covered | time
            before = covered_ns
            covered_ns = covered.length_within(steps.start_ns, steps.end_ns)
            totals[phase] += covered_ns - before
    totals[Phase.OTHER] += steps.duration_ns - covered_ns
    # With no span that names it, input is not known to take no time.
    sees_input = (tables.phases.phase == Phase.INPUT).any()
    return {name: totals[p] for name, p in PHASES.items() if sees_input or p != Phase.INPUT}
