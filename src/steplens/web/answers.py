"""Runs the operations for the routes and the pages: within a budget, and each only once."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

from steplens.api.declaration import OPERATIONS, Answer, Budget, Opener, Request
from steplens.core.progress import Progress
from steplens.fs.url import Location
from steplens.store.dataset import Dataset
from steplens.web.library import Library, Once

BUDGET = Budget(rows=100_000, seconds=20)


@dataclass(frozen=True)
class Answers:
    """The operations on one run."""

    dataset: Dataset
    results: Once
    version: Hashable = None
    """Tells this run, as it is now, from the others in `results`."""

    @classmethod
    def of(cls, library: Library, run: str) -> Self:
        listed = library.find(run)
        return cls(library.dataset(run), library.results, listed)

    def get(self, name: str, rank: str | None, steps: str | None, **own: object) -> Answer:
        def make() -> Answer:
            request = Request(self.dataset.select(rank, steps), Progress(), BUDGET)
            return OPERATIONS[name].function(request, **own)

        return self.results.get((self.version, _key(name, rank, steps, own)), make)


@dataclass(frozen=True)
class _ListedOpener(Opener):
    datasets: dict[Location, Dataset]

    def open(self, path: Location) -> Dataset:
        return self.datasets[path].select(self.rank, self.steps)


def answer_across(
    library: Library, name: str, rank: str | None, steps: str | None, **own: object
) -> Answer:
    """Of an operation on several runs. Each of its lists of paths is given as names of runs."""
    lists = {side: value for side, value in own.items() if isinstance(value, list)}
    runs = [run for each in lists.values() for run in each]

    def make() -> Answer:
        datasets = {library.find(run).path: library.dataset(run) for run in runs}
        paths = {side: [library.find(run).path for run in each] for side, each in lists.items()}
        opener = _ListedOpener(rank, steps, None, Progress(), datasets)
        return OPERATIONS[name].function(opener, **(own | paths))

    return library.remembered(runs, _key(name, rank, steps, own), make)


def _key(name: str, rank: str | None, steps: str | None, own: Mapping[str, object]) -> Hashable:
    return name, rank, steps, repr(sorted(own.items()))
