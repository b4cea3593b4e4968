"""How far the mean of one run can be trusted."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from steplens.core.arrays import Floats

# One run cannot show how runs differ, and more steps do not average that away. They are taken to
# differ by this share of the steps' own deviation, and by at least this share of the step.
BETWEEN_RUNS, MIN_BETWEEN_RUNS = 0.43, 0.003
# Nor can a few steps show how much each resembles the last, so a correlation is assumed.
_DRIFTS = (0.7, 0.9)
_MIN_CYCLES, _LONGEST_CYCLE, _UNEXPLAINED = 4, 16, 0.1
_MAD_TO_DEVIATION, _SPIKE, _MIN_TO_SEE_SPIKES = 1.4826, 8, 15


def mean_variance(steps: Floats) -> Floats:
    """The variance of the mean along the last axis."""
    if (count := steps.shape[-1]) < 2:
        return np.zeros(steps.shape[:-1])
    return np.asarray(steps.var(axis=-1, ddof=1) * variance_share(count))


@cache
def variance_share(count: int, drift: float = _DRIFTS[0]) -> float:
    """The variance of a run's mean over that of its steps.

    Drift is one of the ways in which runs differ, so only the larger of the two counts. It widens
    the mean's spread and hides part of the steps' own.
    """
    lags = np.arange(1, count)
    of_mean = float(1 + 2 * ((1 - lags / count) * drift**lags).sum()) / count
    return max(of_mean / (1 - of_mean) * (count - 1) / count, 1 / count + BETWEEN_RUNS**2)


def robust_deviation(steps: Floats) -> float:
    return float(_MAD_TO_DEVIATION * np.median(np.abs(steps - np.median(steps))))


def _cycle_of(steps: Floats) -> Floats | None:
    """A pattern that repeats, as with gradient accumulation, is no noise."""
    for period in range(2, min(len(steps) // _MIN_CYCLES, _LONGEST_CYCLE) + 1):
        cycle = np.array([steps[first::period].mean() for first in range(period)])
        if (steps - np.resize(cycle, len(steps))).var() < _UNEXPLAINED * steps.var():
            return cycle
    return None


@dataclass(frozen=True)
class Spread:
    """The variance of a run's steps. Spikes do average away, and say nothing about other runs."""

    count: int
    usual: float
    of_spikes: float
    drift: float
    """The correlation of each step with the next."""
    of_cycle: float = 0
    """What a last, partial cycle adds to the variance of the mean."""

    @classmethod
    def of(cls, steps: Floats) -> Self:
        if (cycle := _cycle_of(steps)) is not None:
            rest = cls.of(steps - np.resize(cycle, len(steps)))
            unbiased = rest.usual * (len(steps) - 1) / (len(steps) - len(cycle))
            return replace(rest, usual=unbiased, of_cycle=float(steps.mean() - cycle.mean()) ** 2)
        usual = steps
        if len(steps) >= _MIN_TO_SEE_SPIKES:
            usual = steps[np.abs(steps - np.median(steps)) <= _SPIKE * robust_deviation(steps)]
        centred = usual - usual.mean()
        drift = np.clip(centred[1:] @ centred[:-1] / (centred @ centred or 1), *_DRIFTS)
        variance, whole = float(usual.var(ddof=1)), float(steps.var(ddof=1))
        return cls(len(steps), variance, max(whole - variance, 0), round(float(drift), 2))

    def of_mean(self, count: int) -> float:
        return (
            self.usual * variance_share(count, self.drift) + self.of_spikes / count + self.of_cycle
        )
