"""The arithmetic of scaled weights: fp8 and MXFP4 to wide floats, and wide floats to fp8 blocks."""

from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np

from steplens.checkpoint._computed import ReadBox, Recipe
from steplens.checkpoint._dtypes import Array, numpy_dtype
from steplens.checkpoint._errors import DamageError, OverflowingCastError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Shape

FP8 = "float8_e4m3fn"
MX_BLOCK = 32
_FP8_MAX = np.float32(448)
# E2M1 by its four bits, of which the highest is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MAX_ELEMENTS_FOR_SCALES = 1 << 16


def grid_shape(shape: Shape, block: Shape) -> Shape:
    """How many blocks each axis has. The last may be short."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def _blocks_under(box: Box, block: Shape) -> Box:
    start = tuple(at // size for at, size in zip(box.start, block, strict=True))
    return Box(start, grid_shape(box.stop, block))


def _spread(factors: Array, box: Box, block: Shape) -> Array:
    """The factors of the blocks under a box, in a shape that broadcasts to the box's."""
    grid = _blocks_under(box, block)
    factors = factors.reshape(grid.shape)
    for axis in reversed(range(len(block))):
        if 1 < grid.shape[axis] < box.shape[axis]:
            blocks = np.arange(box.start[axis], box.stop[axis]) // block[axis]
            factors = factors.take(blocks - grid.start[axis], axis)
    return factors


@cache
def _byte_values(dtype: str, wide: str) -> Array:
    """What each byte stands for. Looking it up is several times faster than ml_dtypes' cast."""
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)).astype(wide)


@cache
def _nibble_values(wide: str) -> Array:
    """The two values in each byte of packed E2M1. The low four bits come first."""
    values = np.array([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)], wide)
    codes = np.arange(256)
    return np.stack([values[codes & 15], values[codes >> 4]], axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantized(Recipe):
    """An 8-bit float weight times its scale. The inputs are those two.

    The product is float32, as in the libraries that run such weights, unless `dtype` is float64.
    """

    block: Shape
    """For each axis, the elements that share one scale."""

    def settings(self) -> object:
        return self.block

    def compute(self, box: Box, read: ReadBox) -> Array:
        wide = "float64" if self.dtype == "float64" else "float32"
        scale = self.inputs[1]
        stored = read(scale, self._scale_box(box))
        # Bytes are the exponents of E8M0.
        kind = numpy_dtype("float8_e8m0fnu" if scale.dtype == "uint8" else scale.dtype)
        factors = stored.view(kind).astype(wide)
        if not np.isfinite(factors).all():
            raise DamageError(f"{scale.name!r} holds NaN or Inf; copy the checkpoint again")
        values = self._unscaled(box, read, wide)
        with np.errstate(all="ignore", over="raise"):
            try:
                values *= _spread(factors, box, self.block)
            except FloatingPointError:
                raise DamageError(
                    f"{self.name!r} times its scale is beyond float32; copy the checkpoint again"
                ) from None
        return self.rounded(values)

    def _scale_box(self, box: Box) -> Box:
        """The part of the scale, in the scale's own shape, that a part of the weight needs."""
        scale = self.inputs[1]
        if scale.box.size == 1:
            return scale.box
        grid = _blocks_under(box, self.block)
        axes = len(scale.shape)
        return Box(grid.start[:axes], grid.stop[:axes])

    def _unscaled(self, box: Box, read: ReadBox, wide: str) -> Array:
        weight = self.inputs[0]
        return _byte_values(weight.dtype, wide).take(read(weight, box).view(np.uint8))


@dataclass(frozen=True, eq=False, kw_only=True)
class Unpacked(Dequantized):
    """MXFP4: two 4-bit floats in a byte, and a power of two for each 32 of the last axis.

    The stored weight is `[..., columns / 2]`, or `[..., columns / 32, 16]` with an axis of blocks.
    """

    def _unscaled(self, box: Box, read: ReadBox, wide: str) -> Array:
        weight = self.inputs[0]
        last = len(self.shape) - 1
        has_block_axis = len(weight.shape) > len(self.shape)
        step = MX_BLOCK if has_block_axis else 2
        packed = box.with_range(last, box.start[last] // step, -(-box.stop[last] // step))
        if has_block_axis:
            packed = Box((*packed.start, 0), (*packed.stop, MX_BLOCK // 2))
        pairs = _nibble_values(wide).take(read(weight, packed).view(np.uint8), axis=0)
        skipped = box.start[last] % step
        return pairs.reshape(*box.shape[:last], -1)[..., skipped : skipped + box.shape[last]]


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockScales(Recipe):
    """For each block of a weight's last two axes, its largest magnitude over the largest fp8.

    A block of zeros has the scale 1.
    """

    block: Shape
    _rows: dict[Shape, Array] = field(default_factory=dict, repr=False)
    """The rows of scales that quantizing the weight has needed, until they are written too."""

    def settings(self) -> object:
        return self.block

    def compute(self, box: Box, read: ReadBox) -> Array:
        scales = self.of_blocks(box, read)
        for row in product(*map(range, box.start[:-1], box.stop[:-1])):
            self._rows.pop(row, None)
        return scales

    def of_blocks(self, grid: Box, read: ReadBox) -> Array:
        rows = []
        for row in product(*map(range, grid.start[:-1], grid.stop[:-1])):
            if (scales := self._rows.get(row)) is None:
                scales = self._rows[row] = self._row_scales(row, read)
            rows.append(scales[grid.start[-1] : grid.stop[-1]])
        return np.array(rows).reshape(grid.shape)

    def _row_scales(self, row: Shape, read: ReadBox) -> Array:
        (weight,) = self.inputs
        start = (*(at * size for at, size in zip(row, self.block, strict=False)), 0)
        stripe = Box.at(start, (*self.block[:-1], weight.shape[-1])).intersect(weight.box)
        assert stripe is not None
        largest = np.zeros(weight.shape[-1], np.float32)
        for part in stripe.slabs(_MAX_ELEMENTS_FOR_SCALES):
            columns = largest[part.start[-1] : part.stop[-1]]
            magnitudes = np.abs(read(weight, part).astype(np.float32)).reshape(-1, len(columns))
            np.maximum(columns, magnitudes.max(axis=0), out=columns)
        if not np.isfinite(largest).all():
            raise OverflowingCastError(
                f"{weight.name!r} holds NaN or Inf, for which there is no scale; "
                "`steplens checkpoint verify` lists all such weights"
            )
        by_block = np.maximum.reduceat(largest, np.arange(0, len(largest), self.block[-1]))
        scales = np.maximum(by_block / _FP8_MAX, np.finfo(np.float32).tiny)
        return np.where(by_block > 0, scales, np.float32(1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized(Recipe):
    """A weight over its block's scale, as fp8."""

    block_scales: BlockScales

    def settings(self) -> object:
        return self.block_scales.block

    def compute(self, box: Box, read: ReadBox) -> Array:
        block = self.block_scales.block
        factors = self.block_scales.of_blocks(_blocks_under(box, block), read)
        values = read(self.inputs[0], box).astype(np.float32)
        values /= _spread(factors, box, block)
        return np.clip(values, -_FP8_MAX, _FP8_MAX, out=values).astype(numpy_dtype(FP8))


def quantize(weight: Tensor, matrix_block: Shape) -> tuple[Tensor, Tensor]:
    """A weight as fp8, and its `_scale_inv`. Stacked experts get a grid of scales each."""
    block = (*[1] * (len(weight.shape) - 2), *matrix_block)
    scales = BlockScales(
        name=f"{weight.name}_scale_inv",
        shape=grid_shape(weight.shape, block),
        dtype="float32",
        inputs=(weight,),
        block=block,
    )
    values = Quantized(
        name=weight.name, shape=weight.shape, dtype=FP8, inputs=(weight,), block_scales=scales
    )
    *parents, key = weight.path
    return values.tensor(weight.path), scales.tensor((*parents, f"{key}_scale_inv"))
