"""The page that compares ranks."""

from typing import Annotated, Literal

from steplens.analysis.ranks import Straggler
from steplens.api.declaration import About
from steplens.store.capture import FLIGHT_RECORD
from steplens.views import figures
from steplens.views.cohorts import alone, cohorts, named, unit_of
from steplens.views.distributed import rank_cohorts
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.pages.scope import Scope

_MAX_BARS, _MAX_STEPS = 16, 200
_FIGURES = {
    "exposed_comm_ns": "Exposed communication",
    "compute_ns": "Compute",
    "idle_ns": "Idle",
    "duration_ns": "Whole step",
}


def distributed(
    scope: Scope,
    by: Annotated[
        Literal["exposed_comm_ns", "compute_ns", "idle_ns", "duration_ns"], About("What to map.")
    ] = "exposed_comm_ns",
) -> list[Block]:
    """The slow rank, each rank's steps, and waiting against transfer."""
    ranks, comm = scope.answer("ranks"), scope.answer("comm")
    rows = list(ranks.rows())
    collectives = scope.grouped("Collectives", "Each group", "comm", _to_operation)
    if scope.answers.dataset.parts[0].info.format == FLIGHT_RECORD:
        (table,) = scope.grouped("Open calls", "Each rank", "ranks")
        verdict, *details = table["lines"]
        found = [blocks.headline(verdict, details, "bad" if ranks.extra["stragglers"] else "")]
        return [*found, table | {"lines": []}, *collectives, *blocks.notes(ranks.notes)]
    if len(rows) < 2:
        return [_no_peers(scope), *collectives, *blocks.notes(comm.notes)]
    tables = scope.grouped("Ranks", "Each rank", "ranks", _to_rank)
    # The verdict heads the page. Only the remark on shared lines, which is last, stays here.
    first, *rest = tables[0]["lines"]
    tables[0]["lines"] = [rest.pop()] if len(tables) > 1 else []
    stragglers = ranks.extra["stragglers"]
    found = [blocks.headline(first, rest, "bad" if stragglers else "")]
    found += [blocks.choice("Map", "by", _FIGURES, by), *_heat_map(scope, by)]
    found += _waiting(rows, stragglers)
    return [*found, *tables, *collectives, *blocks.notes([*ranks.notes, *comm.notes])]


def _no_peers(scope: Scope) -> Block:
    if len(scope.answers.dataset.ranks) > 1:
        advice = "Clear the box of ranks above to compare them."
        return blocks.empty("Only one rank is chosen", advice)
    return blocks.empty("This run has one rank", "Put the traces of all ranks in one folder.")


def _to_rank(row: figures.Row) -> blocks.Link:
    return {"page": "timeline", "show": f"{row['rank']}:0"}


def _waiting(rows: list[figures.Row], stragglers: list[Straggler]) -> list[Block]:
    timed = [row for row in rows if row["wait_ns"] is not None and row["transfer_ns"] is not None]
    if not timed:
        return []
    found = rank_cohorts(timed, stragglers, _MAX_BARS) if len(timed) > _MAX_BARS else alone(timed)
    series = {
        "Transfer": [each.typical["transfer_ns"] for each in found],
        "Waiting for other ranks": [each.typical["wait_ns"] for each in found],
    }
    labels = [named(row["rank"] for row in each.members) for each in found]
    drawn = figures.stacked_bars(labels, series, ("#9b6bd6", "#e0a23b"), "per step, ms")
    return [
        blocks.figure("Time in collectives", drawn, hint="The rank that waits least came last.")
    ]


def _to_operation(row: figures.Row) -> blocks.Link | None:
    """Kernels spell it AllReduce, and host spans all_reduce; both have the last word."""
    return blocks.to_name((row["operation"] or "nccl").split("_")[-1])


def _heat_map(scope: Scope, field: str) -> list[Block]:
    rows = [row for row in scope.answer("steps").rows() if None not in (row[field], row["step"])]
    # Of a rank's devices, the one with the most.
    cells = {(r["rank"], r["capture"], r["step"]): r for r in sorted(rows, key=lambda r: r[field])}
    if not cells:
        return []
    ranks = sorted({key[0] for key in cells})
    steps = sorted({key[1:] for key in cells})[:_MAX_STEPS]
    found = alone(ranks)
    if len(ranks) > _MAX_BARS:
        unit = unit_of(row["duration_ns"] for row in rows)

        def times(rank: int) -> list[float]:
            return [cells.get((rank, *step), {field: 0})[field] / unit for step in steps]

        found = cohorts(ranks, times, _MAX_BARS)
    grid = [[cells.get((each.typical, *step)) for step in steps] for each in found]
    drawn = figures.heat_map(
        [named(each.members) for each in found],
        [step for _, step in steps],
        [[cell[field] if cell else None for cell in row] for row in grid],
    )
    links = [[blocks.to_step(cell) if cell else None for cell in row] for row in grid]
    title = f"{_FIGURES[field]} by rank and step"
    return [blocks.figure(title, drawn, links, "Click a cell to see that step.")]
