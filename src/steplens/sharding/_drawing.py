"""Diagrams of a layout: a grid of shards, each with the devices that hold it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import Ints
from steplens.sharding._mesh import format_devices

_MAX_ROWS = 8
_MAX_COLUMNS = 8
_MAX_CELL_CHARS = 24
_ELLIPSIS = "…"


@dataclass(frozen=True)
class Diagram:
    title: str
    column_labels: list[str]
    row_labels: list[str]
    cells: list[list[str]]

    def to_text(self) -> str:
        columns = zip(self.column_labels, *self.cells, strict=True)
        widths = [max(map(len, column)) + 2 for column in columns]
        margin = max(map(len, self.row_labels))

        def line(label: str, edges: str, cells: list[str], fill: str = " ") -> str:
            inner = edges[1].join(c.center(w, fill) for c, w in zip(cells, widths, strict=True))
            return f"{label:>{margin}}{' ' if margin else ''}{edges[0]}{inner}{edges[2]}".rstrip()

        blank = [""] * len(widths)
        lines = [self.title, line("", "   ", self.column_labels)]
        for index, (label, cells) in enumerate(zip(self.row_labels, self.cells, strict=True)):
            lines += [line("", "├┼┤" if index else "┌┬┐", blank, "─"), line(label, "│││", cells)]
        return "\n".join(filter(None, [*lines, line("", "└┴┘", blank, "─")]))

    def to_html(self) -> str:
        from html import escape

        head = "".join(f"<th>{escape(label)}</th>" for label in ["", *self.column_labels])
        rows = [f"<tr>{head}</tr>"]
        for row, (label, cells) in enumerate(zip(self.row_labels, self.cells, strict=True)):
            boxes = (
                f'<td style="background:hsl({index * 137 % 360} 60% 55% / 0.3);'
                f'padding:1em;text-align:center">{escape(cell)}</td>'
                for index, cell in enumerate(cells, row * len(cells))
            )
            rows.append(f"<tr><th>{escape(label)}</th>{''.join(boxes)}</tr>")
        return f"<table><caption>{escape(self.title)}</caption>{''.join(rows)}</table>"


def build_diagram(
    title: str,
    spec: Sequence[Sequence[str]],
    counts: Sequence[int],
    bounds: Sequence[Ints] | None,
    holders: Ints,
) -> Diagram:
    """Lays the last dimension across and all the others down.

    `spec`, `counts` and `bounds` give each dimension's mesh axes, number of shards and shard
    boundaries. `holders` has device ids by shard, term and replica.
    """
    down = range(len(spec))[:-1]
    across = range(len(spec))[-1:]
    holders = holders.reshape(math.prod(counts[dim] for dim in down), -1, *holders.shape[1:])

    def label(dims: range, index: int | None) -> str:
        if index is None:
            return _ELLIPSIS
        indexes = zip(dims, np.unravel_index(index, [counts[dim] for dim in dims]), strict=True)
        if bounds is not None:
            return ", ".join(f"{bounds[dim][i]}:{bounds[dim][i + 1]}" for dim, i in indexes)
        return ", ".join(f"{'+'.join(spec[d])}={i}" for d, i in indexes if spec[d])

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return _ELLIPSIS
        text = " + ".join(format_devices(sorted(term)) for term in holders[row, column].tolist())
        return text if len(text) <= _MAX_CELL_CHARS else text[: _MAX_CELL_CHARS - 1] + _ELLIPSIS

    rows = _visible_indexes(holders.shape[0], _MAX_ROWS)
    columns = _visible_indexes(holders.shape[1], _MAX_COLUMNS)
    return Diagram(
        title,
        [label(across, column) for column in columns],
        [label(down, row) for row in rows],
        [[cell(row, column) for column in columns] for row in rows],
    )


def _visible_indexes(count: int, limit: int) -> list[int | None]:
    """The indexes to draw, with None where a run of them is left out."""
    return [*range(count)] if count <= limit else [*range(limit - 2), None, count - 1]
