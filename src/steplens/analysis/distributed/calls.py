"""Reduces a capture to its steps and collective calls, which is all that comparing ranks needs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Self

import numpy as np

from steplens.analysis.activity import compute_time
from steplens.analysis.selection import filter_counted, in_steps
from steplens.core.arrays import MISSING, Flags, Ints, group_ids, take_or
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Kind, Steps


@dataclass(frozen=True)
class TracedGroup:
    """A process group, as far as the trace describes it."""

    name: str = ""
    ranks: Sequence[int] = ()  # Empty if unknown. A range where possible, to save memory.
    size: int = 0  # 0 if unknown.


UNNAMED = TracedGroup()


@dataclass(frozen=True)
class CollectiveCalls:
    """A row per collective and rank, in the order that each rank issued them. Times are in ns."""

    part: Ints  # The capture's position in the dataset.
    group: Ints  # The position of the stated group in the list of groups.
    operation: Ints  # The position in the list of operations, or NONE.
    event: Ints
    step: Ints
    phase: Ints
    start: Ints
    end: Ints
    exposed: Ints  # How long it ran with no compute beside it.
    exposed_alone: Ints  # The part of that under no earlier collective, so that sums are right.
    on_host: Flags
    is_timed: Flags  # False in a flight record, which has when a call was made, not when it ran.
    in_bytes: Ints
    out_bytes: Ints
    peer: Ints
    sequence: Ints

    @classmethod
    def concat(cls, parts: list[Self]) -> Self:
        """Empties `parts` and frees each column once it is copied, to keep peak memory low."""
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(cls)}
        parts.clear()
        return cls(*(np.concatenate(columns.pop(f.name)) for f in fields(cls)))


@dataclass(frozen=True)
class CaptureSummary:
    """Summary of one capture, without its collective calls."""

    steps: Steps  # Only those of the devices whose work was recorded, if there are any.
    is_measured: bool  # Whether the work of any device was recorded.
    operations: Sequence[str]
    groups: list[TracedGroup]  # The groups that its calls name.
    declared: dict[TracedGroup, str]  # The groups that the rank belongs to, and their descriptions.
    steps_kept: int | None  # With too many calls, how many of the last steps keep theirs.


def summarize_capture(
    tables: Tables, chosen: NumberSet | None, max_calls: int
) -> tuple[CaptureSummary, CollectiveCalls]:
    """Extracts the steps and about `max_calls` calls at most, numbered within this capture."""
    events = tables.events
    table = tables.collectives
    measured = tables.devices.device.take(np.flatnonzero(tables.devices.measured)).tolist()
    steps = tables.steps.filter(tables.steps.device.is_in(*measured) | (not measured))
    steps_kept = None
    if not max_calls:
        table = table.take(np.arange(0))
    elif len(table) > max_calls and len(kept := _last_steps(tables, steps, chosen, max_calls)):
        table = table.filter(np.isin(events.step[table.event], kept))
        steps_kept = len(kept)
    # Work with no launch was issued before the capture began.
    issued = take_or(events.start_ns, events.launch[table.event], MISSING)
    table = table.take(np.lexsort((events.start_ns[table.event], issued)))
    start, end = events.spans(table.event)
    exposed, exposed_alone = _exposed_times(tables, table.event)
    group, firsts = group_ids(table.group_name.codes, table.group_ranks.codes, table.group_size)
    calls = CollectiveCalls(
        part=np.zeros(len(table), np.int32),
        group=group.astype(np.int32),
        operation=table.operation.codes,
        event=table.event,
        step=events.step[table.event],
        phase=events.phase[table.event],
        start=start,
        end=end,
        exposed=exposed,
        exposed_alone=exposed_alone,
        on_host=events.kind[table.event] == Kind.HOST_COLLECTIVE,
        is_timed=table.state.codes < 0,
        in_bytes=table.in_bytes,
        out_bytes=table.out_bytes,
        peer=table.peer,
        sequence=table.sequence,
    )
    named = [_group(table.group_name[r], table.group_ranks[r], table.group_size[r]) for r in firsts]
    own = tables.groups
    declared = {
        _group(own.name[row], own.ranks[row], own.size[row]): own.description[row] or ""
        for row in range(len(own))
    }
    operations = table.operation.values
    return CaptureSummary(steps, bool(measured), operations, named, declared, steps_kept), calls


def _last_steps(tables: Tables, steps: Steps, chosen: NumberSet | None, max_calls: int) -> Ints:
    """The numbers of the last counted steps whose calls fit in `max_calls`, and at least one."""
    steps = steps.filter(in_steps(steps.step, chosen))
    numbers = np.unique(filter_counted(steps).step)[::-1]
    of_calls = np.sort(tables.events.step[tables.collectives.event])
    counts = np.searchsorted(of_calls, numbers, "right") - np.searchsorted(of_calls, numbers)
    return numbers[: max(np.count_nonzero(np.cumsum(counts) <= max_calls), 1)]


def _group(name: str | None, ranks: str | None, size: int) -> TracedGroup:
    members = _parse_ranks(ranks or "[]")
    return TracedGroup(name or "", members, len(members) or max(int(size), 0))


@lru_cache(maxsize=64)
def _parse_ranks(text: str) -> Sequence[int]:
    ranks = json.loads(text)
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(even) == len(ranks) and list(even) == ranks:
            return even
    return tuple(ranks)


def _exposed_times(tables: Tables, rows: Ints) -> Ints:
    """Each collective's time without compute: all of it, and the part after earlier ones ended."""
    start, end = tables.events.spans(rows)
    order = np.argsort(start, kind="stable")
    earlier_end = start.copy()
    earlier_end[order[1:]] = np.maximum.accumulate(end[order])[:-1]
    starts = np.stack([start, np.clip(earlier_end, start, end)])
    exposed: Ints = end - starts
    devices = tables.tracks.device.take(tables.events.track[rows])
    for code in np.unique(devices.codes).tolist():
        # A collective on the host is hidden by the host's ops, or by the GPU's kernels.
        device = devices.values[code] if code >= 0 else tables.devices.device[0] or HOST
        own = devices.codes == code
        compute = compute_time(tables, device)
        exposed[:, own] -= [compute.length_within(since[own], end[own]) for since in starts]
    return exposed
