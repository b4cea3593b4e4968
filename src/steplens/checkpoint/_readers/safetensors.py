"""Safetensors: one file, a Hugging Face index over several, or a file for each rank."""

import json
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from steplens.checkpoint import _extras
from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._dtypes import SAFETENSORS_NAMES, itemsize_of
from steplens.checkpoint._errors import CheckpointError, DamageError, parsing
from steplens.checkpoint._model import (
    Catalogue,
    Checksum,
    Entry,
    Piece,
    Span,
    Tensor,
    sizes,
    unreadable,
)
from steplens.checkpoint._readers import torch_file
from steplens.checkpoint._storage.folder import Folder
from steplens.core.notes import listed
from steplens.core.parallel import map_in_threads

REPEATED = "repeated"
SHARDING_KEY = "DCP_SHARDING_INFO"
_OUR_KEYS = (_extras.KEY, SHARDING_KEY, "DCP_VERSION")
# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_DTYPES = {code: name for name, code in SAFETENSORS_NAMES.items()}
_NUMBERED = re.compile(r"(?!shard-)(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
_OF_A_RANK = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_WHAT = "safetensors file"


class _Described(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Header:
    def __init__(self, folder: Folder, name: str, base: int = 0) -> None:
        where = folder.where(name)
        (length,) = struct.unpack("<Q", folder.read(name, base, base + 8))
        if length > MAX_HEADER_BYTES:
            raise DamageError(f"{where} claims an absurd header of {length:,} bytes; copy it again")
        self.entries: dict[str, Entry] = {}
        self.of_unknown_shape: set[str] = set()
        """Parts of tensors whose whole shape the file does not give."""
        with parsing(where, _WHAT):
            self._start = base + 8 + length
            table = msgspec.json.decode(folder.read(name, base + 8, self._start))
            metadata = table.pop("__metadata__", None) or {}
            extras = _extras.read_extras(metadata.get(_extras.KEY), where)
            sharding = msgspec.json.decode(metadata.get(SHARDING_KEY, "{}"))
            own = msgspec.convert(metadata, dict[str, str]).items()
            self.metadata = {key: text for key, text in own if key not in _OUR_KEYS}
            self.is_of_a_rank = SHARDING_KEY in metadata
            for key, described in msgspec.convert(table, dict[str, _Described]).items():
                if cause := _why_no_array(described):
                    self.entries[key] = unreadable(key, cause)
                    continue
                corner = sizes(sharding[key]["saved_offsets"]) if key in sharding else None
                self.entries[key] = self._tensor(name, key, described, corner, extras)
                if corner and key not in extras.shapes:
                    self.of_unknown_shape.add(key)
            self._require_apart(table)
            self.entries |= {value.name: value for value in extras.entries()}

    def _tensor(
        self, file: str, key: str, told: _Described, corner: Shape | None, extras: _extras.Extras
    ) -> Tensor:
        if told.dtype not in _DTYPES:
            raise ValueError(f"{key!r} has the unknown dtype {told.dtype!r}")
        dtype, shape = _DTYPES[told.dtype], sizes(told.shape)
        if told.dtype == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        span = Span(file, *(self._start + offset for offset in sizes(told.data_offsets)))
        if span.length != math.prod(shape) * itemsize_of(dtype):
            raise ValueError(f"{key!r} of shape {shape} claims {span.length:,} bytes")
        stored = extras.crc32.get(key)
        checksum = Checksum(span, "crc32", int(stored, 16)) if stored else None
        piece = Piece(Box.at(corner or [0] * len(shape), shape), span, checksum=checksum)
        return Tensor(key, (key,), sizes(extras.shapes.get(key, piece.box.stop)), dtype, (piece,))

    @staticmethod
    def _require_apart(table: dict[str, dict[str, list[int]]]) -> None:
        reached = 0
        for (start, stop), key in sorted(
            (told["data_offsets"], key) for key, told in table.items()
        ):
            if start < min(reached, stop):
                raise ValueError(f"{key!r} shares its bytes with another tensor")
            reached = max(reached, stop)


def _why_no_array(told: _Described) -> str | None:
    if told.dtype == "F4" and told.shape[-1] % 2:
        return "four-bit floats are held in pairs, and its last axis is odd"
    return "no array library has six-bit floats" if told.dtype.startswith("F6_") else None


def looks_like(head: bytes) -> bool:
    return head[8:9] == b"{"


def is_numbered(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(name))


def is_one_checkpoint(catalogue: Catalogue) -> bool:
    """Any files in a folder can be read together, but only an index or their names make a set."""
    first, *others = names = catalogue.index_files
    if not others or first.endswith(".json") or all(map(_OF_A_RANK.fullmatch, names)):
        return True
    series = {found and (found[1], found[4]) for found in map(_NUMBERED.fullmatch, names)}
    tensors = (entry for entry in catalogue.entries.values() if isinstance(entry, Tensor))
    # Numbered epochs each have every tensor, and numbered shards do not.
    return len(series) == 1 and None not in series and all(len(t.pieces) < 2 for t in tensors)


def read_files(folder: Folder, names: Sequence[str]) -> Catalogue:
    headers = map_in_threads(
        lambda name: Header(folder, name), names, folder.threads_for_small_reads
    )
    catalogue = Catalogue("safetensors", index_files=list(names))
    _merge(folder, catalogue, (entry for own in headers for entry in own.entries.values()))
    catalogue.metadata = {key: text for own in headers for key, text in own.metadata.items()}
    if all(header.is_of_a_rank for header in headers):
        numbers_found = (re.match(r"shard-(\d{1,6})-", name) for name in names)
        catalogue.ranks = max((int(found[1]) for found in numbers_found if found), default=1)
    else:
        _note_repeats(catalogue)
    catalogue.notes.inform(
        "inferred_shape",
        "the shape of {n} {tensor is|tensors are} inferred from the pieces that are there, so a "
        "missing last rank would go unnoticed",
        len(set().union(*(header.of_unknown_shape for header in headers))),
    )
    return catalogue


def read_folder(folder: Folder, names: Sequence[str]) -> Catalogue:
    """With no index, only the files' numbering can tell that one is missing."""
    for found in filter(None, map(_NUMBERED.fullmatch, names)):
        first = 0 if f"{found[1]}00000{found[3]}" in names else 1
        promised = (f"{found[1]}{first + n:05}{found[3]}" for n in range(int(found[4])))
        if absent := [name for name in promised if name not in names]:
            raise DamageError(
                f"{folder.label} lacks {listed(absent)}, and has no index to say what was in "
                "there; put back what is missing"
            )
    return read_files(folder, names)


def files_in_index(folder: Folder, name: str) -> set[str]:
    """Empty if it is damaged."""
    try:
        return set(_homes(folder, name).values())
    except DamageError:
        return set()


def _homes(folder: Folder, name: str) -> dict[str, str]:
    with parsing(folder.where(name), "index of a Hugging Face model"):
        # People edit this file, and `json` takes any encoding that an editor saves it in.
        return msgspec.convert(json.loads(folder.read(name)), _Index).weight_map


def read_index(folder: Folder, name: str) -> Catalogue:
    """Its files are safetensors, or in older models `torch.save` files."""
    homes = _homes(folder, name)
    files = sorted(set(homes.values()))
    is_torch = bool(files) and not files[0].endswith(".safetensors")
    catalogue = Catalogue("torch" if is_torch else "safetensors", index_files=[name, *files])

    def entries_of(file: str) -> Iterable[Entry]:
        if folder.stat(file) is None:
            catalogue.broken[file] = "is missing"
            return ()
        try:
            if is_torch:
                return torch_file.entries_of(folder, file)
            header = Header(folder, file)
            catalogue.metadata |= header.metadata
            return header.entries.values()
        except DamageError:
            catalogue.broken[file] = "is cut short or damaged"
            return ()

    found = zip(
        files, map_in_threads(entries_of, files, folder.threads_for_small_reads), strict=True
    )
    # Of several copies, the one that the index names is read.
    ranked = [(homes.get(entry.name) != file, entry) for file, own in found for entry in own]
    _merge(folder, catalogue, (entry for _, entry in sorted(ranked, key=lambda pair: pair[0])))
    catalogue.lost = {key: file for key, file in homes.items() if key not in catalogue.entries}
    tensors = (key for key, entry in catalogue.entries.items() if isinstance(entry, Tensor))
    catalogue.notes.inform(
        "unindexed",
        "{n} {tensor is|tensors are} in the files but not in the index",
        sum(key not in homes for key in tensors),
    )
    return catalogue


def _note_repeats(catalogue: Catalogue) -> None:
    catalogue.notes.warn(
        REPEATED,
        "{n} {tensor is|tensors are} in several files with no offsets, and taken for copies; "
        "reading is refused where they differ",
        sum(len(e.pieces) > 1 for e in catalogue.entries.values() if isinstance(e, Tensor)),
    )


def _merge(folder: Folder, catalogue: Catalogue, entries: Iterable[Entry]) -> None:
    mentions: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        mentions[entry.name].append(entry)
    for name, (first, *others) in mentions.items():
        parts = [part for part in (first, *others) if isinstance(part, Tensor)]
        if parts and others:
            pieces = tuple(piece for part in parts for piece in part.pieces)
            if len({(part.dtype, len(part.shape)) for part in parts}) > 1:
                raise CheckpointError(
                    f"{name!r} has different dtypes or ranks in "
                    f"{listed(folder.where(piece.span.file) for piece in pieces)}; "
                    "pass one file, or a folder with one checkpoint"
                )
            shape = tuple(map(max, zip(*(part.shape for part in parts), strict=True)))
            with parsing(folder.label, "safetensors checkpoint"):
                first = replace(parts[0], shape=shape, pieces=pieces)
        catalogue.entries[name] = first
