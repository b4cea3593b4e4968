"""Makes a tool of each operation that only reads. Its schema follows from the declaration."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Annotated, Any

from steplens.api.operation import (
    STEP_MARKER_HELP,
    Operation,
    Option,
    Parameter,
    QueryLimits,
    RankList,
    RunContext,
    RunOpener,
    StepList,
    declared_in,
    parameters_of,
    parse_arguments,
)
from steplens.api.registry import API_OPERATIONS
from steplens.core.errors import SteplensError
from steplens.core.notes import format_list
from steplens.core.progress import Progress
from steplens.core.units import plural
from steplens.devices.hardware import catalogue_hardware
from steplens.fs.url import Location
from steplens.mcp.answers import MAX_ROWS, Answer
from steplens.mcp.folders import Folders
from steplens.views.blocks import Paragraph
from steplens.views.result import Result

# An operation on runs is a tool if it has a route. Any other must be listed here as only reading.
_READ_ONLY = (
    "plan",
    "watch",
    "relayout",
    "checkpoint list",
    "checkpoint verify",
    "checkpoint diff",
)
# These would write, leave the folders, or need a terminal.
_WITHHELD = ("capture", "follow_links", "scheduler", "once")
# How to tell the parameters that are declared as text, but name a file.
_PATH_METAVARS = ("PATH", "FILE", "DIR")
_CHECKPOINTS = ("path", "first", "second")
_HARDWARE = {"plan": ("on",), "predict": ("on", "source"), "roofline": ("device",)}
_PATTERNS = ("select", "drop", "rename", "allow_nonfinite")
_LIMITS = QueryLimits(rows=MAX_ROWS, seconds=20)
_MAX_KEPT_ANSWERS = 8


def _narrowing(
    _: object,
    run: Annotated[str, Option("A name from `runs`, or a path. Default: the newest run.")] = ".",
    rank: RankList = None,
    steps: StepList = None,
    step_marker: Annotated[str | None, Option(STEP_MARKER_HELP)] = None,
) -> None:
    """Declares what each tool on runs takes."""


def _paging(
    _: object,
    limit: Annotated[int, Option("The most rows to return.")] = 10,
    offset: Annotated[int, Option("The first row, from `more`.")] = 0,
    field: Annotated[str | None, Option("The list to page, from `more`.")] = None,
) -> None:
    """Declares what every tool takes."""


_NARROWING = parameters_of(_narrowing, "route")
_PAGING = parameters_of(_paging, "route")


@dataclass(frozen=True)
class RunRow:
    name: str
    files: int
    bytes: int
    modified_ns: int | None
    monitored: bool


def runs(folders: Folders) -> Result:
    """The runs that the other tools can read, the newest first."""
    rows = [
        RunRow(
            name,
            len(run.files),
            sum(file.size for file in run.files),
            max((file.modified_ns for file in run.files), default=None),
            run.is_monitored,
        )
        for name, run in folders.runs()
    ]
    rows.sort(key=lambda row: -(row.modified_ns or 0))
    line = Paragraph(f"{plural(len(rows), 'run')} under {format_list(folders.roots)}.")
    return Result.of_records(RunRow, rows, lambda _: [line])


@dataclass(frozen=True)
class Tool:
    operation: Operation

    @property
    def name(self) -> str:
        return self.operation.name.replace(" ", "_").replace("-", "_")

    @property
    def own_parameters(self) -> list[Parameter]:
        return [
            # A tool has no positional paths, and no working folder in which to look for a job.
            each._replace(default=inspect.Parameter.empty) if self._is_needed(each) else each
            for each in parameters_of(self.operation.function, "route")
            if each.name not in _WITHHELD
        ]

    def _is_needed(self, parameter: Parameter) -> bool:
        return parameter.names_runs or (parameter.type is Path and parameter.option.positional)

    @property
    def parameters(self) -> list[Parameter]:
        narrowing = {RunContext: _NARROWING, RunOpener: _NARROWING[1:]}
        return [*self.own_parameters, *narrowing.get(self.operation.takes, ()), *_PAGING]

    @property
    def schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {
                each.name: each.json_schema | {"description": each.option.help}
                for each in self.parameters
            },
            "required": [each.name for each in self.parameters if each.is_required],
            "additionalProperties": False,
        }


def _declared_tools() -> Iterator[Tool]:
    yield Tool(Operation(runs, "runs", runs.__doc__ or ""))
    modules = ("steplens.cluster.commands", "steplens.monitor.commands", "steplens.api.tensors")
    for name, each in (API_OPERATIONS | declared_in(*modules)).items():
        if name in _READ_ONLY or (each.route and each.takes is not Progress):
            yield Tool(each)


TOOLS = {tool.name: tool for tool in _declared_tools()}


class Toolbox:
    """Calls the tools on what lies under the folders. Several threads may call at a time."""

    def __init__(self, folders: Folders, rules: Path | None, step_marker: str | None) -> None:
        self._folders = folders
        self._rules = rules
        self._step_marker = step_marker
        self._lock = Lock()
        self._answers: OrderedDict[str, Answer] = OrderedDict()

    def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A first page is computed from the files as they are now, and the rest continue it."""
        if name not in TOOLS:
            raise SteplensError(f"there is no tool {name[:40]!r}; there are {', '.join(TOOLS)}")
        values = parse_arguments(TOOLS[name].parameters, arguments)
        paging = {each.name: values.pop(each.name) for each in _PAGING}
        key = repr((name, values))
        answer = self._answers.get(key) if paging["offset"] or paging["field"] else None
        answer = answer or Answer.of(self._run(TOOLS[name], values))
        with self._lock:
            self._answers[key] = answer
            self._answers.move_to_end(key)
            if len(self._answers) > _MAX_KEPT_ANSWERS:
                self._answers.popitem(last=False)
        return answer.page(**paging)

    def _run(self, tool: Tool, values: Mapping[str, Any]) -> Result:
        operation = tool.operation
        arguments = {
            each.name: self._confine(operation, each, values[each.name])
            for each in tool.own_parameters
        }
        if operation.takes is Folders:
            return operation.run(self._folders)
        if operation.takes is Progress:
            return operation.run(Progress(), **arguments)
        marker = values["step_marker"] or self._step_marker
        # One run need not have all the kernels that the rules for a whole folder name.
        opener = _LenientOpener(
            values["rank"], values["steps"], self._rules, Progress(), None, marker
        )
        if operation.takes is RunOpener:
            return operation.run(opener, **arguments)
        dataset = opener.open(self._folders.run_path(values["run"]))
        # Limits forbid all spec files, but those that these operations name were just checked.
        limits = None if operation.name in _HARDWARE else _LIMITS
        return operation.run(RunContext(dataset, Progress(), limits), **arguments)

    def _confine(self, operation: Operation, parameter: Parameter, value: Any) -> Any:
        """Replaces an argument that names a file with its checked path."""
        if value is None:
            return None
        if parameter.names_runs:
            return list(map(self._folders.run_path, value))
        if parameter.type in (Path, Location):
            return self._folders.path(str(value))
        if parameter.name in _HARDWARE.get(operation.name, ()):
            return self._hardware(value)
        if operation.name.startswith("checkpoint") and parameter.name in _CHECKPOINTS:
            return str(self._folders.checkpoint_path(value))
        if parameter.option.metavar in _PATH_METAVARS:
            paths = [str(self._folders.path(each)) for each in _as_list(value)]
            return paths if isinstance(value, list) else paths[0]
        # Should one that names a file be missed above, it still takes no path.
        is_checked = operation.takes is Progress and parameter.name not in _PATTERNS
        if is_checked and any(os.sep in str(each) for each in _as_list(value)):
            raise SteplensError(f"{parameter.name} takes no path: {parameter.option.help}")
        return value

    def _hardware(self, text: str) -> str:
        """A name in the catalogue, or else a spec file under the folders."""
        if not text.lower().endswith(".toml") and os.sep not in text:
            catalogue_hardware(text)
            # A file of that name in the working folder would be read in its place.
            if not os.path.lexists(text):
                return text
        return str(self._folders.path(text))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class _LenientOpener(RunOpener):
    def require_rules_used(self) -> None:
        pass
