"""Our runs, ranks and captures under VisualDL's names: runs, workers and spans."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from steplens.compat.visualdl.profile import Profile
from steplens.core.numbers import natural_key, whole_number
from steplens.ingest.captures import CaptureMeta
from steplens.ingest.library import Library, ListedRun, ResultCache
from steplens.readers.paddle.window import SPAN
from steplens.store.dataset import Dataset, Part

_PADDLE_FILE = re.compile(r"(.+)_time_.*\.paddle_trace\.")
# A profile holds several columns as long as its events.
_MAX_PROFILES = 8


@dataclass(frozen=True)
class WorkerSpan:
    worker: str
    span: str
    views: list[str]
    part: Part


@dataclass(frozen=True)
class OpenRun:
    listed: ListedRun
    dataset: Dataset
    entries: list[WorkerSpan]
    """Sorted by worker, and then by span."""
    profiles: ResultCache

    def workers(self, view: str) -> list[str]:
        return list(dict.fromkeys(each.worker for each in self.entries if view in each.views))

    def entry(self, worker: str, span: str) -> WorkerSpan | None:
        return next((e for e in self.entries if (e.worker, e.span) == (worker, span)), None)

    def profile(self, entry: WorkerSpan) -> Profile:
        return self.profiles.get(
            (self.listed, entry.worker, entry.span), lambda: Profile(entry.part)
        )


class Catalog:
    def __init__(self, folders: Mapping[str, Library]) -> None:
        """`folders` is keyed by each log folder as it was spelled, which starts its runs' names."""
        self._folders = folders
        self._profiles = ResultCache(_MAX_PROFILES)

    def names(self) -> list[str]:
        listed = self._listed(afresh=True)
        return [name for name, library, run in listed if not _is_one_worker(library, run)]

    def open(self, wanted: str) -> OpenRun | None:
        """Opens a run by VisualDL's name or by ours. Neither is ever used as a path."""
        for afresh in (False, True):
            listed = list(self._listed(afresh))
            found = [(library, run) for name, library, run in listed if name == wanted]
            found += [(library, run) for _, library, run in listed if run.name == wanted]
            if found:
                return self._open(*found[0])
        return None

    def _listed(self, afresh: bool) -> Iterator[tuple[str, Library, ListedRun]]:
        for folder, library in self._folders.items():
            for name, run in library.runs(afresh).items() if library.exists() else ():
                # A path object would tidy the spelling.
                yield folder if name == "." else os.path.join(folder, name), library, run  # noqa: PTH118

    def _open(self, library: Library, run: ListedRun) -> OpenRun:
        def open_run() -> OpenRun:
            dataset = library.dataset(run.name)
            return OpenRun(run, dataset, _entries(dataset), self._profiles)

        return library.remembered([run.name], self, open_run)


def _is_one_worker(library: Library, run: ListedRun) -> bool:
    """Whether it is a Paddle file that is listed alone as well as in its folder's run."""
    folder = str(PurePosixPath(run.name).parent)
    return (
        bool(_PADDLE_FILE.match(run.path.name)) and folder != run.name and folder in library.runs()
    )


def _entries(dataset: Dataset) -> list[WorkerSpan]:
    workers = _worker_of_rank(dataset)

    latest = {}
    for part, (span, views) in zip(dataset.parts, dataset.map(_span_and_views), strict=True):
        named = _PADDLE_FILE.match(PurePosixPath(part.source).name)
        worker = named[1] if named else workers[part.rank]
        # Of two files with the same worker and span, the later one wins.
        latest[worker, span] = WorkerSpan(worker, span, views, part)
    return sorted(latest.values(), key=lambda each: (natural_key(each.worker), int(each.span)))


def _span_and_views(part: Part) -> tuple[str, list[str]]:
    profile = Profile(part)
    span = whole_number(profile.window.get(SPAN))
    return str(part.capture if span is None else span), profile.views()


def _worker_of_rank(dataset: Dataset) -> dict[int, str]:
    """Names each rank after its files, or `rankN` if their names do not tell the ranks apart."""
    named = {
        (part.rank, CaptureMeta(PurePosixPath(part.source), None, None, 0).worker)
        for part in dataset.parts
    }
    if len(named) == len(dataset.ranks) == len({name for _, name in named if name}):
        return dict(named)
    return {rank: f"rank{rank}" for rank in dataset.ranks}
