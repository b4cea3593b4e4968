"""`TensorMap`: how the tensors of one checkpoint become those of another."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from steplens.checkpoint._casting import CONFIG_FILE, read_config, widened
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import StoredEntry, Tensor
from steplens.checkpoint._readers.megatron import read_arguments
from steplens.checkpoint._reading import read_boxes
from steplens.checkpoint.conventions.architecture import Architecture
from steplens.checkpoint.conventions.translation import Translation
from steplens.checkpoint.mapping.links import MapPlan, Shapes
from steplens.checkpoint.mapping.mapped import apply_plan, shapes_of
from steplens.checkpoint.mapping.rules import RuleSet
from steplens.checkpoint.selection import as_list
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import format_list
from steplens.models.hugging_face import ConfigSource

# Weights that are not tied differ everywhere, so this many elements tell.
_SAMPLED_ELEMENTS = 1 << 14


class TensorMap:
    """Renames, splits, joins, interleaves, stacks, transposes, permutes and pads tensors.

    The arguments are the keys of a map's TOML file, which `read` takes: each rule is a mapping
    with `from`, `to`, and optionally `axes` and `sizes`. `for_model` gives the map between two
    frameworks. An optimizer's state follows its weights.
    """

    def __init__(
        self,
        rules: Iterable[Mapping[str, Any]] = (),
        *,
        sizes: Mapping[str, int] | None = None,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
    ) -> None:
        table = {"rules": list(rules), "sizes": sizes or {}, "keep": keep, "drop": drop}
        self._planner: RuleSet | Translation = RuleSet.of(table, "the tensor map")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "TensorMap":
        """The map in a TOML file."""
        return map_of(RuleSet.read(Path(path)))

    @classmethod
    def for_model(
        cls,
        config: ConfigSource,
        to: str,
        *,
        source: str | None = None,
        variant: str | Iterable[str] | None = None,
        vocab: int | None = None,
        weights_only: bool = False,
    ) -> "TensorMap":
        """The map into `hf`, `torchtitan`, `megatron` or `maxtext`, for a Hugging Face config.

        Without `source`, that convention is detected from the names. `variant` chooses among a
        framework's layouts, and `vocab` is the number of rows to pad the embedding to.
        """
        variants = frozenset(as_list(variant))
        model = Architecture.read(config)
        return map_of(Translation(model, to, source, variants, vocab, weights_only))

    def inverse(self) -> "TensorMap":
        """The map back. What this one drops stays lost, and padding comes back as zeros."""
        return map_of(self._planner.inverse())

    def plan(
        self,
        shapes: Mapping[str, Sequence[int] | None],
        wanted: Mapping[str, Sequence[int] | None] | None = None,
    ) -> MapPlan:
        """What the map does to entries of these shapes. A value that is no tensor has None.

        Where a framework has several layouts, that of the `wanted` entries is taken.
        """
        return self._planner.plan(_as_tuples(shapes), _as_tuples(wanted or {}), {})

    def __repr__(self) -> str:
        return f"<TensorMap: {self._planner.label}>"


MapOrPath = TensorMap | str | os.PathLike[str]


def _as_tuples(shapes: Mapping[str, Sequence[int] | None]) -> Shapes:
    return {name: None if shape is None else tuple(shape) for name, shape in shapes.items()}


def map_of(planner: RuleSet | Translation) -> TensorMap:
    made = TensorMap()
    made._planner = planner
    return made


def as_map(given: MapOrPath) -> TensorMap:
    if isinstance(given, TensorMap):
        return given
    if not isinstance(given, str | os.PathLike):
        raise CheckpointError(f"a {type(given).__name__} is no TensorMap, nor the path of one")
    return TensorMap.read(given)


def translation_of(tensor_map: MapOrPath | None) -> Translation | None:
    """The conventions and the model of a map from `for_model`."""
    planner = tensor_map._planner if isinstance(tensor_map, TensorMap) else None
    return planner if isinstance(planner, Translation) else None


def config_beside(sources: Sequence[CheckpointSource]) -> ConfigSource:
    """The config that came with one of these checkpoints, as a path if it is on a disk."""
    for source in sources:
        # verl keeps it in a folder of its own.
        for folder in (source.folder, source.folder.relative("huggingface")):
            if folder.stat(CONFIG_FILE):
                is_local = isinstance(folder.location, Path)
                return (
                    folder.where(CONFIG_FILE)
                    if is_local
                    else read_config(replace(source, folder=folder))
                )
    raise CheckpointError(
        f"{sources[0].label} has no {CONFIG_FILE} to take the model from; pass the Hugging Face "
        "config with --config"
    )


def plan_entries(
    tensor_map: MapOrPath,
    source: CheckpointSource,
    entries: Mapping[str, StoredEntry],
    wanted: Shapes | None = None,
) -> MapPlan:
    """The map's plan for a checkpoint, once what it leaves out is seen to be of no use."""

    def sample(name: str) -> Any:
        tensor = entries[name]
        assert isinstance(tensor, Tensor)
        box = next(tensor.box.slabs(_SAMPLED_ELEMENTS))
        return read_boxes(source, [(tensor, box)])[0].astype(np.float64)

    arguments = read_arguments(source.folder, source.catalog) if translation_of(tensor_map) else {}
    plan = as_map(tensor_map)._planner.plan(shapes_of(entries), _as_tuples(wanted or {}), arguments)
    for name, twin in plan.twins:
        if not np.array_equal(sample(name), sample(twin), equal_nan=True):
            raise CheckpointError(
                f"the config ties {name!r} to {twin!r}, but they differ in {source.label}; check "
                "`tie_word_embeddings`, or leave the first out with --drop"
            )
    if used := [name for name in plan.zeros if sample(name).any()]:
        pattern = "*." + used[0].rpartition(".")[2]
        raise CheckpointError(
            f"the target has no bias in its routing, and {format_list(map(repr, used), 2)} in "
            f"{source.label} is not zero; pass --drop '{pattern}' to let tokens choose their "
            "experts without it"
        )
    return plan


@dataclass(eq=False, repr=False, kw_only=True)
class _MappedSource(CheckpointSource):
    origin: CheckpointSource

    def files(self) -> list[str]:
        return self.origin.files()

    def unnamed_losses(self) -> dict[str, str]:
        return self.origin.unnamed_losses()


def mapped_source(
    source: CheckpointSource, tensor_map: MapOrPath | None, wanted: Shapes | None = None
) -> CheckpointSource:
    """The checkpoint as it would be after the map, with nothing read yet."""
    if tensor_map is None:
        return source
    source.require_entries(source.catalog.lost)
    # No other framework has a place for the scales of quantized weights.
    entries = (widened(source) if translation_of(tensor_map) else source).catalog.entries
    plan = plan_entries(tensor_map, source, entries, wanted)
    catalog = replace(source.catalog, entries=apply_plan(plan, entries))
    return _MappedSource(
        source.folder, catalog, source.label, source.is_folder, source.checksums, origin=source
    )
