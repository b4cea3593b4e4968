"""How an operation is declared. Importing this, or any declaration, loads no heavy library.

An operation is a decorated function that returns a `Result`. Its name, docstring and annotated
parameters are its interface: its command, JSON, CSV, HTTP route, MCP tool and `Run` method follow.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.progress import Progress
from steplens.core.records import dataclass
from steplens.fs.url import Location
from steplens.views.result import Result

if TYPE_CHECKING:
    from steplens.store.dataset import Dataset

SCHEDULER_HELP = "Do the work on this Dask cluster, as tcp://HOST:8786. Default: on this machine."
STEP_MARKER_HELP = (
    "Take each range, op, function or kernel with this in its name as the mark of a step."
)
_JSON_TYPES: dict[object, str] = {int: "integer", float: "number", bool: "boolean"}


class Option(NamedTuple):
    """Describes a parameter of an operation, inside `Annotated`."""

    help: str
    positional: bool = False
    short: str | None = None
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    """The values that the command and the route take, if Python takes more."""
    omit: tuple[Literal["command", "route", "method"], ...] = ()
    """The interfaces that do not have this parameter. A tool has the route's."""


RankList = Annotated[str | None, Option("Only these ranks, as 3 or 0,4-7.")]
StepList = Annotated[str | None, Option("Only these steps, as 3 or 0,4-7.")]


class Parameter(NamedTuple):
    """A declared parameter, as a command or a route takes it."""

    name: str
    type: Any
    """The first member of the annotation, if that is a union."""
    default: Any
    option: Option

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def choices(self) -> tuple[str, ...]:
        is_literal = get_origin(self.type) is Literal
        return self.option.choices or (get_args(self.type) if is_literal else ())

    @property
    def names_runs(self) -> bool:
        """Where a command takes a list of paths, a route or a tool takes names of runs."""
        return bool(self.type == list[Location])

    @property
    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": _JSON_TYPES.get(self.type, "string")}
        if get_origin(self.type) is list:
            schema = {"type": "array", "items": {"type": "string"}}
        elif self.choices:
            schema["enum"] = list(self.choices)
        if not self.is_required and self.default is not None:
            schema["default"] = self.default
        return schema

    def from_json(self, value: Any) -> Any:
        """Checks a value that arrived as JSON. Null stands for the default."""
        import msgspec

        if value is None:
            if self.is_required:
                raise SteplensError(f"{self.name} is missing: {self.option.help}")
            return self.default
        kind = self.json_schema["type"]
        # A rank is often given as a number, and a list of one as its item.
        value = str(value) if kind == "string" and type(value) is int else value
        value = [value] if kind == "array" and isinstance(value, str) else value
        with suppress(msgspec.ValidationError):
            type_ = {"array": list[str], "string": str}.get(kind, self.type)
            parsed = msgspec.convert(value, type_, strict=False)
            is_finite = not isinstance(parsed, float) or math.isfinite(parsed)
            if is_finite and (not self.choices or parsed in self.choices):
                return parsed
        expected = " or ".join(self.choices) or f"a value of type {kind}"
        raise SteplensError(f"{self.name} cannot be {value!r:.40}; pass {expected}")


def parse_arguments(parameters: Sequence[Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the members of a JSON object against the parameters, and fills in the defaults."""
    names = [each.name for each in parameters]
    if unknown := sorted(given.keys() - set(names)):
        raise SteplensError(f"there is no argument {unknown[0][:40]!r}; pass {', '.join(names)}")
    return {each.name: each.from_json(given.get(each.name)) for each in parameters}


def parameters_of(function: Callable[..., object], interface: str) -> list[Parameter]:
    """The annotated parameters that one interface has. The first is what the function works on."""
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[1:]:
        if each.kind != each.VAR_KEYWORD:
            type_, option = get_args(each.annotation)
            type_ = get_args(type_)[0] if type(None) in get_args(type_) else type_
            parameters.append(Parameter(each.name, type_, each.default, option))
    return [each for each in parameters if interface not in each.option.omit]


class QueryLimits(NamedTuple):
    """The limits of a request from the network, which may name no file either."""

    rows: int
    seconds: float


class RunContext(NamedTuple):
    """The first parameter of an operation on one run."""

    dataset: "Dataset"
    """The run, already narrowed to the ranks and steps that the user chose."""
    progress: Progress
    limits: QueryLimits | None = None

    def with_run_notes(self, result: Result) -> Result:
        """Adds the run's notes to the result's own, and fills in their counts."""
        notes = Notes([*result.notes, *self.dataset.notes().templates()])
        return replace(result, notes=notes.formatted())


@dataclass(frozen=True)
class RunOpener:
    """The first parameter of an operation on several runs. It opens each, narrowed as asked."""

    rank: str | None
    steps: str | None
    rules: Path | None
    progress: Progress
    scheduler: str | None = None
    step_marker: str | None = None
    opened: dict[Location, "Dataset"] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    """The runs opened so far, before they were narrowed."""

    def open(self, path: Location) -> "Dataset":
        from steplens.core.numbers import NumberSet
        from steplens.core.workers.scheduler import connect
        from steplens.ingest.loading import load
        from steplens.readers.rules import TraceRules

        # These are parsed now so that a typo does not wait for a long read.
        NumberSet.of(self.rank), NumberSet.of(self.steps)
        rules = TraceRules.load(self.rules, self.step_marker)
        dataset = load(path, rules, self.progress, self.rank, connect(self.scheduler))
        self.opened[path] = dataset
        return dataset.select(self.rank, self.steps)

    def require_rules_used(self) -> None:
        """Raises unless each of `--rules` matches a kernel in one of the runs opened so far."""
        from steplens.ingest.assemble import require_rules_used
        from steplens.readers.rules import TraceRules

        if self.rules and self.opened:
            require_rules_used(list(self.opened.values()), TraceRules.load(self.rules))


class Operation(NamedTuple):
    """A declared function, with the settings that its decorator was given."""

    function: Callable[..., Result]
    name: str
    """A name of two words is a command inside a group."""
    help: str
    default_top: int | None = None
    """The rows that a terminal shows. With None there is no `--top`, unless `top_help` is set."""
    top_help: str | None = None
    command: bool = True
    route: bool = True
    markdown: bool = False
    is_analysis: bool = False

    @property
    def takes(self) -> type:
        """`RunContext`, `RunOpener`, or `Progress` for an operation that reads no trace."""
        first: type = next(iter(inspect.signature(self.function).parameters.values())).annotation
        return first

    @property
    def parameters(self) -> list[Parameter]:
        return parameters_of(self.function, "command")

    def run(self, first: Any, /, **arguments: object) -> Result:
        result = self.function(first, **arguments)
        return RunContext.with_run_notes(first, result) if self.is_analysis else result


_Function = TypeVar("_Function", bound=Callable[..., Result])
_DECLARED: defaultdict[str, dict[str, Operation]] = defaultdict(dict)


def operation(
    name: str | None = None, *, help: str | None = None, **settings: Any
) -> Callable[[_Function], _Function]:
    """Declares an operation. The `settings` are fields of `Operation`.

    `name` defaults to the function's, with hyphens, and `help` to its docstring. An operation that
    reads traces also gets a route, unless it sets `route=False`, as one that writes must.
    """

    def declare(function: _Function) -> _Function:
        about = help or function.__doc__ or ""
        command = name or function.__name__.replace("_", "-")
        declared = Operation(function, command, about, **settings)
        _DECLARED[function.__module__][declared.name] = declared
        return function

    return declare


def analysis(**settings: Any) -> Callable[[_Function], _Function]:
    """Declares an operation on one run that is also a method of `Run`.

    The function takes a `RunContext`, and returns a `Result` with only its own notes; the run's
    are added to them. Its docstring is the method's.
    """
    return operation(is_analysis=True, **settings)


def declared_in(*modules: str) -> dict[str, Operation]:
    """Imports the modules, and returns the operations that they declare, in order."""
    for module in modules:
        import_module(module)
    return {name: each for module in modules for name, each in _DECLARED[module].items()}
