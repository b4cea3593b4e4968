"""The comparison routes. Every figure is a mean per step, so the two sides may differ in length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from steplens.compat.visualdl.overview import host_stats
from steplens.compat.visualdl.profile import WHOLE_STEP, ModelStage, PaddleType, Profile
from steplens.compat.visualdl.protocol import Json, Query, TimeUnit, percent
from steplens.compat.visualdl.totals import operator_calls
from steplens.core.errors import require_choice
from steplens.core.trees import nearest_ancestor

SIDES = ("base", "exp")
_PHASES = (WHOLE_STEP, *ModelStage.__members__)
_REST = "others"


class _StepCost(NamedTuple):
    calls: float = 0
    cpu: float = 0
    gpu: float = 0


@dataclass(frozen=True)
class PairedCosts:
    costs: dict[str, tuple[_StepCost, _StepCost]]
    has_gpu: bool

    @property
    def devices(self) -> tuple[str, ...]:
        return ("cpu", "gpu") if self.has_gpu else ("cpu",)

    def times(self, device: str) -> list[tuple[float, float]]:
        return [(getattr(base, device), getattr(exp, device)) for base, exp in self.costs.values()]


_Costs: TypeAlias = dict[str, _StepCost]
Pairing: TypeAlias = Callable[[Profile, Profile, Query], PairedCosts]
Formatter: TypeAlias = Callable[[PairedCosts, TimeUnit], Json]


def by_phase(base: Profile, exp: Profile, query: Query) -> PairedCosts:
    costs = _paired(_phase_costs(base), _phase_costs(exp))
    return PairedCosts({n: costs[n] for n in _PHASES if n in costs}, base.has_gpu or exp.has_gpu)


def by_operator(base: Profile, exp: Profile, query: Query) -> PairedCosts:
    """Pairs the operators of one phase, the largest change first."""
    phase = require_choice(query.required("phase_name"), _PHASES)
    costs = _paired(_operator_costs(base, phase), _operator_costs(exp, phase))

    def change(name: str) -> float:
        old, new = costs[name]
        return max(abs(new.cpu - old.cpu), abs(new.gpu - old.gpu))

    ranked = sorted(costs, key=change, reverse=True)
    return PairedCosts({name: costs[name] for name in ranked}, base.has_gpu or exp.has_gpu)


def _paired(base: _Costs, exp: _Costs) -> dict[str, tuple[_StepCost, _StepCost]]:
    return {name: (base.get(name, _StepCost()), exp.get(name, _StepCost())) for name in base | exp}


def _per_step(profile: Profile, *totals: int) -> _StepCost:
    return _StepCost(*(total / len(profile.stages.numbers) for total in totals))


def _phase_costs(profile: Profile) -> _Costs:
    kernel_ns = {stage.name: int(profile.kernel_ns[stage].sum()) for stage in ModelStage}
    kernel_ns[WHOLE_STEP] = sum(kernel_ns.values())
    return {
        name: _per_step(profile, stats.calls, stats.total_ns, kernel_ns[name])
        for name, stats in host_stats(profile).items()
    }


def _operator_costs(profile: Profile, phase: str) -> _Costs:
    """Returns the outermost operators and the rest of the phase, so that the rows add up to it."""
    if not (whole := _phase_costs(profile).get(phase)):
        return {}
    calls = operator_calls(profile)
    parent = profile.tree.events.parent
    is_operator = profile.tree.type == PaddleType.Operator
    chosen = nearest_ancestor(parent, is_operator, parent[calls.event]) < 0
    chosen &= profile.stages.step[calls.event] >= 0
    if phase != WHOLE_STEP:
        chosen &= profile.stages.stage[calls.event] == ModelStage[phase]
    costs = {
        total.name: _per_step(profile, total.cpu.calls, total.cpu.total_ns, total.gpu.total_ns)
        for total in calls.take(chosen).totals()
        if total.name != _REST
    }
    _, cpu, gpu = np.array([_StepCost(), *costs.values()]).sum(axis=0)
    return costs | {_REST: _StepCost(0, whole.cpu - cpu, whole.gpu - gpu)}


def chart(pairs: PairedCosts, unit: TimeUnit) -> Json:
    reply: Json = {"order": SIDES, "phase_type": list(pairs.costs), "has_gpu": pairs.has_gpu}
    for device in pairs.devices:
        times = pairs.times(device)
        reply[device] = [[unit(pair[side]) for pair in times] for side in range(len(SIDES))]
    return reply


def difference(pairs: PairedCosts, unit: TimeUnit) -> Json:
    reply: Json = {"phase_type": list(pairs.costs), "has_gpu": pairs.has_gpu}
    return reply | {d: [unit(exp - base) for base, exp in pairs.times(d)] for d in pairs.devices}


def table(pairs: PairedCosts, unit: TimeUnit) -> Json:
    columns: Json = {"name": list(pairs.costs)}
    for at, side in enumerate(SIDES):
        columns[f"{side}_calls"] = [round(pair[at].calls, 2) for pair in pairs.costs.values()]
    for device in pairs.devices:
        times = pairs.times(device)
        for at, side in enumerate(SIDES):
            columns[f"{side}_{device}_time"] = [unit(pair[at]) for pair in times]
        columns[f"{device}_diff_time"] = [unit(exp - base) for base, exp in times]
        columns[f"{device}_diff_ratio"] = [
            percent(exp - base, base) if base > 0 else None for base, exp in times
        ]
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return {"column_name": list(columns), "has_gpu": pairs.has_gpu, "events": rows}
