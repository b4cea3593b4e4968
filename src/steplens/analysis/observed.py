"""The findings that are read off the tables, with no replay. They win no step time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from steplens.analysis.diagnoses.hang import hangs
from steplens.analysis.diagnoses.memory import memory_observations
from steplens.analysis.findings import MOST_EVIDENCE, Evidence, Finding, most_telling
from steplens.analysis.platforms import Platform
from steplens.analysis.short_names import source_line
from steplens.analysis.stacks import stack_of
from steplens.store.capture import FLIGHT_RECORD
from steplens.store.dataset import Dataset, Part

KINDS = ("hung_collective", "out_of_memory", "fragmentation", "leak")
_MOST_HANGS = 10


def observed(dataset: Dataset, ranks: list[int]) -> Iterator[Finding]:
    """`ranks` are those whose memory is to be looked at."""
    if dataset.parts[0].info.format == FLIGHT_RECORD:
        yield from _hangs(dataset)
        return
    wanted = set(ranks)
    chosen = replace(dataset, parts=tuple(part for part in dataset.parts if part.rank in wanted))
    by_kind = defaultdict(list)
    for found in chosen.map(_of_capture):
        for size, finding in found:
            by_kind[finding.kind].append((size, finding))
    for cases in (by_kind[kind] for kind in KINDS if kind in by_kind):
        affected = sorted({rank for _, finding in cases for rank in finding.ranks or ()})
        worst = max(cases, key=lambda case: case[0])[1]
        yield replace(worst, ranks=tuple(affected) if len(affected) < len(ranks) else None)


def _of_capture(part: Part) -> list[tuple[float, Finding]]:
    tables, found = part.load(), []
    for seen in memory_observations(tables, Platform.of(part.info.format, tables)):
        rows = most_telling(seen.evidence)
        stack = stack_of(tables, rows[0]) if rows else None
        evidence = tuple(Evidence.of(part.rank, part.capture, tables.events, row) for row in rows)
        texts = (seen.detail, evidence, stack and source_line(stack), seen.fix)
        found.append((seen.size, Finding(seen.kind, seen.title, 0, 0, *texts, (part.rank,))))
    return found


def _hangs(dataset: Dataset) -> Iterator[Finding]:
    parts = {(part.rank, part.capture): part for part in dataset.parts}
    for hang in hangs(dataset)[:_MOST_HANGS]:
        evidence = tuple(
            Evidence.of(e.rank, e.capture, parts[e.rank, e.capture].load().events, e.event)
            for e in hang.evidence[:MOST_EVIDENCE]
        )
        texts = (hang.detail, evidence, hang.evidence[0].line, hang.fix)
        yield Finding(KINDS[0], hang.title, 0, 0, *texts, tuple(hang.culprits) or None)
