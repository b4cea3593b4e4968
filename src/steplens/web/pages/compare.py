"""The page that compares a run with an older one."""

from operator import itemgetter
from typing import Annotated, Literal

from steplens.analysis.compare.attribution import ChangeRow
from steplens.analysis.compare.pairing import COMPILED, LAUNCHING
from steplens.analysis.step_profile.model import WORK_PARTS, StepPart
from steplens.api.analyses import BY
from steplens.api.operation import Option, RankList, StepList
from steplens.core.errors import SteplensError
from steplens.core.units import format_change
from steplens.ingest.library import Library
from steplens.views.blocks import Column, DataTable, TitledList
from steplens.views.compare import describe_cause
from steplens.views.result import Result
from steplens.views.text import printable
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.links import Link
from steplens.web.results import RunName, result_of_runs

_MAX_WATERFALL_CAUSES = 10
_SETUP = "Setup"
_LEVELS = {"phase": "Phase", "module": "Module", "op": "Op", "kernel": "Kernel"}
_FINER_LEVEL = {"phase": "op", "module": "op", "op": "kernel"}
_CAUSE_COLUMNS = [
    Column("delta_ns", "change", format_change),
    Column.time("margin_ns", "±"),
    Column.text("phase", "phase"),
    Column.text("name", "where"),
    Column.time("old_ns", "old"),
    Column.time("new_ns", "new"),
    Column.text("story", "what happened"),
]


def compare(
    library: Library,
    run: RunName,
    rank: RankList = None,
    steps: StepList = None,
    old: Annotated[str | None, Option("The run to compare this one with.")] = None,
    by: Annotated[Literal["op", "kernel", "module", "phase"], BY] = "op",
    within: Annotated[str | None, Option("Only the rows of this phase, module or op.")] = None,
) -> list[PageBlock]:
    """What changed from another run to this one."""
    others = {name: name for name in library.runs() if name != run}
    old = None if old == run and others else old
    if not others and old is None:
        return [blocks.empty("There is no other run here", "Serve a folder that holds several.")]
    menu = blocks.choice("Compare with the older run", "old", others, old, ["within"]) | {
        "as_menu": True
    }
    if old is None:
        return [menu, blocks.empty("Choose the older run", "This run is taken as the newer one.")]
    try:
        result = result_of_runs(library, "compare", rank, steps, old=[old], new=[run], by=by)
    except SteplensError as error:
        return [menu, blocks.failure("These runs cannot be compared", error)]
    narrowing = {"rank": rank, "steps": steps, "step_marker": library.step_marker}
    csv = blocks.csv_url("compare", old=old, new=run, by=by, **narrowing)
    headline, *rest = comparison_page(result, by, within, None if within else csv, old)
    both = ("Show the two timelines, one above the other", {"page": "timeline", "below": old})
    levels = blocks.choice("Causes by", "by", _LEVELS, by, ["within"])
    return [menu, headline | {"action": both}, levels, *rest]


def comparison_page(
    result: Result,
    by: str,
    within: str | None = None,
    csv: str | None = None,
    old_run: str | None = None,
) -> list[PageBlock]:
    """The page without its controls, as the report has it too."""
    described = blocks.blocks_of(result, _MAX_WATERFALL_CAUSES)
    _, causes = result.source
    page = [blocks.headline(described) | {"notes": blocks.note_items(result.notes)}]
    lists = blocks.pick(described, TitledList)
    # Another device or job size explains more than any cause below it.
    page[0]["lines"] += [
        f"Setup: {printable(line)}" for each in lists if each.title == _SETUP for line in each.lines
    ]
    if result.scalars["delta_ns"] is not None and not within:
        targets = {(row.name, row.delta_ns): _cause_link(row, by, old_run) for row in causes}
        (waterfall,) = blocks.draw(described)
        hint = "Click a cause to look into it."
        page.append(blocks.figure(waterfall, lambda c: targets.get((c.name, c.delta_ns)), hint))
    rows = [
        vars(row) | {"story": describe_cause(row), "link": _cause_link(row, by, old_run)}
        for row in causes
        if row.delta_ns and within in (None, row.phase, row.module, row.op, "whole step")
    ]
    if rows:
        title = f"Causes within {within}" if within else "All causes"
        table = DataTable.of_rows(rows, _CAUSE_COLUMNS)
        page.append(blocks.table(title, table, itemgetter("link")) | {"csv": csv})
    elif within:
        page.append(blocks.empty(f"Nothing changed within {within}", "Choose a level above."))
    page += [blocks.listing(each) | {"half": True} for each in lists if each.title != _SETUP]
    return blocks.framed(page, ())


def _cause_link(row: ChangeRow, by: str, old_run: str | None) -> Link | None:
    """Leads to the finer causes within this one, or from the finest to the timeline."""
    if by in _FINER_LEVEL and (by != "op" or (row.op and row.part in WORK_PARTS)):
        return {"by": _FINER_LEVEL[by], "within": row.name}
    is_gone = row.change == "gone" or (row.old_ns and not row.new_ns)
    kernel = row.old_kernel if is_gone else row.new_kernel
    if not kernel and row.part in WORK_PARTS and row.name != row.op:
        kernel = row.name
    is_event = row.op and row.op not in (COMPILED, LAUNCHING)
    if not (is_event or kernel) or row.part == StepPart.QUEUE:
        return None
    link = links.events(compared=row.op, **({"kernel": kernel} if kernel else {}))
    return {**link, "run": old_run} if is_gone else link
