"""The change of the mean step, and its 95% confidence interval. Times are in nanoseconds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np

from steplens.analysis.step_profile.model import RunTiming
from steplens.analysis.step_profile.samples import (
    MIN_AUTOCORRELATION,
    mean_variance_ratio,
    robust_deviation,
)
from steplens.core.arrays import Floats
from steplens.core.records import dataclass
from steplens.core.student_t import t_quantile
from steplens.core.versions import Self

NORMAL_95 = 1.96
MIN_USEFUL_STEPS = 30
_TAIL = 0.025
_MAX_RUNS = 200
# A margin of this share of a change is narrow enough to confirm it most times.
_MAX_MARGIN_SHARE = 0.7
# However steady its steps are, a run is taken to differ from the next by this share of the step.
_MIN_BETWEEN_RUNS_SHARE = 0.003
_MAX_AUTOCORRELATION = 0.9
# Steps that resemble each other also tell less about their own spread.
_FREEDOM_PER_STEP = 0.7
_MIN_CYCLES = 4
_MAX_CYCLE_STEPS = 16
_MAX_CYCLE_RESIDUAL_SHARE = 0.1
_MIN_SPIKE_DEVIATIONS = 8
_MIN_STEPS_FOR_SPIKES = 15


@dataclass(frozen=True)
class _StepVariance:
    """The variance of one run's steps, in parts that affect their mean differently."""

    count: int
    usual: float
    of_spikes: float  # Spikes do average away, and say nothing about other runs.
    autocorrelation: float
    of_cycle: float = 0  # What a last, partial cycle adds to the variance of the mean.

    @classmethod
    def of(cls, steps: Floats) -> Self:
        # A pattern that repeats, as with gradient accumulation, is no noise.
        for period in range(2, min(len(steps) // _MIN_CYCLES, _MAX_CYCLE_STEPS) + 1):
            cycle = np.array([steps[first::period].mean() for first in range(period)])
            residual = steps - np.resize(cycle, len(steps))
            if residual.var() < _MAX_CYCLE_RESIDUAL_SHARE * steps.var():
                rest = cls.of(residual)
                unbiased = rest.usual * (len(steps) - 1) / (len(steps) - period)
                of_cycle = float(steps.mean() - cycle.mean()) ** 2
                return replace(rest, usual=unbiased, of_cycle=of_cycle)
        usual = steps
        if len(steps) >= _MIN_STEPS_FOR_SPIKES:
            fence = _MIN_SPIKE_DEVIATIONS * robust_deviation(steps)
            usual = steps[np.abs(steps - np.median(steps)) <= fence]
        centred = usual - usual.mean()
        observed = centred[1:] @ centred[:-1] / (centred @ centred or 1)
        autocorrelation = float(np.clip(observed, MIN_AUTOCORRELATION, _MAX_AUTOCORRELATION))
        variance = float(usual.var(ddof=1))
        of_spikes = max(float(steps.var(ddof=1)) - variance, 0)
        return cls(len(steps), variance, of_spikes, round(autocorrelation, 2))

    def of_mean(self, count: int) -> float:
        """The variance of the mean of `count` such steps."""
        ratio = mean_variance_ratio(count, self.autocorrelation)
        return self.usual * ratio + self.of_spikes / count + self.of_cycle


class StepTimes:
    """The steps of each run of one side. Every run counts the same in the mean."""

    def __init__(self, timings: Sequence[RunTiming], with_stalls: bool) -> None:
        self.runs = [
            np.array(run.steps_ns + run.stalls_ns if with_stalls else run.steps_ns, float)
            for run in timings
            if run.steps_ns
        ]
        self.steps = sum(map(len, self.runs))
        self.means = np.array([steps.mean() for steps in self.runs])
        self.mean = fmean(self.means)

    @cached_property
    def _variances(self) -> list[_StepVariance]:
        return [_StepVariance.of(steps) for steps in self.runs if len(steps) > 1]

    def variance(self, runs: int, min_steps: int) -> tuple[float, float]:
        """The variance of the mean of so many runs like these, and its degrees of freedom."""
        variance = freedom = 0.0
        for run in self._variances:
            count = max(run.count, min_steps)
            variance += run.of_mean(count) / len(self.runs)
            freedom += _FREEDOM_PER_STEP * (count - 1) * runs / len(self.runs)
        return max(variance, (_MIN_BETWEEN_RUNS_SHARE * self.mean) ** 2) / runs, freedom or math.inf

    @property
    def naive_variance(self) -> float:
        """The variance of the mean if all steps were independent."""
        total = sum((run.usual + run.of_spikes) / run.count for run in self._variances)
        return total / len(self.runs) ** 2


class ConfidenceInterval:
    """The wider of two intervals: Welch's from the spread of steps, and one from that of runs."""

    def __init__(
        self, old: Sequence[RunTiming], new: Sequence[RunTiming], with_stalls: bool
    ) -> None:
        self.old = StepTimes(old, with_stalls)
        self.new = StepTimes(new, with_stalls)
        self.delta = round(self.new.mean) - round(self.old.mean)
        self.runs_per_side = min(len(self.old.runs), len(self.new.runs))

    @cached_property
    def margin(self) -> float | None:
        """Half the width of the interval. None if a side has a single step."""
        return self._margin(0, 0) if min(self.old.steps, self.new.steps) > 1 else None

    def _margin(self, min_runs: int, min_steps: int) -> float:
        """The margin if each side had at least so many runs, each of at least so many steps."""
        sides = [(side, max(min_runs, len(side.runs))) for side in (self.old, self.new)]
        variances = [side.variance(count, min_steps) for side, count in sides]
        variance = sum(each for each, _ in variances)
        inverse = sum((each / (variance or 1)) ** 2 / freedom for each, freedom in variances)
        by_steps = t_quantile(_TAIL, 1 / max(inverse, 1e-9)) * math.sqrt(variance)
        if not (freedom := len(self.old.runs) + len(self.new.runs) - 2):
            return by_steps
        # A side with one run is taken to vary as the other does, in proportion.
        squares = sum(((side.means / (side.mean or 1) - 1) ** 2).sum() for side, _ in sides)
        variance = squares / freedom * sum(side.mean**2 / count for side, count in sides)
        by_runs = t_quantile(_TAIL, sum(count for _, count in sides) - 2) * math.sqrt(variance)
        return max(by_steps, by_runs)

    def sample_size(self, change: float, machine_margin: float) -> tuple[int, int] | None:
        """The runs per side and steps per run that would confirm a change, or None if too many.

        `machine_margin` holds for one pair of runs, however many steps they have.
        """
        steps = max(MIN_USEFUL_STEPS, *(s.steps // len(s.runs) for s in (self.old, self.new)))
        for runs in range(self.runs_per_side, _MAX_RUNS):
            margin = max(self._margin(runs, steps), machine_margin / math.sqrt(runs))
            if margin <= _MAX_MARGIN_SHARE * abs(change):
                return runs, steps
        return None
