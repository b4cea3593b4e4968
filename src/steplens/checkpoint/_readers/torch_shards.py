"""Where the local parts of a pickled DTensor or ShardedTensor lie in the whole tensor."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._errors import UnreadableError
from steplens.checkpoint._pieces import Box, Shape, check_sizes
from steplens.checkpoint._readers.torch_file import (
    TENSOR_SUBCLASS,
    StorageView,
    dtype_of,
    foreign_name,
    shape_of,
    view_of,
)
from steplens.core.unpickling import Foreign

_MAX_RUNS = 1 << 16
_Runs = list[range]
"""The indexes of one axis that a rank holds, in the order in which it holds them."""


class Split(NamedTuple):
    """How one axis of a device mesh cuts a tensor."""

    mesh_axis: int
    axis: int
    factor: int
    """Of a strided shard: the tensor's axis is cut into so many chunks, and then each is cut."""


class LocalPart(NamedTuple):
    view: StorageView
    box: Box
    """A box of the local tensor."""
    corner: Shape
    """Where that box starts in the whole tensor."""


class ShardedValue(NamedTuple):
    """One rank's share of a sharded tensor."""

    shape: Shape
    dtype: str
    parts: Sequence[LocalPart]
    placement: "DTensorPlacement | dict[int, list[Box]]"
    """Tells what other ranks hold. A ShardedTensor lists each rank's boxes."""

    def boxes_of(self, rank: int, ranks: int) -> list[Box]:
        """What another of so many ranks holds, as far as this one's file tells."""
        if isinstance(self.placement, dict):
            return self.placement.get(rank, [])
        mesh = self.placement.mesh
        if math.prod(mesh) != ranks:
            return []
        at = tuple(map(int, np.unravel_index(rank, mesh)))
        runs = next(self.placement._replace(at=at).candidates(self.shape))
        return [Box.at(corner, box.shape) for box, corner in _boxes(runs)]


class DTensorPlacement(NamedTuple):
    mesh: Shape
    at: Shape
    """This rank's coordinates on the mesh."""
    splits: tuple[Split, ...]
    """In the order in which they cut."""

    def candidates(self, shape: Shape) -> Iterator[list[_Runs]]:
        """The runs of each axis that this rank may hold, the likelier reading first.

        FSDP marks as strided a shard that it cut after tensor parallelism did. Where sizes do not
        divide, that differs from what DTensor's own operations mean by a strided shard.
        """
        if (ordered := self._as_order()) is not None:
            yield self._runs(shape, ordered)
        yield self._runs(shape, self.splits)

    def _as_order(self) -> list[Split] | None:
        """Plain splits in another order that mean the same, or None if there are none."""
        order: list[Split] = []
        for split in reversed(self.splits):
            sizes = [self.mesh[s.mesh_axis] if s.axis == split.axis else 1 for s in order]
            before = [math.prod(sizes[:count]) for count in range(len(order) + 1)]
            if split.factor not in before:
                return None
            order.insert(before.index(split.factor), split._replace(factor=1))
        return order

    def _runs(self, shape: Shape, splits: Sequence[Split]) -> list[_Runs]:
        held = [[range(size)] for size in shape]
        for mesh_axis, axis, factor in splits:
            if factor * len(held[axis]) > _MAX_RUNS:
                raise ValueError(f"a shard has the absurd split factor {factor:,}")
            chunks = (_chunk(held[axis], index, factor) for index in range(factor))
            count = self.mesh[mesh_axis]
            held[axis] = [run for each in chunks for run in _chunk(each, self.at[mesh_axis], count)]
        return held


def _chunk(runs: _Runs, index: int, count: int) -> _Runs:
    """One of the parts into which `torch.chunk` cuts the runs. The last ones may be empty."""
    step = -(-sum(map(len, runs)) // count)
    start = index * step
    found = []
    for run in runs:
        found.append(run[max(start, 0) : max(start + step, 0)])
        start -= len(run)
    return list(filter(None, found))


def _boxes(runs: Sequence[_Runs]) -> Iterator[tuple[Box, Shape]]:
    """The boxes of a local tensor that are boxes of the whole too, each with its corner there."""
    if math.prod(map(len, runs)) > _MAX_RUNS:
        raise ValueError("a shard has an absurd number of parts")
    axes = []
    for own in runs:
        starts = np.cumsum([0, *map(len, own)]).tolist()
        axes.append(list(zip(starts, own, strict=False)))
    for cell in product(*axes):
        box = Box.at([start for start, _ in cell], [len(run) for _, run in cell])
        yield box, tuple(run.start for _, run in cell)


def _class_of(obj: object) -> str:
    """The name of a stand-in's class, without its module, which changes between versions."""
    return (foreign_name(obj) or "").rpartition(".")[2]


def _attributes(state: Any) -> dict[str, Any]:
    """An object's attributes, whether it keeps them in a dict or in slots."""
    if isinstance(state, tuple):
        return {key: value for part in state for key, value in (part or {}).items()}
    return dict(state)


def sharded_value(obj: Any) -> ShardedValue | None:
    """What a stand-in for a DTensor or ShardedTensor holds, or None if it is neither."""
    if not isinstance(obj, Foreign):
        return None
    if _class_of(obj).startswith("_rebuild_parameter"):
        return sharded_value(obj.args[0])
    if foreign_name(obj) != TENSOR_SUBCLASS:
        return None
    _, kind, arguments, state = obj.args
    if _class_of(kind) not in ("DTensor", "ShardedTensor"):
        return None
    if (dtype := dtype_of(arguments[1])) is None:
        raise UnreadableError(f"it has the unknown dtype {foreign_name(arguments[1])}")
    shape = shape_of(arguments[2])
    if _class_of(kind) == "DTensor":
        return _dtensor(shape, _attributes(state))
    return _sharded_tensor(shape, dtype, state)


def _local_view(obj: Any) -> StorageView:
    if (view := view_of(obj)) is None:
        raise UnreadableError("its local part is no plain tensor")
    return view


def _sharded_tensor(shape: Shape, dtype: str, state: Any) -> ShardedValue:
    shards, metadata = state[:2]
    parts = []
    for shard in shards:
        attributes = _attributes(shard.state)
        view = _local_view(attributes["tensor"])
        corner = check_sizes(_attributes(attributes["metadata"].state)["shard_offsets"])
        parts.append(LocalPart(view, Box.whole(view.shape), corner))
    by_rank: dict[int, list[Box]] = {}
    for shard in _attributes(metadata.state)["shards_metadata"]:
        stated = _attributes(shard.state)
        box = Box.at(check_sizes(stated["shard_offsets"]), check_sizes(stated["shard_sizes"]))
        by_rank.setdefault(_attributes(stated["placement"].state)["_rank"], []).append(box)
    return ShardedValue(shape, parts[0].view.dtype if parts else dtype, parts, by_rank)


def _dtensor(shape: Shape, attributes: dict[str, Any]) -> ShardedValue:
    view = _local_view(attributes["_local_tensor"])
    spec = _attributes(attributes["_spec"].state)
    mesh = _attributes(spec["mesh"].state)
    sizes = _mesh_shape(mesh)
    at = mesh.get("_coordinate_on_dim")
    placement = DTensorPlacement(sizes, check_sizes(at or ()), _splits(spec, len(shape)))
    if at is None:
        # The rank is not on this tensor's mesh.
        return ShardedValue(shape, view.dtype, [], {})
    if len(spec["placements"]) != len(sizes):
        raise ValueError("a DTensor's placements do not fit its mesh")
    placement, boxes = _local_boxes(placement, shape, view.shape)
    parts = [LocalPart(view, box, corner) for box, corner in boxes]
    return ShardedValue(shape, view.dtype, parts, placement)


@lru_cache(256)
def _local_boxes(
    placement: DTensorPlacement, shape: Shape, local: Shape
) -> tuple[DTensorPlacement, list[tuple[Box, Shape]]]:
    """The `_boxes` of a local tensor, and one placement for all the tensors that have its like."""
    if not Box.whole(placement.mesh).contains(Box.at(placement.at, [1] * len(placement.mesh))):
        raise ValueError("a DTensor's coordinates do not fit its mesh")
    for runs in placement.candidates(shape):
        expected = tuple(sum(map(len, own)) for own in runs)
        if expected == local or math.prod(expected) == math.prod(local) == 0:
            return placement, list(_boxes(runs))
    raise UnreadableError(
        f"a rank holds {list(local)} of its {list(shape)}, but its placements say {list(expected)}"
    )


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:
        return _local_view(mesh.get("mesh", mesh.get("_mesh"))).shape
    # Since PyTorch 2.9 or so, an axis is a product of sizes, which may be nested.
    layout = _attributes(mesh["_layout"].state)
    if "axes" in layout:
        axes = [_attributes(axis.state)["shape"] for axis in layout["axes"]]
    else:
        axes = [*layout["shape"]] if isinstance(layout["shape"], tuple) else [layout["shape"]]
    return check_sizes(map(_product, axes))


def _product(sizes: Any) -> int:
    return math.prod(check_sizes(map(_product, sizes))) if isinstance(sizes, tuple) else sizes


def _splits(spec: dict[str, Any], axes: int) -> tuple[Split, ...]:
    splits = {}
    for mesh_axis, placement in enumerate(spec["placements"]):
        kind = _class_of(placement)
        if "Partial" in kind:
            raise UnreadableError("each rank holds a term of its sum")
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnreadableError(f"it has the unknown placement {kind}")
        stated = _attributes(placement.state)
        (factor,) = check_sizes([stated.get("split_factor", stated.get("_split_factor", 1))])
        splits[mesh_axis] = Split(mesh_axis, range(axes)[stated["dim"]], max(factor, 1))
    order = [axis for entry in spec.get("shard_order") or () for axis in entry.args[1]]
    is_strided = any(split.factor > 1 for split in splits.values())
    if is_strided or sorted(order) != list(splits):
        return tuple(splits.values())
    return tuple(splits[axis] for axis in order)
