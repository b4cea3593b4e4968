"""Expected failures. Each message names the input, the problem and the next step."""

from collections.abc import Collection


class SteplensError(Exception):
    """Bad input or usage. Anything else that is raised is a bug."""


class NotATraceError(SteplensError):
    """The file is readable but holds something else, so a folder's reader passes over it."""


class LimitError(SteplensError):
    """The input is past one of the limits in `steplens.core.limits`."""


class SteplensWarning(UserWarning):
    """A note about a result that is a bare data frame, and so cannot carry it."""


def one_of(choice: str, choices: Collection[str]) -> str:
    if choice not in choices:
        raise SteplensError(f"{choice!r} is not a choice here; use {' or '.join(choices)}")
    return choice


def os_reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
