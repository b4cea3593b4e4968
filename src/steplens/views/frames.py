"""Blocks for a data frame of which only the column names and types are known."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from steplens.views.blocks import Block, Chart, Column, DataTable, Display, Figure
from steplens.views.charts import MAX_BARS, time_bars
from steplens.views.text import printable


def frame_blocks(frame: pl.DataFrame, display: Display, raw: bool = False) -> Iterator[Block]:
    """A table of every column. Unless `raw`, numbers named `*_ns` or `*_bytes` get their units."""

    def column(name: str, dtype: pl.DataType) -> Column:
        title = printable(name)
        if dtype.is_numeric() and not raw:
            if name.endswith("_ns"):
                return Column.time(name, title.removesuffix("_ns"))
            if name.endswith("_bytes"):
                return Column.size(name, title.removesuffix("_bytes"))
        return Column(name, title, is_text=not dtype.is_numeric())

    columns = [column(name, dtype) for name, dtype in frame.schema.items()]
    yield DataTable(columns, frame.head(display.top or len(frame)).to_dicts(), len(frame))
    yield Figure(partial(_chart, frame))


def _chart(frame: pl.DataFrame) -> Chart | None:
    """Bars of the first `*_ns` column, labelled by the first text column or else the first."""
    types = frame.schema.items()
    time = next((name for name, dtype in types if name.endswith("_ns") and dtype.is_numeric()), "")
    if not time:
        return None
    label = next((name for name, dtype in types if dtype == pl.String), frame.columns[0])
    first = frame.head(MAX_BARS).cast({time: pl.Float64}).fill_nan(None)
    times = first[time].cast(pl.Int64, strict=False).to_list()
    return time_bars(time, first[label].to_list(), {"time": times})
