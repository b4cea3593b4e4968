"""The figures and the table of the experts' work on each rank."""

from collections.abc import Sequence
from statistics import mean

from steplens.analysis.distributed.experts import RankExperts
from steplens.core.units import MS, format_time
from steplens.views import charts
from steplens.views.blocks import Column, DataTable, Headline, Paragraph, Row
from steplens.views.charts import Chart

_COLUMNS = [
    Column("rank", "rank"),
    Column.text("group", "group"),
    Column.time("time_ns", "experts, per step"),
    Column("ratio", "of the mean", "{:.2f}×".format),
    Column.size("returned_bytes", "results sent, per step"),
    Column("token_ratio", "tokens, of the mean", "{:.2f}×".format),
]


def expert_rows(ranks: Sequence[RankExperts]) -> list[Row]:
    """Each rank against the mean of those here that share its group."""

    def ratio(own: RankExperts, field: str) -> float | None:
        values = [getattr(each, field) for each in ranks if each.group == own.group]
        is_known = len(values) > 1 and None not in values and any(values)
        return getattr(own, field) / mean(values) if is_known else None

    return [
        vars(each) | {"ratio": ratio(each, "time_ns"), "token_ratio": ratio(each, "returned_bytes")}
        for each in ranks
    ]


def experts_table(rows: Sequence[Row]) -> DataTable:
    return DataTable.of_rows(rows, _COLUMNS)


def experts_headline(rows: Sequence[Row]) -> Headline:
    busiest = max(rows, key=lambda row: (row["ratio"] or 0, row["time_ns"]))
    text = f"The experts of rank {busiest['rank']} compute for {format_time(busiest['time_ns'])}"
    if busiest["ratio"] is None:
        alone = "No other rank of its group is here, so the balance between ranks is unknown."
        return Headline(f"{text} a step.", [Paragraph(alone)])
    lines = ["No rank's compute longer. Unequal times may also come from a slower device."]
    if ratio := busiest["token_ratio"]:
        lines = [f"It has {ratio:.2f}× the mean tokens, by the size of the results that it sends."]
    return Headline(
        f"{text} a step, {busiest['ratio']:.2f}× the mean.", list(map(Paragraph, lines))
    )


def expert_bars(rows: Sequence[Row]) -> Chart:
    names = [f"Rank {row['rank']}" for row in rows]
    series = {"experts": [row["time_ns"] for row in rows]}
    spec = charts.stacked_bars(names, series, [charts.GREEN], "per step, ms")
    return Chart("Time in experts", spec, points=rows)


def round_heat_map(ranks: Sequence[RankExperts]) -> Chart | None:
    """The points are a rank and a round."""
    places = sorted({place for each in ranks for place in each.rounds})
    if len(places) < 2:
        return None
    grid = [[(each, at) if at in each.rounds else None for at in places] for each in ranks]
    times = [[each.rounds[at][0] if at in each.rounds else None for at in places] for each in ranks]
    texts = [
        [
            f"Rank {each.rank}, round {number}: {'-' if ns is None else format_time(ns)}"
            for number, ns in enumerate(line, 1)
        ]
        for each, line in zip(ranks, times, strict=True)
    ]
    spec = charts.heat_map(
        [[None if ns is None else ns / MS for ns in line] for line in times],
        texts,
        [f"Rank {each.rank}" for each in ranks],
        [str(number + 1) for number in range(len(places))],
        "round",
    )
    caption = "A round is what a layer's experts compute before a collective returns the results."
    return Chart("Time in experts by rank and round", spec, caption, grid)
