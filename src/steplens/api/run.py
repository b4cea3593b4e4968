"""`Run`, and `open`, which makes one."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import polars as pl

from steplens.analysis.cut import cut
from steplens.analysis.diagnose import diagnose
from steplens.analysis.distributed.comm import Traffic, comm
from steplens.analysis.idle import Idle, idle
from steplens.analysis.kernels import kernels
from steplens.analysis.memory import memory
from steplens.analysis.modules import modules
from steplens.analysis.ops import ops
from steplens.analysis.path import BY, PathRow, ReplayedStep, path
from steplens.analysis.ranks import RankRow, Straggler, ranks
from steplens.analysis.result import Result
from steplens.analysis.roofline import roofline
from steplens.analysis.steps import steps as step_rows
from steplens.analysis.summary import summarize
from steplens.api.records import frame_of
from steplens.api.reports import Diagnosis, Summary
from steplens.core.errors import SteplensWarning, one_of
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import connect
from steplens.devices.catalogue import choose
from steplens.export.run import export
from steplens.fs.url import Location, Options, local_path, location
from steplens.ingest.loading import load
from steplens.ingest.rule_checks import require_rules_used
from steplens.readers.rules import Rules
from steplens.store.dataset import Dataset
from steplens.store.frames import whole_table
from steplens.views.progress import progress_bar


def open(
    path: str | os.PathLike[str],
    *,
    rules: str | os.PathLike[str] | None = None,
    step_marker: str | None = None,
    rank: Numbers = None,
    storage_options: Options = None,
    scheduler: Any = None,
) -> "Run":
    """Opens a trace file, a folder above some, an archive or a saved run, by path or URL.

    `rules` is a TOML file of extra rules for recognising communication kernels.
    `step_marker` is a regular expression that finds the range which marks a step.
    `rank` keeps only these ranks, which spares downloading the others.
    `storage_options` go to a URL's fsspec file system.
    `scheduler` is a Dask scheduler's address, or a `distributed.Client`, to do the work.
    """
    own = Rules.load(rules, step_marker)
    dataset = opened(location(path, storage_options), own, rank, scheduler)
    require_rules_used([dataset], own)
    return Run(dataset)


def reusable(numbers: Numbers) -> Numbers:
    """An iterator would be empty the second time."""
    return list(numbers) if isinstance(numbers, Iterator) else numbers


def opened(path: Location, rules: Rules, rank: Numbers, scheduler: Any = None) -> Dataset:
    rank = reusable(rank)
    with progress_bar() as progress:
        return load(path, rules, progress, rank, connect(scheduler)).select(rank)


class Run:
    """What happened on one or many ranks. Get one from `steplens.open`.

    `rank` and `steps` narrow a result. Each takes a number, several, or text such as `"0,4-7"`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @property
    def notes(self) -> tuple[Note, ...]:
        """Everything that was skipped, repaired, inferred or missing."""
        return self._dataset.notes().worded()

    def summary(self, *, rank: Numbers = None, steps: Numbers = None) -> Summary:
        """Where a typical step goes, on each rank and device."""
        dataset = self._dataset.select(rank, steps)
        overview = summarize(dataset)
        return Summary(overview, _with_own(overview.notes, dataset))

    def diagnose(self, *, rank: Numbers = None, steps: Numbers = None) -> Diagnosis:
        """What costs the most, the evidence, the fix, and how much time the fix would win."""
        dataset = self._dataset.select(rank, steps)
        found = diagnose(dataset)
        return Diagnosis(found, _with_own(found.notes.templates(), dataset))

    def path(
        self,
        *,
        by: Literal["op", "kernel", "kind", "rank", "step"] = "op",
        what_if: str | None = None,
        speedup: float | None = None,
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """The critical path, or with `by="step"` each step's measured and replayed length.

        `what_if` names an op, kernel, module or kind to make free, or `speedup` times as fast.
        """
        per_step = one_of(by, (*BY, "step")) == "step"
        found = path(self._dataset.select(rank, steps), "op" if per_step else by, what_if, speedup)
        rows = frame_of(ReplayedStep, found.steps) if per_step else frame_of(PathRow, found.rows)
        return _rows(Result(rows, found.notes.templates()))

    def idle(self, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """Each device's idle time per step, by cause."""
        rows, notes = idle(self._dataset.select(rank, steps))
        return _rows(Result(frame_of(Idle, rows), notes.templates()))

    def comm(
        self,
        *,
        by: Literal["operation", "size", "group"] = "operation",
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """Collectives by process group: bytes, waiting against transfer, and bandwidth."""
        rows, notes = comm(self._dataset.select(rank, steps), by)
        return _rows(Result(frame_of(Traffic, rows), notes.templates()))

    def ranks(self, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """Each rank's clock offset, waiting and lateness."""
        found = ranks(self._dataset.select(rank, steps))
        return _rows(Result(frame_of(RankRow, found.rows), found.notes.templates()))

    def stragglers(self, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """The ranks that hold the others up, with the cost and the cause. Empty if none does."""
        found = ranks(self._dataset.select(rank, steps))
        return _rows(Result(frame_of(Straggler, found.stragglers), found.notes.templates()))

    def steps(self, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """Each step of each device, split by what the device did and by phase."""
        return _rows(step_rows(self._dataset.select(rank, steps)))

    def ops(
        self,
        *,
        by: Literal["name", "shape", "stack"] = "name",
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """Host ops and annotations, with host, self and device time."""
        return _rows(ops(self._dataset.select(rank, steps), by))

    def kernels(
        self,
        *,
        by: Literal["name", "op"] = "name",
        copies: bool = False,
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """Kernels, with kind, tensor-core use, occupancy and launching op."""
        return _rows(kernels(self._dataset.select(rank, steps), by, copies))

    def modules(
        self,
        *,
        by: Literal["instance", "type"] = "instance",
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """Forward and backward time of each `nn.Module`."""
        return _rows(modules(self._dataset.select(rank, steps), by))

    def roofline(
        self,
        *,
        by: Literal["op", "rank"] = "op",
        device: str | os.PathLike[str] | None = None,
        rank: Numbers = None,
        steps: Numbers = None,
    ) -> pl.DataFrame:
        """Each op against the device's peaks, or each rank's FLOP utilisation.

        `device` is a name in the catalogue or a TOML file. By default the trace names it.
        """
        per_rank = one_of(by, ("op", "rank")) == "rank"
        result = roofline(self._dataset.select(rank, steps), choose(device) if device else None)
        rows = _rows(result)
        return result.ranks if per_rank and result.ranks is not None else rows

    def memory(self, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """Each device's peak memory, its growth per step, and what was alive at the peak."""
        return _rows(memory(self._dataset.select(rank, steps)))

    def table(self, name: str, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """One of the tables that `sql` reads, such as `events` or `collectives`."""
        return whole_table(name, cut(self._dataset.select(rank, steps)))

    def sql(self, query: str, *, rank: Numbers = None, steps: Numbers = None) -> pl.DataFrame:
        """Runs one read-only DuckDB query."""
        from steplens.analysis.sql import sql

        return _rows(sql(self._dataset.select(rank, steps), query))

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


def _with_own(notes: tuple[Note, ...], dataset: Dataset) -> tuple[Note, ...]:
    return Notes([*notes, *dataset.notes().templates()]).worded()


def _rows(result: Result) -> pl.DataFrame:
    for note in Notes(result.notes).worded():
        if note.level == "warning":
            warnings.warn(note.message, SteplensWarning, stacklevel=3)
    return result.rows
