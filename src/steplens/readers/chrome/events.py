"""Moves the raw records into the events table: classified, sorted and on one clock."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, extremes, gather, renumbering
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes, listed
from steplens.readers.chrome import vocabulary as words
from steplens.readers.chrome.args import args_table
from steplens.readers.chrome.links import Flows
from steplens.readers.chrome.pairs import join_pairs
from steplens.readers.chrome.samples import counters_table, empty_counters
from steplens.readers.chrome.tracks import assign_tracks
from steplens.readers.resolve.timing import repair_durations, set_aside_wild
from steplens.readers.rules import Rules
from steplens.readers.scan.batch import ID_KEY
from steplens.readers.scan.raw import RawTrace
from steplens.store.columns import Text
from steplens.store.order import event_order
from steplens.store.schema import Args, ArgValues, Counters, Events, Kind, Tracks, among

_EVENT_PHASES = (*words.SPAN_PHASES, *words.INSTANT_PHASES)
_UNDERSTOOD = (*_EVENT_PHASES, *words.END_PHASES, *words.FLOW_PHASES, "C", "M")
_NAMED_KINDS = (Kind.OP, Kind.ANNOTATION, Kind.SPAN, Kind.PYTHON, Kind.RUNTIME, Kind.INSTANT)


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


def sort_records(raw: RawTrace, rules: Rules, notes: Notes) -> Sorted:
    """Uses `raw` up: each of its columns is freed once moved, which halves peak memory."""
    _note_unread(raw, notes)
    join_pairs(raw, notes)
    kind = _kinds(raw, rules)
    repair_durations(raw.duration, raw.by_head(lambda h: h.phase in words.SPAN_PHASES, bool), notes)
    placed = _placed(raw, kind, notes)
    origin = extremes(raw.start, placed)[0]
    tracks, track = assign_tracks(raw, placed)
    counter_rows = raw.rows_with("C")
    counters = counters_table(raw, counter_rows[placed[counter_rows]], track, origin)
    flows = Flows.of(raw, track, origin)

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


def _note_unread(raw: RawTrace, notes: Notes) -> None:
    if unread := sorted({head.phase for head in raw.heads} - set(_UNDERSTOOD)):
        notes.inform(
            "unread_records",
            f"skipped {{n}} {{record|records}} of a type that has no table (ph {listed(unread)})",
            len(raw.rows_with(*unread)),
        )


def _kinds(raw: RawTrace, rules: Rules) -> Ints:
    def of_kernel(name: str) -> Kind:
        return Kind.COLLECTIVE if rules.collective(name) else Kind.KERNEL

    coarse = raw.by_head(words.kind_of, np.uint8)
    kind = coarse.copy()
    for each in set(map(words.kind_of, raw.heads)) & {*_NAMED_KINDS, Kind.KERNEL}:
        rows = np.flatnonzero(coarse == int(each))
        refine = of_kernel if each == Kind.KERNEL else partial(words.refined, each)
        kind[rows] = raw.name.take(rows).map(refine, np.uint8, each)
    if words.files_ranges_as_ops(raw):
        rows = np.flatnonzero(kind == Kind.OP)
        rows = rows[~raw.name.take(rows).where(words.OP_NAME.search)]
        # An autograd function has a plain name too, and a sequence number.
        kind[rows[raw.values_of(words.Key.SEQUENCE, rows, NONE) < 0]] = Kind.ANNOTATION
    return kind


def _placed(raw: RawTrace, kind: Ints, notes: Notes) -> Flags:
    """The records that take a place on a track."""
    placed: Flags = raw.by_head(lambda head: head.phase in (*_EVENT_PHASES, "C"), bool)
    placed[empty := empty_counters(raw)] = False
    notes.inform(
        "empty_counters", "skipped {n} counter {record|records} with no number", len(empty)
    )
    on_host = ~among(kind, *words.DEVICE_KINDS)
    has_records = placed.any()
    set_aside_wild(raw.start, raw.duration, placed, on_host, notes)
    if has_records and not placed.any():
        raise SteplensError(
            "no event has a usable `ts`: each is missing or over 4e15, as a time in nanoseconds "
            "is; write `ts` and `dur` in microseconds"
        )
    if not placed.any():
        cause = "it is truncated before its first event" if raw.truncated else "it has no events"
        raise SteplensError(cause)
    return placed


def _arg_values(raw: RawTrace, new_row: Ints) -> ArgValues:
    event = gather(new_row, raw.value_row)
    kept = (event >= 0) & (raw.value_key != ID_KEY)
    raw.value_row = raw.value_row[:0].copy()
    value, raw.value = raw.value[kept], raw.value[:0].copy()
    return ArgValues(
        event[kept], Text(raw.value_key[kept].astype(np.int32), words.LIFTED_KEYS), value
    )
