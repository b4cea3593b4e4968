"""Runs the operations for the routes and the pages, within limits, and caches their results."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

from steplens.api.operation import Option, QueryLimits, RunContext, RunOpener, declared_in
from steplens.api.registry import API_OPERATIONS
from steplens.core.progress import Progress
from steplens.core.versions import Self
from steplens.fs.url import Location
from steplens.ingest.library import Library, ResultCache
from steplens.store.dataset import Dataset
from steplens.views.result import Result

RunName = Annotated[str, Option("A name from the list of runs.")]

_Value = TypeVar("_Value")

LIMITS = QueryLimits(rows=100_000, seconds=20)
SERVED_OPERATIONS = {
    name: each
    for name, each in (API_OPERATIONS | declared_in("steplens.cluster.commands")).items()
    if each.route and each.takes is not Progress
}


@dataclass(frozen=True)
class ServedRun:
    """One run, narrowed to the ranks and steps that a request asks for."""

    name: str
    whole: Dataset
    cache: ResultCache
    version: Hashable = None
    """Tells this run, as its files are now, from the others in the cache."""
    rank: str | None = None
    steps: str | None = None
    marker: str | None = None
    """The marker of steps that it was read with, if a request chose one."""
    may_defer: bool = False
    """Whether a page may leave its slower sections for the browser to ask for."""

    @classmethod
    def of(
        cls, library: Library, run: str, rank: str | None = None, steps: str | None = None
    ) -> Self:
        version = library.find(run)
        return cls(
            run, library.dataset(run), library.results, version, rank, steps, library.step_marker
        )

    @cached_property
    def dataset(self) -> Dataset:
        return self.whole.select(self.rank, self.steps)

    def cached(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        return self.cache.get((self.version, self.rank, self.steps, key), make)

    def result(self, operation: str, /, **arguments: object) -> Result:
        def compute() -> Result:
            run = RunContext(self.dataset, Progress(), LIMITS)
            return SERVED_OPERATIONS[operation].run(run, **arguments)

        return self.cached(_cache_key(operation, arguments), compute)


def result_of_runs(
    library: Library, operation: str, rank: str | None, steps: str | None, /, **arguments: object
) -> Result:
    """Runs an operation on several runs. Each of its lists of paths is given as names of runs."""
    sides = {side: value for side, value in arguments.items() if isinstance(value, list)}
    runs = [run for names in sides.values() for run in names]

    def compute() -> Result:
        datasets = {library.find(run).path: library.dataset(run) for run in runs}

        class ListedRunOpener(RunOpener):
            def open(self, path: Location) -> Dataset:
                return datasets[path].select(rank, steps)

        paths = {side: [library.find(run).path for run in names] for side, names in sides.items()}
        opener = ListedRunOpener(rank, steps, None, Progress())
        return SERVED_OPERATIONS[operation].run(opener, **(arguments | paths))

    return library.cached(runs, (rank, steps, _cache_key(operation, arguments)), compute)


def _cache_key(operation: str, arguments: Mapping[str, object]) -> Hashable:
    return operation, repr(sorted(arguments.items()))
