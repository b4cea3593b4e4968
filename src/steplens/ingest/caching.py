"""Reads files or objects through this machine's cache."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Note
from steplens.core.parallel import cpu_count
from steplens.core.progress import Progress
from steplens.fs.url import Location, Url
from steplens.ingest.parsing import Job, Outcome, parse_all
from steplens.ingest.read import read_file
from steplens.readers.rules import Rules
from steplens.store.cache import Cache
from steplens.store.capture import Capture


def ingest(
    files: Sequence[Location], cache: Cache, rules: Rules, progress: Progress
) -> list[Outcome]:
    """All are files, or all are objects."""
    if objects := [file for file in files if isinstance(file, Url)]:
        from steplens.ingest.objects import ingest_objects

        outcomes, entries = ingest_objects(objects, cache, rules, progress)
    else:
        paths = [file for file in files if isinstance(file, Path)]
        outcomes, entries = _ingest_files(paths, cache, rules, progress)
    cache.trim(entries)
    return outcomes


def _ingest_files(
    files: Sequence[Path], cache: Cache, rules: Rules, progress: Progress
) -> tuple[list[Outcome], list[Path]]:
    jobs = []
    outcomes = dict[Path, Outcome]()
    for file in files:
        try:
            entry = cache.entry(file, rules.fingerprint)
            reparse = partial(_reparse, file.absolute(), entry, cache, rules)
            jobs.append(Job(file, entry, file.stat().st_size, reparse))
        except OSError as error:
            outcomes[file] = SteplensError(f"it cannot be read ({os_reason(error)})")
    progress.begin("Reading", sum(job.size for job in jobs))
    outcomes |= zip(
        (job.file for job in jobs), parse_all(jobs, cache, rules, progress), strict=True
    )
    return [outcomes[file] for file in files], [job.entry for job in jobs]


def _reparse(file: Path, entry: Path, cache: Cache, rules: Rules) -> Iterator[Capture | Note]:
    with suppress(OSError):
        if cache.entry(file, rules.fingerprint) == entry:
            return read_file(file, rules, cpu_count(), lambda _: None)
    raise changed(file)


def changed(file: Path) -> SteplensError:
    return SteplensError(f"{file} has changed since it was opened; open it again")
