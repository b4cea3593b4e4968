"""What a metric is, how the value of each kind lies in memory, and how a cell updates it.

Updates are made by `_native.c` if it was built, and otherwise by its Python twin below.
The twin takes no lock, which would deadlock in a signal handler or a GC callback. CPython switches
threads, runs handlers and collects only at a call, a loop or a new container, and each update
here has none of these between its first read and its last write.
"""

import struct
import sys
import time
import zlib
from bisect import bisect_left, bisect_right
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from steplens.metrics._buckets import MAX_FLOAT, Histogram

Kind = Literal["Counter", "Sampler", "IntGauge", "FloatGauge", "BoolGauge", "StringGauge"]
Labels = tuple[str, ...]
Value = int | float | bool | str | Histogram

OVERFLOW = "__overflow__"
MAX_TEXT_LENGTH = 1000

# A gauge starts with when it was set, since of several processes' values the newest holds.
_GAUGES = {
    "IntGauge": struct.Struct("qq"),
    "FloatGauge": struct.Struct("qd"),
    "BoolGauge": struct.Struct("q?7x"),
    "StringGauge": struct.Struct(f"qII{MAX_TEXT_LENGTH}s"),
}
_MOMENTS = struct.Struct("4d")

# A sampler's words are these four floats, and then a count for each bucket.
SUM, SQUARES, LOWEST, HIGHEST, FIRST_BUCKET = range(5)
# A counter's are the low and the high half of 128 bits.
LOW_HALF = 2**64 - 1
MAX_INT64 = 2**63 - 1


class Words:
    """The 64-bit words of a series. Their memory can be swapped while cells refer to them."""

    __slots__ = ("floats", "ints", "is_asleep", "view")
    is_asleep: bool

    def point(self, view: memoryview) -> None:
        # One statement, so that no update sees some of the old memory and some of the new.
        self.view, self.ints, self.floats = view, view.cast("Q"), view.cast("d")

    def wake(self) -> None:
        """Called after an update, while `is_asleep`."""
        raise NotImplementedError


class _PortableCell:
    __slots__ = ("_limits", "_own", "_shared")

    def _bind(self, own: Words, shared: Words, limits: tuple[float, ...] = ()) -> None:
        self._own = own
        self._shared = shared
        self._limits = limits

    def _checked(self, value: object) -> Any:
        """Converts a value that the fast path does not take, or raises."""
        raise NotImplementedError


class Counting(_PortableCell):
    __slots__ = ()

    def increase_by(self, value: int) -> None:
        """Adds a whole number that is not negative."""
        if type(value) is not int or not 0 <= value <= MAX_INT64:
            value = self._checked(value)
        for words in (self._own, self._shared):
            ints = words.ints
            total = ints[0] + value
            ints[0] = total & LOW_HALF
            if total > LOW_HALF:
                ints[1] += 1
        if self._shared.is_asleep:
            self._shared.wake()


class Sampling(_PortableCell):
    __slots__ = ()

    def add(self, value: float) -> None:
        """Adds a sample."""
        if type(value) is not float or value != value:
            value = self._checked(value)
        # On a limit, TensorFlow takes the bucket above and Prometheus the one below.
        above = bisect_right(self._limits, value)
        below = bisect_left(self._limits, value)
        for words, bucket in ((self._own, above), (self._shared, below)):
            floats = words.floats
            words.ints[FIRST_BUCKET + bucket] += 1
            floats[SUM] += value
            floats[SQUARES] += value * value
            if value < floats[LOWEST]:
                floats[LOWEST] = value
            if value > floats[HIGHEST]:
                floats[HIGHEST] = value
        if self._shared.is_asleep:
            self._shared.wake()


# A job's Python may be a free-threaded one, which would load the other build's code and crash.
if not TYPE_CHECKING and "t" not in getattr(sys, "abiflags", ""):
    try:
        _native = import_module("steplens.metrics._native")
        Counting = _native.Counting
        Sampling = _native.Sampling
        Words = _native.Words
    except ImportError:
        pass


class Definition(NamedTuple):
    name: str
    kind: Kind
    labels: Labels
    limits: tuple[float, ...] = ()

    @property
    def is_gauge(self) -> bool:
        return self.kind in _GAUGES

    def empty(self) -> memoryview:
        if self.kind == "Sampler":
            words = _MOMENTS.pack(0, 0, MAX_FLOAT, -MAX_FLOAT) + bytes(8 * (len(self.limits) + 1))
            return memoryview(bytearray(words))
        return memoryview(bytearray(_GAUGES[self.kind].size if self.is_gauge else 16))

    def stamped(self, value: float | str) -> bytes:
        """A gauge's value as words, with the current time."""
        if isinstance(value, str):
            text = value.encode(errors="backslashreplace")[:MAX_TEXT_LENGTH]
            return _GAUGES[self.kind].pack(time.time_ns(), len(text), zlib.crc32(text), text)
        return _GAUGES[self.kind].pack(time.time_ns(), value)

    def value(self, words: bytes | memoryview) -> Value:
        if self.kind == "Counter":
            low, high = struct.unpack("QQ", words)
            return int(low | high << 64)
        if self.kind == "Sampler":
            total, squares, lowest, highest = _MOMENTS.unpack_from(words)
            counts = [float(count) for count in memoryview(words).cast("Q")[FIRST_BUCKET:]]
            limits = [*self.limits, MAX_FLOAT]
            return Histogram(lowest, highest, sum(counts), total, squares, limits, counts)
        if self.kind == "StringGauge":
            _, size, check, text = _GAUGES[self.kind].unpack(words)
            # Another process may be halfway through setting it.
            return str(text[:size], errors="ignore") if zlib.crc32(text[:size]) == check else ""
        value: float = _GAUGES[self.kind].unpack(words)[1]
        return value

    def absorb(self, target: memoryview, source: memoryview) -> None:
        """Adds `source` to `target`. Cells may update it meanwhile: see the module's rule."""
        ints = target.cast("Q")
        more = source.cast("Q")
        if self.is_gauge:
            if more[0] > ints[0]:
                ints[:] = more
        elif self.kind == "Counter":
            total = ints[0] + more[0]
            ints[0] = total & LOW_HALF
            ints[1] = (ints[1] + more[1] + (total >> 64)) & LOW_HALF
        else:
            floats = target.cast("d")
            others = source.cast("d")
            floats[SUM] += others[SUM]
            floats[SQUARES] += others[SQUARES]
            if others[LOWEST] < floats[LOWEST]:
                floats[LOWEST] = others[LOWEST]
            if others[HIGHEST] > floats[HIGHEST]:
                floats[HIGHEST] = others[HIGHEST]
            for at in range(FIRST_BUCKET, len(ints)):
                ints[at] = (ints[at] + more[at]) & LOW_HALF
