"""The runs under a server's folder. Each is loaded once, however many requests ask at a time."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache, partial
from os.path import commonpath
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any, TypeVar

from steplens.core.errors import NotATraceError, SteplensError
from steplens.core.monitoring import LOG_SUFFIX
from steplens.core.notes import Notes, valid_utf8
from steplens.core.numbers import natural_key
from steplens.core.progress import Progress
from steplens.core.recording import SUFFIX
from steplens.core.records import dataclass
from steplens.core.units import SECOND
from steplens.fs.files import FileListing, LinkFilter, map_files, stat
from steplens.fs.url import Location, Url, relative
from steplens.ingest.captures import CaptureMeta
from steplens.ingest.discover import list_candidates
from steplens.ingest.graph_captures import files_beside
from steplens.ingest.loading import load
from steplens.ingest.parse.documents import skipped_file_note
from steplens.ingest.runs import FIRST_MINUTE_NS, find_runs, is_one_job
from steplens.ingest.sniff import preview
from steplens.readers.rules import TraceRules
from steplens.store.cache import Cache
from steplens.store.dataset import Dataset
from steplens.store.manifest import MANIFEST_NAME
from steplens.taxonomy.graphs import is_in_capture_folder

_Value = TypeVar("_Value")
_FRESH_SECONDS = 2
# A folder that takes longer to list is listed less often, to leave time for requests.
_QUICK_LISTING_SECONDS = 0.2
_MAX_STRETCH = 5
_LOG_FRESH_SECONDS = 60
# A listing takes a request for each thousand objects, and somebody pays for those.
_STORE_FRESH_SECONDS = 30
_MAX_RESULTS = 64
_MAX_STEP_MARKERS = 4
_QUIET_NS = 3 * SECOND // 2
# Past this many, the files of a folder are surely the ranks of one job.
_MAX_FILES_LISTED_SINGLY = 8
_NEVER_TRACES = (".txt", ".log", ".md", ".py", ".csv", ".html", ".yaml", ".yml", ".toml", ".png")


@dataclass(frozen=True)
class FileStamp:
    """A file with its size and version, so that it compares unequal once the file changes."""

    path: Location
    size: int
    modified_ns: int
    version: str = ""


@dataclass(frozen=True)
class ListedRun:
    name: str
    """Its path from the log folder, which is `.` for the folder itself."""
    path: Location
    files: tuple[FileStamp, ...]
    leads_outside: bool = False
    """Whether it has a link out of the served folder that may not be followed."""

    @property
    def is_monitored(self) -> bool:
        """Whether it is a monitor's local folder. A copy in a store has no job to watch."""
        has_logs = any(f.path.parent == self.path and _is_log(f.path) for f in self.files)
        return has_logs and isinstance(self.path, Path)


class UnknownRunError(SteplensError):
    """A request names a run that is not listed."""


class ResultCache:
    """Keeps the last few results. A thread that asks for one in the making waits for it."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._lock = Lock()
        self._futures: OrderedDict[Hashable, Future[Any]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            is_new = key not in self._futures
            future: Future[_Value] = self._futures.setdefault(key, Future())
            self._futures.move_to_end(key)
            while len(self._futures) > self._max_size:
                self._futures.popitem(last=False)
        if is_new:
            try:
                future.set_result(make())
            except BaseException as error:
                future.set_exception(error)
                # The cause may pass, as a full disk does.
                with self._lock:
                    self._futures.pop(key, None)
        return future.result()


class LoadProgress(Progress):
    """How far the loading of one run has come."""

    state = "reading"
    done = 0
    total = 0
    error: str | None = None

    def begin(self, activity: str, total: int) -> None:
        self.done = 0
        self.total = total

    def advance(self, units: int) -> None:
        self.done += units


class Library:
    def __init__(self, root: Location, rules: TraceRules, follow_links: bool = True) -> None:
        self.root = root
        self._rules = rules
        self.follow_links = follow_links
        self._lock = Lock()
        self._listed: dict[str, ListedRun] = {}
        self._fresh_until = -float("inf")
        self._datasets = ResultCache(_MAX_RESULTS)
        self.results = ResultCache(_MAX_RESULTS)
        self.progress: dict[ListedRun, LoadProgress] = {}
        self._changed: set[str] = set()
        self._listed_ns = 0
        self._marked = ResultCache(_MAX_STEP_MARKERS)

    @property
    def step_marker(self) -> str | None:
        return self._rules.step_marker_text

    def with_step_marker(self, step_marker: str) -> "Library":
        """The same runs, read with another marker of steps."""
        rules = partial(TraceRules, self._rules.source, step_marker, self._rules.is_shared)
        return self._marked.get(step_marker, lambda: _MarkedLibrary(self, rules()))

    def is_being_written(self, run: ListedRun) -> bool:
        """Whether a file has just changed: by its date, or since the listing before this one.

        The second does not depend on the writer's clock. An object in a store appears whole.
        """
        if run.is_monitored or isinstance(self.root, Url):
            return False
        ages_ns = (abs(self._listed_ns - file.modified_ns) for file in run.files)
        return run.name in self._changed or min(ages_ns, default=_QUIET_NS) < _QUIET_NS

    def exists(self) -> bool:
        return isinstance(self.root, Url) or self.root.exists()

    def runs(self, refresh: bool = False) -> dict[str, ListedRun]:
        fresh_s = _STORE_FRESH_SECONDS if isinstance(self.root, Url) else _FRESH_SECONDS
        with self._lock:
            if refresh or time.monotonic() > self._fresh_until:
                start = time.monotonic()
                self._listed_ns = time.time_ns()
                found = list_runs(self.root, self.follow_links)
                before = self._listed if start < self._fresh_until + fresh_s else {}
                self._changed = {run.name for run in found if before.get(run.name, run) != run}
                self._listed = {run.name: self._debounce_logs(run) for run in found}
                end = time.monotonic()
                stretch = min(max((end - start) / _QUICK_LISTING_SECONDS, 1), _MAX_STRETCH)
                self._fresh_until = end + fresh_s * stretch
                for gone in set(self.progress) - set(self._listed.values()):
                    del self.progress[gone]
            return self._listed

    def _debounce_logs(self, run: ListedRun) -> ListedRun:
        """Keeps a monitored run's old stamps for a while, since its logs never stop changing."""
        known = self._listed.get(run.name)
        if not (known and run.is_monitored and known.leads_outside == run.leads_outside):
            return run
        newest_ns = max((file.modified_ns for file in known.files), default=0)
        is_stale = time.time_ns() - newest_ns > _LOG_FRESH_SECONDS * SECOND
        return run if is_stale or len(run.files) != len(known.files) else known

    def monitor_folder(self, name: str) -> Path:
        if not ((run := self.find(name)).is_monitored and isinstance(run.path, Path)):
            raise SteplensError(f"{name} is no monitor's folder; start a job with steplens monitor")
        live = run.path / ".live"
        has_links = live.is_symlink() or any(path.is_symlink() for path in live.glob("*"))
        self._check_links(run.name, run.leads_outside or (has_links and not self.follow_links))
        return run.path

    def _check_links(self, name: str, leads_outside: bool) -> None:
        if leads_outside:
            raise SteplensError(f"{name} has a link out of the served folder; pass --follow-links")

    def find(self, name: str) -> ListedRun:
        """Returns a listed run. A request can name nothing else, so it reaches no other path."""
        if run := self._listed.get(name) or self.runs(refresh=True).get(name):
            return run
        raise UnknownRunError(f"there is no run {name!r} here; choose one from the list of runs")

    def dataset(self, name: str) -> Dataset:
        """Waits until the run is loaded. One whose files have changed is loaded again."""
        run = self.find(name)
        return self._datasets.get(run, lambda: self._read(run))

    def cached(self, names: list[str], key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Returns the result of `make`, which is cached while these runs stay as they are."""
        return self.results.get((*map(self.find, names), key), make)

    def _read(self, run: ListedRun) -> Dataset:
        reading = self.progress[run] = LoadProgress()
        try:
            self._check_links(run.name, run.leads_outside)
            dataset = load(run.path, self._rules, reading)
        except SteplensError as error:
            reading.state = "failed"
            reading.error = valid_utf8(str(error))
            raise
        is_cut = any(part.info.process.is_truncated for part in dataset.parts)
        reading.state = "incomplete" if is_cut else "ready"
        return dataset


class _MarkedLibrary(Library):
    """Reads by other rules what another library lists."""

    def __init__(self, lister: Library, rules: TraceRules) -> None:
        super().__init__(lister.root, rules, lister.follow_links)
        self._lister = lister

    def runs(self, refresh: bool = False) -> dict[str, ListedRun]:
        return self._lister.runs(refresh)

    def find(self, name: str) -> ListedRun:
        return self._lister.find(name)


def list_runs(root: Location, follow_links: bool, may_follow: LinkFilter = None) -> list[ListedRun]:
    """Lists the runs under a folder by their names and first bytes, without parsing any."""
    listing = list_candidates(root, Cache(), Notes(), may_follow)
    if listing.files == [root] or (isinstance(root, Path) and root.is_file()):
        beside = files_beside(root.parent, Cache()) if isinstance(root, Path) else []
        return [ListedRun(".", root, _stamps([*(listing.files or [root]), *beside]))]
    root = root.parent if isinstance(root, Url) and root.name == MANIFEST_NAME else root
    files = [f for f in listing.files if not f.name.lower().endswith((SUFFIX, *_NEVER_TRACES))]
    outside = set[Path]() if follow_links or isinstance(root, Url) else _linked_out(root, listing)
    above = {folder for file in outside for folder in (file, *file.parents)}
    logs = defaultdict(list)
    for stamp in _stamps(filter(_is_log, files)):
        logs[stamp.path.parent].append(stamp)
    stamps = {stamp.path: stamp for stamp in _stamps(f for f in files if not _is_log(f))}
    # The previews of objects are in the disk's cache, which knows when they are out of date.
    describe = _describe_cached if isinstance(root, Path) else _describe
    previews = map_files(lambda file: describe(stamps[file], root, file not in outside), [*stamps])
    traces = {each: stamp for each, stamp in zip(previews, stamps.values(), strict=True) if each}
    captures = defaultdict(list)
    homes = {
        folder
        for each in traces
        if not is_in_capture_folder(each.location)
        for folder in each.location.parents
    }
    for each in [each for each in traces if is_in_capture_folder(each.location)]:
        # A graph's capture is no run, but the runs beside it change when it does.
        if each.folder.parent in homes:
            captures[each.folder.parent].append(traces.pop(each))
    runs = {}
    for path, own in _run_paths(list(traces)):
        folders = dict.fromkeys(folder for each in own for folder in each.location.parents)
        shared = (stamp for folder in folders for stamp in captures.get(folder, ()))
        runs[root / path] = (*(traces[each] for each in own), *shared)
    runs |= {folder: tuple(own) for folder, own in logs.items()}
    runs |= {path: _stamps([listing.lookup(path / MANIFEST_NAME)]) for path in listing.marked}
    listed = (
        ListedRun(valid_utf8(relative(path, root).as_posix()), path, own, path in above)
        for path, own in runs.items()
    )
    return sorted(listed, key=lambda run: natural_key(run.name))


def _linked_out(root: Path, listing: FileListing) -> set[Path]:
    """Returns the files that are, or lie behind, a link that leads out of `root`."""
    saved = (file for run in listing.marked if isinstance(run, Path) for file in run.rglob("*"))
    home = root.resolve()
    return listing.linked_out | {file for file in saved if not file.resolve().is_relative_to(home)}


def _is_log(path: Location) -> bool:
    return path.name.endswith(LOG_SUFFIX)


def _stamps(files: Iterable[Location]) -> tuple[FileStamp, ...]:
    found = ((file, stat(file)) for file in files)
    return tuple(FileStamp(file, s.size or 0, s.modified_ns, s.version) for file, s in found if s)


def _describe(stamp: FileStamp, root: Location, may_read: bool) -> CaptureMeta | None:
    """Returns what a file's name and first bytes say, or None if it is not to be listed."""
    name = relative(stamp.path, root)
    try:
        found = preview(stamp.path, name, Cache()) if may_read else None
    except OSError:
        return None
    # A file that is named like a trace is listed, so that its damage is reported.
    if isinstance(found, NotATraceError) and skipped_file_note(str(name), found).level == "info":
        return None
    return found if isinstance(found, CaptureMeta) else CaptureMeta(name, None, None, 0)


_describe_cached = lru_cache(maxsize=1 << 16)(_describe)


def _run_paths(captures: list[CaptureMeta]) -> Iterator[tuple[PurePosixPath, list[CaptureMeta]]]:
    """Yields each run's path and files.

    A folder is a run, unless its neighbours complete it. Files with no rank are also listed singly.
    """
    folders = defaultdict(list)
    below = defaultdict(list)
    for capture in captures:
        folders[capture.location.parent].append(capture)
        for folder in capture.location.parents:
            below[folder].append(capture)
    families: dict[PurePosixPath, list[CaptureMeta]] = defaultdict(list)
    for folder, own in folders.items():
        families[folder.parent] += own
    for family in families.values():
        parent = PurePosixPath(commonpath([each.location.parent for each in family]))
        inside = below[parent]
        if is_one_job(inside):
            yield parent, inside
            continue
        for folder in {each.location.parent for each in family}:
            own = folders[folder]
            has_runs_below = len(below[folder]) > len(own)
            if not has_runs_below:
                yield folder, own
                yield from _older_runs(folder, own)
            is_mixed = len({each.worker for each in own if each.named_rank is None}) > 1
            if has_runs_below or (is_mixed and len(own) <= _MAX_FILES_LISTED_SINGLY):
                yield from ((each.location, [each]) for each in own)


def _older_runs(
    folder: PurePosixPath, previews: list[CaptureMeta]
) -> Iterator[tuple[PurePosixPath, list[CaptureMeta]]]:
    """Yields the runs that share a folder with a newer one. A capture is taken to last a minute."""
    if is_one_job(previews) or not all(each.time_ns and each.process.pid for each in previews):
        return
    originals = {replace(each, length_ns=FIRST_MINUTE_NS): each for each in previews}
    for run in find_runs(list(originals))[1:]:
        own = [originals[each] for each in run.captures]
        yield folder / f"@{min(each.location.name for each in own)}", own
