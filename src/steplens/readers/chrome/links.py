"""Arrows between events: flow records, and autograd's sequence numbers where those are absent."""

import re
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import MISSING, Ints, find, follow
from steplens.core.notes import Notes
from steplens.readers.chrome.values import values_among
from steplens.readers.chrome.vocabulary import BACKWARD_FLOWS, FLOW_PHASES, Key
from steplens.readers.scan.batch import ID_KEY
from steplens.readers.scan.raw import RawTrace
from steplens.store.columns import Text
from steplens.store.nesting import enclosing
from steplens.store.schema import (
    BACKWARD_LINK,
    DEVICE_WORK,
    HOST_SPANS,
    ArgValues,
    Events,
    Kind,
    Links,
    Phase,
    among,
)

_GRADIENT_NODE = re.compile(r"\w+Backward\d*$")


@dataclass(frozen=True)
class Flows:
    """Flow records, sorted so that those of one arrow are neighbours."""

    kind: Text
    id: Ints
    position: Ints
    """Index into `FLOW_PHASES`."""
    track: Ints
    time: Ints

    @classmethod
    def of(cls, raw: RawTrace, track: Ints, origin: int) -> "Flows":
        rows = raw.rows_with(*FLOW_PHASES)
        rows = rows[raw.start[rows] != MISSING]
        kinds = Text.of(
            BACKWARD_LINK if head.category in BACKWARD_FLOWS else head.category or "flow"
            for head in raw.heads
        )
        positions = np.array(["".join(FLOW_PHASES).find(head.phase) for head in raw.heads], "i1")
        head, identity = raw.head[rows], raw.values_of(ID_KEY, rows, 0)
        order = np.lexsort((positions[head], raw.start[rows], identity, kinds.codes[head]))
        rows, head = rows[order], head[order]
        times = raw.start[rows] - origin
        return cls(kinds.take(head), identity[order], positions[head], track[rows], times)


def links_table(events: Events, values: ArgValues, flows: Flows, notes: Notes) -> Links:
    same_arrow = (flows.id[:-1] == flows.id[1:]) & (flows.kind.codes[:-1] == flows.kind.codes[1:])
    first = np.flatnonzero(same_arrow & (flows.position[:-1] < 2) & (flows.position[1:] > 0))
    event = enclosing(
        events, among(events.kind, *HOST_SPANS, *DEVICE_WORK), flows.track, flows.time
    )
    _prefer_numbered_ops(events, values, flows, event)
    first = first[(event[first] >= 0) & (event[first + 1] >= 0)]
    notes.inform(
        "loose_flows",
        "skipped {n} flow {record|records} with no other end or no event",
        len(flows.id) - 2 * len(first) + int((np.diff(first) == 1).sum()),
    )
    links = Links(
        kind=flows.kind.take(first).compacted(),
        source=event[first],
        target=event[first + 1],
        source_ns=flows.time[first],
        target_ns=flows.time[first + 1],
    )
    if not len(links):
        links = _from_sequence_numbers(events, values)
    return links.take(np.lexsort((links.target, links.source)))


def _prefer_numbered_ops(events: Events, values: ArgValues, flows: Flows, event: Ints) -> None:
    """A backward flow starts with its op. In whole microseconds, so may that op's first child."""
    rows = np.flatnonzero(flows.kind.where(BACKWARD_LINK.__eq__))
    if len(rows):
        numbered = np.zeros(len(events), bool)
        numbered[values_among(values, among(events.kind, Kind.OP), Key.SEQUENCE)[0]] = True
        op = enclosing(events, numbered, flows.track[rows], flows.time[rows])
        exact = (op >= 0) & (follow(events.start_ns, op) == flows.time[rows])
        event[rows[exact]] = op[exact]


def _from_sequence_numbers(events: Events, values: ArgValues) -> Links:
    ops, number = values_among(values, among(events.kind, Kind.OP), Key.SEQUENCE)
    is_node = events.name.take(ops).where(_GRADIENT_NODE.match)
    # Ops that need no gradient repeat the next number; the last to carry it made the node.
    forward = np.flatnonzero(events.phase[ops] != Phase.BACKWARD)
    forward = forward[np.lexsort((ops[forward], events.start_ns[ops[forward]]))[::-1]]
    source, target = follow(ops[forward], find(number[forward], number[is_node])), ops[is_node]
    sound = (source >= 0) & (events.start_ns[source] <= events.start_ns[target])
    source, target = source[sound], target[sound]
    return Links(
        kind=Text(np.zeros(len(source), np.int32), [BACKWARD_LINK]),
        source=source,
        target=target,
        source_ns=events.start_ns[source],
        target_ns=events.start_ns[target],
    )
