"""A comparison in words, as blocks, and as a Markdown comment for a pull request."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from rich.cells import cell_len

from steplens.analysis.compare.attribution import SYNC, ChangeRow
from steplens.analysis.compare.batch_sizes import BatchChange
from steplens.analysis.compare.comparison import (
    CommChange,
    KindChange,
    MemoryChange,
    ProfileDiff,
    SideSummary,
)
from steplens.analysis.compare.verdict import MAX_SAME_SHARE, Gate
from steplens.analysis.step_profile.model import WORK_PARTS, StepPart
from steplens.core.notes import Note
from steplens.core.records import dataclass
from steplens.core.trees import common_prefix
from steplens.core.units import MS, format_bytes, format_change, format_share, format_time, plural
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    TONE_STYLES,
    Block,
    Display,
    Figure,
    Headline,
    Paragraph,
    TitledList,
    Tone,
)
from steplens.views.charts import Chart
from steplens.views.terminal import pad_or_truncate
from steplens.views.text import printable, truncate

_TONES: dict[str, Tone] = {
    "slower": "bad",
    "faster": "good",
    "failed": "bad",
    "passed": "good",
    "same": "",
}
_AMOUNT_CHARS = 11
_MIN_NAME_CHARS = 20
_MAX_CAUSES_WITH_SOURCE = 2
# GitHub refuses a comment of over 65,536 characters.
_MAX_MARKDOWN_ROWS = 50
_MAX_MARKDOWN_BULLETS = 12
_MAX_MARKDOWN_CELL_CHARS = 300
_MAX_SECTION_LINES = 4
_MAX_NAME_CHARS = 40
# A row gets a line only if it exceeds both this share of the change and this share of the step.
_MIN_SHARE_OF_CHANGE = 0.02
_MIN_SHARE_OF_STEP = 0.001
# A row within its own noise still gets a line if it is this share of a real change.
_MIN_SHARE_IF_NOISY = 0.1
_MIN_SHARE_FOR_MOSTLY = 0.6
_REASONS = {
    "no_steps": "No steps were found, so these are whole captures. Mark some, or name a marker.",
    "old_baseline": "A baseline measured its steps in another way. Save it again.",
    "other_kinds": "The sides have steps of different kinds, so this is no before and after.",
    "other_batches": "The sides have no batch size in common, so this is no before and after.",
    "unrelated": "The runs have next to no work in common, so this is no before and after.",
    "few_steps": "One step cannot show how much steps vary.",
    "incomplete": "A side has only incomplete steps.",
    "machine": "The machine is the likely cause: many unrelated host-timed ops moved at once.",
    "noise": "That is within the noise.",
    "stalls": "That is of the usual steps. A few stalls may outweigh it.",
}
_WAITING_FOR = {"input": "for input", "host": "for the host", "late_rank": "for a late rank"}
_NOUNS = {"copy": "copy", "communication": "collective"}


class CauseLine(NamedTuple):
    """One cause of the change, in words."""

    delta_ns: int
    phase: str
    name: str
    times: str
    story: str
    source: str | None = None


@dataclass(frozen=True)
class ComparisonText:
    difference: ProfileDiff
    top: int
    """The most causes to list. With 0, no list is cut."""

    @property
    def steps_ns(self) -> tuple[int, int]:
        return self.difference.old.step_ns or 0, self.difference.new.step_ns or 0

    @property
    def headline(self) -> str:
        diff = self.difference
        old, new = self.steps_ns
        if diff.reason == "old_baseline":
            return "Unsure: the step times cannot be compared."
        if diff.delta_ns is None:
            return f"Peak memory {_peak(diff.memory)}." if diff.memory else "Nothing to compare."
        noun = f"{diff.kind} step" if diff.kinds and diff.kind else "step"
        unit = "" if diff.reason == "no_steps" else f" {'an' if noun[0] == 'e' else 'a'} {noun}"
        change = f"{format_change(diff.delta_ns)}{unit} ({_percent(diff.delta_ns, old)})"
        steps = f"from {format_time(old)} to {format_time(new)}"
        return f"{diff.verdict.capitalize()}: {change}, {steps}."

    @property
    def details(self) -> Iterator[str]:
        """The lines under the headline: the interval, any doubt, and how to settle it."""
        diff = self.difference
        old, _ = self.steps_ns
        if diff.low_ns is not None and diff.high_ns is not None:
            ends = f"{_percent(max(diff.low_ns, -old), old)} to {_percent(diff.high_ns, old)}"
            yield f"95% interval {ends}; {_sample(diff.old)} against {_sample(diff.new)}."
        if diff.reason in _REASONS:
            yield _REASONS[diff.reason]
        if diff.old.pause_ns or diff.new.pause_ns:
            before, after = (
                "unknown" if side.pause_ns is None else format_time(side.pause_ns)
                for side in (diff.old, diff.new)
            )
            yield f"Pauses, which are in no step, went from {before} to {after} for each step."
        if plan := diff.to_record:
            amount = f"{plan.steps} steps on each side"
            if plan.runs > 1:
                amount = f"{plan.runs} runs of {amount}, taking turns"
            is_small = abs(diff.delta_ns or 0) < MAX_SAME_SHARE * old and diff.reason == "noise"
            aim = f"To rule out {MAX_SAME_SHARE:.0%}" if is_small else "To tell"
            yield f"{aim}, record {amount}."
        elif diff.reason in ("noise", "stalls", "machine"):
            yield "It would take hundreds of such runs to tell; record on a quieter machine."

    @property
    def phases(self) -> str:
        rows = [row for row in self.difference.phases if row.phase and self._matters(row.delta_ns)]
        changes = (f"{row.name} {format_change(row.delta_ns)}" for row in rows)
        return ", ".join(changes) if self.causes else ""

    def _matters(self, delta_ns: int) -> bool:
        of_change = _MIN_SHARE_OF_CHANGE * abs(self.difference.delta_ns or 0)
        return abs(delta_ns) > max(of_change, _MIN_SHARE_OF_STEP * max(self.steps_ns))

    @cached_property
    def causes(self) -> list[CauseLine]:
        """The largest causes and then the remainder, which add up to the change."""
        diff = self.difference
        rows = [row for row in diff.rows if row.delta_ns]
        shown = list(filter(self._deserves_line, rows))[: self.top] if self.top else rows
        if not shown or diff.delta_ns is None:
            return []
        rest_ns = diff.delta_ns - sum(row.delta_ns for row in shown)
        hidden = len(rows) - len(shown)
        story = f"{plural(hidden, 'row')}, smaller or within noise" if hidden else ""
        host_ns = sum(
            row.delta_ns for row in rows if row.part == StepPart.HOST and row not in shown
        )
        if self._matters(rest_ns) and host_ns / rest_ns > _MIN_SHARE_FOR_MOSTLY:
            story += "; mostly host time"
        confirmed_ns = diff.delta_ns if diff.verdict in ("slower", "faster") else 0
        lines = [_cause_line(row, confirmed_ns) for row in shown]
        return [*lines, CauseLine(rest_ns, "", "remainder", "", story)]

    def _deserves_line(self, row: ChangeRow) -> bool:
        """A row within its own noise is shown only as a large part of a change that is not."""
        diff = self.difference
        size = abs(row.delta_ns)
        is_real = diff.reason not in ("noise", "stalls") and diff.verdict != "same"
        is_large = size > _MIN_SHARE_IF_NOISY * abs(diff.delta_ns or 0)
        is_notable = is_large and (is_real or 2 * size > min(self.steps_ns))
        return self._matters(size) and (size > (row.margin_ns or 0) or is_notable)

    @property
    def sections(self) -> list[TitledList]:
        diff = self.difference
        comm = [_describe_comm(row) for row in diff.comm if self._comm_changed(row)]
        settings = [f"{s.name}: {s.old or 'unset'} → {s.new or 'unset'}" for s in diff.settings]
        findings = [
            f"{each.change}: {each.title}"
            + (f" (about {format_time(each.recoverable_ns)})" if each.recoverable_ns else "")
            for each in diff.findings
        ]
        memory_title = "At the peak" if diff.delta_ns is None else "Peak memory"
        batches = list(map(_describe_batch, diff.batches)) if len(diff.batches) > 1 else []
        sections = [
            TitledList("Kinds of step", list(map(_describe_kind, diff.kinds))),
            TitledList("Batch sizes", self._head(batches)),
            TitledList("Hidden under other work", self._head(list(self._hidden_work()))),
            TitledList("Communication", self._head(comm)),
            TitledList(memory_title, list(self._memory())),
            TitledList("Diagnoses", self._head(findings)),
            TitledList("Setup", self._head(settings, 2 * _MAX_SECTION_LINES)),
        ]
        return [section for section in sections if section.lines]

    def _head(self, lines: list[str], limit: int = _MAX_SECTION_LINES) -> list[str]:
        if not self.top or len(lines) <= limit + 1:
            return lines
        return [*lines[:limit], f"and {len(lines) - limit} more"]

    def _hidden_work(self) -> Iterator[str]:
        """The kernels whose time changed much, although the step shows under half of that."""
        work = [(row, row.old_work_ns or 0, row.new_work_ns or 0) for row in self.difference.rows]
        for row, old, new in sorted(work, key=lambda each: -abs(each[2] - each[1])):
            change = abs(new - old)
            is_compute = (row.old_kernel or row.new_kernel) and row.part != StepPart.COMMUNICATION
            is_large = change > max(max(old, new) / 5, max(self.steps_ns) / 100)
            if is_compute and is_large and 2 * abs(row.delta_ns) < change:
                exposed = format_change(row.delta_ns)
                yield f"{row.name}: {_times(old, new)} of work, {exposed} in the step"

    def _comm_changed(self, row: CommChange) -> bool:
        old = row.old_bytes
        new = row.new_bytes
        same_bytes = old is None or new is None or abs(new - old) <= max(old, new) / 100
        same_calls = abs(row.new_calls - row.old_calls) < 0.5
        delta_ns = max(abs(row.new_ns - row.old_ns), abs(row.new_exposed_ns - row.old_exposed_ns))
        return not (same_calls and same_bytes) or delta_ns > max(self.steps_ns) / 100

    def _memory(self) -> Iterator[str]:
        if not (memory := self.difference.memory):
            return
        has_times = self.difference.delta_ns is not None
        if has_times:
            yield _peak(memory)
        shown = list(memory.rows)
        if self.top:
            change = abs(memory.delta_bytes)
            large = [r for r in shown if 50 * abs(r.delta_bytes) > change > memory.old_bytes / 200]
            shown = large[: _MAX_SECTION_LINES - 1 if has_times else self.top]
        for row in shown:
            what = row.role.replace("_", " ") + (f" from {row.op}" if row.op else "")
            yield f"{format_change(row.delta_bytes, format_bytes)} {what}"
        if shown and (rest := memory.delta_bytes - sum(row.delta_bytes for row in shown)):
            yield f"{format_change(rest, format_bytes)} remainder"


def describe_gate(gate: Gate) -> str:
    what = "step time" if gate.name == "time" else "peak memory"
    what = f"{gate.kind} {what}" if gate.kind else what
    if gate.unconfirmed:
        doubt = f"nothing shows that {what} rose by {gate.limit} or less, and no rise is confirmed"
        return f"Gate undecided, which is no pass: {doubt}."
    outcomes = {
        "failed": f"{what} rose by more than {gate.limit}",
        "passed": f"{what} rose by no more than {gate.limit}",
        "undecided": f"a rise of {what} above {gate.limit} is neither confirmed nor ruled out",
    }
    return f"Gate {gate.status}: {outcomes[gate.status]}."


def _cause_line(row: ChangeRow, confirmed_ns: int) -> CauseLine:
    story = describe_cause(row)
    is_main_cause = 0 < abs(confirmed_ns) < 2 * abs(row.delta_ns)
    if abs(row.delta_ns) <= (row.margin_ns or 0) and not is_main_cause:
        story += " (within noise)"
    phase = row.phase if row.phase and (row.part or row.phase != row.name) else ""
    times = _times(row.old_ns, row.new_ns)
    return CauseLine(row.delta_ns, phase, row.name, times, story, row.source)


def describe_cause(row: ChangeRow) -> str:
    """What happened to one row, and where, in a few words."""
    if row.part is None:
        return f"most in {row.op}: {row.change.replace('_', ' ')}"
    change, detail = _describe_change(row)
    facts = [change]
    if row.op not in (None, row.name) and row.part in WORK_PARTS:
        facts.append(f"by {row.op}")
    if row.module:
        facts.append(f"in {'/'.join(row.module.split('/')[-2:])}")
    elif row.caller and row.caller != row.name:
        facts.append(f"under {row.caller}")
    return ", ".join(facts) + (f": {detail}" if detail else "")


def _describe_change(row: ChangeRow) -> tuple[str, str | None]:
    """The kind of change, and the kernel names or shapes behind it."""
    on_host = " on the host" if row.part == StepPart.HOST else ""
    match row.change:
        case "new" | "gone":
            is_new = row.change == "new"
            kernel = row.new_kernel if is_new else row.old_kernel
            count = row.new_calls if is_new else row.old_calls
            noun = _NOUNS.get(row.part or "", "kernel" if kernel else "op")
            text = (f"new {noun}" if is_new else f"{noun} gone") + on_host
            if count and not (row.old_calls and row.new_calls):
                text += f", {_format_calls(count)} a step"
            return text, None if kernel == row.name else kernel
        case "more_calls" | "fewer_calls":
            return f"{row.change.replace('_', ' ')}{on_host}, {_calls(row)}", None
        case "other_shapes":
            return "other shapes", _differing_inputs(row.old_shapes or "", row.new_shapes or "")
        case "other_kernel":
            if row.old_kernel and row.new_kernel and row.old_kernel != row.new_kernel:
                return "another kernel", _differing_kernels(row.old_kernel, row.new_kernel)
            return "done by other ops", None
        case "slower" | "faster":
            return f"same work but {row.change}", None
    waiting = "waiting" if row.delta_ns > 0 else "less waiting"
    if row.part == SYNC:
        return f"{waiting} after this sync, {_calls(row)} a step", None
    if row.part in WORK_PARTS:
        return f"{waiting}: {'less' if row.delta_ns > 0 else 'more'} of it is hidden", None
    return f"{waiting} {_WAITING_FOR.get(row.part or '', 'between kernels')}", None


def _differing_inputs(old: str, new: str) -> str:
    """The first two input shapes that differ, or all of them if their number changed."""
    if len(old.split()) == len(new.split()):
        pairs = [(a, b) for a, b in zip(old.split(), new.split(), strict=True) if a != b][:2]
        return _short_arrow(" ".join(a for a, _ in pairs), " ".join(b for _, b in pairs))
    return _short_arrow(" ".join(old.split()), " ".join(new.split()))


def _differing_kernels(old: str, new: str) -> str:
    """Long names often differ only far inside, so a long common prefix is elided."""
    prefix = re.sub(r"[^_<]*$", "", "".join(common_prefix([old, new])))
    if max(len(old), len(new)) > _MAX_NAME_CHARS and len(prefix) > _MAX_NAME_CHARS // 2:
        old, new = (f"{prefix[:12]}…{name[len(prefix) :]}" for name in (old, new))
    return _short_arrow(old, new)


def _describe_kind(row: KindChange) -> str:
    share = f"{_arrow(format_share(row.old_share), format_share(row.new_share))} of the time"
    if row.old_step_ns is None or row.new_step_ns is None:
        side = "new" if row.old_step_ns is None else "old"
        length = format_time(row.old_step_ns or row.new_step_ns or 0)
        return f"{row.kind or 'other'}: only in the {side} run, {length}; {share}"
    change = _percent(row.new_step_ns - row.old_step_ns, row.old_step_ns)
    verdict = {"other_batches": "at other batch sizes"}.get(row.reason or "", row.verdict)
    facts = ", ".join(filter(None, [change, verdict]))
    return f"{row.kind or 'other'}: {_times(row.old_step_ns, row.new_step_ns)} ({facts}); {share}"


def _describe_batch(row: BatchChange) -> str:
    sizes = [plural(row.requests, "request")] if row.requests is not None else []
    if row.tokens not in (None, row.requests):
        sizes.append(plural(row.tokens or 0, "token"))
    times = " → ".join(
        "none" if ns is None else format_time(ns) for ns in (row.old_step_ns, row.new_step_ns)
    )
    steps = _arrow(f"{row.old_steps:,}", f"{row.new_steps:,}")
    return f"{row.kind or 'other'}, {', '.join(sizes) or 'size unknown'}: {times}; steps: {steps}"


def _describe_comm(row: CommChange) -> str:
    facts = [f"calls {_calls(row)}"]
    if row.old_bytes is not None and row.new_bytes is not None:
        facts.append(_arrow(format_bytes(row.old_bytes), format_bytes(row.new_bytes)))
    facts.append(_times(row.old_ns, row.new_ns))
    facts.append(f"exposed {_times(row.old_exposed_ns, row.new_exposed_ns)}")
    return f"{row.operation}: {', '.join(facts)}"


def _peak(memory: MemoryChange) -> str:
    if not memory.delta_bytes:
        return f"{format_bytes(memory.new_bytes)}, unchanged"
    sizes = f"{format_bytes(memory.old_bytes)} → {format_bytes(memory.new_bytes)}"
    doubt = "" if memory.confirmed else ", within the spread of the runs"
    return f"{sizes} ({_percent(memory.delta_bytes, memory.old_bytes)}){doubt}"


def _percent(change: float, whole: float) -> str:
    share = change / whole if whole else 0
    return f"{share:+.{0 if abs(share) >= 0.0995 else 1}%}"


def _sample(side: SideSummary) -> str:
    return plural(side.steps, "step") + (f" in {side.runs} runs" if side.runs > 1 else "")


def _arrow(old: str, new: str) -> str:
    return old if old == new else f"{old} → {new}"


def _short_arrow(old: str, new: str) -> str:
    return f"{truncate(old, _MAX_NAME_CHARS)} → {truncate(new, _MAX_NAME_CHARS)}"


def _times(old_ns: int, new_ns: int) -> str:
    return _arrow(format_time(old_ns), format_time(new_ns))


def _calls(row: ChangeRow | CommChange) -> str:
    return _arrow(_format_calls(row.old_calls), _format_calls(row.new_calls))


def _format_calls(calls: float | None) -> str:
    return f"{calls or 0:,.1f}".removesuffix(".0")


def comparison_blocks(difference: ProfileDiff, display: Display) -> Iterator[Block]:
    text = ComparisonText(difference, display.top)
    details = [Paragraph(line, indent=0) for line in text.details]
    yield Headline(text.headline, details, _TONES.get(difference.verdict, "warning"))
    if text.phases:
        yield from (BLANK, Paragraph([("Phases  ", "bold"), text.phases], indent=0))
    sketch = [BLANK, *_cause_lines(text.causes, display.width)] if text.causes else []
    yield Figure(partial(_waterfall, text), sketch)
    for section in text.sections:
        yield from (BLANK, section)
    if difference.gates:
        yield BLANK
    for gate in difference.gates:
        yield Paragraph(describe_gate(gate), TONE_STYLES[_TONES.get(gate.status, "warning")])


def _cause_lines(causes: Sequence[CauseLine], width: int) -> Iterator[Paragraph]:
    *lines, remainder = causes
    phase_chars = max(len(printable(line.phase)) + 2 if line.phase else 0 for line in lines)
    indent = _AMOUNT_CHARS + phase_chars
    room = max(width - indent - 2 - max(len(line.times) for line in lines), _MIN_NAME_CHARS)
    name_chars = min(max(cell_len(printable(line.name)) for line in lines), room)
    for index, line in enumerate(lines):
        amount = (f"{format_change(line.delta_ns):>9}  ", "red" if line.delta_ns > 0 else "green")
        phase = printable(line.phase).ljust(phase_chars)
        name = (pad_or_truncate(printable(line.name), name_chars), "bold")
        yield Paragraph([amount, phase, name, (f"  {line.times}", "dim")])
        yield Paragraph(line.story, indent=indent)
        if line.source and index < _MAX_CAUSES_WITH_SOURCE:
            yield Paragraph(f"From: {line.source}", "dim", indent)
    label = ": ".join(filter(None, [remainder.name, remainder.story]))
    yield Paragraph(f"{format_change(remainder.delta_ns):>9}  {label}", "dim")


def _waterfall(text: ComparisonText) -> Chart:
    """From the old step, through each cause, to the new one. The points are the causes."""
    old_ns, new_ns = text.steps_ns
    deltas = [line.delta_ns for line in text.causes] or [new_ns - old_ns]
    names = [f"{c.name} · {c.phase}" if c.phase else c.name for c in text.causes] or ["change"]
    trace = {
        "type": "waterfall",
        "orientation": "h",
        "measure": ["absolute", *["relative"] * len(deltas), "total"],
        "x": [ns / MS for ns in (old_ns, *deltas, 0)],
        "y": list(range(len(deltas) + 2)),
        "text": [format_time(old_ns), *map(format_change, deltas), format_time(new_ns)],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "none",
        "increasing": {"marker": {"color": charts.RED}},
        "decreasing": {"marker": {"color": charts.GREEN}},
        "totals": {"marker": {"color": charts.BLUE}},
        "connector": {"line": {"color": charts.GREY, "width": 1}},
    }
    labels = ["Old step", *map(charts.escape_label, names), "New step"]
    height = 60 + (charts.BAR_PIXELS + 4) * len(labels)
    y = charts.category_axis(labels, autorange="reversed")
    spec = charts.plotly_spec([trace], height, charts.axis("ms"), y)
    spec["layout"]["margin"]["r"] = 64
    points = [None, *text.causes, None] if text.causes else [None] * len(labels)
    return Chart("From old to new", spec, points=points)


def comparison_markdown(difference: ProfileDiff, notes: Sequence[Note], top: int) -> str:
    """Text that may come from a trace is set as code, so that it links and embeds nothing."""
    text = ComparisonText(difference, top)
    parts = [f"### {text.headline}", " ".join(text.details)]
    parts += [f"**{describe_gate(gate)}**" for gate in difference.gates]
    if causes := text.causes:
        if len(causes) > _MAX_MARKDOWN_ROWS + 1:
            causes = ComparisonText(difference, _MAX_MARKDOWN_ROWS).causes
        header = ["| Change | Phase | Where | Old → new | What |", "|--:|---|---|---|---|"]
        parts.append("\n".join([*header, *map(_table_row, causes)]))
    for section in text.sections:
        parts += [f"**{section.title}**", _bullets(section.lines)]
    if warnings := [note.message for note in notes if note.level == "warning"]:
        parts += ["**Warnings**", _bullets(warnings)]
    if remarks := [note.message for note in notes if note.level != "warning"]:
        parts += ["<details><summary>Notes</summary>", _bullets(remarks), "</details>"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table_row(line: CauseLine) -> str:
    amount, times = (t.replace(" ", "&nbsp;") for t in (format_change(line.delta_ns), line.times))
    phase, name, story = (_code(t).replace("|", r"\|") for t in (line.phase, line.name, line.story))
    return f"| {amount} | {phase} | {name} | {times} | {story} |"


def _bullets(lines: Sequence[str]) -> str:
    bullets = [f"- {_code(line)}" for line in lines[:_MAX_MARKDOWN_BULLETS]]
    if hidden := len(lines) - len(bullets):
        bullets.append(f"- and {hidden} more")
    return "\n".join(bullets)


def _code(text: str) -> str:
    text = printable(text)[:_MAX_MARKDOWN_CELL_CHARS]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 else ""
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""
