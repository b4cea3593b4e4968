"""The levels of the drill-down from a typical step to its kernels."""

from typing import NamedTuple

import polars as pl

from steplens.analysis.regions import SEPARATOR
from steplens.analysis.step_work import StepWork
from steplens.taxonomy.kernel_names import short_kernel_names
from steplens.views.blocks import Column, DataTable, Row

NO_OP = "(no op)"
_FIGURES = [
    Column.time("per_step_ns", "per step"),
    Column.share("share", "of step"),
]


class WorkFilter(NamedTuple):
    """The part of the step that has been chosen. None leaves a level open."""

    category: str | None = None
    region: str | None = None
    op: str | None = None

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.with_columns(pl.col("op").fill_null(NO_OP))
        if self.region:
            path = pl.col("region") + SEPARATOR
            rows = rows.filter(path.str.starts_with(self.region + SEPARATOR))
        chosen = {"category": self.category, "op": self.op}
        return rows.filter(True, **{key: value for key, value in chosen.items() if value})


def level_rows(work: StepWork, chosen: WorkFilter, level: str, step_ns: int) -> list[Row]:
    """The chosen work by one of its keys, per step, the longest first.

    Regions are the first that differ below the chosen one. Work in none has a null `value`.
    """
    rows = chosen.apply(work.rows)
    value = pl.col(level)
    trunk = set[str]()
    above = len(chosen.region.split(SEPARATOR)) if chosen.region else 0
    if level == "region":
        names = value.str.split(SEPARATOR)
        depth = _branching_depth(rows["region"].unique().drop_nulls().to_list(), above)
        value = pl.when(names.list.len() > above).then(names.list.head(depth).list.join(SEPARATOR))
    sums = rows.group_by(value=value).agg(pl.col("calls", "total_ns").sum() / max(work.steps, 1))
    found = sums.sort(-pl.col("total_ns"), "value").rows()
    labels = {name: name for name, _, _ in found if name}
    if level == "name" and not work.on_host:
        labels = short_kernel_names(labels)
    elif level == "region":
        labels = {path: SEPARATOR.join(path.split(SEPARATOR)[above:]) for path in labels}
        paths = [path.split(SEPARATOR) for path in labels]
        trunk = labels.keys() & {SEPARATOR.join(p[:end]) for p in paths for end in range(len(p))}
        labels |= {path: f"{labels[path]}, outside the others" for path in trunk}
    rest = "(in none of these)" if level == "region" else "(unnamed)"
    return [
        level_row(None if name in trunk else name, labels.get(name, rest), ns, calls, step_ns)
        for name, calls, ns in found
    ]


def _branching_depth(paths: list[str], above: int) -> int:
    """Regions that hold all the others, as a step's marker does, are no choice to offer."""
    below = [names for path in paths if len(names := path.split(SEPARATOR)) > above]
    depth = above + 1
    while len({tuple(names[:depth]) for names in below}) == 1:
        if not (below := [names for names in below if len(names) > depth]):
            break
        depth += 1
    return depth


def level_row(value: str | None, label: str, ns: float, calls: float | None, step_ns: int) -> Row:
    figures = {"per_step_ns": round(ns), "share": ns / max(step_ns, 1), "calls": calls}
    return {"value": value, "label": label, **figures}


def level_table(rows: list[Row], title: str, counted: str) -> DataTable:
    """`counted` is the title of the number of kernels or ops in a step."""
    calls = Column("calls", counted, lambda calls: f"{calls:,.1f}".removesuffix(".0"))
    return DataTable.of_rows(rows, [Column.text("label", title), *_FIGURES, calls])
