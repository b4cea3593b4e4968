"""What a worker runs. Work and results travel as bytes, so the scheduler needs no steplens."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steplens.core.errors import SteplensError


def _code_digest() -> str:
    digest = hashlib.blake2b(digest_size=4)
    package = Path(__file__).parents[2]
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".toml"):
            digest.update(path.read_bytes().replace(b"\r", b""))
    return digest.hexdigest()


# Two checkouts can have the same version number, and functions travel as Python's bytecode.
BUILD = (
    f"steplens {sys.modules['steplens'].__version__} (code {_code_digest()}) "
    f"on Python {sys.version_info.major}.{sys.version_info.minor}"
)


def run_task(work: Callable[[Any], Any], item: bytes) -> bytes:
    """Returns the pickled result and expected failure. A bug is raised with its traceback."""
    import cloudpickle

    outcome: tuple[Any, SteplensError | None]
    try:
        outcome = work(pickle.loads(item)), None
    except SteplensError as error:
        outcome = None, error.with_traceback(None)
    return bytes(cloudpickle.dumps(outcome))
