"""Ranks that behave alike share a line, so that a thousand fit a screen and the odd one shows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Generic, TypeVar

import numpy as np

from steplens.core.arrays import Floats, Ints
from steplens.core.numbers import briefly
from steplens.store.schema import HOST
from steplens.views.table import Column, TableView

_Item = TypeVar("_Item")
Row = Mapping[str, Any]
Figures = Callable[[_Item], Sequence[float]]
"""What tells items apart, on a scale where a difference of 1 is worth showing."""

MANY = 8
"""Up to this many ranks each keep a line of their own."""
_NOTICEABLE = 0.02
# Figures with no gap between them are still split if they span this much.
_WIDEST = 4
_RARE = 20
_MIN_OF_A_KIND, _LONGEST_LABEL = 3, 3


@dataclass(frozen=True)
class Cohort(Generic[_Item]):
    members: list[_Item]
    typical: _Item
    """The member nearest to their medians. Its figures are shown, so they add up."""
    stands_out: bool


def cohorts(
    items: Sequence[_Item],
    figures: Figures[_Item],
    most: int,
    kind: Callable[[_Item], Hashable] = lambda _: None,
) -> list[Cohort[_Item]]:
    """Those that stand out come first. Items of different kinds are never together."""
    by_kind = defaultdict(list)
    for item in items:
        by_kind[kind(item)].append(item)
    share = max(most // max(len(by_kind), 1), min(_MIN_OF_A_KIND, most))
    found = []
    for own in by_kind.values():
        values = np.array(list(map(figures, own)), float).reshape(len(own), -1)
        parts = sorted(_split(values, min(share, most if len(by_kind) == 1 else MANY)), key=min)
        largest = max(map(len, parts))
        for rows in parts:
            off = np.abs(values[rows] - np.median(values[rows], axis=0)).sum(axis=1)
            is_rare = len(rows) <= max(len(own) // _RARE, 1) and _WIDEST * len(rows) <= largest
            found.append(Cohort([own[row] for row in rows], own[rows[off.argmin()]], is_rare))
    return sorted(found, key=lambda cohort: not cohort.stands_out)


def alone(items: Iterable[_Item]) -> list[Cohort[_Item]]:
    return [Cohort([item], item, False) for item in items]


def _split(values: Floats, most: int) -> list[Ints]:
    """Cuts at the widest gap in any figure, until there is none or no room."""
    parts = [_best_cut(values, np.arange(len(values)))]
    while len(parts) < most:
        widest = max(range(len(parts)), key=lambda at: parts[at][0])
        if parts[widest][0] <= 1:
            break
        parts += [_best_cut(values, half) for half in parts.pop(widest)[1]]
    return [np.sort(np.concatenate(halves)) for _, halves in parts]


def _best_cut(values: Floats, rows: Ints) -> tuple[float, list[Ints]]:
    if len(rows) < 2 or not values.shape[1]:
        return 0, [rows]
    ordered = np.sort(values[rows], axis=0)
    gaps, spans = np.diff(ordered, axis=0), ordered[-1] - ordered[0]
    below, figure = np.unravel_index(gaps.argmax(), gaps.shape)
    width, edge = gaps.max(), ordered[below, figure]
    if width <= 1:
        figure = spans.argmax()
        width, edge = spans[figure] / _WIDEST, ordered[0, figure] + spans[figure] / 2
    is_low = values[rows, figure] <= edge
    return float(width), [rows[is_low], rows[~is_low]]


def unit_of(wholes: Iterable[float | None]) -> float:
    """The least difference worth showing, in parts of a step or a peak such as these."""
    return _NOTICEABLE * median([whole for whole in wholes if whole] or [1])


def in_units_of(rows: Sequence[Row], whole: str, fields: Iterable[str]) -> Figures[Row]:
    unit, names = unit_of(row[whole] for row in rows), [whole, *fields]
    return lambda row: [(row[name] or 0) / unit for name in names]


def label_of(ranks: Iterable[int]) -> str:
    return briefly(ranks, _LONGEST_LABEL, counted=False)


def named(ranks: Iterable[int]) -> str:
    """For a figure's axis."""
    own = set(ranks)
    return f"Rank {min(own)}" if len(own) == 1 else f"{len(own):,} ranks: {label_of(own)}"


def shared_table(table: TableView, found: Sequence[Cohort[Row]], top: int, noun: str) -> TableView:
    """A line for each cohort, with the count of its members in the second column."""
    first, *rest = table.columns
    columns = [first, Column("count", "count", "{:,}".format), *rest]
    lines = [{**each.typical, "count": len(each.members)} for each in found[:top]]
    return TableView(
        columns,
        lines,
        len(found),
        marked=[at for at, each in enumerate(found) if each.stands_out],
        remark=f"like {noun} share a line, which shows a typical one",
    )


def rank_table(table: TableView, found: Sequence[Cohort[Row]], top: int) -> TableView:
    """For a table whose first column is the rank."""
    listed = [
        replace(each, typical={**each.typical, "ranks": label_of(r["rank"] for r in each.members)})
        for each in found
    ]
    columns = [Column("ranks", "ranks", is_text=True), *table.columns[1:]]
    return shared_table(replace(table, columns=columns), listed, top, "ranks")


def by_rank(table: TableView, top: int, whole: str, fields: Iterable[str]) -> TableView:
    """Takes a table with all of its rows. They are grouped if they are too many."""
    if not top or len(table.rows) <= max(top, MANY):
        return table.cut(top)
    figures = in_units_of(table.rows, whole, fields)
    return rank_table(
        table, cohorts(table.rows, figures, top, lambda r: r.get("device") == HOST), top
    )
