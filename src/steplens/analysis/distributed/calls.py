"""Every rank's collectives in one table: all that the comparison of ranks keeps of a capture."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Self

import numpy as np

from steplens.analysis.activity import compute_time
from steplens.analysis.selection import counted, counted_alone, in_steps
from steplens.core.arrays import MISSING, Flags, Ints, follow, group_ids
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset
from steplens.store.schema import HOST, Kind, Steps

# Nobody leaves one of these before everybody has come.
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
POINT_TO_POINT = ("send", "recv", "send_recv")


@dataclass(frozen=True)
class Group:
    name: str = ""
    ranks: Sequence[int] = ()
    """Empty if the trace does not list them. A range if it can be: every rank lists the world."""
    size: int = 0
    """0 if unknown."""


UNNAMED = Group()


@dataclass(frozen=True)
class Calls:
    """A row per collective and rank, in the order that each rank issued them."""

    part: Ints
    """The capture's place in the dataset."""
    group: Ints
    """Its place in the list of groups, as the trace states it."""
    operation: Ints
    """Its place in the list of operations, or none."""
    event: Ints
    step: Ints
    phase: Ints
    start: Ints
    end: Ints
    exposed: Ints
    """How long it ran with no compute beside it."""
    exposed_alone: Ints
    """The part of that which no earlier collective of the rank shares, so that it adds up."""
    on_host: Flags
    is_timed: Flags
    """False in a flight record, which has when a call was made and not when it ran."""
    in_bytes: Ints
    out_bytes: Ints
    peer: Ints
    sequence: Ints

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Empties `parts`, and lets go of each column once it is copied."""
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(cls)}
        parts.clear()
        return cls(*(np.concatenate(columns.pop(f.name)) for f in fields(cls)))


@dataclass(frozen=True)
class Sketch:
    """One capture, but for its calls."""

    steps: Steps
    """Those of its measured devices, if it has any."""
    is_measured: bool
    operations: Sequence[str]
    groups: list[Group]
    declared: dict[Group, str]
    """The groups that the rank belongs to, with their descriptions."""
    steps_kept: int | None
    """If it had too many calls, only those of its last so many steps that count are kept."""


def steps_kept(sketches: Sequence[Sketch]) -> int | None:
    """Of how many steps every capture has the calls. None if no capture was cut."""
    return min((sketch.steps_kept for sketch in sketches if sketch.steps_kept), default=None)


def counted_steps(dataset: Dataset, sketches: Sequence[Sketch]) -> list[Steps]:
    """For each capture, the steps that averages are taken over."""
    chosen = [s.steps.take(np.flatnonzero(in_steps(s.steps.step, dataset.steps))) for s in sketches]
    most = steps_kept(sketches)
    for place, kept in enumerate(counted(chosen, [part.rank for part in dataset.parts])):
        if most:
            kept &= np.isin(chosen[place].step, np.unique(chosen[place].step[kept])[-most:])
        chosen[place] = chosen[place].take(np.flatnonzero(kept))
    return chosen


def sketch_of(tables: Tables, chosen: NumberSet | None, most_calls: int) -> tuple[Sketch, Calls]:
    """The calls are numbered as if this were the only capture. With `most_calls` 0 it has none."""
    events, table = tables.events, tables.collectives
    measured = tables.devices.device.take(np.flatnonzero(tables.devices.measured)).tolist()
    steps = tables.steps
    steps = steps.take(np.flatnonzero(steps.device.where(measured.__contains__) | (not measured)))
    kept_count = None
    if not most_calls:
        table = table.take(np.arange(0))
    elif len(table) > most_calls and len(kept := _last_steps(tables, steps, chosen, most_calls)):
        table, kept_count = (
            table.take(np.flatnonzero(np.isin(events.step[table.event], kept))),
            len(kept),
        )
    launch, start = events.launch[table.event], events.start_ns[table.event]
    # Work with no launch was issued before the capture began.
    order = np.lexsort((start, follow(events.start_ns, launch, MISSING)))
    table = table.take(order)
    start, end = events.spans(table.event)
    exposed, alone = _exposed(tables, table.event, np.stack([start, _after_earlier(start, end)]))
    group, examples = group_ids(table.group_name.codes, table.group_ranks.codes, table.group_size)
    calls = Calls(
        part=np.zeros(len(table), np.int32),
        group=group.astype(np.int32),
        operation=table.operation.codes,
        event=table.event,
        step=events.step[table.event],
        phase=events.phase[table.event],
        start=start,
        end=end,
        exposed=exposed,
        exposed_alone=alone,
        on_host=events.kind[table.event] == Kind.HOST_COLLECTIVE,
        is_timed=table.state.codes < 0,
        in_bytes=table.in_bytes,
        out_bytes=table.out_bytes,
        peer=table.peer,
        sequence=table.sequence,
    )
    groups = [
        _group(table.group_name[r], table.group_ranks[r], table.group_size[r]) for r in examples
    ]
    own = tables.groups
    declared = {
        _group(own.name[row], own.ranks[row], own.size[row]): own.description[row] or ""
        for row in range(len(own))
    }
    sketch = Sketch(steps, bool(measured), table.operation.values, groups, declared, kept_count)
    return sketch, calls


def _last_steps(tables: Tables, steps: Steps, chosen: NumberSet | None, most_calls: int) -> Ints:
    """Of those that count, as many as have room for their calls, and at least one."""
    steps = steps.take(np.flatnonzero(in_steps(steps.step, chosen)))
    numbers = np.unique(counted_alone(steps).step)[::-1]
    of_calls = np.sort(tables.events.step[tables.collectives.event])
    counts = np.searchsorted(of_calls, numbers, "right") - np.searchsorted(of_calls, numbers)
    return numbers[: max(np.count_nonzero(np.cumsum(counts) <= most_calls), 1)]


def _group(name: str | None, ranks: str | None, size: int) -> Group:
    members = _members(ranks or "[]")
    return Group(name or "", members, len(members) or max(int(size), 0))


@lru_cache(maxsize=64)
def _members(text: str) -> Sequence[int]:
    ranks = json.loads(text)
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(even) == len(ranks) and list(even) == ranks:
            return even
    return tuple(ranks)


def _after_earlier(start: Ints, end: Ints) -> Ints:
    order, later = np.argsort(start, kind="stable"), start.copy()
    later[order[1:]] = np.maximum.accumulate(end[order])[:-1]
    return np.clip(later, start, end)


def _exposed(tables: Tables, rows: Ints, starts: Ints) -> Ints:
    """For each row of starts, the time from them to the events' ends that compute leaves bare."""
    end = tables.events.spans(rows)[1]
    devices: Text = tables.tracks.device.take(tables.events.track[rows])
    exposed = end - starts
    for code in np.unique(devices.codes).tolist():
        # A collective on the host is hidden by the host's ops, or by the GPU's kernels.
        device = devices.values[code] if code >= 0 else tables.devices.device[0] or HOST
        own = devices.codes == code
        compute = compute_time(tables, device)
        exposed[:, own] -= [compute.length_within(start[own], end[own]) for start in starts]
    return exposed
