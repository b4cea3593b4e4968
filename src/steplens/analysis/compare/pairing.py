"""Decides which cells of the old run and of the new one are the same piece of work.

Cells pair by phase and op. Each pass below finds work that changed its name, and files the cells
of both sides under a name that they share. Every pass treats the two sides alike.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from steplens.analysis.kernel_names import family
from steplens.analysis.step_profile.model import Cell, Ledger, Part

OLD, NEW = 0, 1
COMPILED, LAUNCHING, ATTENTION = "compiled code", "launching", "attention"
_FUSED_ATTENTION = re.compile(r"scaled_dot_product|flash_?attn|FlashAttention", re.I)
_SOFTMAX = re.compile(r"^aten::_(safe_)?softmax")
_BATCHED_PRODUCT = re.compile(r"^aten::(bmm|baddbmm)$")
_SQUARES = re.compile(r"\d, ?(\d{2,}), ?\1\]")
_VENDOR = re.compile(r"^(cuda|hip)(?=[A-Z])|(?<=::)_?(cudnn|miopen|mkldnn)_|^_?(Cudnn|Miopen)")
_UNSPECIFIC = ("other", "elementwise", "layout", "reduction")
_LIKE_CALLS, _NOTABLE = 0.75, 0.1

_Key = TypeVar("_Key", bound=Hashable)


class Pool(Enum):
    """Why cells of different ops share a row."""

    REPLACED = auto()
    SYNC = auto()
    KERNELS = auto()


class Key(NamedTuple):
    phase: str | None
    part: Part
    op: str | None
    kernel: str | None = None
    """Only for work with no op."""


@dataclass
class Entry:
    side: int
    cell: Cell
    phase: str | None
    key: Key
    caller: str | None
    pool: Pool | None = None

    def file_under(self, op: str | None, pool: Pool | None = Pool.REPLACED) -> None:
        self.key, self.pool = self.key._replace(op=op, kernel=None), pool


def grouped(entries: Iterable[Entry], key: Callable[[Entry], _Key]) -> dict[_Key, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def sides(entries: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    both = grouped(entries, lambda entry: entry.side)
    return both[OLD], both[NEW]


def unpaired(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[Entry]:
    return [e for group in grouped(entries, key).values() if not all(sides(group)) for e in group]


def work_of(entries: Iterable[Entry]) -> int:
    return sum(entry.cell.work_ns for entry in entries)


def calls_of(entries: Iterable[Entry]) -> float:
    return sum(entry.cell.calls for entry in entries)


def pair(old: Ledger, new: Ledger) -> list[Entry]:
    entries = list(_entries(old, new))
    passes = (_new_syncs, _graphs, _without_op, _attention, _reimplemented, _compiled, _moved)
    for rename in (*passes, _families):
        rename([entry for entry in entries if not entry.pool])
    if old.on_host and new.on_host:
        # On a CPU, generated code runs inside no op.
        for entry in (entry for entry in entries if entry.pool and entry.key.op == COMPILED):
            entry.key = entry.key._replace(part=Part.COMPUTE)
    return entries


def _entries(*ledgers: Ledger) -> Iterator[Entry]:
    has_phases = all(any(cell.at.phase for cell in each.cells) for each in ledgers)
    has_links = all(any(cell.at.forward for cell in each.cells) for each in ledgers)
    for side, ledger in enumerate(ledgers):
        for cell in ledger.cells:
            at = cell.at
            key = Key(
                at.phase if has_phases else None, at.part, at.op, None if at.op else at.kernel
            )
            yield Entry(
                side, cell, key.phase, key, (at.forward if has_links else None) or at.caller
            )


def _key(entry: Entry) -> Key:
    return entry.key


def _new_syncs(entries: list[Entry]) -> None:
    """The gap after a sync is the sync's doing if only one side syncs so."""
    calls = Counter[tuple[int, str | None]]()
    for entry in entries:
        calls[entry.side, entry.key.op] += round(entry.cell.calls * 10) * (
            entry.key.part == Part.HOST
        )
    gaps = grouped((e for e in entries if e.cell.at.after_sync), lambda e: e.cell.at.after_sync)
    for sync, group in gaps.items():
        if abs(calls[OLD, sync] - calls[NEW, sync]) >= 5:
            own = [e for e in entries if e.key.part == Part.HOST and e.key.op == sync]
            phase = max(
                sorted(own, key=lambda e: e.key.phase or ""), key=lambda e: e.cell.calls
            ).key.phase
            for entry in group + own:
                entry.file_under(sync, Pool.SYNC)
                entry.key = entry.key._replace(phase=phase)


def _attention(entries: list[Entry]) -> None:
    """Fused on one side, and on the other spelled out by the model, with no op around it."""
    inside = [e for e in entries if e.key.op and e.key.part in (Part.COMPUTE, Part.HOST)]
    fused = [e for e in inside if _FUSED_ATTENTION.search(f"{e.caller} {e.key.op}")]
    if len({entry.side for entry in fused}) != 1:
        return
    others = [entry for entry in inside if entry.side != fused[0].side]
    new = [entry for entry in unpaired(inside, _key) if entry.side != fused[0].side]
    if not any(_SOFTMAX.match(entry.key.op or "") for entry in new):
        return
    spelled = [e for e in new if _SOFTMAX.match(op := e.key.op or "") or _BATCHED_PRODUCT.match(op)]
    # Scaling and masking share their ops with the rest of the model, so both sides' go along.
    on_scores = [entry for entry in others if _SQUARES.search(entry.cell.shapes or "")]
    ops = {(entry.key.phase, entry.key.op) for entry in spelled + on_scores}
    for entry in fused + [e for e in inside if (e.key.phase, e.key.op) in ops]:
        entry.file_under(ATTENTION)


def _reimplemented(entries: list[Entry]) -> None:
    """One op, done by other ops inside: attention with another backend, or a fused optimizer."""
    inside = (e for e in entries if e.key.op and e.key.part in (Part.COMPUTE, Part.COPY, Part.HOST))
    for (_, caller), group in grouped(
        inside, lambda e: (e.key.phase, e.caller or e.key.op)
    ).items():
        computing = [entry for entry in group if entry.key.part == Part.COMPUTE]
        changed = sides(unpaired(computing, _key))
        if all(
            2 * work_of(own) > work_of(all_)
            for own, all_ in zip(changed, sides(computing), strict=True)
        ):
            for entry in group:
                entry.file_under(caller)


def _graphs(entries: list[Entry]) -> None:
    """A graph's launch stands for all the host's work that it captured."""
    launches = (e for e in entries if "GraphLaunch" in (e.cell.at.kernel or e.cell.at.op or ""))
    if len({entry.side for entry in launches}) == 1:
        for entry in entries:
            if entry.key.part == Part.HOST:
                entry.key, entry.pool = Key(None, Part.HOST, LAUNCHING), Pool.REPLACED
            elif entry.key.part == Part.QUEUE:
                entry.key = entry.key._replace(phase=None)


def _without_op(entries: list[Entry]) -> None:
    """A replayed graph names no ops, so its kernels meet the other side's by what they do."""
    work = (entry for entry in entries if entry.key.part == Part.COMPUTE and entry.cell.at.kernel)
    for name, group in grouped(work, _kind_of_kernel).items():
        both = sides(group)
        less, more = sorted(
            work_of(e for e in own if not e.key.op) / max(work_of(own), 1) for own in both
        )
        if all(both) and more - less > _NOTABLE:
            named = {entry.key for entry in group if entry.key.op}
            key = named.pop() if len(named) == 1 else Key(None, Part.COMPUTE, None, name)
            for entry in group:
                entry.key, entry.pool = key, Pool.KERNELS


def _kind_of_kernel(entry: Entry) -> str:
    kernel = entry.cell.at.kernel or ""
    return kernel if (kind := family(kernel)) in _UNSPECIFIC else f"{kind} kernels"


def _compiled(entries: list[Entry]) -> None:
    """Generated kernels stand for the ops that they fused, in the same phase."""
    for group in grouped(entries, lambda entry: entry.key.phase).values():
        if not (compiled := [entry for entry in group if entry.cell.at.compiled]):
            continue
        if all(sides(compiled)):
            changed = unpaired(compiled, _key)
        else:
            runs = (e for e in group if e.key.part in (Part.COMPUTE, Part.HOST))
            changed = [
                e for same in grouped(runs, _key).values() if not _as_often(same) for e in same
            ]
        for same_part in grouped(changed, lambda entry: entry.key.part).values():
            if all(sides(same_part)) and any(entry.cell.at.compiled for entry in same_part):
                for entry in same_part:
                    entry.file_under(COMPILED)


def _as_often(entries: list[Entry]) -> bool:
    fewer, more = sorted(map(calls_of, sides(entries)))
    return fewer >= _LIKE_CALLS * more > 0


def without_vendor(name: str) -> str:
    return _VENDOR.sub("", name)


def _moved(entries: list[Entry]) -> None:
    """The same op in another phase, or under another vendor's name."""

    def neutral(entry: Entry) -> Hashable:
        return entry.key._replace(phase=None, op=without_vendor(entry.key.op or ""))

    for group in grouped(unpaired(entries, _key), neutral).values():
        if all(sides(group)):
            phases = {entry.key.phase for entry in group}
            key = min((entry.key for entry in group), key=lambda key: key.op or "")
            for entry in group:
                entry.key = key if len(phases) == 1 else key._replace(phase=None)


def _families(entries: list[Entry]) -> None:
    """What is left pairs by its main kernel, or by kind, as one library's matmul and another's."""
    left = (e for e in unpaired(entries, _key) if e.key.part == Part.COMPUTE and e.cell.at.kernel)
    alike: dict[Key, list[Entry]] = defaultdict(list)
    for key, op in grouped(left, _key).items():
        main = max(op, key=lambda entry: entry.cell.work_ns)
        alike[Key(key.phase, key.part, None, _kind_of_kernel(main))] += op
    for key, group in alike.items():
        if all(sides(group)):
            for entry in group:
                entry.key, entry.pool = key, Pool.KERNELS
