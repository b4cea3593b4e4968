"""The summary as users hold it."""

from io import StringIO

import polars as pl
from rich.console import Console, Group

from steplens.analysis.summary import Overview
from steplens.core.notes import Note
from steplens.views.summary import SummaryView
from steplens.views.table import note_lines

_TEXT_COLUMNS = ("device", "device_name", "step_source")
_HTML = '<pre style="line-height:1.25;font-family:Menlo,Consolas,monospace">{code}</pre>'


class Summary:
    """Where a typical step goes. Prints, and shows in a notebook, as the command does."""

    def __init__(self, overview: Overview, notes: tuple[Note, ...]) -> None:
        self._overview, self._notes = overview, notes

    @property
    def ranks(self) -> pl.DataFrame:
        """A row per rank and device."""
        rows = [row.flat() for row in self._overview.ranks]
        return pl.DataFrame(
            rows, {n: pl.String if n in _TEXT_COLUMNS else pl.Int64 for n in rows[0]}
        )

    @property
    def top(self) -> pl.DataFrame:
        """The kernels, or on a CPU-only run the ops, that take the most time."""
        rows = [vars(item) for item in self._overview.top]
        return pl.DataFrame(rows, {"name": pl.String, "per_step_ns": pl.Int64})

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._notes

    def __repr__(self) -> str:
        return self._printed().export_text().rstrip()

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format=_HTML)

    def _printed(self) -> Console:
        console = Console(file=StringIO(), record=True, width=100, force_jupyter=False)
        console.print(Group(SummaryView(self._overview), "", *note_lines(self._notes)))
        return console
