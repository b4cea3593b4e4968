"""Student's t distribution."""

import math
from functools import cache

# Past this many degrees of freedom the quantiles hardly move, and the series grows long.
_MAX_DF = 200


def t_survival(t: float, df: int) -> float:
    """Returns the probability of a value above `t`, by the finite series for a whole `df`."""
    angle = math.atan(t / math.sqrt(df))
    cosine = math.cos(angle)
    is_odd = df % 2
    term = cosine if is_odd else 1.0
    total = 0.0
    for power in range(is_odd, df - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return (1 - (2 * (angle + inside) / math.pi if is_odd else inside)) / 2


def t_quantile(tail: float, df: float) -> float:
    """Returns the value that is exceeded with probability `tail`. It errs on the large side."""
    return _bisect_quantile(tail, min(max(int(df), 1), _MAX_DF))


@cache
def _bisect_quantile(tail: float, df: int) -> float:
    low = 0.0
    high = math.pi / 2
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if t_survival(math.tan(middle), df) > tail else (low, middle)
    return math.tan(high)
