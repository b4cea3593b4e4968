"""Findings about memory. They need no replay, and so no timeline."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from steplens.analysis.allocations import (
    MIN_STEPS,
    SMALLEST_LEAK,
    allocations_on,
    ended_at,
    step_ends,
)
from steplens.analysis.platforms import Platform
from steplens.analysis.stacks import stack_of
from steplens.core.arrays import MISSING, Ints, follow, sums
from steplens.core.numbers import whole_number
from steplens.core.trees import outermost
from steplens.core.units import format_bytes
from steplens.store.args import DEVICE_FREE, EXPANDABLE, POOLED_FREE, decode_args
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Allocations, Kind, among
from steplens.taxonomy.stacks import source_line

_MUCH_UNUSED = 0.25
_LARGE_REQUEST = 10_000_000
_LARGE_RESERVE = 1_000_000_000
_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or keep shapes steady."
_ALREADY_EXPANDABLE = "Expandable segments are on already: keep shapes steady, or lower the peak."
# The allocator asks the driver for somewhat more than it was asked for.
_ROUNDING = 64_000_000
_GENERAL_FIXES = {
    "fragmentation": "Keep shapes steady, or lower the peak.",
    "leak": "Drop the arrays that are kept, such as losses appended to a list.",
}


@dataclass(frozen=True)
class Observation:
    kind: str
    title: str
    detail: str
    fix: str
    evidence: Ints
    size: float
    """Of several ranks, the largest speaks for all."""


def memory_observations(tables: Tables, platform: Platform) -> Iterator[Observation]:
    devices = {*tables.devices.device.tolist(), *tables.allocator_states.device.tolist()}
    for device in sorted(filter(None, devices)):
        own = allocations_on(tables, device)
        failure = _failure(tables, device)
        found = [failure, _leak(tables, own)]
        if device != HOST and not failure:
            found.append(_refused(tables, own) or _splintered(tables, device, own))
        for each in filter(None, found):
            general = _GENERAL_FIXES.get(each.kind, each.fix)
            yield replace(each, fix=platform.advice(general, pytorch=each.fix))


def _leak(tables: Tables, own: Allocations) -> Observation | None:
    ends = step_ends(tables, None)
    if not len(own) or len(ends) < MIN_STEPS:
        return None
    # The first step's own rise, where optimizer state appears, is not among these.
    rises = np.diff(follow(np.cumsum(own.bytes), np.searchsorted(own.time_ns, ends) - 1, 0))
    if rises.min() < SMALLEST_LEAK:
        return None
    # What the last steps made may yet be freed.
    is_kept = (own.bytes > 0) & (ended_at(own) == len(own))
    kept = np.flatnonzero(is_kept & (own.time_ns >= ends[0]) & (own.time_ns < ends[-2]))
    events = tables.events
    stack = tables.args.stack.take(events.args[own.event[kept]]).codes + 1
    by_stack = sums(stack, own.bytes[kept], int(stack.max(initial=0)) + 1)
    rows = own.event[kept[np.lexsort((-own.bytes[kept], -by_stack[stack]))]]
    line = stack_of(tables, rows[0]) if len(rows) else None
    made_by = _made_by(tables, rows)
    origin = line and source_line(line)
    if len(rows) and events.kind[made_by[0]] == Kind.OP:
        # A trace's line stands for a whole function, so the op tells more.
        origin = " in ".join(filter(None, (events.name[made_by[0]], origin)))
    return Observation(
        kind="leak",
        title=f"Memory grows by {format_bytes(np.median(rises))} every step",
        detail=f"It rose in each of {len(rises)} steps"
        + (f", most of all from {origin}." if origin else "."),
        fix="Detach or drop the tensors that are kept, such as losses appended to a list.",
        evidence=made_by,
        size=float(np.median(rises)),
    )


def _made_by(tables: Tables, rows: Ints) -> Ints:
    """An allocation's op, unless it has a stack of its own."""
    events = tables.events
    is_own = (tables.args.stack.take(events.args[rows]).codes >= 0) | (events.parent[rows] < 0)
    op = outermost(events.parent, among(events.kind, Kind.OP), events.parent[rows])
    return np.where(is_own, rows, np.where(op >= 0, op, events.parent[rows]))


def _stated(tables: Tables, event: int, key: str) -> int:
    """What only a snapshot says about the allocator's state; 0 otherwise."""
    (text,) = tables.args.json.take(tables.events.args[[event]]).tolist()
    return whole_number(decode_args(text).get(key)) or 0


def _against_splinters(tables: Tables, event: int) -> str:
    return _ALREADY_EXPANDABLE if _stated(tables, event, EXPANDABLE) else _EXPANDABLE


def _fragmented(request: int, unused: int, reserved: int, more: str, rows: Ints) -> Observation:
    return Observation(
        kind="fragmentation",
        title="The allocator's free memory is fragmented",
        detail=f"No free block fit {format_bytes(request)}, although {format_bytes(unused)} of "
        f"{format_bytes(reserved)} was unused.{more}",
        fix=_EXPANDABLE,
        evidence=rows,
        size=unused,
    )


def _failure(tables: Tables, device: str) -> Observation | None:
    states = tables.allocator_states
    failed = np.flatnonzero(states.device.where(device.__eq__) & (states.failed_bytes > 0))
    if not len(failed):
        return None
    row, rows = failed[-1], states.event[failed[::-1]]
    request, used, reserved, largest = (
        int(getattr(states, f"{name}_bytes")[row])
        for name in ("failed", "allocated", "reserved", "largest_free")
    )
    block = f" The largest free block was {format_bytes(largest)}." if largest != MISSING else ""
    pooled, spare = (_stated(tables, rows[0], key) for key in (POOLED_FREE, DEVICE_FREE))
    if pooled:
        block += f" CUDA graphs or a MemPool keep {format_bytes(pooled)} more for themselves."
    is_limited = spare >= request + _ROUNDING
    if used != MISSING and (unused := reserved - used - pooled) >= request and not is_limited:
        found = _fragmented(request, unused, reserved, f" So the job ran out.{block}", rows)
        return replace(found, fix=_against_splinters(tables, rows[0]))
    in_use = f", with {format_bytes(used)} in use" if used != MISSING else ""
    cause = "The device was truly full"
    if is_limited:
        cause = (
            f"The device had {format_bytes(spare)} free, so a limit such as "
            "set_per_process_memory_fraction refused it"
        )
    return Observation(
        kind="out_of_memory",
        title=f"The job ran out of memory, asking for {format_bytes(request)}",
        detail=f"{cause}{in_use}.{block}",
        fix="See what holds the peak with steplens memory; then shrink the batch, checkpoint "
        "activations, or shard.",
        evidence=rows,
        size=request,
    )


def _refused(tables: Tables, own: Allocations) -> Observation | None:
    """After the first step, the allocator went back to the driver although it held enough."""
    if len(own) < 2 or (own.reserved_bytes <= 0).any():
        return None
    request, reserved = own.bytes[1:], own.reserved_bytes[:-1]
    unused = reserved - own.allocated_bytes[:-1]
    is_refused = (own.reserved_bytes[1:] != reserved) & (request >= _LARGE_REQUEST)
    is_refused &= (unused >= request) & (unused >= _MUCH_UNUSED * reserved)
    is_refused &= own.time_ns[1:] >= tables.steps.end_ns[0]
    if not len(rows := np.flatnonzero(is_refused)):
        return None
    rows = rows[np.argsort(-unused[rows], kind="stable")]
    asked, free, held = (int(column[rows[0]]) for column in (request, unused, reserved))
    found = _fragmented(asked, free, held, "", _made_by(tables, own.event[rows + 1]))
    states = tables.allocator_states.event
    return replace(found, fix=_against_splinters(tables, states[-1])) if len(states) else found


def _splintered(tables: Tables, device: str, own: Allocations) -> Observation | None:
    """Much of the reserve was never in use at once, and what is free is in small pieces."""
    states = tables.allocator_states
    rows = np.flatnonzero(states.device.where(device.__eq__) & (states.largest_free_bytes >= 0))
    if not len(rows):
        return None
    reserved, largest = int(states.reserved_bytes[rows[-1]]), states.largest_free_bytes[rows[-1]]
    unused = reserved - int(own.allocated_bytes.max(initial=states.allocated_bytes[rows[-1]]))
    unused -= _stated(tables, states.event[rows[-1]], POOLED_FREE)
    if reserved < _LARGE_RESERVE or unused < _MUCH_UNUSED * reserved or 2 * largest > unused:
        return None
    return Observation(
        kind="fragmentation",
        title="The allocator's free memory is fragmented",
        detail=f"Even at the peak {format_bytes(unused)} of {format_bytes(reserved)} was unused, "
        f"and the largest free block is {format_bytes(largest)}.",
        fix=_against_splinters(tables, states.event[rows[-1]]),
        evidence=states.event[rows[-1:]],
        size=unused,
    )
