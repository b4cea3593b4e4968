"""One value of a metric. A cell keeps its own, and adds the same to the series that is exported."""

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from steplens.metrics._buckets import Histogram, as_float
from steplens.metrics._definition import MAX_INT64, Counting, Sampling
from steplens.metrics._registry import Series

_Value = TypeVar("_Value", int, float, bool, str)


def _as_int(value: Any, what: str) -> int:
    try:
        if -MAX_INT64 - 1 <= (number := operator.index(value)) <= MAX_INT64:
            return int(number)
    except TypeError:
        pass
    raise TypeError(f"{what} must be a whole number of 64 bits, not {value!r:.40}")


def _as_bool(value: object, what: str) -> bool:
    if not hasattr(value, "__bool__"):
        raise TypeError(f"{what} must be true or false, not {value!r:.40}")
    return bool(value)


def as_text(value: object, what: str) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, not {value!r:.40}; convert it with str()")
    # Of an enum that is also a str, this is the value.
    return str.__str__(value)


class _Copyable:
    """A copied or unpickled cell starts from zero, and adds to the same exported series."""

    __slots__ = ()
    _series: Series

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._series,)


class CounterCell(_Copyable, Counting):
    """A count that only rises."""

    __slots__ = ("_kept", "_series")

    def __init__(self, series: Series) -> None:
        self._series = series
        self._kept = Series(series.family, series.labels)
        self._bind(self._kept, series)

    def value(self) -> int:
        return cast(int, self._series.family.definition.value(bytes(self._kept.view)))

    def _checked(self, value: object) -> int:
        name = self._series.family.definition.name
        if (step := _as_int(value, f"a step of {name!r}")) < 0:
            raise ValueError(f"{name!r} is a Counter and cannot change by {step}; use an IntGauge")
        return step


class SamplerCell(_Copyable, Sampling):
    """A histogram."""

    __slots__ = ("_kept", "_series")

    def __init__(self, series: Series) -> None:
        self._series = series
        self._kept = Series(series.family, series.labels)
        self._bind(self._kept, series, series.family.definition.limits)

    def value(self) -> Histogram:
        """A sample on a limit is in the bucket above it, as in TensorFlow."""
        return cast(Histogram, self._series.family.definition.value(bytes(self._kept.view)))

    def _checked(self, value: object) -> float:
        return as_float(value, f"a sample of {self._series.family.definition.name!r}")


class _GaugeCell(_Copyable, Generic[_Value]):
    __slots__ = ("_series", "_value", "_what")
    _value: _Value
    _default: _Value
    _convert: Callable[[Any, str], _Value]

    def __init__(self, series: Series) -> None:
        self._series = series
        self._value = self._default
        self._what = f"a value of {series.family.definition.name!r}"

    def set(self, value: _Value) -> None:
        series = self._series
        value = self._convert(value, self._what)
        self._value = value
        series.view[:] = series.family.definition.stamped(value)
        if series.is_asleep:
            series.wake()

    def value(self) -> _Value:
        return self._value


class IntGaugeCell(_GaugeCell[int]):
    """A whole number that can be set."""

    __slots__ = ()
    _default = 0
    _convert = staticmethod(_as_int)


class FloatGaugeCell(_GaugeCell[float]):
    """A number that can be set."""

    __slots__ = ()
    _default = 0.0
    _convert = staticmethod(as_float)


class BoolGaugeCell(_GaugeCell[bool]):
    """A flag that can be set."""

    __slots__ = ()
    _default = False
    _convert = staticmethod(_as_bool)


class StringGaugeCell(_GaugeCell[str]):
    """A text that can be set."""

    __slots__ = ()
    _default = ""
    _convert = staticmethod(as_text)
