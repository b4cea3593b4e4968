"""The blocks of the `plan`, `predict` and `devices` commands."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from steplens.core.units import format_bytes, format_share, format_time, plural
from steplens.devices.hardware import GIB, Hardware, usable_bytes
from steplens.devices.machine import DeviceInfo, peak_gigaops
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
from steplens.views.charts import Chart

_MAX_LAYOUTS_IN_CHART = 8
_MIN_NOTABLE_GAIN = 0.03
_NO_SUCH_LAYOUT = "It lacks this layout or a setting; try --software torchtitan-compiled."
_TIME_PARTS = {
    "compute": "compute_ns",
    "exposed communication": "exposed_comm_ns",
    "pipeline bubble": "bubble_ns",
    "host": "host_ns",
    "optimizer": "optimizer_ns",
}
_MEMORY_PARTS = {
    role: f"{role}_bytes"
    for role in ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
}


def _format_money(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}"


_PLAN_COLUMNS = [
    *(Column(axis, axis) for axis in ("dp", "tp", "pp", "cp", "ep")),
    Column("expert_tp", "etp", optional=True),
    Column("zero", "ZeRO"),
    Column("shard_group", "Shards", optional=True),
    Column("micro_batch", "Micro"),
    Column("accumulation", "Accum", optional=True),
    Column.text("recompute", "Recompute"),
    Column.text("pipeline", "Schedule"),
    Column.time("step_ns", "Step"),
    Column.share("flop_utilisation", "MFU"),
    Column.size("peak_bytes", "Memory"),
    Column.size("over_bytes", "Over by"),
    Column("days", "Days", "{:,.3g}".format, optional=True),
    Column("cost", "Cost", _format_money, optional=True),
    Column("cost_per_billion_tokens", "Cost/Gtok", "{:,.2f}".format, optional=True),
]
# A column of the plan is left out if it has only nulls, or this value.
_UNREMARKABLE = {"cp": 1, "ep": 1, "over_bytes": 0}
_SERVING_COLUMNS = [
    *(Column(axis, axis) for axis in ("dp", "tp", "ep")),
    Column("concurrency", "Requests", "{:,}".format),
    Column("tokens_per_s", "Tokens/s", "{:,.0f}".format),
    Column.time("first_token_ns", "First token"),
    Column.time("token_ns", "Each token"),
    Column.size("weights_bytes", "Weights"),
    Column.size("cache_bytes", "Cache"),
    Column.size("peak_bytes", "Memory"),
    Column.text("verdict", "Fits"),
    Column("cost_per_million_tokens", "Cost/Mtok", "{:,.3f}".format),
]
_PREDICTION_COLUMNS = [
    Column.text("kind", "Device work"),
    Column.time("measured_ns", "Measured"),
    Column.time("predicted_ns", "Predicted"),
    Column.share("modelled_share", "Modelled"),
]
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8")
_format_number = "{:,.4g}".format
_DEVICE_COLUMNS = [
    Column.text("name", "Device"),
    Column("count", "Count"),
    Column("memory_gib", "GiB", _format_number),
    Column("usable_bytes", "Usable", lambda size: f"{size / GIB:.1f}", optional=True),
    Column("bandwidth_gb_s", "GB/s", "{:,.0f}".format),
    Column("bf16_tflops", "bf16 TF/s", _format_number),
    Column("fp32_tflops", "fp32", _format_number),
    *(Column(f"{p}_tflops", p, _format_number, optional=True) for p in ("tf32", "fp16", "fp8")),
    Column("per_node", "Node", optional=True),
    Column("link_gb_s", "Link GB/s", _format_number),
    Column("network_gb_s", "Network", _format_number),
    Column("price_per_hour", "Price/h", "{:.2f}".format),
]
_LOCAL_DEVICE_COLUMNS = [
    Column.text("name", "Here"),
    Column.text("product", "Device"),
    Column("cores", "Cores"),
    Column("clock_mhz", "MHz", "{:,.0f}".format),
    Column("memory_bytes", "GiB", lambda size: _format_number(size / GIB)),
    Column("fp32_tflops", "fp32 TF/s", _format_number),
    Column.text("spec", "Known as"),
]


def plan_blocks(rows: Sequence[Row], scalars: Row, display: Display) -> Iterator[Block]:
    """The best layout, a table of all of them, and how to run the best."""
    shown = [{**row, "pipeline": _pipeline(row)} for row in rows[: display.top or None]]
    columns = _telling_columns(_PLAN_COLUMNS, shown)
    yield _plan_headline(rows, scalars)
    yield Figure(partial(_layout_bars, "Time", rows, _TIME_PARTS, "s"))
    yield Figure(partial(_layout_bars, "Memory", rows, _MEMORY_PARTS, "GB"))
    yield from (BLANK, DataTable(columns, shown, len(rows)))
    if too_large := [row for row in rows if row["fits"] is False]:
        largest = Counter(max(_MEMORY_PARTS, key=lambda r: row[f"{r}_bytes"]) for row in too_large)
        causes = ", ".join(f"{role} in {count:,}" for role, count in largest.most_common())
        share = f"{len(too_large):,} of {plural(len(rows), 'layout')}"
        yield from (BLANK, Paragraph(f"Out of memory: {share}. The largest part is {causes}."))
    recipe = scalars["recipe"]
    if recipe and recipe["transformers"]:
        yield from (BLANK, Paragraph("transformers' TrainingArguments:", "bold"))
        yield from _shell_lines(recipe["transformers"], display.width)
    elif recipe:
        yield from (BLANK, Paragraph(f'steplens.sharding: Mesh("{recipe["mesh"]}")', "bold"))
        for tensors, layout in recipe["layouts"].items():
            yield Paragraph(f'  {tensors}: Layout("{layout}", mesh)')
        for name, key in (("Megatron-LM", "megatron"), ("torchtitan", "torchtitan")):
            yield Paragraph(f"{name}:", "bold")
            if variables := recipe.get(f"{key}_environment"):
                yield from _shell_lines(["export", *variables], display.width)
            if converters := recipe.get(f"{key}_converters"):
                yield Paragraph(f"Give model_registry {' and '.join(converters)}.", indent=2)
            if recipe[key]:
                yield from _shell_lines(recipe[key], display.width)
            else:
                yield Paragraph(_NO_SUCH_LAYOUT, indent=2)


def _shell_lines(words: Sequence[str], width: int) -> Iterator[Paragraph]:
    """The words in lines that a shell reads as one. No word is split."""
    line = " "
    for word in map(shlex.quote, words):
        if line.strip() and len(f"{line} {word} \\") > width:
            yield Paragraph(f"{line} \\", overflow="ignore")
            line = " "
        line += f" {word}"
    yield Paragraph(line, overflow="ignore")


def _telling_columns(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    return [
        column
        for column in columns
        if any(row.get(column.field) not in (None, _UNREMARKABLE.get(column.field)) for row in rows)
    ]


def serving_plan_blocks(rows: Sequence[Row], scalars: Row, display: Display) -> Iterator[Block]:
    """The best split of a served model, and a table of all of them."""
    best = rows[0]
    split = " ".join(f"{axis}={best[axis]}" for axis in ("dp", "tp", "ep")[: 2 + (best["ep"] > 1)])
    if best["fits"] is False:
        text = f"Nothing fits on {scalars['cluster']}: {split} is the nearest."
    else:
        rate, low, high = (f"{best[f'{end}tokens_per_s']:,.0f}" for end in ("", "low_", "high_"))
        text = f"{split} on {scalars['cluster']}: an estimated {rate} output tokens/s "
        text += f"({low} to {high}), with {plural(best['concurrency'], 'request')} at once."
    usable = scalars["usable_bytes"]
    room = f" of the {format_bytes(usable)} usable" if usable else ""
    sizes = (f"{p} {format_bytes(best[f'{p}_bytes'])}" for p in ("weights", "cache", "buffers"))
    lines = [
        f"{scalars['parameters'] / 1e9:,.2f}B parameters in {scalars['precision']}; a request has "
        f"{scalars['input_len']:,} tokens in and {scalars['output_len']:,} out.",
        f"Memory: {format_bytes(best['peak_bytes'])}{room}; {', '.join(sizes)}.",
    ]
    yield Headline(text, list(map(Paragraph, lines)))
    verdicts = {True: "yes", False: "no", None: None}
    shown = [{**row, "verdict": verdicts[row["fits"]]} for row in rows[: display.top or None]]
    yield from (BLANK, DataTable(_telling_columns(_SERVING_COLUMNS, shown), shown, len(rows)))


def _pipeline(row: Row) -> str | None:
    if row["pp"] <= 1:
        return None
    return f"{row['schedule']} ×{row['chunks']}" if row["chunks"] > 1 else f"{row['schedule']}"


def _layout_name(row: Row) -> str:
    axes = ("dp", "tp", "pp", *(axis for axis in ("cp", "ep") if row[axis] > 1))
    return " ".join(f"{axis}={row[axis]}" for axis in axes)


def _batch_settings(row: Row) -> str:
    return f"micro-batch {row['micro_batch']}, recompute {row['recompute']}"


def _whole_run(best: Row, tokens: int) -> str:
    def spread(name: str, format_: Callable[[float], str]) -> str:
        likely, low, high = (format_(best[f"{end}{name}"]) for end in ("", "low_", "high_"))
        return f"{likely} ({low} to {high})"

    def duration(days: float) -> str:
        return f"{days:,.1f} days" if days >= 2 else f"{days * 24:.2g} hours"

    cost = f" and cost {spread('cost', _format_money)}" if best["cost"] else ""
    return f"{tokens:,} tokens take {spread('days', duration)}{cost}."


def _plan_headline(rows: Sequence[Row], scalars: Row) -> Headline:
    best = rows[0]
    layout = _layout_name(best)
    if best["fits"] is False:
        over = format_bytes(best["over_bytes"])
        text = f"Nothing fits on {scalars['cluster']}: {layout} is the nearest, {over} over."
    else:
        step, low, high = (format_time(best[f"{name}_ns"]) for name in ("step", "low", "high"))
        text = f"{layout} on {scalars['cluster']}: an estimated {step} a step ({low} to {high})."
    times = (f"{name} {format_time(best[f])}" for name, f in _TIME_PARTS.items() if best[f])
    sizes = (f"{name} {format_bytes(best[f])}" for name, f in _MEMORY_PARTS.items() if best[f])
    usable = scalars["usable_bytes"]
    room = f" of the {format_bytes(usable)} usable" if usable else ""
    size = f"{scalars['parameters'] / 1e9:,.2f}B parameters"
    if scalars["method"] != "full":
        size += f" and {scalars['trained_parameters'] / 1e6:,.1f}M in {scalars['method']} adapters"
    lines = [
        Paragraph(
            f"{size}, {scalars['global_batch']:,} × "
            f"{scalars['seq_len']:,} tokens a step, {best['tokens_per_s']:,.0f} tokens/s, "
            f"{format_share(best['flop_utilisation'])} of {scalars['peak_tflops']:,g} TFLOP/s."
        ),
        Paragraph(f"Time: {', '.join(times)}."),
        Paragraph(f"Memory: {format_bytes(best['peak_bytes'])}{room}; {', '.join(sizes)}."),
    ]
    if scalars["tokens"] and best["fits"] is not False:
        lines.insert(0, Paragraph(_whole_run(best, scalars["tokens"]), "bold"))
    fastest = min((row for row in rows if row["fits"]), key=itemgetter("step_ns"), default=best)
    if (gain := 1 - fastest["step_ns"] / best["step_ns"]) > _MIN_NOTABLE_GAIN:
        tight = f"{format_bytes(fastest['peak_bytes'])} leaves it little headroom"
        row = f"Row {rows.index(fastest) + 1:,} ({_layout_name(fastest)})"
        saves = f"{row} takes {format_share(gain)} less time"
        lines.append(Paragraph(f"{saves}, but {tight}."))
    if best["fits"] and best["high_bytes"] > usable:
        doubt = f"the range of that estimate reaches {format_bytes(best['high_bytes'])}"
        lines.append(Paragraph(f"It may not fit: {doubt}.", "yellow"))
    return Headline(text, lines)


def _layout_bars(title: str, rows: Sequence[Row], parts: dict[str, str], unit: str) -> Chart:
    best = rows[:_MAX_LAYOUTS_IN_CHART]
    names = list(map(_layout_name, best))
    if len(set(names)) == 1:
        names = [f"{_batch_settings(row)}, ZeRO {row['zero']}" for row in best]
    names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
    series = {name: [row[field] for row in best] for name, field in parts.items()}
    return Chart(title, charts.stacked_bars(names, series, charts.PALETTE[1:], unit, unit))


def prediction_blocks(rows: Sequence[Row], scalars: Row, _: Display) -> Iterator[Block]:
    if scalars["step_ns"] is None:
        yield Paragraph("Nothing to predict.")
        return
    time = {name[:-3]: format_time(ns) for name, ns in scalars.items() if name.endswith("_ns")}
    # A range of no width would claim a certainty that comes only from keeping the host's time.
    spread = f" ({time['low']} to {time['high']})" if time["low"] != time["high"] else ""
    text = (
        f"{time['measured_step']} a step on {scalars['source']} becomes about {time['step']} on "
        f"{scalars['cluster']}{spread}."
    )
    lines = [f"The device is busy for {time['device_busy']}, from {time['measured_busy']}."]
    if scalars["limit"]:
        lines.append(f"The largest part of the new critical path is {scalars['limit']}.")
    if price := scalars["break_even_price"]:
        low = scalars["measured_step_ns"] / max(scalars["high_ns"], 1)
        high = scalars["measured_step_ns"] / max(scalars["low_ns"], 1)
        spread = f" ({low:.2f}× to {high:.2f}×)" if spread else ""
        lines.append(f"Worth it below {price:.2f}× the price of a device{spread}.")
    yield Headline(text, list(map(Paragraph, lines)))

    def bars(title: str, series: dict[str, list[int]], colours: Sequence[str]) -> Chart:
        return Chart(title, charts.stacked_bars(("measured", "predicted"), series, colours, "ms"))

    busy = [scalars["measured_busy_ns"], scalars["device_busy_ns"]]
    idle = [max(scalars["measured_step_ns"] - busy[0], 0), max(scalars["step_ns"] - busy[1], 0)]
    step = {"device busy": busy, "idle": idle}
    work = {row["kind"]: [row["measured_ns"], row["predicted_ns"]] for row in rows}
    yield Figure(partial(bars, "A median step", step, (charts.GREEN, charts.GREY)))
    yield Figure(partial(bars, "Device work, which may overlap", work, charts.PALETTE[1:]))
    yield from (BLANK, DataTable(_PREDICTION_COLUMNS, rows, len(rows)))


def local_device_row(device: DeviceInfo) -> dict[str, Any]:
    peak = peak_gigaops(device, "fp32")
    known = {"spec": device.spec and device.spec.name, "fp32_tflops": peak and peak / 1e3}
    return vars(device) | known


def hardware_row(hardware: Hardware) -> dict[str, Any]:
    device = hardware.device
    row = {
        "name": device.name,
        "family": device.family,
        "memory_gib": device.memory_gib,
        "bandwidth_gb_s": device.bandwidth_gb_s,
        **{f"{precision}_tflops": device.matrix_tflops(precision) for precision in _PRECISIONS},
        **{name: value for name, value in vars(hardware).items() if name != "device"},
        "usable_bytes": usable_bytes(device),
    }
    # Without a link, nothing is known of the device's nodes.
    return row if hardware.link_gb_s else row | {"link": None, "per_node": None}


def devices_blocks(rows: Sequence[Row], local: Sequence[Row], display: Display) -> Iterator[Block]:
    def table(rows: Sequence[Row], columns: Sequence[Column]) -> DataTable:
        nonzero = [column for column in columns if any(row[column.field] for row in rows)]
        return DataTable(nonzero, rows, len(rows))

    if local:
        yield from (table(local, _LOCAL_DEVICE_COLUMNS), BLANK)
    yield table(rows, _DEVICE_COLUMNS).head(display.top)
