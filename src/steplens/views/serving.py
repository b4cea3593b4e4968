"""The blocks of `serving`, and its lines for the summary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from steplens.analysis.decode_delay import DecodeDelay, decode_delay
from steplens.core.units import MS, format_rate, format_share, format_time, plural
from steplens.store.schema import DECODE, MIXED, PAUSE, PREFILL, SERVING_KINDS, Steps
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
    TitledList,
)
from steplens.views.charts import Chart
from steplens.views.steps import step_label

if TYPE_CHECKING:
    from steplens.analysis.serving.report import ServingReport, ServingTime
    from steplens.analysis.serving.sizes import BatchRow, StepCost

# A cause of lost time leads if it has this share. Below that, the device's own work does.
_MIN_FINDING_SHARE = 0.15
_MIN_SUMMARY_SHARE = 0.05
_MAX_POINTS = 2000
_COLOURS = {PREFILL: charts.BLUE, DECODE: charts.GREEN, MIXED: charts.PURPLE, None: charts.GREY}


class _Statement(NamedTuple):
    share: float
    text: str


_COLUMNS = [
    Column.text("kind", "kind"),
    Column("tokens", "tokens"),
    Column.integer("requests", "requests"),
    Column.integer("steps", "steps"),
    Column.time("step_ns", "median step"),
    Column.time("device_busy_ns", "busy"),
    Column("tokens_per_s", "tokens/s", format_rate),
    Column.time("total_ns", "total", optional=True),
]


def summary_lines(captures: Sequence[Steps]) -> list[str]:
    """At most one line for the summary, from the steps of one device in each of its captures."""
    if not any(steps.kind.is_in(*SERVING_KINDS).any() for steps in captures):
        return []
    delay = decode_delay(captures)
    held = _held_decodes(delay) if delay else None
    return [held.text] if held and held.share >= _MIN_SUMMARY_SHARE else []


def serving_blocks(report: "ServingReport", display: Display) -> Iterator[Block]:
    if report.time is None:
        kinds = " and ".join(report.other_kinds)
        found = f"its steps are {kinds}" if kinds else "no step is a prefill or a decode"
        yield Headline(f"This trace shows no serving: {found}.")
        return
    statements = list(_statements(report, report.time))
    lead = max(statements, key=lambda each: each.share, default=None)
    if lead and lead.share >= _MIN_FINDING_SHARE:
        headline = lead.text
    else:
        headline = _busy_line(report, report.time)
    lines = [*_rate_lines(report), *(each.text for each in statements if each.text != headline)]
    yield Headline(headline, [Paragraph(line) for line in lines])
    yield BLANK
    if parts := _time_lines(report, report.time):
        yield TitledList(f"Where the {format_time(report.time.total_ns)} go", parts)
        yield BLANK
    if not report.rows:
        return
    yield DataTable.of_rows([_row(row) for row in report.rows], _COLUMNS, display.top)
    for cost in report.costs:
        yield Paragraph(_cost_line(cost))
    yield Figure(partial(_size_chart, report))


def _statements(report: "ServingReport", time: "ServingTime") -> Iterator[_Statement]:
    """What costs time, each with the share of it that is lost."""
    device = report.device_noun
    total = time.total_ns or 1
    if (share := (time.request_wait_ns or 0) / total) >= _MIN_FINDING_SHARE:
        yield _Statement(
            share,
            f"The server has no request for {format_share(share)} of the time, so its throughput "
            "is that of the load.",
        )
    if (time.host_wait_ns or 0) / total >= _MIN_FINDING_SHARE:
        yield _host_wait(device, time)
    if report.decodes and (held := _held_decodes(report.decodes)):
        yield held


def _host_wait(device: str, time: "ServingTime") -> _Statement:
    wait_ns = time.host_wait_ns or 0
    first_ns = time.first_host_wait_ns or 0
    share = format_share(wait_ns / time.total_ns)
    text = f"The {device} waits for the host for {share} of the time"
    if device == "CPU":
        text = f"The host is between ops for {share} of the time"
    if 2 * first_ns <= wait_ns:
        return _Statement(wait_ns / time.total_ns, f"{text}.")
    later = (wait_ns - first_ns) / (time.total_ns - first_ns or 1)
    return _Statement(
        max(later, _MIN_FINDING_SHARE),
        f"{text}, but mostly in the first step, which may be cold: {format_share(later)} without "
        f"that {format_time(first_ns)}.",
    )


def _held_decodes(delay: DecodeDelay) -> _Statement | None:
    if not delay.held_steps:
        return None
    steps = plural(delay.held_steps, "step")
    if delay.added_ns is None:
        return _Statement(0, f"Decodes share {steps} with prompts, and no step only decodes.")
    share = delay.added_ns / (delay.between_tokens_ns or 1)
    return _Statement(
        share,
        f"Prompts hold up decodes in {steps}: they add {format_time(delay.added_ns)} "
        f"({format_share(share)}) to the mean {format_time(delay.between_tokens_ns)} between "
        f"tokens, and the longest wait is {format_time(delay.longest_ns)} "
        f"(step {delay.longest_step}).",
    )


def _busy_line(report: "ServingReport", time: "ServingTime") -> str:
    total = time.total_ns or 1
    clauses = []
    if time.device_busy_ns is not None:
        share = format_share(time.device_busy_ns / total)
        clauses.append(f"the {report.device_noun} is busy for {share} of the time")
    if len(report.kinds) > 1:
        main = max(report.kinds, key=lambda each: each.total_ns)
        clauses.append(
            f"{main.kind or 'other'} steps take {format_share(main.total_ns / total)} of it"
        )
    line = ", and ".join(clauses) or f"the steps take {format_time(time.total_ns)}"
    if time.device_busy_ns is None:
        line = line.replace("of it", "of the time")
    return f"{line[0].upper()}{line[1:]}."


def _rate_lines(report: "ServingReport") -> Iterator[str]:
    rates = {"prompt": report.prefill_tokens_per_s, "decoded": report.decode_tokens_per_s}
    parts = [f"{format_rate(rate)} {name}" for name, rate in rates.items() if rate]
    if report.tokens_per_s:
        split = f": {' and '.join(parts)}" if len(parts) > 1 else ""
        yield f"Overall {format_rate(report.tokens_per_s)} tokens/s{split}."
    elif parts:
        yield f"Overall {parts[0]} tokens/s."
    kinds = [
        f"{each.kind or 'unknown'} {format_rate(each.tokens_per_s)}"
        for each in report.kinds
        if each.tokens_per_s
    ]
    if len(kinds) > 1:
        yield f"Within steps of each kind, tokens/s: {', '.join(kinds)}."
    if (delay := report.decodes) and not (delay.held_steps and delay.added_ns is not None):
        yield f"A request gets a token every {format_time(delay.between_tokens_ns)} on average."


def _time_lines(report: "ServingReport", time: "ServingTime") -> list[str]:
    def line(ns: int, text: str) -> str:
        return f"{format_time(ns):>8} {format_share(ns / (time.total_ns or 1)):>4}  {text}"

    device = report.device_noun
    parts = {
        f"{device} busy": time.device_busy_ns,
        "waiting for requests": time.request_wait_ns,
        "between ops" if device == "CPU" else "waiting for the host": time.host_wait_ns,
        "between queued kernels, or unexplained": time.other_idle_ns or None,
    }
    lines = [line(ns, text) for text, ns in parts.items() if ns is not None]
    if time.scheduler_ns is not None:
        text = "in the scheduler, meanwhile"
        if time.exposed_scheduler_ns is not None:
            text += f"; the {device} is idle for {format_time(time.exposed_scheduler_ns)} of that"
        lines.append(line(time.scheduler_ns, text))
    return lines


def _row(row: "BatchRow") -> dict[str, object]:
    counts = dict.fromkeys(f"{n:,}" for n in (row.min_tokens, row.max_tokens) if n is not None)
    return vars(row) | {"tokens": "-".join(counts) or None}


def _cost_line(cost: "StepCost") -> str:
    return (
        f"Fitted from {cost.min_tokens:,} to {cost.max_tokens:,} tokens, a {cost.kind} step takes "
        f"{format_time(cost.fixed_ns)} plus {format_time(cost.per_token_ns)} a token."
    )


def _size_chart(report: "ServingReport") -> Chart | None:
    """Each point stands for a kind, a count of tokens and a length."""
    traces: list[dict[str, Any]] = []
    points = []
    captions = list(map(_cost_line, report.costs))
    for steps in report.steps:
        is_known = steps.tokens > 0
        stride = (int(is_known.sum()) - 1) // _MAX_POINTS + 1
        if not stride:
            continue
        tokens = steps.tokens[is_known][::stride].tolist()
        lengths = steps.duration_ns[is_known][::stride].tolist()
        own = [(steps.kind, count, ns) for count, ns in zip(tokens, lengths, strict=True)]
        points.append(own)
        if stride > 1:
            captions.append(f"One {steps.kind or 'other'} step in {stride} is drawn.")
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": (steps.kind or "unknown").capitalize(),
                "x": tokens,
                "y": [ns / MS for ns in lengths],
                "hovertext": [f"{plural(n, 'token')}: {format_time(ns)}" for _, n, ns in own],
                "hoverinfo": "text",
                "marker": {"color": _COLOURS[steps.kind], "opacity": 0.6, "size": 8},
            }
        )
    if not traces:
        return None
    x = charts.log_axis("tokens in the step", [x for trace in traces for x in trace["x"]])
    y = charts.log_axis("ms", [y for trace in traces for y in trace["y"]])
    spec = charts.plotly_spec(traces, 320, x, y, showlegend=True)
    return Chart("Step time against batch size", spec, " ".join(captions), points)


def steps_along_time(rows: Sequence[Row]) -> Chart:
    """A bar for each of one device's `steps` rows, as wide and as high as the step is long."""
    ends = list(accumulate(row["duration_ns"] for row in rows))
    stretch_ns = ends[-1] // _MAX_POINTS + 1 if len(rows) > _MAX_POINTS else 0
    kept: dict[str | None, dict[int, tuple[int, Row]]] = defaultdict(dict)
    for at in sorted(range(len(rows)), key=lambda at: rows[at]["duration_ns"]):
        kept[rows[at]["kind"]][ends[at] // stretch_ns if stretch_ns else at] = (ends[at], rows[at])
    kept.pop(PAUSE, None)
    kinds = sorted(kept, key=lambda kind: -len(kept[kind]))
    traces = [
        {
            "type": "bar",
            "name": (kind or "other").capitalize(),
            "x": [(end - row["duration_ns"] / 2) / MS for end, row in kept[kind].values()],
            "y": [row["duration_ns"] / MS for _, row in kept[kind].values()],
            "width": [max(0.9 * r["duration_ns"], stretch_ns) / MS for _, r in kept[kind].values()],
            "hovertext": [_describe_step(row) for _, row in kept[kind].values()],
            "marker": {"color": _COLOURS.get(kind, charts.GREY), "line": {"width": 0}},
            **charts.HOVER_TEXT_ONLY,
        }
        for kind in kinds
    ]
    x = charts.axis("ms since the first step", exponentformat="none", range=[0, ends[-1] / MS])
    y = charts.axis("step, ms")
    spec = charts.plotly_spec(traces, 280, x, y, barmode="overlay", showlegend=True)
    captions = {
        "A gap is a pause.": any(row["kind"] == PAUSE for row in rows),
        "The captures are laid end to end.": rows[0]["capture"] != rows[-1]["capture"],
        f"Of each kind, the longest in every {format_time(stretch_ns)} is drawn.": stretch_ns,
    }
    caption = " ".join(text for text, applies in captions.items() if applies)
    points = [[row for _, row in kept[kind].values()] for kind in kinds]
    return Chart("Prefill and decode along time", spec, caption, points)


def _describe_step(row: Row) -> str:
    sizes = (plural(row[f"{noun}s"], noun) for noun in ("token", "request") if row[f"{noun}s"])
    facts = ", ".join([format_time(row["duration_ns"]), *sizes])
    return f"{step_label(row['step'], row['kind'])}: {facts}"
