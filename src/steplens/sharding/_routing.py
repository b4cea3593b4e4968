"""Which box goes from which device to which.

The cuts of both layouts divide the tensor into cells, each inside one source shard and one target
shard. Every cell is either kept or sent, so the work grows with the transfers, and no pair of
devices is looked at unless it has something to exchange.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, group_argmax, group_sums, index_of, take_or
from steplens.sharding import _transfers
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._transfers import COPY, FORWARD, REDUCE, Transfers, split_transfers

# Sharing a box among idle senders is worth a message more only for large boxes.
_MIN_SHARE_BYTES = 1 << 20
_MAX_SHARES = 8
_MAX_DISTANCES = 4_000_000


@dataclass(frozen=True)
class Locality:
    """Each device's island, and its position on a line that keeps neighbours together."""

    island: Ints
    position: Ints
    hops: Callable[[Ints, Ints], Ints] | None = None
    """The hops between two arrays of devices. Only a torus has this."""


def assign_senders(
    wanted: Transfers, shard: Ints, holders: Ints, locality: Locality, may_cut: bool
) -> Transfers:
    """Chooses each transfer's sender from `holders[shard]`, the devices that hold its box.

    The holders on a receiver's island serve it, or all of them if it has none. Within such a
    pool, receivers and holders are lined up by position and paired off by equal shares of the
    bytes, so no holder sends more than the pool's mean and one transfer. On a torus the nearest
    holder sends instead, unless that makes the busiest device busier.
    """
    if holders.shape[1] == 1 or not len(wanted):
        return replace(wanted, sender=holders[shard, 0])
    members, first, size = _sender_pools(shard, wanted.receiver, holders, locality)
    if may_cut:
        count = np.bincount(first)[first]
        shares = np.minimum(size // np.gcd(size, count), wanted.bytes // _MIN_SHARE_BYTES)
        shares = np.where(count < 4 * size, shares.clip(1, _MAX_SHARES), 1)
        wanted, rows, _ = split_transfers(wanted, shares)
        shard = shard[rows]
        first = first[rows]
        size = size[rows]
    devices = len(locality.position)
    order = np.argsort(first * devices + locality.position[wanted.receiver], kind="stable")
    totals = group_sums(first, wanted.bytes, len(members))
    pool = first[order]
    weight = wanted.bytes[order]
    middle = np.cumsum(weight) - (np.cumsum(totals) - totals)[pool] - weight / 2
    sender = np.empty_like(wanted.receiver)
    sender[order] = members[pool + (middle / totals[pool] * size[order]).astype(np.int64)]
    balanced = replace(wanted, sender=sender)
    if locality.hops is None or len(wanted) * holders.shape[1] > _MAX_DISTANCES:
        return balanced
    nearest = _use_nearest(balanced, holders[shard], locality.hops)
    return min(nearest, balanced, key=lambda choice: _peak_bytes(choice, devices))


def _use_nearest(moves: Transfers, options: Ints, hops: Callable[[Ints, Ints], Ints]) -> Transfers:
    """Gives each transfer its nearest holder. Of equally near ones, the present sender stays."""
    rank = 2 * hops(options, moves.receiver[:, None]) + (options != moves.sender[:, None])
    return replace(moves, sender=options[np.arange(len(options)), rank.argmin(axis=1)])


def _peak_bytes(moves: Transfers, devices: int) -> int:
    ends = (moves.sender, moves.receiver)
    return max(int(group_sums(end, moves.bytes, devices).max()) for end in ends)


def _sender_pools(
    shard: Ints, receiver: Ints, holders: Ints, locality: Locality
) -> tuple[Ints, Ints, Ints]:
    """The possible senders of each transfer: a list of devices, and its start and length in it."""
    shards, copies = holders.shape
    everywhere = np.take_along_axis(holders, locality.position[holders].argsort(axis=1), 1).ravel()
    islands = int(locality.island.max()) + 1
    keys = np.repeat(np.arange(shards), copies) * islands + locality.island[everywhere]
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    receiver_keys = shard * islands + locality.island[receiver]
    first = np.searchsorted(keys, receiver_keys)
    near = np.searchsorted(keys, receiver_keys, "right") - first
    return (
        np.concatenate([everywhere[order], everywhere]),
        np.where(near > 0, first, holders.size + shard * copies),
        np.where(near > 0, near, copies),
    )


@dataclass(frozen=True)
class Routes:
    """The result of `route`. A device is numbered by its index among both meshes' sorted ids."""

    kept: Transfers
    phases: list[tuple[Transfers, Ints | None]]
    """Each phase ends before the next starts. Where order matters, it has each transfer's turn."""


@dataclass(frozen=True)
class _ShardGrid:
    """The source or target layout, as arrays."""

    edges: list[Ints]
    holders: Ints
    """Devices by shard, term of a partial sum, and replica."""
    shard_of: Ints
    """Indexed by device, as is `term_of`. It is `NONE` outside the mesh."""
    term_of: Ints


@dataclass(frozen=True)
class _Cells:
    """The boxes into which the cuts of both layouts divide the tensor."""

    boxes: Transfers
    source_shard: Ints
    target_shard: Ints


def route(
    shape: Shape,
    element_bytes: int,
    layouts: tuple[Layout, Layout],
    apart: Sequence[str],
    devices: Ints,
    locality: Locality,
) -> Routes:
    """Finds the transfers from the first layout to the second. None crosses the axes in `apart`."""
    source, target = (_shard_grid(layout, shape, apart, devices) for layout in layouts)
    terms = source.holders.shape[1]
    copies = target.holders.shape[2]
    cells = _find_cells(source, target, element_bytes, len(shape), max(terms, copies))
    receivers = target.holders[cells.target_shard, _target_terms(cells, source, target)]
    if terms > 1:
        return _route_reductions(cells, receivers, source, locality)
    is_held = source.shard_of[receivers] == cells.source_shard[:, None]
    kept, _ = _to_receivers(cells.boxes, receivers, is_held)
    wanted, rows = _to_receivers(cells.boxes, receivers, ~is_held)
    moves = assign_senders(wanted, cells.source_shard[rows], source.holders[:, 0], locality, True)
    return Routes(replace(kept, sender=kept.receiver), [(moves, None)])


def _shard_grid(layout: Layout, shape: Shape, apart: Sequence[str], devices: Ints) -> _ShardGrid:
    """The axes kept apart count as one more dimension, which both layouts split alike."""
    mesh = layout.mesh
    edges = [*layout._edges(shape), np.arange(mesh._size_of(apart) + 1)]
    splitting = [*(axis for entry in layout.spec for axis in entry), *apart]
    terms = [axis for axis in layout.partial if axis not in apart]
    copies = [axis for axis in layout._replica_axes if axis not in apart]
    holders = np.searchsorted(devices, mesh._device_grid(splitting, terms, copies)).astype(np.int32)
    shard_of, term_of = np.full((2, len(devices)), NONE, np.int32)
    shard_of[holders], term_of[holders], _ = np.indices(holders.shape)
    return _ShardGrid(edges, holders, shard_of, term_of)


def _find_cells(
    source: _ShardGrid, target: _ShardGrid, element_bytes: int, rank: int, fan_out: int
) -> _Cells:
    cuts = []
    for old, new in zip(source.edges, target.edges, strict=True):
        both = np.union1d(old, new)
        cuts.append(both[(both >= max(old[0], new[0])) & (both <= min(old[-1], new[-1]))])
    counts = [max(len(bounds) - 1, 0) for bounds in cuts]
    _transfers.require_transfer_limit(math.prod(counts) * fan_out)
    start, stop = np.empty((2, *counts, rank), np.int64)
    shards = np.zeros((2, *counts), np.int64)
    for dim, bounds in enumerate(cuts):
        along = [-1 if other == dim else 1 for other in range(len(cuts))]
        if dim < rank:
            start[..., dim] = bounds[:-1].reshape(along)
            stop[..., dim] = bounds[1:].reshape(along)
        for shard, edges in zip(shards, (source.edges[dim], target.edges[dim]), strict=True):
            shard *= len(edges) - 1
            shard += np.searchsorted(edges, bounds[:-1], "right").reshape(along) - 1
    flat = (math.prod(counts), rank)
    boxes = _transfers.unassigned_transfers(start.reshape(flat), stop.reshape(flat), element_bytes)
    return _Cells(boxes, shards[0].ravel(), shards[1].ravel())


def _target_terms(cells: _Cells, source: _ShardGrid, target: _ShardGrid) -> Ints | int:
    """The term of a partial target that takes each cell: the one that holds most of it already."""
    shards, terms, _ = target.holders.shape
    if terms == 1:
        return 0
    both = np.flatnonzero((source.shard_of != NONE) & (target.shard_of != NONE))
    pair = source.shard_of[both].astype(np.int64) * shards + target.shard_of[both]
    options, votes = np.unique(pair * terms + target.term_of[both], return_counts=True)
    pairs, group = np.unique(options // terms, return_inverse=True)
    best = options[group_argmax(group, votes, len(pairs))] % terms
    found = index_of(pairs, cells.source_shard * shards + cells.target_shard)
    return np.where(found == NONE, np.arange(len(found)) % terms, take_or(best, found))


def _route_reductions(
    cells: _Cells, receivers: Ints, source: _ShardGrid, locality: Locality
) -> Routes:
    """Each part of a cell is reduced on one of the devices that need it, which passes it on.

    For k terms and r receivers that is k + r - 2 transfers of each element, or one more if no
    receiver holds a term, and all copies of the result have the same bits.
    """
    shards, terms, _ = source.holders.shape
    is_held = source.shard_of[receivers] == cells.source_shard[:, None]
    may_reduce = is_held | ~is_held.any(axis=1, keepdims=True)
    counts = may_reduce.sum(axis=1)
    _transfers.require_transfer_limit(int(counts.sum()) * (terms + receivers.shape[1]))
    # Cells too small to cut go to different devices, but alike in groups that are kept apart.
    spread = cells.boxes.start.sum(axis=1)
    parts, cell, ordinal = split_transfers(cells.boxes, counts)
    choice = (spread[cell] + ordinal) % counts[cell]
    reducer = receivers[may_reduce][(np.cumsum(counts) - counts)[cell] + choice]
    parts = replace(parts, sender=reducer, receiver=reducer)
    shard = cells.source_shard[cell]
    own_term = np.where(source.shard_of[reducer] == shard, source.term_of[reducer], NONE)

    rows, term = np.nonzero(np.arange(terms) != own_term[:, None])
    # Terms arrive in a fixed order, so that groups which reduce apart get the same bits.
    first = np.where(own_term == NONE, ordinal % terms, own_term)[rows]
    turn = (term - first) % terms
    wanted = replace(parts.where(rows), action=np.where(turn, REDUCE, COPY).astype(np.int8))
    holders = source.holders.reshape(shards * terms, -1)
    gathered = assign_senders(wanted, shard[rows] * terms + term, holders, locality, False)

    forwards, _ = _to_receivers(parts, receivers[cell], receivers[cell] != reducer[:, None])
    forwards = replace(forwards, action=np.full(len(forwards), FORWARD, np.int8))
    return Routes(parts.where(own_term != NONE), [(gathered, turn), (forwards, None)])


def _to_receivers(boxes: Transfers, receivers: Ints, chosen: Flags) -> tuple[Transfers, Ints]:
    """A transfer of each box to each of its chosen receivers, and the row of that box."""
    rows = np.flatnonzero(chosen) // receivers.shape[1]
    return replace(boxes.where(rows), receiver=receivers[chosen]), rows
