"""Finds the bytes of DCP's pieces inside their archives, when a read first needs them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from steplens.checkpoint._boxes import Shape
from steplens.checkpoint._errors import parsing
from steplens.checkpoint._model import Checksum, Piece, Span, Tensor
from steplens.checkpoint._ranges import united
from steplens.checkpoint._readers.safetensors import Header
from steplens.checkpoint._readers.torch_file import ZIP_MAGIC, open_archive
from steplens.checkpoint._readers.torch_objects import view_of
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._streams import Window
from steplens.core.parallel import map_in_threads

# An archive's pickle lies within this of its start, and its directory within this of its end.
_EDGE_BYTES = 1024
_MAX_FETCHED_AHEAD = 1 << 20
# In an entry of a zip's directory.
_CRC_BEFORE_NAME = 30
_STORAGE_NAME = b"archive/data/0"

Ahead = Mapping[int, bytes]


class _Frame(NamedTuple):
    """What surrounds a piece's data. Most archives are alike in it, and so need no parsing."""

    head: bytes
    """All before the storage, without the CRC."""
    crc: int

    @classmethod
    def of(cls, window: Window, span: Span, head_bytes: int) -> "_Frame | None":
        window.seek(max(0, span.length - _EDGE_BYTES))
        tail = window.read()
        at = tail.rfind(_STORAGE_NAME) - _CRC_BEFORE_NAME
        if at < 0:
            return None
        window.seek(0)
        crc = tail[at : at + 4]
        return cls(window.read(head_bytes).replace(crc, b""), int.from_bytes(crc, "little"))


class _Locator:
    def __init__(self, folder: Folder, is_thorough: bool) -> None:
        self._folder, self._is_thorough = folder, is_thorough
        self._parsed: dict[tuple[str, Shape, int], tuple[bytes, int, Piece]] = {}

    def located(self, tensor: Tensor, piece: Piece, ahead: Ahead) -> Piece:
        span, window = piece.span, Window(self._folder, piece.span, ahead)
        key = (tensor.dtype, piece.box.shape, span.length)
        if key in self._parsed and span.is_plain:
            head, skipped, like = self._parsed[key]
            if (frame := _Frame.of(window, span, skipped)) and frame.head == head:
                own = Span(span.file, span.start + skipped, span.start + skipped + like.span.length)
                checksum = Checksum(own, "crc32", frame.crc) if frame.crc else None
                return like._replace(box=piece.box, span=own, checksum=checksum)
        found = self._parse(tensor, piece, ahead)
        if found.checksum and not self._is_thorough:
            skipped = found.span.start - span.start
            if (frame := _Frame.of(window, span, skipped)) and frame.crc == found.checksum.value:
                self._parsed[key] = (frame.head, skipped, found)
        return found

    def _parse(self, tensor: Tensor, piece: Piece, ahead: Ahead) -> Piece:
        span, dtype, found = piece.span, None, None
        if span.codec or ZIP_MAGIC.startswith(Window(self._folder, span, ahead).read(4)):
            file = open_archive(self._folder, span, ahead)
            if view := view_of(file.root):
                dtype, found = view.dtype, file.piece(view)
        else:
            # With SerializationFormat.SAFETENSORS, one such file follows a shard's other values.
            stored = _header(self._folder, span.file, span.start).entries[tensor.name]
            if isinstance(stored, Tensor):
                dtype, found = stored.dtype, stored.pieces[0]
        if found is None or (dtype, found.box.shape) != (tensor.dtype, piece.box.shape):
            raise ValueError(f"it does not hold the {tensor.name}{piece.box} that the index says")
        return found._replace(box=piece.box)


_header = lru_cache(4)(Header)


def locate(
    folder: Folder, wanted: Sequence[tuple[Tensor, Piece]], is_thorough: bool
) -> list[Piece]:
    """The end of one archive and the start of the next are one read.

    If thorough, every archive is parsed, which also finds damage that only PyTorch would trip on.
    """
    locator, by_file = _Locator(folder, is_thorough), defaultdict(list)
    for index, (_, piece) in enumerate(wanted):
        by_file[piece.span.file].append(index)

    def in_file(file: str) -> list[tuple[int, Piece]]:
        edges = {index: _edges(wanted[index][1].span) for index in by_file[file]}
        ranges = united(chain.from_iterable(edges.values()), _MAX_FETCHED_AHEAD)
        fetched = [folder.read(file, part.start, part.stop) for part in ranges]
        starts, found = [part.start for part in ranges], []
        with parsing(folder.where(file), "DCP shard"):
            for index, own in edges.items():
                near = (bisect_right(starts, edge.start) - 1 for edge in own)
                ahead = {starts[at]: fetched[at] for at in near}
                found.append((index, locator.located(*wanted[index], ahead)))
        return found

    by_index = map_in_threads(in_file, list(by_file), folder.threads_for_small_reads)
    located = dict(chain.from_iterable(by_index))
    return [located[index] for index in range(len(wanted))]


def _edges(span: Span) -> list[range]:
    whole = range(span.start, span.stop)
    return [whole[:_EDGE_BYTES], whole[-_EDGE_BYTES:]]
