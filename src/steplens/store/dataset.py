"""The captures of one run. Their tables are loaded one at a time, when an analysis asks."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import cache, partial
from typing import TypeVar

from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers, NumberSet
from steplens.core.parallel import (
    MIN_BYTES_PER_THREAD,
    map_in_threads,
    map_small_items,
    threads_for,
)
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.core.workers.scheduler import Scheduler, in_order
from steplens.store.capture import CaptureInfo, Tables

_Result = TypeVar("_Result")

# About what an event takes in a trace file, the measure in which concurrency is bounded.
_BYTES_PER_ENTRY = 250
_MAX_KEPT_CAPTURES = 16
_MAX_KEPT_ENTRIES = 5_000_000


@dataclass(frozen=True)
class StoredCapture:
    """A capture whose tables are in the cache, a saved run or memory."""

    info: CaptureInfo
    load: Callable[[], Tables]


@dataclass(frozen=True)
class Part:
    """A capture in its place in a run."""

    rank: int
    capture: int
    source: str
    stored: StoredCapture
    offset_ns: int
    key: str = ""
    """Names its file. On a cluster, it decides which worker has the capture."""
    job: int = 0
    """Tells apart jobs or engines that ran at once: the number in the run of its job's rank 0.

    The rank that the process gave itself, and that its groups list, is `rank - job`.
    """

    @property
    def info(self) -> CaptureInfo:
        return self.stored.info

    def load(self) -> Tables:
        """The tables, with times counted from the run's origin."""
        return self.stored.load().shifted(self.offset_ns)


@dataclass(frozen=True)
class Dataset:
    """The captures of one run, sorted by rank. All times count from `origin_ns`."""

    path: str
    origin_ns: int
    parts: tuple[Part, ...]
    own_notes: tuple[Note, ...] = ()
    steps: NumberSet | None = None
    """The steps that analyses are narrowed to; None for the whole capture."""
    scheduler: Scheduler | None = field(default=None, compare=False)
    """Where `map` runs; None for this machine."""
    helpers: tuple[Part, ...] = ()
    """Captures of processes that are no ranks, such as a front end. Their `rank` is negative."""

    @property
    def ranks(self) -> list[int]:
        return sorted({part.rank for part in self.parts})

    @property
    def jobs(self) -> list[int]:
        """The values of `Part.job`."""
        return sorted({part.job for part in self.parts})

    def with_helpers(self) -> Self:
        """The same run with its helpers among the parts, for what shows events but no average."""
        return replace(self, parts=(*self.parts, *self.helpers), helpers=())

    def notes(self) -> Notes:
        return Notes([*self.own_notes, *(note for p in self.parts for note in p.info.notes)])

    def select(self, rank: Numbers = None, steps: Numbers = None) -> Self:
        """The same run with only these ranks, and with analyses narrowed to these steps."""
        ranks = NumberSet.of(rank)
        parts = tuple(part for part in self.parts if ranks is None or part.rank in ranks)
        if not parts:
            raise no_such_rank(self.path, ranks, self.ranks)
        notes = Notes(self.own_notes)
        present = self.ranks
        for first, last in ranks.ranges if ranks else ():
            if not any(first <= number <= last for number in present):
                notes.warn("no_such_rank", f"there is no rank {NumberSet(((first, last),))} here")
        numbers = NumberSet.of(steps)
        selected = replace(self, parts=parts, own_notes=notes.templates(), steps=numbers)
        if ranks is not None or numbers is not None:
            selected = replace(selected, helpers=())
        if numbers is not None:
            selected = selected.with_cached_tables()
            selected._check_steps_exist(numbers)
        return selected

    def map(self, work: Callable[..., _Result], *inputs: Sequence[object]) -> list[_Result]:
        """Runs `work(part, *items)` side by side, where each of `inputs` has an item per capture.

        Results should be small: they are all kept. With a scheduler or many captures, the work, the
        items and the results are pickled, and `work` may run twice.
        """
        calls = list(zip(self.parts, *inputs, strict=True))
        called = partial(_call_with, work)
        if self.scheduler:
            return in_order(self.scheduler.results(called, calls, [p.key for p in self.parts]))
        sizes = [part.info.entries * _BYTES_PER_ENTRY for part in self.parts]
        if max(sizes, default=0) < MIN_BYTES_PER_THREAD:
            return map_small_items(called, calls)
        return map_in_threads(called, calls, threads_for(sizes))

    def with_cached_tables(self) -> Self:
        """The same run, but each capture is loaded only once if the run is small enough to keep."""
        sizes = sorted(part.info.entries for part in self.parts)
        if self.scheduler or len(sizes) > _MAX_KEPT_CAPTURES or sum(sizes[:-1]) > _MAX_KEPT_ENTRIES:
            return self
        cached = (
            replace(part, stored=StoredCapture(part.info, cache(part.load)), offset_ns=0)
            for part in self.parts
        )
        return replace(self, parts=tuple(cached))

    def _check_steps_exist(self, steps: NumberSet) -> None:
        present = set[int]()
        for some in (self.parts[:1], self.parts[1:]):
            present.update(*replace(self, parts=some).map(_step_numbers))
            if any(step in steps for step in present):
                return
        raise SteplensError(f"{self.path} has no step {steps}; choose from {NumberSet.of(present)}")


def no_such_rank(path: str, wanted: NumberSet | None, present: Sequence[int]) -> SteplensError:
    return SteplensError(f"{path} has no rank {wanted}; choose from {NumberSet.of(present)}")


def _call_with(work: Callable[..., _Result], arguments: Sequence[object]) -> _Result:
    return work(*arguments)


def _step_numbers(part: Part) -> set[int]:
    return set(part.stored.load().steps.step.tolist())


def threads_for_datasets(datasets: Sequence[Dataset]) -> int:
    """How many runs to work on at once. One with several captures keeps the cores busy itself."""
    if any(len(dataset.parts) > 1 for dataset in datasets):
        return 1
    return threads_for([each.parts[0].info.entries * _BYTES_PER_ENTRY for each in datasets])
