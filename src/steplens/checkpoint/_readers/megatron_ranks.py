"""Megatron-LM's older format: a `torch.save` file in a folder for each model-parallel rank.

The files do not say how a tensor was cut, so that is known by its name. The entries have the names
and shapes that `torch_dist` gives the same model, with layers and experts stacked on leading axes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import CheckpointError, DamageError, parsing
from steplens.checkpoint._model import EntryCatalog, StoredEntry, Tensor, dotted_name
from steplens.checkpoint._pieces import Box, Piece, Shape, check_sizes
from steplens.checkpoint._readers import megatron, rank_files
from steplens.checkpoint._readers.torch_file import StorageView, TorchFile, view_of
from steplens.checkpoint._storage import BaseFolder
from steplens.core.notes import format_list

RANK_FOLDER = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?")
_MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt")
_OPTIMIZER_FILE = "distrib_optim.pt"
_MODEL_KEY = re.compile(r"model\d*")
_LAYER = re.compile(r"(?P<block>(?:.*?\.)??(?:decoder|encoder|mtp)\.layers)\.(\d{1,6})\.(.*)")
_EXPERT = re.compile(
    r"(?P<moe>.*\.experts)\.(?:local_experts\.(?P<module>\d{1,6})\.(?P<inner>.*)"
    r"|(?P<grouped>linear_fc[12]\.(?:weight|bias))(?P<suffix>\d{1,6}))"
)
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.weight([12])")
# The models from before Megatron Core, by the names of its own.
_LEGACY_NAMES = (
    (r"^(?:encoder|transformer)\.final_(?:layer)?norm\.", "decoder.final_layernorm."),
    (r"^(?:encoder|transformer)\.", "decoder."),
    (r"\.(?:self_)?attention\.query_key_value\.", ".self_attention.linear_qkv."),
    (r"\.(?:self_)?attention\.dense\.", ".self_attention.linear_proj."),
    (r"\.input_norm\.", ".input_layernorm."),
    (r"\.post_attention_(?:layer)?norm\.", ".pre_mlp_layernorm."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
)
# Without Transformer Engine a norm is a module of its own, which `torch_dist` renames.
_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_CUT_ROWS = re.compile(
    r"(?:^|\.)(?:(?:word_embeddings|output_layer|eh_proj|linear_(?:qkv|q|kv|fc1|q_proj)"
    r"|linear_(?:q|kv)_(?:up|down)_proj)\.(?:weight|bias)|softmax_offset)$"
)
_CUT_COLUMNS = re.compile(r"\.linear_(?:proj|fc2)\.weight$")
_REPLICATED = re.compile(
    r"norm[._](?:weight|bias)$|\.linear_(?:proj|fc2)\.bias$|\.router\.|\.gate_weight$"
    r"|(?:position|tokentype)_embeddings\.weight$"
)
_OUTPUT = "output_layer.weight"


class _Rank(NamedTuple):
    stage: int
    expert: int
    tensor: int


@dataclass(frozen=True)
class _Job:
    """The sizes of the job that saved the checkpoint."""

    arguments: Mapping[str, Any]
    tp: int
    pp: int
    ep: int
    expert_tp: int

    def folder_of(self, rank: _Rank) -> str:
        stage = f"_{rank.stage:03}" if self.pp > 1 else ""
        expert = f"_{rank.expert:03}" if self.ep > 1 else ""
        return f"mp_rank_{rank.tensor:02}{stage}{expert}"

    def rank_of(self, numbers: Sequence[int]) -> _Rank | None:
        """The rank that a folder's numbers mean, or None if this job has none such."""
        tensor, *rest = numbers
        if len(rest) != (self.pp > 1) + (self.ep > 1):
            return None
        rank = _Rank(rest[0] if self.pp > 1 else 0, rest[-1] if self.ep > 1 else 0, tensor)
        return rank if rank.stage < self.pp and rank.expert < self.ep and tensor < self.tp else None

    def writers(self, stage: int) -> list[_Rank]:
        """The ranks of a stage that between them hold all its weights."""
        processes = range(max(self.tp, self.ep * self.expert_tp))
        return [_Rank(stage, n // self.expert_tp % self.ep, n % self.tp) for n in processes]


class _Local(NamedTuple):
    """One rank's part of one layer's, and one expert's, tensor."""

    file: TorchFile
    view: StorageView


class _Slot(NamedTuple):
    """Which tensor of a stage's chunk a part belongs to, in that chunk's own numbering."""

    block: str | None
    layer: int
    name: str
    expert: int | None


_Chunk = dict[_Slot, _Local]


def read(folder: BaseFolder, folders: Sequence[str]) -> EntryCatalog:
    catalog = EntryCatalog("megatron")
    inside = {name: folder.names(name) for name in folders}
    stem = next((f for f in _MODEL_FILES if any(f in names for names in inside.values())), None)
    if stem is None:
        raise CheckpointError(
            f"{folder.where(folders[0])} has no {_MODEL_FILES[0]}, so Megatron-LM did not write "
            "it, or never finished; pass another checkpoint"
        )
    opened = rank_files.open_files(folder, [f"{name}/{stem}" for name in folders], catalog)
    with parsing(folder.label, "Megatron checkpoint"):
        first = next(filter(None, opened))
        numbers = [[int(n) for n in re.findall(r"\d+", name)] for name in folders]
        job = _job_of(first, numbers, catalog)
        files: dict[_Rank, TorchFile] = {}
        for name, own, file in zip(folders, numbers, opened, strict=True):
            if (rank := job.rank_of(own)) is None:
                raise CheckpointError(
                    f"{folder.where(name)} is not of a job with tp={job.tp}, pp={job.pp} and "
                    f"ep={job.ep}, as {first.where} is; move the other save's folders away"
                )
            files |= {rank: file} if file else {}
        _require_one_save(files)
        catalog.ranks = len(folders)
        catalog.extend(_ModelJoiner(folder, job, files, stem, catalog).entries())
        catalog.extend(megatron.state_entries(first, {"args": first.root.get("args") or {}}))
        with_state = [name for name in folders if _OPTIMIZER_FILE in inside[name]]
        catalog.extend(_other_state(folder, opened, folders, with_state, catalog))
    return catalog


def _job_of(first: TorchFile, numbers: Sequence[Sequence[int]], catalog: EntryCatalog) -> _Job:
    arguments = megatron.arguments_of(first, first.root)
    tp = arguments.get("tensor_model_parallel_size") or arguments.get("model_parallel_size")
    pp = arguments.get("pipeline_model_parallel_size") or 1
    ep = arguments.get("expert_model_parallel_size") or 1
    if tp is None:
        tp, pp, ep = (max(own[n] if n < len(own) else 0 for own in numbers) + 1 for n in range(3))
        catalog.notes.warn(
            "inferred_shape",
            "the files lack the job's arguments, so its sizes are inferred from the folders' "
            "names, and a missing last rank would go unnoticed",
        )
    expert_tp = arguments.get("expert_tensor_parallel_size") or tp
    job = _Job(arguments, *check_sizes([tp, pp, ep, expert_tp]))
    if job.tp * job.pp * job.ep > rank_files.MAX_RANKS:
        raise ValueError(f"it claims {job.tp * job.pp * job.ep:,} ranks")
    if job.tp % job.expert_tp or arguments.get("moe_extended_tp"):
        raise CheckpointError(
            f"{first.where} is of a job that cut its experts more ways than its other layers, "
            "whose folders do not tell the parts apart; save it with --ckpt-format torch_dist"
        )
    return job


def _require_one_save(files: Mapping[_Rank, TorchFile]) -> None:
    by_iteration = {repr(file.root.get("iteration"))[:20]: file for file in files.values()}
    if len(by_iteration) > 1:
        which = (f"{file.where} is of iteration {at}" for at, file in by_iteration.items())
        raise DamageError(f"{format_list(which, 2)}; copy the folders of one save again")


def _other_state(
    folder: BaseFolder,
    files: Sequence[TorchFile | None],
    folders: Sequence[str],
    with_state: Sequence[str],
    catalog: EntryCatalog,
) -> Iterator[StoredEntry]:
    """All but the model and the arguments. Ranks are numbered in the order of their folders."""
    entries: dict[int, list[StoredEntry]] = defaultdict(list)
    for rank, file in enumerate(files):
        if file:
            kept = {k: v for k, v in file.root.items() if not _MODEL_KEY.fullmatch(str(k))}
            kept.pop("args", None)
            entries[rank] += megatron.state_entries(file, kept)
    if with_state:
        names = [f"{name}/{_OPTIMIZER_FILE}" for name in with_state]
        for name, file in zip(
            with_state, rank_files.open_files(folder, names, catalog), strict=True
        ):
            if file:
                entries[folders.index(name)] += megatron.state_entries(
                    file, {"optimizer": {"buckets": file.root}}
                )
    has_moments = any(
        isinstance(entry, Tensor) and entry.path[0] == "optimizer" and entry.shape
        for own in entries.values()
        for entry in own
    )
    catalog.notes.warn(
        "unnamed_state",
        "the optimizer's state is left as each rank saved it, since this format does not name its "
        "parameters; --drop optimizer leaves it out",
        int(has_moments),
    )
    return rank_files.merge_ranks(folder, entries)


def _named_tensors(file: TorchFile, state: Any, catalog: EntryCatalog) -> dict[str, StorageView]:
    """The tensors of one chunk of a model, by their names in Megatron Core."""
    views = {}
    for path, obj in file.leaves(state):
        name = dotted_name(path)
        view = view_of(obj)
        if "_extra_state" in name:
            is_empty = obj is None or (view and view.shape == (0,))
            message = "left out {n} {value|values} of _extra_state, such as fp8 scaling histories"
            catalog.notes.info("extra_state", message, int(not is_empty))
        elif view:
            views[name] = view
        elif obj is not None:
            raise CheckpointError(
                f"{name!r} in {file.where} is no plain tensor, as a weight kept in fp8 is not; "
                "save the model with --ckpt-format torch_dist"
            )
    if not any(".query_key_value." in name for name in views):
        return views
    if file.root.get("checkpoint_version", 0) < 2:
        raise CheckpointError(
            f"{file.where} is from before checkpoint version 2, and has its attention weights in "
            "another order; load and save it with Megatron-LM, or pass that file's path"
        )
    if any(".inter_attention." in name for name in views):
        raise CheckpointError(f"{file.where} is a T5 from before Megatron Core; pass its path")
    return {_core_name(name): view for name, view in views.items()}


def _core_name(name: str) -> str:
    name = name.removeprefix("language_model.")
    for pattern, replacement in _LEGACY_NAMES:
        name = re.sub(pattern, replacement, name)
    return _OUTPUT if name == "word_embeddings_for_head.weight" else name


def _slots(name: str, views: Mapping[str, StorageView], job: _Job) -> dict[_Slot, StorageView]:
    """Where a tensor belongs. That of `GroupedMLP` is that of all its experts."""
    view = views[name]
    block = None
    layer = 0
    if found := _LAYER.fullmatch(name):
        block = found["block"]
        layer = int(found[2])
        name = found[3].replace("mtp_model_layer.", "transformer_layer.")
        for norm, fused in _FUSED_NORMS.items():
            stem, is_there, _ = found[0].rpartition(norm)
            own = (f"{stem}input_layernorm.weight", f"{stem}self_attention.linear_qkv.weight")
            if is_there and all(each in views for each in own):
                name = name.replace(norm, fused)
    if found := _EXPERT.fullmatch(name):
        name = f"{found['moe']}.experts.{found['inner'] or found['grouped']}"
        return {_Slot(block, layer, name, int(found["module"] or found["suffix"])): view}
    if found := _FUSED_EXPERTS.fullmatch(name):
        name = f"{found[1]}.experts.linear_fc{found[2]}.weight"
        experts = enumerate(_unfused(view, is_first=found[2] == "1", job=job))
        return {_Slot(block, layer, name, expert): own for expert, own in experts}
    return {_Slot(block, layer, name, None): view}


def _unfused(view: StorageView, is_first: bool, job: _Job) -> Iterator[StorageView]:
    """Each expert's weight. `GroupedMLP` keeps their transposes end to end, whatever its shape."""
    (experts,) = check_sizes([job.arguments["num_experts"] // job.ep])
    rows, columns = view.shape
    if view.strides != (columns, 1) or (columns if is_first else rows) % experts:
        raise ValueError(f"the weights of {experts:,} experts have the shape {view.shape}")
    inputs, outputs = (rows, columns // experts) if is_first else (rows // experts, columns)
    for expert in range(min(experts, rank_files.MAX_RANKS)):
        offset = view.offset + expert * inputs * outputs
        yield view._replace(offset=offset, shape=(outputs, inputs), strides=(1, outputs))


@dataclass
class _Joined:
    """One layer's tensor, with all its experts and its parts from all ranks."""

    shape: Shape
    dtype: str
    pieces: list[Piece]


class _ModelJoiner:
    def __init__(
        self,
        folder: BaseFolder,
        job: _Job,
        files: Mapping[_Rank, TorchFile],
        stem: str,
        catalog: EntryCatalog,
    ) -> None:
        self._folder = folder
        self._job = job
        self._files = files
        self._stem = stem
        self._catalog = catalog
        self._layers: dict[str | None, int] = defaultdict(int)
        """How many layers each block has had so far."""
        self._joined: dict[tuple[str | None, str], dict[int, _Joined]] = defaultdict(dict)
        self._unknown: list[str] = []
        self._differing: list[str] = []

    def entries(self) -> Iterator[Tensor]:
        stages = [self._stage_files(stage) for stage in range(self._job.pp)]
        # With a virtual pipeline, the layers go through all stages once for each chunk.
        root = next(iter(stages[0].values())).root
        keys = ["model"] if "model" in root else map("model{}".format, count())
        for key in keys:
            if key not in root:
                break
            for stage, files in enumerate(stages):
                self._add_chunk(stage, {r: self._chunk(file, key) for r, file in files.items()})
        if not self._joined:
            raise ValueError("it has no model")
        is_tied = self._job.arguments.get("untie_embeddings_and_output_weights") is False
        if is_tied and (None, "embedding.word_embeddings.weight") in self._joined:
            self._joined.pop((None, _OUTPUT), None)
        self._add_notes()
        return self._tensors()

    def _stage_files(self, stage: int) -> dict[_Rank, TorchFile]:
        files = {rank: file for rank, file in sorted(self._files.items()) if rank.stage == stage}
        if not files:
            raise DamageError(
                f"{self._folder.where(self._file_of(_Rank(stage, 0, 0)))} is missing or damaged, "
                "as is all of its pipeline stage, so later layers have no numbers; put it back"
            )
        return files

    def _file_of(self, rank: _Rank) -> str:
        return f"{self._job.folder_of(rank)}/{self._stem}"

    def _chunk(self, file: TorchFile, key: str) -> _Chunk:
        views = _named_tensors(file, file.root[key], self._catalog)
        found = (item for name in views for item in _slots(name, views, self._job).items())
        return {slot: _Local(file, view) for slot, view in found}

    def _add_chunk(self, stage: int, chunks: Mapping[_Rank, _Chunk]) -> None:
        first, *others = chunks.values()
        if any(other.keys() != first.keys() for other in others):
            raise ValueError(f"the ranks of stage {stage} hold different tensors")
        numbers: dict[tuple[str | None, int], int] = {}
        for block, layer in sorted({slot[:2] for slot in first if slot.block}):
            numbers[block, layer] = self._layers[block]
            self._layers[block] += 1
        experts: dict[_Slot, list[_Slot]] = defaultdict(list)
        for slot in first:
            experts[slot._replace(expert=None)].append(slot)
        for key, slots in experts.items():
            for name, joined in self._join(stage, slots, chunks).items():
                # A later stage may have a copy of the embedding.
                self._joined[key.block, name].setdefault(numbers.get(key[:2], 0), joined)

    def _join(
        self, stage: int, slots: Sequence[_Slot], chunks: Mapping[_Rank, _Chunk]
    ) -> dict[str, _Joined]:
        """One layer's tensor by its name. If its cut is unknown, each rank's part has a name."""
        job = self._job
        slot = slots[0]
        first = next(iter(chunks.values()))
        view = first[slot].view
        locals_ = [chunk[each] for chunk in chunks.values() for each in slots]
        if any((own.view.shape, own.view.dtype) != (view.shape, view.dtype) for own in locals_):
            raise ValueError(f"its ranks disagree about the shape or dtype of {slot.name!r}")
        is_expert = slot.expert is not None
        ways = job.expert_tp if is_expert else job.tp
        axis = self._cut_axis(slot.name, view.shape)
        if axis is None and not is_expert and not self._are_equal(locals_):
            if not _REPLICATED.search(slot.name):
                self._unknown.append(slot.name)
                return self._kept_apart(slot, chunks)
            self._differing.append(slot.name)
        shape = [n * ways if at == axis else n for at, n in enumerate(view.shape)]
        halves = 2 if _is_gated(slot, first) else 1
        pieces: list[Piece] = []
        for group in range(job.ep if is_expert else 1):
            for part in range(1 if axis is None else ways):

                def holds(rank: _Rank, group: int = group, part: int = part) -> bool:
                    has_part = axis is None or rank.tensor % ways == part
                    return has_part and (rank.expert == group or not is_expert)

                holder = next(filter(holds, chunks), None)
                for each in slots:
                    if holder is None:
                        stored = self._lost(next(filter(holds, job.writers(stage))), view.shape)
                    else:
                        stored = chunks[holder][each].file.piece(chunks[holder][each].view)
                    outer = [] if each.expert is None else [group * len(slots) + each.expert]
                    pieces += _placed(stored, view.dtype, outer, axis, (part, ways), halves)
        outer = [job.ep * len(slots)] if is_expert else []
        return {slot.name: _Joined((*outer, *shape), view.dtype, pieces)}

    def _lost(self, rank: _Rank, shape: Shape) -> Piece:
        self._catalog.broken.setdefault(self._file_of(rank), "is missing")
        return rank_files.lost_piece(self._file_of(rank), Box.whole(shape))

    def _cut_axis(self, name: str, shape: Shape) -> int | None:
        # Experts that are stored in an unknown way would pass for one dense layer.
        if len(shape) > 2 or name.split(".").count("experts") == 1:
            return None
        if _CUT_COLUMNS.search(name):
            return 1
        if "_down_proj." in name:
            # Transformer Engine gives each rank all of these, and the plain modules a part.
            stated = self._job.arguments
            latent = (stated.get("kv_lora_rank") or 0) + (stated.get("qk_pos_emb_head_dim") or 0)
            if shape[0] == (latent if "_kv_" in name else stated.get("q_lora_rank")):
                return None
        return 0 if _CUT_ROWS.search(name) else None

    def _are_equal(self, locals_: Sequence[_Local]) -> bool:
        tensors = (Tensor("", (), v.shape, v.dtype, (file.piece(v),)) for file, v in locals_)
        keys = (rank_files.content_key(self._folder, tensor) for tensor in tensors)
        return len(locals_) == 1 or len(set(keys)) == 1

    @staticmethod
    def _kept_apart(slot: _Slot, chunks: Mapping[_Rank, _Chunk]) -> dict[str, _Joined]:
        parts = {}
        for number, chunk in enumerate(chunks.values()):
            file, view = chunk[slot]
            parts[f"{slot.name}.rank{number}"] = _Joined(view.shape, view.dtype, [file.piece(view)])
        return parts

    def _add_notes(self) -> None:
        unknown = dict.fromkeys(self._unknown)
        self._catalog.notes.warn(
            "unknown_split",
            f"how the ranks share {format_list(unknown)} is not known, so each rank's is kept as "
            "NAME.rank0, NAME.rank1 and so on",
            len(unknown),
        )
        differing = dict.fromkeys(self._differing)
        self._catalog.notes.warn(
            "copies_differ",
            f"ranks that should have equal copies of {format_list(differing)} do not; the first "
            "one's is taken, as in torch_dist",
            len(differing),
        )

    def _tensors(self) -> Iterator[Tensor]:
        stacked = {block for block in self._layers if self._is_stacked(block)}
        for (block, name), by_layer in self._joined.items():
            if block in stacked:
                pieces = [
                    _in_layer(piece, layer)
                    for layer, joined in by_layer.items()
                    for piece in joined.pieces
                ]
                whole = replace(by_layer[0], shape=(len(by_layer), *by_layer[0].shape))
                yield _tensor(f"{block}.{name}", replace(whole, pieces=pieces))
            else:
                for layer, joined in by_layer.items():
                    yield _tensor(f"{block}.{layer}.{name}" if block else name, joined)

    def _is_stacked(self, block: str | None) -> bool:
        """Whether `torch_dist` would stack a block's layers, as it does if all are alike."""
        stated = self._job.arguments
        if block is None or block.endswith("mtp.layers") or stated.get("moe_layer_freq", 1) != 1:
            return False
        tensors = [by_layer for (own, _), by_layer in self._joined.items() if own == block]
        return all(
            len(by_layer) == self._layers[block]
            and len({(joined.shape, joined.dtype) for joined in by_layer.values()}) == 1
            for by_layer in tensors
        )


def _is_gated(slot: _Slot, chunk: _Chunk) -> bool:
    """Whether a rank has its part of the gate's rows, and then of the up projection's."""
    stem, is_first, leaf = slot.name.rpartition("linear_fc1.")
    if not is_first or leaf not in ("weight", "bias"):
        return False
    second = chunk[slot._replace(name=f"{stem}linear_fc2.weight")].view
    return chunk[slot].view.shape[0] == 2 * second.shape[1]


def _placed(
    stored: Piece,
    dtype: str,
    outer: Sequence[int],
    axis: int | None,
    share: tuple[int, int],
    halves: int,
) -> Iterator[Piece]:
    """A rank's part as pieces of the whole. `share` is which of how many parts it is."""
    itemsize = itemsize_of(dtype)
    part, ways = share
    if axis is None:
        yield rank_files.moved_piece(stored, stored.box, (*outer, *stored.box.start), itemsize)
        return
    size = stored.box.shape[axis] // halves
    for half in range(halves):
        box = stored.box.with_range(axis, half * size, (half + 1) * size)
        corner = box.with_range(axis, (half * ways + part) * size, 0).start
        yield rank_files.moved_piece(stored, box, (*outer, *corner), itemsize)


def _in_layer(piece: Piece, layer: int) -> Piece:
    return rank_files.moved_piece(piece, piece.box, (layer, *piece.box.start), 0)


def _tensor(name: str, joined: _Joined) -> Tensor:
    return Tensor(name, (name,), joined.shape, joined.dtype, tuple(joined.pieces))
