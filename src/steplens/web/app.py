"""The web application. The one place where expected failures become a 4xx."""

from collections.abc import Callable, Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.ingest.library import Library, UnknownRunError
from steplens.web.assets import STATIC, plotly_script
from steplens.web.endpoints import Endpoint, all_endpoints, openapi
from steplens.web.parameters import parse_query

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def create_app(
    library: Library, prefix: str = "", more_routes: Sequence[BaseRoute] = (), version: str = ""
) -> Starlette:
    """Serves the page, the JSON API and `more_routes`, both at the root and under `prefix`.

    Every link in the page is relative, so a proxy that strips its prefix needs no setting.
    """
    endpoints = all_endpoints()
    specification = openapi([each for each in endpoints if each.is_public], version)
    files = {
        f"/static/{path.name}": path for path in STATIC.iterdir() if path.suffix in _MEDIA_TYPES
    }
    files |= {"/": STATIC / "index.html", "/static/plotly.js": plotly_script()}
    routes: list[BaseRoute] = [
        *(Route(url, _file(path)) for url, path in files.items()),
        Route("/api/openapi.json", lambda _: JSONResponse(specification)),
        *(Route(f"/api/{each.path}", _handler(library, each)) for each in endpoints),
        *more_routes,
    ]
    if prefix := prefix.strip("/"):
        routes = [Mount(f"/{prefix}", routes=list(routes)), *routes]
    return Starlette(
        routes=routes,
        exception_handlers={SteplensError: _error_response, HTTPException: _error_response},
    )


def _file(path: Path) -> Callable[[Request], Response]:
    # Windows takes types from its registry, where scripts are often plain text.
    return lambda _: FileResponse(path, media_type=_MEDIA_TYPES[path.suffix])


def _handler(library: Library, endpoint: Endpoint) -> Callable[[Request], Response]:
    def handle(request: Request) -> Response:
        query = {
            key: request.query_params.getlist(key) for key in request.query_params if key != "token"
        }
        reply = endpoint.reply(library, **parse_query(endpoint.parameters, query))
        headers = {}
        if reply.media_type == "text/csv":
            headers["content-disposition"] = f'attachment; filename="{endpoint.path}.csv"'
        return Response(reply.body, media_type=reply.media_type, headers=headers)

    return handle


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 404 if isinstance(error, UnknownRunError) else 400
    return JSONResponse({"error": valid_utf8(str(error))}, status)
