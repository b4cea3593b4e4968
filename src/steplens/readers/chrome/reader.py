"""Makes a capture of trace-event records, whether they were read or translated."""

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.errors import LimitError
from steplens.core.notes import Notes
from steplens.readers.chrome import vocabulary
from steplens.readers.chrome.collectives import collectives_table
from steplens.readers.chrome.devices import find_devices
from steplens.readers.chrome.events import sort_records
from steplens.readers.chrome.exported import EXPORT_KEY, ExportedCapture
from steplens.readers.chrome.header import HEADER_KEYS, Header
from steplens.readers.chrome.launches import link_launches
from steplens.readers.chrome.links import links_table
from steplens.readers.chrome.process import describe_process
from steplens.readers.chrome.samples import allocations_table, allocator_states_table
from steplens.readers.chrome.thinning import note_thinning
from steplens.readers.chrome.waits import waits_table
from steplens.readers.resolve.gaps import note_gaps
from steplens.readers.resolve.timing import clip_runaway_work
from steplens.readers.rules import Rules
from steplens.readers.scan.raw import RawTrace, Wanted
from steplens.readers.steps.loop import Loop
from steplens.readers.steps.resolve import STEP_NOTES, StepInputs, resolve_steps
from steplens.store.capture import (
    CUT_NOTE,
    FLIGHT_RECORD,
    MEMORY_SNAPSHOT,
    MONITOR_LOG,
    Capture,
    CaptureInfo,
    Tables,
)
from steplens.store.columns import Text
from steplens.store.nesting import nest
from steplens.store.schema import HOST, ArgValues, Kind, among

WANTED = Wanted((*HEADER_KEYS, EXPORT_KEY), vocabulary.LIFTED_KEYS, vocabulary.is_needed)
_GENERIC_KINDS = (Kind.SPAN, Kind.INSTANT, Kind.PROFILER)


def capture_of(
    raw: RawTrace, exported: ExportedCapture | None, rules: Rules, notes: Notes
) -> Capture:
    header = Header(raw.header)
    records = sort_records(raw, rules, notes)
    # Any two captures must lie within 63 bits of each other, with room for their events.
    if not -(2**61) < (origin_ns := (header.base_ns or 0) + records.origin_ns) < 2**62:
        raise LimitError(
            "its clock shows a time before 1897 or after 2116; see that `ts` is in microseconds, "
            "and `baseTimeNanoseconds` in nanoseconds"
        )
    events = records.events
    is_pytorch = not among(events.kind, *_GENERIC_KINDS).all()
    is_dump = raw.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD)
    nest(events)
    lost = link_launches(events, records.values)
    values = _with_recorded(records.values, *clip_runaway_work(events, notes))

    allocations = allocations_table(events, records.args, values)
    kept_steps = None
    if exported and exported.steps:
        kept_steps = exported.steps_table(records.origin_ns)
        if any(note.kind == CUT_NOTE for note in exported.notes):
            # What a cut lacks was cut away, not lost.
            lost = lost[:0]
        labels = list(kept_steps.device.values)
        devices = header.devices(labels, exported.measured, is_host=labels == [HOST])
    elif is_dump:
        labels = list(allocations.device.compacted().values) or [HOST]
        devices = header.devices(labels, measured=False, is_host=False)
    elif raw.format == MONITOR_LOG:
        devices = header.devices([HOST], measured=False, is_host=True)
    else:
        devices = find_devices(records, allocations, header, is_pytorch, notes)
    format_ = raw.format or ("pytorch" if is_pytorch else "chrome")
    marker = rules.step_marker
    inputs = StepInputs(format_, lost, raw.truncated, marker, None if marker else kept_steps)
    loop = Loop(events, records.tracks, values, records.args)
    steps, phases = resolve_steps(loop, devices, records.args, inputs, notes)
    del loop
    groups = header.groups()
    tables = Tables(
        devices=devices,
        groups=groups,
        tracks=exported.named_tracks(records.tracks) if exported else records.tracks,
        events=events,
        args=records.args,
        arg_values=values,
        collectives=collectives_table(events, records.args, values, groups, rules, notes),
        waits=waits_table(events, records.tracks, records.args, values),
        links=links_table(events, values, records.flows, notes),
        steps=steps,
        phases=phases,
        counters=records.counters,
        allocations=allocations,
        allocator_states=allocator_states_table(events, records.args, values),
    )
    note_gaps(tables, lost, raw.format, notes)
    note_thinning(events, values, notes)
    if exported:
        found = {note.kind for note in notes.templates()}
        found.update(() if inputs.kept else STEP_NOTES)
        notes.extend(note for note in exported.notes if note.kind not in found)
    info = CaptureInfo(
        format=format_,
        origin_ns=origin_ns,
        length_ns=int(events.start_ns.max(initial=0)),
        entries=raw.entries,
        rank=header.rank,
        world_size=header.world_size,
        metadata=header.metadata,
        is_export=exported is not None,
        notes=notes.templates(),
        process=describe_process(tables, header.base_ns or 0, raw.truncated),
    )
    return Capture(info, tables)


def _with_recorded(values: ArgValues, clipped: Ints, durations: Ints) -> ArgValues:
    """Keeps the duration that the file gave to each clipped event, as one more argument."""
    if not len(clipped):
        return values
    key = np.full(len(clipped), vocabulary.Key.RECORDED_DURATION, np.int32)
    return ArgValues(
        event=np.append(values.event, clipped),
        key=Text(np.append(values.key.codes, key), values.key.values),
        value=np.append(values.value, durations),
    )
