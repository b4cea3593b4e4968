"""Runs the application until it is interrupted."""

import os
import re
import secrets
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from steplens.core.errors import SteplensError, os_reason
from steplens.fs.url import Location
from steplens.ingest.search import require_path
from steplens.readers.rules import Rules
from steplens.views.names import printable
from steplens.web.app import create_app
from steplens.web.browser import has_browser, opened_in_browser
from steplens.web.guard import Guard, is_loopback
from steplens.web.library import Library

_TOKEN = re.compile(r"[\w.~-]{16,}", re.ASCII)
_SECONDS_TO_FINISH = 2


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
) -> None:
    require_path(path)
    if not re.fullmatch(r"[\w./@~-]*", prefix):
        raise SteplensError(f"{prefix!r} is no path prefix; write it as /proxy/6007")
    token = _token(host, no_token)
    app = Guard(
        create_app(Library(path, Rules.load(rules, step_marker), follow_links), prefix),
        token,
        tuple(map(str.lower, allow_host)),
    )
    with _listening(host, port) as listener, ExitStack() as stack:
        shown = f"[{host}]" if ":" in host else host
        url = f"http://{shown}:{listener.getsockname()[1]}/{prefix.strip('/')}".rstrip("/") + "/"
        link = f"{url}?token={token}" if token else url
        print(f"Serving {printable(str(path))} at {link}", flush=True)
        if has_browser() and not no_browser:
            stack.enter_context(opened_in_browser(link))
        config = uvicorn.Config(
            app,
            log_level="error",
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        # uvicorn raises the signal again once it has stopped, which must not skip the clean-up.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        uvicorn.Server(config).run([listener])


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _token(host: str, no_token: bool) -> str | None:
    """Other users of a machine reach its loopback too, so there is a token unless it is refused."""
    if no_token:
        if not is_loopback(host):
            raise SteplensError(f"--no-token would show the runs to all who reach {host}; drop it")
        return None
    token = os.environ.get("STEPLENS_TOKEN") or secrets.token_urlsafe(24)
    if not _TOKEN.fullmatch(token):
        raise SteplensError("STEPLENS_TOKEN is too weak; use 16 or more letters and digits")
    return token


def _listening(host: str, port: int) -> socket.socket:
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
