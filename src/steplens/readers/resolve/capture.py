"""Turns a `RawCapture` of any format into a `Capture`. Read `resolve_capture` for the order."""

import re

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.errors import LimitError
from steplens.core.notes import Notes
from steplens.readers.builder.arguments import KEY_CODES, Arg
from steplens.readers.builder.capture import RawCapture
from steplens.readers.resolve.collectives import collectives_table
from steplens.readers.resolve.devices import allocations_table, allocator_states_table, find_devices
from steplens.readers.resolve.events import sort_rows
from steplens.readers.resolve.links import EXTERNAL_IDS, link_launches, links_table, waits_table
from steplens.readers.resolve.quality import clip_overlong_work, note_dropped_ops, note_gaps
from steplens.readers.resolve.steps import STEP_NOTES, StepInputs, resolve_steps
from steplens.readers.rules import TraceRules
from steplens.readers.steps.loop import LoopActivity
from steplens.store.capture import (
    CUT_NOTE,
    FLIGHT_RECORD,
    MEMORY_SNAPSHOT,
    MONITOR_LOG,
    Capture,
    CaptureInfo,
    ProcessInfo,
    Tables,
)
from steplens.store.columns import Text
from steplens.store.nesting import nest
from steplens.store.schema import DEVICE_WORK, HOST, ArgValues, Kind, StepSource, among

_GENERIC_KINDS = (Kind.SPAN, Kind.INSTANT, Kind.PROFILER)
# A tool that merges traces may put a label before the pid.
_PID = re.compile(r"(?<![0-9-])[1-9][0-9]{0,17}$")
_MAX_COLLECTIVES = 48
_MAX_OP_IDS = 4096


def resolve_capture(raw: RawCapture, rules: TraceRules, notes: Notes) -> Capture:
    """Sorts and links the events of `raw`, whose columns it consumes, and builds all tables.

    `notes` holds what went wrong while the capture was read. The capture gets those and its own.
    """
    metadata = raw.metadata
    exported = raw.exported
    notes.extend(raw.notes.templates())
    ordered = sort_rows(raw, rules, notes)
    # Any two captures must lie within 63 bits of each other, with room for their events.
    if not -(2**61) < (origin_ns := (metadata.base_ns or 0) + ordered.origin_ns) < 2**62:
        raise LimitError(
            "its clock shows a time before 1897 or after 2116; see that `ts` is in microseconds, "
            "and `baseTimeNanoseconds` in nanoseconds"
        )
    events = ordered.events
    is_pytorch = not events.is_kind(*_GENERIC_KINDS).all()
    is_dump = raw.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD)
    nest(events)
    lost = link_launches(events, ordered.values)
    values = _add_recorded_durations(ordered.values, *clip_overlong_work(events, notes))

    allocations = allocations_table(events, ordered.args, values)
    recorded_steps = None
    if exported and exported.steps:
        recorded_steps = exported.steps_table(ordered.origin_ns)
        if any(note.kind == CUT_NOTE for note in exported.notes):
            # The work that a cut lacks was removed on purpose, and not lost.
            lost = lost[:0]
        labels = list(recorded_steps.device.values)
        devices = metadata.devices(labels, exported.measured, is_host=labels == [HOST])
    elif is_dump:
        labels = list(allocations.device.compacted().values) or [HOST]
        devices = metadata.devices(labels, measured=False, is_host=False)
    elif raw.format == MONITOR_LOG:
        devices = metadata.devices([HOST], measured=False, is_host=True)
    else:
        devices = find_devices(ordered, allocations, metadata, is_pytorch, notes)
    format_ = raw.format or ("pytorch" if is_pytorch else "chrome")
    marker = rules.step_marker
    inputs = StepInputs(format_, lost, raw.is_truncated, marker, None if marker else recorded_steps)
    loop = LoopActivity(events, ordered.tracks, values, ordered.args)
    steps, phases = resolve_steps(loop, devices, ordered.args, inputs, notes)
    del loop
    groups = metadata.groups()
    tables = Tables(
        devices=devices,
        groups=groups,
        tracks=exported.restore_track_names(ordered.tracks) if exported else ordered.tracks,
        events=events,
        args=ordered.args,
        arg_values=values,
        collectives=collectives_table(events, ordered.args, values, groups, rules, notes),
        waits=waits_table(events, ordered.tracks, ordered.args, values),
        links=links_table(events, values, ordered.flows, notes),
        steps=steps,
        phases=phases,
        counters=ordered.counters,
        allocations=allocations,
        allocator_states=allocator_states_table(events, ordered.args, values),
    )
    note_gaps(tables, lost, raw.format, notes)
    note_dropped_ops(events, values, notes)
    if exported:
        found = {note.kind for note in notes.templates()}
        found.update(() if inputs.recorded_steps else STEP_NOTES)
        notes.extend(note for note in exported.notes if note.kind not in found)
    info = CaptureInfo(
        format=format_,
        origin_ns=origin_ns,
        length_ns=int(events.start_ns.max(initial=0)),
        entries=raw.entries,
        rank=metadata.rank,
        world_size=metadata.world_size,
        metadata=dict(metadata.settings),
        is_export=exported is not None,
        notes=notes.templates(),
        process=_describe_process(tables, raw),
        section=raw.section,
    )
    return Capture(info, tables)


def _add_recorded_durations(values: ArgValues, clipped: Ints, durations: Ints) -> ArgValues:
    """Keeps the duration that the file gave to each clipped event, as one more argument."""
    if not len(clipped):
        return values
    key = np.full(len(clipped), KEY_CODES[Arg.RECORDED_DURATION], np.int32)
    return ArgValues(
        event=np.append(values.event, clipped),
        key=Text(np.append(values.key.codes, key), values.key.values),
        value=np.append(values.value, durations),
    )


def _describe_process(tables: Tables, raw: RawCapture) -> ProcessInfo:
    """Gathers the evidence by which captures are grouped into processes, jobs and runs."""
    events = tables.events
    work = events.of_kind(*DEVICE_WORK)
    if not len(work):
        work = events.of_kind(Kind.OP)
    starts = events.start_ns.take(work)
    collectives = _first_collectives(tables)
    marks = [starts.min(), starts.max()] if len(work) else []
    numbers = tables.steps.step[(tables.steps.source == StepSource.MARKER) & ~tables.steps.is_pause]
    is_on_host = tables.devices.device.tolist() == [HOST]
    return ProcessInfo(
        pid=_main_pid(tables),
        is_host_only=raw.exported.is_helper if raw.exported else is_on_host,
        is_truncated=raw.is_truncated,
        is_merged=raw.is_merged,
        job=raw.exported.job if raw.exported else None,
        base_ns=raw.metadata.base_ns or 0,
        end_ns=int(tables.steps.end_ns.max(initial=0)),
        step_numbers=_value_range(numbers),
        op_ids=_value_range(_sample_op_ids(tables)),
        work=(len(work), int(events.duration_ns.take(work).sum())),
        marks_ns=(*map(int, marks), *(start for start, _ in collectives[:1])),
        collectives_ns=collectives,
    )


def _main_pid(tables: Tables) -> int | None:
    """The pid of the host thread with the most events. Python's frames may all have pid 0."""
    tracks = tables.tracks
    bounds = np.arange(len(tracks) + 1, dtype=tables.events.track.dtype)
    counts = np.diff(np.searchsorted(tables.events.track, bounds))
    for track in np.argsort(-counts, kind="stable").tolist():
        if tracks.device[track] is None and (pid := _PID.search(tracks.pid[track] or "")):
            return int(pid[0])
    return None


def _first_collectives(tables: Tables) -> tuple[tuple[int, int], ...]:
    starts, ends = tables.events.spans(tables.collectives.event)
    first = np.argsort(ends, kind="stable")[:_MAX_COLLECTIVES]
    return tuple(zip(starts[first].tolist(), ends[first].tolist(), strict=True))


def _sample_op_ids(tables: Tables) -> Ints:
    values = tables.arg_values
    keys = values.key.codes[:_MAX_OP_IDS]
    rows = np.flatnonzero(np.isin(keys, [KEY_CODES[key] for key in EXTERNAL_IDS]))
    ids = values.value[rows[among(tables.events.kind[values.event[rows]], Kind.OP)]]
    return ids[ids > 0]


def _value_range(values: Ints) -> tuple[int, int] | None:
    return (int(values.min()), int(values.max())) if len(values) else None
