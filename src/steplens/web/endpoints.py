"""The endpoints of the JSON API. Those of the operations follow from their declarations."""

import inspect
import math
import re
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
from steplens.web.pages import cluster, live
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.run import REPORT_PAGES, compare, sql
from steplens.web.results import (
    LIMITS,
    SERVED_OPERATIONS,
    RunName,
    ServedRun,
    result_of_runs,
)

_Page = Callable[..., list[PageBlock]]
_PAGES_OF_A_RUN: tuple[_Page, ...] = (*REPORT_PAGES, sql, cluster.predict)
_PAGES_OF_THE_LIBRARY: tuple[_Page, ...] = (compare, live.live, cluster.plan)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    parameters: list[Parameter]
    reply: Callable[..., Response]
    """Takes the library, and the parameters by name."""
    is_public: bool = True
    """False for one that only the page itself may rely on."""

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
        if unknown := sorted(query.keys() - {*names, "token"}):
            choices = ", ".join(names) or "none"
            problem = f"there is no parameter {unknown[0][:40]!r} here"
            raise SteplensError(f"{problem}; there are: {choices}")
        arguments = {each.name: _parse(each, query.getlist(each.name)) for each in self.parameters}
        return self.reply(library, **arguments)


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


def _page_endpoint(page: _Page) -> Endpoint:
    def of_run(
        library: Library, run: RunName, rank: RankList = None, steps: StepList = None, **more: Any
    ) -> dict[str, Any]:
        return {"blocks": page(ServedRun.of(library, run, rank, steps), **more)}

    def of_library(library: Library, **more: Any) -> dict[str, Any]:
        return {"blocks": page(library, **more)}

    function = of_run if page in _PAGES_OF_A_RUN else of_library
    endpoint = Endpoint.of(f"pages/{page.__name__}", function, is_public=False)
    return replace(endpoint, parameters=endpoint.parameters + parameters_of(page, "route"))


def _timeline_endpoint(route: Callable[..., dict[str, Any]]) -> Endpoint:
    def of_run(
        library: Library,
        run: RunName,
        old: Annotated[str | None, Option("A run to show under it.")] = None,
        align: Annotated[int | None, Option("Its step to align, counted from 0.")] = None,
        old_align: Annotated[int | None, Option("The other run's.")] = None,
        **more: Any,
    ) -> dict[str, Any]:
        def timeline_of(name: str) -> RunTimeline:
            return library.cached([name], "timeline", lambda: RunTimeline(library.dataset(name)))

        shown = timeline_of(run)
        return route(shown.above(timeline_of(old), align, old_align) if old else shown, **more)

    endpoint = Endpoint.of(f"timeline/{route.__name__}", of_run, is_public=False)
    return replace(endpoint, parameters=endpoint.parameters + parameters_of(route, "route"))


def _runs(library: Library) -> dict[str, Any]:
    """The runs under the log folder, and how far each has been read."""
    rows = []
    for run in library.runs().values():
        reading = library.progress.get(run)
        rows.append(
            {
                "name": run.name,
                "files": len(run.files),
                "bytes": sum(file.size for file in run.files),
                "modified_ns": max((file.modified_ns for file in run.files), default=None),
                "state": reading.state if reading else "unread",
                "read_share": min(reading.done / (reading.total or 1), 1) if reading else None,
                "error": reading and reading.error,
                "monitored": run.is_monitored,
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
    pages = map(_page_endpoint, (*_PAGES_OF_A_RUN, *_PAGES_OF_THE_LIBRARY))
    own = map(_timeline_endpoint, timeline.ROUTES)
    return [*public_endpoints(), *pages, *own]


def _parse(parameter: Parameter, texts: list[str]) -> object:
    name = parameter.name
    if not texts:
        if parameter.is_required:
            raise SteplensError(f"the parameter {name} is missing: {parameter.option.help}")
        return parameter.default
    if parameter.names_runs:
        return texts
    try:
        return _convert(parameter, texts[-1])
    except (KeyError, ValueError):
        type_ = parameter.json_schema["type"]
        expected = " or ".join(parameter.choices) or f"a value of type {type_}"
        raise SteplensError(f"{name} cannot be {texts[-1][:40]!r}; pass {expected}") from None


def _convert(parameter: Parameter, text: str) -> object:
    if parameter.choices:
        return parameter.choices[parameter.choices.index(text)]
    if parameter.type is bool:
        return _BOOLEANS[text.lower()]
    if parameter.type is int and not _INTEGER.fullmatch(text):
        raise ValueError
    if parameter.type is float and not math.isfinite(float(text)):
        raise ValueError
    return parameter.type(text)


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
