"""A prediction as text."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from steplens.core.units import format_share, format_time
from steplens.views.names import printable
from steplens.views.table import Column, TableView, time_column

_COLUMNS = [
    Column("kind", "Device work", is_text=True),
    time_column("measured_ns", "Measured"),
    time_column("predicted_ns", "Predicted"),
    Column("modelled_share", "Modelled", format_share),
]


def prediction_view(rows: list[dict[str, Any]], about: Mapping[str, Any], _: int) -> RenderableType:
    if about["step_ns"] is None:
        return Text("Nothing to predict.")
    time = {name[:-3]: format_time(ns) for name, ns in about.items() if name.endswith("_ns")}
    # A range of no width would claim a certainty that is only the host's time being kept.
    spread = f" ({time['low']} to {time['high']})" if time["low"] != time["high"] else ""
    headline = (
        f"{time['measured_step']} a step on {about['source']} becomes about {time['step']} on "
        f"{about['cluster']}{spread}."
    )
    lines = [f"The device is busy for {time['device_busy']}, from {time['measured_busy']}."]
    if about["limit"]:
        lines.append(f"The largest part of the new critical path is {about['limit']}.")
    if about["break_even_price"]:
        low, high = (
            about["measured_step_ns"] / max(about[end], 1) for end in ("high_ns", "low_ns")
        )
        spread = f" ({low:.2f}× to {high:.2f}×)" if spread else ""
        lines.append(
            f"Worth it below {about['break_even_price']:.2f}× the price of a device{spread}."
        )
    table = TableView(_COLUMNS, rows, len(rows))
    return Group(Text(printable(headline), "bold"), *map(Text, lines), Text(), table)
