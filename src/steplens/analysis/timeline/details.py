"""What a timeline tells on request: one event, the hits of a search, and totals for a range."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.spans import call_stack
from steplens.core.arrays import Flags, Ints, gather, group_ids, group_sums
from steplens.core.intervals import Intervals
from steplens.store.capture import Tables
from steplens.store.schema import (
    DEVICE_WORK,
    KIND_NAMES,
    NAMED_SPANS,
    RUNTIME_CALLS,
    Kind,
    Phase,
    among,
)
from steplens.taxonomy.stable_names import stable_kernel

_MAX_ARROWS = 32


@dataclass(frozen=True)
class EventDetail:
    """What the panel of a selected event shows."""

    name: str | None
    kind: str
    start_ns: int
    duration_ns: int
    step: int | None
    phase: str
    op: str | None
    args: str | None
    stack: str | None
    arrows: list[tuple[int, int]]
    """Pairs of events: a launch and its work, or an op and its gradient."""


@dataclass(frozen=True)
class NameTotal:
    name: str
    kind: str
    calls: int
    total_ns: int


def event_detail(tables: Tables, event: int) -> EventDetail:
    events = tables.events
    links = tables.links
    row = np.array([event])
    is_work = bool(among(events.kind[row], *DEVICE_WORK)[0])
    work = row if is_work else np.flatnonzero((events.launch == event) | (events.parent == event))
    work = work[events.launch[work] >= 0][:_MAX_ARROWS]
    linked = np.flatnonzero((links.source == event) | (links.target == event))[:_MAX_ARROWS]
    sources = np.append(events.launch[work], links.source[linked]).tolist()
    return EventDetail(
        name=events.name[event],
        kind=KIND_NAMES[events.kind[event]],
        start_ns=int(events.start_ns[event]),
        duration_ns=int(events.duration_ns[event]),
        step=int(events.step[event]) if events.step[event] >= 0 else None,
        phase=Phase(events.phase[event]).name.lower(),
        op=tables.op_names(row)[0] if is_work else None,
        args=tables.args.json.take(events.args[row])[0],
        stack=call_stack(tables, event),
        arrows=list(zip(sources, np.append(work, links.target[linked]).tolist(), strict=True)),
    )


def matching_names(tables: Tables, text: str) -> Flags:
    """Flags the name codes that match a search, plus a last for none. An exact match wins alone."""
    names = tables.events.name.values
    wanted = text.casefold()
    if text in names:
        return np.array([*(name == text for name in names), False])
    matches = [wanted in name.casefold() for name in names]
    if not any(matches):
        # A table shows a kernel by a short name, which need not be part of its whole one.
        matches = [stable_kernel(name) == text for name in names]
    return np.array([*matches, False])


def search_events(tables: Tables, text: str) -> Ints:
    """The rows of the events whose name matches a search."""
    matches = gather(matching_names(tables, text), tables.events.name.codes)
    return np.flatnonzero(matches & (tables.events.kind != Kind.ALLOCATION))


def totals_between(tables: Tables, start: int, end: int) -> tuple[list[NameTotal], int]:
    """Totals by name of the parts of events in a range, and how long any device was busy in it."""
    events = tables.events
    rows = np.flatnonzero((events.start_ns < end) & (events.start_ns + events.duration_ns > start))
    rows = rows[among(events.kind[rows], *DEVICE_WORK, *NAMED_SPANS, *RUNTIME_CALLS)]
    first, last = (times.clip(start, end) for times in events.spans(rows))
    is_work = among(events.kind[rows], *DEVICE_WORK)
    ids, examples = group_ids(events.name.codes[rows], events.kind[rows])
    columns = (rows[examples], np.bincount(ids), group_sums(ids, last - first, len(examples)))
    totals = [
        NameTotal(events.display_name(row), KIND_NAMES[events.kind[row]], calls, total)
        for row, calls, total in zip(*(each.tolist() for each in columns), strict=True)
        if events.name[row]
    ]
    return totals, Intervals.union_of(first[is_work], last[is_work]).length
