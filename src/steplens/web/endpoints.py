"""The endpoints of the JSON API. Those of the operations follow from their declarations."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from steplens.api.operation import Operation, Option, Parameter, RunOpener, parameters_of
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, valid_utf8
from steplens.core.progress import Progress
from steplens.ingest.library import Library
from steplens.monitor.commands import watch
from steplens.views.serialization import JSON_VERSION, csv_chunks, json_chunks, to_json
from steplens.web import timeline
from steplens.web.pages import cluster, comparison, live
from steplens.web.pages.blocks import PageBlock
from steplens.web.pages.run import REPORT_PAGES, sql
from steplens.web.parameters import RankList, RunName, StepList, names_runs, openapi_parameter
from steplens.web.results import LIMITS, SERVED_OPERATIONS, ServedRun, result_of_runs

_Page = Callable[..., list[PageBlock]]
_PAGES_OF_A_RUN: tuple[_Page, ...] = (*REPORT_PAGES, sql, cluster.predict)
_PAGES_OF_THE_LIBRARY: tuple[_Page, ...] = (comparison.compare, live.live, cluster.plan)
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


class HttpReply(NamedTuple):
    body: bytes
    media_type: str = "application/json"


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    parameters: list[Parameter]
    reply: Callable[..., HttpReply]
    """Takes the library, and the parameters by name."""
    is_public: bool = True
    """False for one that only the page itself may rely on."""

    @classmethod
    def of(cls, path: str, function: Callable[..., dict[str, Any]], is_public: bool) -> "Endpoint":
        """The endpoint of a function that returns the members of a JSON object."""

        def reply(library: Library, **arguments: object) -> HttpReply:
            return HttpReply(to_json({"version": JSON_VERSION, **function(library, **arguments)}))

        return cls(path, function.__doc__ or "", parameters_of(function, "route"), reply, is_public)


def _run_operation(
    library: Library,
    run: RunName,
    rank: RankList = None,
    steps: StepList = None,
    format: Annotated[Literal["json", "csv"], Option("CSV has the rows alone.")] = "json",
    limit: Annotated[int, Option("The most rows to return.")] = LIMITS.rows,
    **arguments: Any,
) -> HttpReply:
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
        return HttpReply(b"".join(csv_chunks(result)), "text/csv")
    return HttpReply(b"".join(json_chunks(result)))


def _operation_endpoint(operation: Operation) -> Endpoint:
    shared = parameters_of(_run_operation, "route")
    declared = parameters_of(operation.function, "route")
    reply = partial(_run_operation, _operation=operation)
    if operation.takes is RunOpener:
        # A query has no positional paths, so each list of runs is required, in place of `run`.
        declared = [
            p._replace(default=inspect.Parameter.empty) if names_runs(p) else p for p in declared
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
    return {
        "folder": valid_utf8(library.root.resolve().name),
        "rows": rows,
        "notes": [],
    }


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
    own = (Endpoint.of(f"timeline/{f.__name__}", f, is_public=False) for f in timeline.ROUTES)
    return [*public_endpoints(), *pages, *own]


def openapi(endpoints: list[Endpoint], version: str) -> dict[str, Any]:
    result = {
        "type": "object",
        "properties": {"version": {"type": "integer"}},
        "required": ["version"],
    }
    error = {"description": "The cause.", "content": {"application/json": {"schema": _ERROR}}}

    def responses(endpoint: Endpoint) -> dict[str, Any]:
        content: dict[str, Any] = {"application/json": {"schema": result}}
        if any(parameter.name == "format" for parameter in endpoint.parameters):
            content["text/csv"] = {}
        about = "What a command of this name prints with --json or --csv."
        return {"200": {"description": about, "content": content}, "4XX": error}

    paths = {
        f"/{each.path}": {
            "get": {
                "operationId": each.path.replace("/", "_"),
                "summary": each.summary,
                "parameters": list(map(openapi_parameter, each.parameters)),
                "responses": responses(each),
            }
        }
        for each in endpoints
    }
    info = {"title": "steplens", "version": version}
    return {"openapi": "3.1.0", "info": info, "servers": [{"url": "."}], "paths": paths}
