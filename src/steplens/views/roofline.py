"""The roofline: FLOP utilisation first, then the ops."""

import polars as pl
from rich.console import Group
from rich.text import Text

from steplens.core.notes import listed
from steplens.core.units import format_share, format_time
from steplens.views.names import printable
from steplens.views.results import table_of, tensor_shapes
from steplens.views.table import Column


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


_NEARLY_ALL = 0.9
_COLUMNS = [
    Column("name", "op", lambda name: name.removeprefix("aten::"), is_text=True),
    Column("precision", "type", is_text=True),
    Column("calls", "calls", "{:,}".format),
    Column("time_ns", "time", format_time),
    Column("tflops", "TFLOP/s", _rate),
    Column("gb_s", "GB/s", _rate),
    Column("efficiency", "of peak", format_share),
    Column("bound", "bound", is_text=True),
    Column("shapes", "input shapes", tensor_shapes, is_text=True, optional=True),
]


def roofline_view(ranks: pl.DataFrame, rows: pl.DataFrame, top: int) -> Group:
    if rows.is_empty():
        return Group(table_of(rows, _COLUMNS, top))
    mean = ranks.select(pl.col("tflops", "flop_utilisation", "modelled_share").mean()).row(0)
    tflops, utilisation, modelled = mean
    lines = []
    if tflops is not None:
        known = not ranks["flop_utilisation"].has_nulls()
        of_peak = f", {format_share(utilisation)} of peak" if known else ""
        # Whatever has no formula may do arithmetic too.
        amount = f"{'at least ' * ((modelled or 0) < _NEARLY_ALL)}{_rate(tflops)} TFLOP/s"
        lines.append(Text(f"Over the whole step: {amount}{of_peak}.", style="bold"))
    if modelled is not None:
        lines.append(Text(f"These ops are {format_share(modelled)} of compute time."))
    for (spec,), own in rows.drop_nulls("spec").group_by("spec", maintain_order=True):
        peaks = own.select("peak_tflops", "precision").drop_nulls().unique(maintain_order=True)
        told = [f"{_rate(peak)} TFLOP/s in {precision}" for peak, precision in peaks.rows()]
        told.append(f"{_rate(own['peak_gb_s'][0])} GB/s")
        lines.append(Text(printable(f"Dense peaks of {spec}: {listed(told)}"), style="dim"))
    return Group(*lines, Text(), table_of(rows, _COLUMNS, top))
