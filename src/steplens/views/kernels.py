"""The blocks of `kernels`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import polars as pl

from steplens.core.units import SECOND, format_share
from steplens.views import charts
from steplens.views.blocks import (
    Block,
    Column,
    DataTable,
    Display,
    Figure,
)
from steplens.views.charts import Chart
from steplens.views.ops import CALLS, summed_table

NO_OP_IN_GRAPH = "(graph)"
_TENSOR_CORE_USES = {"On tensor cores": True, "Not on them": False, "The name does not say": None}
_KERNEL_COLUMNS = [
    Column("short_name", "kernel", is_text=True, keeps_end=True),
    Column.text("kind", "kind"),
    CALLS,
    Column.time("total_ns", "total"),
    Column.share("share", "share"),
    Column.text("op", "launched by", optional=True),
    Column("tensor_cores", "TC", lambda used: "yes" if used else "no"),
    Column.share("occupancy", "occ."),
    Column.time("mean_ns", "mean", optional=True),
]


def kernels_blocks(frame: pl.DataFrame, ranks: int, display: Display) -> Iterator[Block]:
    graph = pl.when(pl.col("graph_calls") > 0).then(pl.lit(NO_OP_IN_GRAPH))
    share = (pl.col("total_ns") / pl.col("total_ns").sum()).fill_nan(None)
    shown = frame.with_columns(op=pl.coalesce("op", graph), share=share)
    yield from summed_table(DataTable.of_frame(shown, _KERNEL_COLUMNS, display.top), ranks)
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
