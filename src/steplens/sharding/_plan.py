"""The plan of a relayout: plain data that is priced, or run on devices or files."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints, find, sums
from steplens.core.units import format_bytes
from steplens.sharding._collectives import Collective, recognise
from steplens.sharding._dtypes import read_dtype
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout
from steplens.sharding._rounds import in_flight, in_rounds
from steplens.sharding._routing import Routes, route
from steplens.sharding._senders import Places
from steplens.sharding._splits import Shape, read_shape
from steplens.sharding._topology import Topology
from steplens.sharding._transfers import Transfers, joined

_MIN_DEFAULT_CAP, _MAX_DEFAULT_CAP = 4 << 20, 256 << 20


@dataclass(frozen=True, repr=False)
class Plan:
    """Made by `plan_relayout`. What follows from the fields is worked out on first use."""

    shape: Shape
    dtype: str
    element_bytes: int
    source: Layout
    target: Layout
    max_temp_bytes: int
    topology: Topology | None

    @cached_property
    def bytes_received(self) -> list[int]:
        """By device of the target, in the order of `target.slices(shape)`."""
        if self.source.partial or self.target.partial:
            return self._by_device(self._moves.receiver, self.target)
        start, stop = self.target._boxes(self.shape)
        had_start, had_stop = self.source._boxes(self.shape)
        was = find(np.array(self.source.mesh.devices), np.array(self.target.mesh.devices))
        common = (np.minimum(stop, had_stop[was]) - np.maximum(start, had_start[was])).clip(0)
        missing = (stop - start).prod(axis=1) - common.prod(axis=1) * (was != NONE)
        received: list[int] = (missing * self.element_bytes).tolist()
        return received

    @cached_property
    def bytes_sent(self) -> list[int]:
        """By device of `devices`."""
        sent: list[int] = sums(self._moves.sender, self._moves.bytes, len(self.devices)).tolist()
        return sent

    @cached_property
    def devices(self) -> tuple[int, ...]:
        """The members of either mesh, in ascending order."""
        return tuple(sorted({*self.source.mesh.devices, *self.target.mesh.devices}))

    @cached_property
    def transfers(self) -> Transfers:
        """What moves between devices, by round."""
        return self._with_ids(self._moves)

    @cached_property
    def kept(self) -> Transfers:
        """What each device copies from its own source shard, before the first round."""
        return self._with_ids(self._routed[0])

    @property
    def rounds(self) -> int:
        return int(self._moves.round[-1]) + 1 if len(self._moves) else 0

    @property
    def temp_bytes(self) -> int:
        """The most that a device has in flight, which bounds its buffers."""
        return max((int(load.max()) for load in self._loads), default=0)

    @cached_property
    def collective(self) -> Collective | None:
        """The native collective that does the same with as few bytes, over links as short."""
        found = recognise(self.shape, self.source, self.target)
        if found and self.topology and self.source._copy_axes and not self.source.partial:
            within, free = (
                self._byte_hops(self._route(apart), self.topology)
                for apart in (self.source._copy_axes, [])
            )
            return found if within <= free else None
        return found

    def __repr__(self) -> str:
        source, target = (f"{str(side)!r} on {side.mesh}" for side in (self.source, self.target))
        moved = format_bytes(sum(self.bytes_received))
        return f"<Plan for {self.dtype}{list(self.shape)} from {source} to {target}: moves {moved}>"

    @property
    def _carried_axes(self) -> list[str]:
        """Along these, terms stay terms."""
        source, target = self.source, self.target
        is_alike = (source.mesh, source.reduce) == (target.mesh, target.reduce)
        return [axis for axis in source.partial if is_alike and axis in target.partial]

    @property
    def _collective_fits(self) -> bool:
        """A collective on any but the first dimension needs a whole rearranged copy."""
        if (found := self.collective) is None:
            return False
        sides = ((self.source, found.scattered_dim), (self.target, found.gathered_dim))
        copied = sum(largest_shard(layout, self.shape) for layout, dim in sides if dim)
        return copied * self.element_bytes <= self.max_temp_bytes

    def _terms(self, layout: Layout) -> int:
        """How many terms of the source are reduced, or of the target are made."""
        return layout.mesh._extent(set(layout.partial) - set(self._carried_axes))

    @cached_property
    def _routed(self) -> tuple[Transfers, Transfers]:
        routes = self._route(self.source._copy_axes if self.collective else [])
        phases, first = [], 0
        for transfers, turn in routes.phases:
            phases.append(in_rounds(transfers, turn, len(self.devices), self.max_temp_bytes, first))
            first = int(phases[-1].round.max(initial=NONE)) + 1
        return routes.kept, joined(phases) if len(phases) > 1 else phases[0]

    @property
    def _moves(self) -> Transfers:
        """The transfers, with devices numbered by their place in `devices`."""
        return self._routed[1]

    @property
    def _loads(self) -> list[Ints]:
        """By round and device, the bytes in flight."""
        ends = np.searchsorted(self._moves.round, np.arange(self.rounds + 1))
        rounds = (self._moves.where(slice(*pair)) for pair in pairwise(ends))
        return [in_flight(transfers, len(self.devices)) for transfers in rounds]

    def _route(self, apart: list[str]) -> Routes:
        ids = np.array(self.devices)
        flat = Places(np.zeros(len(ids), np.int64), np.arange(len(ids)))
        places = self.topology._places(ids) if self.topology else flat
        layouts, apart = (self.source, self.target), [*self._carried_axes, *apart]
        return route(self.shape, self.element_bytes, layouts, apart, ids, places)

    def _byte_hops(self, routes: Routes, topology: Topology) -> float:
        moves = self._with_ids(routes.phases[0][0])
        return float(topology._distances(moves.sender, moves.receiver) @ moves.bytes.astype(float))

    def _with_ids(self, transfers: Transfers) -> Transfers:
        if self.devices[-1] == len(self.devices) - 1:
            return transfers
        ids = np.array(self.devices, np.int32)
        return replace(transfers, sender=ids[transfers.sender], receiver=ids[transfers.receiver])

    def _by_device(self, device: Ints, layout: Layout) -> list[int]:
        totals = sums(device, self._moves.bytes, len(self.devices))
        ordered: list[int] = totals[np.searchsorted(self.devices, layout.mesh.devices)].tolist()
        return ordered


def plan_relayout(
    shape: Iterable[int],
    dtype: Any,
    source: Layout,
    target: Layout,
    *,
    max_temp_bytes: int | None = None,
    topology: Topology | None = None,
) -> Plan:
    """How to move a tensor so that no device receives a byte that it has or does not need.

    `dtype` is a name, or a NumPy, PyTorch or JAX type. `max_temp_bytes` caps what a device has in
    flight; the default is a quarter of its largest shard, but from 4 to 256 MiB.
    """
    sizes, (name, size) = read_shape(shape), read_dtype(dtype)
    for layout in (source, target):
        if not isinstance(layout, Layout):
            raise ShardingTypeError(f"expected a Layout, not {layout!r}; see Layout('dp,*', mesh)")
        layout._require_rank(sizes)
    target = target._matched(source)
    # Also refuses a source with `match`, and uneven shards where a layout forbids them.
    largest = max(largest_shard(layout, sizes) for layout in (source, target)) * size
    if topology:
        topology._rows(np.array([*source.mesh.devices, *target.mesh.devices]))
    plan = Plan(sizes, name, size, source, target, cap_for(max_temp_bytes, largest, size), topology)
    if target.reduce != "sum" and plan._terms(target) > 1:
        raise ShardingError(
            f"{str(source)!r} cannot become terms of {target.reduce!r}; only sums can be made"
        )
    return plan


def largest_shard(layout: Layout, shape: Shape) -> int:
    """Under every convention, the first."""
    layout._require_fit(shape)
    return math.prod(-(-size // layout.num_shards(dim)) for dim, size in enumerate(shape))


def cap_for(max_temp_bytes: int | None, held_bytes: int, element_bytes: int) -> int:
    if max_temp_bytes is None:
        return min(max(held_bytes // 4, _MIN_DEFAULT_CAP), _MAX_DEFAULT_CAP)
    if not isinstance(max_temp_bytes, Integral) or max_temp_bytes < element_bytes:
        raise ShardingError(
            f"a cap of {max_temp_bytes!r} on temporary bytes holds no element of {element_bytes} "
            "bytes; give a larger whole number"
        )
    return min(int(max_temp_bytes), sys.maxsize)
