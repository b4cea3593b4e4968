"""The parts of a step, and the blocks of the `steps` analysis."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from steplens.core.units import MS, format_time
from steplens.store.schema import PAUSE, SERVING_KINDS, TRAIN
from steplens.views import charts
from steplens.views.blocks import Block, Column, DataTable, Display, Figure, Row
from steplens.views.charts import Chart
from steplens.views.cohorts import (
    MAX_UNGROUPED_RANKS,
    axis_label,
    cohorts_by_times,
    find_cohorts,
    rank_cohort_table,
    row_features,
)

if TYPE_CHECKING:
    import polars as pl

_MAX_STEP_BARS = 500
_MAX_HEAT_MAP_STEPS = 200
HEAT_MAP_TITLES = {
    "exposed_comm_ns": "Exposed communication",
    "compute_ns": "Compute",
    "idle_ns": "Idle",
    "duration_ns": "Whole step",
}


class StepSegment(NamedTuple):
    """How one part of a step is named and drawn."""

    short_name: str
    name: str
    marks: str
    """The character for a terminal that has Unicode, then the one for a terminal that has not."""
    style: str
    colour: str


STEP_SEGMENTS = (
    StepSegment("compute", "compute", "█#", "green", charts.GREEN),
    StepSegment("comm", "exposed communication", "▓=", "magenta", charts.PURPLE),
    StepSegment("copy", "exposed copies", "▒+", "cyan", charts.CYAN),
    StepSegment("input", "input wait", "▚~", "red", charts.RED),
    StepSegment("idle", "idle", "·.", "bright_black", charts.GREY),
)


def split_step(step: Row) -> list[int]:
    """The nanoseconds of each of `STEP_SEGMENTS`. Here idle excludes input wait."""
    fields = ("compute_ns", "exposed_comm_ns", "exposed_copy_ns", "input_wait_ns", "idle_ns")
    *busy, input_wait, idle = (step[field] or 0 for field in fields)
    return [*busy, input_wait, max(idle - input_wait, 0)]


def step_label(number: int | None, kind: str | None) -> str:
    if kind == PAUSE:
        return "Pause"
    return f"{kind.capitalize()} step {number}" if kind and kind != TRAIN else f"Step {number}"


def steps_blocks(frame: "pl.DataFrame", by_phase: bool, display: Display) -> Iterator[Block]:
    def draw() -> Chart | None:
        rows = frame.to_dicts()
        if frame["rank"].n_unique() == 1 and rows[0]["compute_ns"] is not None:
            return step_bars(rows, rows[0]["device"])
        has_comm = any(row["exposed_comm_ns"] for row in rows)
        return step_heat_map(rows, "exposed_comm_ns" if has_comm else "duration_ns")

    yield _steps_table(frame, by_phase, display.top)
    yield Figure(draw)


def _steps_table(frame: "pl.DataFrame", by_phase: bool, top: int) -> DataTable:
    import polars as pl

    flags = pl.concat_str(
        pl.when(~pl.col("complete")).then(pl.lit("incomplete")),
        pl.when("inferred").then(pl.lit("inferred")),
        separator=", ",
        ignore_nulls=True,
    )
    frame = frame.with_columns(flags=flags)
    varies = {
        "device": frame.select("rank", "device").n_unique() > frame["rank"].n_unique(),
        "capture": frame["capture"].n_unique() > 1,
    }
    columns = [Column(key, key) for key in ("rank", *varies, "step") if varies.get(key, True)]
    if frame["kind"].n_unique() > 1 or frame["kind"].is_in(SERVING_KINDS).any():
        columns.append(Column.text("kind", "kind"))
    columns.append(Column.integer("tokens", "tokens"))
    columns.append(Column.integer("requests", "requests")._replace(optional=True))
    columns.append(Column.time("duration_ns", "duration"))
    columns.append(Column.time("host_ns", "host", optional=True))
    if by_phase:
        phases = ("input", "forward", "backward", "optimizer", "other")
        columns += [Column.time(f"{phase}_ns", phase) for phase in phases]
    else:
        columns += [
            Column.time("compute_ns", "compute"),
            Column.time("exposed_comm_ns", "exp. comm"),
            Column.time("exposed_copy_ns", "exp. copy"),
            Column.time("idle_ns", "idle"),
            Column.time("input_wait_ns", "input wait"),
            Column.time("overlapped_comm_ns", "overlapped", optional=True),
        ]
    if (frame["flags"] != "").any():
        columns.append(Column.text("flags", ""))
    if not top or len(frame) <= top or frame["rank"].n_unique() <= MAX_UNGROUPED_RANKS:
        return DataTable.of_frame(frame, columns, top)

    # Many ranks are grouped within each step. A pause has no number, and follows the step before.
    previous = pl.col("step").forward_fill().over("rank", "device", "capture").fill_null(-1)
    frame = frame.with_columns(order=2 * previous.cast(pl.Int64) + pl.col("step").is_null())
    table = DataTable.of_frame(frame.sort("capture", "order", maintain_order=True), columns)
    # The host's time within a step says little about a rank.
    times = [c.field for c in table.columns if c.field.endswith("_ns") and c.field != "host_ns"]
    step = itemgetter("capture", "order")
    features = row_features(table.rows, "duration_ns", times)
    cohorts = find_cohorts(table.rows, features, top // 2, step)
    return rank_cohort_table(table, sorted(cohorts, key=lambda each: step(each.typical)), top)


def step_bars(rows: Sequence[Row], device: str) -> Chart:
    """A stacked bar for each step of one device, from the `steps` rows of one rank."""
    all_steps = [row for row in rows if row["device"] == device]
    steps = all_steps[:_MAX_STEP_BARS]
    traces = [
        {
            "type": "bar",
            "name": part.name.capitalize(),
            "y": [ns / MS for ns in times],
            "hovertext": [
                f"{step_label(row['step'], row['kind'])} · {part.name.capitalize()}: "
                f"{format_time(ns)}"
                for row, ns in zip(steps, times, strict=True)
            ],
            "marker": {
                "color": part.colour,
                "opacity": [1 if row["complete"] else 0.4 for row in steps],
            },
            **charts.HOVER_TEXT_ONLY,
        }
        for part, *times in zip(STEP_SEGMENTS, *map(split_step, steps), strict=True)
        if any(times)
    ]
    stride = max(len(steps) // 25, 1)
    x = charts.axis(
        "step",
        tickvals=list(range(0, len(steps), stride)),
        ticktext=["pause" if row["step"] is None else str(row["step"]) for row in steps[::stride]],
        range=[-0.6, max(len(steps), 8) - 0.4],
    )
    spec = charts.plotly_spec(traces, 260, x, charts.axis("ms"), barmode="stack", showlegend=False)
    caption = _cut_steps(len(steps), len(all_steps))
    if not all(row["complete"] for row in steps):
        caption = f"A pale step is incomplete. {caption}".strip()
    return Chart(f"Each step of rank {steps[0]['rank']}" if steps else "", spec, caption, steps)


def step_heat_map(rows: Sequence[Row], field: str) -> Chart | None:
    """One of `HEAT_MAP_TITLES` by rank and step. A rank shows its device with the most."""
    rows = [row for row in rows if None not in (row[field], row["step"])]
    cells = {(r["rank"], r["capture"], r["step"]): r for r in sorted(rows, key=itemgetter(field))}
    if not cells:
        return None
    ranks = sorted({key[0] for key in cells})
    all_steps = sorted({key[1:] for key in cells})
    steps = all_steps[:_MAX_HEAT_MAP_STEPS]

    def times(rank: int) -> list[int]:
        return [cells.get((rank, *step), {field: 0})[field] for step in steps]

    cohorts = cohorts_by_times(ranks, times, (row["duration_ns"] for row in rows), charts.MAX_BARS)
    grid = [[cells.get((each.typical, *step)) for step in steps] for each in cohorts]
    labels = [charts.escape_label(axis_label(each.members)) for each in cohorts]
    numbers = [str(number) for _, number in steps]
    values = [[cell[field] / MS if cell else None for cell in line] for line in grid]
    texts = [
        [
            f"{label}, step {number}: {format_time(cell[field]) if cell else '-'}"
            for number, cell in zip(numbers, line, strict=True)
        ]
        for label, line in zip(labels, grid, strict=True)
    ]
    spec = charts.heat_map(values, texts, labels, numbers, "step")
    caption = _cut_steps(len(steps), len(all_steps))
    if len(cohorts) < len(ranks):
        caption = f"Like ranks share a line, which shows a typical one. {caption}".strip()
    return Chart(f"{HEAT_MAP_TITLES[field]} by rank and step", spec, caption, grid)


def _cut_steps(shown: int, count: int) -> str:
    caption = charts.cut_caption(shown, count, "steps")
    return caption and f"{caption} Choose others with --steps."
