"""Rows as a terminal table, and notes as the lines beneath it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from steplens.core.notes import Note, condensed
from steplens.core.units import format_time, plural
from steplens.views.names import printable

MAX_NOTES = 3
UNKNOWN, STANDS_OUT = "-", "bold yellow"
_GAP = "  "
_NARROWEST_TEXT = 24


@dataclass(frozen=True)
class Column:
    field: str
    title: str
    format: Callable[[Any], str] = str
    is_text: bool = False
    """Aligned left, and cut when the terminal is too narrow."""
    optional: bool = False
    """Left out when it would squeeze the text, the last such column first."""


@dataclass(frozen=True)
class TableView:
    """A line per row. Numbers are never cut: a line that cannot fit is left to wrap."""

    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    total_rows: int
    marked: Collection[int] = ()
    """The places of the rows that stand out."""
    remark: str = ""
    """Says so if a line stands for several rows."""

    def cut(self, top: int) -> Self:
        return replace(self, rows=self.rows[: top or None])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self.rows:
            yield Text("No rows.")
            return
        cells = {
            column: [column.title, *(_cell(column, row[column.field]) for row in self.rows)]
            for column in self.columns
        }
        widths = {column: max(map(cell_len, texts)) for column, texts in cells.items()}
        _fit(widths, options.max_width)
        for index in range(len(self.rows) + 1):
            line = Text(_GAP).join(_aligned(cells[c][index], c, w) for c, w in widths.items())
            line.rstrip()
            style = STANDS_OUT if index - 1 in self.marked else "" if index else "bold"
            line.style, line.no_wrap, line.overflow = style, True, "ignore"
            yield line
        if hidden := self.total_rows - len(self.rows):
            yield Text(f"and {hidden:,} more; --top 0 shows all", style="dim")
        elif self.remark:
            yield Text(f"{self.remark}; --top 0 lists each", style="dim")


@dataclass(frozen=True)
class Indented:
    """Unlike Rich's padding, this leaves no spaces at the ends of lines."""

    text: Text
    indent: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.text.wrap(console, max(options.max_width - self.indent, _NARROWEST_TEXT)):
            line.rstrip()
            yield Text(" " * self.indent) + line


def time_column(field: str, title: str, optional: bool = False) -> Column:
    return Column(field, title, format_time, optional=optional)


def table_of_rows(
    rows: Sequence[Mapping[str, Any]], columns: Sequence[Column], top: int
) -> TableView:
    """Leaves out columns that are unknown throughout; the notes say why they are."""
    known = [c for c in columns if any(row[c.field] is not None for row in rows)]
    return TableView(known, rows[: top or None], len(rows))


def table_of_records(records: Sequence[object], columns: Sequence[Column], top: int) -> TableView:
    return table_of_rows([vars(record) for record in records], columns, top)


def _cell(column: Column, value: object) -> str:
    return UNKNOWN if value is None else printable(column.format(value))


def _aligned(cell: str, column: Column, width: int) -> Text:
    text = Text(cell)
    text.truncate(width, overflow="ellipsis")
    text.align("left" if column.is_text else "right", width)
    return text


def _fit(widths: dict[Column, int], available: int) -> None:
    def needed(text_width: int) -> int:
        each = (min(w, text_width) if c.is_text else w for c, w in widths.items())
        return sum(each) + len(_GAP) * (len(widths) - 1)

    for column in reversed([column for column in widths if column.optional]):
        if needed(_NARROWEST_TEXT) > available:
            del widths[column]
    fitting = (w for w in range(available, _NARROWEST_TEXT, -1) if needed(w) <= available)
    text_width = next(fitting, _NARROWEST_TEXT)
    widths.update({c: min(w, text_width) for c, w in widths.items() if c.is_text})


def note_lines(
    notes: Sequence[Note], most: int | None = None, where_all_are: str = "--json"
) -> Iterator[Text]:
    """Notes come with those that change what to believe first, so these are the ones shown."""
    notes = notes if most is None else condensed(notes)
    shown = notes[:most]
    for note in shown:
        is_warning = note.level == "warning"
        label = "warning" if is_warning else "note"
        yield Text(f"{label}: {printable(note.message)}", style="yellow" if is_warning else "dim")
    if hidden := len(notes) - len(shown):
        yield Text(f"and {plural(hidden, 'more note')}; {where_all_are} lists all", style="dim")
