"""Two ledgers in; one verdict, its causes and its notes out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from steplens.analysis.compare.context import (
    CommChange,
    FindingChange,
    MemoryChange,
    Setting,
    comm_changed,
    findings_changed,
    memory_changed,
    peaks_of,
    settings_changed,
)
from steplens.analysis.compare.gate import Gate, Limit
from steplens.analysis.compare.interval import Side
from steplens.analysis.compare.rows import Row
from steplens.analysis.compare.verdict import ToRecord, Verdict
from steplens.analysis.step_profile.model import Ledger
from steplens.core.notes import Notes, listed
from steplens.core.units import format_change, format_share

_OLD_BASELINE = (
    "a baseline of steplens 0.1.0 measured its steps in another way; save it again from its "
    "traces with steplens baseline"
)
_PROFILER_OPTIONS = ("with_stack", "record_shapes", "profile_memory", "with_flops", "with_modules")


@dataclass(frozen=True)
class Measured:
    """One side."""

    step_ns: int | None
    runs: int
    steps: int
    pause_ns: int | None = None
    """The time in pauses for each step, which is no part of `step_ns`."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    verdict: str = "unsure"
    reason: str | None = "no_time"
    """Why it is unsure."""
    delta_ns: int | None = None
    low_ns: int | None = None
    high_ns: int | None = None
    old: Measured
    new: Measured
    to_record: ToRecord | None = None
    rows: tuple[Row, ...] = ()
    remainder_ns: int | None = None
    phases: tuple[Row, ...] = ()
    settings: tuple[Setting, ...]
    comm: tuple[CommChange, ...]
    memory: MemoryChange | None
    findings: tuple[FindingChange, ...]
    gates: tuple[Gate, ...] = ()

    @property
    def failed(self) -> bool:
        return any(gate.status == "failed" for gate in self.gates)

    @property
    def unconfirmed(self) -> bool:
        return not self.failed and any(gate.unconfirmed for gate in self.gates)


def compare(old: Ledger, new: Ledger, by: str, limits: Sequence[Limit]) -> tuple[Difference, Notes]:
    notes = Notes()
    found = Difference(
        old=Measured(None, len(old.runs), 0),
        new=Measured(None, len(new.runs), 0),
        settings=settings_changed(old, new),
        comm=comm_changed(old, new),
        memory=memory_changed(old, new),
        findings=findings_changed(old, new),
    )
    most = None
    if all(any(run.steps_ns for run in each.runs) for each in (old, new)):
        verdict = Verdict(old, new)
        found, most = _with_time(found, verdict, by), verdict.most_ns
        if verdict.has_unlike_steps:
            # The two step times measure different things, so their difference means nothing.
            found = replace(found, delta_ns=None, low_ns=None, high_ns=None, remainder_ns=None)
            found = replace(found, rows=(), phases=())
            notes.warn("old_baseline", _OLD_BASELINE)
        _note_doubts(verdict, found.settings, notes)
        _note_method(verdict, notes)
    else:
        notes.inform("no_time", "a side has no timeline, so step times are not compared")
    _note_gaps(found, old, new, any(limit.name == "memory" for limit in limits), notes)
    return replace(found, gates=tuple(_judged(limit, found, most) for limit in limits)), notes


def _with_time(found: Difference, verdict: Verdict, by: str) -> Difference:
    def measured(side: Side, ledger: Ledger) -> Measured:
        pause_ns = round(fmean(run.pause_ns for run in ledger.runs if run.steps_ns))
        known = None if ledger.has_old_steps else pause_ns
        return Measured(round(side.mean), len(side.runs), side.steps, known)

    delta, margin, attribution = verdict.interval.delta, verdict.margin, verdict.attribution
    rows, phases = (attribution.rows(each) if attribution else () for each in (by, "phase"))
    return replace(
        found,
        verdict=verdict.word,
        reason=verdict.doubt,
        delta_ns=delta,
        low_ns=None if margin is None else delta - margin,
        high_ns=None if margin is None else delta + margin,
        old=measured(verdict.interval.old, verdict.old),
        new=measured(verdict.interval.new, verdict.new),
        to_record=verdict.to_record,
        rows=tuple(rows),
        remainder_ns=delta - sum(row.delta_ns for row in rows),
        phases=tuple(phases),
    )


def _judged(limit: Limit, found: Difference, most_ns: int | None) -> Gate:
    if limit.name == "time":
        is_real = found.verdict in ("slower", "faster")
        return limit.judge(found.old.step_ns, found.delta_ns, most_ns, is_real)
    if not (memory := found.memory):
        return limit.judge(None, None, None, False)
    return limit.judge(memory.old_bytes, memory.delta_bytes, memory.delta_bytes, memory.confirmed)


def _note_doubts(verdict: Verdict, settings: Sequence[Setting], notes: Notes) -> None:
    old, new, machine = verdict.old, verdict.new, verdict.machine
    if machine.is_likely and verdict.doubt != "noise":
        others = f", or else the change of {listed((s.name for s in settings), 2)}" * bool(settings)
        way = "slower" if verdict.interval.delta > 0 else "faster"
        notes.warn(
            "machine",
            f"the machine is the likely cause{others}: {format_share(machine.moved_share)} of "
            f"{machine.controls} unrelated host-timed ops got {way} at once",
        )
    if verdict.likeness.is_unrelated:
        notes.warn("other_workload", "the workloads differ: they have next to no op in common")
    elif verdict.likeness.is_partial:
        notes.warn("other_workload", "the workloads differ: each has much that the other lacks")
    elif differing := verdict.likeness.differing:
        names = listed(dict.fromkeys(row.name for row in differing), 2)
        notes.warn("other_workload", f"the workloads differ: other shapes or counts of {names}")
    if not verdict.has_steps:
        notes.inform("no_interval", "a side has no steps, so there is no interval and no verdict")
    elif verdict.margin is None:
        notes.inform("no_interval", "a side has one step, so there is no interval and no verdict")
    elif old.step_source != new.step_source:
        notes.warn(
            "other_steps",
            f"steps were found in different ways ({old.step_source}, {new.step_source}), so may "
            "not be the same stretch of work",
        )
    if verdict.is_one_recording:
        notes.warn("same_recording", "both sides are the same recording")
    on = [
        {name for name in _PROFILER_OPTIONS if each.settings.get(name) == "1"}
        for each in (old, new)
    ]
    # A trace names only the options that are on, and one of an older version names none.
    is_same_software = not any(s.name == "format" or s.name.endswith("_version") for s in settings)
    if on[0] != on[1] and (all(on) or is_same_software):
        notes.warn(
            "other_profiling",
            f"only one side was recorded with {listed(sorted(on[0] ^ on[1]))}, which slows the "
            "host; record both alike",
        )


def _note_method(verdict: Verdict, notes: Notes) -> None:
    usual, every = verdict.usual, verdict.every
    old, new = every.old.steps - usual.old.steps, every.new.steps - usual.new.steps
    if old or new:
        how = "recur, so they count; without" if verdict.with_stalls else "are left out; with"
        other = format_change((usual if verdict.with_stalls else every).delta)
        is_large = not verdict.with_stalls and abs(every.delta - usual.delta) > verdict.tolerance
        (notes.warn if is_large else notes.inform)(
            "stalls", f"steps far from the rest (old: {old}, new: {new}) {how} them it is {other}"
        )
    if not verdict.attribution:
        notes.warn("no_attribution", "a side does not show the device's work, so there are no rows")
    elif verdict.attribution.by_host:
        notes.inform("host_paced", "where the host sets the pace, the work under it is hidden")


def _note_gaps(
    found: Difference, old: Ledger, new: Ledger, gates_memory: bool, notes: Notes
) -> None:
    lacking = [name for name, each in (("old", old), ("new", new)) if not peaks_of(each)]
    if not found.memory and (gates_memory or len(lacking) < 2):
        why = f"no peak in the {' or '.join(lacking)} run; record with --memory"
        told = f"memory is not compared: {why if lacking else 'one peak is of a CPU, one of a GPU'}"
        (notes.warn if gates_memory else notes.inform)("no_memory", told)
    if old.symptoms is None or new.symptoms is None:
        notes.inform("findings_skipped", "diagnoses are not compared; run diagnose on each side")
