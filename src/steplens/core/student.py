"""Student's t distribution."""

import math
from functools import cache

# From here on the quantiles hardly move, and the series grows long.
_NEARLY_NORMAL = 200


def t_exceeds(t: float, freedom: int) -> float:
    """The chance of more than `t`. For whole degrees of freedom it is a finite series."""
    angle = math.atan(t / math.sqrt(freedom))
    cosine = math.cos(angle)
    is_odd = freedom % 2
    term = cosine if is_odd else 1.0
    total = 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return (1 - (2 * (angle + inside) / math.pi if is_odd else inside)) / 2


def t_quantile(tail: float, freedom: float) -> float:
    """The `t` that is exceeded with this chance. It errs on the large side."""
    return _bisected(tail, min(max(int(freedom), 1), _NEARLY_NORMAL))


@cache
def _bisected(tail: float, freedom: int) -> float:
    low = 0.0
    high = math.pi / 2
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if t_exceeds(math.tan(middle), freedom) > tail else (low, middle)
    return math.tan(high)
