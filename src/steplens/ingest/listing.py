"""The runs under a log folder, found from names and first bytes, without parsing any."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from os.path import commonpath
from pathlib import Path, PurePosixPath

from steplens.core.errors import NotATraceError
from steplens.core.monitoring import LOG_SUFFIX
from steplens.core.notes import Notes
from steplens.core.numbers import natural_key
from steplens.core.recording import SUFFIX
from steplens.fs.url import Location, Url, relative
from steplens.ingest.candidates import Candidate
from steplens.ingest.choice import is_one_job
from steplens.ingest.read import left_out
from steplens.ingest.reading import Preview, previews
from steplens.ingest.runs import FIRST_MINUTE_NS, find_runs
from steplens.ingest.search import Found, search
from steplens.store.cache import Cache
from steplens.store.manifest import MANIFEST_NAME

# Past this many, the files of a folder are surely the ranks of one job.
_MAX_APART = 8
_NEVER_TRACES = (".txt", ".log", ".md", ".py", ".csv", ".html", ".yaml", ".yml", ".toml", ".png")


@dataclass(frozen=True)
class Stamp:
    """A file as it is now."""

    path: Location
    size: int
    modified_ns: int
    version: str = ""


@dataclass(frozen=True)
class Listed:
    name: str
    """Its path from the log folder, which is `.` for the folder itself."""
    path: Location
    files: tuple[Stamp, ...]
    leads_outside: bool = False
    """It has a link to somewhere else, which is not to be followed."""

    @property
    def is_monitored(self) -> bool:
        """A copy of its logs in a store is a run like any other, with no job to watch."""
        has_logs = any(f.path.parent == self.path and _is_log(f.path) for f in self.files)
        return has_logs and isinstance(self.path, Path)


def list_runs(root: Location, follow_links: bool) -> list[Listed]:
    found = search(root, Cache().folder, Notes())
    if root.is_file() if isinstance(root, Path) else found.files == [root]:
        return [Listed(".", root, tuple(_stamps(found.files or [root])))]
    root = root.parent if isinstance(root, Url) and root.name == MANIFEST_NAME else root
    files = [f for f in found.files if not f.name.lower().endswith((SUFFIX, *_NEVER_TRACES))]
    outside = set[Path]() if follow_links or isinstance(root, Url) else _linked_out(root, found)
    above = {folder for file in outside for folder in (file, *file.parents)}
    logs = defaultdict(list)
    for stamp in _stamps(filter(_is_log, files)):
        logs[stamp.path.parent].append(stamp)
    stamps = list(_stamps(file for file in files if not _is_log(file)))
    if isinstance(root, Url):
        seen = previews([stamp.path for stamp in stamps], partial(relative, folder=root), Cache())
        candidates = [_candidate(relative(s.path, root), next(seen)) for s in stamps]
    else:
        candidates = [_of_file(stamp, root, stamp.path not in outside) for stamp in stamps]
    traces = {each: stamp for each, stamp in zip(candidates, stamps, strict=True) if each}
    runs = {root / place: tuple(traces[c] for c in own) for place, own in _places(list(traces))}
    runs |= {folder: tuple(stamps) for folder, stamps in logs.items()}
    runs |= {path: tuple(_stamps(_indexes(path, found))) for path in found.saved_runs}
    listed = (
        Listed(_name(path, root), path, stamps, path in above) for path, stamps in runs.items()
    )
    return sorted(listed, key=lambda run: natural_key(run.name))


def _linked_out(root: Path, found: Found) -> set[Path]:
    saved = (file for run in found.saved_runs if isinstance(run, Path) for file in run.rglob("*"))
    home = root.resolve()
    every = [*found.files, *saved]
    return {f for f in every if isinstance(f, Path) and not f.resolve().is_relative_to(home)}


def _indexes(saved_run: Location, found: Found) -> Iterable[Location]:
    if isinstance(saved_run, Url):
        return [found.objects[saved_run / MANIFEST_NAME]]
    return sorted(saved_run.glob("*.json"))


def _is_log(path: Location) -> bool:
    return path.name.endswith(LOG_SUFFIX)


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, and JSON must."""
    return text.encode(errors="replace").decode()


def _name(path: Location, root: Location) -> str:
    return encodable(relative(path, root).as_posix())


def _stamps(files: Iterable[Location]) -> Iterator[Stamp]:
    for file in files:
        if isinstance(file, Url):
            assert file.seen
            yield Stamp(file, file.seen.size or 0, file.seen.modified_ns, file.seen.version)
            continue
        try:
            status = file.stat()
        except OSError:
            continue
        yield Stamp(file, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1 << 16)
def _of_file(stamp: Stamp, root: Path, may_read: bool) -> Candidate | None:
    location = relative(stamp.path, root)
    try:
        seen = previews([stamp.path] * may_read, lambda _: location, Cache())
        return _candidate(location, next(seen, None))
    except OSError:
        return None


def _candidate(location: PurePosixPath, preview: Preview) -> Candidate | None:
    # One that is named like a trace is listed, so that its damage is told.
    if isinstance(preview, NotATraceError) and left_out(str(location), preview).level != "warning":
        return None
    return preview if isinstance(preview, Candidate) else Candidate(location, None, None, 0)


def _places(candidates: list[Candidate]) -> Iterator[tuple[PurePosixPath, list[Candidate]]]:
    """A folder is a run, unless its neighbours complete it. Files with no rank open alone too."""
    folders = defaultdict(list)
    below = defaultdict(list)
    for candidate in candidates:
        folders[candidate.location.parent].append(candidate)
        for folder in candidate.location.parents:
            below[folder].append(candidate)
    families: dict[PurePosixPath, list[Candidate]] = defaultdict(list)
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
            if has_runs_below or (is_mixed and len(own) <= _MAX_APART):
                yield from ((each.location, [each]) for each in own)


def _older_runs(
    folder: PurePosixPath, previews: list[Candidate]
) -> Iterator[tuple[PurePosixPath, list[Candidate]]]:
    """Those that share a folder with a newer one. Captures are taken to last a minute."""
    if is_one_job(previews) or not all(each.time_ns and each.process.pid for each in previews):
        return
    originals = {replace(each, length_ns=FIRST_MINUTE_NS): each for each in previews}
    for run in find_runs(list(originals))[1:]:
        own = [originals[each] for each in run.captures]
        yield folder / f"@{min(each.location.name for each in own)}", own
