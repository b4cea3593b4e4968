"""How much of a change the machine may have caused.

Host-timed ops that do the same work on both sides are controls. A change to the code moves a few
of them; a busy, throttled or different machine moves most.
"""

import math
from dataclasses import dataclass

import numpy as np

from steplens.analysis.compare.attribution import Attribution
from steplens.analysis.compare.interval import NORMAL_95
from steplens.analysis.compare.pairing import NEW, OLD, Entry, sides, work_of
from steplens.analysis.compare.rows import Row
from steplens.analysis.step_profile.model import Part
from steplens.core.units import US

_MIN_CONTROLS, _SHORTEST_CONTROL = 10, 2 * US
_MOVED, _MOST = 0.01, 0.75
_STANDOUTS = 3
_QUARTILES_APART = 1.349


@dataclass(frozen=True)
class Machine:
    margin_ns: float = 0
    """What the controls say that one pair of runs may differ by."""
    is_likely: bool = False
    controls: int = 0
    moved_share: float = 0


def suspect_machine(attribution: Attribution, delta: int) -> Machine:
    on_host = attribution.old.on_host and attribution.new.on_host
    timed = [
        (row, _own_time(attribution.ops[key], OLD), _own_time(attribution.ops[key], NEW))
        for key, row in attribution.op_rows.items()
        if (on_host or row.part in (Part.HOST, Part.INPUT)) and _is_same(row, attribution.ops[key])
    ]
    sign = np.sign(delta)
    ratios = [
        sign * math.log(new / old)
        for row, old, new in timed
        if row.op and row.part != Part.COMMUNICATION and min(old, new) >= _SHORTEST_CONTROL
    ]
    if len(ratios) < _MIN_CONTROLS:
        return Machine()
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    exposed = np.array([min(row.old_ns, row.new_ns) for row, *_ in timed], float)
    scatter = NORMAL_95 * (high - low) / _QUARTILES_APART * np.linalg.norm(exposed)
    margin = float(abs(math.expm1(middle)) * exposed.sum() + scatter)
    if (moved := float(np.mean(np.array(ratios) > _MOVED))) < _MOST:
        return Machine(margin)
    # An op that stands out is excused only as far as the others moved.
    moves = sign * np.array([row.delta_ns for row, *_ in timed])
    own = np.maximum(exposed, [min(old, new) for _, old, new in timed])
    allowed = np.maximum(own * math.expm1(high), np.sort(moves)[-_STANDOUTS - 1])
    excused = float(np.minimum(moves, allowed).sum())
    is_likely = 2 * excused >= abs(delta)
    return Machine(max(margin, excused, abs(delta) * is_likely), is_likely, len(ratios), moved)


def _is_same(row: Row, group: list[Entry]) -> bool:
    return (
        row.is_as_often and all(sides(group)) and not (row.old_shapes or any(e.pool for e in group))
    )


def _own_time(group: list[Entry], side: int) -> int:
    """Without runtime calls, which may be waiting for the device."""
    return work_of(e for e in sides(group)[side] if e.key.part != Part.HOST or not e.cell.at.kernel)
