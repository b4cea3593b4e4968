"""Per-capture results that are added up as they come, so that they are never all in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from steplens.store.dataset import Dataset

_Result = TypeVar("_Result")

_CAPTURES = 256


def in_batches(
    dataset: Dataset, work: Callable[..., _Result], *inputs: Sequence[object]
) -> Iterator[list[_Result]]:
    """Runs `Dataset.map` on some hundreds of captures at a time, and yields their results."""
    for first in range(0, len(dataset.parts), _CAPTURES):
        batch = slice(first, first + _CAPTURES)
        yield replace(dataset, parts=dataset.parts[batch]).map(
            work, *(items[batch] for items in inputs)
        )
