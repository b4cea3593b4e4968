"""The page of a run's memory."""

from typing import Annotated

from steplens.analysis.memory import BEFORE_CAPTURE, live_blocks_at
from steplens.api.operation import Option
from steplens.core.numbers import natural_key
from steplens.core.units import format_bytes, format_time
from steplens.store.capture import MEMORY_SNAPSHOT
from steplens.store.schema import HOST
from steplens.views import memory as memory_view
from steplens.views.blocks import DataTable, Headline, Paragraph, Row
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import FEW_ROWS, PageBlock, blocks_of, pick
from steplens.web.pages.links import Link
from steplens.web.pages.sections import csv_of, own_notes, run_page
from steplens.web.results import ServedRun


@run_page
def memory(
    run: ServedRun,
    device: Annotated[str | None, Option("As rank:device. Default: the fullest.")] = None,
    at: Annotated[int | None, Option("The cursor, in nanoseconds. Default: the peak.")] = None,
) -> list[PageBlock]:
    """Memory over time, and what was alive at one instant."""
    result = run.result("memory")
    if not (by_key := {_device_key(row): row for row in result.rows()}):
        absent = blocks.empty("This run has no memory events") | own_notes(run, result)
        return _programs(run) or [absent]
    rows = list(by_key.values())
    row = by_key.get(device or "") or memory_view.fullest_device(rows)
    page = [blocks.headline([memory_headline(row)]) | own_notes(run, result)]
    few = memory_view.devices_table(rows, FEW_ROWS)
    if len(rows) > 1:
        # Of many devices, one of each cohort is offered. The table leads to any other.
        typical = sorted(set(map(_device_key, [row, *few.rows])), key=natural_key)
        options = {key: _device_name(by_key[key]) for key in (typical if few.remark else by_key)}
        page.append(blocks.choice("Device", "device", options, _device_key(row), ["at"]))
    page += _memory_at(run, row, at)
    full = DataTable(memory_view.DEVICE_COLUMNS, rows, len(rows))
    devices = blocks.table("Devices", full, _device_link) | csv_of(run, "memory")
    if few.remark:
        page.append(blocks.table("Devices", few, _device_link))
        devices |= {"title": "Each device", "folded": True}
    return [*page, devices, *_programs(run)]


def _programs(run: ServedRun) -> list[PageBlock]:
    """What XLA reserves for each of its programs, if the trace says."""
    if not run.whole.parts[0].info.format.startswith("xplane"):
        return []
    result = run.result("buffers")
    if not (described := blocks_of(result)):
        return []
    programs, arrays = pick(described, DataTable)
    return [
        blocks.headline(described) | own_notes(run, result),
        blocks.table("Programs", programs),
        blocks.table("Their arrays", arrays) | csv_of(run, "buffers", arrays.total_rows),
    ]


def _memory_at(run: ServedRun, row: Row, at_ns: int | None) -> list[PageBlock]:
    """One device's curve, and the allocations that are alive at `at_ns` or else at the peak."""
    capture = memory_view.capture_of(run.dataset, row)
    tables = capture.load()
    cursor_ns = row["peak_ns"] if at_ns is None else at_ns
    chart = memory_view.memory_curve(tables, row["device"], cursor_ns)
    if (live := live_blocks_at(tables, row["device"], cursor_ns)) is None:
        return [blocks.figure(chart, hint="The trace does not say what is alive when.")]
    hint = "Click the curve to see what is alive there."
    page = [blocks.figure(chart, lambda ns: {"at": ns}, hint)]
    if live:
        when = "the peak" if at_ns is None else format_time(at_ns)
        title = f"Alive at {when}: {format_bytes(sum(each['bytes'] for each in live))}"
        has_timeline = capture.info.format != MEMORY_SNAPSHOT
        link = (lambda each: links.allocating_op(each["op"])) if has_timeline else None
        table = DataTable.of_rows(live, memory_view.ALLOCATION_COLUMNS)
        is_early = any(each["role"] == BEFORE_CAPTURE for each in live)
        lines = ["What was made before the capture began has no op or stack."] if is_early else []
        page.append(blocks.table(title, table, link, lines))
    return page


def memory_headline(row: Row) -> Headline:
    if row["peak_bytes"] is None:
        text = f"Memory rises by {format_bytes(row['rise_bytes'])}"
    else:
        text = f"Peak {format_bytes(row['peak_bytes'])}"
        if row["growth_bytes"]:
            text += f", growing by {format_bytes(row['growth_bytes'])} a step"
    return Headline(text, [Paragraph(f"On {_device_name(row)}, at {format_time(row['peak_ns'])}.")])


def _device_key(row: Row) -> str:
    return f"{row['rank']}:{row['device']}"


def _device_link(row: Row) -> Link:
    return {"device": _device_key(row), "at": None}


def _device_name(row: Row) -> str:
    device = "the CPU" if row["device"] == HOST else f"device {row['device']}"
    return f"rank {row['rank']}, {device}"
