"""Tells a process from a later one with the same id, and whether it still runs."""

import os
import platform
import zlib
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from steplens.core.versions import Self

_STATE = 0
_PARENT = 1
_START_TIME = 19


class Process(NamedTuple):
    machine: str
    """Equal for exactly those processes that share a namespace of pids."""
    pid: int
    started: int
    """Its start time in clock ticks since boot, or 0 where the system does not say."""

    @classmethod
    def of(cls, pid: int) -> Self:
        fields = _status(pid)
        return cls(_this_machine(), pid, int(fields[_START_TIME]) if fields else 0)

    def state(self) -> Literal["running", "stopped", "gone"] | None:
        """Returns the process's state, or None if this machine cannot see it."""
        if self.machine != _this_machine() or os.name != "posix" or not 0 < self.pid < 2**31:
            return None
        if fields := _status(self.pid):
            if int(fields[_START_TIME]) != self.started or fields[_STATE] in b"ZX":
                return "gone"
            return "stopped" if fields[_STATE] in b"Tt" else "running"
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return "gone"
        except OSError:
            pass
        return "running"


def parent_of(pid: int) -> int | None:
    """The id of a process's parent, or None where the system does not say."""
    fields = _status(pid)
    return int(fields[_PARENT]) if fields else None


def _status(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


@cache
def _this_machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        facts = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        facts = platform.node()
    return f"{zlib.crc32(facts.encode()):08x}"
