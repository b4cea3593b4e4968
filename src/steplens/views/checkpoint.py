"""Checkpoints, and what was done with them, in a terminal: the finding, then the rows."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.text import Text

from steplens.checkpoint import Checkpoint, Conversion, Diff, Entry, Verification
from steplens.core.units import format_bytes, plural
from steplens.views.names import printable
from steplens.views.table import Column, TableView, table_of_records

_NAME = Column("name", "name", is_text=True)
_TENSOR = [
    Column("shape", "shape", lambda shape: str(list(shape))),
    Column("dtype", "dtype"),
    Column("layout", "layout"),
    Column("bytes", "size", format_bytes),
]


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def list_view(checkpoint: Checkpoint, entries: Sequence[Entry], top: int) -> RenderableType:
    tensors = [entry for entry in entries if entry.kind == "tensor"]
    values = sum(entry.kind == "value" for entry in entries)
    size = format_bytes(sum(entry.bytes or 0 for entry in tensors))
    headline = f"{checkpoint.format}, {plural(checkpoint.ranks, 'rank')}: "
    headline += f"{plural(len(tensors), 'tensor')}, {size}"
    headline += f", and {plural(values, 'other value')}" * bool(values)
    rows = [vars(entry) | {"remark": _remark(entry)} for entry in entries]
    columns = [_NAME, *_TENSOR]
    columns += [Column("remark", "", is_text=True)] * any(row["remark"] for row in rows)
    return Group(_line(headline, "bold"), "", TableView(columns, rows[: top or None], len(rows)))


def _remark(entry: Entry) -> str:
    return "per rank" if entry.per_rank else "" if entry.kind == "tensor" else entry.kind


def conversion_view(done: Conversion, top: int) -> RenderableType:
    verb = "Would write" if done.dry_run else "Wrote"
    size = format_bytes(done.bytes_written + done.bytes_resumed)
    what = f"{done.format}, {plural(done.ranks, 'rank')}, {_entries(len(done.rows))}"
    headline = _line(
        f"{verb} {done.destination}: {what}, {size} in {plural(done.files, 'file')}.", "bold"
    )
    cost = f"{format_bytes(done.bytes_read)} in {plural(done.reads, 'read')}"
    if not done.dry_run:
        resumed = f" An earlier run had done {format_bytes(done.bytes_resumed)}."
        return Group(
            headline,
            _line(f"Read {cost}, and checked the output.{resumed * bool(done.bytes_resumed)}"),
        )
    rows = [
        replace(
            row,
            name=_change(row.source, row.name) or "",
            dtype=_change(row.source_dtype, row.dtype),
            layout=_change(row.source_layout, row.layout),
        )
        for row in done.rows
    ]
    table = table_of_records(rows, [_NAME, *_TENSOR], top)
    cap, largest = map(format_bytes, (done.max_memory_bytes, done.largest_file_bytes))
    details = f"Would read {cost}, with memory capped at {cap}."
    details += f" The largest file would have {largest}." * (done.files > 1)
    return Group(headline, _line(details), "", table)


def _change(old: str | None, new: str | None) -> str | None:
    return new if old == new else f"{old} → {new}"


def verification_view(found: Verification, top: int) -> RenderableType:
    done = f"read {format_bytes(found.bytes_read)}, compared {plural(found.checksums, 'checksum')}"
    if found.ok:
        return _line(f"Sound: {_entries(found.entries)}; {done}.", "bold green")
    rows = [(each.kind, each.name, each.message) for each in (*found.problems, *found.unchecked)]
    if not found.problems:
        headline = f"Not confirmed: no fault found, but {len(rows):,} could not be checked"
        return _findings(f"{headline}; {done}.", rows, top, "bold yellow")
    headline = f"Failed: {plural(len(found.problems), 'problem')} in {_entries(found.entries)}"
    return _findings(f"{headline}; {done}.", rows, top)


def diff_view(found: Diff, is_exact: bool, top: int) -> RenderableType:
    if found.same:
        how = "bit for bit" if is_exact else "within the tolerance"
        return _line(f"Same: {_entries(found.compared)}, {how}.", "bold green")
    rows = [(each.kind, each.name, each.message) for each in found.differences]
    both = f"both have {_entries(found.compared)}"
    if not (count := len(rows) - len(found.unchecked)):
        headline = f"Not confirmed: no difference found, but {len(rows):,} could not be compared"
        return _findings(f"{headline}; {both}.", rows, top, "bold yellow")
    return _findings(f"Different: {plural(count, 'difference')}; {both}.", rows, top)


def _findings(
    headline: str, rows: Sequence[tuple[str, str, str]], top: int, style: str = "bold red"
) -> RenderableType:
    """Not a table, which would cut off the file names and ranges."""
    shown = rows[: top or None]
    width = max(len(kind) for kind, _, _ in shown)
    lines: list[RenderableType] = [_line(headline, style), ""]
    for kind, name, message in shown:
        text = message if message.startswith(name) else f"{name}: {message}"
        lines.append(Text.assemble((f"{kind:<{width}}  ", "bold"), printable(text)))
    if hidden := len(rows) - len(shown):
        lines.append(Text(f"and {hidden:,} more; --top 0 shows all", style="dim"))
    return Group(*lines)
