"""What the pages about one run share: tables with their notes, and the frame around a page."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Concatenate, ParamSpec

from steplens.views.blocks import DataTable
from steplens.views.result import Result
from steplens.web.pages import blocks
from steplens.web.pages.blocks import FEW_ROWS, PageBlock, blocks_of, pick
from steplens.web.pages.links import Linker
from steplens.web.results import LIMITS, ServedRun

_Parameters = ParamSpec("_Parameters")
RunPage = Callable[Concatenate[ServedRun, _Parameters], list[PageBlock]]

# Beyond this, each analysis takes long enough that a page should not wait for all of them.
_MAX_ENTRIES_AT_ONCE = 500_000


def run_page(page: RunPage[_Parameters]) -> RunPage[_Parameters]:
    """Puts what is wrong with the run itself above everything, and its other notes last."""

    @wraps(page)
    def framed(
        run: ServedRun, /, *arguments: _Parameters.args, **keywords: _Parameters.kwargs
    ) -> list[PageBlock]:
        notes = run.dataset.notes().formatted()
        return blocks.framed(page(run, *arguments, **keywords), notes)

    return framed


def is_deferred(run: ServedRun) -> bool:
    entries = sum(part.info.entries for part in run.dataset.parts)
    return run.may_defer and entries > _MAX_ENTRIES_AT_ONCE


def later(
    run: ServedRun, title: str, section: Callable[..., list[PageBlock]], **typed: str
) -> list[PageBlock]:
    """A section or, in a large run, a place for it that the browser then fills."""
    if is_deferred(run):
        return [blocks.placeholder(title, section.__name__)]
    return section(run, **typed)


def own_notes(run: ServedRun, result: Result) -> PageBlock:
    """What to add to a block so that the analysis's notes stand beside its figures."""
    of_run = set(run.dataset.notes().formatted())
    return {"notes": blocks.note_items(note for note in result.notes if note not in of_run)}


def csv_of(run: ServedRun, operation: str, total: int = 0, **arguments: object) -> PageBlock:
    """What to add to a table so that it offers the operation's `total` rows as CSV."""
    narrowing = {"run": run.name, "rank": run.rank, "steps": run.steps, "step_marker": run.marker}
    url = blocks.csv_url(operation, **narrowing, **arguments)
    return {"csv": url} | ({"csv_rows": LIMITS.rows} if total > LIMITS.rows else {})


def tables(
    run: ServedRun, title: str, operation: str, link: Linker | None, **arguments: object
) -> list[PageBlock]:
    """An analysis's table under its lines of text and its notes, or nothing if it has no rows."""
    result = run.result(operation, **arguments)
    described = blocks_of(result)
    lines = blocks.plain_lines(described)
    return [
        blocks.table(title, table, link, lines)
        | csv_of(run, operation, table.total_rows, **arguments)
        | own_notes(run, result)
        for table in pick(described, DataTable)
        if table.rows
    ]


def grouped_tables(
    run: ServedRun, title: str, full_title: str, operation: str, link: Linker | None = None
) -> list[PageBlock]:
    """An analysis's table. If it has many rows, a grouped one leads and the full one is folded."""
    result = run.result(operation)
    (few,) = pick(blocks_of(result, FEW_ROWS), DataTable)
    (full,) = pick(blocks_of(result), DataTable)
    each = blocks.table(title, full, link) | csv_of(run, operation, full.total_rows)
    if not few.remark:
        return [each] if full.rows else []
    folded: Mapping[str, object] = {"title": full_title, "lines": [], "folded": True}
    return [blocks.table(title, few, link), {**each, **folded}]
