"""The causes of a change: rows that add up to it, by op, kernel, module or phase."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from steplens.analysis.compare.pairing import Entry, Key, Pool, grouped, pair, sides, unpaired
from steplens.analysis.compare.rows import Describer, Row, by_module, change_of, main_kernel
from steplens.analysis.kernel_names import family
from steplens.analysis.step_profile.model import WORK, Cell, Ledger

BY = ("op", "kernel", "module", "phase")
_BLANK: dict[str, Any] = dict.fromkeys(field.name for field in fields(Row))
_TOTALS = ("delta_ns", "old_ns", "new_ns")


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
    def op_rows(self) -> dict[Key, Row]:
        return {key: self._describer.row(key, group) for key, group in self.ops.items()}

    @cached_property
    def by_host(self) -> bool:
        """Under a slow host, a longer kernel only shortens the gap after it, and the two cancel.

        Then the host is charged for that time. This is done only if it removes much cancelling.
        """
        plain = [change_of(group, lambda c: c.wall_ns) for group in self.ops.values()]
        paced = [change_of(group, lambda c: c.wall_ns + c.shadow_ns) for group in self.ops.values()]
        movement = sum(map(abs, plain))
        cancelling = movement - abs(sum(plain))
        return movement - sum(map(abs, paced)) > max(cancelling / 4, movement / 10)

    @cached_property
    def _describer(self) -> Describer:
        def time(cell: Cell) -> int:
            return cell.wall_ns + cell.shadow_ns * self.by_host + cell.stall_ns * self.with_stalls

        return Describer((self.old, self.new), time, self.has_spread)

    def rows(self, by: str) -> list[Row]:
        """The largest first. Work that changed while hidden is there too, with no delta."""
        if by == "op":
            rows = list(self.op_rows.values())
        elif by == "kernel":
            rows = [row for key in self.ops for row in self._kernel_rows(key)]
        else:
            rows = list(self._rolled_up(by == "module"))
        rows = [
            r for r in rows if r.delta_ns or (r.part in WORK and r.old_work_ns != r.new_work_ns)
        ]
        return sorted(rows, key=lambda r: (-abs(r.delta_ns), r.name, str((r.phase, r.part, r.op))))

    def _kernel_rows(self, key: Key) -> Iterator[Row]:
        if key.part not in WORK or not main_kernel(self.ops[key]):
            yield self.op_rows[key]
            return
        for own in _by_kernel([replace(entry, pool=Pool.KERNELS) for entry in self.ops[key]]):
            row = self._describer.row(key, own)
            shapes = self.op_rows[key].old_shapes, self.op_rows[key].new_shapes
            if shapes[0] and row.change in ("slower", "faster"):
                row = replace(
                    row, change="other_shapes", old_shapes=shapes[0], new_shapes=shapes[1]
                )
            yield replace(row, name=main_kernel(own) or row.name)

    def _rolled_up(self, with_modules: bool) -> Iterator[Row]:
        """Each takes its kind of change from the op that moved most in it."""
        pieces = defaultdict(list)
        for key, group in self.ops.items():
            for phase, in_phase in grouped(group, lambda entry: entry.phase).items():
                for module, own in (
                    by_module(in_phase) if with_modules else {None: in_phase}
                ).items():
                    is_whole = len(own) == len(group)
                    row = self.op_rows[key] if is_whole else self._describer.row(key, own)
                    pieces[phase, module].append(row)
        for (phase, module), rows in pieces.items():
            main = max(rows, key=lambda row: (abs(row.delta_ns), row.name, row.part))
            margin = round(math.hypot(*(row.margin_ns or 0 for row in rows)))
            known: dict[str, Any] = {
                "name": (module or "outside any module") if with_modules else phase or "whole step",
                "margin_ns": margin if self.has_spread else None,
                "change": main.change,
                "phase": phase,
                "module": module,
                "op": main.name,
                **{name: sum(getattr(row, name) for row in rows) for name in _TOTALS},
            }
            yield Row(**(_BLANK | known))


def _by_kernel(group: list[Entry]) -> Iterator[list[Entry]]:
    """Pairs an op's kernels by name, then by family, and then whatever is left."""
    keys: list[Callable[[Entry], str | None]] = [
        lambda entry: entry.cell.at.kernel,
        lambda entry: family(entry.cell.at.kernel or ""),
        lambda entry: None,
    ]
    for key in keys:
        yield from (own for own in grouped(group, key).values() if all(sides(own)))
        group = unpaired(group, key)
    yield from grouped(group, keys[0]).values()
