"""Tables as frozen dataclasses of NumPy columns, declared together with their documentation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, fields, replace
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from steplens.core import arrays
from steplens.core.arrays import MISSING, NONE, Flags, Ints, gather, take_or
from steplens.core.records import dataclass
from steplens.core.versions import Self

_Fact = TypeVar("_Fact")

# Testing this many is quicker than finding out which of them occur.
_FEW_VALUES = 32


@dataclass(frozen=True)
class Text:
    """A text column: each row's position in a list of distinct values, or none."""

    codes: Ints
    values: Sequence[str]

    @classmethod
    def of(cls, rows: Iterable[str | None]) -> Self:
        texts = list(rows)
        distinct: dict[Any, None] = dict.fromkeys(texts)
        distinct.pop(None, None)
        values = list(distinct)
        if len(values) == len(texts):
            return cls(np.arange(len(texts), dtype=np.int32), values)
        return cls(_positions(texts, values), values)

    @classmethod
    def of_ids(cls, ids: Ints, texts: Mapping[int, str | None]) -> Self:
        """Looks each id up, once. One that is not known gives null."""
        distinct, position = arrays.distinct_ids(ids)
        return cls.of(map(texts.get, distinct.tolist())).take(position)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int | np.integer[Any]) -> str | None:
        code = self.codes.item(row)
        return None if code < 0 else self.values[code]

    def take(self, rows: Ints) -> Self:
        # This is `replace`, which would take longer than the rows of a small capture do.
        taken = object.__new__(type(self))
        taken.__dict__.update(self.__dict__, codes=take_or(self.codes, rows))
        return taken

    def overlay(self, rows: Ints, other: "Text") -> Self:
        """A copy in which each of `rows` has its value in `other`, unless that is null."""
        codes = self.codes.copy()
        is_given = other.codes >= 0
        codes[rows[is_given]] = other.codes[is_given] + len(self.values)
        return replace(self, codes=codes, values=[*self.values, *other.values]).pruned()

    def tolist(self) -> list[str | None]:
        return [None if code < 0 else self.values[code] for code in self.codes.tolist()]

    def used(self) -> Ints:
        """The codes that occur, in ascending order."""
        return arrays.occurs(self.codes.__getitem__, len(self.codes), len(self.values)).nonzero()[0]

    def map(self, convert: Callable[[str], Any], dtype: DTypeLike, null: object) -> NDArray[Any]:
        """Converts each distinct value once, and gives every row its result, or else `null`."""
        results = np.full(len(self.values) + 1, null, dtype)
        used = self.used()
        results[used] = list(map(convert, map(self.values.__getitem__, used.tolist())))
        return gather(results, self.codes)

    def map_text(self, convert: Callable[[str], str | None]) -> "Text":
        """Converts each distinct value once to another text, or to None."""
        used = self.used()
        labels = Text.of(map(convert, map(self.values.__getitem__, used.tolist())))
        return Text(gather(_by_code(labels.codes, used, self), self.codes), labels.values)

    def where(self, test: Callable[[str], object]) -> Flags:
        """Flags the rows whose value passes the test, which runs once for each distinct value."""
        passes = np.zeros(len(self.values) + 1, bool)
        passes[[code for code in self.used().tolist() if test(self.values[code])]] = True
        return gather(passes, self.codes)

    def is_in(self, *values: str | None) -> Flags:
        if len(self.values) <= _FEW_VALUES:
            return gather(np.array([*map(values.__contains__, self.values), False]), self.codes)
        return self.where(values.__contains__)

    def pruned(self) -> Self:
        """The same rows, without unused or repeated values."""
        return self._with_values(*self._used_values(list))

    def compacted(self) -> Self:
        """`pruned`, with the values sorted, so that equal columns look alike."""
        return self._with_values(*self._used_values(sorted))

    def _used_values(self, arrange: Callable[[Iterable[str]], list[str]]) -> tuple[list[str], Ints]:
        """The distinct values that occur, and the place among them of each code and of `NONE`."""
        used = self.used()
        texts = list(map(self.values.__getitem__, used.tolist()))
        values = arrange(dict.fromkeys(texts))
        return values, _by_code(_positions(texts, values), used, self)

    def _with_values(self, values: list[str], new_codes: Ints) -> Self:
        return replace(self, codes=gather(new_codes, self.codes), values=values)


def _by_code(new_codes: Ints, used: Ints, text: Text) -> Ints:
    """The new code for each of a text's codes, and last for `NONE`, given those of the `used`."""
    table = np.empty(len(text.values) + 1, np.int32)
    table.fill(NONE)
    table[used] = new_codes
    return table


def _positions(texts: Sequence[str | None], values: list[str]) -> Ints:
    position: dict[str | None, int] = dict(zip(values, range(len(values)), strict=True))
    position[None] = NONE
    return np.fromiter(map(position.__getitem__, texts), np.int32, len(texts))


@dataclass(frozen=True)
class ColumnType:
    """How a column is held in memory, and which value stands for null."""

    name: str
    dtype: str
    null: int | float | None = None
    choices: type[IntEnum] | None = None
    refers_to: str | None = None


TEXT = ColumnType("text", "<i4", NONE)
FLAG = ColumnType("boolean", "?")
INTEGER = ColumnType("integer", "<i8", MISSING)
ORDINAL = ColumnType("integer", "<i4", NONE)
REAL = ColumnType("real", "<f8", np.nan)
# Nanoseconds from the origin: these columns move when a capture joins a run.
TIME = ColumnType("time", "<i8")
DURATION = ColumnType("integer", "<i8")


def choice(choices: type[IntEnum]) -> ColumnType:
    return ColumnType("text", "u1", choices=choices)


def reference(table: str) -> ColumnType:
    return ColumnType("integer", "<i4", NONE, refers_to=table)


def column(type_: ColumnType, doc: str) -> Any:
    return field(metadata={"type": type_, "doc": doc})


@dataclass(frozen=True)
class Table:
    """Columns of one length. A row's position is its id."""

    def __post_init__(self) -> None:
        columns = vars(self)
        for name, dtype in _array_dtypes(self.__class__):
            columns[name] = np.asarray(columns[name], dtype)

    @classmethod
    def types(cls) -> Mapping[str, ColumnType]:
        return _column_types(cls)

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]] = ()) -> Self:
        """A small table from dictionaries. A missing key is null."""
        columns: dict[str, Any] = {}
        for name, type_ in cls.types().items():
            values = [row.get(name) for row in rows]
            if type_ is TEXT:
                columns[name] = Text.of(values)
            else:
                columns[name] = [type_.null if value is None else value for value in values]
        return cls(**columns)

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.types()}

    def __len__(self) -> int:
        return len(getattr(self, _first_column(self.__class__)))

    def mask(self, rows: Ints) -> Flags:
        """A flag for every row of the table, which is set for these."""
        flags = np.zeros(len(self), bool)
        flags[rows] = True
        return flags

    def filter(self, flags: Flags) -> Self:
        return self.take(flags.nonzero()[0])

    def take(self, rows: Ints) -> Self:
        own = self.__dict__
        return self.of_typed({name: own[name].take(rows) for name in self.types()})

    @classmethod
    def of_typed(cls, columns: Mapping[str, Any]) -> Self:
        """A table from all its columns, which must have their types already."""
        table = object.__new__(cls)
        table.__dict__.update(columns)
        return table


def _per_class(function: Callable[[Any], _Fact]) -> Callable[[Any], _Fact]:
    return cache(function)


@_per_class
def _first_column(table: Any) -> str:
    return fields(table)[0].name


@_per_class
def _column_types(table: Any) -> Mapping[str, ColumnType]:
    return {spec.name: spec.metadata["type"] for spec in fields(table)}


@_per_class
def _array_dtypes(table: Any) -> list[tuple[str, np.dtype[Any]]]:
    types = _column_types(table).items()
    return [(name, np.dtype(type_.dtype)) for name, type_ in types if type_ is not TEXT]
