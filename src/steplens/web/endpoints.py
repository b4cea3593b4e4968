"""The endpoints of the JSON API. Those of the operations follow from their declarations."""

import inspect
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from steplens.api import timeline
from steplens.api.operation import (
    Operation,
    Option,
    Parameter,
    RankList,
    RunOpener,
    StepList,
    parameters_of,
)
from steplens.api.timeline import RunTimeline
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, valid_utf8
from steplens.core.progress import Progress
from steplens.core.versions import Self
from steplens.ingest.library import Library
from steplens.monitor.commands import watch
from steplens.views.serialization import JSON_VERSION, csv_chunks, json_chunks, to_json
from steplens.web.pages import blocks
from steplens.web.pages.compare import comparison_page
from steplens.web.pages.registry import (
    FORM_FIELDS,
    PAGES_OF_A_RUN,
    PAGES_OF_THE_LIBRARY,
    SECTIONS,
    Page,
    tabs_of,
)
from steplens.web.pages.wording import reword
from steplens.web.parameters import FieldError, parse
from steplens.web.report import comparison_report, run_report
from steplens.web.results import (
    LIMITS,
    SERVED_OPERATIONS,
    RunName,
    ServedRun,
    result_of_runs,
)


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    parameters: list[Parameter]
    reply: Callable[..., Response]
    """Takes the library, and the parameters by name."""
    is_public: bool = True
    """False for one that only the page itself may rely on. That sends its whole address."""

    @classmethod
    def of(cls, path: str, function: Callable[..., dict[str, Any]], is_public: bool) -> Self:
        """The endpoint of a function that returns the members of a JSON object."""

        def reply(library: Library, **arguments: object) -> Response:
            members = {"version": JSON_VERSION, **function(library, **arguments)}
            return Response(to_json(members), media_type="application/json")

        return cls(path, function.__doc__ or "", parameters_of(function, "route"), reply, is_public)

    def handle(self, library: Library, request: Request) -> Response:
        """Parses the request's query string into the parameters, and replies."""
        query = request.query_params
        names = [parameter.name for parameter in self.parameters]
        if self.is_public and (unknown := sorted(query.keys() - {*names, "token", "step_marker"})):
            choices = ", ".join(names) or "none"
            problem = f"there is no parameter {unknown[0][:40]!r} here"
            raise SteplensError(f"{problem}; there are: {choices}")
        arguments = {each.name: parse(each, query.getlist(each.name)) for each in self.parameters}
        if marker := query.get("step_marker"):
            library = _with_step_marker(library, marker, query.get("run", ""))
        return self.reply(library, **arguments)


def _with_step_marker(library: Library, marker: str, run: str) -> Library:
    try:
        marked = library.with_step_marker(marker)
        if run in library.runs():
            marked.dataset(run)
    except SteplensError as error:
        raise FieldError("step_marker", error) from None
    return marked


def _narrowed(library: Library, run: str, rank: str | None, steps: str | None) -> ServedRun:
    """The run, or a refusal that says which of the two lists is wrong."""
    served = ServedRun.of(library, run, rank, steps)
    field = "rank"
    try:
        served.whole.select(rank)
        field = "steps"
        _ = served.dataset
    except SteplensError as error:
        raise FieldError(field, str(error).replace(f"{served.whole.path} ", "this run ")) from None
    return served


def _run_operation(
    library: Library,
    run: RunName,
    rank: RankList = None,
    steps: StepList = None,
    format: Annotated[Literal["json", "csv"], Option("CSV has the rows alone.")] = "json",
    limit: Annotated[int, Option("The most rows to return.")] = LIMITS.rows,
    **arguments: Any,
) -> Response:
    if not 0 <= limit <= LIMITS.rows:
        raise SteplensError(f"limit must be from 0 to {LIMITS.rows:,}; the command line has none")
    # The page keeps the listing fresh by polling it, but a program need not.
    library.runs()
    operation = arguments.pop("_operation")
    if operation.takes is RunOpener:
        result = result_of_runs(library, operation.name, rank, steps, **arguments)
    else:
        result = ServedRun.of(library, run, rank, steps).result(operation.name, **arguments)
    rows = list(islice(result.rows(), limit + 1))
    notes = result.notes
    if len(rows) > limit:
        cut = Note("rows_cut", f"only the first {limit:,} rows are here; narrow the request")
        notes = (cut, *notes)
    result = replace(result, rows=lambda: rows[:limit], notes=notes)
    if format == "csv":
        headers = {"content-disposition": f'attachment; filename="{operation.name}.csv"'}
        return Response(b"".join(csv_chunks(result)), headers=headers, media_type="text/csv")
    return Response(b"".join(json_chunks(result)), media_type="application/json")


def _operation_endpoint(operation: Operation) -> Endpoint:
    shared = parameters_of(_run_operation, "route")
    declared = parameters_of(operation.function, "route")
    reply = partial(_run_operation, _operation=operation)
    if operation.takes is RunOpener:
        # A query has no positional paths, so each list of runs is required, in place of `run`.
        declared = [
            p._replace(default=inspect.Parameter.empty) if p.names_runs else p for p in declared
        ]
        shared = shared[1:]
        reply = partial(reply, run=None)
    return Endpoint(operation.name, operation.help, [*shared, *declared], reply)


def _page_endpoint(page: Page) -> Endpoint:
    def of_run(
        library: Library, run: RunName, rank: RankList = None, steps: StepList = None, **more: Any
    ) -> dict[str, Any]:
        found = page(replace(_narrowed(library, run, rank, steps), may_defer=True), **more)
        return {"blocks": blocks.framed(found, ()) if page in SECTIONS else found}

    def of_library(library: Library, **more: Any) -> dict[str, Any]:
        return {"blocks": page(library, **more)}

    function = of_run if page in PAGES_OF_A_RUN else of_library
    endpoint = Endpoint.of(f"pages/{page.__name__}", function, is_public=False)
    typed = [Parameter(name, str, "", Option("As typed.")) for name in FORM_FIELDS.get(page, ())]
    return replace(endpoint, parameters=endpoint.parameters + parameters_of(page, "route") + typed)


def _tabs(
    library: Library, run: RunName, rank: RankList = None, steps: StepList = None
) -> dict[str, Any]:
    """The pages that a run has. It refuses the ranks and steps that the run has not."""
    dataset = _narrowed(library, run, rank, steps).whole
    return {"tabs": library.cached([run], "tabs", lambda: tabs_of(dataset))}


def _report(
    library: Library,
    run: RunName,
    rank: RankList = None,
    steps: StepList = None,
    old: Annotated[str | None, Option("The run to compare this one with.")] = None,
) -> Response:
    """The HTML report of a run, or of a comparison."""
    served = _narrowed(library, run, rank, steps)
    names = (library.root.resolve().name if name == "." else name for name in (old, run) if name)
    title = " → ".join(names)
    if old:
        result = result_of_runs(library, "compare", rank, steps, old=[old], new=[run], by="op")
        runs = {"Old": _narrowed(library, old, rank, steps).dataset, "New": served.dataset}
        content = comparison_report(title, comparison_page(result, "op"), runs)
    else:
        content = run_report(title, served)
    headers = {"content-disposition": 'attachment; filename="report.html"'}
    return Response(content, headers=headers, media_type="text/html")


def _timeline_endpoint(route: Callable[..., dict[str, Any]]) -> Endpoint:
    def of_run(
        library: Library,
        run: RunName,
        below: Annotated[str | None, Option("A run to show under it.")] = None,
        align: Annotated[int | None, Option("Its step to align, counted from 0.")] = None,
        old_align: Annotated[int | None, Option("The other run's.")] = None,
        **more: Any,
    ) -> dict[str, Any]:
        def timeline_of(name: str) -> RunTimeline:
            return library.cached([name], "timeline", lambda: RunTimeline(library.dataset(name)))

        shown = timeline_of(run)
        found = route(shown.above(timeline_of(below), align, old_align) if below else shown, **more)
        if "warnings" in found:
            found["warnings"] = list(map(reword, found["warnings"]))
        return found

    endpoint = Endpoint.of(f"timeline/{route.__name__}", of_run, is_public=False)
    return replace(endpoint, parameters=endpoint.parameters + parameters_of(route, "route"))


def _runs(library: Library) -> dict[str, Any]:
    """The runs under the log folder, and how far each has been read."""
    rows = []
    runs = library.runs().values()
    # A folder stands for its newest run, though it changes with the files of older ones too.
    older = {file for run in runs if run.path.name.startswith("@") for file in run.files}
    for run in runs:
        files = [
            f for f in run.files if f not in older or run.path.name.startswith("@")
        ] or run.files
        reading = library.progress.get(run)
        state = reading.state if reading else "unread"
        rows.append(
            {
                "name": run.name,
                "files": len(files),
                "bytes": sum(file.size for file in files),
                "modified_ns": max((file.modified_ns for file in run.files), default=None),
                "state": "writing" if library.is_being_written(run) else state,
                "read_share": min(reading.done / (reading.total or 1), 1) if reading else None,
                "error": reading and reading.error,
                "monitored": run.is_monitored,
                "version": f"{zlib.crc32(repr(run.files).encode(errors='replace')):08x}",
            }
        )
    return {"folder": valid_utf8(library.root.resolve().name), "rows": rows, "notes": []}


def _watch(library: Library, run: RunName) -> dict[str, Any]:
    """A monitored job as it is now."""
    result = watch(Progress(), library.monitor_folder(run))
    return {"rows": list(result.rows()), **result.scalars, "notes": result.notes}


def public_endpoints() -> Iterator[Endpoint]:
    yield Endpoint.of("runs", _runs, is_public=True)
    yield Endpoint.of("watch", _watch, is_public=True)
    yield from map(_operation_endpoint, SERVED_OPERATIONS.values())


def all_endpoints() -> list[Endpoint]:
    pages = map(_page_endpoint, (*PAGES_OF_A_RUN, *PAGES_OF_THE_LIBRARY))
    own = map(_timeline_endpoint, timeline.ROUTES)
    tabs = Endpoint.of("pages/tabs", _tabs, is_public=False)
    report = Endpoint("pages/report", "", parameters_of(_report, "route"), _report, is_public=False)
    return [*public_endpoints(), *pages, *own, tabs, report]


def _openapi_parameter(parameter: Parameter) -> dict[str, Any]:
    where = {"name": parameter.name, "in": "query", "required": parameter.is_required}
    return where | {"description": parameter.option.help, "schema": parameter.json_schema}


def _json_content(member: str, type_: str) -> dict[str, Any]:
    """Describes a JSON object that has at least this member."""
    schema = {"type": "object", "properties": {member: {"type": type_}}, "required": [member]}
    return {"application/json": {"schema": schema}}


def openapi(endpoints: list[Endpoint], version: str) -> dict[str, Any]:
    error = {"description": "The cause.", "content": _json_content("error", "string")}

    def responses(endpoint: Endpoint) -> dict[str, Any]:
        content = _json_content("version", "integer")
        if any(parameter.name == "format" for parameter in endpoint.parameters):
            content["text/csv"] = {}
        about = "What a command of this name prints with --json or --csv."
        return {"200": {"description": about, "content": content}, "4XX": error}

    paths = {
        f"/{each.path}": {
            "get": {
                "operationId": each.path.replace("/", "_"),
                "summary": each.summary,
                "parameters": list(map(_openapi_parameter, each.parameters)),
                "responses": responses(each),
            }
        }
        for each in endpoints
    }
    info = {"title": "steplens", "version": version}
    return {"openapi": "3.1.0", "info": info, "servers": [{"url": "."}], "paths": paths}
