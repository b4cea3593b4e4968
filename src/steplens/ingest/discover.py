"""Stage 1 of 4: lists the files under a path that might be traces, without reading any."""

import os
from dataclasses import replace
from pathlib import PurePosixPath

from steplens.core.monitoring import LOG_SUFFIX
from steplens.core.notes import Notes, format_list
from steplens.core.numbers import natural_key
from steplens.core.recording import SUFFIX
from steplens.core.records import dataclass
from steplens.fs.files import FileListing, LinkFilter, is_ignored, list_files, split_selector
from steplens.fs.url import Location, relative
from steplens.ingest.ascend import without_side_files
from steplens.store.cache import Cache
from steplens.store.manifest import MANIFEST_NAME


@dataclass(frozen=True)
class Discovery:
    root: Location
    """The path that the user gave, without its selector."""
    selector: str | None
    """The text after the `@` in `logs@text`, which names one of several runs."""
    listing: FileListing
    traces: list[Location]

    @property
    def saved_runs(self) -> list[Location]:
        return self.listing.marked

    def name_of(self, file: Location) -> PurePosixPath:
        """Returns a file's path from the root, as notes and tables show it."""
        name = file.name if file == self.root else relative(file, self.root).as_posix()
        return PurePosixPath(os.fsencode(name).decode(errors="replace"))


def discover(path: Location, cache: Cache, notes: Notes) -> Discovery:
    root, selector = split_selector(path)
    listing = list_candidates(root, cache, notes)
    traces = [file for file in listing.files if file == root or not file.name.endswith(SUFFIX)]
    traces = without_side_files(traces)
    discovery = Discovery(root, selector, listing, traces)
    logs = [file for file in traces if file.parent == root and file.name.endswith(LOG_SUFFIX)]
    if not logs:
        return discovery
    # A monitor's folder stands for its logs, and not for the captures below them.
    if captures := {file.parent for file in traces if file.parent.parent.parent == root}:
        names = sorted((str(discovery.name_of(folder)) for folder in captures), key=natural_key)
        notes.info("captures", f"the monitor's captures open on their own: {format_list(names)}")
    return replace(discovery, traces=logs)


def list_candidates(
    root: Location, cache: Cache, notes: Notes, may_follow: LinkFilter = None
) -> FileListing:
    """Lists the visible files outside the cache. Saved runs are the listing's marked folders."""
    return list_files(root, MANIFEST_NAME, is_ignored, cache.folder, notes, may_follow)
