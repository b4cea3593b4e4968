"""Runs the application until it is interrupted, and opens it in the user's browser."""

import html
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
from pathlib import Path

import uvicorn
from starlette.routing import BaseRoute

from steplens.core.errors import SteplensError, os_reason
from steplens.fs.files import require_exists
from steplens.fs.url import Location
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.views.text import printable
from steplens.web.app import Guard, create_app, is_loopback

_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_SHUTDOWN_SECONDS = 2
_BROWSER_VARIABLES = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


def serve(
    path: Location,
    host: str,
    port: int,
    prefix: str,
    allow_host: Sequence[str],
    follow_links: bool,
    rules: Path | None,
    step_marker: str | None = None,
    *,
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
        if not is_loopback(host):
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
        raise SteplensError(
            f"cannot listen on {host}:{port}: {cause}; choose another --port or --host"
        ) from None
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
