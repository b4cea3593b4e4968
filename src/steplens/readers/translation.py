"""Other formats are translated into the records of a trace-event file.

All that follows is then shared, and any capture can be exported and read again without loss.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from steplens.core.arrays import NONE, Ints
from steplens.readers.chrome.vocabulary import LIFTED_KEYS
from steplens.readers.scan.batch import COLUMN_DTYPES
from steplens.readers.scan.raw import Head, RawTrace
from steplens.store.columns import Text

_KEY_CODES = {key: code for code, key in enumerate(LIFTED_KEYS)}


class Case(NamedTuple):
    """What many records share."""

    category: str | None
    name: str
    args: Mapping[str, Any] | None = None
    phase: str = "X"


Values = Mapping[str, tuple[Ints, Ints]]
"""For some of `LIFTED_KEYS`: which of the records have it, and their values."""


class Records:
    def __init__(self, format_: str) -> None:
        self.header: dict[str, Any] = {}
        self.entries = 0
        """How many the source has, which is not how many they became."""
        self._format = format_
        self._heads: dict[Head, int] = {}
        self._names: dict[str, int] = {}
        self._args: dict[str, int] = {}
        self._columns = [bytearray() for _ in COLUMN_DTYPES]
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(
        self,
        place: tuple[object, object],
        start: Ints,
        duration: Ints,
        cases: Sequence[Case],
        case: Ints,
        values: Values | None = None,
    ) -> None:
        """Records of one thread or stream. `place` is its pid and tid."""
        pid, tid = map(str, place)
        codes = [self._codes(each, pid, tid) for each in cases]
        heads, names, args = np.array(codes, np.int32).reshape(-1, 3).T
        self._append(0, start, duration, heads.take(case), names.take(case), args.take(case))
        for key, (rows, value) in (values or {}).items():
            self._append(5, rows + self._rows, np.full(len(rows), _KEY_CODES[key]), value)
        self._rows += len(case)

    def add_each(
        self, place: tuple[object, object], records: Sequence[tuple[int, int, Case]]
    ) -> None:
        """A few records, each as its start, its duration and the rest."""
        times = np.array([record[:2] for record in records], np.int64).reshape(-1, 2)
        cases = []
        lifted: dict[str, list[tuple[int, int]]] = {}
        for row, (_, _, case) in enumerate(records):
            args = dict(case.args or {})
            for key in [key for key in args if key in _KEY_CODES and _fits(args[key])]:
                lifted.setdefault(key, []).append((row, args.pop(key)))
            cases.append(case._replace(args=args))
        values = {key: tuple(np.array(pairs, np.int64).T) for key, pairs in lifted.items()}
        self.add(place, times[:, 0], times[:, 1], cases, np.arange(len(cases)), values)

    def name(self, place: tuple[object, object], thread: str | None, process: str | None) -> None:
        names = {"thread_name": thread, "process_name": process}
        self.add_each(
            place, [(0, 0, Case(None, k, {"name": v}, "M")) for k, v in names.items() if v]
        )

    def finish(self, truncated: bool = False) -> RawTrace:
        start, duration, head, name, args, value_row, value_key, value = (
            np.frombuffer(self._columns.pop(0), dtype) for dtype in COLUMN_DTYPES
        )
        return RawTrace(
            *(start, duration, head, Text(name, list(self._names)), Text(args, list(self._args))),
            *(value_row, value_key, value),
            heads=list(self._heads),
            entries=self.entries,
            header=self.header,
            truncated=truncated,
            format=self._format,
        )

    def _codes(self, case: Case, pid: str, tid: str) -> tuple[int, int, int]:
        head, args = Head(case.phase, case.category, pid, tid), NONE
        if case.args:
            args = self._args.setdefault(msgspec.json.encode(case.args).decode(), len(self._args))
        return (
            self._heads.setdefault(head, len(self._heads)),
            self._names.setdefault(case.name, len(self._names)),
            args,
        )

    def _append(self, first: int, *pieces: Ints) -> None:
        for at, piece in enumerate(pieces, first):
            self._columns[at] += np.ascontiguousarray(piece, COLUMN_DTYPES[at]).data


def _fits(value: object) -> bool:
    return type(value) is int and abs(value) < 2**63


def everywhere(values: Ints) -> tuple[Ints, Ints]:
    """A value for each record."""
    return np.arange(len(values)), values
