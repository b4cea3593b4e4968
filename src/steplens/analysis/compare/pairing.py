"""Decides which sites of the old run and of the new one are the same piece of work.

Sites pair by phase and op. Each pass below finds work that changed its name, and gives the sites of
both sides a key that they share. Every pass treats the two sides alike.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from steplens.analysis.step_profile.model import Site, SiteCost, StepPart, StepProfile, group_by
from steplens.core.records import dataclass
from steplens.taxonomy import stable_names
from steplens.taxonomy.kernels import kernel_family

COMPILED = "compiled code"
LAUNCHING = "launching"
# An input whose last two sizes are equal, as the scores of attention are.
_SQUARE_SHAPE = re.compile(r"\d, ?(\d{2,}), ?\1\]")
_VAGUE_FAMILIES = (
    "other",
    "elementwise",
    "layout",
    "reduction",
    "activation",
    "indexing",
    "random",
)
_OP_PARTS = (StepPart.COMPUTE, StepPart.HOST)
_MIN_SAME_CALLS_RATIO = 0.75
_MIN_OPLESS_SHARE_CHANGE = 0.1


class MergeReason(Enum):
    """Why sites of different ops share a row."""

    REPLACED = auto()  # One side does the work with other ops.
    SYNC = auto()  # They are a sync and the idle time after it.
    KERNELS = auto()  # Their kernels are of one kind, though their ops differ or are unknown.


class PairKey(NamedTuple):
    """Entries with the same key are the same work, and make one row."""

    phase: str | None
    part: StepPart
    op: str | None
    kernel: str | None = None  # Only for work with no op.


@dataclass
class PairEntry:
    """One site of one side, with the key that it pairs under."""

    is_new: bool
    site: Site
    cost: SiteCost
    phase: str | None  # None unless both sides have phases.
    key: PairKey
    caller: str | None
    merged: MergeReason | None = None

    def merge(self, reason: MergeReason, key: PairKey) -> None:
        self.merged = reason
        self.key = key

    def replace_with(self, op: str | None) -> None:
        self.merge(MergeReason.REPLACED, PairKey(self.key.phase, self.key.part, op))


Entries = list[PairEntry]
_key = attrgetter("key")


def split_sides(entries: Iterable[PairEntry]) -> tuple[Entries, Entries]:
    """The old entries and the new ones."""
    both = group_by(entries, lambda entry: entry.is_new)
    return both.get(False, []), both.get(True, [])


def has_both_sides(entries: Iterable[PairEntry]) -> bool:
    return len({entry.is_new for entry in entries}) == 2


def unpaired(entries: Iterable[PairEntry], key: Callable[[PairEntry], Hashable] = _key) -> Entries:
    """The entries whose key only one side has."""
    return [e for own in group_by(entries, key).values() if not has_both_sides(own) for e in own]


def work_ns(entries: Iterable[PairEntry]) -> int:
    return sum(entry.cost.work_ns for entry in entries)


def pair_sites(old: StepProfile, new: StepProfile) -> dict[PairKey, Entries]:
    """Groups the sites of both profiles. A pass sees only what no earlier pass has merged."""
    entries = list(_entries(old, new))
    for rekey in (
        _pair_new_syncs,
        _pair_graph_launches,
        _pair_kernels_without_op,
        _pair_attention,
        _pair_reimplemented,
        _pair_compiled,
        _pair_moved,
        _pair_by_family,
    ):
        rekey([entry for entry in entries if not entry.merged])
    if old.on_host and new.on_host:
        # On a CPU, generated code runs inside no op.
        for entry in (entry for entry in entries if entry.merged and entry.key.op == COMPILED):
            entry.key = entry.key._replace(part=StepPart.COMPUTE)
    return group_by(entries, _key)


def _entries(*profiles: StepProfile) -> Iterator[PairEntry]:
    has_phases = all(any(cost.site.phase for cost in each.costs) for each in profiles)
    has_links = all(any(cost.site.forward for cost in each.costs) for each in profiles)
    for is_new, profile in zip((False, True), profiles, strict=True):
        for cost in profile.costs:
            site = cost.site
            phase = site.phase if has_phases else None
            key = PairKey(phase, site.part, site.op, None if site.op else site.kernel)
            caller = (site.forward if has_links else None) or site.caller
            yield PairEntry(is_new, site, cost, phase, key, caller)


def _pair_new_syncs(entries: Entries) -> None:
    """Charges the idle time after a sync to it, if one side makes half a call more per step."""
    on_host = [entry for entry in entries if entry.key.part == StepPart.HOST]
    added_tenths = Counter[str | None]()
    for entry in on_host:
        added_tenths[entry.key.op] += round(entry.cost.calls * 10) * (1 if entry.is_new else -1)
    gaps = group_by((e for e in entries if e.site.after_sync), lambda e: e.site.after_sync)
    for sync, after in gaps.items():
        if abs(added_tenths[sync]) >= 5:
            own = [entry for entry in on_host if entry.key.op == sync]
            phase = min(own, key=lambda e: (-e.cost.calls, e.key.phase or "")).key.phase
            for entry in after + own:
                entry.merge(MergeReason.SYNC, PairKey(phase, entry.key.part, sync))


def _pair_graph_launches(entries: Entries) -> None:
    """If only one side replays graphs, its launches stand for all the other's host work."""
    names = ((e.is_new, e.site.kernel or e.site.op or "") for e in entries)
    if len({side for side, name in names if stable_names.GRAPH_LAUNCH.search(name)}) == 1:
        for entry in entries:
            if entry.key.part == StepPart.HOST:
                entry.merge(MergeReason.REPLACED, PairKey(None, StepPart.HOST, LAUNCHING))
            elif entry.key.part == StepPart.QUEUE:
                entry.key = entry.key._replace(phase=None)


def _pair_kernels_without_op(entries: Entries) -> None:
    """A replayed graph names no ops, so its kernels pair with the other side's by what they do."""
    kernels = (e for e in entries if e.key.part == StepPart.COMPUTE and e.site.kernel)
    for name, group in group_by(kernels, _kernel_kind).items():
        old, new = (
            work_ns(e for e in own if not e.key.op) / max(work_ns(own), 1)
            for own in split_sides(group)
        )
        if has_both_sides(group) and abs(new - old) > _MIN_OPLESS_SHARE_CHANGE:
            named = {entry.key for entry in group if entry.key.op}
            key = named.pop() if len(named) == 1 else PairKey(None, StepPart.COMPUTE, None, name)
            for entry in group:
                entry.merge(MergeReason.KERNELS, key)


def _kernel_kind(entry: PairEntry) -> str:
    kernel = entry.site.kernel or ""
    family = entry.site.family or kernel_family(kernel)
    return kernel if family in _VAGUE_FAMILIES else f"{family} kernels"


def _pair_attention(entries: Entries) -> None:
    """Pairs fused attention with the matmuls and softmax that spell it out on the other side."""
    ops = [e for e in entries if e.key.op and e.key.part in _OP_PARTS]
    fused = [e for e in ops if stable_names.FUSED_ATTENTION.search(f"{e.caller} {e.key.op}")]
    if not fused or has_both_sides(fused):
        return
    only_there = [entry for entry in unpaired(ops) if entry.is_new != fused[0].is_new]
    if not (spelled := [e for e in only_there if stable_names.SOFTMAX.match(e.key.op or "")]):
        return
    spelled += [e for e in only_there if stable_names.BATCHED_MATMUL.match(e.key.op or "")]
    # Scaling and masking share their ops with the rest of the model, so both sides' go along.
    unfused = (entry for entry in ops if entry.is_new != fused[0].is_new)
    spelled += [entry for entry in unfused if _SQUARE_SHAPE.search(entry.cost.shapes or "")]
    names = {(entry.key.phase, entry.key.op) for entry in spelled}
    for entry in fused + [e for e in ops if (e.key.phase, e.key.op) in names]:
        entry.replace_with("attention")


def _pair_reimplemented(entries: Entries) -> None:
    """Pairs by the caller if most work inside it changed, as with a fused optimizer."""
    ops = (e for e in entries if e.key.op and e.key.part in (*_OP_PARTS, StepPart.COPY))
    for (_, caller), group in group_by(ops, lambda e: (e.key.phase, e.caller or e.key.op)).items():
        computing = [entry for entry in group if entry.key.part == StepPart.COMPUTE]
        sides = zip(split_sides(unpaired(computing)), split_sides(computing), strict=True)
        if all(2 * work_ns(changed) > work_ns(every) for changed, every in sides):
            for entry in group:
                entry.replace_with(caller)


def _pair_compiled(entries: Entries) -> None:
    """Pairs generated kernels with the ops of the same phase that they fused."""
    for group in group_by(entries, lambda entry: entry.key.phase).values():
        if not (compiled := [entry for entry in group if entry.site.compiled]):
            continue
        if has_both_sides(compiled):
            changed = unpaired(compiled)
        else:
            ops = group_by((entry for entry in group if entry.key.part in _OP_PARTS), _key)
            changed = [e for same in ops.values() if not _is_called_alike(same) for e in same]
        for same_part in group_by(changed, lambda entry: entry.key.part).values():
            if has_both_sides(same_part) and any(entry.site.compiled for entry in same_part):
                for entry in same_part:
                    entry.replace_with(COMPILED)


def _is_called_alike(entries: Entries) -> bool:
    fewer, more = sorted(sum(entry.cost.calls for entry in own) for own in split_sides(entries))
    return fewer >= _MIN_SAME_CALLS_RATIO * more > 0


def _pair_moved(entries: Entries) -> None:
    """Pairs an op with itself in another phase, or under another vendor's name."""

    def neutral_key(entry: PairEntry) -> PairKey:
        return entry.key._replace(phase=None, op=stable_names.without_vendor(entry.key.op or ""))

    for group in filter(has_both_sides, group_by(unpaired(entries), neutral_key).values()):
        phases = {entry.key.phase for entry in group}
        key = min((entry.key for entry in group), key=lambda key: key.op or "")
        for entry in group:
            entry.key = key if len(phases) == 1 else key._replace(phase=None)


def _pair_by_family(entries: Entries) -> None:
    """Pairs what is left by its main kernel or that kernel's family, as two libraries' matmuls."""
    left = (e for e in unpaired(entries) if e.key.part == StepPart.COMPUTE and e.site.kernel)
    alike: dict[PairKey, Entries] = defaultdict(list)
    for key, op in group_by(left, _key).items():
        main = max(op, key=lambda entry: entry.cost.work_ns)
        alike[PairKey(key.phase, key.part, None, _kernel_kind(main))] += op
    for key, group in alike.items():
        for entry in group if has_both_sides(group) else ():
            entry.merge(MergeReason.KERNELS, key)
