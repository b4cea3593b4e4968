"""What a conversion has done so far, as JSON lines that are only ever appended."""

import fcntl
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

from steplens.checkpoint._checksums import Evidence
from steplens.checkpoint._errors import CheckpointError

VERSION = 1
_OWNER = "owner"


class _JournalHeader(msgspec.Struct):
    """The first line of a journal."""

    version: int
    fingerprint: str
    """A hash of the source's files and the plan. Work under any other is of no use."""


class CopiedBatch(msgspec.Struct, tag="copied"):
    """A batch whose bytes have been handed to the operating system."""

    batch: int
    crcs: list[int]
    """The CRC-32 of each range that the batch wrote."""
    evidence: Evidence
    """The CRCs of what the batch read."""

    def __post_init__(self) -> None:
        seen = [part for _, part in self.evidence]
        are_crcs = all(0 <= crc < 2**32 for crc in (*self.crcs, *(each.crc for each in seen)))
        if not are_crcs or not all(0 <= each.length < 2**62 for each in seen):
            raise ValueError("a checksum or length is out of range")


class Publishing(msgspec.Struct, tag="publishing"):
    """The draft is complete and checked."""

    stamp: str = ""
    """The inode, size and time of the draft's index, which identify it wherever it is moved."""


class Journal:
    """An open journal. It holds a lock, which the system releases however the process ends."""

    def __init__(self, path: Path, label: str) -> None:
        self.copied: dict[int, CopiedBatch] = {}
        self.is_publishing = False
        self.stamp = ""
        self._path = path
        self._label = label
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise self._busy_error() from None
        except OSError:
            pass  # Some network file systems have no locks.
        # Others lock only within one machine. There the later writer takes over.
        self._owner = secrets.token_hex(8)
        try:
            if not os.path.samestat(os.fstat(self._file), path.stat()):
                raise self._busy_error()
            path.with_name(_OWNER).write_text(self._owner)
        except BaseException:
            self.close()
            raise

    def _busy_error(self) -> CheckpointError:
        return CheckpointError(f"another conversion is writing {self._label}; wait for it")

    def require_own(self) -> None:
        """Raises if another conversion has taken the draft over."""
        with suppress(FileNotFoundError):
            if self._path.with_name(_OWNER).read_text() == self._owner:
                return
        raise self._busy_error()

    def resume(self, fingerprint: str) -> bool:
        """Reads back this work's records. If there are none, returns False: call `restart`."""
        with self._path.open("rb") as lines:
            if (heading := lines.readline()) != _encode_line(_JournalHeader(VERSION, fingerprint)):
                return False
            valid_bytes = len(heading)
            for line in lines:
                try:
                    record = msgspec.convert(json.loads(line), CopiedBatch | Publishing)
                except (ValueError, RecursionError, msgspec.ValidationError):
                    break
                if not line.endswith(b"\n"):
                    break
                self._apply(record)
                valid_bytes += len(line)
        # A kill or a full disk may have cut the last line.
        os.ftruncate(self._file, valid_bytes)
        return True

    def restart(self, fingerprint: str) -> None:
        self.copied = {}
        self.is_publishing = False
        os.ftruncate(self._file, 0)
        os.write(self._file, _encode_line(_JournalHeader(VERSION, fingerprint)))

    def add(self, record: CopiedBatch | Publishing) -> None:
        self.require_own()
        os.write(self._file, _encode_line(record))
        self._apply(record)

    def flush(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)

    def _apply(self, record: CopiedBatch | Publishing) -> None:
        if isinstance(record, CopiedBatch):
            self.copied[record.batch] = record
        else:
            self.is_publishing = True
            self.stamp = record.stamp


def _encode_line(record: msgspec.Struct) -> bytes:
    # Unlike msgspec, `json` can write a file name that is not UTF-8.
    return f"{json.dumps(msgspec.to_builtins(record), separators=(',', ':'))}\n".encode()
