"""Renders blocks as the JSON that `static/blocks.js` lays out, with links and controls."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from steplens.core.notes import Note, condense_notes
from steplens.views.blocks import (
    Block,
    Column,
    DataTable,
    Display,
    Figure,
    Headline,
    Paragraph,
    TitledList,
    Tone,
)
from steplens.views.charts import Chart
from steplens.views.result import Result
from steplens.views.text import printable, truncate
from steplens.web.pages.links import Link, Linker
from steplens.web.pages.wording import reword

PageBlock = dict[str, Any]
_Block = TypeVar("_Block")

FEW_ROWS = 16
MAX_ROWS = 2000
_MAX_CELL_CHARS = 600
_LINE_CHARS = 140


def blocks_of(result: Result, top: int = MAX_ROWS) -> list[Block]:
    return list(result.blocks(Display(top, _LINE_CHARS)))


def pick(blocks: Iterable[Block], block_type: type[_Block]) -> list[_Block]:
    return [block for block in blocks if isinstance(block, block_type)]


def draw(blocks: Iterable[Block]) -> list[Chart]:
    """The chart of each figure that has something to draw."""
    return [chart for each in pick(blocks, Figure) if (chart := each.draw())]


def plain_lines(blocks: Iterable[Block]) -> list[str]:
    """The text of the headlines and paragraphs, without blank lines."""
    lines = []
    for block in blocks:
        if isinstance(block, Headline):
            lines += [printable(block.text), *(line.plain for line in block.lines)]
        elif isinstance(block, Paragraph) and block.plain:
            lines.append(" " * (block.indent or 0) + block.plain)
    return lines


def headline(blocks: Iterable[Block], tone: Tone | None = None) -> PageBlock:
    """The first headline among the blocks, in its own tone unless another is given."""
    block = pick(blocks, Headline)[0]
    text, *lines = plain_lines([block])
    if tone is None:
        tone = "" if block.tone == "warning" else block.tone
    return {"type": "headline", "text": text, "lines": lines, "tone": tone}


def listing(block: TitledList) -> PageBlock:
    return {"type": "list", "title": block.title, "lines": list(map(printable, block.lines))}


def figure(chart: Chart, link: Linker | None = None, hint: str = "") -> PageBlock:
    """`link` makes a link of each of the chart's points. `hint` follows the chart's caption."""

    def links(point: Any) -> Any:
        if isinstance(point, list):
            return list(map(links, point))
        return link(point) if link and point is not None else None

    return {
        "type": "figure",
        "title": chart.title,
        "figure": chart.spec,
        "links": links(list(chart.points)) if link else None,
        "lines": list(filter(None, (chart.caption, hint))),
    }


def table(
    title: str, block: DataTable, link: Linker | None = None, lines: Sequence[str] = ()
) -> PageBlock:
    """`link` makes a link of each row. `lines` stand above the table."""
    rendered = {
        "type": "table",
        "title": title,
        "columns": [
            {"title": c.title, "text": c.is_text, "heading": _heading(c)} for c in block.columns
        ],
        "rows": [
            {
                "cells": [printable(truncate(c.cell(row), _MAX_CELL_CHARS)) for c in block.columns],
                "keys": [_sort_key(row[column.field]) for column in block.columns],
                "link": link and link(row),
            }
            for row in block.rows[:MAX_ROWS]
        ],
        "total": block.total_rows,
        "lines": list(lines),
    }
    if block.remark:
        rendered["marked"] = list(block.outliers)
        rendered["lines"] = [*lines, f"{block.remark.capitalize()}."]
    return rendered


def _heading(column: Column) -> str:
    """Its name in a CSV, whose numbers are bare. The names of fields carry their units."""
    return column.title if column.is_text and column.title else column.field


def _sort_key(value: object) -> float | str | None:
    """The value by which the browser sorts and searches a cell."""
    if isinstance(value, int | float):
        return float(value) if math.isfinite(value) else None
    return None if value is None else printable(truncate(str(value), _MAX_CELL_CHARS))


def note_items(notes: Iterable[Note]) -> list[dict[str, str]]:
    """The distinct notes, warnings first."""
    distinct = condense_notes(dict.fromkeys(notes))
    distinct.sort(key=lambda note: note.level != "warning")
    return [{"text": printable(note.message), "level": note.level} for note in distinct]


def framed(
    page: Sequence[PageBlock], notes: Iterable[Note], boxes: Mapping[str, str] = {}
) -> list[PageBlock]:
    """A page under a run's warnings and over its other notes, worded for the page's controls.

    A warning stands beside every figure that it spoils, and any other note beside the first.
    """
    items = note_items(notes)
    warnings = [item for item in items if item["level"] == "warning"]
    others = items[len(warnings) :]
    first = [{"type": "warnings", "notes": warnings}] if warnings else []
    last = [{"type": "notes", "title": "About this run", "notes": others}] if others else []
    said = set[str]()

    def reworded(block: PageBlock) -> PageBlock:
        block = dict(block)
        if block["type"] == "code":
            # Commands stay as they are, but a sentence may stand among them.
            lines = block["lines"]
            return block | {"lines": [reword(x, boxes) if x.endswith(".") else x for x in lines]}
        for key in {"text", "fix"} & block.keys():
            block[key] = reword(block[key], boxes)
        if "lines" in block:
            block["lines"] = [reword(line, boxes) for line in block["lines"]]
        if "notes" in block:
            new = [n for n in block["notes"] if n["level"] == "warning" or n["text"] not in said]
            said.update(note["text"] for note in new)
            block["notes"] = [note | {"text": reword(note["text"], boxes)} for note in new]
        if block["type"] in ("findings", "later") and "items" in block:
            block["items"] = [reworded({"type": "", **item}) for item in block["items"]]
        return block

    return list(map(reworded, [*first, *page, *last]))


def placeholder(title: str, section: str) -> PageBlock:
    """The browser puts that section here. Until then it shows the `lines`, and any `items`."""
    return {"type": "later", "title": title, "section": section, "lines": ["Working it out…"]}


def trail(steps: Iterable[tuple[str, Link]]) -> PageBlock:
    """The way back up from a part of something, ending at the part that is shown."""
    return {"type": "trail", "items": [{"text": printable(t), "link": link} for t, link in steps]}


def empty(title: str, *advice: str) -> PageBlock:
    return {"type": "empty", "text": printable(title), "lines": list(map(printable, advice))}


def failure(title: str, error: Exception) -> PageBlock:
    """Goes under the control, which must stay on the page to be corrected."""
    return empty(title, str(error)) | {"tone": "bad"}


def choice(
    title: str,
    name: str,
    options: Mapping[str, str],
    value: str | None,
    resets: Sequence[str] = (),
) -> PageBlock:
    """Buttons that set the parameter `name`, and clear those that depend on it.

    `options` maps each value to its label.
    """
    control = {"name": name, "options": list(options.items()), "value": value, "resets": resets}
    return {"type": "choice", "title": title, **control}


def csv_url(operation: str, **parameters: object) -> str:
    query = {key: value for key, value in parameters.items() if value is not None}
    return f"api/{operation}?{urlencode(query | {'format': 'csv'})}"
