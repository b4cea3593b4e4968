"""Tensors, DTensors and ShardedTensors as boxes of memory."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from steplens.checkpoint._dtypes import TORCH_DTYPES, Array, dtype_name, numpy_dtype
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._leaves import JobGroup, Leaf
from steplens.checkpoint._pieces import Box, Shape
from steplens.sharding import Layout, layout_of, pack
from steplens.sharding.frameworks import backend

# PyTorch and NumPy agree on these, so any other type crosses over as one of the same size.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}
# By device mesh. A model has thousands of tensors, in a few shapes.
_LOCAL_BOXES: WeakKeyDictionary[Any, dict[Any, Box | None]] = WeakKeyDictionary()


def torch_dtype(name: str) -> Any:
    if name not in TORCH_DTYPES or not hasattr(torch, name):
        raise CheckpointError(f"PyTorch has no {name}; read it with NumPy, or convert with --cast")
    return getattr(torch, name)


def from_array(array: Array, dtype: str) -> Any:
    return torch.from_numpy(array.view(_CARRIERS[array.itemsize])).view(torch_dtype(dtype))


def _as_array(tensor: Any) -> Array:
    carrier = getattr(torch, _CARRIERS[tensor.element_size()])
    array: Array = tensor.view(carrier).numpy().view(numpy_dtype(dtype_name(tensor.dtype)))
    return array


class TorchLeaf(Leaf):
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.shape = tuple(tensor.size())
        self.dtype = dtype_name(tensor.dtype)
        if hasattr(tensor, "device_mesh"):
            shards = _dtensor_shards(tensor)
            self.is_sharded = True
        elif hasattr(tensor, "local_shards"):
            self.is_sharded = True
            shards = {
                Box.at(shard.metadata.shard_offsets, shard.metadata.shard_sizes): shard.tensor
                for shard in tensor.local_shards()
            }
        else:
            shards = {Box.whole(self.shape): tensor}
        self.boxes = list(shards)
        self._locals = [local.detach() for local in shards.values()]
        self.devices = [local.device for local in self._locals]
        if any(local.is_meta or local.layout != torch.strided for local in self._locals):
            raise CheckpointError(
                "a meta or sparse tensor has no memory to use; call to_empty() or to_dense() first"
            )

    def data(self, position: int) -> Array:
        if (memory := self.memory(position)) is not None:
            return memory
        local = self._locals[position]
        return _as_array(torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local))

    def memory(self, position: int) -> Array | None:
        local = self._locals[position]
        is_plain = type(local) is torch.Tensor and not (local.is_conj() or local.is_neg())
        return _as_array(local) if is_plain and local.is_cpu else None

    def memory_key(self) -> Hashable | None:
        if hasattr(self._tensor, "local_shards"):
            return None
        local = self._tensor.to_local() if self.is_sharded else self._tensor
        # Not its address, which an empty shard lacks: all ranks must come to the same answer.
        storage = local.untyped_storage()._cdata
        return storage, local.storage_offset(), local.stride(), self.shape, self.dtype

    def assign(self, arrays: Sequence[Array | None]) -> Any:
        for local, array in zip(self._locals, arrays, strict=True):
            if array is None:
                # So that autograd notices, as it would after copy_.
                torch.autograd.graph.increment_version(local)
            else:
                local.copy_(from_array(array, self.dtype))
        return self._tensor


def _dtensor_shards(tensor: Any) -> dict[Box, Any]:
    shape = tuple(tensor.shape)
    known = _LOCAL_BOXES.setdefault(tensor.device_mesh, {})
    convert = backend("torch", "convert")
    if (key := (convert.ordered_placements(tensor), shape, dist.get_rank())) not in known:
        convert.require_expressible(layout := layout_of(tensor), shape)
        known[key] = _local_box(layout, shape)
    if (box := known[key]) is None:
        return {}
    with torch.no_grad():
        local = tensor.to_local()
    local = local.wait() if hasattr(local, "wait") else local
    if tuple(local.shape) != box.shape and (box.size or local.numel()):
        raise CheckpointError(
            f"rank {dist.get_rank()} holds {list(local.shape)} of a DTensor "
            f"{list(shape)} whose placements say {box}; pass shape= and stride= to from_local"
        )
    return {box: local} if box.size else {}


def _local_box(layout: Layout, shape: Shape) -> Box | None:
    if layout.partial:
        raise CheckpointError(
            f"a checkpoint holds no partial sums, as in {str(layout)!r}; reduce them first"
        )
    if dist.get_rank() not in layout.mesh:
        return None
    return Box.of(layout.slices(shape)[layout.mesh.devices.index(dist.get_rank())], shape)


def empty(shape: Shape, dtype: str, layout: Layout | None) -> Any:
    """An uninitialized tensor. With a layout it is a DTensor, on the mesh's type of device."""
    if layout is None:
        return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    device = backend("torch", "runtime").find_device(layout.mesh.to_device_mesh().device_type)
    box = _local_box(layout, shape)
    local = torch.empty(box.shape if box else (0,), dtype=torch_dtype(dtype), device=device)
    return pack([local], layout, shape)


def torch_group(process_group: Any, leaves: Iterable[Leaf]) -> JobGroup:
    if (size := dist.get_world_size(process_group)) < 0:
        raise CheckpointError(f"rank {dist.get_rank()} is not in `group`; call this on its members")
    device_types = [
        pair.split(":")[0] for pair in dist.get_backend_config(process_group).split(",")
    ]

    def on_own_device() -> AbstractContextManager[object]:
        """Without a backend for the CPU, objects travel through the current device."""
        if "cpu" in device_types:
            return nullcontext()
        in_use = (device for leaf in leaves for device in leaf.devices)
        device = backend("torch", "runtime").find_device(device_types[0], in_use)
        context: AbstractContextManager[object] = getattr(torch, device.type).device(device)
        return context

    def gather(value: Any) -> list[Any]:
        gathered = [None] * size
        with on_own_device():
            dist.all_gather_object(gathered, value, process_group)
        return gathered

    return JobGroup(dist.get_rank(process_group), size, gather)
