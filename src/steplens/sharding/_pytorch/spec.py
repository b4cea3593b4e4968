"""`ShardingSpec`: where a PyTorch tensor lies, including what a `Layout` cannot say."""

import re
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from steplens.core.arrays import Ints
from steplens.sharding._layout import Layout, Shape, shard_edges
from steplens.sharding._mesh import Mesh
from steplens.sharding._pytorch.convert import from_device_mesh, from_placements, ordered_placements

SIBLING_AXIS = "_copy"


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
            if isinstance(placement, _StridedShard) and dims.count(placement.dim) == 1:
                striped_dim = placement.dim
                stripes = placement.split_factor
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
        return [
            _Stripe(self.layout, self.striped_dim, i, self.stripes) for i in range(self.stripes)
        ]

    def local_shape(self, shape: Shape, rank: int) -> Shape | None:
        if rank not in self.layout.mesh:
            return None
        shapes = self._part_shapes(shape, rank)
        dims = enumerate(zip(*shapes, strict=True))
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


def _with_siblings(layout: Layout, device_mesh: Any, holders: set[int]) -> Layout:
    """For a tensor on a slice such as `mesh["dp"]`, adds an axis for the other slices' copies."""
    if holders <= set(layout.mesh.devices):
        return layout
    slices = device_mesh._layout.remap_to_tensor(device_mesh._rank_map).flatten(1).tolist()
    siblings = [ranks for ranks in slices if holders.issuperset(ranks)]
    if len(siblings) < 2:
        return layout
    mesh = layout.mesh
    axes = [(SIBLING_AXIS, len(siblings)), *zip(mesh.axis_names, mesh.shape, strict=True)]
    return layout._replace(mesh=Mesh(axes, [rank for ranks in siblings for rank in ranks]))
