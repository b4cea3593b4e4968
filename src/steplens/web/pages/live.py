"""The page of a monitored job, which the browser asks for again every few seconds."""

from operator import itemgetter
from pathlib import PurePosixPath

from steplens.ingest.library import Library
from steplens.monitor.folder import HEALTHY
from steplens.monitor.job import CaptureRow, read_job
from steplens.monitor.view import JobView
from steplens.views.blocks import Column, DataTable, TitledList
from steplens.web.pages import blocks
from steplens.web.pages.blocks import FEW_ROWS, PageBlock
from steplens.web.pages.links import Link
from steplens.web.results import RunName

_MAX_STACKS = 6
_EVENT_COLUMNS = [Column.text("text", "what"), Column("time", "when")]


def live(library: Library, run: RunName) -> list[PageBlock]:
    """A monitored job as it runs."""
    folder = library.monitor_folder(run)
    job = read_job(folder, folder.resolve().name)
    view = JobView(job, FEW_ROWS)
    page = [blocks.headline([view.headline]), *map(blocks.listing, view.stacks[:_MAX_STACKS])]
    if rest := view.stacks[_MAX_STACKS:]:
        lines = [f"{each.title}: {' ← '.join(each.lines)}" for each in rest]
        page.append(blocks.listing(TitledList("Other stacks", lines)))
    page += [blocks.figure(chart) for chart in (view.step_chart(), view.phase_chart()) if chart]
    rows = [
        {"time": time, "text": text.replace("\n", ". "), "link": _link(run, job.captures, capture)}
        for time, text, capture in reversed(view.events)
    ]
    if rows:
        table = DataTable.of_rows(rows, _EVENT_COLUMNS)
        page.append(blocks.table("Events", table, itemgetter("link")) | {"wraps": True})
    return blocks.framed([*page, blocks.table("Ranks", view.table)], job.notes.formatted())


def _link(run: str, captures: list[CaptureRow], capture: CaptureRow | None) -> Link | None:
    """Leads to the capture's comparison with the healthy one before it, or else to its overview."""

    def run_of(each: CaptureRow) -> str:
        return str(PurePosixPath(run, "captures", f"{each.number}-{each.reason}"))

    if not capture or capture.state != "reported":
        return None
    link = {"page": "overview", "run": run_of(capture), "rank": None, "steps": None}
    healthy = [each for each in captures if each.reason == HEALTHY and each.number < capture.number]
    if healthy and capture.reason != HEALTHY:
        link |= {"page": "compare", "old": run_of(healthy[-1])}
    return link
