"""The rows and blocks of the `checkpoint` commands and of `relayout`."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from steplens.core.units import format_bytes, format_time, plural
from steplens.sharding import Plan
from steplens.views.blocks import BLANK, Block, Column, DataTable, Display, Headline, Paragraph
from steplens.views.terminal import more_rows

if TYPE_CHECKING:
    from steplens.checkpoint import Checkpoint, Conversion, Diff, Entry, Verification
    from steplens.costs.transfers import PlanCost

_ENTRY_COLUMNS = [
    Column.text("name", "name"),
    Column("shape", "shape", lambda shape: str(list(shape))),
    Column("dtype", "dtype"),
    Column("layout", "layout"),
    Column.size("bytes", "size"),
]
_MAP_COLUMNS = [
    *_ENTRY_COLUMNS[:3],
    Column.text("change", "change"),
    Column.text("sources", "from"),
]
DEVICE_COLUMNS = [
    Column("device", "Device"),
    Column.size("held_bytes", "Holds"),
    Column.size("needed_bytes", "Needs"),
    Column.size("bytes_received", "Receives"),
    Column.size("bytes_sent", "Sends"),
]
TRANSFER_COLUMNS = [
    Column("round", "Round"),
    Column("sender", "From"),
    Column("receiver", "To"),
    Column.size("bytes", "Size"),
    Column.text("action", "Action"),
    Column.text("slices", "Slices"),
]


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def list_blocks(
    checkpoint: "Checkpoint", entries: Sequence["Entry"], display: Display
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


def _remark(entry: "Entry") -> str:
    if entry.per_rank:
        return "per rank"
    return "" if entry.kind == "tensor" else entry.kind


def conversion_blocks(done: "Conversion", display: Display) -> Iterator[Block]:
    verb = "Would write" if done.dry_run else "Wrote"
    what = f"{done.format}, {plural(done.ranks, 'rank')}, {_entries(len(done.rows))}"
    written = format_bytes(done.bytes_written + done.bytes_resumed)
    size = f"{written} in {plural(done.files, 'file')}"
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
    if done.dry_run and any(row.change for row in done.rows):
        rows = [
            vars(row) | {"change": row.change or "", "sources": _sources(row.sources)}
            for row in done.rows
        ]
        yield from (BLANK, DataTable.of_rows(rows, _MAP_COLUMNS, display.top))
    elif done.dry_run:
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


def _sources(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else "".join(names)


def _change(old: str | None, new: str | None) -> str | None:
    return new if old == new else f"{old} → {new}"


def verification_blocks(check: "Verification", display: Display) -> Iterator[Block]:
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


def diff_blocks(diff: "Diff", is_exact: bool, display: Display) -> Iterator[Block]:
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
        name = "" if each.message.startswith(each.name) else f"{each.name}: "
        yield Paragraph([(f"{each.kind:<{width}}  ", "bold"), name + each.message])
    if hidden := len(problems) - len(shown):
        yield more_rows(hidden)


def device_rows(plan: Plan) -> Iterator[dict[str, Any]]:
    held, needed = (
        dict(zip(side.mesh.devices, map(math.prod, side.local_shapes(plan.shape)), strict=True))
        for side in (plan.source, plan.target)
    )
    received = dict(zip(plan.target.mesh.devices, plan.bytes_received, strict=True))
    for device, sent in zip(plan.devices, plan.bytes_sent, strict=True):
        yield {
            "device": device,
            "held_bytes": held.get(device, 0) * plan.element_bytes,
            "needed_bytes": needed.get(device, 0) * plan.element_bytes,
            "bytes_received": received.get(device, 0),
            "bytes_sent": sent,
        }


def transfer_rows(plan: Plan) -> Iterator[dict[str, Any]]:
    for transfer in plan.transfers:
        row = {column.field: getattr(transfer, column.field) for column in TRANSFER_COLUMNS}
        yield row | {"slices": ",".join(f"{part.start}:{part.stop}" for part in transfer.slices)}


def relayout_blocks(
    plan: Plan, cost: "PlanCost", by_transfer: bool, display: Display
) -> Iterator[Block]:
    yield _relayout_headline(plan, cost)
    for word, side in (("From", plan.source), ("To", plan.target)):
        yield BLANK
        for line in f"{word} {side.draw(plan.shape)}".split("\n"):
            yield Paragraph(line, overflow="ignore")
    yield BLANK
    rows = list(islice((transfer_rows if by_transfer else device_rows)(plan), display.top or None))
    if by_transfer:
        yield DataTable(TRANSFER_COLUMNS, rows, len(plan.transfers))
    else:
        yield DataTable(DEVICE_COLUMNS, rows, len(plan.devices))


def _relayout_headline(plan: Plan, cost: "PlanCost") -> Headline:
    tensor = f"{plan.dtype}{list(plan.shape)}"
    if not plan.rounds:
        return Headline(f"Nothing moves: every device has what it needs of {tensor}.")
    lines = [
        f"{plural(len(plan.transfers), 'transfer')} in {plural(plan.rounds, 'round')}, "
        f"with at most {format_bytes(plan.temp_bytes)} in flight on a device."
    ]
    if plan.topology:
        lines.append(f"Between nodes: {format_bytes(cost.network_bytes)}.")
    if collective := plan.collective:
        lines.append(f"One {collective.kind} over {'+'.join(collective.axes)} does the same.")
    moved = f"{format_bytes(sum(plan.bytes_received))} in an estimated {format_time(cost.time_ns)}"
    return Headline(f"{tensor} moves {moved}.", list(map(Paragraph, lines)))
