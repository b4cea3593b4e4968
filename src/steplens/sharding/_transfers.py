"""Transfers as columns of data, how they are cut, and how they are ordered into rounds."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np

from steplens.core.arrays import Flags, Ints, concat_ranges, group_sums, row_blocks
from steplens.core.errors import LimitError
from steplens.sharding._layout import Slices

Action = Literal["copy", "reduce", "forward"]

ACTIONS: tuple[Action, ...] = get_args(Action)
COPY, REDUCE, FORWARD = range(len(ACTIONS))
# A dimension this many times longer than the number of parts can be cut nearly evenly.
_MIN_EVEN_CUT_RATIO = 8
MAX_TRANSFERS = 40_000_000
# Below this a message costs more in latency than in bytes.
_MIN_SLAB_BYTES = 256 << 10
_MAX_ROUNDS = 20_000


@dataclass(frozen=True)
class Transfer:
    """One box of a tensor that goes from one device to another."""

    sender: int
    receiver: int
    slices: Slices
    """The box, in the coordinates of the global tensor."""
    bytes: int
    action: Action
    """`copy` and `reduce` read the sender's source shard, and write or accumulate. `forward`
    passes on a finished reduction from its target shard."""
    round: int


@dataclass(frozen=True, eq=False, repr=False)
class Transfers:
    """A sequence of `Transfer`, to be applied in order, stored as a NumPy column per field."""

    sender: Ints
    receiver: Ints
    start: Ints
    """Indexed by transfer and dimension, as is `stop`."""
    stop: Ints
    bytes: Ints
    action: Ints
    """0, 1 and 2 for copy, reduce and forward."""
    round: Ints

    def __len__(self) -> int:
        return len(self.sender)

    def __iter__(self) -> Iterator[Transfer]:
        for block in row_blocks(len(self)):
            columns = (getattr(self, field.name)[block].tolist() for field in fields(self))
            for sender, receiver, start, stop, size, action, round_ in zip(*columns, strict=True):
                box = tuple(map(slice, start, stop))
                yield Transfer(sender, receiver, box, size, ACTIONS[action], round_)

    def __getitem__(self, index: int) -> Transfer:
        row = range(len(self))[operator.index(index)]
        return next(iter(self.where(slice(row, row + 1))))

    def __repr__(self) -> str:
        return f"<{len(self):,} transfers of {int(self.bytes.sum()):,} bytes>"

    def where(self, rows: Ints | Flags | slice) -> "Transfers":
        """Selects some of the transfers, as in `transfers.where(transfers.sender == 3)`."""
        columns = [getattr(self, field.name) for field in fields(self)]
        if isinstance(rows, slice):
            return Transfers(*(column[rows] for column in columns))
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Transfers(*(column.take(rows, axis=0) for column in columns))


def concatenate(parts: Sequence[Transfers]) -> Transfers:
    names = [field.name for field in fields(Transfers)]
    return Transfers(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def unassigned_transfers(start: Ints, stop: Ints, element_bytes: int) -> Transfers:
    """Transfers that copy these boxes, with no sender, receiver or round chosen yet."""
    zeros = np.zeros(len(start), np.int32)
    size = (stop - start).prod(axis=1) * element_bytes
    return Transfers(zeros, zeros, start, stop, size, np.full(len(start), COPY, np.int8), zeros)


def split_transfers(transfers: Transfers, parts: Ints) -> tuple[Transfers, Ints, Ints]:
    """Cuts each box along one dimension into that many slabs, or as many as it can be.

    Also gives each slab's row in `transfers`, and its place among the slabs of that row.
    """
    if not transfers.start.size or parts.max() <= 1:
        return transfers, np.arange(len(transfers)), np.zeros(len(transfers), np.int64)
    extents = transfers.stop - transfers.start
    wanted = np.maximum(parts, 1)[:, None]
    # The outermost dimension keeps slabs contiguous.
    is_even = (extents % wanted == 0) | (extents >= _MIN_EVEN_CUT_RATIO * wanted)
    dims = np.where(is_even.any(axis=1), is_even.argmax(axis=1), extents.argmax(axis=1))
    lengths = extents[np.arange(len(dims)), dims]
    counts = np.minimum(wanted[:, 0], lengths)
    rows = np.repeat(np.arange(len(counts)), counts)
    ordinal = concat_ranges(0, counts)
    slabs = transfers.where(rows)
    cut_at = (np.arange(len(rows)), dims[rows])
    length = lengths[rows]
    shortest, remainder = np.divmod(length, counts[rows])
    slab_length = shortest + (ordinal < remainder)
    slabs.start[cut_at] += ordinal * shortest + np.minimum(ordinal, remainder)
    slabs.stop[cut_at] = slabs.start[cut_at] + slab_length
    return replace(slabs, bytes=slabs.bytes // length * slab_length), rows, ordinal


def require_transfer_limit(transfers: int) -> None:
    if transfers > MAX_TRANSFERS:
        raise LimitError(
            f"this plan has about {transfers:,} transfers, and at most {MAX_TRANSFERS:,} are "
            "listed; raise the cap on temporary memory, or change one mesh axis at a time"
        )


def bytes_in_flight(transfers: Transfers, devices: int) -> Ints:
    """The bytes that each device sends and receives."""
    sent = group_sums(transfers.sender, transfers.bytes, devices)
    return sent + group_sums(transfers.receiver, transfers.bytes, devices)


def assign_rounds(
    transfers: Transfers, turn: Ints | None, devices: int, cap: int, first: int
) -> Transfers:
    """Assigns transfers to rounds, in each of which no device has over `cap` bytes in flight.

    Rounds are numbered from `first`. All transfers are cut alike, so that every round keeps every
    link busy. Transfers of the same box are cut the same way, and stay in the order that `turn`
    gives them.
    """
    min_rounds = -(-int(bytes_in_flight(transfers, devices).max()) // cap)
    if min_rounds <= 1:
        ordered = transfers if turn is None else transfers.where(_radix_argsort(turn))
        return replace(ordered, round=np.full(len(ordered), first, np.int32))
    if min_rounds > _MAX_ROUNDS:
        raise LimitError(f"a cap of {cap:,} temporary bytes takes {min_rounds:,} rounds; raise it")
    require_transfer_limit(int(transfers.bytes.sum()) // cap)
    turn = _stagger_turns(transfers) if turn is None else turn
    parts = (transfers.bytes // _MIN_SLAB_BYTES).clip(1, min_rounds)
    slabs, rows, slab = split_transfers(transfers, parts)
    slabs = slabs.where(_radix_argsort(slab * (int(turn.max()) + 1) + turn[rows]))
    while slabs.bytes.max() > cap:
        slabs, _, _ = split_transfers(slabs, -(-slabs.bytes // cap))
    ends = [0]
    while ends[-1] < len(slabs):
        ends.append(_end_of_round(slabs, ends[-1], len(slabs) // min_rounds, devices, cap))
    numbers = np.arange(first, first + len(ends) - 1, dtype=np.int32)
    return replace(slabs, round=np.repeat(numbers, np.diff(ends)))


def _stagger_turns(transfers: Transfers) -> Ints:
    """Turns that spread each device's transfers over time: a Latin square, where all meet all."""
    phase = np.zeros(len(transfers), np.float32)
    turn_count = 0
    for device in (transfers.sender, transfers.receiver):
        counts = np.bincount(device)
        phase[_radix_argsort(device)] += concat_ranges(0, counts) / np.repeat(counts, counts)
        turn_count = max(turn_count, int(counts.max()))
    turn: Ints = np.rint(phase * turn_count).astype(np.int32) % turn_count
    return turn


def _radix_argsort(key: Ints) -> Ints:
    """A stable argsort, on the narrowest integer type, which NumPy sorts in linear time."""
    return np.argsort(key.astype(np.min_scalar_type(int(key.max(initial=0)))), kind="stable")


def _end_of_round(slabs: Transfers, start: int, stride: int, devices: int, cap: int) -> int:
    """Where the round from `start` ends, found in strides that halve on each overflow."""
    end = start
    load = np.zeros(devices, np.int64)
    stride = max(stride, 1)
    while stride and end < len(slabs):
        more = load + bytes_in_flight(slabs.where(slice(end, end + stride)), devices)
        if more.max() <= cap:
            end = min(end + stride, len(slabs))
            load = more
        else:
            stride //= 2
    return end
