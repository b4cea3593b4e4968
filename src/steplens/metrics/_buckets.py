"""The buckets of a sampler, and what fell into them."""

import math
import operator
import sys
from collections.abc import Iterable
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

MAX_FLOAT = sys.float_info.max
_MAX_LIMITS = 1000


class Buckets:
    """Buckets between explicit, rising limits. One more takes everything from the last up."""

    def __init__(self, buckets: Iterable[float]) -> None:
        limits = [as_float(limit, "a bucket limit") for limit in buckets]
        # Prometheus's and TensorFlow's ways to spell the last bucket.
        if limits and limits[-1] >= MAX_FLOAT:
            limits.pop()
        if not 0 < len(limits) <= _MAX_LIMITS:
            raise ValueError(f"buckets need 1 to {_MAX_LIMITS} limits, not {len(limits)}")
        for low, high in pairwise([-math.inf, *limits, MAX_FLOAT]):
            if not low < high:
                raise ValueError(f"bucket limits must be finite and rise, but {high} follows {low}")
        self.limits = tuple(limits)


class ExponentialBuckets(Buckets):
    """`bucket_count` limits, from `scale` up by `growth_factor`."""

    def __init__(self, scale: float, growth_factor: float, bucket_count: int) -> None:
        first = as_float(scale, "scale")
        growth = as_float(growth_factor, "growth_factor")
        count = operator.index(bucket_count)
        if not (first > 0 and growth > 1 and 0 < count <= _MAX_LIMITS):
            raise ValueError(
                f"ExponentialBuckets({scale}, {growth_factor}, {count}) needs a scale above 0, a "
                f"growth_factor above 1, and a bucket_count from 1 to {_MAX_LIMITS}"
            )
        # Repeated multiplication rounds as TensorFlow's limits do, and a power does not.
        super().__init__(accumulate(repeat(growth, count - 1), operator.mul, initial=first))


class Histogram(NamedTuple):
    """A sampler's value, with the fields of TensorFlow's `HistogramProto`."""

    min: float
    max: float
    num: float
    sum: float
    sum_squares: float
    bucket_limit: list[float]
    bucket: list[float]

    def quantile(self, share: float) -> float | None:
        """An estimate, which lies in the same bucket as the truth. None without samples."""
        if not 0 <= share <= 1:
            raise ValueError(f"a quantile lies between 0 and 1, not at {share}")
        wanted = share * self.num
        lowers = [-math.inf, *self.bucket_limit]
        for count, lower, upper in zip(self.bucket, lowers, self.bucket_limit, strict=False):
            if count and wanted <= count:
                low = max(lower, self.min)
                high = min(upper, self.max)
                part = wanted / count
                if not math.isfinite(high - low):
                    return high if part == 1 else low
                return min(low + (high - low) * part, high)
            wanted -= count
        return None


def as_float(value: Any, what: str) -> float:
    try:
        if isinstance(value, str | bytes | bytearray):
            raise TypeError
        number = float(value)
    except (TypeError, OverflowError):
        raise TypeError(f"{what} must be a number that fits a float, not {value!r:.40}") from None
    if number != number:
        raise ValueError(f"{what} cannot be NaN; check for it first, and count it apart")
    return number
