"""The plan of a relayout: plain data that is priced, or run on devices or files."""

import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from steplens.core.arrays import NONE, Ints, group_sums, index_of
from steplens.core.dtypes import canonical_dtype, element_bytes
from steplens.core.units import format_bytes
from steplens.sharding._collectives import Collective, find_collective
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape, check_shape
from steplens.sharding._routing import Locality, Routes, route
from steplens.sharding._topology import Topology
from steplens.sharding._transfers import Transfers, assign_rounds, bytes_in_flight, concatenate

_MIN_DEFAULT_CAP_BYTES = 4 << 20
_MAX_DEFAULT_CAP_BYTES = 256 << 20


@dataclass(frozen=True, repr=False)
class Plan:
    """Made by `plan_relayout`: how one tensor changes layout. Properties are computed lazily."""

    shape: Shape
    dtype: str
    element_bytes: int
    source: Layout
    target: Layout
    max_temp_bytes: int
    topology: Topology | None

    @cached_property
    def bytes_received(self) -> list[int]:
        """The bytes that each target device receives, in the order of `target.mesh.devices`."""
        if self.source.partial or self.target.partial:
            return self._totals(self._indexed.receiver, self.target.mesh.devices)
        start, stop = self.target._boxes(self.shape)
        had_start, had_stop = self.source._boxes(self.shape)
        row = index_of(np.array(self.source.mesh.devices), np.array(self.target.mesh.devices))
        common = (np.minimum(stop, had_stop[row]) - np.maximum(start, had_start[row])).clip(0)
        missing = (stop - start).prod(axis=1) - common.prod(axis=1) * (row != NONE)
        received: list[int] = (missing * self.element_bytes).tolist()
        return received

    @cached_property
    def bytes_sent(self) -> list[int]:
        """The bytes that each device sends, in the order of `devices`."""
        return self._totals(self._indexed.sender, self.devices)

    @cached_property
    def devices(self) -> tuple[int, ...]:
        """The members of either mesh, in ascending order."""
        return tuple(sorted({*self.source.mesh.devices, *self.target.mesh.devices}))

    @cached_property
    def transfers(self) -> Transfers:
        """Everything that moves between devices, ordered by round."""
        return self._with_ids(self._indexed)

    @cached_property
    def kept(self) -> Transfers:
        """What each device copies from its own source shard, before the first round."""
        return self._with_ids(self._schedule[0])

    @property
    def rounds(self) -> int:
        return int(self._indexed.round[-1]) + 1 if len(self._indexed) else 0

    @property
    def temp_bytes(self) -> int:
        """The most bytes that a device has in flight in one round, which bounds its buffers."""
        return max((int(load.max()) for load in self._bytes_in_flight), default=0)

    @cached_property
    def collective(self) -> Collective | None:
        """The native collective that does the same with no more bytes or hops, if there is one."""
        native = find_collective(self.shape, self.source, self.target)
        if native and self.topology and self.source._replica_axes and not self.source.partial:
            within, free = (
                self._byte_hops(self._route(apart), self.topology)
                for apart in (self.source._replica_axes, [])
            )
            return native if within <= free else None
        return native

    def __repr__(self) -> str:
        source, target = (f"{str(side)!r} on {side.mesh}" for side in (self.source, self.target))
        moved = format_bytes(sum(self.bytes_received))
        return f"<Plan for {self.dtype}{list(self.shape)} from {source} to {target}: moves {moved}>"

    @property
    def _carried_axes(self) -> list[str]:
        """The partial axes that the target keeps, so that nothing is reduced along them."""
        is_alike = self.source.mesh == self.target.mesh and self.source.reduce == self.target.reduce
        return [axis for axis in self.source.partial if is_alike and axis in self.target.partial]

    @property
    def _collective_fits(self) -> bool:
        """Whether the collective stays under the cap. It copies a shard unless it is on dim 0."""
        if (found := self.collective) is None:
            return False
        sides = ((self.source, found.scattered_dim), (self.target, found.gathered_dim))
        copied = sum(largest_shard(layout, self.shape) for layout, dim in sides if dim)
        return copied * self.element_bytes <= self.max_temp_bytes

    def _term_count(self, layout: Layout) -> int:
        """How many terms of the source are reduced, or of the target are made."""
        return layout.mesh._size_of(set(layout.partial) - set(self._carried_axes))

    @cached_property
    def _schedule(self) -> tuple[Transfers, Transfers]:
        routes = self._route(self.source._replica_axes if self.collective else [])
        phases = []
        first = 0
        for moves, turn in routes.phases:
            phases.append(assign_rounds(moves, turn, len(self.devices), self.max_temp_bytes, first))
            first = int(phases[-1].round.max(initial=NONE)) + 1
        return routes.kept, concatenate(phases) if len(phases) > 1 else phases[0]

    @property
    def _indexed(self) -> Transfers:
        """The transfers, with each device numbered by its index in `devices`."""
        return self._schedule[1]

    @property
    def _bytes_in_flight(self) -> list[Ints]:
        """For each round, the bytes that each device sends and receives."""
        ends = np.searchsorted(self._indexed.round, np.arange(self.rounds + 1))
        rounds = (self._indexed.where(slice(*pair)) for pair in pairwise(ends))
        return [bytes_in_flight(transfers, len(self.devices)) for transfers in rounds]

    def _route(self, apart: list[str]) -> Routes:
        ids = np.array(self.devices)
        flat = Locality(np.zeros(len(ids), np.int64), np.arange(len(ids)))
        places = self.topology._places(ids) if self.topology else flat
        apart = [*self._carried_axes, *apart]
        return route(self.shape, self.element_bytes, (self.source, self.target), apart, ids, places)

    def _byte_hops(self, routes: Routes, topology: Topology) -> float:
        moves = self._with_ids(routes.phases[0][0])
        return float(topology._distances(moves.sender, moves.receiver) @ moves.bytes.astype(float))

    def _with_ids(self, transfers: Transfers) -> Transfers:
        if self.devices[-1] == len(self.devices) - 1:
            return transfers
        ids = np.array(self.devices, np.int32)
        return replace(transfers, sender=ids[transfers.sender], receiver=ids[transfers.receiver])

    def _totals(self, device: Ints, order: tuple[int, ...]) -> list[int]:
        totals = group_sums(device, self._indexed.bytes, len(self.devices))
        ordered: list[int] = totals[np.searchsorted(self.devices, order)].tolist()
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
    sizes = check_shape(shape)
    name, size = resolve_dtype(dtype)
    for layout in (source, target):
        if not isinstance(layout, Layout):
            raise ShardingTypeError(f"expected a Layout, not {layout!r}; see Layout('dp,*', mesh)")
        layout._require_rank(sizes)
    target = target._resolve_match(source)
    # Also refuses a source with `match`, and uneven shards where a layout forbids them.
    largest = max(largest_shard(layout, sizes) for layout in (source, target)) * size
    if topology:
        topology._rows_of(np.array([*source.mesh.devices, *target.mesh.devices]))
    cap = choose_cap(max_temp_bytes, largest, size)
    plan = Plan(sizes, name, size, source, target, cap, topology)
    if target.reduce != "sum" and plan._term_count(target) > 1:
        raise ShardingError(
            f"{str(source)!r} cannot become terms of {target.reduce!r}; only sums can be made"
        )
    return plan


def largest_shard(layout: Layout, shape: Shape) -> int:
    """The number of elements in the largest shard, which under every `uneven` is the first."""
    layout._require_fit(shape)
    return math.prod(-(-size // layout.num_shards(dim)) for dim, size in enumerate(shape))


def choose_cap(max_temp_bytes: int | None, held_bytes: int, element_bytes: int) -> int:
    """The cap on temporary bytes: the one given, or by default a quarter of `held_bytes`."""
    if max_temp_bytes is None:
        return min(max(held_bytes // 4, _MIN_DEFAULT_CAP_BYTES), _MAX_DEFAULT_CAP_BYTES)
    if not isinstance(max_temp_bytes, Integral) or max_temp_bytes < element_bytes:
        raise ShardingError(
            f"a cap of {max_temp_bytes!r} on temporary bytes holds no element of {element_bytes} "
            "bytes; give a larger whole number"
        )
    return min(int(max_temp_bytes), sys.maxsize)


def resolve_dtype(dtype: Any) -> tuple[str, int]:
    """The name and the bytes per element of a dtype, given as text or as any framework's own."""
    if isinstance(dtype, str):
        dtype = canonical_dtype(dtype)
        if size := element_bytes(dtype):
            return dtype, size
    elif str(dtype).startswith("torch."):
        return str(dtype).removeprefix("torch."), dtype.itemsize
    with suppress(TypeError, ValueError, SyntaxError):
        numpy_dtype = np.dtype(dtype)
        if dtype is not None and numpy_dtype.itemsize and not numpy_dtype.hasobject:
            return numpy_dtype.name, numpy_dtype.itemsize
    raise ShardingTypeError(f"{dtype!r} is no element type; use one such as float32 or bfloat16")
