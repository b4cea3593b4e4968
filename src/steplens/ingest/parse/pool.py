"""Parses local files into the cache, several at a time: in threads, or many in other processes.

Worker processes only fill the cache. Whatever they fail at is simply still missing, and the caller
then parses it itself and reports why. They are plain subprocesses because `multiprocessing` would
run the user's own script again in each.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import TypeAlias

from steplens.core.errors import SteplensError
from steplens.core.parallel import cpu_count, map_in_threads, threads_for, workers_for
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.ingest.parse.documents import read_file
from steplens.readers.rules import TraceRules
from steplens.store.cache import Cache, CachedFile, Parse

ParseResult: TypeAlias = CachedFile | SteplensError
"""What a file holds, or why it cannot be read."""

# How much larger than its file a compressed trace tends to be, for bounding memory.
_EXPANSION = 20
# And how much more memory than JSON of their size these take.
_EXPANSIONS = {".json": 1, ".sqlite": 4, ".pb": 8}
# A worker takes about as long to start as these take to parse.
_FILES_WORTH_A_START = 12
_BYTES_WORTH_A_START = 200 << 20


@dataclass(frozen=True)
class ParseContext:
    cache: Cache
    rules: TraceRules
    progress: Progress
    scheduler: Scheduler | None = None


@dataclass(frozen=True)
class ParseTask:
    file: Path
    entry: Path
    size: int
    reparse: Parse
    """Parses it again if its entry is evicted or damaged later, when `file` may be gone."""


class ParsePool:
    """Runs one batch of tasks, and advances the progress by the size of each."""

    def __init__(self, tasks: Sequence[ParseTask], context: ParseContext) -> None:
        self._tasks = tasks
        self._context = context
        self._unreported = {task.file: task.size for task in tasks}
        self._cancelled = Event()

    def run(self) -> list[ParseResult]:
        sizes = self._uncached_sizes()
        count = workers_for(list(sizes.values()))
        starts = len(sizes) / _FILES_WORTH_A_START + sum(sizes.values()) / _BYTES_WORTH_A_START
        if count > 1 and starts > 4 and sys.executable:
            largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
            _fill_cache_in_workers(largest_first, self._context.rules, count, self._report)
            sizes = self._uncached_sizes()
        at_once = threads_for(list(sizes.values()))
        try:
            read = partial(self._fetch, threads=-(-cpu_count() // at_once))
            return map_in_threads(read, self._tasks, at_once)
        finally:
            self._cancelled.set()

    def _uncached_sizes(self) -> dict[tuple[Path, Path], int]:
        """Estimates the bytes of memory to parse each file and entry that the cache lacks."""
        return {
            (task.file, task.entry): task.size * _EXPANSIONS.get(task.file.suffix, _EXPANSION)
            for task in self._tasks
            if not self._context.cache.holds(task.entry)
        }

    def _report(self, file: Path, size: int = 2**63) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        size = min(size, self._unreported[file])
        self._unreported[file] -= size
        self._context.progress.advance(size)

    def _fetch(self, task: ParseTask, threads: int) -> ParseResult:
        report = partial(self._report, task.file)
        parse = partial(read_file, task.file, self._context.rules, threads, report)
        try:
            return self._context.cache.fetch(task.entry, parse, task.reparse)
        except SteplensError as error:
            # Its traceback would keep everything that was parsed alive.
            return error.with_traceback(None)
        finally:
            self._report(task.file)


def _fill_cache_in_workers(
    files: Sequence[tuple[Path, Path]],
    rules: TraceRules,
    workers: int,
    on_done: Callable[[Path], None],
) -> None:
    processes: list[subprocess.Popen[bytes]] = []
    threads = max(1, cpu_count() // workers)

    def follow(process: subprocess.Popen[bytes], share: Sequence[tuple[Path, Path]]) -> None:
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin, process.stdout:
            pickle.dump((share, rules.source, rules.step_marker_text, threads), process.stdin)
            process.stdin.close()
            for (file, _), _ in zip(share, process.stdout, strict=False):
                on_done(file)

    with ThreadPoolExecutor(workers) as followers:
        try:
            with suppress(OSError):
                processes.extend(_start_worker() for _ in range(workers))
            shares = (files[index :: len(processes)] for index in range(len(processes)))
            list(followers.map(follow, processes, shares))
        except BaseException:
            for process in processes:
                process.terminate()
            raise
        finally:
            for process in processes:
                process.wait()


def _start_worker() -> subprocess.Popen[bytes]:
    # The same modules as here, and never ones that happen to lie in the working folder.
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as pool; pool.run_worker()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | settings,
    )


def run_worker() -> None:
    """The main function of a worker process. It prints a line after each file."""
    # The caller decides when to stop. Exiting by exception lets the draft entry be removed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    files, rules_file, step_marker, threads = pickle.load(sys.stdin.buffer)
    cache = Cache()
    rules = TraceRules.load(rules_file, step_marker)
    for file, entry in files:
        with suppress(SteplensError):
            cache.write(entry, partial(read_file, file, rules, threads, lambda _: None))
        print(flush=True)
