"""What `--cast` does to each tensor, and to the files that describe the tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from steplens.checkpoint import selection
from steplens.checkpoint._batches import Batch, MemoryBudget, plan_lanes, run_lanes
from steplens.checkpoint._checksums import ChecksumAudit
from steplens.checkpoint._dtypes import dtype_name, is_floating
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._quantization import (
    CONFIG_FILE,
    QUANTIZATION_KEY,
    Quantization,
    ScaledTensor,
    find_values,
    read_config,
)
from steplens.checkpoint._reading import TensorReader, require_checksums
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import Notes, format_list

QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")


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
    is_stated = any(find_values(config, QUANTIZATION_KEY))
    if is_stated and casts.is_dequantizing and casts.still_quantized:
        raise CheckpointError(
            f"{format_list(map(repr, casts.still_quantized))} would stay quantized while others do "
            f"not, which {QUANTIZATION_KEY} in {CONFIG_FILE} would misstate; cast all of them, or "
            "none"
        )
    new = config_after_cast(config, casts.general, casts.is_dequantizing)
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
        all_lanes = plan_lanes(scales, (budget.slab_bytes // scale.itemsize for scale in scales))
        run_lanes(all_lanes, budget.threads, partial(TensorReader, source, budget.slab_bytes), work)
        audit.finish(checksums)
        require_checksums(source, audit, scales)


def config_after_cast(
    config: dict[str, Any], dtype: str | None, is_dequantized: bool
) -> dict[str, Any]:
    """The config of the model after a cast. A multimodal model has one for each part too."""
    result = {}
    for key, value in config.items():
        if key == QUANTIZATION_KEY:
            if not is_dequantized:
                result[key] = value
        elif dtype and key in _DTYPE_KEYS and isinstance(value, str):
            result[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = config_after_cast(value, dtype, is_dequantized)
        else:
            result[key] = value
    return result
