"""Diagnoses a capture and compares it with the healthy one, in a process that a rank starts."""

import os
import sys
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

from steplens.analysis.diagnose import diagnose
from steplens.analysis.ranks import Straggler, ranks
from steplens.analysis.roofline.table import roofline
from steplens.api.step_profiles import compare_runs
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes, format_list
from steplens.core.progress import Progress
from steplens.core.units import format_time
from steplens.fs.disk import write_file
from steplens.ingest.loading import load
from steplens.monitor.folder import (
    HEALTHY,
    SLOWDOWN,
    CaptureReport,
    CaptureRequest,
    MonitorFolder,
)
from steplens.readers.rules import TraceRules
from steplens.store.dataset import Dataset
from steplens.views.blocks import BLANK, Block, Display, Paragraph, note_lines
from steplens.views.compare import ComparisonText, comparison_blocks
from steplens.views.distributed import describe_straggler, ranks_blocks
from steplens.views.summary import diagnosis_blocks
from steplens.views.terminal import render_text
from steplens.views.text import printable

_RANK_TIMEOUT_SECONDS = 120
_WIDTH = 100
_TOP = 8
_NICENESS = 5
# The part of a slowdown that its cause must account for.
_MIN_EXPLAINED_SHARE = 1 / 3
_DISPLAY = Display(_TOP, _WIDTH)

Sections = dict[str, Iterable[Block]]


def write_report(
    folder: MonitorFolder, request: CaptureRequest, healthy: CaptureRequest | None, world: int
) -> None:
    traces = folder.captures / request.name
    notes = Notes()
    _wait_for_ranks(folder, request, world)
    reasons = folder.skip_reasons(request)
    for reason in reasons:
        notes.warn("rank_skipped", f"{{n}} {{rank has|ranks have}} no trace: {reason}")
    sections: Sections = {}
    try:
        dataset = _load(traces)
        notes.extend(dataset.notes().templates())
        if request.reason == HEALTHY:
            report = _report_healthy(dataset, sections)
        else:
            before = folder.captures / healthy.name if healthy else None
            report = _report_slow(request, dataset, before, sections, notes)
    except SteplensError as error:
        why = format_list(set(reasons), 2) or error
        report = CaptureReport(f"Nothing could be analysed: {why}.")
    text = _render(request, report, sections, notes.formatted())
    write_file(folder.report(request, ".txt"), text.encode(errors="replace"))
    write_file(folder.report(request), report.encoded())


def _wait_for_ranks(folder: MonitorFolder, request: CaptureRequest, world: int) -> None:
    traces = folder.captures / request.name
    awaited = world
    since = time.monotonic()
    while time.monotonic() - since < _RANK_TIMEOUT_SECONDS and traces.is_dir():
        if not (count := len(folder.awaited_ranks(request, world))):
            return
        if count < awaited:
            awaited = count
            since = time.monotonic()
        time.sleep(0.5)


def _load(path: Path) -> Dataset:
    return load(path, TraceRules.load(None), Progress())


def _report_healthy(dataset: Dataset, sections: Sections) -> CaptureReport:
    review = diagnose(dataset)
    per_rank = roofline(dataset, None).ranks
    sections["Diagnosis"] = diagnosis_blocks(review, _DISPLAY)
    flops: dict[str, float] = {}
    for rank, own in per_rank.drop_nulls("flops_per_step")["rank", "flops_per_step"].rows():
        flops[str(rank)] = flops.get(str(rank), 0) + own
    kinds = [finding.kind for finding in review.findings]
    headline = "Later captures are compared with this."
    return CaptureReport(headline, findings=kinds, flops_per_step=flops)


def _report_slow(
    request: CaptureRequest,
    dataset: Dataset,
    healthy: Path | None,
    sections: Sections,
    notes: Notes,
) -> CaptureReport:
    by_rank = ranks(dataset)
    review = diagnose(dataset)
    change = _compare_with_healthy(healthy, dataset, notes)
    if change:
        sections["Against the healthy capture"] = comparison_blocks(change.difference, _DISPLAY)
    if len(by_rank.rows) > 1:
        sections["Ranks"] = ranks_blocks(by_rank, _DISPLAY)
    sections["Diagnosis"] = diagnosis_blocks(review, _DISPLAY)
    delta_ns = change.difference.delta_ns if change else None
    text, is_significant = _first_sentences(request, change)
    straggler = next(iter(by_rank.stragglers), None)
    cause = None
    if straggler and healthy and is_significant and _was_as_late(straggler, healthy, delta_ns or 0):
        straggler = None
    if straggler:
        text = [*text, *describe_straggler(straggler)]
        cause = straggler.cause
    elif change and is_significant and change.causes:
        cause = change.causes[0].name
        text.append(f"The largest change is {cause}: {change.causes[0].story}.")
    elif review.findings:
        cause = review.findings[0].kind
        text.append(f"{review.findings[0].title}.")
    return CaptureReport(
        printable(" ".join(text) or "No known problem shows."),
        straggler.rank if straggler else None,
        cause,
        delta_ns,
        [finding.kind for finding in review.findings],
    )


def _compare_with_healthy(
    healthy: Path | None, dataset: Dataset, notes: Notes
) -> ComparisonText | None:
    try:
        if not healthy:
            raise SteplensError("none was taken before this one")
        found, own = compare_runs([_load(healthy)], [dataset], lambda each: each, "op", None, None)
    except SteplensError as error:
        notes.warn("no_healthy_capture", f"there is no healthy capture to compare with: {error}")
        return None
    notes.add_once(n for n in own if n.level == "warning" and not n.message.startswith("new: "))
    return ComparisonText(found, _TOP)


def _first_sentences(
    request: CaptureRequest, change: ComparisonText | None
) -> tuple[list[str], bool]:
    """The headline's first sentences, and whether the captures differ enough to explain.

    The monitor has seen a slowdown over far more steps than a capture has, so its figure leads.
    """
    if request.reason != SLOWDOWN or not request.slowdown:
        is_real = bool(change and change.difference.verdict in ("slower", "faster"))
        return [change.headline] if change else [], is_real
    extra_ns = request.step_ns * (1 - 1 / request.slowdown)
    text = [f"Steps took {request.slowdown:.2f}× their usual time, {format_time(extra_ns)} more."]
    is_seen = bool(change and (change.difference.delta_ns or 0) > _MIN_EXPLAINED_SHARE * extra_ns)
    if change and not is_seen:
        text.append("The captures do not show that: it had passed, or the healthy one had it too.")
    return text, is_seen


def _was_as_late(straggler: Straggler, healthy: Path, delta_ns: int) -> bool:
    """Whether the straggler was about as late in the healthy capture, so is not the change."""
    earlier = ranks(_load(healthy)).stragglers
    before = sum(each.cost_ns or 0 for each in earlier if each.rank == straggler.rank)
    return (straggler.cost_ns or 0) - before < _MIN_EXPLAINED_SHARE * delta_ns


def _render(
    request: CaptureRequest, report: CaptureReport, sections: Sections, notes: tuple[Note, ...]
) -> str:
    title = f"Capture {request.number} ({request.reason}), from step {request.first_step:,}."
    blocks: list[Block] = [Paragraph(title), Paragraph(report.headline)]
    for title, section in sections.items():
        blocks += [BLANK, Paragraph(title), Paragraph("-" * len(title)), *section]
    return render_text([*blocks, BLANK, *note_lines(notes)], _WIDTH)


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    folder = MonitorFolder(Path(sys.argv[1]))
    number, healthy, world = map(int, sys.argv[2:])
    if not (request := CaptureRequest.read(folder.request(number))):
        return
    try:
        write_report(folder, request, CaptureRequest.read(folder.request(healthy)), world)
    except Exception:
        # Nobody sees this process's stderr.
        write_file(folder.report(request, ".txt"), traceback.format_exc().encode(errors="replace"))
        write_file(folder.report(request), CaptureReport("The analysis failed.").encoded())
        raise
