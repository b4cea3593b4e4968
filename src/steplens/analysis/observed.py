"""The findings that are read off the tables, with no replay. They win no step time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from steplens.analysis.diagnoses.hang import describe_hang
from steplens.analysis.diagnoses.memory import memory_observations
from steplens.analysis.distributed.flight_records import flight_records
from steplens.analysis.distributed.hangs import find_hang
from steplens.analysis.findings import (
    HUNG_COLLECTIVE,
    MAX_EVIDENCE,
    Evidence,
    Finding,
    most_telling,
)
from steplens.analysis.platforms import Platform
from steplens.analysis.stacks import stack_of
from steplens.store.capture import FLIGHT_RECORD
from steplens.store.dataset import Dataset, Part
from steplens.taxonomy.stacks import source_line

KINDS = (HUNG_COLLECTIVE, "out_of_memory", "fragmentation", "leak")


def observed(dataset: Dataset, ranks: list[int]) -> Iterator[Finding]:
    """`ranks` are those whose memory is to be looked at."""
    if dataset.parts[0].info.format == FLIGHT_RECORD:
        yield from _hang(dataset)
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


def _hang(dataset: Dataset) -> Iterator[Finding]:
    hang = find_hang(flight_records(dataset))
    if not (report := describe_hang(hang, dataset.origin_ns)):
        return
    parts = {(part.rank, part.capture): part for part in dataset.parts}
    calls = [call for call in report.evidence if call.event is not None][:MAX_EVIDENCE]
    evidence = []
    for call in calls:
        events = parts[call.rank, call.capture].load().events
        each = Evidence.of(call.rank, call.capture, events, call.event or 0)
        evidence.append(replace(each, step=None))
    yield Finding(
        kind=HUNG_COLLECTIVE,
        title=report.title,
        recoverable_ns=0,
        share=0,
        detail=report.detail,
        evidence=tuple(evidence),
        source=calls[0].line if calls else None,
        fix=report.fix,
        ranks=tuple(each.rank for each in hang.culprits) or None,
    )
