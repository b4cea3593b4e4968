"""Two ledgers in, one verdict and its causes out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from steplens.analysis.compare.interval import Interval, interval_of
from steplens.analysis.compare.likeness import Likeness, likeness_of
from steplens.analysis.compare.machine import Machine, suspect_machine
from steplens.analysis.compare.rows import Attribution, Row
from steplens.analysis.ledger.model import Ledger
from steplens.core.notes import Notes, listed
from steplens.core.units import format_change, format_share

SAME_WITHIN = 0.02
SIDES = ("old", "new")
_FEWEST_RUNS_FOR_MACHINE = 3
_PROFILER_OPTIONS = ("with_stack", "record_shapes", "profile_memory", "with_flops", "with_modules")


@dataclass(frozen=True)
class Measured:
    """One side."""

    step_ns: int | None
    runs: int
    steps: int


@dataclass(frozen=True)
class ToRecord:
    """On each side, in all."""

    runs: int
    steps: int


@dataclass(frozen=True)
class Difference:
    old: Measured
    new: Measured
    settings: tuple[Setting, ...]
    comm: tuple[CommChange, ...]
    memory: MemoryChange | None
    findings: tuple[FindingChange, ...]
    verdict: str = "unsure"
    reason: str | None = None
    """Why it is unsure."""
    delta_ns: int | None = None
    low_ns: int | None = None
    high_ns: int | None = None
    to_record: ToRecord | None = None
    rows: tuple[Row, ...] = ()
    remainder_ns: int | None = None
    phases: tuple[Row, ...] = ()
    gates: tuple[Gate, ...] = ()

    @property
    def failed(self) -> bool:
        return any(gate.status == "failed" for gate in self.gates)


def compare(old: Ledger, new: Ledger, by: str, limits: Sequence[Limit]) -> tuple[Difference, Notes]:
    notes = Notes()
    found = Difference(
        old=Measured(None, len(old.runs), 0),
        new=Measured(None, len(new.runs), 0),
        settings=settings_changed(old, new),
        comm=comm_changed(old, new),
        memory=memory_changed(old, new),
        findings=findings_changed(old, new),
        reason="no_time",
    )
    if all(any(run.steps_ns for run in each.runs) for each in (old, new)):
        found = _with_time(found, old, new, by, notes)
    _note_context(found, old, new, limits, notes)
    return replace(found, gates=tuple(_judged(limit, found) for limit in limits)), notes


def _with_time(found: Difference, old: Ledger, new: Ledger, by: str, notes: Notes) -> Difference:
    usual, every, with_stalls = interval_of(old.runs, new.runs)
    interval = every if with_stalls else usual
    before, after = (
        Measured(round(s.mean), len(s.runs), s.steps) for s in (interval.old, interval.new)
    )
    delta = round(interval.new.mean) - round(interval.old.mean)
    has_steps = "window" not in (old.step_source, new.step_source)
    margin = interval.margin if has_steps else None
    rows, phases, machine, likeness = [], [], Machine(), Likeness()
    if old.cells and new.cells:
        attribution = Attribution(old, new, with_stalls, margin is not None)
        rows, phases = attribution.rows(by), attribution.rows("phase")
        machine, likeness = suspect_machine(attribution, delta), likeness_of(attribution)
        if attribution.by_host:
            notes.inform(
                "host_paced", "where the host sets the pace, the work under it counts as hidden"
            )
    else:
        notes.warn(
            "no_attribution", "a trace does not show the device's work, so there are no rows"
        )
    is_one_pair = min(before.runs, after.runs) == 1
    is_identical = old.runs == new.runs and old.cells == new.cells
    if margin is not None and is_one_pair:
        margin = max(margin, machine.margin_ns, abs(delta) * machine.is_likely)
    blockers = {
        "no_steps": not has_steps,
        "unrelated": likeness.is_unrelated,
        "few_steps": margin is None,
        "incomplete": not (old.is_complete and new.is_complete),
        "machine": machine.is_likely and is_one_pair,
    }
    reason, verdict = next((name for name, holds in blockers.items() if holds), None), "unsure"
    tolerance = SAME_WITHIN * min(interval.old.mean, interval.new.mean)
    if margin is not None and not reason:
        if abs(delta) > margin:
            verdict = "slower" if delta > 0 else "faster"
        elif abs(delta) + margin > tolerance and not is_identical:
            reason = "noise"
        elif abs(every.delta) > tolerance:
            reason = "stalls"
        else:
            verdict = "same"
    _note_time(notes, usual, every, with_stalls, likeness, is_identical)
    if machine.is_likely:
        _note_machine(notes, machine, delta, found.settings)
    wanted = max(abs(every.delta if reason == "stalls" else delta), tolerance)
    return replace(
        found,
        old=before,
        new=after,
        verdict=verdict,
        reason=reason,
        delta_ns=delta,
        low_ns=None if margin is None else delta - round(margin),
        high_ns=None if margin is None else delta + round(margin),
        to_record=_to_record(
            reason, every if reason == "stalls" else interval, wanted, machine, is_one_pair
        ),
        rows=tuple(rows),
        remainder_ns=delta - sum(row.delta_ns for row in rows),
        phases=tuple(phases),
    )


def _to_record(
    reason: str | None, interval: Interval, change: float, machine: Machine, is_one_pair: bool
) -> ToRecord | None:
    if reason in (None, "unrelated"):
        return None
    is_machine = reason == "machine"
    plan = interval.to_record(
        change,
        0
        if is_machine
        else machine.margin_ns * is_one_pair * (machine.margin_ns > (interval.margin or 0)),
    )
    fewest = _FEWEST_RUNS_FOR_MACHINE if is_machine else 1
    return ToRecord(max(plan[0], fewest), plan[1]) if plan else None


def _judged(limit: Limit, found: Difference) -> Gate:
    if limit.name == "time":
        is_usable = found.reason in (None, "noise")
        high = 0 if found.verdict == "same" and not found.delta_ns else found.high_ns
        is_real = found.verdict in ("slower", "faster")
        return limit.judge(found.old.step_ns, found.delta_ns, high if is_usable else None, is_real)
    if not (memory := found.memory):
        return limit.judge(None, None, None, False)
    return limit.judge(memory.old_bytes, memory.delta_bytes, memory.delta_bytes, memory.confirmed)


def _note_time(
    notes: Notes,
    usual: Interval,
    every: Interval,
    with_stalls: bool,
    likeness: Likeness,
    is_identical: bool,
) -> None:
    stalls = [a.steps - b.steps for a, b in ((every.old, usual.old), (every.new, usual.new))]
    if any(stalls):
        which = f"{stalls[0]} old and {stalls[1]} new steps lie far from the rest"
        how = "they recur, so they count; without" if with_stalls else "they are left out; with"
        other = usual if with_stalls else every
        notes.inform(
            "stalls", f"{which}, and {how} them the change is {format_change(other.delta)}"
        )
    if is_identical:
        notes.warn("same_recording", "both sides are the same recording")
    if likeness.differing:
        names = listed(dict.fromkeys(row.name for row in likeness.differing), 3)
        notes.warn("other_workload", f"the workloads differ: other shapes or counts of {names}")


def _note_machine(notes: Notes, machine: Machine, delta: int, settings: Sequence[Setting]) -> None:
    others = f", or the change of {listed((each.name for each in settings), 2)}" * bool(settings)
    notes.warn(
        "machine",
        f"the machine is the likely cause{others}: {format_share(machine.moved / machine.controls)} "
        f"of {machine.controls} unrelated host-timed ops got {'slower' if delta > 0 else 'faster'} "
        "at once",
    )


def _note_context(
    found: Difference, old: Ledger, new: Ledger, limits: Sequence[Limit], notes: Notes
) -> None:
    if found.delta_ns is not None and old.step_source != new.step_source:
        notes.warn(
            "other_steps",
            f"steps were found in different ways ({old.step_source}, {new.step_source}), so may "
            "not be the same stretch of work",
        )
    if options := [
        name
        for name in _PROFILER_OPTIONS
        if (old.settings.get(name) == "1") != (new.settings.get(name) == "1")
        and all(each.settings.keys() & set(_PROFILER_OPTIONS) for each in (old, new))
    ]:
        notes.warn(
            "other_profiling",
            f"only one side was recorded with {listed(options)}, which slows the host; record "
            "both alike",
        )
    is_asked = any(limit.name == "memory" for limit in limits)
    if not found.memory and (is_asked or peaks_of(old) or peaks_of(new)):
        lacking = [name for name, each in zip(SIDES, (old, new), strict=True) if not peaks_of(each)]
        why = f"no peak in the {' or '.join(lacking)} run; record with profile_memory=True"
        told = f"memory is not compared: {why if lacking else 'one peak is of a CPU, one of a GPU'}"
        (notes.warn if is_asked else notes.inform)("no_memory", told)
    if old.symptoms is None or new.symptoms is None:
        notes.inform("findings_skipped", "diagnoses are not compared; run diagnose on each side")
