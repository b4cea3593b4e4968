"""Finds the files under a path that might be traces."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import Notes
from steplens.core.numbers import natural_key
from steplens.fs.disk import recover
from steplens.fs.url import Location, Url
from steplens.readers.unwrap import is_ignored
from steplens.store.manifest import MANIFEST_NAME


@dataclass
class Found:
    files: list[Location] = field(default_factory=list)
    saved_runs: list[Location] = field(default_factory=list)
    folders: int = 0
    objects: dict[Url, Url] = field(default_factory=dict)
    """All that a store listed, each as itself with its version."""


def require_path(path: Location) -> None:
    if isinstance(path, Url):
        _search_store(path)
        return
    recover(path)
    try:
        path.stat()
    except OSError as error:
        raise SteplensError(f"{path}: {os_reason(error)}; check the path") from None


def split_selector(path: Location) -> tuple[Location, str | None]:
    """Takes `logs@text` apart, unless a file or folder is called so."""
    if isinstance(path, Url):
        return _split_url(path)
    text = str(path)
    at = len(text)
    while not os.path.lexists(path) and (at := text.rfind("@", 0, at)) >= 0:
        if text[at + 1 :] and os.path.lexists(text[:at] or "."):
            return Path(text[:at]), text[at + 1 :]
    return path, None


def _split_url(url: Url) -> tuple[Location, str | None]:
    from steplens.fs.failures import MissingError

    if url.parts:
        place: Url = url.parent
        text = url.name[1:] if url.name.startswith("@") else ""
    else:
        given, _, text = url.given.rpartition("@")
        place = Url(given.rstrip("/"), options=url.options)
        # Before the host, it ends a user's name.
        text = text if str(url).endswith(f"@{text}") and "/" in given.partition("://")[2] else ""
    if text:
        try:
            _search_store(url)
        except MissingError:
            return place, text
    return url, None


def search(path: Location, cache_folder: Path, notes: Notes) -> Found:
    """Follows links, but visits nothing twice."""
    if isinstance(path, Url):
        return _search_store(path)
    require_path(path)
    if path.is_file():
        is_manifest = path.name == MANIFEST_NAME
        return Found(saved_runs=[path.parent]) if is_manifest else Found(files=[path])
    if not path.is_dir():
        raise SteplensError(f"{path} is a pipe or device; save the trace to a file and pass that")

    def note_unreadable(where: object, error: OSError) -> None:
        notes.warn("unreadable", f"cannot read {where} ({os_reason(error)}); it was left out")

    found = Found()
    seen = {cache_folder.resolve()} - {path.resolve()}
    walk = os.walk(path, onerror=lambda e: note_unreadable(e.filename, e), followlinks=True)
    for name, subfolders, names in walk:
        folder = Path(name)
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        if not is_new or MANIFEST_NAME in names:
            subfolders.clear()
            found.saved_runs += [folder] if is_new else []
            continue
        found.folders += 1
        subfolders[:] = _visible(subfolders)
        for file in (folder / name for name in _visible(names)):
            try:
                target = file.resolve(strict=True)
            except OSError as error:
                note_unreadable(file, error)
            except RuntimeError:
                continue  # a link to itself
            else:
                found.files += [file] if target.is_file() and target not in seen else []
                seen.add(target)
    return found


def _search_store(url: Url) -> Found:
    from steplens.fs.stores import list_objects

    url = url.parent if url.name == MANIFEST_NAME else url
    objects = list_objects(url)
    # This also drops a key with `..` in it.
    visible = [o for o in objects if not any(map(is_ignored, o.parts[len(url.parts) :]))]
    # In the order in which a folder is walked.
    visible.sort(key=lambda o: ([*map(natural_key, o.parts[:-1])], natural_key(o.name)))
    saved = {o.parts[:-1]: o.parent for o in visible if o.parts[-1:] == (MANIFEST_NAME,)}

    def is_in_saved(each: Url) -> bool:
        return any(each.parts[:depth] in saved for depth in range(len(each.parts)))

    files = [each for each in visible if not is_in_saved(each)]
    folders = {each.parts[:depth] for each in files for depth in range(len(each.parts))}
    runs = [folder for folder in saved.values() if not is_in_saved(folder)]
    return Found([*files], [*runs], len(folders), {each: each for each in objects})


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not is_ignored(name)), key=natural_key)
