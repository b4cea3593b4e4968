"""A row per rank: its clock, its waiting and its lateness. And the stragglers, with the cause."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from steplens.analysis.diagnoses.hang import HangReport, describe_hang
from steplens.analysis.distributed.causes import Cause, Explanation
from steplens.analysis.distributed.flight_records import flight_records
from steplens.analysis.distributed.hangs import find_hang
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.lateness import Lateness
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.sampling import QUICK, Budget, Sample
from steplens.core.arrays import runs
from steplens.core.intervals import Intervals
from steplens.core.notes import Notes
from steplens.core.numbers import briefly
from steplens.core.units import format_time
from steplens.store.capture import FLIGHT_RECORD
from steplens.store.dataset import Dataset

_MAX_EXPLAINED = 16


@dataclass(frozen=True)
class RankRow:
    rank: int
    stage: int | None
    clock_offset_ns: int | None
    clock_error_ns: int | None
    step_ns: int | None
    wait_ns: int | None
    transfer_ns: int | None
    late_ns: int | None
    last_share: float | None
    open_call: str | None = None
    """In a flight record, the call that the rank stands in."""
    waits_for: str | None = None
    """The ranks that have not reached that call, such as `4-7,12`."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    cost_ns: int | None
    """Per step. None for a rank that stopped the job."""
    cause: str
    group: str | None
    last_share: float | None
    extra_ns: int | None
    slowdown: float | None


@dataclass(frozen=True)
class Ranks:
    rows: list[RankRow]
    stragglers: list[Straggler]
    notes: Notes
    is_dump: bool = False
    hang: HangReport | None = None


def ranks(dataset: Dataset) -> Ranks:
    if dataset.parts[0].info.format == FLIGHT_RECORD:
        return _of_flight_records(dataset)
    comparison = Comparison(Job.of(dataset.keeping_tables()))
    found = [
        _straggler(comparison, late, _explained(comparison, late) if at < _MAX_EXPLAINED else None)
        for at, late in enumerate(comparison.late)
    ]
    named = {straggler.rank for straggler in found}
    found += [
        Straggler(rank, cost, Cause.LINK.value, None, None, None, None)
        for rank, cost in comparison.badly_linked.items()
        if rank not in named
    ]
    found.sort(key=lambda straggler: -(straggler.cost_ns or 0))
    rows = _rows(comparison)
    return Ranks(rows, found, _notes(comparison, rows))


def _of_flight_records(dataset: Dataset) -> Ranks:
    hang = find_hang(flight_records(dataset))
    listed = cache(briefly)
    rows = [
        RankRow(
            rank=rank,
            stage=None,
            clock_offset_ns=None,
            clock_error_ns=None,
            step_ns=None,
            wait_ns=None,
            transfer_ns=None,
            late_ns=None,
            last_share=None,
            open_call=str(hang.waits_in[rank]) if rank in hang.waits_in else None,
            waits_for=listed(hang.waits_for[rank]) if hang.waits_for.get(rank) else None,
        )
        for rank in dataset.ranks
    ]
    stragglers = [
        Straggler(each.rank, None, each.cause.value, each.call.group.name, None, None, None)
        for each in hang.culprits
    ]
    return Ranks(rows, stragglers, Notes(), True, describe_hang(hang, dataset.origin_ns))


def _explained(comparison: Comparison, late: Lateness) -> Explanation | None:
    peers = min(len(comparison.peers_of(late.rank)), 3)
    budget = Budget(QUICK.entries * 2, 1 + max(peers, 1), captures=1)
    for scene in Sample(comparison, budget, [late.rank]).scenes:
        for timeline in scene.timelines:
            if timeline.rank == late.rank:
                return comparison.explained(scene, timeline)
    return None


def _straggler(comparison: Comparison, late: Lateness, why: Explanation | None) -> Straggler:
    return Straggler(
        rank=late.rank,
        cost_ns=late.late_ns,
        cause=(why.cause if why else Cause.UNKNOWN).value,
        group=comparison.job.groups[late.group].name or None,
        last_share=late.last_share,
        extra_ns=(why and why.extra_ns) or None,
        slowdown=why.slowdown if why else None,
    )


def _rows(comparison: Comparison) -> list[RankRow]:
    job, rows = comparison.job, []
    clocks = job.matches.clocks
    for parts in runs(job.part_rank):
        rank, first = int(job.part_rank[parts.start]), parts.start
        lengths = np.concatenate([steps.end_ns - steps.start_ns for steps in job.steps[parts]])
        is_tied, late = clocks.root[first] == 0, comparison.lateness.get(rank)
        waiting, transfer = _waiting_and_transfer(job, rank, parts)
        rows.append(
            RankRow(
                rank=rank,
                stage=comparison.stages.get(rank),
                clock_offset_ns=int(clocks.offset[first]) if is_tied else None,
                clock_error_ns=int(clocks.error[first]) if is_tied else None,
                step_ns=int(np.median(lengths)) if len(lengths) else None,
                wait_ns=waiting,
                transfer_ns=transfer,
                late_ns=late.late_ns if late else None,
                last_share=late.last_share if late else None,
            )
        )
    return rows


def _waiting_and_transfer(job: Job, rank: int, parts: slice) -> tuple[int | None, int | None]:
    """Per step. Collectives overlap, so these are unions.

    Both are unknown if much of the rank's communication is with ranks that are not here.
    """
    rows = np.arange(job.rows_of(parts.start).start, job.rows_of(parts.stop - 1).stop)
    rows = rows[job.is_steady[rows]]
    if not job.tells_transfer(rows):
        return None, None
    start, end = job.calls.start[rows], job.calls.end[rows]
    steps = job.steady_steps[parts]
    during = Intervals.covering(
        np.concatenate([each.start_ns for each in steps]),
        np.concatenate([each.end_ns for each in steps]),
    )
    transfer = (Intervals.covering(end - job.transfer[rows], end) & during).length
    waiting = (Intervals.covering(start, end) & during).length - transfer
    return waiting // job.steady_counts[rank], transfer // job.steady_counts[rank]


def _notes(comparison: Comparison, rows: list[RankRow]) -> Notes:
    job = comparison.job
    notes = job.notes()
    if len(rows) == 1:
        notes.warn("one_rank", "one rank has nothing to be compared with; pass all ranks' traces")
        return notes
    if adrift := [row.rank for row in rows if row.clock_offset_ns is None]:
        notes.warn(
            "clocks_unaligned",
            f"no collective ties rank {briefly(adrift)} to rank {rows[0].rank}, so that "
            "clock's offset is unknown",
        )
    if alone := [row.rank for row in rows if row.late_ns is None]:
        notes.warn(
            "not_compared",
            f"rank {briefly(alone)} shares no collective with a rank of the same pipeline "
            "stage, so cannot be judged",
        )
    if comparison.lateness and not comparison.late and max(job.steady_counts.values()) < 3:
        latest = max(comparison.lateness.values(), key=lambda each: each.late_ns)
        told = "under three steps show only a glaring pattern; record more"
        if latest.late_ns > 0:
            late = format_time(latest.late_ns)
            told = f"rank {latest.rank} is latest, by {late} a step, but {told}"
        notes.inform("few_steps", told)
    notes.inform(
        "causes_skipped",
        "the cause was not sought for the {n} least costly {straggler|stragglers}; pass one "
        "and its peers with --rank",
        max(len(comparison.late) - _MAX_EXPLAINED, 0),
    )
    return notes
