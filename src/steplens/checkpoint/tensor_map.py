"""`TensorMap`: how the tensors of one checkpoint become those of another."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint.mapping.links import MapPlan
from steplens.checkpoint.mapping.mapped import apply_plan, shapes_of
from steplens.checkpoint.mapping.rules import RuleSet, Shapes
from steplens.checkpoint.source import CheckpointSource


class _Planner(Protocol):
    @property
    def label(self) -> str: ...

    def plan(self, shapes: Shapes, wanted: Shapes | None = None) -> MapPlan: ...

    def inverse(self) -> "_Planner": ...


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
        self._planner: _Planner = RuleSet.of(table, "the tensor map")

    @classmethod
    def _of(cls, planner: _Planner) -> "TensorMap":
        made = cls()
        made._planner = planner
        return made

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "TensorMap":
        """The map in a TOML file."""
        return cls._of(RuleSet.read(Path(path)))

    def inverse(self) -> "TensorMap":
        """The map back. What this one drops stays lost, and padding comes back as zeros."""
        return self._of(self._planner.inverse())

    def plan(
        self,
        shapes: Mapping[str, Sequence[int] | None],
        wanted: Mapping[str, Sequence[int] | None] | None = None,
    ) -> MapPlan:
        """What the map does to entries of these shapes. A value that is no tensor has None.

        Where a framework has several layouts, that of the `wanted` entries is taken.
        """
        return self._planner.plan(_as_tuples(shapes), wanted and _as_tuples(wanted))

    def __repr__(self) -> str:
        return f"<TensorMap: {self._planner.label}>"


MapOrPath = TensorMap | str | os.PathLike[str]


def _as_tuples(shapes: Mapping[str, Sequence[int] | None]) -> Shapes:
    return {name: None if shape is None else tuple(shape) for name, shape in shapes.items()}


def as_map(given: MapOrPath) -> TensorMap:
    if isinstance(given, TensorMap):
        return given
    if not isinstance(given, str | os.PathLike):
        raise CheckpointError(f"a {type(given).__name__} is no TensorMap, nor the path of one")
    return TensorMap.read(given)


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
    entries = source.catalog.entries
    plan = as_map(tensor_map).plan(shapes_of(entries), wanted)
    catalog = replace(source.catalog, entries=apply_plan(plan, entries))
    return _MappedSource(
        source.folder, catalog, source.label, source.is_folder, source.checksums, origin=source
    )
