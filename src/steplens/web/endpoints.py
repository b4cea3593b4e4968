"""The routes of the JSON API. Those of the analyses follow from their declarations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from steplens import __version__
from steplens.api.declaration import OPERATIONS, About, Operation, declared
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.monitor.commands import watch
from steplens.views.machine import JSON_VERSION, csv_pieces, json_pieces, to_json
from steplens.web.answers import BUDGET, Answers, answer_across
from steplens.web.library import Library
from steplens.web.listing import encodable
from steplens.web.parameters import Parameter, Ranks, RunName, StepNumbers, parameters_of

_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


@dataclass(frozen=True)
class Reply:
    body: bytes
    media_type: str = "application/json"

    @classmethod
    def of(cls, members: dict[str, Any]) -> "Reply":
        return cls(to_json({"version": JSON_VERSION, **members}))


@dataclass(frozen=True)
class Endpoint:
    path: str
    about: str
    parameters: list[Parameter]
    reply: Callable[..., Reply]
    """Takes the library, and the parameters by name."""
    is_public: bool = True
    """False for one that only the page itself may rely on."""

    @classmethod
    def of(cls, path: str, function: Callable[..., dict[str, Any]], is_public: bool) -> "Endpoint":
        def reply(library: Library, **arguments: object) -> Reply:
            return Reply.of(function(library, **arguments))

        return cls(path, function.__doc__ or "", parameters_of(function), reply, is_public)


def _analysis(
    library: Library,
    run: RunName,
    rank: Ranks = None,
    steps: StepNumbers = None,
    format: Annotated[Literal["json", "csv"], About("CSV has the rows alone.")] = "json",
    limit: Annotated[int, About("The most rows to return.")] = BUDGET.rows,
    **own: Any,
) -> Reply:
    if not 0 <= limit <= BUDGET.rows:
        raise SteplensError(f"limit must be from 0 to {BUDGET.rows:,}; the command line has none")
    # A page keeps the listing fresh by asking for it. A program need not.
    library.runs()
    name = own.pop("name")
    if OPERATIONS[name].opens_paths:
        answer = answer_across(library, name, rank, steps, **own)
    else:
        answer = Answers.of(library, run).get(name, rank, steps, **own)
    rows = list(islice(answer.rows(), limit + 1))
    if len(rows) > limit:
        cut = Note("rows_cut", f"only the first {limit:,} rows are here; narrow the request")
        answer = replace(answer, notes=(cut, *answer.notes))
    if format == "csv":
        return Reply(b"".join(csv_pieces(answer.columns, rows[:limit])), "text/csv")
    return Reply(b"".join(json_pieces(answer.rows_key, rows[:limit], answer.extra, answer.notes)))


def _of_operation(name: str, operation: Operation) -> Endpoint:
    own = [Parameter.of(each) for each in operation.parameters if not declared(each)[1].is_local]
    shared, reply = parameters_of(_analysis), partial(_analysis, name=name)
    if operation.opens_paths:
        # Positions mean nothing in a query, so each list of runs must be named.
        own = [
            replace(p, default=Parameter.REQUIRED) if p.names_runs else p
            for p in own
            if p.name != "paths"
        ]
        shared, reply = shared[1:], partial(reply, run=None)
    return Endpoint(name, operation.function.__doc__ or "", [*shared, *own], reply)


def _runs(library: Library) -> dict[str, Any]:
    """The runs under the log folder, and how far each has been read."""
    rows = []
    for run in library.runs().values():
        reading = library.readings.get(run)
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
        "folder": encodable(library.root.resolve().name),
        "rows": rows,
        "notes": [],
    }


def _watch(library: Library, run: RunName) -> dict[str, Any]:
    """A monitored job as it is now."""
    answer = watch(Progress(), library.monitored(run))
    return {"rows": list(answer.rows()), **answer.extra, "notes": answer.notes}


def public_endpoints() -> Iterator[Endpoint]:
    yield Endpoint.of("runs", _runs, is_public=True)
    yield Endpoint.of("watch", _watch, is_public=True)
    yield from (_of_operation(name, each) for name, each in OPERATIONS.items() if each.has_route)


def openapi(endpoints: list[Endpoint]) -> dict[str, Any]:
    result = {
        "type": "object",
        "properties": {"version": {"type": "integer"}},
        "required": ["version"],
    }
    refusal = {"description": "The cause.", "content": {"application/json": {"schema": _ERROR}}}

    def responses(endpoint: Endpoint) -> dict[str, Any]:
        content: dict[str, Any] = {"application/json": {"schema": result}}
        if any(parameter.name == "format" for parameter in endpoint.parameters):
            content["text/csv"] = {}
        about = "What a command of this name prints with --json or --csv."
        return {"200": {"description": about, "content": content}, "4XX": refusal}

    paths = {
        f"/{each.path}": {
            "get": {
                "operationId": each.path.replace("/", "_"),
                "summary": each.about,
                "parameters": [parameter.described() for parameter in each.parameters],
                "responses": responses(each),
            }
        }
        for each in endpoints
    }
    info = {"title": "steplens", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "servers": [{"url": "."}], "paths": paths}
