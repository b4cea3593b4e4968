"""The blocks of the `ops`, `kernels`, `modules` and `roofline` analyses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from steplens.analysis.totals import SEPARATOR
from steplens.core.notes import format_list
from steplens.core.trees import common_prefix
from steplens.core.units import SECOND, format_share, format_time
from steplens.taxonomy.events import MODULE_FRAME_PREFIX
from steplens.taxonomy.kernels import short_kernel_name
from steplens.taxonomy.stacks import is_library_frame, short_stack
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    Block,
    Column,
    DataTable,
    Display,
    Figure,
    Headline,
    Paragraph,
    Row,
)
from steplens.views.charts import Chart, escape_label

_MAX_FLAME_DEPTH = 14
_MAX_ROOFLINE_POINTS = 400
# If the ops with a formula take less of the compute time, the step's rate is a lower bound.
_MIN_MODELLED_SHARE = 0.9
_TENSOR_CORE_USES = {"On tensor cores": True, "Not on them": False, "The name does not say": None}


def _format_shapes(shapes: str) -> str:
    """Drops the outer brackets, and the empty shapes that stand for trailing scalars."""
    inner = shapes[1:-1]
    while inner.endswith(",[]"):
        inner = inner.removesuffix(",[]")
    return inner.replace("],[", "] [")


def _format_rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _indent_module(path: str) -> str:
    *parents, name = path.split(SEPARATOR)
    return " " * len(parents) + name


_CALLS = Column.integer("calls", "calls")
_OP_COLUMNS = [
    Column.text("name", "op"),
    _CALLS,
    Column.time("self_device_ns", "self device"),
    Column.time("device_ns", "device", optional=True),
    Column.time("self_host_ns", "self host"),
    Column.time("host_ns", "host", optional=True),
    Column("shapes", "input shapes", _format_shapes, is_text=True),
    Column("stack", "called from", short_stack, is_text=True),
]
_KERNEL_COLUMNS = [
    Column("name", "kernel", short_kernel_name, is_text=True),
    Column.text("kind", "kind"),
    _CALLS,
    Column.time("total_ns", "total"),
    Column.share("share", "share"),
    Column.text("op", "launched by", optional=True),
    Column("tensor_cores", "TC", lambda used: "yes" if used else "no"),
    Column.share("occupancy", "occ."),
    Column.time("mean_ns", "mean", optional=True),
]
_MODULE_COLUMNS = [
    Column("name", "module", _indent_module, is_text=True),
    _CALLS,
    Column.time("device_ns", "fwd device"),
    Column.time("backward_device_ns", "bwd device"),
    Column.time("host_ns", "fwd host"),
    Column.time("backward_host_ns", "bwd host"),
    Column.time("self_device_ns", "self device", optional=True),
    Column.time("self_host_ns", "self host", optional=True),
]
_ROOFLINE_COLUMNS = [
    Column("name", "op", lambda name: name.removeprefix("aten::"), is_text=True),
    Column.text("precision", "type"),
    _CALLS,
    Column.time("time_ns", "time"),
    Column("tflops", "TFLOP/s", _format_rate),
    Column("gb_s", "GB/s", _format_rate),
    Column.share("efficiency", "of peak"),
    Column.text("bound", "bound"),
    Column("shapes", "input shapes", _format_shapes, is_text=True, optional=True),
]
_UTILISATION_COLUMNS = [
    Column("rank", "rank"),
    Column("device", "device"),
    Column("tflops", "TFLOP/s", _format_rate),
    Column.share("flop_utilisation", "of peak"),
    Column.share("modelled_share", "modelled"),
]


def _summed_table(table: DataTable, ranks: int) -> Iterator[Block]:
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
        first = frame.head(charts.MAX_BARS)
        series = {f"self {side}": first[f"self_{side}_ns"].to_list()}
        flame = flame_graph(frame) if "stack" in frame else None
        return flame or charts.time_bars(f"Self {side} time", first["name"].to_list(), series)

    yield from _summed_table(DataTable.of_frame(frame, _OP_COLUMNS, display.top), ranks)
    yield Figure(draw)


def flame_graph(frame: pl.DataFrame) -> Chart | None:
    """From the rows of `ops` by stack. None if the trace has no stacks."""
    side = _side(frame)
    self_ns = Counter[tuple[str, ...]]()
    for stack, name, ns in frame.select("stack", "name", f"self_{side}_ns").iter_rows():
        callers = [
            caller.removeprefix(MODULE_FRAME_PREFIX)
            for caller in (stack or "").split(";")
            if caller and (caller.startswith(MODULE_FRAME_PREFIX) or not is_library_frame(caller))
        ]
        self_ns[*callers, name or ""] += ns or 0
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
        "labels": [escape_label(path[-1]) for path in visible],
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
        "PyTorch's frames, and those above all else, are left out. Click a box to zoom.",
    )


def kernels_blocks(frame: pl.DataFrame, ranks: int, display: Display) -> Iterator[Block]:
    graph = pl.when(pl.col("graph_calls") > 0).then(pl.lit("(graph)"))
    share = (pl.col("total_ns") / pl.col("total_ns").sum()).fill_nan(None)
    shown = frame.with_columns(op=pl.coalesce("op", graph), share=share)
    yield from _summed_table(DataTable.of_frame(shown, _KERNEL_COLUMNS, display.top), ranks)
    yield Figure(partial(_kernel_kind_bars, frame))


def _kernel_kind_bars(frame: pl.DataFrame) -> Chart | None:
    if frame.is_empty():
        return None
    by_use = Counter[tuple[str, bool | None]]()
    by_kind = Counter[str]()
    for kind, tensor_cores, ns in frame.select("kind", "tensor_cores", "total_ns").iter_rows():
        by_use[kind, tensor_cores] += ns
        by_kind[kind] += ns
    kinds = [kind for kind, _ in by_kind.most_common()]
    series = {name: [by_use[k, use] for k in kinds] for name, use in _TENSOR_CORE_USES.items()}
    share = format_share(sum(series["On tensor cores"]) / (by_kind.total() or 1))
    caption = f"{share} of this time is on tensor cores, going by the kernels' names."
    if all(use is None for _, use in by_use):
        series = {"Time": [by_kind[kind] for kind in kinds]}
        caption = "Each kernel's kind is estimated."
    unit = "s" if max(by_kind.values()) >= SECOND else "ms"
    colours = (charts.GREEN, charts.BLUE, charts.GREY)
    spec = charts.stacked_bars(kinds, series, colours, f"total, {unit}", unit)
    return Chart("Time by kind of kernel", spec, caption)


def modules_blocks(frame: pl.DataFrame, ranks: int, display: Display) -> Iterator[Block]:
    """The costliest modules, each under its parent. The frame is sorted by cost."""
    cost_order = {name: index for index, name in enumerate(frame["name"])}

    def tree_order(row: Row) -> list[int]:
        path = row["name"].split(SEPARATOR)
        return [cost_order.get(SEPARATOR.join(path[: end + 1]), -1) for end in range(len(path))]

    def draw() -> Chart | None:
        side = "device" if frame["device_ns"].sum() else "host"
        first = frame.head(charts.MAX_BARS)
        names = [name.split(SEPARATOR)[-1] for name in first["name"]]
        series = {
            "forward": first[f"{side}_ns"].to_list(),
            "backward": first[f"backward_{side}_ns"].to_list(),
        }
        return charts.time_bars(f"{side.capitalize()} time by module", names, series)

    table = DataTable.of_frame(frame, _MODULE_COLUMNS, display.top)
    yield from _summed_table(replace(table, rows=sorted(table.rows, key=tree_order)), ranks)
    yield Figure(draw)


def roofline_blocks(
    ops: pl.DataFrame, ranks: pl.DataFrame, by_rank: bool, display: Display
) -> Iterator[Block]:
    """The step's FLOP utilisation, then a table of the ops or of the ranks."""
    if not ops.is_empty():
        yield from _utilisation_lines(ops, ranks)
        yield BLANK
    if by_rank:
        yield DataTable.of_frame(ranks, _UTILISATION_COLUMNS, display.top)
    else:
        yield DataTable.of_frame(ops, _ROOFLINE_COLUMNS, display.top)
    yield Figure(partial(_roofline_chart, ops))


def _utilisation_lines(ops: pl.DataFrame, ranks: pl.DataFrame) -> Iterator[Block]:
    means = ranks.select(pl.col("tflops", "flop_utilisation", "modelled_share").mean())
    tflops, utilisation, modelled = means.row(0)
    if tflops is not None:
        is_known = not ranks["flop_utilisation"].has_nulls()
        of_peak = f", {format_share(utilisation)} of peak" if is_known else ""
        bound = "at least " if (modelled or 0) < _MIN_MODELLED_SHARE else ""
        yield Headline(f"Over the whole step: {bound}{_format_rate(tflops)} TFLOP/s{of_peak}.")
    if modelled is not None:
        yield Paragraph(f"These ops are {format_share(modelled)} of compute time.")
    for (spec,), rows in ops.drop_nulls("spec").group_by("spec", maintain_order=True):
        peaks = rows.select("peak_tflops", "precision").drop_nulls().unique(maintain_order=True)
        rates = [f"{_format_rate(peak)} TFLOP/s in {precision}" for peak, precision in peaks.rows()]
        rates.append(f"{_format_rate(rows['peak_gb_s'][0])} GB/s")
        yield Paragraph(f"Dense peaks of {spec}: {format_list(rates)}", "dim")


def _roofline_chart(ops: pl.DataFrame) -> Chart | None:
    rated = [r for r in ops.iter_rows(named=True) if r["flops"] and r["bytes"] and r["tflops"]]
    if not (rows := rated[:_MAX_ROOFLINE_POINTS]):
        return None
    longest_ns = max(row["time_ns"] for row in rows)
    intensities = [row["flops"] / row["bytes"] for row in rows]
    points = {
        "type": "scatter",
        "mode": "markers",
        "name": "Ops, sized by time",
        "x": intensities,
        "y": [row["tflops"] for row in rows],
        "hovertext": [
            f"{escape_label(row['name'])} {escape_label(row['shapes'])}<br>"
            f"{format_time(row['time_ns'])}, {row['tflops']:.3g} TFLOP/s"
            for row in rows
        ],
        "hoverinfo": "text",
        "marker": {
            "color": charts.BLUE,
            "opacity": 0.6,
            "size": [5 + 22 * (row["time_ns"] / longest_ns) ** 0.5 for row in rows],
        },
    }
    x, y = (charts.axis(title, type="log", dtick="D2") for title in ("FLOPs per byte", "TFLOP/s"))
    spec = charts.plotly_spec([points, *_roofs(rows, intensities)], 380, x, y)
    return Chart("Roofline", spec, "FLOPs and bytes are estimated from shapes.", rows)


def _roofs(rows: Sequence[Row], intensities: Sequence[float]) -> Iterator[dict[str, Any]]:
    """A line for each of the three highest pairs of peak rate and bandwidth."""
    peaks = filter(all, {(row["peak_tflops"], row["peak_gb_s"]) for row in rows})
    dashes = ("solid", "dash", "dot")
    for (tflops, gb_s), dash in zip(sorted(peaks, reverse=True), dashes, strict=False):
        ridge = tflops * 1000 / gb_s
        x = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
        yield {
            "type": "scatter",
            "mode": "lines",
            "name": f"Peak {tflops:g} TFLOP/s, {gb_s:g} GB/s",
            "x": x,
            "y": [x[0] * gb_s / 1000, tflops, tflops],
            "line": {"color": charts.GREY, "dash": dash},
            "hoverinfo": "name",
        }
