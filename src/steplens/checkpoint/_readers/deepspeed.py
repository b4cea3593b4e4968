"""DeepSpeed ZeRO, stages 1 to 3: each rank's flat, padded partitions become named tensors.

The names are those of PyTorch's `get_state_dict`: `model.NAME`, `optimizer.state.NAME.exp_avg`.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from steplens.checkpoint import _model
from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import CheckpointError, parsing
from steplens.checkpoint._model import EntryCatalog, KeyPath, NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import Box, Shape, check_sizes, flat_boxes
from steplens.checkpoint._readers import rank_files
from steplens.checkpoint._readers.rank_files import content_key
from steplens.checkpoint._readers.torch_file import StorageView, TorchFile, shape_of, view_of
from steplens.checkpoint._storage import BaseFolder
from steplens.core.unpickling import Foreign

_ParamGroups = Sequence[Mapping[str, Shape]]
# For a rank: where its share starts in its flat tensor, and which flat range of the whole it is.
_Partition = Callable[[int], tuple[int, int, int]]

# These say how the state was cut up, and mean nothing once it is whole.
_BOOKKEEPING = {"module", "buffer_names", "param_shapes", "shared_params", "optimizer"}
_BOOKKEEPING |= {"frozen_param_shapes", "frozen_param_fragments", "universal_checkpoint_info"}
_OPTIONAL = ("lr_scheduler", "data_sampler", "random_ltd")
_SETTINGS = ("dynamic_loss_scale", "overflow", "clip_grad", "base_optimizer_state_step")
OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)(\d+)(_mp_rank_00_optim_states\.pt)")
_MODEL_PARALLEL_FILE = re.compile(r"mp_rank_(?!00)\d+_.*states\.pt|^layer_\d+.*\.pt|^expp_rank")


def _base_optimizer(root: Any) -> Any:
    """The wrapped optimizer's state dict, or in an elastic checkpoint a list of its states."""
    zero = _zero_state(root)
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict")) or []


def _moments(root: Any, index: int) -> dict[str, Any]:
    """The optimizer's state for one flat group. There is none before the first step."""
    base = _base_optimizer(root)
    states = base["state"] if isinstance(base, dict) else dict(enumerate(base))
    return dict(states.get(index, {}))


def _uses_muon(root: Any, index: int) -> bool:
    base = _base_optimizer(root)
    groups = base["param_groups"] if isinstance(base, dict) else ()
    return any(group.get("use_muon") and index in group["params"] for group in groups)


def _add_optimizer(catalog: EntryCatalog, file: TorchFile, groups: _ParamGroups) -> None:
    for index, group in enumerate(groups):
        for key, obj in _moments(file.root, index).items():
            if not ((view := view_of(obj)) and view.shape):
                catalog.extend(file.entry(("optimizer", "state", name, key), obj) for name in group)
    base = _base_optimizer(file.root)
    zero = _zero_state(file.root)
    for index, settings in enumerate(base["param_groups"] if isinstance(base, dict) else ()):
        path: KeyPath = ("optimizer", "param_groups", index)
        names = [name for flat_group in settings["params"] for name in groups[flat_group]]
        catalog.add(NonTensor.constant((*path, "params"), names))
        catalog.extend(file.entries({k: v for k, v in settings.items() if k != "params"}, path))
    others = {key: zero[key] for key in _SETTINGS if key in zero}
    if isinstance(scaler := zero.get("loss_scaler"), Foreign):
        # Its dtype is the configuration's, and the one member that is no plain data.
        others["loss_scaler"] = {k: v for k, v in scaler.state.items() if k != "dtype"}
    catalog.extend(file.entries({"zero": others}))


def _add_module(catalog: EntryCatalog, files: Sequence[TorchFile]) -> None:
    """Adds buffers, and frozen or tied weights. Like DeepSpeed's own tools, it takes rank 0's."""
    first, *others = files
    ties = first.root.get("shared_params") or {}
    for key, obj in (first.root.get("module") or {}).items():
        name = f"model.{key}"
        tied = catalog.entries.get(f"model.{ties.get(key)}")
        if name in catalog.entries:
            continue
        if tied:
            catalog.add(replace(tied, name=name, path=("model", key)))
            continue
        view = view_of(obj)
        if others and view and view.shape == (0,) and key not in first.root["buffer_names"]:
            # Stage 3 leaves an empty placeholder for each parameter.
            if catalog.broken:
                catalog.lost[name] = min(catalog.broken)
            else:
                catalog.notes.warn("unsaved", "{n} {parameter was|parameters were} not saved")
            continue
        catalog.extend(first.entries({"model": {key: obj}}))
        copies = (file.entry((), file.root["module"][key]) for file in files)
        if view and others and len({content_key(first.folder, copy) for copy in copies}) > 1:
            message = "{n} {buffer differs|buffers differ} between ranks; took the first"
            catalog.notes.warn("buffers_differ", message)


def _add_client_state(
    folder: BaseFolder, catalog: EntryCatalog, files: Sequence[TorchFile | None]
) -> None:
    """Adds the job's own state. What differs between ranks is kept for each."""
    entries = {}
    for rank, file in enumerate(files):
        if file:
            unused = _BOOKKEEPING | {key for key in _OPTIONAL if file.root.get(key) is None}
            entries[rank] = file.entries({k: v for k, v in file.root.items() if k not in unused})
    catalog.extend(rank_files.merge_ranks(folder, entries))


@dataclass(frozen=True)
class _RankFiles:
    """One file of each rank. None stands for one that is missing or damaged."""

    names: Sequence[str]
    files: Sequence[TorchFile | None]

    @property
    def first(self) -> TorchFile:
        return next(filter(None, self.files))

    def gather(
        self, path: KeyPath, shape: Shape, pick: Callable[[Any], Any], share: _Partition
    ) -> Tensor:
        """Joins the ranks' shares. `pick` finds the flat tensor in a file's contents."""
        dtype = _flat_view(pick(self.first.root)).dtype
        itemsize = itemsize_of(dtype)
        pieces = []
        for rank, (name, file) in enumerate(zip(self.names, self.files, strict=True)):
            offset, start, stop = share(rank)
            if start >= stop:
                continue
            stored = rank_files.lost_piece(name, Box((), ()))
            if file:
                view = _flat_view(pick(file.root))
                if view.dtype != dtype or offset + stop - start > view.shape[0]:
                    raise ValueError(f"{name} has too few values for {_model.dotted_name(path)}")
                stored = file.piece(view)
            for index, box in flat_boxes(shape, start, stop):
                at = stored.offset + (offset + index - start) * itemsize
                pieces.append(stored._replace(box=box, offset=at, strides=None))
        return Tensor(_model.dotted_name(path), path, shape, dtype, tuple(pieces))


def read(folder: BaseFolder, names: Sequence[str]) -> EntryCatalog:
    if other := next(filter(_MODEL_PARALLEL_FILE.search, names), None):
        raise _model_parallel_error(folder.where(other))
    catalog = EntryCatalog("deepspeed")
    with parsing(folder.label, "DeepSpeed ZeRO checkpoint"):
        optimizers = _optimizer_files(folder, names, catalog)
        if "ds_zero_partition_groups" in _zero_state(optimizers.first.root):
            raise _model_parallel_error(folder.label)
        if any(name.startswith("offloaded_tensors") for name in names):
            raise CheckpointError(
                f"{folder.label} keeps its state in NVMe swap files, which are not read; load it "
                "with DeepSpeed, and save it without offload"
            )
        is_stage_3 = "fp32_flat_groups" in _zero_state(optimizers.first.root)
        model_names = ["mp_rank_00_model_states.pt"]
        if is_stage_3:
            model_names = [f"zero_pp_rank_{r}_{model_names[0]}" for r in range(catalog.ranks)]
        models = _open_files(folder, model_names, catalog)
        groups = [
            {name: shape_of(shape) for name, shape in group.items()}
            for group in models.first.root["param_shapes"]
        ]
        tensors = [*_trained_entries(optimizers, groups, is_stage_3)]
        tensors += _frozen_tensors(models) if is_stage_3 else ()
        catalog.extend(sorted(tensors, key=lambda tensor: tensor.path[0] != "model"))
        _add_optimizer(catalog, optimizers.first, groups)
        _add_module(catalog, [file for file in models.files if file])
        _add_client_state(folder, catalog, models.files)
    catalog.notes.info(
        "master_weights",
        "trained weights are the fp32 masters, without their padding and lower-precision copies",
    )
    return catalog


def _model_parallel_error(where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} comes from tensor, pipeline or expert parallelism, whose splits only the "
        "model's code knows; use DeepSpeed's ds_to_universal.py"
    )


def _optimizer_files(folder: BaseFolder, names: Sequence[str], catalog: EntryCatalog) -> _RankFiles:
    present = [*filter(None, map(OPTIMIZER_FILE.fullmatch, names))]
    found = _open_files(folder, [match[0] for match in present], catalog)
    stated = _zero_state(found.first.root)["partition_count"]
    (catalog.ranks,) = check_sizes(set(stated) if isinstance(stated, list) else [stated])
    if not 0 < catalog.ranks <= rank_files.MAX_RANKS:
        raise ValueError(f"it claims {catalog.ranks:,} ranks")
    by_name = dict(zip(found.names, found.files, strict=True))
    wanted = [f"{present[0][1]}{rank}{present[0][3]}" for rank in range(catalog.ranks)]
    if extra := by_name.keys() - wanted:
        raise CheckpointError(
            f"{folder.where(min(extra))} is not of this {catalog.ranks}-rank checkpoint, so two "
            "were saved into one folder; move the older one's files away"
        )
    catalog.broken |= {name: "is missing" for name in wanted if name not in by_name}
    return _RankFiles(wanted, [by_name.get(name) for name in wanted])


def _open_files(folder: BaseFolder, names: Sequence[str], catalog: EntryCatalog) -> _RankFiles:
    return _RankFiles(names, rank_files.open_files(folder, names, catalog))


def _trained_entries(
    ranks: _RankFiles, groups: Sequence[dict[str, Shape]], is_stage_3: bool
) -> Iterator[StoredEntry]:
    """The fp32 master weights, and the optimizer's state for each of them."""
    root = ranks.first.root
    count = len(ranks.files)
    for index, group in enumerate(groups):
        shares = _stage_3_shares(group, count) if is_stage_3 else _flat_shares(ranks, index, group)
        state = _moments(root, index)
        length = _flat_view(_master_weights(index, root)).shape[0]
        by_name = dict(zip(group, shares, strict=True))
        is_muon = not is_stage_3 and _uses_muon(root, index)
        whole = _whole_parameters(group, by_name, count) if is_muon else {}
        weights = partial(_master_weights, index)
        for name, shape in group.items():
            yield ranks.gather(("model", name), shape, weights, by_name[name])
            for key, obj in state.items():
                if not ((view := view_of(obj)) and view.shape):
                    continue
                path = ("optimizer", "state", name, key)
                pick = partial(_moment, index, key)
                if is_muon and key == "momentum_buffer":
                    yield ranks.gather(path, shape, pick, whole[name])
                elif len(view.shape) == 1 and view.shape[0] >= length:
                    yield ranks.gather(path, shape, pick, by_name[name])
                else:
                    cause = "it is not one value for each weight, so only its optimizer can cut it"
                    yield NonTensor.unreadable(path, cause)


def _whole_parameters(
    group: dict[str, Shape], shares: dict[str, _Partition], ranks: int
) -> dict[str, _Partition]:
    """Muon's momentum: each rank keeps all of every parameter that it has a part of."""
    filled = [0] * ranks
    found = dict[str, _Partition]()
    for name, shape in group.items():
        holders = [rank for rank in range(ranks) if operator.lt(*shares[name](rank)[1:])]
        first = next(iter(holders), 0)
        size = math.prod(shape)
        found[name] = partial(_share_of_one_rank, first, filled[first], size)
        for rank in holders:
            filled[rank] += size
    return found


def _share_of_one_rank(holder: int, offset: int, size: int, rank: int) -> tuple[int, int, int]:
    return offset, 0, size if rank == holder else 0


def _frozen_tensors(models: _RankFiles) -> Iterator[Tensor]:
    for name, stated in (models.first.root.get("frozen_param_shapes") or {}).items():
        shape = shape_of(stated)
        (share,) = _stage_3_shares({name: shape}, len(models.files))
        yield models.gather(("model", name), shape, partial(_frozen_fragment, name), share)


def _stage_3_shares(group: dict[str, Shape], ranks: int) -> Iterator[_Partition]:
    """Stage 3 pads each parameter and cuts it over the ranks, which join their parts."""
    offset = 0
    for size in map(math.prod, group.values()):
        part = -(-size // ranks)
        yield partial(_share_of_parameter, offset, part, size)
        offset += part


def _share_of_parameter(offset: int, part: int, size: int, rank: int) -> tuple[int, int, int]:
    return offset, rank * part, min((rank + 1) * part, size)


def _flat_shares(ranks: _RankFiles, index: int, group: dict[str, Shape]) -> Iterator[_Partition]:
    """Stages 1 and 2 join a group's parameters, pad the end, and cut that over the ranks."""
    zero = _zero_state(ranks.first.root)
    part = _flat_view(_master_weights(index, ranks.first.root)).shape[0]
    if ranks.files[0] is None and "zero_stage" in zero:
        # Later ranks save their master weights with the padding cut off.
        part += zero["group_paddings"][index]
    paddings = zero.get("param_alignment_paddings")
    offset = 0
    for position, size in enumerate(map(math.prod, group.values())):
        yield partial(_share_of_group, offset, part, size)
        offset += size + (check_sizes([paddings[index][position]])[0] if paddings else 0)


def _share_of_group(offset: int, part: int, size: int, rank: int) -> tuple[int, int, int]:
    start = max(rank * part, offset)
    return start - rank * part, start - offset, min((rank + 1) * part - offset, size)


def _zero_state(root: Any) -> Any:
    return root["optimizer_state_dict"]


def _master_weights(index: int, root: Any) -> Any:
    zero = _zero_state(root)
    return zero.get("fp32_flat_groups", zero.get("single_partition_of_fp32_groups"))[index]


def _moment(index: int, key: str, root: Any) -> Any:
    return _moments(root, index)[key]


def _flat_view(obj: Any) -> StorageView:
    view = view_of(obj)
    if view is None or len(view.shape) != 1 or (view.strides != (1,) and view.shape[0] > 1):
        raise ValueError("a partition is no flat tensor")
    return view


def _frozen_fragment(name: str, root: Any) -> Any:
    return root["frozen_param_fragments"][name]
