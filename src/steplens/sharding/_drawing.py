"""Pictures of a layout: a grid of shards, each with the devices that hold it."""

import math
from dataclasses import dataclass
from html import escape

import numpy as np

from steplens.sharding._devices import format_devices
from steplens.sharding._layout import Layout
from steplens.sharding._splits import Shape

_MAX_ROWS = 8
_MAX_COLUMNS = 8
_WIDEST_CELL = 24
_GAP = "…"


@dataclass(frozen=True)
class _Picture:
    title: str
    column_labels: list[str]
    row_labels: list[str]
    cells: list[list[str]]


def as_text(layout: Layout, shape: Shape | None) -> str:
    picture = _picture(layout, shape)
    columns = zip(picture.column_labels, *picture.cells, strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    margin = max(map(len, picture.row_labels))

    def line(label: str, edges: str, cells: list[str], fill: str = " ") -> str:
        inner = edges[1].join(c.center(w, fill) for c, w in zip(cells, widths, strict=True))
        return f"{label:>{margin}}{' ' * bool(margin)}{edges[0]}{inner}{edges[2]}".rstrip()

    blank = [""] * len(widths)
    lines = [picture.title, line("", "   ", picture.column_labels)]
    for index, (label, cells) in enumerate(zip(picture.row_labels, picture.cells, strict=True)):
        lines += [line("", "├┼┤" if index else "┌┬┐", blank, "─"), line(label, "│││", cells)]
    return "\n".join(filter(None, [*lines, line("", "└┴┘", blank, "─")]))


def as_html(layout: Layout) -> str:
    picture = _picture(layout, None)
    head = "".join(f"<th>{escape(label)}</th>" for label in ["", *picture.column_labels])
    rows = [f"<tr>{head}</tr>"]
    for row, (label, cells) in enumerate(zip(picture.row_labels, picture.cells, strict=True)):
        boxes = (
            f'<td style="background:hsl({(row * len(cells) + column) * 137 % 360} 60% 55% / 0.3);'
            f'padding:1em;text-align:center">{escape(cell)}</td>'
            for column, cell in enumerate(cells)
        )
        rows.append(f"<tr><th>{escape(label)}</th>{''.join(boxes)}</tr>")
    return f"<table><caption>{escape(picture.title)}</caption>{''.join(rows)}</table>"


def _picture(layout: Layout, shape: Shape | None) -> _Picture:
    """The last dimension runs across, and all the others down."""
    counts = [layout.num_shards(dim) for dim in range(layout.rank)]
    bounds = None if shape is None else layout._edges(shape)
    down, across = range(max(layout.rank - 1, 0)), range(layout.rank)[-1:]
    holders = layout._holders()
    holders = holders.reshape(math.prod(counts[dim] for dim in down), -1, *holders.shape[1:])

    def label(dims: range, index: int | None) -> str:
        if index is None:
            return _GAP
        place = zip(dims, np.unravel_index(index, [counts[dim] for dim in dims]), strict=True)
        if bounds is not None:
            return ", ".join(f"{bounds[dim][i]}:{bounds[dim][i + 1]}" for dim, i in place)
        return ", ".join(f"{'+'.join(layout.spec[d])}={i}" for d, i in place if layout.spec[d])

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return _GAP
        text = " + ".join(format_devices(sorted(term)) for term in holders[row, column].tolist())
        return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 1] + _GAP

    rows, columns = _shown(holders.shape[0], _MAX_ROWS), _shown(holders.shape[1], _MAX_COLUMNS)
    return _Picture(
        f"{layout} on {layout.mesh}".strip(),
        [label(across, column) for column in columns],
        [label(down, row) for row in rows],
        [[cell(row, column) for column in columns] for row in rows],
    )


def _shown(count: int, most: int) -> list[int | None]:
    return [*range(count)] if count <= most else [*range(most - 2), None, count - 1]
