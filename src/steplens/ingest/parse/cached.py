"""Parses files or objects through the cache of this machine, or of a cluster's workers.

An object's download is kept only until it is parsed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import msgspec

from steplens.core.errors import NotATraceError, SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.parallel import cpu_count
from steplens.core.progress import Progress
from steplens.core.units import format_bytes
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.failures import ObjectError
from steplens.fs.url import Location, Url, absolute
from steplens.ingest.object_cache import download_copies, object_entry
from steplens.ingest.parse.documents import read_file
from steplens.ingest.parse.pool import ParsePool, ParseResult, ParseTask
from steplens.ingest.sniff import Sniff, is_bulk_archive, sniff_object
from steplens.readers.rules import Rules
from steplens.store.cache import Cache, Contents
from steplens.store.capture import Capture, Tables
from steplens.store.dataset import Stored

# A second request costs more than downloading this much for nothing.
_MIN_BYTES_TO_SNIFF = 256 << 10
# What lies on the disk at once, unless one object is larger.
_MAX_BATCH_BYTES = 2 << 30
_MAX_BATCH_OBJECTS = 512
_ADVICE = "put the traces in an object store, or where every worker sees them under this path"


def parse_cached(
    files: Sequence[Location], cache: Cache, rules: Rules, progress: Progress
) -> list[ParseResult]:
    """Returns a result for each file. Either all are local, or all are objects."""
    parser = _CachedParser(cache, rules, progress)
    if objects := [file for file in files if isinstance(file, Url)]:
        parser.parse_objects(objects)
    else:
        parser.parse_local([file for file in files if isinstance(file, Path)])
    cache.trim(parser.entries.values())
    return [parser.results[file] for file in files]


def _changed_error(file: Path) -> SteplensError:
    return SteplensError(f"{file} has changed since it was opened; open it again")


def _unreadable_error(error: OSError) -> SteplensError:
    return SteplensError(f"it cannot be read ({os_reason(error)})")


class _CachedParser:
    def __init__(self, cache: Cache, rules: Rules, progress: Progress) -> None:
        self._cache = cache
        self._rules = rules
        self._progress = progress
        self.entries: dict[Location, Path] = {}
        self.results: dict[Location, ParseResult] = {}

    def parse_local(self, files: Sequence[Path]) -> None:
        tasks: dict[Location, ParseTask] = {}
        for file in files:
            try:
                entry = self.entries[file] = self._cache.entry(file, self._rules.fingerprint)
                reparse = partial(_reparse_file, file.absolute(), entry, self._cache, self._rules)
                tasks[file] = ParseTask(file, entry, file.stat().st_size, reparse)
            except OSError as error:
                self.results[file] = _unreadable_error(error)
        self._progress.begin("Reading", sum(task.size for task in tasks.values()))
        self._run(tasks)

    def parse_objects(self, objects: Sequence[Url]) -> None:
        from steplens.fs import stores

        for url in objects:
            entry = self.entries[url] = object_entry(self._cache, self._rules.fingerprint, url)
            if self._cache.holds(entry):
                reparse = partial(_reparse_object, url, self._cache, self._rules)
                self.results[url] = self._cache.fetch(entry, reparse, reparse)
        unknown = [url for url in objects if url not in self.results]
        errors = stores.map_requests(self._reason_to_skip, unknown)
        self.results.update((url, e) for url, e in zip(unknown, errors, strict=True) if e)
        wanted = [url for url in unknown if url not in self.results]
        # Each byte is counted as it arrives, and again as it is parsed.
        self._progress.begin("Reading", 2 * sum(url.size for url in wanted))
        for batch in _batches(wanted):
            with self._cache.scratch() as folder:
                tasks: dict[Location, ParseTask] = {}
                for url, copy in stores.download_all(batch, folder, self._progress.advance).items():
                    if isinstance(copy, ObjectError):
                        self.results[url] = copy
                    else:
                        reparse = partial(_reparse_object, url, self._cache, self._rules)
                        tasks[url] = ParseTask(copy, self.entries[url], url.size, reparse)
                self._run(tasks)
            for url in batch:
                if isinstance(error := self.results[url], NotATraceError):
                    data = msgspec.msgpack.encode(Sniff.of_error(error))
                    self._cache.remember(object_entry(self._cache, "not a trace", url), data)

    def _run(self, tasks: dict[Location, ParseTask]) -> None:
        pool = ParsePool(list(tasks.values()), self._cache, self._rules, self._progress)
        self.results.update(zip(tasks, pool.run(), strict=True))

    def _reason_to_skip(self, url: Url) -> SteplensError | None:
        """Returns why an object is not worth its download, if that is known without one."""
        if data := self._cache.recalled(object_entry(self._cache, "not a trace", url)):
            return msgspec.msgpack.decode(data, type=Sniff).to_error()
        if url.size <= _MIN_BYTES_TO_SNIFF:
            return None
        try:
            found = sniff_object(url, self._cache)
        except ObjectError as error:
            return error
        if is_bulk_archive(url, found):
            return NotATraceError(
                f"it is an archive of {format_bytes(url.size)} that starts with no trace, so it "
                "was not downloaded; if it holds some, pass its own URL"
            )
        return found.to_error() if found.kind == "other" else None


def _batches(objects: Sequence[Url]) -> Iterator[list[Url]]:
    batch = list[Url]()
    size = 0
    for url in objects:
        if batch and (size + url.size > _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_OBJECTS):
            yield batch
            batch = []
            size = 0
        batch.append(url)
        size += url.size
    if batch:
        yield batch


def _reparse_file(file: Path, entry: Path, cache: Cache, rules: Rules) -> Iterator[Capture | Note]:
    with suppress(OSError):
        if cache.entry(file, rules.fingerprint) == entry:
            return read_file(file, rules, cpu_count(), lambda _: None)
    raise _changed_error(file)


def _reparse_object(url: Url, cache: Cache, rules: Rules) -> Iterator[Capture | Note]:
    with cache.scratch() as folder:
        (copy,) = download_copies([url], folder)
        yield from read_file(copy, rules, cpu_count(), lambda _: None)


@dataclass(frozen=True)
class _SharedFile:
    """A file as it was when the run was opened. An object's `Url` has its version already."""

    file: Location
    stamp: tuple[int, int] | None
    rules: bytes | None
    """The user's file of rules, which the workers need not see."""
    step_marker: str | None

    def describe(self) -> ParseResult:
        """Parses it, and returns captures that any machine can load."""
        result = self.read()
        # The caller could list it. A worker with other credentials must not cost the run a rank.
        if isinstance(result, ObjectError):
            raise result
        if isinstance(result, SteplensError):
            return result
        captures = [Stored(c.info, partial(self.load, i)) for i, c in enumerate(result.captures)]
        return Contents(captures, result.notes)

    def load(self, index: int) -> Tables:
        if isinstance(result := self.read(), SteplensError):
            raise SteplensError(f"{self.file}: {result}")
        return result.captures[index].load()

    def read(self) -> ParseResult:
        """Reads it from this machine's cache, which is filled first if need be."""
        if isinstance(self.file, Path):
            try:
                if _stamp(self.file) != self.stamp:
                    raise _changed_error(self.file)
            except OSError as error:
                raise SteplensError(f"{self.file}: {os_reason(error)}; {_ADVICE}") from None
        rules = _parse_rules(self.rules, self.step_marker)
        (result,) = parse_cached([self.file], _worker_cache(Cache().folder), rules, Progress())
        return result


def parse_on_workers(
    scheduler: Scheduler, files: Sequence[Location], rules: Rules, progress: Progress
) -> list[ParseResult]:
    sources = []
    results = dict[Location, ParseResult]()
    text = rules.source.read_bytes() if rules.source else None
    for file in files:
        try:
            stamp = _stamp(file) if isinstance(file, Path) else None
            sources.append((file, _SharedFile(absolute(file), stamp, text, rules.step_marker_text)))
        except OSError as error:
            results[file] = _unreadable_error(error)
    progress.begin("Reading", len(sources))
    keys = [str(source.file) for _, source in sources]
    for index, result in scheduler.results(_SharedFile.describe, [s for _, s in sources], keys):
        results[sources[index][0]] = result
        progress.advance(1)
    return [results[file] for file in files]


def _stamp(file: Path) -> tuple[int, int]:
    """Returns the size and time, on which all machines agree. Some mounts keep only seconds."""
    with file.open("rb"):
        status = file.stat()
    return status.st_size, int(status.st_mtime)


@lru_cache(maxsize=1)
def _worker_cache(_: Path) -> Cache:
    return Cache(trim_every_s=10)


@lru_cache(maxsize=4)
def _parse_rules(text: bytes | None, step_marker: str | None) -> Rules:
    if text is None:
        return Rules(None, step_marker)
    with Cache().scratch() as folder:
        (file := folder / "rules.toml").write_bytes(text)
        return Rules(file, step_marker)
