"""What each framework's backend provides: its live arrays, and its group of processes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from steplens.checkpoint._dtypes import Array, numpy_dtype
from steplens.checkpoint._pieces import Box, Shape


class Leaf:
    """A live array to be saved or filled. This class wraps NumPy; the backends subclass it."""

    shape: Shape
    dtype: str
    boxes: list[Box]
    """The parts that this process holds, each box once."""
    is_sharded = False
    """If false, each process has a whole array of its own, and they should be equal."""
    devices: Sequence[Any] = ()
    """The PyTorch devices that hold the boxes."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype.name
        self.boxes = [Box.whole(self.shape)]

    def data(self, position: int) -> Array:
        """The values of one of the boxes, in host memory."""
        return self._array.astype(numpy_dtype(self.dtype), copy=False)

    def memory(self, position: int) -> Array | None:
        """A view of one of the boxes to write through, or None if there can be none."""
        is_usable = self._array.flags.writeable and self._array.dtype.isnative
        return self._array if is_usable else None

    def memory_key(self) -> Hashable | None:
        """A key that two leaves share if filling one fills the other, as with tied weights."""
        array = self._array
        if not (array.size and array.flags.writeable):
            return None
        return array.ctypes.data, self.shape, array.strides, array.dtype

    def assign(self, arrays: Sequence[Array | None]) -> Any:
        """Stores each box's data, or None if it was read in place. Returns the resulting array."""
        if arrays[0] is None:
            return self._array
        if not self._array.flags.writeable:
            return arrays[0]
        self._array[...] = arrays[0]
        return self._array


class JobGroup(NamedTuple):
    """The processes that make a call together."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]]
