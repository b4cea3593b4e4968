"""TensorFlow's tensor bundles, sliced variables and DTensor saves included."""

import math
import re
import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import itemsize_of
from steplens.checkpoint._errors import parsing
from steplens.checkpoint._model import (
    Catalogue,
    Checksum,
    Entry,
    Piece,
    Span,
    Tensor,
    Value,
    sizes,
    unreadable,
)
from steplens.checkpoint._readers import sorted_table
from steplens.checkpoint._storage.folder import Folder
from steplens.core.dtypes import DTYPES
from steplens.core.wire import BYTES, FIXED32, VARINT, Message, varint

_DTYPES_BY_NUMBER = {number: name for name, row in DTYPES.items() for number in row.tensorflow}
_DTYPES_BY_NUMBER[7] = "string"
_CRC_FIELD = 6
_WHAT = "TensorFlow checkpoint index"


def read(folder: Folder, index: str) -> Catalogue:
    catalogue = Catalogue("tensorflow", index_files=[index])
    with parsing(folder.where(index), _WHAT):
        table = dict(sorted_table.items(folder.read(index)))
        header = Message(table.pop(b""))
        catalogue.ranks = header.whole(1)
        bundle = _Bundle(folder, index.removesuffix(".index"), header, table)
        for key in table:
            if not key.startswith(b"\0"):
                catalogue.add(bundle.entry(key))
    return catalogue


class _Bundle:
    def __init__(self, folder: Folder, prefix: str, header: Message, table: dict[bytes, bytes]):
        self._folder, self._prefix, self._table = folder, prefix, table
        self._shards, self._is_big_endian = header.whole(1), header.whole(2) == 1

    def entry(self, key: bytes) -> Entry:
        name, told = key.decode(errors="backslashreplace"), Message(self._table[key])
        shape = sizes(axis.whole(1) for axis in told.message(2).messages(2))
        if (dtype := _DTYPES_BY_NUMBER.get(told.whole(1))) is None:
            return unreadable(name, f"only TensorFlow can decode its dtype number {told.whole(1)}")
        stored = [(Box.whole(shape), key)]
        if slices := told.messages(7):
            stored = [_slice(key, shape, each.messages(1)) for each in slices]
        pieces = [self._piece(box, self._table[own]) for box, own in stored if own in self._table]
        if dtype == "string":
            return Value(name, (name,), partial(self._strings, shape, pieces), shape=shape)
        for piece in pieces:
            if piece.span.length != piece.box.size * itemsize_of(dtype):
                raise ValueError(f"{name}{piece.box} claims {piece.span.length:,} bytes")
        return Tensor(name, (name,), shape, dtype, tuple(pieces))

    def _piece(self, box: Box, described: bytes) -> Piece:
        told = Message(described)
        shard, start, length = sizes(map(told.whole, (3, 4, 5)))
        span = Span(f"{self._prefix}.data-{shard:05}-of-{self._shards:05}", start, start + length)
        checksum = Checksum(span, "crc32c", sorted_table.unmasked(_stored_crc(described)))
        return Piece(box, span, checksum=checksum, is_big_endian=self._is_big_endian)

    def _strings(self, shape: Shape, pieces: Sequence[Piece], _: object) -> Any:
        """An array of `bytes` objects."""
        parts = [self._part_of_strings(piece) for piece in pieces]
        with parsing(self._folder.where(f"{self._prefix}.index"), _WHAT):
            if sum(map(len, parts)) != math.prod(shape):
                raise ValueError("slices of a string tensor are missing")
            strings = np.empty(shape, object)
            for piece, part in zip(pieces, parts, strict=True):
                place = piece.box.within(Box.whole(shape))
                strings[place] = np.array(part, object).reshape(piece.box.shape)
        return strings

    def _part_of_strings(self, piece: Piece) -> list[bytes]:
        data, lengths, at = self._folder.read(*piece.span[:3]), [], 0
        with parsing(self._folder.where(piece.span.file), "TensorFlow data file"):
            for _ in range(piece.box.size):
                length, at = varint(data, at)
                lengths.append(length)
            # The checksum takes the lengths as 32-bit numbers, not as they are stored.
            covered = struct.pack(f"<{len(lengths)}I", *lengths) + data[at:]
            if piece.checksum and crc("crc32c", covered) != piece.checksum.value:
                raise ValueError("a string tensor fails its checksum")
        ends = list(accumulate(lengths, initial=at + 4))
        return [data[start:stop] for start, stop in pairwise(ends)]


def _stored_crc(message: bytes) -> int:
    """`Message` takes 32-bit fields for floats, which would alter those that spell a NaN."""
    at = 0
    while at < len(message):
        tag, at = varint(message, at)
        if tag == _CRC_FIELD << 3 | FIXED32:
            return int.from_bytes(message[at : at + 4], "little")
        if tag & 7 not in (VARINT, BYTES):
            break
        value, at = varint(message, at)
        at += value if tag & 7 == BYTES else 0
    return 0


def _slice(name: bytes, shape: Shape, extents: Sequence[Message]) -> tuple[Box, bytes]:
    """A slice's box, and the key of its own entry."""
    bounds = [(e.whole(1), e.whole(2) if 2 in e.values else -1) for e in extents]
    lengths = [n if length < 0 else length for (_, length), n in zip(bounds, shape, strict=True)]
    box = Box.at(sizes(start for start, _ in bounds), lengths)
    escaped = re.sub(rb"[\0\xff]", lambda found: found[0] + bytes([255 - found[0][0]]), name)
    rank = bytes([1, len(bounds)]) if bounds else b"\0"
    numbers = b"".join(_ordered(number) for bound in bounds for number in bound)
    return box, b"\0" + escaped + b"\0\1" + rank + numbers


def _ordered(number: int) -> bytes:
    """Two's complement in n bytes of which 7n bits count, and the top n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size)
