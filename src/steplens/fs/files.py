"""Listing, stat and small reads, the same for a local folder and for an object store.

Each function takes a `Location`. `steplens.fs.stores`, and so fsspec, is imported only for a URL.
"""

import os
import stat as stat_module
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import TypeVar

from steplens.core import limits
from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Notes
from steplens.core.numbers import natural_key
from steplens.core.records import dataclass
from steplens.fs.disk import recover
from steplens.fs.failures import MissingError, ObjectError
from steplens.fs.url import FileStat, Location, Url

_Result = TypeVar("_Result")
LinkFilter = Callable[[Path], bool] | None


@dataclass
class FileListing:
    """What lies under a path, at any depth."""

    files: list[Location] = field(default_factory=list)
    """In natural order, and without those in a marked folder."""
    marked: list[Location] = field(default_factory=list)
    """The folders that hold the marker file."""
    folder_count: int = 0
    objects: dict[Location, Url] = field(default_factory=dict)
    """Every object that a store listed, mapped to itself with its version. Empty for a disk."""
    linked_out: set[Path] = field(default_factory=set)
    """The files that are, or lie behind, a link that leads out of the listed folder."""

    def lookup(self, file: Location) -> Location:
        """Returns the file with the version that was listed, which saves a request."""
        return self.objects.get(file, file)

    def may_hold(self, file: Location) -> bool:
        """False if a store's listing rules the file out. That of a single object rules out none."""
        return len(self.objects) <= 1 or file in self.objects


def is_ignored(name: str) -> bool:
    """Whether a name is that of a hidden file, or of the resource forks that macOS archives."""
    return name.startswith(".") or name == "__MACOSX"


def list_files(
    root: Location,
    marker: str,
    is_hidden: Callable[[str], bool],
    skip: Path,
    notes: Notes,
    may_follow: LinkFilter = None,
) -> FileListing:
    """Lists the files under `root`, or `root` itself if it is a file.

    A folder with a file called `marker` is listed as a whole, also when `root` names that file.
    Names for which `is_hidden` is true are left out, and so is the local folder `skip`. Links are
    followed, unless `may_follow` is false of them, but nothing is listed twice. What cannot be read
    gets a warning in `notes`.
    """
    if isinstance(root, Url):
        return _list_objects(root.parent if root.name == marker else root, marker, is_hidden)
    require_exists(root)
    if root.is_file():
        return FileListing(marked=[root.parent]) if root.name == marker else FileListing([root])
    if not root.is_dir():
        raise SteplensError(f"{root} is a pipe or device; save the trace to a file and pass that")

    def visible(names: Iterable[str]) -> list[str]:
        return sorted((name for name in names if not is_hidden(name)), key=natural_key)

    def note_unreadable(where: object, error: OSError) -> None:
        notes.warn("unreadable", f"cannot read {where} ({os_reason(error)}); it was left out")

    listing = FileListing()
    # Only links are resolved, and real paths are text: thousands of files are listed at a time.
    home = os.path.realpath(root)
    seen = {os.path.realpath(skip)} - {home}
    folders = [(root, home)]
    while folders:
        folder, real = folders.pop()
        try:
            with os.scandir(folder) as found:
                entries = {entry.name: entry for entry in found}
        except OSError as error:
            note_unreadable(folder, error)
            continue
        if real in seen:
            continue
        seen.add(real)
        if marker in entries and not _is_folder(entries[marker]):
            listing.marked.append(folder)
            continue
        listing.folder_count += 1
        subfolders = []
        for entry in map(entries.__getitem__, visible(entries)):
            path = folder / entry.name
            try:
                if may_follow and entry.is_symlink() and not may_follow(path):
                    continue
                target = real.rstrip(os.sep) + os.sep + entry.name
                target = str(path.resolve(strict=True)) if entry.is_symlink() else target
                if _is_folder(entry):
                    subfolders.append((path, target))
                elif entry.is_file() and target not in seen:
                    seen.add(target)
                    listing.files.append(path)
                    if not target.startswith(home.rstrip(os.sep) + os.sep):
                        listing.linked_out.add(path)
            except OSError as error:
                note_unreadable(path, error)
            except RuntimeError:
                continue  # a link to itself
        folders += reversed(subfolders)
    return listing


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _list_objects(root: Url, marker: str, is_hidden: Callable[[str], bool]) -> FileListing:
    from steplens.fs import stores

    objects = stores.list_objects(root)
    # This also drops a key with `..` in it.
    visible = [url for url in objects if not any(map(is_hidden, url.parts[len(root.parts) :]))]
    visible.sort(key=lambda url: ([*map(natural_key, url.parts[:-1])], natural_key(url.name)))
    marked = {url.parts[:-1]: url.parent for url in visible if url.parts[-1:] == (marker,)}

    def is_in_marked(url: Url) -> bool:
        return any(url.parts[:depth] in marked for depth in range(len(url.parts)))

    files = [url for url in visible if not is_in_marked(url)]
    folders = {url.parts[:depth] for url in files for depth in range(len(url.parts))}
    outermost = [folder for folder in marked.values() if not is_in_marked(folder)]
    return FileListing([*files], [*outermost], len(folders), {url: url for url in objects})


def require_exists(path: Location) -> None:
    """Raises unless there is a file, folder, object or prefix at `path`."""
    if isinstance(path, Url):
        from steplens.fs import stores

        stores.list_objects(path)
        return
    recover(path)
    try:
        path.stat()
    except OSError as error:
        raise SteplensError(f"{path}: {os_reason(error)}; check the path") from None


def split_selector(path: Location) -> tuple[Location, str | None]:
    """Splits `logs@text` into `logs` and `text`, unless something has the whole name."""
    if isinstance(path, Url):
        base, selector = path.split_selector()
        if selector:
            try:
                require_exists(path)
            except MissingError:
                return base, selector
        return path, None
    text = str(path)
    at = len(text)
    while not os.path.lexists(path) and (at := text.rfind("@", 0, at)) >= 0:
        if text[at + 1 :] and os.path.lexists(text[:at] or "."):
            return Path(text[:at]), text[at + 1 :]
    return path, None


def stat(file: Location) -> FileStat | None:
    """Returns None unless it is an accessible file. A listed object takes no request."""
    if isinstance(file, Url):
        from steplens.fs import stores

        # A URL that is signed for one object is refused for any other.
        with suppress(ObjectError):
            return file.info or stores.stat(file)
        return None
    with suppress(OSError, ValueError):
        if stat_module.S_ISREG((status := file.stat()).st_mode):
            return FileStat(status.st_size, "", status.st_mtime_ns)
    return None


def read_bytes(file: Location) -> bytes:
    """Reads a whole file that fits in memory. An object must still have its listed version."""
    if isinstance(file, Path):
        return file.read_bytes()
    from steplens.fs import stores

    data = stores.read_head(file, file.size or limits.MAX_BASELINE_BYTES)
    stores.require_unchanged(file)
    return data


def read_if_small(
    file: Location, max_bytes: int, read: Callable[[Location], bytes] = read_bytes
) -> bytes | None:
    """Returns None if the file is absent, and no bytes if it is too large or unreadable."""
    if not (info := stat(file)):
        return None
    if (info.size or 0) <= max_bytes:
        with suppress(OSError, ObjectError):
            return read(replace(file, info=info) if isinstance(file, Url) else file)
    return b""


def map_files(work: Callable[[Location], _Result], files: Sequence[Location]) -> Iterator[_Result]:
    """Runs `work` on local files as each result is asked for, and on objects many at once."""
    if not any(isinstance(file, Url) for file in files):
        return map(work, files)
    from steplens.fs import stores

    return iter(stores.map_requests(work, files))
