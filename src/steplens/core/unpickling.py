"""Reads a pickle as data. Nothing that it names is imported or called, but for plain containers.

A pickle's opcodes are first checked for what would hurt CPython's unpickler itself. That clears 16
bytes for each unit of a memo index, and hashes a tuple by unchecked recursion: a deep one overflows
the stack, and one that holds the same tuple twice at each level takes for ever. The C extension has
the same check, and the one here is its test oracle.
"""

import gc
import io
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar

from steplens.core.errors import LimitError, SteplensError
from steplens.core.lazy import use_native
from steplens.core.versions import Self

_DAMAGED_MESSAGE = "it is a pickle that is cut short or damaged; copy it again"
_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    **{(module, t.__name__): t for module in ("builtins", "__builtin__") for t in (set, frozenset)},
}

DAMAGED = -1
TANGLED = -2
# A tuple weighs twice what its members do, so one bound holds both its depth and its width.
_MIN_WEIGHT = 1 << 20
_WEIGHT_PER_BYTE = 64
# An opcode's argument has a fixed size, or else one of these flags with a width or a count.
_COUNTED = 0x10
_LINES = 0x20
_TO_MARK = 0xFF

# In the order of `opcodes.c`.
Effect = IntEnum(
    "Effect", "REFUSE NOTHING PUSH TUPLE MARK POP DUP PUT MEMOIZE GET FRAME STOP", start=0
)


class _DataUnpickler(pickle.Unpickler):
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
        stub = super().__new__(cls)
        stub.args = args
        stub.members = []
        return stub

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


def _stand_in(name: str, base: type[Foreign] = Foreign) -> type[Foreign]:
    # A class of its own for each mention, because a pickle can alter what it names.
    return type("Foreign", (base,), {"name": name})


class _Attribute(Foreign):
    """Stands in for `getattr`, by which protocol 2 names a class that is inside another."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        match args:
            case (type() as owner, str(name)) if issubclass(owner, Foreign):
                return _stand_in(f"{str(owner.name)[:160]}.{name[:80]}")
        return super().__new__(cls, *args)


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        module = "builtins" if module == "__builtin__" else module
        base = _Attribute if (module, name) == ("builtins", "getattr") else Foreign
        return _stand_in(f"{module[:80]}.{name[:80]}", base)

    def persistent_load(self, pid: Any) -> Any:
        # Before PyTorch 1.6, a module's class came with its source code.
        if isinstance(pid, tuple) and len(pid) == 4 and pid[0] == "module":
            return pid[1]
        return Reference(pid)


def load_with_stubs(data: bytes) -> tuple[Any, int]:
    """Returns the first pickle in `data`, with a `Foreign` for each object, and its length."""
    return _load(_StubUnpickler, data)


def load_data(data: bytes) -> object:
    """Returns a pickle of plain containers, and refuses one that names any other class."""
    return _load(_DataUnpickler, data)[0]


def _load(unpickler: type[pickle.Unpickler], data: bytes) -> tuple[Any, int]:
    if (length := pickle_length(data)) == TANGLED:
        raise LimitError("it is a pickle whose tuples are nested or shared beyond reason")
    if length == DAMAGED:
        raise SteplensError(_DAMAGED_MESSAGE)
    try:
        with gc_paused():
            return unpickler(io.BytesIO(data)).load(), length
    except SteplensError:
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        raise SteplensError(_DAMAGED_MESSAGE) from None


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk many new objects again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def pickle_length(data: bytes) -> int:
    """Returns the length in bytes of the first pickle in `data`, or `DAMAGED` or `TANGLED`."""
    max_weight = _MIN_WEIGHT + _WEIGHT_PER_BYTE * len(data)
    if not use_native():
        return _walk(data, _opcode_table(), max_weight)
    from steplens.core import _native

    return _native.opcodes(data, _opcode_table(), max_weight)


@cache
def _opcode_table() -> bytes:
    """Returns three bytes per opcode: its argument's size, how much it pops, and its `Effect`."""
    table = bytearray(3 * 256)
    for opcode in pickletools.opcodes:
        at = 3 * ord(opcode.code)
        table[at : at + 3] = _argument_size(opcode), *_action(opcode)
    return bytes(table)


def _argument_size(opcode: pickletools.OpcodeInfo) -> int:
    size = opcode.arg.n if opcode.arg else 0
    return {
        pickletools.UP_TO_NEWLINE: _LINES | 1 + (opcode.name in ("GLOBAL", "INST")),
        pickletools.TAKEN_FROM_ARGUMENT1: _COUNTED | 1,
        pickletools.TAKEN_FROM_ARGUMENT4: _COUNTED | 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: _COUNTED | 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: _COUNTED | 8,
    }.get(size, size)


def _action(opcode: pickletools.OpcodeInfo) -> tuple[int, int]:
    name = opcode.name
    before = opcode.stack_before
    pops = _TO_MARK if pickletools.markobject in before else len(before)
    if name in ("PUT", "GET"):
        return 0, Effect.REFUSE  # Only protocol 0 has them, in which no tensor can be saved.
    if name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"):
        return pops - (pops != _TO_MARK), Effect.NOTHING
    if "TUPLE" in name:
        return pops, Effect.TUPLE
    if (short := name.removeprefix("LONG_").removeprefix("BIN")) in Effect.__members__:
        return 0, Effect[short]
    return pops, Effect.PUSH if opcode.stack_after else Effect.NOTHING


def _walk(data: bytes, table: bytes, max_weight: int) -> int:
    weights: list[int] = []
    marks: list[int] = []
    memo: dict[int, int] = {}
    at = frame_end = 0
    _, nothing, push, tuple_, mark, pop, dup, put, memoize, get, frame, stop = map(int, Effect)
    try:
        while True:
            start = at + 1
            size, pops, effect = table[3 * data[at] : 3 * data[at] + 3]
            at = start + size if size < _COUNTED else _argument_end(data, start, size)
            # The unpickler would drop the rest of the frame, and read on from elsewhere.
            if at > len(data) or start <= frame_end < at:
                return DAMAGED
            held = 0
            if pops:
                first = marks.pop() if pops == _TO_MARK else len(weights) - pops
                if not 0 <= first <= len(weights):
                    return DAMAGED
                held = sum(weights[first:])
                del weights[first:]
            if effect == get:
                weights.append(memo[int.from_bytes(data[start:at], "little")])
            elif effect == push:
                weights.append(1)
            elif effect in (put, memoize):
                index = int.from_bytes(data[start:at], "little") if effect == put else len(memo)
                if index > len(data) + 255:
                    return DAMAGED
                memo[index] = weights[-1]
            elif effect == mark:
                marks.append(len(weights))
            elif effect == tuple_:
                if 2 * held >= max_weight:
                    return TANGLED
                weights.append(2 * held + 1)
            elif effect == pop:
                (marks if marks[-1:] == [len(weights)] else weights).pop()
            elif effect == dup:
                weights.append(weights[-1])
            elif effect == frame and start > frame_end:
                if (frame_end := at + int.from_bytes(data[start:at], "little")) > len(data):
                    return DAMAGED
            elif effect != nothing:
                return at if effect == stop else DAMAGED
    except (LookupError, ValueError):
        return DAMAGED


def _argument_end(data: bytes, at: int, size: int) -> int:
    if size & _COUNTED:
        end = at + size - _COUNTED
        return end + int.from_bytes(data[at:end], "little")
    for _ in range(size - _LINES):
        at = data.index(b"\n", at) + 1
    return at
