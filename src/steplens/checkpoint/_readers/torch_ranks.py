"""`torch.save` of sharded tensors, with a file for each rank, as verl and plain FSDP jobs write.

The model's entries keep their names. Those of verl's other files lie under `optimizer` and
`extra_state`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import CheckpointError, DamageError, UnreadableError, parsing
from steplens.checkpoint._model import (
    EntryCatalog,
    KeyPath,
    NonTensor,
    StoredEntry,
    Tensor,
    dotted_name,
)
from steplens.checkpoint._pieces import Box, Piece
from steplens.checkpoint._readers import rank_files, torch_file, torch_optimizer
from steplens.checkpoint._readers.safetensors import REPEATED
from steplens.checkpoint._readers.torch_file import TorchFile
from steplens.checkpoint._readers.torch_shards import ShardedValue, sharded_value
from steplens.checkpoint._storage import BaseFolder
from steplens.core.notes import format_list

_RANK_FILE = re.compile(r"(.*rank[_.-]?)(\d{1,6})((?:\D.*)?\.(?:pt|pth|bin|ckpt))", re.IGNORECASE)
_VERL_STEM = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d{0,5})_rank_")
_VERL_PREFIXES: dict[str, KeyPath] = {
    "model": (),
    "optim": ("optimizer",),
    "extra_state": ("extra_state",),
}
_WHAT = "torch.save checkpoint"


class _Series(NamedTuple):
    """The files of one kind, such as the model's, in the order of their ranks."""

    prefix: KeyPath
    names: list[str]


def _series_in(files: Collection[str]) -> dict[tuple[str, str], dict[int, str]]:
    """The files that differ only in a rank's number, by what stands before and after it."""
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_RANK_FILE.fullmatch, files)):
        found[match[1], match[3]][int(match[2])] = match[0]
    return found


def _complete(stem: str, ending: str, present: Mapping[int, str], ranks: int) -> list[str]:
    if ranks > rank_files.MAX_RANKS:
        raise ValueError(f"it claims {ranks:,} ranks")
    width = min(map(len, present.values())) - len(stem) - len(ending)
    return [present.get(rank, f"{stem}{rank:0{width}}{ending}") for rank in range(ranks)]


def read_folder(folder: BaseFolder, files: Collection[str]) -> EntryCatalog | None:
    """Reads the files of all ranks, or returns None if the folder has none with sharded tensors."""
    found = _series_in(files)
    verl = {key: match for key in found if (match := _VERL_STEM.fullmatch(key[0]))}
    with parsing(folder.label, _WHAT):
        if verl:
            return _read_series(folder, _verl_series(folder, verl, found))
        if len(found) != 1:
            return None
        (((stem, ending), present),) = found.items()
        if len(present) < 2 or not _is_sharded(folder, present):
            return None
        names = _complete(stem, ending, present, max(present) + 1)
        return _read_series(folder, [_Series((), names)])


def read_file(folder: BaseFolder, name: str) -> EntryCatalog:
    """Reads one file, or if it holds one rank's shards, the other ranks' files with it."""
    catalog = torch_file.read(folder, name, _one_file_entry)
    tensors = [entry for entry in catalog.entries.values() if isinstance(entry, Tensor)]
    match = _RANK_FILE.fullmatch(name)
    if not match or all(tensor.grid is not None or not tensor.nbytes for tensor in tensors):
        return catalog
    present = _series_in([name, *folder.names()])[match[1], match[3]]
    verl = _VERL_STEM.fullmatch(match[1])
    with parsing(folder.where(name), _WHAT):
        names = _complete(match[1], match[3], present, int(verl[2]) if verl else max(present) + 1)
        if len(names) == 1 or name not in names:
            return catalog
        catalog = _read_series(folder, [_Series((), names)])
    catalog.notes.info("other_ranks", f"{name} holds one rank's shards; all ranks' files are read")
    return catalog


class _Share(NamedTuple):
    """One rank's pieces of a sharded tensor."""

    value: ShardedValue
    pieces: tuple[Piece, ...]


def _share_or_entry(file: TorchFile, path: KeyPath, obj: Any) -> _Share | StoredEntry:
    try:
        value = sharded_value(obj)
    except UnreadableError as error:
        return NonTensor.unreadable(path, str(error))
    if value is None:
        return file.entry(path, obj)
    pieces = []
    for view, box, corner in value.parts:
        if view.dtype != value.dtype or len(corner) != len(box.shape):
            raise ValueError("the shards of a tensor differ in dtype or in their number of axes")
        pieces.append(
            rank_files.moved_piece(file.piece(view), box, corner, itemsize_of(view.dtype))
        )
    return _Share(value._replace(parts=()), tuple(pieces))


def _one_file_entry(file: TorchFile, path: KeyPath, obj: Any) -> StoredEntry:
    found = _share_or_entry(file, path, obj)
    if not isinstance(found, _Share):
        return found
    return Tensor(dotted_name(path), path, found.value.shape, found.value.dtype, found.pieces)


def _contents(prefix: KeyPath, file: TorchFile) -> dict[KeyPath, _Share | StoredEntry]:
    """A file's entries, which do not keep its pickle alive: that is several times their size."""
    bare = replace(file, root=None)
    paths = (((*prefix, *path) or ("tensor",), obj) for path, obj in file.leaves(file.root))
    return {path: _share_or_entry(bare, path, obj) for path, obj in paths}


def _is_sharded(folder: BaseFolder, present: Mapping[int, str]) -> bool:
    try:
        file = torch_file.open_file(folder, present[min(present)])
        return any(sharded_value(obj) for _, obj in file.leaves(file.root))
    except (DamageError, UnreadableError):
        return False


def _verl_series(
    folder: BaseFolder,
    stems: Mapping[tuple[str, str], re.Match[str]],
    found: Mapping[tuple[str, str], Mapping[int, str]],
) -> list[_Series]:
    sizes = {int(match[2]) for match in stems.values()}
    if len(sizes) > 1 or any(max(found[key]) >= min(sizes) for key in stems):
        samples = format_list(found[key][max(found[key])] for key in stems)
        raise CheckpointError(
            f"{folder.label} holds the files of several saves, as {samples}; move the older "
            "one's away, or pass one rank's file"
        )
    (ranks,) = sizes
    by_kind = {match[1]: key for key, match in stems.items()}
    return [
        _Series(prefix, _complete(*by_kind[kind], found[by_kind[kind]], ranks))
        for kind, prefix in _VERL_PREFIXES.items()
        if kind in by_kind
    ]


def _read_series(folder: BaseFolder, all_series: Sequence[_Series]) -> EntryCatalog:
    catalog = EntryCatalog("torch", ranks=len(all_series[0].names))
    parameters: list[Tensor] = []
    for prefix, names in all_series:
        files = rank_files.read_files(folder, names, catalog, partial(_contents, prefix))
        versions, sharded = _versions(names, files, catalog)
        if prefix == _VERL_PREFIXES["optim"]:
            named = torch_optimizer.with_names(folder, versions, parameters, catalog.ranks)
            catalog.notes.warn(
                "unnamed_state",
                "the optimizer's state keeps its parameters' numbers, and any flat shards stay "
                "apart, as the files do not tell which parameters they are of",
                int(named is None),
            )
            versions = versions if named is None else named
        else:
            parameters += sharded
        for by_rank in versions.values():
            catalog.extend(rank_files.shared_or_per_rank(folder, by_rank))
    return catalog


def _versions(
    names: Sequence[str],
    files: Sequence[Mapping[KeyPath, _Share | StoredEntry] | None],
    catalog: EntryCatalog,
) -> tuple[torch_optimizer.Versions, list[Tensor]]:
    """The entries of one series, and those among them that were sharded."""
    absent = {rank: names[rank] for rank, file in enumerate(files) if file is None}
    versions: torch_optimizer.Versions = {}
    sharded = []
    for path in dict.fromkeys(path for file in files for path in file or ()):
        by_rank = {rank: file[path] for rank, file in enumerate(files) if file and path in file}
        shares = [each for each in by_rank.values() if isinstance(each, _Share)]
        others = {rank: each for rank, each in by_rank.items() if not isinstance(each, _Share)}
        if not others:
            sharded.append(_join(path, shares, absent, catalog))
            versions[path] = {0: sharded[-1]}
        elif shares:
            cause = "only some ranks' files have it as a sharded tensor that can be read"
            versions[path] = {0: NonTensor.unreadable(path, cause)}
        else:
            versions[path] = others
    return versions, sharded


def _join(
    path: KeyPath, shares: Sequence[_Share], absent: Mapping[int, str], catalog: EntryCatalog
) -> Tensor:
    """The whole tensor. Of replicas whose checksums show them to be equal, one is kept."""
    name = dotted_name(path)
    values = [share.value for share in shares if share.pieces] or [shares[0].value]
    first = values[0]
    if any((value.shape, value.dtype) != (first.shape, first.dtype) for value in values):
        raise ValueError(f"its ranks disagree about the shape or dtype of {name!r}")
    pieces: dict[object, Piece] = {}
    for piece in (piece for share in shares for piece in share.pieces):
        stored = piece.checksum.value if piece.checksum else piece.span
        pieces.setdefault((piece.box, piece.offset, piece.strides, stored), piece)
    boxes: set[Box] = {piece.box for piece in pieces.values()}
    catalog.notes.warn(
        REPEATED,
        "{n} {tensor has|tensors have} parts that several ranks hold, with checksums that do not "
        "show them to be equal; reading is refused where they differ",
        int(len(boxes) < len(pieces)),
    )
    for rank, file in absent.items():
        for box in set(first.boxes_of(rank, catalog.ranks)) - boxes:
            pieces[box] = rank_files.lost_piece(file, box)
            boxes.add(box)
    return Tensor(name, path, first.shape, first.dtype, tuple(pieces.values()))
