"""What any storage offers: counted, bounded reads of files that must not change meanwhile."""

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._model import MAX_INDEX_BYTES
from steplens.core.errors import os_reason
from steplens.core.parallel import map_in_threads
from steplens.core.units import format_bytes
from steplens.fs.url import Url


class Stat(NamedTuple):
    size: int
    version: str
    """Changes when the file does."""


class Meter:
    """Counts what is asked of the storage."""

    def __init__(self) -> None:
        self.bytes = self.reads = 0
        self._lock = Lock()

    def __reduce__(self) -> tuple[type["Meter"], tuple[()]]:
        """Another process counts for itself."""
        return Meter, ()

    def count(self, reads: int, length: int) -> None:
        self.add(reads, reads * length)

    def add(self, reads: int, nbytes: int) -> None:
        with self._lock:
            self.reads += reads
            self.bytes += nbytes


class Folder(ABC):
    location: Path | Url
    gap: int
    """Unwanted bytes that cost less than another read."""
    threads: int
    threads_for_small_reads: int
    """Their parsing holds the GIL, so threads only help to hide a network's latency."""

    def __init__(self, root: str, label: str) -> None:
        # A file name need not be UTF-8, but JSON must be.
        self.root, self.label = root, label.encode(errors="replace").decode()
        self.meter = Meter()
        self._stats: dict[str, Stat | None] = {}
        self._index: str | None = None

    def where(self, name: str) -> str:
        """The file's name for a message."""
        printable = name.encode(errors="replace").decode()
        return posixpath.join(self.label, printable) if name else self.label

    def beside(self, name: str) -> "Folder":
        """A folder inside this one, or `..`. Its reads count here too."""
        other = self._beside(name)
        other.meter = self.meter
        return other

    def stat(self, name: str, fresh: bool = False) -> Stat | None:
        """None unless it is a regular file."""
        if fresh or name not in self._stats:
            self.require_inside(name)
            with self._accessing(name):
                found = self._stat(name)
            # A file first seen now has nothing to be compared with, so its index vouches for it.
            if self._index is not None and not fresh:
                self._compare(self._index)
            self._stats[name] = found
        return self._stats[name]

    def pin(self, index: str) -> None:
        """From now on, other files are taken only while this one stays as it is."""
        self.stat(index)
        self._index = index

    def require_unchanged(self, names: Iterable[str] | None = None) -> None:
        """Of these files, or of all that have been seen."""
        seen = [name for name in (self._stats if names is None else names) if name in self._stats]
        if len(seen) > 1 and self.threads_for_small_reads > 1:
            map_in_threads(self._compare, seen, self.threads_for_small_reads)
        else:
            for name in seen:
                self._compare(name)

    def _compare(self, name: str) -> None:
        with self._accessing(name):
            if self._stat(name) != self._stats[name]:
                raise self._changed(name)

    def size(self, name: str) -> int:
        if (found := self.stat(name)) is None:
            raise DamageError(f"{self.where(name)} is missing; put it back")
        return found.size

    def names(self, under: str = "") -> dict[str, bool]:
        """What a folder holds, each with whether it is a folder. Empty if it is none itself."""
        self.require_inside(under)
        with self._accessing(under):
            return dict(sorted(self._names(under)))

    def read_into(self, name: str, starts: Sequence[int], buffer: memoryview) -> None:
        """Fills the buffer with ranges of equal length."""
        length = len(buffer) // len(starts)
        self._require_bytes(name, max(starts) + length)
        if length:
            self.meter.count(len(starts), length)
            with self._accessing(name):
                self._read_into(name, starts, length, buffer)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """For an index or a header, whose length may be a lie."""
        stop = self.size(name) if stop is None else stop
        if not 0 <= start <= stop <= start + MAX_INDEX_BYTES:
            raise DamageError(
                f"{self.where(name)} claims an absurd {format_bytes(stop - start)} of "
                "metadata; copy it again"
            )
        self._require_bytes(name, stop)
        buffer = bytearray(stop - start)
        self.read_into(name, [start], memoryview(buffer))
        return bytes(buffer)

    def require_inside(self, name: str) -> None:
        if re.search(r"^[/\\]|(^|[/\\])\.\.($|[/\\])|\0|://", name):
            raise CheckpointError(
                f"{self.label} names {name!r}, which is outside its folder, so it was refused; "
                "get the checkpoint again from its source"
            )
        # The other halves of surrogate pairs stand for bytes that are not UTF-8.
        if re.search("[\ud800-\udc7f\udd00-\udfff]", name):
            raise DamageError(f"{self.label} names {name!r}, which is no file name; copy it again")

    def _require_bytes(self, name: str, stop: int) -> None:
        if stop > (size := self.size(name)):
            raise DamageError(
                f"{self.where(name)} has {size:,} bytes but needs {stop:,}; copy it again"
            )

    def _changed(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.where(name)} changed since it was opened; open it again")

    @contextmanager
    def _accessing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot read {self.where(name)}: {os_reason(error)}; check it and try again"
            ) from None

    @abstractmethod
    def _beside(self, name: str) -> "Folder": ...

    @abstractmethod
    def _stat(self, name: str) -> Stat | None: ...

    @abstractmethod
    def _names(self, under: str) -> list[tuple[str, bool]]: ...

    @abstractmethod
    def _read_into(self, name: str, starts: Sequence[int], length: int, into: memoryview) -> None:
        """Reads `length` bytes at each start."""
