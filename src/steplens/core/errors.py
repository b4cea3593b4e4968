"""Expected failures. Each message names the input, the problem and the next step."""


class SteplensError(Exception):
    """Bad input or usage. Anything else that is raised is a bug."""


class NotATraceError(SteplensError):
    """The file is readable but holds something else, so a folder's reader passes over it."""


class LimitError(SteplensError):
    """The input is past one of the limits in `steplens.core.limits`."""


class SteplensWarning(UserWarning):
    """A note about a result that is a bare data frame, and so cannot carry it."""


def os_reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
