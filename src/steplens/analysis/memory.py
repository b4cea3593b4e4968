"""Memory over time, and what was alive at its peak, from a trace's allocation events."""

from collections import Counter
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from steplens.analysis.result import Result
from steplens.analysis.selection import in_steps
from steplens.core.arrays import MISSING, Ints, follow
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet, natural_key
from steplens.core.trees import outermost
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Allocations, Kind, Phase, among

CURVE_POINTS = 60
EARLIER = "before_capture"
_FEWEST_STEPS_FOR_GROWTH = 3
_HOLDER = pl.Struct({"role": pl.String, "op": pl.String, "blocks": pl.Int64, "bytes": pl.Int64})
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
}


def memory(dataset: Dataset) -> Result:
    found = [row for rows in dataset.map(partial(_of_capture, dataset.steps)) for row in rows]
    found.sort(key=lambda row: (row["peak_bytes"] or 0, row["rise_bytes"]))
    highest = {(row["rank"], row["device"]): row for row in found}
    order = sorted(highest, key=lambda key: (key[0], key[1] == HOST, natural_key(key[1])))
    rows, notes = pl.DataFrame([highest[key] for key in order], _COLUMNS), Notes()
    if rows.is_empty():
        notes.warn("no_allocations", "no memory events here; record with profile_memory=True")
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


def _of_capture(steps: NumberSet | None, part: Part) -> list[dict[str, Any]]:
    tables, rows = part.load(), []
    every = tables.allocations
    for code in every.device.used().tolist():
        own = every.take(np.flatnonzero((every.device.codes == code) & (every.bytes != MISSING)))
        chosen = np.flatnonzero(in_steps(tables.events.step[own.event], steps))
        if len(chosen):
            place = {
                "rank": part.rank,
                "device": every.device.values[code],
                "capture": part.capture,
            }
            rows.append(place | _describe(tables, own, chosen, steps))
    return rows


def _describe(
    tables: Tables, own: Allocations, chosen: Ints, steps: NumberSet | None
) -> dict[str, Any]:
    has_totals = bool((own.allocated_bytes != MISSING).all())
    level = own.allocated_bytes if has_totals else np.cumsum(own.bytes)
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


def _growth(
    tables: Tables, time: Ints, level: Ints, at_start: int, chosen: NumberSet | None
) -> int | None:
    """The median change from one step's end to the next, which ignores a one-off rise."""
    steps = tables.steps
    counted = steps.complete & in_steps(steps.step, chosen)
    ends = np.unique((steps.host_start_ns + steps.host_ns)[counted])
    if len(ends) < _FEWEST_STEPS_FOR_GROWTH:
        return None
    changes = np.diff(follow(level, np.searchsorted(time, ends) - 1, at_start))
    return int(np.quantile(changes, 0.5, method="lower"))


def _curve(time: Ints, level: Ints) -> list[int]:
    """The highest level in each of some equal stretches of time."""
    edges = time[0] + np.linspace(0, int(time[-1] - time[0]) + 1, CURVE_POINTS + 1).astype(np.int64)
    first = np.searchsorted(time, edges).tolist()
    return [int(level[max(a - 1, 0) : max(b, 1)].max()) for a, b in pairwise(first)]


def _live(tables: Tables, own: Allocations, peak: int) -> list[dict[str, Any]]:
    events, never = tables.events, len(own)
    by_address = np.argsort(own.address, kind="stable")
    ended_at = np.full(len(own), never)
    reused = own.address[by_address[1:]] == own.address[by_address[:-1]]
    ended_at[by_address[:-1][reused]] = by_address[1:][reused]
    blocks = np.flatnonzero((own.bytes > 0) & (ended_at > peak) & (np.arange(len(own)) <= peak))
    made = own.event[blocks]
    freed = follow(own.event, np.where(ended_at[blocks] < never, ended_at[blocks], -1))
    outlives_step = (freed < 0) | (events.step[freed] != events.step[made])
    outlives_backward = outlives_step | (events.phase[freed] != Phase.BACKWARD)
    ops = events.name.take(outermost(events.parent, among(events.kind, Kind.OP), made)).tolist()
    sizes, counts = Counter[tuple[str, str | None]](), Counter[tuple[str, str | None]]()
    for at, op in enumerate(ops):
        key = (_role(Phase(events.phase[made[at]]), outlives_backward[at], outlives_step[at]), op)
        sizes[key] += int(own.bytes[blocks[at]])
        counts[key] += 1
    if (earlier := int(own.allocated_bytes[peak]) - sizes.total()) > 0:
        sizes[EARLIER, None] = earlier
    return [
        {"role": role, "op": op, "blocks": counts[role, op] or None, "bytes": size}
        for (role, op), size in sizes.most_common()
    ]


def _role(phase: Phase, outlives_backward: bool, outlives_step: bool) -> str:
    if phase == Phase.BACKWARD and outlives_backward:
        return "gradient"
    if phase == Phase.OPTIMIZER and outlives_step:
        return "optimizer_state"
    return {Phase.FORWARD: "activation", Phase.INPUT: "input", Phase.OTHER: "other"}.get(
        phase, "temporary"
    )
