"""The arithmetic of folding a LoRA adapter into a weight. Sums are float64, then float32."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from steplens.checkpoint._computed import ReadBox, Recipe
from steplens.checkpoint._dtypes import Array, all_finite
from steplens.checkpoint._errors import OverflowingCastError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box
from steplens.checkpoint._reading import read_boxes
from steplens.checkpoint.source import CheckpointSource

# Both factors of two modules, between which the weights of experts alternate.
_MAX_HELD = 4
_MAX_ELEMENTS_FOR_NORMS = 1 << 16


class AdapterFile:
    """Reads an adapter's tensors, and keeps the last few."""

    def __init__(self, source: CheckpointSource) -> None:
        # It may be sent to a cluster's workers, and a value holds a way to load itself.
        self._source = replace(source, catalog=replace(source.catalog, entries={}))
        self._held: dict[str, Array] = {}
        self.version = [(name, source.folder.stat(name)) for name in source.files()]

    def part(self, tensor: Tensor, box: Box) -> Array:
        (array,) = read_boxes(self._source, [(tensor, box)])
        if "float" in tensor.dtype and not all_finite(array, tensor.dtype):
            raise OverflowingCastError(
                f"{tensor.name!r} in {self._source.label} holds NaN or Inf; merge an earlier save"
            )
        return array

    def whole(self, tensor: Tensor) -> Array:
        if (array := self._held.get(tensor.name)) is None:
            array = self.part(tensor, tensor.box)
            kept = list(self._held.items())[1 - _MAX_HELD :]
            self._held = dict([*kept, (tensor.name, array)])
        return array


class Update(NamedTuple):
    """`scaling * B @ A`, or the part of it that one stored weight takes."""

    a: Tensor
    b: Tensor
    scaling: float
    is_transposed: bool
    """The weight has its inputs on the first axis of its matrix."""
    experts: int = 1
    """So many experts share the factors: A has their rows in turn, and B interleaves columns."""
    expert: int | None = 0
    """The expert whose weight this is, or None if the weight has all on its first axis."""
    first_row: int = 0
    """Where the weight starts in a matrix that fuses the gate and the up projection."""

    def values(self, file: AdapterFile, box: Box) -> Array:
        a = file.whole(self.a)
        b = file.whole(self.b).reshape(self.b.shape[:2])
        slices = list(map(slice, box.start, box.stop))
        if self.expert is not None:
            return self._of_expert(a, b, self.expert, slices)
        experts = range(box.start[0], box.stop[0])
        return np.stack([self._of_expert(a, b, expert, slices[1:]) for expert in experts])

    def _of_expert(self, a: Array, b: Array, expert: int, slices: list[slice]) -> Array:
        rank = len(a) // self.experts
        right = a[expert * rank : (expert + 1) * rank]
        left = b[:, expert :: self.experts]
        if self.is_transposed:
            left, right = right.T, left.T
        rows = left[self.first_row :][slices[0]].astype(np.float64) * self.scaling
        return np.tensordot(rows, right[(slice(None), *slices[1:])].astype(np.float64), axes=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _AdapterRecipe(Recipe):
    file: AdapterFile

    def rounded(self, values: Array) -> Array:
        # As peft's sums are. ml_dtypes also rounds float32 five times as fast as float64.
        if self.dtype != "float64":
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float32)
            values = narrow if all_finite(narrow, "float32") else values
        return super().rounded(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class Merged(_AdapterRecipe):
    """A weight plus its update. DoRA then gives the weights of each output a learnt length."""

    update: Update
    magnitude: Tensor | None = None
    _factors: list[Array] = field(default_factory=list, repr=False)

    def settings(self) -> object:
        return self.file.version, self.update, self.magnitude

    def compute(self, box: Box, read: ReadBox) -> Array:
        factors = self._dora_factors(self.magnitude, read) if self.magnitude else None
        values = self._sum(box, read)
        if factors is not None:
            axis = int(self.update.is_transposed)
            own = factors[box.start[axis] : box.stop[axis]]
            values *= own.reshape(-1, *[1] * (len(self.shape) - axis - 1))
        return self.rounded(values)

    def _sum(self, box: Box, read: ReadBox) -> Array:
        values = self.update.values(self.file, box)
        values += read(self.inputs[0], box)
        return values

    def _dora_factors(self, magnitude: Tensor, read: ReadBox) -> Array:
        if not self._factors:
            axis = int(self.update.is_transposed)
            others = tuple(other for other in range(len(self.shape)) if other != axis)
            squares = np.zeros(self.shape[axis])
            for part in Box.whole(self.shape).slabs(_MAX_ELEMENTS_FOR_NORMS):
                own = np.square(self._sum(part, read)).sum(axis=others)
                squares[part.start[axis] : part.stop[axis]] += own
            lengths = self.file.part(magnitude, magnitude.box).astype(np.float64).reshape(-1)
            # A row of zeros has no direction, and stays as it is.
            self._factors[:] = [lengths / np.sqrt(np.where(squares == 0, 1, squares))]
        return self._factors[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Shifted(_AdapterRecipe):
    """A layer's bias plus that of its adapter's B, scaled."""

    bias: Tensor
    scaling: float

    def settings(self) -> object:
        return self.file.version, self.bias, self.scaling

    def compute(self, box: Box, read: ReadBox) -> Array:
        values = self.file.part(self.bias, box).astype(np.float64) * self.scaling
        return self.rounded(values + read(self.inputs[0], box))


@dataclass(frozen=True, eq=False, kw_only=True)
class Replaced(_AdapterRecipe):
    """A tensor that the adapter holds whole. It has no inputs."""

    saved: Tensor

    def settings(self) -> object:
        return self.file.version, self.saved

    def compute(self, box: Box, read: ReadBox) -> Array:
        values = self.file.part(self.saved, box)
        return values if self.saved.dtype == self.dtype else self.rounded(values.astype(np.float64))


@dataclass(frozen=True, eq=False, kw_only=True)
class WithRows(_AdapterRecipe):
    """An embedding in which some tokens have the rows that the adapter holds."""

    rows: Tensor
    tokens: tuple[int, ...]

    def settings(self) -> object:
        return self.file.version, self.rows, self.tokens

    def compute(self, box: Box, read: ReadBox) -> Array:
        values = read(self.inputs[0], box).astype(np.float64)
        tokens = np.array(self.tokens)
        inside = (box.start[0] <= tokens) & (tokens < box.stop[0])
        rows = self.file.whole(self.rows)[inside, box.start[1] : box.stop[1]]
        values[tokens[inside] - box.start[0]] = rows
        return self.rounded(values)
