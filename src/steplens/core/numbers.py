"""Sets of rank or step numbers, as users write them."""

import operator
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import TypeAlias

from steplens.core.errors import SteplensError
from steplens.core.patterns import lazy_regex
from steplens.core.records import dataclass
from steplens.core.versions import Self

Numbers: TypeAlias = int | str | Iterable[int] | None

_RANGE = lazy_regex(r"\s*(\d{1,18})\s*(?:(-|–)\s*(?!\s)(\d{1,18})?\s*)?")
_WHOLE = lazy_regex(r"([0-9]{1,19})(?:\.0)?")
_OPEN_END = 2**62


@dataclass(frozen=True)
class NumberSet:
    """A set of whole numbers, stored as inclusive ranges."""

    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, numbers: Numbers) -> Self | None:
        """Parses `3`, `[3, 5]` or `"3,5-7,10-"`. None stays None, and means all numbers."""
        if numbers is None:
            return None
        if isinstance(numbers, str):
            return cls(tuple(_parse_range(part, numbers) for part in numbers.split(",")))
        each = numbers if isinstance(numbers, Iterable) else [numbers]
        ranges: list[tuple[int, int]] = []
        for number in sorted(set(map(operator.index, each))):
            first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
            ranges.append((first, number))
        return cls(tuple(ranges))

    def __contains__(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.ranges)

    def __str__(self) -> str:
        return ",".join(
            str(first) if first == last else f"{first}-{'' if last == _OPEN_END else last}"
            for first, last in self.ranges
        )


def format_numbers(numbers: Iterable[int], max_ranges: int = 6, show_total: bool = True) -> str:
    """Formats numbers in a few words: `0-3,8`, `5,13,…,1021`, or `1,4,6-9,… (300 in all)`."""
    ordered = sorted(set(numbers))
    pieces = str(NumberSet.of(ordered)).split(",")
    if len(pieces) <= max_ranges:
        return ",".join(pieces)
    if len({b - a for a, b in pairwise(ordered)}) == 1:
        return f"{ordered[0]},{ordered[1]},…,{ordered[-1]}"
    total = f" ({len(ordered):,} in all)" if show_total else ""
    return f"{','.join(pieces[:max_ranges])},…{total}"


def _parse_range(part: str, whole: str) -> tuple[int, int]:
    if match := _RANGE.fullmatch(part):
        first = int(match[1])
        last = int(match[3]) if match[3] else _OPEN_END if match[2] else first
        if first <= last:
            return first, last
    raise SteplensError(f"{whole!r} is no list of numbers; write it as 3 or 0,2 or 4-7")


def natural_key(text: str) -> list[tuple[int, str]]:
    """Returns a sort key that puts worker2 before worker10."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def whole_number(value: object, below: int = 2**62) -> int | None:
    """Returns a count or id, which may have been saved as "7" or 7.0, or None if it is neither."""
    if isinstance(value, str | float) and (match := _WHOLE.fullmatch(str(value))):
        value = int(match[1])
    return value if type(value) is int and 0 <= value < below else None
