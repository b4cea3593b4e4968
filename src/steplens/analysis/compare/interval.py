"""The change of the mean step, and how far off that may be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from steplens.analysis.ledger.model import Timing
from steplens.analysis.ledger.noise import LEAST_BETWEEN_RUNS, independent_steps, variance_share
from steplens.core.arrays import Floats
from steplens.core.student import t_quantile

_TAIL, NORMAL_95 = 0.025, 1.96
_USEFUL_STEPS, _MOST_RUNS = 30, 1000
# An interval of this share of a change is narrow enough to show it most times.
_CLEARLY = 0.7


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

    @property
    def mean(self) -> float:
        return fmean(self.means)

    def within(self, at_least: int = 0) -> tuple[float, float]:
        """The variance that the steps' spread leaves in the mean, and its degrees of freedom."""
        variance = freedom = 0.0
        for steps in (steps for steps in self.runs if len(steps) > 1):
            growth = max(at_least / len(steps), 1)
            count, worth = len(steps) * growth, independent_steps(steps) * growth
            variance += float(steps.var(ddof=1)) * variance_share(count, worth)
            freedom += count - 1
        return variance / len(self.runs) ** 2, freedom


@dataclass(frozen=True)
class Interval:
    """It is the wider of two: one from the spread of steps, and one from that of whole runs."""

    old: Side
    new: Side

    @property
    def delta(self) -> float:
        return self.new.mean - self.old.mean

    @property
    def margin(self) -> float | None:
        """Half the width of a 95% interval. None if a side shows no spread at all."""
        if min(self.old.steps, self.new.steps) < 2:
            return None
        counts = (len(self.old.runs), len(self.new.runs))
        return max(self._by_steps(counts), self._by_runs(counts))

    def _by_steps(self, counts: tuple[int, int], steps: int = 0) -> float:
        spreads, floor = [], 0.0
        for side, count in zip((self.old, self.new), counts, strict=True):
            (variance, freedom), growth = side.within(steps), count / len(side.runs)
            spreads += [(variance / growth, freedom * growth)] * (variance > 0)
            floor += (LEAST_BETWEEN_RUNS * side.mean) ** 2 / count
        variance = sum(each for each, _ in spreads)
        welch = variance**2 / sum(v**2 / freedom for v, freedom in spreads) if spreads else 1
        return math.sqrt(t_quantile(_TAIL, welch) ** 2 * variance + NORMAL_95**2 * floor)

    def _by_runs(self, counts: tuple[int, int]) -> float:
        """A side with one run is taken to vary as the other does, in proportion."""
        sides = (self.old, self.new)
        if not (freedom := sum(len(side.runs) - 1 for side in sides)):
            return 0
        squares = sum(((side.means / (side.mean or 1) - 1) ** 2).sum() for side in sides)
        scale = sum(side.mean**2 / count for side, count in zip(sides, counts, strict=True))
        return t_quantile(_TAIL, sum(counts) - 2) * math.sqrt(squares / freedom * scale)

    def to_record(self, change: float, one_pair_margin: float = 0) -> tuple[int, int] | None:
        """Runs a side, and steps a run, that would show such a change. None if too many."""
        sides = (self.old, self.new)
        steps = max(_USEFUL_STEPS, *(round(side.steps / len(side.runs)) for side in sides))
        for runs in range(min(len(side.runs) for side in sides), _MOST_RUNS):
            counts = (max(runs, len(self.old.runs)), max(runs, len(self.new.runs)))
            margins = [self._by_steps(counts, steps), self._by_runs(counts)]
            if one_pair_margin:
                margins += [
                    one_pair_margin / NORMAL_95 * t_quantile(_TAIL, 2 * runs - 2) / runs**0.5
                ]
            if max(margins) <= _CLEARLY * abs(change):
                return runs, steps
        return None


def interval_of(old: Sequence[Timing], new: Sequence[Timing]) -> tuple[Interval, Interval, bool]:
    """Without stalls and with them; and whether they recur enough to be part of the change."""
    usual, every = (Interval(Side.of(old, both), Side.of(new, both)) for both in (False, True))
    margin = every.margin
    # More steps do pin down how often stalls come, so only the plain error counts here.
    plain = math.sqrt(
        sum(
            steps.var(ddof=1) / len(steps) / len(side.runs) ** 2
            for side in (every.old, every.new)
            for steps in side.runs
            if len(steps) > 1
        )
    )
    return usual, every, margin is not None and abs(every.delta - usual.delta) > 2.5 * plain
