"""Reads a pickle as data. Nothing that it names is imported or called, but for plain containers."""

import gc
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

from steplens.core.errors import LimitError, SteplensError
from steplens.core.opcodes import DAMAGED, TANGLED, pickle_length

_DAMAGED = "it is a pickle that is cut short or damaged; copy it again"
_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    **{(module, t.__name__): t for module in ("builtins", "__builtin__") for t in (set, frozenset)},
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise SteplensError(
                f"it is a pickle that would call {module[:80]}.{name[:80]}, so it was refused and "
                "nothing was run; pass a file as PyTorch wrote it"
            )
        return _ALLOWED[module, name]


class Foreign:
    """Stands in for whatever a pickle names, and only records what would have been done to it."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None
    members: list[Any]
    """What was appended, and the pairs that were assigned."""

    def __new__(cls, *args: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.args = args
        made.members = []
        return made

    def __call__(self, *_: Any) -> Self:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.members.append((key, value))

    def append(self, member: Any) -> None:
        self.members.append(member)


class Reference(Foreign):
    """Points to data outside the pickle, as a tensor does to its storage."""

    name = "a reference"


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        module = "builtins" if module == "__builtin__" else module
        # A class of its own for each mention, because a pickle can alter what it names.
        return type("Foreign", (Foreign,), {"name": f"{module[:80]}.{name[:80]}"})

    def persistent_load(self, pid: Any) -> Any:
        # Before PyTorch 1.6, a module's class came with its source code.
        if isinstance(pid, tuple) and len(pid) == 4 and pid[0] == "module":
            return pid[1]
        return Reference(pid)


def load_inert(data: bytes) -> tuple[Any, int]:
    """The first pickle in `data`, with a `Foreign` for each class and call, and its length."""
    length = _checked_length(data)
    return _loaded(_Inert(io.BytesIO(data))), length


def load_data(data: bytes) -> object:
    _checked_length(data)
    return _loaded(_DataOnly(io.BytesIO(data)))


def _checked_length(data: bytes) -> int:
    if (length := pickle_length(data)) == TANGLED:
        raise LimitError("it is a pickle whose tuples are nested or shared beyond reason")
    if length == DAMAGED:
        raise SteplensError(_DAMAGED)
    return length


def _loaded(unpickler: pickle.Unpickler) -> Any:
    try:
        with uncollected():
            return unpickler.load()
    except SteplensError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        raise SteplensError(_DAMAGED) from None


@contextmanager
def uncollected() -> Iterator[None]:
    """While many objects are made. The collector would walk them all again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
