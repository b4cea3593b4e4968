"""Tensors that are computed from stored ones as they are read, such as dequantized weights.

Such a tensor is an ordinary `Tensor`. Its one piece lies in a span that has a `Recipe` in place of
stored bytes, so it can be cut, transposed and joined with others as any piece can. The reader
computes only the part of the recipe's result that a read touches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import lt, mul

import numpy as np

from steplens.checkpoint._dtypes import Array, as_bits, itemsize_of, numpy_dtype, overflowed
from steplens.checkpoint._errors import OverflowingCastError
from steplens.checkpoint._model import KeyPath, Tensor, dotted_name
from steplens.checkpoint._pieces import Box, Piece, Shape, Span, row_major_strides

ReadBox = Callable[[Tensor, Box], Array]
"""Reads a box of an input, in the input's dtype. The array lasts until the next call."""

# A recipe holds an element, its factor and its result as wide floats, and an index.
_BYTES_PER_ELEMENT = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe(ABC):
    """How to compute an array from tensors of the checkpoint that is being read."""

    name: str
    shape: Shape
    dtype: str
    inputs: tuple[Tensor, ...]
    """The weight, and after it any scales. They may be computed themselves."""

    @abstractmethod
    def compute(self, box: Box, read: ReadBox) -> Array:
        """A part of the result, in `dtype`. Several threads may call this at once."""

    @abstractmethod
    def settings(self) -> object:
        """All that decides the result, but for the inputs. A journal stores a hash of its repr."""

    @property
    def scales(self) -> tuple[Tensor, ...]:
        """The inputs of which one wrong value spoils many."""
        return self.inputs[1:]

    @property
    def is_strided(self) -> bool:
        """Whether a few rows of the result take a little from every row of an input."""
        return False

    def fill(self, out: Array, piece: Piece, box: Box, max_bytes: int, read: ReadBox) -> None:
        """Fills `out` with a box of a piece of the result, holding about `max_bytes` besides."""
        max_elements = max(1, max_bytes // _BYTES_PER_ELEMENT)
        strides = piece.byte_strides(1)
        for part, hull, offset, steps in _hulls(piece, box, strides, self, max_elements):
            values = as_bits(np.ascontiguousarray(self.compute(hull, read)))
            size = values.itemsize
            view = np.ndarray(
                part.shape, values.dtype, values, offset * size, [size * n for n in steps]
            )
            as_bits(out[part.within(box)])[...] = view

    def tensor(self, path: KeyPath, axes: Shape | None = None) -> Tensor:
        """The result as a tensor. With `axes` it is transposed, as by `np.transpose`."""
        box = Box.whole(self.shape)
        span = Span(self.name, 0, box.size * itemsize_of(self.dtype), computed=self)
        piece = Piece(box, span)
        if axes is not None:
            strides = row_major_strides(self.shape)
            box = Box.whole([self.shape[axis] for axis in axes])
            piece = Piece(box, span, strides=tuple(strides[axis] for axis in axes))
        return Tensor(dotted_name(path), path, box.shape, self.dtype, (piece,))

    def rounded(self, values: Array) -> Array:
        """Wide floats in `dtype`, rounded to nearest even."""
        with np.errstate(all="ignore"):
            result = values.astype(numpy_dtype(self.dtype), copy=False)
        if result is not values and overflowed(values, result, self.dtype):
            raise OverflowingCastError(
                f"{self.name!r} has values that {self.dtype} cannot hold; give it a wider type"
            )
        return result


def recipe_of(tensor: Tensor) -> Recipe | None:
    return tensor.pieces[0].span.computed if tensor.pieces else None


def recipes_of(tensors: Iterable[Tensor]) -> list[Recipe]:
    """The recipes that reading these tensors runs, those of their inputs included."""
    found: dict[Recipe, None] = {}
    for tensor in tensors:
        for piece in tensor.pieces:
            if (recipe := piece.span.computed) and recipe not in found:
                found |= dict.fromkeys([recipe, *recipes_of(recipe.inputs)])
    return list(found)


def is_computed(tensor: Tensor) -> bool:
    return any(piece.span.computed for piece in tensor.pieces)


def stored_inputs(tensors: Iterable[Tensor], only_scales: bool = False) -> list[Tensor]:
    """The stored tensors that the computed ones are made from."""
    lists = (recipe.scales if only_scales else recipe.inputs for recipe in recipes_of(tensors))
    inputs = {id(each): each for found in lists for each in found}
    return [tensor for tensor in inputs.values() if not is_computed(tensor)]


def stored_dtype(tensor: Tensor) -> str:
    """The dtype of the stored weight that a tensor comes from."""
    recipe = recipe_of(tensor)
    return stored_dtype(recipe.inputs[0]) if recipe and recipe.inputs else tensor.dtype


def input_bytes(recipe: Recipe, nbytes: int) -> int:
    """About how many stored bytes are read to compute so many bytes of the result."""
    whole = recipe.tensor((recipe.name,))
    return sum(tensor.nbytes for tensor in stored_inputs([whole])) * nbytes // whole.nbytes


def _hulls(
    piece: Piece, box: Box, strides: Shape, recipe: Recipe, max_elements: int
) -> Iterator[tuple[Box, Box, int, Shape]]:
    """Parts of the box, each with its `_hull`, which is small enough to compute at once."""
    first = piece.offset // itemsize_of(recipe.dtype) + box.offset_in(piece.box, strides)
    hull, offset, steps = _hull(recipe.shape, first, box.shape, strides)
    if hull.size <= max_elements:
        yield box, hull, offset, steps
        return
    axis = max((a for a, size in enumerate(box.shape) if size > 1), key=strides.__getitem__)
    step = max(1, box.shape[axis] * max_elements // hull.size)
    for start in range(box.start[axis], box.stop[axis], step):
        part = box.with_range(axis, start, min(start + step, box.stop[axis]))
        yield from _hulls(piece, part, strides, recipe, max_elements)


def _hull(whole: Shape, first: int, shape: Shape, strides: Shape) -> tuple[Box, int, Shape]:
    """A box of an array that holds a strided view of it, and the view's offset and strides there.

    The view starts at the flat index `first`. All are counted in elements.
    """
    units = row_major_strides(whole)

    def corner(index: int) -> Shape:
        return tuple(index // unit % size for unit, size in zip(units, whole, strict=True))

    low = corner(first)
    moves = [corner(stride if size > 1 else 0) for size, stride in zip(shape, strides, strict=True)]
    counts = [size - 1 for size in shape]
    high = [at + sum(map(mul, counts, (m[axis] for m in moves))) for axis, at in enumerate(low)]
    if all(map(lt, high, whole)):
        hull = Box(low, tuple(at + 1 for at in high))
        inner = row_major_strides(hull.shape)
        return hull, 0, tuple(sum(map(mul, move, inner)) for move in moves)
    # An axis of the view runs over several of the array's, so whole rows are needed.
    last = corner(first + sum(map(mul, counts, strides)))
    axis = next(axis for axis in range(len(whole)) if low[axis] != last[axis])
    start = (*low[: axis + 1], *[0] * (len(whole) - axis - 1))
    hull = Box(start, (*(at + 1 for at in last[: axis + 1]), *whole[axis + 1 :]))
    return hull, first - sum(map(mul, start, units)), strides
