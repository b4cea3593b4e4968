"""`compare` and `baseline` for Python."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import polars as pl

from steplens.analysis.compare.comparison import Difference
from steplens.analysis.compare.context import CommChange, FindingChange, HolderChange, Setting
from steplens.analysis.compare.rows import Row
from steplens.api.records import frame_of
from steplens.api.reports import Printable
from steplens.api.run import Run, opened, reusable
from steplens.api.sides import compared, save_baseline
from steplens.core.errors import SteplensWarning
from steplens.core.notes import Note
from steplens.core.numbers import Numbers
from steplens.fs.url import Location, local_path, location
from steplens.readers.rules import Rules
from steplens.store.dataset import Dataset
from steplens.views.compare import DEFAULT_TOP, Report
from steplens.views.compare_layout import ComparisonView, markdown
from steplens.views.figures import waterfall

_One = Run | str | os.PathLike[str]
_Runs = _One | Iterable[_One]


class Comparison(Printable):
    """What changed between two runs. Times are per step; one that cannot be known is None."""

    def __init__(self, found: Difference, notes: tuple[Note, ...]) -> None:
        self._found, self._report = found, Report(found, DEFAULT_TOP)
        super().__init__(ComparisonView(self._report), notes)
        self.verdict, self.reason, self.failed = found.verdict, found.reason, found.failed
        self.delta_ns, self.low_ns, self.high_ns = found.delta_ns, found.low_ns, found.high_ns
        self.unconfirmed = found.unconfirmed
        self.remainder_ns = found.remainder_ns
        self.old_step_ns = found.old.step_ns
        self.new_step_ns = found.new.step_ns
        self.old_pause_ns = found.old.pause_ns
        self.new_pause_ns = found.new.pause_ns
        self.delta_bytes = found.memory.delta_bytes if found.memory else None

    @property
    def rows(self) -> pl.DataFrame:
        """The causes, the largest first. With `remainder_ns` they add up to `delta_ns`."""
        return frame_of(Row, self._found.rows)

    @property
    def settings(self) -> pl.DataFrame:
        """The versions, settings and hardware that differ."""
        return frame_of(Setting, self._found.settings)

    @property
    def comm(self) -> pl.DataFrame:
        """Each kind of collective, on both sides."""
        return frame_of(CommChange, self._found.comm)

    @property
    def memory(self) -> pl.DataFrame:
        """What differs in the memory that was alive at the peak."""
        return frame_of(HolderChange, self._found.memory.rows if self._found.memory else ())

    @property
    def findings(self) -> pl.DataFrame:
        """The diagnoses that appeared or went away."""
        return frame_of(FindingChange, self._found.findings)

    def figure(self) -> Any:
        """The page's waterfall from the old step to the new one, as a Plotly figure."""
        from plotly.graph_objects import Figure

        return Figure(waterfall(self._report))

    def markdown(self) -> str:
        """A comment for a pull request."""
        return markdown(self._report, self.notes)


def compare(
    old: _Runs,
    new: _Runs,
    *,
    by: Literal["op", "kernel", "module", "phase"] = "op",
    fail_above: str | None = None,
    fail_memory_above: str | None = None,
    rank: Numbers = None,
    steps: Numbers = None,
) -> Comparison:
    """Each side is a run, its path, a baseline file, or several of these.

    A limit is text, such as `"2%"`, `"3ms"` or `"500MB"`. `failed` says whether one is broken.
    """
    sides = _listed(old), _listed(new)
    return Comparison(*compared(*sides, _opener(rank, steps), by, fail_above, fail_memory_above))


def baseline(
    runs: _Runs,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    rank: Numbers = None,
    steps: Numbers = None,
) -> Path:
    """Saves a small file to commit, which `compare` takes in place of the runs."""
    path = local_path(output)
    for note in save_baseline(_listed(runs), _opener(rank, steps), path, overwrite)[2]:
        if note.level == "warning":
            warnings.warn(note.message, SteplensWarning, stacklevel=2)
    return path


def _listed(runs: _Runs) -> list[Run | Location]:
    every = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    return [each if isinstance(each, Run) else location(each) for each in every]


def _opener(rank: Numbers, steps: Numbers) -> Callable[[Run | Location], Dataset]:
    rank, steps = reusable(rank), reusable(steps)

    def dataset(each: Run | Location) -> Dataset:
        if isinstance(each, Run):
            return each._dataset.select(rank, steps)
        return opened(each, Rules.load(), rank).select(None, steps)

    return dataset
