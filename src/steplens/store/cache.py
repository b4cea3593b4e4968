"""The cache, through which each file is parsed once.

An entry is named by a digest of everything that its content depends on, so it is never stale. It
holds raw columns that map straight into NumPy, and then an index:

    column | column | ... | index (msgpack) | index size, index checksum

Nothing else reads this format, and every change to the code starts a new cache, so it can change.
"""

import io
import mmap
import os
import re
import struct
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgspec
import numpy as np
from isal.isal_zlib import crc32

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.records import dataclass
from steplens.core.threads import run_together
from steplens.core.units import parse_bytes
from steplens.fs import disk
from steplens.store.capture import (
    ALL_TABLE_TYPES,
    NAME_TABLE_TYPES,
    TABLE_TYPES,
    Capture,
    CaptureInfo,
    Tables,
)
from steplens.store.columns import TEXT, Table, Text
from steplens.store.dataset import StoredCapture
from steplens.store.schema import NameColumn, NameIndex, NameTraits

try:
    # This is what `hashlib` offers, without the time that it takes to load OpenSSL.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b

_TRAILER = struct.Struct("<QI")
_ALIGNMENT = 64
_MIN_TRUSTED_BYTES = 16 << 20
_MAX_JOINED_BYTES = 128 * 1024
_MIN_EVENTS_FOR_THREAD = 100_000
_CHECKSUM_CHUNK_BYTES = 120 * 1024

Parse: TypeAlias = Callable[[], Iterable[Capture | Note]]
"""Reads a file. Failures of the file itself are `SteplensError`s, never `OSError`s."""

_Identity: TypeAlias = tuple[int, int, int, int]

_DEFAULT_CAPACITY_GB = 20
_SUFFIX = ".steplens-cache"
# The folder is the user's choice and may hold other things: only these are ever deleted.
_ENTRY_NAME = r"\.?[0-9a-f]{40}\.steplens-cache(\.(?P<token>\w+)\.partial)?"
_ABANDONED_AFTER_S = 3600
_SAMPLE_BYTES = 64 * 1024


class DamagedError(Exception):
    """The file is not what was written."""


class PackedCapture(msgspec.Struct):
    """Where one capture lies in the file."""

    info: CaptureInfo
    start: int
    end: int
    checksum: int
    sizes: bytearray
    """The bytes of each piece, before its padding, as 64-bit integers. A list is slow to pickle."""


class PackIndex(msgspec.Struct):
    captures: list[PackedCapture]
    notes: list[Note]


def write_entry(file: IO[bytes], contents: Iterable[Capture | Note]) -> PackIndex:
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
    packed = PackedCapture(capture.info, file.tell(), file.tell(), 0, bytearray())
    tables = capture.tables
    write = partial(_write_tables, file, tables.by_name().values(), packed)
    if len(tables.events) < _MIN_EVENTS_FOR_THREAD:
        write()
    else:
        # Writing releases the GIL, so the names are classified meanwhile.
        run_together(tables.name_tables, write)
    _write_tables(file, tables.name_tables().values(), packed)
    return packed


def _write_tables(file: IO[bytes], tables: Iterable[Table], packed: PackedCapture) -> None:
    """Appends to a capture. Small columns are joined, to save calls to the system."""
    pending = bytearray()

    def write(data: bytearray | memoryview) -> None:
        file.write(data)
        packed.checksum = crc32(data, packed.checksum)

    for piece in chain.from_iterable(map(_encode_columns, tables)):
        padding = -len(piece) % _ALIGNMENT
        packed.sizes += len(piece).to_bytes(8, sys.byteorder)
        packed.end += len(piece) + padding
        if len(piece) < _MAX_JOINED_BYTES:
            pending += piece
        else:
            write(pending)
            write(piece)
            pending = bytearray()
        pending += bytes(padding)
    write(pending)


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


def _read_index(path: Path) -> PackIndex:
    with _open_entry(path) as file:
        end = file.seek(-_TRAILER.size, os.SEEK_END)
        size, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
        encoded = file.read(end - file.seek(max(0, end - size)))
    if not size or crc32(encoded) != checksum:
        raise DamagedError
    return msgspec.msgpack.decode(encoded, type=PackIndex)


def _map_tables(path: Path, packed: PackedCapture, written: _Identity | None = None) -> Tables:
    """Maps one capture's tables into memory, after checking that they are what was written.

    `written` is the file as this process left it. A large capture in that is not read back.
    """
    with _open_entry(path) as file:
        is_large = packed.end - packed.start >= _MIN_TRUSTED_BYTES
        is_trusted = is_large and _identity(os.fstat(file.fileno())) == written
        if not is_trusted and _checksum(file, packed.start, packed.end) != packed.checksum:
            raise DamagedError
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    pieces = _pieces(view, packed)
    columns: dict[str, dict[str, Any]] = {}
    for table, table_type in ALL_TABLE_TYPES.items():
        own = columns[table] = {}
        for name, type_ in table_type.types().items():
            own[name] = np.frombuffer(next(pieces), type_.dtype)
            if type_ is TEXT:
                own[name] = Text(own[name], msgspec.msgpack.decode(next(pieces)))
    text = columns["events"]["name"]
    columns["names"]["name"] = Text(columns["names"]["name"].codes, text.values)
    about_names = [each.of_typed(columns[name]) for name, each in NAME_TABLE_TYPES.items()]
    index = NameIndex(partial(tuple, about_names))  # type: ignore[arg-type]
    columns["events"]["name"] = NameColumn(text.codes, text.values, index)
    tables: dict[str, Any] = {
        name: each.of_typed(columns[name]) for name, each in TABLE_TYPES.items()
    }
    return Tables(**tables)


def _pieces(view: memoryview, packed: PackedCapture) -> Iterator[memoryview]:
    start = packed.start
    for size in memoryview(packed.sizes).cast("Q"):
        yield view[start : start + size]
        start += size + -size % _ALIGNMENT


def _checksum(file: IO[bytes], start: int, end: int) -> int:
    # Read, not mapped, so that columns which nobody uses never count as this process's memory.
    checksum = 0
    for offset in range(file.seek(start), end, _CHECKSUM_CHUNK_BYTES):
        checksum = crc32(file.read(min(_CHECKSUM_CHUNK_BYTES, end - offset)), checksum)
    return checksum


def _identity(status: os.stat_result) -> _Identity:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@contextmanager
def _open_entry(path: Path) -> Iterator[IO[bytes]]:
    try:
        with io.FileIO(path) as file:
            yield file
    except (OSError, ValueError, struct.error) as error:
        raise DamagedError from error


@dataclass(frozen=True)
class CachedFile:
    """What parsing one file gave."""

    captures: list[StoredCapture]
    notes: list[Note]


class Cache:
    def __init__(self, trim_every_s: float = 0) -> None:
        """`trim_every_s` spares a worker a scan of the folder after each file that it reads."""
        self._trim_every_s = trim_every_s
        self._next_trim = time.monotonic()
        folder = os.environ.get("STEPLENS_CACHE") or _user_cache_folder()
        self.folder = Path(folder).expanduser().absolute()
        self._capacity = _capacity_bytes()

    def entry(self, source: Path, settings: str) -> Path:
        """The path of the entry for a local file as it is now, when parsed with these settings."""
        status = source.stat()
        identity = _identity(status)
        key = repr((_code_version(), os.geteuid(), settings, os.path.realpath(source), identity))
        digest = blake2b(key.encode(), digest_size=20)
        # Some file systems keep times to the second, which a quick rewrite would not change.
        with io.FileIO(source) as file:
            for offset in (0, max(0, status.st_size - _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(crc32(file.read(_SAMPLE_BYTES)).to_bytes(4, "big"))
        return self.folder / f"{digest.hexdigest()}{_SUFFIX}"

    def entry_for(self, identity: str) -> Path:
        """The path of an entry that is for no local file. `identity` is all that it depends on."""
        key = f"{_code_version()} {os.geteuid()} {identity}".encode(errors="backslashreplace")
        return self.folder / f"{blake2b(key, digest_size=20).hexdigest()}{_SUFFIX}"

    def get_or_compute(self, entry: Path, make: Callable[[], bytes]) -> bytes:
        """The bytes in a small entry. If there are none, `make` gives them and they are stored."""
        if (data := self.get(entry)) is None:
            self.put(entry, data := make())
        return data

    def get(self, entry: Path) -> bytes | None:
        """The bytes in a small entry, or None if it is missing or damaged."""
        with suppress(OSError):
            stored = entry.read_bytes()
            if stored[:4] == zlib.crc32(stored[4:]).to_bytes(4, "big"):
                with suppress(OSError):
                    os.utime(entry)
                return stored[4:]
        return None

    def put(self, entry: Path, data: bytes) -> None:
        with suppress(OSError), self._open_for_writing(entry) as file:
            file.write(zlib.crc32(data).to_bytes(4, "big") + data)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for downloads. It is named like a draft, so `trim` clears up after a kill."""
        import tempfile

        parent = None
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            parent = self.folder if os.access(self.folder, os.W_OK) else None
        name = disk.PARTIAL_SUFFIX, f".{'0' * 40}{_SUFFIX}."
        try:
            with tempfile.TemporaryDirectory(*name, parent, ignore_cleanup_errors=True) as folder:
                yield Path(folder)
        except OSError as error:
            raise SteplensError(
                f"cannot keep a download in {parent or tempfile.gettempdir()} "
                f"({os_reason(error)}); free some space or set STEPLENS_CACHE to another folder"
            ) from None

    def holds(self, entry: Path) -> bool:
        return os.access(entry, os.R_OK)

    def fetch(self, entry: Path, parse: Parse, reparse: Parse) -> CachedFile:
        """The cached result of `parse`. `reparse` rebuilds an entry that is later damaged."""
        written = None
        try:
            index = _read_index(entry)
            with suppress(OSError):
                entry.touch()
        except DamagedError:
            try:
                index = self.write(entry, parse)
            except OSError as error:
                return self._without_cache(parse, error)
            with suppress(OSError):
                written = _identity(entry.stat())
        load = partial(self._load, entry, reparse, written)
        captures = [
            StoredCapture(packed.info, partial(load, packed, position))
            for position, packed in enumerate(index.captures)
        ]
        return CachedFile(captures, index.notes)

    def trim(self, in_use: Iterable[Path]) -> None:
        """Deletes abandoned drafts, then the least recently used entries beyond the cap."""
        if time.monotonic() < self._next_trim:
            return
        self._next_trim = time.monotonic() + self._trim_every_s
        import shutil

        keep = set(in_use)
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):
                if match := re.fullmatch(_ENTRY_NAME, path.name):
                    status = path.stat()
                    if not match["token"]:
                        entries.append((status.st_mtime_ns, status.st_size, path))
                    elif disk.is_abandoned(path, match["token"], _ABANDONED_AFTER_S):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
        excess = sum(size for _, size, _ in entries) - self._capacity
        for _, size, path in sorted(entries):
            if excess > 0 and path not in keep:
                with suppress(OSError):
                    path.unlink()
                    excess -= size

    def write(self, entry: Path, parse: Parse) -> PackIndex:
        with self._open_for_writing(entry) as file:
            return write_entry(file, parse())

    @contextmanager
    def _open_for_writing(self, entry: Path) -> Iterator[IO[bytes]]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with disk.new_file(entry, is_durable=False, mode=0o600) as file:
            yield file

    def _load(
        self,
        entry: Path,
        parse: Parse,
        written: _Identity | None,
        packed: PackedCapture,
        position: int,
    ) -> Tables:
        with suppress(DamagedError):
            return _map_tables(entry, packed, written)
        with suppress(OSError, DamagedError):
            return _map_tables(entry, self.write(entry, parse).captures[position])
        return [item for item in parse() if isinstance(item, Capture)][position].tables

    def _without_cache(self, parse: Parse, error: OSError) -> CachedFile:
        problem = Note(
            "cache_unavailable",
            f"cannot write to the cache in {self.folder} ({os_reason(error)}), so every command "
            "parses again; free some space or set STEPLENS_CACHE to another folder",
        )
        items = list(parse())
        captures = [_in_memory(item) for item in items if isinstance(item, Capture)]
        return CachedFile(captures, [problem, *(item for item in items if isinstance(item, Note))])


def _in_memory(capture: Capture) -> StoredCapture:
    return StoredCapture(capture.info, lambda: capture.tables)


def _user_cache_folder() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    return Path(chosen if chosen.startswith("/") else usual, "steplens")


def _capacity_bytes() -> int:
    if not (text := os.environ.get("STEPLENS_CACHE_GB")):
        return _DEFAULT_CAPACITY_GB * 10**9
    try:
        return parse_bytes(text if text[-1].isalpha() else f"{text}GB")
    except SteplensError:
        advice = "set it to a number of gigabytes, or a size such as 500MB"
        raise SteplensError(f"STEPLENS_CACHE_GB is {text!r}; {advice}") from None


@cache
def _code_version() -> str:
    """A digest of the code that fills the tables, so that there is no version number to raise."""
    package = Path(__file__).parents[1]
    digest = blake2b()
    for part in ("core", "store", "readers", "taxonomy", "ingest"):
        for path in _code_files(str(package / part)):
            file = os.open(path, os.O_RDONLY)
            try:
                while chunk := os.read(file, _CHECKSUM_CHUNK_BYTES):
                    digest.update(crc32(chunk).to_bytes(4, "big"))
            finally:
                os.close(file)
    return digest.hexdigest()


def _code_files(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".toml", ".so", ".pyd")):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _code_files(entry.path)
