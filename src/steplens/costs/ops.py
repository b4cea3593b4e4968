"""The cost of any op that has a formula."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from steplens.core.arrays import NONE
from steplens.costs import matrix, streaming
from steplens.costs.call import Call, Cost, UnknownError
from steplens.store.capture import Tables

FORMULAS = matrix.FORMULAS | streaming.FORMULAS
# What odd shapes and scalars raise when they are unpacked or multiplied.
_UNUSABLE = (UnknownError, ValueError, TypeError, ZeroDivisionError, OverflowError)


def has_formula(name: str) -> bool:
    return name in FORMULAS or name.startswith(streaming.FAMILIES)


def cost_at(tables: Tables, op: int | np.integer[Any]) -> Cost | None:
    """Of one op of a capture."""
    if (at := tables.events.args[op]) == NONE:
        return None
    args = tables.args
    if args.flops[at] >= 0 and args.bytes[at] >= 0:
        dtype = next(iter(json.loads(args.dtypes[at] or "[]")), "")
        return Cost(None, int(args.flops[at]), int(args.bytes[at]), str(dtype))
    return cost_of(tables.events.name[op], args.shapes[at], args.dtypes[at], args.scalars[at])


@lru_cache(maxsize=8192)
def cost_of(name: str, shapes: str | None, dtypes: str | None, scalars: str | None) -> Cost | None:
    """From the JSON lists of the `args` table. None if the formula's inputs were not recorded."""
    try:
        call = Call(name, *(json.loads(text or "[]") for text in (shapes, dtypes, scalars)))
        cost = FORMULAS.get(name, streaming.of_family)(call)
    except _UNUSABLE:
        return None
    return cost if all(0 <= n < 2**62 for n in (cost.flops or 0, cost.bytes)) else None
