"""Whether a change is real."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from steplens.analysis.compare.attribution import Attribution
from steplens.analysis.compare.interval import USEFUL_STEPS, Interval
from steplens.analysis.compare.likeness import Likeness, likeness_of
from steplens.analysis.compare.machine import Machine, suspect_machine
from steplens.analysis.step_profile.model import Ledger

SAME_WITHIN = 0.02
# In a baseline of version 1: the share of a step that may lie between markers, and how far its
# steps may differ before they look like those of several ranks in one file.
_MAX_BETWEEN = 0.005
_MAX_SPREAD = 10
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

    @cached_property
    def has_unlike_steps(self) -> bool:
        """Whether a side's steps come from version 1, and may not be what the other's are."""
        sides = (self.old, self.new)
        if not any(each.has_old_steps for each in sides) or self.is_one_recording:
            return False
        if len({each.settings.get("world_size") for each in sides}) > 1:
            return True
        return not all(self._has_plain_steps(each) for each in sides)

    def _has_plain_steps(self, side: Ledger) -> bool:
        """Version 1 was right about a profiler's own steps, with one rank a file and one run."""
        if not side.has_old_steps:
            return side.has_plain_steps
        for run in (run for run in side.runs if run.steps_ns):
            usual = median(run.steps_ns)
            halves = run.steps_ns[: len(run.steps_ns) // 2], run.steps_ns[len(run.steps_ns) // 2 :]
            drift = abs(median(halves[0] or [usual]) - median(halves[1]))
            if (
                run.between_ns > _MAX_BETWEEN * usual
                or max(run.steps_ns) > _MAX_SPREAD * min(run.steps_ns)
                or drift > max(abs(self.interval.delta), self.tolerance)
            ):
                return False
        return side.step_source == "marker"

    @property
    def has_other_kinds(self) -> bool:
        kinds = {self.old.step_kind, self.new.step_kind}
        return len(kinds) > 1 and None not in kinds

    @property
    def most_ns(self) -> int | None:
        """What the slowdown cannot be said to stay under, with all that was left out."""
        if self.margin is None or self.doubt not in (None, "noise"):
            return None
        return max(self.interval.delta + self.margin, self.every.delta)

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
            "old_baseline": self.has_unlike_steps,
            "no_steps": not self.has_steps,
            "unrelated": self.likeness.is_unrelated,
            "other_kinds": self.has_other_kinds,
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
        if self.doubt in (None, "unrelated", "old_baseline", "other_kinds"):
            return None
        if self.doubt not in ("machine", "noise", "stalls"):
            return ToRecord(self.interval.fewest_runs, USEFUL_STEPS)
        interval = self.every if self.doubt == "stalls" else self.interval
        change = max(abs(interval.delta), self.tolerance)
        plan = interval.to_record(change, self.machine.margin_ns * (interval.fewest_runs == 1))
        fewest = _RUNS_TO_CLEAR_THE_MACHINE if self.doubt == "machine" else 1
        return ToRecord(max(plan[0], fewest), plan[1]) if plan else None
