"""The causes of a change: rows that add up to it, each saying what happened to its work."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Literal, TypeVar, get_args

from steplens.analysis.compare.interval import NORMAL_95
from steplens.analysis.compare.pairing import (
    Entry,
    Key,
    Pool,
    grouped,
    pair,
    sides,
    unpaired,
    work_of,
)
from steplens.analysis.kernel_names import family
from steplens.analysis.ledger.model import WORK, Cell, Ledger, Part
from steplens.analysis.ledger.names import digests

By = Literal["op", "kernel", "module", "phase"]
BY = get_args(By)
OUTSIDE, QUEUED = "host time outside any op", "gaps between queued kernels"
_MOSTLY = 0.6

_T = TypeVar("_T")


@dataclass(frozen=True)
class Row:
    """Times are per step and device."""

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


@dataclass(frozen=True)
class Attribution:
    old: Ledger
    new: Ledger
    with_stalls: bool
    has_spread: bool

    @cached_property
    def ops(self) -> dict[Key, list[Entry]]:
        return grouped(pair(self.old, self.new), lambda entry: entry.key)

    @cached_property
    def by_host(self) -> bool:
        """Under a slow host, a longer kernel only shortens the gap after it, and the two cancel.

        Then the host is charged for that time. This is done only if it removes much cancelling.
        """

        def movement(time: Callable[[Cell], int]) -> int:
            return sum(abs(_change(group, time)) for group in self.ops.values())

        plain, paced = movement(lambda c: c.wall_ns), movement(lambda c: c.wall_ns + c.shadow_ns)
        net = abs(sum(_change(group, lambda c: c.wall_ns) for group in self.ops.values()))
        return plain - paced > max(0.25 * (plain - net), 0.1 * plain)

    def time(self, cell: Cell) -> int:
        return cell.wall_ns + cell.shadow_ns * self.by_host + cell.stall_ns * self.with_stalls

    def delta(self, entries: Iterable[Entry]) -> int:
        return _change(entries, self.time)

    def rows(self, by: str) -> list[Row]:
        if by == "op":
            found = list(self._op_rows.values())
        elif by == "kernel":
            found = [row for key in self.ops for row in self._kernel_rows(key)]
        else:
            found = self._rolled_up(by == "module")
        found = [
            r for r in found if r.delta_ns or (r.part in WORK and r.old_work_ns != r.new_work_ns)
        ]
        return sorted(
            found, key=lambda r: (-abs(r.delta_ns), r.name, r.phase or "", r.part or "", r.op or "")
        )

    @cached_property
    def _op_rows(self) -> dict[Key, Row]:
        return {
            key: self._row(key, group, lambda cell: cell.calls) for key, group in self.ops.items()
        }

    def op_row(self, key: Key) -> Row:
        return self._op_rows[key]

    def _row(self, key: Key, group: list[Entry], count: Callable[[Cell], float]) -> Row:
        both, delta = sides(group), self.delta(group)
        pool = next((entry.pool for entry in group if entry.pool), None)
        counted = [e for e in group if pool != Pool.SYNC or e.cell.at.op == key.op]
        calls = [round(sum(count(e.cell) for e in own), 3) for own in sides(counted)]
        is_timed = key.part not in (Part.LATE_RANK, Part.QUEUE) and bool(key.op or key.kernel)
        has_calls = is_timed and pool != Pool.REPLACED
        kernels = _changed_kernels(group) if key.part in WORK else [None, None]
        shapes = self.changed_shapes(group) if has_calls and not pool else [None, None]
        late = self._leading(group, lambda entry: entry.cell.at.late_rank)
        errors = (sum(entry.cell.error_ns for entry in own) for own in both)
        row = Row(
            name=_name(key, late),
            delta_ns=delta,
            margin_ns=round(NORMAL_95 * math.hypot(*errors)) if self.has_spread else None,
            change="waiting",
            phase=key.phase,
            part=key.part.value,
            module=self._module(group),
            caller=None if pool else self._leading(group, lambda entry: entry.caller),
            op=key.op,
            late_rank=late,
            old_ns=sum(self.time(entry.cell) for entry in both[0]),
            new_ns=sum(self.time(entry.cell) for entry in both[1]),
            old_work_ns=work_of(both[0]) if is_timed else None,
            new_work_ns=work_of(both[1]) if is_timed else None,
            old_calls=calls[0] if has_calls else None,
            new_calls=calls[1] if has_calls else None,
            old_kernel=kernels[0],
            new_kernel=kernels[1],
            old_shapes=shapes[0],
            new_shapes=shapes[1],
            source=_source(group, self.time, delta),
        )
        return replace(row, change=_classified(row, group, pool)) if is_timed else row

    def _leading(self, group: list[Entry], key: Callable[[Entry], _T | None]) -> _T | None:
        """The value that most of the group's change goes with, if there is one."""
        moves = {value: abs(self.delta(own)) for value, own in grouped(group, key).items()}
        whole = sum(moves.values())
        return next((value for value, move in moves.items() if move > _MOSTLY * whole), None)

    def _module(self, group: list[Entry]) -> str | None:
        """The nearest parent of the modules that hold most of the change."""
        moves = {name: abs(self.delta(own)) for name, own in _by_module(group).items()}
        paths, rest = [], _MOSTLY * sum(moves.values())
        for name in sorted(moves, key=lambda name: (-moves[name], name or "")):
            if rest >= 0:
                paths, rest = [*paths, name], rest - moves[name]
        return _common_parent(paths)

    def changed_shapes(self, group: list[Entry]) -> list[str | None]:
        """The main inputs of each side, if the other side has none like them."""
        found, is_other = [], []
        for own, other in zip(sides(group), self._digests[::-1], strict=True):
            cells = [entry.cell for entry in own if entry.cell.shapes]
            main = max(cells, key=lambda cell: cell.work_ns, default=None)
            strange = [
                c for c in cells if digests(c.at.op, c.shapes or "")[self._knows_lists] not in other
            ]
            found.append(main and main.shapes)
            is_other.append(2 * sum(cell.work_ns for cell in strange) > work_of(own))
        return found if all(found) and any(is_other) and found[0] != found[1] else [None, None]

    @cached_property
    def _digests(self) -> list[set[str]]:
        return [set(ledger.shapes.split()) for ledger in (self.old, self.new)]

    @cached_property
    def _knows_lists(self) -> bool:
        """Older versions record no arguments but tensors."""
        has = [any("(" in (c.shapes or "") for c in each.cells) for each in (self.old, self.new)]
        return has[0] == has[1]

    def _kernel_rows(self, key: Key) -> Iterator[Row]:
        group = self.ops[key]
        if key.part not in WORK or not any(entry.cell.at.kernel for entry in group):
            yield self._op_rows[key]
            return
        for name, own in _by_kernel(group):
            own = [replace(entry, pool=None) for entry in own]
            row = self._row(key, own, lambda cell: cell.launches)
            yield replace(row, name=name or row.name)

    def _rolled_up(self, by_module: bool) -> list[Row]:
        """Each takes its kind of change from the op that moved most in it."""
        pieces: dict[tuple[str | None, str | None], list[tuple[Key, list[Entry]]]] = {}
        for key, group in self.ops.items():
            for module, own in (_by_module(group) if by_module else {None: group}).items():
                pieces.setdefault((key.phase, module), []).append((key, own))
        rows = []
        for (phase, module), own_pieces in pieces.items():
            parts = [
                self._row(key, own, lambda c: c.calls) if by_module else self._op_rows[key]
                for key, own in own_pieces
            ]
            main = max(parts, key=lambda row: (abs(row.delta_ns), row.name, row.part))
            margin = math.hypot(*(row.margin_ns or 0 for row in parts))
            known = {
                "name": (module or "outside any module") if by_module else phase or "any phase",
                "margin_ns": round(margin) if self.has_spread else None,
                "change": main.change,
                "phase": phase,
                "module": module,
                "op": main.name,
                **{
                    n: sum(getattr(row, n) for row in parts)
                    for n in ("delta_ns", "old_ns", "new_ns")
                },
            }
            rows.append(Row(**(dict.fromkeys(vars(main)) | known)))  # type: ignore[arg-type]
        return rows


def _change(entries: Iterable[Entry], time: Callable[[Cell], int]) -> int:
    return sum(time(entry.cell) * (1 if entry.side else -1) for entry in entries)


def _name(key: Key, late_rank: int | None) -> str:
    if key.part == Part.LATE_RANK:
        whom = "late ranks" if late_rank is None else f"rank {late_rank}"
        return f"waiting for {whom} in {key.op or 'a collective'}"
    return key.op or key.kernel or (QUEUED if key.part == Part.QUEUE else OUTSIDE)


def _classified(row: Row, group: list[Entry], pool: Pool | None) -> str:
    if pool == Pool.REPLACED:
        return "other_kernel" if row.part in WORK else "waiting"
    works, calls = (
        (row.old_work_ns or 0, row.new_work_ns or 0),
        (row.old_calls or 0, row.new_calls or 0),
    )
    if pool == Pool.SYNC or row.part == Part.INPUT:
        return "waiting"
    if not all(sides(group)):
        return "new" if group[0].side else "gone"
    moved = works[1] - works[0]
    if row.part in WORK and (2 * abs(moved) < abs(row.delta_ns) or moved * row.delta_ns < 0):
        return "waiting"
    gone, new = map(work_of, sides(unpaired(group, lambda entry: entry.cell.at.kernel)))
    if (
        row.part in WORK
        and 2 * abs(new - gone) > abs(moved)
        and 10 * min(gone, new) < max(gone, new)
    ):
        return "new" if new > gone else "gone"
    if (
        all(calls)
        and 2 * abs(calls[1] - calls[0]) * (works[0] / calls[0] + works[1] / calls[1])
        > 2 * abs(moved) + 1
    ):
        return "more_calls" if calls[1] > calls[0] else "fewer_calls"
    if row.part == Part.HOST:
        return "waiting"
    if row.old_shapes:
        return "other_shapes"
    if row.old_kernel != row.new_kernel:
        return "other_kernel"
    return "slower" if moved > 0 else "faster"


def _changed_kernels(group: list[Entry]) -> list[str | None]:
    """Each side's main kernel: of those that the other lacks, if these matter."""

    def main(entries: list[Entry]) -> str | None:
        times = {
            k: work_of(own) for k, own in grouped(entries, lambda e: e.cell.at.kernel or "").items()
        }
        return max(sorted(times), key=times.__getitem__, default=None) or None

    both, strange = sides(group), sides(unpaired(group, lambda entry: entry.cell.at.kernel))
    moved = abs(work_of(both[1]) - work_of(both[0]))
    if 2 * max(map(work_of, strange)) > max(moved, min(map(work_of, both)) / 5):
        return [main(own) or main(every) for own, every in zip(strange, both, strict=True)]
    return [main(group)] * 2


def _by_kernel(group: list[Entry]) -> Iterator[tuple[str | None, list[Entry]]]:
    """Pairs an op's kernels by name, then by family, and then whatever is left."""
    keys: list[Callable[[Entry], str | None]] = [
        lambda entry: entry.cell.at.kernel,
        lambda entry: family(entry.cell.at.kernel or ""),
        lambda entry: None,
    ]
    for key in keys:
        for own in grouped(group, key).values():
            if all(sides(own)):
                names = Counter[str]()
                for entry in own:
                    names[entry.cell.at.kernel or ""] += entry.cell.work_ns
                yield max(sorted(names), key=names.__getitem__), own
        group = unpaired(group, key)
    yield from grouped(group, keys[0]).items()


def _by_module(group: list[Entry]) -> dict[str | None, list[Entry]]:
    """Modules that only one side has meet at their nearest common parent, if both have some."""
    strange = unpaired(group, lambda entry: entry.cell.at.module)
    names = {entry.cell.at.module for entry in strange} if all(sides(strange)) else set()
    parent = _common_parent([name for name in names if name])
    return grouped(group, lambda e: parent if e.cell.at.module in names else e.cell.at.module)


def _common_parent(paths: Sequence[str | None]) -> str | None:
    return "/".join(commonprefix([(path or "").split("/") for path in paths])) or None


def _source(group: list[Entry], time: Callable[[Cell], int], delta: int) -> str | None:
    """From the side on which it takes longer."""
    cells = [entry.cell for entry in sides(group)[delta > 0] if entry.cell.source]
    return max(cells, key=time).source if cells else None
