"""What the analyses take for granted about tables. A saved run's files may have been edited."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from steplens.core.arrays import NONE, split_by
from steplens.store.capture import Tables
from steplens.store.columns import DURATION, TEXT, TIME, Type

# About 70 years, so that two of them add up within 63 bits.
_LONGEST_NS = 2**61
_REQUIRED = {
    "devices": ("device",),
    "tracks": ("pid", "tid"),
    "events": ("track", "name"),
    "args": ("json",),
    "arg_values": ("event", "key"),
    "collectives": ("event",),
    "waits": ("event", "waiter", "awaited"),
    "links": ("kind", "source", "target"),
    "steps": ("device",),
    "counters": ("track", "name", "series"),
    "allocations": ("event",),
    "allocator_states": ("event",),
}
_JSON_TYPES: dict[str, Any] = {
    **dict.fromkeys(("json", "properties"), dict[str, Raw]),
    **dict.fromkeys(("shapes", "dtypes", "scalars", "grid", "block"), list[Raw]),
    **dict.fromkeys(("ranks", "group_ranks"), list[int]),
}


def faults(tables: Tables) -> Iterator[tuple[str, str]]:
    """Each as its table, and words that read on from that file's name. Only the first is sure."""
    for name, table in tables.by_name().items():
        for column, type_ in table.types().items():
            if fault := _of_column(tables, name, column, type_):
                yield name, fault
    events, steps = tables.events, tables.steps
    # Parents come first, which also rules out cycles.
    if (events.parent >= np.arange(len(events))).any():
        yield "events", "refers to rows that are not there"
    next_track, later = np.diff(events.track), np.diff(events.start_ns)
    if ((next_track < 0) | ((next_track == 0) & (later < 0))).any():
        yield "events", "is not sorted by track and start"
    if not len(tables.devices):
        yield "devices", "is empty"
    if not set(steps.device.values) <= set(tables.devices.device.values):
        yield "steps", "refers to devices that are not there"
    for rows in split_by(np.arange(len(steps)), steps.device.codes):
        on_host = steps.host_start_ns[rows], steps.host_end_ns[rows]
        for start, end in (on_host, (steps.start_ns[rows], steps.end_ns[rows])):
            if (np.diff(np.column_stack([start, end]).ravel()) < 0).any():
                yield "steps", "has steps that overlap or are out of order"
    if (tables.phases.end_ns < tables.phases.start_ns).any():
        yield "phases", "has a phase that ends before it starts"


def _of_column(tables: Tables, name: str, column: str, type_: Type) -> str | None:
    values = getattr(getattr(tables, name), column)
    if not len(cells := values.codes if type_ is TEXT else values):
        return None
    if column in _REQUIRED.get(name, ()) and (cells == NONE).any():
        return f"has a null in `{column}`"
    if type_.refers_to and not NONE <= cells.min() <= cells.max() < len(
        getattr(tables, type_.refers_to)
    ):
        return "refers to rows that are not there"
    if type_ is TIME or type_ is DURATION:
        least = -_LONGEST_NS if type_ is TIME else 0
        if cells.min() < least or cells.max() > _LONGEST_NS:
            return f"has an impossible `{column}`"
    if type_ is TEXT and column in _JSON_TYPES:
        decode = msgspec.json.Decoder(_JSON_TYPES[column]).decode
        try:
            for text in values.values:
                decode(text)
        except (msgspec.DecodeError, RecursionError):
            return f"has text in `{column}` that is not the JSON which belongs there"
    return None
