"""The interface to a cluster's scheduler, and the choice of a worker for each task."""

import hashlib
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from steplens.core.errors import SteplensError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Scheduler(Protocol):
    def results(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item], keys: Sequence[str]
    ) -> Iterator[tuple[int, _Result]]:
        """Yields each item's index and result as they finish. `work` must be safe to repeat.

        Items with the same key go to the same worker for as long as it lives.
        """


def connect(scheduler: Any) -> Scheduler | None:
    """Connects by an address or a `distributed.Client`. None stays None, and means this machine."""
    if scheduler is None:
        return None
    try:
        from steplens.core.workers._dask.scheduler import DaskScheduler
    except ImportError:
        raise SteplensError("a scheduler needs Dask here; pip install 'steplens[dask]'") from None
    return DaskScheduler.of(scheduler)


def in_order(results: Iterator[tuple[int, _Result]]) -> list[_Result]:
    found = dict(results)
    return [found[index] for index in range(len(found))]


def assign_workers(keys: Iterable[str], threads: Mapping[str, int]) -> dict[str, str]:
    """Maps each key to a worker, the same way in any process. `threads` has each worker's count.

    This is consistent hashing with bounded loads: no worker gets more than its share, rounded up.
    So the next command finds each file in the cache of the worker that parsed it, and when a worker
    comes or goes, few files move.
    """
    ring = sorted((_ring_position(worker), worker) for worker in threads)
    points = sorted((_ring_position(key), key) for key in set(keys))
    total = sum(threads.values())
    load = Counter[str]()
    assigned = {}
    for point, key in points:
        at = bisect(ring, (point, ""))
        while load[worker := ring[at % len(ring)][1]] * total >= len(points) * threads[worker]:
            at += 1
        assigned[key] = worker
        load[worker] += 1
    return assigned


def _ring_position(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
