"""The pages that compare the ranks of a run: their waiting, and their experts' work."""

from typing import Annotated, Literal

from steplens.analysis.distributed.experts import RankExperts, experts_by_rank
from steplens.analysis.distributed.stragglers import RankComparison
from steplens.analysis.sampling import THOROUGH, ReplaySample
from steplens.api.operation import Option
from steplens.core.notes import Note
from steplens.store.capture import FLIGHT_RECORD
from steplens.views import experts as view
from steplens.views.blocks import Row
from steplens.views.steps import HEAT_MAP_TITLES, step_heat_map
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import FEW_ROWS, PageBlock, blocks_of, draw
from steplens.web.pages.links import Link
from steplens.web.pages.overview import finding_block
from steplens.web.pages.sections import grouped_tables, own_notes, run_page
from steplens.web.results import ServedRun


@run_page
def distributed(
    run: ServedRun,
    by: Annotated[
        Literal["exposed_comm_ns", "compute_ns", "idle_ns", "duration_ns"], Option("What to map.")
    ] = "exposed_comm_ns",
) -> list[PageBlock]:
    """The slow rank, each rank's steps, and waiting against transfer."""
    ranks = run.result("ranks")
    collectives = grouped_tables(run, "Collectives", "Each group", "comm", links.collective)
    for first in collectives[:1]:
        first |= own_notes(run, run.result("comm"))
    described = blocks_of(ranks, FEW_ROWS)
    headline = blocks.headline(described, "bad" if ranks.scalars["stragglers"] else "")
    headline |= own_notes(run, ranks)
    if run.whole.parts[0].info.format == FLIGHT_RECORD:
        return [headline, *grouped_tables(run, "Open calls", "Each rank", "ranks"), *collectives]
    if len(list(ranks.rows())) < 2:
        return [_no_peers(run), *collectives]
    if ranks.scalars["stragglers"]:
        headline["lines"].append("The evidence and the fix are on the Findings page.")
    page = [headline, blocks.choice("Map", "by", HEAT_MAP_TITLES, by)]
    if heat_map := step_heat_map(list(run.result("steps").rows()), by):
        page.append(blocks.figure(heat_map, links.step, "Click a cell to see that step."))
    page += map(blocks.figure, draw(described))
    return page + grouped_tables(run, "Ranks", "Each rank", "ranks", links.rank) + collectives


def _no_peers(run: ServedRun) -> PageBlock:
    if len(run.whole.ranks) > 1:
        return blocks.empty("Only one rank is chosen", "Clear the “Ranks” box to compare them.")
    return blocks.empty("This run has one rank", "Put the traces of all ranks in one folder.")


@run_page
def experts(run: ServedRun) -> list[PageBlock]:
    """The time that each rank's experts take, in all and layer by layer."""

    def find() -> tuple[list[RankExperts], tuple[Note, ...]]:
        sample = ReplaySample(RankComparison.of(run.dataset), THOROUGH)
        return experts_by_rank(sample.models, sample.comparison.job), sample.notes().formatted()

    ranks, notes = run.cached("experts", find)
    if not ranks:
        advice = "No kernel is named for them, and no matrix products lie between two all-to-alls."
        return [blocks.empty("This run shows no experts", advice)]
    rows = view.expert_rows(ranks)

    def rank_link(row: Row) -> Link:
        title = f"the longest work of rank {row['rank']}'s experts"
        return links.evidence(title, row["rank"], row["capture"], row["events"])

    def round_link(point: tuple[RankExperts, int]) -> Link:
        own, place = point
        title = f"one round of rank {own.rank}'s experts"
        return links.evidence(title, own.rank, own.capture, own.rounds[place][1])

    page = [blocks.headline([view.experts_headline(rows)]) | {"notes": blocks.note_items(notes)}]
    found = run.result("summary").scalars["findings"] if len(ranks) > 1 else ()
    if items := [finding_block(run, each) for each in found if each.kind == "expert_imbalance"]:
        page.append({"type": "findings", "title": "Worth fixing", "items": items, "lines": []})
    if len(ranks) > 1:
        page.append(blocks.figure(view.expert_bars(rows), rank_link))
    if heat_map := view.round_heat_map(ranks):
        page.append(blocks.figure(heat_map, round_link, "Click a cell to see that work."))
    lines = ["In a mean step. Routing and the rest of the step are on the Breakdown page."]
    return [*page, blocks.table("Experts by rank", view.experts_table(rows), rank_link, lines)]
