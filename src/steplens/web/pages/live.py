"""The page of a monitored job, which the browser asks for again every few seconds."""

from pathlib import PurePosixPath

from steplens.monitor._job import CaptureRow, look
from steplens.monitor._view import JobView
from steplens.views.cohorts import named
from steplens.views.figures import PHASE_COLOURS, stacked_bars, step_line
from steplens.views.table import Column
from steplens.web.library import Library
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.parameters import RunName

_MAX_RANKS, _MAX_STACKS = 16, 6
_EVENTS = [Column("text", "what", is_text=True), Column("time", "when")]


def live(library: Library, run: RunName) -> list[Block]:
    """A monitored job as it runs."""
    folder = library.monitored(run)
    job = look(folder, folder.resolve().name)
    view = JobView(job, _MAX_RANKS)
    found = [blocks.headline(view.headline, view.support, view.tone)]
    found += (blocks.listing(title, stack) for title, stack in view.stacks[:_MAX_STACKS])
    if job.history:
        hint = f"Of rank {job.rows[0].rank}."
        found.append(blocks.figure("Step time", step_line(job.history, job.usual_ns), hint=hint))
    if names := view.phase_names:
        series = {name: [view.phases(c.typical).get(name, 0) for c in view.shown] for name in names}
        labels = [named(row.rank for row in cohort.members) for cohort in view.shown]
        bars = stacked_bars(labels, series, PHASE_COLOURS, "ms")
        found.append(blocks.figure("Phases", bars, hint="Medians of the latest steps."))
    if events := view.events:
        rows = [
            {"time": time, "text": text.replace("\n", ". "), "capture": capture}
            for time, text, capture in reversed(events)
        ]
        table = blocks.table(
            "Events", _EVENTS, rows, lambda row: _link(run, job.captures, row["capture"])
        )
        found.append(table | {"wraps": True})
    return [*found, blocks.table_of("Ranks", view.table), *blocks.notes(job.notes.worded())]


def _link(run: str, every: list[CaptureRow], capture: CaptureRow | None) -> blocks.Link | None:
    """To the comparison with the healthy capture before it, if there is one."""

    def run_of(each: CaptureRow) -> str:
        return str(PurePosixPath(run, "captures", f"{each.number}-{each.reason}"))

    if not capture or capture.state != "reported":
        return None
    link = {"page": "overview", "run": run_of(capture), "rank": None, "steps": None}
    healthy = [each for each in every if each.reason == "healthy" and each.number < capture.number]
    if healthy and capture.reason != "healthy":
        link |= {"page": "compare", "old": run_of(healthy[-1])}
    return link
