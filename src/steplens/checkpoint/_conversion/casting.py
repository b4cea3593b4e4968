"""What `--cast` does to each tensor, and to the files that describe the tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from steplens.checkpoint import _selection
from steplens.checkpoint._checksums import Audit
from steplens.checkpoint._dtypes import dtype_name, is_floating
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._model_config import (
    CONFIG,
    QUANTIZATION_KEY,
    read_config,
    updated,
    values_of,
)
from steplens.checkpoint._quantization import Quantization, ScaledTensor
from steplens.checkpoint._reading import Reader, require_sound
from steplens.checkpoint._source import Source
from steplens.checkpoint._sweep import Batch, Budget, lanes, sweep
from steplens.core.notes import Notes, listed

QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")


@dataclass
class Casts:
    tensors: list[Tensor] = field(default_factory=list)
    """Those to write. A weight whose scale is applied is a `ScaledTensor`; its scale is gone."""
    dtypes: list[str] = field(default_factory=list)
    """What each becomes."""
    general: str | None = None
    """The dtype that was given without a pattern."""
    still_quantized: list[str] = field(default_factory=list)

    @property
    def is_dequantizing(self) -> bool:
        return any(isinstance(tensor, ScaledTensor) for tensor in self.tensors)


def plan_casts(source: Source, tensors: Sequence[Tensor], cast: Any, notes: Notes) -> Casts:
    """`cast` is None, one dtype, or a dtype for each pattern."""
    by_pattern = cast if isinstance(cast, Mapping) else {"": cast}
    rules = {key: dtype_name(dtype) for key, dtype in by_pattern.items() if dtype is not None}
    if not rules:
        return Casts(list(tensors), [tensor.dtype for tensor in tensors])
    if odd := [dtype for dtype in rules.values() if not is_floating(dtype)]:
        raise CheckpointError(f"cannot cast to {odd[0]}; only floating-point types are cast")
    casts = Casts(general=rules.pop("", None))
    quantization = Quantization(source)
    _selection.require_used(rules, [tensor.name for tensor in tensors], source.label)
    castable = {t.name for t in tensors if is_floating(t.dtype) or t.name in quantization.weights}
    for pattern in rules:
        if not any(_selection.matches(name, pattern) for name in castable):
            raise CheckpointError(f"{pattern!r} matches no floating-point tensor; correct --cast")

    planned = []
    applied: set[str] = set()
    for tensor in tensors:
        # A scalar is a step count or a scale.
        general = casts.general if tensor.shape else None
        dtype = _selection.first_match(tensor.name, rules) or general or tensor.dtype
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
    source.require(source.losses(sorted(applied)))
    notes.inform(
        "dequantized",
        "multiplies {n} 8-bit {weight by its scale|weights by their scales}, and leaves out the "
        "scales of those weights and of their inputs",
        len(scales_of(casts.tensors)),
    )
    notes.inform(
        "scales_kept",
        "{n} quantization {scale keeps its|scales keep their} dtype",
        sum(tensor.name in quantization.scales for tensor in casts.tensors),
    )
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


def rewritten_config(source: Source, casts: Casts, notes: Notes) -> bytes | None:
    """The output's `config.json`, or None if the source's holds for it too."""
    if not (casts.general or casts.is_dequantizing):
        return None
    config = read_config(source)
    is_stated = any(values_of(config, QUANTIZATION_KEY))
    if is_stated and casts.is_dequantizing and casts.still_quantized:
        raise CheckpointError(
            f"{listed(map(repr, casts.still_quantized))} would stay quantized while others do not, "
            f"which {QUANTIZATION_KEY} in {CONFIG} would misstate; cast all of them, or none"
        )
    new = updated(config, casts.general, casts.is_dequantizing)
    if new == config:
        return None
    notes.inform("config", f"{CONFIG} is changed to state the dtype and quantization of the output")
    return f"{json.dumps(new, indent=2)}\n".encode()


def scales_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.scale for tensor in tensors if isinstance(tensor, ScaledTensor)]


def require_sound_scales(source: Source, scales: Sequence[Tensor], budget: Budget) -> None:
    """Copying reads a scale in overlapping parts, which add up to no checksum."""
    if not (scales and source.checksums):
        return
    source.locate_all(scales)
    audit = Audit(source.folder)

    def work(reader: Reader, batch: Batch) -> None:
        audit.add(reader.arrays([(scales[index], box) for index, box in batch.slabs])[1])

    if checksums := source.checksums_of(scales):
        every = lanes(scales, (budget.slab_bytes // scale.itemsize for scale in scales))
        sweep(every, budget.threads, partial(Reader, source, budget.slab_bytes), work)
        audit.finish(checksums)
        require_sound(source, audit, scales)
