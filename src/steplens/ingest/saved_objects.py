"""A saved run in an object store. A capture is downloaded when its tables are first wanted."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from steplens.core.errors import SteplensError
from steplens.core.progress import Progress
from steplens.fs.url import Url
from steplens.ingest.objects import download_all, entry_of, small_object
from steplens.store.cache import Cache
from steplens.store.capture import TABLE_TYPES, Capture, CaptureInfo, Tables
from steplens.store.dataset import Dataset
from steplens.store.manifest import MANIFEST_NAME, SavedCapture, parse_manifest
from steplens.store.saved import dataset_of, read_tables


def open_saved_objects(folder: Url, objects: Mapping[Url, Url], cache: Cache) -> Dataset:
    """`objects` has each that was listed, with its version."""
    text = small_object(objects[folder / MANIFEST_NAME], cache)

    def loader(capture: SavedCapture) -> partial[Tables]:
        wanted = [folder / name / capture.file_name for name in TABLE_TYPES]
        return partial(_tables, str(folder), capture.info, [objects.get(u, u) for u in wanted])

    return dataset_of(str(folder), parse_manifest(text, str(folder)), loader)


def _tables(label: str, info: CaptureInfo, objects: list[Url]) -> Tables:
    if missing := [url for url in objects if not url.seen]:
        raise SteplensError(f"{missing[0]} is missing or damaged; copy or export it again")
    cache = Cache()
    entry = entry_of(cache, "saved", *objects)

    def parse() -> Iterator[Capture]:
        with cache.scratch() as scratch:
            files: dict[str, Path] = {}
            copies = download_all(objects, scratch, Progress()).values()
            for name, copy in zip(TABLE_TYPES, copies, strict=True):
                if isinstance(copy, SteplensError):
                    raise copy
                files[name] = copy
            yield Capture(info, read_tables(files, label))

    is_new = not cache.holds(entry)
    (capture,) = cache.fetch(entry, parse, parse).captures
    if is_new:
        cache.trim([entry])
    return capture.load()
