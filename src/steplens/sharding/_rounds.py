"""Orders transfers into rounds, in each of which no device has more than a cap in flight."""

from dataclasses import replace

import numpy as np

from steplens.core.arrays import Ints, ranges, sums
from steplens.core.errors import LimitError
from steplens.sharding._routing import require_few_enough
from steplens.sharding._transfers import Transfers, cut

# Below this a message costs more in latency than in bytes.
_SMALLEST_SLAB_BYTES = 256 << 10
_MAX_ROUNDS = 20_000


def in_flight(transfers: Transfers, devices: int) -> Ints:
    """The bytes that each device sends and receives."""
    sent = sums(transfers.sender, transfers.bytes, devices)
    return sent + sums(transfers.receiver, transfers.bytes, devices)


def in_rounds(
    transfers: Transfers, turn: Ints | None, devices: int, cap: int, first: int
) -> Transfers:
    """Cuts all transfers alike, so that every round keeps every link busy, and numbers the rounds.

    Transfers of the same box are cut the same way and stay in the order of their turns.
    """
    fewest = -(-int(in_flight(transfers, devices).max()) // cap)
    if fewest <= 1:
        ordered = transfers if turn is None else transfers.where(_order(turn))
        return replace(ordered, round=np.full(len(ordered), first, np.int32))
    if fewest > _MAX_ROUNDS:
        raise LimitError(f"a cap of {cap:,} temporary bytes takes {fewest:,} rounds; raise it")
    require_few_enough(int(transfers.bytes.sum()) // cap)
    turn = _staggered(transfers) if turn is None else turn
    slabs, rows, slab = cut(transfers, (transfers.bytes // _SMALLEST_SLAB_BYTES).clip(1, fewest))
    order = _order(slab * (int(turn.max()) + 1) + turn[rows])
    slabs = slabs.where(order)
    while slabs.bytes.max() > cap:
        slabs, _, _ = cut(slabs, -(-slabs.bytes // cap))
    ends = [0]
    while ends[-1] < len(slabs):
        ends.append(_end_of_round(slabs, ends[-1], len(slabs) // fewest, devices, cap))
    numbers = np.arange(first, first + len(ends) - 1, dtype=np.int32)
    return replace(slabs, round=np.repeat(numbers, np.diff(ends)))


def _staggered(transfers: Transfers) -> Ints:
    """Turns that spread each device's transfers over time: a Latin square, where all meet all."""
    phase, most = np.zeros(len(transfers), np.float32), 0
    for device in (transfers.sender, transfers.receiver):
        counts = np.bincount(device)
        phase[_order(device)] += ranges(0, counts) / np.repeat(counts, counts)
        most = max(most, int(counts.max()))
    turn: Ints = np.rint(phase * most).astype(np.int32) % most
    return turn


def _order(key: Ints) -> Ints:
    """NumPy sorts narrow integers in linear time."""
    return np.argsort(key.astype(np.min_scalar_type(int(key.max(initial=0)))), stable=True)


def _end_of_round(slabs: Transfers, start: int, stride: int, devices: int, cap: int) -> int:
    """The longest run from `start` that fits, found in strides that halve on each overflow."""
    end, load, stride = start, np.zeros(devices, np.int64), max(stride, 1)
    while stride and end < len(slabs):
        more = load + in_flight(slabs.where(slice(end, end + stride)), devices)
        if more.max() <= cap:
            end, load = min(end + stride, len(slabs)), more
        else:
            stride //= 2
    return end
