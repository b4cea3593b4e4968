"""PyTorch distributed checkpoints: a pickled index over files of `torch.save` archives."""

import hashlib
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

from steplens.checkpoint import _model
from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import CheckpointError, DamageError, UnreadableError, parsing
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._model import EntryCatalog, KeyPath, NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import Box, Checksum, Piece, Shape, Span, check_sizes, merge_ranges
from steplens.checkpoint._readers import torch_file
from steplens.checkpoint._readers.safetensors import SafetensorsHeader
from steplens.checkpoint._readers.torch_file import ZIP_MAGIC, foreign_name, open_archive, shape_of
from steplens.checkpoint._storage import BaseFolder, SpanFile
from steplens.core.notes import format_list
from steplens.core.parallel import map_in_threads

_Prefetched = Mapping[int, bytes]
_cached_header = lru_cache(4)(SafetensorsHeader)

# An archive's pickle lies within this of its start, and its directory within this of its end.
_EDGE_BYTES = 1024
_MAX_PREFETCH_BYTES = 1 << 20
_MAX_PREFETCHED_ARCHIVES = 1024
# In an entry of a zip's directory.
_CRC_BEFORE_NAME = 30
_STORAGE_NAME = b"archive/data/0"
INDEX = ".metadata"
# Saved without collectives, each rank writes an index of its own.
RANK_INDEX = re.compile(r"__(\d{1,6})\.metadata")
MODULE = "torch.distributed.checkpoint.metadata"
_RANK_FILE = re.compile(r"__(\d{1,6})[_.]")


class _ArchiveFrame(NamedTuple):
    """The zip framing of a piece's data. Most archives have the same, and so need no parsing."""

    head: bytes
    """All the bytes before the storage, without the CRC."""
    crc: int


class _ArchiveEdges:
    """The start and end of each of a file's archives. Those that touch are one read."""

    def __init__(self, folder: BaseFolder, file: str, spans: Iterable[Span]) -> None:
        self._folder = folder
        self._file = file
        ranges = merge_ranges(chain.from_iterable(map(self._edges, spans)), _MAX_PREFETCH_BYTES)
        self._starts = [part.start for part in ranges]
        self._fetched = folder.read_ranges(file, ranges)

    def around(self, span: Span) -> _Prefetched:
        near = (bisect_right(self._starts, edge.start) - 1 for edge in self._edges(span))
        return {self._starts[at]: self._fetched[at] for at in near}

    def frame(self, span: Span, head_bytes: int) -> _ArchiveFrame | None:
        tail = self._read(max(span.start, span.stop - _EDGE_BYTES), span.stop)
        at = tail.rfind(_STORAGE_NAME) - _CRC_BEFORE_NAME
        if at < 0:
            return None
        crc = tail[at : at + 4]
        head = self._read(span.start, min(span.start + head_bytes, span.stop))
        return _ArchiveFrame(head.replace(crc, b""), int.from_bytes(crc, "little"))

    def _read(self, start: int, stop: int) -> bytes:
        at = bisect_right(self._starts, start) - 1
        found = self._fetched[at][start - self._starts[at] : stop - self._starts[at]]
        return found if len(found) == stop - start else self._folder.read(self._file, start, stop)

    @staticmethod
    def _edges(span: Span) -> tuple[range, range]:
        start, stop = span[1:3]
        head = range(start, min(start + _EDGE_BYTES, stop))
        return head, range(max(start, stop - _EDGE_BYTES), stop)


class _ArchiveResolver:
    def __init__(self, folder: BaseFolder, is_thorough: bool) -> None:
        self._folder = folder
        self._is_thorough = is_thorough
        self._parsed: dict[tuple[str, Shape, int], tuple[bytes, int, Piece]] = {}

    def resolve(self, tensor: Tensor, piece: Piece, edges: _ArchiveEdges) -> Piece:
        span = piece.span
        key = (tensor.dtype, piece.box.shape, span.length)
        if (parsed := self._parsed.get(key)) and span.is_plain:
            head, skipped, like = parsed
            if (frame := edges.frame(span, skipped)) and frame.head == head:
                start = span.start + skipped
                data = Span(span.file, start, start + like.span.length)
                checksum = Checksum(data, "crc32", frame.crc) if frame.crc else None
                is_big = like.is_big_endian
                return Piece(piece.box, data, like.offset, like.strides, checksum, False, is_big)
        found = self._parse(tensor, piece, edges.around(span))
        if found.checksum and not self._is_thorough:
            skipped = found.span.start - span.start
            frame = edges.frame(span, skipped)
            if frame and frame.crc == found.checksum.value:
                self._parsed[key] = (frame.head, skipped, found)
        return found

    def _parse(self, tensor: Tensor, piece: Piece, ahead: _Prefetched) -> Piece:
        span = piece.span
        dtype = None
        found = None
        if span.codec or ZIP_MAGIC.startswith(SpanFile(self._folder, span, ahead).read(4)):
            file = open_archive(self._folder, span, ahead)
            if view := torch_file.view_of(file.root):
                dtype = view.dtype
                found = file.piece(view)
        else:
            # With SerializationFormat.SAFETENSORS, one such file follows a shard's other values.
            stored = _cached_header(self._folder, span.file, span.start).entries[tensor.name]
            if isinstance(stored, Tensor):
                dtype = stored.dtype
                found = stored.pieces[0]
        if found is None or (dtype, found.box.shape) != (tensor.dtype, piece.box.shape):
            raise ValueError(f"it does not hold the {tensor.name}{piece.box} that the index says")
        return found._replace(box=piece.box)


def resolve_archives(
    folder: BaseFolder, wanted: Sequence[tuple[Tensor, Piece]], is_thorough: bool
) -> list[Piece]:
    """Finds the data of each piece inside its archive.

    If `is_thorough`, every archive is parsed, which also finds damage that only PyTorch would trip
    on.
    """
    resolver = _ArchiveResolver(folder, is_thorough)
    by_file = defaultdict(list)
    for index, (_, piece) in enumerate(wanted):
        by_file[piece.span.file].append(index)

    def in_file(file: str) -> list[tuple[int, Piece]]:
        found = []
        for first in range(0, len(by_file[file]), _MAX_PREFETCHED_ARCHIVES):
            indexes = by_file[file][first : first + _MAX_PREFETCHED_ARCHIVES]
            edges = _ArchiveEdges(folder, file, (wanted[index][1].span for index in indexes))
            with parsing(folder.where(file), "DCP shard"):
                found += [(index, resolver.resolve(*wanted[index], edges)) for index in indexes]
        return found

    by_index = map_in_threads(in_file, list(by_file), folder.small_read_threads)
    located = dict(chain.from_iterable(by_index))
    return [located[index] for index in range(len(wanted))]


def _merge_rank_indexes(
    folder: BaseFolder, indexes: Mapping[int, Sequence[StoredEntry]]
) -> Iterator[StoredEntry]:
    """Merges the ranks' own indexes. As in `save`, state that differs is kept for each rank."""
    by_name: dict[str, dict[int, StoredEntry]] = defaultdict(dict)
    for rank, entries in sorted(indexes.items()):
        for entry in entries:
            by_name[entry.name][rank] = entry
    compared = {
        n for n, ranks in by_name.items() if len(ranks) > 1 and all(map(_is_whole, ranks.values()))
    }
    keys = {
        rank: _content_keys(folder, [entry for entry in entries if entry.name in compared])
        for rank, entries in indexes.items()
    }
    for name, by_rank in by_name.items():
        versions = {keys[rank].get(name): entry for rank, entry in by_rank.items()}
        if len(versions) > 1 and not _are_equal_values([*versions.values()]):
            yield from _model.per_rank_entries(by_rank)
        else:
            yield _merge_entries([*by_rank.values()])


def _is_whole(entry: StoredEntry) -> bool:
    return isinstance(entry, NonTensor) or sum(p.box.size for p in entry.pieces) == entry.box.size


def _content_keys(folder: BaseFolder, entries: Sequence[StoredEntry]) -> dict[str, object]:
    """A key for each entry's name that is equal for equal bytes."""
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    keys: dict[str, object] = {tensor.name: (tensor.dtype, tensor.shape) for tensor in tensors}
    pieces = [(t, piece) for t in tensors for piece in t.pieces]
    archives = {e.name: e.archive for e in entries if isinstance(e, NonTensor) and e.archive}
    try:
        located = resolve_archives(folder, pieces, is_thorough=False)
        for (tensor, _), piece in zip(pieces, located, strict=True):
            keys[tensor.name] = keys[tensor.name], piece.checksum and piece.checksum.value
        keys |= _digests(folder, archives)
    except DamageError:
        # What is lost cannot be taken to equal another rank's. Reading it will say why.
        keys |= dict.fromkeys([*archives, *(tensor.name for tensor, _ in pieces)])
    return keys


def _digests(folder: BaseFolder, archives: Mapping[str, Span]) -> dict[str, bytes]:
    """A hash of each value's archive. A file's values lie together, so they take one read."""
    by_file: dict[str, dict[str, Span]] = defaultdict(dict)
    for name, span in archives.items():
        by_file[span.file][name] = span
    digests = {}
    for file, spans in by_file.items():
        ranges = merge_ranges((range(s.start, s.stop) for s in spans.values()), _MAX_PREFETCH_BYTES)
        ahead = {part.start: folder.read(file, part.start, part.stop) for part in ranges}
        for name, span in spans.items():
            digests[name] = hashlib.sha256(SpanFile(folder, span, ahead).read()).digest()
    return digests


def _are_equal_values(entries: Sequence[StoredEntry]) -> bool:
    """Whether all are equal non-tensors. Their pickles may still differ, as those of a set do."""
    values = [entry for entry in entries if isinstance(entry, NonTensor)]
    if len(values) < len(entries):
        return False
    try:
        first = repr(encode_value(values[0].load()))
        return all(repr(encode_value(value.load())) == first for value in values[1:])
    except (DamageError, UnreadableError):
        return False


def _merge_entries(entries: Sequence[StoredEntry]) -> StoredEntry:
    first = entries[0]
    parts = [entry for entry in entries if isinstance(entry, Tensor)]
    if len(entries) == 1 or not isinstance(first, Tensor):
        return first
    if len({(part.dtype, part.shape) for part in parts}) > 1:
        raise ValueError(f"its ranks disagree about the shape of {first.name!r}")
    return replace(first, pieces=tuple(piece for part in parts for piece in part.pieces))


def shard_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def read(
    folder: BaseFolder, indexes: Sequence[str], flattened: dict[str, Shape] | None = None
) -> EntryCatalog:
    """Reads the index of the whole job, or those that each of its ranks wrote.

    `flattened` gets the true shape of each tensor that Megatron has stored flattened.
    """
    catalog = EntryCatalog("dcp", index_files=list(indexes))
    by_rank = {}
    for index in indexes:
        with parsing(folder.where(index), "DCP index"):
            by_rank[_rank_of(index)], files = _read_index(folder, index, flattened)
        catalog.ranks = max([catalog.ranks, *(_rank_of(file) + 1 for file in files)])
    # A rank that had nothing to write leaves an empty shard, which no index names.
    while (idle := folder.stat(shard_name(catalog.ranks))) and not idle.size:
        catalog.ranks += 1
    if INDEX not in indexes:
        _note_absent_indexes(folder, catalog, by_rank)
    with parsing(folder.label, "DCP checkpoint"):
        catalog.extend(by_rank[0] if INDEX in indexes else _merge_rank_indexes(folder, by_rank))
    return catalog


def _rank_of(file: str) -> int:
    return int(found[1]) if (found := _RANK_FILE.match(file)) else 0


def _note_absent_indexes(
    folder: BaseFolder, catalog: EntryCatalog, present: Container[int]
) -> None:
    """Records the ranks whose index is missing. No other says what they held, so no hole shows."""
    ranks = {_rank_of(name) for name in folder.names() if _RANK_FILE.match(name)}
    catalog.ranks = max([catalog.ranks, *(rank + 1 for rank in ranks)])
    absent = [f"__{rank}{INDEX}" for rank in range(catalog.ranks) if rank not in present]
    catalog.broken |= dict.fromkeys(absent, "is missing")
    message = f"{folder.label} lacks {format_list(absent)}, and so whatever only those ranks saved"
    catalog.notes.warn("missing_index", message, len(absent))


def _read_index(
    folder: BaseFolder, index: str, flattened: dict[str, Shape] | None
) -> tuple[list[StoredEntry], set[str]]:
    where = folder.where(index)
    root, _ = torch_file.unpickle_inert(folder.read(index), where)
    if (name := foreign_name(root)) != f"{MODULE}.Metadata":
        if name is None:
            raise ValueError("it holds something else")
        raise UnreadableError(
            f"{where} is a pickle that would call {name}, so it was refused and nothing was run; "
            "pass a checkpoint as PyTorch wrote it"
        )
    spans = {}
    for key, info in root.state["storage_data"].items():
        corner = key.state.get("offset")
        corner = None if corner is None else shape_of(corner)
        spans[key.state["fqn"], corner] = _parse_span(where, info.state)
    files = {span.file for span in spans.values()}
    for file in files:
        folder.require_inside(file)

    for name, stated in (root.state.get("mcore_data") or {}).items():
        if flattened is not None and (shape := stated.get("nd_reformulated_orig_global_shape")):
            flattened[name] = shape_of(shape)
    paths = root.state.get("planner_data")
    entries: list[StoredEntry] = []
    for name, metadata in root.state["state_dict_metadata"].items():
        path = _parse_path(name, paths.get(name) if isinstance(paths, dict) else None)
        if foreign_name(metadata) == f"{MODULE}.BytesStorageMetadata":
            span = spans[name, None]
            entries.append(NonTensor(name, path, partial(load_value, folder, span), span))
        else:
            entries.append(_parse_tensor(name, path, metadata.state, spans))
    return entries, files


def _parse_span(where: str, info: dict[str, Any]) -> Span:
    start, length = check_sizes([info["offset"], info["length"]])
    transforms = list(info.get("transform_descriptors") or ())
    if transforms not in ([], ["stream.zstd/1"]):
        raise CheckpointError(
            f"{where} uses the extension {str(transforms[0])[:80]!r}, which only its own code can "
            "undo; save it without"
        )
    return Span(info["relative_path"], start, start + length, "zstd" if transforms else None)


def _parse_path(name: str, stated: Any) -> KeyPath:
    if not isinstance(name, str):
        raise ValueError("a name is no text")
    is_valid = isinstance(stated, tuple) and all(type(key) in (str, int) for key in stated)
    return stated if is_valid and _model.dotted_name(stated) == name else (name,)


def _parse_tensor(
    name: str, path: KeyPath, metadata: dict[str, Any], spans: Mapping[Any, Span]
) -> Tensor:
    properties = metadata["properties"].state
    stated = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := torch_file.dtype_of(stated)) is None:
        raise ValueError(f"{name!r} has the unknown dtype {foreign_name(stated)}")
    pieces = []
    for chunk in metadata["chunks"]:
        box = Box.at(shape_of(chunk.state["offsets"]), shape_of(chunk.state["sizes"]))
        if span := spans.get((name, box.start)):
            if span.is_plain and box.size * itemsize_of(dtype) > span.length:
                raise ValueError(f"{name}{box} claims more than its {span.length:,} bytes")
            pieces.append(Piece(box, span, is_archive=True))
    return Tensor(name, path, shape_of(metadata["size"]), dtype, tuple(pieces))


def load_value(
    folder: BaseFolder,
    span: Span,
    wrap: _model.WrapTensor,
    other: torch_file.Substitute | None = None,
) -> Any:
    with parsing(folder.where(span.file), "DCP shard"):
        file = open_archive(folder, span, {span.start: folder.read(*span[:3])})
    return file.value(file.root, wrap, other)
