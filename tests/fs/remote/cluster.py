"""A real Dask cluster whose workers have no folder in common, and a meter on the client's line."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.fs.remote import s3


@dataclass
class Node:
    user: str
    pid: int
    address: str

    @property
    def is_alive(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, 0)
            return True
        return False

    def kill(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class Cluster:
    def __init__(self, folder, endpoint):
        self.folder, self.endpoint, self.nodes = folder, endpoint, []
        command = [sys.executable, "-P", Path(__file__).with_name("dask_node.py")]
        own = s3.environment(endpoint) | {"OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._parent = subprocess.Popen(command, env=os.environ | own, text=True, **pipes)
        self.scheduler = self._start(None, has_steplens=False)

    def workers(self, count=1, has_steplens=True):
        return [self._start(self.scheduler.address, has_steplens) for _ in range(count)]

    def _start(self, scheduler, has_steplens):
        user = s3.USERS[len(self.nodes) + 1]
        (folder := self.folder / user).mkdir()
        own = {"STEPLENS_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
        described = {"folder": str(folder), "scheduler": scheduler, "has_steplens": has_steplens}
        described["environment"] = own | s3.environment(self.endpoint, user)
        print(json.dumps(described), file=self._parent.stdin, flush=True)
        pid, address = self._parent.stdout.readline().split()
        assert int(pid), (folder / "log").read_text()
        self.nodes.append(Node(user, int(pid), address))
        return self.nodes[-1]

    def close(self):
        """The nodes end with their parent."""
        self._parent.communicate()


class Meter(ThreadingTCPServer):
    """Counts the bytes between the client and the scheduler, through which all results come."""

    daemon_threads = True

    def __init__(self, scheduler):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.sizes, self.lines = int(scheduler.rpartition(":")[2]), [], []
        self.address = f"tcp://127.0.0.1:{self.server_address[1]}"

    def cut(self):
        self.shutdown()
        self.server_close()
        for line in self.lines:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)


class _Relay(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as scheduler:
            self.server.lines += [scheduler, self.request]
            threading.Thread(target=self._pump, args=(scheduler, self.request), daemon=True).start()
            self._pump(self.request, scheduler)

    def _pump(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.server.sizes.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
