"""The ledgers of several runs as one, and cells cut down to a size worth committing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, variance
from typing import Any

from msgspec.structs import astuple, replace

from steplens.analysis.step_profile.model import Cell, Ledger, Part, Place, Symptom, Traffic
from steplens.core.notes import listed

_MAX_CELLS, _SMALL_OPS = 1500, "other small ops"
# The very object, or the file would spell it out on most lines.
_NONE = Cell(Place(Part.HOST)).calls
_TIMES = ("wall_ns", "shadow_ns", "stall_ns", "work_ns")


def tidied(cells: list[Cell]) -> list[Cell]:
    """In a fixed order. Past a limit, the smallest keep only their op, then only their phase."""
    for most, keeps_op in ((_MAX_CELLS, True), (2 * _MAX_CELLS, False)):
        if len(cells) > most:
            cells = sorted(cells, key=lambda cell: -max(cell.wall_ns, cell.work_ns))
            groups = defaultdict(list)
            for rank, cell in enumerate(cells):
                at, op = cell.at, cell.at.op if keeps_op else _SMALL_OPS
                coarse = Place(at.part, at.phase, op=op, compiled=at.compiled)
                groups[at if rank < _MAX_CELLS else coarse].append(cell)
            cells = [_sum(at, group, [1] * len(group)) for at, group in groups.items()]
    cells = [
        replace(c, calls=round(c.calls, 3) or _NONE, launches=round(c.launches, 3) or _NONE)
        for c in cells
    ]
    cells = [c for c in cells if c.launches or any(getattr(c, name) for name in _TIMES)]
    return sorted(cells, key=lambda cell: [str(value or "") for value in astuple(cell.at)])


def _sum(at: Place, cells: Sequence[Cell], weights: Sequence[float]) -> Cell:
    def total(name: str) -> float:
        return sum(getattr(cell, name) * w for cell, w in zip(cells, weights, strict=True))

    times: dict[str, Any] = {name: round(total(name)) for name in _TIMES}
    error = math.hypot(*(cell.error_ns * w for cell, w in zip(cells, weights, strict=True)))
    largest = max(cells, key=lambda cell: cell.work_ns)
    counts = {"calls": total("calls"), "launches": total("launches")}
    return replace(largest, at=at, error_ns=round(error), **times, **counts)


def merged(ledgers: Sequence[Ledger]) -> Ledger:
    """Every run counts the same, however many steps it has."""
    if len(ledgers) == 1:
        return ledgers[0]
    timed = [ledger for ledger in ledgers if ledger.step_source] or ledgers
    weighed = [ledger for ledger in ledgers if ledger.holders] or ledgers
    typical = sorted(weighed, key=lambda each: each.runs[0].peak_bytes or 0)[
        (len(weighed) - 1) // 2
    ]
    keys = sorted({key for ledger in ledgers for key in ledger.settings})
    sources = {ledger.step_source for ledger in timed}
    kinds = {ledger.step_kind for ledger in timed}
    return Ledger(
        runs=[run for ledger in ledgers for run in ledger.runs],
        step_source="window" if "window" in sources else timed[0].step_source,
        step_kind=timed[0].step_kind if len(kinds) == 1 else listed(sorted(map(str, kinds))),
        has_plain_steps=all(each.has_plain_steps or each.has_old_steps for each in timed),
        has_old_steps=any(ledger.has_old_steps for ledger in timed),
        is_complete=all(ledger.is_complete for ledger in timed),
        on_host=timed[0].on_host,
        settings={
            key: listed(sorted({each.settings.get(key, "unset") for each in ledgers}), 3)
            for key in keys
        },
        cells=_mean_cells([ledger for ledger in timed if ledger.cells]),
        shapes=" ".join(sorted({digest for each in ledgers for digest in each.shapes.split()})),
        traffic=_mean_traffic(timed),
        memory_on_host=typical.memory_on_host,
        holders=typical.holders,
        symptoms=_usual_symptoms([each.symptoms for each in ledgers if each.symptoms is not None]),
    )


def _shares(ledgers: Sequence[Ledger]) -> Iterable[tuple[Ledger, float]]:
    runs = sum(len(ledger.runs) for ledger in ledgers)
    return ((ledger, len(ledger.runs) / runs) for ledger in ledgers)


def _mean_cells(ledgers: Sequence[Ledger]) -> list[Cell]:
    groups: dict[Place, list[tuple[Cell, float]]] = defaultdict(list)
    for ledger, share in _shares(ledgers):
        for cell in ledger.cells:
            groups[cell.at].append((cell, share))
    found = []
    for at, group in groups.items():
        mean = _sum(at, [cell for cell, _ in group], [share for _, share in group])
        walls = [float(cell.wall_ns) for cell, _ in group] + [0.0] * (len(ledgers) - len(group))
        between = math.sqrt(variance(walls) / len(walls)) if len(walls) > 1 else 0
        found.append(replace(mean, error_ns=max(mean.error_ns, round(between))))
    return tidied(found)


def _mean_traffic(ledgers: Sequence[Ledger]) -> list[Traffic]:
    groups: dict[str, list[tuple[Traffic, float]]] = defaultdict(list)
    for ledger, share in _shares(ledgers):
        for each in ledger.traffic:
            groups[each.operation].append((each, share))
    return [
        Traffic(
            operation,
            calls=round(sum(each.calls * share for each, share in group), 3),
            time_ns=round(sum(each.time_ns * share for each, share in group)),
            exposed_ns=round(sum(each.exposed_ns * share for each, share in group)),
            bytes=None
            if any(each.bytes is None for each, _ in group)
            else round(sum((each.bytes or 0) * share for each, share in group)),
        )
        for operation, group in sorted(groups.items())
    ]


def _usual_symptoms(lists: Sequence[list[Symptom]]) -> list[Symptom] | None:
    """Those that at least half of the runs have."""
    groups = defaultdict(list)
    for symptom in (symptom for each in lists for symptom in each):
        groups[symptom.kind].append(symptom)
    found = [
        replace(
            group[0],
            recoverable_ns=round(fmean(each.recoverable_ns for each in group)),
            share=round(fmean(each.share for each in group), 3),
        )
        for _, group in sorted(groups.items())
        if 2 * len(group) >= len(lists)
    ]
    return found if lists else None
