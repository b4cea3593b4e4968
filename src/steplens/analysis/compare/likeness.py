"""Whether two runs do the same job at all."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from steplens.analysis.compare.attribution import Attribution
from steplens.analysis.compare.pairing import COMPILED, Entry, sides, work_of
from steplens.analysis.compare.rows import Row
from steplens.analysis.kernel_names import MATRIX_FAMILIES, family
from steplens.analysis.step_profile.model import Ledger, Part

_SOME, _MOST, _ENOUGH, _NEARLY_ALL = 0.2, 0.5, 0.8, 0.9
_MIN_FOR_A_SCALE = 3


@dataclass(frozen=True)
class Likeness:
    is_unrelated: bool = False
    is_partial: bool = False
    """Each side has much work that the other lacks."""
    differing: tuple[Row, ...] = ()
    """Ops with other shapes or counts, if they are much of the work of both. The largest first."""


def likeness_of(attribution: Attribution) -> Likeness:
    rows = attribution.op_rows
    ops = [(row, attribution.ops[key]) for key, row in rows.items() if key.part == Part.COMPUTE]
    work = np.array([list(map(work_of, sides(group))) for _, group in ops], float).reshape(-1, 2)
    if not work.sum(axis=0).all():
        return Likeness()
    work /= work.sum(axis=0)
    kinship = _Kinship(attribution, _usual_growth([row for row, _ in ops]))
    less, more = sorted(np.array([kinship.of(*op) for op in ops]) @ work)
    # One side may be the other plus anything.
    if more < _MOST or (less < _SOME and more < _NEARLY_ALL) or _only_one_convolves(attribution):
        return Likeness(is_unrelated=True)
    differs = [all(sides(group)) and bool(r.old_shapes or not r.is_as_often) for r, group in ops]
    if (np.array(differs) @ work <= _SOME).any():
        return Likeness(is_partial=bool(more < _ENOUGH))
    largest_first = np.argsort(-work.min(axis=1), kind="stable").tolist()
    return Likeness(differing=tuple(ops[at][0] for at in largest_first if differs[at]))


def _only_one_convolves(attribution: Attribution) -> bool:
    """No optimization removes every convolution from a model that is made of them."""

    def share(ledger: Ledger) -> float:
        cells = [cell for cell in ledger.cells if cell.at.part == Part.COMPUTE]
        own = [
            cell
            for cell in cells
            if any(family(name) == "convolution" for name in (cell.at.op, cell.at.kernel) if name)
        ]
        return sum(cell.work_ns for cell in own) / (sum(cell.work_ns for cell in cells) or 1)

    less, more = sorted(map(share, (attribution.old, attribution.new)))
    return less == 0 and more > _SOME


def _usual_growth(rows: list[Row]) -> float:
    """More layers or microbatches multiply most counts alike."""
    logs = [math.log(r.new_calls / r.old_calls) for r in rows if r.old_calls and r.new_calls]
    return math.exp(median(logs)) if len(logs) >= _MIN_FOR_A_SCALE else 1


@dataclass(frozen=True)
class _Kinship:
    """Every model multiplies matrices, so a shared name is not enough."""

    attribution: Attribution
    growth: float

    def of(self, row: Row, group: list[Entry]) -> float:
        """From 0 to 1. A larger batch keeps the counts, and more layers keep the shapes."""
        if not all(both := sides(group)):
            return 0
        if row.old_calls is None or row.new_calls is None:
            return self._of_replaced(row)
        if not any(e.pool for e in group) and all(any(e.cell.shapes for e in own) for own in both):
            return row.is_as_often or not row.old_shapes
        return self._by_count(row.old_calls, row.new_calls)

    def _of_replaced(self, row: Row) -> float:
        """Its ops are others, so count their caller, or else the matmuls and their like."""
        ledgers = self.attribution.old, self.attribution.new
        if len({each.settings.get("format") for each in ledgers}) > 1:
            return 0
        if row.op == COMPILED:
            counts = [
                sum(
                    c.launches
                    for c in each.cells
                    if c.at.part == Part.COMPUTE
                    and family(c.at.kernel or c.at.op or "") in MATRIX_FAMILIES
                )
                for each in ledgers
            ]
        else:
            counts = [
                max((c.calls for c in each.cells if c.at.op == row.op), default=0)
                for each in ledgers
            ]
        return self._by_count(*counts) if any(counts) else 1

    def _by_count(self, old: float, new: float) -> float:
        scaled = (sorted((old * growth, new)) for growth in (1, self.growth))
        return max(fewer / more if more else 1 for fewer, more in scaled)
