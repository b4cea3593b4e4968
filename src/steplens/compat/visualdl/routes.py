"""What answers each route. An unknown run gives `[]`, and an unknown worker or span null."""

from collections.abc import Callable
from typing import TypeAlias

from steplens.compat.visualdl import comparison, distributed, kernels, memory, operators, overview
from steplens.compat.visualdl.catalog import Catalog, Entry, OpenRun
from steplens.compat.visualdl.descriptions import descriptions
from steplens.compat.visualdl.distributed import ALL, Workers
from steplens.compat.visualdl.environment import environment
from steplens.compat.visualdl.figures import NS_PER_UNIT
from steplens.compat.visualdl.profile import VIEWS, Profile
from steplens.compat.visualdl.query import Query
from steplens.compat.visualdl.trace import trace_of

Route: TypeAlias = Callable[[Catalog, Query], object]

_DISTRIBUTED = "Distributed"


def _of_run(answer: Callable[[OpenRun, Query], object]) -> Route:
    def route(catalog: Catalog, query: Query) -> object:
        run = catalog.open(query.text("run"))
        return answer(run, query) if run else []

    return route


def _of_entry(answer: Callable[[OpenRun, Entry, Query], object]) -> Route:
    def of_run(run: OpenRun, query: Query) -> object:
        entry = run.entry(query.text("worker"), query.text("span"))
        return answer(run, entry, query) if entry else None

    return _of_run(of_run)


def _of_profile(answer: Callable[[Profile, Query], object]) -> Route:
    return _of_entry(lambda run, entry, query: answer(run.profile(entry), query))


def _of_span(answer: Callable[[Workers, Query], object]) -> Route:
    def of_run(run: OpenRun, query: Query) -> object:
        entries = [entry for entry in run.entries if entry.span == query.text("span")]
        # One at a time, so that memory does not grow with the number of workers.
        workers = ((e.worker, run.profile(e)) for e in entries if _DISTRIBUTED in e.views)
        return answer(workers, query) if entries else None

    return _of_run(of_run)


def _of_pair(pairing: comparison.Pairing, layout: comparison.Layout) -> Route:
    def route(catalog: Catalog, query: Query) -> object:
        profiles = []
        for side in comparison.SIDES:
            if not (run := catalog.open(query.text(f"{side}_run"))):
                return []
            if entry := run.entry(query.text(f"{side}_worker"), query.text(f"{side}_span")):
                profiles.append(run.profile(entry))
        if len(profiles) < len(comparison.SIDES):
            return None
        return layout(pairing(profiles[0], profiles[1], query), query.unit)

    return route


def _views(run: OpenRun, query: Query) -> list[str]:
    return [view for view in VIEWS if run.workers(view)]


def _workers(catalog: Catalog, query: Query) -> list[str]:
    if query.text("view") == _DISTRIBUTED:
        return [ALL]
    run = catalog.open(query.text("run"))
    return run.workers(query.text("view")) if run else []


def _spans(run: OpenRun, query: Query) -> list[str]:
    spans = {each.span for each in run.entries if query.text("worker") in (ALL, each.worker)}
    return sorted(spans, key=int)


def _environment(run: OpenRun, entry: Entry, query: Query) -> object:
    return environment(run.profile(entry), len(run.workers("Overview")))


ROUTES: dict[str, Route] = {
    "runs": lambda catalog, _: catalog.names(),
    "component_tabs": lambda catalog, _: ["profiler"] if catalog.names() else [],
    "timeunits": lambda *_: list(NS_PER_UNIT),
    "descriptions": lambda _, query: descriptions(query.params.get("lang")),
    "views": _of_run(_views),
    "workers": _workers,
    "spans": _of_run(_spans),
    "overview/environment": _of_entry(_environment),
    "overview/model_perspective": _of_profile(overview.model_perspective),
    "overview/model_perspective_perstep": _of_profile(overview.model_perspective_perstep),
    "overview/event_type_perspective": _of_profile(overview.event_type_perspective),
    "overview/event_type_model_perspective": _of_profile(overview.event_type_model_perspective),
    "overview/userdefined_perspective": _of_profile(overview.userdefined_perspective),
    "operator/pie": _of_profile(operators.pie),
    "operator/pie_expand": _of_profile(operators.pie_expand),
    "operator/table": _of_profile(operators.table),
    "operator/stack_table": _of_profile(operators.stack_table),
    "kernel/pie": _of_profile(kernels.pie),
    "kernel/tensorcore_pie": _of_profile(kernels.tensorcore_pie),
    "kernel/table": _of_profile(kernels.table),
    "distributed/info": _of_span(distributed.info),
    "distributed/steps": _of_span(distributed.steps),
    "distributed/histogram": _of_span(distributed.histogram),
    "trace": _of_entry(lambda run, entry, _: trace_of(run, entry.part)),
    "memory/devices": _of_profile(memory.devices),
    "memory/curve": _of_profile(memory.curve),
    "memory/memory_events": _of_profile(memory.memory_events),
    "memory/op_memory_events": _of_profile(memory.op_memory_events),
    "comparison/phase": _of_pair(comparison.by_phase, comparison.chart),
    "comparison/phase_diff": _of_pair(comparison.by_phase, comparison.difference),
    "comparison/phase_table": _of_pair(comparison.by_phase, comparison.table),
    "comparison/phase_inner": _of_pair(comparison.by_operator, comparison.chart),
    "comparison/phase_diff_inner": _of_pair(comparison.by_operator, comparison.difference),
    "comparison/phase_table_inner": _of_pair(comparison.by_operator, comparison.table),
}
GZIPPED = ("trace", "memory/curve", "memory/memory_events", "memory/op_memory_events")
