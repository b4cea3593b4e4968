"""One cause: what some paired work cost on each side, and what happened to it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from steplens.analysis.compare.interval import NORMAL_95
from steplens.analysis.compare.pairing import Entry, Key, Pool, grouped, sides, unpaired, work_of
from steplens.analysis.step_profile.model import WORK, Cell, Ledger, Part
from steplens.analysis.step_profile.names import digests
from steplens.core.trees import shared_start

OUTSIDE, QUEUED, SYNC = "host time outside any op", "gaps between queued kernels", "sync"
_MOSTLY = 0.6
_UNKNOWN = (None, None)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Row:
    """Times and calls are per step and device."""

    name: str
    delta_ns: int
    margin_ns: int | None
    change: str
    phase: str | None
    part: str | None
    module: str | None
    caller: str | None
    op: str | None
    late_rank: int | None
    old_ns: int
    new_ns: int
    old_work_ns: int | None
    new_work_ns: int | None
    old_calls: float | None
    new_calls: float | None
    old_kernel: str | None
    new_kernel: str | None
    old_shapes: str | None
    new_shapes: str | None
    source: str | None

    @property
    def is_as_often(self) -> bool:
        return math.isclose(self.old_calls or 0, self.new_calls or 0, rel_tol=0.05)


@dataclass(frozen=True)
class Describer:
    ledgers: tuple[Ledger, Ledger]
    time: Callable[[Cell], int]
    has_spread: bool

    def row(self, key: Key, group: list[Entry]) -> Row:
        both, pool = sides(group), next((entry.pool for entry in group if entry.pool), None)
        old, new = (sum(self.time(entry.cell) for entry in own) for own in both)
        is_timed = key.part not in (Part.LATE_RANK, Part.QUEUE) and bool(key.op or key.kernel)
        works = [work_of(own) for own in both] if is_timed else _UNKNOWN
        has_calls = is_timed and pool != Pool.REPLACED
        calls = [_calls(own, key, pool) for own in both] if has_calls else _UNKNOWN
        kernels = _changed_kernels(group) if key.part in WORK else _UNKNOWN
        shapes = self._changed_shapes(group) if is_timed and not pool else _UNKNOWN
        late = self._leading(group, lambda entry: entry.cell.at.late_rank)
        error = math.hypot(*sorted(entry.cell.error_ns for entry in group))
        sources = [entry.cell for entry in both[new > old] if entry.cell.source]
        row = Row(
            name=_name(key, late),
            delta_ns=new - old,
            margin_ns=round(NORMAL_95 * error) if self.has_spread else None,
            change="waiting",
            phase=key.phase,
            part=SYNC if pool == Pool.SYNC else key.part.value,
            module=self._module(group),
            caller=None if pool else self._leading(group, lambda entry: entry.caller),
            op=key.op,
            late_rank=late,
            old_ns=old,
            new_ns=new,
            old_work_ns=works[0],
            new_work_ns=works[1],
            old_calls=calls[0],
            new_calls=calls[1],
            old_kernel=kernels[0],
            new_kernel=kernels[1],
            old_shapes=shapes[0],
            new_shapes=shapes[1],
            source=max(sources, key=self.time).source if sources else None,
        )
        return replace(row, change=_kind_of_change(row, group, pool)) if is_timed else row

    def _moves(self, groups: dict[_Value, list[Entry]]) -> dict[_Value, int]:
        return {value: abs(change_of(own, self.time)) for value, own in groups.items()}

    def _leading(self, group: list[Entry], key: Callable[[Entry], _Value | None]) -> _Value | None:
        """The value that most of the group's change goes with, if there is one."""
        moves = self._moves(grouped(group, key))
        whole = sum(moves.values())
        return next((value for value, move in moves.items() if move > _MOSTLY * whole), None)

    def _module(self, group: list[Entry]) -> str | None:
        """The nearest parent of the modules that hold most of the change."""
        moves = self._moves(by_module(group))
        paths, rest = [], _MOSTLY * sum(moves.values())
        for name in sorted(moves, key=lambda name: (-moves[name], name or "")):
            if rest >= 0:
                paths.append(name)
                rest -= moves[name]
        return _common_parent(paths)

    def _changed_shapes(self, group: list[Entry]) -> Sequence[str | None]:
        """The main inputs of each side, if most of one side's are unknown to the other."""
        main, is_other = [], False
        for own, other in zip(sides(group), self._digests[::-1], strict=True):
            cells = [entry.cell for entry in own if entry.cell.shapes]
            if not cells:
                return _UNKNOWN
            level = self._both_record_lists
            strange = [c for c in cells if digests(c.at.op, c.shapes or "")[level] not in other]
            main.append(max(strange or cells, key=lambda cell: cell.work_ns).shapes)
            is_other |= 2 * sum(cell.work_ns for cell in strange) > work_of(own)
        return main if is_other and main[0] != main[1] else _UNKNOWN

    @cached_property
    def _digests(self) -> list[set[str]]:
        return [set(ledger.shapes.split()) for ledger in self.ledgers]

    @cached_property
    def _both_record_lists(self) -> bool:
        """Older versions record no arguments but tensors."""
        return len({any("(" in (c.shapes or "") for c in each.cells) for each in self.ledgers}) == 1


def change_of(entries: Iterable[Entry], time: Callable[[Cell], int]) -> int:
    return sum(time(entry.cell) * (1 if entry.side else -1) for entry in entries)


def _name(key: Key, late_rank: int | None) -> str:
    if key.part == Part.LATE_RANK:
        whom = "late ranks" if late_rank is None else f"rank {late_rank}"
        return f"waiting for {whom} in {key.op or 'a collective'}"
    return key.op or key.kernel or (QUEUED if key.part == Part.QUEUE else OUTSIDE)


def _calls(entries: list[Entry], key: Key, pool: Pool | None) -> float:
    cells = [e.cell for e in entries if pool != Pool.SYNC or e.cell.at.op == key.op]
    return round(math.fsum(c.launches if pool == Pool.KERNELS else c.calls for c in cells), 3)


def _kind_of_change(row: Row, group: list[Entry], pool: Pool | None) -> str:
    """The first of these that accounts for half of the change."""
    is_work = row.part in WORK
    if pool == Pool.REPLACED:
        return "other_kernel" if is_work else "waiting"
    if row.part in (SYNC, Part.INPUT):
        return "waiting"
    if not all(sides(group)):
        return "new" if group[0].side else "gone"
    old, new = row.old_work_ns or 0, row.new_work_ns or 0
    moved, before, after = abs(new - old), row.old_calls or 0, row.new_calls or 0
    if is_work and (2 * moved < abs(row.delta_ns) or (new - old) * row.delta_ns < 0):
        return "waiting"
    gone, added = map(work_of, _strange_kernels(group))
    if is_work and 2 * abs(added - gone) > moved and 10 * min(gone, added) < max(gone, added):
        return "new" if added > gone else "gone"
    if before and after and abs(after - before) * (old / before + new / after) > moved:
        return "more_calls" if after > before else "fewer_calls"
    if not is_work:
        return "waiting"
    if row.old_shapes:
        return "other_shapes"
    if row.old_kernel != row.new_kernel:
        return "other_kernel"
    return "slower" if new > old else "faster"


def main_kernel(entries: list[Entry]) -> str | None:
    kernels = grouped(entries, lambda entry: entry.cell.at.kernel or "")
    return max(sorted(kernels), key=lambda name: work_of(kernels[name]), default=None) or None


def _strange_kernels(group: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    return sides(unpaired(group, lambda entry: entry.cell.at.kernel))


def _changed_kernels(group: list[Entry]) -> list[str | None]:
    """Each side's main kernel: of those that the other lacks, if these matter."""
    both, strange = sides(group), _strange_kernels(group)
    old, new = map(work_of, both)
    if 2 * max(map(work_of, strange)) > max(abs(new - old), 1):
        return [main_kernel(own or every) for own, every in zip(strange, both, strict=True)]
    return [main_kernel(group)] * 2


def by_module(group: list[Entry]) -> dict[str | None, list[Entry]]:
    """Modules that only one side has meet at their nearest common parent, if both have some."""
    strange = unpaired(group, lambda entry: entry.cell.at.module)
    names = {entry.cell.at.module for entry in strange} if all(sides(strange)) else set()
    parent = _common_parent([name for name in names if name])
    return grouped(group, lambda e: parent if e.cell.at.module in names else e.cell.at.module)


def _common_parent(paths: Sequence[str | None]) -> str | None:
    return "/".join(shared_start([(path or "").split("/") for path in paths])) or None
