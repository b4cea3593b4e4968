"""Checks stored checksums against bytes that were read in any order, without reading them again."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from isal import isal_zlib

from steplens.checkpoint._pieces import Checksum
from steplens.checkpoint._storage import BaseFolder

_CASTAGNOLI = 0x82F63B78
_MAX_READ_BYTES = 4 << 20
# Padding between the tensors of one storage is worth reading, to complete its checksum.
MAX_HOLE_BYTES = 4096


class RangeCrc(NamedTuple):
    """The CRC of a byte range of a file. Journals store it as an array, in this order."""

    start: int
    length: int
    crc: int


Evidence = list[tuple[Checksum, RangeCrc]]
"""CRCs of ranges that were read, each with the stored checksum that covers it."""


def crc(kind: str, data: Any, before: int = 0) -> int:
    if kind == "crc32":
        return int(isal_zlib.crc32(data, before))
    return int(google_crc32c.extend(before, np.frombuffer(data, np.uint8)))


def combine_crcs(kind: str, parts: Iterable[RangeCrc]) -> int:
    """The CRC of consecutive ranges, from the CRC of each."""
    total = 0
    for _, length, value in parts:
        if kind == "crc32":
            total = isal_zlib.crc32_combine(total, value, length)
        else:
            total = _multiply(_x_power(8 * length), total) ^ value
    return total


def join_evidence(evidence: Evidence) -> Evidence:
    """The same evidence in fewer ranges: one that continues an earlier one is joined to it."""
    by_end: dict[tuple[Checksum, int], RangeCrc] = {}
    for checksum, part in evidence:
        if before := by_end.pop((checksum, part.start), None):
            value = combine_crcs(checksum.kind, [before, part])
            part = RangeCrc(before.start, before.length + part.length, value)
        by_end.setdefault((checksum, part.start + part.length), part)
    return [(checksum, part) for (checksum, _), part in by_end.items()]


def _multiply(a: int, b: int) -> int:
    """A product of polynomials modulo CRC-32C's, with the constant term in the top bit."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _CASTAGNOLI * (b & 1)
    return product


@lru_cache(1024)
def _x_power(bits: int) -> int:
    """x to the power of `bits`."""
    if bits < 32:
        return 1 << 31 - bits
    half = _x_power(bits // 2)
    return _multiply(_multiply(half, half), _x_power(bits % 2))


class ChecksumAudit:
    """Collects the CRCs of ranges from any thread, and compares each checksum once it has all."""

    def __init__(self, folder: BaseFolder) -> None:
        self._folder = folder
        self._lock = Lock()
        self._seen: dict[Checksum, list[RangeCrc]] = defaultdict(list)
        self._covered: Counter[Checksum] = Counter()
        self.compared: set[Checksum] = set()
        self.wrong: list[Checksum] = []

    def add(self, evidence: Evidence) -> None:
        with self._lock:
            for checksum, part in evidence:
                if checksum not in self.compared:
                    self._seen[checksum].append(part)
                    self._covered[checksum] += part.length
                    if self._covered[checksum] == checksum.span.length:
                        self._compare(checksum, max_unread=0)

    def finish(self, checksums: Iterable[Checksum], max_unread: float = MAX_HOLE_BYTES) -> int:
        """Reads what these lack, up to `max_unread` bytes each. Returns how many lack more."""
        pending = sorted(set(checksums) - self.compared)
        return sum(not self._compare(checksum, max_unread) for checksum in pending)

    def _compare(self, checksum: Checksum, max_unread: float) -> bool:
        chain, holes = _chain_ranges(checksum, self._seen[checksum])
        if sum(map(len, holes)) > max_unread:
            return False
        chain += [part for hole in holes for part in self._read(checksum, hole)]
        if combine_crcs(checksum.kind, sorted(chain)) != checksum.value:
            self.wrong.append(checksum)
        self.compared.add(checksum)
        del self._seen[checksum], self._covered[checksum]
        return True

    def _read(self, checksum: Checksum, hole: range) -> Iterable[RangeCrc]:
        for start in hole[::_MAX_READ_BYTES]:
            stop = min(start + _MAX_READ_BYTES, hole.stop)
            data = self._folder.read(checksum.span.file, start, stop)
            yield RangeCrc(start, len(data), crc(checksum.kind, data))


def _chain_ranges(checksum: Checksum, seen: list[RangeCrc]) -> tuple[list[RangeCrc], list[range]]:
    """A chain of the seen ranges that do not overlap, and the holes between them."""
    chain = []
    holes = []
    at = checksum.span.start
    for part in sorted(seen, key=lambda part: (part.start, -part.length)):
        if part.start >= at:
            holes.append(range(at, part.start))
            chain.append(part)
            at = part.start + part.length
    return chain, [*holes, range(at, checksum.span.stop)]
