"""The figures of a prediction's range, and of predictions for several counts of devices."""

from collections.abc import Sequence
from typing import Any

from steplens.core.units import MS, format_time
from steplens.views import charts
from steplens.views.blocks import Column, DataTable, Row
from steplens.views.charts import Chart

_BAND = "rgba(74, 127, 224, 0.2)"
_COLUMNS = [
    Column.integer("devices", "devices"),
    Column.time("step_ns", "step"),
    Column.time("low_ns", "low"),
    Column.time("high_ns", "high"),
    Column("speedup", "throughput", "{:,.1f}×".format),
    Column.share("efficiency", "efficiency"),
]


def _describe(row: Row) -> str:
    step, low, high = (format_time(row[name]) for name in ("step_ns", "low_ns", "high_ns"))
    return step if low == high else f"{step} ({low} to {high})"


def range_chart(prediction: Row) -> Chart:
    """The measured step, and the predicted one between the ends of its range."""
    step_ns = prediction["step_ns"]
    trace: dict[str, Any] = {
        "type": "bar",
        "orientation": "h",
        "x": [prediction["measured_step_ns"] / MS, step_ns / MS],
        "y": [0, 1],
        "hovertext": [format_time(prediction["measured_step_ns"]), _describe(prediction)],
        "marker": {"color": [charts.GREY, charts.BLUE]},
        **charts.HOVER_TEXT_ONLY,
    }
    ends: dict[str, Any] = {
        "type": "scatter",
        "mode": "lines+markers",
        "x": [prediction["low_ns"] / MS, prediction["high_ns"] / MS],
        "y": [1, 1],
        "line": {"color": charts.RED, "width": 3},
        "marker": {"symbol": "line-ns-open", "size": 14, "line": {"width": 3}},
        "hoverinfo": "skip",
    }
    names = [charts.escape_label(prediction[name]) for name in ("source", "cluster")]
    y = charts.category_axis([f"{names[0]}, measured", names[1]], autorange="reversed")
    spec = charts.plotly_spec([trace, ends], 150, charts.axis("a step, ms"), y, showlegend=False)
    return Chart("The step and its range", spec, f"Predicted: {_describe(prediction)}.")


def scaling_table(rows: Sequence[Row]) -> DataTable:
    """Each device keeps its batch, so the samples of a step grow with the count."""
    first = rows[0]
    shares = [first["step_ns"] / max(row["step_ns"], 1) for row in rows]
    rated = [
        {**row, "efficiency": share, "speedup": share * row["devices"] / first["devices"]}
        for row, share in zip(rows, shares, strict=True)
    ]
    return DataTable.of_rows(rated, _COLUMNS)


def scaling_chart(rows: Sequence[Row]) -> Chart:
    counts = [row["devices"] for row in rows]
    low, high, likely = (
        {"type": "scatter", "x": counts, "y": [row[name] / MS for row in rows]}
        for name in ("low_ns", "high_ns", "step_ns")
    )
    edge: dict[str, Any] = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    line: dict[str, Any] = {
        "mode": "lines+markers",
        "name": "Estimate",
        "line": {"color": charts.BLUE},
        "hovertext": [f"{row['devices']:,} devices: {_describe(row)}" for row in rows],
        "hoverinfo": "text",
    }
    band: dict[str, Any] = {"name": "Range", "fill": "tonexty", "fillcolor": _BAND}
    traces = [low | edge | {"showlegend": False}, high | edge | band, likely | line]
    x = charts.axis("devices", type="log", tickvals=counts, ticktext=[f"{n:,}" for n in counts])
    spec = charts.plotly_spec(traces, 320, x, charts.axis("a step, ms", rangemode="tozero"))
    caption = "Data parallelism grows, and each device keeps its batch."
    return Chart("Step time against the count of devices", spec, caption, [[], [], list(rows)])
