"""The endpoint that Prometheus scrapes."""

import gzip
import ipaddress
import os
import socket
import socketserver
import threading
import weakref
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from steplens.core.errors import SteplensError, os_reason
from steplens.core.versions import Self
from steplens.metrics._exposition import render
from steplens.metrics._sharing import share

_MAX_SCRAPERS = 16
_TIMEOUT_SECONDS = 10
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_SOCKETS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() in ("localhost", socket.gethostname().lower())


class _Handler(BaseHTTPRequestHandler):
    timeout = _TIMEOUT_SECONDS

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            return self.send_error(HTTPStatus.NOT_FOUND)
        if self._is_rebound():
            return self.send_error(HTTPStatus.FORBIDDEN)
        is_open = "application/openmetrics-text" in self.headers.get("Accept", "")
        body = render(is_open).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _OPENMETRICS if is_open else _TEXT)
        self.send_header("X-Content-Type-Options", "nosniff")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    def _is_rebound(self) -> bool:
        """A web page can point its own name at loopback, and have the browser read from there."""
        is_browser = self.headers.get("User-Agent", "").startswith("Mozilla/")
        if not (is_browser and _is_loopback(self.connection.getsockname()[0])):
            return False
        host = self.headers.get("Host", "localhost")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        return not _is_loopback(name)

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """The job's stderr is not for this."""


class _TcpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._scrapers: list[socket.socket] = []
        super().__init__((host, port), _Handler)
        _SOCKETS.add(self.socket)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Scrapers that hang must neither pile threads up nor keep a sound one out."""
        _SOCKETS.add(request)
        self._scrapers = [*(each for each in self._scrapers if each.fileno() >= 0), request]
        if len(self._scrapers) > _MAX_SCRAPERS:
            with suppress(OSError):
                self._scrapers.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def run(self) -> None:
        """Unlike `serve_forever`, this sleeps until there is a request."""
        while self.socket.fileno() >= 0:
            with suppress(OSError, ValueError):
                self.handle_request()


class Server:
    """A running endpoint. It ends with the process, unless it is closed before."""

    def __init__(self, listener: _TcpServer) -> None:
        self._listener = listener
        self.port: int = listener.socket.getsockname()[1]
        threading.Thread(target=listener.run, name="steplens-metrics", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.socket.shutdown(socket.SHUT_RDWR)
        self._listener.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(port: int, host: str = "127.0.0.1") -> Server:
    """Serves `/metrics` from a thread, for all processes that share with this one.

    Port 0 takes any that is free. It calls `share`, so children that start later are included.
    """
    if not host.strip():
        # A socket would take that for every interface.
        raise SteplensError("host is empty; give an address, such as 127.0.0.1")
    if os.name == "posix":
        share()
    try:
        return Server(_TcpServer(host, port))
    except (OSError, OverflowError) as error:
        cause = os_reason(error) if isinstance(error, OSError) else error
        raise SteplensError(
            f"cannot serve metrics on {host}:{port}: {cause}; serve from one process of each "
            "machine, on a free port"
        ) from None


def _close_in_child() -> None:
    """Closes our sockets after a fork, or a loader's worker would keep the port open."""
    for each in list(_SOCKETS):
        if (number := each.detach()) >= 0:
            os.close(number)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
