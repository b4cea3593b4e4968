"""The terminal table of each tabular result."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import polars as pl

from steplens.analysis.modules import SEPARATOR
from steplens.analysis.short_names import short_kernel, short_stack
from steplens.core.units import format_share
from steplens.views.cohorts import MANY, cohorts, in_units_of, rank_table
from steplens.views.names import printable
from steplens.views.table import Column, TableView, time_column

_COUNT = "{:,}".format


def table_of(rows: pl.DataFrame, columns: Sequence[Column], top: int) -> TableView:
    """Leaves out columns that are unknown throughout; the notes say why they are."""
    known = [c for c in columns if c.field in rows.columns and rows[c.field].count()]
    return TableView(known, rows.head(top or len(rows)).to_dicts(), len(rows))


def steps_view(rows: pl.DataFrame, top: int, by_phase: bool) -> TableView:
    flags = pl.concat_str(
        pl.when(~pl.col("complete")).then(pl.lit("incomplete")),
        pl.when("inferred").then(pl.lit("inferred")),
        separator=", ",
        ignore_nulls=True,
    )
    rows = rows.with_columns(flags=flags)
    varies = {
        "device": rows.select("rank", "device").n_unique() > rows["rank"].n_unique(),
        "capture": rows["capture"].n_unique() > 1,
    }
    columns = [Column(key, key) for key in ("rank", *varies, "step") if varies.get(key, True)]
    if rows["kind"].n_unique() > 1:
        columns.append(Column("kind", "kind", is_text=True))
    columns += [
        time_column("duration_ns", "duration"),
        time_column("host_ns", "host", optional=True),
    ]
    if by_phase:
        phases = ("input", "forward", "backward", "optimizer", "other")
        columns += [time_column(f"{phase}_ns", phase) for phase in phases]
    else:
        columns += [
            time_column("compute_ns", "compute"),
            time_column("exposed_comm_ns", "exp. comm"),
            time_column("exposed_copy_ns", "exp. copy"),
            time_column("idle_ns", "idle"),
            time_column("input_wait_ns", "input wait"),
            time_column("overlapped_comm_ns", "overlapped", optional=True),
        ]
    if (rows["flags"] != "").any():
        columns.append(Column("flags", "", is_text=True))
    if not top or len(rows) <= top or rows["rank"].n_unique() <= MANY:
        return table_of(rows, columns, top)
    return _steps_of_many(rows, columns, top)


def _steps_of_many(rows: pl.DataFrame, columns: Sequence[Column], top: int) -> TableView:
    """Step by step, the ranks that are alike in it together."""
    # A pause has no number, and stands after the step before it.
    before = pl.col("step").forward_fill().over("rank", "device", "capture").fill_null(-1)
    rows = rows.with_columns(place=2 * before.cast(pl.Int64) + pl.col("step").is_null())
    table = table_of(rows.sort("capture", "place", maintain_order=True), columns, 0)
    # Where the host stands within a step says little about a rank.
    times = [c.field for c in table.columns if c.field.endswith("_ns") and c.field != "host_ns"]
    step = itemgetter("capture", "place")
    found = cohorts(table.rows, in_units_of(table.rows, "duration_ns", times), top // 2, step)
    return rank_table(table, sorted(found, key=lambda each: step(each.typical)), top)


def ops_view(rows: pl.DataFrame, top: int) -> TableView:
    columns = [
        Column("name", "op", is_text=True),
        Column("calls", "calls", _COUNT),
        time_column("self_device_ns", "self device"),
        time_column("device_ns", "device", optional=True),
        time_column("self_host_ns", "self host"),
        time_column("host_ns", "host", optional=True),
        Column("shapes", "input shapes", tensor_shapes, is_text=True),
        Column("stack", "called from", short_stack, is_text=True),
    ]
    return table_of(rows, columns, top)


def tensor_shapes(shapes: str) -> str:
    """Without the empty shapes that stand for trailing scalars."""
    inner = shapes[1:-1]
    while inner.endswith(",[]"):
        inner = inner.removesuffix(",[]")
    return inner.replace("],[", "] [")


def kernels_view(rows: pl.DataFrame, top: int) -> TableView:
    replayed = pl.when(pl.col("graph_calls") > 0).then(pl.lit("(graph)"))
    share = (pl.col("total_ns") / pl.col("total_ns").sum()).fill_nan(None)
    columns = [
        Column("name", "kernel", short_kernel, is_text=True),
        Column("kind", "kind", is_text=True),
        Column("calls", "calls", _COUNT),
        time_column("total_ns", "total"),
        Column("share", "share", format_share),
        Column("op", "launched by", is_text=True, optional=True),
        Column("tensor_cores", "TC", lambda used: "yes" if used else "no"),
        Column("occupancy", "occ.", format_share),
        time_column("mean_ns", "mean", optional=True),
    ]
    return table_of(rows.with_columns(op=pl.coalesce("op", replayed), share=share), columns, top)


def modules_view(rows: pl.DataFrame, top: int) -> TableView:
    """The costliest modules, each under its parent. Rows come sorted by cost."""
    columns = [
        Column("name", "module", _indented, is_text=True),
        Column("calls", "calls", _COUNT),
        time_column("device_ns", "fwd device"),
        time_column("backward_device_ns", "bwd device"),
        time_column("host_ns", "fwd host"),
        time_column("backward_host_ns", "bwd host"),
        time_column("self_device_ns", "self device", optional=True),
        time_column("self_host_ns", "self host", optional=True),
    ]
    view = table_of(rows, columns, top)
    place = {name: index for index, name in enumerate(rows["name"])}

    def tree_order(row: Any) -> list[int]:
        path = row["name"].split(SEPARATOR)
        return [place.get(SEPARATOR.join(path[: depth + 1]), -1) for depth in range(len(path))]

    return TableView(view.columns, sorted(view.rows, key=tree_order), view.total_rows)


def _indented(path: str) -> str:
    *above, name = path.split(SEPARATOR)
    return " " * len(above) + name


def sql_view(rows: pl.DataFrame, top: int) -> TableView:
    columns = [
        Column(name, printable(name), is_text=not dtype.is_numeric())
        for name, dtype in rows.schema.items()
    ]
    return TableView(columns, rows.head(top or len(rows)).to_dicts(), len(rows))
