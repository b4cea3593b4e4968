"""What Paddle says of a whole recording window: its number, and how busy the processors were.

They are kept as arguments of the longest event, so that they survive an export. As metadata they
would count as settings, and two runs would always differ in them.
"""

import math
from dataclasses import replace
from typing import Any

import msgspec

from steplens.core.numbers import whole_number
from steplens.readers.scan.raw import RawTrace
from steplens.store.args import decode_args
from steplens.store.columns import Text
from steplens.store.schema import Args

SPAN = "profiler span"
PROCESS_LOAD, SYSTEM_LOAD = "Process Cpu Utilization", "System Cpu Utilization"


def with_window(raw: RawTrace, span: object, extra_info: object) -> RawTrace:
    if not len(rows := raw.rows_with("X")):
        return raw
    stated = extra_info if isinstance(extra_info, dict) else {}
    facts = {key: _fraction(stated.get(key)) for key in (PROCESS_LOAD, SYSTEM_LOAD)}
    row = rows[raw.duration[rows].argmax()]
    args = decode_args(raw.args[row]) | {SPAN: whole_number(span)} | facts
    codes = raw.args.codes.copy()
    codes[row] = len(raw.args.values)
    return replace(raw, args=Text(codes, [*raw.args.values, msgspec.json.encode(args).decode()]))


def window_of(args: Args) -> dict[str, Any]:
    """The arguments that hold `SPAN`, `PROCESS_LOAD` and `SYSTEM_LOAD`, each perhaps null."""
    return decode_args(next((text for text in args.json.values if f'"{SPAN}"' in text), None))


def _fraction(value: Any) -> float | None:
    try:
        return fraction if math.isfinite(fraction := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
