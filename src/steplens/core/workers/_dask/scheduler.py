"""Runs tasks on a Dask cluster, each on the worker whose cache has its input.

Tasks are bound to their worker, because Dask would let an idle one steal them, and that one would
have to download and parse the input again. So it falls to us to move the tasks of a lost worker.
"""

import asyncio
import operator
import os
import pickle
import pkgutil
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, TypeVar

import cloudpickle
import distributed

from steplens.core.errors import SteplensError
from steplens.core.redaction import redact
from steplens.core.workers import tasks

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CONNECT_S = 10
_WAIT_FOR_WORKERS_S = 30
_POLL_EVERY_S = 0.5
# A task that kills whoever runs it must not take the whole cluster down.
_MAX_LOSSES = 4

_connected: dict[str, "DaskScheduler"] = {}
_connecting = Lock()


class DaskScheduler:
    def __init__(self, client: Any, label: str) -> None:
        self._client = client
        self._label = label
        self._assigned: dict[str, str] = {}
        self._checked: set[str] = set()

    @classmethod
    def of(cls, scheduler: Any) -> "DaskScheduler":
        if isinstance(scheduler, distributed.Client):
            return cls(scheduler, getattr(scheduler.scheduler, "address", "that was given"))
        if not isinstance(scheduler, str) or not scheduler.strip():
            raise SteplensError(f"{scheduler!r} is no scheduler; write it as tcp://HOST:8786")
        with _connecting:
            known = _connected.get(scheduler)
            if not known or known._client.status != "running":
                known = _connected[scheduler] = cls(_connect_client(scheduler), redact(scheduler))
            return known

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, so that a dataset sent to a worker does its work there."""
        return type(None), ()

    def results(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item], keys: Sequence[str]
    ) -> Iterator[tuple[int, _Result]]:
        if not items:
            return
        with self._connection_errors():
            workers = self._workers()
            batch = _TaskBatch(self._client, work, items)
        losses = Counter[int]()
        try:
            unsent = list(range(len(items)))
            polled_at = time.monotonic()
            while unsent or not batch.is_done:
                with self._connection_errors():
                    wanted = (keys[index] for index in unsent)
                    unassigned = (key for key in wanted if self._assigned.get(key) not in workers)
                    self._assigned |= tasks.assign_workers(unassigned, workers)
                    for index in unsent:
                        batch.send(index, self._assigned[keys[index]])
                    outcomes = batch.finished(_POLL_EVERY_S)
                    unsent = []
                    if time.monotonic() - polled_at > _POLL_EVERY_S:
                        workers = self._workers()
                        polled_at = time.monotonic()
                        unsent = batch.recall(workers)
                losses.update(unsent)
                if fatal := [index for index in unsent if losses[index] >= _MAX_LOSSES]:
                    raise SteplensError(
                        f"{_MAX_LOSSES} workers of {self._label} in turn died over "
                        f"{keys[fatal[0]]}; see their logs, and give them more memory"
                    )
                for index, worker, (result, error) in outcomes:
                    if error:
                        raise type(error)(f"on the worker {worker}: {error}")
                    yield index, result
        finally:
            batch.release()

    def _workers(self) -> dict[str, int]:
        """Returns each worker's number of threads. It waits a while for one that is restarting."""
        deadline = time.monotonic() + _WAIT_FOR_WORKERS_S
        silent = set[str]()
        while True:
            workers: dict[str, int] = self._client.nthreads()
            if time.monotonic() > deadline:
                # Asking one that has just died outlasts the deadline, but it is not listed again.
                if stuck := silent & workers.keys():
                    raise SteplensError(
                        f"the worker {min(stuck)} has no steplens, or an older one, or does not "
                        "answer; see its log"
                    )
                if not workers:
                    raise SteplensError(f"the scheduler {self._label} has no workers; start some")
            self._check(workers.keys() - self._checked)
            silent = workers.keys() - self._checked
            if workers and not silent:
                return workers
            time.sleep(_POLL_EVERY_S / 2)

    def _check(self, workers: set[str]) -> None:
        """Checks that the workers run this same code, by a call that needs no steplens there."""
        if not workers:
            return
        name = f"{tasks.__name__}:BUILD"
        found = self._client.run(pkgutil.resolve_name, name, workers=[*workers], on_error="return")
        for worker, build in sorted(found.items()):
            if build == tasks.BUILD:
                self._checked.add(worker)
            elif not isinstance(build, OSError):
                has = build if isinstance(build, str) else "no steplens, or an older one"
                raise SteplensError(
                    f"the worker {worker} has {has}, and this is {tasks.BUILD}; install the same "
                    "on both"
                )

    @contextmanager
    def _connection_errors(self) -> Iterator[None]:
        lost = SteplensError(f"lost the scheduler {self._label}; check it and try again")
        if self._client.status != "running":
            raise lost
        try:
            yield
        except (distributed.comm.CommClosedError, CancelledError):
            raise lost from None
        except Exception:
            if self._client.status != "running":
                raise lost from None
            raise


class _TaskBatch:
    """The tasks of one call to `DaskScheduler.results`, from submission to their results."""

    def __init__(self, client: Any, work: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._client = client
        self._items = items
        self._done: SimpleQueue[Any] = SimpleQueue()
        self._lost: list[int] = []
        self.running: dict[str, tuple[int, str, Any]] = {}
        self._work = cloudpickle.dumps(partial(tasks.run_task, work))
        # Each worker has its own copy. Asking a dead one for it would take a timeout or several.
        self._copies: dict[str, Any] = {}

    def _submit(self, *call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, key=f"steplens-{os.urandom(12).hex()}", **options)

    def send(self, index: int, worker: str) -> None:
        if worker not in self._copies:
            self._copies[worker] = self._submit(pickle.loads, self._work, workers=[worker])
        item = cloudpickle.dumps(self._items[index])
        call = operator.methodcaller("__call__", item)
        future = self._submit(call, self._copies[worker], workers=[worker])
        self.running[future.key] = index, worker, future
        future.add_done_callback(self._done.put)

    def finished(self, wait_s: float) -> list[tuple[int, str, Any]]:
        """Waits up to `wait_s`, and returns the index, worker and outcome of each finished task."""
        futures = []
        with suppress(Empty):
            futures.append(self._done.get(timeout=wait_s))
            while True:
                futures.append(self._done.get_nowait())
        futures = [future for future in futures if future.key in self.running]
        for future in futures:
            has_failed = future.status == "error"
            if has_failed and not isinstance(future.exception(), distributed.KilledWorker):
                future.result()
        found = self._fetch([future for future in futures if future.status == "finished"])
        outcomes = []
        for future in futures:
            index, worker, _ = self.running.pop(future.key)
            if future.key in found:
                outcomes.append((index, worker, pickle.loads(found[future.key])))
            else:
                self._lost.append(index)
            future.release()
        return outcomes

    def _fetch(self, futures: list[Any]) -> dict[str, bytes]:
        """Fetches results. `Client.gather` would wait for ever for one whose worker has died."""
        keys = [future.key for future in futures]
        reply = self._client.sync(self._client.scheduler.gather, keys=keys) if keys else {}
        if reply.get("status") == "error":
            return self._fetch([future for future in futures if future.key not in reply["keys"]])
        return dict(reply.get("data", {}))

    @property
    def is_done(self) -> bool:
        return not (self.running or self._lost)

    def recall(self, workers: dict[str, int]) -> list[int]:
        """Takes back the tasks that were lost or have no worker, and returns their indices."""
        stranded = [key for key, (_, worker, _) in self.running.items() if worker not in workers]
        indices = self._lost
        self._lost = []
        for key in stranded:
            index, _, future = self.running.pop(key)
            future.release()
            indices.append(index)
        return indices

    def release(self) -> None:
        for future in (*self._copies.values(), *(f for _, _, f in self.running.values())):
            future.release()


def _connect_client(address: str) -> Any:
    """Connects to a scheduler's address, or raises one line on why it cannot."""
    try:
        _probe(address)
        with warnings.catch_warnings():
            # Only what steplens needs is compared, and in one line.
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            return distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = "no answer" if isinstance(error, OSError) else str(error).partition("\n")[0][:120]
        problem = f"cannot reach a Dask scheduler at {address} ({cause})"
        advice = "check that it runs, and write it as tcp://HOST:8786"
        raise SteplensError(redact(f"{problem}; {advice}")) from None


def _probe(address: str) -> None:
    """Fails early where a client would hang: on an unknown scheme, or another service's port."""
    scheme, _ = distributed.comm.parse_address(address)
    distributed.comm.registry.get_backend(scheme)
    if scheme == "tcp":
        # In a notebook this thread has an event loop already.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _handshake(address)).result()


async def _handshake(address: str) -> None:
    try:
        link = await asyncio.wait_for(distributed.comm.connect(address, _CONNECT_S), _CONNECT_S)
    except MemoryError:
        # Dask takes the first bytes of any answer for a length.
        raise ValueError("something else answers there") from None
    await link.close()
