"""Moves the raw records into the events table: classified, sorted and on one clock."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from steplens.core.arrays import (
    MISSING,
    NONE,
    Flags,
    Ints,
    blocks,
    extremes,
    gather,
    group_ids,
    renumbering,
)
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.numbers import natural_key
from steplens.readers.builder.arguments import LIFTED_KEYS, args_table, stated_devices
from steplens.readers.builder.capture import ALLOCATION_NAME, DEVICE_KINDS, RawCapture, RowType
from steplens.readers.resolve.quality import repair_durations, set_aside_wild
from steplens.readers.rows import ID_KEY
from steplens.readers.rules import Rules
from steplens.readers.scan.fields import TrackNames
from steplens.store.args import decode_args
from steplens.store.columns import Text
from steplens.store.order import event_order
from steplens.store.schema import (
    Args,
    ArgValues,
    Counters,
    Events,
    Kind,
    Tracks,
    among,
)
from steplens.taxonomy import events as names
from steplens.taxonomy.steps import STEP_MARKER
from steplens.taxonomy.tags import LAUNCHES, Tag, tag_pattern

# A host span whose name matches one of these is of that kind, whatever its reader said.
_HOST_NAMES = (
    (STEP_MARKER, Kind.STEP),
    (names.LOADER, Kind.LOADER),
    (Tag.CPU_COLLECTIVE.regex, Kind.HOST_COLLECTIVE),
    (names.LIBRARY_ANNOTATION, Kind.ANNOTATION),
)
_REFINED_KINDS = {Kind.OP, Kind.ANNOTATION, Kind.SPAN, Kind.PYTHON, Kind.RUNTIME}
_REFINED_KINDS |= {Kind.KERNEL, Kind.INSTANT}
# Copies and memsets are left out, because those of zero bytes rightly have no device work.
_LAUNCH = tag_pattern(*LAUNCHES)

_Place = tuple[str | None, str, str]
"""Device, pid and tid. GPU 0's stream 0 is not thread 0 of process 0."""


@dataclass(frozen=True)
class Flows:
    """The rows of flows, sorted so that those of one arrow are adjacent and in order."""

    kind: Text
    id: Ints
    type: Ints
    """The `RowType` of each row."""
    track: Ints
    time: Ints


@dataclass(frozen=True)
class Sorted:
    """The tables that need no links between events. The columns that do are still empty."""

    origin_ns: int
    tracks: Tracks
    events: Events
    args: Args
    values: ArgValues
    counters: Counters
    flows: Flows


def sort_records(raw: RawCapture, rules: Rules, notes: Notes) -> Sorted:
    """Uses `raw` up: each of its columns is freed once moved, which halves peak memory."""
    kind = _kinds(raw, rules)
    repair_durations(raw.duration, raw.by_head(lambda h: h.is_span, bool), notes)
    placed = _placed(raw, kind, notes)
    origin = extremes(raw.start, placed)[0]
    tracks, track = assign_tracks(raw, placed)
    counter_rows = _counter_rows(raw)
    counters = counters_table(raw, counter_rows[placed[counter_rows]], track, origin)
    flows = _sort_flows(raw, track, origin)

    # What is not an event sorts onto a track after the last, and is cut off there.
    placed[counter_rows] = False
    track[~placed], raw.start[~placed] = len(tracks), origin
    raw.start -= origin
    # Sorting releases the GIL, so the arguments are decoded meanwhile.
    with ThreadPoolExecutor(1) as helper:
        sorting = helper.submit(event_order, track, raw.start, raw.duration, kind)
        raw.args.codes[~placed] = NONE
        raw.args = raw.args.compacted()
        args = args_table(raw.args.values)
    order = sorting.result()[: np.count_nonzero(placed)]
    del sorting
    categories = Text.of(head.category for head in raw.heads)

    def move_arguments() -> ArgValues:
        values = _arg_values(raw, renumbering(order, len(placed)))
        raw.args = raw.args.take(order)
        return values

    # Gathers release the GIL, so the arguments move on one core while the rest move on another.
    with ThreadPoolExecutor(1) as helper:
        values = helper.submit(move_arguments)
        track, kind = gather(track, order), gather(kind, order)
        raw.start = gather(raw.start, order)
        raw.duration = gather(raw.duration, order)
        raw.name = raw.name.take(order).compacted()
        category = categories.take(gather(raw.head, order)).compacted()
        raw.head = raw.head[:0].copy()
    parent, frame, launch, step = (np.full(len(order), NONE, np.int32) for _ in range(4))
    events = Events(
        *(track, kind, raw.name, category, raw.start, raw.duration, parent, frame, launch, step),
        phase=np.zeros(len(order), np.uint8),
        args=raw.args.codes,
    )
    return Sorted(origin, tracks, events, args, values.result(), counters, flows)


def _kinds(raw: RawCapture, rules: Rules) -> Ints:
    stated = raw.by_head(lambda head: head.kind, np.uint8)
    kind = stated.copy()
    for each in _REFINED_KINDS.intersection(head.kind for head in raw.heads):
        rows = np.flatnonzero(stated == int(each))
        kind[rows] = raw.name.take(rows).map(partial(_refine_kind, rules, each), np.uint8, each)
    return kind


def _refine_kind(rules: Rules, kind: Kind, name: str) -> Kind:
    """The kind of an event, given the kind that its reader stated and its name."""
    if kind == Kind.KERNEL:
        return Kind.COLLECTIVE if rules.collective(name) else kind
    if kind == Kind.PYTHON:
        return Kind.MODULE if name.startswith(names.MODULE_FRAME_PREFIX) else kind
    if kind == Kind.RUNTIME:
        return Kind.LAUNCH if _LAUNCH.search(name) else kind
    if kind == Kind.INSTANT:
        return Kind.ALLOCATION if name == ALLOCATION_NAME else kind
    return next((found for pattern, found in _HOST_NAMES if pattern.match(name)), kind)


def _sort_flows(raw: RawCapture, track: Ints, origin: int) -> Flows:
    rows = raw.rows_where(lambda head: head.type <= RowType.FLOW_END)
    rows = rows[raw.start[rows] != MISSING]
    kinds = Text.of(head.category for head in raw.heads)
    types = np.array([head.type for head in raw.heads], np.int8)
    head = raw.head[rows]
    ids = raw.values_of(ID_KEY, rows, 0)
    order = np.lexsort((types[head], raw.start[rows], ids, kinds.codes[head]))
    rows = rows[order]
    head = head[order]
    return Flows(kinds.take(head), ids[order], types[head], track[rows], raw.start[rows] - origin)


def _placed(raw: RawCapture, kind: Ints, notes: Notes) -> Flags:
    """The records that take a place on a track."""
    placed: Flags = raw.by_head(lambda head: head.type in (RowType.EVENT, RowType.COUNTER), bool)
    placed[empty := empty_counters(raw)] = False
    notes.inform(
        "empty_counters", "skipped {n} counter {record|records} with no number", len(empty)
    )
    on_host = ~among(kind, *DEVICE_KINDS)
    has_records = placed.any()
    set_aside_wild(raw.start, raw.duration, placed, on_host, notes)
    if has_records and not placed.any():
        raise SteplensError(
            "no event has a usable `ts`: each is missing or over 4e15, as a time in nanoseconds "
            "is; write `ts` and `dur` in microseconds"
        )
    if not placed.any():
        cause = "it is truncated before its first event" if raw.is_truncated else "it has no events"
        raise SteplensError(cause)
    return placed


def _arg_values(raw: RawCapture, new_row: Ints) -> ArgValues:
    event = gather(new_row, raw.value_row)
    kept = (event >= 0) & (raw.value_key != ID_KEY)
    raw.value_row = raw.value_row[:0].copy()
    value, raw.value = raw.value[kept], raw.value[:0].copy()
    return ArgValues(event[kept], Text(raw.value_key[kept].astype(np.int32), LIFTED_KEYS), value)


def assign_tracks(raw: RawCapture, placed: Flags) -> tuple[Tracks, Ints]:
    """The tracks of the `placed` rows, and the track of every row that lies on one of them."""
    head_on_device = np.array([head.kind in DEVICE_KINDS for head in raw.heads], bool)
    on_device = gather(head_on_device, raw.head)
    used = np.zeros(len(raw.heads), bool)
    for block in blocks(len(placed)):
        used[raw.head[block][placed[block]].astype(np.intp)] = True
    used &= ~head_on_device
    threads: list[_Place] = [(None, head.pid, head.tid) for head in raw.heads]

    device_rows = np.flatnonzero(placed & on_device)
    stated = stated_devices(raw.args.take(device_rows))
    stream, examples = _distinct(raw.head[device_rows], stated.codes)
    streams: list[_Place] = []
    for example in examples.tolist():
        head = raw.heads[raw.head[device_rows[example]]]
        streams.append((stated[example] or head.pid, head.pid, head.tid))

    places = sorted({*streams, *(threads[code] for code in np.flatnonzero(used))}, key=_order)
    number = {place: index for index, place in enumerate(places)}
    # A flow that ends on a stream says only its pid and tid.
    by_ids = {(None, *place[1:]): number[place] for place in streams} | number
    track = gather(np.array([by_ids.get(place, NONE) for place in threads], np.int32), raw.head)
    track[device_rows] = np.array([number[place] for place in streams], np.int32).take(stream)
    return _table(places, raw.track_names), track


def _distinct(head: Ints, device: Ints) -> tuple[Ints, Ints]:
    """`group_ids`, but without a sort in the usual case that the head settles the device."""
    example = np.full(int(head.max(initial=0)) + 1, NONE)
    example[head] = np.arange(len(head))
    if not np.array_equal(device[example[head]], device):
        return group_ids(head, device)
    return (np.cumsum(example >= 0) - 1)[head], example[example >= 0]


def _order(place: _Place) -> tuple[object, ...]:
    device, pid, tid = place
    return device is not None, natural_key(device or ""), natural_key(pid), natural_key(tid)


def _table(places: list[_Place], track_names: TrackNames) -> Tracks:
    return Tracks.of(
        [
            {
                "device": device,
                "pid": pid,
                "tid": tid,
                "process": track_names.get((pid, None)),
                "name": track_names.get((pid, tid)),
            }
            for device, pid, tid in places
        ]
    )


def _counter_rows(raw: RawCapture) -> Ints:
    return raw.rows_where(lambda head: head.type == RowType.COUNTER)


def empty_counters(raw: RawCapture) -> Ints:
    """The counter records that hold no number."""
    if not len(rows := _counter_rows(raw)):
        return rows
    has_number = raw.args.take(rows).where(lambda text: any(_series(text)))
    return rows.compress(~has_number & ~np.isin(rows, raw.value_row[raw.value_key != ID_KEY]))


def counters_table(raw: RawCapture, rows: Ints, track: Ints, origin: int) -> Counters:
    """A row for each series of each counter record."""
    if not len(rows):
        return Counters.of()
    args = raw.args.take(rows)
    decoded = {code: list(_series(args.values[code])) for code in args.used().tolist()}
    owners: list[int] = []
    series: list[str] = []
    samples: list[float] = []
    for row, code in zip(rows.tolist(), args.codes.tolist(), strict=True):
        for name, sample in decoded.get(code, ()):
            owners.append(row)
            series.append(name)
            samples.append(sample)
    # A series may have the name of a lifted argument, such as `Bytes`.
    lifted = np.flatnonzero(np.isin(raw.value_row, rows) & (raw.value_key != ID_KEY))
    owner = np.append(np.array(owners, np.int64), raw.value_row[lifted])
    table = Counters(
        track=track[owner],
        name=raw.name.take(owner).compacted(),
        series=Text.of([*series, *(LIFTED_KEYS[key] for key in raw.value_key[lifted])]).compacted(),
        time_ns=raw.start[owner] - origin,
        value=np.append(np.array(samples, np.float64), raw.value[lifted]),
    )
    return table.take(
        np.lexsort((table.time_ns, table.series.codes, table.name.codes, table.track))
    )


def _series(text: str) -> Iterator[tuple[str, float]]:
    for name, value in decode_args(text).items():
        try:
            if math.isfinite(sample := float(value)):
                yield name, sample
        except (TypeError, ValueError, OverflowError):
            continue
