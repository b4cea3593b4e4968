"""The web application and its access checks. Here alone, expected failures become a 4xx."""

import ipaddress
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.ingest.library import Library, UnknownRunError
from steplens.web.assets import STATIC, plotly_script
from steplens.web.endpoints import Endpoint, all_endpoints, openapi
from steplens.web.parameters import parse_query

# Plotly sets styles inline. Scripts, which are what could do harm, come only from our files.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_HOST = re.compile(r"\[?(?P<name>[^\[\]]+?)\]?(:[0-9]+)?")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Guard:
    """ASGI middleware. If there is a token, a request needs only that.

    Without one, the Host header must name this machine: otherwise any web page could point a name
    of its own here and read the responses.
    """

    app: ASGIApp
    token: str | None
    allowed_hosts: tuple[str, ...]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        # Cookies ignore ports, and one machine may run several servers.
        cookie = f"steplens_{(scope.get('server') or ('', 0))[1]}"
        is_in_url = self._is_token(request.query_params.get("token"))

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if is_in_url:
                    headers.append(
                        "set-cookie", f"{cookie}={self.token}; HttpOnly; SameSite=Strict; Path=/"
                    )
            await send(message)

        rejection = None if is_in_url else self._rejection(request, cookie)
        return await (rejection or self.app)(scope, receive, with_headers)

    def _is_token(self, candidate: str | None) -> bool:
        return bool(
            self.token
            and candidate
            and secrets.compare_digest(candidate.encode(errors="replace"), self.token.encode())
        )

    def _rejection(self, request: Request, cookie: str) -> Response | None:
        if self.token:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            if self._is_token(bearer) or self._is_token(request.cookies.get(cookie)):
                return None
            return JSONResponse(
                {"error": "the token is missing or wrong; open the link that serve printed"},
                401,
            )
        match = _HOST.fullmatch(request.headers.get("host", "").lower())
        if match and (is_loopback(match["name"]) or match["name"] in self.allowed_hosts):
            return None
        return JSONResponse(
            {"error": "this host name is not allowed; behind a proxy, pass it with --allow-host"},
            403,
        )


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
