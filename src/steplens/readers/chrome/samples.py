"""Counters and memory events."""

import math
from collections.abc import Iterator

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints
from steplens.core.numbers import whole_number
from steplens.readers.chrome.fields import label
from steplens.readers.chrome.values import values_for
from steplens.readers.chrome.vocabulary import (
    LARGEST_FREE,
    LIFTED_KEYS,
    OUT_OF_MEMORY,
    SNAPSHOT,
    Key,
)
from steplens.readers.scan.batch import ID_KEY
from steplens.readers.scan.raw import RawTrace
from steplens.store.args import decode_args
from steplens.store.columns import Text
from steplens.store.schema import (
    HOST,
    Allocations,
    AllocatorStates,
    Args,
    ArgValues,
    Counters,
    Events,
    Kind,
    among,
)

_HOST_DEVICE_TYPE = 0
# A petabyte. Anything larger is no size, and sums of such would overflow.
_MAX_BYTES = 2**50


def empty_counters(raw: RawTrace) -> Ints:
    """The counter records that hold no number."""
    if not len(rows := raw.rows_with("C")):
        return rows
    has_number = raw.args.take(rows).where(lambda text: any(_series(text)))
    return rows.compress(~has_number & ~np.isin(rows, raw.value_row[raw.value_key != ID_KEY]))


def counters_table(raw: RawTrace, rows: Ints, track: Ints, origin: int) -> Counters:
    """A row for each series of each counter record."""
    if not len(rows):
        return Counters.of()
    args = raw.args.take(rows)
    decoded = {code: list(_series(args.values[code])) for code in args.used().tolist()}
    owners: list[int] = []
    names: list[str] = []
    samples: list[float] = []
    for row, code in zip(rows.tolist(), args.codes.tolist(), strict=True):
        for name, sample in decoded.get(code, ()):
            owners.append(row)
            names.append(name)
            samples.append(sample)
    # A series may have the name of a lifted argument, such as `Bytes`.
    lifted = np.flatnonzero(np.isin(raw.value_row, rows) & (raw.value_key != ID_KEY))
    owner = np.append(np.array(owners, np.int64), raw.value_row[lifted])
    table = Counters(
        track=track[owner],
        name=raw.name.take(owner).compacted(),
        series=Text.of([*names, *(LIFTED_KEYS[key] for key in raw.value_key[lifted])]).compacted(),
        time_ns=raw.start[owner] - origin,
        value=np.append(np.array(samples, np.float64), raw.value[lifted]),
    )
    return table.take(
        np.lexsort((table.time_ns, table.series.codes, table.name.codes, table.track))
    )


def _series(text: str) -> Iterator[tuple[str, float]]:
    for name, value in decode_args(text).items():
        try:
            if math.isfinite(sample := float(value)):
                yield name, sample
        except (TypeError, ValueError, OverflowError):
            continue


def allocations_table(events: Events, args: Args, values: ArgValues) -> Allocations:
    is_allocation = among(events.kind, Kind.ALLOCATION)
    rows = np.flatnonzero(is_allocation)
    table = Allocations(
        event=rows,
        time_ns=events.start_ns[rows],
        device=args.json.take(events.args[rows]).relabelled(_device),
        address=values_for(values, is_allocation, Key.ADDRESS),
        bytes=_sizes(values, is_allocation, Key.BYTES),
        allocated_bytes=_sizes(values, is_allocation, Key.ALLOCATED),
        reserved_bytes=_sizes(values, is_allocation, Key.RESERVED),
    )
    return table.take(np.argsort(table.time_ns, kind="stable"))


def allocator_states_table(events: Events, args: Args, values: ArgValues) -> AllocatorStates:
    rows = events.of_kind(Kind.INSTANT)
    rows = rows[events.name.take(rows).where((OUT_OF_MEMORY, SNAPSHOT).__contains__)]
    if not len(rows):
        return AllocatorStates.of()
    is_state, texts = np.zeros(len(events), bool), args.json.take(events.args[rows])
    is_state[rows] = True
    largest = (whole_number(decode_args(text).get(LARGEST_FREE)) for text in texts.tolist())
    return AllocatorStates(
        event=rows,
        device=texts.relabelled(_device),
        failed_bytes=values_for(values, is_state, Key.BYTES),
        allocated_bytes=_sizes(values, is_state, Key.ALLOCATED),
        reserved_bytes=_sizes(values, is_state, Key.RESERVED),
        largest_free_bytes=np.array([MISSING if size is None else size for size in largest]),
    )


def _sizes(values: ArgValues, is_wanted: Flags, key: Key) -> Ints:
    sizes = values_for(values, is_wanted, key)
    return np.where(np.abs(sizes) > _MAX_BYTES, MISSING, sizes)


def _device(text: str) -> str | None:
    args = decode_args(text)
    if whole_number(args.get("Device Type")) == _HOST_DEVICE_TYPE:
        return HOST
    return label(args.get("Device Id"))
