"""A real S3 server over a folder, and a proxy before it that counts requests and breaks some."""

import http.client
import itertools
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

SECRET = "dummy-secret"
# Each worker signs with a name of its own, so that the proxy can tell who asks.
USERS = ["client", *(f"worker{number}" for number in range(8))]


def environment(endpoint, user="client"):
    """Nothing is left for the driver to look up: no file, no metadata service, no cloud's host."""
    return {
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        # So that it is our own retries that the tests see.
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _rclone():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for program in (shutil.which("rclone", path=home / "steplens-test-tools/bin"), "rclone"):
        with suppress(OSError, TypeError):
            shown = subprocess.run([program, "serve", "s3", "--help"], capture_output=True)
            if b"--auth-key" in shown.stdout:
                return program
    pytest.skip("there is no rclone that serves S3; scripts/test-tools installs one")


@contextmanager
def s3_server(folder):
    """Gives its port for control, and that for S3. Each folder in `folder` is a bucket."""
    keys = [word for user in USERS for word in ("--auth-key", f"{user},{SECRET}")]
    options = ["--addr", "127.0.0.1:0", "--config", "", *keys]
    options += ["--rc", "--rc-addr", "127.0.0.1:0"]
    command = [_rclone(), "serve", "s3", *options, folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r"http://127.0.0.1:(\d+)", line) for line in server.stderr)
            ports = [int(found[1]) for found in itertools.islice(filter(None, ports), 2)]
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield ports
        finally:
            server.kill()


@dataclass
class Request:
    method: str
    key: str
    query: str
    user: str
    sent: int = 0

    @property
    def is_download(self):
        return self.method == "GET" and "list-type" not in self.query


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives None, a status to answer with, "reset", or "cut" for half a body."""

    request_queue_size = 128

    def __init__(self, folder, control, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.folder, self.control, self.port = folder, control, port
        self._refreshing, self._refreshed = threading.Lock(), None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.log, self.fault = [], lambda request: None

    def refresh(self, bucket=""):
        """Tests write straight into the server's folder. Told to keep no listings, it spins."""
        with self._refreshing:
            now = [bucket]
            with suppress(FileNotFoundError):
                files = (self.folder / bucket).rglob("*") if bucket else self.folder.iterdir()
                now += [(file, file.stat().st_ctime_ns) for file in files]
            if now != self._refreshed:
                control = http.client.HTTPConnection("127.0.0.1", self.control)
                control.request(
                    "POST", "/vfs/refresh" + f"?recursive=true&dir={bucket}" * bool(bucket)
                )
                assert control.getresponse().status == 200
                control.close()
            self._refreshed = now

    def downloads(self, user=None):
        """The bytes of each object that were sent since the last call."""
        found = {}
        for request in self.log:
            if request.is_download and user in (None, request.user):
                name = request.key.rpartition("/")[2]
                found[name] = found.get(name, 0) + request.sent
        self.log = [request for request in self.log if user not in (None, request.user)]
        return found

    def handle_error(self, *_):
        """A client that is killed hangs up."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        path, _, query = self.path.partition("?")
        user = re.search(r"Credential=(\w+)|$", self.headers.get("Authorization", ""))[1]
        self.server.log.append(request := Request(self.command, unquote(path), query, user))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(request)
        if fault == "reset":
            self.close_connection = True
            return
        status, headers, data = self._refusal(fault) if type(fault) is int else self._ask(body)
        request.sent = len(data) if status < 300 else 0
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.close_connection = fault == "cut"
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    def _refusal(self, status):
        code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[status]
        data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return status, [("Content-Length", len(data))], data * (self.command != "HEAD")

    def _ask(self, body):
        if self.command == "HEAD" or "list-type" in self.path:
            self.server.refresh(re.split("[/?]", self.path)[1])
        server = http.client.HTTPConnection("127.0.0.1", self.server.port)
        try:
            server.request(self.command, self.path, body or None, dict(self.headers))
            reply = server.getresponse()
            data = reply.read()
        finally:
            server.close()
        headers = [h for h in reply.getheaders() if h[0].lower() != "transfer-encoding"]
        length = [("Content-Length", len(data))] * (not reply.getheader("Content-Length"))
        return reply.status, headers + length, data


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
