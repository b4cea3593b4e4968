"""Writes whole columns as text, row by row, without an object for each row."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.lazy import use_native
from steplens.core.records import dataclass
from steplens.core.versions import Self


@dataclass(frozen=True)
class PackedTexts:
    """Some texts, one after another. Text `i` is `data[offsets[i] : offsets[i + 1]]`."""

    data: bytes
    offsets: Ints

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> Self:
        listed = list(texts)
        return cls(b"".join(listed), np.cumsum([0, *map(len, listed)], dtype=np.int64))


@dataclass(frozen=True)
class TextField:
    """A part of each row. An item of it is one of `texts`, and then its number if it has one."""

    texts: PackedTexts
    codes: Ints
    """Each item's position in `texts`. An item with `NONE` is left out, with its number."""
    numbers: Ints | None = None
    decimals: int = 0
    """How many of a number's digits come after the point."""
    bounds: Ints | None = None
    """Where the items of each row begin, and last where all end. By default a row has one."""


def format_rows_portably(fields: Sequence[TextField]) -> bytearray:
    """The text of all rows, each of which is its part of every field in turn."""
    columns = []
    for field in fields:
        data = field.texts.data
        used, codes = np.unique(field.codes, return_inverse=True)
        edges = field.texts.offsets[[used, used + 1]].T.tolist()
        texts = [data[first:last] for first, last in edges]
        items = [texts[code] for code in codes.tolist()]
        if field.numbers is not None:
            pairs = zip(items, field.numbers.tolist(), strict=True)
            items = [text + _format_number(number, field.decimals) for text, number in pairs]
        for item in np.flatnonzero(field.codes < 0).tolist():
            items[item] = b""
        if field.bounds is not None:
            items = [b"".join(items[first:last]) for first, last in pairwise(field.bounds.tolist())]
        columns.append(items)
    return bytearray().join(chain.from_iterable(zip(*columns, strict=True)))


def _format_number(number: int, decimals: int) -> bytes:
    if not decimals:
        return b"%d" % number
    whole, fraction = divmod(abs(number), 10**decimals)
    return b"%s%d.%0*d" % (b"-" if number < 0 else b"", whole, decimals, fraction)


def format_rows(rows: int, fields: Sequence[TextField]) -> bytearray:
    """`format_rows_portably`, in the C extension if there is one."""
    if not use_native():
        return format_rows_portably(fields)
    from steplens.core import _native

    def column(values: Ints | None, dtype: type[np.integer]) -> Ints:
        return np.ascontiguousarray(() if values is None else values, dtype)

    described = (
        (
            *(field.texts.data, column(field.texts.offsets, np.int64)),
            *(column(field.codes, np.int32), column(field.numbers, np.int64)),
            *(column(field.bounds, np.int64), field.decimals),
        )
        for field in fields
    )
    return _native.format_rows(rows, tuple(described))
