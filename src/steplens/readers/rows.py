"""Unsorted event columns, shared by the JSON scanner and the capture builder."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from steplens.core import arrays
from steplens.core.arrays import NONE, Flags, Ints, concat_ranges, gather, renumbering, take_or
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store.columns import Text

# The `value_key` of a row's own id, which ties together the ends of a flow or an async span.
ID_KEY = 255
# The types of the columns of `EventRows`, in order.
COLUMN_DTYPES = ("i8", "i8", "i4", "i4", "i4", "i4", "u1", "i8")
_FIRST_BYTES = 1 << 20

HeadT = TypeVar("HeadT")


@dataclass
class EventRows(Generic[HeadT]):
    """One row per entry of a trace, in file order.

    `start` and `duration` are in nanoseconds, or `MISSING`. `head` indexes `heads`, which holds the
    fields that many rows share, such as thread and category. `args` is JSON text. Integer arguments
    that differ per event would defeat its interning, so they are "lifted" out of it into the sparse
    columns `value_row`, `value_key` and `value`.
    """

    start: Ints
    duration: Ints
    head: Ints
    name: Text
    args: Text
    value_row: Ints
    value_key: Ints
    value: Ints
    heads: list[HeadT]

    def by_head(self, convert: Callable[[HeadT], object], dtype: DTypeLike) -> NDArray[Any]:
        """Converts each head once, and returns the result for every row."""
        return gather(np.array([convert(head) for head in self.heads], dtype), self.head)

    def rows_where(self, test: Callable[[HeadT], bool]) -> Ints:
        if not any(map(test, self.heads)):
            return np.empty(0, np.int64)
        passes = np.array(list(map(test, self.heads)), bool)
        return arrays.rows_where(lambda block: gather(passes, self.head[block]), len(self.head))

    def values_of(self, key: int, rows: Ints, default: int) -> Ints:
        """One lifted argument of each of `rows`. `value_row` must be sorted."""
        lifted = np.flatnonzero(self.value_key == key)
        owners = self.value_row[lifted]
        last = np.searchsorted(owners, rows.astype(owners.dtype), side="right") - 1
        last[take_or(owners, last) != rows] = NONE
        return take_or(self.value[lifted], last, default)

    def keep_values(self, order: Ints) -> None:
        """Keeps only the lifted arguments at these positions, in this order."""
        self.value_row = self.value_row[order]
        self.value_key = self.value_key[order]
        self.value = self.value[order]

    def release_columns(self) -> list[Any]:
        """Removes the columns and returns them, so that their next owner can free them."""
        return [vars(self).pop(column.name) for column in fields(self)[: len(COLUMN_DTYPES)]]

    def filter(self, mask: Flags) -> Self:
        """The rows in `mask`, and only their heads. This suits a large share of the rows."""
        values = mask[self.value_row]
        value_row = (np.cumsum(mask, dtype=np.int32) - 1)[self.value_row[values]]
        return self._select(np.flatnonzero(mask), values, value_row)

    def take(self, rows: Ints) -> Self:
        """The sorted `rows`, and only their heads and texts. This suits a small share of them."""
        keys = rows.astype(self.value_row.dtype)
        first = np.searchsorted(self.value_row, keys)
        counts = np.searchsorted(self.value_row, keys, side="right") - first
        value_row = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        part = self._select(rows, concat_ranges(first, counts), value_row)
        return replace(part, name=_drop_unused(part.name), args=_drop_unused(part.args))

    def _select(self, rows: Ints, values: Ints | Flags, value_row: Ints) -> Self:
        head = self.head[rows]
        used = np.flatnonzero(np.bincount(head))
        return replace(
            self,
            start=self.start[rows],
            duration=self.duration[rows],
            head=gather(renumbering(used, len(self.heads)), head),
            heads=[self.heads[code] for code in used.tolist()],
            name=self.name.take(rows),
            args=self.args.take(rows),
            value_row=value_row,
            value_key=self.value_key[values],
            value=self.value[values],
        )


def _drop_unused(text: Text) -> Text:
    used = text.used()
    codes = take_or(renumbering(used, len(text.values)), text.codes)
    return Text(codes, [text.values[code] for code in used.tolist()])


class ColumnBuffers:
    """The columns of `EventRows` while they are collected. They grow in place."""

    def __init__(self) -> None:
        self._buffers = [_new_memory(_FIRST_BYTES) for _ in COLUMN_DTYPES]
        self._sizes = [0] * len(COLUMN_DTYPES)

    def append(self, *pieces: Ints, first_column: int = 0) -> None:
        for index, piece in enumerate(pieces, first_column):
            dtype = np.dtype(COLUMN_DTYPES[index])
            offset = self._sizes[index] * dtype.itemsize
            self._sizes[index] += len(piece)
            if (needed := self._sizes[index] * dtype.itemsize) > len(self._buffers[index]):
                self._buffers[index] = _grown(self._buffers[index], 1 << needed.bit_length())
            _copy(piece, np.frombuffer(self._buffers[index], dtype, len(piece), offset))

    def finish(self) -> list[Any]:
        columns = zip(COLUMN_DTYPES, self._sizes, strict=True)
        return [np.frombuffer(self._buffers.pop(0), dtype, size) for dtype, size in columns]


def _copy(values: Ints, out: Ints) -> None:
    arrays.map_blocks(lambda block: np.copyto(out[block], values[block], "unsafe"), len(out))


def _new_memory(size: int) -> mmap.mmap:
    """Memory of which only the pages that are written take room."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None


def _grown(memory: mmap.mmap, size: int) -> mmap.mmap:
    try:
        memory.resize(size)
    except (OSError, SystemError, AttributeError):
        # Only Linux can move pages.
        copy = _new_memory(size)
        copy.write(memory)
        return copy
    # Huge pages are several times cheaper to touch.
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
