"""Megatron-LM: its tracker file, its arguments, and the flattened tensors of `torch_dist`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from steplens.checkpoint._dtypes import Array
from steplens.checkpoint._errors import CheckpointError, DamageError, parsing
from steplens.checkpoint._model import EntryCatalog, NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import Piece, Shape, flat_boxes
from steplens.checkpoint._readers import dcp, torch_file
from steplens.checkpoint._readers.torch_file import TorchFile, foreign_name
from steplens.checkpoint._storage import BaseFolder
from steplens.core.notes import format_list
from steplens.core.unpickling import Foreign

TRACKER = "latest_checkpointed_iteration.txt"
# Megatron's arguments and iteration, without which it cannot load the DCP files beside them.
COMMON_FILE = "common.pt"
# Later versions keep them in the DCP files.
_COMMON_ENTRY = "common_state/shard_0_1"
_WITH_ENUMS = (_COMMON_ENTRY, "rerun_state_machine_state/shard_", "optimizer.distributed.")
_MAX_TRACKER_BYTES = 255


def latest_folder(folder: BaseFolder, names: Mapping[str, bool]) -> BaseFolder:
    """The iteration that the tracker file names. Later ones were not finished."""
    data = folder.read(TRACKER, 0, min(folder.size(TRACKER), _MAX_TRACKER_BYTES))
    text = data.decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", text):
        raise DamageError(
            f"{folder.where(TRACKER)} holds {text[:20]!r}, and no iteration; correct it, or pass "
            "an iteration's folder"
        )
    name = text if text == "release" else f"iter_{int(text):07}"
    if names.get(name):
        return folder.relative(name)
    # verl has the same file, and a folder for each of its models in each step's.
    if names.get(step := f"global_step_{text}"):
        return folder.relative(step)
    others = format_list(other for other, is_folder in names.items() if is_folder)
    advice = f"pass one of {others}" if others else "put it back"
    raise DamageError(f"{folder.where(TRACKER)} names {name}, which is missing; {advice}")


def _substitute(obj: Any) -> Any:
    """Megatron's objects as plain data: `args` as a dict, and an enum as in `AttnBackend(5)`."""
    name = foreign_name(obj) or ""
    if not isinstance(obj, Foreign):
        return torch_file.dtype_of(obj)
    if name == "argparse.Namespace":
        return obj.state
    value = obj.args[0] if len(obj.args) == 1 and name.startswith("megatron.") else None
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64):
        return f"{name.rpartition('.')[2]}({value!r:.80})"
    return None


def _setting(obj: Any) -> Any:
    """Among the job's settings, any other object is given by the name of its class."""
    found = _substitute(obj)
    return (foreign_name(obj) or type(obj).__name__) if found is None else found


def arguments_of(file: TorchFile, root: Any) -> dict[str, Any]:
    namespace = root.get("args") if isinstance(root, dict) else None
    if not (isinstance(namespace, Foreign) and isinstance(namespace.state, dict)):
        return {}
    return {str(k): v for k, v in file.value(namespace.state, _as_is, _setting).items()}


def _as_is(array: Array, _: str) -> Array:
    return array


def state_entries(file: TorchFile, root: Mapping[Any, Any]) -> Iterator[StoredEntry]:
    """The entries of a state that may have Megatron's `args` and enums in it."""
    arguments = arguments_of(file, root)
    for key, value in arguments.items():
        yield NonTensor.constant(("args", key), value)
    for path, obj in file.leaves({k: v for k, v in root.items() if not arguments or k != "args"}):
        entry = file.entry(path, obj)
        if isinstance(entry, NonTensor):
            entry = replace(entry, loader=partial(file.value, obj, other=_substitute))
        yield entry


def read_common(folder: BaseFolder) -> EntryCatalog:
    file = torch_file.open_file(folder, COMMON_FILE)
    if not isinstance(file.root, dict):
        return torch_file.read(folder, COMMON_FILE)
    catalog = EntryCatalog("torch", index_files=[COMMON_FILE])
    with parsing(file.where, "torch.save file"):
        catalog.extend(state_entries(file, file.root))
    return catalog


def read_arguments(folder: BaseFolder, catalog: EntryCatalog) -> dict[str, Any]:
    """The arguments of the job that saved a checkpoint. Empty if it has none that can be read."""
    entries = catalog.entries
    try:
        with parsing(folder.label, "Megatron checkpoint"):
            if (common := entries.get(_COMMON_ENTRY)) and isinstance(common, NonTensor):
                return dict(common.load()[0].get("args") or {})
            if catalog.format == "dcp" and folder.stat(COMMON_FILE):
                file = torch_file.open_file(folder, COMMON_FILE)
                return arguments_of(file, file.root)
            values = (entry for entry in entries.values() if isinstance(entry, NonTensor))
            return {str(e.path[1]): e.load() for e in values if e.path[:-1] == ("args",)}
    except CheckpointError:
        return {}


def read_dcp(folder: BaseFolder, indexes: Sequence[str]) -> EntryCatalog:
    """Reads any DCP checkpoint, of which `torch_dist` is one kind."""
    flattened: dict[str, Shape] = {}
    catalog = dcp.read(folder, indexes, flattened)
    with parsing(folder.label, "Megatron checkpoint"):
        _unflatten(folder, catalog, flattened)
    for name, entry in catalog.entries.items():
        if isinstance(entry, NonTensor) and entry.archive and name.startswith(_WITH_ENUMS):
            other = _setting if name == _COMMON_ENTRY else _substitute
            loader = partial(dcp.load_value, folder, entry.archive, other=other)
            catalog.entries[name] = replace(entry, loader=loader)
    return catalog


def _unflatten(folder: BaseFolder, catalog: EntryCatalog, shapes: Mapping[str, Shape]) -> None:
    """Gives the distributed optimizer's flattened tensors the shapes of their parameters.

    In older versions such a tensor has an axis for each of the parameter's, which counts its
    parts, and a last one over the elements of a part.
    """
    for name, shape in shapes.items():
        stored = catalog.entries.get(name)
        if not isinstance(stored, Tensor) or stored.shape == shape:
            continue
        *grid, length = stored.shape
        cell = tuple(size // count for size, count in zip(shape, grid, strict=True))
        if math.prod(cell) != length or math.prod(shape) != math.prod(stored.shape):
            raise ValueError(f"{name!r} of shape {stored.shape} is no flattened {shape}")
        pieces = [
            part
            for piece in _resolved(folder, stored)
            for part in _cell_pieces(piece, cell, stored.itemsize)
        ]
        catalog.entries[name] = replace(stored, shape=shape, pieces=tuple(pieces))


def _resolved(folder: BaseFolder, tensor: Tensor) -> list[Piece]:
    """The pieces with the place of their data known, unless their file is short or missing."""
    sizes = {piece.span.file: folder.stat(piece.span.file) for piece in tensor.pieces}
    lost = [p for p in tensor.pieces if not (s := sizes[p.span.file]) or s.size < p.span.stop]
    readable = [(tensor, piece) for piece in tensor.pieces if piece not in lost]
    return [*dcp.resolve_archives(folder, readable, is_thorough=False), *lost]


def _cell_pieces(piece: Piece, cell: Shape, itemsize: int) -> Iterator[Piece]:
    *position, first = piece.box.start
    if piece.strides or piece.box.size != piece.box.shape[-1]:
        raise ValueError("a flattened piece is not one stretch of one part")
    corner = tuple(at * size for at, size in zip(position, cell, strict=True))
    for index, box in flat_boxes(cell, first, piece.box.stop[-1]):
        offset = piece.offset + (index - first) * itemsize
        yield piece._replace(box=box.shifted(corner), offset=offset)
