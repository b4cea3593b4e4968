"""Forks Dask schedulers and workers that can reach nothing but this machine.

Each line of input describes one, and is answered with its pid and address. Forking spares each the
seconds that its imports take.
"""

import asyncio
import json
import os
import signal
import sys

import dask
import s3fs  # noqa: F401
from distributed import Scheduler, Worker

import steplens.core.workers.tasks
import steplens.ingest.parse.cached  # noqa: F401


def stay_on_loopback(event, arguments):
    address = arguments[1] if event in ("socket.connect", "socket.bind") else None
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1"):
        raise PermissionError(f"a test may not use {address}")


async def serve(scheduler, lifeline):
    dask.config.set({"distributed.worker.profile.enabled": False})
    where = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    own = {"nthreads": 1, "memory_limit": 0}
    async with Worker(scheduler, **own, **where) if scheduler else Scheduler(**where) as node:
        print(os.getpid(), node.address, flush=True)
        await asyncio.to_thread(os.read, lifeline, 1)
        os._exit(0)


def become(lifeline, folder, scheduler, environment, has_steplens):
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(environment)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not has_steplens:
        sys.modules.update({name: None for name in sys.modules if name.startswith("steplens")})
    asyncio.run(serve(scheduler, lifeline))


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    lifeline, held = os.pipe()
    for line in sys.stdin:
        if not os.fork():
            os.close(held)
            try:
                become(lifeline, **json.loads(line))
            finally:
                print("0 failed", flush=True)
