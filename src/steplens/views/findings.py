"""Findings, as a review to read and as a few lines for the summary."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from steplens.analysis.findings import HUNG_COLLECTIVE, Finding, Review
from steplens.analysis.short_names import short_kernel
from steplens.core.numbers import briefly
from steplens.core.units import format_share, format_time
from steplens.views.names import printable, shortened
from steplens.views.table import Indented

_LONGEST_NAME = 60
_INDENT = 15
NO_HANG = "No call is open in these flight records."


def hang_lines(findings: Sequence[Finding]) -> list[str]:
    """The summary of flight records: who stopped the job, the evidence, and what to do."""
    for each in findings:
        if each.kind == HUNG_COLLECTIVE:
            return [printable(f"{each.title}."), printable(each.detail), f"Fix: {each.fix}"]
    return [NO_HANG]


def title_of(finding: Finding) -> str:
    """With the ranks that have it, unless it names them already."""
    if not finding.ranks or finding.title.startswith(("Rank ", "Ranks ")):
        return finding.title
    return f"{finding.title}, on rank {briefly(finding.ranks)}"


def findings_view(review: Review, top: int) -> Group:
    if not review.findings:
        told = "No known problem shows here."
        if review.step_ns is not None:
            told = f"No known problem costs 2% or more of the {format_time(review.step_ns)} step."
        return Group(Text(told, style="bold"))
    lines: list[RenderableType] = []
    if review.step_ns and review.findings[0].recoverable_ns:
        step = format_time(review.step_ns)
        lines += [
            Text(f"Time that each fix would win, of a {step} step.", "bold"),
            Text("These are estimates from a replay. They overlap, so do not add up.", "dim"),
        ]
    # What wins no time comes last, but may be the reason to doubt the rest.
    shown = [
        f for at, f in enumerate(review.findings) if not top or at < top or not f.recoverable_ns
    ]
    for finding in shown:
        lines += [Text(), _headline(finding)] if lines else [_headline(finding)]
        lines += (Indented(line, _INDENT) for line in _body(finding))
    if hidden := len(review.findings) - len(shown):
        lines += [Text(), Text(f"and {hidden} smaller; --top 0 shows all", style="dim")]
    return Group(*lines)


def brief_findings(findings: Sequence[Finding], width: int) -> Iterator[Text]:
    yield Text.assemble(("Worth fixing", "bold"), ("  (estimates; see steplens diagnose)", "dim"))
    for finding in findings:
        line = _headline(finding)
        line.truncate(width, overflow="ellipsis")
        yield line


def _headline(finding: Finding) -> Text:
    gain = f"{format_time(finding.recoverable_ns):>9} {format_share(finding.share):>4}"
    opening = (gain, "green") if finding.recoverable_ns else (f"{'note':>14}", "yellow")
    if finding.kind == HUNG_COLLECTIVE and finding.ranks:
        opening = (f"{'hang':>14}", "red")
    return Text.assemble(opening, " ", (printable(title_of(finding)), "bold"))


def _body(finding: Finding) -> Iterator[Text]:
    yield Text(printable(finding.detail))
    if finding.evidence:
        event = finding.evidence[0]
        name = event.name or ""
        name = printable(short_kernel(name) if event.kind in ("kernel", "collective") else name)
        name = shortened(name, _LONGEST_NAME)
        step = "" if event.step is None else f", step {event.step}"
        length = f"{format_time(event.duration_ns)}, " if event.duration_ns else ""
        capture = f", capture {event.capture}" if event.capture else ""
        place = f"rank {event.rank}{capture}{step}, at {format_time(event.start_ns)}"
        yield Text(f"See: {name} ({length}{place})", style="dim")
    if finding.source:
        yield Text(f"From: {printable(finding.source)}", style="dim")
    yield Text.assemble(("Fix: ", "bold"), finding.fix)
