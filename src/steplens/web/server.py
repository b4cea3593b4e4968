"""The web server: its access checks, its routes, and running it until it is interrupted.

Here alone, expected failures become a 4xx.
"""

import html
import ipaddress
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steplens.core.errors import SteplensError, os_reason
from steplens.core.notes import valid_utf8
from steplens.fs.files import require_exists
from steplens.fs.url import Location
from steplens.ingest.library import Library, UnknownRunError
from steplens.readers.rules import TraceRules
from steplens.views.scripts import STATIC
from steplens.views.text import printable
from steplens.web.endpoints import all_endpoints, openapi
from steplens.web.parameters import FieldError
from steplens.web.report import plotly_script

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
# A shared address lacks the token. The form has no action, so the browser keeps its fragment.
_TOKEN_FORM = """<!doctype html><meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,"><title>steplens</title>
<form style="font: 15px system-ui; max-width: 34em; margin: 15vh auto">
<h2>This server needs its token</h2>
<p>It is what follows <code>?token=</code> in the link that <code>steplens serve</code> printed.
Ask whoever started it. You then get the view that this address names.</p>
<input name="token" aria-label="Token" size="36" autocomplete="off" autofocus> <button>Open</button>
</form>"""
_FORM_POLICY = _POLICY.replace("form-action 'none'", "form-action 'self'")
_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_SHUTDOWN_SECONDS = 2
_BROWSER_VARIABLES = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
_HOST = re.compile(r"\[?(?P<name>[^\[\]]+?)\]?(:[0-9]+)?")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def _is_loopback(host: str) -> bool:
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
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if is_in_url:
                    value = f"{cookie}={self.token}; HttpOnly; SameSite=Strict; Path=/"
                    headers.append("set-cookie", value)
            await send(message)

        rejection = None if is_in_url else self._rejection(request, cookie)
        return await (rejection or self.app)(scope, receive, with_headers)

    def _is_token(self, candidate: str | None) -> bool:
        if not (self.token and candidate):
            return False
        return secrets.compare_digest(candidate.encode(errors="replace"), self.token.encode())

    def _rejection(self, request: Request, cookie: str) -> Response | None:
        if self.token:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            if self._is_token(bearer) or self._is_token(request.cookies.get(cookie)):
                return None
            if "text/html" in request.headers.get("accept", ""):
                return HTMLResponse(_TOKEN_FORM, 401, {"content-security-policy": _FORM_POLICY})
            message = "the token is missing or wrong; open the link that serve printed"
            return JSONResponse({"error": message}, 401)
        match = _HOST.fullmatch(request.headers.get("host", "").lower())
        if match and (_is_loopback(match["name"]) or match["name"] in self.allowed_hosts):
            return None
        message = "this host name is not allowed; behind a proxy, pass it with --allow-host"
        return JSONResponse({"error": message}, 403)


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
        *(Route(f"/api/{each.path}", partial(each.handle, library)) for each in endpoints),
        *more_routes,
    ]
    if prefix := prefix.strip("/"):
        routes = [Mount(f"/{prefix}", routes=routes), *routes]
    handlers = dict.fromkeys((SteplensError, HTTPException), _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


def _file(path: Path) -> Callable[[Request], Response]:
    # Windows takes types from its registry, where scripts are often plain text.
    return lambda _: FileResponse(path, media_type=_MEDIA_TYPES[path.suffix])


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 404 if isinstance(error, UnknownRunError) else 400
    field = {"field": error.field} if isinstance(error, FieldError) else {}
    return JSONResponse({"error": valid_utf8(str(error)), **field}, status)


def serve(
    path: Location,
    host: str,
    port: int,
    prefix: str,
    allow_host: Sequence[str],
    follow_links: bool,
    rules: Path | None,
    step_marker: str | None = None,
    no_token: bool = False,
    no_browser: bool = False,
    more_routes: Callable[[Library], Sequence[BaseRoute]] = lambda _: (),
    version: str = "",
) -> None:
    """Serves the runs under `path`. Up to `more_routes`, the arguments are the command's flags."""
    require_exists(path)
    if not re.fullmatch(r"[\w./@~-]*", prefix):
        raise SteplensError(f"{prefix!r} is no path prefix; write it as /proxy/6007")
    token = _token(host, no_token)
    library = Library(path, TraceRules.load(rules, step_marker), follow_links)
    allowed_hosts = tuple(map(str.lower, allow_host))
    app = Guard(create_app(library, prefix, more_routes(library), version), token, allowed_hosts)
    with _listen(host, port) as listener, ExitStack() as stack:
        shown = f"[{host}]" if ":" in host else host
        url = f"http://{shown}:{listener.getsockname()[1]}/{prefix.strip('/')}".rstrip("/") + "/"
        link = f"{url}?token={token}" if token else url
        print(f"Serving {printable(str(path))} at {link}", flush=True)
        if _has_browser() and not no_browser:
            stack.enter_context(_open_in_browser(link))
        config = uvicorn.Config(
            app,
            # Its own logging config would close every other handler in the process.
            log_config=None,
            log_level="error",
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        # uvicorn raises the signal again once it has stopped, which must not skip the clean-up.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        uvicorn.Server(config).run([listener])


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _token(host: str, no_token: bool) -> str | None:
    """Other users of a machine reach its loopback too, so only `no_token` turns the token off."""
    if no_token:
        if not _is_loopback(host):
            raise SteplensError(f"--no-token would show the runs to all who reach {host}; drop it")
        return None
    token = os.environ.get("STEPLENS_TOKEN") or secrets.token_urlsafe(24)
    if not _TOKEN.fullmatch(token):
        raise SteplensError("STEPLENS_TOKEN is too weak; use 16 or more letters and digits")
    return token


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = os_reason(error).partition(" (")[0] if isinstance(error, OSError) else error
        problem = f"cannot listen on {host}:{port}: {cause}"
        raise SteplensError(f"{problem}; choose another --port or --host") from None
    # Accepted sockets inherit this. Without it each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _has_browser() -> bool:
    """On a server with no screen, Python would start a text browser in this terminal."""
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, _BROWSER_VARIABLES))


@contextmanager
def _open_in_browser(link: str) -> Iterator[None]:
    """Any user can read a command line, so the browser gets a private file that redirects."""
    with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
        page = Path(folder, "open.html")
        target = html.escape(link)
        page.write_text(f'<meta http-equiv="refresh" content="0;url={target}">\n', "utf-8")
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
        yield
