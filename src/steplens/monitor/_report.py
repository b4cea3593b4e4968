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
from steplens.monitor._folder import HEALTHY, SLOWDOWN, Folder, Report, Request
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

_SECONDS_FOR_THE_NEXT_RANK = 120
_WIDTH, _TOP, _NICENESS = 100, 8, 5
# The part of a slowdown that its cause must account for.
_ENOUGH = 1 / 3

Sections = dict[str, RenderableType]


def write_report(folder: Folder, request: Request, healthy: Request | None, world: int) -> None:
    traces, notes = folder.captures / request.name, Notes()
    _wait_for_ranks(traces, world)
    reasons = [mark.read_text("utf-8") for mark in traces.glob(f".rank*.{SKIPPED}")]
    for reason in reasons:
        notes.warn("rank_skipped", f"{{n}} {{rank has|ranks have}} no trace: {reason}")
    sections: Sections = {}
    try:
        dataset = _opened(traces)
        notes.extend(dataset.notes().templates())
        if request.reason == HEALTHY:
            report = _of_healthy(dataset, sections)
        else:
            before = folder.captures / healthy.name if healthy else None
            report = _of_slow(request, dataset, before, sections, notes)
    except SteplensError as error:
        report = Report(f"Nothing could be analysed: {listed(set(reasons), 2) or error}.")
    text = _laid_out(request, report, sections, notes.worded())
    write_file(folder.report(request, ".txt"), text.encode(errors="replace"))
    write_file(folder.report(request), report.encoded())


def _wait_for_ranks(traces: Path, world: int) -> None:
    patterns = (f"rank*{TORCH_SUFFIX}", f"rank*{JAX_SUFFIX}", f".rank*.{SKIPPED}")
    arrived, since = 0, time.monotonic()
    while time.monotonic() - since < _SECONDS_FOR_THE_NEXT_RANK and traces.is_dir():
        if (count := sum(1 for each in patterns for _ in traces.glob(each))) >= world:
            return
        if count > arrived:
            arrived, since = count, time.monotonic()
        time.sleep(0.5)


def _opened(path: Path) -> Dataset:
    return load(path, Rules.load(None), Progress())


def _of_healthy(dataset: Dataset, sections: Sections) -> Report:
    review, per_rank = diagnose(dataset), roofline(dataset, None).ranks
    sections["Diagnosis"] = findings_view(review, _TOP)
    assert per_rank is not None
    flops: dict[str, float] = {}
    for rank, own in per_rank.drop_nulls("flops_per_step")["rank", "flops_per_step"].rows():
        flops[str(rank)] = flops.get(str(rank), 0) + own
    kinds = [finding.kind for finding in review.findings]
    return Report("Later captures are compared with this.", findings=kinds, flops_per_step=flops)


def _of_slow(
    request: Request, dataset: Dataset, healthy: Path | None, sections: Sections, notes: Notes
) -> Report:
    by_rank, review = ranks(dataset), diagnose(dataset)
    change = _against(healthy, dataset, notes)
    if change:
        sections["Against the healthy capture"] = ComparisonView(change)
    if len(by_rank.rows) > 1:
        sections["Ranks"] = ranks_view(by_rank, _TOP)
    sections["Diagnosis"] = findings_view(review, _TOP)
    delta_ns = change.difference.delta_ns if change else None
    told, is_telling = _opening(request, change)
    straggler, cause = next(iter(by_rank.stragglers), None), None
    if straggler and healthy and is_telling and _was_as_late(straggler, healthy, delta_ns or 0):
        straggler = None
    if straggler:
        told, cause = [*told, *straggler_words(straggler)], straggler.cause
    elif change and is_telling and change.causes:
        cause = change.causes[0].name
        told.append(f"The largest change is {cause}: {change.causes[0].story}.")
    elif review.findings:
        cause = review.findings[0].kind
        told.append(f"{review.findings[0].title}.")
    return Report(
        printable(" ".join(told) or "No known problem shows."),
        straggler.rank if straggler else None,
        cause,
        delta_ns,
        [finding.kind for finding in review.findings],
    )


def _against(healthy: Path | None, dataset: Dataset, notes: Notes) -> compare.Report | None:
    try:
        if not healthy:
            raise SteplensError("none was taken before this one")
        found, own = compared([_opened(healthy)], [dataset], lambda each: each, "op", None, None)
    except SteplensError as error:
        notes.warn("no_healthy_capture", f"there is no healthy capture to compare with: {error}")
        return None
    notes.once(n for n in own if n.level == "warning" and not n.message.startswith("new: "))
    return compare.Report(found, _TOP)


def _opening(request: Request, change: compare.Report | None) -> tuple[list[str], bool]:
    """And whether the two captures differ in a way that is worth explaining.

    The monitor has seen a slowdown over far more steps than a capture has, so its figure leads.
    """
    if request.reason != SLOWDOWN or not request.slowdown:
        is_real = bool(change and change.difference.verdict in ("slower", "faster"))
        return [change.headline] if change else [], is_real
    extra_ns = request.step_ns * (1 - 1 / request.slowdown)
    told = [f"Steps took {request.slowdown:.2f}× their usual time, {format_time(extra_ns)} more."]
    is_seen = bool(change and (change.difference.delta_ns or 0) > _ENOUGH * extra_ns)
    if change and not is_seen:
        told.append("The captures do not show that: it had passed, or the healthy one had it too.")
    return told, is_seen


def _was_as_late(straggler: Straggler, healthy: Path, delta_ns: int) -> bool:
    """A rank that was late all along is not what changed."""
    earlier = ranks(_opened(healthy)).stragglers
    before = sum(each.cost_ns or 0 for each in earlier if each.rank == straggler.rank)
    return (straggler.cost_ns or 0) - before < _ENOUGH * delta_ns


def _laid_out(request: Request, report: Report, sections: Sections, notes: tuple[Note, ...]) -> str:
    console = Console(
        file=(text := io.StringIO()), width=_WIDTH, highlight=False, emoji=False, color_system=None
    )
    console.print(
        Text(f"Capture {request.number} ({request.reason}), from step {request.first_step:,}.")
    )
    console.print(Text(printable(report.headline)))
    for title, view in sections.items():
        console.print(Text(f"\n{title}\n{'-' * len(title)}"), view, sep="\n", crop=False)
    console.print(*[Text()] * bool(notes), *note_lines(notes), sep="\n")
    return text.getvalue()


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    folder = Folder(Path(sys.argv[1]))
    number, healthy, world = map(int, sys.argv[2:])
    if not (request := Request.read(folder.request(number))):
        return
    try:
        write_report(folder, request, Request.read(folder.request(healthy)), world)
    except Exception:
        # Nobody sees this process's stderr.
        write_file(folder.report(request, ".txt"), traceback.format_exc().encode(errors="replace"))
        write_file(folder.report(request), Report("The analysis failed.").encoded())
        raise


if __name__ == "__main__":
    main()
