"""The first page of a run, and that of all its findings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from steplens.analysis.findings import Finding
from steplens.analysis.summary import Category
from steplens.core.notes import format_list
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.views.blocks import Column, DataTable, Row
from steplens.views.categories import category_label
from steplens.views.memory import fullest_device
from steplens.views.steps import step_bars
from steplens.views.summary import finding_item, share_caveat
from steplens.views.text import printable
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import FEW_ROWS, PageBlock, blocks_of, draw, pick
from steplens.web.pages.forms import Field, Form
from steplens.web.pages.links import Link
from steplens.web.pages.memory import memory_headline
from steplens.web.pages.sections import (
    grouped_tables,
    is_deferred,
    later,
    own_notes,
    run_page,
    tables,
)
from steplens.web.results import SERVED_OPERATIONS, ServedRun

_TOP_COLUMNS = [Column.text("short_name", "name"), Column.time("per_step_ns", "per step")]
_SETTING_COLUMNS = [Column.text("name", "setting"), Column.text("value", "value")]
_PAGE_OF_FORMAT = {MEMORY_SNAPSHOT: "memory", FLIGHT_RECORD: "distributed"}
WHAT_IF_FIELDS = [
    Field("what_if", "Op, kernel, module or kind", "as aten::mm, or matmul"),
    Field("speedup", "Times as fast", "free"),
]


@run_page
def overview(run: ServedRun) -> list[PageBlock]:
    """Where a step goes, the top findings, and the environment."""
    summary = run.result("summary")
    described = blocks_of(summary, FEW_ROWS)
    charts = draw(described)
    page = [blocks.headline(described) | own_notes(run, summary), *map(blocks.figure, charts[:1])]
    is_snapshot = run.whole.parts[0].info.format == MEMORY_SNAPSHOT
    if is_snapshot and (devices := list(run.result("memory").rows())):
        peak = memory_headline(fullest_device(devices)).text
        page[0]["lines"].insert(0, f"{peak}. See the Memory page.")
    if top_findings := summary.scalars["findings"]:
        more = "These are the largest; the Findings page has all, from more steps."
        page.append(_findings(run, "Worth fixing", top_findings, [more]))
    for chart in charts[1:]:
        page.append(blocks.figure(chart, _category_link, "Click a bar to see its kernels."))
    if charts and charts[0].points:
        page += later(run, "Each step", each_step)
    if top := summary.scalars["top"]:
        table = DataTable(_TOP_COLUMNS, list(map(vars, top)), len(top))
        page.append(blocks.table(f"The {len(top)} that take most time", table, _top_link))
        page[-1]["half"] = True
    if settings := _environment(run):
        table = DataTable.of_rows(settings, _SETTING_COLUMNS)
        page.append(blocks.table("Environment", table) | {"half": bool(top)})
    return page


def each_step(run: ServedRun) -> list[PageBlock]:
    """A bar for each step of the rank that leads the overview."""
    charts = draw(blocks_of(run.result("summary"), FEW_ROWS))
    if not (charts and charts[0].points):
        return []
    first = charts[0].points[0]
    steps = replace(run, rank=str(first.rank)).result("steps")
    bars = step_bars(list(steps.rows()), first.device)
    hint = "Click a step to see it."
    return [blocks.figure(bars, links.step, hint)] if len(bars.points) > 1 else []


def _category_link(category: Category) -> Link:
    return {"page": "breakdown", "category": category.name}


def _top_link(row: Row) -> Link:
    return links.events(work=row["short_name"], named=row["name"])


def _environment(run: ServedRun) -> list[Row]:
    values = defaultdict(set)
    for part in run.dataset.parts:
        for name, value in (part.info.metadata | {"format": part.info.format}).items():
            values[name].add(value)
    names = sorted(name for name in values if not name.endswith("_ns"))
    return [{"name": name, "value": format_list(sorted(values[name]), 3)} for name in names]


def _findings(
    run: ServedRun, title: str, found: Sequence[Finding], lines: Sequence[str] = ()
) -> PageBlock:
    has_gains = any(each.recoverable_ns for each in found)
    caveat = ["Estimates from a replay. They overlap, so they do not add up."] if has_gains else []
    caveat += share_caveat(found, run.result("summary").scalars["typical"]["step_ns"])
    items = [finding_block(run, each) for each in found]
    lines = [" ".join([*caveat, *lines])] if caveat or lines else []
    return {"type": "findings", "title": title, "items": items, "lines": lines}


def finding_block(run: ServedRun, finding: Finding) -> dict[str, object]:
    item = finding_item(finding)
    lines = [item.detail, f"From: {item.source}"] if item.source else [item.detail]
    link: Link | None = None
    if page := _PAGE_OF_FORMAT.get(run.whole.parts[0].info.format):
        link = {"page": page}
    elif finding.evidence:
        first = finding.evidence[0]
        rows = (
            e.event for e in finding.evidence if (e.rank, e.capture) == (first.rank, first.capture)
        )
        link = links.evidence(finding.title, first.rank, first.capture, rows)
    return {
        "gain": item.gain,
        "share": item.share,
        "text": printable(item.title),
        "lines": list(map(printable, lines)),
        "fix": printable(item.fix),
        "link": link,
    }


@run_page
def findings(run: ServedRun, /, **typed: str) -> list[PageBlock]:
    """Every finding, the critical path, and why the devices stand idle."""
    page = later(run, "Findings", all_findings)
    if is_deferred(run) and (first := run.result("summary").scalars["findings"]):
        interim = _findings(run, "Findings", first, ["These are from a few steps; checking more…"])
        page = [interim | page[0] | {"lines": interim["lines"]}]
    if run.whole.parts[0].info.format in _PAGE_OF_FORMAT:
        return page
    page += later(run, "The critical path", critical_path)
    return page + _what_if(run, typed) + later(run, "Idle time", idle_time)


def all_findings(run: ServedRun) -> list[PageBlock]:
    """The result of `diagnose`."""
    result = run.result("diagnose")
    _, found = result.source
    described = blocks_of(result)
    if not (found and found[0].recoverable_ns and result.scalars["step_ns"]):
        listed = [_findings(run, "Findings", found)] if found else [blocks.headline(described)]
        return [listed[0] | own_notes(run, result)]
    headline: PageBlock = blocks.headline(described) | {"lines": []} | own_notes(run, result)
    return [headline, _findings(run, "Findings", found)]


def critical_path(run: ServedRun) -> list[PageBlock]:
    """What the step waits for, op by op."""
    _, rows = run.result("path").source
    shown = [row for table in pick(blocks_of(run.result("path")), DataTable) for row in table.rows]
    # The table has labels where the rows have names, and keeps their order.
    originals = {
        (row["per_step_ns"], row["kind"], row["name"]): own
        for row, own in zip(shown, rows, strict=False)
    }

    def link(row: Row) -> Link | None:
        own = originals[row["per_step_ns"], row["kind"], row["name"]]
        if not own.name:
            return None
        target = links.events(op=own.op) if own.op else links.events(kernel=own.name)
        return {**target, "critical": 1}

    return tables(run, "The critical path", "path", link)


def _what_if(run: ServedRun, typed: dict[str, str]) -> list[PageBlock]:
    form = Form(SERVED_OPERATIONS["path"], {"": WHAT_IF_FIELDS}, typed)
    if name := form.values.get("what_if"):
        categories = run.result("summary").scalars["categories"]
        by_label = {category_label(each.name, categories): each.name for each in categories}
        form.values["what_if"] = by_label.get(name, name)
    answer = []
    if form.values and not form.errors:
        with form.blaming("what_if" if form.values.get("speedup", 1) > 0 else "speedup"):
            answer = [blocks.headline(blocks_of(run.result("path", **form.values)))]
    return [form.block("What if some work were faster", "Replay"), *answer]


def idle_time(run: ServedRun) -> list[PageBlock]:
    """Why each device stands idle."""
    result = run.result("idle")
    if not any(row["idle_ns"] for row in result.rows()):
        return []
    figures = [blocks.figure(chart) for chart in draw(blocks_of(result))]
    first, *rest = figures + grouped_tables(run, "Idle time", "Each device", "idle")
    return [first | own_notes(run, result), *rest]
