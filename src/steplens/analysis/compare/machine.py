"""How much of a change the machine may have caused.

Host-timed ops that do the same work on both sides are controls. A change to the code moves a few
of them; a busy, throttled or different machine moves most.
"""

import math
from dataclasses import dataclass

import numpy as np

from steplens.analysis.compare.interval import NORMAL_95
from steplens.analysis.compare.pairing import Entry, sides, work_of
from steplens.analysis.compare.rows import Attribution
from steplens.analysis.ledger.model import Part
from steplens.core.units import US

_FEWEST_CONTROLS, _SHORTEST_CONTROL = 10, 2 * US
_MOVED, _MOST = 0.01, 0.75
_STANDOUTS = 3
_ON_HOST = (Part.HOST, Part.INPUT)


@dataclass(frozen=True)
class Machine:
    margin_ns: float = 0
    """What the controls say that one pair of runs may differ by."""
    is_likely: bool = False
    controls: int = 0
    moved: int = 0


def suspect_machine(attribution: Attribution, delta: float) -> Machine:
    on_host = attribution.old.on_host and attribution.new.on_host
    sign, moves, bases, ratios = math.copysign(1, delta), [], [], []
    for key, group in attribution.ops.items():
        row = attribution.op_row(key)
        is_alike = all(sides(group)) and not row.old_shapes and not any(e.pool for e in group)
        calls = (row.old_calls or 0, row.new_calls or 0)
        if not (
            is_alike and (on_host or key.part in _ON_HOST) and math.isclose(*calls, rel_tol=0.05)
        ):
            continue
        moves.append(sign * row.delta_ns)
        bases.append(max(min(row.old_ns, row.new_ns), min(map(_own_time, sides(group)))))
        if key.op and key.part != Part.COMMUNICATION:
            old, new = map(_own_time, sides(group))
            ratios += [sign * math.log(new / old)] if min(old, new) >= _SHORTEST_CONTROL else []
    if len(ratios) < _FEWEST_CONTROLS:
        return Machine()
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    exposed = np.array(
        [
            min(r.old_ns, r.new_ns)
            for r in map(attribution.op_row, attribution.ops)
            if on_host or r.part in _ON_HOST
        ],
        float,
    )
    scatter = NORMAL_95 * (high - low) / 1.349 * np.linalg.norm(exposed)
    margin = abs(math.expm1(middle)) * exposed.sum() + scatter
    moved = int((np.array(ratios) > _MOVED).sum())
    if moved < _MOST * len(ratios):
        return Machine(float(margin))
    # An op that stands out is excused only as far as the others moved.
    usual = sorted(moves)[-_STANDOUTS - 1]
    excused = np.minimum(moves, np.maximum(np.array(bases) * math.expm1(high), usual)).sum()
    return Machine(float(max(margin, excused)), bool(2 * excused >= abs(delta)), len(ratios), moved)


def _own_time(entries: list[Entry]) -> int:
    """Without runtime calls, which may be waiting for the device."""
    return work_of(e for e in entries if e.key.part != Part.HOST or not e.cell.at.kernel)
