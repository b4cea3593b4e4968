"""What a cast does to each tensor, quantized or not, and to the files that describe them.

A quantized weight means nothing without its scale, and a checkpoint ties the two by name only. An
8-bit float or MXFP4 is widened by applying its scale where the layout is certain. Any other cast of
a quantized weight is refused.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from steplens.checkpoint import _dtypes, selection
from steplens.checkpoint._dtypes import Array, dtype_name, is_floating, itemsize_of, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint._quantized import MX_BLOCK, Dequantized, Unpacked, grid_shape
from steplens.checkpoint._readers.safetensors import is_numbered
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import Notes, format_list

CONFIG_FILE = "config.json"
_QUANTIZATION_KEY = "quantization_config"
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MAX_CONFIG_BYTES = 1 << 24
# Both multiply the stored value: `_inv` is the inverse of the factor that quantized it.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_PACKED_DTYPES = ("uint8", "int8", "float4_e2m1fn_x2")
_EXPONENT_DTYPES = ("uint8", "float8_e8m0fnu")
_SCALE_WORD = re.compile(r"scale|zero_?point|zeros$|absmax|quant_(map|state)|qmap|^SCB$|g_idx$")
_ACTIVATION_SCALE = re.compile(r"(input|activation)_scale(_ub)?")
_OTHER_SCALE = re.compile(r"(weight|input|output|activation|prob|[qkv]|kv)_scale\w*")
_PACKED_WEIGHT = re.compile(r"weight|kernel|blocks$|packed|^qvalue$|^W_q$|^codes$|^state\d$")
# Learnt parameters that are called a scale.
_NOT_A_SCALE = re.compile(r"norm|logit|scale_shift|layer_?scale", re.IGNORECASE)
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark", "mxfp8")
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

    def replaced_by(self, weight: str) -> list[str]:
        """The scales that are of no more use once this weight is dequantized."""
        return [*self.weights[weight], *self.activation_scales(weight)]

    def for_cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """What to read so that `tensor` keeps its meaning as `dtype`.

        That is a computed tensor if a scale must be applied, and for MXFP4 it has another shape and
        may have another name. A `CheckpointError` gives the cause, without advice, if the cast
        would lose the meaning.
        """
        name = tensor.name
        if _is_narrow_float(dtype):
            raise CheckpointError(f"{name!r} would need a new scale to become {dtype}")
        if name in self.weights:
            return self._unpacked(tensor, dtype) or self._with_scale(tensor, dtype)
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
        stem = tensor.name.removesuffix("_blocks")
        named_after = [name for name in beside if name.startswith(f"{stem}_")]
        if is_integer and not _PACKED_WEIGHT.search(leaf):
            return under + named_after
        # A module with several weights names each scale after its weight.
        return under + (named_after if named_after and leaf != "weight" else beside)

    def _unpacked(self, tensor: Tensor, dtype: str) -> Tensor | None:
        """The weight as `dtype` if it is MXFP4, under the name that its model gives a plain one."""
        scale, *others = map(self.source.entry, self.weights[tensor.name])
        if others or tensor.dtype not in _PACKED_DTYPES or not isinstance(scale, Tensor):
            return None
        if scale.dtype not in _EXPONENT_DTYPES or len(scale.shape) < 2:
            return None
        shape = (*scale.shape[:-1], scale.shape[-1] * MX_BLOCK)
        *parents, key = tensor.path
        axes = None
        if tensor.shape == (*scale.shape, MX_BLOCK // 2) and str(key).endswith("blocks"):
            # OpenAI's own files have `weight.blocks`. In transformers, `NAME_blocks` is the
            # transpose of `NAME`.
            if str(key).endswith("_blocks"):
                axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            key = str(key).removesuffix("blocks")[:-1]
        elif tensor.shape == (*shape[:-1], shape[-1] // 2) and self._is_said_to_be_fp4(tensor):
            key = str(key).removesuffix("_packed")
        else:
            return None
        path = (*parents, key) if key else tuple(parents)
        block = (*[1] * (len(shape) - 1), MX_BLOCK)
        inputs = (tensor, scale)
        recipe = Unpacked(name=tensor.name, shape=shape, dtype=dtype, inputs=inputs, block=block)
        result = recipe.tensor(path, axes)
        if result.name != tensor.name and result.name in self.source.catalog.entries:
            raise CheckpointError(f"{tensor.name!r} would become {result.name!r}, which exists")
        return result

    def _is_said_to_be_fp4(self, tensor: Tensor) -> bool:
        """Whether bytes hold 4-bit floats. By their shapes alone they could be 4-bit integers."""
        stated = self._config_values("format", "dtype", "expert_dtype", "quant_method")
        stated += _find_values(read_config(self.source), "expert_dtype")
        return "float4" in tensor.dtype or any("fp4" in str(value) for value in stated)

    def _with_scale(self, tensor: Tensor, dtype: str) -> Tensor:
        names = self.weights[tensor.name]
        what = f"{tensor.name!r} is quantized, with {format_list(map(repr, names))}"
        if not (_is_narrow_float(tensor.dtype) and tensor.dtype.startswith("float8")):
            raise CheckpointError(f"{what}, and only 8-bit floats and MXFP4 are dequantized")
        if methods := [m for m in self._config_values("quant_method") if m not in _FP8_METHODS]:
            raise CheckpointError(f"{what}, by the unknown method {methods[0]!r:.40}")
        # DeepSeek's own code calls it `scale`.
        known = [tensor.name + suffix for suffix in _SCALE_SUFFIXES]
        known.append(re.sub(r"(^|\.)weight$", r"\1scale", tensor.name))
        if len(names) > 1 or names[0] not in known:
            raise CheckpointError(f"{what}, and how to apply that is not known")
        scale = self.source.entry(names[0])
        formats = self._config_values("scale_fmt", "quant_method")
        exponents = _EXPONENT_DTYPES if "ue8m0" in formats or "mxfp8" in formats else ()
        if not (
            isinstance(scale, Tensor) and (is_floating(scale.dtype) or scale.dtype in exponents)
        ):
            raise CheckpointError(f"{what}, which is no tensor of floats")
        block = self._block(tensor.shape, scale.shape)
        if block is None:
            raise CheckpointError(
                f"{what}, but neither the shapes {list(tensor.shape)} and {list(scale.shape)} nor "
                "`weight_block_size` in config.json tell which elements share a scale"
            )
        recipe = Dequantized(
            name=tensor.name, shape=tensor.shape, dtype=dtype, inputs=(tensor, scale), block=block
        )
        return recipe.tensor(tensor.path)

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
            if grid_shape(shape, block) == grid:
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
    """The tensors to write. A weight whose scale is applied is a computed one."""
    dtypes: list[str] = field(default_factory=list)
    """The dtype that each of `tensors` becomes."""
    general: str | None = None
    """The dtype that was given without a pattern."""
    still_quantized: list[str] = field(default_factory=list)
    is_dequantizing: bool = False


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
    dequantized = 0
    applied: set[str] = set()
    for tensor in tensors:
        # A scalar is a step count or a scale.
        general = casts.general if tensor.shape else None
        dtype = selection.first_match(tensor.name, rules) or general or tensor.dtype
        if tensor.name not in castable or tensor.name in quantization.scales:
            dtype = tensor.dtype
        read = tensor if dtype == tensor.dtype else _for_cast(quantization, tensor, dtype)
        if read is not tensor:
            applied.update(quantization.replaced_by(tensor.name))
            dequantized += 1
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
    casts.is_dequantizing = dequantized > 0
    notes.info(
        "dequantized",
        "multiplies {n} quantized {weight by its scale|weights by their scales}, and leaves out "
        "the scales of those weights and of their inputs",
        dequantized,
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
