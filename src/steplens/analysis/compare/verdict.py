"""Decides whether a change in step time is real, and whether a change passes a gate.

Two runs may also differ for reasons other than the code: another workload, or another machine.
"""

import math
import re
from decimal import Decimal
from functools import cached_property
from statistics import median

import numpy as np

from steplens.analysis.compare import pairing
from steplens.analysis.compare.attribution import ChangeAttribution, ChangeRow
from steplens.analysis.compare.batch_sizes import BatchMatch
from steplens.analysis.compare.interval import MIN_USEFUL_STEPS, NORMAL_95, ConfidenceInterval
from steplens.analysis.compare.pairing import Entries, has_both_sides, split_sides, work_ns
from steplens.analysis.step_profile.model import SiteCost, StepPart, StepProfile
from steplens.core.errors import SteplensError
from steplens.core.records import dataclass
from steplens.core.units import SIZE_SPELLINGS, TIME_UNITS, US
from steplens.core.versions import Self
from steplens.taxonomy.kernels import MATRIX_FAMILIES, kernel_family

# Shares of a side's compute.
_MIN_NOTABLE_SHARE = 0.2
_MIN_RELATED_SHARE = 0.5
_MIN_SAME_SHARE = 0.8
_MIN_CONTAINED_SHARE = 0.9
_MIN_OPS_FOR_GROWTH = 3

_MIN_CONTROLS = 10
_MIN_CONTROL_NS = 2 * US
_MIN_MOVE = 0.01
_MIN_MOVED_SHARE = 0.75
_MAX_STANDOUTS = 3
_IQR_TO_DEVIATION = 1.349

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
class WorkloadMatch:
    is_unrelated: bool = False
    is_partial: bool = False  # Each side has much work that the other lacks.
    differing: tuple[ChangeRow, ...] = ()  # Ops with other shapes or counts, if they matter.


def match_workloads(attribution: ChangeAttribution) -> WorkloadMatch:
    """Judges whether two runs do the same job, by how much of each one's compute the other has."""
    keys = [key for key in attribution.pairs if key.part == StepPart.COMPUTE]
    ops = [(attribution.op_rows[key], attribution.pairs[key]) for key in keys]
    work = np.array([list(map(work_ns, split_sides(g))) for _, g in ops], float).reshape(-1, 2)
    if not work.sum(axis=0).all():
        return WorkloadMatch()
    work /= work.sum(axis=0)
    # More layers or microbatches multiply most counts alike.
    logs = [math.log(r.new_calls / r.old_calls) for r, _ in ops if r.old_calls and r.new_calls]
    growth = math.exp(median(logs)) if len(logs) >= _MIN_OPS_FOR_GROWTH else 1
    profiles = (attribution.old, attribution.new)
    less, more = sorted(np.array([_similarity(*op, profiles, growth) for op in ops]) @ work)
    # One side may be the other plus anything.
    if more < _MIN_RELATED_SHARE or (less < _MIN_NOTABLE_SHARE and more < _MIN_CONTAINED_SHARE):
        return WorkloadMatch(is_unrelated=True)
    # No optimization removes every convolution from a model that is made of them.
    convolving = sorted(map(_convolution_share, profiles))
    if convolving[0] == 0 and convolving[1] > _MIN_NOTABLE_SHARE:
        return WorkloadMatch(is_unrelated=True)
    differs = [has_both_sides(g) and bool(r.old_shapes or not r.has_same_calls) for r, g in ops]
    if (np.array(differs) @ work <= _MIN_NOTABLE_SHARE).any():
        return WorkloadMatch(is_partial=bool(more < _MIN_SAME_SHARE))
    largest_first = np.argsort(-work.min(axis=1), kind="stable").tolist()
    return WorkloadMatch(differing=tuple(ops[at][0] for at in largest_first if differs[at]))


def _compute_costs(profile: StepProfile) -> list[SiteCost]:
    return [cost for cost in profile.costs if cost.site.part == StepPart.COMPUTE]


def _convolution_share(profile: StepProfile) -> float:
    costs = _compute_costs(profile)
    convolving = sum(
        cost.work_ns
        for cost in costs
        if "convolution" in map(kernel_family, filter(None, (cost.site.op, cost.site.kernel)))
    )
    return convolving / (sum(cost.work_ns for cost in costs) or 1)


def _matrix_launches(profile: StepProfile) -> float:
    names = ((c.launches, c.site.kernel or c.site.op or "") for c in _compute_costs(profile))
    return sum(count for count, name in names if kernel_family(name) in MATRIX_FAMILIES)


def _similarity(
    row: ChangeRow, group: Entries, profiles: tuple[StepProfile, StepProfile], growth: float
) -> float:
    """How alike the sides' uses of one op are, from 0 to 1.

    Every model multiplies matrices, so a shared name is not enough. A larger batch keeps the
    counts, and more layers keep the shapes and multiply the counts by about `growth`.
    """
    if not has_both_sides(group):
        return 0
    if row.old_calls is not None and row.new_calls is not None:
        has_shapes = has_both_sides(entry for entry in group if entry.cost.shapes)
        if has_shapes and not any(entry.merged for entry in group):
            return row.has_same_calls or not row.old_shapes
        counts = [row.old_calls, row.new_calls]
    elif len({profile.settings.get("format") for profile in profiles}) > 1:
        return 0
    elif row.op == pairing.COMPILED:
        counts = list(map(_matrix_launches, profiles))
    else:
        # Its ops were replaced by others, so their caller is counted.
        counts = [
            max((c.calls for c in p.costs if c.site.op == row.op), default=0) for p in profiles
        ]
    scaled = (sorted((counts[0] * factor, counts[1])) for factor in (1, growth))
    return max(fewer / more if more else 1 for fewer, more in scaled)


@dataclass(frozen=True)
class MachineEffect:
    margin_ns: float = 0  # By how much the controls say that one pair of runs may differ.
    is_likely: bool = False  # Whether the machine explains half of the change or more.
    controls: int = 0
    moved_share: float = 0  # The share of the controls that moved the way the step did.


def estimate_machine_effect(attribution: ChangeAttribution, delta_ns: int) -> MachineEffect:
    """How much of a change in step time the machine may have caused.

    Ops that the host times, and that do the same work on both sides, are controls. A change to the
    code moves a few of them; a busy, throttled or different machine moves most.
    """
    on_host = attribution.old.on_host and attribution.new.on_host
    timed = []
    for key, group in attribution.pairs.items():
        row = attribution.op_rows[key]
        is_same = row.has_same_calls and not row.old_shapes and not any(e.merged for e in group)
        is_host_timed = on_host or row.part in (StepPart.HOST, StepPart.INPUT)
        if is_host_timed and is_same and has_both_sides(group):
            # Runtime calls are left out, since they may be waiting for the device.
            own = (e for e in group if e.key.part != StepPart.HOST or not e.site.kernel)
            old, new = map(work_ns, split_sides(own))
            timed.append((row, old, new))
    sign = np.sign(delta_ns)
    ratios = [
        sign * math.log(new / old)
        for row, old, new in timed
        if row.op and row.part != StepPart.COMMUNICATION and min(old, new) >= _MIN_CONTROL_NS
    ]
    if len(ratios) < _MIN_CONTROLS:
        return MachineEffect()
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    exposed = np.array([min(row.old_ns, row.new_ns) for row, *_ in timed], float)
    scatter = NORMAL_95 * (high - low) / _IQR_TO_DEVIATION * np.linalg.norm(exposed)
    margin = float(abs(math.expm1(middle)) * exposed.sum() + scatter)
    if (moved := float(np.mean(np.array(ratios) > _MIN_MOVE))) < _MIN_MOVED_SHARE:
        return MachineEffect(margin)
    # An op that stands out is put down to the machine only as far as the others moved.
    moves = sign * np.array([row.delta_ns for row, *_ in timed])
    base = np.maximum(exposed, [min(old, new) for _, old, new in timed])
    allowed = np.maximum(base * math.expm1(high), np.sort(moves)[-_MAX_STANDOUTS - 1])
    explained = float(np.minimum(moves, allowed).sum())
    is_likely = 2 * explained >= abs(delta_ns)
    margin = max(margin, explained, abs(delta_ns) if is_likely else 0)
    return MachineEffect(margin, is_likely, len(ratios), moved)


@dataclass(frozen=True)
class RecordingPlan:
    """The runs per side, and the steps per run, that would settle an unsure verdict."""

    runs: int
    steps: int


class Verdict:
    """The judgement of two profiles that both have step times."""

    def __init__(self, old: StepProfile, new: StepProfile) -> None:
        self.is_one_recording = old.runs == new.runs and old.costs == new.costs
        self.batches = BatchMatch(old, new)
        self.old = old = self.batches.old
        self.new = new = self.batches.new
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
        if not (self.old.costs and self.new.costs) or self.batches.has_other_mix:
            return None
        has_margins = self.has_steps and self.interval.margin is not None
        return ChangeAttribution(self.old, self.new, self.with_stalls, has_margins)

    @cached_property
    def workloads(self) -> WorkloadMatch:
        return match_workloads(self.attribution) if self.attribution else WorkloadMatch()

    @cached_property
    def machine(self) -> MachineEffect:
        if not self.attribution or self.workloads.is_unrelated:
            return MachineEffect()
        return estimate_machine_effect(self.attribution, self.interval.delta)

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
            "other_batches": self.batches.has_none_alike,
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
        if self.reason in (None, "unrelated", "old_baseline", "other_kinds", "other_batches"):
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
    kind: str | None = None  # The kind of step that decided it, if the runs have several.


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
