"""Requests to an object store through fsspec. Each is retried, and fails in one line.

File systems are kept between requests, as making one takes longer than a request does.
"""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from threading import Lock
from typing import IO, Any, TypeVar

from steplens.core.parallel import map_in_threads
from steplens.core.redaction import has_password
from steplens.core.units import SECOND
from steplens.fs.failures import MissingError, ObjectError, StoreError, to_store_error, with_retries
from steplens.fs.url import FileStat, Url

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MAX_PARALLEL_REQUESTS = 16
_CHUNK_BYTES = 8 << 20
_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "sha")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "Last-Modified", "created")
_MAX_CONNECTIONS = 16
# Stores that have no folders, and asked for one would make a bucket.
_FLAT_STORES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_FLAT_STORES |= dict.fromkeys(("az", "abfs", "abfss"), "adlfs")
_DRIVERS = _FLAT_STORES | {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}
_ENV_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "HF_")

_by_session: dict[object, tuple[Any, str]] = {}
_by_server: dict[object, Any] = {}
_lock = Lock()


def connection(url: Url) -> tuple[Any, str]:
    """Returns the fsspec file system, and the path of `url` in it."""
    with _lock:
        # An event loop does not survive a fork.
        if (key := (os.getpid(), url.session)) not in _by_session:
            _keep(_by_session, key, _shared_connection(url))
        system, root = _by_session[key]
    root, mark, query = root.partition("?") if url.is_web else (root, "", "")
    return system, url.with_root(root) + mark + query


def has_folders(url: Url) -> bool:
    return _scheme(url) not in _FLAT_STORES


def _keep(kept: dict[object, Any], key: object, value: object) -> None:
    kept[key] = value
    if len(kept) > _MAX_CONNECTIONS:
        del kept[next(iter(kept))]


def _scheme(url: Url) -> str:
    return url.given.partition("://")[0].rpartition("::")[2]


def _shared_connection(url: Url) -> tuple[Any, str]:
    if not has_folders(url) and has_password(url.given):
        raise StoreError(
            f"{url}: {_scheme(url)}:// takes no credentials in the URL; give them as to the "
            "store's own tools, such as in the environment"
        )
    if has_folders(url) or "::" in url.given or "?" in url.given:
        return _connect(url)
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_ENV_PREFIXES))
    server = re.findall(r"^\w+://(?:[^/]*@[^/]*)?", url.given)
    key = repr((os.getpid(), server, url.options, settings))
    if key not in _by_server:
        _keep(_by_server, key, _connect(url)[0])
    return _by_server[key], _by_server[key]._strip_protocol(url.given)


def _connect(url: Url) -> tuple[Any, str]:
    import fsspec

    if (scheme := _scheme(url)) not in (*fsspec.available_protocols(), *fsspec.registry):
        raise StoreError(f"{url}: fsspec knows no {scheme}://; check the URL")
    try:
        # A shared instance would answer from listings that it made for someone else.
        options = {"skip_instance_cache": True, **(url.options or {})}
        system, root = fsspec.core.url_to_fs(url.given, **options)
    except ImportError:
        driver = _DRIVERS.get(scheme)
        advice = f"pip install {driver}" if driver else "install its fsspec driver"
        raise StoreError(f"{url}: the driver for {scheme}:// is not installed; {advice}") from None
    except Exception as error:
        raise to_store_error(error, str(url), url.given) from None
    system.dircache.use_listings_cache = False
    if type(system).__name__ == "S3FileSystem":
        _tune_s3(system)
    return system, root


def _tune_s3(system: Any) -> None:
    from botocore.config import Config

    config: dict[str, Any] = {"max_pool_connections": 64}
    # Left alone, s3fs tries 5 times what botocore tries 5 times, and each of our tries is 25.
    system.retries = 1
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        config["retries"] = {"total_max_attempts": 3}
    # We read ranges. With one, Amazon sends no checksum, and other servers that of the whole.
    if "response_checksum_validation" in Config.OPTION_DEFAULTS:
        config["response_checksum_validation"] = "when_required"
    system.config_kwargs = config | system.config_kwargs


def request(url: Url, call: Callable[[Any, str], _Result]) -> _Result:
    """Calls `call` with the file system and the path. It must be safe to repeat."""
    system, path = connection(url)
    try:
        return with_retries(lambda: call(system, path), str(url), url.given)
    except StoreError as error:
        if not isinstance(error, MissingError):
            # So that credentials that are put right take effect.
            with _lock:
                _by_server.clear()
        raise


def map_requests(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    return map_in_threads(work, items, min(len(items), MAX_PARALLEL_REQUESTS))


def stat(url: Url) -> FileStat | None:
    """Returns None unless `url` is an object."""
    try:
        return _stat_of(request(url, lambda system, path: system.info(path)))
    except MissingError:
        return None


def _stat_of(info: dict[str, Any]) -> FileStat | None:
    if info["type"] == "directory":
        return None
    tag = next((str(info[key]).strip('"') for key in _TAG_KEYS if info.get(key)), "")
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), "")
    time = time.timestamp() if isinstance(time, datetime) else time
    modified_ns = int(time * SECOND) if isinstance(time, float | int) else 0
    return FileStat(info["size"], tag or str(time), modified_ns)


def list_objects(url: Url) -> list[Url]:
    """Returns the object itself, or else all under the prefix. Raises if there is neither."""
    try:
        itself = stat(url)
    except ObjectError:
        if url.is_web:
            raise
        # Whoever may list only some prefixes is refused where others learn that it is no object.
        itself = None
    # Some tools stand an empty object in for a folder.
    found = {} if url.is_web or (itself and itself.size) else _list(url, "find")
    if below := [replace(url / name, info=info) for name, info in found.items() if info]:
        return below
    if itself := itself or stat(url):
        return [replace(url, info=itself)]
    raise to_store_error(FileNotFoundError(), str(url))


def list_children(url: Url) -> dict[str, FileStat | None]:
    """Lists what lies directly under a prefix, by name. A prefix in it maps to None."""
    return _list(url, "ls")


def list_descendants(url: Url) -> dict[str, FileStat | None]:
    """Lists all that lies under a prefix, at any depth, by its path from there."""
    return _list(url, "find")


def _list(url: Url, method: str) -> dict[str, FileStat | None]:
    try:
        found = request(url, lambda system, path: getattr(system, method)(path, detail=True))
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


def read_head(url: Url, max_bytes: int) -> bytes:
    def streamed(system: Any, path: str) -> bytes:
        with system.open(path, block_size=0) as file:
            pieces = bytearray()
            while len(pieces) < max_bytes and (piece := file.read(max_bytes - len(pieces))):
                pieces += piece
        return bytes(pieces)

    return request(url, streamed) if url.is_web else _read_range(url, 0, min(max_bytes, url.size))


def read_ranges(url: Url, starts: Sequence[int], length: int) -> list[bytes]:
    """Reads `length` bytes at each start, all at once. A retry asks only for those that failed."""
    found: dict[int, bytes] = {}

    def call(system: Any, path: str) -> None:
        wanted = [start for start in dict.fromkeys(starts) if start not in found]
        parts = system.cat_ranges([path] * len(wanted), wanted, [at + length for at in wanted])
        pairs = list(zip(wanted, parts, strict=True))
        found.update((start, part) for start, part in pairs if not isinstance(part, Exception))
        if errors := [part for part in parts if isinstance(part, Exception)]:
            raise errors[0]

    request(url, call)
    return [found[start] for start in starts]


def _read_range(url: Url, start: int, stop: int) -> bytes:
    try:
        (data,) = read_ranges(url, [start], stop - start) if stop > start else [b""]
    except ObjectError:
        raise
    except StoreError as error:
        # A range past the end of an object that has shrunk is refused like any bad request.
        raise _changed_error(url) if "range" in str(error).lower() else error from None
    if len(data) != stop - start:
        raise _changed_error(url)
    return data


def download(url: Url, target: Path, threads: int, on_read: Callable[[int], None]) -> None:
    """Writes the object as it was listed, in pieces that are fetched and retried on their own."""

    def fetch(start: int) -> None:
        data = _read_range(url, start, min(start + _CHUNK_BYTES, url.size))
        with target.open("r+b") as file:
            file.seek(start)
            on_read(file.write(data))

    target.touch(0o600)
    if url.is_web:
        request(url, lambda system, path: system.get_file(path, str(target)))
        on_read(url.size)
    else:
        starts = range(0, url.size, _CHUNK_BYTES)
        map_in_threads(fetch, starts, min(threads, len(starts)))
    require_unchanged(url)


def download_all(
    objects: Sequence[Url], folder: Path, on_read: Callable[[int], None]
) -> dict[Url, Path | ObjectError]:
    """Downloads objects into an empty folder, and returns each one's copy or its own failure."""
    threads = -(-MAX_PARALLEL_REQUESTS // len(objects))

    def fetch(index: int) -> Path | ObjectError:
        (subfolder := folder / str(index)).mkdir()
        target = download_path(subfolder, objects[index])
        try:
            download(objects[index], target, threads, on_read)
        except ObjectError as error:
            return error
        return target

    return dict(zip(objects, map_requests(fetch, range(len(objects))), strict=True))


def download_path(folder: Path, url: Url) -> Path:
    """Names a copy after its object, as some readers go by the name, but always inside `folder`."""
    name = "".join("_" if c in "/\\:\0" else c for c in url.name)
    name = name.encode(errors="replace")[-200:].decode(errors="ignore")
    return folder / (name if name.strip(". ") else "object")


def require_unchanged(url: Url) -> None:
    """Call this after reading, so that nothing is cached under a version that it does not have."""

    def matches(now: FileStat | None) -> bool:
        return bool(now and url.info and now[:2] == url.info[:2])

    # A driver may spell a version in one way in a listing, and in another for one object.
    if not (matches(stat(url)) or (url.parts and matches(list_children(url.parent).get(url.name)))):
        raise _changed_error(url)


def _changed_error(url: Url) -> StoreError:
    return StoreError(f"{url} has changed since it was opened; open it again")


def make_folder(url: Url) -> None:
    if has_folders(url):
        request(url, lambda system, path: system.makedirs(path, exist_ok=True))


def get(url: Url) -> bytes:
    """Reads a whole small object."""
    data: bytes = request(url, lambda system, path: system.cat_file(path))
    return data


def put(url: Url, data: bytes) -> None:
    make_folder(url.parent)
    request(url, lambda system, path: system.pipe_file(path, data))


def write_stream(url: Url, fill: Callable[[IO[bytes]], object]) -> None:
    """Has `fill` write an object, from its start again on a retry. A failure may leave a part."""

    def call(system: Any, path: str) -> None:
        with system.open(path, "wb") as file:
            fill(file)

    make_folder(url.parent)
    request(url, call)


def upload(file: Path, url: Url) -> None:
    make_folder(url.parent)
    request(url, lambda system, path: system.put_file(str(file), path))


def copy(source: Url, target: Url) -> None:
    """Copies an object inside one store, which moves the bytes itself if it can."""
    source_path = connection(source)[1]

    def call(system: Any, path: str) -> None:
        if not has_folders(target):
            system.cp_file(source_path, path)
            return
        # Here a file is written in place, so a failure would leave a part of it.
        whole = f"{source_path}.{secrets.token_hex(4)}"
        try:
            system.cp_file(source_path, whole)
        except NotImplementedError:
            with system.open(source_path, "rb") as old, system.open(whole, "wb") as new:
                shutil.copyfileobj(old, new, _CHUNK_BYTES)
        if type(system).mv.__qualname__.startswith("AbstractFileSystem."):
            # That one copies too, and would take `[0]` for a pattern.
            system.cp_file(whole, path)
            system.rm_file(whole)
        else:
            system.mv(whole, path)

    make_folder(target.parent)
    request(target, call)


def remove_object(url: Url) -> None:
    with suppress(MissingError):
        request(url, lambda system, path: system.rm_file(path))


def remove(url: Url) -> None:
    """Removes an object or a prefix, one key at a time: fsspec would take `[0]` for a pattern."""
    with suppress(MissingError):
        map_requests(remove_object, list_objects(url))
        if has_folders(url):
            request(url, lambda system, path: system.rm(path, recursive=True))


def remove_if_empty(url: Url, top: Url | None = None) -> None:
    """Removes an empty folder, and those above it that are below `top`, in a store that has any."""
    with suppress(StoreError):
        while has_folders(url) and url != top and not list_children(url):
            request(url, lambda system, path: system.rmdir(path))
            top = top or url.parent
            url = url.parent
