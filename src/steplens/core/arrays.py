"""Small whole-column helpers. A row reference of -1 means "none" throughout."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

NONE = -1
# The null of integer columns that can be negative.
MISSING = -(2**63)
_BLOCK_ROWS = 1 << 16
_WIDEST_KEY = 2**63
_WIDEST_CODE = 2**30


def blocks(size: int) -> Iterator[slice]:
    """NumPy widens narrow indices to a temporary copy. In blocks, that stays in the CPU's cache."""
    return (slice(first, first + _BLOCK_ROWS) for first in range(0, size, _BLOCK_ROWS))


def gather(values: NDArray[Any], rows: Ints) -> NDArray[Any]:
    """`values[rows]`, for rows known to be in range. None gives the last value."""
    found = np.empty(len(rows), values.dtype)
    for block in blocks(len(rows)):
        values.take(rows[block], out=found[block], mode="wrap")
    return found


def follow(values: NDArray[Any], rows: Ints, default: object = NONE) -> NDArray[Any]:
    """`values[rows]`, with `default` where a row is none."""
    if not len(values):
        return np.full(len(rows), default, values.dtype)
    found = gather(values, rows)
    np.copyto(found, np.asarray(default, values.dtype), where=rows < 0)
    return found


def extremes(values: Ints, among: Flags) -> tuple[int, int]:
    """The least and greatest of some values, of which there must be one."""
    parts = (values[block][among[block]] for block in blocks(len(values)))
    lows, highs = zip(*((int(p.min()), int(p.max())) for p in parts if len(p)), strict=True)
    return min(lows), max(highs)


def sums(groups: Ints, values: Ints, size: int) -> Ints:
    """Exact integer totals per group; `np.bincount` would add in floating point."""
    totals = np.zeros(size, np.int64)
    np.add.at(totals, groups, values.astype(np.int64, copy=False))
    return totals


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the position of the first equal key, or none."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, found, NONE)


def renumbering(kept: Ints, size: int) -> Ints:
    """Maps each of `size` old rows to its position in `kept`, or none."""
    new = np.full(size, NONE, np.int32)
    new[kept] = np.arange(len(kept), dtype=np.int32)
    return new


def lower_median(values: Ints) -> int:
    """The middle value, or the lower of the two in the middle."""
    return int(np.sort(values)[(len(values) - 1) // 2])


def distinct(values: Ints) -> Ints:
    """`np.unique`, which hashes, takes several times as long on times that are nearly in order."""
    values = np.sort(values, stable=True)
    return values.compress(np.append(True, values[1:] != values[:-1])[: len(values)])


def group_ids(*columns: Ints | Flags) -> tuple[Ints, Ints]:
    """A dense id for each distinct row of the columns, and the first row that has each id."""
    key = np.zeros(len(columns[0]), np.int64)
    size = 1
    for column in columns:
        codes, count = _small_codes(column)
        if size * count >= _WIDEST_KEY:
            values, key = np.unique(key, return_inverse=True)
            size = len(values)
        key = key * count + codes
        size = size * count
    _, first, ids = np.unique(key, return_index=True, return_inverse=True)
    return ids, first


def _small_codes(column: Ints | Flags) -> tuple[Ints, int]:
    """Codes from 0 in the order of the values, and a bound on them. Sorts only if it must."""
    if len(column) and np.can_cast(column.dtype, np.int64):
        low = int(column.min())
        high = int(column.max())
        if high - low < _WIDEST_CODE:
            return column.astype(np.int64) - low, high - low + 1
    values, codes = np.unique(column, return_inverse=True)
    return codes, len(values)


def ordinals(groups: Ints) -> Ints:
    """How many earlier rows each row's group has."""
    order = np.argsort(groups, kind="stable")
    found = np.empty(len(groups), np.int64)
    found[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return found


def greatest(groups: Ints, values: NDArray[Any], size: int) -> Ints:
    """Per group, the last row with its greatest value, or none."""
    found = np.full(size, NONE)
    order = np.argsort(values, kind="stable")
    found[groups[order]] = order
    return found


def medians(groups: Ints, values: NDArray[Any], size: int) -> NDArray[Any]:
    """The lower median of each group; 0 for one with no rows."""
    counts = np.bincount(groups, minlength=size)
    middle = np.where(counts > 0, np.cumsum(counts) - counts + (counts - 1) // 2, NONE)
    return follow(values[np.lexsort((values, groups))], middle, 0)


def ranges(first: Ints | int, counts: Ints) -> Ints:
    """So many numbers from each first one on, end to end."""
    shift = first - (np.cumsum(counts) - counts)
    return np.asarray(np.arange(counts.sum()) + np.repeat(shift, counts))


def split_by(rows: Ints, key: Ints) -> list[Ints]:
    """The rows of each key, in the order of the keys. Each part keeps its order."""
    order = np.argsort(key, kind="stable")
    return [rows[order[run]] for run in runs(key[order])]


def runs(values: Ints | Flags) -> Iterator[slice]:
    """The stretches of equal neighbours."""
    if len(values):
        edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
        yield from (slice(first, last) for first, last in pairwise(edges))
