"""Runs the profiler over the steps that a request names. It writes only to local scratch."""

import shutil
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from steplens.core.recording import Options
from steplens.core.units import SECOND
from steplens.monitor._folder import Request
from steplens.record.facts import settings
from steplens.record.messages import one_line
from steplens.record.session import CollectionMarks, Profiler

_MIN_STEPS = 2
# A profiler holds its events in memory, and an evaluation can have millions.
_LONGEST_IN_STEPS, _SHORTEST_PATIENCE_SECONDS = 5, 2
_MAX_QUEUED_STEPS = 32
OVERRAN = "a step ran far longer than the others, as one with an evaluation does"


@dataclass
class Taken:
    request: Request
    trace: Path | None = None
    suffix: str = ""
    facts: dict[str, object] = field(default_factory=dict)
    failure: str | None = None
    scratch: Path | None = None

    def discard(self) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


class Capturer:
    """Another thread sets `wanted` and empties `taken`. The loop does the rest."""

    def __init__(self) -> None:
        self.profiler: Profiler | None = None
        self.wanted: Request | None = None
        self.taken = deque[Taken]()
        self.refusal: str | None = None
        self.runs_ahead = False
        self._first_step = 0
        self._end: int | None = None
        self._scratch: Path | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    @property
    def is_running(self) -> bool:
        return self._end is not None

    def drop(self, why: str) -> None:
        """Gives up the capture that runs or is coming."""
        with self._lock:
            self.stop(why)
            if self.wanted:
                self._end_with(Taken(self.wanted, failure=why))

    def is_due(self, step: int) -> bool:
        lead_in = self.profiler.lead_in if self.profiler else 0
        return self.wanted is not None and step >= self.wanted.first_step - lead_in

    def advance(self, step: int) -> None:
        """At the start of each step that `is_due`."""
        with self._lock:
            if not (request := self.wanted):
                return
            try:
                self._advance(request, step)
            except Exception as error:
                self.stop(one_line(error))
                if self.wanted is request:
                    self._end_with(Taken(request, failure=one_line(error)))

    def _advance(self, request: Request, step: int) -> None:
        if not (profiler := self.profiler) or self.refusal:
            self._end_with(Taken(request, failure=self.refusal or "it has no profiler"))
        elif self._end is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="steplens-"))
            profiler.start(Options(""), step)
            self._first_step = step
            self._marks = CollectionMarks(profiler)
            # One that hears late still ends with the others, if that leaves enough.
            soonest = step + profiler.lead_in + _MIN_STEPS
            self._end = max(request.first_step + request.steps, soonest)
            if not profiler.lead_in:
                self._limit_step(request, profiler, step)
        elif step < self._end:
            profiler.next_step()
            self._limit_step(request, profiler, step)
        else:
            self.stop()

    def _limit_step(self, request: Request, profiler: Profiler, step: int) -> None:
        def give_up() -> None:
            with self._lock:
                if self._timer is timer:
                    self.stop(OVERRAN)

        if self._timer:
            self._timer.cancel()
        # A host that runs ahead may wait in one step for the work of all before it.
        queued = min(step - self._first_step, _MAX_QUEUED_STEPS) if self.runs_ahead else 0
        limit_ns = (_LONGEST_IN_STEPS + queued) * request.step_ns
        seconds = max(limit_ns / SECOND, _SHORTEST_PATIENCE_SECONDS)
        self._timer = timer = threading.Timer(seconds, profiler.interrupt, [give_up])
        timer.daemon = True
        timer.start()

    def stop(self, failure: str | None = None) -> None:
        """Keeps what there is, unless there is a `failure`."""
        with self._lock:
            if self._end is None:
                return
            assert self.wanted and self.profiler and self._scratch
            taken, started = Taken(self.wanted, failure=failure), time.perf_counter_ns()
            self._end = None
            self._marks.close()
            try:
                if failure:
                    self.profiler.cancel()
                else:
                    taken.trace = self.profiler.stop(self._scratch)
                    taken.suffix = self.profiler.suffix
                    taken.facts["settings"] = settings(self.profiler.settings())
                    taken.facts["export_ns"] = time.perf_counter_ns() - started
            except Exception as error:
                taken.failure = failure or one_line(error)
            self._end_with(taken)

    def _end_with(self, taken: Taken) -> None:
        if self._timer:
            self._timer.cancel()
        taken.scratch = self._scratch
        self.taken.append(taken)
        self._timer = self._scratch = self.wanted = None
