"""The web application. The one place where expected failures become a 4xx."""

import gzip
from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from steplens.compat.visualdl.api import ProfilerApi
from steplens.core.errors import SteplensError
from steplens.web import timeline
from steplens.web.assets import STATIC, plotly_script
from steplens.web.endpoints import Endpoint, openapi, public_endpoints
from steplens.web.library import Library, UnknownRunError
from steplens.web.listing import encodable
from steplens.web.pages import page_endpoints
from steplens.web.parameters import parsed

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def all_endpoints() -> list[Endpoint]:
    own = [
        Endpoint.of(f"timeline/{each.__name__}", each, is_public=False) for each in timeline.ROUTES
    ]
    return [*public_endpoints(), *page_endpoints(), *own]


def create_app(library: Library, prefix: str = "") -> Starlette:
    """Every link in the page is relative, so a proxy that strips its prefix needs no setting."""
    endpoints = all_endpoints()
    described = openapi([each for each in endpoints if each.is_public])
    files = {f"/static/{path.name}": path for path in STATIC.iterdir() if path.suffix in _TYPES}
    files |= {"/": STATIC / "index.html", "/static/plotly.js": plotly_script()}
    routes: list[BaseRoute] = [
        *(Route(url, _file(path)) for url, path in files.items()),
        Route("/api/openapi.json", lambda _: JSONResponse(described)),
        *(Route(f"/api/{each.path}", _handler(library, each)) for each in endpoints),
        *_visualdl_routes(ProfilerApi(library)),
    ]
    if prefix := prefix.strip("/"):
        routes = [Mount(f"/{prefix}", routes=list(routes)), *routes]
    return Starlette(
        routes=routes, exception_handlers={SteplensError: _refused, HTTPException: _refused}
    )


def _file(path: Path) -> Callable[[Request], Response]:
    # Windows takes types from its registry, where scripts are often plain text.
    return lambda _: FileResponse(path, media_type=_TYPES[path.suffix])


def _handler(library: Library, endpoint: Endpoint) -> Callable[[Request], Response]:
    def handle(request: Request) -> Response:
        query = {
            key: request.query_params.getlist(key) for key in request.query_params if key != "token"
        }
        reply = endpoint.reply(library, **parsed(endpoint.parameters, query))
        is_csv = reply.media_type == "text/csv"
        headers = (
            {"content-disposition": f'attachment; filename="{endpoint.path}.csv"'}
            if is_csv
            else None
        )
        return Response(reply.body, media_type=reply.media_type, headers=headers)

    return handle


def _visualdl_routes(api: ProfilerApi) -> list[Route]:
    def profiler(request: Request) -> Response:
        reply = api.call(request.path_params.get("route", "component_tabs"), request.query_params)
        if not reply.is_gzipped:
            return Response(reply.body, media_type="application/json")
        packed = gzip.compress(reply.body, compresslevel=1)
        return Response(packed, media_type="application/json", headers={"content-encoding": "gzip"})

    # Its front end asks which other kinds of log there are.
    no_others = {"status": 0, "msg": "", "data": []}
    return [
        Route("/app/api/profiler/{route:path}", profiler, methods=["GET", "POST"]),
        Route("/app/api/component_tabs", profiler),
        Route("/app/api/components", lambda _: JSONResponse(no_others)),
    ]


def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 404 if isinstance(error, UnknownRunError) else 400
    return JSONResponse({"error": encodable(str(error))}, status)
