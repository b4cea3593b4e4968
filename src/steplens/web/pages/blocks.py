"""Renders blocks as the JSON that `static/blocks.js` lays out, with links and controls."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from steplens.core.notes import Note, condense_notes
from steplens.views.blocks import (
    Block,
    DataTable,
    Display,
    Figure,
    Headline,
    Paragraph,
    Row,
    TitledList,
    Tone,
)
from steplens.views.charts import Chart
from steplens.views.result import Result
from steplens.views.text import printable

PageBlock = dict[str, Any]
Link = Mapping[str, object]
"""What to change in the page's address."""
Linker = Callable[[Any], Link | None]
_Block = TypeVar("_Block")

FEW_ROWS = 16
MAX_ROWS = 2000
_MAX_CELL_CHARS = 600


def blocks_of(result: Result, top: int = MAX_ROWS) -> list[Block]:
    return list(result.blocks(Display(top)))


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
    """`link` makes a link of each of the chart's points. `hint` replaces the chart's caption."""

    def links(point: Any) -> Any:
        if isinstance(point, list):
            return list(map(links, point))
        return link(point) if link and point is not None else None

    caption = hint or chart.caption
    return {
        "type": "figure",
        "title": chart.title,
        "figure": chart.spec,
        "links": links(list(chart.points)) if link else None,
        "lines": [caption] if caption else [],
    }


def table(
    title: str, block: DataTable, link: Linker | None = None, lines: Sequence[str] = ()
) -> PageBlock:
    """`link` makes a link of each row. `lines` stand above the table."""
    rendered = {
        "type": "table",
        "title": title,
        "columns": [{"title": column.title, "text": column.is_text} for column in block.columns],
        "rows": [
            {
                "cells": [printable(c.cell(row)[:_MAX_CELL_CHARS]) for c in block.columns],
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


def _sort_key(value: object) -> float | str | None:
    """The value by which the browser sorts and searches a cell."""
    if isinstance(value, int | float):
        return float(value) if math.isfinite(value) else None
    return None if value is None else printable(str(value)[:_MAX_CELL_CHARS])


def notes(*results: Iterable[Note]) -> list[PageBlock]:
    """One block of the distinct notes, warnings first, or no block if there is no note."""
    distinct = condense_notes(dict.fromkeys(note for each in results for note in each))
    distinct.sort(key=lambda note: note.level != "warning")
    items = [{"text": printable(note.message), "level": note.level} for note in distinct]
    return [{"type": "notes", "title": "Notes", "items": items}] if items else []


def empty(title: str, advice: str) -> PageBlock:
    return {"type": "empty", "text": title, "lines": [advice]}


def failure(title: str, error: Exception) -> PageBlock:
    """Goes under the form or the query, which must stay on the page to be corrected."""
    return empty(title, str(error)) | {"tone": "bad"}


def choice(title: str, name: str, options: Mapping[str, str], value: str | None) -> PageBlock:
    """Buttons that set the parameter `name`. `options` maps each value to its label."""
    control = {"name": name, "options": list(options.items()), "value": value}
    return {"type": "choice", "title": title, **control}


def form(title: str, fields: Sequence[PageBlock], action: str) -> PageBlock:
    return {"type": "form", "title": title, "fields": fields, "action": action}


def field(title: str, name: str, value: object, hint: str = "", **more: object) -> PageBlock:
    """`more` may give `options` to choose from, `suggestions`, or `rows` for a long text."""
    text = "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return {"title": title, "name": name, "value": text, "hint": hint, **more}


def csv_url(operation: str, **parameters: object) -> str:
    query = {key: value for key, value in parameters.items() if value is not None}
    return f"api/{operation}?{urlencode(query | {'format': 'csv'})}"


def search_link(name: str | None) -> Link | None:
    return {"page": "timeline", "search": name[:_MAX_CELL_CHARS]} if name else None


def name_link(row: Row) -> Link | None:
    return search_link(row["name"])


def step_link(row: Row) -> Link:
    where = f"{row['rank']}:{row['capture']}:{row['start_ns']}:{row['duration_ns']}"
    return {"page": "timeline", "show": where}


def event_link(rank: object, capture: object, event: object) -> Link:
    return {"page": "timeline", "event": f"{rank}:{capture}:{event}"}
