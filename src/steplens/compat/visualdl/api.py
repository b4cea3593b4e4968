"""The profiler API in VisualDL's envelope, for a server and for use in a process."""

import gzip
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import msgspec

from steplens.compat.visualdl.catalog import Catalog
from steplens.compat.visualdl.query import Query
from steplens.compat.visualdl.routes import GZIPPED, ROUTES
from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.ingest.library import Library
from steplens.readers.rules import Rules

Folder: TypeAlias = str | Path
Response: TypeAlias = tuple[str | bytes, str, dict[str, str] | None]

_DONE = 0
_NO_SUCH_ROUTE = 1
_FAILED = -1
_MIME_TYPE = "application/json"


@dataclass(frozen=True)
class Reply:
    body: bytes
    """The envelope as JSON, not compressed."""
    is_gzipped: bool
    """Whether VisualDL always sends this route compressed."""


class ProfilerApi:
    def __init__(self, library: Library) -> None:
        self._catalog = Catalog({str(library.root): library})

    def call(self, route: str, params: Mapping[str, str]) -> Reply:
        return _reply(self._catalog, route, params)


def create_profiler_api_call(
    logdir: Folder | Iterable[Folder],
) -> Callable[[str, Mapping[str, object]], Response]:
    """Gives `call(route, args)`, which returns the body, its MIME type and any headers.

    The body is JSON text, or gzipped bytes where the headers say so.
    """
    folders: Iterable[Folder] = [logdir] if isinstance(logdir, str | Path) else logdir
    rules = Rules.load()
    catalog = Catalog({name: Library(Path(name), rules) for name in map(str, folders) if name})

    def call(path: str, args: Mapping[str, object]) -> Response:
        params = {name: str(value) for name, value in args.items() if value is not None}
        reply = _reply(catalog, path, params)
        if reply.is_gzipped:
            return gzip.compress(reply.body, 1), _MIME_TYPE, {"content-encoding": "gzip"}
        return reply.body.decode(), _MIME_TYPE, None

    return call


def _reply(catalog: Catalog, route: str, params: Mapping[str, str]) -> Reply:
    if route not in ROUTES:
        return Reply(_envelope(_NO_SUCH_ROUTE, "api not found"), is_gzipped=False)
    try:
        body = _envelope(_DONE, data=ROUTES[route](catalog, Query(params)))
    except SteplensError as error:
        body = _envelope(_FAILED, str(error))
    except Exception as error:
        # A bug keeps its traceback, and the client still gets the envelope that it can show.
        logging.getLogger(__name__).exception("%s failed", route)
        body = _envelope(_FAILED, f"steplens failed on {route} ({error!r}); please report it")
    return Reply(body, route in GZIPPED)


def _envelope(status: int, message: str = "", data: object = None) -> bytes:
    return msgspec.json.encode({"status": status, "msg": valid_utf8(message), "data": data})
