"""The page of memory: its curve, and what is alive at the cursor."""

from typing import Annotated

from steplens.analysis.memory import curve, live_at
from steplens.api.declaration import About
from steplens.core.numbers import natural_key
from steplens.core.units import format_bytes, format_time
from steplens.store.capture import MEMORY_SNAPSHOT
from steplens.store.schema import HOST
from steplens.views import figures
from steplens.views.memory import DEVICES, HOLDERS, devices_table
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.pages.scope import Scope

_POINTS = 500


def memory(
    scope: Scope,
    device: Annotated[str | None, About("As rank:device. Default: the fullest.")] = None,
    at: Annotated[int | None, About("The cursor, in nanoseconds. Default: the peak.")] = None,
) -> list[Block]:
    """Memory over time, and what was alive at one instant."""
    answer = scope.answer("memory")
    if not (rows := {_key(row): row for row in answer.rows()}):
        advice = "Record with steplens record --memory, or with profile_memory=True."
        return [blocks.empty("This run has no memory events", advice)]
    fullest = max(rows, key=lambda key: (rows[key]["device"] != HOST, rows[key]["peak_bytes"] or 0))
    row = rows[chosen := device if device in rows else fullest]
    part = next(
        p for p in scope.dataset.parts if (p.rank, p.capture) == (row["rank"], row["capture"])
    )
    tables, cursor = part.load(), row["peak_ns"] if at is None else at
    times, levels = (each.tolist() for each in curve(tables, row["device"], _POINTS))
    found = [blocks.headline(_peak(row), [f"On {_named(row)}, at {format_time(row['peak_ns'])}."])]
    few = devices_table(list(rows.values()), blocks.FEW_ROWS)
    if len(rows) > 1:
        # Of many devices, one of each sort. The table leads to any other.
        keys = sorted({chosen, *map(_key, few.rows)}, key=natural_key) if few.remark else rows
        found += [blocks.choice("Device", "device", {k: _named(rows[k]) for k in keys}, chosen)]
    live = live_at(tables, row["device"], cursor)
    drawn = figures.memory_curve(times, levels, cursor)
    if live is None:
        found += [blocks.figure("In use", drawn, hint="The trace does not say what is alive when.")]
    else:
        links = [{"at": time} for time in times]
        hint = "Click the curve to see what is alive there."
        found += [blocks.figure("In use", drawn, links, hint)]
    if live:
        columns = [c for c in HOLDERS if any(each[c.field] is not None for each in live)]
        is_snapshot = part.info.format == MEMORY_SNAPSHOT
        where = "the peak" if at is None else format_time(cursor)
        title = f"Alive at {where}: {format_bytes(sum(each['bytes'] for each in live))}"
        link = None if is_snapshot else lambda each: blocks.to_name(each["op"])
        found += [blocks.table(title, columns, live, link)]
    devices = blocks.table("Devices", DEVICES, list(rows.values()), _to_device)
    if few.remark:
        found += [blocks.table_of("Devices", few, _to_device)]
        devices |= {"title": "Each device", "folded": True}
    return [*found, devices | {"csv": scope.csv("memory")}, *blocks.notes(answer.notes)]


def _key(row: figures.Row) -> str:
    return f"{row['rank']}:{row['device']}"


def _to_device(row: figures.Row) -> blocks.Link:
    return {"device": _key(row), "at": None}


def _named(row: figures.Row) -> str:
    return f"rank {row['rank']}, " + (
        "the CPU" if row["device"] == HOST else f"device {row['device']}"
    )


def _peak(row: figures.Row) -> str:
    if row["peak_bytes"] is None:
        return f"Memory rises by {format_bytes(row['rise_bytes'])}"
    growth = (
        f", growing by {format_bytes(row['growth_bytes'])} a step" if row["growth_bytes"] else ""
    )
    return f"Peak {format_bytes(row['peak_bytes'])}{growth}"
