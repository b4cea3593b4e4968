"""JAX arrays as boxes of memory. They cannot change, so filling one makes another."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from steplens.checkpoint._dtypes import Array, dtype_name, numpy_dtype
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._leaves import JobGroup, Leaf
from steplens.checkpoint._pieces import Box, Shape
from steplens.core import jax_compat


class JaxLeaf(Leaf):
    """A JAX array, or the `ShapeDtypeStruct` of one that is to be read."""

    def __init__(self, array: Any) -> None:
        self._key_dtype = None
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            self._key_dtype = array.dtype
            sharding = array.sharding
            if isinstance(array, jax.Array):
                array = jax.random.key_data(array)
            else:
                words = jax.eval_shape(jax.random.key_data, array)
                array = jax.ShapeDtypeStruct(words.shape, words.dtype, sharding=sharding)
        self._array = array
        self.shape = tuple(array.shape)
        self.dtype = dtype_name(array.dtype)
        self._sharding = array.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise CheckpointError(
                f"JAX would narrow {self.dtype}; set jax_enable_x64, or read it with NumPy"
            )
        if getattr(getattr(self._sharding, "spec", None), "unreduced", None):
            raise CheckpointError("a checkpoint holds no partial sums; reduce them first")
        try:
            indexes = self._sharding.addressable_devices_indices_map(self.shape)
        except ValueError:
            raise CheckpointError(
                f"JAX cannot cut the shape {self.shape} by {self._sharding}; "
                "choose axes that divide it"
            ) from None
        self._by_device = {device: Box.of(slices, self.shape) for device, slices in indexes.items()}
        self.boxes = list(dict.fromkeys(self._by_device.values()))
        self.is_sharded = not self._sharding.is_fully_addressable or len(self.boxes) > 1

    def data(self, position: int) -> Array:
        if not isinstance(self._array, jax.Array):
            raise CheckpointError("a ShapeDtypeStruct has no data to save; pass the array")
        box = self.boxes[position]
        shards = self._array.addressable_shards
        return np.asarray(next(s for s in shards if self._by_device[s.device] == box).data)

    def memory(self, position: int) -> None:
        return None

    def memory_key(self) -> None:
        return None

    def assign(self, arrays: Sequence[Array | None]) -> Any:
        by_box = dict(zip(self.boxes, arrays, strict=True))
        shards = jax.device_put([by_box[b] for b in self._by_device.values()], [*self._by_device])
        array = jax_compat.array_from_shards(
            self.shape, self._sharding, shards, numpy_dtype(self.dtype)
        )
        if self._key_dtype is None:
            return array
        return jax_compat.wrap_key_data(array, self._key_dtype)


def abstract(shape: Shape, dtype: str, sharding: Any) -> Any:
    if numpy_dtype(dtype).name != dtype:
        raise CheckpointError(f"JAX has no {dtype}; read it with NumPy or PyTorch")
    return jax.ShapeDtypeStruct(shape, numpy_dtype(dtype), sharding=sharding)


def children(node: Any) -> tuple[dict[str | int, Any], Callable[[list[Any]], Any]] | None:
    """The members of a registered pytree class by Orbax's keys, and how to rebuild it."""
    members, structure = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    if members and jax.tree_util.treedef_is_leaf(structure):
        return None
    keys = (jax.tree_util.keystr(path, simple=True) for path, _ in members)
    return dict(zip(keys, (member for _, member in members), strict=True)), structure.unflatten


def jax_group() -> JobGroup:
    from jax.experimental.multihost_utils import process_allgather

    def gather(value: Any) -> list[Any]:
        # The pickles come from the job's own processes, as in PyTorch's all_gather_object.
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = process_allgather(np.array(len(data), np.int32)).max()
        padded = process_allgather(np.pad(data, (0, longest - len(data))))
        return [pickle.loads(row.tobytes()) for row in padded]

    return JobGroup(jax.process_index(), jax.process_count(), gather)
