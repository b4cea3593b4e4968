"""Runs the application until it is interrupted."""

import os
import re
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from steplens.core.errors import SteplensError, os_reason
from steplens.readers.files.search import require_path
from steplens.readers.rules import Rules
from steplens.remote.url import Location
from steplens.views.names import printable
from steplens.web.app import create_app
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
) -> None:
    require_path(path)
    if not re.fullmatch(r"[\w./@~-]*", prefix):
        raise SteplensError(f"{prefix!r} is no path prefix; write it as /proxy/6007")
    token = os.environ.get("STEPLENS_TOKEN") or (
        None if is_loopback(host) else secrets.token_urlsafe(24)
    )
    if token and not _TOKEN.fullmatch(token):
        raise SteplensError("STEPLENS_TOKEN is too weak; use 16 or more letters and digits")
    app = Guard(
        create_app(Library(path, Rules.load(rules, step_marker), follow_links), prefix),
        token,
        tuple(map(str.lower, allow_host)),
    )
    with _listening(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        url = f"http://{shown}:{listener.getsockname()[1]}/{prefix.strip('/')}".rstrip("/") + "/"
        print(
            f"Serving {printable(str(path))} at {url}{f'?token={token}' if token else ''}",
            flush=True,
        )
        config = uvicorn.Config(
            app,
            log_level="error",
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        uvicorn.Server(config).run([listener])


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
