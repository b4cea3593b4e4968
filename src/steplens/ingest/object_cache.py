"""The cache entries of objects in a store, and small reads that go through them."""

from functools import partial
from pathlib import Path

from steplens.fs.files import read_bytes
from steplens.fs.url import Location, Url
from steplens.store.cache import Cache


def object_entry(cache: Cache, purpose: str, *objects: Url) -> Path:
    """Names the entry for what `purpose` derives from these objects as they were listed.

    Without a version nothing proves an object unchanged, so its entry serves only one session.
    """
    versions = [(u.identity, u.size, (u.info and u.info.version) or u.session) for u in objects]
    return cache.entry_for(repr((purpose, versions)))


def read_cached(cache: Cache, file: Location) -> bytes:
    """Reads a whole small file. An object is downloaded only once."""
    if isinstance(file, Path):
        return read_bytes(file)
    return cache.get_or_compute(object_entry(cache, "content", file), partial(read_bytes, file))


def download_copies(objects: list[Url], folder: Path) -> list[Path]:
    """Downloads objects into an empty folder, and raises if any of them fails."""
    from steplens.fs import stores

    copies = []
    for copy in stores.download_all(objects, folder, lambda _: None).values():
        if isinstance(copy, Exception):
            raise copy
        copies.append(copy)
    return copies
