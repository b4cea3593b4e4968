"""Bars whose parts add up to a whole."""

from collections.abc import Iterable, Mapping, Sequence

from steplens.analysis.breakdown import PHASES
from steplens.analysis.summary import RankSummary
from steplens.core.units import (
    BYTE_UNITS,
    MS,
    TIME_UNITS,
    format_bytes,
    format_change,
    format_share,
    format_time,
)
from steplens.views.cohorts import Cohort, named
from steplens.views.compare import Report
from steplens.views.figures.layout import (
    BAR_PIXELS,
    BLUE,
    GREEN,
    GREY,
    PARTS,
    PHASE_COLOURS,
    RED,
    Figure,
    Row,
    categories,
    framed,
    label,
)
from steplens.views.summary import grouped, has_many_devices, segments, segments_of, step_label

_HOVER = {"hoverinfo": "text", "textposition": "none"}


def stacked_bars(
    names: Sequence[object],
    series: Mapping[str, Sequence[int]],
    colours: Iterable[str],
    title: str,
    symbol: str = "ms",
) -> Figure:
    """A row for each name, of times or sizes, in the unit with that symbol."""
    unit = (TIME_UNITS | BYTE_UNITS)[symbol]
    worded = format_bytes if symbol in BYTE_UNITS else format_time
    totals = [sum(column) or 1 for column in zip(*series.values(), strict=True)]
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": [time / unit for time in times],
            "y": list(range(len(names))),
            "hovertext": [
                f"{part}: {worded(t)}, {format_share(t / w)}"
                for t, w in zip(times, totals, strict=True)
            ],
            "marker": {"color": colour},
            **_HOVER,
        }
        for (part, times), colour in zip(series.items(), colours, strict=False)
        if any(times)
    ]
    y = categories(list(map(label, names)), autorange="reversed")
    height = 110 + BAR_PIXELS * len(names)
    return framed(
        data, height, {"title": {"text": title}}, y, barmode="stack", showlegend=len(series) > 1
    )


def _names(found: Sequence[Cohort[RankSummary]]) -> list[str]:
    with_devices = has_many_devices(found)
    return [
        named(row.rank for row in each.members)
        + f" · {each.typical.device}" * (with_devices and len(each.members) == 1)
        for each in found
    ]


def rank_bars(found: Sequence[Cohort[RankSummary]]) -> Figure:
    columns = zip(*(segments_of(each.typical) for each in found), strict=True)
    series = dict(zip(PARTS, columns, strict=False))
    return stacked_bars(_names(found), series, PARTS.values(), "typical step, ms")


def phase_bars(ranks: Sequence[RankSummary], most: int) -> Figure:
    found = grouped(ranks, most, lambda row: [row.typical[name] or 0 for name in PHASES])
    series = {
        n.removesuffix("_ns"): [each.typical.typical[n] or 0 for each in found] for n in PHASES
    }
    colours = (*PHASE_COLOURS[:3], *PHASE_COLOURS[4:])
    return stacked_bars(_names(found), series, colours, "ms")


def step_bars(steps: Sequence[Row]) -> Figure:
    """Each with the fields of `steps`."""
    columns = list(zip(*map(segments, steps), strict=True))
    data = [
        {
            "type": "bar",
            "name": part,
            "y": [time / MS for time in times],
            "hovertext": [
                f"{step_label(row['step'], row['kind'])} · {part}: {format_time(t)}"
                for row, t in zip(steps, times, strict=True)
            ],
            "marker": {
                "color": colour,
                "opacity": [1 if row["complete"] else 0.4 for row in steps],
            },
            **_HOVER,
        }
        for (part, colour), times in zip(PARTS.items(), columns, strict=False)
        if any(times)
    ]
    every = max(len(steps) // 25, 1)
    x = {
        "tickvals": list(range(0, len(steps), every)),
        "ticktext": ["pause" if r["step"] is None else str(r["step"]) for r in steps[::every]],
    }
    x |= {"range": [-0.6, max(len(steps), 8) - 0.4]}
    return framed(
        data,
        260,
        {"title": {"text": "step"}, **x},
        {"title": {"text": "ms"}},
        barmode="stack",
        showlegend=False,
    )


def waterfall(report: Report) -> Figure:
    """From the old step, through each cause, to the new one."""
    old, new = report.difference.old.step_ns or 0, report.difference.new.step_ns or 0
    lines = report.causes
    deltas = [line.delta_ns for line in lines] or [new - old]
    names = [
        label(f"{line.name} · {line.phase}" if line.phase else line.name) for line in lines
    ] or ["change"]
    trace = {
        "type": "waterfall",
        "orientation": "h",
        "measure": ["absolute", *["relative"] * len(deltas), "total"],
        "x": [time / MS for time in (old, *deltas, 0)],
        "y": list(range(len(deltas) + 2)),
        "text": [format_time(old), *map(format_change, deltas), format_time(new)],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "none",
        **{
            way: {"marker": {"color": c}}
            for way, c in (("increasing", RED), ("decreasing", GREEN), ("totals", BLUE))
        },
        "connector": {"line": {"color": GREY, "width": 1}},
    }
    y = categories(["Old step", *names, "New step"], autorange="reversed")
    figure = framed(
        [trace], 60 + (BAR_PIXELS + 4) * (len(deltas) + 2), {"title": {"text": "ms"}}, y
    )
    figure["layout"]["margin"]["r"] = 64
    return figure
