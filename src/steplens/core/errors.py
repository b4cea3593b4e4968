"""Expected failures, and the checks on users' arguments that raise them.

Each message names the input, the problem and the next step.
"""

from collections.abc import Collection
from numbers import Integral
from types import UnionType

_MAX_COUNT = 2**40


class SteplensError(Exception):
    """Bad input or usage. Anything else that is raised is a bug."""


class NotATraceError(SteplensError):
    """The file is readable but is no trace. In a folder, such a file is skipped."""


class UnsupportedFormatError(NotATraceError):
    """The file is a profile in a known format for which there is no reader."""


class LimitError(SteplensError):
    """The input exceeds one of the limits in `steplens.core.limits`."""


class SteplensWarning(UserWarning):
    """A note about a result that is a bare data frame, and so cannot carry it."""


def require_choice(choice: str, choices: Collection[str]) -> str:
    if choice not in choices:
        raise SteplensError(f"{choice!r} is not a choice here; use {' or '.join(choices)}")
    return choice


def os_reason(error: OSError) -> str:
    """Returns the system's words for an error, in lower case and without the file's name."""
    return (error.strerror or str(error)).lower()


def check_counts(minimum: int = 1, /, **counts: object) -> None:
    """Raises unless every keyword argument is a whole number from `minimum` to 2^40."""
    for name, count in counts.items():
        if not isinstance(count, int | Integral) or not minimum <= int(count) <= _MAX_COUNT:
            raise SteplensError(f"{name} is {count!r}; give a whole number from {minimum} to 2^40")


def check_type(name: str, value: object, wanted: type | UnionType, advice: str) -> None:
    if not isinstance(value, wanted):
        raise SteplensError(f"{name} is a {type(value).__name__}; {advice}")


def check_choice(name: str, choice: object, choices: Collection[object]) -> None:
    if choice not in choices:
        raise SteplensError(f"{name} is {choice!r}; use one of {', '.join(map(str, choices))}")
