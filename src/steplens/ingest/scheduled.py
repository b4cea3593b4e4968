"""Ingest on a cluster's workers. What comes back says how to get the tables on any machine."""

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
from steplens.ingest.caching import changed, ingest
from steplens.ingest.parsing import Outcome
from steplens.readers.rules import Rules
from steplens.store.cache import Cache, Contents
from steplens.store.capture import CaptureInfo, Tables
from steplens.store.dataset import Stored

_SHARE = "put the traces in an object store, or where every worker sees them under this path"
_Described = tuple[list[CaptureInfo], list[Note]] | SteplensError


@dataclass(frozen=True)
class _Source:
    """A file as it was when the run was opened. An object's `Url` has its version already."""

    file: Location
    stamp: tuple[int, int] | None
    rules: bytes | None
    """The user's file of rules, which the workers need not see."""
    step_marker: str | None

    def read(self) -> Outcome:
        """From this machine's cache, which is filled first if need be."""
        if isinstance(self.file, Path):
            try:
                if _stamp(self.file) != self.stamp:
                    raise changed(self.file)
            except OSError as error:
                raise SteplensError(f"{self.file}: {os_reason(error)}; {_SHARE}") from None
        rules = _rules_in(self.rules, self.step_marker)
        (outcome,) = ingest([self.file], _own_cache(), rules, Progress())
        return outcome


def ingest_on(
    scheduler: Scheduler, files: Sequence[Location], rules: Rules, progress: Progress
) -> list[Outcome]:
    sources = []
    outcomes = dict[Location, Outcome]()
    text = rules.source.read_bytes() if rules.source else None
    for file in files:
        try:
            stamp = _stamp(file) if isinstance(file, Path) else None
            sources.append((file, _Source(absolute(file), stamp, text, rules.step_marker_text)))
        except OSError as error:
            outcomes[file] = SteplensError(f"it cannot be read ({os_reason(error)})")
    progress.begin("Reading", len(sources))
    keys = [str(source.file) for _, source in sources]
    for at, found in scheduler.results(_describe, [s for _, s in sources], keys):
        file, source = sources[at]
        if isinstance(found, SteplensError):
            outcomes[file] = found
        else:
            loads = (partial(_tables, source, position) for position in range(len(found[0])))
            outcomes[file] = Contents(list(map(Stored, found[0], loads)), found[1])
        progress.advance(1)
    return [outcomes[file] for file in files]


def _stamp(file: Path) -> tuple[int, int]:
    """What all machines that mount a file agree on. Some mounts cut times to the second."""
    with file.open("rb"):
        status = file.stat()
    return status.st_size, int(status.st_mtime)


def _own_cache() -> Cache:
    return _cache_for(Cache().folder)


@lru_cache(maxsize=1)
def _cache_for(_: Path) -> Cache:
    return Cache(trim_every_s=10)


@lru_cache(maxsize=4)
def _rules_in(text: bytes | None, step_marker: str | None) -> Rules:
    if text is None:
        return Rules(None, step_marker)
    with Cache().scratch() as folder:
        (file := folder / "rules.toml").write_bytes(text)
        return Rules(file, step_marker)


def _describe(source: _Source) -> _Described:
    outcome = source.read()
    # The caller could list it. A worker with other credentials must not cost the run some ranks.
    if isinstance(outcome, ObjectError):
        raise outcome
    if isinstance(outcome, SteplensError):
        return outcome
    return [capture.info for capture in outcome.captures], outcome.notes


def _tables(source: _Source, position: int) -> Tables:
    if isinstance(outcome := source.read(), SteplensError):
        raise SteplensError(f"{source.file}: {outcome}")
    return outcome.captures[position].load()
