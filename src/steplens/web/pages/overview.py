"""The answer first: where the step goes, and what is worth fixing."""

from dataclasses import replace
from typing import Any

from steplens.analysis.findings import Finding
from steplens.analysis.short_names import short_kernel
from steplens.core.notes import listed
from steplens.core.units import format_share, format_time
from steplens.views import figures
from steplens.views.findings import title_of
from steplens.views.names import printable
from steplens.views.summary import SummaryView
from steplens.views.table import Column, time_column
from steplens.web.pages import blocks
from steplens.web.pages.blocks import Block
from steplens.web.pages.scope import Scope

_MAX_STEPS, _MAX_RANKS = 500, 16
_TOP = [Column("name", "name", short_kernel, is_text=True), time_column("per_step_ns", "per step")]
_FACTS = [Column("name", "setting", is_text=True), Column("value", "value", is_text=True)]


def overview(scope: Scope) -> list[Block]:
    """Where a step goes, the top findings, and the environment."""
    summary = scope.answer("summary")
    view = summary.view(0)
    assert isinstance(view, SummaryView)
    found, ranks = [blocks.headline(*view.opening())], view.telling(_MAX_RANKS)
    if ranks:
        found += [blocks.figure("Where the step goes", figures.rank_bars(ranks))]
    elif phased := [r for r in view.overview.ranks if r.typical["other_ns"] is not None]:
        found += [
            blocks.figure("Phases of the typical step", figures.phase_bars(phased, _MAX_RANKS))
        ]
    if view.overview.findings:
        items = list(map(_finding, view.overview.findings))
        has_gains = any(each.recoverable_ns for each in view.overview.findings)
        hint = (
            ["Estimates from a replay. They overlap, so they do not add up."] if has_gains else []
        )
        found += [{"type": "findings", "title": "Worth fixing", "items": items, "lines": hint}]
    if ranks:
        first = ranks[0].typical
        own = replace(scope, rank=str(first.rank))
        steps = [row for row in own.answer("steps").rows() if row["device"] == first.device]
        if len(steps := steps[:_MAX_STEPS]) > 1:
            title, links = f"Each step of rank {first.rank}", list(map(blocks.to_step, steps))
            found += [
                blocks.figure(title, figures.step_bars(steps), links, "Click a step to see it.")
            ]
    if top := [vars(item) for item in view.overview.top]:
        found += [blocks.table("Most time", _TOP, top, blocks.by_name) | {"half": True}]
    if facts := _environment(scope):
        found += [blocks.table("Environment", _FACTS, facts) | {"half": True}]
    return found + blocks.notes(summary.notes)


def _finding(finding: Finding) -> dict[str, Any]:
    event = finding.evidence[0] if finding.evidence else None
    return {
        "gain": format_time(finding.recoverable_ns) if finding.recoverable_ns else "",
        "share": format_share(finding.share) if finding.recoverable_ns else "",
        "text": printable(title_of(finding)),
        "lines": [
            printable(finding.detail),
            *([f"From: {printable(finding.source)}"] if finding.source else []),
        ],
        "fix": finding.fix,
        "link": event
        and {"page": "timeline", "event": f"{event.rank}:{event.capture}:{event.event}"},
    }


def _environment(scope: Scope) -> list[dict[str, str]]:
    values: dict[str, set[str]] = {}
    for part in scope.dataset.parts:
        for name, value in (part.info.metadata | {"format": part.info.format}).items():
            values.setdefault(name, set()).add(value)
    known = ((name, each) for name, each in sorted(values.items()) if not name.endswith("_ns"))
    return [{"name": name, "value": listed(sorted(each), 3)} for name, each in known]
