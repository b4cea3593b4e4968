"""What a metric is, and how the value of each kind lies in memory."""

import struct
import time
import zlib
from typing import Literal, NamedTuple

from steplens.metrics._buckets import MAX_FLOAT, Histogram
from steplens.metrics._words import FIRST_BUCKET, HIGHEST, LOW_HALF, LOWEST, SQUARES, SUM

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
        """Adds `source` to `target`. Cells may update it meanwhile: see the rule in `_words`."""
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
