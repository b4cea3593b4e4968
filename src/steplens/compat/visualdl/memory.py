"""The memory routes. Sizes are KiB."""

import math

import numpy as np

from steplens.compat.visualdl.figures import Grouping, Json, Unit, kibibytes
from steplens.compat.visualdl.memory_records import Records, records_by_place
from steplens.compat.visualdl.profile import Profile
from steplens.compat.visualdl.query import UNDEFINED, Query
from steplens.core.arrays import group_sums
from steplens.store.columns import Text

# The client shows these as they come, whatever its language.
_LEGEND = {
    "Allocated": "已分配",
    "Reserved": "已预留",
    "PeakAllocated": "最大已分配",
    "PeakReserved": "最大已预留",
}
_BLOCK_COLUMNS = (
    *("MemoryAddr", "MemoryType", "AllocatedEvent", "AllocatedTimestamp"),
    *("FreeEvent", "FreeTimestamp", "Duration", "Size"),
)
_EVENT_COLUMNS = (
    *("EventName", "MemoryType", "AllocationCount", "FreeCount"),
    *("AllocationSize", "FreeSize", "IncreasedSize"),
)


def _places(profile: Profile, query: Query) -> dict[str, Records]:
    return {} if query.text("device_type") == UNDEFINED else records_by_place(profile)


def _search(query: Query) -> str:
    return "" if query.search == UNDEFINED else query.search


def devices(profile: Profile, query: Query) -> list[Json] | None:
    return [
        {
            "device": place,
            "min_size": 0.0,
            "max_size": kibibytes(int(np.abs(records.size).max())),
            "max_allocation_size": kibibytes(int(records.levels["PeakAllocated"].max())),
        }
        for place, records in records_by_place(profile).items()
    ] or None


def curve(profile: Profile, query: Query) -> Json | None:
    if not (places := _places(profile, query)):
        return None
    reply: Json = {"name": _LEGEND}
    if records := places.get(query.text("device_type")):
        times = list(map(query.unit, records.time_ns.tolist()))
        for series, level in records.levels.items():
            sizes = map(kibibytes, level.tolist())
            reply[series] = list(zip(times, sizes, records.name, strict=True))
    return reply


def memory_events(profile: Profile, query: Query) -> Json | None:
    if not (places := _places(profile, query)):
        return None
    least = query.bound("min_size", 0)
    most = query.bound("max_size", math.inf)
    records = places.get(query.text("device_type"))
    search = _search(query)
    rows = [
        row
        for row in (_blocks(records, query.unit) if records else ())
        if least <= row["Size"] <= most
        and (search in (row["AllocatedEvent"] or "") or search in (row["FreeEvent"] or ""))
    ]
    return {"column_name": _BLOCK_COLUMNS, "data": rows}


def _blocks(records: Records, unit: Unit) -> list[Json]:
    """The smallest first."""
    times = records.time_ns.tolist()
    sizes = np.abs(records.size).tolist()

    def side(at: int | None) -> tuple[str | None, float | None]:
        return (None, None) if at is None else (records.name[at], unit(times[at]))

    rows = []
    for made, freed in records.blocks():
        at = (freed or 0) if made is None else made
        cells = (
            hex(int(records.address[at]) % 2**64),
            "ReservedAllocate" if records.is_reserving[at] else "Allocated",
            *side(made),
            *side(freed),
            None if made is None or freed is None else unit(times[freed] - times[made]),
            kibibytes(sizes[at]),
        )
        rows.append((sizes[at], dict(zip(_BLOCK_COLUMNS, cells, strict=True))))
    return [row for _, row in sorted(rows, key=lambda sized: sized[0])]


def op_memory_events(profile: Profile, query: Query) -> Json | None:
    if not (places := _places(profile, query)):
        return None
    records = places.get(query.text("device_type"))
    rows = [
        row for row in (_events(records) if records else ()) if _search(query) in row["EventName"]
    ]
    return {"column_name": _EVENT_COLUMNS, "data": rows}


def _events(records: Records) -> list[Json]:
    """The one that grew most comes first."""
    size = records.size
    grouping = Grouping.by(Text.of(records.name).codes, records.is_reserving.astype(np.int8))
    columns = (size >= 0, size < 0, size.clip(min=0), -size.clip(max=0), size)
    totals = [group_sums(grouping.group, each.astype(np.int64), len(grouping)) for each in columns]
    rows = []
    for group in np.argsort(-totals[-1], kind="stable"):
        at = grouping.first[group]
        (made, freed, *sizes) = (int(each[group]) for each in totals)
        kind = "Reserved" if records.is_reserving[at] else "Allocated"
        cells = (records.name[at], kind, made, freed, *map(kibibytes, sizes))
        rows.append(dict(zip(_EVENT_COLUMNS, cells, strict=True)))
    return rows
