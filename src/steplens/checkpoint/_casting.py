"""What a cast does to each tensor, quantized or not, and to the files that describe them.

A quantized weight means nothing without its scale, and a checkpoint ties the two by name only. An
8-bit float or MXFP4 is widened by applying its scale where the layout is certain. Any other cast of
a quantized weight is refused.
"""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import mod
from typing import Any

import numpy as np

from steplens.checkpoint import _dtypes, selection
from steplens.checkpoint._computed import is_computed
from steplens.checkpoint._dtypes import Array, dtype_name, is_floating, itemsize_of, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Shape
from steplens.checkpoint._quantized import MX_BLOCK, Dequantized, Unpacked, grid_shape, quantize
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
# Rounding these to 16 bits changes which experts a token goes to.
_ROUTING_BIAS = re.compile(r"(?:^|\.)(?:e_score_correction_bias|expert_bias(?:_E)?)$")
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark", "mxfp8")
_USUAL_BLOCK = (128, 128)
_MATRIX = re.compile(r"\.weight$|\.experts\.\w+_proj$")
# Those of a language model's layers. Routers, embeddings, heads and vision towers stay wide.
_PROJECTION = re.compile(
    r"^(?!.*(?:vis(?:ual|ion)|audio))(?:.*\.)?layers\.\d+\.(?:self_attn|mlp|block_sparse_moe)\."
    r"(?:experts\.\d+\.|shared_experts?\.)?(?:\w+_proj|kv_a_proj_with_mqa|w[123])\.weight$"
)
_FUSED = re.compile(
    r"\.(?:(?P<experts>experts\..*)|(?P<qkv>[qkv]_proj)|(?P<gate_up>(?:gate|up)_proj)"
    r"|(?P<latent>q_a_proj|kv_a_proj_with_mqa))"
)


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
            raise CheckpointError(
                f"{name!r} would need a new scale to become {dtype}, as --quantize gives it"
            )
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
        return [value for key in keys for value in _find_values(self.settings, key)]

    @cached_property
    def settings(self) -> list[Any]:
        return list(_find_values(read_config(self.source), _QUANTIZATION_KEY))

    @cached_property
    def _has_scales_elsewhere(self) -> bool:
        """Whether an 8-bit float with no scale of its own may still not be a plain number."""
        catalog = self.source.catalog
        texts = (*self.source.names, *catalog.metadata)
        suspects = (text for text in texts if re.search(r"scale|amax|_extra_state|quant", text))
        is_one_shard = len(catalog.index_files) == 1 and is_numbered(catalog.index_files[0])
        has_suspect = any(not _NOT_A_SCALE.search(text) for text in suspects)
        return bool(self.weights or self.settings or is_one_shard or has_suspect)


def widened(source: CheckpointSource, names: Container[str] | None = None) -> CheckpointSource:
    """The checkpoint with quantized weights as plain ones, and without their scales.

    With `names`, that is only the weights that get one of these in place of their stored name.
    """
    quantization = Quantization(source)
    entries = dict(source.catalog.entries)
    for name in quantization.weights:
        stored = entries[name]
        assert isinstance(stored, Tensor)
        is_packed = stored.dtype in _PACKED_DTYPES
        if names is not None and (name in names or not is_packed):
            continue
        try:
            # bfloat16 holds MXFP4 exactly.
            wide = quantization.for_cast(stored, "bfloat16" if is_packed else "float32")
        except CheckpointError as error:
            # Integers are never cast, so they cannot lose their scale that way.
            if not is_floating(stored.dtype):
                continue
            raise type(error)(f"cannot load {source.label}: {error}") from None
        if names is None or wide.name in names:
            for replaced in (name, *quantization.replaced_by(name)):
                entries.pop(replaced, None)
            entries[wide.name] = wide
    return replace(source, catalog=replace(source.catalog, entries=entries))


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
    config_changes: dict[str, Any] = field(default_factory=dict)
    """What else the output's `config.json` must state."""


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
        if general and _ROUTING_BIAS.search(tensor.name) and itemsize_of(general) < tensor.itemsize:
            message = "{n} routing {bias keeps its|biases keep their} dtype, as in the frameworks"
            notes.info("routing_bias", message, int(not selection.first_match(tensor.name, rules)))
            general = None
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


def plan_quantization(
    source: CheckpointSource, casts: CastPlan, unquantized: selection.Patterns, notes: Notes
) -> CastPlan:
    """Makes a model's projections block-scaled fp8, as in DeepSeek-V3, and keeps the rest."""
    tensors = casts.tensors
    quantization = Quantization(source)
    is_stated = bool(quantization.settings) and not casts.is_dequantizing
    scaled = [t.name for t in tensors if t.name in quantization.weights and not is_computed(t)]
    if is_stated or scaled:
        what = repr(scaled[0]) if scaled else f"by its {CONFIG_FILE}, {source.label}"
        raise CheckpointError(f"{what} is quantized already; add --cast bf16 to quantize it anew")
    patterns = selection.as_list(unquantized)
    selection.require_used(patterns, [tensor.name for tensor in tensors], source.label)
    matrices = [t for t in tensors if len(t.shape) > 1 and _MATRIX.search(t.name)]
    projections = [t for t in matrices if _PROJECTION.search(t.name) and len(t.shape) == 2]
    if not projections:
        raise CheckpointError(
            f"{source.label} has no projections with transformers' names, such as q_proj.weight, "
            "and only those are quantized; add --to hf"
        )
    ragged = [t.name for t in projections if any(map(mod, t.shape, _USUAL_BLOCK)) or not t.nbytes]
    asked = [t.name for t in projections if any(selection.matches(t.name, p) for p in patterns)]
    kept = set(map(_fused_group, ragged + asked))
    chosen = {t.name for t in projections if _fused_group(t.name) not in kept}
    if not chosen:
        raise CheckpointError(
            "nothing is left to quantize, as 128 must divide both sides of a projection; "
            "leave --quantize out"
        )
    result = replace(casts, tensors=[], dtypes=[])
    for tensor, dtype in zip(tensors, casts.dtypes, strict=True):
        if tensor.name in chosen and (tensor.itemsize == 1 or not is_floating(tensor.dtype)):
            raise CheckpointError(f"{tensor.name!r} is {tensor.dtype}; add --cast bf16")
        made = quantize(tensor, _USUAL_BLOCK) if tensor.name in chosen else ()
        result.tensors += made or [tensor]
        result.dtypes += [each.dtype for each in made] or [dtype]
    modules = (_skipped_module(t.name) for t in matrices if t.name not in chosen)
    skipped = list(dict.fromkeys(["lm_head", *modules]))
    stated = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_USUAL_BLOCK),
        # transformers and vLLM each have a name for this.
        "modules_to_not_convert": skipped,
        "ignored_layers": skipped,
    }
    result.config_changes = casts.config_changes | {_QUANTIZATION_KEY: stated}
    message = "{n} {weight becomes|weights become} fp8, with a scale for each block of 128×128"
    notes.info("quantized", message, len(chosen))
    message = f"128 does not divide {format_list(ragged)}, so those and any that a server fuses "
    notes.warn("not_quantized", f"{message}with them stay as they are", len(ragged))
    return result


def _fused_group(name: str) -> str:
    """A key that the weights share which servers join into one, and so must be quantized alike."""
    return _FUSED.sub(lambda found: f".{found.lastgroup}", name)


def _skipped_module(name: str) -> str:
    """The module by which a quantization config leaves a weight out."""
    return re.sub(r"(?<=\.experts)\..*|\.weight$", "", name)


def rewrite_config(source: CheckpointSource, casts: CastPlan, notes: Notes) -> bytes | None:
    """The output's `config.json`, or None if the source's holds for it too."""
    if not (casts.general or casts.is_dequantizing or casts.config_changes):
        return None
    config = read_config(source)
    if casts.config_changes and not config:
        raise CheckpointError(
            f"{source.folder.where(CONFIG_FILE)} is no model's configuration, but must state "
            f"{format_list(casts.config_changes)} for the output; correct it"
        )
    is_stated = any(_find_values(config, _QUANTIZATION_KEY))
    if is_stated and casts.is_dequantizing and casts.still_quantized:
        raise CheckpointError(
            f"{format_list(map(repr, casts.still_quantized))} would stay quantized while others do "
            f"not, which {_QUANTIZATION_KEY} in {CONFIG_FILE} would misstate; cast all of them, or "
            "none"
        )
    new = config_after_cast(config, casts.general, casts.is_dequantizing)
    new |= casts.config_changes
    if isinstance(text := new.get("text_config"), dict):
        text |= {key: value for key, value in casts.config_changes.items() if key in text}
    if new == config:
        return None
    message = f"{CONFIG_FILE} is changed to describe the weights of the output"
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


def config_after_cast(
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
            result[key] = config_after_cast(value, dtype, is_dequantized)
        else:
            result[key] = value
    return result
