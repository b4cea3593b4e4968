"""What a timeline tells on request: one event, the hits of a search, and totals for a range."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.stacks import stack_of
from steplens.analysis.step_profile.names import stable_kernel
from steplens.core.arrays import Flags, Ints, gather, group_ids, sums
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

_MAX_RELATED = 32


@dataclass(frozen=True)
class Detail:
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
    """From a launch to its work, or from an op to its gradient."""


@dataclass(frozen=True)
class Total:
    name: str
    kind: str
    calls: int
    total_ns: int


def detail_of(tables: Tables, event: int) -> Detail:
    events, links, row = tables.events, tables.links, np.array([event])
    is_work = bool(among(events.kind[row], *DEVICE_WORK)[0])
    work = row if is_work else np.flatnonzero((events.launch == event) | (events.parent == event))
    work = work[events.launch[work] >= 0][:_MAX_RELATED]
    linked = np.flatnonzero((links.source == event) | (links.target == event))[:_MAX_RELATED]
    sources = np.append(events.launch[work], links.source[linked]).tolist()
    return Detail(
        name=events.name[event],
        kind=KIND_NAMES[events.kind[event]],
        start_ns=int(events.start_ns[event]),
        duration_ns=int(events.duration_ns[event]),
        step=int(events.step[event]) if events.step[event] >= 0 else None,
        phase=Phase(events.phase[event]).name.lower(),
        op=tables.op_names(row)[0] if is_work else None,
        args=tables.args.json.take(events.args[row])[0],
        stack=stack_of(tables, event),
        arrows=list(zip(sources, np.append(work, links.target[linked]).tolist(), strict=True)),
    )


def matching_names(tables: Tables, text: str) -> Flags:
    """For each code of a name, and last for none. A name that is the very text wins alone."""
    names, wanted = tables.events.name.values, text.casefold()
    if text in names:
        return np.array([*(name == text for name in names), False])
    found = [wanted in name.casefold() for name in names]
    # A table shows a kernel by a short name, which need not be part of its whole one.
    return np.array([*(found if any(found) else (stable_kernel(n) == text for n in names)), False])


def hits(tables: Tables, text: str) -> Ints:
    events = tables.events
    found = gather(matching_names(tables, text), events.name.codes)
    return np.flatnonzero(found & (events.kind != Kind.ALLOCATION))


def totals_between(tables: Tables, start: int, end: int) -> tuple[list[Total], int]:
    """Of the parts of all events that lie in the range. And how long any device was busy."""
    events = tables.events
    rows = np.flatnonzero((events.start_ns < end) & (events.start_ns + events.duration_ns > start))
    rows = rows[among(events.kind[rows], *DEVICE_WORK, *NAMED_SPANS, *RUNTIME_CALLS)]
    first, last = (times.clip(start, end) for times in events.spans(rows))
    is_work = among(events.kind[rows], *DEVICE_WORK)
    ids, examples = group_ids(events.name.codes[rows], events.kind[rows])
    columns = (
        rows[examples],
        np.bincount(ids),
        sums(ids, last - first, len(examples)),
    )
    found = [
        Total(events.display_name(row), KIND_NAMES[events.kind[row]], calls, total)
        for row, calls, total in zip(*(each.tolist() for each in columns), strict=True)
        if events.name[row]
    ]
    return found, Intervals.covering(first[is_work], last[is_work]).length
