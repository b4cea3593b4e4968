"""From a capture's events to its steps and phases, with the notes on them."""

import re
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints
from steplens.core.intervals import holding
from steplens.core.monitoring import EVALUATION
from steplens.core.notes import Notes, listed
from steplens.readers.resolve.phases import phases_by_name, resolve_phases
from steplens.readers.steps.loop import Loop
from steplens.readers.steps.markers import Markers, chosen_markers, series_among
from steplens.readers.steps.table import (
    has_lost_work,
    require_few_devices,
    sound_until,
    steps_table,
)
from steplens.readers.steps.tiling import HostSteps, as_marked, host_steps, with_pauses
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
_MAX_NAME_SHOWN = 40


@dataclass(frozen=True)
class StepInputs:
    """What decides a capture's steps, besides its events."""

    format: str
    lost_launches: Ints
    is_truncated: bool
    step_marker: re.Pattern[str] | None = None
    kept: Steps | None = None
    """The steps of a cut, which depend on events that are no longer there."""


def resolve_steps(
    loop: Loop, devices: Devices, args: Args, inputs: StepInputs, notes: Notes
) -> tuple[Steps, Phases]:
    """Also fills in every event's `step` and `phase`."""
    require_few_devices(len(devices))
    events = loop.events
    if inputs.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD):
        notes = Notes()
    if inputs.kept:
        host = HostSteps.of(inputs.kept)
    elif inputs.format == MONITOR_LOG:
        # Only steps that have ended are logged, and time between them is that of lost lines.
        host = as_marked(Markers.of_rows(StepSource.MARKER, events, events.of_kind(Kind.STEP)))
        evaluations = loop.ranges[events.name.take(loop.ranges).where(EVALUATION.__eq__)]
        has_gap = host.start[1:] > host.end[:-1]
        is_pause = has_gap & np.isin(host.end[:-1], events.start_ns[evaluations])
        host = with_pauses(host, np.flatnonzero(is_pause))
    else:
        host = host_steps(loop, inputs.step_marker)
        _note_source(loop, host, inputs, notes)
    complete = _completeness(loop, host, inputs, notes)
    is_compiled = inputs.format.startswith("xplane")
    phases = phases_by_name(events, args) if is_compiled else resolve_phases(events, host)
    steps = steps_table(loop, devices, host, complete, inputs.kept is not None)
    if inputs.kept:
        return inputs.kept, phases
    notes.inform(
        "older_work",
        "{n} device {event was|events were} launched before the capture began, and in no step",
        int(loop.is_older.sum()),
    )
    return steps, phases


def _completeness(loop: Loop, host: HostSteps, inputs: StepInputs, notes: Notes) -> Flags:
    is_step = host.number != NONE
    lossy = has_lost_work(loop, host, inputs.lost_launches)
    cut = host.cut.copy()
    unfinished = holding(host.start, host.end, loop.events.start_ns[loop.cpu_queue.unfinished])
    cut[unfinished[unfinished >= 0]] = True
    if inputs.is_truncated:
        cut |= host.start + host.marker_ns > sound_until(loop)
    notes.inform(
        "steps_cut",
        "{n} {step is|steps are} cut by the start or end of the capture, so incomplete",
        int((cut & is_step).sum()),
    )
    notes.warn(
        "steps_lost_kernels",
        "{n} {step is|steps are} incomplete: over 1% of the launches have no kernel",
        int((lossy & ~cut & is_step).sum()),
    )
    return ~(lossy | cut)


def _note_source(loop: Loop, host: HostSteps, inputs: StepInputs, notes: Notes) -> None:
    sources = [StepSource(code) for code in np.unique(host.source[host.number != NONE]).tolist()]
    if pattern := inputs.step_marker:
        if chosen_markers(loop, pattern):
            notes.inform(STEP_MARKER_NOTE, "steps are those of the marker that was asked for")
        else:
            advice = _suggestions(loop) or "steplens ops and kernels list its names"
            notes.warn(NO_SUCH_MARKER, f"no name matches the step marker; {advice}")
    if StepSource.WINDOW in sources:
        framework = framework_of(inputs.format, loop.events.name.values)
        advice = _suggestions(loop) or way_to_mark_steps(framework, inputs.format)
        notes.warn("no_steps", f"no step can be told, so the whole capture is one window; {advice}")
    elif evidence := [_EVIDENCE[source] for source in sources if source in _EVIDENCE]:
        which = "unmarked steps" if StepSource.MARKER in sources else "steps"
        notes.inform("steps_inferred", f"{which} are inferred from {' and '.join(evidence)}")


def _suggestions(loop: Loop) -> str | None:
    """The ranges that take the most time, those that repeat first, each as a pattern."""
    events = loop.events
    rows = np.append(events.of_kind(Kind.STEP), loop.ranges)
    rows = rows[~events.name.take(rows).where(names.LIBRARY_RANGE.match)]
    series = series_among(events, rows)
    series.sort(key=lambda own: (len(own) < 2, -int(events.duration_ns[own].sum())))
    patterns = [f"'{_as_pattern(events.name[own[0]] or '')}'" for own in series[:_MAX_SUGGESTIONS]]
    return f"--step-marker could take {listed(patterns)}" if patterns else None


def _as_pattern(name: str) -> str:
    """Text that can be pasted between single quotes in a shell, and finds the whole series."""
    escaped = re.sub(r"[][(){}|*+?.^$\\]", r"\\\g<0>", name[:_MAX_NAME_SHOWN])
    return re.sub(r"\d+", r"\\d+", escaped).replace("'", ".")
