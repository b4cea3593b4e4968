"""`Run`, and `open`, which makes one."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from steplens.analysis.cut import cut
from steplens.api.run_methods import AnalysisMethods
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.numbers import Numbers
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import connect
from steplens.export.run import export
from steplens.fs.url import Location, StorageOptions, local_path, parse_location
from steplens.ingest.assemble import require_rules_used
from steplens.ingest.loading import load
from steplens.readers.rules import TraceRules
from steplens.store.dataset import Dataset
from steplens.store.frames import load_table
from steplens.views.progress import progress_bar

if TYPE_CHECKING:
    from steplens.api.widget import Timeline


def open(
    path: str | os.PathLike[str],
    *,
    rules: str | os.PathLike[str] | None = None,
    step_marker: str | None = None,
    rank: Numbers = None,
    storage_options: StorageOptions = None,
    scheduler: Any = None,
) -> "Run":
    """Opens a trace file, a folder above some, an archive or a saved run, by path or URL.

    `rules` is a TOML file of extra rules for recognising communication kernels.
    `step_marker` is a regular expression that finds the range which marks a step.
    `rank` keeps only these ranks, which spares downloading the others.
    `storage_options` go to a URL's fsspec file system.
    `scheduler` is a Dask scheduler's address, or a `distributed.Client`, to do the work.
    """
    all_rules = TraceRules.load(rules, step_marker)
    dataset = load_dataset(parse_location(path, storage_options), all_rules, rank, scheduler)
    require_rules_used([dataset], all_rules)
    return Run(dataset)


def reusable(numbers: Numbers) -> Numbers:
    """Makes a list of an iterator, which would be empty on its second use."""
    return list(numbers) if isinstance(numbers, Iterator) else numbers


def load_dataset(
    path: Location, rules: TraceRules, rank: Numbers, scheduler: Any = None
) -> Dataset:
    rank = reusable(rank)
    with progress_bar() as progress:
        return load(path, rules, progress, rank, connect(scheduler)).select(rank)


class Run(AnalysisMethods):
    """What happened on one or many ranks. Get one from `steplens.open`.

    Each analysis returns a Polars frame or a small report. Both have `.notes` and `.figure()`,
    and show in a notebook as they do on the page.

    `rank` and `steps` narrow a result. Each takes a number, several, or text such as `"0,4-7"`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @property
    def notes(self) -> tuple[Note, ...]:
        """Everything that was skipped, repaired, inferred or missing."""
        return self._dataset.notes().formatted()

    def table(self, name: str, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """One of the tables that `sql` reads, such as `events` or `collectives`."""
        return load_table(name, cut(self._dataset.select(rank, steps)))

    def timeline(
        self, *, rank: Numbers = None, steps: Numbers = None, search: str = "", height: int = 560
    ) -> "Timeline":
        """The page's timeline, as a widget for a notebook. It needs the `notebook` extra.

        It opens on `steps`, or else on the first event with `search` in its name. `height` is in
        pixels.
        """
        if not find_spec("anywidget"):
            raise SteplensError("a timeline needs anywidget here; pip install 'steplens[notebook]'")
        from steplens.api.widget import Timeline

        return Timeline(self._dataset, rank, steps, search, height)

    def export(
        self,
        output: str | os.PathLike[str],
        *,
        format: Literal["chrome", "run"] | None = None,
        rank: Numbers = None,
        steps: Numbers = None,
        time: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Writes Chrome JSON if the name ends in `.json` or `.gz`, and else a saved run.

        `time`, such as `"10ms-20ms"`, counts from the start of the run.
        """
        path = local_path(output)
        export(self._dataset.select(rank, steps), path, format, time, overwrite, Progress())
        return path

    def __repr__(self) -> str:
        dataset = self._dataset
        events = sum(part.info.entries for part in dataset.parts)
        return f"<Run {dataset.path!r}: ranks={len(dataset.ranks)}, events={events:,}>"
