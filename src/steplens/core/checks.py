"""Checks on what users pass."""

from collections.abc import Collection
from numbers import Integral
from types import UnionType

from steplens.core.errors import SteplensError

_LARGEST = 2**40


def check_counts(least: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | Integral) or not least <= int(count) <= _LARGEST:
            raise SteplensError(f"{name} is {count!r}; give a whole number from {least} to 2^40")


def check_type(name: str, value: object, wanted: type | UnionType, advice: str) -> None:
    if not isinstance(value, wanted):
        raise SteplensError(f"{name} is a {type(value).__name__}; {advice}")


def check_choice(name: str, choice: object, choices: Collection[object]) -> None:
    if choice not in choices:
        raise SteplensError(f"{name} is {choice!r}; use one of {', '.join(map(str, choices))}")
