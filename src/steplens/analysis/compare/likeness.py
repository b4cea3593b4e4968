"""Whether two runs do the same job at all."""

import math
from dataclasses import dataclass

from steplens.analysis.compare.pairing import sides, work_of
from steplens.analysis.compare.rows import Attribution, Row
from steplens.analysis.ledger.model import Part

_LITTLE, _MUCH = 0.2, 0.2
_SAME_CALLS = 0.05


@dataclass(frozen=True)
class Likeness:
    is_unrelated: bool = False
    differing: tuple[Row, ...] = ()
    """Ops with other shapes or counts, if they are much of the work of both. The largest first."""


def likeness_of(attribution: Attribution) -> Likeness:
    totals, related, differing, rows = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], []
    for key, group in attribution.ops.items():
        if key.part != Part.COMPUTE:
            continue
        row = attribution.op_row(key)
        fewer, more = sorted((row.old_calls or 0, row.new_calls or 0))
        as_often = math.isclose(fewer, more, rel_tol=_SAME_CALLS)
        if not all(sides(group)):
            share = 0.0
        elif as_often:
            # A pooled row pairs anything with anything, unless it is under one op of both.
            share = 1.0 if more or not row.name.endswith(" kernels") else 0.0
        else:
            has_shapes = all(any(e.cell.shapes for e in own) for own in sides(group))
            share = 0 if row.old_shapes else 1 if has_shapes else fewer / more
        differs = all(sides(group)) and (bool(row.old_shapes) or not as_often)
        rows += [row] * differs
        for side, own in enumerate(sides(group)):
            totals[side] += work_of(own)
            related[side] += work_of(own) * share
            differing[side] += work_of(own) * differs
    if not all(totals):
        return Likeness()
    if all(own < _LITTLE * total for own, total in zip(related, totals, strict=True)):
        return Likeness(is_unrelated=True)
    if all(own > _MUCH * total for own, total in zip(differing, totals, strict=True)):
        return Likeness(
            differing=tuple(
                sorted(rows, key=lambda row: -min(row.old_work_ns or 0, row.new_work_ns or 0))
            )
        )
    return Likeness()
