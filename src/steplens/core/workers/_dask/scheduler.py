"""Runs tasks on a Dask cluster, each on the worker whose cache has its input.

Tasks are bound to their worker, because Dask would let an idle one steal them, and that one would
have to download and parse the input again. So it falls to us to move the tasks of a lost worker.
"""

import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

import distributed

from steplens.core.errors import SteplensError
from steplens.core.redaction import without_secrets
from steplens.core.workers import tasks
from steplens.core.workers._dask.connecting import client_of
from steplens.core.workers._dask.flight import Flight
from steplens.core.workers.placement import homes_of

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_WAIT_FOR_WORKERS_S = 30
_LOOK_EVERY_S = 0.5
# A task that kills whoever runs it must not take the whole cluster down.
_MAX_LOSSES = 4

_connected: dict[str, "DaskScheduler"] = {}
_connecting = Lock()


class DaskScheduler:
    def __init__(self, client: Any, label: str) -> None:
        self._client = client
        self._label = label
        self._homes: dict[str, str] = {}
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
                known = _connected[scheduler] = cls(
                    client_of(scheduler), without_secrets(scheduler)
                )
            return known

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataset that travels to a worker does its work there."""
        return type(None), ()

    def results(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item], keys: Sequence[str]
    ) -> Iterator[tuple[int, _Result]]:
        if not items:
            return
        with self._in_contact():
            workers = self._workers()
            flight = Flight(self._client, work, items)
        losses = Counter[int]()
        try:
            unsent = list(range(len(items)))
            looked = time.monotonic()
            while unsent or not flight.is_over:
                with self._in_contact():
                    homeless = (keys[p] for p in unsent if self._homes.get(keys[p]) not in workers)
                    self._homes |= homes_of(homeless, workers)
                    for place in unsent:
                        flight.send(place, self._homes[keys[place]])
                    outcomes = flight.finished(_LOOK_EVERY_S)
                    unsent = []
                    if time.monotonic() - looked > _LOOK_EVERY_S:
                        workers = self._workers()
                        looked = time.monotonic()
                        unsent = flight.recall(workers)
                losses.update(unsent)
                if doomed := [place for place in unsent if losses[place] >= _MAX_LOSSES]:
                    raise SteplensError(
                        f"{_MAX_LOSSES} workers of {self._label} in turn died over "
                        f"{keys[doomed[0]]}; see their logs, and give them more memory"
                    )
                for place, worker, (result, error) in outcomes:
                    if error:
                        raise type(error)(f"on the worker {worker}: {error}")
                    yield place, result
        finally:
            flight.abandon()

    def _workers(self) -> dict[str, int]:
        """Each with its threads. A restarted one takes a moment to come back."""
        deadline = time.monotonic() + _WAIT_FOR_WORKERS_S
        silent = set[str]()
        while True:
            workers: dict[str, int] = self._client.nthreads()
            if time.monotonic() > deadline:
                # Asking one that has just died outlasts the deadline, but it is not listed again.
                if mute := silent & workers.keys():
                    raise SteplensError(
                        f"the worker {min(mute)} has no steplens, or an older one, or does not "
                        "answer; see its log"
                    )
                if not workers:
                    raise SteplensError(f"the scheduler {self._label} has no workers; start some")
            self._check(workers.keys() - self._checked)
            silent = workers.keys() - self._checked
            if workers and not silent:
                return workers
            time.sleep(_LOOK_EVERY_S / 2)

    def _check(self, workers: set[str]) -> None:
        """It asks in a way that needs none of our code there."""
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
    def _in_contact(self) -> Iterator[None]:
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
