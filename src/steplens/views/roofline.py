"""The blocks of `roofline`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import polars as pl

from steplens.analysis.roofline.outliers import Outlier
from steplens.analysis.roofline.table import Roofline
from steplens.analysis.roofline.utilisation import WorkTotals
from steplens.core.notes import format_list
from steplens.core.units import format_rate, format_share, format_time, plural
from steplens.store.schema import DECODE, SERVING_KINDS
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
    TitledList,
)
from steplens.views.charts import Chart, escape_label
from steplens.views.ops import CALLS, format_shapes

_MAX_ROOFLINE_POINTS = 400
_MAX_OUTLIER_LINES = 3
_DASHES = ("solid", "dash", "dot")
_BASIS_SIGNS = {"exact": "", "at_least": "at least", "at_most": "at most", "estimate": "about"}


_ROOFLINE_COLUMNS = [
    Column("name", "op", lambda name: name.removeprefix("aten::"), is_text=True),
    Column.text("precision", "type"),
    CALLS,
    Column.time("time_ns", "time"),
    Column("tflops", "TFLOP/s", format_rate),
    Column("gb_s", "GB/s", format_rate),
    Column.share("efficiency", "of peak"),
    Column.text("bound", "bound"),
    Column("basis", "work is", _BASIS_SIGNS.__getitem__, is_text=True),
    Column.text("step_kind", "step"),
    Column("shapes", "input shapes", format_shapes, is_text=True, optional=True),
]
_UTILISATION_COLUMNS = [
    Column.text("step_kind", "step"),
    Column("tflops", "TFLOP/s", format_rate),
    Column.share("flop_utilisation", "of peak"),
    Column("gb_s", "GB/s", format_rate),
    Column.share("bandwidth_utilisation", "of bandwidth"),
    Column.share("modelled_share", "modelled"),
]
_RANK_COLUMNS = [Column("rank", "rank"), Column("device", "device"), *_UTILISATION_COLUMNS]


def roofline_blocks(found: Roofline, by: str, display: Display) -> Iterator[Block]:
    """The utilisation of each kind of step, the slow ops, and then the table that was asked for."""
    ops = found.ops
    if not ops.is_empty():
        for kind, totals in found.kinds.items():
            yield from _utilisation_lines(kind, totals, is_only=len(found.kinds) == 1)
        yield from _peak_lines(ops)
        yield BLANK
    limit = (display.top or None) if by == "outlier" else _MAX_OUTLIER_LINES
    if found.outliers:
        has_ranks = len(found.ranks) > 1
        lines = [_describe_outlier(outlier, has_ranks) for outlier in found.outliers[:limit]]
        if more := len(found.outliers) - len(lines):
            lines.append(f"and {more:,} more; --by outlier lists them")
        yield TitledList("Far slower than their peers", lines)
        yield BLANK
    elif by == "outlier":
        yield Paragraph("No op is far slower than its peers.")
    if by == "rank":
        yield DataTable.of_frame(found.ranks, _RANK_COLUMNS, display.top)
    elif by == "kind":
        yield DataTable.of_frame(found.kinds_frame(), _UTILISATION_COLUMNS, display.top)
    elif by == "op":
        shown = ops.head(display.top) if display.top else ops
        hidden = {"basis": (shown["basis"] == "exact").all(), "step_kind": len(found.kinds) < 2}
        columns = [column for column in _ROOFLINE_COLUMNS if not hidden.get(column.field)]
        yield DataTable.of_frame(ops, columns, display.top)
    yield Figure(partial(_roofline_chart, ops))


def _describe_outlier(outlier: Outlier, has_ranks: bool) -> str:
    where = f" on rank {outlier.rank}" if has_ranks else ""
    return (
        f"{outlier.name} {format_shapes(outlier.shapes or '[]')}{where}: "
        f"{format_time(outlier.time_ns)} a call, not {format_time(outlier.expected_ns)} "
        f"({outlier.detail}); {format_time(outlier.excess_ns)} lost in "
        f"{plural(outlier.calls, 'call')}"
    )


def _rate(qualifier: str, rate: float | None, unit: str, share: float | None) -> list[str]:
    of_peak = f", {format_share(share)} of peak" if share else ""
    return [f"{qualifier}{format_rate(rate)} {unit}{of_peak}"] if rate else []


def _utilisation_lines(kind: str | None, totals: WorkTotals, is_only: bool) -> Iterator[Block]:
    """A decode reads all the weights for a few tokens, so its bandwidth is what counts."""
    rates = _rate(totals.flops_qualifier, totals.tflops, "TFLOP/s", totals.flop_utilisation)
    if kind == DECODE:
        rates = (
            _rate(totals.bytes_qualifier, totals.gb_s, "GB/s", totals.bandwidth_utilisation) + rates
        )
    steps = "step" if is_only and kind not in SERVING_KINDS else f"{kind or 'unnamed'} step"
    if rates:
        yield Headline(f"Over the whole {steps}: {'; '.join(rates)}.")
    if totals.modelled_share is not None:
        whose = "compute time" if is_only else f"the {steps}s' compute time"
        yield Paragraph(f"These ops are {format_share(totals.modelled_share)} of {whose}.")


def _peak_lines(ops: pl.DataFrame) -> Iterator[Block]:
    for (spec,), rows in ops.drop_nulls("spec").group_by("spec", maintain_order=True):
        peaks = rows.select("peak_tflops", "precision").drop_nulls().unique(maintain_order=True)
        rates = [f"{format_rate(peak)} TFLOP/s in {precision}" for peak, precision in peaks.rows()]
        rates.append(f"{format_rate(rows['peak_gb_s'][0])} GB/s")
        yield Paragraph(f"Dense peaks of {spec}: {format_list(rates)}", "dim")


def _roofline_chart(ops: pl.DataFrame) -> Chart | None:
    rated = [r for r in ops.iter_rows(named=True) if r["flops"] and r["bytes"] and r["tflops"]]
    if not (rows := rated[:_MAX_ROOFLINE_POINTS]):
        return None
    longest_ns = max(row["time_ns"] for row in rows)
    intensities = [row["flops"] / row["bytes"] for row in rows]
    points: dict[str, Any] = {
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
    peaks = sorted(filter(all, {(r["peak_tflops"], r["peak_gb_s"]) for r in rows}), reverse=True)
    captions = ["FLOPs and bytes are estimated from shapes."]
    if not peaks:
        best = (max(row["tflops"] for row in rows), max(row["gb_s"] for row in rows))
        roofs = [_roof(*best, "Best seen here:", "dot", intensities)]
        captions.append("The device's peaks are not known, so the roof is the best of these ops.")
    else:
        styles = zip(peaks, _DASHES, strict=False)
        roofs = [_roof(*peak, "Peak", dash, intensities) for peak, dash in styles]
    captions.append(charts.cut_caption(len(rows), len(rated), "ops, by time"))
    captions.append(charts.cut_caption(len(roofs), len(peaks), "roofs"))
    x = charts.log_axis("FLOPs per byte", [x for each in (points, *roofs) for x in each["x"]])
    y = charts.log_axis("TFLOP/s", [y for each in (points, *roofs) for y in each["y"]])
    spec = charts.plotly_spec([points, *roofs], 380, x, y)
    return Chart("Roofline", spec, " ".join(filter(None, captions)), [rows])


def _roof(
    tflops: float, gb_s: float, title: str, dash: str, intensities: Sequence[float]
) -> dict[str, Any]:
    ridge = tflops * 1000 / gb_s
    x = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
    return {
        "type": "scatter",
        "mode": "lines",
        "name": f"{title} {format_rate(tflops)} TFLOP/s, {format_rate(gb_s)} GB/s",
        "x": x,
        "y": [x[0] * gb_s / 1000, tflops, tflops],
        "line": {"color": charts.GREY, "dash": dash},
        "hoverinfo": "name",
    }
