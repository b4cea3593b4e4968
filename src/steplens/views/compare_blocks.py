"""A comparison as blocks, and as a Markdown comment for a pull request."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from rich.cells import cell_len

from steplens.analysis.compare.comparison import Difference
from steplens.core.notes import Note
from steplens.core.units import MS, format_change, format_time
from steplens.views import charts
from steplens.views.blocks import (
    BLANK,
    TONE_STYLES,
    Block,
    Chart,
    Display,
    Figure,
    Headline,
    Paragraph,
    Tone,
)
from steplens.views.compare import CauseLine, ComparisonText, describe_gate
from steplens.views.terminal import pad_or_truncate
from steplens.views.text import printable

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


def comparison_blocks(difference: Difference, display: Display) -> Iterator[Block]:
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
    old_ns = text.difference.old.step_ns or 0
    new_ns = text.difference.new.step_ns or 0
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
    return Chart("From old to new", spec, points=[None, *text.causes, None])


def comparison_markdown(difference: Difference, notes: Sequence[Note], top: int) -> str:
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
