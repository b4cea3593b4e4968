"""VisualDL's numbers: rounded to two decimals, and tallied in groups."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from steplens.core.arrays import Ints, group_ids, group_sums

Json: TypeAlias = dict[str, Any]

NS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
TIME_COLUMNS = ("total_time", "avg_time", "max_time", "min_time")
TALLY_COLUMNS = ("name", "calls", *TIME_COLUMNS, "ratio")


@dataclass(frozen=True)
class Unit:
    ns: int

    def __call__(self, time_ns: float) -> float:
        return round(float(time_ns) / self.ns, 2)


def percent(part: float, whole: float) -> float:
    return round(float(part) / float(whole) * 100, 2) if whole else 0.0


def kibibytes(size: float) -> float:
    return round(size / 1024, 2)


def device_columns(has_gpu: bool) -> list[str]:
    devices = ("cpu", "gpu") if has_gpu else ("cpu",)
    return [f"{device}_{column}" for device in devices for column in (*TIME_COLUMNS, "ratio")]


@dataclass(frozen=True)
class Tally:
    calls: int
    total_ns: int
    longest_ns: int
    shortest_ns: int

    @classmethod
    def of(cls, times: Ints) -> Self:
        if not len(times):
            return cls(0, 0, 0, 0)
        return cls(len(times), int(times.sum()), int(times.max()), int(times.min()))

    def cells(self, unit: Unit, whole_ns: int, prefix: str = "") -> Json:
        mean_ns = self.total_ns / max(self.calls, 1)
        times = map(unit, (self.total_ns, mean_ns, self.longest_ns, self.shortest_ns))
        cells = {prefix + column: time for column, time in zip(TIME_COLUMNS, times, strict=True)}
        return cells | {f"{prefix}ratio": percent(self.total_ns, whole_ns)}

    def row(self, name: str, unit: Unit, whole_ns: int) -> Json:
        return {"name": name, "calls": self.calls} | self.cells(unit, whole_ns)


@dataclass(frozen=True)
class Grouping:
    """Groups are numbered as they are first met, which settles ties in every later sort."""

    group: Ints
    first: Ints

    @classmethod
    def by(cls, *columns: Ints) -> Self:
        ids, first = group_ids(*columns)
        order = np.argsort(first)
        return cls(np.argsort(order)[ids], first[order])

    def __len__(self) -> int:
        return len(self.first)

    def tallies(self, times: Ints) -> list[Tally]:
        longest = times[self.first]
        shortest = times[self.first]
        np.maximum.at(longest, self.group, times)
        np.minimum.at(shortest, self.group, times)
        calls = np.bincount(self.group, minlength=len(self))
        columns = (calls, group_sums(self.group, times, len(self)), longest, shortest)
        return [Tally(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]
