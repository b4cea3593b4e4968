"""What all charts share. A chart is a Plotly figure as plain JSON, so Plotly is not imported."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from steplens.core import units
from steplens.views.text import printable, truncate

Axis = dict[str, Any]

BLUE = "#4a7fe0"
RED = "#e2654f"
GREEN = "#2f9e73"
GREY = "#a3abb8"
PURPLE = "#9b6bd6"
CYAN = "#2aa3bd"
GOLD = "#d9a521"
PALETTE = (RED, GREEN, BLUE, PURPLE, GOLD, GREY, CYAN)
BAR_PIXELS = 26
MAX_BARS = 16
HOVER_TEXT_ONLY = {"hoverinfo": "text", "textposition": "none"}
_MAX_LABEL_CHARS = 48


class Chart(NamedTuple):
    """A figure that has been drawn."""

    title: str
    spec: dict[str, Any]
    """The Plotly figure as plain JSON."""
    caption: str = ""
    points: Sequence[Any] = ()
    """What each point stands for, so that a page can link it.

    A heat map has a list per row, and a chart whose traces differ in their points one per trace.
    """


def escape_label(text: object, max_chars: int = _MAX_LABEL_CHARS) -> str:
    """Shortens and escapes a label, since Plotly reads HTML tags in any text."""
    import html

    return html.escape(truncate(printable(str(text)), max_chars), quote=False)


def axis(title: str, **settings: object) -> Axis:
    return {"title": {"text": title}, **settings}


def log_axis(title: str, values: Sequence[float]) -> Axis:
    """Plotly's own labels within a decade are bare digits, so these are written out."""
    positive = [value for value in values if value > 0] or [1]
    low = math.floor(math.log10(min(positive)))
    high = math.ceil(math.log10(max(positive)))
    steps = (1, 1.5, 2, 3, 5, 7) if high - low <= 1 else (1, 2, 5) if high - low <= 4 else (1,)
    ticks = [step * 10.0**power for power in range(low - 1, high + 1) for step in steps]
    texts = [f"{tick:,.0f}" if tick >= 10 else f"{tick:.2g}" for tick in ticks]
    ends = [math.log10(min(positive)), math.log10(max(positive))]
    margin = max((ends[1] - ends[0]) / 12, 0.1)
    limits = [ends[0] - margin, ends[1] + margin]
    return axis(title, type="log", tickvals=ticks, ticktext=texts, range=limits)


def category_axis(names: Sequence[str], **settings: object) -> Axis:
    """An axis that places its labels by position, since names may repeat."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": names}
    return {**ticks, "showgrid": False, "zeroline": False, **settings}


def plotly_spec(
    traces: list[dict[str, Any]], height: int, x: Axis, y: Axis, **layout: object
) -> dict[str, Any]:
    """A figure of these traces, `height` pixels high, with the settings of its two axes."""
    axes = {"xaxis": {"automargin": True, **x}, "yaxis": {"automargin": True, **y}}
    margin = {"l": 8, "r": 16, "t": 8, "b": 8}
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02, "x": 0, "traceorder": "normal"}
    return {
        "data": traces,
        "layout": {"height": height, "margin": margin, "legend": legend, **axes, **layout},
    }


def stacked_bars(
    names: Sequence[object],
    series: Mapping[str, Sequence[int]],
    colours: Iterable[str],
    axis_title: str,
    unit: str = "ms",
) -> dict[str, Any]:
    """A horizontal bar per name. The series are nanoseconds or bytes, drawn in `unit`."""
    scale = (units.TIME_UNITS | units.BYTE_UNITS)[unit]
    format_value = units.format_bytes if unit in units.BYTE_UNITS else units.format_time
    totals = [sum(column) or 1 for column in zip(*series.values(), strict=True)]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": [value / scale for value in values],
            "y": list(range(len(names))),
            "hovertext": [
                f"{part}: {format_value(value)}, {units.format_share(value / total)}"
                for value, total in zip(values, totals, strict=True)
            ],
            "marker": {"color": colour},
            **HOVER_TEXT_ONLY,
        }
        for (part, values), colour in zip(series.items(), colours, strict=False)
        if any(values)
    ]
    x = axis(axis_title)
    y = category_axis(list(map(escape_label, names)), autorange="reversed")
    height = 110 + BAR_PIXELS * len(names)
    return plotly_spec(traces, height, x, y, barmode="stack", showlegend=len(series) > 1)


def time_bars(
    title: str,
    names: Sequence[object],
    series: Mapping[str, Sequence[int | None]],
    colours: Iterable[str] = (BLUE, GREEN),
) -> Chart | None:
    """Stacked bars of nanoseconds for the first `MAX_BARS` names, or None if all are zero."""
    times = {part: [ns or 0 for ns in values[:MAX_BARS]] for part, values in series.items()}
    if not (longest_ns := max((ns for values in times.values() for ns in values), default=0)):
        return None
    unit = "s" if longest_ns >= units.SECOND else "ms"
    count = max(map(len, (names, *series.values())))
    spec = stacked_bars(names[:MAX_BARS], times, colours, unit, unit)
    return Chart(title, spec, cut_caption(MAX_BARS, count))


def cut_caption(shown: int, count: int, noun: str = "") -> str:
    """Says that a chart has only the first of some things, if it has."""
    return f"The first {shown:,} of {f'{count:,} {noun}'.strip()}." if count > shown else ""


def heat_map(
    values_ms: Sequence[Sequence[float | None]],
    texts: Sequence[Sequence[str]],
    rows: Sequence[str],
    columns: Sequence[str],
    column_title: str,
) -> dict[str, Any]:
    trace = {
        "type": "heatmap",
        "z": values_ms,
        "hovertext": texts,
        "hoverinfo": "text",
        "colorscale": [[0, "#d5e2f8"], [0.5, "#7d9fe6"], [1, "#6b3fc4"]],
        "colorbar": axis("ms", thickness=12, outlinewidth=0),
        "xgap": int(len(columns) < 100),
        "ygap": int(len(rows) < 64),
    }

    def sparse_axis(names: Sequence[str], title: str, **settings: object) -> Axis:
        stride = max(len(names) // 24, 1)
        ticks = list(range(0, len(names), stride))
        return category_axis(names[::stride], **axis(title, tickvals=ticks, **settings))

    height = min(130 + BAR_PIXELS * len(rows), 640)
    y = sparse_axis(rows, "", autorange="reversed")
    return plotly_spec([trace], height, sparse_axis(columns, column_title), y)
