"""The cache, through which each file is parsed once.

An entry is named by a digest of everything that its content depends on, so it is never stale.
"""

import hashlib
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, TypeAlias

import platformdirs

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.units import parse_bytes
from steplens.fs import disk
from steplens.store import packfile
from steplens.store.capture import Capture, Tables
from steplens.store.dataset import StoredCapture

Parse: TypeAlias = Callable[[], Iterable[Capture | Note]]
"""Reads a file. Failures of the file itself are `SteplensError`s, never `OSError`s."""

_DEFAULT_CAPACITY_GB = 20
_SUFFIX = ".steplens-cache"
# The folder is the user's choice and may hold other things: only these are ever deleted.
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{40}\.steplens-cache(\.(?P<token>\w+)\.partial)?")
_ABANDONED_AFTER_S = 3600
_SAMPLE_BYTES = 64 * 1024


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
        folder = os.environ.get("STEPLENS_CACHE") or platformdirs.user_cache_dir("steplens")
        self.folder = Path(folder).expanduser().absolute()
        self._capacity = _capacity_bytes()

    def entry(self, source: Path, settings: str) -> Path:
        """The path of the entry for a local file as it is now, when parsed with these settings."""
        status = source.stat()
        identity = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        key = repr((_code_version(), os.geteuid(), settings, source.resolve(), identity))
        digest = hashlib.blake2b(key.encode(), digest_size=20)
        # Some file systems keep times to the second, which a quick rewrite would not change.
        with source.open("rb") as file:
            digest.update(file.read(_SAMPLE_BYTES))
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            digest.update(file.read(_SAMPLE_BYTES))
        return self.folder / f"{digest.hexdigest()}{_SUFFIX}"

    def entry_for(self, identity: str) -> Path:
        """The path of an entry that is for no local file. `identity` is all that it depends on."""
        key = f"{_code_version()} {os.geteuid()} {identity}".encode(errors="backslashreplace")
        return self.folder / f"{hashlib.blake2b(key, digest_size=20).hexdigest()}{_SUFFIX}"

    def get_or_compute(self, entry: Path, make: Callable[[], bytes]) -> bytes:
        """The bytes in a small entry. If there are none, `make` gives them and they are stored."""
        if (data := self.get(entry)) is None:
            self.put(entry, data := make())
        return data

    def get(self, entry: Path) -> bytes | None:
        """The bytes in a small entry, or None if it is missing or damaged."""
        with suppress(OSError):
            stored = entry.read_bytes()
            if stored[:4] == zlib.crc32(stored[4:]).to_bytes(4):
                with suppress(OSError):
                    os.utime(entry)
                return stored[4:]
        return None

    def put(self, entry: Path, data: bytes) -> None:
        with suppress(OSError), self._open_for_writing(entry) as file:
            file.write(zlib.crc32(data).to_bytes(4) + data)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for downloads. It is named like a draft, so `trim` clears up after a kill."""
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
        try:
            index = packfile.read_index(entry)
            with suppress(OSError):
                entry.touch()
        except packfile.DamagedError:
            try:
                index = self.write(entry, parse)
            except OSError as error:
                return self._without_cache(parse, error)
        captures = [
            StoredCapture(packed.info, partial(self._load, entry, packed, position, reparse))
            for position, packed in enumerate(index.captures)
        ]
        return CachedFile(captures, index.notes)

    def trim(self, in_use: Iterable[Path]) -> None:
        """Deletes abandoned drafts, then the least recently used entries beyond the cap."""
        if time.monotonic() < self._next_trim:
            return
        self._next_trim = time.monotonic() + self._trim_every_s
        keep = set(in_use)
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):
                if match := _ENTRY_NAME.fullmatch(path.name):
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

    def write(self, entry: Path, parse: Parse) -> packfile.PackIndex:
        with self._open_for_writing(entry) as file:
            return packfile.write(file, parse())

    @contextmanager
    def _open_for_writing(self, entry: Path) -> Iterator[IO[bytes]]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with disk.new_file(entry, is_durable=False, mode=0o600) as file:
            yield file

    def _load(
        self, entry: Path, packed: packfile.PackedCapture, position: int, parse: Parse
    ) -> Tables:
        with suppress(packfile.DamagedError):
            return packfile.read_tables(entry, packed)
        with suppress(OSError, packfile.DamagedError):
            return packfile.read_tables(entry, self.write(entry, parse).captures[position])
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


def _capacity_bytes() -> int:
    text = os.environ.get("STEPLENS_CACHE_GB") or str(_DEFAULT_CAPACITY_GB)
    try:
        return parse_bytes(text if text[-1].isalpha() else f"{text}GB")
    except SteplensError:
        advice = "set it to a number of gigabytes, or a size such as 500MB"
        raise SteplensError(f"STEPLENS_CACHE_GB is {text!r}; {advice}") from None


@cache
def _code_version() -> str:
    """A digest of the code that fills the tables, so that there is no version number to raise."""
    package = Path(__file__).parents[1]
    digest = hashlib.blake2b()
    for part in ("core", "store", "readers", "taxonomy", "ingest"):
        for path in sorted((package / part).rglob("*")):
            if path.suffix in (".py", ".toml", ".so", ".pyd"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
