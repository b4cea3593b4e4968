"""Decides when to capture, hears what others decided, and stores and reports the result."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from steplens.core import monitoring, recording
from steplens.core.monitoring import Settings
from steplens.monitor._capture import OVERRAN, Capturer, Taken
from steplens.monitor._digest import Digest
from steplens.monitor._folder import HEALTHY, SLOWDOWN, Folder, Incident, Report, Request, Status
from steplens.record.folder import store_facts, store_trace
from steplens.record.messages import say

# For this many polls, a request that cannot be read may still be being written.
_POLLS_FOR_A_REQUEST = 5
_MAX_RETRIES = 3
# Without -P, a module in the job's working folder could stand in for one that the analysis needs.
_ANALYST = ("-P", "-m", "steplens.monitor._report")
SKIPPED = "skipped"


class Triggers:
    """Any rank may ask. Requests are numbered and made exclusively, so the first one holds."""

    def __init__(
        self,
        settings: Settings,
        folder: Folder,
        digest: Digest,
        capturer: Capturer,
        report: Callable[[Incident], None],
    ) -> None:
        self._report = report
        self._settings, self._digest, self._capturer = settings, digest, capturer
        self._folder, self._rank = folder, digest.rank
        self._started_ns = 0
        self._ignored_until_ns = 0
        self._next = self._folder.next_number()
        self._unreadable_polls = self._spent = self._retries = 0
        self._healthy: Request | None = None
        self._known_slowdown: float | None = None
        self._awaited: list[Request] = []
        self._analysts: list[subprocess.Popen[bytes]] = []
        self._has_overflowed = False
        self._measure_room()

    def act(self, status: Status) -> None:
        if self._started_ns not in (0, status.started_ns):
            # Steps mean something else now, so what was asked for or captured no longer fits.
            self._healthy = self._known_slowdown = None
            self._awaited = [each for each in self._awaited if each.reason != HEALTHY]
            self._ignored_until_ns = status.started_ns
        self._started_ns = status.started_ns
        while self._capturer.taken:
            # It stays in the queue meanwhile, so that an ending job waits for it.
            try:
                self._store(self._capturer.taken[0], status)
            finally:
                self._capturer.taken.popleft()
        if status.state == "running" and not self._capturer.wanted:
            self._hear()
            if not self._capturer.wanted and (reason := self._reason(status)):
                self._ask(reason, status)
        if self._awaited:
            self._read_reports()

    def _hear(self) -> None:
        if not (path := self._folder.request(self._next)).exists():
            return
        request = Request.read(path)
        self._unreadable_polls += 1
        if request or self._unreadable_polls > _POLLS_FOR_A_REQUEST:
            self._next, self._unreadable_polls = self._next + 1, 0
        if not request or request.time_ns < self._ignored_until_ns:
            return
        if request.reason == SLOWDOWN:
            self._known_slowdown = request.slowdown
        if self._digest.cannot_capture:
            self._capturer.taken.append(Taken(request, failure=self._digest.cannot_capture))
            return
        self._capturer.wanted = request
        if request.reason == HEALTHY:
            self._healthy = request
        else:
            self._spent += 1
            self._measure_room()

    def _reason(self, status: Status) -> str | None:
        detector = self._digest.detector
        if detector.is_well:
            self._known_slowdown = None
            is_wanted = status.usual_ns and not self._healthy and self._rank == 0
            return HEALTHY if is_wanted else None
        is_news = (status.slowdown or 0) > (self._known_slowdown or 0) * detector.limit
        return SLOWDOWN if status.is_slow and is_news else None

    def _ask(self, reason: str, status: Status) -> None:
        refusal = self._digest.cannot_capture
        request = Request.after(status, self._next, reason, time.time_ns())
        is_made = not refusal and request.create(self._folder.request(self._next))
        if reason == SLOWDOWN and (is_made or refusal):
            self._known_slowdown = status.slowdown
            told = f"Steps take {status.slowdown:.2f}× their usual time"
            if is_made:
                say(f"{told}; capturing from step {request.first_step}")
            elif self._rank == 0:
                told += f". Nothing is captured, since {refusal}."
                self._report(Incident("slow", [self._rank], status.step, request.time_ns, told))
        self._hear()

    def _store(self, taken: Taken, status: Status) -> None:
        request, folder = taken.request, self._folder.captures / taken.request.name
        path = folder / f"rank{self._rank}{taken.suffix}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if taken.trace and not taken.failure:
                facts = {"rank": self._rank, "world_size": status.world_size, **taken.facts}
                store_facts(folder, facts)
                # Until it is known to fit, no reader must see it.
                store_trace(taken.trace, hidden := path.with_name(f".{path.name}"))
                if hidden.stat().st_size > self._room:
                    hidden.unlink()
                    self._has_overflowed = True
                    taken.failure = "it is larger than capture_mb allows"
                else:
                    hidden.rename(path)
        except OSError as error:
            taken.failure = f"it could not be stored ({error.strerror})"
        finally:
            taken.discard()
        self._measure_room()
        if taken.failure:
            self._digest.lose("captures")
            if taken.failure == OVERRAN and self._retries < _MAX_RETRIES:
                self._retries += 1
                self._known_slowdown = None
                self._healthy = None if request.reason == HEALTHY else self._healthy
            with suppress(OSError):
                (folder / f".rank{self._rank}.{SKIPPED}").write_text(taken.failure, "utf-8")
        else:
            self._digest.exported.captures.get_cell(str(self._rank), request.reason).increase_by(1)
        if request.analyst == self._rank:
            self._analyse(request, status)
        is_current = request.time_ns >= self._ignored_until_ns
        if is_current and (request.analyst == self._rank or request.reason == HEALTHY):
            self._awaited.append(request)

    def _measure_room(self) -> None:
        """Earlier jobs' captures count too. None is ever deleted."""
        sizes = []
        with suppress(OSError):
            own = self._folder.captures.glob(f"*/rank{self._rank}.*")
            sizes = [path.stat().st_size for path in own]
        self._room = self._settings.capture_mb * 1e6 - sum(sizes)
        if not self._settings.captures:
            self._digest.budget_refusal = "captures are switched off"
        elif self._spent >= self._settings.captures:
            self._digest.budget_refusal = "the budget of captures is spent"
        elif self._has_overflowed or max(sizes, default=1) > self._room:
            self._digest.budget_refusal = "the disk budget for captures is spent"

    def _analyse(self, request: Request, status: Status) -> None:
        """In a process of its own, which outlives the job if need be."""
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
            if not (report := Report.read(self._folder.report(request))):
                continue
            self._awaited.remove(request)
            if request.reason == HEALTHY:
                self._digest.estimated_flops = report.flops_per_step.get(str(self._rank))
            else:
                say(f"{report.headline} See {self._folder.report(request, '.txt')}")
