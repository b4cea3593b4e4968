"""Reads the arguments that have a column of their own, once per distinct set."""

from collections.abc import Sequence
from typing import Any

import msgspec

from steplens.readers.chrome.header import whole_number
from steplens.store.columns import Text
from steplens.store.schema import Args

# Kineto rounds occupancy to a whole percentage of at most 64 warps per SM.
_WARPS_FOR_ONE_PERCENT = 0.64


def decode_args(text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        return {}  # a number too large for a float


def input_shapes(args: dict[str, Any]) -> object:
    return args.get("Input Dims", args.get("Input dims"))


def args_table(texts: Sequence[str]) -> Args:
    return Args.of([_row(text) for text in texts])


def _row(text: str) -> dict[str, Any]:
    args = decode_args(text)
    stack = args.get("Call stack")
    frames = stack.split(";")[::-1] if isinstance(stack, str) else []
    return {
        "json": text,
        "shapes": _list(input_shapes(args)),
        "dtypes": _list(args.get("Input type")),
        "stack": ";".join(filter(None, frames)) or None,
        "bytes": whole_number(args.get("bytes")),
        "grid": _list(args.get("grid")),
        "block": _list(args.get("block")),
        "occupancy": _occupancy(args),
    }


def _list(value: object) -> str | None:
    return msgspec.json.encode(value).decode() if isinstance(value, list) and value else None


def _occupancy(args: dict[str, Any]) -> float | None:
    percent, warps = args.get("est. achieved occupancy %"), args.get("warps per SM")
    if not isinstance(percent, int | float) or not 0 <= percent <= 100:
        return None
    # Kineto also writes 0 when its calculator fails, as for kernels that opt in to more shared
    # memory. A true 0 has almost no warps.
    failed = percent == 0 and isinstance(warps, int | float) and warps >= _WARPS_FOR_ONE_PERCENT
    return None if failed else percent / 100


def text_of(args: Text, key: str) -> Text:
    """One integer or text argument of each row."""
    found = {code: decode_args(args.values[code]).get(key) for code in args.used().tolist()}
    values = (found.get(code) for code in range(len(args.values)))
    return Text.of(str(v) if isinstance(v, int | str) else None for v in values).take(args.codes)
