"""The blocks of the `comm`, `ranks` and `stragglers` analyses."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from steplens.analysis.distributed.groups import CommRow
from steplens.analysis.ranks import RankRow, Ranks, Straggler
from steplens.core.numbers import format_numbers
from steplens.core.units import format_share, format_time
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    UNKNOWN,
    Block,
    Column,
    DataTable,
    Display,
    Figure,
    Headline,
    Paragraph,
    Row,
    hang_headline,
)
from steplens.views.charts import Chart
from steplens.views.cohorts import (
    Cohort,
    axis_label,
    cohort_table,
    find_cohorts,
    format_ranks,
    rank_cohort_table,
    row_features,
    singletons,
)

_MAX_NAMED_STRAGGLERS = 3
# This many lines of the headline take no room from the table.
_FREE_LINES = 2
# Process groups whose times differ by this factor get separate lines.
_DISTINCT_TIME_RATIO = 1.15
_MIN_NOTABLE_WAIT_SHARE = 0.1
_TRANSFER_AND_WAIT_COLOURS = (charts.PURPLE, "#e0a23b")
_CAUSES = {
    "slow_device": "Its device runs the same work {slowdown:.2f}× slower.",
    "more_work": "It has {extra} more work, in other shapes or more calls.",
    "expert_imbalance": "Its experts get more tokens, and compute {extra} longer than the mean.",
    "input": "It waits {extra} longer for input.",
    "host_pause": "Its host pauses for {extra} longer, running no op.",
    "slow_host": "Its host takes {extra} longer over the same calls.",
    "link": "Every group that it is in transfers slowly: suspect its link.",
    "unknown": "The trace does not show why.",
}
_COMM_COLUMNS = [
    *(Column.text(key, key) for key in ("group", "role", "operation")),
    Column("size", "size", optional=True),
    Column.integer("calls", "calls"),
    Column.size("bytes", "bytes"),
    Column.time("time_ns", "time"),
    Column.time("wait_ns", "waiting"),
    Column.time("transfer_ns", "transfer"),
    Column("bus_gb_s", "bus GB/s", "{:.3g}".format),
    Column.share("exposed_share", "exposed"),
    Column("ranks", "ranks", format_ranks, is_text=True, optional=True),
    Column("algorithm_gb_s", "alg GB/s", "{:.3g}".format, optional=True),
]
_OPTIONAL_WHEN_GROUPED = ("calls", "bytes", "exposed_share")
_RANK_COLUMNS = [
    Column("rank", "rank"),
    Column("stage", "stage"),
    Column.time("step_ns", "step"),
    Column.time("wait_ns", "waiting"),
    Column.time("transfer_ns", "transfer"),
    Column.time("late_ns", "late by"),
    Column.share("last_share", "last in"),
    Column.time("clock_offset_ns", "clock ahead"),
    Column.time("clock_error_ns", "±"),
]
_STRAGGLER_COLUMNS = [
    Column("rank", "rank"),
    Column.time("cost_ns", "cost"),
    Column.text("cause", "cause"),
    Column.text("group", "group"),
    Column.share("last_share", "last in"),
]
_OPEN_CALL_COLUMNS = [
    Column.text("ranks", "ranks"),
    Column.text("cause", "at fault"),
    Column.text("open_call", "stands in"),
    Column.text("waits_for", "waits for"),
]


def comm_blocks(rows: Sequence[CommRow], display: Display) -> Iterator[Block]:
    def draw() -> Chart | None:
        table = _comm_table(rows, charts.MAX_BARS)
        shown = table.rows
        names = [" · ".join(filter(None, (row["operation"], row["group"]))) for row in shown]
        series = {
            "Transfer": [row["transfer_ns"] for row in shown],
            "Waiting for other ranks": [row["wait_ns"] for row in shown],
            "Either": [row["time_ns"] if row["transfer_ns"] is None else 0 for row in shown],
        }
        colours = (*_TRANSFER_AND_WAIT_COLOURS, charts.GREY)
        chart = charts.time_bars("Time in collectives", names, series, colours)
        return chart and chart._replace(caption=charts.cut_caption(len(shown), table.total_rows))

    yield _comm_table(rows, display.top)
    yield Figure(draw)


def _comm_table(rows: Sequence[CommRow], top: int) -> DataTable:
    table = DataTable.of_records(rows, _COMM_COLUMNS)
    if not top or len(rows) <= top:
        return table
    cohorts = find_cohorts(table.rows, _comm_features, top, _comm_kind)
    if len(cohorts) == len(rows):
        return table.head(top)
    cohorts.sort(key=lambda each: (not each.is_outlier, -(each.typical["time_ns"] or 0)))
    columns = [
        column._replace(optional=True) if column.field in _OPTIONAL_WHEN_GROUPED else column
        for column in table.columns
    ]
    labelled = list(map(_with_all_groups, cohorts))
    return cohort_table(replace(table, columns=columns), labelled, top, "groups")


def _comm_kind(row: Row) -> Hashable:
    """Rows share a line only if their messages are within the same power of two in size."""
    message_bytes = (row["bytes"] or 0) // row["calls"]
    return row["role"], row["operation"], row["size"], message_bytes.bit_length()


def _comm_features(row: Row) -> list[float]:
    times = (row["time_ns"], row["transfer_ns"])
    return [math.log(max(ns or 0, 1), _DISTINCT_TIME_RATIO) for ns in times]


def _with_all_groups(cohort: Cohort[Row]) -> Cohort[Row]:
    """Makes the cohort's line name the groups and ranks of all its members."""
    names = [row["group"] or UNKNOWN for row in cohort.members]
    if all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        group = format_numbers(map(int, names), 1, False)
    else:
        group = f"{names[0]},…" if len(names) > 1 else names[0]
    ranks = {rank for row in cohort.members for rank in row["ranks"] or ()}
    return replace(cohort, typical={**cohort.typical, "group": group, "ranks": ranks or None})


def ranks_blocks(ranks: Ranks, display: Display) -> Iterator[Block]:
    top = display.top
    headline = _ranks_headline(ranks)
    if ranks.is_dump:
        yield from (headline, BLANK, _open_calls_table(ranks, top))
        return
    table = DataTable.of_records(ranks.rows, _RANK_COLUMNS)
    if top and len(ranks.rows) > top:
        headline = headline._replace(lines=[*headline.lines, *_clock_lines(ranks.rows)])
        limit = max(top - 1 - len(headline.lines) + _FREE_LINES, min(top, 4))
        cohorts = _rank_cohorts(table.rows, ranks.stragglers, limit)
        columns = [column for column in table.columns if not column.field.startswith("clock")]
        table = rank_cohort_table(replace(table, columns=columns), cohorts, top)
    yield from (headline, BLANK, table, Figure(partial(_waiting_bars, ranks)))


def stragglers_blocks(ranks: Ranks, display: Display) -> Iterator[Block]:
    yield _ranks_headline(ranks)
    if ranks.stragglers:
        yield BLANK
        yield DataTable.of_records(ranks.stragglers, _STRAGGLER_COLUMNS, display.top)
    yield Figure(partial(_waiting_bars, ranks))


def _ranks_headline(ranks: Ranks) -> Headline:
    if ranks.is_dump:
        return hang_headline(ranks.hang)
    lines = []
    for straggler in ranks.stragglers[:_MAX_NAMED_STRAGGLERS]:
        cost, cause = describe_straggler(straggler)
        lines += [Paragraph(cost, "bold"), Paragraph(cause)]
    if rest := ranks.stragglers[_MAX_NAMED_STRAGGLERS:]:
        lines.append(Paragraph(f"Also late: rank {format_numbers(each.rank for each in rest)}."))
    if lines:
        return Headline(lines[0].plain, lines[1:])
    shares = [row.wait_ns / row.step_ns for row in ranks.rows if row.wait_ns and row.step_ns]
    if (mean_share := sum(shares) / len(ranks.rows)) >= _MIN_NOTABLE_WAIT_SHARE:
        share = f"{format_share(mean_share)} of the step"
        least = min(
            (row for row in ranks.rows if row.wait_ns is not None), key=attrgetter("wait_ns")
        )
        waiting = f"Ranks still wait for each other for {share}, and rank {least.rank} the least"
        lines = [Paragraph(f"{waiting}.")]
    if any(row.late_ns is not None for row in ranks.rows):
        return Headline("No one rank here is steadily late.", lines)
    return Headline("No ranks can be compared.", lines)


def describe_straggler(straggler: Straggler) -> tuple[str, str]:
    """A sentence on what it costs, and one on why."""
    extra = format_time(straggler.extra_ns or 0)
    cause = _CAUSES[straggler.cause].format(extra=extra, slowdown=straggler.slowdown)
    cost = f"{format_time(straggler.cost_ns or 0)} a step"
    if straggler.last_share is None:
        return f"Rank {straggler.rank} costs its groups {cost}.", cause
    share = f"{format_share(straggler.last_share)} of its group's collectives"
    return f"Rank {straggler.rank} is last into {share}, costing {cost}.", cause


def _open_calls_table(ranks: Ranks, top: int) -> DataTable:
    """A line for the ranks that stand in each call of a hung job, culprits first."""
    causes = {each.rank: each.cause for each in ranks.stragglers}
    by_call = defaultdict(list)
    for row in sorted(ranks.rows, key=lambda row: row.rank not in causes):
        by_call[causes.get(row.rank), row.open_call, row.waits_for].append(row.rank)
    rows = [
        {"ranks": format_numbers(members), "cause": cause, "open_call": call, "waits_for": awaited}
        for (cause, call, awaited), members in by_call.items()
    ]
    return DataTable.of_rows(rows, _OPEN_CALL_COLUMNS, top)


def _rank_cohorts(
    rows: Sequence[Row], stragglers: Sequence[Straggler], limit: int
) -> list[Cohort[Row]]:
    """Groups the ranks, with the stragglers apart, first and highlighted."""
    late = {each.rank for each in stragglers}
    features = row_features(rows, "step_ns", ("wait_ns", "transfer_ns", "late_ns"))
    cohorts = []
    for each in find_cohorts(rows, features, limit, lambda row: row["rank"] in late):
        stages = format_ranks(row["stage"] for row in each.members if row["stage"] is not None)
        is_outlier = each.is_outlier or each.typical["rank"] in late
        cohorts.append(Cohort(each.members, {**each.typical, "stage": stages or None}, is_outlier))
    return sorted(cohorts, key=lambda each: each.typical["rank"] not in late)


def _clock_lines(rows: Sequence[RankRow]) -> Iterator[Paragraph]:
    offsets = [row.clock_offset_ns for row in rows if row.clock_offset_ns is not None]
    if len(offsets) > 1:
        spread = format_time(max(offsets) - min(offsets))
        error = format_time(max(row.clock_error_ns or 0 for row in rows))
        yield Paragraph(f"Clocks differ by up to {spread}, and are aligned to ±{error}.", "dim")


def _waiting_bars(ranks: Ranks) -> Chart | None:
    rows: list[Row] = [vars(r) for r in ranks.rows if None not in (r.wait_ns, r.transfer_ns)]
    if not rows:
        return None
    cohorts = singletons(rows)
    if len(rows) > charts.MAX_BARS:
        cohorts = _rank_cohorts(rows, ranks.stragglers, charts.MAX_BARS)
    series = {
        "Transfer": [each.typical["transfer_ns"] for each in cohorts],
        "Waiting for other ranks": [each.typical["wait_ns"] for each in cohorts],
    }
    labels = [axis_label(row["rank"] for row in each.members) for each in cohorts]
    spec = charts.stacked_bars(labels, series, _TRANSFER_AND_WAIT_COLOURS, "per step, ms")
    return Chart("Time in collectives", spec, "The rank that waits least came last.")
