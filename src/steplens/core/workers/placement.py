"""Which worker takes which key. The same keys and workers give the same answer in any process."""

import hashlib
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Mapping


def homes_of(keys: Iterable[str], threads: Mapping[str, int]) -> dict[str, str]:
    """Consistent hashing with bounded loads: no worker gets more than its share, rounded up.

    So the next command finds each file in the cache of the worker that parsed it, and when a
    worker comes or goes, few files move.
    """
    ring = sorted((_point(worker), worker) for worker in threads)
    points = sorted((_point(key), key) for key in set(keys))
    total = sum(threads.values())
    load = Counter[str]()
    homes = {}
    for point, key in points:
        at = bisect(ring, (point, ""))
        while load[worker := ring[at % len(ring)][1]] * total >= len(points) * threads[worker]:
            at += 1
        homes[key] = worker
        load[worker] += 1
    return homes


def _point(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()
