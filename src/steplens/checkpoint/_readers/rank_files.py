"""What formats with a `torch.save` file for each rank share: opening them, and finding copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from steplens.checkpoint import _model
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._errors import DamageError, UnreadableError, parsing
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._model import EntryCatalog, KeyPath, StoredEntry, Tensor
from steplens.checkpoint._pieces import Box, Piece, Shape, Span, row_major_strides
from steplens.checkpoint._readers import torch_file
from steplens.checkpoint._readers.torch_file import TorchFile
from steplens.checkpoint._storage import BaseFolder
from steplens.core.parallel import map_in_threads

_Contents = TypeVar("_Contents")

MAX_RANKS = 1 << 17
_MAX_READ_BYTES = 4 << 20


def open_files(
    folder: BaseFolder, names: Sequence[str], catalog: EntryCatalog
) -> list[TorchFile | None]:
    return read_files(folder, names, catalog, lambda file: file)


def read_files(
    folder: BaseFolder,
    names: Sequence[str],
    catalog: EntryCatalog,
    read: Callable[[TorchFile], _Contents],
) -> list[_Contents | None]:
    """Opens and reads each file, or records why it is broken. Raises if all are."""
    errors = []

    def try_read(name: str) -> _Contents | None:
        try:
            file = torch_file.open_file(folder, name)
        except DamageError as error:
            errors.append(error)
            catalog.broken[name] = "is cut short or damaged" if folder.stat(name) else "is missing"
            return None
        with parsing(file.where, "torch.save file"):
            return read(file)

    contents = map_in_threads(try_read, names, folder.small_read_threads)
    if len(errors) == len(names):
        raise errors[0]
    catalog.index_files += names
    return contents


def lost_piece(file: str, box: Box) -> Piece:
    """A piece that a broken file held. Reading it says what is wrong with that file."""
    return Piece(box, Span(file, 0, 1))


def moved_piece(piece: Piece, part: Box, corner: Shape, itemsize: int) -> Piece:
    """A part of a stored piece, put at a corner of a tensor that may have more leading axes."""
    if part == piece.box and len(corner) == len(part.shape):
        return piece._replace(box=Box.at(corner, part.shape))
    strides = piece.byte_strides(1)
    extra = len(corner) - len(part.shape)
    box = Box.at(corner, (*[1] * extra, *part.shape))
    axes = zip(box.shape, (*[0] * extra, *strides), row_major_strides(box.shape), strict=True)
    followed = tuple(stride if size > 1 else usual for size, stride, usual in axes)
    return piece._replace(
        box=box,
        offset=piece.offset + part.offset_in(piece.box, strides) * itemsize,
        strides=None if followed == row_major_strides(box.shape) else followed,
    )


def content_key(folder: BaseFolder, entry: StoredEntry) -> object:
    """A key that is equal for equal entries of single files.

    A tensor goes by its storage's checksum. It is read only if it has none, or shares the storage.
    """
    if isinstance(entry, Tensor):
        crcs = [(p.strides, _piece_crc(folder, p, entry.itemsize)) for p in entry.pieces]
        return entry.dtype, entry.shape, *crcs
    try:
        return repr(encode_value(entry.load()))
    except UnreadableError as error:
        return str(error)


def _piece_crc(folder: BaseFolder, piece: Piece, itemsize: int) -> int:
    axes = zip(piece.box.shape, piece.byte_strides(itemsize), strict=True)
    length = itemsize + sum((size - 1) * stride for size, stride in axes)
    if piece.checksum and length == piece.span.length:
        return piece.checksum.value
    first = piece.span.start + piece.offset
    value = 0
    for start in range(first, first + length, _MAX_READ_BYTES):
        stop = min(start + _MAX_READ_BYTES, first + length)
        value = crc("crc32", folder.read(piece.span.file, start, stop), value)
    return value


def shared_or_per_rank(
    folder: BaseFolder, by_rank: Mapping[int, StoredEntry]
) -> Iterable[StoredEntry]:
    """One entry if the ranks agree on it, and else each rank's under a name of its own."""
    if len(by_rank) == 1 or len({content_key(folder, each) for each in by_rank.values()}) == 1:
        return [by_rank[min(by_rank)]]
    return _model.per_rank_entries(by_rank)


def merge_ranks(
    folder: BaseFolder, entries: Mapping[int, Iterable[StoredEntry]]
) -> Iterator[StoredEntry]:
    """Each rank's entries as one list. What differs between ranks is kept for each."""
    versions: dict[KeyPath, dict[int, StoredEntry]] = defaultdict(dict)
    for rank, own in entries.items():
        for entry in own:
            versions[entry.path][rank] = entry
    for by_rank in versions.values():
        yield from shared_or_per_rank(folder, by_rank)
