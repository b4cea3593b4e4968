"""Reads files through the cache, several at a time."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.parallel import cores, map_in_threads, threads_for, workers_for
from steplens.core.progress import Progress
from steplens.readers.read import read_file
from steplens.readers.rules import Rules
from steplens.run import workers
from steplens.store.cache import Cache, Contents
from steplens.store.capture import Capture

# How much larger than its file a compressed trace tends to be, for bounding memory.
_EXPANSION = 20
# And how much more memory than JSON of their size these take.
_EXPANSIONS = {".json": 1, ".sqlite": 4, ".pb": 8}


class _CancelledError(Exception):
    pass


def ingest(
    files: list[Path], cache: Cache, rules: Rules, progress: Progress
) -> list[Contents | SteplensError]:
    """For each file, what it holds, or why it cannot be read."""
    return _Ingest(files, cache, rules, progress).run()


class _Ingest:
    def __init__(self, files: list[Path], cache: Cache, rules: Rules, progress: Progress) -> None:
        self._files, self._cache, self._rules, self._progress = files, cache, rules, progress
        self._entries: dict[Path, Path] = {}
        self._unreported: dict[Path, int] = {}
        self._failures: dict[Path, SteplensError] = {}
        self._cancelled = Event()
        for file in files:
            try:
                self._entries[file] = cache.entry(file, rules.fingerprint)
                self._unreported[file] = file.stat().st_size
            except OSError as error:
                self._failures[file] = SteplensError(f"it cannot be read ({os_reason(error)})")

    def run(self) -> list[Contents | SteplensError]:
        self._progress.begin("Reading", sum(self._unreported.values()))
        sizes = self._still_to_parse()
        count = workers_for(list(sizes.values()))
        if workers.worth_starting(count, list(sizes.values())):
            largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
            workers.fill_cache(largest_first, self._rules, count, self._report)
            sizes = self._still_to_parse()
        at_once = threads_for(list(sizes.values()))
        try:
            read = partial(self._contents, threads=-(-cores() // at_once))
            results = map_in_threads(read, self._files, at_once)
        finally:
            self._cancelled.set()
        self._cache.trim(self._entries.values())
        return results

    def _still_to_parse(self) -> dict[Path, int]:
        return {
            file: size * _EXPANSIONS.get(file.suffix, _EXPANSION)
            for file, size in self._unreported.items()
            if not self._cache.holds(self._entries[file])
        }

    def _report(self, file: Path, size: int = 2**63) -> None:
        if self._cancelled.is_set():
            raise _CancelledError
        size = min(size, self._unreported[file])
        self._unreported[file] -= size
        self._progress.advance(size)

    def _contents(self, file: Path, threads: int) -> Contents | SteplensError:
        if file in self._failures:
            return self._failures[file]
        entry = self._entries[file]
        parse = partial(read_file, file, self._rules, threads, partial(self._report, file))
        try:
            return self._cache.fetch(entry, parse, partial(self._reparse, file.absolute(), entry))
        except SteplensError as error:
            # Its traceback would keep everything that was parsed alive.
            return error.with_traceback(None)
        finally:
            self._report(file)

    def _reparse(self, file: Path, entry: Path) -> Iterator[Capture | Note]:
        with suppress(OSError):
            if self._cache.entry(file, self._rules.fingerprint) == entry:
                return read_file(file, self._rules, cores(), lambda _: None)
        raise SteplensError(f"{file} has changed since it was opened; open it again")
