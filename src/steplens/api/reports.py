"""Results that print, and show in a notebook, as their commands do."""

from io import StringIO
from typing import Any

import polars as pl
from rich.console import Console, Group, RenderableType

from steplens.analysis.findings import Finding, Review
from steplens.analysis.summary import KindSummary, Overview, TopItem
from steplens.api.records import frame_of
from steplens.core.notes import Note
from steplens.views.figures import rank_bars
from steplens.views.findings import findings_view
from steplens.views.summary import SummaryView
from steplens.views.table import MAX_NOTES, note_lines

_TEXT_COLUMNS = ("device", "device_name", "step_source", "step_kind")
_HTML = '<pre style="line-height:1.25;font-family:Menlo,Consolas,monospace">{code}</pre>'


class Printable:
    def __init__(self, view: RenderableType, notes: tuple[Note, ...]) -> None:
        self._view, self._notes = view, notes

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._notes

    def __repr__(self) -> str:
        return self._printed().export_text().rstrip()

    def _repr_html_(self) -> str:
        return self._printed().export_html(inline_styles=True, code_format=_HTML)

    def _printed(self) -> Console:
        console = Console(file=StringIO(), record=True, width=100, force_jupyter=False)
        console.print(Group(self._view, "", *note_lines(self._notes, MAX_NOTES, ".notes")))
        return console


class _WithFindings(Printable):
    def __init__(
        self, view: RenderableType, findings: tuple[Finding, ...], notes: tuple[Note, ...]
    ) -> None:
        super().__init__(view, notes)
        self._findings = findings

    @property
    def findings(self) -> pl.DataFrame:
        """A row per finding, the largest first."""
        return frame_of(Finding, self._findings)


class Summary(_WithFindings):
    """Where a typical step goes, with the top three findings."""

    def __init__(self, overview: Overview, notes: tuple[Note, ...]) -> None:
        super().__init__(SummaryView(overview), overview.findings, notes)
        self._overview = overview

    @property
    def ranks(self) -> pl.DataFrame:
        """A row per rank and device."""
        rows = [row.flat() for row in self._overview.ranks]
        return pl.DataFrame(
            rows, {n: pl.String if n in _TEXT_COLUMNS else pl.Int64 for n in rows[0]}
        )

    @property
    def kinds(self) -> pl.DataFrame:
        """A row for each kind of step, the one that takes the most time first, and for pauses."""
        return frame_of(KindSummary, self._overview.kinds)

    @property
    def top(self) -> pl.DataFrame:
        """The kernels, or on a CPU-only run the ops, that take the most time."""
        return frame_of(TopItem, self._overview.top)

    def figure(self) -> Any:
        """The page's bars of each rank's step, as a Plotly figure."""
        from plotly.graph_objects import Figure

        return Figure(rank_bars(SummaryView(self._overview).telling(most=32)))


class Diagnosis(_WithFindings):
    """What costs the most, and what to do about it."""

    def __init__(self, review: Review, notes: tuple[Note, ...]) -> None:
        super().__init__(findings_view(review, top=0), review.findings, notes)
