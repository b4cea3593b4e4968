"""Times and sizes, to and from text."""

import re
from collections.abc import Callable
from decimal import Decimal

from steplens.core.errors import SteplensError

US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

TIME_UNITS = {"ns": 1, "us": US, "µs": US, "ms": MS, "s": SECOND}
BYTE_UNITS = {"B": 1} | {
    f"{prefix}{binary}B": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kMGT", 1)
    for binary in ("", "i")
}
SIZE_SPELLINGS = {
    spelling: size
    for unit, size in BYTE_UNITS.items()
    for spelling in (unit.lower(), unit.lower().removesuffix("b"))
    if spelling
}
"""The units that a user may type, in lower case: `mb`, `m`, `mib` and `mi`."""
_TIME = r"\s*(\d{1,15}(?:\.\d+)?)\s*(?!\s)(ns|us|µs|ms|s)?\s*"
_TIME_RANGE = f"{_TIME}(?:-|–|:|\\.\\.){_TIME}"


def format_time(ns: float) -> str:
    return _format_scaled(ns, [("s", SECOND), ("ms", MS), ("µs", US)], "ns")


def format_bytes(size: float) -> str:
    return _format_scaled(size, [("GB", 10**9), ("MB", 10**6), ("kB", 10**3)], "B")


def format_change(change: float, formatted: Callable[[float], str] = format_time) -> str:
    return f"+{formatted(change)}" if change > 0 else formatted(change)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_scaled(value: float, units: list[tuple[str, int]], smallest: str) -> str:
    for unit, size in units:
        scaled = value / size
        if abs(scaled) >= 0.9995:
            digits = 0 if abs(scaled) >= 99.95 else 1 if abs(scaled) >= 9.995 else 2
            return f"{scaled:,.{digits}f} {unit}"
    return f"{value:.0f} {smallest}" if value else "0"


def format_share(share: float) -> str:
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def parse_bytes(size: int | str, error: type[SteplensError] = SteplensError) -> int:
    """Parses `256MB`, `2GiB`, `5g` or a plain number into bytes."""
    if isinstance(size, int):
        return size
    number = r"(?:[0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
    found = re.fullmatch(rf"\s*({number})\s*(?!\s)([a-z]*)\s*", str(size).lower())
    if not found or (found[2] or "b") not in SIZE_SPELLINGS:
        raise error(f"{size!r} is no size; write it as 256MB or 2GiB")
    return int(Decimal(found[1]) * SIZE_SPELLINGS[found[2] or "b"])


def parse_time_range(text: str) -> tuple[int, int]:
    """Parses `10ms-20ms` or `10-20ms` into a start and an end in nanoseconds."""
    match = re.fullmatch(_TIME_RANGE, text)
    if match and match[4]:
        start = round(Decimal(match[1]) * TIME_UNITS[match[2] or match[4]])
        end = round(Decimal(match[3]) * TIME_UNITS[match[4]])
        if start < end < 2**62:
            return start, end
    raise SteplensError(f"{text!r} is no time range; write it as 10ms-20ms (ns, us, ms or s)")


def format_rate(value: float) -> str:
    """A rate without its unit, with at least three digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
