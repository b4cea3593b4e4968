"""A comparison for the terminal, and as a pull-request comment."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from steplens.core.notes import Note
from steplens.core.units import format_change
from steplens.views.compare import Report, gate_line
from steplens.views.names import printable
from steplens.views.table import Indented

_COLOURS = {
    "slower": "red",
    "faster": "green",
    "failed": "red",
    "passed": "green",
    "same": "default",
}
_AMOUNT, _NARROWEST_NAME, _WITH_SOURCE = 11, 20, 2
# GitHub refuses a comment of over 65,536 characters.
_MAX_MARKDOWN_ROWS, _MAX_MARKDOWN_LINES, _LONGEST_CELL = 50, 12, 300


@dataclass(frozen=True)
class ComparisonView:
    report: Report

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        report = self.report
        colour = _COLOURS.get(report.difference.verdict, "yellow")
        yield Text(report.headline, style=f"bold {colour}")
        yield from (Indented(Text(line), 0) for line in report.support)
        if report.phases:
            yield from (Text(), Indented(Text.assemble(("Phases  ", "bold"), report.phases), 0))
        if report.causes:
            yield from (Text(), *self._causes(options.max_width))
        for section in report.sections:
            yield from (Text(), Text(section.title, style="bold"))
            yield from (Indented(Text(printable(line)), 2) for line in section.lines)
        for at, gate in enumerate(report.difference.gates):
            yield from [Text()] * (not at)
            yield Text(gate_line(gate), style=f"bold {_COLOURS.get(gate.status, 'yellow')}")

    def _causes(self, width: int) -> Iterator[Text | Indented]:
        *lines, rest = self.report.causes
        phase_width = max(len(printable(line.phase)) for line in lines)
        indent = _AMOUNT + (phase_width + 2) * bool(phase_width)
        room = max(width - indent - 2 - max(len(line.times) for line in lines), _NARROWEST_NAME)
        name_width = min(max(cell_len(printable(line.name)) for line in lines), room)
        for at, line in enumerate(lines):
            name = Text(printable(line.name), "bold")
            name.truncate(name_width, overflow="ellipsis", pad=True)
            amount = (
                f"{format_change(line.delta_ns):>9}  ",
                "red" if line.delta_ns > 0 else "green",
            )
            phase = f"{printable(line.phase):{indent - _AMOUNT}}"
            yield Text.assemble(amount, phase, name, (f"  {line.times}", "dim"))
            yield Indented(Text(printable(line.story)), indent)
            if line.source and at < _WITH_SOURCE:
                yield Indented(Text(f"From: {printable(line.source)}", "dim"), indent)
        told = ": ".join(filter(None, [rest.name, rest.story]))
        yield Text(f"{format_change(rest.delta_ns):>9}  {told}", "dim")


def markdown(report: Report, notes: Sequence[Note]) -> str:
    """Whatever may come from a trace is code, so that it links, mentions and embeds nothing."""
    blocks = [f"### {report.headline}", " ".join(report.support)]
    blocks += [f"**{gate_line(gate)}**" for gate in report.difference.gates]
    if lines := report.causes:
        if len(lines) > _MAX_MARKDOWN_ROWS + 1:
            lines = Report(report.difference, _MAX_MARKDOWN_ROWS).causes
        table = ["| Change | Phase | Where | Old → new | What |", "|--:|---|---|---|---|"]
        for line in lines:
            amount, times = (
                t.replace(" ", "&nbsp;") for t in (format_change(line.delta_ns), line.times)
            )
            phase, name, story = (
                _code(t).replace("|", r"\|") for t in (line.phase, line.name, line.story)
            )
            table += [f"| {amount} | {phase} | {name} | {times} | {story} |"]
        blocks += ["\n".join(table)]
    for section in report.sections:
        blocks += [f"**{section.title}**", _bullets(section.lines)]
    if warnings := [note.message for note in notes if note.level == "warning"]:
        blocks += ["**Warnings**", _bullets(warnings)]
    if remarks := [note.message for note in notes if note.level != "warning"]:
        blocks += ["<details><summary>Notes</summary>", _bullets(remarks), "</details>"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    more = len(lines) - _MAX_MARKDOWN_LINES
    shown = [f"- {_code(line)}" for line in lines[:_MAX_MARKDOWN_LINES]]
    return "\n".join(shown + [f"- and {more} more"] * (more > 0))


def _code(text: str) -> str:
    text = printable(text)[:_LONGEST_CELL]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""
