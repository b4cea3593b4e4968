"""Narrowing to some steps."""

import numpy as np

from steplens.core.arrays import Flags, Ints
from steplens.core.numbers import NumberSet
from steplens.store.schema import Steps


def in_steps(step: Ints, steps: NumberSet | None) -> Flags:
    """Which step numbers are chosen. With no choice made, all are, even "no step"."""
    chosen = np.full(len(step), steps is None)
    for first, last in steps.ranges if steps else ():
        chosen |= (step >= first) & (step <= last)
    return chosen


def steps_on(steps: Steps, device: str, chosen: NumberSet | None) -> Steps:
    return steps.take(
        np.flatnonzero(steps.device.where(device.__eq__) & in_steps(steps.step, chosen))
    )
