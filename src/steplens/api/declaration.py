"""What an operation is. Importing this, or the operations, loads no heavy library."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from steplens.core.notes import Note, Notes
from steplens.core.progress import Progress
from steplens.fs.url import Location

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from rich.console import RenderableType

    from steplens.store.dataset import Dataset


SCHEDULER_HELP = "Do the work on this Dask cluster, as tcp://HOST:8786. Default: on this machine."


@dataclass(frozen=True)
class About:
    """Describes a parameter of an operation, inside `Annotated`."""

    help: str
    positional: bool = False
    short: str | None = None
    metavar: str | None = None
    is_local: bool = False
    """It is about writing a file, so a route does not have it."""


def declared(parameter: inspect.Parameter) -> tuple[Any, About]:
    """The parameter's type, without `| None`, and its description."""
    type_, about = get_args(parameter.annotation)
    return get_args(type_)[0] if type(None) in get_args(type_) else type_, about


@dataclass(frozen=True)
class Opener:
    """What an operation on several runs starts from: how to open one, narrowed as asked."""

    rank: str | None
    steps: str | None
    rules: Path | None
    progress: Progress
    scheduler: str | None = field(default=None, kw_only=True)
    step_marker: str | None = field(default=None, kw_only=True)
    _opened: list["Dataset"] = field(default_factory=list, init=False, repr=False, compare=False)

    def open(self, path: Location) -> "Dataset":
        from steplens.core.numbers import NumberSet
        from steplens.core.workers.scheduler import connect
        from steplens.ingest.loading import load
        from steplens.readers.rules import Rules

        # A typo should not wait for a long parse.
        NumberSet.of(self.rank), NumberSet.of(self.steps)
        rules = Rules.load(self.rules, self.step_marker)
        scheduler = connect(self.scheduler)
        dataset = load(path, rules, self.progress, self.rank, scheduler)
        if self.rules:
            self._opened.append(dataset)
        return dataset.select(self.rank, self.steps)

    def require_rules_used(self) -> None:
        """Each of `--rules` must match a kernel in one of the runs that were opened so far."""
        from steplens.ingest.rule_checks import require_rules_used
        from steplens.readers.rules import Rules

        if self._opened:
            require_rules_used(self._opened, Rules.load(self.rules))


@dataclass(frozen=True)
class Budget:
    """What a query from over the network may take. Such a request may name no file either."""

    rows: int
    seconds: float


@dataclass(frozen=True)
class Request:
    """What an operation on one run starts from."""

    dataset: "Dataset"
    progress: Progress
    budget: Budget | None = None

    def notes(self, more: Iterable[Note] = ()) -> tuple[Note, ...]:
        return Notes([*more, *self.dataset.notes().templates()]).worded()


@dataclass(frozen=True)
class Live:
    """How a terminal keeps an answer fresh. Each action has the first letter of its name as key."""

    again: Callable[[], "Answer"]
    actions: Mapping[str, Callable[[], "Answer"]]


@dataclass(frozen=True)
class Answer:
    """A result, ready to be any of JSON, CSV or a view."""

    columns: Sequence[str]
    rows: Callable[[], Iterable[Mapping[str, Any]]]
    view: Callable[[int], "RenderableType"]
    """Takes the most rows to show; 0 means all."""
    notes: tuple[Note, ...]
    rows_key: str = "rows"
    extra: Mapping[str, Any] = field(default_factory=dict)
    markdown: Callable[[int], str] | None = None
    failed: bool = False
    """A gate that the user asked for did not hold."""
    unconfirmed: bool = False
    """No fault is proved, but a gate's estimate is over its limit or something went unchecked."""
    live: Live | None = None
    usual_top: int = 0
    """What the view takes if the command has no `--top`, or it has no default."""

    @classmethod
    def of_records(
        cls,
        record: type["DataclassInstance"],
        records: Sequence[object],
        view: Callable[[int], "RenderableType"],
        notes: tuple[Note, ...],
        **more: Any,
    ) -> Self:
        """A row for each of some dataclasses. Their type names the columns even with no row."""
        columns = [each.name for each in fields(record)]
        return cls(columns, lambda: map(vars, records), view, notes, **more)

    @classmethod
    def of_writing(
        cls,
        output: Path,
        size: int,
        notes: tuple[Note, ...],
        words: Sequence[str] = (),
        facts: Mapping[str, object] | None = None,
    ) -> Self:
        """One line and one row. The `words` tell people what the `facts` tell programs."""
        from rich.text import Text

        from steplens.core.units import format_bytes
        from steplens.views.names import printable

        row = {"output": printable(str(output)), **(facts or {}), "bytes": size}
        line = Text(f"Wrote {row['output']}: {', '.join([*words, format_bytes(size)])}.")
        return cls(list(row), lambda: [row], lambda _: line, notes)


@dataclass(frozen=True)
class Operation:
    """The function's name, docstring and parameters after the request are the interface."""

    function: Callable[..., Answer]
    default_top: int | None
    """Rows that a terminal shows; None if the view is not a table."""
    has_markdown: bool
    has_route: bool
    """False for one that writes files."""

    @property
    def _start(self) -> object:
        return next(iter(inspect.signature(self.function).parameters.values())).annotation

    @property
    def opens_paths(self) -> bool:
        """It takes an `Opener`, and its paths are among its parameters."""
        return self._start is Opener

    @property
    def reads_traces(self) -> bool:
        """If not, it takes a `Progress`, and has no flags that narrow a run."""
        return self._start is not Progress

    def answer(self, opener: Opener, path: Location | None, **arguments: object) -> Answer:
        start = opener if path is None else Request(opener.open(path), opener.progress)
        opener.require_rules_used()
        return self.function(start, **arguments)

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]


OPERATIONS: dict[str, Operation] = {}
TOOLS: dict[str, Operation] = {}
"""The commands that read no trace. A name of two words is a command inside a group."""

_Function = TypeVar("_Function", bound=Callable[..., Answer])


def operation(
    default_top: int | None = None, markdown: bool = False, route: bool = True
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS[function.__name__] = Operation(function, default_top, markdown, route)
        return function

    return register


def tool(name: str, default_top: int | None = None) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TOOLS[name] = Operation(function, default_top, has_markdown=False, has_route=False)
        return function

    return register
