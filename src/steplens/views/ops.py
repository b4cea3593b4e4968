"""The blocks of the `ops` and `modules` analyses."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import polars as pl

from steplens.analysis.modules import SEPARATOR
from steplens.core.trees import common_prefix
from steplens.core.units import format_time
from steplens.taxonomy.events import MODULE_FRAME_PREFIX
from steplens.taxonomy.stacks import is_library_frame, short_stack
from steplens.views import charts
from steplens.views.blocks import (
    Block,
    Column,
    DataTable,
    Display,
    Figure,
    Paragraph,
    Row,
)
from steplens.views.charts import Chart, escape_label

_MAX_FLAME_DEPTH = 14


def format_shapes(shapes: str) -> str:
    """Drops the outer brackets, and the empty shapes that stand for trailing scalars."""
    inner = shapes[1:-1]
    while inner.endswith(",[]"):
        inner = inner.removesuffix(",[]")
    return inner.replace("],[", "] [")


def _indent_module(path: str) -> str:
    *parents, name = path.split(SEPARATOR)
    return " " * len(parents) + name


CALLS = Column.integer("calls", "calls")
_OP_COLUMNS = [
    Column.text("name", "op"),
    CALLS,
    Column.time("self_device_ns", "self device"),
    Column.time("device_ns", "device", optional=True),
    Column.time("mean_device_ns", "per call", optional=True),
    Column.time("self_host_ns", "self host"),
    Column.time("host_ns", "host", optional=True),
    Column("shapes", "input shapes", format_shapes, is_text=True),
    Column("strides", "strides", format_shapes, is_text=True),
    Column("stack", "called from", short_stack, is_text=True),
]
_MODULE_COLUMNS = [
    Column("name", "module", _indent_module, is_text=True),
    CALLS,
    Column.time("device_ns", "fwd device"),
    Column.time("backward_device_ns", "bwd device"),
    Column.time("host_ns", "fwd host"),
    Column.time("backward_host_ns", "bwd host"),
    Column.time("self_device_ns", "self device", optional=True),
    Column.time("self_host_ns", "self host", optional=True),
]


def summed_table(table: DataTable, ranks: int) -> Iterator[Block]:
    """Sums over several ranks may be far longer than the run, so a line says that they are sums."""
    yield table
    if ranks > 1 and table.rows:
        yield Paragraph(f"Summed over {ranks:,} ranks.", "dim")


def _side(frame: pl.DataFrame) -> str:
    """Where to measure the rows: on the device if any has time there, else on the host."""
    return "device" if frame["self_device_ns"].sum() else "host"


def ops_blocks(frame: pl.DataFrame, ranks: int, display: Display) -> Iterator[Block]:
    def draw() -> Chart | None:
        side = _side(frame)
        series = {f"self {side}": frame[f"self_{side}_ns"].head(charts.MAX_BARS).to_list()}
        flame = flame_graph(frame) if "stack" in frame else None
        return flame or charts.time_bars(f"Self {side} time", frame["name"].to_list(), series)

    yield from summed_table(DataTable.of_frame(frame, _OP_COLUMNS, display.top), ranks)
    yield Figure(draw)


def flame_graph(frame: pl.DataFrame) -> Chart | None:
    """From the rows of `ops` by stack. None if the trace has no stacks."""
    side = _side(frame)
    self_ns = Counter[tuple[str, ...]]()

    @cache
    def is_shown(caller: str) -> bool:
        return caller.startswith(MODULE_FRAME_PREFIX) or not is_library_frame(caller)

    for stack, name, ns in frame.select("stack", "name", f"self_{side}_ns").iter_rows():
        shown = filter(is_shown, filter(None, (stack or "").split(";")))
        callers = [caller.removeprefix(MODULE_FRAME_PREFIX) for caller in shown]
        self_ns[(*callers, name or "")] += ns or 0
    if not any(frame["stack"]) or not any(self_ns.values()):
        return None
    # The launcher's frames lie above everything that matters, and would fill the picture.
    whole_ns = self_ns.total()
    trunk = common_prefix(
        [p[:-1] for p, ns in self_ns.items() if len(p) > 1 and 100 * ns > whole_ns]
    )
    totals = Counter[tuple[str, ...]]()
    for path, ns in self_ns.items():
        is_on_trunk = len(path) > len(trunk) and list(path[: len(trunk)]) == trunk
        path = ("all", *(path[len(trunk) :] if is_on_trunk else path))
        for depth in range(1, len(path) + 1):
            totals[path[:depth]] += ns
    visible = [path for path, ns in totals.items() if ns > whole_ns / 1000]
    ids = {path: str(index) for index, path in enumerate(visible)}
    trace = {
        "type": "icicle",
        "ids": list(ids.values()),
        "parents": [ids.get(path[:-1], "") for path in visible],
        "labels": [escape_label(_frame_label(path[-1])) for path in visible],
        "values": [totals[path] for path in visible],
        "hovertext": [f"{escape_label(p[-1], 120)}: {format_time(totals[p])}" for p in visible],
        "hoverinfo": "text",
        "branchvalues": "total",
        "tiling": {"orientation": "v", "pad": 1},
        "maxdepth": _MAX_FLAME_DEPTH,
        "marker": {
            "colors": list(map(len, visible)),
            "colorscale": [[0, "#c9dbfb"], [1, "#f7d3b5"]],
            "line": {"width": 0},
        },
        "textfont": {"color": "#1a2230"},
        "textposition": "middle center",
    }
    height = 50 + 30 * min(max(map(len, visible), default=1), _MAX_FLAME_DEPTH)
    return Chart(
        f"{side.capitalize()} time by stack and module",
        charts.plotly_spec([trace], height, {}, {}, uniformtext={"minsize": 10, "mode": "hide"}),
        "PyTorch's frames, those above all else and those under 0.1% are left out. "
        "Click a box to zoom.",
    )


def _frame_label(name: str) -> str:
    """Of a path, the end tells frames apart."""
    *folders, last = name.split("/")
    return f"…/{last}" if len(folders) > 1 else name


def modules_blocks(frame: pl.DataFrame, ranks: int, display: Display) -> Iterator[Block]:
    """The costliest modules, each under its parent. The frame is sorted by cost."""
    cost_order = {name: index for index, name in enumerate(frame["name"])}

    def tree_order(row: Row) -> list[int]:
        path = row["name"].split(SEPARATOR)
        return [cost_order.get(SEPARATOR.join(path[: end + 1]), -1) for end in range(len(path))]

    def draw() -> Chart | None:
        side = "device" if frame["device_ns"].sum() else "host"
        first = frame.head(charts.MAX_BARS)
        names = [name.split(SEPARATOR)[-1] for name in frame["name"]]
        series = {
            "forward": first[f"{side}_ns"].to_list(),
            "backward": first[f"backward_{side}_ns"].to_list(),
        }
        return charts.time_bars(f"{side.capitalize()} time by module", names, series)

    table = DataTable.of_frame(frame, _MODULE_COLUMNS, display.top)
    yield from summed_table(replace(table, rows=sorted(table.rows, key=tree_order)), ranks)
    yield Figure(draw)
