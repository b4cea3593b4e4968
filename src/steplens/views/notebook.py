"""Renders blocks as HTML for a notebook. It has no scripts, and all text is escaped."""

import html
from collections.abc import Iterable

from steplens.views.blocks import Block, DataTable, Figure, FindingList, Paragraph, paragraphs
from steplens.views.text import truncate

_CELL_CSS = "white-space:pre;padding:0.2em 0.5em"
_MAX_CELL_CHARS = 80
# These colours can be read on a light and on a dark background.
_CSS = {
    "bold": "font-weight:600",
    "dim": "opacity:.65",
    "red": "color:#e2654f",
    "green": "color:#2f9e73",
    "yellow": "color:#c28a00",
    "magenta": "color:#9b6bd6",
    "cyan": "color:#2aa3bd",
    "bright_black": "color:#a3abb8",
}
_MONOSPACE = "font-family:Menlo,Consolas,monospace;line-height:1.25;margin:0"


def render_html(blocks: Iterable[Block]) -> str:
    return f'<div class="steplens" style="line-height:1.5">{"".join(map(_block, blocks))}</div>'


def _block(block: Block) -> str:
    if isinstance(block, DataTable):
        return _table(block)
    lines = "".join(map(_paragraph, paragraphs(block)))
    is_aligned_by_spaces = lines and isinstance(block, Figure | FindingList)
    return f'<pre style="{_MONOSPACE}">{lines}</pre>' if is_aligned_by_spaces else lines


def _css(style: str) -> str:
    return ";".join(_CSS.get(word, "") for word in style.split())


def _paragraph(paragraph: Paragraph) -> str:
    content = "".join(
        f'<span style="{_css(style)}">{html.escape(text)}</span>' if style else html.escape(text)
        for text, style in paragraph.spans
    )
    layout = f"white-space:pre-wrap;min-height:.6em;padding-left:{paragraph.indent or 0}ch"
    return f'<div style="{layout};{_css(paragraph.style)}">{content}</div>'


def _table(table: DataTable) -> str:
    if not table.rows:
        return _paragraph(Paragraph("No rows."))

    def row_html(tag: str, texts: Iterable[str], style: str = "") -> str:
        cells = (
            f'<{tag} style="{_CELL_CSS};text-align:{"left" if column.is_text else "right"}">'
            f"{html.escape(truncate(text, _MAX_CELL_CHARS))}</{tag}>"
            for column, text in zip(table.columns, texts, strict=True)
        )
        return f'<tr style="{_css(style)}">{"".join(cells)}</tr>'

    head = row_html("th", (column.title for column in table.columns))
    body = "".join(row_html("td", cells, style) for cells, style in table.styled_rows())
    hidden = table.total_rows - len(table.rows)
    remark = f"and {hidden:,} more" if hidden else table.remark
    footer = _paragraph(Paragraph(remark, "dim")) if remark else ""
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{footer}"
