"""Which box goes from which device to which.

The cuts of both layouts divide the tensor into cells, each inside one source shard and one target
shard. Every cell is either kept or sent, so the work grows with the transfers, and no pair of
devices is looked at unless it has something to exchange.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, find, follow, greatest
from steplens.core.errors import LimitError
from steplens.sharding._layout import Layout
from steplens.sharding._senders import Places, with_senders
from steplens.sharding._splits import Shape
from steplens.sharding._transfers import COPY, FORWARD, REDUCE, Transfers, cut, unassigned

MAX_TRANSFERS = 40_000_000


@dataclass(frozen=True)
class Routes:
    """Devices are numbered by their place in the sorted list of both meshes' members."""

    kept: Transfers
    phases: list[tuple[Transfers, Ints | None]]
    """Each ends before the next starts. Where order matters, each transfer comes with its turn."""


@dataclass(frozen=True)
class _Side:
    edges: list[Ints]
    holders: Ints
    """By shard, term and copy."""
    shard_of: Ints
    """By device, as is `term_of`; none outside the mesh."""
    term_of: Ints


@dataclass(frozen=True)
class _Cells:
    boxes: Transfers
    source_shard: Ints
    target_shard: Ints


def require_few_enough(transfers: int) -> None:
    if transfers > MAX_TRANSFERS:
        raise LimitError(
            f"this plan has about {transfers:,} transfers, and at most {MAX_TRANSFERS:,} are "
            "listed; raise the cap on temporary memory, or change one mesh axis at a time"
        )


def route(
    shape: Shape,
    element_bytes: int,
    layouts: tuple[Layout, Layout],
    apart: Sequence[str],
    devices: Ints,
    places: Places,
) -> Routes:
    """Nothing crosses the mesh axes in `apart`."""
    source, target = (_side(layout, shape, apart, devices) for layout in layouts)
    terms, copies = source.holders.shape[1], target.holders.shape[2]
    cells = _cells(source, target, element_bytes, len(shape), max(terms, copies))
    receivers = target.holders[cells.target_shard, _landing_terms(cells, source, target)]
    if terms > 1:
        return _reductions(cells, receivers, source, places)
    is_held = source.shard_of[receivers] == cells.source_shard[:, None]
    kept, _ = _addressed(cells.boxes, receivers, is_held)
    wanted, rows = _addressed(cells.boxes, receivers, ~is_held)
    moves = with_senders(wanted, cells.source_shard[rows], source.holders[:, 0], places, True)
    return Routes(replace(kept, sender=kept.receiver), [(moves, None)])


def _side(layout: Layout, shape: Shape, apart: Sequence[str], devices: Ints) -> _Side:
    """The axes kept apart count as one more dimension, which both layouts split alike."""
    mesh = layout.mesh
    edges = [*layout._edges(shape), np.arange(mesh._extent(apart) + 1)]
    splitting = [*(axis for entry in layout.spec for axis in entry), *apart]
    terms = [axis for axis in layout.partial if axis not in apart]
    copies = [axis for axis in layout._copy_axes if axis not in apart]
    holders = np.searchsorted(devices, mesh._arranged(splitting, terms, copies)).astype(np.int32)
    shard_of, term_of = np.full((2, len(devices)), NONE, np.int32)
    shard_of[holders], term_of[holders], _ = np.indices(holders.shape)
    return _Side(edges, holders, shard_of, term_of)


def _cells(source: _Side, target: _Side, element_bytes: int, rank: int, fan_out: int) -> _Cells:
    cuts = []
    for old, new in zip(source.edges, target.edges, strict=True):
        both = np.union1d(old, new)
        cuts.append(both[(both >= max(old[0], new[0])) & (both <= min(old[-1], new[-1]))])
    counts = [max(len(bounds) - 1, 0) for bounds in cuts]
    require_few_enough(math.prod(counts) * fan_out)
    start, stop = np.empty((2, *counts, rank), np.int64)
    shards = np.zeros((2, *counts), np.int64)
    for dim, bounds in enumerate(cuts):
        along = [-1 if other == dim else 1 for other in range(len(cuts))]
        if dim < rank:
            start[..., dim], stop[..., dim] = bounds[:-1].reshape(along), bounds[1:].reshape(along)
        for shard, edges in zip(shards, (source.edges[dim], target.edges[dim]), strict=True):
            shard *= len(edges) - 1
            shard += np.searchsorted(edges, bounds[:-1], "right").reshape(along) - 1
    flat = (math.prod(counts), rank)
    boxes = unassigned(start.reshape(flat), stop.reshape(flat), element_bytes)
    return _Cells(boxes, shards[0].ravel(), shards[1].ravel())


def _landing_terms(cells: _Cells, source: _Side, target: _Side) -> Ints | int:
    """A partial target needs each cell in one term only: the one where most of it is already."""
    shards, terms, _ = target.holders.shape
    if terms == 1:
        return 0
    both = np.flatnonzero((source.shard_of != NONE) & (target.shard_of != NONE))
    pair = source.shard_of[both].astype(np.int64) * shards + target.shard_of[both]
    options, votes = np.unique(pair * terms + target.term_of[both], return_counts=True)
    pairs, group = np.unique(options // terms, return_inverse=True)
    best = options[greatest(group, votes, len(pairs))] % terms
    found = find(pairs, cells.source_shard * shards + cells.target_shard)
    return np.where(found == NONE, np.arange(len(found)) % terms, follow(best, found))


def _reductions(cells: _Cells, receivers: Ints, source: _Side, places: Places) -> Routes:
    """Each part of a cell is reduced on one of the devices that need it, which passes it on.

    For k terms and r receivers that is k + r - 2 transfers of each element, or one more if no
    receiver holds a term, and all copies of the result have the same bits.
    """
    shards, terms, _ = source.holders.shape
    is_held = source.shard_of[receivers] == cells.source_shard[:, None]
    may_reduce = is_held | ~is_held.any(axis=1, keepdims=True)
    counts = may_reduce.sum(axis=1)
    require_few_enough(int(counts.sum()) * (terms + receivers.shape[1]))
    # Cells too small to cut go to different devices, but alike in groups that are kept apart.
    spread = cells.boxes.start.sum(axis=1)
    parts, cell, place = cut(cells.boxes, counts)
    reducer = receivers[may_reduce][
        (np.cumsum(counts) - counts)[cell] + (spread[cell] + place) % counts[cell]
    ]
    parts, shard = replace(parts, sender=reducer, receiver=reducer), cells.source_shard[cell]
    own_term = np.where(source.shard_of[reducer] == shard, source.term_of[reducer], NONE)

    rows, term = np.nonzero(np.arange(terms) != own_term[:, None])
    # Terms arrive in a fixed order, so that groups which reduce apart get the same bits.
    first = np.where(own_term == NONE, place % terms, own_term)[rows]
    turn = (term - first) % terms
    wanted = replace(parts.where(rows), action=np.where(turn, REDUCE, COPY).astype(np.int8))
    holders = source.holders.reshape(shards * terms, -1)
    gathered = with_senders(wanted, shard[rows] * terms + term, holders, places, False)

    forwards, _ = _addressed(parts, receivers[cell], receivers[cell] != reducer[:, None])
    forwards = replace(forwards, action=np.full(len(forwards), FORWARD, np.int8))
    return Routes(parts.where(own_term != NONE), [(gathered, turn), (forwards, None)])


def _addressed(boxes: Transfers, receivers: Ints, chosen: Flags) -> tuple[Transfers, Ints]:
    """A transfer of each box to each of its chosen receivers, and the row of that box."""
    rows = np.flatnonzero(chosen) // receivers.shape[1]
    return replace(boxes.where(rows), receiver=receivers[chosen]), rows
