"""Meshes, layouts and DTensors to and from PyTorch's terms, strided shards included."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from steplens.core import torch_compat
from steplens.core.arrays import Ints
from steplens.core.torch_compat import DeviceMesh, DTensor, Partial, Replicate, Shard, StridedShard
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape, shard_edges
from steplens.sharding._mesh import Mesh, name_ids
from steplens.sharding._pytorch.runtime import cached_in_world, default_device_type, world

SIBLING_AXIS = "_copy"


def from_device_mesh(device_mesh: Any) -> Mesh:
    if not isinstance(device_mesh, DeviceMesh):
        raise ShardingTypeError(f"expected a DeviceMesh, not a {type(device_mesh).__name__}")
    # Equal DeviceMeshes may have different process groups.
    return _from_device_mesh(device_mesh, id(device_mesh))


@cached_in_world
def _from_device_mesh(device_mesh: Any, _identity: int) -> Mesh:
    ranks = device_mesh.mesh
    names = device_mesh.mesh_dim_names or [f"dim{index}" for index in range(ranks.ndim)]
    names = [re.sub(r"\W|^(?=\d)", "_", name) for name in names]
    mesh = Mesh(zip(names, ranks.shape, strict=True), ranks.flatten().tolist())
    # Older versions keep a slice's root per thread, and a GPU's backward pass has its own thread.
    world().mesh_roots[id(device_mesh)] = torch_compat.root_mesh_ranks(device_mesh)
    return mesh._with_origin(device_mesh)


def known_device_mesh(mesh: Mesh, device_type: str) -> Any:
    """The `DeviceMesh` that this mesh came from or was already converted to, or None."""
    if id(mesh._origin) in world().mesh_roots and mesh._origin.device_type == device_type:
        return mesh._origin
    return world().device_meshes.get((mesh, device_type))


def new_device_mesh(mesh: Mesh, device_type: str) -> Any:
    """Creates a `DeviceMesh` and its process groups. Every rank of the world must call this."""
    require_in_world(mesh)
    ranks = torch.tensor(mesh.devices, device="cpu").reshape(mesh.shape)
    names = mesh.axis_names
    lines = [mesh.groups(axis) for axis in names]
    if all(group == sorted(group) for groups in lines for group in groups):
        device_mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names)
    else:
        # DeviceMesh would sort each group, and DTensor then gather shards in the wrong order.
        own_groups = [_new_unsorted_group(groups) for groups in lines]
        if dist.get_rank() in mesh:
            device_mesh = DeviceMesh.from_group(
                own_groups, device_type, ranks, mesh_dim_names=names
            )
        else:
            device_mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False)
    world().device_meshes[mesh, device_type] = device_mesh
    return device_mesh


def _new_unsorted_group(groups: list[list[int]]) -> Any:
    created = [(ranks, torch_compat.new_unsorted_group(ranks)) for ranks in groups]
    return next((group for ranks, group in created if dist.get_rank() in ranks), None)


def to_device_mesh(mesh: Mesh, device_type: str | None = None) -> Any:
    if device_type is None:
        is_converted = isinstance(mesh._origin, DeviceMesh)
        device_type = mesh._origin.device_type if is_converted else default_device_type()
    known = known_device_mesh(mesh, device_type)
    return new_device_mesh(mesh, device_type) if known is None else known


def require_in_world(mesh: Mesh) -> None:
    size = world().group.size()
    if absent := [rank for rank in mesh.devices if rank >= size]:
        raise ShardingError(
            f"the mesh {mesh} needs {name_ids('rank', absent)}, but the world has {size} ranks"
        )


def _is_strided(placement: Any) -> bool:
    return StridedShard is not None and isinstance(placement, StridedShard)


def from_placements(placements: Sequence[Any], mesh: Mesh, rank: int) -> Layout:
    if len(placements) != len(mesh.shape):
        raise ShardingError(
            f"{len(placements)} placements do not fit the mesh {mesh}; give one for each axis"
        )
    spec: list[list[str]] = [[] for _ in range(rank)]
    reductions: dict[str, Any] = {}
    for axis, placement in reversed(list(zip(mesh.axis_names, placements, strict=True))):
        if isinstance(placement, Shard) or _is_strided(placement):
            if not -rank <= placement.dim < rank:
                raise ShardingError(f"{placement!r} does not fit a tensor of rank {rank}")
            # The split factor counts the shards that later mesh axes make before this one cuts.
            entry = spec[placement.dim]
            factor = getattr(placement, "split_factor", 1)
            before = [mesh._size_of(entry[:count]) for count in range(len(entry) + 1)]
            if factor not in before:
                raise ShardingError(
                    f"under {placement!r} a rank holds several separate ranges, which no Layout "
                    "describes; relayout the tensor first"
                )
            entry.insert(before.index(factor), axis)
        elif type(placement) is Partial:
            reductions[axis] = placement.reduce_op
        elif not isinstance(placement, Replicate):
            raise ShardingError(f"no Layout describes {placement!r}; redistribute it first")
    reduce, *others = sorted(set(reductions.values())) or ["sum"]
    if others:
        raise ShardingError(f"{tuple(placements)} mix reductions; redistribute one of them first")
    return Layout(spec, mesh, partial=tuple(reductions), reduce=reduce)


def to_placements(layout: Layout) -> tuple[Any, ...]:
    mesh = layout.mesh
    placements = dict.fromkeys(mesh.axis_names, Replicate())
    placements |= dict.fromkeys(layout.partial, Partial(layout.reduce))
    for dim, entry in enumerate(layout.spec):
        for index, axis in enumerate(entry):
            later = (a for a in entry[:index] if mesh._axis_index(a) > mesh._axis_index(axis))
            factor = mesh._size_of(later)
            if factor > 1 and StridedShard is None:
                raise ShardingError(
                    f"{str(layout)!r} splits a dimension against the order of the mesh's axes, "
                    "which needs PyTorch 2.5; reorder the mesh"
                )
            placements[axis] = StridedShard(dim, split_factor=factor) if factor > 1 else Shard(dim)
    return tuple(placements.values())


def ordered_placements(tensor: Any) -> tuple[Any, ...]:
    """A DTensor's placements, with any separate `shard_order` folded into them."""
    spec = tensor._spec
    dims = [placement.dim for placement in spec.placements if isinstance(placement, Shard)]
    if len(set(dims)) < len(dims) and torch_compat.has_misordered_fsdp_shards(spec.mesh):
        raise ShardingError(
            "PyTorch 2.4 does not record where FSDP2 puts the rows of a tensor-parallel weight; "
            "use 2.5 or later"
        )
    order = getattr(spec, "shard_order", None) or ()
    is_strided = any(map(_is_strided, spec.placements))
    if is_strided or all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order):
        return tuple(spec.placements)
    return tuple(spec._convert_shard_order_to_StridedShard(order, spec.placements, spec.mesh))


def layout_of(tensor: Any) -> Layout:
    mesh = from_device_mesh(tensor.device_mesh)
    return from_placements(ordered_placements(tensor), mesh, tensor.ndim)


def require_expressible(layout: Layout, shape: Shape) -> None:
    """Refuses shards that DTensor's own operations would look for in other places."""
    layout._require_fit(shape)
    if layout._tiles_evenly(shape):
        return
    axes = list(zip(layout.mesh.axis_names, layout.mesh.shape, to_placements(layout), strict=True))
    start, stop = layout._boxes(shape)
    for dim, entry in enumerate(layout.spec):
        if shape[dim] % layout.num_shards(dim) == 0:
            continue
        lengths = [shape[dim]]
        for axis, count, placement in axes:
            factor = getattr(placement, "split_factor", 1)
            if axis in entry:
                lengths = [n for whole in lengths for n in _strided_lengths(whole, factor, count)]
            else:
                lengths = [whole for whole in lengths for _ in range(count)]
        if lengths != (stop - start)[:, dim].tolist():
            raise ShardingError(
                f"DTensor cuts dimension {dim} of size {shape[dim]} otherwise than {layout!r}; "
                "use uneven='chunk' with the axes in the mesh's order, or a size that divides"
            )


def require_usable(layout: Layout, shape: Shape) -> None:
    """Refuses to make a DTensor that this version's own operations would misread."""
    require_expressible(layout, shape)
    for placement in filter(_is_strided, to_placements(layout)):
        _require_even_strides(shape, placement.dim, layout.num_shards(placement.dim))


def _require_even_strides(shape: Shape, dim: int, pieces: int) -> None:
    if shape[dim] % pieces and not torch_compat.CHUNKS_STRIDES_IN_TURN:
        raise ShardingError(
            f"a strided shard of dimension {dim} of size {shape[dim]} is uneven, which needs "
            f"PyTorch 2.10; use a size that {pieces} divides"
        )


def _strided_lengths(size: int, factor: int, count: int) -> list[int]:
    """Each rank's length, if each of `factor` chunks is itself chunked among `count` ranks."""
    pieces = np.diff(shard_edges(size, [factor, count], "chunk")).reshape(factor, count)
    lengths: list[int] = pieces.sum(axis=0).tolist()
    return lengths


def from_local(local: Any, device_mesh: Any, placements: Sequence[Any], shape: Shape) -> Any:
    if not shape and local.ndim:
        # DTensor takes a scalar's shape for none given, and would use that of the empty piece.
        local = local.sum() if local.requires_grad else local.new_zeros(())
    stride = tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local, device_mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )


def make_differentiable(tensor: Any) -> None:
    """Outside its mesh, gives a DTensor's empty shard the dimensions that backward needs."""
    is_outside = isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None
    if is_outside and tensor.ndim > 1:
        tensor._local_tensor = tensor._local_tensor.reshape([0] * tensor.ndim)


def pack(pieces: Sequence[Any], layout: Layout, shape: Shape) -> Any:
    """A DTensor around this rank's piece, moving nothing. Outside the mesh, pass an empty one."""
    if len(pieces) != 1:
        raise ShardingError(
            f"a PyTorch rank is one device, so it packs one piece, not {len(pieces)}; "
            "outside the mesh, pass an empty one"
        )
    local = torch.as_tensor(pieces[0])
    require_usable(layout, shape)
    device_mesh = to_device_mesh(layout.mesh, local.device.type)
    if (position := layout.mesh._positions.get(dist.get_rank())) is not None:
        expected = layout.local_shapes(shape)[position]
        if tuple(local.shape) != expected:
            raise ShardingError(
                f"rank {dist.get_rank()} has a piece of shape {tuple(local.shape)}, but "
                f"{layout!r} gives it {expected} of {shape}"
            )
    return from_local(local, device_mesh, to_placements(layout), shape)


def unpack(tensor: Any) -> list[Any]:
    return [] if tensor.device_mesh.get_coordinate() is None else [tensor.to_local()]


@dataclass(frozen=True, init=False, repr=False)
class _Stripe(Layout):
    """One of the chunks into which a strided shard cuts a dimension before it splits each."""

    dim: int
    index: int
    count: int

    def __init__(self, layout: Layout, dim: int, index: int, count: int) -> None:
        vars(self).update(vars(layout), dim=dim, index=index, count=count)

    def _edges(self, shape: Shape) -> list[Ints]:
        all_edges = super()._edges(shape)
        shards = self.num_shards(self.dim)
        bounds = shard_edges(shape[self.dim], [self.count, shards], "chunk")
        all_edges[self.dim] = bounds[self.index * shards : (self.index + 1) * shards + 1]
        return all_edges

    def _tiles_evenly(self, shape: Shape) -> bool:
        return False


@dataclass(frozen=True)
class ShardingSpec:
    """A layout, with what PyTorch can say beyond one: strided shards, and its own objects."""

    layout: Layout
    striped_dim: int = 0
    stripes: int = 1
    device_mesh: Any = None
    """None for a plain tensor, and on a rank that knows the tensor only from a description."""
    placements: tuple[Any, ...] = ()

    @classmethod
    def of(cls, tensor: Any, holders: set[int]) -> "ShardingSpec":
        """Reads a DTensor that all of `holders` pass, perhaps each on its own slice of a mesh."""
        device_mesh = tensor.device_mesh
        placements = list(original := ordered_placements(tensor))
        striped_dim = 0
        stripes = 1
        dims = [getattr(placement, "dim", None) for placement in placements]
        for index, placement in enumerate(placements):
            if _is_strided(placement) and dims.count(placement.dim) == 1:
                striped_dim = placement.dim
                stripes = placement.split_factor
                _require_even_strides(tensor.shape, striped_dim, stripes * device_mesh.size(index))
                placements[index] = Shard(placement.dim)
                break
        layout = from_placements(placements, from_device_mesh(device_mesh), tensor.ndim)
        layout = _with_siblings(layout, device_mesh, holders)
        return cls(layout, striped_dim, stripes, device_mesh, original)

    @classmethod
    def parse(cls, text: str) -> "ShardingSpec":
        """The inverse of `str`."""
        spec, mesh, stripes, dim = re.findall(r"'(.*)' on (\S+)(?: in (\d+) .* (\d+))?", text)[0]
        return cls(Layout(spec, Mesh(mesh)), int(dim or 0), int(stripes or 1))

    def __str__(self) -> str:
        striped = f" in {self.stripes} stripes of dimension {self.striped_dim}"
        return f"'{self.layout}' on {self.layout.mesh}{striped if self.stripes > 1 else ''}"

    def reduced(self) -> "ShardingSpec":
        """The spec of the gradient: without partial sums, as every term gets the same one."""
        if not self.layout.partial:
            return self
        placements = tuple(Replicate() if p.is_partial() else p for p in self.placements)
        return replace(self, layout=self.layout._replace(partial=()), placements=placements)

    def parts(self) -> list[Layout]:
        """A layout for each stripe. Between them they cover the tensor."""
        if self.stripes == 1:
            return [self.layout]
        stripes = range(self.stripes)
        return [_Stripe(self.layout, self.striped_dim, index, self.stripes) for index in stripes]

    def local_shape(self, shape: Shape, rank: int) -> Shape | None:
        if rank not in self.layout.mesh:
            return None
        dims = enumerate(zip(*self._part_shapes(shape, rank), strict=True))
        return tuple(sum(sizes) if dim == self.striped_dim else sizes[0] for dim, sizes in dims)

    def views(self, local: Any, shape: Shape, rank: int) -> list[Any]:
        """This rank's piece of each of `parts`."""
        if self.stripes == 1 or rank not in self.layout.mesh:
            return [local] * self.stripes
        lengths = [part_shape[self.striped_dim] for part_shape in self._part_shapes(shape, rank)]
        return list(local.split(lengths, self.striped_dim))

    def _part_shapes(self, shape: Shape, rank: int) -> list[Shape]:
        boxes = (part._box(shape, rank) for part in self.parts())
        return [tuple(stop - start for start, stop in box) for box in boxes]


def _all_slices(own: Sequence[int], root: list[int]) -> list[list[int]]:
    """The ranks of each slice of a root mesh that lies like `own`, shifted along the other axes."""
    position_of = {rank: position for position, rank in enumerate(root)}
    offsets = [position_of[rank] - position_of[own[0]] for rank in own]
    slices = []
    taken = set()
    for first, rank in enumerate(root):
        if rank not in taken:
            slices.append([root[first + offset] for offset in offsets])
            taken.update(slices[-1])
    return slices


def _with_siblings(layout: Layout, device_mesh: Any, holders: set[int]) -> Layout:
    """For a tensor on a slice such as `mesh["dp"]`, adds an axis for the other slices' copies."""
    if holders <= set(layout.mesh.devices):
        return layout
    slices = _all_slices(layout.mesh.devices, world().mesh_roots[id(device_mesh)])
    siblings = [ranks for ranks in slices if holders.issuperset(ranks)]
    if len(siblings) < 2:
        return layout
    mesh = layout.mesh
    axes = [(SIBLING_AXIS, len(siblings)), *zip(mesh.axis_names, mesh.shape, strict=True)]
    return layout._replace(mesh=Mesh(axes, [rank for ranks in siblings for rank in ranks]))
