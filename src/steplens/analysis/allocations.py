"""The lives of one device's blocks of memory."""

import numpy as np

from steplens.analysis.selection import in_steps
from steplens.core.arrays import MISSING, Ints
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.schema import Allocations

MIN_STEPS = 3
"""To tell growth from a single rise."""
# Less than this a step would take a million steps to fill a GPU.
SMALLEST_LEAK = 32_000


def allocations_on(tables: Tables, device: str) -> Allocations:
    every = tables.allocations
    return every.take(np.flatnonzero(every.device.where(device.__eq__) & (every.bytes != MISSING)))


def ended_at(own: Allocations) -> Ints:
    """For each row, the next one with its address; the number of rows if there is none."""
    by_address = np.argsort(own.address, kind="stable")
    ends = np.full(len(own), len(own))
    reused = own.address[by_address[1:]] == own.address[by_address[:-1]]
    ends[by_address[:-1][reused]] = by_address[1:][reused]
    return ends


def step_ends(tables: Tables, chosen: NumberSet | None) -> Ints:
    """The instants at which levels can be compared."""
    steps = tables.steps
    counted = steps.complete & ~steps.is_pause & in_steps(steps.step, chosen)
    return np.unique(steps.host_end_ns[counted])
