"""From what the user asks for to a plan. Every refusal that needs no tensor's data is made here."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from steplens.checkpoint import _casting, selection
from steplens.checkpoint._adapters import ADAPTER_CONFIG, Adapter, merge_adapter
from steplens.checkpoint._casting import CONFIG_FILE, QUANTIZATION_FILES, read_config
from steplens.checkpoint._dtypes import ORBAX_DTYPES, SAFETENSORS_NAMES, TORCH_DTYPES
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._model import KeyPath, NonTensor, Tensor, is_per_rank, rank_family
from steplens.checkpoint._pieces import Box
from steplens.checkpoint._readers.detect import MEGATRON_ARGUMENTS
from steplens.checkpoint._storage import PathOrUrl, SpanDecoder
from steplens.checkpoint._writers.base import Balancer, FileLayout, OutputTensor
from steplens.checkpoint._writers.dcp import DcpLayout, value_archive
from steplens.checkpoint._writers.orbax import OrbaxLayout
from steplens.checkpoint._writers.safetensors import SafetensorsLayout, index_name
from steplens.checkpoint.conventions.renaming import require_same_layout
from steplens.checkpoint.conversion import mapping
from steplens.checkpoint.mapping.links import MapPlan
from steplens.checkpoint.mapping.mapped import regions_of
from steplens.checkpoint.selection import Patterns, first_match
from steplens.checkpoint.source import COMPANION_ENDINGS, CheckpointSource
from steplens.checkpoint.tensor_map import MapOrPath, translation_of
from steplens.core.errors import SteplensError, require_choice
from steplens.core.notes import Notes, format_list
from steplens.core.units import parse_bytes, plural
from steplens.sharding import Layout, Mesh

Format = Literal["dcp", "safetensors", "orbax"]
_Holders = dict[Box, list[int]]

_ADAPTER = "adapter_model"
_DIFFUSERS = "diffusion_pytorch_model"
# Of transformers, peft, diffusers, Mistral's own format and OpenCLIP.
_STEMS = (
    *("model", _ADAPTER, _DIFFUSERS, "pytorch_lora_weights", "learned_embeds"),
    *("consolidated", "open_clip_model"),
)
_RENAMED = {"pytorch_model": "model", "open_clip_pytorch_model": "open_clip_model"}
_WEIGHTS_FILE = re.compile(
    r"(?P<stem>\w+)(?P<variant>\.\w+)??(-\d{5}-of-\d{5})?(?P<late_variant>\.\w+)??"
    r"\.(safetensors|bin)(\.index(?P<index_variant>\.\w+)?\.json)?"
)
_MAX_LISTED = 16
DEFAULT_FILE_SIZE = "5GB"
_DTYPES: dict[Format, set[str]] = {
    "dcp": TORCH_DTYPES,
    "safetensors": set(SAFETENSORS_NAMES),
    "orbax": ORBAX_DTYPES,
}


def _file_stem(source: CheckpointSource) -> str:
    """The name before `.safetensors`, such as `model.fp16`. Libraries find weights by it."""
    found = _WEIGHTS_FILE.fullmatch(next(iter(source.catalog.index_files), ""))
    if found and (stem := _RENAMED.get(found["stem"], found["stem"])) in _STEMS:
        return stem + (found["variant"] or found["late_variant"] or found["index_variant"] or "")
    # A format with names of its own still has the library's configuration beside it.
    others = source.other_files()
    if CONFIG_FILE in others:
        return _DIFFUSERS if "_diffusers_version" in read_config(source) else "model"
    return _ADAPTER if ADAPTER_CONFIG in others else "model"


def _apply_rank_state(
    source: CheckpointSource, names: Sequence[str], ranks: int, choice: str | None, notes: Notes
) -> list[str]:
    """The names to convert. On a new rank count, `choice` must keep or drop per-rank state."""
    entries = source.catalog.entries
    local = [name for name in names if name in entries and is_per_rank(entries[name])]
    if choice is not None and require_choice(choice, ("keep", "drop")) == "drop":
        message = (
            f"left out the state of single ranks, so do not ask to load it: {format_list(local)}"
        )
        notes.info("rank_state", message, len(local))
        dropped = set(local)
        return [name for name in names if name not in dropped]
    members = Counter(family[0] for name in local if (family := rank_family(name)))

    def ranks_of(name: str) -> int:
        family = rank_family(name)
        return members[family[0]] if family else source.catalog.ranks

    # With the same number of ranks as before, nothing gets worse.
    is_same = ranks == source.catalog.ranks
    stranded = [name for name in local if not is_same and ranks != ranks_of(name)]
    if stranded and choice is None:
        families = dict.fromkeys((rank_family(name) or [name])[0] for name in stranded)
        shown = format_list(stranded if len(stranded) <= _MAX_LISTED else families, _MAX_LISTED)
        raise CheckpointError(
            f"state for {plural(ranks_of(stranded[0]), 'rank')} cannot move to {ranks}: "
            f"{shown}; pass --rank-state keep to copy it unchanged, or drop"
        )
    message = f"state of single ranks is copied as it is, not made anew for {ranks}"
    notes.warn("rank_state", f"{message}: {format_list(stranded)}", len(stranded))
    return list(names)


def _companion_files(
    source: CheckpointSource, written: set[str], is_one_file: bool
) -> tuple[list[str], list[str]]:
    """The files beside the source's data that are copied to the output, and the others."""
    others = source.other_files()
    taken = {name.partition("/")[0] for name in written}
    needed = [MEGATRON_ARGUMENTS] if ".metadata" in taken else []
    copied = [
        name
        for name in others
        if (name.endswith(COMPANION_ENDINGS) or name in needed)
        and not (is_one_file or name in taken or name.endswith(".index.json"))
        and source.folder.stat(name)
    ]
    return copied, [name for name in others if name not in copied]


def _note_stale_dtype(
    source: CheckpointSource, copied: Collection[str], cast_to: Collection[str], notes: Notes
) -> None:
    """Warns if a copied config states the old dtype, which transformers would load as."""
    if cast_to and CONFIG_FILE in copied:
        text = source.folder.read(CONFIG_FILE).decode(errors="replace")
        stated = set(re.findall(r'"(?:torch_)?dtype"\s*:\s*"(\w+)"', text))
        if stale := sorted(stated.difference(cast_to)):
            notes.warn(
                "config_dtype",
                f"{CONFIG_FILE} is copied unchanged and still says {format_list(stale)}, which "
                f"transformers would cast back to; set its dtype to {' or '.join(sorted(cast_to))}",
            )


@dataclass(frozen=True)
class ConvertOptions:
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
    tensor_map: MapOrPath | None = None
    merge_adapter: PathOrUrl | None = None
    quantize: Literal["fp8"] | None = None
    unquantized: Patterns = None


@dataclass(frozen=True)
class ConversionPlan:
    """What a conversion will write."""

    tensors: list[Tensor]
    """The source's tensors, in the order of those of `file_layout`."""
    file_layout: FileLayout
    values: dict[str, str]
    """The new name of each non-tensor, by its old one."""
    companions: list[str]
    rewritten: dict[str, bytes]
    """The new contents of companion files that are not copied as they are."""
    ranks: int
    notes: Notes
    map_plan: MapPlan
    """Empty without a tensor map."""


def choose_format(
    source: CheckpointSource,
    requested: Format | None,
    is_named_safetensors: bool,
    tensor_map: MapOrPath | None,
) -> Format:
    """The output's format: the one requested, that of its name, its framework's or the source's."""
    if requested is not None:
        require_choice(requested, _DTYPES)
        return requested
    if is_named_safetensors:
        return "safetensors"
    translation = translation_of(tensor_map)
    usual = translation.convention.format if translation else source.catalog.format
    if same := next((format for format in _DTYPES if format == usual), None):
        return same
    raise CheckpointError(
        f"{source.label} is in the {source.catalog.format} format, which is only read; "
        f"pass --format {' or '.join(_DTYPES)}"
    )


def plan_conversion(
    source: CheckpointSource, format: Format, options: ConvertOptions, is_one_file: bool
) -> ConversionPlan:
    notes = Notes(source.catalog.notes.templates())
    mesh = _target_mesh(source, format, options)
    if is_one_file and mesh.size > 1:
        raise CheckpointError("one file cannot be split over ranks; name a folder as the output")
    names = selection.select_names(source.names, options.select, options.drop, source.label)
    notes.info("left_out", "left out {n} {entry|entries}, as asked", len(source.names) - len(names))
    names = mapping.model_names(source, names, options.tensor_map, notes)
    names = _apply_rank_state(source, names, mesh.size, options.rank_state, notes)
    if not names:
        raise CheckpointError(f"nothing of {source.label} is left to convert; select more")
    source.stat_files()
    source.require_entries(names)
    if not options.select:
        source.require_whole()
    entries = list(map(source.entry, names))
    casts = _casting.plan_casts(
        source, [e for e in entries if isinstance(e, Tensor)], options.cast, notes
    )
    values = [entry for entry in entries if isinstance(entry, NonTensor)]
    translation = translation_of(options.tensor_map)
    config = translation.model.stated_config if translation else None
    adapter = None if options.merge_adapter is None else Adapter.open(options.merge_adapter, source)
    # An adapter has transformers' names, which may be those on either side of the map.
    if adapter and (options.tensor_map is None or adapter.fits(casts.tensors)):
        casts = merge_adapter(source, adapter, casts, notes, config)
        adapter = None
    map_plan = MapPlan()
    if options.tensor_map is not None:
        map_plan, casts, values = mapping.apply_map(
            options.tensor_map, source, casts, values, notes
        )
        entries = [*values]
    if adapter:
        casts = merge_adapter(source, adapter, casts, notes, config)
    if options.quantize is not None:
        require_choice(options.quantize, ("fp8",))
        casts = _casting.plan_quantization(source, casts, options.unquantized, notes)
    elif options.unquantized:
        raise CheckpointError("--unquantized only narrows --quantize; add that, or leave it out")
    tensors = casts.tensors
    dtypes = casts.dtypes
    _require_dtypes(tensors, dtypes, format)
    # Unpacking a weight gives it a new name.
    named = {entry.name: entry for entry in [*entries, *tensors]}
    new_names = selection.rename_all(list(named), options.rename)
    require_same_layout(new_names, source.names)
    paths = {name: selection.renamed_path(e.path, new_names[name]) for name, e in named.items()}

    balancer = Balancer()
    outputs = []
    known: dict[Hashable, _Holders] = {}
    selection.require_used(options.layouts or (), [t.name for t in tensors], source.label)
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        holders = _holders(tensor, mesh, options.layouts or {}, known)
        if format == "orbax" and list(holders) == [tensor.box]:
            holders = {region: [0] for region in regions_of(tensor)}
        owners = balancer.owners(holders, tensor.itemsize)
        outputs.append(
            OutputTensor(paths[tensor.name], tensor.shape, dtype, owners, tensor.is_number)
        )
    kept = _serialize_values(source, values, paths, format)
    stem = "model" if translation else _file_stem(source)
    file_layout: FileLayout
    if format == "dcp":
        file_layout = DcpLayout(outputs, kept, mesh.size)
    elif format == "orbax":
        file_layout = OrbaxLayout(outputs, kept)
    else:
        size = DEFAULT_FILE_SIZE if options.max_file_size is None else options.max_file_size
        # peft reads an adapter from one file only.
        is_whole = is_one_file or (stem == _ADAPTER and options.max_file_size is None)
        max_bytes = math.inf if is_whole else parse_bytes(size, CheckpointError)
        metadata = source.catalog.metadata
        file_layout = SafetensorsLayout(outputs, kept, metadata, mesh.size, max_bytes, stem)
    is_cut_by_size = format == "safetensors" and mesh.size == 1 and not is_one_file
    if options.max_file_size is not None and not is_cut_by_size:
        notes.warn(
            "max_file_size",
            "--max-file-size has no effect here, as it only cuts a safetensors folder of one rank; "
            "--ranks makes a folder's files smaller",
        )
    if format != "dcp":
        message = "{n} non-tensor {value is|values are} kept in the output's metadata"
        notes.info("values_in_metadata", message, len(values))
    if format == "dcp" and 1 < source.catalog.ranks != mesh.size > 1:
        notes.info(
            "global_batch",
            f"a checkpoint holds neither the global batch nor the heads; see that {mesh.size:,} "
            "ranks still divide them",
        )
    if dropped := [key for key in source.catalog.metadata if key != "format"]:
        message = f"does not keep the source's own metadata: {format_list(dropped)}"
        notes.info("metadata", message, 0 if format == "safetensors" else len(dropped))
    outdated = [index_name(stem), *(QUANTIZATION_FILES if casts.is_dequantizing else ())]
    # transformers would apply an adapter that it finds in the folder once more.
    outdated += [] if options.merge_adapter is None else [ADAPTER_CONFIG]
    outdated += mapping.FRAMEWORK_FILES if translation else []
    copied, left = _companion_files(source, {*file_layout.file_sizes, *outdated}, is_one_file)
    rewritten = {}
    if translation and not is_one_file:
        rewritten = mapping.framework_files(translation, format, casts, copied, notes)
    beside = [*rewritten, *copied]
    verb = "writes" if rewritten else "copies"
    notes.info("companions", f"also {verb} {format_list(beside)}", len(beside))
    left = [name for name in left if name not in rewritten]
    notes.info("not_copied", f"does not copy {format_list(left)}", len(left))
    if CONFIG_FILE in copied and (text := _casting.rewrite_config(source, casts, notes)):
        copied.remove(CONFIG_FILE)
        rewritten[CONFIG_FILE] = text
    if CONFIG_FILE not in (*copied, *rewritten):
        message = f"the output has no {CONFIG_FILE}; the one that it is used with must state "
        changes = casts.config_changes
        notes.warn("config", message + format_list(changes), int(bool(changes)))
    cast_to = {dtype for old, dtype in zip(tensors, dtypes, strict=True) if dtype != old.dtype}
    _note_stale_dtype(source, copied, cast_to, notes)
    renamed = {value.name: new_names[value.name] for value in values}
    return ConversionPlan(
        tensors, file_layout, renamed, copied, rewritten, mesh.size, notes, map_plan
    )


def _target_mesh(source: CheckpointSource, format: Format, options: ConvertOptions) -> Mesh:
    meshes = [rule.mesh for rule in (options.layouts or {}).values() if isinstance(rule, Layout)]
    if options.mesh is not None:
        meshes.insert(0, Mesh(options.mesh) if isinstance(options.mesh, str) else options.mesh)
    if options.ranks is not None and options.ranks < 1:
        raise CheckpointError(f"{options.ranks} is no number of ranks; give 1 or more")
    if not meshes:
        usual = source.catalog.ranks if format == "dcp" else 1
        return Mesh({"ranks": options.ranks or usual})
    if len(counts := {mesh.size for mesh in meshes} | {options.ranks or meshes[0].size}) > 1:
        raise CheckpointError(
            f"the ranks, mesh and layouts have {format_list(sorted(counts))} devices; make them "
            "agree"
        )
    return meshes[0]


def _holders(
    tensor: Tensor, mesh: Mesh, rules: Mapping[str, Layout | str], known: dict[Hashable, _Holders]
) -> _Holders:
    """The ranks that hold each box. By default the first axis is split over all, as in FSDP.

    `known` keeps each answer, since a model has few shapes.
    """
    rule = first_match(tensor.name, rules)
    if not tensor.shape or (rule is None and is_per_rank(tensor)):
        return {tensor.box: [0]}
    if (key := (tensor.shape, rule)) not in known:
        known[key] = _lay_out(tensor, mesh, rule)
    return known[key]


def _lay_out(tensor: Tensor, mesh: Mesh, rule: Layout | str | None) -> _Holders:
    rank = len(tensor.shape)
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
    for position, box in enumerate(slices):
        holders[Box.of(box, tensor.shape)].append(position)
    return holders


def _require_dtypes(tensors: Sequence[Tensor], dtypes: Sequence[str], format: Format) -> None:
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if dtype not in _DTYPES[format]:
            raise CheckpointError(
                f"{format} has no {dtype}, which {tensor.name!r} would be; "
                "use --cast, --drop or another --format"
            )


def _serialize_values(
    source: CheckpointSource,
    values: Sequence[NonTensor],
    paths: Mapping[str, KeyPath],
    format: Format,
) -> dict[KeyPath, Any]:
    """The non-tensors by new path, as archives for DCP and as JSON for the other formats."""
    kept = {}
    refused = {}
    for value in values:
        try:
            if format != "dcp":
                kept[paths[value.name]] = encode_value(value.load())
            elif value.archive:
                kept[paths[value.name]] = SpanDecoder(source.folder, value.archive).whole()
            else:
                kept[paths[value.name]] = value_archive(value.load())
        except UnreadableError as error:
            refused[value.name] = error
    if refused:
        name, cause = next(iter(refused.items()))
        others = f" (likewise {format_list([*refused][1:])})" if len(refused) > 1 else ""
        raise CheckpointError(
            f"cannot convert {name!r}, as {cause}{others}; pass --drop with each such name"
        )
    return kept
