"""The page that compares this run with another."""

from operator import itemgetter
from typing import Annotated, Literal

from steplens.analysis.compare.pairing import without_vendor
from steplens.analysis.compare.rows import Row
from steplens.analysis.step_profile.model import WORK
from steplens.api.declaration import About, Answer
from steplens.core.units import format_change
from steplens.views import figures
from steplens.views.causes import story
from steplens.views.compare_layout import ComparisonView
from steplens.views.table import Column, time_column
from steplens.web.answers import answer_across
from steplens.web.library import Library
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.parameters import Ranks, RunName, StepNumbers

_IN_WATERFALL = 10
_LEVELS = {"phase": "Phase", "module": "Module", "op": "Op", "kernel": "Kernel"}
_FINER = {"phase": "op", "module": "op", "op": "kernel"}
_TONES = {"slower": "bad", "faster": "good"}
_COLUMNS = [
    Column("delta_ns", "change", format_change),
    time_column("margin_ns", "±"),
    Column("phase", "phase", is_text=True),
    Column("name", "where", is_text=True),
    time_column("old_ns", "old"),
    time_column("new_ns", "new"),
    Column("story", "what happened", is_text=True),
]


def compare(
    library: Library,
    run: RunName,
    rank: Ranks = None,
    steps: StepNumbers = None,
    old: Annotated[str | None, About("The run to compare this one with.")] = None,
    by: Annotated[Literal["op", "kernel", "module", "phase"], About("What makes a row.")] = "op",
    within: Annotated[str | None, About("Only the rows of this phase, module or op.")] = None,
) -> list[Block]:
    """What changed from another run to this one."""
    others = {name: name for name in library.runs() if name != run}
    if not others:
        return [blocks.empty("There is no other run here", "Serve a folder that holds several.")]
    chooser = blocks.choice("Compare with the older run", "old", others, old) | {"as_menu": True}
    if old is None:
        return [
            chooser,
            blocks.empty("Choose the older run", "This run is taken as the newer one."),
        ]
    answer = answer_across(library, "compare", rank, steps, old=[old], new=[run], by=by)
    csv = blocks.csv_link("compare", old=old, new=run, by=by, rank=rank, steps=steps)
    first, *rest = comparison_blocks(answer, by, within, csv, old)
    return [
        chooser,
        first,
        blocks.choice("Causes by", "by", _LEVELS, by) | {"resets": "within"},
        *rest,
    ]


def comparison_blocks(
    answer: Answer,
    by: str,
    within: str | None = None,
    csv: str | None = None,
    old: str | None = None,
) -> list[Block]:
    view = answer.view(_IN_WATERFALL)
    assert isinstance(view, ComparisonView)
    report, rows = view.report, view.report.difference.rows

    def deeper(row: Row) -> blocks.Link | None:
        if by in _FINER and (by != "op" or (row.op and row.part in WORK)):
            return {"by": _FINER[by], "within": row.name}
        # A row may carry the other side's name for its work.
        link = blocks.to_name(without_vendor(row.new_kernel or row.op or ""))
        if row.change == "gone":
            link = blocks.to_name(row.old_kernel or row.op)
            return link and {**link, "run": old}
        return link

    found = [
        blocks.headline(report.headline, report.support, _TONES.get(report.difference.verdict, ""))
    ]
    if report.difference.delta_ns is not None and not within:
        named = {(row.name, row.delta_ns): deeper(row) for row in rows}
        links = [None, *(named.get((line.name, line.delta_ns)) for line in report.causes), None]
        found += [
            blocks.figure(
                "From old to new",
                figures.waterfall(report),
                links,
                "Click a cause to look into it.",
            )
        ]
    if shown := [
        vars(row) | {"story": story(row), "link": deeper(row)}
        for row in rows
        if row.delta_ns and _is_in(row, within)
    ]:
        columns = [c for c in _COLUMNS if any(row[c.field] is not None for row in shown)]
        title = f"Causes within {within}" if within else "All causes"
        found += [blocks.table(title, columns, shown, itemgetter("link")) | {"csv": csv}]
    found += [blocks.listing(each.title, each.lines) | {"half": True} for each in report.sections]
    return found + blocks.notes(answer.notes)


def _is_in(row: Row, within: str | None) -> bool:
    return within in (None, row.phase, row.module, row.op, "whole step")
