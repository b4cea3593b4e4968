"""What else differs: settings, communication, memory and diagnoses."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low

from steplens.analysis.step_profile.model import Ledger, Traffic

# Findings are told from 2% of the step, so one near that may come and go by chance.
_WORTH_TELLING = 0.04
# One that is this many times smaller on the other side is as good as absent there.
_SLIGHT = 4
_FIRST = ("device", "world_size")


@dataclass(frozen=True)
class Setting:
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class CommChange:
    """Per step and rank."""

    operation: str
    old_calls: float
    new_calls: float
    old_bytes: int | None
    new_bytes: int | None
    old_ns: int
    new_ns: int
    old_exposed_ns: int
    new_exposed_ns: int


@dataclass(frozen=True)
class HolderChange:
    role: str
    op: str | None
    delta_bytes: int
    old_bytes: int
    new_bytes: int


@dataclass(frozen=True)
class MemoryChange:
    old_bytes: int
    new_bytes: int
    delta_bytes: int
    confirmed: bool
    """Every run of one side peaks above every run of the other."""
    rows: tuple[HolderChange, ...]
    remainder_bytes: int


@dataclass(frozen=True)
class FindingChange:
    kind: str
    title: str
    change: str
    recoverable_ns: int


def settings_changed(old: Ledger, new: Ledger) -> tuple[Setting, ...]:
    """A setting that one trace does not record is no difference. An unset variable is one."""
    lists_variables = all("python_version" in each.settings for each in (old, new))
    names = sorted(old.settings | new.settings, key=lambda name: (name not in _FIRST, name))
    found = (Setting(name, old.settings.get(name), new.settings.get(name)) for name in names)
    return tuple(
        each
        for each in found
        if each.old != each.new
        and ((each.old and each.new) or (lists_variables and each.name.isupper()))
    )


def comm_changed(old: Ledger, new: Ledger) -> tuple[CommChange, ...]:
    if not (old.step_source and new.step_source):
        return ()
    before, after = ({each.operation: each for each in side.traffic} for side in (old, new))
    found = []
    for name in sorted(before | after):
        a, b = (side.get(name, Traffic(name, 0, 0, 0, 0)) for side in (before, after))
        found.append(
            CommChange(
                name,
                a.calls,
                b.calls,
                a.bytes,
                b.bytes,
                a.time_ns,
                b.time_ns,
                a.exposed_ns,
                b.exposed_ns,
            )
        )
    return tuple(sorted(found, key=lambda row: -abs(row.new_exposed_ns - row.old_exposed_ns)))


def peaks_of(ledger: Ledger) -> list[int]:
    return [run.peak_bytes for run in ledger.runs if run.peak_bytes is not None]


def memory_changed(old: Ledger, new: Ledger) -> MemoryChange | None:
    before, after = peaks_of(old), peaks_of(new)
    if not (before and after) or old.memory_on_host != new.memory_on_host:
        return None
    sizes = [Counter({(h.role, h.op): h.bytes for h in side.holders}) for side in (old, new)]
    rows = [
        HolderChange(*key, sizes[1][key] - sizes[0][key], sizes[0][key], sizes[1][key])
        for key in (sizes[0] | sizes[1] if all(sizes) else ())
        if sizes[0][key] != sizes[1][key]
    ]
    rows.sort(key=lambda row: (-abs(row.delta_bytes), row.role, row.op or ""))
    delta = median_low(after) - median_low(before)
    return MemoryChange(
        old_bytes=median_low(before),
        new_bytes=median_low(after),
        delta_bytes=delta,
        confirmed=min(after) > max(before) or max(after) < min(before),
        rows=tuple(rows),
        remainder_bytes=delta - sum(row.delta_bytes for row in rows),
    )


def findings_changed(old: Ledger, new: Ledger) -> tuple[FindingChange, ...]:
    if old.symptoms is None or new.symptoms is None:
        return ()
    found = [
        FindingChange(each.kind, each.title, change, each.recoverable_ns)
        for change, own, other in (
            ("new", new.symptoms, old.symptoms),
            ("gone", old.symptoms, new.symptoms),
        )
        for each in own
        if not any(s.kind == each.kind and _SLIGHT * s.share >= each.share for s in other)
        and (each.share >= _WORTH_TELLING or not each.recoverable_ns)
    ]
    return tuple(sorted(found, key=lambda each: -each.recoverable_ns))
