"""The drill-down from a typical step, by category, region and op, to its kernels."""

from functools import partial
from typing import Annotated

from steplens.analysis.regions import SEPARATOR
from steplens.analysis.step_work import StepWork, step_work
from steplens.analysis.summary import KindSummary
from steplens.api.operation import Option
from steplens.core.units import format_share, format_time
from steplens.views import charts
from steplens.views.blocks import Headline, Paragraph, Row
from steplens.views.categories import category_bars, category_label
from steplens.views.step_work import NO_OP, WorkFilter, level_row, level_rows, level_table
from steplens.web.pages import blocks, links
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.links import Link
from steplens.web.pages.overview import idle_time
from steplens.web.pages.sections import run_page
from steplens.web.results import ServedRun

_Part = Annotated[str | None, Option("Only this part of the step.")]
_WITHOUT_WORK = ("idle", "input_wait")
_OTHER_KIND = "other"
# Sums of kernels that differ from the step's own time by more than this are explained.
_MAX_SILENT_GAP = 0.02


@run_page
def breakdown(
    run: ServedRun,
    kind: Annotated[str | None, Option("Of step. Default: the one that takes most time.")] = None,
    category: _Part = None,
    region: _Part = None,
    op: _Part = None,
) -> list[PageBlock]:
    """The typical step by category, region, op and kernel. Choosing one narrows the others."""
    summaries: list[KindSummary] = run.result("summary").scalars["kinds"]
    kinds = {each.kind or _OTHER_KIND: each for each in summaries if each.categories}
    if not kinds:
        return [blocks.empty("There is no step to take apart", "The trace shows no device's work.")]
    name = kind if kind in kinds else next(iter(kinds))
    step = kinds[name]
    chosen = WorkFilter(category, region, op)
    page = []
    if len(kinds) > 1:
        options = {each: each.capitalize() for each in kinds}
        page.append(blocks.choice("Kind of step", "kind", options, name, WorkFilter._fields))
    page += [_trail(step, chosen)] if any(chosen) else []
    if category in _WITHOUT_WORK:
        is_main = step is next(iter(kinds.values()))
        return [*page, _headline(step, chosen, None), *(idle_time(run) if is_main else [])]
    work = run.cached(("step_work", step.kind), lambda: step_work(run.dataset, step.kind))
    page.append(_headline(step, chosen, work))
    return page + _levels(step, chosen, work, is_only_kind=len(summaries) == 1)


def _step_name(step: KindSummary) -> str:
    return f"typical {step.kind} step" if step.kind not in (None, "train") else "typical step"


def _parts(step: KindSummary, chosen: WorkFilter) -> list[tuple[str, WorkFilter]]:
    """Each choice made, with the filter that stops at it."""
    parts = []
    if chosen.category:
        parts.append(
            (category_label(chosen.category, step.categories), WorkFilter(chosen.category))
        )
    names = chosen.region.split(SEPARATOR) if chosen.region else []
    for depth, name in enumerate(names, 1):
        parts.append((name, WorkFilter(chosen.category, SEPARATOR.join(names[:depth]))))
    return parts + ([(chosen.op, chosen)] if chosen.op else [])


def _trail(step: KindSummary, chosen: WorkFilter) -> PageBlock:
    parts = [(_step_name(step).capitalize(), WorkFilter()), *_parts(step, chosen)]
    return blocks.trail([(text, part._asdict()) for text, part in parts])


def _headline(step: KindSummary, chosen: WorkFilter, work: StepWork | None) -> PageBlock:
    whole = f"{format_time(step.step_ns)} {_step_name(step)}"
    if not any(chosen):
        hint = Paragraph("Click a category, a region or an op to narrow everything else to it.")
        return blocks.headline([Headline(f"Where the {whole} goes", [hint])])
    summed_ns = int(chosen.apply(work.rows)["total_ns"].sum()) / max(work.steps, 1) if work else 0
    own = (each.per_step_ns for each in step.categories if each.name == chosen.category)
    time_ns = summed_ns if chosen.region or chosen.op else next(own, 0)
    lines = []
    if work and abs(summed_ns - time_ns) > _MAX_SILENT_GAP * time_ns:
        lines.append(
            f"Below, each call counts in full and in the step that launched it, whatever ran "
            f"beside it. So those add up to {format_time(summed_ns)}."
        )
    name = _parts(step, chosen)[-1][0]
    share = format_share(time_ns / max(step.step_ns, 1))
    text = f"{name}: {format_time(time_ns)}, {share} of the {whole}"
    return blocks.headline([Headline(text, list(map(Paragraph, lines)))])


def _narrower(level: str, row: Row) -> Link | None:
    return {level: row["value"], "top": None} if row["value"] else None


def _levels(
    step: KindSummary, chosen: WorkFilter, work: StepWork, is_only_kind: bool
) -> list[PageBlock]:
    noun = "op" if work.on_host else "kernel"
    lines = ["By self time."] if work.on_host else ["Kernels that overlap each count in full."]

    def rows_of(level: str) -> list[Row]:
        return level_rows(work, chosen, level, step.step_ns)

    def narrowing(title: str, level: str, rows: list[Row]) -> PageBlock:
        table = level_table(rows, level, f"{noun}s")
        is_summed = rows[0]["calls"] is not None
        return blocks.table(title, table, partial(_narrower, level), lines if is_summed else ())

    def timeline_link(row: Row) -> Link:
        query: dict[str, str | None] = {"work": row["label"], "name": row["value"]}
        query |= {"category": chosen.category} if chosen.category else {}
        query |= {"of_op": None if chosen.op == NO_OP else chosen.op} if chosen.op else {}
        query |= {"in_region": chosen.region} if chosen.region else {}
        return links.events(**query, **({} if is_only_kind else {"step_kind": step.kind}))

    names = rows_of("name")
    ops = rows_of("op")
    page = []
    narrower = []
    if not any(chosen):
        if chart := category_bars(step.categories):
            page.append(blocks.figure(chart, lambda each: {"category": each.name}))
        times = {each.name: each.per_step_ns for each in step.categories}
        categories = [level_row(name, "", ns, None, step.step_ns) for name, ns in times.items()]
    else:
        # A compiled program has a kernel for each layer, and then only its ops add up to much.
        is_by_op = not chosen.op and len(names) > charts.MAX_BARS and len(ops) > 1
        bars = ops if is_by_op else names
        series = {"per step": [row["per_step_ns"] for row in bars]}
        title = f"Time in a step, by {'op' if is_by_op else noun}"
        if chart := charts.time_bars(title, [row["label"] for row in bars], series):
            link = partial(_narrower, "op") if is_by_op else timeline_link
            page.append(blocks.figure(chart._replace(points=bars[: charts.MAX_BARS]), link))
        categories = rows_of("category")
    if categories and not chosen.category:
        labelled = [{**r, "label": category_label(r["value"], step.categories)} for r in categories]
        narrower.append(narrowing("By category", "category", list(labelled)))
    regions = rows_of("region")
    if any(row["value"] for row in regions):
        narrower.append(narrowing("By region", "region", regions))
    if not chosen.op and any(row["value"] != NO_OP for row in ops):
        narrower.append(narrowing("By op", "op", ops))
    last = blocks.table(f"Each {noun}", level_table(names, noun, "calls"), timeline_link, lines)
    shown = [*narrower, last] if names else [*narrower, blocks.empty("No work here", "Go back up.")]
    paired = len(shown) - len(shown) % 2
    return page + [each | {"half": at < paired} for at, each in enumerate(shown)]
