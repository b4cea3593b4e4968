"""A monitored job's status, from the files that its ranks write: what `steplens watch` shows."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, median_low

import numpy as np

from steplens.core.errors import SteplensError
from steplens.core.monitoring import DEVICE, HOST, INPUT, OPTIMIZER, WAIT
from steplens.core.notes import Notes, format_list
from steplens.core.numbers import NumberSet, format_numbers
from steplens.core.recording import RecordOptions
from steplens.core.units import SECOND, plural
from steplens.fs.disk import write_errors, write_file
from steplens.fs.files import require_exists
from steplens.monitor._clock import phase_totals
from steplens.monitor._gpus import THROTTLES
from steplens.monitor._health import ENDED, RankHealth, check_ranks, find_incident
from steplens.monitor.folder import (
    COUNT_SPENT,
    REQUEST,
    CaptureReport,
    CaptureRequest,
    Incident,
    MonitorFolder,
    RankStatus,
    open_nonblocking,
)
from steplens.monitor.sensors import throttles_of
from steplens.readers.monitor_log import LogRecord, LogSession, parse_sessions
from steplens.record.folder import job_folders

WINDOW = 20
GC = "gc"
_BYTES_PER_STEP = 400
_MAX_TAIL_BYTES = 4 << 20
_MIN_COMPARED_STEPS = 4
_MIN_EXCESS_SHARE = 0.05
_HISTORY_STEPS = 600
_MAX_INCIDENTS = 20
_MIN_LASTING_OVERHEAD = 0.05
# No rank waits for another in these, unless its optimizer is sharded.
_OWN_TIME = (INPUT, OPTIMIZER)

Phases = Sequence[Mapping[str, int]]


@dataclass(frozen=True)
class RecentSteps:
    history: list[LogRecord]
    on_device: list[LogRecord]

    @classmethod
    def of(cls, folder: MonitorFolder, status: RankStatus, steps: int) -> "RecentSteps":
        """Reads a rank's last `steps` from its log, or from memory if that is unchanged."""
        path = folder.log(status.rank)
        try:
            now = path.stat()
        except OSError:
            return cls._read(folder, status, steps)
        version = (now.st_ino, now.st_size, now.st_mtime_ns, status.started_ns, steps)
        known = _LAST_READ.get(path)
        if not (known and known[0] == version and known[1].history):
            known = _LAST_READ[path] = version, cls._read(folder, status, steps)
        return known[1]

    @classmethod
    def _read(cls, folder: MonitorFolder, status: RankStatus, steps: int) -> "RecentSteps":
        size = 2 * steps * _BYTES_PER_STEP
        while True:
            newer, is_whole = _read_tail(folder.log(status.rank), size, status)
            if is_whole or len(newer.steps) >= steps or size >= _MAX_TAIL_BYTES:
                break
            size *= 4
        if is_whole and len(newer.steps) < steps:
            older, _ = _read_tail(folder.log(status.rank, older=True), size, status)
            # The older file ends with another job's steps, unless they lead up to these.
            if older.steps and (older.steps[-1].start_ns or 0) >= status.started_ns:
                newer.steps[:0] = older.steps
                newer.on_device[:0] = older.on_device
        return cls(newer.steps[-steps:], newer.on_device[-WINDOW:])

    @cached_property
    def steps(self) -> list[LogRecord]:
        """The last `WINDOW` steps that were not profiled."""
        return [line for line in self.history if line.capture is None][-WINDOW:]

    @cached_property
    def host_phases(self) -> Phases:
        return [phase_totals(line.phases) for line in self.steps]

    @cached_property
    def device_phases(self) -> Phases:
        profiled = {line.step for line in self.history if line.capture is not None}
        return [line.on_device for line in self.on_device if line.step not in profiled]

    @cached_property
    def lengths(self) -> list[int]:
        return [line.length_ns for line in self.steps]

    def per_second(self, what: str) -> float | None:
        counts = [getattr(line, what) for line in self.steps]
        if not (time_ns := sum(self.lengths)) or set(counts) == {None}:
            return None
        return float(sum(filter(None, counts)) * SECOND / time_ns)


_LAST_READ: dict[Path, tuple[object, RecentSteps]] = {}


def _read_tail(path: Path, size: int, status: RankStatus) -> tuple[LogSession, bool]:
    """Parses a log's last `size` bytes, and says whether they hold all of this process's lines."""
    text = b""
    start = 0
    with suppress(OSError), open_nonblocking(path) as file:
        start = file.seek(max(os.fstat(file.fileno()).st_size - size, 0))
        text = file.read(size)
    last = parse_sessions(text, Notes())[-1]
    is_own = not last.header or last.header.started_ns == status.started_ns
    return last if is_own else LogSession(None), not start or bool(last.header)


def median_phases(steps: Phases) -> dict[str, int]:
    """The median of each phase."""
    names = dict.fromkeys(name for own in steps for name in own)
    return {name: round(median([own.get(name, 0) for own in steps])) for name in names}


@dataclass(frozen=True)
class SlowRank:
    rank: int
    phase: str
    extra_ns: int


def find_slow_rank(recent: Mapping[int, RecentSteps]) -> SlowRank | None:
    """Finds the rank with a longer phase than the rest, since all ranks' steps are equally long.

    The others make up for it by waiting, each in the same phase, where they are the majority.
    """
    ranks = [rank for rank, own in recent.items() if len(own.steps) >= _MIN_COMPARED_STEPS]
    if len(ranks) < 2:
        return None
    on_device = all(len(recent[rank].device_phases) >= _MIN_COMPARED_STEPS for rank in ranks)
    steps = [recent[r].device_phases if on_device else recent[r].host_phases for r in ranks]
    threshold = _MIN_EXCESS_SHARE * np.median([sum(own.values()) for own in steps[0]])
    names = dict.fromkeys(name for each in steps for own in each for name in own)
    extras = {
        name: _excess_over_peers([[own.get(name, 0) for own in each] for each in steps])
        for name in names
    }
    waits = np.sum([extras.pop(name, [0.0] * len(ranks)) for name in (WAIT, DEVICE)], axis=0)
    suspects = [
        (extra, at, name)
        for name, own in extras.items()
        for at, extra in enumerate(own)
        # Two ranks have no majority: there, the other must be seen to wait.
        if extra > threshold and (len(ranks) > 2 or name in _OWN_TIME or waits[1 - at] > extra / 2)
    ]
    if not suspects:
        return None
    extra, at, name = max(suspects)
    gc_ns = _excess_over_peers([[line.gc_ns or 0 for line in recent[r].steps] for r in ranks])
    return SlowRank(ranks[at], GC if gc_ns[at] > extra / 2 else name, round(extra))


def _excess_over_peers(times: list[list[int]]) -> list[float]:
    """Each rank's median beyond the others', or 0 if their middle halves overlap."""
    quartiles = np.empty((3, len(times)))
    by_count = defaultdict(list)
    for at, own in enumerate(times):
        by_count[len(own)].append(at)
    for ranks in by_count.values():
        quartiles[:, ranks] = np.percentile([times[at] for at in ranks], (25, 50, 75), axis=1)
    low, middle, high = quartiles
    # For a rank in the upper half, this is the higher median of the others.
    peer = np.argsort(middle)[(len(times) - 1) // 2]
    extra: list[float] = np.where(low > high[peer], middle - middle[peer], 0).tolist()
    return extra


@dataclass(frozen=True)
class LiveRank:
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
class JobStatus:
    path: str
    state: str
    step: int
    step_ns: int | None
    usual_ns: int | None
    slowdown: float | None
    slow_rank: SlowRank | None
    trouble: Incident | None
    rows: list[LiveRank]
    captures: list[CaptureRow]
    incidents: list[Incident]
    history: list[tuple[int, int, bool]]
    """The lowest rank's steps: each one's number and time, and whether it was profiled."""
    notes: Notes

    @property
    def is_over(self) -> bool:
        return all(row.state in ENDED for row in self.rows)


def read_job(path: Path, shown_as: str | None = None) -> JobStatus:
    folder = MonitorFolder(path)
    now_ns = time.time_ns()
    ranks = _require_ranks(folder, now_ns)
    recent = {
        rank.status.rank: RecentSteps.of(folder, rank.status, 2 * WINDOW if at else _HISTORY_STEPS)
        for at, rank in enumerate(ranks)
    }
    rows = [_rank_row(rank, recent[rank.status.rank]) for rank in ranks]
    statuses = [rank.status for rank in ranks]
    trouble = find_incident(ranks, now_ns)
    if not trouble and (ending := Incident.read(folder.exit)):
        trouble = ending if ending.time_ns > max(each.started_ns for each in statuses) else None
    slowest = max(statuses, key=lambda status: (status.is_slow, status.slowdown or 0))
    if trouble or all(rank.state == "finished" for rank in ranks):
        state = trouble.kind if trouble else "finished"
    elif any(rank.state == "evaluating" for rank in ranks) and not slowest.is_slow:
        state = "evaluating"
    else:
        state = "slow" if slowest.is_slow else "healthy" if slowest.usual_ns else "starting"
    captures = [_capture_row(folder, request, ranks) for request in folder.requests()]
    incidents = filter(None, map(Incident.read, folder.live.glob("incident-*.json")))
    return JobStatus(
        path=shown_as or str(path),
        state=state,
        step=max(status.step for status in statuses),
        step_ns=_median(row.step_ns for row in rows),
        usual_ns=slowest.usual_ns,
        slowdown=slowest.slowdown,
        slow_rank=find_slow_rank(recent),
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
        if ranks := check_ranks(MonitorFolder(own), now_ns):
            is_running = any(rank.state not in (*ENDED, "silent") for rank in ranks)
            found.append((is_running, max(rank.status.started_ns for rank in ranks), own))
    return [(own, is_running) for is_running, _, own in sorted(found, reverse=True)]


def record_exit(path: Path, status: int) -> None:
    """Records the job's failing exit `status`, which the ranks themselves cannot always see."""
    folder = MonitorFolder(path)
    now_ns = time.time_ns()
    if statuses := [rank.status for rank in check_ranks(folder, now_ns)]:
        step = max(each.step for each in statuses)
        text = f"The job ended with status {status}, after {plural(step, 'step')}."
        incident = Incident("failed", [each.rank for each in statuses], step, now_ns, text)
        write_file(folder.exit, incident.encoded())


class CaptureUnderWayError(SteplensError):
    pass


def request_capture(path: Path, options: RecordOptions | None = None) -> CaptureRequest:
    """Asks for a capture: one of the monitor's own, or with `options` one that is not counted."""
    folder = MonitorFolder(path)
    now_ns = time.time_ns()
    ranks = _require_ranks(folder, now_ns)
    if halted := [rank for rank in ranks if rank.state not in ("running", "evaluating")]:
        raise SteplensError(
            f"{path}: rank {halted[0].status.rank} is {halted[0].state}; only steps can be captured"
        )
    statuses = [rank.status for rank in ranks]
    status = statuses[0]
    if status.cannot_capture and not (options and status.cannot_capture == COUNT_SPENT):
        raise SteplensError(f"{path}: nothing can be captured, since {status.cannot_capture}")
    for earlier in folder.requests():
        is_over = earlier.time_ns < status.started_ns or (folder.captures / earlier.name).exists()
        if not is_over and status.step <= earlier.first_step + earlier.steps:
            raise CaptureUnderWayError(
                f"{path}: capture {earlier.number} is under way; wait for it"
            )
    request = CaptureRequest.after(status, folder.next_number(), REQUEST, now_ns)
    if options:
        if not (chosen := [each.rank for each in statuses if options.wants(each.rank)]):
            known = format_numbers(each.rank for each in statuses)
            raise SteplensError(f"{path}: the job has no rank {options.rank}; it has {known}")
        flags = {name: getattr(options, name) for name in ("steps", "shapes", "stacks", "memory")}
        request = replace(request, ranks=options.rank, analyst=chosen[0], is_counted=False, **flags)
    with write_errors(path):
        if not request.create(folder.request(request.number)):
            raise CaptureUnderWayError(
                f"{path}: capture {request.number} is under way; wait for it"
            )
    return request


def _require_ranks(folder: MonitorFolder, now_ns: int) -> list[RankHealth]:
    require_exists(folder.path)
    if ranks := check_ranks(folder, now_ns):
        return ranks
    raise SteplensError(
        f"{folder.path}: no rank has reported here; pass the folder of a job under steplens "
        "monitor, once its first step has ended"
    )


def _median(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return median_low(known) if known else None


def _rank_row(rank: RankHealth, recent: RecentSteps) -> LiveRank:
    status = rank.status
    lengths = recent.lengths
    devices = [own for name, own in status.readings.items() if name != HOST]
    memory = [int(own["memory_bytes"]) for own in devices if "memory_bytes" in own]
    clocks = [own["clock_hertz"] / 1e6 for own in devices if "clock_hertz" in own]
    throttled = throttles_of(devices)
    resident = status.readings.get(HOST, {}).get("memory_bytes")
    tflops = None
    if status.flops_per_step and sum(lengths):
        tflops = status.flops_per_step * SECOND / fmean(lengths) / 1e12
    pauses = [line.gc_ns for line in recent.steps if line.gc_ns is not None]
    return LiveRank(
        *(status.rank, status.host, rank.state, status.step, status.time_ns, _median(lengths)),
        phases=median_phases(recent.host_phases),
        device_phases=median_phases(recent.device_phases) or None,
        gc_ns=round(fmean(pauses)) if pauses else None,
        samples_per_s=recent.per_second("samples"),
        tokens_per_s=recent.per_second("tokens"),
        tflops=tflops,
        flop_utilisation=tflops / status.peak_tflops if tflops and status.peak_tflops else None,
        host_memory_bytes=None if resident is None else int(resident),
        device_memory_bytes=max(memory, default=None),
        clock_mhz=min(clocks, default=None),
        throttled=throttled if any(own.keys() & THROTTLES for own in devices) else None,
        place=rank.place,
        stack=rank.stack,
    )


def _capture_row(
    folder: MonitorFolder, request: CaptureRequest, ranks: Sequence[RankHealth]
) -> CaptureRow:
    report = CaptureReport.read(folder.report(request))
    traces = folder.captures / request.name
    is_current = request.time_ns >= ranks[0].status.started_ns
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
        change_after=median(known) if known else None,
    )


def _notes(
    ranks: Sequence[RankHealth], rows: Sequence[LiveRank], captures: Sequence[CaptureRow]
) -> Notes:
    notes = Notes()
    statuses = [rank.status for rank in ranks]
    first = statuses[0]
    present = {status.rank for status in statuses}
    if (absent := (first.world_size or 0) - len(present)) > 0:
        here = format_list(str(NumberSet.of(present)).split(","), 8)
        text = f"{{n}} of {first.world_size} ranks {{has|have}} not reported (present: {here})"
        notes.warn("ranks_missing", f"{text}; do all nodes share the folder?", absent)
    for status in statuses:
        for what, count in status.lost.items():
            notes.warn("lost", f"the monitor has lost {what.replace('_', ' ')}: {{n}}", count)
        if status.lacks_clocks:
            notes.info("no_clocks", f"GPU clocks are unknown: {status.lacks_clocks}")
    throttled = defaultdict(list)
    for row in rows:
        if row.throttled:
            throttled[format_list(row.throttled)].append(row.rank)
    for why, own in throttled.items():
        listed = format_numbers(own)
        who = f"rank {listed}'s GPU is" if len(own) == 1 else f"the GPUs of ranks {listed} are"
        notes.warn("throttled", f"{who} throttled ({why})")
    for capture in captures:
        if (capture.change_after or 0) > _MIN_LASTING_OVERHEAD:
            notes.warn(
                "slower_after_capture",
                f"steps were {capture.change_after:.0%} slower after capture {capture.number} than "
                "before it; a profiler can do that until the job restarts",
            )
    serving = {status.host for status in statuses if status.is_serving}
    if idle := sorted({s.host for s in statuses if s.is_serving is False} - serving):
        hosts = format_list(idle)
        notes.warn("port_taken", f"no rank on {hosts} serves metrics: the port is taken")
    if first.cannot_capture:
        notes.info("no_captures", f"nothing more can be captured: {first.cannot_capture}")
    if first.flops_per_step and first.flops_are_estimated:
        notes.info("flops_estimated", "FLOPs are estimated from the shapes in the healthy capture")
    if first.flops_per_step and not first.peak_tflops and first.readings.keys() - {HOST}:
        notes.info("no_peak", "the device's peak is unknown; give peak_tflops for utilisation")
    return notes
