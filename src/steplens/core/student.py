"""Student's t distribution."""

import math


def t_exceeds(t: float, freedom: int) -> float:
    """The chance of more than `t`. For whole degrees of freedom it is a finite series."""
    angle = math.atan(t / math.sqrt(freedom))
    cosine, is_odd = math.cos(angle), freedom % 2
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * total
    return (1 - (2 * (angle + inside) / math.pi if is_odd else inside)) / 2
