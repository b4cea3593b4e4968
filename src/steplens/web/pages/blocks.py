"""What a page is made of. The browser lays these out, and knows nothing of any analysis."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from steplens.core.notes import Note, condensed
from steplens.views.figures import Figure
from steplens.views.names import printable
from steplens.views.table import UNKNOWN, Column, TableView

Block = dict[str, Any]
Link = Mapping[str, object]
"""What to change in the page's address."""
Linker = Callable[[Mapping[str, Any]], Link | None]

FEW_ROWS, MAX_ROWS, _LONGEST_CELL = 16, 2000, 600


def csv_link(name: str, **parameters: object) -> str:
    given = {key: value for key, value in parameters.items() if value is not None}
    return f"api/{name}?{urlencode(given | {'format': 'csv'})}"


def headline(text: str, lines: Iterable[str] = (), tone: str = "") -> Block:
    return {
        "type": "headline",
        "text": printable(text),
        "lines": list(map(printable, lines)),
        "tone": tone,
    }


def empty(title: str, advice: str) -> Block:
    return {"type": "empty", "text": title, "lines": [advice]}


def listing(title: str, lines: Iterable[str]) -> Block:
    return {"type": "list", "title": title, "lines": list(map(printable, lines))}


def figure(title: str, drawn: Figure, links: Sequence[Any] | None = None, hint: str = "") -> Block:
    """`links` has one for each point of a trace, and for a heat map a list for each row."""
    return {
        "type": "figure",
        "title": title,
        "figure": drawn,
        "links": links,
        "lines": [hint] * bool(hint),
    }


def choice(title: str, name: str, options: Mapping[str, str], value: str | None) -> Block:
    return {
        "type": "choice",
        "title": title,
        "name": name,
        "options": list(options.items()),
        "value": value,
    }


def notes(every: Iterable[Note]) -> list[Block]:
    distinct = sorted(condensed(dict.fromkeys(every)), key=lambda note: note.level != "warning")
    items = [{"text": printable(note.message), "level": note.level} for note in distinct]
    return [{"type": "notes", "title": "Notes", "items": items}] if items else []


def table(
    title: str,
    columns: Sequence[Column],
    rows: Sequence[Mapping[str, Any]],
    link: Linker | None = None,
) -> Block:
    return {
        "type": "table",
        "title": title,
        "columns": [{"title": column.title, "text": column.is_text} for column in columns],
        "rows": [
            {
                "cells": [_cell(column, row[column.field]) for column in columns],
                "keys": [_key(row[column.field]) for column in columns],
                "link": link and link(row),
            }
            for row in rows[:MAX_ROWS]
        ],
        "total": len(rows),
    }


def table_of(title: str, view: TableView, link: Linker | None = None) -> Block:
    block = table(title, view.columns, view.rows, link) | {"total": view.total_rows, "lines": []}
    if view.remark:
        block |= {"marked": list(view.marked), "lines": [f"{view.remark.capitalize()}."]}
    return block


def _cell(column: Column, value: object) -> str:
    return UNKNOWN if value is None else printable(column.format(value)[:_LONGEST_CELL])


def _key(value: object) -> float | str | None:
    """What a row is sorted and searched by."""
    if isinstance(value, int | float):
        return float(value) if math.isfinite(value) else None
    return None if value is None else printable(str(value)[:_LONGEST_CELL])


def to_name(name: str | None) -> Link | None:
    return {"page": "timeline", "search": name[:_LONGEST_CELL]} if name else None


def by_name(row: Mapping[str, Any]) -> Link | None:
    return to_name(row["name"])


def to_step(row: Mapping[str, Any]) -> Link:
    where = f"{row['rank']}:{row['capture']}:{row['start_ns']}:{row['duration_ns']}"
    return {"page": "timeline", "show": where}
