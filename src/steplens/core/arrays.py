"""Whole-column helpers on NumPy arrays. A row index of -1 (`NONE`) means no row throughout."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, pairwise
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from steplens.core.lazy import use_native
from steplens.core.parallel import cpu_count
from steplens.core.threads import run_together

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
_Result = TypeVar("_Result")

NONE = -1
# The null of integer columns that can be negative.
MISSING = -(2**63)
_BLOCK_ROWS = 1 << 16
_MIN_ROWS_PER_THREAD = 4 * _BLOCK_ROWS
_MIN_NATIVE_ROWS = 1 << 12
_REUSED_BYTES = 16 << 20
_MAX_KEY = 2**63
_MAX_KEYS_PER_ROW = 2
_MIN_QUERIES_PER_CALL = 32
_FEW_STRETCHES = 16
_MAX_CODE = 2**30


def reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks of a few megabytes, whose pages are costly to get back.

    It returns to the system only blocks that are larger than any that it has seen freed.
    """
    np.empty(_REUSED_BYTES, np.uint8)


def row_blocks(size: int) -> Iterator[slice]:
    """Splits `size` rows into slices.

    NumPy widens narrow indices to a temporary copy. Block by block, that copy stays in the CPU's
    cache.
    """
    return (slice(first, first + _BLOCK_ROWS) for first in range(0, size, _BLOCK_ROWS))


def map_blocks(work: Callable[[slice], _Result], size: int) -> list[_Result]:
    """Returns the result of `work` for each of `row_blocks`, on several cores if they are many.

    `work` should be a few NumPy calls, which release the GIL, and should write only to its block.
    """
    if size < 2 * _MIN_ROWS_PER_THREAD:
        return list(map(work, row_blocks(size)))
    blocks = list(row_blocks(size))
    results: list[Any] = [None] * len(blocks)
    threads = min(cpu_count(), size // _MIN_ROWS_PER_THREAD)
    # Threads that are first to write to the same huge page each have the system clear one. So each
    # has a stretch of its own, and only then helps the others.
    stretch = -(-len(blocks) // threads)
    stretches = [iter(range(at, len(blocks))[:stretch]) for at in range(0, len(blocks), stretch)]

    def work_through(own: int) -> None:
        for index in chain(*stretches[own:], *stretches[:own]):
            results[index] = work(blocks[index])

    run_together(*(partial(work_through, own) for own in range(len(stretches))))
    return results


def _map_shares(work: Callable[[slice], _Result], size: int) -> list[_Result]:
    """`map_blocks` for a native loop, which makes no temporary copies: one slice for each core."""
    if size < 2 * _MIN_ROWS_PER_THREAD:
        return [work(slice(0, size))]
    count = min(cpu_count(), size // _MIN_ROWS_PER_THREAD)
    edges = [size * index // count for index in range(count + 1)]
    return run_together(*(partial(work, slice(*each)) for each in pairwise(edges)))


def _suits_native(rows: Ints, *columns: NDArray[Any]) -> bool:
    """Whether these are plain columns of numbers, and `rows` are signed."""
    return (
        rows.dtype.kind == "i"
        and all(
            each.ndim == 1
            and each.dtype.kind in "biuf"
            and each.dtype.isnative
            and each.flags.c_contiguous
            for each in (rows, *columns)
        )
        and use_native()
    )


def _gather_natively(values: NDArray[Any], rows: Ints, null: object, out: NDArray[Any]) -> bool:
    """Fills `out`, with `null` for a row of `NONE`. Returns whether it could."""
    if out.dtype != values.dtype or not _suits_native(rows, values, out):
        return False
    from steplens.core import _native

    raw = np.asarray(null, values.dtype).tobytes()
    return all(_map_shares(lambda at: _native.gather(values, rows[at], raw, out[at]), len(rows)))


def gather(values: NDArray[Any], rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
    """Returns `values[rows]` without a bounds check. A row of `NONE` gives the last value."""
    if len(rows) < _MIN_NATIVE_ROWS or rows.ndim > 1 or not len(values):
        return values.take(rows, out=out, mode="wrap")
    found = np.empty(len(rows), values.dtype) if out is None else out
    if not _gather_natively(values, rows, values[-1], found):
        map_blocks(lambda block: values.take(rows[block], out=found[block], mode="wrap"), len(rows))
    return found


def take_or(values: NDArray[Any], rows: Ints, default: object = NONE) -> NDArray[Any]:
    """Returns `values[rows]`, with `default` where a row is `NONE`."""
    if not len(values):
        return np.full(len(rows), default, values.dtype)
    if not rows.size or _least(rows) >= 0:
        return gather(values, rows)
    if len(rows) >= _MIN_NATIVE_ROWS:
        found = np.empty(len(rows), values.dtype)
        if _gather_natively(values, rows, default, found):
            return found
    found = gather(values, rows)
    np.copyto(found, np.asarray(default, values.dtype), where=rows < 0)
    return found


def search_sorted(values: Ints, wanted: Ints, side: Literal["left", "right"] = "left") -> Ints:
    """`np.searchsorted`, but several times faster where the wanted values are nearly in order."""
    is_long = wanted.size >= _MIN_NATIVE_ROWS and values.dtype == wanted.dtype == np.int64
    if is_long and _suits_native(wanted, values):
        from steplens.core import _native

        found = np.empty(len(wanted), np.int64)

        def search(share: slice) -> bool:
            return _native.search(values, wanted[share], side == "right", found[share])

        if all(_map_shares(search, len(wanted))):
            return found
    return values.searchsorted(wanted, side)


def _least(values: Ints | Flags) -> int:
    """On a small capture's rows, `min` takes four times as long as `argmin`."""
    return int(values.min() if values.size > _BLOCK_ROWS else values.item(values.argmin()))


def _greatest(values: Ints | Flags) -> int:
    return int(values.max() if values.size > _BLOCK_ROWS else values.item(values.argmax()))


def rows_where(test: Callable[[slice], Flags], size: int) -> Ints:
    """Returns the rows that `test` flags in each of `row_blocks`."""
    if size <= _BLOCK_ROWS:
        return test(slice(0, size)).nonzero()[0]
    return np.concatenate(map_blocks(lambda block: test(block).nonzero()[0] + block.start, size))


def occurs(codes_in: Callable[[slice], Ints], size: int, code_count: int) -> Flags:
    """Flags the codes that occur in any of the `row_blocks` of `size`. `NONE` is passed over."""
    seen = np.zeros(code_count + 1, bool)
    if size <= _BLOCK_ROWS:
        seen.put(codes_in(slice(0, size)), True)
        return seen[:-1]

    # Here the place of `NONE` comes first.
    def mark(block: slice) -> None:
        codes = codes_in(block)
        if _suits_native(codes):
            from steplens.core import _native

            if _native.mark(codes, seen):
                return
        seen[codes.astype(np.intp) + 1] = True

    map_blocks(mark, size)
    return seen[1:]


def min_max(values: Ints, mask: Flags) -> tuple[int, int]:
    """Returns the minimum and maximum of the values where `mask` is true. There must be one."""

    def extremes(block: slice) -> list[int]:
        chosen = values[block] if mask[block].all() else values[block][mask[block]]
        return [int(chosen.min()), int(chosen.max())] if len(chosen) else []

    found = list(chain.from_iterable(map_blocks(extremes, len(values))))
    return min(found), max(found)


def group_sums(groups: Ints, values: Ints, size: int) -> Ints:
    """Returns the exact integer sum of each of `size` groups. `np.bincount` would use floats."""
    totals = np.zeros(size, np.int64)
    np.add.at(totals, groups, values.astype(np.int64, copy=False))
    return totals


def index_of(keys: Ints, wanted: Ints) -> Ints:
    """Returns, for each wanted value, the position of the first equal key, or `NONE`."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = keys.argsort(kind="stable")
    found = order.take(search_sorted(keys[order], wanted), mode="clip")
    return np.where(keys[found] == wanted, found, NONE)


def search_within(
    values: Ints, first: Ints, after: Ints, wanted: Ints, side: Literal["left", "right"] = "left"
) -> Ints:
    """Like `np.searchsorted`, with each value sought in its own sorted `values[first:after]`.

    Returns positions in `values`. Two stretches that are not empty are the same or do not overlap.
    """
    found = first.astype(np.int64)
    queries = (after > first).nonzero()[0]
    queries = queries[first[queries].argsort(kind="stable")]
    firsts = np.concatenate([[NONE], first[queries], [NONE]])
    edges = (firsts[1:] != firsts[:-1]).nonzero()[0]
    counts = edges[1:] - edges[:-1]
    is_busy = counts >= (_MIN_QUERIES_PER_CALL if len(counts) > _FEW_STRETCHES else 0)
    for at in is_busy.nonzero()[0].tolist():
        own = queries[edges[at] : edges[at + 1]]
        found[own] += search_sorted(values[first[own[0]] : after[own[0]]], wanted[own], side)
    # The rest are bisected side by side.
    queries = queries[np.repeat(~is_busy, counts)]
    high = after[queries]
    is_below = np.less if side == "left" else np.less_equal
    while len(queries):
        middle = (found[queries] + high) // 2
        goes_up = is_below(values[middle], wanted[queries])
        found[queries[goes_up]] = middle[goes_up] + 1
        high = np.where(goes_up, high, middle)
        is_open = found[queries] < high
        queries = queries[is_open]
        high = high[is_open]
    return found


def distinct_ids(ids: Ints) -> tuple[Ints, Ints]:
    """Returns the distinct ids in order, and each row's position among them."""
    if len(ids) < _MIN_NATIVE_ROWS:
        return np.unique(ids, return_inverse=True)
    position, first = group_ids(ids)
    return ids[first], position


def map_ids(ids: Ints, known: Mapping[int, int]) -> Ints:
    """Looks each id up, once. One that is not known, or whose value is too large, gives `NONE`."""
    distinct, position = distinct_ids(ids)
    values = (known.get(each, NONE) for each in distinct.tolist())
    return np.array([v if abs(v) < _MAX_KEY else NONE for v in values], np.int64)[position]


def renumbering(kept: Ints, size: int) -> Ints:
    """Maps each of `size` old rows to its position in `kept`, or to `NONE` if it is dropped."""
    new = np.full(size, NONE, np.int32)
    new[kept] = np.arange(len(kept), dtype=np.int32)
    return new


def lower_median(values: Ints) -> int:
    """Returns the middle value, or the lower of the two in the middle."""
    return int(np.sort(values)[(len(values) - 1) // 2])


def sorted_unique(values: Ints) -> Ints:
    """Like `np.unique`, but several times faster on times that are nearly in order."""
    values = np.sort(values, kind="stable")
    return np.concatenate([values[:1], values[1:].compress(values[1:] != values[:-1])])


def count_distinct(values: Ints) -> int:
    return len(sorted_unique(values))


def group_ids(*columns: Ints | Flags) -> tuple[Ints, Ints]:
    """Returns a dense id for each distinct row of the columns, and the first row with each id."""
    key = np.zeros(len(columns[0]), np.int64)
    size = 1
    for column in columns:
        codes, count = _small_codes(column)
        if count == 1:
            continue
        if size * count >= _MAX_KEY:
            values, key = np.unique(key, return_inverse=True)
            size = len(values)
        key = key * count + codes
        size = size * count
    if size > _MAX_KEYS_PER_ROW * len(key):
        _, first, ids = np.unique(key, return_index=True, return_inverse=True)
        return ids, first
    # A table with a place for every key saves the sort.
    first = np.full(size, len(key))
    np.minimum.at(first, key, np.arange(len(key)))
    is_used = first < len(key)
    return gather(np.cumsum(is_used) - 1, key), first[is_used]


def _small_codes(column: Ints | Flags) -> tuple[Ints, int]:
    """Returns codes from 0 in the order of the values, and an exclusive upper bound on them."""
    if len(column) and np.can_cast(column.dtype, np.int64):
        low = _least(column)
        high = _greatest(column)
        if high - low < _MAX_CODE:
            return column.astype(np.int64) - low, high - low + 1
    values, codes = np.unique(column, return_inverse=True)
    return codes, len(values)


def group_ordinals(groups: Ints) -> Ints:
    """Numbers the rows of each group from 0, in the order in which they appear."""
    order = np.argsort(groups, kind="stable")
    found = np.empty(len(groups), np.int64)
    found[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return found


def group_argmax(groups: Ints, values: NDArray[Any], size: int) -> Ints:
    """Returns the last row with each group's greatest value, or `NONE` for an empty group."""
    found = np.full(size, NONE)
    if values.dtype == np.int64:
        greatest = np.full(size, MISSING)
        np.maximum.at(greatest, groups, values)
        rows = np.flatnonzero(values == greatest[groups])
    else:
        rows = np.argsort(values, kind="stable")
    found[groups[rows]] = rows
    return found


def group_medians(groups: Ints, values: NDArray[Any], size: int) -> NDArray[Any]:
    """Returns the lower median of each group, or 0 for an empty group."""
    counts = np.bincount(groups, minlength=size)
    middle = np.where(counts > 0, np.cumsum(counts) - counts + (counts - 1) // 2, NONE)
    return take_or(values[np.lexsort((values, groups))], middle, 0)


def concat_ranges(first: Ints | int, counts: Ints) -> Ints:
    """Concatenates `range(first[i], first[i] + counts[i])` for every `i`."""
    shift = first - (np.cumsum(counts) - counts)
    return np.asarray(np.arange(counts.sum()) + np.repeat(shift, counts))


def order_of_codes(codes: Ints) -> Ints:
    """A stable `np.argsort` of values from 0. NumPy sorts 16 bits by radix, which is far faster."""
    return np.argsort(
        codes.astype(np.uint16) if codes.max(initial=0) < 2**16 else codes, kind="stable"
    )


def split_by(rows: Ints, key: Ints) -> list[Ints]:
    """Returns the rows of each key, in the order of the keys. Each part keeps its order."""
    order = np.argsort(key, kind="stable")
    return [rows[order[run]] for run in equal_runs(key[order])]


def equal_runs(values: Ints | Flags) -> Iterator[slice]:
    """Yields a slice for each stretch of consecutive equal values."""
    if len(values):
        edges = [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist(), len(values)]
        yield from (slice(first, last) for first, last in pairwise(edges))
