"""Gets at what a search found, wherever it lies and whichever machine parses it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from steplens.core import limits
from steplens.core.errors import NotATraceError
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.url import Location, Url
from steplens.ingest.caching import ingest
from steplens.ingest.candidates import Candidate
from steplens.ingest.parsing import Outcome
from steplens.ingest.read import preview_file
from steplens.ingest.recordings import recording_beside
from steplens.ingest.search import Found
from steplens.readers.rules import Rules
from steplens.store.cache import Cache
from steplens.store.dataset import Dataset

Preview = Candidate | NotATraceError | None
"""None if only a full read can tell."""


@dataclass(frozen=True)
class Reading:
    found: Found
    cache: Cache
    rules: Rules
    progress: Progress
    scheduler: Scheduler | None

    def ingest(self, files: Sequence[Location]) -> dict[Location, Outcome]:
        if self.scheduler:
            from steplens.ingest.scheduled import ingest_on

            outcomes = ingest_on(self.scheduler, files, self.rules, self.progress)
        else:
            outcomes = ingest(files, self.cache, self.rules, self.progress)
        return dict(zip(files, outcomes, strict=True))

    def recordings(self, traces: Sequence[Location]) -> dict[Location, tuple[str, bytes]]:
        """The name and content of the file that `steplens record` left beside each, if any."""
        beside = {trace: file for trace in traces if (file := recording_beside(trace))}
        if self.found.objects:
            from steplens.fs.stores import map_requests

            contents = map_requests(self._small, list(beside.values()))
        else:
            contents = list(map(self._small, beside.values()))
        pairs = zip(beside.items(), contents, strict=True)
        return {trace: (file.name, data) for (trace, file), data in pairs if data is not None}

    def _small(self, file: Location) -> bytes | None:
        """None if it is absent, and empty if it cannot be read."""
        if isinstance(file, Url):
            from steplens.ingest.objects import optional_object

            # What lies beside an object that was named is in no listing.
            is_known = file in self.found.objects or len(self.found.objects) == 1
            listed = self.found.objects.get(file, file)
            return optional_object(listed, limits.MB, self.cache) if is_known else None
        if not file.is_file():
            return None
        with suppress(OSError), file.open("rb") as opened:
            return opened.read(limits.MB)
        return b""

    def saved(self, folder: Location) -> Dataset:
        from steplens.ingest.restepping import with_steps_found_again
        from steplens.store.saved import open_saved

        if isinstance(folder, Path):
            opened = open_saved(folder, is_portable=bool(self.scheduler))
        else:
            from steplens.ingest.saved_objects import open_saved_objects

            opened = open_saved_objects(folder, self.found.objects, self.cache)
        opened = replace(opened, scheduler=self.scheduler)
        return with_steps_found_again(opened, self.rules.step_marker)


def previews(
    files: Sequence[Location], place: Callable[[Location], PurePosixPath], cache: Cache
) -> Iterator[Preview]:
    """Local files are looked at as they are asked for, and objects many at once."""

    def preview(file: Location) -> Preview:
        try:
            if isinstance(file, Path):
                return preview_file(file, place(file))
            from steplens.ingest.objects import preview_object

            return preview_object(file, place(file), cache)
        except NotATraceError as error:
            return error

    if not any(isinstance(file, Url) for file in files):
        return map(preview, files)
    from steplens.fs.stores import map_requests

    return iter(map_requests(preview, files))
