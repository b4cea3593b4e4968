"""Converts the arguments of Paddle's events and of its recording window."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from steplens.core.arrays import Ints
from steplens.core.numbers import whole_number
from steplens.readers.builder.arguments import Arg, memory_device_args
from steplens.readers.rows import EventRows
from steplens.store.columns import Text
from steplens.store.schema import Args, decode_args

RESERVED_MEMORY_NAME = "[reserved memory]"
_PLACE = re.compile(r"Place\((\w+?)(?::(\d+))?\)")
_DTYPES = {"FP16": "half", "BF16": "bfloat16", "FP32": "float", "FP64": "double"}
_STACK_LINE = re.compile(r'File "([^"]*)", line (\d+), in (\S+)')
SPAN = "profiler span"
PROCESS_LOAD = "Process Cpu Utilization"
SYSTEM_LOAD = "System Cpu Utilization"


def convert_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps Paddle's non-empty arguments, and adds the `Arg` equivalents of those that have one."""
    converted = {key: value for key, value in args.items() if value not in ({}, "")}
    if place := _PLACE.fullmatch(str(args.get("place"))):
        device = place[2] if place[1] == "gpu" else ":".join(filter(None, place.groups()))
        converted |= memory_device_args(device, is_host=device == "cpu")
    if shapes := _flatten(args.get("input_shapes")):
        converted[Arg.SHAPES] = shapes
    if dtypes := _flatten(args.get("input_dtypes")):
        converted[Arg.DTYPES] = [_DTYPES.get(str(each), str(each).lower()) for each in dtypes]
    if frames := _STACK_LINE.findall(str(args.get("callstack"))):
        converted[Arg.STACK] = ";".join("{}({}): {}".format(*frame) for frame in reversed(frames))
    if (occupancy := args.get("theoretical achieved occupancy %")) is not None:
        converted[Arg.OCCUPANCY_PERCENT] = occupancy
    return converted


def _flatten(by_argument: object) -> list[Any]:
    lists = by_argument.values() if isinstance(by_argument, dict) else ()
    return [item for items in lists if isinstance(items, list) for item in items]


def add_window_args(raw: EventRows[Any], rows: Ints, span: object, extra_info: object) -> None:
    """Stores the window's number and CPU loads as arguments of the longest of `rows`.

    There they survive an export. As metadata they would count as settings, in which two runs would
    always differ.
    """
    if not len(rows):
        return
    stated = extra_info if isinstance(extra_info, dict) else {}
    facts = {key: _fraction(stated.get(key)) for key in (PROCESS_LOAD, SYSTEM_LOAD)}
    row = rows[raw.duration[rows].argmax()]
    args = decode_args(raw.args[row]) | {SPAN: whole_number(span)} | facts
    raw.args.codes[row] = len(raw.args.values)
    raw.args = Text(raw.args.codes, [*raw.args.values, msgspec.json.encode(args).decode()])


def window_args(args: Args) -> dict[str, Any]:
    """The stored `SPAN`, `PROCESS_LOAD` and `SYSTEM_LOAD`, each of which may be null."""
    return decode_args(next((text for text in args.json.values if f'"{SPAN}"' in text), None))


def _fraction(value: Any) -> float | None:
    try:
        return fraction if math.isfinite(fraction := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
