"""Shares out work that holds the GIL, such as many small captures, among this machine's cores.

The workers are plain subprocesses, because `multiprocessing` would run the user's own script again
in each, and a fork is not safe beside the threads of Polars or a server. They only help: the caller
works too, and does itself whatever a worker fails at, so that errors are raised as usual. A worker
stays for a few seconds after a job, since a command has several, and starting one takes long.
"""

import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread, Timer
from typing import IO, Any, Generic, TypeVar

from steplens.core.versions import python_command

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_BATCH_ITEMS = 16
# A worker takes at most this part of its share of what is left, so that all finish together.
_BATCHES_PER_SHARE = 4
# The caller holds the GIL, so its feeders answer late. A worker has its next batch at hand.
_BATCHES_AHEAD = 2
_IDLE_SECONDS = 3

_idle: list["_Worker"] = []


def map_in_processes(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    processes: int,
    on_done: Callable[[_Item], None] = lambda _: None,
) -> list[_Result]:
    """Returns `work(item)` for each item. `processes` counts this one.

    `work` must be safe to repeat. `on_done` is called in this process, from any thread.
    """
    job = _SharedJob(work, items, processes, on_done)
    workers: list[_Worker] = []
    try:
        with suppress(OSError):
            for _ in range(processes - 1 if sys.executable else 0):
                workers.append(_idle_worker() or _Worker())
                workers[-1].begin(job)
        while batch := job.take(1):
            job.run(batch[0])
        while workers:
            workers[-1].finish()
            workers.pop()
    finally:
        for worker in workers:
            worker.stop()
    for index in range(len(items)):
        if index not in job.results:
            job.run(index)
    return [job.results[index] for index in range(len(items))]


class _SharedJob(Generic[_Item, _Result]):
    """The items that nobody has taken yet, and the results so far, by their positions."""

    def __init__(
        self,
        work: Callable[[_Item], _Result],
        items: Sequence[_Item],
        processes: int,
        on_done: Callable[[_Item], None],
    ) -> None:
        self.work = work
        self.items = items
        self.results: dict[int, _Result] = {}
        self._processes = processes
        self._on_done = on_done
        self._waiting = deque(range(len(items)))

    def take(self, count: int) -> list[int]:
        batch: list[int] = []
        with suppress(IndexError):
            while len(batch) < count:
                batch.append(self._waiting.popleft())
        return batch

    def take_batch(self) -> list[int]:
        count = len(self._waiting) // (_BATCHES_PER_SHARE * self._processes)
        return self.take(min(max(count, 1), _MAX_BATCH_ITEMS))

    def run(self, index: int) -> None:
        self.add(index, self.work(self.items[index]))

    def add(self, index: int, result: _Result) -> None:
        self.results[index] = result
        self._on_done(self.items[index])


def _surroundings() -> tuple[object, ...]:
    """What a worker inherits when it starts."""
    return Path.cwd(), dict(os.environ), list(sys.path)


class _Worker:
    """A process, and the thread that feeds it batches of a job."""

    def __init__(self) -> None:
        self.surroundings = _surroundings()
        # The same modules as here, and never ones that happen to lie in the working folder.
        path = os.pathsep.join(filter(None, sys.path))
        self._process = subprocess.Popen(
            python_command(sys.executable, f"import {__name__} as local; local.run_worker()"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        )
        self._has_started = Event()
        self._has_finished = Event()
        self._feeder: Thread | None = None
        self._timer: Timer | None = None

    def begin(self, job: _SharedJob[Any, Any]) -> None:
        if self._timer:
            self._timer.cancel()
        self._has_started.clear()
        self._has_finished.clear()
        feeder = Thread(target=self._feed, args=(job,), daemon=True)
        feeder.start()
        self._feeder = feeder

    def _feed(self, job: _SharedJob[Any, Any]) -> None:
        requests = self._process.stdin
        replies = self._process.stdout
        assert requests and replies
        sent: deque[list[int]] = deque()
        # Whatever went wrong, the caller will find the results missing.
        with suppress(Exception):
            _send(_encode(job.work), requests)
            pickle.load(replies)
            self._has_started.set()
            while True:
                while len(sent) < _BATCHES_AHEAD and (batch := job.take_batch()):
                    _send(_encode([job.items[index] for index in batch]), requests)
                    sent.append(batch)
                if not sent:
                    break
                for index, result in zip(sent.popleft(), pickle.load(replies), strict=True):
                    job.add(index, result)
            _send(_encode([]), requests)
            self._has_finished.set()

    def finish(self) -> None:
        """Waits for the batches that it has, and keeps it for another job if all went well."""
        if self._feeder and self._has_started.is_set():
            self._feeder.join()
        if not self._has_finished.is_set():
            self.stop()
            return
        self._timer = Timer(_IDLE_SECONDS, self.stop_if_idle)
        self._timer.daemon = True
        _idle.append(self)
        self._timer.start()

    def stop_if_idle(self) -> None:
        # Whichever thread takes it from the list owns it.
        with suppress(ValueError):
            _idle.remove(self)
            self.stop()

    def stop(self) -> None:
        self._process.terminate()
        if self._feeder:
            self._feeder.join()
        # An import can swallow the signal. Closing its pipes ends the worker all the same.
        with suppress(OSError), self._process:
            pass


def _idle_worker() -> _Worker | None:
    """Takes a worker that is as a new one would be."""
    for worker in list(_idle):
        with suppress(ValueError):
            if worker.surroundings == _surroundings():
                _idle.remove(worker)
                return worker
    return None


@atexit.register
def stop_idle_workers() -> None:
    for worker in list(_idle):
        worker.stop_if_idle()


# They are not the children of a forked process.
os.register_at_fork(after_in_child=_idle.clear)


def _encode(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def _send(data: bytes, pipe: IO[bytes]) -> None:
    pipe.write(data)
    pipe.flush()


def run_worker() -> None:
    """The main function of a worker. It ends at its first failure, or when its caller has gone."""
    # The caller decides when to stop. Exiting by exception lets drafts of files be removed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Imports and parsing make many objects and few cycles.
    gc.set_threshold(250_000)
    pipe = sys.stdout.buffer
    sys.stdout = sys.stderr
    replies: SimpleQueue[bytes] = SimpleQueue()

    def send_replies() -> None:
        while True:
            _send(replies.get(), pipe)

    # With a thread of their own, replies that wait for the caller hold up no work.
    Thread(target=send_replies, daemon=True).start()
    try:
        while True:
            work = pickle.load(sys.stdin.buffer)
            replies.put(_encode("ready"))
            while items := pickle.load(sys.stdin.buffer):
                replies.put(_encode([work(item) for item in items]))
    finally:
        # Taking the interpreter down in order would keep the caller waiting.
        os._exit(0)
