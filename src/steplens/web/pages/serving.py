"""The page of an inference server's steps."""

from collections.abc import Sequence
from dataclasses import replace

from steplens.views.blocks import DataTable, Row, TitledList
from steplens.views.serving import steps_along_time
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import PageBlock, blocks_of, draw, pick
from steplens.web.pages.links import Link
from steplens.web.pages.sections import csv_of, own_notes, run_page
from steplens.web.results import ServedRun

_CLICK = "Click a step to see it."


@run_page
def serving(run: ServedRun) -> list[PageBlock]:
    """Throughput, prefill and decode along time, and step time against batch size."""
    result = run.result("serving")
    described = blocks_of(result)
    if result.scalars["rank"] is None:
        return [blocks.empty("This run serves no model", blocks.headline(described)["text"])]
    every = list(replace(run, rank=str(result.scalars["rank"])).result("steps").rows())
    steps = [row for row in every if row["device"] == every[0]["device"]]
    by_size = {(row["kind"], row["tokens"], row["duration_ns"]): row for row in steps}

    def point_link(point: tuple[str | None, int, int]) -> Link | None:
        return links.step(by_size[point]) if point in by_size else None

    page = [blocks.headline(described) | own_notes(run, result)]
    page.append(blocks.figure(steps_along_time(steps), links.step, _CLICK))
    page += [blocks.listing(each) | {"type": "code"} for each in pick(described, TitledList)]
    page += [blocks.figure(chart, point_link, _CLICK) for chart in draw(described)]
    for table in pick(described, DataTable):
        lines = ["Each row leads to its median step."]
        sizes = blocks.table("Steps by batch size", table, lambda r: _median(r, steps), lines)
        page.append(sizes | csv_of(run, "serving"))
    return page


def _median(row: Row, steps: Sequence[Row]) -> Link | None:
    low = row["min_tokens"]
    for step in steps:
        is_in_row = low is None or low <= (step["tokens"] or 0) <= row["max_tokens"]
        if is_in_row and (step["kind"], step["duration_ns"]) == (row["kind"], row["step_ns"]):
            return links.step(step)
    return None
