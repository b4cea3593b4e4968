"""The pages about one run, and the page that compares it with another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Annotated, Literal

from steplens.analysis.compare.attribution import ChangeRow
from steplens.analysis.findings import Finding
from steplens.analysis.memory import live_blocks_at
from steplens.analysis.modules import SEPARATOR
from steplens.analysis.step_profile.model import WORK_PARTS
from steplens.api.analyses import BY
from steplens.api.operation import Option, RankList, StepList
from steplens.core.errors import SteplensError
from steplens.core.notes import format_list
from steplens.core.numbers import natural_key
from steplens.core.units import format_bytes, format_change, format_time
from steplens.ingest.library import Library
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.store.schema import HOST
from steplens.taxonomy.events import MODULE_FRAME_PREFIX
from steplens.taxonomy.stable_names import without_vendor
from steplens.views import memory as memory_view
from steplens.views.blocks import Column, DataTable, Headline, Paragraph, Row, TitledList
from steplens.views.compare import describe_cause
from steplens.views.ops import flame_graph
from steplens.views.result import Result
from steplens.views.steps import HEAT_MAP_TITLES, step_bars, step_heat_map
from steplens.views.summary import finding_item
from steplens.views.text import printable
from steplens.web.pages import blocks
from steplens.web.pages.blocks import FEW_ROWS, Link, Linker, PageBlock, blocks_of, draw, pick
from steplens.web.results import RunName, ServedRun, result_of_runs

_MAX_WATERFALL_CAUSES = 10
_LEVELS = {"phase": "Phase", "module": "Module", "op": "Op", "kernel": "Kernel"}
_FINER_LEVEL = {"phase": "op", "module": "op", "op": "kernel"}
_CAUSE_COLUMNS = [
    Column("delta_ns", "change", format_change),
    Column.time("margin_ns", "±"),
    Column.text("phase", "phase"),
    Column.text("name", "where"),
    Column.time("old_ns", "old"),
    Column.time("new_ns", "new"),
    Column.text("story", "what happened"),
]
_TOP_COLUMNS = [
    Column.text("short_name", "name"),
    Column.time("per_step_ns", "per step"),
]
_SETTING_COLUMNS = [Column.text("name", "setting"), Column.text("value", "value")]
_EXAMPLE_QUERY = """select name, kind, count(*) as calls, sum(duration_ns) as total_ns
from events group by all order by total_ns desc limit 50"""


def csv_of(run: ServedRun, operation: str, **arguments: object) -> PageBlock:
    """What to add to a table so that it offers the operation's rows as CSV."""
    narrowing = {"run": run.name, "rank": run.rank, "steps": run.steps}
    return {"csv": blocks.csv_url(operation, **narrowing, **arguments)}


def _tables(
    run: ServedRun, title: str, operation: str, link: Linker | None, **arguments: object
) -> list[PageBlock]:
    """An analysis's table under its lines of text, or nothing if it has no rows."""
    described = blocks_of(run.result(operation, **arguments))
    lines = blocks.plain_lines(described)
    return [
        blocks.table(title, table, link, lines) | csv_of(run, operation, **arguments)
        for table in pick(described, DataTable)
        if table.rows
    ]


def _grouped_tables(
    run: ServedRun, title: str, full_title: str, operation: str, link: Linker | None = None
) -> list[PageBlock]:
    """An analysis's table. If it has many rows, a grouped one leads and the full one is folded."""
    result = run.result(operation)
    (few,) = pick(blocks_of(result, FEW_ROWS), DataTable)
    (full,) = pick(blocks_of(result), DataTable)
    if few.remark:
        folded = blocks.table(full_title, full, link) | {"lines": [], "folded": True}
        tables = [blocks.table(title, few, link), folded]
    else:
        tables = [blocks.table(title, full, link)] if full.rows else []
    return [table | csv_of(run, operation) for table in tables]


def overview(run: ServedRun) -> list[PageBlock]:
    """Where a step goes, the top findings, and the environment."""
    summary = run.result("summary")
    described = blocks_of(summary, FEW_ROWS)
    charts = draw(described)
    page = [blocks.headline(described), *map(blocks.figure, charts)]
    if findings := summary.scalars["findings"]:
        page.append(_findings(findings))
    if charts and charts[0].points:
        first = charts[0].points[0]
        steps = replace(run, rank=str(first.rank)).result("steps")
        bars = step_bars(list(steps.rows()), first.device)
        if len(bars.points) > 1:
            page.append(blocks.figure(bars, blocks.step_link, "Click a step to see it."))
    if top := summary.scalars["top"]:
        table = DataTable(_TOP_COLUMNS, list(map(vars, top)), len(top))
        page.append(blocks.table("Most time", table, blocks.name_link) | {"half": True})
    if settings := _environment(run):
        table = DataTable.of_rows(settings, _SETTING_COLUMNS)
        page.append(blocks.table("Environment", table) | {"half": True})
    return page + blocks.notes(summary.notes)


def _findings(findings: Sequence[Finding]) -> PageBlock:
    has_gains = any(each.recoverable_ns for each in findings)
    lines = ["Estimates from a replay. They overlap, so they do not add up."] if has_gains else []
    items = list(map(_finding, findings))
    return {"type": "findings", "title": "Worth fixing", "items": items, "lines": lines}


def _finding(finding: Finding) -> dict[str, object]:
    item = finding_item(finding)
    event = finding.evidence[0] if finding.evidence else None
    lines = [item.detail, f"From: {item.source}"] if item.source else [item.detail]
    return {
        "gain": item.gain,
        "share": item.share,
        "text": printable(item.title),
        "lines": list(map(printable, lines)),
        "fix": item.fix,
        "link": event and blocks.event_link(event.rank, event.capture, event.event),
    }


def _environment(run: ServedRun) -> list[Row]:
    values = defaultdict(set)
    for part in run.dataset.parts:
        for name, value in (part.info.metadata | {"format": part.info.format}).items():
            values[name].add(value)
    names = sorted(name for name in values if not name.endswith("_ns"))
    return [{"name": name, "value": format_list(sorted(values[name]), 3)} for name in names]


def operators(
    run: ServedRun, by: Annotated[Literal["name", "shape", "stack"], BY] = "name"
) -> list[PageBlock]:
    """Host ops, by name, shape or stack, and a flame graph."""
    notes = blocks.notes(run.result("ops", by=by).notes)
    if not (tables := _tables(run, "Operators", "ops", blocks.name_link, by=by)):
        advice = "Record with ProfilerActivity.CPU to see them."
        return [blocks.empty("This run has no host ops", advice), *notes]
    options = {"name": "Name", "shape": "Name and shape", "stack": "Name and stack"}
    page = [blocks.choice("Group by", "by", options, by), *tables]
    if flame := flame_graph(run.result("ops", by="stack").source):
        page.append(blocks.figure(flame))
    page += _tables(run, "Regions", "regions", _region_link, by="path")
    return page + _tables(run, "Modules", "modules", _module_link) + notes


def _region_link(row: Row) -> Link | None:
    """A region's name may have lost numbers from its middle, so this searches for a word of it."""
    return blocks.search_link(max(re.findall(r"[^\W_]+", row["name"]), key=len, default=None))


def _module_link(row: Row) -> Link | None:
    return blocks.search_link(MODULE_FRAME_PREFIX + row["name"].split(SEPARATOR)[-1])


def kernels(run: ServedRun, by: Annotated[Literal["name", "op"], BY] = "name") -> list[PageBlock]:
    """Kernels, their use of tensor cores, and the roofline."""
    result = run.result("kernels", by=by, copies=True)
    roofline = run.result("roofline")
    page = [blocks.empty("This run has no GPU kernels", "Its work is on the page of operators.")]
    if tables := _tables(run, "Kernels", "kernels", blocks.name_link, by=by, copies=True):
        choice = blocks.choice("Group by", "by", {"name": "Kernel", "op": "Kernel and op"}, by)
        page = [*map(blocks.figure, draw(blocks_of(result, FEW_ROWS))), choice, *tables]
    page += [blocks.figure(each, blocks.name_link) for each in draw(blocks_of(roofline, FEW_ROWS))]
    page += _tables(run, "Ops against the peaks", "roofline", blocks.name_link)
    return page + blocks.notes(result.notes, roofline.notes)


def distributed(
    run: ServedRun,
    by: Annotated[
        Literal["exposed_comm_ns", "compute_ns", "idle_ns", "duration_ns"], Option("What to map.")
    ] = "exposed_comm_ns",
) -> list[PageBlock]:
    """The slow rank, each rank's steps, and waiting against transfer."""
    ranks = run.result("ranks")
    comm = run.result("comm")
    collectives = _grouped_tables(run, "Collectives", "Each group", "comm", _collective_link)
    described = blocks_of(ranks, FEW_ROWS)
    headline = blocks.headline(described, "bad" if ranks.scalars["stragglers"] else "")
    if run.whole.parts[0].info.format == FLIGHT_RECORD:
        calls = _grouped_tables(run, "Open calls", "Each rank", "ranks")
        return [headline, *calls, *collectives, *blocks.notes(ranks.notes)]
    if len(list(ranks.rows())) < 2:
        return [_no_peers(run), *collectives, *blocks.notes(comm.notes)]
    page = [headline, blocks.choice("Map", "by", HEAT_MAP_TITLES, by)]
    if heat_map := step_heat_map(list(run.result("steps").rows()), by):
        page.append(blocks.figure(heat_map, blocks.step_link, "Click a cell to see that step."))
    page += map(blocks.figure, draw(described))
    page += _grouped_tables(run, "Ranks", "Each rank", "ranks", _rank_link)
    return page + collectives + blocks.notes(ranks.notes, comm.notes)


def _no_peers(run: ServedRun) -> PageBlock:
    if len(run.whole.ranks) > 1:
        advice = "Clear the box of ranks above to compare them."
        return blocks.empty("Only one rank is chosen", advice)
    return blocks.empty("This run has one rank", "Put the traces of all ranks in one folder.")


def _rank_link(row: Row) -> Link:
    return {"page": "timeline", "show": f"{row['rank']}:0"}


def _collective_link(row: Row) -> Link | None:
    """Kernels spell it AllReduce and host spans all_reduce, so this searches for the last word."""
    return blocks.search_link((row["operation"] or "nccl").split("_")[-1])


def memory(
    run: ServedRun,
    device: Annotated[str | None, Option("As rank:device. Default: the fullest.")] = None,
    at: Annotated[int | None, Option("The cursor, in nanoseconds. Default: the peak.")] = None,
) -> list[PageBlock]:
    """Memory over time, and what was alive at one instant."""
    result = run.result("memory")
    if not (by_key := {_device_key(row): row for row in result.rows()}):
        advice = "Record with steplens record --memory, or with profile_memory=True."
        return [blocks.empty("This run has no memory events", advice)]
    rows = list(by_key.values())
    row = by_key.get(device or "") or memory_view.fullest_device(rows)
    page = [blocks.headline([_memory_headline(row)])]
    few = memory_view.devices_table(rows, FEW_ROWS)
    if len(rows) > 1:
        # Of many devices, one of each cohort is offered. The table leads to any other.
        typical = sorted(set(map(_device_key, [row, *few.rows])), key=natural_key)
        options = {key: _device_name(by_key[key]) for key in (typical if few.remark else by_key)}
        page.append(blocks.choice("Device", "device", options, _device_key(row)))
    page += _memory_at(run, row, at)
    full = DataTable(memory_view.DEVICE_COLUMNS, rows, len(rows))
    devices = blocks.table("Devices", full, _device_link) | csv_of(run, "memory")
    if few.remark:
        page.append(blocks.table("Devices", few, _device_link))
        devices |= {"title": "Each device", "folded": True}
    return [*page, devices, *blocks.notes(result.notes)]


def _memory_at(run: ServedRun, row: Row, at_ns: int | None) -> list[PageBlock]:
    """One device's curve, and the allocations that are alive at `at_ns` or else at the peak."""
    capture = memory_view.capture_of(run.dataset, row)
    tables = capture.load()
    cursor_ns = row["peak_ns"] if at_ns is None else at_ns
    chart = memory_view.memory_curve(tables, row["device"], cursor_ns)
    if (live := live_blocks_at(tables, row["device"], cursor_ns)) is None:
        return [blocks.figure(chart, hint="The trace does not say what is alive when.")]
    hint = "Click the curve to see what is alive there."
    page = [blocks.figure(chart, lambda ns: {"at": ns}, hint)]
    if live:
        when = "the peak" if at_ns is None else format_time(at_ns)
        title = f"Alive at {when}: {format_bytes(sum(each['bytes'] for each in live))}"
        has_timeline = capture.info.format != MEMORY_SNAPSHOT
        link = (lambda each: blocks.search_link(each["op"])) if has_timeline else None
        table = DataTable.of_rows(live, memory_view.ALLOCATION_COLUMNS)
        page.append(blocks.table(title, table, link))
    return page


def _memory_headline(row: Row) -> Headline:
    if row["peak_bytes"] is None:
        text = f"Memory rises by {format_bytes(row['rise_bytes'])}"
    else:
        text = f"Peak {format_bytes(row['peak_bytes'])}"
        if row["growth_bytes"]:
            text += f", growing by {format_bytes(row['growth_bytes'])} a step"
    return Headline(text, [Paragraph(f"On {_device_name(row)}, at {format_time(row['peak_ns'])}.")])


def _device_key(row: Row) -> str:
    return f"{row['rank']}:{row['device']}"


def _device_link(row: Row) -> Link:
    return {"device": _device_key(row), "at": None}


def _device_name(row: Row) -> str:
    device = "the CPU" if row["device"] == HOST else f"device {row['device']}"
    return f"rank {row['rank']}, {device}"


def sql(
    run: ServedRun, query: Annotated[str, Option("One DuckDB query.")] = _EXAMPLE_QUERY
) -> list[PageBlock]:
    """Read-only SQL over the run's tables."""
    hint = "Ctrl+Enter runs it. Try SHOW TABLES, or DESCRIBE events."
    editor = {"type": "editor", "title": "Query", "name": "query", "value": query, "lines": [hint]}
    try:
        tables = _tables(run, "Result", "sql", _query_row_link, query=query)
    except SteplensError as error:
        return [editor, blocks.failure("That query failed", error)]
    return [editor, *(tables or [blocks.empty("No rows", "The query ran, and matched nothing.")])]


def _query_row_link(row: Row) -> Link | None:
    """Links a row that is an event to that event, and any other with a name to a search."""
    event = [row.get(key) for key in ("rank", "capture", "id")]
    if "duration_ns" in row and all(isinstance(each, int) for each in event):
        return blocks.event_link(*event)
    return blocks.search_link(name) if isinstance(name := row.get("name"), str) else None


def compare(
    library: Library,
    run: RunName,
    rank: RankList = None,
    steps: StepList = None,
    old: Annotated[str | None, Option("The run to compare this one with.")] = None,
    by: Annotated[Literal["op", "kernel", "module", "phase"], BY] = "op",
    within: Annotated[str | None, Option("Only the rows of this phase, module or op.")] = None,
) -> list[PageBlock]:
    """What changed from another run to this one."""
    others = {name: name for name in library.runs() if name != run}
    if not others:
        return [blocks.empty("There is no other run here", "Serve a folder that holds several.")]
    menu = blocks.choice("Compare with the older run", "old", others, old) | {"as_menu": True}
    if old is None:
        return [menu, blocks.empty("Choose the older run", "This run is taken as the newer one.")]
    result = result_of_runs(library, "compare", rank, steps, old=[old], new=[run], by=by)
    csv = blocks.csv_url("compare", old=old, new=run, by=by, rank=rank, steps=steps)
    headline, *rest = comparison_page(result, by, within, csv, old)
    levels = blocks.choice("Causes by", "by", _LEVELS, by) | {"resets": "within"}
    return [menu, headline, levels, *rest]


def comparison_page(
    result: Result,
    by: str,
    within: str | None = None,
    csv: str | None = None,
    old_run: str | None = None,
) -> list[PageBlock]:
    """The page without its controls, as the report has it too."""
    described = blocks.blocks_of(result, _MAX_WATERFALL_CAUSES)
    _, causes = result.source
    page = [blocks.headline(described)]
    if result.scalars["delta_ns"] is not None and not within:
        links = {(row.name, row.delta_ns): _cause_link(row, by, old_run) for row in causes}
        (waterfall,) = blocks.draw(described)
        hint = "Click a cause to look into it."
        page.append(blocks.figure(waterfall, lambda c: links.get((c.name, c.delta_ns)), hint))
    rows = [
        vars(row) | {"story": describe_cause(row), "link": _cause_link(row, by, old_run)}
        for row in causes
        if row.delta_ns and within in (None, row.phase, row.module, row.op, "whole step")
    ]
    if rows:
        title = f"Causes within {within}" if within else "All causes"
        table = DataTable.of_rows(rows, _CAUSE_COLUMNS)
        page.append(blocks.table(title, table, itemgetter("link")) | {"csv": csv})
    page += [blocks.listing(each) | {"half": True} for each in blocks.pick(described, TitledList)]
    return page + blocks.notes(result.notes)


def _cause_link(row: ChangeRow, by: str, old_run: str | None) -> Link | None:
    """Leads to the finer causes within this one, or from the finest to the timeline."""
    if by in _FINER_LEVEL and (by != "op" or (row.op and row.part in WORK_PARTS)):
        return {"by": _FINER_LEVEL[by], "within": row.name}
    if row.change == "gone":
        link = blocks.search_link(row.old_kernel or row.op)
        return link and {**link, "run": old_run}
    # A row may carry the other side's name for its work.
    return blocks.search_link(without_vendor(row.new_kernel or row.op or ""))


REPORT_PAGES = (overview, operators, kernels, distributed, memory)
