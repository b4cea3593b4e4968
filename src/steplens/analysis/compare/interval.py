"""The change of the mean step, and how far off that may be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from steplens.analysis.step_profile.model import Timing
from steplens.analysis.step_profile.noise import MIN_BETWEEN_RUNS, Spread
from steplens.core.arrays import Floats
from steplens.core.student import t_quantile

NORMAL_95, _TAIL = 1.96, 0.025
USEFUL_STEPS, _MAX_RUNS = 30, 200
# An interval of this share of a change is narrow enough to show it most times.
_CLEARLY = 0.7
# Steps that resemble each other also tell less about their own spread.
_FREEDOM_A_STEP = 0.7


@dataclass(frozen=True)
class Side:
    runs: list[Floats]

    @classmethod
    def of(cls, timings: Sequence[Timing], with_stalls: bool) -> Self:
        runs = (each.steps_ns + each.stalls_ns * with_stalls for each in timings if each.steps_ns)
        return cls([np.array(steps, float) for steps in runs])

    @property
    def steps(self) -> int:
        return sum(map(len, self.runs))

    @cached_property
    def means(self) -> Floats:
        return np.array([steps.mean() for steps in self.runs])

    @cached_property
    def mean(self) -> float:
        return fmean(self.means)

    @cached_property
    def _spreads(self) -> list[Spread]:
        return [Spread.of(steps) for steps in self.runs if len(steps) > 1]

    def variance(self, runs: int, steps: int = 0) -> tuple[float, float]:
        """Of the mean of so many runs of at least so many steps; and its degrees of freedom."""
        variance = freedom = 0.0
        for spread in self._spreads:
            count = max(spread.count, steps)
            variance += spread.of_mean(count) / len(self.runs)
            freedom += _FREEDOM_A_STEP * (count - 1) * runs / len(self.runs)
        least = (MIN_BETWEEN_RUNS * self.mean) ** 2
        return max(variance, least) / runs, freedom or math.inf

    @property
    def plain_variance(self) -> float:
        """As if all steps were independent."""
        each = ((spread.usual + spread.of_spikes) / spread.count for spread in self._spreads)
        return sum(each) / len(self.runs) ** 2


@dataclass(frozen=True)
class Interval:
    """It is the wider of two: one from the spread of steps, and one from that of whole runs."""

    old: Side
    new: Side

    @classmethod
    def of(cls, old: Sequence[Timing], new: Sequence[Timing], with_stalls: bool) -> Self:
        return cls(Side.of(old, with_stalls), Side.of(new, with_stalls))

    @property
    def delta(self) -> int:
        return round(self.new.mean) - round(self.old.mean)

    @property
    def fewest_runs(self) -> int:
        return min(len(self.old.runs), len(self.new.runs))

    @cached_property
    def margin(self) -> float | None:
        """Half the width of a 95% interval. None if a side has a single step."""
        return self._margin(0, 0) if min(self.old.steps, self.new.steps) > 1 else None

    def _margin(self, runs: int, steps: int) -> float:
        sides = [(side, max(runs, len(side.runs))) for side in (self.old, self.new)]
        spreads = [side.variance(count, steps) for side, count in sides]
        variance = sum(each for each, _ in spreads)
        inverse = sum((each / (variance or 1)) ** 2 / freedom for each, freedom in spreads)
        by_steps = t_quantile(_TAIL, 1 / max(inverse, 1e-9)) * math.sqrt(variance)
        if not (freedom := len(self.old.runs) + len(self.new.runs) - 2):
            return by_steps
        # A side with one run is taken to vary as the other does, in proportion.
        squares = sum(((side.means / (side.mean or 1) - 1) ** 2).sum() for side, _ in sides)
        variance = squares / freedom * sum(side.mean**2 / count for side, count in sides)
        by_runs = t_quantile(_TAIL, sum(count for _, count in sides) - 2) * math.sqrt(variance)
        return max(by_steps, by_runs)

    def to_record(self, change: float, machine: float = 0) -> tuple[int, int] | None:
        """Runs a side, and steps a run, that would show such a change. None if too many.

        `machine` is a margin that holds for one pair of runs, however many steps they have.
        """
        steps = max(USEFUL_STEPS, *(side.steps // len(side.runs) for side in (self.old, self.new)))
        for runs in range(self.fewest_runs, _MAX_RUNS):
            if max(self._margin(runs, steps), machine / math.sqrt(runs)) <= _CLEARLY * abs(change):
                return runs, steps
        return None
