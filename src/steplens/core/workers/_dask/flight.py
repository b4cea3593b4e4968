"""The tasks of one call, from sending them to their results."""

import operator
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import distributed

from steplens.core.workers import tasks


class Flight:
    def __init__(self, client: Any, work: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._client = client
        self._items = items
        self._done: SimpleQueue[Any] = SimpleQueue()
        self._lost: list[int] = []
        self.running: dict[str, tuple[int, str, Any]] = {}
        self._work = cloudpickle.dumps(partial(tasks.perform, work))
        # Each worker has its own copy. Asking a dead one for it would take a timeout or several.
        self._copies: dict[str, Any] = {}

    def _submit(self, *call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, key=f"steplens-{os.urandom(12).hex()}", **options)

    def send(self, place: int, worker: str) -> None:
        if worker not in self._copies:
            self._copies[worker] = self._submit(pickle.loads, self._work, workers=[worker])
        item = cloudpickle.dumps(self._items[place])
        future = self._submit(operator.call, self._copies[worker], item, workers=[worker])
        self.running[future.key] = place, worker, future
        future.add_done_callback(self._done.put)

    def finished(self, wait_s: float) -> list[tuple[int, str, Any]]:
        """The place, worker and outcome of some, for which it waits a moment."""
        futures = []
        with suppress(Empty):
            futures.append(self._done.get(timeout=wait_s))
            while True:
                futures.append(self._done.get_nowait())
        futures = [future for future in futures if future.key in self.running]
        for future in futures:
            if future.status == "error" and not isinstance(
                future.exception(), distributed.KilledWorker
            ):
                future.result()
        found = self._fetched([future for future in futures if future.status == "finished"])
        outcomes = []
        for future in futures:
            place, worker, _ = self.running.pop(future.key)
            if future.key in found:
                outcomes.append((place, worker, pickle.loads(found[future.key])))
            else:
                self._lost.append(place)
            future.release()
        return outcomes

    def _fetched(self, futures: list[Any]) -> dict[str, bytes]:
        """`Client.gather` would wait for ever for a result that died with its only worker."""
        keys = [future.key for future in futures]
        reply = self._client.sync(self._client.scheduler.gather, keys=keys) if keys else {}
        if reply.get("status") == "error":
            return self._fetched([future for future in futures if future.key not in reply["keys"]])
        return dict(reply.get("data", {}))

    @property
    def is_over(self) -> bool:
        return not (self.running or self._lost)

    def recall(self, workers: dict[str, int]) -> list[int]:
        """The places of the tasks that will never finish where they are."""
        stranded = [key for key, (_, worker, _) in self.running.items() if worker not in workers]
        places = self._lost
        self._lost = []
        for key in stranded:
            place, _, future = self.running.pop(key)
            future.release()
            places.append(place)
        return places

    def abandon(self) -> None:
        for future in (*self._copies.values(), *(f for _, _, f in self.running.values())):
            future.release()
