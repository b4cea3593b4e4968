"""Finds a capture's steps and phases with the `steps` package, and writes the notes on them."""

import re
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints
from steplens.core.intervals import window_index
from steplens.core.monitoring import EVALUATION
from steplens.core.notes import Notes, format_list
from steplens.readers.resolve.phases import phases_by_name, resolve_phases
from steplens.readers.steps.loop import LoopActivity
from steplens.readers.steps.markers import Markers, find_chosen_markers, group_by_series
from steplens.readers.steps.table import (
    has_lost_work,
    require_few_devices,
    steps_table,
    trusted_until,
)
from steplens.readers.steps.tiling import (
    HostSteps,
    find_host_steps,
    insert_pauses,
    steps_from_markers,
)
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG, STEP_MARKER_NOTE
from steplens.store.schema import Args, Devices, Kind, Phases, Steps, StepSource
from steplens.taxonomy import steps as names
from steplens.taxonomy.platforms import framework_of, way_to_mark_steps

NO_SUCH_MARKER = "no_such_marker"
STEP_NOTES = (
    *("steps_inferred", "no_steps", "steps_renumbered", "steps_cut", "steps_lost_kernels"),
    *("older_work", STEP_MARKER_NOTE, NO_SUCH_MARKER),
)
_EVIDENCE = {
    StepSource.OPTIMIZER: "optimizer steps",
    StepSource.SERVING: "the engine's own ranges",
    StepSource.TRAINER: "the trainer's own ranges",
    StepSource.GRAPH: "replays of a graph",
    StepSource.REPETITION: "work that repeats",
}
_MAX_SUGGESTIONS = 4
_MAX_SHOWN_CHARS = 40


@dataclass(frozen=True)
class StepInputs:
    """What decides a capture's steps, besides its events."""

    format: str
    lost_launches: Ints
    is_truncated: bool
    step_marker: re.Pattern[str] | None = None
    recorded_steps: Steps | None = None
    """The steps that an export recorded, which may depend on events that were cut away."""


def resolve_steps(
    loop: LoopActivity, devices: Devices, args: Args, inputs: StepInputs, notes: Notes
) -> tuple[Steps, Phases]:
    """Builds the tables of steps and phases, and fills in every event's `step` and `phase`."""
    require_few_devices(len(devices))
    events = loop.events
    if inputs.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD):
        notes = Notes()
    if inputs.recorded_steps:
        host = HostSteps.of(inputs.recorded_steps)
    elif inputs.format == MONITOR_LOG:
        # Only steps that have ended are logged, and time between them is that of lost lines.
        markers = Markers.of_rows(StepSource.MARKER, events, events.of_kind(Kind.STEP))
        host = steps_from_markers(markers)
        evaluations = events.with_name(loop.ranges, EVALUATION.__eq__)
        has_gap = host.start[1:] > host.end[:-1]
        is_pause = has_gap & np.isin(host.end[:-1], events.start_ns[evaluations])
        host = insert_pauses(host, np.flatnonzero(is_pause))
    else:
        chosen = _choose_markers(loop, inputs.step_marker, notes) if inputs.step_marker else None
        host = find_host_steps(loop, chosen, marked_only=bool(inputs.step_marker))
        _note_source(loop, host, inputs, notes)
    complete = _completeness(loop, host, inputs, notes)
    is_compiled = inputs.format.startswith("xplane")
    phases = phases_by_name(events, args) if is_compiled else resolve_phases(events, host)
    steps = steps_table(loop, devices, host, complete, inputs.recorded_steps is not None)
    if inputs.recorded_steps:
        return inputs.recorded_steps, phases
    notes.info(
        "older_work",
        "{n} device {event was|events were} launched before the capture began, and in no step",
        int(loop.is_older.sum()),
    )
    return steps, phases


def _completeness(loop: LoopActivity, host: HostSteps, inputs: StepInputs, notes: Notes) -> Flags:
    is_step = host.number != NONE
    has_lost = has_lost_work(loop, host, inputs.lost_launches)
    cut = host.cut.copy()
    unfinished = window_index(host.start, host.end, loop.events.start_ns[loop.cpu_queue.unfinished])
    cut[unfinished[unfinished >= 0]] = True
    if inputs.is_truncated:
        cut |= host.start + host.marker_ns > trusted_until(loop)
    notes.info(
        "steps_cut",
        "{n} {step is|steps are} cut by the start or end of the capture, so incomplete",
        int((cut & is_step).sum()),
    )
    notes.warn(
        "steps_lost_kernels",
        "{n} {step is|steps are} incomplete: over 1% of the launches have no kernel",
        int((has_lost & ~cut & is_step).sum()),
    )
    return ~(has_lost | cut)


def _choose_markers(loop: LoopActivity, pattern: re.Pattern[str], notes: Notes) -> Markers | None:
    if chosen := find_chosen_markers(loop, pattern):
        notes.info(STEP_MARKER_NOTE, "steps are those of the marker that was asked for")
    else:
        advice = _suggest_markers(loop) or "steplens ops and kernels list its names"
        notes.warn(NO_SUCH_MARKER, f"no name matches the step marker; {advice}")
    return chosen


def _note_source(loop: LoopActivity, host: HostSteps, inputs: StepInputs, notes: Notes) -> None:
    sources = [StepSource(code) for code in np.unique(host.source[host.number != NONE]).tolist()]
    if StepSource.WINDOW in sources:
        framework = framework_of(inputs.format, loop.events.name.values)
        advice = _suggest_markers(loop) or way_to_mark_steps(framework, inputs.format)
        notes.warn("no_steps", f"no step can be told, so the whole capture is one window; {advice}")
    elif evidence := [_EVIDENCE[source] for source in sources if source in _EVIDENCE]:
        which = "unmarked steps" if StepSource.MARKER in sources else "steps"
        notes.info("steps_inferred", f"{which} are inferred from {' and '.join(evidence)}")


def _suggest_markers(loop: LoopActivity) -> str | None:
    """Advice that lists the longest ranges as patterns for `--step-marker`, repeated ones first."""
    events = loop.events
    rows = np.append(events.of_kind(Kind.STEP), loop.ranges)
    rows = rows[~events.name.take(rows).where(names.LIBRARY_RANGE.match)]
    series = group_by_series(events, rows)
    series.sort(key=lambda group: (len(group) < 2, -int(events.duration_ns[group].sum())))
    patterns = [_as_pattern(events.name[group[0]] or "") for group in series[:_MAX_SUGGESTIONS]]
    return f"--step-marker could take {format_list(patterns)}" if patterns else None


def _as_pattern(name: str) -> str:
    """A pattern that matches a name's whole series, in single quotes for a shell."""
    escaped = re.sub(r"[][(){}|*+?.^$\\]", r"\\\g<0>", name[:_MAX_SHOWN_CHARS])
    pattern = re.sub(r"\d+", r"\\d+", escaped).replace("'", ".")
    return f"'{pattern}'"
