"""Reads stored tensors into live arrays, in their own memory where that can be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Box
from steplens.checkpoint._dtypes import Array, is_floating, is_inexact, numpy_dtype, overflowed
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._leaves import Leaf
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._quantization import Quantization, ScaledTensor
from steplens.checkpoint._reading import ReadRequest, read_boxes, read_into, require_equal_replicas
from steplens.checkpoint.source import CheckpointSource
from steplens.core.unpickling import uncollected

# For arrays that cannot be read into where they are, such as those on a GPU.
_MAX_STAGED_BYTES = 256 << 20


class LoadItem(NamedTuple):
    """A stored tensor, and the live array that it is read into."""

    tensor: Tensor
    region: Box
    """The part of the tensor that the leaf, over all processes, stands for."""
    leaf: Leaf

    @property
    def boxes(self) -> list[Box]:
        """The leaf's boxes, in the stored tensor's coordinates."""
        return [box.shifted(self.region.start) for box in self.leaf.boxes]


def apply_scales(
    source: CheckpointSource, items: Sequence[LoadItem]
) -> tuple[list[LoadItem], set[str]]:
    """Makes each cast of a quantized weight apply its scale, or refuses it.

    Also gives the names of the scales that the state then has no use for.
    """
    result = list(items)
    applied: set[str] = set()
    casts = [
        (position, tensor, leaf.dtype)
        for position, (tensor, _, leaf) in enumerate(items)
        if leaf.dtype != tensor.dtype and is_floating(leaf.dtype) and is_floating(tensor.dtype)
    ]
    if not casts:
        return result, applied
    quantization = Quantization(source)
    wanted = {item.tensor.name for item in items}
    for position, tensor, dtype in casts:
        try:
            is_exact = np.can_cast(numpy_dtype(tensor.dtype), numpy_dtype(dtype))
            if tensor.name in quantization.scales:
                if is_exact:
                    continue
                raise CheckpointError(f"{tensor.name!r} is a scale, which {dtype} would round")
            read = quantization.for_cast(tensor, dtype)
            if isinstance(read, ScaledTensor):
                if read.scale.name in wanted:
                    raise CheckpointError(
                        f"the state has {read.scale.name!r} too, so it may be applied twice"
                    )
                applied.update([read.scale.name, *quantization.activation_scales(read.name)])
        except DamageError:
            raise
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot load {source.label}: {error}; make {tensor.name!r} {tensor.dtype} in the "
                "state"
            ) from None
        result[position] = result[position]._replace(tensor=read)
    return result, applied


@uncollected()
def load_items(source: CheckpointSource, items: Sequence[LoadItem]) -> list[Any]:
    """Reads each tensor into its leaf, and returns the arrays. If data is missing, none changes."""
    for tensor, region, leaf in items:
        is_cast = is_floating(leaf.dtype) and is_floating(tensor.dtype)
        if leaf.shape != region.shape or not (leaf.dtype == tensor.dtype or is_cast):
            raise CheckpointError(
                f"{tensor.name!r} is {tensor.dtype}{list(region.shape)} in {source.label}, but "
                f"{leaf.dtype}{list(leaf.shape)} here; make them agree"
            )
    source.require_boxes((item.tensor, box) for item in items for box in item.boxes)
    scales = [f.tensor.scale for f in items if isinstance(f.tensor, ScaledTensor)]
    source.require_boxes((scale, scale.box) for scale in scales)
    require_equal_replicas(source, [*(item.tensor for item in items), *scales])
    results: list[Any] = []
    requests: list[ReadRequest] = []
    waiting: list[tuple[LoadItem, list[Array | None]]] = []
    staged_bytes = 0
    addresses = set[int]()
    for item in items:
        tensor, _, leaf = item
        staged: list[Array | None] = []
        for position, box in enumerate(item.boxes):
            memory = leaf.memory(position) if leaf.dtype == tensor.dtype else None
            # Two threads must not read into the same memory, as with tied weights they would.
            if memory is None or memory.ctypes.data in addresses:
                memory = np.empty(box.shape, numpy_dtype(tensor.dtype))
                staged.append(memory)
                staged_bytes += memory.nbytes
            else:
                staged.append(None)
                addresses.add(memory.ctypes.data)
            requests.append(ReadRequest(tensor, box, memory))
        waiting.append((item, staged))
        if staged_bytes > _MAX_STAGED_BYTES or item is items[-1]:
            read_into(source, requests)
            for done, arrays in waiting:
                results.append(done.leaf.assign(_to_leaf_dtype(source, done, arrays)))
            requests = []
            waiting = []
            staged_bytes = 0
    return results


def _to_leaf_dtype(
    source: CheckpointSource, item: LoadItem, staged: list[Array | None]
) -> list[Array | None]:
    """What was read for each of the leaf's boxes, in the leaf's dtype."""
    tensor, _, leaf = item
    arrays: list[Array | None] = []
    for box, array in zip(item.boxes, staged, strict=True):
        values = array
        if array is not None and array.size and isinstance(tensor, ScaledTensor):
            # All of the scale is read, so that its checksum is compared.
            (scales,) = read_boxes(source, [(tensor.scale, tensor.scale.box)])
            part = np.array(scales[tensor.scale_box(box).within(tensor.scale.box)])
            values = tensor.dequantized(box, array, part, leaf.dtype)
        if values is not None:
            values = checked_cast(values, leaf.dtype, tensor.name, source)
        arrays.append(values)
    return arrays


def checked_cast(array: Array, dtype: str, name: str, source: CheckpointSource) -> Array:
    """Casts an array, and refuses if that changes a value by more than rounding."""
    if array.dtype == numpy_dtype(dtype):
        return array
    with np.errstate(all="ignore"):
        wide = array if array.itemsize > 2 else array.astype(np.float32)
        result = wide.astype(numpy_dtype(dtype))
        if is_inexact(dtype):
            is_lost = overflowed(wide, result, dtype)
        else:
            is_lost = not (np.abs(result.astype(np.float64) - wide) < 1).all()
    if is_lost:
        raise CheckpointError(
            f"{name!r} in {source.label} has values that {dtype} cannot hold; give it a wider "
            "type in the state"
        )
    return result
