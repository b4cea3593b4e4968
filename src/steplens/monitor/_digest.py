"""Turns the loop's notes into metrics, log lines and a status. It never touches the disk."""

import json
import os
import socket
import time
from collections import Counter, deque
from functools import cache
from typing import Any

from steplens.core.monitoring import LOG_KEY, VERSION, Settings
from steplens.core.processes import Process
from steplens.core.units import SECOND
from steplens.monitor._capture import Capturer
from steplens.monitor._clock import Clock, Marks, lengths, totals
from steplens.monitor._cuda import OnDevice
from steplens.monitor._evaluation import Pauses, without_start
from steplens.monitor._exported import Exported
from steplens.monitor._folder import Status
from steplens.monitor._sensors import Readings, Sensors
from steplens.monitor._slowdown import Aftermath, Detector
from steplens.monitor._stacks import collective_counts, is_in_sync, stack_of

# A hang is also at least this many usual steps.
_HANG_STEPS = 5
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_quoted = cache(_to_json)


class Restart:
    """The steps that follow are not comparable with those before."""


class Digest:
    def __init__(
        self,
        settings: Settings,
        place: tuple[int, int | None],
        clock: Clock,
        capturer: Capturer,
        sensors: Sensors,
    ) -> None:
        self._settings, self._clock, self._capturer = settings, clock, capturer
        self.sensors = sensors
        self.rank = place[0]
        self.inbox = deque[tuple[Any, ...] | Readings | Restart | None]()
        """A plain tuple has the arguments of `_of_step`."""
        self.exported = Exported(self.rank)
        self._lost = Counter[str]()
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()
        self._step = clock.step
        self._step_started_ns = time.perf_counter_ns()
        self._digested = self._busy_ns = 0
        self._readings: Readings = {}
        self.budget_refusal: str | None = None
        self.peak_tflops = settings.peak_tflops
        self.is_serving: bool | None = None
        process = Process.of(os.getpid())
        self._who: dict[str, Any] = {"rank": self.rank, "world_size": place[1]}
        self._who |= {"host": socket.gethostname()}
        self._identity = dict(self._who)
        self._start_afresh()
        self._who |= {"machine": process.machine, "pid": process.pid}
        self._who |= {"process_started": process.started, "capture_steps": settings.capture_steps}
        self._who["interval_ns"] = round(settings.interval_seconds * SECOND)
        self.exported.running.set(True)

    def _start_afresh(self) -> None:
        self.detector = Detector(self._settings.slowdown, self._settings.patience_seconds * SECOND)
        self.pauses = Pauses()
        self.estimated_flops: float | None = None
        self._aftermath = Aftermath()
        self._latest_ns: int | None = None
        self._who["started_ns"] = started_ns = time.time_ns()
        self.header = _to_json({LOG_KEY: VERSION, **self._identity, "started_ns": started_ns})

    @property
    def cannot_capture(self) -> str | None:
        return self._capturer.refusal or self.budget_refusal

    def lose(self, what: str, count: int = 1) -> None:
        self._lost[what] += count
        self.exported.lost.get_cell(self.exported.rank, what).increase_by(count)

    def lines(self) -> list[str]:
        """For what has come in since the last call."""
        lines, first_step, busy_ns = [], self._digested, self._busy_ns
        self._step = self._clock.step
        for _ in range(len(self.inbox)):
            item = self.inbox.popleft()
            if type(item) is tuple:
                lines.append(self._of_step(*item))
            elif isinstance(item, OnDevice):
                for name, ns in item.phases.items():
                    self.exported.phase_time(name, "device").add(ns / SECOND)
                lines.append(_to_json({"step": item.step, "on_device": item.phases}))
            elif isinstance(item, Restart):
                self._start_afresh()
                first_step = self._digested
                busy_ns = self._busy_ns
                lines.append(self.header)
            elif isinstance(item, dict):
                self._readings = item
                self.exported.set_readings(item)
                lines.append(_to_json({"start_ns": time.time_ns(), "readings": item}))
        if steps := self._digested - first_step:
            self._latest_ns = (self._busy_ns - busy_ns) // steps
            self._export_pace()
        return lines

    def _of_step(
        self,
        number: int,
        capture: int | None,
        samples: int | None,
        tokens: int | None,
        signs: int,
        marks: Marks,
        gc_ns: int,
        pauses: list[tuple[int, int]],
    ) -> str:
        """The line is put together by hand, since the encoder would be most of a step's cost."""
        if pause_ns := self.pauses.pause_in(marks[-1] - marks[0], signs):
            marks = without_start(marks, pause_ns)
            pauses = [(at, ns) for at, ns in pauses if at >= marks[0]]
            gc_ns = sum(ns for _, ns in pauses)
        start, length = marks[0], marks[-1] - marks[0]
        phases, exported = lengths(marks), self.exported
        self._step_started_ns = start + length
        self._digested += 1
        self._busy_ns += length
        for name, ns in totals(phases).items():
            exported.phase_time(name, "host").add(ns / SECOND)
        exported.step_time.add(length / SECOND)
        exported.gc_time.add(gc_ns / SECOND)
        listed = ",".join([f"[{_quoted(name)},{ns}]" for name, ns in phases])
        line = f'"step":{number},"start_ns":{start + self._epoch_ns},"phases":[{listed}]'
        line += f',"gc_ns":{gc_ns}'
        if pauses:
            line += f',"gc":{_to_json([(at - start, ns) for at, ns in pauses])}'
        if pause_ns:
            line += f',"pause_ns":{pause_ns}'
        if capture is not None:
            self._aftermath.add_profiled(capture, self.detector)
            line += f',"capture":{capture}'
        elif not pause_ns:
            self.detector.add(length)
            self._aftermath.add(length)
        if samples is not None:
            exported.samples.get_cell(exported.rank).increase_by(samples)
            line += f',"samples":{samples}'
        if tokens is not None:
            exported.tokens.get_cell(exported.rank).increase_by(tokens)
            line += f',"tokens":{tokens}'
        return f"{{{line}}}"

    @property
    def _flops(self) -> float | None:
        return self._settings.flops_per_step or self.estimated_flops

    def _export_pace(self) -> None:
        exported = self.exported
        ended_ns = self._step_started_ns + self._epoch_ns
        exported.set("last_step_timestamp_seconds", ended_ns / SECOND)
        exported.set("slowdown_ratio", self.detector.ratio)
        exported.slow.set(self.detector.is_slow)
        if self._flops and self._latest_ns:
            exported.set("flops_per_second", rate := self._flops * SECOND / self._latest_ns)
            exported.set(
                "flop_utilisation_ratio", self.peak_tflops and rate / self.peak_tflops / 1e12
            )

    def waited_ns(self) -> int:
        """Since a step last ended, on the host or on the device."""
        return time.perf_counter_ns() - max(self._step_started_ns, self._clock.marks[0])

    def status(self) -> Status:
        detector = self.detector
        clock = self._clock
        waited_ns = self.waited_ns()
        wall_ns = time.time_ns()
        idle_ns = time.perf_counter_ns() - clock.progress_ns
        hang_ns = max(self._settings.hang_seconds * SECOND, _HANG_STEPS * (detector.usual_ns or 0))
        if self._capturer.runs_ahead and (request := self._capturer.wanted):
            # A capture has no fences, so its steps seem to end all at once.
            hang_ns += request.steps * request.step_ns
        hang_ns += max(waited_ns - idle_ns, 0)
        is_overdue = waited_ns > hang_ns
        is_evaluating = not is_overdue and self.pauses.is_evaluation(waited_ns, clock.signs)
        self.exported.evaluating.set(is_evaluating)
        quickest_ns = min(filter(None, (detector.quickest_ns, self._latest_ns)), default=None)
        return Status(
            **self._who,
            thread=self._clock.thread,
            time_ns=wall_ns,
            step=self._step,
            step_started_ns=wall_ns - waited_ns,
            hang_ns=round(hang_ns),
            phase=self._clock.marks[1::2][-1],
            stack=stack_of(clock.thread) if is_overdue else [],
            is_in_sync=is_overdue and is_in_sync(clock.thread),
            collectives=collective_counts() if is_overdue else {},
            is_evaluating=is_evaluating,
            progress_ns=wall_ns - idle_ns if clock.progress_ns else None,
            usual_ns=round(detector.usual_ns) if detector.usual_ns else None,
            quickest_ns=round(quickest_ns) if quickest_ns else None,
            slowdown=detector.ratio,
            is_slow=detector.is_slow,
            flops_per_step=self._flops,
            flops_are_estimated=not self._settings.flops_per_step,
            peak_tflops=self.peak_tflops,
            readings=self._readings,
            lacks_clocks=self.sensors.lack,
            lost=dict(self._lost),
            cannot_capture=self.cannot_capture,
            after_captures=self._aftermath.changes.copy(),
            is_serving=self.is_serving,
        )
