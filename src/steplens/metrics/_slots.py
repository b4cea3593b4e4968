"""The files through which a machine's processes share their metrics.

Each process locks one slot and is its only writer. The lock ends with the process, and the next
one to start takes the slot over and counts on in it. So a dead worker's counts stay, nothing is
ever compacted under a reader, and there are only as many files as processes ran at once.

A slot is a header and then records, each a key and its words. A record exists once the header's
length covers it, so a kill at any instant leaves a sound file.
"""

import collections
import fcntl
import json
import mmap
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, get_args

from steplens.core.versions import Self
from steplens.metrics._definition import Definition, Kind, Labels

SUFFIX = ".metrics"
_MAGIC = b"steplens-slot-1\n"
_HEADER = struct.Struct(f"{len(_MAGIC)}sQ")
_RECORD = struct.Struct("III4x")
# The file is sparse, and is mapped once, so that cells' addresses never change.
_SIZE = 32 << 20
_MAX_SLOTS = 4096
_OPEN_FLAGS = os.O_NONBLOCK | os.O_NOFOLLOW


class DamagedSlotError(Exception):
    pass


class StoredDefinition(NamedTuple):
    definition: Definition
    description: str
    time_ns: int
    offset: int


class StoredCell(NamedTuple):
    declared: StoredDefinition
    labels: Labels
    words: memoryview


class Slot:
    def __init__(self, path: Path, lock: int) -> None:
        self._lock = lock
        self._definitions: dict[Definition, int] = {}
        self._words: dict[tuple[Definition, Labels], memoryview] = {}
        self._cells = collections.Counter[Definition]()
        # A mapping holds its file open, in forked children too, so it must not hold the lock.
        with path.open("r+b", buffering=0) as file:
            if is_new := not _used_bytes(lock):
                file.truncate(_SIZE)
                _reserve(lock, 0, _HEADER.size)
            elif os.fstat(lock).st_size != _SIZE:
                raise DamagedSlotError
            self._memory = memoryview(mmap.mmap(file.fileno(), _SIZE))
        self._used = self._memory[len(_MAGIC) : _HEADER.size].cast("Q")
        if is_new:
            os.pwrite(lock, _HEADER.pack(_MAGIC, _HEADER.size), 0)
        for declared, labels, words in _read_cells(self._memory[: self._used[0]]):
            self._words[declared.definition, labels] = words
            self._cells[declared.definition] += 1
            self._definitions[declared.definition] = declared.offset

    @classmethod
    def claim(cls, folder: Path) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(_MAX_SLOTS):
            path = folder / f"slot{number}{SUFFIX}"
            with ExitStack() as undo:
                try:
                    lock = os.open(path, os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, 0o666)
                except OSError:
                    if os.path.lexists(path):
                        continue
                    raise
                undo.callback(os.close, lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    slot = cls(path, lock)
                except (BlockingIOError, DamagedSlotError):
                    continue
                undo.pop_all()
                return slot
        raise OSError(f"all {_MAX_SLOTS} slots are taken")

    def release(self) -> None:
        os.close(self._lock)

    def has_room(self, definition: Definition, labels: Labels, max_cells: int) -> bool:
        """Whether a cell fits. Earlier owners' cells count, or new labels would grow forever."""
        return (definition, labels) in self._words or self._cells[definition] < max_cells

    def words(self, definition: Definition, description: str, labels: Labels) -> memoryview:
        if definition not in self._definitions:
            start = self._used[0]
            self._append([*definition, description, time.time_ns()], b"")
            self._definitions[definition] = start
        if (definition, labels) not in self._words:
            key = [self._definitions[definition], labels]
            self._words[definition, labels] = self._append(key, bytes(definition.empty()))
            self._cells[definition] += 1
        return self._words[definition, labels]

    def _append(self, fields: list[object], words: bytes) -> memoryview:
        key = json.dumps(fields).encode()
        key += b" " * (-len(key) % 8)
        record = _RECORD.pack(len(key), len(words), zlib.crc32(key)) + key + words
        start = self._used[0]
        if (end := start + len(record)) > _SIZE:
            raise OSError("the slot is full")
        _reserve(self._lock, start, len(record))
        self._memory[start:end] = record
        self._used[0] = end
        return self._memory[end - len(words) : end]


def is_taken(path: Path) -> bool:
    file = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(file)
    return False


def read_slot(path: Path) -> Iterator[StoredCell]:
    """Yields a slot's cells up to any damage, and then raises `DamagedSlotError`."""
    file = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    try:
        length = _used_bytes(file)
        data = os.pread(file, length, 0)
    finally:
        os.close(file)
    yield from _read_cells(memoryview(data))
    if len(data) < length:
        raise DamagedSlotError


def _used_bytes(file: int) -> int:
    """The length that the slot's header gives; 0 while the slot is being created."""
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise DamagedSlotError
    header = os.pread(file, _HEADER.size, 0)
    if not any(header):
        return 0
    magic, length = _HEADER.unpack(header.ljust(_HEADER.size))
    if magic != _MAGIC or not _HEADER.size <= length <= _SIZE:
        raise DamagedSlotError
    return int(length)


def _reserve(file: int, start: int, size: int) -> None:
    """Allocates disk space, so that a full disk raises instead of killing us with SIGBUS."""
    if os.pwrite(file, bytes(size), start) < size:
        raise OSError("the disk is full")


def _records(data: memoryview) -> Iterator[tuple[int, bytes, memoryview]]:
    at = _HEADER.size
    while at < len(data):
        start = at
        key_at = at + _RECORD.size
        if key_at > len(data):
            raise DamagedSlotError
        key_size, size, check = _RECORD.unpack_from(data, start)
        key = bytes(data[key_at : key_at + key_size])
        at = key_at + key_size + size
        if at > len(data) or not key or key_size % 8 or zlib.crc32(key) != check:
            raise DamagedSlotError
        yield start, key, data[at - size : at]


def _read_cells(data: memoryview) -> Iterator[StoredCell]:
    known: dict[int, tuple[StoredDefinition, int]] = {}
    for start, key, words in _records(data):
        match _fields(key):
            case [str(name), kind, labels, limits, str(description), int(time_ns)] if (
                kind in get_args(Kind)
                and _is_list_of(labels, str)
                and _is_list_of(limits, int, float)
            ):
                definition = Definition(name, kind, tuple(labels), tuple(limits))
                declared = StoredDefinition(definition, description, time_ns, start)
                known[start] = declared, len(definition.empty())
            case [int(where), labels] if where in known and _is_list_of(labels, str):
                declared, size = known[where]
                if len(words) != size or len(labels) != len(declared.definition.labels):
                    raise DamagedSlotError
                yield StoredCell(declared, tuple(labels), words)
            case _:
                raise DamagedSlotError


def _fields(key: bytes) -> Any:
    try:
        fields = json.loads(key)
        if b"\\ud" in key.lower():
            json.dumps(fields, ensure_ascii=False).encode()  # Half a surrogate pair fails here.
        return fields
    except (ValueError, RecursionError):
        raise DamagedSlotError from None


def _is_list_of(values: object, *types: type) -> bool:
    return isinstance(values, list) and all(type(value) in types for value in values)
