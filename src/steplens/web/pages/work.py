"""The pages of a run's ops and kernels, and of SQL over its tables."""

from collections import Counter
from typing import Annotated, Literal

import numpy as np

from steplens.api.analyses import BY
from steplens.api.operation import Option
from steplens.core.errors import SteplensError
from steplens.devices.hardware import catalogue
from steplens.store.schema import CAPTURED, POINTS, Kind
from steplens.views.blocks import Row, TitledList
from steplens.views.ops import flame_graph
from steplens.views.text import printable
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import FEW_ROWS, PageBlock, blocks_of, draw, pick
from steplens.web.pages.links import Link
from steplens.web.pages.sections import later, own_notes, run_page, tables
from steplens.web.results import LIMITS, ServedRun

_MAX_CAPTURES_FOR_NAMES = 16
_EXAMPLE_QUERY = """select name, kind, count(*) as calls, sum(duration_ns) as total_ns
from events group by all order by total_ns desc limit 50"""


@run_page
def operators(
    run: ServedRun, by: Annotated[Literal["name", "shape", "stack"], BY] = "name"
) -> list[PageBlock]:
    """Host ops, by name, shape or stack, a flame graph, and the regions and modules."""
    options = {"name": "Name", "shape": "Name and shape", "stack": "Name and stack"}
    if ops := tables(run, "Operators", "ops", links.op, by=by):
        ops[0]["lines"].insert(0, _totals_line(run))
        page = [blocks.choice("Group by", "by", options, by), *ops, *later(run, "Stacks", flame)]
    else:
        page = [blocks.empty("This run has no ops") | own_notes(run, run.result("ops", by=by))]
    return page + later(run, "Regions", regions) + later(run, "Modules", modules)


def _totals_line(run: ServedRun) -> str:
    count = len(run.dataset.parts[0].stored.load().devices)
    devices = f", and over a rank's {count:,} devices" if count > 1 else ""
    steps = "the chosen steps" if run.steps else "the whole capture"
    return f"Totals over {steps}{devices}. Times per step are on the Breakdown page."


def flame(run: ServedRun) -> list[PageBlock]:
    """The flame graph, if the run has stacks."""
    chart = flame_graph(run.result("ops", by="stack").source)
    return [blocks.figure(chart)] if chart else []


def regions(run: ServedRun) -> list[PageBlock]:
    """The tree of annotations."""
    return tables(run, "Regions", "regions", links.region, by="path")


def modules(run: ServedRun) -> list[PageBlock]:
    """The tree of modules or name scopes."""
    return tables(run, "Modules", "modules", links.module)


@run_page
def kernels(
    run: ServedRun, /, by: Annotated[Literal["name", "op"], BY] = "name", **typed: str
) -> list[PageBlock]:
    """Kernels, their use of tensor cores, and the roofline."""
    result = run.result("kernels", by=by, copies=True)
    rows_by_name = Counter(result.source["name"].to_list())

    def link(row: Row) -> Link:
        if by == "name":
            return links.kernel(row, rows_by_name[row["name"]] > 1)
        return links.kernel_of_op(row)

    page = [blocks.empty("This run has no GPU kernels", "Its work is on the Operators page.")]
    if listed := tables(run, "Kernels", "kernels", link, by=by, copies=True):
        listed[0]["lines"].insert(0, _totals_line(run))
        choice = blocks.choice("Group by", "by", {"name": "Kernel", "op": "Kernel and op"}, by)
        page = [*map(blocks.figure, draw(blocks_of(result, FEW_ROWS))), choice, *listed]
    return page + later(run, "Roofline", roofline, **typed)


def roofline(run: ServedRun, **typed: str) -> list[PageBlock]:
    """Each op against the peaks of the traced device, or of a chosen one."""
    device = typed.get("device") or None
    names = {"": "The traced device"} | {each.name: each.name for each in catalogue()}
    menu = blocks.choice("Peaks of", "device", names, device or "") | {"as_menu": True}
    try:
        result = run.result("roofline", device=device)
    except SteplensError as error:
        return [menu, blocks.failure("There is no roofline", error)]
    if not (listed := tables(run, "Ops against the peaks", "roofline", links.rated, device=device)):
        return [blocks.empty("There is no roofline") | own_notes(run, result)]
    described = blocks_of(result)
    figures = [
        blocks.figure(each, links.rated) | own_notes(run, result) for each in draw(described)
    ]
    return [menu, *figures, *map(blocks.listing, pick(described, TitledList)), *listed]


@run_page
def sql(
    run: ServedRun, query: Annotated[str, Option("One DuckDB query.")] = _EXAMPLE_QUERY
) -> list[PageBlock]:
    """Read-only SQL over the run's tables."""
    hint = "Ctrl+Enter runs it. Try SHOW TABLES, or DESCRIBE events."
    editor = {"type": "editor", "title": "Query", "name": "query", "value": query, "lines": [hint]}
    try:
        found = tables(run, "Result", "sql", lambda row: _query_row_link(row, run), query=query)
    except SteplensError as error:
        return [editor | {"error": printable(str(error))}]
    for table in found:
        if table["total"] > LIMITS.rows:
            table |= {"total": LIMITS.rows, "is_endless": True}
    return [editor, *(found or [blocks.empty("No rows", "The query ran, and matched nothing.")])]


def _query_row_link(row: Row, run: ServedRun) -> Link | None:
    """Links a row that is an event to that event, and one with an event's name to a search."""
    event = [row.get(key) for key in ("rank", "capture", "id")]
    if "duration_ns" in row and all(isinstance(each, int) for each in event):
        return links.event(*event)
    name = row.get("name")
    is_name = isinstance(name, str) and name in run.cached("names", lambda: _drawn_names(run))
    return links.events(named=name) if is_name else None


def _drawn_names(run: ServedRun) -> set[str]:
    """The names that the timeline draws, in the first captures. A track's name is no event's."""
    names = set[str]()
    for part in run.dataset.parts[:_MAX_CAPTURES_FOR_NAMES]:
        events = part.stored.load().events
        drawn = events.name.take(np.flatnonzero(~events.is_kind(Kind.PROFILER, *POINTS, *CAPTURED)))
        names.update(drawn.values[code] for code in drawn.used().tolist())
    return names
