"""Renders blocks as HTML for a notebook. It has no scripts, and all text is escaped."""

import html
from collections.abc import Iterable, Iterator

from steplens.views.blocks import (
    OUTLIER_STYLE,
    TONE_STYLES,
    Block,
    DataTable,
    Figure,
    FindingItem,
    FindingList,
    Headline,
    Listing,
    Paragraph,
)
from steplens.views.text import printable, truncate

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
    match block:
        case Headline():
            lines = [Paragraph(block.text, TONE_STYLES[block.tone]), *block.lines]
        case Listing():
            items = (Paragraph(line, indent=2) for line in block.lines)
            lines = [Paragraph(block.title, "bold"), *items]
        case FindingList():
            lines = [line for item in block.items for line in _finding(item, block.is_brief)]
        case Figure():
            sketch = "".join(map(_paragraph, block.sketch))
            return sketch and f'<pre style="{_MONOSPACE}">{sketch}</pre>'
        case DataTable():
            return _table(block)
        case Paragraph():
            lines = [block]
    return "".join(map(_paragraph, lines))


def _css(style: str) -> str:
    return ";".join(_CSS.get(word, "") for word in style.split())


def _paragraph(paragraph: Paragraph) -> str:
    content = "".join(
        f'<span style="{_css(style)}">{html.escape(text)}</span>' if style else html.escape(text)
        for text, style in paragraph.spans
    )
    layout = f"white-space:pre-wrap;min-height:.6em;padding-left:{paragraph.indent or 0}ch"
    return f'<div style="{layout};{_css(paragraph.style)}">{content}</div>'


def _finding(item: FindingItem, is_brief: bool) -> Iterator[Paragraph]:
    label = (f"{item.gain}, {item.share}", "green") if item.gain else ("note", "yellow")
    yield Paragraph([("hang", "red") if item.is_hang else label, "  ", (item.title, "bold")])
    if not is_brief:
        yield Paragraph(item.detail, indent=4)
        for prefix, text in (("See", item.evidence), ("From", item.source)):
            if text:
                yield Paragraph(f"{prefix}: {text}", "dim", 4)
        yield Paragraph([("Fix: ", "bold"), item.fix], indent=4)


def _table(table: DataTable) -> str:
    if not table.rows:
        return _paragraph(Paragraph("No rows."))

    def row_html(tag: str, texts: Iterable[str], style: str = "") -> str:
        cells = (
            f'<{tag} style="white-space:pre;text-align:{"left" if column.is_text else "right"}">'
            f"{html.escape(truncate(printable(text), _MAX_CELL_CHARS))}</{tag}>"
            for column, text in zip(table.columns, texts, strict=True)
        )
        return f'<tr style="{_css(style)}">{"".join(cells)}</tr>'

    head = row_html("th", (column.title for column in table.columns))
    body = "".join(
        row_html(
            "td",
            (column.cell(row) for column in table.columns),
            OUTLIER_STYLE if index in table.outliers else "",
        )
        for index, row in enumerate(table.rows)
    )
    hidden = table.total_rows - len(table.rows)
    remark = f"and {hidden:,} more" if hidden else table.remark
    footer = _paragraph(Paragraph(remark, "dim")) if remark else ""
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{footer}"
