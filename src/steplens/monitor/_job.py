"""A monitored job as a watcher sees it: what each rank last wrote, and what that adds up to."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from steplens.core.errors import SteplensError
from steplens.core.monitoring import HOST
from steplens.core.notes import Notes, listed
from steplens.core.numbers import NumberSet, briefly
from steplens.core.units import SECOND, plural
from steplens.fs.disk import write_file, writing
from steplens.ingest.search import require_path
from steplens.monitor._folder import REQUEST, Folder, Incident, Report, Request
from steplens.monitor._health import ENDED, Rank, survey, trouble_of
from steplens.monitor._recent import WINDOW, Recent, SlowRank, slow_rank, typical
from steplens.monitor._sensors import THROTTLES
from steplens.record.claims import job_folders

_HISTORY, _MAX_INCIDENTS = 600, 20
_LASTING = 0.05


@dataclass(frozen=True)
class RankRow:
    rank: int
    host: str
    state: str
    step: int
    seen_ns: int
    step_ns: int | None
    phases: dict[str, int]
    device_phases: dict[str, int] | None
    gc_ns: int | None
    samples_per_s: float | None
    tokens_per_s: float | None
    tflops: float | None
    flop_utilisation: float | None
    host_memory_bytes: int | None
    device_memory_bytes: int | None
    clock_mhz: float | None
    throttled: list[str] | None
    place: str | None
    stack: list[str]


@dataclass(frozen=True)
class CaptureRow:
    number: int
    reason: str
    time_ns: int
    first_step: int
    steps: int
    state: str
    folder: str
    report: str | None
    headline: str | None
    rank: int | None
    cause: str | None
    change_after: float | None


@dataclass(frozen=True)
class Job:
    path: str
    state: str
    step: int
    step_ns: int | None
    usual_ns: int | None
    slowdown: float | None
    slow_rank: SlowRank | None
    trouble: Incident | None
    rows: list[RankRow]
    captures: list[CaptureRow]
    incidents: list[Incident]
    history: list[tuple[int, int, bool]]
    """Of the lowest rank: each step's number and time, and whether it was profiled."""
    notes: Notes

    @property
    def is_over(self) -> bool:
        return all(row.state in ENDED for row in self.rows)


def look(path: Path, shown_as: str | None = None) -> Job:
    folder, now_ns = Folder(path), time.time_ns()
    ranks = _ranks(folder, now_ns)
    recent = {
        rank.status.rank: Recent.of(folder, rank.status, 2 * WINDOW if at else _HISTORY)
        for at, rank in enumerate(ranks)
    }
    rows = [_row(rank, recent[rank.status.rank]) for rank in ranks]
    statuses, trouble = [rank.status for rank in ranks], trouble_of(ranks, now_ns)
    if not trouble and (ending := Incident.read(folder.exit)):
        trouble = ending if ending.time_ns > max(each.started_ns for each in statuses) else None
    slowest = max(statuses, key=lambda status: (status.is_slow, status.slowdown or 0))
    if trouble or all(rank.state == "finished" for rank in ranks):
        state = trouble.kind if trouble else "finished"
    elif any(rank.state == "evaluating" for rank in ranks) and not slowest.is_slow:
        state = "evaluating"
    else:
        state = "slow" if slowest.is_slow else "healthy" if slowest.usual_ns else "starting"
    captures = [_capture(folder, request, ranks) for request in folder.requests()]
    incidents = filter(None, map(Incident.read, folder.live.glob("incident-*.json")))
    return Job(
        path=shown_as or str(path),
        state=state,
        step=max(status.step for status in statuses),
        step_ns=_median(row.step_ns for row in rows),
        usual_ns=slowest.usual_ns,
        slowdown=slowest.slowdown,
        slow_rank=slow_rank(recent),
        trouble=trouble,
        rows=rows,
        captures=captures,
        incidents=sorted(incidents, key=lambda each: each.time_ns)[-_MAX_INCIDENTS:],
        history=[
            (line.step or 0, line.length_ns, line.capture is not None)
            for line in recent[rows[0].rank].history
        ],
        notes=_notes(ranks, rows, captures),
    )


def jobs_beside(path: Path) -> list[tuple[Path, bool]]:
    """The jobs that asked for this folder, and whether each runs. The newest running is first."""
    now_ns = time.time_ns()
    found = []
    for own in job_folders(path):
        if ranks := survey(Folder(own), now_ns):
            is_running = any(rank.state not in (*ENDED, "silent") for rank in ranks)
            found.append((is_running, max(rank.status.started_ns for rank in ranks), own))
    return [(own, is_running) for is_running, _, own in sorted(found, reverse=True)]


def note_exit(path: Path, status: int) -> None:
    """A rank cannot always tell that it ends in failure, but its launcher can."""
    folder, now_ns = Folder(path), time.time_ns()
    if statuses := [rank.status for rank in survey(folder, now_ns)]:
        step = max(each.step for each in statuses)
        told = f"The job ended with status {status}, after {plural(step, 'step')}."
        write_file(
            folder.exit,
            Incident("failed", [s.rank for s in statuses], step, now_ns, told).encoded(),
        )


def request_capture(path: Path) -> Request:
    folder, now_ns = Folder(path), time.time_ns()
    ranks = _ranks(folder, now_ns)
    if halted := [rank for rank in ranks if rank.state not in ("running", "evaluating")]:
        raise SteplensError(
            f"{path}: rank {halted[0].status.rank} is {halted[0].state}; only steps can be captured"
        )
    status = ranks[0].status
    if status.cannot_capture:
        raise SteplensError(f"{path}: nothing can be captured, since {status.cannot_capture}")
    for earlier in folder.requests():
        is_over = earlier.time_ns < status.started_ns or (folder.captures / earlier.name).exists()
        if not is_over and status.step <= earlier.first_step + earlier.steps:
            raise SteplensError(f"{path}: capture {earlier.number} is under way; wait for it")
    request = Request.after(status, folder.next_number(), REQUEST, now_ns)
    with writing(path):
        if not request.create(folder.request(request.number)):
            raise SteplensError(f"{path}: capture {request.number} is under way; wait for it")
    return request


def _ranks(folder: Folder, now_ns: int) -> list[Rank]:
    require_path(folder.path)
    if ranks := survey(folder, now_ns):
        return ranks
    raise SteplensError(
        f"{folder.path}: no rank has reported here; pass the folder of a job under steplens "
        "monitor, once its first step has ended"
    )


def _median(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None


def _row(rank: Rank, recent: Recent) -> RankRow:
    status, lengths = rank.status, recent.lengths
    devices = [own for name, own in status.readings.items() if name != HOST]
    memory = [int(own["memory_bytes"]) for own in devices if "memory_bytes" in own]
    clocks = [own["clock_hertz"] / 1e6 for own in devices if "clock_hertz" in own]
    reasons = {name: any(own.get(name) for own in devices) for name in THROTTLES}
    resident = status.readings.get(HOST, {}).get("memory_bytes")
    tflops = None
    if status.flops_per_step and sum(lengths):
        tflops = status.flops_per_step * SECOND / statistics.fmean(lengths) / 1e12
    pauses = [line.gc_ns for line in recent.steps if line.gc_ns is not None]
    return RankRow(
        *(status.rank, status.host, rank.state, status.step, status.time_ns, _median(lengths)),
        phases=typical(recent.host_phases),
        device_phases=typical(recent.device_phases) or None,
        gc_ns=round(statistics.fmean(pauses)) if pauses else None,
        samples_per_s=recent.per_second("samples"),
        tokens_per_s=recent.per_second("tokens"),
        tflops=tflops,
        flop_utilisation=tflops / status.peak_tflops if tflops and status.peak_tflops else None,
        host_memory_bytes=None if resident is None else int(resident),
        device_memory_bytes=max(memory, default=None),
        clock_mhz=min(clocks, default=None),
        throttled=[name for name, is_on in reasons.items() if is_on]
        if any(own.keys() & THROTTLES for own in devices)
        else None,
        place=rank.place,
        stack=rank.stack,
    )


def _capture(folder: Folder, request: Request, ranks: Sequence[Rank]) -> CaptureRow:
    report, status = Report.read(folder.report(request)), ranks[0].status
    traces, is_current = folder.captures / request.name, request.time_ns >= status.started_ns
    if report or traces.is_dir():
        state = "reported" if report else "stored"
    else:
        state = "pending" if is_current and ranks[0].state not in ENDED else "missed"
    changes = (rank.status.after_captures.get(str(request.number)) for rank in ranks)
    known = [change for change in changes if change is not None]
    return CaptureRow(
        *(request.number, request.reason, request.time_ns, request.first_step, request.steps),
        state=state,
        folder=str(traces),
        report=str(folder.report(request, ".txt")) if report else None,
        headline=report.headline if report else None,
        rank=report.rank if report else None,
        cause=report.cause if report else None,
        change_after=statistics.median(known) if known else None,
    )


def _notes(ranks: Sequence[Rank], rows: Sequence[RankRow], captures: Sequence[CaptureRow]) -> Notes:
    notes, statuses = Notes(), [rank.status for rank in ranks]
    first, present = statuses[0], {status.rank for status in statuses}
    if (absent := (first.world_size or 0) - len(present)) > 0:
        told = f"{{n}} of {first.world_size} ranks {{has|have}} not reported"
        here = listed(str(NumberSet.of(present)).split(","), 8)
        notes.warn(
            "ranks_missing", f"{told} (present: {here}); do all nodes share the folder?", absent
        )
    for status in statuses:
        for what, count in status.lost.items():
            notes.warn("lost", f"the monitor has lost {what.replace('_', ' ')}: {{n}}", count)
        if status.lacks_clocks:
            notes.inform("no_clocks", f"GPU clocks are unknown: {status.lacks_clocks}")
    throttled = defaultdict(list)
    for row in rows:
        if row.throttled:
            throttled[listed(row.throttled)].append(row.rank)
    for why, own in throttled.items():
        who = (
            f"rank {own[0]}'s GPU is" if len(own) == 1 else f"the GPUs of ranks {briefly(own)} are"
        )
        notes.warn("throttled", f"{who} throttled ({why})")
    for capture in captures:
        if (capture.change_after or 0) > _LASTING:
            notes.warn(
                "slower_after_capture",
                f"steps were {capture.change_after:.0%} slower after capture {capture.number} than "
                "before it; a profiler can do that until the job restarts",
            )
    serving = {status.host for status in statuses if status.is_serving}
    if idle := sorted({s.host for s in statuses if s.is_serving is False} - serving):
        notes.warn("port_taken", f"no rank on {listed(idle)} serves metrics: the port is taken")
    if first.cannot_capture:
        notes.inform("no_captures", f"nothing more can be captured: {first.cannot_capture}")
    if first.flops_per_step and first.flops_are_estimated:
        notes.inform(
            "flops_estimated", "FLOPs are estimated from the shapes in the healthy capture"
        )
    if first.flops_per_step and not first.peak_tflops and first.readings.keys() - {HOST}:
        notes.inform("no_peak", "the device's peak is unknown; give peak_tflops for utilisation")
    return notes
