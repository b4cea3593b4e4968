"""Turns the loop's step records into metrics, log lines and a status, without any file I/O."""

import json
import os
import socket
import time
from collections import Counter, deque
from functools import cache, partial
from typing import Any

from steplens import metrics
from steplens.core.launchers import launcher_rank
from steplens.core.monitoring import LOG_KEY, VERSION, MonitorSettings
from steplens.core.processes import Process
from steplens.core.units import SECOND
from steplens.monitor._capture import Capturer
from steplens.monitor._clock import DevicePhases, StepClock, phase_durations, phase_totals
from steplens.monitor._detection import CaptureOverhead, PauseDetector, SlowdownDetector, trim_start
from steplens.monitor._gpus import THROTTLES
from steplens.monitor._stacks import collective_counts, is_in_sync, thread_stack
from steplens.monitor.folder import RankStatus
from steplens.monitor.sensors import Readings, Sensors

_STEP_BUCKETS = metrics.Buckets(float(f"{0.001 * 2 ** (n / 2):.2g}") for n in range(38))
_PART_BUCKETS = metrics.Buckets([0.0001, 0.001, 0.01, 0.1, 1, 10, 100])
_READINGS = {
    "memory_bytes": "Resident memory of the host, and allocated memory of a device.",
    "peak_memory_bytes": "The most that a device's allocator has had allocated.",
    "reserved_memory_bytes": "What a device's allocator holds, in use or not.",
    "clock_hertz": "The clock of a GPU's multiprocessors.",
    "max_clock_hertz": "The highest such clock that a GPU has.",
    "power_watts": "What a GPU draws.",
    "temperature_celsius": "A GPU's temperature.",
}
_PACE = {
    "slowdown_ratio": "Recent steps over the usual ones.",
    "flops_per_second": "FLOPs a step, given or estimated from a capture, times the rate of steps.",
    "flop_utilisation_ratio": "FLOPs a second over the dense peak.",
    "last_step_timestamp_seconds": "When the last step ended.",
}
# A hang is also at least this many usual steps.
_HANG_STEPS = 5
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_quoted = cache(_to_json)


class RankMetrics:
    """One rank's Prometheus metrics. A gauge is exported only once it has a value."""

    def __init__(self, rank: int) -> None:
        def counter(name: str, about: str, *labels: str) -> metrics.Counter:
            return metrics.Counter(f"steplens_{name}_total", about, "rank", *labels)

        def sampler(name: str, about: str, *labels: str) -> metrics.Sampler:
            buckets = _STEP_BUCKETS if name == "step" else _PART_BUCKETS
            return metrics.Sampler(f"steplens_{name}_seconds", buckets, about, "rank", *labels)

        def flag(name: str, about: str, *labels: str) -> metrics.BoolGauge:
            return metrics.BoolGauge(f"steplens_{name}", about, "rank", *labels)

        self.rank = own = str(rank)
        self.steps = counter("steps", "Steps that have ended.").get_cell(own)
        self.samples = counter("samples", "Samples, as told to step().")
        self.tokens = counter("tokens", "Tokens, as told to step().")
        self.captures = counter("captures", "Captures that this rank has stored.", "reason")
        self.lost = counter("monitor_lost", "What the monitor could not keep.", "what")
        # A rate cannot see the first rise of a count that was never 0.
        for what in ("steps", "log_lines", "writes", "captures"):
            self.lost.get_cell(own, what)
        self.step_time = sampler("step", "A step's time, until its work had ended.").get_cell(own)
        self.gc_time = sampler("gc", "A step's garbage collections.").get_cell(own)
        phases = sampler("phase", "A step's time in one phase.", "phase", "clock")
        self.phase_time = cache(partial(phases.get_cell, own))
        self.running = flag("running", "Whether the loop has not ended in order.").get_cell(own)
        self.slow = flag("slow", "Whether steps are in a lasting slowdown.").get_cell(own)
        self.evaluating = flag("evaluating", "Whether an evaluation is under way.").get_cell(own)
        self._throttled = flag("throttled", "Whether a GPU is held back.", "device", "reason")
        self._gauges = {
            name: metrics.FloatGauge(f"steplens_{name}", about, *labels)
            for names, labels in ((_READINGS, ("rank", "device")), (_PACE, ("rank",)))
            for name, about in names.items()
        }

    def set(self, name: str, value: float | None) -> None:
        if value is not None:
            self._gauges[name].get_cell(self.rank).set(value)

    def set_readings(self, readings: Readings) -> None:
        for device, own in readings.items():
            for name, value in own.items():
                if name in THROTTLES:
                    self._throttled.get_cell(self.rank, device, name).set(bool(value))
                else:
                    self._gauges[name].get_cell(self.rank, device).set(value)


class Restart:
    """The steps that follow are not comparable with those before."""


class Aggregator:
    """One rank's state, which the background threads share. Other threads feed its `inbox`."""

    def __init__(
        self, settings: MonitorSettings, clock: StepClock, capturer: Capturer, sensors: Sensors
    ) -> None:
        self.settings = settings
        self._clock = clock
        self.capturer = capturer
        self.sensors = sensors
        profiler = capturer.profiler
        self.rank, world_size = profiler.rank_and_world_size() if profiler else launcher_rank()
        self.inbox = deque[tuple[Any, ...] | Readings | Restart | None]()
        """What other threads hand over. A plain tuple is a `StepRecord`."""
        self.metrics = RankMetrics(self.rank)
        self._lost = Counter[str]()
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()
        self._step = clock.step
        self._step_started_ns = time.perf_counter_ns()
        self._step_count = self._busy_ns = 0
        self._readings: Readings = {}
        self.budget_refusal: str | None = None
        self.peak_tflops = settings.peak_tflops
        self.is_serving: bool | None = None
        self._process = Process.of(os.getpid())
        self._identity: dict[str, Any] = {"rank": self.rank, "world_size": world_size}
        self._identity["host"] = socket.gethostname()
        self._reset()
        self.metrics.running.set(True)

    def _reset(self) -> None:
        patience_ns = self.settings.patience_seconds * SECOND
        self.detector = SlowdownDetector(self.settings.slowdown, patience_ns)
        self.pauses = PauseDetector()
        self.estimated_flops: float | None = None
        self._overhead = CaptureOverhead()
        self._latest_ns: int | None = None
        self._started_ns = started_ns = time.time_ns()
        self.header = _to_json({LOG_KEY: VERSION, **self._identity, "started_ns": started_ns})

    @property
    def cannot_capture(self) -> str | None:
        if not self.settings.captures:
            return "captures are switched off"
        return self.capturer.refusal or self.budget_refusal

    def count_lost(self, what: str, count: int = 1) -> None:
        self._lost[what] += count
        self.metrics.lost.get_cell(self.metrics.rank, what).increase_by(count)

    def lines(self) -> list[str]:
        """Empties the inbox into the metrics, and returns the new log lines."""
        lines = []
        first_step = self._step_count
        busy_ns = self._busy_ns
        self._step = self._clock.step
        for _ in range(len(self.inbox)):
            item = self.inbox.popleft()
            if type(item) is tuple:
                lines.append(self._record_step(item))
            elif isinstance(item, DevicePhases):
                for name, ns in item.phases.items():
                    self.metrics.phase_time(name, "device").add(ns / SECOND)
                lines.append(_to_json({"step": item.step, "on_device": item.phases}))
            elif isinstance(item, Restart):
                self._reset()
                first_step = self._step_count
                busy_ns = self._busy_ns
                lines.append(self.header)
            elif isinstance(item, dict):
                self._readings = item
                self.metrics.set_readings(item)
                lines.append(_to_json({"start_ns": time.time_ns(), "readings": item}))
        if steps := self._step_count - first_step:
            self._latest_ns = (self._busy_ns - busy_ns) // steps
            self._export_pace()
        return lines

    def _record_step(self, record: tuple[Any, ...]) -> str:
        """Counts a `StepRecord`. Returns its log line, built by hand as the encoder is slow."""
        number, capture, samples, tokens, eval_hints, marks, gc_ns, pauses = record
        if pause_ns := self.pauses.pause_in(marks[-1] - marks[0], eval_hints):
            marks = trim_start(marks, pause_ns)
            pauses = [(at, ns) for at, ns in pauses if at >= marks[0]]
            gc_ns = sum(ns for _, ns in pauses)
        start = marks[0]
        length = marks[-1] - marks[0]
        phases = phase_durations(marks)
        self._step_started_ns = start + length
        self._step_count += 1
        self._busy_ns += length
        for name, ns in phase_totals(phases).items():
            self.metrics.phase_time(name, "host").add(ns / SECOND)
        self.metrics.step_time.add(length / SECOND)
        self.metrics.gc_time.add(gc_ns / SECOND)
        listed = ",".join([f"[{_quoted(name)},{ns}]" for name, ns in phases])
        line = f'"step":{number},"start_ns":{start + self._epoch_ns},"phases":[{listed}]'
        line += f',"gc_ns":{gc_ns}'
        if pauses:
            line += f',"gc":{_to_json([(at - start, ns) for at, ns in pauses])}'
        if pause_ns:
            line += f',"pause_ns":{pause_ns}'
        if capture is not None:
            self._overhead.add_profiled(capture, self.detector)
            line += f',"capture":{capture}'
        elif not pause_ns:
            self.detector.add(length)
            self._overhead.add(length)
        if samples is not None:
            self.metrics.samples.get_cell(self.metrics.rank).increase_by(samples)
            line += f',"samples":{samples}'
        if tokens is not None:
            self.metrics.tokens.get_cell(self.metrics.rank).increase_by(tokens)
            line += f',"tokens":{tokens}'
        return f"{{{line}}}"

    @property
    def _flops(self) -> float | None:
        return self.settings.flops_per_step or self.estimated_flops

    def _export_pace(self) -> None:
        ended_ns = self._step_started_ns + self._epoch_ns
        self.metrics.set("last_step_timestamp_seconds", ended_ns / SECOND)
        self.metrics.set("slowdown_ratio", self.detector.ratio)
        self.metrics.slow.set(self.detector.is_slow)
        if self._flops and self._latest_ns:
            self.metrics.set("flops_per_second", rate := self._flops * SECOND / self._latest_ns)
            share = self.peak_tflops and rate / self.peak_tflops / 1e12
            self.metrics.set("flop_utilisation_ratio", share)

    def waited_ns(self) -> int:
        """The time since a step last ended, on the host or on the device."""
        return time.perf_counter_ns() - max(self._step_started_ns, self._clock.marks[0])

    def status(self) -> RankStatus:
        detector = self.detector
        clock = self._clock
        waited_ns = self.waited_ns()
        wall_ns = time.time_ns()
        idle_ns = time.perf_counter_ns() - clock.progress_ns
        hang_ns = max(self.settings.hang_seconds * SECOND, _HANG_STEPS * (detector.usual_ns or 0))
        if self.capturer.runs_ahead and (request := self.capturer.request):
            # A capture has no fences, so its steps seem to end all at once.
            hang_ns += request.steps * request.step_ns
        hang_ns += max(waited_ns - idle_ns, 0)
        is_overdue = waited_ns > hang_ns
        is_evaluating = not is_overdue and self.pauses.is_evaluation(waited_ns, clock.eval_hints)
        self.metrics.evaluating.set(is_evaluating)
        quickest_ns = min(filter(None, (detector.quickest_ns, self._latest_ns)), default=None)
        return RankStatus(
            **self._identity,
            machine=self._process.machine,
            pid=self._process.pid,
            process_started=self._process.started,
            thread=clock.thread,
            started_ns=self._started_ns,
            interval_ns=round(self.settings.interval_seconds * SECOND),
            time_ns=wall_ns,
            step=self._step,
            step_started_ns=wall_ns - waited_ns,
            hang_ns=round(hang_ns),
            phase=clock.marks[1::2][-1],
            stack=thread_stack(clock.thread) if is_overdue else [],
            is_in_sync=is_overdue and is_in_sync(clock.thread),
            collectives=collective_counts() if is_overdue else {},
            is_evaluating=is_evaluating,
            progress_ns=wall_ns - idle_ns if clock.progress_ns else None,
            usual_ns=round(detector.usual_ns) if detector.usual_ns else None,
            quickest_ns=round(quickest_ns) if quickest_ns else None,
            slowdown=detector.ratio,
            is_slow=detector.is_slow,
            flops_per_step=self._flops,
            flops_are_estimated=not self.settings.flops_per_step,
            peak_tflops=self.peak_tflops,
            readings=self._readings,
            lacks_clocks=self.sensors.clocks_error,
            lost=dict(self._lost),
            capture_steps=self.settings.capture_steps,
            cannot_capture=self.cannot_capture,
            after_captures=self._overhead.changes.copy(),
            is_serving=self.is_serving,
        )
