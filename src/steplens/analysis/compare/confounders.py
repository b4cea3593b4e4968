"""Reasons other than the code for two runs to differ: another workload, or another machine."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from steplens.analysis.compare.attribution import ChangeAttribution, ChangeRow
from steplens.analysis.compare.interval import NORMAL_95
from steplens.analysis.compare.pairing import (
    COMPILED,
    Entries,
    has_both_sides,
    split_sides,
    work_ns,
)
from steplens.analysis.step_profile.model import SiteCost, StepPart, StepProfile
from steplens.core.units import US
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
    elif row.op == COMPILED:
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
