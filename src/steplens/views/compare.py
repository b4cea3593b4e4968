"""A comparison in words, which the terminal and Markdown then lay out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steplens.analysis.compare.comparison import SAME_WITHIN, Difference, Measured
from steplens.analysis.compare.context import CommChange, MemoryChange
from steplens.analysis.compare.gate import Gate
from steplens.analysis.compare.rows import Row
from steplens.analysis.ledger.model import WORK, Part
from steplens.core.units import format_bytes, format_change, format_time, plural

_MOST_LINES = 4
# Of the change, or of the step where that is more: what is smaller is not worth a line.
_SMALL, _SMALL_OF_STEP = 0.02, 0.001
_REASONS = {
    "no_time": "Step times are not compared: a side has no timeline.",
    "no_steps": "No steps were found, so these are whole captures. Mark steps with prof.step().",
    "unrelated": "The runs have next to no work in common, so this is no before and after.",
    "few_steps": "One step cannot show how much steps vary.",
    "incomplete": "A side has only incomplete steps.",
    "machine": "The machine is the likely cause: many unrelated host-timed ops moved at once.",
    "noise": "That is within the noise.",
    "stalls": "Usual steps are the same, but a few stalls may have changed the mean.",
}


@dataclass(frozen=True)
class Line:
    amount: str
    phase: str
    name: str
    story: str
    source: str | None = None
    sign: int = 0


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
        if found.delta_ns is None:
            return (
                _peak(found.memory, "Peak memory ") + "." if found.memory else "Nothing to compare."
            )
        unit = "" if found.reason == "no_steps" else " a step"
        change = f"{format_change(found.delta_ns)}{unit} ({_percent(found.delta_ns, old)})"
        return f"{found.verdict.capitalize()}: {change}, from {format_time(old)} to {format_time(new)}."

    @property
    def _steps(self) -> tuple[int, int]:
        return self.difference.old.step_ns or 0, self.difference.new.step_ns or 0

    @property
    def support(self) -> Iterator[str]:
        found, old = self.difference, self._steps[0]
        if found.low_ns is not None and found.high_ns is not None:
            ends = f"{_percent(found.low_ns, old)} to {_percent(found.high_ns, old)}"
            yield f"95% interval {ends}; {_measured(found.old)} against {_measured(found.new)}."
        if found.reason:
            yield _REASONS[found.reason]
        if plan := found.to_record:
            runs = f"{plan.runs} runs of " * (plan.runs > 1)
            turns = ", taking turns" * (plan.runs > 1)
            aim = "To tell"
            if abs(found.delta_ns or 0) < SAME_WITHIN * old and found.reason == "noise":
                aim = f"To rule out {SAME_WITHIN:.0%}"
            yield f"{aim}, record {runs}{plan.steps} steps on each side{turns}."
        elif found.reason == "noise":
            yield "No number of such runs would tell; record on a quieter machine."

    @property
    def phases(self) -> str | None:
        rows = [row for row in self.difference.phases if row.phase and self._matters(row.delta_ns)]
        if not rows or not self.causes:
            return None
        return ", ".join(f"{row.name} {format_change(row.delta_ns)}" for row in rows)

    def _matters(self, delta: int) -> bool:
        whole = abs(self.difference.delta_ns or 0)
        return abs(delta) > max(_SMALL * whole, _SMALL_OF_STEP * max(self._steps))

    @property
    def _shown(self) -> list[Row]:
        rows = [row for row in self.difference.rows if row.delta_ns]
        if not self.top:
            return rows
        clear = (
            r for r in rows if abs(r.delta_ns) > (r.margin_ns or 0) and self._matters(r.delta_ns)
        )
        return list(clear)[: self.top]

    @property
    def causes(self) -> list[Line]:
        """They add up to the change."""
        found, shown = self.difference, self._shown
        if not shown or found.delta_ns is None:
            return []
        lines = [_line(row, row.delta_ns) for row in shown]
        rest = found.delta_ns - sum(row.delta_ns for row in shown)
        hidden = sum(1 for row in found.rows if row.delta_ns) - len(shown)
        story = f"{plural(hidden, 'row')}, smaller or within noise" if hidden else ""
        return [*lines, Line(format_change(rest), "", "remainder", story)]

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
            Section("Setup", self._cut(settings, 2 * _MOST_LINES)),
        ]
        return [section for section in sections if section.lines]

    def _cut(self, lines: list[str], most: int = _MOST_LINES) -> list[str]:
        if not self.top or len(lines) <= most + 1:
            return lines
        return [*lines[:most], f"and {len(lines) - most} more"]

    def _hidden(self) -> Iterator[str]:
        works = [(row, row.old_work_ns or 0, row.new_work_ns or 0) for row in self.difference.rows]
        for row, old, new in sorted(works, key=lambda each: -abs(each[2] - each[1]))[
            : _MOST_LINES * 5
        ]:
            moved = abs(new - old)
            is_large = moved > max(max(old, new) / 5, max(self._steps) / 100)
            if row.part in (Part.COMPUTE, Part.COPY) and is_large and 2 * abs(row.delta_ns) < moved:
                yield (
                    f"{row.name}: {format_time(old)} → {format_time(new)} of work, "
                    f"{format_change(row.delta_ns)} in the step"
                )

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
            (self.top if self.difference.delta_ns is None else _MOST_LINES - 1)
            if self.top
            else None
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
    def both(old: str, new: str) -> str:
        return old if old == new else f"{old} → {new}"

    facts = [f"{both(_count(row.old_calls), _count(row.new_calls))} calls"]
    if row.old_bytes is not None and row.new_bytes is not None:
        facts += [both(format_bytes(row.old_bytes), format_bytes(row.new_bytes))]
    facts += [both(format_time(row.old_ns), format_time(row.new_ns))]
    facts += [f"exposed {both(format_time(row.old_exposed_ns), format_time(row.new_exposed_ns))}"]
    return f"{row.operation}: {', '.join(facts)}"


def _count(calls: float | None) -> str:
    return f"{calls or 0:,.1f}".removesuffix(".0")


def _line(row: Row, delta: int) -> Line:
    phase = row.phase if row.phase and row.phase != row.name else ""
    return Line(
        format_change(delta), phase, row.name, _story(row), row.source, 1 if delta > 0 else -1
    )


def _story(row: Row) -> str:
    if row.part is None:
        return f"most in {row.op}: {row.change.replace('_', ' ')}"
    places = [f"by {row.op}"] * (row.op not in (None, row.name) and row.part in WORK)
    if row.module:
        places += [f"in {'/'.join(row.module.split('/')[-2:])}"]
    elif row.caller and row.caller != row.name:
        places += [f"under {row.caller}"]
    what, detail = _happened(row)
    return ", ".join([what, *places]) + (f": {detail}" if detail else "")


def _happened(row: Row) -> tuple[str, str | None]:
    """What kind of change it is, and the names or shapes behind that."""
    kernel = row.new_kernel if row.change != "gone" else row.old_kernel
    calls = f"{_count(row.old_calls)} → {_count(row.new_calls)}"
    on_host = " on the host" * (row.part == Part.HOST)
    match row.change:
        case "new" | "gone":
            count = row.new_calls if row.change == "new" else row.old_calls
            is_whole = not (row.old_calls and row.new_calls)
            noun = "kernel" if kernel and row.part != Part.COPY else "copy" if kernel else "op"
            told = f"new {noun}" if row.change == "new" else f"{noun} gone"
            told += on_host + f", {_count(count)} a step" * is_whole
            return told, None if kernel == row.name else kernel
        case "more_calls" | "fewer_calls":
            return f"{row.change.replace('_', ' ')}{on_host}, {calls}", None
        case "other_shapes":
            return "other shapes", _differing(row.old_shapes or "", row.new_shapes or "")
        case "other_kernel":
            if not (row.old_kernel and row.new_kernel) or row.old_kernel == row.new_kernel:
                return "done by other ops", None
            return "another kernel", f"{_brief(row.old_kernel)} → {_brief(row.new_kernel)}"
        case "slower" | "faster":
            ratio = (row.new_work_ns or 0) / max(row.old_work_ns or 0, 1)
            return f"same work but {row.change}, {ratio:.{2 if ratio < 10 else 0}f}×", None
    return _waiting(row, calls), None


def _waiting(row: Row, calls: str) -> str:
    more = "waiting" if row.delta_ns > 0 else "less waiting"
    if row.part == Part.HOST and abs((row.old_calls or 0) - (row.new_calls or 0)) >= 0.5:
        return f"{more} after a sync, {calls} a step"
    if row.part in WORK:
        return f"{more}: it overlaps {'less' if row.delta_ns > 0 else 'more'} with other work"
    return more + {"input": " for input", "host": " for the host"}.get(row.part or "", "")


def _differing(old: str, new: str) -> str:
    """Without the inputs that are alike."""
    before, after = old.split(), new.split()
    if len(before) == len(after):
        pairs = [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]][:2]
        before, after = [a for a, _ in pairs], [b for _, b in pairs]
    return f"{_brief(' '.join(before))} → {_brief(' '.join(after))}"


def _brief(name: str, most: int = 44) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"
