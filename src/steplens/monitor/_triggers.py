"""Decides when to capture, follows other ranks' requests, and stores and reports the result."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from steplens.core import monitoring, recording
from steplens.core.monitoring import MonitorSettings
from steplens.monitor._aggregator import Aggregator
from steplens.monitor._capture import OVERRAN, CaptureOutcome, Capturer
from steplens.monitor.folder import (
    HEALTHY,
    SLOWDOWN,
    CaptureReport,
    CaptureRequest,
    Incident,
    MonitorFolder,
    RankStatus,
)
from steplens.record.folder import store_metadata, store_trace
from steplens.record.messages import log

# For this many polls, a request that cannot be read may still be being written.
_POLLS_FOR_A_REQUEST = 5
_MAX_RETRIES = 3
# Without -P, a module in the job's working folder could stand in for one that the analysis needs.
_ANALYST = ("-P", "-m", "steplens.monitor._report")
SKIPPED = "skipped"


class CaptureScheduler:
    """Any rank may request a capture. Requests are created exclusively, so the first wins."""

    def __init__(
        self,
        settings: MonitorSettings,
        folder: MonitorFolder,
        aggregator: Aggregator,
        capturer: Capturer,
        report: Callable[[Incident], None],
    ) -> None:
        self._report = report
        self._settings = settings
        self._aggregator = aggregator
        self._capturer = capturer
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
            self._next = self._next + 1
            self._unreadable_polls = 0
        if not request or request.time_ns < self._ignored_until_ns:
            return
        if request.reason == SLOWDOWN:
            self._known_slowdown = request.slowdown
        if self._aggregator.cannot_capture:
            self._capturer.outcomes.append(
                CaptureOutcome(request, failure=self._aggregator.cannot_capture)
            )
            return
        self._capturer.request = request
        if request.reason == HEALTHY:
            self._healthy = request
        else:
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

    def _store(self, taken: CaptureOutcome, status: RankStatus) -> None:
        request = taken.request
        folder = self._folder.captures / taken.request.name
        path = folder / f"rank{self._rank}{taken.suffix}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if taken.trace and not taken.failure:
                facts = {"rank": self._rank, "world_size": status.world_size, **taken.facts}
                store_metadata(folder, facts)
                # Until it is known to fit, no reader must see it.
                store_trace(taken.trace, hidden := path.with_name(f".{path.name}"))
                if hidden.stat().st_size > self._free_bytes:
                    hidden.unlink()
                    self._has_overflowed = True
                    taken.failure = "it is larger than capture_mb allows"
                else:
                    hidden.rename(path)
        except OSError as error:
            taken.failure = f"it could not be stored ({error.strerror})"
        finally:
            taken.discard()
        self._update_budget()
        if taken.failure:
            self._aggregator.count_lost("captures")
            if taken.failure == OVERRAN and self._retries < _MAX_RETRIES:
                self._retries += 1
                self._known_slowdown = None
                self._healthy = None if request.reason == HEALTHY else self._healthy
            with suppress(OSError):
                (folder / f".rank{self._rank}.{SKIPPED}").write_text(taken.failure, "utf-8")
        else:
            self._aggregator.metrics.captures.get_cell(str(self._rank), request.reason).increase_by(
                1
            )
        if request.analyst == self._rank:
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
        if not self._settings.captures:
            self._aggregator.budget_refusal = "captures are switched off"
        elif self._spent >= self._settings.captures:
            self._aggregator.budget_refusal = "the budget of captures is spent"
        elif self._has_overflowed or max(sizes, default=1) > self._free_bytes:
            self._aggregator.budget_refusal = "the disk budget for captures is spent"

    def _analyse(self, request: CaptureRequest, status: RankStatus) -> None:
        """Starts the analysis in its own process, which may outlive the job."""
        healthy = self._healthy.number if self._healthy else 0
        arguments = (self._folder.path, request.number, healthy, status.world_size or 1)
        ours = (monitoring.VARIABLE, recording.VARIABLE)
        self._analysts = [each for each in self._analysts if each.poll() is None]
        self._analysts.append(
            subprocess.Popen(
                [self._settings.python, *_ANALYST, *map(str, arguments)],
                env={name: value for name, value in os.environ.items() if name not in ours},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )

    def _read_reports(self) -> None:
        for request in self._awaited.copy():
            if not (report := CaptureReport.read(self._folder.report(request))):
                continue
            self._awaited.remove(request)
            if request.reason == HEALTHY:
                self._aggregator.estimated_flops = report.flops_per_step.get(str(self._rank))
            else:
                log(f"{report.headline} See {self._folder.report(request, '.txt')}")
