"""The page that compares ranks."""

from typing import Annotated, Literal

from steplens.api.declaration import About
from steplens.views import figures
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block, Scope

_MOST_BARS, _MOST_STEPS = 32, 200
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
    rows, collectives = list(ranks.rows()), scope.shown("Collectives", "comm", _to_operation)
    if len(rows) < 2:
        title, advice = "This run has one rank", "Put the traces of all ranks in one folder."
        if len(scope.library.dataset(scope.run).ranks) > 1:
            title, advice = (
                "Only one rank is chosen",
                "Clear the box of ranks above to compare them.",
            )
        return [
            blocks.empty(title, advice),
            *collectives,
            *blocks.notes(comm.notes),
        ]
    (table,) = scope.shown(
        "Ranks", "ranks", lambda row: {"page": "timeline", "show": f"{row['rank']}:0"}
    )
    first, *rest = table.pop("lines")
    found = [blocks.headline(first, rest, "bad" if ranks.extra["stragglers"] else "")]
    found += [blocks.choice("Map", "by", _FIGURES, by), *_heat_map(scope, by)]
    timed = [row for row in rows if row["wait_ns"] is not None and row["transfer_ns"] is not None]
    if timed := sorted(
        sorted(timed, key=lambda row: row["wait_ns"])[:_MOST_BARS], key=lambda row: row["rank"]
    ):
        series = {
            "Transfer": [r["transfer_ns"] for r in timed],
            "Waiting for other ranks": [r["wait_ns"] for r in timed],
        }
        drawn = figures.stacked_bars(
            [f"Rank {r['rank']}" for r in timed], series, ("#9b6bd6", "#e0a23b"), "per step, ms"
        )
        found += [
            blocks.figure("Time in collectives", drawn, hint="The rank that waits least came last.")
        ]
    return [*found, table, *collectives, *blocks.notes([*ranks.notes, *comm.notes])]


def _to_operation(row: figures.Row) -> blocks.Link | None:
    """Kernels spell it AllReduce, and host spans all_reduce; both have the last word."""
    return blocks.to_name((row["operation"] or "nccl").split("_")[-1])


def _heat_map(scope: Scope, field: str) -> list[Block]:
    rows = [row for row in scope.answer("steps").rows() if row[field] is not None]
    # Of a rank's devices, the one with the most.
    cells = {(r["rank"], r["capture"], r["step"]): r for r in sorted(rows, key=lambda r: r[field])}
    ranks, steps = (
        sorted({key[0] for key in cells}),
        sorted({key[1:] for key in cells})[:_MOST_STEPS],
    )
    grid = [[cells.get((rank, *step)) for step in steps] for rank in ranks]
    drawn = figures.heat_map(
        ranks,
        [step for _, step in steps],
        [[cell[field] if cell else None for cell in row] for row in grid],
    )
    links = [[blocks.to_step(cell) if cell else None for cell in row] for row in grid]
    return (
        [
            blocks.figure(
                f"{_FIGURES[field]} by rank and step",
                drawn,
                links,
                "Click a cell to see that step.",
            )
        ]
        if cells
        else []
    )
