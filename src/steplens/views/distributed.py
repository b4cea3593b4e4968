"""Communication, and the ranks side by side."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from rich.console import Group
from rich.text import Text

from steplens.analysis.distributed.comm import Traffic
from steplens.analysis.ranks import RankRow, Ranks, Straggler
from steplens.core.numbers import briefly
from steplens.core.units import format_bytes, format_share, format_time
from steplens.views.cohorts import (
    Cohort,
    Row,
    cohorts,
    in_units_of,
    label_of,
    rank_table,
    shared_table,
)
from steplens.views.findings import NO_HANG
from steplens.views.names import printable
from steplens.views.table import (
    UNKNOWN,
    Column,
    TableView,
    table_of_records,
    table_of_rows,
    time_column,
)

_MAX_NAMED = 3
# Lines of words that take no room from the table.
_ROOM = 2
# Groups whose times differ by this factor are told apart.
_UNLIKE = 1.15
_MUCH_WAITING = 0.1
_CAUSES = {
    "slow_device": "Its device runs the same work {slowdown:.2f}× slower.",
    "more_work": "It has {extra} more work, in other shapes or more calls.",
    "input": "It waits {extra} longer for input.",
    "host_pause": "Its host pauses for {extra} longer, running no op.",
    "slow_host": "Its host takes {extra} longer over the same calls.",
    "link": "Every group that it is in transfers slowly: suspect its link.",
    "unknown": "The trace does not show why.",
}
_TRAFFIC = [
    Column("group", "group", is_text=True),
    Column("role", "role", is_text=True),
    Column("operation", "operation", is_text=True),
    Column("calls", "calls", "{:,}".format),
    Column("bytes", "bytes", format_bytes),
    time_column("time_ns", "time"),
    time_column("wait_ns", "waiting"),
    time_column("transfer_ns", "transfer"),
    Column("bus_gb_s", "bus GB/s", "{:.3g}".format),
    Column("exposed_share", "exposed", format_share),
    Column("ranks", "ranks", label_of, is_text=True, optional=True),
    Column("algorithm_gb_s", "alg GB/s", "{:.3g}".format, optional=True),
]
_SPARE = ("calls", "bytes", "exposed_share")
_RANKS = [
    Column("rank", "rank"),
    Column("stage", "stage"),
    time_column("step_ns", "step"),
    time_column("wait_ns", "waiting"),
    time_column("transfer_ns", "transfer"),
    time_column("late_ns", "late by"),
    Column("last_share", "last in", format_share),
    time_column("clock_offset_ns", "clock ahead"),
    time_column("clock_error_ns", "±"),
]
_OPEN_CALLS = [
    Column("ranks", "ranks", is_text=True),
    Column("cause", "at fault", is_text=True),
    Column("open_call", "stands in", is_text=True),
    Column("waits_for", "waits for", is_text=True),
]


def comm_view(rows: Sequence[Traffic], top: int) -> TableView:
    table = table_of_records(rows, _TRAFFIC, 0)
    if not top or len(rows) <= top:
        return table
    found = cohorts(table.rows, _traffic_figures, top, _kind_of_traffic)
    if len(found) == len(rows):
        return table.cut(top)
    found.sort(key=lambda each: (not each.stands_out, -(each.typical["time_ns"] or 0)))
    columns = [replace(c, optional=True) if c.field in _SPARE else c for c in table.columns]
    return shared_table(
        replace(table, columns=columns), list(map(_with_all_groups, found)), top, "groups"
    )


def _kind_of_traffic(row: Row) -> Hashable:
    """Messages of another order of size are another kind."""
    return (
        row["role"],
        row["operation"],
        row["size"],
        ((row["bytes"] or 0) // row["calls"]).bit_length(),
    )


def _traffic_figures(row: Row) -> list[float]:
    return [math.log(max(row[name] or 0, 1), _UNLIKE) for name in ("time_ns", "transfer_ns")]


def _with_all_groups(cohort: Cohort[Row]) -> Cohort[Row]:
    names = [row["group"] or UNKNOWN for row in cohort.members]
    is_numbered = all(re.fullmatch("[0-9]{1,9}", name) for name in names)
    group = (
        briefly(map(int, names), 1, counted=False)
        if is_numbered
        else names[0] + ",…" * (len(names) > 1)
    )
    ranks = {rank for row in cohort.members for rank in row["ranks"] or ()}
    return replace(cohort, typical={**cohort.typical, "group": group, "ranks": ranks or None})


def _hang_view(ranks: Ranks, top: int) -> Group:
    """The verdict, and a line for the ranks that stand in each call, culprits first."""
    lines = [Text(NO_HANG, style="bold")]
    if hang := ranks.hang:
        lines = [Text(printable(f"{hang.title}."), style="bold"), Text(printable(hang.detail))]
        lines.append(Text(f"Fix: {hang.fix}"))
    causes = {each.rank: each.cause for each in ranks.stragglers}
    alike = defaultdict(list)
    for row in sorted(ranks.rows, key=lambda row: row.rank not in causes):
        alike[causes.get(row.rank), row.open_call, row.waits_for].append(row.rank)
    rows = [
        {"ranks": briefly(own), "cause": cause, "open_call": call, "waits_for": awaited}
        for (cause, call, awaited), own in alike.items()
    ]
    return Group(*lines, Text(), table_of_rows(rows, _OPEN_CALLS, top))


def ranks_view(ranks: Ranks, top: int) -> Group:
    if ranks.is_dump:
        return _hang_view(ranks, top)
    table, lines = table_of_records(ranks.rows, _RANKS, 0), list(_verdict(ranks))
    if top and len(ranks.rows) > top:
        lines += _clocks(ranks.rows)
        columns = [column for column in table.columns if not column.field.startswith("clock")]
        found = rank_cohorts(
            table.rows, ranks.stragglers, max(top - len(lines) + _ROOM, min(top, 4))
        )
        table = rank_table(replace(table, columns=columns), found, top)
    return Group(*lines, Text(), table)


def rank_cohorts(
    rows: Sequence[Row], stragglers: Sequence[Straggler], most: int
) -> list[Cohort[Row]]:
    late = {each.rank for each in stragglers}
    figures = in_units_of(rows, "step_ns", ("wait_ns", "transfer_ns", "late_ns"))
    found = cohorts(rows, figures, most, lambda row: row["rank"] in late)
    found.sort(key=lambda each: each.typical["rank"] not in late)
    return [
        replace(
            each,
            typical={**each.typical, "stage": _stages(each.members)},
            stands_out=each.stands_out or each.typical["rank"] in late,
        )
        for each in found
    ]


def _stages(rows: Sequence[Row]) -> str | None:
    return label_of(row["stage"] for row in rows if row["stage"] is not None) or None


def _clocks(rows: Sequence[RankRow]) -> Iterator[Text]:
    offsets = [row.clock_offset_ns for row in rows if row.clock_offset_ns is not None]
    if len(offsets) > 1:
        spread = format_time(max(offsets) - min(offsets))
        error = format_time(max(row.clock_error_ns or 0 for row in rows))
        yield Text(f"Clocks differ by up to {spread}, and are aligned to ±{error}.", style="dim")


def _verdict(ranks: Ranks) -> Iterator[Text]:
    for straggler in ranks.stragglers[:_MAX_NAMED]:
        accusation, cause = straggler_words(straggler)
        yield from (Text(accusation, style="bold"), Text(cause))
    if rest := ranks.stragglers[_MAX_NAMED:]:
        yield Text(f"Also late: rank {briefly(each.rank for each in rest)}.")
    if not ranks.stragglers:
        compared = any(row.late_ns is not None for row in ranks.rows)
        told = "No one rank here is steadily late." if compared else "No ranks can be compared."
        yield Text(told, style="bold")
        shares = [row.wait_ns / row.step_ns for row in ranks.rows if row.wait_ns and row.step_ns]
        if (waiting := sum(shares) / len(ranks.rows)) >= _MUCH_WAITING:
            share = format_share(waiting)
            yield Text(f"Ranks still wait for each other for {share} of the step; see diagnose.")


def straggler_words(straggler: Straggler) -> tuple[str, str]:
    """What it costs, and why."""
    extra = format_time(straggler.extra_ns or 0)
    why = _CAUSES[straggler.cause].format(extra=extra, slowdown=straggler.slowdown)
    return _accusation(straggler), why


def _accusation(straggler: Straggler) -> str:
    cost = f"{format_time(straggler.cost_ns or 0)} a step"
    if straggler.last_share is None:
        return f"Rank {straggler.rank} costs its groups {cost}."
    share = format_share(straggler.last_share)
    return f"Rank {straggler.rank} is last into {share} of its group's collectives, costing {cost}."
