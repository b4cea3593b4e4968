"""Runs a target on one input, under limits, and tells one fault from another."""

import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import steplens

MEMORY_MB = 2048
# Each thread's stack counts against the cap.
FEW_THREADS = {"OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
_PACKAGE = str(Path(steplens.__file__).parent)
_CODE = (sys.prefix, sys.base_prefix, _PACKAGE, str(Path(__file__).parents[1]))
_FORBIDDEN = ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system", "os.kill")
_MAX_RISE_MB = 300
_SYSTEM = ("/proc/", "/sys/", os.devnull)


class Hang(BaseException):
    """The input took too long. No `except Exception` in the code under test catches this."""


class Escape(BaseException):
    """The input made the code reach for a socket, a process, or a file outside its folder."""


@dataclass(frozen=True)
class Finding:
    kind: str
    """The exception's type and the innermost function of steplens."""
    report: str


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Hang(f"over {seconds} s of CPU")

    before = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def cap_memory(megabytes: int) -> None:
    """Makes a huge allocation fail at once, even if its pages would never be touched."""
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2)


def _peak_megabytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)


class Trial:
    def __init__(self, target: ModuleType, scratch: Path, timeout: float) -> None:
        self.accepted = 0
        self._target = target
        self._scratch = scratch
        self._timeout = timeout
        self._is_running = False

    def __call__(self, data: bytes) -> Finding | None:
        try:
            with _cpu_limit(self._timeout), warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                self._is_running = True
                peak = _peak_megabytes()
                self.accepted += self._target.run(data, self._scratch / "work")
                if (rise := _peak_megabytes() - peak) > _MAX_RISE_MB:
                    raise MemoryError(f"the peak rose by {rise} MB")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._is_running = False
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if frame.filename.startswith(_PACKAGE)] or frames
            place = "-".join([*Path(ours[-1].filename).with_suffix("").parts[-2:], ours[-1].name])
            kind = re.sub(r"[<>]", "", f"{type(error).__name__}-{place}")
            return Finding(kind, "".join(traceback.format_exception(error, limit=-40)))
        finally:
            self._is_running = False
        return None

    def confine(self) -> None:
        """Stops an escape before it happens, for the rest of the process's life."""
        os.environ["STEPLENS_CACHE"] = str(self._scratch / "work" / "cache")
        tempfile.tempdir = str(self._scratch)
        allowed = (str(self._scratch), *_CODE, *_SYSTEM, sys.pycache_prefix or _PACKAGE)

        def audit(event: str, arguments: tuple[object, ...]) -> None:
            if not self._is_running:
                return
            if event in _FORBIDDEN:
                raise Escape(event)
            if event in ("open", "os.scandir", "os.listdir") and isinstance(arguments[0], str):
                path = os.path.normpath(arguments[0])
                if path.startswith(("/", "..")) and not path.startswith(allowed):
                    raise Escape(path)

        sys.addaudithook(audit)
