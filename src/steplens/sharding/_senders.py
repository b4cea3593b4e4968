"""Chooses which copy of a shard sends each box: a near one, and each as much as the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from steplens.core.arrays import Ints, sums
from steplens.sharding._transfers import Transfers, cut

# Sharing a box among idle senders is worth a message more only for large boxes.
_SMALLEST_SHARE_BYTES = 1 << 20
_MAX_SHARES = 8
_MAX_DISTANCES = 4_000_000


@dataclass(frozen=True)
class Places:
    """For each device, its island, and its position on a line that keeps neighbours together."""

    island: Ints
    position: Ints
    hops: Callable[[Ints, Ints], Ints] | None = None
    """Between devices, on a torus."""


def with_senders(
    wanted: Transfers, shard: Ints, holders: Ints, places: Places, may_cut: bool
) -> Transfers:
    """`holders[shard]` are the devices that could send each transfer.

    The holders on a receiver's island serve it, or all of them if it has none. Within such a
    pool, receivers and holders are lined up by position and paired off by equal shares of the
    bytes, so no holder sends more than the pool's mean and one transfer. On a torus the nearest
    holder sends instead, unless that makes the busiest device busier.
    """
    if holders.shape[1] == 1 or not len(wanted):
        return replace(wanted, sender=holders[shard, 0])
    members, first, size = _pools(shard, wanted.receiver, holders, places)
    if may_cut:
        count = np.bincount(first)[first]
        shares = np.minimum(size // np.gcd(size, count), wanted.bytes // _SMALLEST_SHARE_BYTES)
        wanted, rows, _ = cut(wanted, np.where(count < 4 * size, shares.clip(1, _MAX_SHARES), 1))
        shard, first, size = shard[rows], first[rows], size[rows]
    order = np.argsort(first * len(places.position) + places.position[wanted.receiver], stable=True)
    totals = sums(first, wanted.bytes, len(members))
    pool, weight = first[order], wanted.bytes[order]
    middle = np.cumsum(weight) - (np.cumsum(totals) - totals)[pool] - weight / 2
    sender = np.empty_like(wanted.receiver)
    sender[order] = members[pool + (middle / totals[pool] * size[order]).astype(np.int64)]
    balanced = replace(wanted, sender=sender)
    if places.hops is None or len(wanted) * holders.shape[1] > _MAX_DISTANCES:
        return balanced
    nearest = _from_nearest(balanced, holders[shard], places.hops)
    return min(nearest, balanced, key=lambda choice: _busiest(choice, len(places.position)))


def _from_nearest(moves: Transfers, options: Ints, hops: Callable[[Ints, Ints], Ints]) -> Transfers:
    """Of equally near holders, the present sender stays."""
    rank = 2 * hops(options, moves.receiver[:, None]) + (options != moves.sender[:, None])
    return replace(moves, sender=options[np.arange(len(options)), rank.argmin(axis=1)])


def _busiest(moves: Transfers, devices: int) -> int:
    return max(int(sums(end, moves.bytes, devices).max()) for end in (moves.sender, moves.receiver))


def _pools(shard: Ints, receiver: Ints, holders: Ints, places: Places) -> tuple[Ints, Ints, Ints]:
    """A list of devices, and where in it each transfer's pool starts and how long it is."""
    shards, copies = holders.shape
    everywhere = np.take_along_axis(holders, places.position[holders].argsort(axis=1), 1).ravel()
    islands = int(places.island.max()) + 1
    keys = np.repeat(np.arange(shards), copies) * islands + places.island[everywhere]
    order = np.argsort(keys, stable=True)
    keys, own = keys[order], shard * islands + places.island[receiver]
    first = np.searchsorted(keys, own)
    near = np.searchsorted(keys, own, "right") - first
    return (
        np.concatenate([everywhere[order], everywhere]),
        np.where(near > 0, first, holders.size + shard * copies),
        np.where(near > 0, near, copies),
    )
