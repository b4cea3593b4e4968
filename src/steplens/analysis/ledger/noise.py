"""How far the mean of one run can be trusted."""

import numpy as np

from steplens.core.arrays import Floats

# One run cannot show how runs differ, and more steps do not average that away. They are taken to
# differ by this share of the steps' own deviation, and by this share of the step besides.
BETWEEN_RUNS, LEAST_BETWEEN_RUNS = 0.5, 0.003


def mean_variance(steps: Floats, worth: float | None = None) -> Floats:
    """The variance of the mean along the last axis. `worth` is in independent steps."""
    count = steps.shape[-1]
    if count < 2:
        return np.zeros(steps.shape[:-1])
    return np.asarray(steps.var(axis=-1, ddof=1) * variance_share(count, worth or count))


def variance_share(count: float, worth: float) -> float:
    """Drift is one of the ways in which runs differ, so only the larger of the two counts."""
    return max(1 / worth, 1 / count + BETWEEN_RUNS**2)


def independent_steps(steps: Floats) -> float:
    """Neighbours that resemble each other, as when a machine warms up, tell less."""
    centred = steps - steps.mean()
    if not (spread := centred @ centred):
        return len(steps)
    # A short series looks less alike than it is.
    likeness = np.clip(centred[1:] @ centred[:-1] / spread + 1 / len(steps), 0, 1)
    return float(max(len(steps) * (1 - likeness) / (1 + likeness), min(len(steps), 2)))
