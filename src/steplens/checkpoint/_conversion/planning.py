"""From what the user asks for to a plan. Every refusal that needs no tensor's data is made here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from steplens.checkpoint import _selection
from steplens.checkpoint._boxes import Box
from steplens.checkpoint._conversion.casting import QUANTIZATION_FILES, plan_casts, rewritten_config
from steplens.checkpoint._conversion.leftovers import (
    companions,
    note_stated_dtype,
    settle_rank_state,
)
from steplens.checkpoint._conversion.naming import ADAPTER, stem_for
from steplens.checkpoint._dtypes import (
    ORBAX_DTYPES,
    SAFETENSORS_NAMES,
    TORCH_DTYPES,
)
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encoded
from steplens.checkpoint._model import KeyPath, Tensor, Value, as_array
from steplens.checkpoint._model_config import CONFIG
from steplens.checkpoint._rank_state import is_rank_bound
from steplens.checkpoint._selection import Patterns, first_match
from steplens.checkpoint._source import Source
from steplens.checkpoint._streams import Decoder
from steplens.checkpoint._writers import archive
from steplens.checkpoint._writers.blueprint import Balancer, Blueprint, Output, WithFile
from steplens.checkpoint._writers.dcp import Dcp
from steplens.checkpoint._writers.orbax import Orbax
from steplens.checkpoint._writers.safetensors import Safetensors, index_name
from steplens.core.errors import SteplensError, one_of
from steplens.core.notes import Notes, listed
from steplens.core.units import parse_bytes
from steplens.sharding import Layout, Mesh

Format = Literal["dcp", "safetensors", "orbax"]
DEFAULT_FILE_SIZE = "5GB"
_DTYPES: dict[Format, set[str]] = {
    "dcp": TORCH_DTYPES,
    "safetensors": set(SAFETENSORS_NAMES),
    "orbax": ORBAX_DTYPES,
}


@dataclass(frozen=True)
class Wishes:
    """The arguments of `convert` that decide what is written. Patterns match the source's names."""

    ranks: int | None = None
    mesh: Mesh | str | None = None
    layouts: Mapping[str, Layout | str] | None = None
    select: Patterns = None
    drop: Patterns = None
    rename: Mapping[str, str] | None = None
    cast: Any = None
    rank_state: Literal["keep", "drop"] | None = None
    max_file_size: int | str | None = None


@dataclass(frozen=True)
class Plan:
    tensors: list[Tensor]
    """The source's, in the order of the blueprint's."""
    blueprint: Blueprint
    values: dict[str, str]
    """The new name of each."""
    companions: list[str]
    ranks: int
    notes: Notes


def format_for(source: Source, wished: Format | None, is_named_safetensors: bool) -> Format:
    """Without a wish, the output's name decides, and then the source."""
    if wished is not None:
        one_of(wished, _DTYPES)
        return wished
    if is_named_safetensors:
        return "safetensors"
    if own := next((format for format in _DTYPES if format == source.catalogue.format), None):
        return own
    raise CheckpointError(
        f"{source.label} is in the {source.catalogue.format} format, which is only read; "
        f"pass --format {' or '.join(_DTYPES)}"
    )


def plan(source: Source, format: Format, wishes: Wishes, is_one_file: bool) -> Plan:
    notes, mesh = Notes(source.catalogue.notes.templates()), _mesh(source, format, wishes)
    if is_one_file and mesh.size > 1:
        raise CheckpointError("one file cannot be split over ranks; name a folder as the output")
    names = _selection.chosen(source.names, wishes.select, wishes.drop, source.label)
    notes.inform(
        "left_out", "left out {n} {entry|entries}, as asked", len(source.names) - len(names)
    )
    names = settle_rank_state(source, names, mesh.size, wishes.rank_state, notes)
    if not names:
        raise CheckpointError(f"nothing of {source.label} is left to convert; select more")
    source.survey()
    source.require(source.losses(names))
    if not wishes.select:
        source.require_whole()
    entries = list(map(source.entry, names))
    casts = plan_casts(source, [e for e in entries if isinstance(e, Tensor)], wishes.cast, notes)
    tensors = casts.tensors
    dtypes = casts.dtypes
    _require_dtypes(tensors, dtypes, format)
    values = [entry for entry in entries if isinstance(entry, Value)]
    new_names = _selection.renamed(names, wishes.rename)
    paths = {entry.name: _selection.moved(entry.path, new_names[entry.name]) for entry in entries}

    balancer = Balancer()
    outputs = []
    _selection.require_used(wishes.layouts or (), [t.name for t in tensors], source.label)
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        owners = balancer.owners(_holders(tensor, mesh, wishes.layouts or {}), tensor.itemsize)
        outputs.append(Output(paths[tensor.name], tensor.shape, dtype, owners, tensor.is_number))
    kept = _kept_values(source, values, paths, format)
    stem = stem_for(source)
    blueprint: Blueprint
    if format == "dcp":
        blueprint = Dcp(outputs, kept, mesh.size)
    elif format == "orbax":
        blueprint = Orbax(outputs, kept)
    else:
        size = DEFAULT_FILE_SIZE if wishes.max_file_size is None else wishes.max_file_size
        # peft reads an adapter from one file only.
        is_whole = is_one_file or (stem == ADAPTER and wishes.max_file_size is None)
        most = math.inf if is_whole else parse_bytes(size, CheckpointError)
        blueprint = Safetensors(outputs, kept, source.catalogue.metadata, mesh.size, most, stem)
    is_cut_by_size = format == "safetensors" and mesh.size == 1 and not is_one_file
    if wishes.max_file_size is not None and not is_cut_by_size:
        notes.warn(
            "max_file_size",
            "--max-file-size has no effect here, as it only cuts a safetensors folder of one rank; "
            "--ranks makes a folder's files smaller",
        )
    if format != "dcp":
        notes.inform(
            "values_in_metadata",
            "{n} non-tensor {value is|values are} kept in the output's metadata",
            len(values),
        )
    if format == "dcp" and 1 < source.catalogue.ranks != mesh.size > 1:
        notes.inform(
            "global_batch",
            f"a checkpoint holds neither the global batch nor the heads; see that {mesh.size:,} "
            "ranks still divide them",
        )
    if unkept := [key for key in source.catalogue.metadata if key != "format"]:
        message = f"does not keep the source's own metadata: {listed(unkept)}"
        notes.inform("metadata", message, len(unkept) * (format != "safetensors"))
    outdated = [index_name(stem), *(QUANTIZATION_FILES if casts.is_dequantizing else ())]
    beside = companions(source, {*blueprint.file_sizes, *outdated}, is_one_file, notes)
    if CONFIG in beside and (config := rewritten_config(source, casts, notes)):
        beside.remove(CONFIG)
        blueprint = WithFile(blueprint, CONFIG, config)
    cast_to = {dtype for own, dtype in zip(tensors, dtypes, strict=True) if dtype != own.dtype}
    note_stated_dtype(source, beside, cast_to, notes)
    renamed = {value.name: new_names[value.name] for value in values}
    return Plan(tensors, blueprint, renamed, beside, mesh.size, notes)


def _mesh(source: Source, format: Format, wishes: Wishes) -> Mesh:
    meshes = [own.mesh for own in (wishes.layouts or {}).values() if isinstance(own, Layout)]
    if wishes.mesh is not None:
        meshes.insert(0, Mesh(wishes.mesh) if isinstance(wishes.mesh, str) else wishes.mesh)
    if wishes.ranks is not None and wishes.ranks < 1:
        raise CheckpointError(f"{wishes.ranks} is no number of ranks; give 1 or more")
    if not meshes:
        usual = source.catalogue.ranks if format == "dcp" else 1
        return Mesh({"ranks": wishes.ranks or usual})
    if len(counts := {mesh.size for mesh in meshes} | {wishes.ranks or meshes[0].size}) > 1:
        raise CheckpointError(
            f"the ranks, mesh and layouts have {listed(sorted(counts))} devices; make them agree"
        )
    return meshes[0]


def _holders(tensor: Tensor, mesh: Mesh, rules: Mapping[str, Layout | str]) -> dict[Box, list[int]]:
    """By default the first axis is split over all ranks, as FSDP does it."""
    rank = len(tensor.shape)
    rule = first_match(tensor.name, rules)
    if not rank or (rule is None and is_rank_bound(tensor)):
        return {tensor.box: [0]}
    try:
        layout = Layout([mesh.axis_names], mesh) if rule is None else rule
        layout = Layout(layout, mesh) if isinstance(layout, str) else layout
        if layout.partial:
            raise CheckpointError("a checkpoint holds no partial sums; leave `partial` out")
        # Axes that the layout leaves out stay whole.
        spec = [*layout.spec, *[()] * (rank - layout.rank)]
        slices = Layout(spec, layout.mesh, uneven=layout.uneven).slices(tensor.shape)
    except SteplensError as error:
        raise CheckpointError(f"cannot lay out {tensor.name!r}: {error}") from None
    holders = defaultdict(list)
    for position, own in enumerate(slices):
        holders[Box.of(own, tensor.shape)].append(position)
    return holders


def _require_dtypes(tensors: Sequence[Tensor], dtypes: Sequence[str], format: Format) -> None:
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if dtype not in _DTYPES[format]:
            raise CheckpointError(
                f"{format} has no {dtype}, which {tensor.name!r} would be; "
                "use --cast, --drop or another --format"
            )


def _kept_values(
    source: Source, values: Sequence[Value], paths: Mapping[str, KeyPath], format: Format
) -> dict[KeyPath, Any]:
    kept, refused = {}, {}
    for value in values:
        try:
            if format != "dcp":
                kept[paths[value.name]] = encoded(value.load(as_array))
            elif value.archive:
                kept[paths[value.name]] = Decoder(source.folder, value.archive).whole()
            else:
                kept[paths[value.name]] = archive.of_value(value.load(as_array))
        except UnreadableError as error:
            refused[value.name] = error
    if refused:
        name, cause = next(iter(refused.items()))
        others = f" (likewise {listed([*refused][1:])})" if len(refused) > 1 else ""
        raise CheckpointError(
            f"cannot convert {name!r}, as {cause}{others}; pass --drop with each such name"
        )
    return kept
