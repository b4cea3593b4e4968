"""Requests to an object store through fsspec. Each is retried, and fails in one line."""

import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, TypeVar

from steplens.core.parallel import map_in_threads
from steplens.core.units import SECOND
from steplens.fs.connections import connection, forget_connections, has_folders
from steplens.fs.failures import MissingError, ObjectError, StoreError, with_retries, worded
from steplens.fs.url import Stat, Url

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

REQUESTS_AT_ONCE = 16
_PIECE_BYTES = 8 << 20
_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "sha")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "Last-Modified", "created")


def ask(url: Url, request: Callable[[Any, str], _Result]) -> _Result:
    """`request` gets the file system and the path, and must be safe to repeat."""
    system, path = connection(url)
    try:
        return with_retries(lambda: request(system, path), str(url), url.given)
    except StoreError as error:
        if not isinstance(error, MissingError):
            forget_connections()
        raise


def side_by_side(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    return map_in_threads(work, items, max(1, min(len(items), REQUESTS_AT_ONCE)))


def stat(url: Url) -> Stat | None:
    """None unless it is an object."""
    try:
        return _stat_of(ask(url, lambda system, path: system.info(path)))
    except MissingError:
        return None


def _stat_of(info: dict[str, Any]) -> Stat | None:
    if info["type"] == "directory":
        return None
    tag = next((str(info[key]).strip('"') for key in _TAG_KEYS if info.get(key)), "")
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), "")
    time = time.timestamp() if isinstance(time, datetime) else time
    modified_ns = int(time * SECOND) if isinstance(time, float | int) else 0
    return Stat(info["size"], tag or str(time), modified_ns)


def objects_at(url: Url) -> list[Url]:
    """The object itself, or else all that are under the prefix, however many pages that takes."""
    try:
        own = stat(url)
    except ObjectError:
        if url.is_web:
            raise
        # Whoever may list only some prefixes is refused where others learn that it is no object.
        own = None
    # Some tools stand an empty object in for a folder.
    found = {} if url.is_web or (own and own.size) else _listing(url, "find")
    if below := [replace(url / name, seen=seen) for name, seen in found.items() if seen]:
        return below
    if own := own or stat(url):
        return [replace(url, seen=own)]
    raise worded(FileNotFoundError(), str(url))


def children(url: Url) -> dict[str, Stat | None]:
    """What lies directly under a prefix. A prefix in it has no `Stat`."""
    return _listing(url, "ls")


def descendants(url: Url) -> dict[str, Stat | None]:
    """All that lies under a prefix, at any depth, by its path from there."""
    return _listing(url, "find")


def _listing(url: Url, method: str) -> dict[str, Stat | None]:
    try:
        found = ask(url, lambda system, path: getattr(system, method)(path, detail=True))
    except MissingError:
        return {}
    prefix = connection(url)[1].strip("/") + "/"
    names = {}
    for info in found.values() if isinstance(found, dict) else found:
        path = info["name"].lstrip("/")
        name = path.removeprefix(prefix)
        if (path.startswith(prefix) or prefix == "/") and name.strip("/"):
            names[name.rstrip("/")] = None if name.endswith("/") else _stat_of(info)
    return names


def first_bytes(url: Url, most: int) -> bytes:
    assert url.seen

    def streamed(system: Any, path: str) -> bytes:
        with system.open(path, block_size=0) as file:
            pieces = bytearray()
            while len(pieces) < most and (piece := file.read(most - len(pieces))):
                pieces += piece
        return bytes(pieces)

    return ask(url, streamed) if url.is_web else _piece(url, 0, min(most, url.seen.size or 0))


def ranges(url: Url, starts: Sequence[int], length: int) -> list[bytes]:
    """All at once. A retry asks only for those that failed."""
    found: dict[int, bytes] = {}

    def request(system: Any, path: str) -> None:
        wanted = [start for start in dict.fromkeys(starts) if start not in found]
        parts = system.cat_ranges([path] * len(wanted), wanted, [at + length for at in wanted])
        pairs = list(zip(wanted, parts, strict=True))
        found.update((start, part) for start, part in pairs if not isinstance(part, Exception))
        if errors := [part for part in parts if isinstance(part, Exception)]:
            raise errors[0]

    ask(url, request)
    return [found[start] for start in starts]


def _piece(url: Url, start: int, stop: int) -> bytes:
    try:
        (data,) = ranges(url, [start], stop - start) if stop > start else [b""]
    except ObjectError:
        raise
    except StoreError as error:
        # A range past the end of an object that has shrunk is refused like any bad request.
        raise _changed(url) if "range" in str(error).lower() else error from None
    if len(data) != stop - start:
        raise _changed(url)
    return data


def download(url: Url, target: Path, threads: int, on_read: Callable[[int], None]) -> None:
    """Writes the object as it was listed, in pieces that are fetched and retried on their own."""
    assert url.seen
    size = url.seen.size or 0

    def fetch(start: int) -> None:
        data = _piece(url, start, min(start + _PIECE_BYTES, size))
        with target.open("r+b") as file:
            file.seek(start)
            on_read(file.write(data))

    target.touch(0o600)
    if url.is_web:
        ask(url, lambda system, path: system.get_file(path, str(target)))
        on_read(size)
    else:
        starts = range(0, size, _PIECE_BYTES)
        map_in_threads(fetch, starts, max(1, min(threads, len(starts))))
    require_as_seen(url)


def require_as_seen(url: Url) -> None:
    """After reading, so that nothing is cached under a version that it does not have."""
    if not _is_as_seen(url):
        raise _changed(url)


def _is_as_seen(url: Url) -> bool:
    def matches(now: Stat | None) -> bool:
        return bool(now and url.seen and now[:2] == url.seen[:2])

    # A driver may spell a version in one way in a listing, and in another for one object.
    return matches(stat(url)) or (bool(url.parts) and matches(children(url.parent).get(url.name)))


def _changed(url: Url) -> StoreError:
    return StoreError(f"{url} has changed since it was opened; open it again")


def make_folder(url: Url) -> None:
    if has_folders(url):
        ask(url, lambda system, path: system.makedirs(path, exist_ok=True))


def get(url: Url) -> bytes:
    """A small object, whole."""
    data: bytes = ask(url, lambda system, path: system.cat_file(path))
    return data


def put(url: Url, data: bytes) -> None:
    make_folder(url.parent)
    ask(url, lambda system, path: system.pipe_file(path, data))


def stream(url: Url, fill: Callable[[IO[bytes]], object]) -> None:
    """Has `fill` write an object, again from its start after a failure. One may leave a part."""

    def request(system: Any, path: str) -> None:
        with system.open(path, "wb") as file:
            fill(file)

    make_folder(url.parent)
    ask(url, request)


def upload(file: Path, url: Url) -> None:
    make_folder(url.parent)
    ask(url, lambda system, path: system.put_file(str(file), path))


def copy(source: Url, target: Url) -> None:
    """Inside one store, which moves the bytes itself if it can."""
    source_path = connection(source)[1]

    def request(system: Any, path: str) -> None:
        if not has_folders(target):
            system.cp_file(source_path, path)
            return
        # Here a file is written in place, so a failure would leave a part of it.
        whole = f"{source_path}.{secrets.token_hex(4)}"
        try:
            system.cp_file(source_path, whole)
        except NotImplementedError:
            with system.open(source_path, "rb") as old, system.open(whole, "wb") as new:
                shutil.copyfileobj(old, new, _PIECE_BYTES)
        if type(system).mv.__qualname__.startswith("AbstractFileSystem."):
            # That one copies too, and would take `[0]` for a pattern.
            system.cp_file(whole, path)
            system.rm_file(whole)
        else:
            system.mv(whole, path)

    make_folder(target.parent)
    ask(target, request)


def remove_object(url: Url) -> None:
    with suppress(MissingError):
        ask(url, lambda system, path: system.rm_file(path))


def remove(url: Url) -> None:
    """An object, or all under a prefix. One by one, as fsspec would take `[0]` for a pattern."""
    with suppress(MissingError):
        side_by_side(remove_object, objects_at(url))
        if has_folders(url):
            ask(url, lambda system, path: system.rm(path, recursive=True))


def remove_if_empty(url: Url, top: Url | None = None) -> None:
    """Removes an empty folder, and those above it that are below `top`, in a store that has any."""
    with suppress(StoreError):
        while has_folders(url) and url != top and not children(url):
            ask(url, lambda system, path: system.rmdir(path))
            top = top or url.parent
            url = url.parent
