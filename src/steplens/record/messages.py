"""Messages on the job's stderr, and the guard that keeps our errors out of the job."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_ERROR_LENGTH = 200
_MIN_SECRET_LENGTH = 8
_SECRET_NAME = re.compile(r"token|secret|passw|credential|(^|_)key($|_)", re.IGNORECASE)
# A URL's user and password, its query, and what follows "Bearer".
_CREDENTIAL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\?)[\w.-]+=[^\s'\"]+|(?<=Bearer )\S+")


def log(message: str) -> None:
    print(f"steplens: {message}", file=sys.stderr, flush=True)


def describe_error(error: BaseException) -> str:
    """One line about an error. Credentials are removed, since it is stored where others read."""
    line = f"{type(error).__name__}: {error}".partition("\n")[0]
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            line = line.replace(value, "***")
    line = _CREDENTIAL.sub("***", line[: 10 * _MAX_ERROR_LENGTH])
    return line[:_MAX_ERROR_LENGTH].rstrip(":. ")


@contextmanager
def log_errors(what: str) -> Iterator[None]:
    """Logs any exception as "could not `what`" and suppresses it, so that the job goes on."""
    try:
        yield
    except Exception as error:
        log(f"could not {what} ({describe_error(error)}); the job carries on")
