"""The memory routes: each allocation and release, with its host span. Replies give sizes in KiB."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from steplens.compat.visualdl.profile import PaddleType, Profile
from steplens.compat.visualdl.protocol import UNDEFINED, Json, Query, TimeUnit, kibibytes
from steplens.compat.visualdl.totals import RowGroups
from steplens.core.arrays import Flags, Ints, group_sums, index_of, split_by, take_or
from steplens.core.trees import nearest_ancestor
from steplens.readers.builder.arguments import Arg
from steplens.readers.paddlepaddle import RESERVED_MEMORY_NAME
from steplens.store.columns import Text
from steplens.store.nesting import enclosing
from steplens.store.schema import HOST, Kind, decode_args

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
_NO_EVENT = "(no event)"


@dataclass(frozen=True)
class MemoryRecords:
    """The allocations and releases of one place, which is Paddle's word for a device, by time."""

    time_ns: Ints
    name: list[str]
    is_reserving: Flags
    address: Ints
    size: Ints
    """Negative when freed."""
    levels: dict[str, Ints]
    """The bytes in use after each record, for each series of the curve."""

    def blocks(self) -> Iterator[tuple[int | None, int | None]]:
        """Yields the records that allocated and freed each block. The trace may lack either."""
        open_at: dict[tuple[int, bool], list[int]] = defaultdict(list)
        keys = zip(self.address.tolist(), self.is_reserving.tolist(), strict=True)
        for at, (key, size) in enumerate(zip(keys, self.size.tolist(), strict=True)):
            if size >= 0:
                open_at[key].append(at)
            else:
                yield open_at[key].pop() if open_at[key] else None, at
        yield from ((at, None) for still_open in open_at.values() for at in still_open)


def _device_route(
    answer: Callable[[MemoryRecords | None, Query], Json],
) -> Callable[[Profile, Query], Json | None]:
    """Passes on the requested device's records. With no choice or no records, the reply is null."""

    def route(profile: Profile, query: Query) -> Json | None:
        device = query.text("device_type")
        places = {} if device == UNDEFINED else _records_by_place(profile)
        return answer(places.get(device), query) if places else None

    return route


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
        for place, records in _records_by_place(profile).items()
    ] or None


@_device_route
def curve(records: MemoryRecords | None, query: Query) -> Json:
    reply: Json = {"name": _LEGEND}
    if records:
        times = list(map(query.unit, records.time_ns.tolist()))
        for series, level in records.levels.items():
            sizes = map(kibibytes, level.tolist())
            reply[series] = list(zip(times, sizes, records.name, strict=True))
    return reply


@_device_route
def memory_events(records: MemoryRecords | None, query: Query) -> Json:
    min_size = query.bound("min_size", 0)
    max_size = query.bound("max_size", math.inf)
    search = _search(query)
    rows = [
        row
        for row in (_block_rows(records, query.unit) if records else ())
        if min_size <= row["Size"] <= max_size
        and (search in (row["AllocatedEvent"] or "") or search in (row["FreeEvent"] or ""))
    ]
    return {"column_name": _BLOCK_COLUMNS, "data": rows}


def _block_rows(records: MemoryRecords, unit: TimeUnit) -> list[Json]:
    """Returns a row for each block, the smallest first."""
    times = records.time_ns.tolist()
    sizes = np.abs(records.size).tolist()

    def side(at: int | None) -> tuple[str | None, float | None]:
        return (None, None) if at is None else (records.name[at], unit(times[at]))

    rows = []
    for alloc, free in records.blocks():
        at = (free or 0) if alloc is None else alloc
        cells = (
            hex(int(records.address[at]) % 2**64),
            "ReservedAllocate" if records.is_reserving[at] else "Allocated",
            *side(alloc),
            *side(free),
            None if alloc is None or free is None else unit(times[free] - times[alloc]),
            kibibytes(sizes[at]),
        )
        rows.append((sizes[at], dict(zip(_BLOCK_COLUMNS, cells, strict=True))))
    return [row for _, row in sorted(rows, key=lambda sized: sized[0])]


@_device_route
def op_memory_events(records: MemoryRecords | None, query: Query) -> Json:
    rows = _event_rows(records) if records else []
    rows = [row for row in rows if _search(query) in row["EventName"]]
    return {"column_name": _EVENT_COLUMNS, "data": rows}


def _event_rows(records: MemoryRecords) -> list[Json]:
    """Returns a row for each span's name, the one whose memory grew most first."""
    size = records.size
    groups = RowGroups.by(Text.of(records.name).codes, records.is_reserving.astype(np.int8))
    columns = (size >= 0, size < 0, size.clip(min=0), -size.clip(max=0), size)
    totals = [group_sums(groups.group, each.astype(np.int64), len(groups)) for each in columns]
    rows = []
    for group in np.argsort(-totals[-1], kind="stable"):
        at = groups.first[group]
        allocations, frees, *sizes = (int(each[group]) for each in totals)
        kind = "Reserved" if records.is_reserving[at] else "Allocated"
        cells = (records.name[at], kind, allocations, frees, *map(kibibytes, sizes))
        rows.append(dict(zip(_EVENT_COLUMNS, cells, strict=True)))
    return rows


def _records_by_place(profile: Profile) -> dict[str, MemoryRecords]:
    events = profile.tree.events
    is_reserving = events.name.where(RESERVED_MEMORY_NAME.__eq__) & (events.kind == Kind.INSTANT)
    rows = np.flatnonzero(is_reserving | (events.kind == Kind.ALLOCATION))
    place = _places(profile, rows)
    names = events.name.take(_owning_spans(profile, rows))
    keys = (Arg.ADDRESS, Arg.BYTES, Arg.ALLOCATED, Arg.RESERVED, "peak_allocated", "peak_reserved")
    address, size, allocated, reserved, *peaks = (_argument(profile, key, rows) for key in keys)

    def records(at: Ints) -> MemoryRecords:
        levels = {"Allocated": allocated[at], "Reserved": reserved[at]}
        for (series, level), stated in zip(list(levels.items()), peaks, strict=True):
            peak = stated[at] if stated[at].any() else np.maximum.accumulate(level)
            levels[f"Peak{series}"] = peak
        labels = [name or _NO_EVENT for name in names.take(at).tolist()]
        time_ns = events.start_ns[rows[at]]
        return MemoryRecords(time_ns, labels, is_reserving[rows[at]], address[at], size[at], levels)

    order = np.argsort(events.start_ns[rows], kind="stable")
    return {place[at[0]] or _place(HOST): records(at) for at in split_by(order, place.codes[order])}


def _argument(profile: Profile, key: str, rows: Ints) -> Ints:
    """Returns an integer argument of each of these events, or 0 where it has none."""
    values = profile.tables.arg_values
    has_key = values.key.where(key.__eq__)
    return take_or(values.value[has_key], index_of(values.event[has_key], rows), 0)


def _owning_spans(profile: Profile, rows: Ints) -> Ints:
    tree = profile.tree
    events = tree.events
    innermost = events.parent[rows]
    if profile.is_paddle:
        innermost = enclosing(events, tree.is_span, events.track[rows], events.start_ns[rows])
    return nearest_ancestor(events.parent, tree.type != PaddleType.OperatorInner, innermost)


def _places(profile: Profile, rows: Ints) -> Text:
    if profile.is_paddle:
        arguments = profile.arguments(rows)
        return arguments.map_text(lambda text: str(decode_args(text).get("place", _place(HOST))))
    in_row_order = np.argsort(profile.tables.allocations.event)
    return profile.tables.allocations.device.take(in_row_order).map_text(_place)


def _place(device: str) -> str:
    return f"Place(gpu:{device})" if device.isdigit() else f"Place({device})"
