"""The memory behind a cell: `_native.c` if it was built, and otherwise its Python twin below.

The twin takes no lock, which would deadlock in a signal handler or a GC callback. CPython switches
threads, runs handlers and collects only at a call, a loop or a new container, and each update
here has none of these between its first read and its last write.
"""

from bisect import bisect_left, bisect_right
from importlib import import_module
from typing import TYPE_CHECKING, Any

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


if not TYPE_CHECKING:
    try:
        _native = import_module("steplens.metrics._native")
        Counting = _native.Counting
        Sampling = _native.Sampling
        Words = _native.Words
    except ImportError:
        pass
