"""What the job's stderr is told."""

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


def say(message: str) -> None:
    print(f"steplens: {message}", file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    """Without credentials, since it is stored in a folder that others may read."""
    line = f"{type(error).__name__}: {error}".partition("\n")[0]
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            line = line.replace(value, "***")
    line = _CREDENTIAL.sub("***", line[: 10 * _MAX_ERROR_LENGTH])
    return line[:_MAX_ERROR_LENGTH].rstrip(":. ")


@contextmanager
def harmlessly(what: str) -> Iterator[None]:
    """No failure to record may break the job."""
    try:
        yield
    except Exception as error:
        say(f"could not {what} ({one_line(error)}); the job carries on")
