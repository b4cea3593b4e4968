"""Aligns the captures' clocks: the ranks of a collective leave it at about the same instant."""

from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.calls import Calls
from steplens.analysis.distributed.components import components
from steplens.core.arrays import Flags, Ints, greatest, medians, runs

_MIN_FOR_SPREAD = 3


@dataclass(frozen=True)
class Clocks:
    """A value per capture."""

    offset: Ints
    """How far its clock is ahead of its root's."""
    error: Ints
    root: Ints
    """The first capture that collectives tie it to, directly or through others."""


def align(calls: Calls, instance: Ints, synchronises: Flags, captures: int) -> Clocks:
    offset, error = np.zeros(captures, np.int64), np.zeros(captures, np.int64)
    paired = np.flatnonzero(instance >= 0)
    example = np.zeros(int(instance.max(initial=0)) + 1, calls.part.dtype)
    example[instance[paired]] = calls.part[paired]
    root = components(calls.part[paired], example[instance[paired]], captures)
    is_aligned = root == np.arange(captures)
    # A send and its receive end less closely together, so they are the last resort.
    tiers = [paired[usable[paired]] for usable in (synchronises, ~synchronises)]
    while not is_aligned.all():
        rings = (_next_ring(calls, instance, rows, is_aligned, offset, error) for rows in tiers)
        is_aligned[next(filter(None, rings))] = True
    return Clocks(offset, error, root)


def _next_ring(
    calls: Calls, instance: Ints, rows: Ints, is_aligned: Flags, offset: Ints, error: Ints
) -> list[int]:
    """Aligns the captures that share a collective with one that is aligned, and lists them."""
    size, known = int(instance.max()) + 1, rows[is_aligned[calls.part[rows]]]
    shift = offset[calls.part[known]]
    usual_end = medians(instance[known], calls.end[known] - shift, size)
    example = greatest(instance[known], calls.start[known] - shift, size)
    rows = rows[~is_aligned[calls.part[rows]] & (example[instance[rows]] >= 0)]
    reached = []
    for capture in runs(calls.part[rows]):
        own = rows[capture]
        other = known[example[instance[own]]]
        ahead = np.sort(calls.end[own] - usual_end[instance[own]])
        part, middle = int(calls.part[own[0]]), int(np.median(ahead))
        if len(own) >= _MIN_FOR_SPREAD:
            # The order statistics that hold the median 19 times in 20, or else the extremes.
            outer = max(int(len(own) / 2 - 0.98 * len(own) ** 0.5), 0)
            doubt = max(middle - ahead[outer], ahead[-1 - outer] - middle)
        else:
            # All that is certain is that the two were inside the call at the same time.
            doubt = np.maximum(*(calls.end[r] - calls.start[r] for r in (own, other))).min()
        offset[part], error[part] = middle, doubt + error[calls.part[other]].min()
        reached.append(part)
    return reached
