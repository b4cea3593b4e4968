"""Every allocation and release, with the host span that it happened in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steplens.compat.visualdl.profile import Profile
from steplens.compat.visualdl.tree import Type
from steplens.core.arrays import MISSING, Flags, Ints, split_by
from steplens.core.trees import nearest_ancestor
from steplens.readers.chrome.values import values_for
from steplens.readers.chrome.vocabulary import Key
from steplens.readers.paddle.words import RESERVING
from steplens.store.args import decode_args
from steplens.store.columns import Text
from steplens.store.nesting import enclosing
from steplens.store.schema import HOST, Kind

NO_EVENT = "(no event)"


@dataclass(frozen=True)
class Records:
    """Those of one place, in order of time."""

    time_ns: Ints
    name: list[str]
    is_reserving: Flags
    address: Ints
    size: Ints
    """Negative when freed."""
    levels: dict[str, Ints]
    """Bytes afterwards, for each series of the curve."""

    def blocks(self) -> Iterator[tuple[int | None, int | None]]:
        """The records that made and freed each block. The trace may lack either."""
        open_at: dict[tuple[int, bool], list[int]] = defaultdict(list)
        keys = zip(self.address.tolist(), self.is_reserving.tolist(), strict=True)
        for at, (key, size) in enumerate(zip(keys, self.size.tolist(), strict=True)):
            if size >= 0:
                open_at[key].append(at)
            else:
                yield open_at[key].pop() if open_at[key] else None, at
        yield from ((at, None) for still_open in open_at.values() for at in still_open)


def records_by_place(profile: Profile) -> dict[str, Records]:
    events = profile.tree.events
    is_reserving = events.name.where(RESERVING.__eq__) & (events.kind == Kind.INSTANT)
    is_record = is_reserving | (events.kind == Kind.ALLOCATION)
    rows = np.flatnonzero(is_record)
    place = _places(profile, rows)
    names = events.name.take(_owners(profile, rows))
    address, size, allocated, reserved = (
        _known(values_for(profile.tables.arg_values, is_record, key))
        for key in (Key.ADDRESS, Key.BYTES, Key.ALLOCATED, Key.RESERVED)
    )
    peaks = [_stated(profile, key)[rows] for key in ("peak_allocated", "peak_reserved")]

    def records(at: Ints) -> Records:
        levels = {"Allocated": allocated[at], "Reserved": reserved[at]}
        for (series, level), stated in zip(list(levels.items()), peaks, strict=True):
            peak = stated[at] if stated[at].any() else np.maximum.accumulate(level)
            levels[f"Peak{series}"] = peak
        own = rows[at]
        labels = [name or NO_EVENT for name in names.take(at).tolist()]
        return Records(
            events.start_ns[own], labels, is_reserving[own], address[at], size[at], levels
        )

    order = np.argsort(events.start_ns[rows], kind="stable")
    return {place[at[0]] or _place(HOST): records(at) for at in split_by(order, place.codes[order])}


def _known(values: Ints) -> Ints:
    return np.where(values == MISSING, 0, values)


def _stated(profile: Profile, key: str) -> Ints:
    values = profile.tables.arg_values
    found = np.zeros(len(profile.tables.events), np.int64)
    has_key = values.key.where(key.__eq__)
    found[values.event[has_key]] = values.value[has_key]
    return found


def _owners(profile: Profile, rows: Ints) -> Ints:
    tree = profile.tree
    events = profile.tree.events
    innermost = events.parent[rows]
    if profile.is_paddle:
        innermost = enclosing(events, tree.is_span, events.track[rows], events.start_ns[rows])
    return nearest_ancestor(events.parent, tree.type != Type.OperatorInner, innermost)


def _places(profile: Profile, rows: Ints) -> Text:
    tables = profile.tables
    if profile.is_paddle:
        arguments = tables.args.json.take(tables.events.args[rows])
        return arguments.relabelled(lambda text: str(decode_args(text).get("place", _place(HOST))))
    in_row_order = np.argsort(tables.allocations.event)
    return tables.allocations.device.take(in_row_order).relabelled(_place)


def _place(device: str) -> str:
    return f"Place(gpu:{device})" if device.isdigit() else f"Place({device})"
