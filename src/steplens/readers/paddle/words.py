"""Paddle's arguments, in the words of a Kineto trace. Its categories are in `vocabulary`."""

import re
from collections.abc import Mapping
from typing import Any

RESERVING = "[reserved memory]"
_PLACE = re.compile(r"Place\((\w+?)(?::(\d+))?\)")
_DTYPES = {"FP16": "half", "BF16": "bfloat16", "FP32": "float", "FP64": "double"}
_STACK_LINE = re.compile(r'File "([^"]*)", line (\d+), in (\S+)')


def translated(args: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in args.items() if value not in ({}, "")}
    if place := _PLACE.fullmatch(str(args.get("place"))):
        device = place[2] if place[1] == "gpu" else ":".join(filter(None, place.groups()))
        found |= {"Device Type": int(device != "cpu"), "Device Id": device}
    if shapes := _flat(args.get("input_shapes")):
        found["Input Dims"] = shapes
    if dtypes := _flat(args.get("input_dtypes")):
        found["Input type"] = [_DTYPES.get(str(each), str(each).lower()) for each in dtypes]
    if frames := _STACK_LINE.findall(str(args.get("callstack"))):
        found["Call stack"] = ";".join("{}({}): {}".format(*frame) for frame in reversed(frames))
    if (occupancy := args.get("theoretical achieved occupancy %")) is not None:
        found["est. achieved occupancy %"] = occupancy
    return found


def _flat(by_argument: object) -> list[Any]:
    lists = by_argument.values() if isinstance(by_argument, dict) else ()
    return [item for items in lists if isinstance(items, list) for item in items]
