"""Parses local files into the cache, several at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import TypeAlias

from steplens.core.errors import SteplensError
from steplens.core.parallel import cpu_count, map_in_threads, threads_for, workers_for
from steplens.core.progress import Progress
from steplens.ingest import workers
from steplens.ingest.read import read_file
from steplens.readers.rules import Rules
from steplens.store.cache import Cache, Contents, Parse

Outcome: TypeAlias = Contents | SteplensError
"""What a file holds, or why it cannot be read."""

# How much larger than its file a compressed trace tends to be, for bounding memory.
_EXPANSION = 20
# And how much more memory than JSON of their size these take.
_EXPANSIONS = {".json": 1, ".sqlite": 4, ".pb": 8}


@dataclass(frozen=True)
class Job:
    file: Path
    entry: Path
    size: int
    reparse: Parse
    """For later, when the entry turns out gone, and the file may be too."""


class _CancelledError(Exception):
    pass


def parse_all(jobs: Sequence[Job], cache: Cache, rules: Rules, progress: Progress) -> list[Outcome]:
    """`progress` advances by each job's size."""
    return _Parsing(jobs, cache, rules, progress).run()


class _Parsing:
    def __init__(self, jobs: Sequence[Job], cache: Cache, rules: Rules, progress: Progress) -> None:
        self._jobs = jobs
        self._cache = cache
        self._rules = rules
        self._progress = progress
        self._unreported = {job.file: job.size for job in jobs}
        self._cancelled = Event()

    def run(self) -> list[Outcome]:
        sizes = self._still_to_parse()
        count = workers_for(list(sizes.values()))
        if workers.worth_starting(count, list(sizes.values())):
            largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
            workers.fill_cache(largest_first, self._rules, count, self._report)
            sizes = self._still_to_parse()
        at_once = threads_for(list(sizes.values()))
        try:
            read = partial(self._contents, threads=-(-cpu_count() // at_once))
            return map_in_threads(read, self._jobs, at_once)
        finally:
            self._cancelled.set()

    def _still_to_parse(self) -> dict[tuple[Path, Path], int]:
        return {
            (job.file, job.entry): job.size * _EXPANSIONS.get(job.file.suffix, _EXPANSION)
            for job in self._jobs
            if not self._cache.holds(job.entry)
        }

    def _report(self, file: Path, size: int = 2**63) -> None:
        if self._cancelled.is_set():
            raise _CancelledError
        size = min(size, self._unreported[file])
        self._unreported[file] -= size
        self._progress.advance(size)

    def _contents(self, job: Job, threads: int) -> Outcome:
        parse = partial(read_file, job.file, self._rules, threads, partial(self._report, job.file))
        try:
            return self._cache.fetch(job.entry, parse, job.reparse)
        except SteplensError as error:
            # Its traceback would keep everything that was parsed alive.
            return error.with_traceback(None)
        finally:
            self._report(job.file)
