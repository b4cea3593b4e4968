"""Finds the loop in a sequence of names."""

import numpy as np

from steplens.core.arrays import Ints
from steplens.core.units import MS

_FEWEST_REPEATS = 3
_LEAST_SHARE = 0.8
_MOST_PERIODS_TRIED = 256
_SHORTEST_STEP = 1 * MS


def repeating_starts(names: Ints, times: Ints) -> Ints | None:
    """Where each repeat begins, if one exact cycle makes up most of the sequence.

    The cycle must reach one end of the sequence. A loop has set-up or tear-down; the identical
    layers of a single forward pass have something on both sides, and are not steps.
    """
    count = len(names)
    if count < _FEWEST_REPEATS:
        return None
    middle = count // 2
    core = names[count // 5 : count - count // 5]
    tally = np.bincount(core)
    rarest = np.where(tally > 0, tally, count + 1).argmin()
    places = np.flatnonzero(names == rarest)
    anchor = core.tolist().index(rarest) + count // 5
    for period in np.unique(np.abs(places - anchor))[1:_MOST_PERIODS_TRIED].tolist():
        if period * _FEWEST_REPEATS > count:
            break
        breaks = np.flatnonzero(names[period:] != names[:-period])
        before, after = (
            breaks[breaks < middle - period // 2],
            breaks[breaks >= middle - period // 2],
        )
        if len(before) and len(after):
            continue
        first = int(before[-1]) + 1 if len(before) else 0
        stop = int(after[0]) + period if len(after) else count
        if stop - first >= max(_LEAST_SHARE * count, _FEWEST_REPEATS * period):
            starts = np.arange(first, stop, period)
            return starts if _is_steady(np.diff(times[starts])) else None
    return None


def _is_steady(lengths: Ints) -> bool:
    """A loop keeps a pace; a server that handles requests as they come does not."""
    typical = np.median(lengths)
    spread = np.median(np.abs(lengths - typical))
    return bool(lengths.min() > 0 and typical >= _SHORTEST_STEP and spread <= typical / 4)
