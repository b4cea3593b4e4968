"""The interface to the scheduler of a cluster that somebody else has started."""

from collections.abc import Callable, Iterator, Sequence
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
