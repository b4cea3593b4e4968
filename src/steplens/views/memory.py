"""The blocks of the `memory` analysis: each device's peak, then the contents of the highest."""

from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

from steplens.analysis.allocations import MIN_LEAK_BYTES
from steplens.analysis.memory import memory_curve as curve
from steplens.core.units import BYTE_UNITS, MS, format_bytes, format_share
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST
from steplens.taxonomy.stacks import short_stack
from steplens.views import charts
from steplens.views.blocks import BLANK, Block, Column, DataTable, Display, Figure, Paragraph, Row
from steplens.views.charts import Chart
from steplens.views.cohorts import group_by_rank

_SPARK_LEVELS = "▁▂▃▄▅▆▇█"
_CURVE_POINTS = 500
DEVICE_COLUMNS = [
    Column("rank", "rank"),
    Column("device", "device"),
    Column.size("peak_bytes", "peak"),
    Column.size("rise_bytes", "rise"),
    Column.size("reserved_bytes", "reserved"),
    Column.size("growth_bytes", "growth per step"),
    Column("peak_step", "in step"),
    Column.text("peak_phase", "phase"),
]
ALLOCATION_COLUMNS = [
    Column.text("op", "made by"),
    Column("role", "role", lambda role: role.replace("_", " "), is_text=True),
    Column.integer("blocks", "blocks"),
    Column.size("bytes", "size"),
    Column("stack", "called from", short_stack, is_text=True),
]


def devices_table(rows: Sequence[Row], top: int) -> DataTable:
    total = "peak_bytes" if any(row["peak_bytes"] for row in rows) else "rise_bytes"
    table = DataTable.of_rows(rows, DEVICE_COLUMNS)
    return group_by_rank(table, top, total, ("rise_bytes", "reserved_bytes", "growth_bytes"))


def memory_blocks(frame: pl.DataFrame, dataset: Dataset, display: Display) -> Iterator[Block]:
    rows = frame.drop("live", "curve_bytes").to_dicts()
    yield devices_table(rows, display.top)
    if not rows:
        return

    def draw() -> Chart:
        fullest = fullest_device(rows)
        tables = capture_of(dataset, fullest).load()
        return memory_curve(tables, fullest["device"], fullest["peak_ns"])

    ranked = frame.sort(pl.col("device") != HOST, "peak_bytes", "rise_bytes", maintain_order=True)
    row = ranked.row(-1, named=True)
    yield BLANK
    yield Paragraph(f"Rank {row['rank']}, device {row['device']}", "bold")
    yield Figure(draw, [Paragraph(_sparkline(row["curve_bytes"]), "cyan")])
    yield from _allocator_lines(row)
    if row["live"]:
        roles = Counter[str]()
        for allocation in row["live"]:
            roles[allocation["role"].replace("_", " ")] += allocation["bytes"]
        shares = (f"{role} {format_share(n / roles.total())}" for role, n in roles.most_common())
        yield Paragraph([("At the peak  ", "bold"), ", ".join(shares)])
        yield BLANK
        yield DataTable.of_rows(row["live"], ALLOCATION_COLUMNS, display.top)


def _sparkline(levels: Sequence[int]) -> str:
    lowest = min(0, *levels)
    span = max(1, *levels) - lowest
    steps = len(_SPARK_LEVELS) - 1
    return "".join(_SPARK_LEVELS[steps * (level - lowest) // span] for level in levels)


def _allocator_lines(row: Row) -> Iterator[Paragraph]:
    templates = {
        "failed_bytes": "{} asked for",
        "free_bytes": "{} of the reserve free",
        "largest_free_bytes": "the largest free block {}",
    }
    facts = ", ".join(
        template.format(format_bytes(row[field]))
        for field, template in templates.items()
        if row[field] is not None
    )
    if row["failed_bytes"] is not None:
        yield Paragraph([("Out of memory  ", "bold red"), facts])
    elif facts:
        yield Paragraph([("At the end  ", "bold"), facts])
    if (growth := row["growth_bytes"] or 0) >= MIN_LEAK_BYTES:
        advice = f"{format_bytes(growth)} a step; if that is steady, diagnose names its source"
        yield Paragraph([("Grows by  ", "bold yellow"), advice])


def fullest_device(rows: Sequence[Row]) -> Row:
    """The row with the highest peak. The host counts only if there is no other device."""
    return max(rows, key=lambda row: (row["device"] != HOST, row["peak_bytes"] or 0))


def capture_of(dataset: Dataset, row: Row) -> Part:
    return next(p for p in dataset.parts if (p.rank, p.capture) == (row["rank"], row["capture"]))


def memory_curve(tables: Tables, device: str, cursor_ns: int) -> Chart:
    """The bytes in use over time, with a line at the cursor. The points are times."""
    times, levels = (each.tolist() for each in curve(tables, device, _CURVE_POINTS))
    unit = format_bytes(max(levels)).split()[-1]
    trace = {
        "type": "scatter",
        "mode": "lines",
        "x": [ns / MS for ns in times],
        "y": [level / BYTE_UNITS.get(unit, 1) for level in levels],
        "hovertext": list(map(format_bytes, levels)),
        "hoverinfo": "text",
        "fill": "tozeroy",
        "line": {"shape": "hv", "color": charts.BLUE, "width": 1},
    }
    ends = {"x0": cursor_ns / MS, "x1": cursor_ns / MS, "yref": "paper", "y0": 0, "y1": 1}
    cursor = {"type": "line", **ends, "line": {"color": charts.RED, "width": 2}}
    x = charts.axis("ms", exponentformat="none")
    spec = charts.plotly_spec([trace], 300, x, charts.axis(unit), shapes=[cursor], hovermode="x")
    return Chart("In use", spec, points=times)
