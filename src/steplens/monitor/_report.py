"""Diagnoses a capture and compares it with the healthy one, in a process that a rank starts."""

import io
import os
import sys
import time
import traceback
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from steplens.analysis.diagnose import diagnose
from steplens.analysis.ranks import Straggler, ranks
from steplens.analysis.roofline import roofline
from steplens.api.sides import compared
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes, listed
from steplens.core.progress import Progress
from steplens.core.units import format_time
from steplens.fs.disk import write_file
from steplens.ingest.loading import load
from steplens.monitor._folder import HEALTHY, SLOWDOWN, CaptureReport, CaptureRequest, MonitorFolder
from steplens.monitor._triggers import SKIPPED
from steplens.readers.rules import Rules
from steplens.record.folder import JAX_SUFFIX, TORCH_SUFFIX
from steplens.store.dataset import Dataset
from steplens.views import compare
from steplens.views.compare_layout import ComparisonView
from steplens.views.distributed import ranks_view, straggler_words
from steplens.views.findings import findings_view
from steplens.views.names import printable
from steplens.views.table import note_lines

_RANK_TIMEOUT_SECONDS = 120
_WIDTH = 100
_TOP = 8
_NICENESS = 5
# The part of a slowdown that its cause must account for.
_MIN_EXPLAINED_SHARE = 1 / 3

Sections = dict[str, RenderableType]


def write_report(
    folder: MonitorFolder, request: CaptureRequest, healthy: CaptureRequest | None, world: int
) -> None:
    traces = folder.captures / request.name
    notes = Notes()
    _wait_for_ranks(traces, world)
    reasons = [mark.read_text("utf-8") for mark in traces.glob(f".rank*.{SKIPPED}")]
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
        report = CaptureReport(f"Nothing could be analysed: {listed(set(reasons), 2) or error}.")
    text = _render(request, report, sections, notes.worded())
    write_file(folder.report(request, ".txt"), text.encode(errors="replace"))
    write_file(folder.report(request), report.encoded())


def _wait_for_ranks(traces: Path, world: int) -> None:
    patterns = (f"rank*{TORCH_SUFFIX}", f"rank*{JAX_SUFFIX}", f".rank*.{SKIPPED}")
    arrived = 0
    since = time.monotonic()
    while time.monotonic() - since < _RANK_TIMEOUT_SECONDS and traces.is_dir():
        if (count := sum(1 for each in patterns for _ in traces.glob(each))) >= world:
            return
        if count > arrived:
            arrived = count
            since = time.monotonic()
        time.sleep(0.5)


def _load(path: Path) -> Dataset:
    return load(path, Rules.load(None), Progress())


def _report_healthy(dataset: Dataset, sections: Sections) -> CaptureReport:
    review = diagnose(dataset)
    per_rank = roofline(dataset, None).ranks
    sections["Diagnosis"] = findings_view(review, _TOP)
    assert per_rank is not None
    flops: dict[str, float] = {}
    for rank, own in per_rank.drop_nulls("flops_per_step")["rank", "flops_per_step"].rows():
        flops[str(rank)] = flops.get(str(rank), 0) + own
    kinds = [finding.kind for finding in review.findings]
    return CaptureReport(
        "Later captures are compared with this.", findings=kinds, flops_per_step=flops
    )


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
        sections["Against the healthy capture"] = ComparisonView(change)
    if len(by_rank.rows) > 1:
        sections["Ranks"] = ranks_view(by_rank, _TOP)
    sections["Diagnosis"] = findings_view(review, _TOP)
    delta_ns = change.difference.delta_ns if change else None
    text, is_significant = _first_sentences(request, change)
    straggler = next(iter(by_rank.stragglers), None)
    cause = None
    if straggler and healthy and is_significant and _was_as_late(straggler, healthy, delta_ns or 0):
        straggler = None
    if straggler:
        text = [*text, *straggler_words(straggler)]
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
) -> compare.Report | None:
    try:
        if not healthy:
            raise SteplensError("none was taken before this one")
        found, own = compared([_load(healthy)], [dataset], lambda each: each, "op", None, None)
    except SteplensError as error:
        notes.warn("no_healthy_capture", f"there is no healthy capture to compare with: {error}")
        return None
    notes.once(n for n in own if n.level == "warning" and not n.message.startswith("new: "))
    return compare.Report(found, _TOP)


def _first_sentences(
    request: CaptureRequest, change: compare.Report | None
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
    console = Console(
        file=(text := io.StringIO()), width=_WIDTH, highlight=False, emoji=False, color_system=None
    )
    console.print(
        Text(f"Capture {request.number} ({request.reason}), from step {request.first_step:,}.")
    )
    console.print(Text(printable(report.headline)))
    for title, view in sections.items():
        console.print(Text(f"\n{title}\n{'-' * len(title)}"), view, sep="\n", crop=False)
    console.print(*([Text()] if notes else []), *note_lines(notes), sep="\n")
    return text.getvalue()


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


if __name__ == "__main__":
    main()
