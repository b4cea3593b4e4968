"""The cost of any op that has a formula."""

import json
from functools import lru_cache

from steplens.costs import matrix, streaming
from steplens.costs.call import Call, Cost, UnknownError

FORMULAS = matrix.FORMULAS | streaming.FORMULAS
# What odd shapes and scalars raise when they are unpacked or multiplied.
_UNUSABLE = (UnknownError, ValueError, TypeError, ZeroDivisionError, OverflowError)


@lru_cache(maxsize=8192)
def cost_of(name: str, shapes: str | None, dtypes: str | None, scalars: str | None) -> Cost | None:
    """From the JSON lists of the `args` table. None if the formula's inputs were not recorded."""
    try:
        cost = FORMULAS[name](
            Call(name, *(json.loads(t or "[]") for t in (shapes, dtypes, scalars)))
        )
    except _UNUSABLE:
        return None
    return cost if all(0 <= n < 2**62 for n in (cost.flops or 0, cost.bytes)) else None
