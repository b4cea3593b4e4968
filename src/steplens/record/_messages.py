"""What the job's stderr is told."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def say(message: str) -> None:
    print(f"steplens: {message}", file=sys.stderr, flush=True)


@contextmanager
def harmlessly(what: str) -> Iterator[None]:
    """No failure to record may break the job."""
    try:
        yield
    except Exception as error:
        say(f"could not {what} ({type(error).__name__}: {error}); the job carries on")
