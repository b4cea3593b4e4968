"""VisualDL's conventions: how it reads a request's parameters, and how it rounds numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from steplens.core.errors import SteplensError

Json: TypeAlias = dict[str, Any]

NS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
TIME_COLUMNS = ("total_time", "avg_time", "max_time", "min_time")
STATS_COLUMNS = ("name", "calls", *TIME_COLUMNS, "ratio")
# What the browser sends for a choice that has not been made.
UNDEFINED = "undefined"


@dataclass(frozen=True)
class TimeUnit:
    """Called with a time in nanoseconds, it returns the time in this unit, to two decimals."""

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
class Query:
    """The parameters of a request, read as strictly and as leniently as VisualDL does."""

    params: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.params.get(name, "")

    def required(self, name: str) -> str:
        if name not in self.params:
            raise SteplensError(f"the parameter {name} is missing; add it to the request")
        return self.params[name]

    def bound(self, name: str, default: float) -> float:
        try:
            return default if math.isnan(number := float(self.text(name))) else number
        except ValueError:
            return default

    @property
    def unit(self) -> TimeUnit:
        return TimeUnit(NS_PER_UNIT.get(self.text("time_unit"), 1))

    @property
    def topk(self) -> int | None:
        """How many rows to return, or None for all."""
        text = self.required("topk")
        try:
            return count if (count := int(text)) > 0 else None
        except ValueError:
            raise SteplensError(f"topk is {text!r}; pass a whole number, or 0 for all") from None

    @property
    def on_gpu(self) -> bool:
        return self.required("device_type").lower() != "cpu"

    @property
    def search(self) -> str:
        return self.text("search_name")
