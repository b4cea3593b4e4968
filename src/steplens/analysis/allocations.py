"""The allocations of one device, for the analysis and the diagnoses of memory."""

import numpy as np

from steplens.analysis.selection import in_steps
from steplens.core.arrays import MISSING, Ints
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.schema import Allocations

MIN_STEPS = 3
"""So many steps are needed to tell steady growth from a single rise."""
# Less than this a step would take a million steps to fill a GPU.
MIN_LEAK_BYTES = 32_000


def device_allocations(tables: Tables, device: str) -> Allocations:
    """The allocations and frees of one device whose size is known."""
    table = tables.allocations
    return table.filter(table.device.is_in(device) & (table.bytes != MISSING))


def next_at_address(allocations: Allocations) -> Ints:
    """For each row, the next one with its address; the number of rows if there is none."""
    by_address = np.argsort(allocations.address, kind="stable")
    ends = np.full(len(allocations), len(allocations))
    reused = allocations.address[by_address[1:]] == allocations.address[by_address[:-1]]
    ends[by_address[:-1][reused]] = by_address[1:][reused]
    return ends


def net_allocated_bytes(allocations: Allocations) -> Ints:
    """The bytes allocated and not yet freed after each row, counted from the capture's start.

    The profiler misses a free on a thread that it does not follow, such as Gloo's. Such a block is
    known to be free once its address is allocated again.
    """
    changes = allocations.bytes.astype(np.int64)
    ends = next_at_address(allocations)
    blocks = np.flatnonzero((changes > 0) & (allocations.address > 0) & (ends < len(allocations)))
    blocks = blocks[changes[ends[blocks]] > 0]
    changes[ends[blocks]] -= allocations.bytes[blocks]
    return np.cumsum(changes)


def step_ends(tables: Tables, wanted: NumberSet | None) -> Ints:
    """The ends of the complete steps: the times at which levels of memory can be compared."""
    steps = tables.steps
    is_counted = steps.complete & ~steps.is_pause & in_steps(steps.step, wanted)
    return np.unique(steps.host_end_ns[is_counted])
