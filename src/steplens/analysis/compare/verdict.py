"""Decides whether a change in step time is real, and whether a change passes a gate."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from statistics import median
from typing import Self

from steplens.analysis.compare import confounders
from steplens.analysis.compare.attribution import ChangeAttribution
from steplens.analysis.compare.interval import MIN_USEFUL_STEPS, ConfidenceInterval
from steplens.analysis.step_profile.model import StepProfile
from steplens.core.errors import SteplensError
from steplens.core.units import SIZE_SPELLINGS, TIME_UNITS

# Two runs are the same if the whole interval lies within this share of the step.
MAX_SAME_SHARE = 0.02
# In a baseline of version 1: the share of a step that may lie between markers, and how far its
# steps may differ before they look like those of several ranks in one file.
_MAX_BETWEEN_SHARE = 0.005
_MAX_STEP_RATIO = 10
_MIN_RUNS_TO_RULE_OUT_MACHINE = 3
# How far stalls must move the change, in standard errors, to count in it or to cast doubt on it.
# One stall moves the mean by about one standard error, however long it is.
_MIN_RECURRING_STALL_ERRORS = 2.5
_MIN_DOUBTFUL_STALL_ERRORS = 1.5

_AMOUNT = re.compile(r"\s*\+?(\d{1,15}(?:\.\d+)?|\.\d+)\s*(\S+)\s*")
_UNITS = {"time": TIME_UNITS, "memory": SIZE_SPELLINGS}
_EXAMPLES = {"time": "2% or 3ms", "memory": "5% or 500MB"}


@dataclass(frozen=True)
class RecordingPlan:
    """The runs per side, and the steps per run, that would settle an unsure verdict."""

    runs: int
    steps: int


class Verdict:
    """The judgement of two profiles that both have step times."""

    def __init__(self, old: StepProfile, new: StepProfile) -> None:
        self.old = old
        self.new = new
        self.is_one_recording = old.runs == new.runs and old.costs == new.costs
        self.has_steps = "window" not in (old.step_source, new.step_source)
        self.usual_steps = ConfidenceInterval(old.runs, new.runs, with_stalls=False)
        self.all_steps = ConfidenceInterval(old.runs, new.runs, with_stalls=True)
        # Stalls count if one side has so many more that it is no accident.
        self.with_stalls = self._stalls_move_change(_MIN_RECURRING_STALL_ERRORS)
        self.interval = self.all_steps if self.with_stalls else self.usual_steps
        self.tolerance_ns = MAX_SAME_SHARE * min(self.interval.old.mean, self.interval.new.mean)

    def _stalls_move_change(self, standard_errors: float) -> bool:
        error = math.sqrt(self.all_steps.old.naive_variance + self.all_steps.new.naive_variance)
        return abs(self.all_steps.delta - self.usual_steps.delta) > standard_errors * error

    @cached_property
    def has_incomparable_steps(self) -> bool:
        """Whether a side is a baseline of version 1 whose steps may not be what the other's are."""
        if not (self.old.has_old_steps or self.new.has_old_steps) or self.is_one_recording:
            return False
        if self.old.settings.get("world_size") != self.new.settings.get("world_size"):
            return True
        return not (self._has_plain_steps(self.old) and self._has_plain_steps(self.new))

    def _has_plain_steps(self, side: StepProfile) -> bool:
        """Version 1 was right about a profiler's own steps, with one rank a file and one run."""
        if not side.has_old_steps:
            return side.has_plain_steps
        for run in (run for run in side.runs if run.steps_ns):
            usual = median(run.steps_ns)
            half = len(run.steps_ns) // 2
            drift = abs(median(run.steps_ns[:half] or [usual]) - median(run.steps_ns[half:]))
            if (
                run.between_ns > _MAX_BETWEEN_SHARE * usual
                or max(run.steps_ns) > _MAX_STEP_RATIO * min(run.steps_ns)
                or drift > max(abs(self.interval.delta), self.tolerance_ns)
            ):
                return False
        return side.step_source == "marker"

    @cached_property
    def attribution(self) -> ChangeAttribution | None:
        if not (self.old.costs and self.new.costs):
            return None
        has_margins = self.has_steps and self.interval.margin is not None
        return ChangeAttribution(self.old, self.new, self.with_stalls, has_margins)

    @cached_property
    def workloads(self) -> confounders.WorkloadMatch:
        if not self.attribution:
            return confounders.WorkloadMatch()
        return confounders.match_workloads(self.attribution)

    @cached_property
    def machine(self) -> confounders.MachineEffect:
        if not self.attribution or self.workloads.is_unrelated:
            return confounders.MachineEffect()
        return confounders.estimate_machine_effect(self.attribution, self.interval.delta)

    @property
    def _machine_margin_ns(self) -> float:
        """With several runs a side, their spread already shows what the machine does."""
        return self.machine.margin_ns if self.interval.runs_per_side == 1 else 0

    @cached_property
    def margin_ns(self) -> int | None:
        """Half the width of the reported interval, or None if there are too few steps for one."""
        if not self.has_steps or (margin := self.interval.margin) is None:
            return None
        return 0 if self.is_one_recording else round(max(margin, self._machine_margin_ns))

    @property
    def upper_bound_ns(self) -> int | None:
        """The most that the step may have grown, stalls included. None if that cannot be said."""
        if self.margin_ns is None or self.reason not in (None, "noise"):
            return None
        return max(self.interval.delta + self.margin_ns, self.all_steps.delta)

    @cached_property
    def reason(self) -> str | None:
        """Why the verdict is `unsure`, or None if it is not."""
        change = abs(self.interval.delta)
        margin = self.margin_ns or 0
        with_stalls = self.all_steps.delta
        is_reversed = with_stalls * self.interval.delta < 0
        is_reversed &= self._stalls_move_change(_MIN_DOUBTFUL_STALL_ERRORS)
        reasons = {
            "old_baseline": self.has_incomparable_steps,
            "no_steps": not self.has_steps,
            "unrelated": self.workloads.is_unrelated,
            "other_kinds": len({self.old.step_kind, self.new.step_kind} - {None}) > 1,
            "few_steps": self.margin_ns is None,
            "incomplete": not (self.old.is_complete and self.new.is_complete),
            "machine": self.machine.is_likely and self.interval.runs_per_side == 1,
            "noise": change <= margin and change + margin > self.tolerance_ns,
            "stalls": (change <= margin or is_reversed) and abs(with_stalls) > self.tolerance_ns,
        }
        return next((name for name, holds in reasons.items() if holds), None)

    @property
    def outcome(self) -> str:
        if self.reason:
            return "unsure"
        if abs(self.interval.delta) <= (self.margin_ns or 0):
            return "same"
        return "slower" if self.interval.delta > 0 else "faster"

    @property
    def recording_plan(self) -> RecordingPlan | None:
        if self.reason in (None, "unrelated", "old_baseline", "other_kinds"):
            return None
        if self.reason not in ("machine", "noise", "stalls"):
            return RecordingPlan(self.interval.runs_per_side, MIN_USEFUL_STEPS)
        interval = self.all_steps if self.reason == "stalls" else self.interval
        change = max(abs(interval.delta), self.tolerance_ns)
        size = interval.sample_size(change, self._machine_margin_ns)
        min_runs = _MIN_RUNS_TO_RULE_OUT_MACHINE if self.reason == "machine" else 1
        return RecordingPlan(max(size[0], min_runs), size[1]) if size else None


@dataclass(frozen=True)
class Gate:
    name: str
    limit: str
    status: str  # "failed", "passed", or "undecided" if the data cannot tell.
    unconfirmed: bool = False  # Undecided, with an estimate over the limit or none: not a pass.


@dataclass(frozen=True)
class GateLimit:
    """By how much "time" or "memory" may grow: a share of the old value, nanoseconds or bytes."""

    name: str
    text: str
    amount: Decimal
    is_share: bool

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        units = {unit.lower(): Decimal(size) for unit, size in _UNITS[name].items()}
        units["%"] = Decimal("0.01")
        match = _AMOUNT.fullmatch(text) if isinstance(text, str) else None
        if not match or match[2].lower() not in units:
            raise SteplensError(f"{text!r} is no limit on {name}; write it as {_EXAMPLES[name]}")
        return cls(name, text.strip(), Decimal(match[1]) * units[match[2].lower()], match[2] == "%")

    def judge(self, old: int | None, delta: int | None, high: int | None, is_real: bool) -> Gate:
        """Fails a real change over the limit, and passes one whose upper bound `high` is within."""
        if old is None or delta is None:
            return Gate(self.name, self.text, "undecided", unconfirmed=True)
        allowed = self.amount * old if self.is_share else self.amount
        if is_real and delta > allowed:
            return Gate(self.name, self.text, "failed")
        if high is not None and high <= allowed:
            return Gate(self.name, self.text, "passed")
        return Gate(self.name, self.text, "undecided", unconfirmed=delta > allowed)
