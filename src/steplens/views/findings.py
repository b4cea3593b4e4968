"""The blocks of the `diagnose` analysis, and the findings in the summary."""

from collections.abc import Iterator

from steplens.analysis.findings import HUNG_COLLECTIVE, DiagnosisReport, Evidence, Finding
from steplens.core.numbers import format_numbers
from steplens.core.units import format_share, format_time
from steplens.taxonomy.kernels import short_kernel_name
from steplens.views.blocks import (
    BLANK,
    Block,
    Chart,
    Display,
    Figure,
    FindingItem,
    FindingList,
    Headline,
    Paragraph,
)
from steplens.views.charts import GREEN, time_bars
from steplens.views.text import printable, truncate

_MAX_NAME_CHARS = 60
NO_HANG = "No call is open in these flight records."


def hang_headline(title: str, detail: str, fix: str) -> Headline:
    """Who stopped the job, the evidence, and what to do."""
    return Headline(f"{title}.", [Paragraph(detail), Paragraph(f"Fix: {fix}")])


def finding_item(finding: Finding) -> FindingItem:
    title = finding.title
    if finding.ranks and not title.startswith(("Rank ", "Ranks ")):
        title += f", on rank {format_numbers(finding.ranks)}"
    return FindingItem(
        title,
        gain=format_time(finding.recoverable_ns) if finding.recoverable_ns else "",
        share=format_share(finding.share) if finding.recoverable_ns else "",
        is_hang=finding.kind == HUNG_COLLECTIVE and bool(finding.ranks),
        detail=finding.detail,
        evidence=_format_evidence(finding.evidence[0]) if finding.evidence else None,
        source=finding.source,
        fix=finding.fix,
    )


def _format_evidence(event: Evidence) -> str:
    name = event.name or ""
    name = printable(short_kernel_name(name) if event.kind in ("kernel", "collective") else name)
    length = f"{format_time(event.duration_ns)}, " if event.duration_ns else ""
    capture = f", capture {event.capture}" if event.capture else ""
    step = "" if event.step is None else f", step {event.step}"
    where = f"rank {event.rank}{capture}{step}, at {format_time(event.start_ns)}"
    return f"{truncate(name, _MAX_NAME_CHARS)} ({length}{where})"


def diagnosis_blocks(review: DiagnosisReport, display: Display) -> Iterator[Block]:
    findings = review.findings
    step = format_time(review.step_ns or 0)
    if not findings:
        if review.step_ns is None:
            yield Headline("No known problem shows here.")
        else:
            yield Headline(f"No known problem costs 2% or more of the {step} step.")
        return
    if review.step_ns and findings[0].recoverable_ns:
        caveat = "These are estimates from a replay. They overlap, so do not add up."
        yield Headline(
            f"Time that each fix would win, of a {step} step.", [Paragraph(caveat, "dim")]
        )
        yield BLANK
    # A finding that wins no time comes last, but may be the reason to doubt the rest.
    top = display.top or len(findings)
    shown = [*findings[:top], *(each for each in findings[top:] if not each.recoverable_ns)]
    yield FindingList(list(map(finding_item, shown)))
    if hidden := len(findings) - len(shown):
        yield BLANK
        yield Paragraph(f"and {hidden} smaller; --top 0 shows all", "dim")

    def draw() -> Chart | None:
        gains = [each for each in findings if each.recoverable_ns]
        series = {"estimated gain": [each.recoverable_ns for each in gains]}
        titles = [each.title for each in gains]
        return time_bars("Time that each fix would win in a step", titles, series, [GREEN])

    yield Figure(draw)
