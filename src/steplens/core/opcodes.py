"""Walks a pickle before it is loaded, for what would hurt CPython's unpickler itself.

That clears 16 bytes for each unit of a memo index, and hashes a tuple by unchecked recursion: a
deep one overflows the stack, and one that holds the same tuple twice at each level takes for
ever. There is a native walk, and this one as its oracle.
"""

import pickletools
from enum import IntEnum
from functools import cache

from steplens.core.extension import use_native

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


def pickle_length(data: bytes) -> int:
    """That of the first pickle in `data`, or `DAMAGED` or `TANGLED`."""
    heaviest = _MIN_WEIGHT + _WEIGHT_PER_BYTE * len(data)
    if not use_native():
        return _walk(data, _table(), heaviest)
    from steplens.core import _native

    return _native.opcodes(data, _table(), heaviest)


@cache
def _table() -> bytes:
    """For each byte: its argument, how much it pops, and what else it does."""
    table = bytearray(3 * 256)
    for opcode in pickletools.opcodes:
        at = 3 * ord(opcode.code)
        table[at : at + 3] = _argument(opcode), *_action(opcode)
    return bytes(table)


def _argument(opcode: pickletools.OpcodeInfo) -> int:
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


def _walk(data: bytes, table: bytes, heaviest: int) -> int:
    weights: list[int] = []
    marks: list[int] = []
    memo: dict[int, int] = {}
    at = frame_end = 0
    _, nothing, push, tuple_, mark, pop, dup, put, memoize, get, frame, stop = map(int, Effect)
    try:
        while True:
            start = at + 1
            (size, pops, effect) = table[3 * data[at] : 3 * data[at] + 3]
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
                if 2 * held >= heaviest:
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
