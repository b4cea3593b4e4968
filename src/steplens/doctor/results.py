"""What a check finds, and how the findings of all checks are shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from textwrap import wrap
from typing import Literal

from steplens.core.numbers import format_numbers
from steplens.core.units import plural
from steplens.views.blocks import BLANK, Block, Display, Headline, Paragraph

Status = Literal["ok", "skipped", "warning", "failed"]
SETUP_CHECKS = ("versions", "ranks", "folder")
"""These always run, since the others need what they find."""
# Rates come before the profiler, which can leave a process slower.
OPTIONAL_CHECKS = (
    *("rates", "devices", "links", "sensors", "relayout", "checkpoint"),
    *("timing", "graphs", "profiler"),
)
_MILDEST_FIRST: tuple[Status, ...] = ("skipped", "ok", "warning", "failed")
_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "red"}
_STATUS_WIDTH = 8
_NAME_WIDTH = 11
_MIN_TEXT_WIDTH = 20


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Status
    message: str
    fix: str | None = None
    ranks: list[int] = field(default_factory=list)
    """The ranks that a warning or a failure is about."""
    figures: dict[str, float] = field(default_factory=dict)


def name_ranks(ranks: Sequence[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {format_numbers(ranks)}"


def merge_results(by_rank: Sequence[CheckResult]) -> CheckResult:
    """The worst of the ranks' results. A bad one that names no rank gets those that share it."""
    worst = max(by_rank, key=lambda result: _MILDEST_FIRST.index(result.status))
    if worst.status in ("ok", "skipped") or worst.ranks:
        return worst
    ranks = [rank for rank, result in enumerate(by_rank) if result.status == worst.status]
    where = f"On {name_ranks(ranks)}: " if len(ranks) < len(by_rank) else ""
    return replace(worst, message=f"{where}{worst.message}", ranks=ranks)


def doctor_blocks(results: Sequence[CheckResult], display: Display) -> Iterator[Block]:
    failed, warned, passed = (
        sum(result.status == status for result in results) for status in ("failed", "warning", "ok")
    )
    warnings = f", with {plural(warned, 'warning')}" if warned else ""
    if failed:
        yield Headline(f"{plural(failed, 'check')} failed{warnings}.", tone="bad")
    else:
        yield Headline(f"{plural(passed, 'check')} passed{warnings}.", tone="good")
    yield BLANK
    indent = _STATUS_WIDTH + _NAME_WIDTH
    width = max(display.width - indent, _MIN_TEXT_WIDTH)
    for result in results:
        status = (f"{result.status:<{_STATUS_WIDTH}}", _STYLES[result.status])
        first, *rest = wrap(result.message, width, break_on_hyphens=False)
        yield Paragraph([status, (f"{result.check:<{_NAME_WIDTH}}", "bold"), first])
        yield from (Paragraph(line, indent=indent) for line in rest)
        if result.fix:
            yield Paragraph([("Fix: ", "bold"), result.fix], indent=indent)
