"""The blocks in which a result describes itself, for the terminal, a notebook and the page alike.

Blocks are plain data. Their text may come from a trace: each renderer escapes it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from steplens.core.notes import Note, condense_notes
from steplens.core.records import dataclass
from steplens.core.units import format_bytes, format_share, format_time, plural
from steplens.core.versions import Self
from steplens.views.charts import MAX_BARS, Chart, time_bars
from steplens.views.text import printable

if TYPE_CHECKING:
    import polars as pl

    from steplens.analysis.diagnoses.hang import HangReport
    from steplens.analysis.findings import Finding

Row = Mapping[str, Any]
Tone = Literal["", "good", "bad", "warning"]

MAX_NOTES = 3
UNKNOWN = "-"
_FINDING_INDENT = 15
OUTLIER_STYLE = "bold yellow"
TONE_STYLES = {"": "bold", "good": "bold green", "bad": "bold red", "warning": "bold yellow"}


class Display(NamedTuple):
    """The room that a renderer has for a result."""

    top: int
    """The most rows to show, or 0 for all."""
    width: int = 200
    """In characters."""
    ascii_only: bool = False


class Paragraph(NamedTuple):
    """A run of text. An empty one is a blank line.

    A style is any of `bold`, `dim` and the name of a terminal colour, separated by spaces.
    """

    text: str | Sequence[str | tuple[str, str]] = ""
    """A string, or a list of pieces, each of which may be a pair of text and style."""
    style: str = ""
    indent: int | None = None
    """If given, every line of the wrapped text is indented by this many characters."""
    overflow: Literal["wrap", "ellipsis", "ignore"] = "wrap"

    @property
    def spans(self) -> list[tuple[str, str]]:
        """The printable text and the style of each piece."""
        pieces = [self.text] if isinstance(self.text, str) else self.text
        pairs = ((piece, "") if isinstance(piece, str) else piece for piece in pieces)
        return [(printable(text), style) for text, style in pairs]

    @property
    def plain(self) -> str:
        return "".join(text for text, _ in self.spans)


BLANK = Paragraph()


class Headline(NamedTuple):
    """The answer in one sentence, and the lines that support it."""

    text: str
    lines: Sequence[Paragraph] = ()
    tone: Tone = ""


class TitledList(NamedTuple):
    title: str
    lines: Sequence[str]


class FindingItem(NamedTuple):
    """One finding in words. `gain` and `share` are empty if its fix would win no time."""

    title: str
    gain: str
    share: str
    is_hang: bool
    detail: str
    evidence: str | None
    source: str | None
    fix: str


class FindingList(NamedTuple):
    items: Sequence[FindingItem]
    is_brief: bool = False
    """Where room is short, show only the gain and the title of each."""


class Figure(NamedTuple):
    """A chart that is drawn only on demand, so that the terminal never pays for it."""

    draw: Callable[[], Chart | None]
    """Returns None if there is nothing to draw."""
    sketch: Sequence[Paragraph] = ()
    """The same picture in characters, for a renderer that does not draw."""


class Column(NamedTuple):
    field: str
    title: str
    format: Callable[[Any], str] = str
    is_text: bool = False
    """Text is aligned left, and is cut when the terminal is too narrow."""
    optional: bool = False
    """The terminal drops optional columns, the last first, rather than squeeze the text."""
    keeps_end: bool = False
    """The end tells rows apart, so the terminal cuts the middle."""

    def cell(self, row: Row) -> str:
        value = row[self.field]
        return UNKNOWN if value is None else self.format(value)

    @classmethod
    def text(cls, field: str, title: str, optional: bool = False) -> Self:
        return cls(field, title, is_text=True, optional=optional)

    @classmethod
    def time(cls, field: str, title: str, optional: bool = False) -> Self:
        return cls(field, title, format_time, optional=optional)

    @classmethod
    def size(cls, field: str, title: str, optional: bool = False) -> Self:
        return cls(field, title, format_bytes, optional=optional)

    @classmethod
    def share(cls, field: str, title: str) -> Self:
        return cls(field, title, format_share)

    @classmethod
    def integer(cls, field: str, title: str) -> Self:
        return cls(field, title, "{:,}".format)


@dataclass(frozen=True)
class DataTable:
    columns: Sequence[Column]
    rows: Sequence[Row]
    total_rows: int
    """Includes the rows that were left out."""
    outliers: Collection[int] = ()
    """The indices of the rows to highlight."""
    remark: str = ""
    """Set when a line stands for several rows, and says so."""

    @classmethod
    def of_rows(cls, rows: Sequence[Row], columns: Sequence[Column], top: int = 0) -> Self:
        """The first `top` rows, without the columns that are null throughout."""
        known = [each for each in columns if any(row[each.field] is not None for row in rows)]
        return cls(known, rows[: top or None], len(rows))

    @classmethod
    def of_records(cls, records: Sequence[object], columns: Sequence[Column], top: int = 0) -> Self:
        return cls.of_rows(list(map(vars, records)), columns, top)

    @classmethod
    def of_frame(cls, frame: "pl.DataFrame", columns: Sequence[Column], top: int = 0) -> Self:
        known = [each for each in columns if each.field in frame and frame[each.field].count()]
        return cls(known, frame.head(top or len(frame)).to_dicts(), len(frame))

    def head(self, top: int) -> Self:
        return replace(self, rows=self.rows[: top or None])

    def styled_rows(self) -> Iterator[tuple[list[str], str]]:
        """The printable cells of each row, and the row's style."""
        for index, row in enumerate(self.rows):
            cells = [printable(column.cell(row)) for column in self.columns]
            yield cells, OUTLIER_STYLE if index in self.outliers else ""


Block = Headline | Paragraph | TitledList | FindingList | Figure | DataTable


def paragraphs(block: Headline | Paragraph | TitledList | FindingList | Figure) -> list[Paragraph]:
    """Any block but a table as lines of text, for a renderer that has no better form of it."""
    match block:
        case Headline():
            return [Paragraph(block.text, TONE_STYLES[block.tone]), *block.lines]
        case TitledList():
            lines = (Paragraph(line, indent=2) for line in block.lines)
            return [Paragraph(block.title, "bold"), *lines]
        case Figure():
            return list(block.sketch)
        case FindingList():
            return list(_finding_lines(block))
    return [block]


def _finding_lines(findings: FindingList) -> Iterator[Paragraph]:
    for index, item in enumerate(findings.items):
        if item.is_hang:
            label = (f"{'hang':>14}", "red")
        elif item.gain:
            label = (f"{item.gain:>9} {item.share:>4}", "green")
        else:
            label = (f"{'note':>14}", "yellow")
        title = Paragraph([label, " ", (item.title, "bold")])
        if findings.is_brief:
            yield title._replace(overflow="ellipsis")
            continue
        if index:
            yield BLANK
        yield title
        yield Paragraph(item.detail, indent=_FINDING_INDENT)
        for prefix, text in (("See", item.evidence), ("From", item.source)):
            if text:
                yield Paragraph(f"{prefix}: {text}", "dim", _FINDING_INDENT)
        yield Paragraph([("Fix: ", "bold"), item.fix], indent=_FINDING_INDENT)


def frame_blocks(frame: "pl.DataFrame", display: Display, raw: bool = False) -> Iterator[Block]:
    """A table of every column. Unless `raw`, numbers named `*_ns` or `*_bytes` get their units."""

    def column(name: str, dtype: "pl.DataType") -> Column:
        title = printable(name)
        if dtype.is_numeric() and not raw:
            if name.endswith("_ns"):
                return Column.time(name, title.removesuffix("_ns"))
            if name.endswith("_bytes"):
                return Column.size(name, title.removesuffix("_bytes"))
        return Column(name, title, is_text=not dtype.is_numeric())

    columns = [column(name, dtype) for name, dtype in frame.schema.items()]
    yield DataTable(columns, frame.head(display.top or len(frame)).to_dicts(), len(frame))
    yield Figure(partial(_frame_chart, frame))


def _frame_chart(frame: "pl.DataFrame") -> Chart | None:
    """Bars of the first `*_ns` column, labelled by the first text column or else the first."""
    import polars as pl

    types = frame.schema.items()
    time = next((name for name, dtype in types if name.endswith("_ns") and dtype.is_numeric()), "")
    if not time:
        return None
    label = next((name for name, dtype in types if dtype == pl.String), frame.columns[0])
    first = frame.head(MAX_BARS).cast({time: pl.Float64}).fill_nan(None)
    times = first[time].cast(pl.Int64, strict=False).to_list()
    return time_bars(time.removesuffix("_ns"), frame[label].to_list(), {"time": times})


def hang_headline(hang: "Finding | HangReport | None") -> Headline:
    """Who stopped the job, the evidence, and what to do."""
    if hang is None:
        return Headline("No call is open in these flight records.")
    return Headline(f"{hang.title}.", [Paragraph(hang.detail), Paragraph(f"Fix: {hang.fix}")])


def note_lines(
    notes: Sequence[Note], limit: int | None = None, full_list: str = "--json"
) -> Iterator[Paragraph]:
    """A line for each of the first `limit` notes, then one that points to `full_list`."""
    notes = notes if limit is None else condense_notes(notes)
    shown = notes[:limit]
    for note in shown:
        if note.level == "warning":
            yield Paragraph(f"warning: {note.message}", "yellow")
        else:
            yield Paragraph(f"note: {note.message}", "dim")
    if hidden := len(notes) - len(shown):
        yield Paragraph(f"and {plural(hidden, 'more note')}; {full_list} lists all", "dim")
