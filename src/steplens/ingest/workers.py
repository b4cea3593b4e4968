"""Parses many files into the cache in other processes, where no GIL holds them back.

Workers only fill the cache. Whatever they fail at is simply still missing, and the caller then
reads it itself and reports why. They are plain subprocesses because `multiprocessing` would run
the user's own script again in each.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.parallel import cpu_count
from steplens.ingest.read import read_file
from steplens.readers.rules import Rules
from steplens.store.cache import Cache

# A worker takes about as long to start as these take to parse.
_FILES_WORTH_A_START = 12
_BYTES_WORTH_A_START = 200 << 20


class _Job(msgspec.Struct):
    files: list[tuple[bytes, bytes]]
    """Each with its entry in the cache."""
    rules: bytes | None
    step_marker: str | None
    threads: int


def worth_starting(workers: int, sizes: Sequence[int]) -> bool:
    starts = len(sizes) / _FILES_WORTH_A_START + sum(sizes) / _BYTES_WORTH_A_START
    return workers > 1 and starts > 4 and bool(sys.executable)


def fill_cache(
    files: Sequence[tuple[Path, Path]], rules: Rules, workers: int, on_done: Callable[[Path], None]
) -> None:
    processes: list[subprocess.Popen[bytes]] = []

    def follow(process: subprocess.Popen[bytes], share: Sequence[tuple[Path, Path]]) -> None:
        source = os.fsencode(rules.source) if rules.source else None
        names = [(os.fsencode(file), os.fsencode(entry)) for file, entry in share]
        job = _Job(names, source, rules.step_marker_text, max(1, cpu_count() // workers))
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin, process.stdout:
            process.stdin.write(msgspec.msgpack.encode(job))
            process.stdin.close()
            for (file, _), _ in zip(share, process.stdout, strict=False):
                on_done(file)

    with ThreadPoolExecutor(workers) as followers:
        try:
            with suppress(OSError):
                processes.extend(_start() for _ in range(workers))
            shares = (files[index :: len(processes)] for index in range(len(processes)))
            list(followers.map(follow, processes, shares))
        except BaseException:
            for process in processes:
                process.terminate()
            raise
        finally:
            for process in processes:
                process.wait()


def _start() -> subprocess.Popen[bytes]:
    # The same modules as here, and never ones that happen to lie in the working folder.
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
    )


def _work() -> None:
    # The caller decides when to stop. Exiting by exception lets the draft entry be removed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Job)
    cache = Cache()
    rules = Rules.load(os.fsdecode(job.rules) if job.rules else None, job.step_marker)
    for names in job.files:
        file, entry = (Path(os.fsdecode(name)) for name in names)
        with suppress(SteplensError):
            parse = partial(read_file, file, rules, job.threads, lambda _: None)
            cache.write(entry, parse)
        print(flush=True)


if __name__ == "__main__":
    _work()
