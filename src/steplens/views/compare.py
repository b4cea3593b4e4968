"""A comparison in words, which the terminal and Markdown then lay out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from steplens.analysis.compare.comparison import Difference, Measured
from steplens.analysis.compare.context import CommChange, MemoryChange
from steplens.analysis.compare.gate import Gate
from steplens.analysis.compare.rows import Row
from steplens.analysis.compare.verdict import SAME_WITHIN
from steplens.analysis.step_profile.model import Part
from steplens.core.units import format_bytes, format_change, format_time, plural
from steplens.views.causes import before_and_after, counts, story

DEFAULT_TOP, _MAX_LINES = 6, 4
# Of the change, or of the step where that is more: what is smaller is not worth a line.
_SMALL, _SMALL_OF_STEP = 0.02, 0.001
_LARGE, _MOSTLY = 0.1, 0.6
_REASONS = {
    "no_steps": "No steps were found, so these are whole captures. Mark some, or name a marker.",
    "old_baseline": "A baseline measured its steps in another way. Save it again.",
    "other_kinds": "Most of the time goes to training on one side, and to evaluation on the other.",
    "unrelated": "The runs have next to no work in common, so this is no before and after.",
    "few_steps": "One step cannot show how much steps vary.",
    "incomplete": "A side has only incomplete steps.",
    "machine": "The machine is the likely cause: many unrelated host-timed ops moved at once.",
    "noise": "That is within the noise.",
    "stalls": "That is of the usual steps. A few stalls may outweigh it.",
}


@dataclass(frozen=True)
class Line:
    delta_ns: int
    phase: str
    name: str
    times: str
    story: str
    source: str | None = None


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Report:
    """Every text here may come from a trace."""

    difference: Difference
    top: int

    @property
    def headline(self) -> str:
        found, (old, new) = self.difference, self._steps
        if found.reason == "old_baseline":
            return "Unsure: the step times cannot be compared."
        if found.delta_ns is None:
            return (
                _peak(found.memory, "Peak memory ") + "." if found.memory else "Nothing to compare."
            )
        unit = "" if found.reason == "no_steps" else " a step"
        change = f"{format_change(found.delta_ns)}{unit} ({_percent(found.delta_ns, old)})"
        steps = f"from {format_time(old)} to {format_time(new)}"
        return f"{found.verdict.capitalize()}: {change}, {steps}."

    @property
    def _steps(self) -> tuple[int, int]:
        return self.difference.old.step_ns or 0, self.difference.new.step_ns or 0

    @property
    def support(self) -> Iterator[str]:
        found, old = self.difference, self._steps[0]
        if found.low_ns is not None and found.high_ns is not None:
            ends = f"{_percent(max(found.low_ns, -old), old)} to {_percent(found.high_ns, old)}"
            yield f"95% interval {ends}; {_measured(found.old)} against {_measured(found.new)}."
        if found.reason in _REASONS:
            yield _REASONS[found.reason]
        if found.old.pause_ns or found.new.pause_ns:
            before, after = (
                "unknown" if side.pause_ns is None else format_time(side.pause_ns)
                for side in (found.old, found.new)
            )
            yield f"Pauses, which are in no step, went from {before} to {after} for each step."
        if plan := found.to_record:
            runs = f"{plan.runs} runs of " * (plan.runs > 1)
            turns = ", taking turns" * (plan.runs > 1)
            aim = "To tell"
            if abs(found.delta_ns or 0) < SAME_WITHIN * old and found.reason == "noise":
                aim = f"To rule out {SAME_WITHIN:.0%}"
            yield f"{aim}, record {runs}{plan.steps} steps on each side{turns}."
        elif found.reason in ("noise", "stalls", "machine"):
            yield "It would take hundreds of such runs to tell; record on a quieter machine."

    @property
    def phases(self) -> str | None:
        rows = [row for row in self.difference.phases if row.phase and self._matters(row.delta_ns)]
        if not rows or not self.causes:
            return None
        return ", ".join(f"{row.name} {format_change(row.delta_ns)}" for row in rows)

    def _matters(self, delta: int) -> bool:
        whole = abs(self.difference.delta_ns or 0)
        return abs(delta) > max(_SMALL * whole, _SMALL_OF_STEP * max(self._steps))

    @cached_property
    def causes(self) -> list[Line]:
        """With the last, which is the remainder, they add up to the change."""
        found = self.difference
        rows = [row for row in found.rows if row.delta_ns]
        shown = [row for row in rows if self._is_telling(row)][: self.top] if self.top else rows
        if not shown or found.delta_ns is None:
            return []
        rest, hidden = found.delta_ns - sum(row.delta_ns for row in shown), len(rows) - len(shown)
        told = f"{plural(hidden, 'row')}, smaller or within noise" if hidden else ""
        on_host = sum(row.delta_ns for row in rows if row.part == Part.HOST and row not in shown)
        if self._matters(rest) and on_host / rest > _MOSTLY:
            told += "; mostly host time"
        confirmed = found.delta_ns * (found.verdict in ("slower", "faster"))
        return [*(_line(row, confirmed) for row in shown), Line(rest, "", "remainder", "", told)]

    def _is_telling(self, row: Row) -> bool:
        """A row within its own noise is shown only as a large part of a change that is not."""
        found, size = self.difference, abs(row.delta_ns)
        is_large = found.reason not in ("noise", "stalls") and found.verdict != "same"
        is_large = (is_large or 2 * size > min(self._steps)) and size > _LARGE * abs(
            found.delta_ns or 0
        )
        return self._matters(size) and (size > (row.margin_ns or 0) or is_large)

    @property
    def sections(self) -> list[Section]:
        found = self.difference
        settings = [f"{s.name}: {s.old or 'unset'} → {s.new or 'unset'}" for s in found.settings]
        findings = [
            f"{each.change}: {each.title}"
            + f" (about {format_time(each.recoverable_ns)})" * bool(each.recoverable_ns)
            for each in found.findings
        ]
        sections = [
            Section("Hidden under other work", self._cut(list(self._hidden()))),
            Section(
                "Communication", self._cut([_comm(c) for c in found.comm if self._comm_moved(c)])
            ),
            Section(
                "Peak memory" if found.delta_ns is not None else "At the peak", list(self._memory())
            ),
            Section("Diagnoses", self._cut(findings)),
            Section("Setup", self._cut(settings, 2 * _MAX_LINES)),
        ]
        return [section for section in sections if section.lines]

    def _cut(self, lines: list[str], most: int = _MAX_LINES) -> list[str]:
        if not self.top or len(lines) <= most + 1:
            return lines
        return [*lines[:most], f"and {len(lines) - most} more"]

    def _hidden(self) -> Iterator[str]:
        works = [(row, row.old_work_ns or 0, row.new_work_ns or 0) for row in self.difference.rows]
        for row, old, new in sorted(works, key=lambda each: -abs(each[2] - each[1])):
            moved, is_kernel = abs(new - old), bool(row.old_kernel or row.new_kernel)
            is_large = moved > max(max(old, new) / 5, max(self._steps) / 100)
            if (
                is_kernel
                and row.part != Part.COMMUNICATION
                and is_large
                and 2 * abs(row.delta_ns) < moved
            ):
                exposed = format_change(row.delta_ns)
                yield f"{row.name}: {_times(old, new)} of work, {exposed} in the step"

    def _comm_moved(self, row: CommChange) -> bool:
        moves = (row.new_ns - row.old_ns, row.new_exposed_ns - row.old_exposed_ns)
        is_alike = abs(row.new_calls - row.old_calls) < 0.5 and _alike(row.old_bytes, row.new_bytes)
        return not is_alike or any(abs(move) > max(self._steps) / 100 for move in moves)

    def _memory(self) -> Iterator[str]:
        if not (memory := self.difference.memory):
            return
        if self.difference.delta_ns is not None:
            yield _peak(memory, "")
        rows = [
            r
            for r in memory.rows
            if 50 * abs(r.delta_bytes) > abs(memory.delta_bytes) > memory.old_bytes / 200
        ]
        most = (
            (self.top if self.difference.delta_ns is None else _MAX_LINES - 1) if self.top else None
        )
        shown = (rows if self.top else memory.rows)[:most]
        for row in shown:
            what = row.role.replace("_", " ") + (f" from {row.op}" if row.op else "")
            yield f"{format_change(row.delta_bytes, format_bytes)} {what}"
        if shown and (rest := memory.delta_bytes - sum(row.delta_bytes for row in shown)):
            yield f"{format_change(rest, format_bytes)} remainder"


def gate_line(gate: Gate) -> str:
    what = "step time" if gate.name == "time" else "peak memory"
    told = {
        "failed": f"{what} rose by more than {gate.limit}",
        "passed": f"{what} rose by no more than {gate.limit}",
        "undecided": f"a rise of {what} above {gate.limit} is neither confirmed nor ruled out",
    }
    if gate.unconfirmed:
        doubt = f"nothing shows that {what} rose by {gate.limit} or less, and no rise is confirmed"
        return f"Gate undecided, which is no pass: {doubt}."
    return f"Gate {gate.status}: {told[gate.status]}."


def _alike(old: int | None, new: int | None) -> bool:
    return old is None or new is None or abs(new - old) <= max(old, new) / 100


def _percent(change: float, whole: float) -> str:
    share = change / whole if whole else 0
    return f"{share:+.{0 if abs(share) >= 0.0995 else 1}%}"


def _measured(side: Measured) -> str:
    return plural(side.steps, "step") + f" in {side.runs} runs" * (side.runs > 1)


def _peak(memory: MemoryChange, opening: str) -> str:
    if not memory.delta_bytes:
        return f"{opening}{format_bytes(memory.new_bytes)}, unchanged"
    return (
        f"{opening}{format_bytes(memory.old_bytes)} → {format_bytes(memory.new_bytes)} "
        f"({_percent(memory.delta_bytes, memory.old_bytes)})"
        + ", within the spread of the runs"
        * (not memory.confirmed)
    )


def _comm(row: CommChange) -> str:
    facts = [f"calls {counts(row.old_calls, row.new_calls)}"]
    if row.old_bytes is not None and row.new_bytes is not None:
        facts += [before_and_after(format_bytes(row.old_bytes), format_bytes(row.new_bytes))]
    facts += [
        _times(row.old_ns, row.new_ns),
        f"exposed {_times(row.old_exposed_ns, row.new_exposed_ns)}",
    ]
    return f"{row.operation}: {', '.join(facts)}"


def _times(old: int, new: int) -> str:
    return before_and_after(format_time(old), format_time(new))


def _line(row: Row, confirmed_ns: int) -> Line:
    is_most = 0 < abs(confirmed_ns) < 2 * abs(row.delta_ns)
    doubt = " (within noise)" * (abs(row.delta_ns) <= (row.margin_ns or 0) and not is_most)
    phase = row.phase if row.phase and (row.part or row.phase != row.name) else ""
    return Line(
        row.delta_ns,
        phase,
        row.name,
        _times(row.old_ns, row.new_ns),
        story(row) + doubt,
        row.source,
    )
