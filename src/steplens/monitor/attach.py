"""`steplens record --now`: has a monitored job record its next steps, and waits for the traces."""

import time
from contextlib import suppress
from pathlib import Path

from steplens.core.errors import SteplensError
from steplens.core.monitoring import DEFAULT_FOLDER
from steplens.core.notes import format_list
from steplens.core.numbers import format_numbers
from steplens.core.recording import RecordOptions
from steplens.core.units import plural
from steplens.monitor._health import ENDED, check_ranks
from steplens.monitor.folder import CaptureRequest, MonitorFolder
from steplens.monitor.job import (
    CaptureUnderWayError,
    jobs_beside,
    request_capture,
)
from steplens.record.environment import log
from steplens.views.text import printable

_POLL_SECONDS = 0.25
# The first steps are slow, so a start that is timed by them comes too soon for some ranks.
_MIN_STEPS_FOR_PACE = 5
# A rank that holds the GIL to export its trace looks silent or hung for that long.
_HALT_TIMEOUT_SECONDS = 120
_END_TIMEOUT_SECONDS = 3
# Once one rank has stored its trace, the others have this long to follow.
_RANK_TIMEOUT_SECONDS = 300


def record_now(path: Path | None, options: RecordOptions) -> Path:
    """Returns the folder of the traces. Without `path`, the job is the one that runs here."""
    folder = MonitorFolder(path or _running_job())
    request = _request(folder, options)
    traces = folder.captures / request.name
    last = request.first_step + request.steps - 1
    log(printable(f"recording steps {request.first_step} to {last} in {traces}"))
    awaited = _wait_for_traces(folder, request)
    reasons = set(folder.skip_reasons(request))
    if awaited:
        reasons.add(f"rank {format_numbers(awaited)} ended or stopped first")
    if not (traced := folder.traced_ranks(request)):
        raise SteplensError(f"nothing was recorded: {format_list(sorted(reasons), 2)}")
    if reasons:
        log(printable(f"only {plural(len(traced), 'rank')}: {format_list(sorted(reasons), 2)}"))
    return traces


def _running_job() -> Path:
    running = [path for path, is_running in jobs_beside(Path(DEFAULT_FOLDER)) if is_running]
    if len(running) > 1:
        raise SteplensError(f"several jobs run here; name one of {format_list(map(str, running))}")
    if not running:
        raise SteplensError(
            f"no job is running in ./{DEFAULT_FOLDER}; --now needs one that was started with "
            "steplens monitor, and its folder"
        )
    return running[0]


def _request(folder: MonitorFolder, options: RecordOptions) -> CaptureRequest:
    """Requests the capture, once the job's pace is known and any earlier capture is over."""
    while _is_starting(folder):
        time.sleep(_POLL_SECONDS)
    with suppress(CaptureUnderWayError):
        return request_capture(folder.path, options)
    log("waiting for an earlier capture to end")
    while True:
        time.sleep(_POLL_SECONDS)
        with suppress(CaptureUnderWayError):
            return request_capture(folder.path, options)


def _is_starting(folder: MonitorFolder) -> bool:
    ranks = check_ranks(folder, time.time_ns()) if folder.live.is_dir() else []
    is_running = all(rank.state == "running" for rank in ranks)
    return is_running and any(rank.status.step < _MIN_STEPS_FOR_PACE for rank in ranks)


def _wait_for_traces(folder: MonitorFolder, request: CaptureRequest) -> set[int]:
    """Waits while the job runs towards the capture. Returns the ranks that have not answered."""
    statuses = [rank.status for rank in check_ranks(folder, time.time_ns())]
    first = statuses[0]
    world_size = statuses[-1].rank + 1
    # A rank that does not write to this folder has not seen the request.
    present = {status.rank for status in statuses}
    awaited = folder.awaited_ranks(request, world_size) & present
    deadline = halt_deadline = float("inf")
    while awaited and time.monotonic() < min(deadline, halt_deadline):
        time.sleep(_POLL_SECONDS)
        states = {rank.state for rank in check_ranks(folder, time.time_ns())}
        latest = folder.status(first.rank)
        is_restarted = bool(latest and latest.started_ns != first.started_ns)
        if is_restarted or states <= set(ENDED):
            # A rank writes its last status just before its last trace.
            halt_deadline = min(halt_deadline, time.monotonic() + _END_TIMEOUT_SECONDS)
        elif states - {"running", "evaluating"}:
            halt_deadline = min(halt_deadline, time.monotonic() + _HALT_TIMEOUT_SECONDS)
        else:
            halt_deadline = float("inf")
        if (left := folder.awaited_ranks(request, world_size) & present) != awaited:
            awaited = left
            deadline = time.monotonic() + _RANK_TIMEOUT_SECONDS
    return awaited
