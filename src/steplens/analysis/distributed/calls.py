"""Every rank's collectives in one table: all that the comparison of ranks keeps of a capture."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

import numpy as np

from steplens.analysis.activity import compute_time
from steplens.analysis.selection import counted, in_steps
from steplens.core.arrays import MISSING, Flags, Ints, follow, group_ids
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Kind, Steps

# Nobody leaves one of these before everybody has come.
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
POINT_TO_POINT = ("send", "recv", "send_recv")


@dataclass(frozen=True, order=True)
class Group:
    name: str = ""
    ranks: tuple[int, ...] = ()
    """Empty if the trace does not list them."""
    size: int = 0
    """0 if unknown."""


UNNAMED = Group()


@dataclass(frozen=True)
class Calls:
    """A row per collective and rank, in the order that each rank issued them."""

    part: Ints
    """The capture's place in the dataset."""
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
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class Sketch:
    """One capture."""

    steps: Steps
    """Those of its measured devices, if it has any."""
    is_measured: bool
    calls: Calls
    operation: list[str | None]
    groups: list[Group]
    group: Ints
    """For each call, its place in `groups`."""
    declared: dict[Group, str]
    """The groups that the rank belongs to, with their descriptions."""


def sketches_of(dataset: Dataset, with_calls: bool) -> list[Sketch]:
    places = {id(part): place for place, part in enumerate(dataset.parts)}
    return dataset.map(partial(_sketch, places, with_calls))


def counted_steps(dataset: Dataset, sketches: Sequence[Sketch]) -> list[Steps]:
    """For each capture, the steps that averages are taken over."""
    chosen = [s.steps.take(np.flatnonzero(in_steps(s.steps.step, dataset.steps))) for s in sketches]
    by_rank = defaultdict(list)
    for place, part in enumerate(dataset.parts):
        by_rank[part.rank].append(place)
    for places in by_rank.values():
        for place, kept in zip(places, counted([chosen[p].complete for p in places]), strict=True):
            chosen[place] = chosen[place].take(np.flatnonzero(kept))
    return chosen


def _sketch(places: dict[int, int], with_calls: bool, part: Part) -> Sketch:
    tables = part.load()
    events, table = tables.events, tables.collectives
    launch, start = events.launch[table.event], events.start_ns[table.event]
    # Work with no launch was issued before the capture began.
    order = np.lexsort((start, follow(events.start_ns, launch, MISSING)))
    table = table.take(order if with_calls else order[:0])
    start, end = events.spans(table.event)
    exposed, alone = _exposed(tables, table.event, np.stack([start, _after_earlier(start, end)]))
    calls = Calls(
        part=np.full(len(table), places[id(part)]),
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
    group, examples = group_ids(table.group_name.codes, table.group_ranks.codes, table.group_size)
    groups = [
        _group(table.group_name[r], table.group_ranks[r], table.group_size[r]) for r in examples
    ]
    own = tables.groups
    declared = {
        _group(own.name[row], own.ranks[row], own.size[row]): own.description[row] or ""
        for row in range(len(own))
    }
    measured = tables.devices.device.take(np.flatnonzero(tables.devices.measured)).tolist()
    steps = tables.steps
    steps = steps.take(np.flatnonzero(steps.device.where(measured.__contains__) | (not measured)))
    return Sketch(steps, bool(measured), calls, table.operation.tolist(), groups, group, declared)


def _group(name: str | None, ranks: str | None, size: int) -> Group:
    members = tuple(json.loads(ranks or "[]"))
    return Group(name or "", members, len(members) or max(int(size), 0))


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
