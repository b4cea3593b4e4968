"""The live arrays in a state, whichever framework they belong to. None is imported for this."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._dtypes import Array, numpy_dtype
from steplens.core.dtypes import DTYPES


class Leaf:
    """A NumPy array, and the pattern for the frameworks' arrays."""

    shape: Shape
    dtype: str
    boxes: list[Box]
    """What this process holds, each box once."""
    is_sharded = False
    """If not, each process has an array of its own, and they should be equal."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype.name
        self.boxes = [Box.whole(self.shape)]

    def data(self, position: int) -> Array:
        """Of one of the boxes, in host memory."""
        return self._array.astype(numpy_dtype(self.dtype), copy=False)

    def memory(self, position: int) -> Array | None:
        """The same as a view to write through, if there can be one."""
        is_usable = self._array.flags.writeable and self._array.dtype.isnative
        return self._array if is_usable else None

    def place(self) -> Hashable | None:
        """Equal for two leaves if filling one fills the other, as with tied weights."""
        array = self._array
        is_filled_in_place = array.size and array.flags.writeable
        return (
            (array.ctypes.data, self.shape, array.strides, array.dtype)
            if is_filled_in_place
            else None
        )

    def filled(self, arrays: Sequence[Array | None]) -> Any:
        """Takes the data of each box, or None where its memory was written. Gives the new leaf."""
        if arrays[0] is None:
            return self._array
        if not self._array.flags.writeable:
            return arrays[0]
        self._array[...] = arrays[0]
        return self._array


def leaf_of(thing: Any) -> Leaf | None:
    if isinstance(thing, np.ndarray):
        return Leaf(thing) if thing.dtype.name in DTYPES else None
    if (torch := sys.modules.get("torch")) and isinstance(thing, torch.Tensor):
        from steplens.checkpoint._pytorch.tensors import TorchLeaf

        return TorchLeaf(thing)
    if (jax := sys.modules.get("jax")) and isinstance(thing, jax.Array | jax.ShapeDtypeStruct):
        from steplens.checkpoint._xla.arrays import JaxLeaf

        return JaxLeaf(thing)
    return None
