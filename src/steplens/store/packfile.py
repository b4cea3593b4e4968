"""The cache's file format: raw columns that map straight into NumPy, then an index.

    column | column | ... | index (msgpack) | index size, index checksum

Nothing outside the cache reads it, and every change to the code starts a new cache, so it can
change freely.
"""

import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from isal.isal_zlib import crc32

from steplens.core.notes import Note
from steplens.store.capture import ALL_TABLE_TYPES, Capture, CaptureInfo, Tables
from steplens.store.columns import TEXT, Table, Text
from steplens.store.schema import NameColumn, NameIndex, NameTraits

_TRAILER = struct.Struct("<QI")
_ALIGNMENT = 64
_CHECKSUM_CHUNK_BYTES = 120 * 1024


class DamagedError(Exception):
    """The file is not what was written."""


class PackedCapture(msgspec.Struct):
    """Where one capture lies in the file."""

    info: CaptureInfo
    start: int
    end: int
    checksum: int
    blobs: list[tuple[int, int]]


class PackIndex(msgspec.Struct):
    captures: list[PackedCapture]
    notes: list[Note]


def write(file: IO[bytes], contents: Iterable[Capture | Note]) -> PackIndex:
    """Writes each capture as it arrives, so that an archive is never in memory whole."""
    index = PackIndex([], [])
    for item in contents:
        if isinstance(item, Note):
            index.notes.append(item)
        else:
            index.captures.append(_write_capture(file, item))
        del item
    encoded = msgspec.msgpack.encode(index)
    file.write(encoded + _TRAILER.pack(len(encoded), crc32(encoded)))
    return index


def _write_capture(file: IO[bytes], capture: Capture) -> PackedCapture:
    start = file.tell()
    checksum = 0
    blobs = []
    for table in (capture.tables.by_name() | capture.tables.name_tables()).values():
        for piece in _encode_columns(table):
            blobs.append((file.tell(), len(piece)))
            for data in (piece, bytes(-len(piece) % _ALIGNMENT)):
                file.write(data)
                checksum = crc32(data, checksum)
    return PackedCapture(capture.info, start, file.tell(), checksum, blobs)


def _encode_columns(table: Table) -> Iterator[memoryview]:
    """Each column's array, and after that of a text column its distinct values."""
    for name, type_ in table.types().items():
        values = getattr(table, name)
        array = np.ascontiguousarray(values.codes if type_ is TEXT else values, type_.dtype)
        yield array.view(np.uint8).data
        if type_ is TEXT:
            # These are the values of `events.name`, which can be large.
            is_shared = isinstance(table, NameTraits) and name == "name"
            yield memoryview(msgspec.msgpack.encode([] if is_shared else values.values))


def read_index(path: Path) -> PackIndex:
    with _open_mapped(path) as (_, view):
        size, checksum = _TRAILER.unpack(view[-_TRAILER.size :])
        encoded = view[max(0, len(view) - _TRAILER.size - size) : -_TRAILER.size]
    if not size or crc32(encoded) != checksum:
        raise DamagedError
    return msgspec.msgpack.decode(encoded, type=PackIndex)


def read_tables(path: Path, packed: PackedCapture) -> Tables:
    """Maps one capture's tables into memory, after checking that they are what was written."""
    with _open_mapped(path) as (file, view):
        # Read, not mapped, so that columns which nobody uses never count as this process's memory.
        checksum = 0
        for offset in range(file.seek(packed.start), packed.end, _CHECKSUM_CHUNK_BYTES):
            checksum = crc32(file.read(min(_CHECKSUM_CHUNK_BYTES, packed.end - offset)), checksum)
    if checksum != packed.checksum:
        raise DamagedError
    blobs = (view[start : start + size] for start, size in packed.blobs)
    tables: dict[str, Any] = {}
    for table, table_type in ALL_TABLE_TYPES.items():
        columns: dict[str, Any] = {}
        for name, type_ in table_type.types().items():
            columns[name] = np.frombuffer(next(blobs), type_.dtype)
            if type_ is TEXT:
                columns[name] = Text(columns[name], msgspec.msgpack.decode(next(blobs)))
        tables[table] = table_type(**columns)
    text = tables["events"].name
    names = tables.pop("names")
    names = replace(names, name=Text(names.name.codes, text.values))
    index = NameIndex(partial(tuple, (names, tables.pop("compiled_kernels"))))
    tables["events"] = replace(tables["events"], name=NameColumn(text.codes, text.values, index))
    return Tables(**tables)


@contextmanager
def _open_mapped(path: Path) -> Iterator[tuple[IO[bytes], memoryview]]:
    """The file, and a mapping of it that outlives the block."""
    try:
        with path.open("rb", buffering=0) as file:
            yield file, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError, struct.error) as error:
        raise DamagedError from error
