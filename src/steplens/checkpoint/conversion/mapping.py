"""A tensor map in a conversion, and the files that make its output a framework's checkpoint."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from steplens.checkpoint._casting import CONFIG_FILE, CastPlan, Quantization, config_after_cast
from steplens.checkpoint._computed import is_computed
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import NonTensor, StoredEntry, Tensor
from steplens.checkpoint._readers.detect import MEGATRON_ARGUMENTS
from steplens.checkpoint.conventions.megatron import BACKENDS_FILE
from steplens.checkpoint.conventions.names import is_training_state
from steplens.checkpoint.conventions.translation import Translation
from steplens.checkpoint.mapping.links import MapPlan
from steplens.checkpoint.mapping.mapped import apply_plan, shapes_of
from steplens.checkpoint.source import CheckpointSource
from steplens.checkpoint.tensor_map import (
    MapOrPath,
    TensorMap,
    config_beside,
    map_of,
    plan_entries,
    translation_of,
)
from steplens.core.errors import os_reason
from steplens.core.notes import Notes, format_list
from steplens.models.hugging_face import ConfigSource

# They describe the source's layout, so they are not copied into another convention's checkpoint.
FRAMEWORK_FILES = (CONFIG_FILE, BACKENDS_FILE, MEGATRON_ARGUMENTS, "run_config.yaml")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|merges|chat_template"
    r"|generation_config|spiece|tekken)\.(json|model|txt|jinja)|.*\.tiktoken"
)


@dataclass(frozen=True)
class TargetOptions:
    """`--to`, and the options that only it has a use for."""

    to: str | None = None
    config: ConfigSource | None = None
    variant: str | Iterable[str] | None = None
    vocab: int | None = None
    weights_only: bool = False

    def tensor_map(
        self, given: MapOrPath | None, sources: Sequence[CheckpointSource]
    ) -> MapOrPath | None:
        """The map that these options ask for, or else the one that was given."""
        if self.to is None:
            for name, value in vars(self).items():
                if value or (name == "vocab" and value is not None):
                    flag = name.replace("_", "-")
                    raise CheckpointError(f"--{flag} only serves --to; add that, or leave it out")
            return given
        if given is not None:
            raise CheckpointError("--to makes a tensor map of its own; leave out that or --map")
        config = config_beside(sources) if self.config is None else self.config
        return TensorMap.for_model(
            config, self.to, variant=self.variant, vocab=self.vocab, weights_only=self.weights_only
        )


def for_format(tensor_map: MapOrPath | None, format: str) -> MapOrPath | None:
    """A model in safetensors is one to serve, and servers refuse names that they do not know."""
    translation = translation_of(tensor_map)
    if translation and translation.target == "hf" and format == "safetensors":
        return map_of(replace(translation, weights_only=True))
    return tensor_map


def model_names(
    source: CheckpointSource, names: Sequence[str], tensor_map: MapOrPath | None, notes: Notes
) -> list[str]:
    """The names without a trainer's state, if the map has no use for that. It need not be sound."""
    translation = translation_of(tensor_map)
    if not (translation and translation.weights_only):
        return list(names)
    shapes = shapes_of(source.catalog.entries)
    kept = [name for name in names if not is_training_state(name, shapes.get(name, (1,)))]
    advice = "; --format dcp keeps that" if translation.target == "hf" else ""
    message = f"leaves out {{n}} {{entry|entries}} of the optimizer and the trainer{advice}"
    notes.info("training_state", message, len(names) - len(kept))
    return kept


def apply_map(
    tensor_map: MapOrPath,
    source: CheckpointSource,
    casts: CastPlan,
    values: Sequence[NonTensor],
    notes: Notes,
) -> tuple[MapPlan, CastPlan, list[NonTensor]]:
    """The map's plan, the tensors that it makes with their dtypes, and the values."""
    if translation := translation_of(tensor_map):
        # An adapter that was merged may have added tokens, or untied the output layer.
        model = translation.model.changed(casts.config_changes)
        tensor_map = map_of(replace(translation, model=model))
        quantized = Quantization(source).weights
        for tensor in casts.tensors:
            if tensor.name in quantized and not is_computed(tensor):
                raise CheckpointError(
                    f"{tensor.name!r} is quantized, and --to moves plain weights; add --cast bf16"
                )
    listed: list[StoredEntry] = [*casts.tensors, *values]
    entries = {entry.name: entry for entry in listed}
    plan = plan_entries(tensor_map, source, entries)
    if not plan.shapes:
        raise CheckpointError("the tensor map leaves nothing to convert; drop less")
    notes.extend(plan.notes.templates())
    if translation and (advice := translation.convention.advice()):
        notes.info("loading", advice)
    made = apply_plan(plan, entries).values()
    tensors = [entry for entry in made if isinstance(entry, Tensor)]
    pairs = zip(casts.tensors, casts.dtypes, strict=True)
    cast_to = {old.name: new for old, new in pairs if new != old.dtype or new == casts.general}
    dtypes = [_dtype_after_cast(tensor, plan.sources(tensor.name), cast_to) for tensor in tensors]
    values = [entry for entry in made if isinstance(entry, NonTensor)]
    return plan, replace(casts, tensors=tensors, dtypes=dtypes), values


def _dtype_after_cast(tensor: Tensor, sources: Sequence[str], cast_to: Mapping[str, str]) -> str:
    wanted = {cast_to.get(name, tensor.dtype) for name in sources} or {tensor.dtype}
    if len(wanted) > 1:
        raise CheckpointError(
            f"the parts of {tensor.name!r} would be {format_list(sorted(wanted))}; cast "
            f"{format_list(sources)} alike"
        )
    return wanted.pop()


def framework_files(
    translation: Translation, format: str, casts: CastPlan, copied: Sequence[str], notes: Notes
) -> dict[str, bytes]:
    """The config, the tokenizer beside it unless the source has one, and the framework's own."""
    convention = translation.convention
    files = {CONFIG_FILE: f"{json.dumps(_config(translation, casts), indent=2)}\n".encode()}
    if translation.model.path:
        folder = translation.model.path.parent
        try:
            for path in sorted(folder.iterdir()):
                is_wanted = _TOKENIZER_FILE.fullmatch(path.name) and path.name not in copied
                files |= {path.name: path.read_bytes()} if is_wanted and path.is_file() else {}
        except OSError as error:
            raise CheckpointError(f"cannot read {folder}: {os_reason(error)}; check it") from None
    has_tokenizer = any(re.match("tokenizer|vocab|tekken", name) for name in (*files, *copied))
    if translation.target == "hf" and not has_tokenizer:
        message = "the output has no tokenizer; give --config the folder of a model that has it"
        notes.warn("no_tokenizer", message)
    return files | dict(convention.extra_files() if format == convention.format else {})


def _config(translation: Translation, casts: CastPlan) -> dict[str, Any]:
    """The model's config, with the dtype that most of the output's bytes have."""
    nbytes: dict[str, int] = {}
    for tensor, dtype in zip(casts.tensors, casts.dtypes, strict=True):
        if dtype in ("float16", "bfloat16", "float32", "float64"):
            is_weight = not is_training_state(tensor.name, tensor.shape)
            nbytes[dtype] = nbytes.get(dtype, 0) + (tensor.box.size if is_weight else 0)
    usual = max(nbytes, key=nbytes.__getitem__, default=None)
    config = config_after_cast(translation.model.stated_config, usual, is_dequantized=True)
    if usual and not config.get("torch_dtype"):
        config["dtype"] = usual
    return config | casts.config_changes
