"""Renders blocks for a notebook, as the page lays them out. All text is escaped.

The HTML has no scripts and no style sheet, so it shows in a saved or untrusted notebook too. Its
colours can be read on a light and on a dark background. Charts go to the notebook's own renderer.
"""

import html
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import msgspec

from steplens.core.notes import Note, condense_notes
from steplens.core.units import plural
from steplens.views.blocks import (
    MAX_NOTES,
    Block,
    DataTable,
    Figure,
    FindingItem,
    FindingList,
    Headline,
    Paragraph,
    note_lines,
    paragraphs,
)
from steplens.views.charts import GREEN, GREY, RED, Chart
from steplens.views.serialization import to_json
from steplens.views.text import printable, truncate

MimeBundle = dict[str, Any]

_PLOTLY_MIME = "application/vnd.plotly.v1+json"
_LINE = "rgba(128,128,128,.25)"
_CHART_TEXT = "#808a99"
_CLEAR = "rgba(0,0,0,0)"
# The text columns of a table share this, so that its numbers stay in view.
_TEXT_CHARS = 110
_MIN_CELL_CHARS = 32
_MAX_TOOLTIP_CHARS = 600
_CSS = {
    "bold": "font-weight:600",
    "dim": "opacity:.65",
    "red": f"color:{RED}",
    "green": f"color:{GREEN}",
    "yellow": "color:#c28a00",
    "magenta": "color:#9b6bd6",
    "cyan": "color:#2aa3bd",
    "bright_black": f"color:{GREY}",
}
_TONES = {"": "", "good": "green", "bad": "red", "warning": ""}
_MONOSPACE = "font-family:Menlo,Consolas,monospace;line-height:1.25;margin:0"
_CELL_CSS = f"white-space:pre;padding:.3em .7em;border-top:1px solid {_LINE}"


class NotebookView:
    """Makes an object with `notes` and `_blocks` show in a notebook."""

    if TYPE_CHECKING:

        @property
        def notes(self) -> Sequence[Note]: ...

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return render_html(self._blocks(), self.notes)

    def _ipython_display_(self) -> None:
        display_outputs(render_outputs(self._blocks(), self.notes), repr(self))


def display_outputs(outputs: Iterable[MimeBundle], text: str) -> None:
    """Shows the outputs in the current cell. `text` stands for them all where HTML cannot show."""
    # Only IPython asks for this, so it is installed.
    display = import_module("IPython.display").display
    for index, output in enumerate(outputs):
        display(output if index else output | {"text/plain": text}, raw=True)


def render_html(blocks: Iterable[Block], notes: Sequence[Note] = ()) -> str:
    """All blocks as one piece of HTML, with charts in characters."""
    return _wrap(
        piece if isinstance(piece, str) else _sketch(piece) for piece in _pieces(blocks, notes)
    )


def render_outputs(blocks: Iterable[Block], notes: Sequence[Note] = ()) -> Iterator[MimeBundle]:
    """The outputs of a cell: each chart, and the HTML between them."""
    waiting: list[str] = []
    for piece in _pieces(blocks, notes):
        if isinstance(piece, str):
            waiting.append(piece)
        elif chart := piece.draw():
            waiting.append(_tag("div", _text(chart.title), "font-weight:600;margin-top:.6em"))
            waiting += [_paragraph(Paragraph(chart.caption, "dim"))] if chart.caption else []
            yield {"text/html": _wrap(waiting)}
            waiting = []
            missing = Paragraph("This viewer does not draw Plotly's charts.", "dim")
            fallback = _wrap([_sketch(piece) or _paragraph(missing)])
            yield {_PLOTLY_MIME: _themed(chart), "text/html": fallback}
    if waiting:
        yield {"text/html": _wrap(waiting)}


def _pieces(blocks: Iterable[Block], notes: Sequence[Note]) -> Iterator[str | Figure]:
    """The headline, the warnings that spoil it, the charts of a table, the table, other notes."""
    blocks = list(blocks)
    lead = next((at + 1 for at, block in enumerate(blocks[:1]) if isinstance(block, Headline)), 0)
    notes = condense_notes(notes)
    yield from map(_block, blocks[:lead])
    yield from _notes([note for note in notes if note.level == "warning"])
    table = next((at for at, block in enumerate(blocks) if isinstance(block, DataTable)), None)
    rest = blocks[lead:]
    if table is not None:
        tail = sorted(blocks[table:], key=lambda block: not isinstance(block, Figure))
        rest = blocks[lead:table] + tail
    yield from map(_block, rest)
    yield from _notes([note for note in notes if note.level != "warning"])


def _notes(notes: Sequence[Note]) -> Iterator[str]:
    lines = list(map(_paragraph, note_lines(notes)))
    yield from lines[:MAX_NOTES]
    if rest := lines[MAX_NOTES:]:
        title = _tag("summary", plural(len(rest), "more note"), "opacity:.65;cursor:pointer")
        yield _tag("details", title + "".join(rest))


def _themed(chart: Chart) -> dict[str, Any]:
    spec: dict[str, Any] = msgspec.json.decode(to_json(chart.spec))
    layout = spec["layout"]
    for axis in ("xaxis", "yaxis"):
        layout[axis] = {"gridcolor": _LINE, "zerolinecolor": _LINE} | layout.get(axis, {})
    font = {"color": _CHART_TEXT, "family": "system-ui, sans-serif", "size": 12}
    layout |= {"paper_bgcolor": _CLEAR, "plot_bgcolor": _CLEAR, "font": font}
    return spec | {"config": {"displayModeBar": False}}


def _wrap(pieces: Iterable[str]) -> str:
    # A notebook would otherwise typeset what stands between two dollar signs.
    inner = f'<div class="mathjax_ignore tex2jax_ignore">{"".join(pieces)}</div>'
    return f'<div class="steplens" style="line-height:1.5">{inner}</div>'


def _tag(name: str, content: str, css: str = "", tooltip: str = "") -> str:
    style = f' style="{css}"' if css else ""
    title = f' title="{_text(tooltip)}"' if tooltip else ""
    return f"<{name}{style}{title}>{content}</{name}>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _css(style: str) -> str:
    return ";".join(_CSS.get(word, "") for word in style.split())


def _block(block: Block) -> str | Figure:
    match block:
        case Figure():
            return block
        case DataTable():
            return _table(block)
        case FindingList():
            return "".join(map(_finding, block.items))
        case Headline():
            css = f"font-size:1.4em;{_css(f'bold {_TONES[block.tone]}')}"
            return _tag("div", _text(block.text), css) + "".join(map(_paragraph, block.lines))
    return "".join(map(_paragraph, paragraphs(block)))


def _sketch(figure: Figure) -> str:
    return _tag("pre", "".join(map(_paragraph, figure.sketch)), _MONOSPACE) if figure.sketch else ""


def _paragraph(paragraph: Paragraph) -> str:
    content = "".join(
        _tag("span", _text(text), _css(style)) if style else _text(text)
        for text, style in paragraph.spans
    )
    layout = f"white-space:pre-wrap;min-height:.6em;padding-left:{paragraph.indent or 0}ch"
    return _tag("div", content, f"{layout};{_css(paragraph.style)}")


def _finding(item: FindingItem) -> str:
    gain = [Paragraph(item.gain, "bold green"), Paragraph(item.share, "dim")]
    sources = (("See", item.evidence), ("From", item.source))
    lines = [
        Paragraph(item.title, "bold"),
        Paragraph(item.detail, "dim"),
        *(Paragraph(f"{prefix}: {text}", "dim") for prefix, text in sources if text),
        Paragraph([("Fix: ", "bold"), item.fix]),
    ]
    left = _tag("div", "".join(map(_paragraph, gain)), "flex:0 0 5.5em;text-align:right")
    right = _tag("div", "".join(map(_paragraph, lines)), "min-width:0;overflow-wrap:anywhere")
    return _tag(
        "div", left + right, f"display:flex;gap:1em;padding:.6em 0;border-top:1px solid {_LINE}"
    )


def _table(table: DataTable) -> str:
    if not table.rows:
        return _paragraph(Paragraph("No rows."))

    max_chars = max(_TEXT_CHARS // max(sum(c.is_text for c in table.columns), 1), _MIN_CELL_CHARS)

    def row_html(tag: str, texts: Iterable[str], style: str = "") -> str:
        cells = (
            _tag(
                tag,
                _text(truncate(text, max_chars)),
                f"{_CELL_CSS};text-align:{'left' if column.is_text else 'right'}",
                truncate(text, _MAX_TOOLTIP_CHARS) if len(text) > max_chars else "",
            )
            for column, text in zip(table.columns, texts, strict=True)
        )
        return _tag("tr", "".join(cells), f"background:none;{_css(style)}")

    head = _tag("thead", row_html("th", (column.title for column in table.columns)))
    body = _tag("tbody", "".join(row_html("td", *row) for row in table.styled_rows()))
    shown = f"These are the first {len(table.rows):,} of {table.total_rows:,} rows."
    remark = shown if table.total_rows > len(table.rows) else table.remark
    footer = _paragraph(Paragraph(remark, "dim")) if remark else ""
    return _tag("div", _tag("table", head + body), "overflow-x:auto") + footer
