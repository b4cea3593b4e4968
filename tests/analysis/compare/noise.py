"""Step times with known noise, as shares of the step. Each has a deviation of about 1."""

import numpy as np


def normal(rng, steps):
    return rng.normal(size=steps)


def skewed(rng, steps):
    return (rng.lognormal(sigma=0.8, size=steps) - 1.377) / 1.304


def wandering(rng, steps, correlation=0.5):
    values = [rng.normal()]
    for shock in rng.normal(size=steps - 1):
        values.append(correlation * values[-1] + shock * (1 - correlation**2) ** 0.5)
    return np.array(values)


def wandering_slowly(rng, steps):
    return wandering(rng, steps, correlation=0.7)


def warming(rng, steps):
    """Each run drifts at its own rate, as a chip does while it heats up."""
    return 0.8 * rng.normal(size=steps) + np.linspace(0, 2, steps) * rng.uniform(0.5, 1.5)


def with_outliers(rng, steps):
    return rng.normal(size=steps) + (rng.random(steps) < 0.05) * rng.uniform(10, 200, steps)


def cold_start(rng, steps):
    return rng.normal(size=steps) + 300 * 0.1 ** np.arange(steps)


def with_run_offset(rng, steps):
    return rng.normal(size=steps) + 0.4 * rng.normal()


SHAPES = [normal, skewed, wandering, warming, with_outliers, cold_start]
# These move a run's mean so far that even a test that knew them would find only 93% and 90%.
HARD_SHAPES = [wandering_slowly, with_run_offset]
