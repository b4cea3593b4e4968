"""DeepSpeed ZeRO, stages 1 to 3: each rank's flat, padded partitions become named tensors.

The names are those of PyTorch's `get_state_dict`: `model.NAME`, `optimizer.state.NAME.exp_avg`.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from steplens.checkpoint._boxes import Box, Shape, flat_boxes
from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import CheckpointError, DamageError, parsing
from steplens.checkpoint._model import (
    Catalogue,
    Entry,
    KeyPath,
    Piece,
    Span,
    Tensor,
    dotted,
    sizes,
    unreadable,
)
from steplens.checkpoint._readers.deepspeed_state import add_other_state, moments, uses_muon
from steplens.checkpoint._readers.torch_file import TorchFile, open_file
from steplens.checkpoint._readers.torch_objects import View, shape_of, view_of
from steplens.checkpoint._storage.folder import Folder
from steplens.core.parallel import map_in_threads

OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)(\d+)(_mp_rank_00_optim_states\.pt)")
_OF_MODEL_PARALLELISM = re.compile(r"mp_rank_(?!00)\d+_.*states\.pt|^layer_\d+.*\.pt|^expp_rank")
_MAX_RANKS = 1 << 17

# For a rank: where its share starts in its flat tensor, and which flat range of the whole it is.
Share = Callable[[int], tuple[int, int, int]]


@dataclass(frozen=True)
class _Ranks:
    """One file of each rank. None stands for one that is missing or damaged."""

    names: Sequence[str]
    files: Sequence[TorchFile | None]

    @property
    def first(self) -> tuple[int, TorchFile]:
        return next((rank, file) for rank, file in enumerate(self.files) if file)

    def gathered(
        self, path: KeyPath, shape: Shape, pick: Callable[[Any], Any], share: Share
    ) -> Tensor:
        """`pick` finds the flat tensor in a file's contents."""
        dtype = _flat(pick(self.first[1].root)).dtype
        itemsize, pieces = itemsize_of(dtype), []
        for rank, (name, file) in enumerate(zip(self.names, self.files, strict=True)):
            offset, start, stop = share(rank)
            if start >= stop:
                continue
            stored = Piece(Box((), ()), Span(name, 0, 1))
            if file:
                view = _flat(pick(file.root))
                if view.dtype != dtype or offset + stop - start > view.shape[0]:
                    raise ValueError(f"{name} has too few values for {dotted(path)}")
                stored = file.piece(view)
            for index, box in flat_boxes(shape, start, stop):
                skipped = (offset + index - start) * itemsize
                pieces.append(
                    stored._replace(box=box, offset=stored.offset + skipped, strides=None)
                )
        return Tensor(dotted(path), path, shape, dtype, tuple(pieces))


def read(folder: Folder, names: Sequence[str]) -> Catalogue:
    if other := next(filter(_OF_MODEL_PARALLELISM.search, names), None):
        raise _model_parallel(folder.where(other))
    catalogue = Catalogue("deepspeed")
    with parsing(folder.label, "DeepSpeed ZeRO checkpoint"):
        optimizers = _optimizer_files(folder, names, catalogue)
        if "ds_zero_partition_groups" in _zero(optimizers.first[1].root):
            raise _model_parallel(folder.label)
        if any(name.startswith("offloaded_tensors") for name in names):
            raise CheckpointError(
                f"{folder.label} keeps its state in NVMe swap files, which are not read; load it "
                "with DeepSpeed, and save it without offload"
            )
        is_stage_3 = "fp32_flat_groups" in _zero(optimizers.first[1].root)
        model_names = ["mp_rank_00_model_states.pt"]
        if is_stage_3:
            model_names = [f"zero_pp_rank_{r}_{model_names[0]}" for r in range(catalogue.ranks)]
        models = _opened(folder, model_names, catalogue)
        groups = [
            {name: shape_of(shape) for name, shape in group.items()}
            for group in models.first[1].root["param_shapes"]
        ]
        tensors = [*_trained(optimizers, groups, is_stage_3)]
        tensors += _frozen(models) if is_stage_3 else ()
        for tensor in sorted(tensors, key=lambda tensor: tensor.path[0] != "model"):
            catalogue.add(tensor)
        add_other_state(catalogue, models.files, optimizers.first[1], groups)
    return catalogue


def _model_parallel(where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} comes from tensor, pipeline or expert parallelism, whose splits only the "
        "model's code knows; use DeepSpeed's ds_to_universal.py"
    )


def _optimizer_files(folder: Folder, names: Sequence[str], catalogue: Catalogue) -> _Ranks:
    present = [*filter(None, map(OPTIMIZER_FILE.fullmatch, names))]
    found = _opened(folder, [match[0] for match in present], catalogue)
    stated = _zero(found.first[1].root)["partition_count"]
    (catalogue.ranks,) = sizes(set(stated) if isinstance(stated, list) else [stated])
    if not 0 < catalogue.ranks <= _MAX_RANKS:
        raise ValueError(f"it claims {catalogue.ranks:,} ranks")
    by_name = dict(zip(found.names, found.files, strict=True))
    wanted = [f"{present[0][1]}{rank}{present[0][3]}" for rank in range(catalogue.ranks)]
    if strays := by_name.keys() - wanted:
        raise CheckpointError(
            f"{folder.where(min(strays))} is not of this {catalogue.ranks}-rank checkpoint, so two "
            "were saved into one folder; move the older one's files away"
        )
    catalogue.broken |= {name: "is missing" for name in wanted if name not in by_name}
    return _Ranks(wanted, [by_name.get(name) for name in wanted])


def _opened(folder: Folder, names: Sequence[str], catalogue: Catalogue) -> _Ranks:
    errors = []

    def opened(name: str) -> TorchFile | None:
        try:
            return open_file(folder, name)
        except DamageError as error:
            errors.append(error)
            catalogue.broken[name] = (
                "is cut short or damaged" if folder.stat(name) else "is missing"
            )
            return None

    files = map_in_threads(opened, names, folder.threads_for_small_reads)
    if not any(files):
        raise errors[0]
    catalogue.index_files += names
    return _Ranks(names, files)


def _trained(
    ranks: _Ranks, groups: Sequence[dict[str, Shape]], is_stage_3: bool
) -> Iterator[Entry]:
    """The fp32 master weights, and the optimizer's state for each of them."""
    _, first = ranks.first
    for index, group in enumerate(groups):
        shares = _each_cut(group, len(ranks.files)) if is_stage_3 else _one_cut(ranks, index, group)
        state, length = moments(first.root, index), _flat(_master(index, first.root)).shape[0]
        by_name = dict(zip(group, shares, strict=True))
        is_muon = not is_stage_3 and uses_muon(first.root, index)
        whole = _whole_parameters(group, by_name, len(ranks.files)) if is_muon else {}
        for name, shape in group.items():
            yield ranks.gathered(("model", name), shape, partial(_master, index), by_name[name])
            for key, thing in state.items():
                if not ((view := view_of(thing)) and view.shape):
                    continue
                path, pick = ("optimizer", "state", name, key), partial(_moment, index, key)
                if is_muon and key == "momentum_buffer":
                    yield ranks.gathered(path, shape, pick, whole[name])
                elif len(view.shape) == 1 and view.shape[0] >= length:
                    yield ranks.gathered(path, shape, pick, by_name[name])
                else:
                    cause = "it is not one value for each weight, so only its optimizer can cut it"
                    yield replace(unreadable(dotted(path), cause), path=path)


def _whole_parameters(
    group: dict[str, Shape], shares: dict[str, Share], ranks: int
) -> dict[str, Share]:
    """Muon's momentum: each rank keeps all of every parameter that it has a part of."""
    filled, found = [0] * ranks, dict[str, Share]()
    for name, shape in group.items():
        holders = [rank for rank in range(ranks) if operator.lt(*shares[name](rank)[1:])]
        first, size = next(iter(holders), 0), math.prod(shape)
        found[name] = partial(_share_of_one_rank, first, filled[first], size)
        for rank in holders:
            filled[rank] += size
    return found


def _share_of_one_rank(holder: int, offset: int, size: int, rank: int) -> tuple[int, int, int]:
    return offset, 0, size * (rank == holder)


def _frozen(models: _Ranks) -> Iterator[Tensor]:
    for name, stated in (models.first[1].root.get("frozen_param_shapes") or {}).items():
        shape = shape_of(stated)
        (share,) = _each_cut({name: shape}, len(models.files))
        yield models.gathered(("model", name), shape, partial(_fragment, name), share)


def _each_cut(group: dict[str, Shape], ranks: int) -> Iterator[Share]:
    """Stage 3 pads each parameter and cuts it over the ranks, which join their parts."""
    offset = 0
    for size in map(math.prod, group.values()):
        part = -(-size // ranks)
        yield partial(_share_of_parameter, offset, part, size)
        offset += part


def _share_of_parameter(offset: int, part: int, size: int, rank: int) -> tuple[int, int, int]:
    return offset, rank * part, min((rank + 1) * part, size)


def _one_cut(ranks: _Ranks, index: int, group: dict[str, Shape]) -> Iterator[Share]:
    """Stages 1 and 2 join a group's parameters, pad the end, and cut that over the ranks."""
    rank, first = ranks.first
    zero = _zero(first.root)
    part = _flat(_master(index, first.root)).shape[0]
    if rank and "zero_stage" in zero:
        # Later ranks save their master weights with the padding cut off.
        part += zero["group_paddings"][index]
    paddings = zero.get("param_alignment_paddings")
    offset = 0
    for position, size in enumerate(map(math.prod, group.values())):
        yield partial(_share_of_group, offset, part, size)
        offset += size + (sizes([paddings[index][position]])[0] if paddings else 0)


def _share_of_group(offset: int, part: int, size: int, rank: int) -> tuple[int, int, int]:
    start = max(rank * part, offset)
    return start - rank * part, start - offset, min((rank + 1) * part - offset, size)


def _zero(root: Any) -> Any:
    return root["optimizer_state_dict"]


def _master(index: int, root: Any) -> Any:
    zero = _zero(root)
    return zero.get("fp32_flat_groups", zero.get("single_partition_of_fp32_groups"))[index]


def _moment(index: int, key: str, root: Any) -> Any:
    return moments(root, index)[key]


def _fragment(name: str, root: Any) -> Any:
    return root["frozen_param_fragments"][name]


def _flat(thing: Any) -> View:
    view = view_of(thing)
    if view is None or len(view.shape) != 1 or (view.strides != (1,) and view.shape[0] > 1):
        raise ValueError("a partition is no flat tensor")
    return view
