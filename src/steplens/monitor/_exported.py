"""What one rank's monitor tells Prometheus."""

from functools import cache, partial

from steplens import metrics
from steplens.monitor._sensors import THROTTLES, Readings

_STEP_BUCKETS = metrics.Buckets(float(f"{0.001 * 2 ** (n / 2):.2g}") for n in range(38))
_PART_BUCKETS = metrics.Buckets([0.0001, 0.001, 0.01, 0.1, 1, 10, 100])
_READINGS = {
    "memory_bytes": "Resident memory of the host, and allocated memory of a device.",
    "peak_memory_bytes": "The most that a device's allocator has had allocated.",
    "reserved_memory_bytes": "What a device's allocator holds, in use or not.",
    "clock_hertz": "A GPU's SM clock.",
    "max_clock_hertz": "The highest SM clock that a GPU has.",
    "power_watts": "What a GPU draws.",
    "temperature_celsius": "A GPU's temperature.",
}
_PACE = {
    "slowdown_ratio": "Recent steps over the usual ones.",
    "flops_per_second": "FLOPs a step, given or estimated from a capture, times the rate of steps.",
    "flop_utilisation_ratio": "FLOPs a second over the dense peak.",
    "last_step_timestamp_seconds": "When the last step ended.",
}


class Exported:
    """A gauge appears only once it is known."""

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
