"""Parses each file once. Entries are named by everything that their content depends on."""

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
from steplens.fs.drafts import PARTIAL_SUFFIX
from steplens.store import packfile
from steplens.store.capture import Capture, Tables
from steplens.store.dataset import Stored

Parse: TypeAlias = Callable[[], Iterable[Capture | Note]]
"""Reads a file. Failures of the file itself are `SteplensError`s, never `OSError`s."""

DEFAULT_GB = 20
_SUFFIX = ".steplens-cache"
# The folder is the user's choice and may hold other things: only these are ever deleted.
_OURS = re.compile(r"\.?[0-9a-f]{40}\.steplens-cache(\.(?P<token>\w+)\.partial)?")
_ABANDONED_AFTER_S = 3600
_SAMPLE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Contents:
    captures: list[Stored]
    notes: list[Note]


class Cache:
    def __init__(self, trim_every_s: float = 0) -> None:
        """A worker, which reads one file at a time, cannot look at every entry after each."""
        self._trim_every_s, self._next_trim = trim_every_s, time.monotonic()
        chosen = os.environ.get("STEPLENS_CACHE")
        self.folder = Path(chosen or platformdirs.user_cache_dir("steplens")).expanduser()
        self.folder = self.folder.absolute()
        self._capacity = _capacity_bytes()

    def entry(self, source: Path, settings: str) -> Path:
        """Where `source`, as it is now, is cached."""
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
        """Where what is no local file is cached. `identity` is all that it depends on."""
        key = f"{_code_version()} {os.geteuid()} {identity}".encode(errors="backslashreplace")
        return self.folder / f"{hashlib.blake2b(key, digest_size=20).hexdigest()}{_SUFFIX}"

    def remembered(self, entry: Path, make: Callable[[], bytes]) -> bytes:
        """A few bytes that are costly to get."""
        if (data := self.recalled(entry)) is None:
            self.remember(entry, data := make())
        return data

    def recalled(self, entry: Path) -> bytes | None:
        with suppress(OSError):
            kept = entry.read_bytes()
            if kept[:4] == zlib.crc32(kept[4:]).to_bytes(4):
                with suppress(OSError):
                    os.utime(entry)
                return kept[4:]
        return None

    def remember(self, entry: Path, data: bytes) -> None:
        with suppress(OSError), self._writing(entry) as file:
            file.write(zlib.crc32(data).to_bytes(4) + data)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for downloads. It is named like a draft, so `trim` clears up after a kill."""
        parent = None
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            parent = self.folder if os.access(self.folder, os.W_OK) else None
        name = PARTIAL_SUFFIX, f".{'0' * 40}{_SUFFIX}."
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

    def fetch(self, entry: Path, parse: Parse, reparse: Parse) -> Contents:
        """What `parse` gives. `reparse` is for an entry that turns out gone or damaged later."""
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
            Stored(packed.info, partial(self._load, entry, packed, position, reparse))
            for position, packed in enumerate(index.captures)
        ]
        return Contents(captures, index.notes)

    def trim(self, in_use: Iterable[Path]) -> None:
        """Deletes abandoned drafts, then the least recently used entries beyond the cap."""
        if time.monotonic() < self._next_trim:
            return
        self._next_trim = time.monotonic() + self._trim_every_s
        keep, entries = set(in_use), []
        for path in self.folder.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):
                if match := _OURS.fullmatch(path.name):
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

    def write(self, entry: Path, parse: Parse) -> packfile.Index:
        with self._writing(entry) as file:
            return packfile.write(file, parse())

    @contextmanager
    def _writing(self, entry: Path) -> Iterator[IO[bytes]]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with disk.new_file(entry, is_durable=False, mode=0o600) as file:
            yield file

    def _load(self, entry: Path, packed: packfile.Packed, position: int, parse: Parse) -> Tables:
        with suppress(packfile.DamagedError):
            return packfile.read_tables(entry, packed)
        with suppress(OSError, packfile.DamagedError):
            return packfile.read_tables(entry, self.write(entry, parse).captures[position])
        return [item for item in parse() if isinstance(item, Capture)][position].tables

    def _without_cache(self, parse: Parse, error: OSError) -> Contents:
        problem = Note(
            "cache_unavailable",
            f"cannot write to the cache in {self.folder} ({os_reason(error)}), so every command "
            "parses again; free some space or set STEPLENS_CACHE to another folder",
        )
        items = list(parse())
        captures = [_in_memory(item) for item in items if isinstance(item, Capture)]
        return Contents(captures, [problem, *(item for item in items if isinstance(item, Note))])


def _in_memory(capture: Capture) -> Stored:
    return Stored(capture.info, lambda: capture.tables)


def _capacity_bytes() -> int:
    text = os.environ.get("STEPLENS_CACHE_GB") or str(DEFAULT_GB)
    try:
        return parse_bytes(text if text[-1].isalpha() else f"{text}GB")
    except SteplensError:
        advice = "set it to a number of gigabytes, or a size such as 500MB"
        raise SteplensError(f"STEPLENS_CACHE_GB is {text!r}; {advice}") from None


@cache
def _code_version() -> str:
    """A digest of the code that fills the tables: no version number to forget to raise."""
    package = Path(__file__).parents[1]
    digest = hashlib.blake2b()
    for part in ("core", "store", "readers", "taxonomy", "ingest"):
        for path in sorted((package / part).rglob("*")):
            if path.suffix in (".py", ".toml", ".so", ".pyd"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
