"""Runs the profiler over the steps that a request names. It writes only to local scratch."""

import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from steplens.core.recording import RecordOptions
from steplens.core.units import SECOND
from steplens.monitor.folder import CaptureRequest
from steplens.record.environment import describe_error, job_settings
from steplens.record.session import ProfileHooks, Profiler

_MIN_STEPS = 2
# A profiler holds its events in memory, and an evaluation can have millions.
_TIMEOUT_IN_STEPS = 5
_MIN_TIMEOUT_SECONDS = 2
_MAX_QUEUED_STEPS = 32
# Recording Python stacks can slow the host this many times.
_STACKS_SLACK = 4
OVERRAN = "a step ran far longer than the others, as one with an evaluation does"


@dataclass
class CaptureOutcome:
    request: CaptureRequest
    trace: Path | None = None
    suffix: str = ""
    facts: dict[str, object] = field(default_factory=dict)
    failure: str | None = None
    scratch: Path | None = None


class Capturer:
    """Runs captures in the loop. The writer thread sets `request` and empties `outcomes`."""

    def __init__(self) -> None:
        self.profiler: Profiler | None = None
        self.request: CaptureRequest | None = None
        self.outcomes = deque[CaptureOutcome]()
        self.refusal: str | None = None
        self.runs_ahead = False
        self._first_step = 0
        self._end: int | None = None
        self._scratch: Path | None = None
        self._lock = threading.RLock()

    @property
    def is_running(self) -> bool:
        return self._end is not None

    def drop(self, why: str) -> None:
        """Cancels the running or requested capture."""
        with self._lock:
            self.stop(why)
            if self.request:
                self._finish(CaptureOutcome(self.request, failure=why))

    def is_due(self, step: int) -> bool:
        warmup_steps = self.profiler.warmup_steps if self.profiler else 0
        return self.request is not None and step >= self.request.first_step - warmup_steps

    def advance(self, step: int) -> None:
        """Starts, steps or stops the profiler, at the start of each step that `is_due`."""
        with self._lock:
            if not (request := self.request):
                return
            try:
                self._advance(request, step)
            except Exception as error:
                self.stop(describe_error(error))
                if self.request is request:
                    self._finish(CaptureOutcome(request, failure=describe_error(error)))

    def _advance(self, request: CaptureRequest, step: int) -> None:
        if not (profiler := self.profiler) or self.refusal:
            self._finish(CaptureOutcome(request, failure=self.refusal or "it has no profiler"))
        elif not profiler.can_switch():
            return
        elif self._end is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="steplens-"))
            options = RecordOptions(
                "", shapes=request.shapes, stacks=request.stacks, memory=request.memory
            )
            profiler.start(options, step)
            self._first_step = step
            self._hooks = ProfileHooks(profiler, self.stop)
            # A rank that starts late still ends with the others, if that leaves enough steps.
            soonest = step + profiler.warmup_steps + min(request.steps, _MIN_STEPS)
            self._end = max(request.first_step + request.steps, soonest)
            if not profiler.warmup_steps:
                self._arm_timeout(request, step)
        elif step < self._end:
            profiler.next_step()
            self._arm_timeout(request, step)
        else:
            self.stop()

    def _arm_timeout(self, request: CaptureRequest, step: int) -> None:
        # A host that runs ahead may wait in one step for the work of all before it.
        queued = min(step - self._first_step, _MAX_QUEUED_STEPS) if self.runs_ahead else 0
        limit_ns = (_TIMEOUT_IN_STEPS + queued) * request.step_ns
        seconds = max(limit_ns / SECOND, _MIN_TIMEOUT_SECONDS)
        slack = _STACKS_SLACK if request.stacks else 1
        self._hooks.set_timeout(slack * seconds, partial(self.stop, OVERRAN))

    def stop(self, failure: str | None = None) -> None:
        """Stops the profiler and keeps its trace, or discards it if there is a `failure`."""
        with self._lock:
            if self._end is None:
                return
            assert self.request and self.profiler and self._scratch
            outcome = CaptureOutcome(self.request, failure=failure)
            started = time.perf_counter_ns()
            self._end = None
            self._hooks.close()
            try:
                if failure:
                    self.profiler.cancel()
                else:
                    outcome.trace = self.profiler.stop(self._scratch)
                    outcome.suffix = self.profiler.suffix
                    outcome.facts["settings"] = job_settings(self.profiler.settings())
                    outcome.facts["export_ns"] = time.perf_counter_ns() - started
            except Exception as error:
                outcome.failure = failure or describe_error(error)
            self._finish(outcome)

    def _finish(self, outcome: CaptureOutcome) -> None:
        outcome.scratch = self._scratch
        self.outcomes.append(outcome)
        self._scratch = self.request = None
