"""The rows and blocks of the `relayout` command."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from steplens.core.units import format_bytes, format_time, plural
from steplens.costs.transfers import PlanCost
from steplens.sharding import Plan
from steplens.views.blocks import (
    BLANK,
    Block,
    Column,
    DataTable,
    Display,
    Headline,
    Paragraph,
)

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
    plan: Plan, cost: PlanCost, by_transfer: bool, display: Display
) -> Iterator[Block]:
    yield _headline(plan, cost)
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


def _headline(plan: Plan, cost: PlanCost) -> Headline:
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
