"""All of a rank's work in the shared folder, which may block or be full.

It writes the log and status, decides when to capture, follows other ranks' requests, and stores
and reports each capture.
"""

import os
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steplens.core import monitoring, recording
from steplens.core.errors import os_reason
from steplens.core.versions import python_command
from steplens.fs.disk import new_file
from steplens.monitor._aggregator import Aggregator
from steplens.monitor._capture import OVERRAN, CaptureOutcome
from steplens.monitor._health import check_rank, check_ranks, find_incident, is_same_job
from steplens.monitor._stacks import dump_on_signals, withdraw_stack_dump
from steplens.monitor.folder import (
    COUNT_SPENT,
    HEALTHY,
    SLOWDOWN,
    CaptureReport,
    CaptureRequest,
    Incident,
    MonitorFolder,
    RankStatus,
)
from steplens.record.environment import log, log_errors
from steplens.record.folder import FolderClaim, claim_folder, store_metadata, store_trace

# For this many polls, a request that cannot be read may still be being written.
_POLLS_FOR_A_REQUEST = 5
_MAX_RETRIES = 3
_ANALYST = "from steplens.monitor._report import main; main()"
_MAX_WAITING_LINES = 20_000
_MAX_INCIDENTS = 50
_ROUNDS_BETWEEN_PEER_CHECKS = 3
# By then every rank that waits for the hung one has said so.
_ROUNDS_OVERDUE = 2


class FolderWriter:
    """Writes a rank's log and status. `write` runs in a thread of its own, as it may block."""

    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator
        self._rank = aggregator.rank
        self._claim: FolderClaim | None = None
        self._folder = MonitorFolder(Path(aggregator.settings.output))
        self._lines = deque[str]()
        self._status: RankStatus | None = None
        self._scheduler: CaptureScheduler | None = None
        self._header = aggregator.header
        self._needs_header = True
        self._has_warned = False
        self._size = self._rounds = self._incidents = 0
        self._known_incident: tuple[str, int] | None = None

    def _claim_folder(self, status: RankStatus) -> None:
        wanted = self._folder.path
        self._claim = claim_folder(wanted, "monitor", self._rank, status.world_size)
        self._folder = MonitorFolder(self._claim.folder)
        if self._claim.is_first and self._claim.folder != wanted:
            log(f"another job is writing to {wanted}; this one is in {self._claim.folder}")

    def post(self, lines: list[str], status: RankStatus) -> None:
        """Queues lines and a status from any thread. Overflow on a blocked disk is dropped."""
        room = max(_MAX_WAITING_LINES - len(self._lines), 0)
        if len(lines) > room:
            self._aggregator.count_lost("log_lines", len(lines) - room)
        self._lines.extend(lines[:room])
        self._status = status

    def write(self) -> None:
        status = self._status
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        assert status
        try:
            if not self._claim:
                self._claim_folder(status)
            if not self._scheduler:
                self._folder.live.mkdir(parents=True, exist_ok=True)
                dump_on_signals(self._folder, self._rank)
                self._scheduler = CaptureScheduler(self._folder, self._aggregator, self._report)
            withdraw_stack_dump(self._folder, self._rank)
            while lines:
                del lines[: self._append(lines)]
            with new_file(self._folder.of_rank(self._rank, "status"), is_durable=False) as file:
                file.write(status.encoded())
            self._scheduler.act(status)
            self._rounds += 1
            if self._rounds % _ROUNDS_BETWEEN_PEER_CHECKS == 0 or status.state == "failed":
                self._check_next_rank(status)
        except OSError as error:
            self._aggregator.count_lost("log_lines", len(lines))
            self._aggregator.count_lost("writes")
            self._needs_header |= bool(lines)
            if isinstance(error, FileNotFoundError):
                with suppress(OSError):
                    self._folder.live.mkdir(parents=True, exist_ok=True)
            if not self._has_warned:
                self._has_warned = True
                log(f"cannot write to {self._folder.path}: {os_reason(error)}; the job carries on")

    def release(self) -> None:
        """Releases the claim on the folder."""
        if self._claim:
            self._claim.release()

    def _append(self, lines: list[str]) -> int:
        """Appends some lines and returns how many. The log rotates between two files."""
        path = self._folder.log(self._rank)
        half = self._aggregator.settings.log_mb * 1e6 / 2
        count = 0
        size = 0
        while count < len(lines) and (not count or size + len(lines[count]) < half / 2):
            size += len(lines[count]) + 1
            count += 1
        if self._needs_header:
            self._size = path.stat().st_size if path.exists() else 0
        header = f"\n{self._header}\n"
        if self._size and self._size + size + len(header) > half:
            path.replace(self._folder.log(self._rank, older=True))
            self._needs_header = True
            self._size = 0
        # The line before a header may have been cut short.
        opening = (header if self._size else header[1:]) if self._needs_header else ""
        data = (opening + "\n".join(lines[:count]) + "\n").encode()
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT if self._needs_header else 0)
        # It is closed each time, since a network file system shows data only after a close.
        with os.fdopen(os.open(path, flags, 0o666), "wb") as file:
            file.write(data)
        self._needs_header = False
        self._size += len(data)
        if self._header != (newest := self._aggregator.header) and newest in lines[:count]:
            self._header = newest
        return count

    def _check_next_rank(self, own: RankStatus) -> None:
        """Reports a stopped next rank. Checking only one keeps the cost flat as jobs grow."""
        other = self._folder.status((self._rank + 1) % (own.world_size or 1))
        if not (other and is_same_job(other, own)):
            return
        state = check_rank(self._folder, other, time.time_ns()).state
        is_long_overdue = other.overdue_ns > _ROUNDS_OVERDUE * other.interval_ns
        is_hung = state == "hung" and is_long_overdue and (self._rank == 0 or own.overdue_ns <= 0)
        if not (is_hung or state in ("dead", "stopped", "silent")):
            return
        if self._known_incident == (state, other.step):
            return
        now_ns = time.time_ns()
        if incident := find_incident(check_ranks(self._folder, now_ns), now_ns):
            self._known_incident = state, other.step
            self._report(incident)

    def _report(self, incident: Incident) -> None:
        if self._incidents < _MAX_INCIDENTS:
            self._incidents += 1
            if incident.create(self._folder.incident(incident)):
                log(incident.message)


class CaptureScheduler:
    """Any rank may request a capture. Requests are created exclusively, so the first wins."""

    def __init__(
        self, folder: MonitorFolder, aggregator: Aggregator, report: Callable[[Incident], None]
    ) -> None:
        self._report = report
        self._settings = aggregator.settings
        self._aggregator = aggregator
        self._capturer = aggregator.capturer
        self._folder = folder
        self._rank = aggregator.rank
        self._started_ns = 0
        self._ignored_until_ns = 0
        self._next = self._folder.next_number()
        self._unreadable_polls = self._spent = self._retries = 0
        self._healthy: CaptureRequest | None = None
        self._known_slowdown: float | None = None
        self._awaited: list[CaptureRequest] = []
        self._analysts: list[subprocess.Popen[bytes]] = []
        self._has_overflowed = False
        self._update_budget()

    def act(self, status: RankStatus) -> None:
        if self._started_ns not in (0, status.started_ns):
            # Steps mean something else now, so what was asked for or captured no longer fits.
            self._healthy = self._known_slowdown = None
            self._awaited = [each for each in self._awaited if each.reason != HEALTHY]
            self._ignored_until_ns = status.started_ns
        self._started_ns = status.started_ns
        while self._capturer.outcomes:
            # It stays in the queue meanwhile, so that an ending job waits for it.
            try:
                self._store(self._capturer.outcomes[0], status)
            finally:
                self._capturer.outcomes.popleft()
        if status.state == "running" and not self._capturer.request:
            self._poll_request()
            if not self._capturer.request and (reason := self._reason(status)):
                self._request_capture(reason, status)
        if self._awaited:
            self._read_reports()

    def _poll_request(self) -> None:
        if not (path := self._folder.request(self._next)).exists():
            return
        request = CaptureRequest.read(path)
        self._unreadable_polls += 1
        if request or self._unreadable_polls > _POLLS_FOR_A_REQUEST:
            self._next += 1
            self._unreadable_polls = 0
        if not request or request.time_ns < self._ignored_until_ns or not request.wants(self._rank):
            return
        if request.reason == SLOWDOWN:
            self._known_slowdown = request.slowdown
        refusal = self._aggregator.cannot_capture
        if refusal and (request.is_counted or refusal != COUNT_SPENT):
            self._capturer.outcomes.append(CaptureOutcome(request, failure=refusal))
            return
        self._capturer.request = request
        if request.reason == HEALTHY:
            self._healthy = request
        elif request.is_counted:
            self._spent += 1
            self._update_budget()

    def _reason(self, status: RankStatus) -> str | None:
        detector = self._aggregator.detector
        if detector.is_healthy:
            self._known_slowdown = None
            is_wanted = status.usual_ns and not self._healthy and self._rank == 0
            return HEALTHY if is_wanted else None
        is_new = (status.slowdown or 0) > (self._known_slowdown or 0) * detector.limit
        return SLOWDOWN if status.is_slow and is_new else None

    def _request_capture(self, reason: str, status: RankStatus) -> None:
        refusal = self._aggregator.cannot_capture
        request = CaptureRequest.after(status, self._next, reason, time.time_ns())
        is_made = not refusal and request.create(self._folder.request(self._next))
        if reason == SLOWDOWN and (is_made or refusal):
            self._known_slowdown = status.slowdown
            text = f"Steps take {status.slowdown:.2f}× their usual time"
            if is_made:
                log(f"{text}; capturing from step {request.first_step}")
            elif self._rank == 0:
                text += f". Nothing is captured, since {refusal}."
                self._report(Incident("slow", [self._rank], status.step, request.time_ns, text))
        self._poll_request()

    def _store(self, outcome: CaptureOutcome, status: RankStatus) -> None:
        request = outcome.request
        folder = self._folder.captures / request.name
        path = folder / f"rank{self._rank}{outcome.suffix}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if outcome.trace and not outcome.failure:
                facts = {"rank": self._rank, "world_size": status.world_size, **outcome.facts}
                store_metadata(folder, facts)
                # Until it is known to fit, no reader must see it.
                store_trace(outcome.trace, hidden := path.with_name(f".{path.name}"))
                if hidden.stat().st_size > self._free_bytes:
                    hidden.unlink()
                    self._has_overflowed = True
                    outcome.failure = "it is larger than capture_mb allows"
                else:
                    hidden.rename(path)
        except OSError as error:
            outcome.failure = f"it could not be stored ({error.strerror})"
        finally:
            if outcome.scratch:
                shutil.rmtree(outcome.scratch, ignore_errors=True)
        self._update_budget()
        if outcome.failure:
            self._aggregator.count_lost("captures")
            if outcome.failure == OVERRAN and self._retries < _MAX_RETRIES:
                self._retries += 1
                self._known_slowdown = None
                self._healthy = None if request.reason == HEALTHY else self._healthy
            with suppress(OSError):
                self._folder.skip_mark(request, self._rank).write_text(outcome.failure, "utf-8")
        else:
            captures = self._aggregator.metrics.captures
            captures.get_cell(str(self._rank), request.reason).increase_by(1)
        if request.analyst == self._rank:
            with log_errors(f"start {self._settings.python} to analyse capture {request.number}"):
                self._analyse(request, status)
        is_current = request.time_ns >= self._ignored_until_ns
        if is_current and (request.analyst == self._rank or request.reason == HEALTHY):
            self._awaited.append(request)

    def _update_budget(self) -> None:
        """Works out what is left of the budgets. Earlier jobs' captures count, and are kept."""
        sizes = []
        with suppress(OSError):
            own = self._folder.captures.glob(f"*/rank{self._rank}.*")
            sizes = [path.stat().st_size for path in own]
        self._free_bytes = self._settings.capture_mb * 1e6 - sum(sizes)
        if self._has_overflowed or max(sizes, default=1) > self._free_bytes:
            self._aggregator.budget_refusal = "the disk budget for captures is spent"
        elif self._spent >= self._settings.captures:
            self._aggregator.budget_refusal = COUNT_SPENT

    def _analyse(self, request: CaptureRequest, status: RankStatus) -> None:
        """Starts the analysis in its own process, which may outlive the job."""
        healthy = self._healthy.number if self._healthy else 0
        arguments = (self._folder.path, request.number, healthy, status.world_size or 1)
        ours = (monitoring.VARIABLE, recording.VARIABLE)
        self._analysts = [each for each in self._analysts if each.poll() is None]
        analyst = subprocess.Popen(
            # A module in the job's working folder must not stand in for one that it needs.
            [*python_command(self._settings.python, _ANALYST), *map(str, arguments)],
            env={name: value for name, value in os.environ.items() if name not in ours},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._analysts.append(analyst)

    def _read_reports(self) -> None:
        for request in self._awaited.copy():
            if not (report := CaptureReport.read(self._folder.report(request))):
                continue
            self._awaited.remove(request)
            if request.reason == HEALTHY:
                self._aggregator.estimated_flops = report.flops_per_step.get(str(self._rank))
            else:
                log(f"{report.headline} See {self._folder.report(request, '.txt')}")
