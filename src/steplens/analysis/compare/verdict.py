"""Whether a change is real."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from steplens.analysis.compare.attribution import Attribution
from steplens.analysis.compare.interval import USEFUL_STEPS, Interval
from steplens.analysis.compare.likeness import Likeness, likeness_of
from steplens.analysis.compare.machine import Machine, suspect_machine
from steplens.analysis.ledger.model import Ledger

SAME_WITHIN = 0.02
_RUNS_TO_CLEAR_THE_MACHINE = 3
# In standard errors. One stall moves the mean by about one, however long it is.
_RECURRING, _SEVERAL = 2.5, 1.5


@dataclass(frozen=True)
class ToRecord:
    """On each side, in all."""

    runs: int
    steps: int


@dataclass(frozen=True)
class Verdict:
    """For two ledgers that both have a timeline."""

    old: Ledger
    new: Ledger

    @cached_property
    def usual(self) -> Interval:
        return Interval.of(self.old.runs, self.new.runs, with_stalls=False)

    @cached_property
    def every(self) -> Interval:
        return Interval.of(self.old.runs, self.new.runs, with_stalls=True)

    @cached_property
    def with_stalls(self) -> bool:
        """They count if they come so much more on one side that it is no accident."""
        return self._stalls_move_it(_RECURRING)

    def _stalls_move_it(self, errors: float) -> bool:
        error = math.sqrt(self.every.old.plain_variance + self.every.new.plain_variance)
        return abs(self.every.delta - self.usual.delta) > errors * error

    @property
    def between_delta(self) -> int:
        """The change of the time that lies in no step."""
        old, new = (
            fmean(r.between_ns for r in each.runs if r.steps_ns) for each in (self.old, self.new)
        )
        return round(new) - round(old)

    @property
    def most_ns(self) -> int | None:
        """What the slowdown cannot be said to stay under, with all that was left out."""
        if self.margin is None or self.doubt not in (None, "noise"):
            return None
        return max(self.interval.delta + self.margin, self.every.delta) + max(self.between_delta, 0)

    @property
    def interval(self) -> Interval:
        return self.every if self.with_stalls else self.usual

    @property
    def has_steps(self) -> bool:
        return "window" not in (self.old.step_source, self.new.step_source)

    @property
    def is_one_recording(self) -> bool:
        return self.old.runs == self.new.runs and self.old.cells == self.new.cells

    @cached_property
    def attribution(self) -> Attribution | None:
        if not (self.old.cells and self.new.cells):
            return None
        has_spread = self.has_steps and self.interval.margin is not None
        return Attribution(self.old, self.new, self.with_stalls, has_spread)

    @cached_property
    def likeness(self) -> Likeness:
        return likeness_of(self.attribution) if self.attribution else Likeness()

    @cached_property
    def machine(self) -> Machine:
        if not self.attribution or self.likeness.is_unrelated:
            return Machine()
        return suspect_machine(self.attribution, self.interval.delta)

    @cached_property
    def margin(self) -> int | None:
        """With several runs a side, their spread shows what the machine does."""
        if not self.has_steps or (margin := self.interval.margin) is None:
            return None
        if self.is_one_recording:
            return 0
        return round(max(margin, self.machine.margin_ns * (self.interval.fewest_runs == 1)))

    @property
    def tolerance(self) -> float:
        return SAME_WITHIN * min(self.interval.old.mean, self.interval.new.mean)

    @cached_property
    def doubt(self) -> str | None:
        """Why the verdict is `unsure`, if it is."""
        change, margin = abs(self.interval.delta), self.margin or 0
        is_within = change <= margin
        is_reversed = self.every.delta * self.interval.delta < 0 and self._stalls_move_it(_SEVERAL)
        doubts = {
            "no_steps": not self.has_steps,
            "unrelated": self.likeness.is_unrelated,
            "few_steps": self.margin is None,
            "incomplete": not (self.old.is_complete and self.new.is_complete),
            "machine": self.machine.is_likely and self.interval.fewest_runs == 1,
            "noise": is_within and change + margin > self.tolerance,
            "stalls": (is_within or is_reversed) and abs(self.every.delta) > self.tolerance,
        }
        return next((name for name, holds in doubts.items() if holds), None)

    @property
    def word(self) -> str:
        if self.doubt:
            return "unsure"
        if abs(self.interval.delta) <= (self.margin or 0):
            return "same"
        return "slower" if self.interval.delta > 0 else "faster"

    @property
    def to_record(self) -> ToRecord | None:
        if self.doubt in (None, "unrelated"):
            return None
        if self.doubt not in ("machine", "noise", "stalls"):
            return ToRecord(self.interval.fewest_runs, USEFUL_STEPS)
        interval = self.every if self.doubt == "stalls" else self.interval
        change = max(abs(interval.delta), self.tolerance)
        plan = interval.to_record(change, self.machine.margin_ns * (interval.fewest_runs == 1))
        fewest = _RUNS_TO_CLEAR_THE_MACHINE if self.doubt == "machine" else 1
        return ToRecord(max(plan[0], fewest), plan[1]) if plan else None
