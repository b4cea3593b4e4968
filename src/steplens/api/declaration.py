"""What an operation is. Importing this, or the operations, loads no heavy library."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from steplens.core.notes import Note, Notes
from steplens.core.progress import Progress

if TYPE_CHECKING:
    from rich.console import RenderableType

    from steplens.store.dataset import Dataset


@dataclass(frozen=True)
class About:
    """Describes a parameter of an operation, inside `Annotated`."""

    help: str
    positional: bool = False
    short: str | None = None


@dataclass(frozen=True)
class Request:
    """What every operation starts from: the run, narrowed as asked."""

    dataset: "Dataset"
    progress: Progress

    @classmethod
    def open(
        cls, path: Path, rank: str | None, steps: str | None, rules: Path | None, progress: Progress
    ) -> "Request":
        from steplens.core.numbers import NumberSet
        from steplens.readers.rules import Rules
        from steplens.run.loading import load

        # A typo should not wait for a long parse.
        NumberSet.of(rank), NumberSet.of(steps)
        return cls(
            load(path.expanduser(), Rules.load(rules), progress).select(rank, steps), progress
        )

    def notes(self, more: Iterable[Note] = ()) -> tuple[Note, ...]:
        return Notes([*more, *self.dataset.notes().templates()]).worded()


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


@dataclass(frozen=True)
class Operation:
    """The function's name, docstring and parameters after the request are the interface."""

    function: Callable[..., Answer]
    default_top: int | None
    """Rows that a terminal shows; None if the view is not a table."""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]


OPERATIONS: dict[str, Operation] = {}

_Function = TypeVar("_Function", bound=Callable[..., Answer])


def operation(default_top: int | None = None) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS[function.__name__] = Operation(function, default_top)
        return function

    return register
