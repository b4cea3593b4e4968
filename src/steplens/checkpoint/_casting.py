"""What a cast does to each tensor, quantized or not, and to the files that describe them.

A quantized weight means nothing without its scale, and a checkpoint ties the two by name only. An
8-bit float is widened by applying its scale where the layout is certain. Any other cast of a
quantized weight is refused.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from steplens.checkpoint import _dtypes, _reading, selection
from steplens.checkpoint._checksums import ChecksumAudit
from steplens.checkpoint._dtypes import Array, dtype_name, is_floating, itemsize_of, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Shape
from steplens.checkpoint._readers.safetensors import is_numbered
from steplens.checkpoint._reading import Batch, MemoryBudget, TensorReader
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import Notes, format_list

CONFIG_FILE = "config.json"
_QUANTIZATION_KEY = "quantization_config"
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MAX_CONFIG_BYTES = 1 << 24
# Both multiply the stored value: `_inv` is the inverse of the factor that quantized it.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_SCALE_WORD = re.compile(r"scale|zero_?point|zeros$|absmax|quant_(map|state)|qmap|^SCB$|g_idx$")
_ACTIVATION_SCALE = re.compile(r"(input|activation)_scale(_ub)?")
_OTHER_SCALE = re.compile(r"(weight|input|output|activation|prob|[qkv]|kv)_scale\w*")
_PACKED_WEIGHT = re.compile(r"weight|kernel|blocks$|packed|^qvalue$|^W_q$|^codes$|^state\d$")
# Learnt parameters that are called a scale.
_NOT_A_SCALE = re.compile(r"norm|logit|scale_shift|layer_?scale", re.IGNORECASE)
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark")
_USUAL_BLOCK = (128, 128)


def read_config(source: CheckpointSource) -> dict[str, Any]:
    """The `config.json` beside the weights. Empty if there is none that a library could read."""
    found = source.folder.stat(CONFIG_FILE)
    if found is None or found.size > _MAX_CONFIG_BYTES:
        return {}
    try:
        config = json.loads(source.folder.read(CONFIG_FILE))
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _find_values(document: Any, key: str) -> Iterator[Any]:
    """Each value other than null that the key has, at any depth."""
    pending = [document]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if node.get(key) is not None:
                yield node[key]
            pending += node.values()


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(Tensor):
    """An 8-bit float weight that is read as its stored values times its scale."""

    scale: Tensor
    block: Shape
    """For each axis, the elements that share one scale. The last block may be short."""

    def scale_box(self, box: Box) -> Box:
        """The part of the scale, in the scale's own shape, that a part of the weight needs."""
        if self.scale.box.size == 1:
            return self.scale.box
        grid = self._grid_box(box)
        axes = len(self.scale.shape)
        return Box(grid.start[:axes], grid.stop[:axes])

    def dequantized(self, box: Box, stored: Array, scales: Array, dtype: str) -> Array:
        """The values in `box`, from its stored bytes and those of `scale_box(box)`.

        They are float32, as in the libraries that run such weights, unless `dtype` is float64.
        """
        wide = np.float64 if dtype == "float64" else np.float32
        grid = self._grid_box(box)
        factors = scales.view(numpy_dtype(self.scale.dtype)).astype(wide).reshape(grid.shape)
        if not np.isfinite(factors).all():
            raise DamageError(f"{self.scale.name!r} holds NaN or Inf; copy the checkpoint again")
        for axis in reversed(range(len(self.block))):
            if 1 < grid.shape[axis] < box.shape[axis]:
                blocks = np.arange(box.start[axis], box.stop[axis]) // self.block[axis]
                factors = factors.take(blocks - grid.start[axis], axis)
        values: Array = stored.view(numpy_dtype(self.dtype)).astype(wide)
        with np.errstate(all="ignore", over="raise"):
            try:
                values *= factors
            except FloatingPointError:
                raise DamageError(
                    f"{self.name!r} times its scale is beyond float32; copy the checkpoint again"
                ) from None
        return values

    def _grid_box(self, box: Box) -> Box:
        return Box(
            tuple(at // size for at, size in zip(box.start, self.block, strict=True)),
            tuple(-(-at // size) for at, size in zip(box.stop, self.block, strict=True)),
        )


def _is_narrow_float(dtype: str) -> bool:
    return "float" in dtype and itemsize_of(dtype) == 1


class Quantization:
    """What the names in a checkpoint, and the `config.json` beside it, say of its weights."""

    def __init__(self, source: CheckpointSource) -> None:
        self.source = source
        # The names that sound like scales, by what stands before their last dot.
        self._by_module: dict[str, list[str]] = defaultdict(list)
        for name in source.names:
            module, _, leaf = name.rpartition(".")
            if _SCALE_WORD.search(leaf):
                self._by_module[module].append(name)

    @cached_property
    def weights(self) -> dict[str, list[str]]:
        """The name of each quantized weight, with the names of its scales and zero points."""
        tensors = (e for e in self.source.catalog.entries.values() if isinstance(e, Tensor))
        found = {tensor.name: self._scales_of(tensor) for tensor in tensors}
        scales = {name for names in found.values() for name in names}
        return {name: names for name, names in found.items() if names and name not in scales}

    @cached_property
    def scales(self) -> set[str]:
        """The scales of weights, activations and the KV cache, which no cast may round."""
        named = (name for names in self._by_module.values() for name in names)
        others = {name for name in named if _OTHER_SCALE.fullmatch(name.rpartition(".")[2])}
        return others.union(*self.weights.values())

    def activation_scales(self, weight: str) -> list[str]:
        """The activation scales that only this weight's quantized product uses."""
        names = self._by_module.get(weight.rpartition(".")[0], ())
        return [name for name in names if _ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2])]

    def for_cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """What to read so that `tensor` keeps its meaning as `dtype`.

        That is a `ScaledTensor` if a scale must be applied. A `CheckpointError` gives the cause,
        without advice, if the cast would lose the meaning.
        """
        name = tensor.name
        if _is_narrow_float(dtype):
            raise CheckpointError(f"{name!r} would need a new scale to become {dtype}")
        if name in self.weights:
            return self._with_scale(tensor)
        if _is_narrow_float(tensor.dtype) and self._has_scales_elsewhere:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, and its scale cannot be found")
        return tensor

    def _scales_of(self, tensor: Tensor) -> list[str]:
        module, _, leaf = tensor.name.rpartition(".")
        # bitsandbytes keeps them under the weight, which may be packed into any dtype.
        under = self._by_module.get(tensor.name, [])
        is_integer = "int" in tensor.dtype
        if not tensor.shape or _SCALE_WORD.search(leaf):
            return []
        if not (is_integer or _is_narrow_float(tensor.dtype)):
            return under if f"{tensor.name}.absmax" in under else []
        beside = self._by_module.get(module, [])
        if len(beside) > 1:
            activations = self.activation_scales(tensor.name)
            beside = [name for name in beside if name not in activations]
        named_after = [name for name in beside if name.startswith(f"{tensor.name}_")]
        if is_integer and not _PACKED_WEIGHT.search(leaf):
            return under + named_after
        # A module with several weights names each scale after its weight.
        return under + (named_after if named_after and leaf != "weight" else beside)

    def _with_scale(self, tensor: Tensor) -> ScaledTensor:
        names = self.weights[tensor.name]
        what = f"{tensor.name!r} is quantized, with {format_list(map(repr, names))}"
        if not (_is_narrow_float(tensor.dtype) and tensor.dtype.startswith("float8")):
            raise CheckpointError(f"{what}, and only 8-bit floats are dequantized")
        if methods := [m for m in self._config_values("quant_method") if m not in _FP8_METHODS]:
            raise CheckpointError(f"{what}, by the unknown method {methods[0]!r:.40}")
        if len(names) > 1 or names[0].removeprefix(tensor.name) not in _SCALE_SUFFIXES:
            raise CheckpointError(f"{what}, and how to apply that is not known")
        scale = self.source.entry(names[0])
        if not (isinstance(scale, Tensor) and is_floating(scale.dtype)):
            raise CheckpointError(f"{what}, which is no tensor of floats")
        block = self._block(tensor.shape, scale.shape)
        if block is None:
            raise CheckpointError(
                f"{what}, but neither the shapes {list(tensor.shape)} and {list(scale.shape)} nor "
                "`weight_block_size` in config.json tell which elements share a scale"
            )
        attributes = {each.name: getattr(tensor, each.name) for each in fields(Tensor)}
        return ScaledTensor(**attributes, scale=scale, block=block)

    def _block(self, shape: Shape, grid: Shape) -> Shape | None:
        """The shape of the block that shares one scale, or None if the shapes leave it open."""
        if 0 in shape:
            return None
        if all(count == 1 for count in grid):
            return shape
        if len(shape) == 2 and grid == shape[:1]:
            return (1, shape[1])
        if len(grid) != len(shape):
            return None
        even = tuple(size // max(count, 1) or 1 for size, count in zip(shape, grid, strict=True))
        is_broadcast = all(count in (1, size) for size, count in zip(shape, grid, strict=True))
        if is_broadcast:
            return even
        blocks = list(self._config_blocks())
        if not blocks:
            blocks = [_USUAL_BLOCK]
            if all(size.bit_count() == 1 for size in even):
                blocks.append(even[-2:])
        for matrix_block in blocks:
            # Stacked experts have a grid each.
            block = (*[1] * len(shape), *matrix_block)[-len(shape) :]
            if tuple(-(-size // step) for size, step in zip(shape, block, strict=True)) == grid:
                return block
        return None

    def _config_blocks(self) -> Iterator[Shape]:
        for value in self._config_values("weight_block_size", "block_structure"):
            if isinstance(value, list) and all(type(n) is int and n > 0 for n in value):
                yield tuple(value)
            else:
                raise CheckpointError(f"config.json has the block size {value!r:.40}")

    def _config_values(self, *keys: str) -> list[Any]:
        return [value for key in keys for value in _find_values(self._settings, key)]

    @cached_property
    def _settings(self) -> list[Any]:
        return list(_find_values(read_config(self.source), _QUANTIZATION_KEY))

    @cached_property
    def _has_scales_elsewhere(self) -> bool:
        """Whether an 8-bit float with no scale of its own may still not be a plain number."""
        catalog = self.source.catalog
        texts = (*self.source.names, *catalog.metadata)
        suspects = (text for text in texts if re.search(r"scale|amax|_extra_state|quant", text))
        is_one_shard = len(catalog.index_files) == 1 and is_numbered(catalog.index_files[0])
        has_suspect = any(not _NOT_A_SCALE.search(text) for text in suspects)
        return bool(self.weights or self._settings or is_one_shard or has_suspect)


@dataclass
class CastPlan:
    tensors: list[Tensor] = field(default_factory=list)
    """The tensors to write. A weight whose scale is applied is a `ScaledTensor`."""
    dtypes: list[str] = field(default_factory=list)
    """The dtype that each of `tensors` becomes."""
    general: str | None = None
    """The dtype that was given without a pattern."""
    still_quantized: list[str] = field(default_factory=list)

    @property
    def is_dequantizing(self) -> bool:
        return any(isinstance(tensor, ScaledTensor) for tensor in self.tensors)


def plan_casts(
    source: CheckpointSource, tensors: Sequence[Tensor], cast: Any, notes: Notes
) -> CastPlan:
    """Chooses each tensor's dtype. `cast` is None, one dtype, or a dtype for each pattern."""
    by_pattern = cast if isinstance(cast, Mapping) else {"": cast}
    rules = {key: dtype_name(dtype) for key, dtype in by_pattern.items() if dtype is not None}
    if not rules:
        return CastPlan(list(tensors), [tensor.dtype for tensor in tensors])
    if non_floats := [dtype for dtype in rules.values() if not is_floating(dtype)]:
        raise CheckpointError(f"cannot cast to {non_floats[0]}; only floating-point types are cast")
    casts = CastPlan(general=rules.pop("", None))
    quantization = Quantization(source)
    selection.require_used(rules, [tensor.name for tensor in tensors], source.label)
    castable = {t.name for t in tensors if is_floating(t.dtype) or t.name in quantization.weights}
    for pattern in rules:
        if not any(selection.matches(name, pattern) for name in castable):
            raise CheckpointError(f"{pattern!r} matches no floating-point tensor; correct --cast")

    planned = []
    applied: set[str] = set()
    for tensor in tensors:
        # A scalar is a step count or a scale.
        general = casts.general if tensor.shape else None
        dtype = selection.first_match(tensor.name, rules) or general or tensor.dtype
        if tensor.name not in castable or tensor.name in quantization.scales:
            dtype = tensor.dtype
        read = tensor if dtype == tensor.dtype else _for_cast(quantization, tensor, dtype)
        if isinstance(read, ScaledTensor):
            applied.update([read.scale.name, *quantization.activation_scales(read.name)])
        elif read.name in quantization.weights:
            casts.still_quantized.append(read.name)
        planned.append((read, dtype))
    for name in casts.still_quantized:
        applied.difference_update(quantization.activation_scales(name))
    for tensor, dtype in planned:
        if tensor.name not in applied:
            casts.tensors.append(tensor)
            casts.dtypes.append(dtype)
    source.require_entries(sorted(applied))
    notes.info(
        "dequantized",
        "multiplies {n} 8-bit {weight by its scale|weights by their scales}, and leaves out the "
        "scales of those weights and of their inputs",
        len(scales_of(casts.tensors)),
    )
    kept = sum(tensor.name in quantization.scales for tensor in casts.tensors)
    notes.info("scales_kept", "{n} quantization {scale keeps its|scales keep their} dtype", kept)
    return casts


def _for_cast(quantization: Quantization, tensor: Tensor, dtype: str) -> Tensor:
    try:
        return quantization.for_cast(tensor, dtype)
    except DamageError:
        raise
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot cast to {dtype}: {error}; do that with the library that runs the model, or "
            "cast only other tensors with --cast PATTERN=DTYPE"
        ) from None


def rewrite_config(source: CheckpointSource, casts: CastPlan, notes: Notes) -> bytes | None:
    """The output's `config.json`, or None if the source's holds for it too."""
    if not (casts.general or casts.is_dequantizing):
        return None
    config = read_config(source)
    is_stated = any(_find_values(config, _QUANTIZATION_KEY))
    if is_stated and casts.is_dequantizing and casts.still_quantized:
        raise CheckpointError(
            f"{format_list(map(repr, casts.still_quantized))} would stay quantized while others do "
            f"not, which {_QUANTIZATION_KEY} in {CONFIG_FILE} would misstate; cast all of them, or "
            "none"
        )
    new = _config_after_cast(config, casts.general, casts.is_dequantizing)
    if new == config:
        return None
    message = f"{CONFIG_FILE} is changed to state the dtype and quantization of the output"
    notes.info("config", message)
    return f"{json.dumps(new, indent=2)}\n".encode()


def scales_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.scale for tensor in tensors if isinstance(tensor, ScaledTensor)]


def check_scales(source: CheckpointSource, scales: Sequence[Tensor], budget: MemoryBudget) -> None:
    """Checks the scales' checksums, which the overlapping reads of copying cannot do."""
    if not (scales and source.checksums):
        return
    source.resolve_tensors(scales)
    audit = ChecksumAudit(source.folder)

    def work(reader: TensorReader, batch: Batch) -> None:
        audit.add(reader.arrays([(scales[index], box) for index, box in batch.slabs])[1])

    if checksums := source.checksums_of(scales):
        all_lanes = _reading.plan_lanes(
            scales, (budget.slab_bytes // scale.itemsize for scale in scales)
        )
        _reading.run_lanes(
            all_lanes, budget.threads, partial(TensorReader, source, budget.slab_bytes), work
        )
        audit.finish(checksums)
        _reading.require_checksums(source, audit, scales)


def checked_cast(array: Array, dtype: str, name: str, source: CheckpointSource) -> Array:
    """Casts an array, and refuses if that changes a value by more than rounding."""
    if array.dtype == numpy_dtype(dtype):
        return array
    with np.errstate(all="ignore"):
        wide = array if array.itemsize > 2 else array.astype(np.float32)
        result = wide.astype(numpy_dtype(dtype))
        if _dtypes.is_inexact(dtype):
            is_lost = _dtypes.overflowed(wide, result, dtype)
        else:
            is_lost = not (np.abs(result.astype(np.float64) - wide) < 1).all()
    if is_lost:
        raise CheckpointError(
            f"{name!r} in {source.label} has values that {dtype} cannot hold; give it a wider "
            "type in the state"
        )
    return result


def _config_after_cast(
    config: dict[str, Any], dtype: str | None, is_dequantized: bool
) -> dict[str, Any]:
    """The config of the model after a cast. A multimodal model has one for each part too."""
    result = {}
    for key, value in config.items():
        if key == _QUANTIZATION_KEY:
            if not is_dequantized:
                result[key] = value
        elif dtype and key in _DTYPE_KEYS and isinstance(value, str):
            result[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = _config_after_cast(value, dtype, is_dequantized)
        else:
            result[key] = value
    return result
