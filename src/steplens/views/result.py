"""`Result`, which every operation returns. Importing this loads no heavy library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from steplens.core.notes import Note
from steplens.core.records import dataclass
from steplens.core.units import format_bytes
from steplens.core.versions import Self
from steplens.views.text import printable

if TYPE_CHECKING:
    import polars as pl

    from steplens.views.blocks import Block, Display, Row

Describe = Callable[["Display"], Iterable["Block"]]


class LiveActions(NamedTuple):
    """How a terminal keeps a result fresh. The first letter of an action's name is its key."""

    refresh: Callable[[], "Result"]
    actions: Mapping[str, Callable[[], "Result"]]


@dataclass(frozen=True)
class Result:
    """Rows, scalars, notes and blocks.

    JSON has the rows, scalars and notes, and CSV the rows. The terminal, a notebook, the page and
    the report render the blocks and notes. The `options` of the `of_` constructors are
    the fields from `scalars` on.
    """

    columns: Sequence[str]
    rows: Callable[[], Iterable["Row"]]
    blocks: Describe
    """Describes the result to a person, within the room that a renderer has."""
    notes: tuple[Note, ...] = ()
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """The members of the JSON object beside the rows and the notes."""
    rows_key: str = "rows"
    """The name of the rows in JSON."""
    source: Any = None
    """The frame behind the rows, or their dataclass and its instances. `Run` makes frames of it."""
    markdown: Callable[[int], str] | None = None
    """Takes the most rows to show."""
    failed: bool = False
    """A gate that the user asked for did not hold."""
    unconfirmed: bool = False
    """No fault is proved, but a gate's estimate is over its limit or something went unchecked."""
    live: LiveActions | None = None
    fallback_top: int = 0
    """The most rows to show if neither the user nor the declaration gives `top`."""

    @classmethod
    def of_frame(
        cls,
        frame: "pl.DataFrame",
        blocks: Describe | None = None,
        notes: tuple[Note, ...] = (),
        **options: Any,
    ) -> Self:
        """Without `blocks`, it shows as a table whose units follow from the column names."""
        from steplens.views.blocks import frame_blocks

        blocks = blocks or partial(frame_blocks, frame)
        options["source"] = frame
        return cls(frame.columns, lambda: frame.iter_rows(named=True), blocks, notes, **options)

    @classmethod
    def of_records(
        cls,
        record_type: type,
        records: Sequence[object],
        blocks: Describe,
        notes: tuple[Note, ...] = (),
        **options: Any,
    ) -> Self:
        """A row for each dataclass instance. Their type names the columns, even with no row."""
        columns = [each.name for each in fields(record_type)]
        source = (record_type, records)
        return cls(columns, lambda: map(vars, records), blocks, notes, source=source, **options)

    @classmethod
    def of_dicts(
        cls, rows: Sequence["Row"], blocks: Describe, notes: tuple[Note, ...] = (), **options: Any
    ) -> Self:
        """There must be at least one row, whose keys name the columns."""
        return cls(list(rows[0]), lambda: rows, blocks, notes, **options)

    @classmethod
    def of_file(
        cls,
        output: Path,
        size_bytes: int,
        notes: tuple[Note, ...],
        phrases: Sequence[str] = (),
        **facts: object,
    ) -> Self:
        """Reports a written file. The `phrases` tell a person what the `facts` tell a program."""
        from steplens.views.blocks import Paragraph

        line = Paragraph(f"Wrote {output}: {', '.join([*phrases, format_bytes(size_bytes)])}.")
        row = {"output": printable(str(output)), **facts, "bytes": size_bytes}
        return cls.of_dicts([row], lambda _: [line], notes)
