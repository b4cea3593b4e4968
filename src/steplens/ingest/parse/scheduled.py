"""Parses on a cluster's workers. What comes back can load the tables on any machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.failures import ObjectError
from steplens.fs.url import Location, absolute
from steplens.ingest.parse.cached import changed_error, parse_cached, unreadable_error
from steplens.ingest.parse.pool import ParseResult
from steplens.readers.rules import Rules
from steplens.store.cache import Cache, Contents
from steplens.store.capture import CaptureInfo, Tables
from steplens.store.dataset import Stored

_SHARING_ADVICE = (
    "put the traces in an object store, or where every worker sees them under this path"
)
_Described = tuple[list[CaptureInfo], list[Note]] | SteplensError


@dataclass(frozen=True)
class _SharedFile:
    """A file as it was when the run was opened. An object's `Url` has its version already."""

    file: Location
    stamp: tuple[int, int] | None
    rules: bytes | None
    """The user's file of rules, which the workers need not see."""
    step_marker: str | None

    def read(self) -> ParseResult:
        """Reads it from this machine's cache, which is filled first if need be."""
        if isinstance(self.file, Path):
            try:
                if _stamp(self.file) != self.stamp:
                    raise changed_error(self.file)
            except OSError as error:
                raise SteplensError(f"{self.file}: {os_reason(error)}; {_SHARING_ADVICE}") from None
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
            results[file] = unreadable_error(error)
    progress.begin("Reading", len(sources))
    keys = [str(source.file) for _, source in sources]
    for index, found in scheduler.results(_describe, [s for _, s in sources], keys):
        file, source = sources[index]
        if isinstance(found, SteplensError):
            results[file] = found
        else:
            loads = (partial(_load_tables, source, position) for position in range(len(found[0])))
            results[file] = Contents(list(map(Stored, found[0], loads)), found[1])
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


def _describe(source: _SharedFile) -> _Described:
    result = source.read()
    # The caller could list it. A worker with other credentials must not cost the run some ranks.
    if isinstance(result, ObjectError):
        raise result
    if isinstance(result, SteplensError):
        return result
    return [capture.info for capture in result.captures], result.notes


def _load_tables(source: _SharedFile, position: int) -> Tables:
    if isinstance(result := source.read(), SteplensError):
        raise SteplensError(f"{source.file}: {result}")
    return result.captures[position].load()
