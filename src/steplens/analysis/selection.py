"""Narrowing to some steps."""

from collections.abc import Sequence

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


def counted(complete: Sequence[Flags]) -> list[Flags]:
    """Of the steps of a rank's captures, those to average: the complete ones, if it has any."""
    has_complete = any(each.any() for each in complete)
    return [each if has_complete else ~each for each in complete]


def steps_on(steps: Steps, device: str, chosen: NumberSet | None) -> Steps:
    return steps.take(
        np.flatnonzero(steps.device.where(device.__eq__) & in_steps(steps.step, chosen))
    )
