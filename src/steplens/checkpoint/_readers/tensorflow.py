"""TensorFlow's tensor bundles, sliced variables and DTensor saves included."""

import math
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import parsing
from steplens.checkpoint._model import EntryCatalog, NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import Box, Checksum, Piece, Shape, Span, check_sizes
from steplens.checkpoint._storage import BaseFolder
from steplens.core.dtypes import DTYPES
from steplens.core.wire import FIXED32, Message, field_at, varint

_TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
# A key shares its start with the one before, but every 16th is written whole.
_MAX_KEY_BYTES_PER_BYTE = 64
_MASK_DELTA = 0xA282EAD8
_DTYPES_BY_NUMBER = {number: name for name, row in DTYPES.items() for number in row.tensorflow}
_DTYPES_BY_NUMBER[7] = "string"
_CRC_FIELD = 6
_WHAT = "TensorFlow checkpoint index"


def _unmask_crc(stored: int) -> int:
    """Undoes the rotation and offset with which LevelDB and TensorFlow store a CRC."""
    rotated = (stored - _MASK_DELTA) % 2**32
    return (rotated >> 17 | rotated << 15) % 2**32


def _table_items(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of a LevelDB sorted table, which is the index of a TensorFlow bundle."""
    if not table.endswith(_TABLE_MAGIC):
        raise ValueError("its end is missing")
    footer = table[-_FOOTER_BYTES:]
    _, after_metaindex = varint(footer, varint(footer, 0)[1])
    reached = 0
    for _, handle in _block_items(table, _block_extent(footer[after_metaindex:])):
        if (extent := _block_extent(handle)).start < reached:
            raise ValueError("its blocks overlap")
        reached = extent.stop + 1
        yield from _block_items(table, extent)


def _block_extent(handle: bytes) -> range:
    start, at = varint(handle, 0)
    size, _ = varint(handle, at)
    if min(start, size) < 0:
        raise ValueError("a block has a negative offset or length")
    return range(start, start + size)


def _block_items(table: bytes, extent: range) -> Iterator[tuple[bytes, bytes]]:
    size = len(extent)
    compression, stored = struct.unpack_from("<BI", table, extent.stop)
    if crc("crc32c", table[extent.start : extent.stop + 1]) != _unmask_crc(stored):
        raise ValueError("a block fails its checksum")
    if compression:
        raise ValueError("it is compressed, which TensorFlow never does")
    block = table[extent.start : extent.stop]
    (restarts,) = struct.unpack("<I", block[-4:])
    at = 0
    key = b""
    budget = _MAX_KEY_BYTES_PER_BYTE * size
    while at < size - 4 * (restarts + 1):
        shared, at = varint(block, at)
        fresh, at = varint(block, at)
        length, at = varint(block, at)
        if min(shared, fresh, length) < 0:
            raise ValueError("an entry has a negative length")
        key = key[:shared] + block[at : at + fresh]
        if (budget := budget - len(key)) < 0:
            raise ValueError("its keys unfold into far more bytes than it has")
        at += fresh + length
        yield key, block[at - length : at]


def read(folder: BaseFolder, index: str) -> EntryCatalog:
    catalog = EntryCatalog("tensorflow", index_files=[index])
    with parsing(folder.where(index), _WHAT):
        table = dict(_table_items(folder.read(index)))
        header = Message(table.pop(b""))
        catalog.ranks = header.whole(1)
        bundle = _Bundle(folder, index.removesuffix(".index"), header, table)
        catalog.extend(bundle.entry(key) for key in table if not key.startswith(b"\0"))
    return catalog


class _Bundle:
    def __init__(self, folder: BaseFolder, prefix: str, header: Message, table: dict[bytes, bytes]):
        self._folder = folder
        self._prefix = prefix
        self._table = table
        self._shards = header.whole(1)
        self._is_big_endian = header.whole(2) == 1

    def entry(self, key: bytes) -> StoredEntry:
        name = key.decode(errors="backslashreplace")
        message = Message(self._table[key])
        shape = check_sizes(axis.whole(1) for axis in message.message(2).messages(2))
        if (dtype := _DTYPES_BY_NUMBER.get(message.whole(1))) is None:
            cause = f"only TensorFlow can decode its dtype number {message.whole(1)}"
            return NonTensor.unreadable((name,), cause)
        stored = [(Box.whole(shape), key)]
        if slices := message.messages(7):
            stored = [_parse_slice(key, shape, each.messages(1)) for each in slices]
        pieces = [self._piece(box, self._table[at]) for box, at in stored if at in self._table]
        if dtype == "string":
            return NonTensor(name, (name,), partial(self._strings, shape, pieces), shape=shape)
        for piece in pieces:
            if piece.span.length != piece.box.size * itemsize_of(dtype):
                raise ValueError(f"{name}{piece.box} claims {piece.span.length:,} bytes")
        return Tensor(name, (name,), shape, dtype, tuple(pieces))

    def _piece(self, box: Box, serialized: bytes) -> Piece:
        message = Message(serialized)
        shard, start, length = check_sizes(map(message.whole, (3, 4, 5)))
        span = Span(f"{self._prefix}.data-{shard:05}-of-{self._shards:05}", start, start + length)
        checksum = Checksum(span, "crc32c", _unmask_crc(_stored_crc(serialized)))
        return Piece(box, span, checksum=checksum, is_big_endian=self._is_big_endian)

    def _strings(self, shape: Shape, pieces: Sequence[Piece], _: object) -> Any:
        """Loads a tensor of strings as an array of `bytes` objects."""
        parts = [self._part_of_strings(piece) for piece in pieces]
        with parsing(self._folder.where(f"{self._prefix}.index"), _WHAT):
            if sum(map(len, parts)) != math.prod(shape):
                raise ValueError("slices of a string tensor are missing")
            strings = np.empty(shape, object)
            for piece, part in zip(pieces, parts, strict=True):
                slices = piece.box.within(Box.whole(shape))
                strings[slices] = np.array(part, object).reshape(piece.box.shape)
        return strings

    def _part_of_strings(self, piece: Piece) -> list[bytes]:
        data = self._folder.read(*piece.span[:3])
        lengths = []
        at = 0
        with parsing(self._folder.where(piece.span.file), "TensorFlow data file"):
            for _ in range(piece.box.size):
                length, at = varint(data, at)
                lengths.append(length)
            # The checksum takes the lengths as 32-bit numbers, not as they are stored.
            covered = struct.pack(f"<{len(lengths)}I", *lengths) + data[at:]
            if piece.checksum and crc("crc32c", covered) != piece.checksum.value:
                raise ValueError("a string tensor fails its checksum")
        ends = accumulate(lengths, initial=at + 4)
        return [data[start:stop] for start, stop in pairwise(ends)]


def _stored_crc(message: bytes) -> int:
    """Reads an entry's CRC. `Message` decodes 32-bit fields as floats, which would alter a NaN."""
    at = 0
    while at < len(message):
        tag, _, start, at = field_at(message, at)
        if tag == _CRC_FIELD << 3 | FIXED32:
            return int.from_bytes(message[start:at], "little")
    return 0


def _parse_slice(name: bytes, shape: Shape, extents: Sequence[Message]) -> tuple[Box, bytes]:
    """A slice's box, and the key of its own entry."""
    bounds = [(e.whole(1), e.whole(2) if 2 in e.values else -1) for e in extents]
    lengths = [n if length < 0 else length for (_, length), n in zip(bounds, shape, strict=True)]
    box = Box.at(check_sizes(start for start, _ in bounds), lengths)
    escaped = re.sub(rb"[\0\xff]", lambda found: found[0] + bytes([255 - found[0][0]]), name)
    rank = bytes([1, len(bounds)]) if bounds else b"\0"
    numbers = b"".join(_encode_ordered(number) for bound in bounds for number in bound)
    return box, b"\0" + escaped + b"\0\1" + rank + numbers


def _encode_ordered(number: int) -> bytes:
    """A number in a slice's key: n bytes of two's complement, with the top n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size, "big")
