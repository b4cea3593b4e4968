"""An event's arguments, which are stored as JSON text."""

from typing import Any

import msgspec

# What a memory snapshot says of the allocator's state.
POOLED_FREE, DEVICE_FREE, EXPANDABLE = "Free In Pools", "Device Free", "Expandable Segments"


def decode_args(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        return {}  # a number too large for a float


def input_shapes(args: dict[str, Any]) -> object:
    return args.get("Input Dims", args.get("Input dims"))
