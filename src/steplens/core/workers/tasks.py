"""Which worker gets a task, and what it runs there.

Work and results travel as bytes, so the scheduler itself needs no steplens.
"""

import hashlib
import pickle
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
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


def assign_workers(keys: Iterable[str], threads: Mapping[str, int]) -> dict[str, str]:
    """Maps each key to a worker, the same way in any process. `threads` has each worker's count.

    This is consistent hashing with bounded loads: no worker gets more than its share, rounded up.
    So the next command finds each file in the cache of the worker that parsed it, and when a worker
    comes or goes, few files move.
    """
    ring = sorted((_ring_position(worker), worker) for worker in threads)
    points = sorted((_ring_position(key), key) for key in set(keys))
    total = sum(threads.values())
    load = Counter[str]()
    assigned = {}
    for point, key in points:
        at = bisect(ring, (point, ""))
        while load[worker := ring[at % len(ring)][1]] * total >= len(points) * threads[worker]:
            at += 1
        assigned[key] = worker
        load[worker] += 1
    return assigned


def _ring_position(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
