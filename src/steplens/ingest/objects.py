"""Reads the objects of a store through the cache. A download lasts only until it is parsed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import msgspec

from steplens.core import limits
from steplens.core.errors import NotATraceError, SteplensError
from steplens.core.notes import Note
from steplens.core.parallel import cpu_count
from steplens.core.progress import Progress
from steplens.core.units import format_bytes
from steplens.fs import stores
from steplens.fs.failures import ObjectError, StoreError
from steplens.fs.stores import map_requests
from steplens.fs.url import Url
from steplens.ingest.candidates import Candidate
from steplens.ingest.parsing import Job, Outcome, parse_all
from steplens.ingest.read import read_file
from steplens.ingest.sniff import HEAD_BYTES, Glance, glance_at
from steplens.readers.rules import Rules
from steplens.store.cache import Cache
from steplens.store.capture import Capture, ProcessInfo

# A second request costs more than fetching this much for nothing.
_BYTES_WORTH_A_GLANCE = 256 << 10
_ARCHIVE_TAKEN_ON_TRUST = 64 << 20
# What lies on the disk at once, unless one object is larger.
_BATCH_BYTES = 2 << 30
_BATCH_OBJECTS = 512


def size_of(url: Url) -> int:
    return (url.seen and url.seen.size) or 0


def entry_of(cache: Cache, purpose: str, *objects: Url) -> Path:
    """Without a version nothing proves an object unchanged, so its entry serves one opening."""
    versions = [(u.identity, size_of(u), (u.seen and u.seen.version) or u.session) for u in objects]
    return cache.entry_for(repr((purpose, versions)))


def small_object(url: Url, cache: Cache) -> bytes:
    """The content of one that the caller knows to fit in memory."""

    def fetched() -> bytes:
        data = stores.read_head(url, size_of(url) or limits.MAX_BASELINE_BYTES)
        stores.require_unchanged(url)
        return data

    return cache.remembered(entry_of(cache, "content", url), fetched)


def optional_object(url: Url, most: int, cache: Cache) -> bytes | None:
    """None if it is absent, and empty if it is too large or forbidden."""
    if not url.seen:
        # A URL that is signed for one object is refused for any other.
        with suppress(ObjectError):
            url = replace(url, seen=stores.stat(url))
    if not url.seen:
        return None
    with suppress(ObjectError):
        return small_object(url, cache) if size_of(url) <= most else b""
    return b""


def unless_trace(url: Url, most: int) -> bytes:
    """The content of a small object that is no trace, and else nothing."""
    cache = Cache()
    with suppress(ObjectError):
        url = url if url.seen else replace(url, seen=stores.stat(url))
        if url.seen and size_of(url) <= most and glance(url, cache).kind == "other":
            return small_object(url, cache)
    return b""


def glance(url: Url, cache: Cache) -> Glance:
    def looked() -> bytes:
        most = HEAD_BYTES
        while True:
            data = stores.read_head(url, most)
            is_whole = len(data) < most or most == size_of(url)
            with cache.scratch() as folder:
                (head := _named(folder, url)).write_bytes(data)
                found = glance_at(head, is_whole or most >= limits.MAX_METADATA_BYTES)
            if found.kind != "json":
                stores.require_unchanged(url)
                return msgspec.msgpack.encode(found)
            most *= 32

    data = cache.remembered(entry_of(cache, "glance", url), looked)
    return msgspec.msgpack.decode(data, type=Glance)


def preview_object(url: Url, location: PurePosixPath, cache: Cache) -> Candidate | None:
    """As `preview_file` does for a file."""
    try:
        found = glance(url, cache)
    except ObjectError:
        return None  # the full read will report it
    if found.kind == "other" or _is_bulk(url, found):
        raise NotATraceError(found.reason)
    if not found.preview:
        return None
    rank, world_size, time_ns, pid = found.preview
    return Candidate(location, rank, world_size, time_ns, process=ProcessInfo(pid))


def ingest_objects(
    objects: Sequence[Url], cache: Cache, rules: Rules, progress: Progress
) -> tuple[list[Outcome], list[Path]]:
    """What each holds or why it cannot be read, and their entries in the cache."""
    entries = {url: entry_of(cache, rules.fingerprint, url) for url in objects}
    outcomes: dict[Url, Outcome] = {}
    for url, entry in entries.items():
        if cache.holds(entry):
            again = partial(_parse_anew, url, cache, rules)
            outcomes[url] = cache.fetch(entry, again, again)
    unknown = [url for url in objects if url not in outcomes]
    refusals = map_requests(partial(_refusal, cache=cache), unknown)
    outcomes |= {url: why for url, why in zip(unknown, refusals, strict=True) if why}
    wanted = [url for url in unknown if url not in outcomes]
    # Each byte is counted as it arrives, and again as it is parsed.
    progress.begin("Reading", 2 * sum(map(size_of, wanted)))
    for batch in _batches(wanted):
        outcomes |= _read_batch({url: entries[url] for url in batch}, cache, rules, progress)
    return [outcomes[url] for url in objects], list(entries.values())


def _refusal(url: Url, cache: Cache) -> SteplensError | None:
    if reason := cache.recalled(entry_of(cache, "refusal", url)):
        return NotATraceError(reason.decode())
    if size_of(url) <= _BYTES_WORTH_A_GLANCE:
        return None
    try:
        found = glance(url, cache)
    except ObjectError as error:
        return error
    if _is_bulk(url, found):
        return NotATraceError(
            f"it is an archive of {format_bytes(size_of(url))} that starts with no trace, so it "
            "was not downloaded; if it holds some, pass its own URL"
        )
    return NotATraceError(found.reason) if found.kind == "other" else None


def _is_bulk(url: Url, found: Glance) -> bool:
    """Such as a data set's shard that lies under the same prefix."""
    is_meant = not url.parts or re.search("trace|prof", url.name, re.IGNORECASE)
    return found.kind == "archive" and not is_meant and size_of(url) > _ARCHIVE_TAKEN_ON_TRUST


def _batches(objects: Sequence[Url]) -> Iterator[list[Url]]:
    batch = list[Url]()
    size = 0
    for url in objects:
        if batch and (size + size_of(url) > _BATCH_BYTES or len(batch) == _BATCH_OBJECTS):
            yield batch
            batch = []
            size = 0
        batch.append(url)
        size += size_of(url)
    yield from filter(None, [batch])


def _read_batch(
    entries: dict[Url, Path], cache: Cache, rules: Rules, progress: Progress
) -> dict[Url, Outcome]:
    with cache.scratch() as folder:
        copies = download_all(list(entries), folder, progress)
        jobs = {
            url: Job(copy, entries[url], size_of(url), partial(_parse_anew, url, cache, rules))
            for url, copy in copies.items()
            if isinstance(copy, Path)
        }
        parsed = dict(zip(jobs, parse_all([*jobs.values()], cache, rules, progress), strict=True))
    for url, outcome in parsed.items():
        if isinstance(outcome, NotATraceError):
            cache.remember(entry_of(cache, "refusal", url), str(outcome).encode(errors="replace"))
    return parsed | {url: why for url, why in copies.items() if isinstance(why, ObjectError)}


def download_all(
    objects: Sequence[Url], folder: Path, progress: Progress
) -> dict[Url, Path | ObjectError]:
    threads = -(-stores.MAX_PARALLEL_REQUESTS // len(objects))

    def download(number: int) -> Path | ObjectError:
        (own := folder / str(number)).mkdir()
        try:
            stores.download(
                objects[number], copy := _named(own, objects[number]), threads, progress.advance
            )
        except ObjectError as error:
            return error
        return copy

    return dict(zip(objects, map_requests(download, range(len(objects))), strict=True))


def _named(folder: Path, url: Url) -> Path:
    """Readers go by a file's name now and then. Nothing else of a key reaches the disk."""
    name = "".join("_" if c in "/\\:\0" else c for c in url.name)
    name = name.encode(errors="replace")[-200:].decode(errors="ignore")
    return folder / (name if name.strip(". ") else "object")


def _parse_anew(url: Url, cache: Cache, rules: Rules) -> Iterator[Capture | Note]:
    """For an entry that has been evicted or damaged."""
    with cache.scratch() as folder:
        if isinstance(copy := download_all([url], folder, Progress())[url], StoreError):
            raise copy
        yield from read_file(copy, rules, cpu_count(), lambda _: None)
