"""Memory over time, and what was alive at its peak, from a trace's allocation events."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from steplens.analysis.allocations import MIN_STEPS, allocations_on, ended_at, step_ends
from steplens.analysis.profiler_options import way_to
from steplens.analysis.result import Result
from steplens.analysis.selection import in_steps
from steplens.analysis.stacks import stacks_of
from steplens.core.arrays import MISSING, Ints, follow, greatest, group_ids, lower_median, sums
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet, natural_key
from steplens.core.trees import outermost
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Allocations, Kind, Phase, among
from steplens.taxonomy.stacks import creates_weights

CURVE_POINTS = 60
EARLIER = "before_capture"
_HOLDER = pl.Struct(
    {"role": pl.String, "op": pl.String, "stack": pl.String, "blocks": pl.Int64, "bytes": pl.Int64}
)
_COLUMNS: dict[str, Any] = {
    "rank": pl.Int64,
    "device": pl.String,
    "capture": pl.Int64,
    **dict.fromkeys(("peak_bytes", "rise_bytes", "reserved_bytes", "growth_bytes"), pl.Int64),
    "peak_ns": pl.Int64,
    "peak_step": pl.Int64,
    "peak_phase": pl.String,
    "live": pl.List(_HOLDER),
    "curve_bytes": pl.List(pl.Int64),
    **dict.fromkeys(("failed_bytes", "free_bytes", "largest_free_bytes"), pl.Int64),
}


def peaks(captures: Iterable[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """For each rank and device, the row of the capture with the highest peak."""
    found = [row for rows in captures for row in rows]
    found.sort(key=lambda row: (row["peak_bytes"] or 0, row["rise_bytes"]))
    highest = {(row["rank"], row["device"]): row for row in found}
    order = sorted(highest, key=lambda key: (key[0], key[1] == HOST, natural_key(key[1])))
    return [highest[key] for key in order]


def memory(dataset: Dataset) -> Result:
    found = peaks(dataset.map(partial(_of_capture, dataset.steps)))
    rows, notes = pl.DataFrame(found, _COLUMNS), Notes()
    if rows.is_empty():
        notes.warn("no_allocations", "no memory events here" + way_to("memory", dataset))
    if rows["peak_bytes"].has_nulls():
        notes.warn(
            "no_memory_totals",
            "the trace has no totals, so only the rise since the capture began is known; "
            "record with a newer PyTorch",
        )
    if HOST in rows["device"]:
        notes.inform("host_memory", "on the CPU, only tensors made while profiling are counted")
    if rows["live"].count():
        notes.inform("roles_inferred", "roles are inferred from when a block is made and freed")
    return Result(rows, notes.templates())


def curve(tables: Tables, device: str, points: int) -> tuple[Ints, Ints]:
    """Times and levels: the highest, lowest and last in each of some equal stretches of time."""
    own = allocations_on(tables, device)
    level, time = _levels(own), own.time_ns
    stretch = ((time - time[0]) * (points / (int(time[-1] - time[0]) + 1))).astype(np.int64)
    orders = (level, -level, np.arange(len(level)))
    rows = np.unique([greatest(stretch, each, points + 1) for each in orders])
    return time[rows[rows >= 0]], level[rows[rows >= 0]]


def live_at(tables: Tables, device: str, time: int) -> list[dict[str, Any]] | None:
    """None if the trace has no totals or addresses."""
    own = allocations_on(tables, device)
    row = max(int(np.searchsorted(own.time_ns, time, "right")) - 1, 0)
    is_known = (own.allocated_bytes != MISSING).all() and (own.address != MISSING).all()
    return _live(tables, own, row) if is_known else None


def _levels(own: Allocations) -> Ints:
    """With no totals in the trace, the rise since the capture began."""
    return own.allocated_bytes if (own.allocated_bytes != MISSING).all() else np.cumsum(own.bytes)


def _of_capture(steps: NumberSet | None, part: Part) -> list[dict[str, Any]]:
    return devices_of(steps, part, part.load())


def devices_of(steps: NumberSet | None, part: Part, tables: Tables) -> list[dict[str, Any]]:
    """A row for each device of one capture."""
    every, rows = tables.allocations, []
    for code in every.device.used().tolist():
        own = allocations_on(tables, every.device.values[code])
        chosen = np.flatnonzero(in_steps(tables.events.step[own.event], steps))
        if len(chosen):
            place = {
                "rank": part.rank,
                "device": every.device.values[code],
                "capture": part.capture,
            }
            state = _state(tables, every.device.values[code])
            rows.append(place | _describe(tables, own, chosen, steps) | state)
    return rows


def _describe(
    tables: Tables, own: Allocations, chosen: Ints, steps: NumberSet | None
) -> dict[str, Any]:
    has_totals = bool((own.allocated_bytes != MISSING).all())
    level = _levels(own)
    at_start, peak = int(level[0] - own.bytes[0]), int(chosen[level[chosen].argmax()])
    event, reserved = own.event[peak], int(own.reserved_bytes[chosen].max())
    step = int(tables.events.step[event])
    # If the first event frees memory, the level before it may be the highest.
    highest = max(int(level[peak]), at_start) if chosen[0] == 0 else int(level[peak])
    can_list = has_totals and highest == level[peak] and (own.address != MISSING).all()
    return {
        "peak_bytes": highest if has_totals else None,
        "rise_bytes": highest - at_start,
        "reserved_bytes": reserved if reserved > 0 else None,
        "growth_bytes": _growth(tables, own.time_ns, level, at_start, steps),
        "peak_ns": int(own.time_ns[peak]),
        "peak_step": step if step >= 0 else None,
        "peak_phase": Phase(tables.events.phase[event]).name.lower(),
        "live": _live(tables, own, peak) if can_list else None,
        "curve_bytes": _curve(own.time_ns[chosen], level[chosen]),
    }


def _state(tables: Tables, device: str) -> dict[str, int | None]:
    """At the last failed request, or else when the snapshot was taken."""
    states = tables.allocator_states
    rows = np.flatnonzero(states.device.where(device.__eq__))
    if not len(rows):
        return {}
    row = rows[np.argsort(states.failed_bytes[rows] > 0, kind="stable")[-1]]
    used, reserved = int(states.allocated_bytes[row]), int(states.reserved_bytes[row])
    sizes = {
        "failed_bytes": int(states.failed_bytes[row]),
        "free_bytes": MISSING if MISSING in (used, reserved) else reserved - used,
        "largest_free_bytes": int(states.largest_free_bytes[row]),
    }
    return {name: None if size == MISSING else size for name, size in sizes.items()}


def _growth(
    tables: Tables, time: Ints, level: Ints, at_start: int, chosen: NumberSet | None
) -> int | None:
    """The median change from one step's end to the next, which ignores a one-off rise."""
    ends = step_ends(tables, chosen)
    if len(ends) < MIN_STEPS:
        return None
    changes = np.diff(follow(level, np.searchsorted(time, ends) - 1, at_start))
    return lower_median(changes)


def _curve(time: Ints, level: Ints) -> list[int]:
    """The highest level in each of some equal stretches of time."""
    edges = time[0] + np.linspace(0, int(time[-1] - time[0]) + 1, CURVE_POINTS + 1).astype(np.int64)
    first = np.searchsorted(time, edges).tolist()
    return [int(level[max(a - 1, 0) : max(b, 1)].max()) for a, b in pairwise(first)]


def _live(tables: Tables, own: Allocations, peak: int) -> list[dict[str, Any]]:
    events, ends = tables.events, ended_at(own)
    blocks = np.flatnonzero((own.bytes > 0) & (ends > peak) & (np.arange(len(own)) <= peak))
    made = own.event[blocks]
    freed = follow(own.event, np.where(ends[blocks] < len(own), ends[blocks], -1))
    outlives_step = (freed < 0) | (events.step[freed] != events.step[made])
    outlives_backward = outlives_step | (events.phase[freed] != Phase.BACKWARD)
    spans = events.name.take(outermost(events.parent, among(events.kind, Kind.OP), made))
    stated, stacks = tables.args.op.take(events.args[made]), stacks_of(tables, made)
    lives = (events.phase[made], outlives_backward, outlives_step)
    case, firsts = group_ids(*lives, spans.codes, stated.codes, stacks.codes)
    sizes, counts = sums(case, own.bytes[blocks], len(firsts)).tolist(), np.bincount(case).tolist()
    holders: dict[tuple[str, str | None, str | None], list[int]] = {}
    for at, size, count in zip(firsts.tolist(), sizes, counts, strict=True):
        role = _role(Phase(lives[0][at]), outlives_backward[at], outlives_step[at], stacks[at])
        totals = holders.setdefault((role, spans[at] or stated[at], stacks[at]), [0, 0])
        totals[:] = totals[0] + size, totals[1] + count
    if (earlier := int(own.allocated_bytes[peak]) - sum(sizes)) > 0:
        holders[EARLIER, None, None] = [earlier, 0]
    return [
        {"role": role, "op": op, "stack": stack, "blocks": count or None, "bytes": size}
        for (role, op, stack), (size, count) in sorted(holders.items(), key=lambda h: -h[1][0])
    ]


def _role(phase: Phase, outlives_backward: bool, outlives_step: bool, stack: str | None) -> str:
    if phase == Phase.BACKWARD and outlives_backward:
        return "gradient"
    if phase == Phase.OPTIMIZER and outlives_step:
        return "optimizer_state"
    if outlives_step and creates_weights(stack or ""):
        return "weights"
    return {Phase.FORWARD: "activation", Phase.INPUT: "input", Phase.OTHER: "other"}.get(
        phase, "temporary"
    )
