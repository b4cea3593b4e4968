"""The blocks of the `checkpoint` commands: the outcome, then the rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from steplens.checkpoint import Checkpoint, Conversion, Diff, Entry, Verification
from steplens.core.units import format_bytes, plural
from steplens.views.blocks import (
    BLANK,
    Block,
    Column,
    DataTable,
    Display,
    Headline,
    Paragraph,
    more_rows,
)

_ENTRY_COLUMNS = [
    Column.text("name", "name"),
    Column("shape", "shape", lambda shape: str(list(shape))),
    Column("dtype", "dtype"),
    Column("layout", "layout"),
    Column.size("bytes", "size"),
]


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def list_blocks(
    checkpoint: Checkpoint, entries: Sequence[Entry], display: Display
) -> Iterator[Block]:
    tensors = [entry for entry in entries if entry.kind == "tensor"]
    size = format_bytes(sum(entry.bytes or 0 for entry in tensors))
    contents = f"{plural(len(tensors), 'tensor')}, {size}"
    if values := sum(entry.kind == "value" for entry in entries):
        contents += f", and {plural(values, 'other value')}"
    yield Headline(f"{checkpoint.format}, {plural(checkpoint.ranks, 'rank')}: {contents}")
    yield BLANK
    rows = [vars(entry) | {"remark": _remark(entry)} for entry in entries]
    remark = [Column.text("remark", "")] if any(row["remark"] for row in rows) else []
    yield DataTable([*_ENTRY_COLUMNS, *remark], rows, len(rows)).head(display.top)


def _remark(entry: Entry) -> str:
    if entry.per_rank:
        return "per rank"
    return "" if entry.kind == "tensor" else entry.kind


def conversion_blocks(done: Conversion, display: Display) -> Iterator[Block]:
    verb = "Would write" if done.dry_run else "Wrote"
    what = f"{done.format}, {plural(done.ranks, 'rank')}, {_entries(len(done.rows))}"
    size = (
        f"{format_bytes(done.bytes_written + done.bytes_resumed)} in {plural(done.files, 'file')}"
    )
    reads = f"{format_bytes(done.bytes_read)} in {plural(done.reads, 'read')}"
    if done.dry_run:
        detail = f"Would read {reads}, with memory capped at {format_bytes(done.max_memory_bytes)}."
        if done.files > 1:
            detail += f" The largest file would have {format_bytes(done.largest_file_bytes)}."
    else:
        detail = f"Read {reads}, and checked the output."
        if done.bytes_resumed:
            detail += f" An earlier run had done {format_bytes(done.bytes_resumed)}."
    yield Headline(f"{verb} {done.destination}: {what}, {size}.", [Paragraph(detail)])
    if done.dry_run:
        rows = [
            vars(row)
            | {
                "name": _change(row.source, row.name) or "",
                "dtype": _change(row.source_dtype, row.dtype),
                "layout": _change(row.source_layout, row.layout),
            }
            for row in done.rows
        ]
        yield from (BLANK, DataTable.of_rows(rows, _ENTRY_COLUMNS, display.top))


def _change(old: str | None, new: str | None) -> str | None:
    return new if old == new else f"{old} → {new}"


def verification_blocks(check: Verification, display: Display) -> Iterator[Block]:
    work = f"read {format_bytes(check.bytes_read)}, compared {plural(check.checksums, 'checksum')}"
    if check.ok:
        yield Headline(f"Sound: {_entries(check.entries)}; {work}.", tone="good")
    elif check.problems:
        problems = f"{plural(len(check.problems), 'problem')} in {_entries(check.entries)}"
        yield Headline(f"Failed: {problems}; {work}.", tone="bad")
    else:
        doubt = f"no fault found, but {len(check.unchecked):,} could not be checked"
        yield Headline(f"Not confirmed: {doubt}; {work}.", tone="warning")
    yield from _problem_lines([*check.problems, *check.unchecked], display.top)


def diff_blocks(diff: Diff, is_exact: bool, display: Display) -> Iterator[Block]:
    both = f"both have {_entries(diff.compared)}"
    if diff.same:
        how = "bit for bit" if is_exact else "within the tolerance"
        yield Headline(f"Same: {_entries(diff.compared)}, {how}.", tone="good")
    elif count := len(diff.differences) - len(diff.unchecked):
        yield Headline(f"Different: {plural(count, 'difference')}; {both}.", tone="bad")
    else:
        doubt = f"no difference found, but {len(diff.differences):,} could not be compared"
        yield Headline(f"Not confirmed: {doubt}; {both}.", tone="warning")
    yield from _problem_lines(diff.differences, display.top)


def _problem_lines(problems: Sequence[Any], top: int) -> Iterator[Paragraph]:
    """A line for each kind, name and message. A table would cut off file names and ranges."""
    if not (shown := problems[: top or None]):
        return
    width = max(len(each.kind) for each in shown)
    yield BLANK
    for each in shown:
        text = (
            each.message if each.message.startswith(each.name) else f"{each.name}: {each.message}"
        )
        yield Paragraph([(f"{each.kind:<{width}}  ", "bold"), text])
    if hidden := len(problems) - len(shown):
        yield more_rows(hidden)
