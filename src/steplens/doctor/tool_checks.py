"""Runs steplens's live parts on this hardware, against answers that are known beforehand."""

import json
import math
import time
from statistics import median
from typing import Any

import numpy as np

from steplens import checkpoint
from steplens.api.run import open as open_run
from steplens.core.monitoring import HOST
from steplens.core.notes import format_list
from steplens.core.units import SECOND, format_bytes, format_time, plural
from steplens.doctor.job import DoctorJob, Work, time_calls
from steplens.doctor.results import CheckResult
from steplens.monitor import Monitor
from steplens.monitor.job import read_job
from steplens.monitor.sensors import Sensors, throttles_of
from steplens.record import Recorder
from steplens.sharding import Layout, Mesh, relayout, unpack

REPORT_IT = "Report it with the file from steplens doctor -o report.json."
_CPU_SIDE = 256
_ACCELERATOR_SIDE = 4096
# Over the 20 ms below which the monitor's steps share a fence.
_STEP_SECONDS = 0.03
_MAX_REPEATS = 40
_RECORDED_STEPS = 5
_WARMUP_STEPS = 3
# Enough for the monitor to sample a GPU's phases several times.
_SAMPLED_STEPS = 32
_TIMED_STEPS = 12
_TIMING_ATTEMPTS = 3
_MAX_TOTAL_ERROR = 0.1
# One step varies more than the sum of many, and a profiler slows it.
_MAX_STEP_ERROR = 0.25
_GRAPH_CAPTURE_SECONDS = 0.4
_MIN_TENSOR_SIDE = 96
_GPU_READINGS = ("memory_bytes", "clock_hertz", "power_watts", "temperature_celsius")


def _step_size(job: DoctorJob) -> tuple[int, int]:
    """The side of a product, and how many of them make a step long enough to time."""
    side = _CPU_SIDE if job.is_cpu else _ACCELERATOR_SIDE
    step = job.backend.training_step(side, 1)
    seconds = min(time_calls(job.backend, step, 1) for _ in range(3))
    return side, min(math.ceil(_STEP_SECONDS / seconds), _MAX_REPEATS)


def _warmed_step(job: DoctorJob, side: int, repeats: int) -> Work:
    step = job.backend.training_step(side, repeats)
    time_calls(job.backend, step, 1)
    return step


def _is_off(measured: float, truth: float, tolerance: float) -> bool:
    return abs(measured - truth) > tolerance * truth


def check_profiler(job: DoctorJob) -> CheckResult:
    """Records steps that are found without marking, and reads the trace."""
    backend = job.backend
    size = _step_size(job)
    truth_ns = time_calls(backend, _warmed_step(job, *size), _RECORDED_STEPS) * SECOND
    is_torch = backend.framework == "torch"
    has_collective = is_torch and backend.world_size > 1
    step = backend.training_step(*size, has_collective)
    folder = job.scratch / "traces"
    options: dict[str, Any] = {"steps": _RECORDED_STEPS, "warmup": _WARMUP_STEPS}
    with Recorder(folder, memory=True, framework=backend.framework, **options):  # type: ignore[arg-type]
        time_calls(backend, step, _WARMUP_STEPS + _RECORDED_STEPS + 2)

    def failed(message: str, fix: str = REPORT_IT) -> CheckResult:
        return CheckResult("profiler", "failed", message, fix)

    if not any(folder.glob("rank*")):
        return failed("The profiler wrote no trace.", "Check that TMPDIR has room. " + REPORT_IT)
    run = open_run(folder)
    kernels = sum(run.kernels()["calls"])
    if not (job.is_cpu or kernels):
        return failed(
            "The trace has no kernels.",
            "Stop other profilers (Nsight, DCGM's profiling metrics), and check that CUPTI or "
            "ROCm's tracer is installed and fits the driver.",
        )
    steps = [row for row in run.steps().to_dicts() if row["complete"] and row["kind"] != "pause"]
    if (count := len({row["step"] for row in steps})) != _RECORDED_STEPS:
        return failed(f"The trace has {plural(count, 'complete step')}, not {_RECORDED_STEPS}.")
    # A process with several devices works on one of them.
    compute_ns = sum(row["compute_ns"] or 0 for row in steps) / count
    if not compute_ns or (not job.is_cpu and _is_off(compute_ns, truth_ns, _MAX_STEP_ERROR)):
        times = f"{format_time(compute_ns)} a step, and the clock {format_time(truth_ns)}"
        return failed(f"The trace has compute of {times}.")
    if is_torch and run.table("allocations").is_empty():
        return failed("The trace has no allocations.")
    if has_collective and run.comm().is_empty():
        return failed("The trace has no collectives.")
    # With a collective, a step also waits for the slowest rank.
    if not (job.is_cpu or has_collective):
        facts = json.loads(run.table("captures")["metadata"][0])
        if _is_off(own_ns := int(facts.get("unprofiled_step_ns", 0)), truth_ns, _MAX_STEP_ERROR):
            times = f"{format_time(own_ns)}, and the clock {format_time(truth_ns)}"
            return failed(f"For a step without the profiler, record gives {times}.")
    parts = [plural(kernels, "kernel") if kernels else "ops"]
    parts += ["allocations"] if is_torch else []
    parts += ["collectives"] if has_collective else []
    figures = {"compute_ns": compute_ns, "clock_ns": truth_ns}
    message = f"It recorded {count} steps: {format_list(parts)}."
    return CheckResult("profiler", "ok", message, figures=figures)


def _monitor(job: DoctorJob, name: str) -> Monitor:
    framework: Any = job.backend.framework
    return Monitor(job.scratch / name, captures=0, interval_seconds=0.1, framework=framework)


def check_timing(job: DoctorJob) -> CheckResult:
    """Compares the monitor's steps with the clock, in a loop that never waits for the device."""
    step = _warmed_step(job, *_step_size(job))
    for attempt in range(_TIMING_ATTEMPTS):
        if (result := _time_steps(job, step, f"timing{attempt}")).status == "ok":
            break
    return result


def _time_steps(job: DoctorJob, step: Work, name: str) -> CheckResult:
    backend = job.backend
    warmup = _WARMUP_STEPS if job.is_cpu else _SAMPLED_STEPS
    with _monitor(job, name) as monitor:
        for _ in range(warmup):
            monitor.step()
            backend.wait(step())
        started_ns = time.perf_counter_ns()
        monitor.step()
        with backend.forbidding_syncs():
            for _ in range(_TIMED_STEPS):
                result = step()
                monitor.step()
        backend.wait(result)
        truth_ns = (time.perf_counter_ns() - started_ns) / _TIMED_STEPS
        # The events of a step are read at the end of a later one.
        monitor.step()
    seen = read_job(job.scratch / name)
    timed = range(warmup + 1, warmup + 1 + _TIMED_STEPS)
    lengths = [length_ns for number, length_ns, _ in seen.history if number in timed]
    mean_ns = sum(lengths) / _TIMED_STEPS
    figures = {"step_ns": mean_ns, "clock_ns": truth_ns}
    message = f"The monitor gives {format_time(mean_ns)} a step, the clock {format_time(truth_ns)}."
    is_wrong = len(lengths) != _TIMED_STEPS or _is_off(mean_ns, truth_ns, _MAX_TOTAL_ERROR)
    if not (is_wrong or job.is_cpu) and _is_off(median(lengths), truth_ns, _MAX_STEP_ERROR):
        is_wrong = True
        message += f" Its median is {format_time(median(lengths))}."
    if backend.device_type == "cuda" and backend.framework == "torch":
        phases_ns = sum((seen.rows[0].device_phases or {}).values())
        if _is_off(phases_ns, truth_ns, _MAX_STEP_ERROR):
            is_wrong = True
            message += f" Its GPU phases add up to {format_time(phases_ns)}."
    if is_wrong:
        return CheckResult("timing", "failed", message, REPORT_IT, figures=figures)
    return CheckResult("timing", "ok", message, figures=figures)


def check_graphs(job: DoctorJob) -> CheckResult:
    """The monitor's thread reads events while the loop captures a graph, which must survive."""
    if (job.backend.framework, job.backend.device_type) != ("torch", "cuda"):
        return CheckResult("graphs", "skipped", "CUDA graphs need PyTorch on a GPU.")
    step = _warmed_step(job, *_step_size(job))
    with _monitor(job, "graphs") as monitor:
        for _ in range(_TIMED_STEPS // 2):
            step()
            monitor.step()
        is_intact = job.backend.capture_graph(_GRAPH_CAPTURE_SECONDS)
    if is_intact:
        return CheckResult("graphs", "ok", "A CUDA graph is captured intact under the monitor.")
    message = "A CUDA graph that was captured under the monitor gives a wrong result."
    return CheckResult("graphs", "failed", message, REPORT_IT)


def check_sensors(job: DoctorJob) -> CheckResult:
    step = _warmed_step(job, *_step_size(job))
    sensors = Sensors(job.backend.framework)
    sensors.read()
    # The second reading is of a busy device, and can show throttling since the first.
    for _ in range(_WARMUP_STEPS):
        result = step()
    readings = sensors.read()
    job.backend.wait(result)
    host = readings.pop(HOST, {})
    if job.is_cpu:
        if not host:
            return CheckResult("sensors", "skipped", "This system does not give resident memory.")
        message = f"Host memory is read: {format_bytes(host['memory_bytes'])} resident."
        return CheckResult("sensors", "ok", message)
    if sensors.clocks_error:
        message = f"Clocks, power and temperature are unknown: {sensors.clocks_error}."
        fix = "Install the gpu extra for NVIDIA, or ROCm's amdsmi for AMD."
        return CheckResult("sensors", "warning", message, fix)
    own = next(iter(readings.values()), {})
    wanted = _GPU_READINGS[:1] if job.backend.device_type == "tpu" else _GPU_READINGS
    if missing := [name for name in wanted if name not in own]:
        message = f"The device does not give {format_list(missing)}."
        return CheckResult("sensors", "warning", message, figures=own)
    # Any GPU that is kept busy may reach its power cap.
    if reasons := [each for each in throttles_of(readings.values()) if each != "power_cap"]:
        message = f"The GPU is throttled: {format_list(reasons)}."
        return CheckResult("sensors", "warning", message, "Check cooling and power.", figures=own)
    parts = [f"{format_bytes(own['memory_bytes'])} in use"]
    if "clock_hertz" in wanted:
        parts += [f"{own['clock_hertz'] / 1e6:,.0f} MHz", f"{own['power_watts']:,.0f} W"]
        parts += [f"{own['temperature_celsius']:.0f} C"]
    return CheckResult("sensors", "ok", f"{', '.join(parts)}.", figures=own)


def _numbers(job: DoctorJob) -> tuple[Any, Mesh]:
    """A square array in which no two nearby values are alike, and the mesh of all devices."""
    count = len(job.devices)
    side = count * math.ceil(_MIN_TENSOR_SIDE / count)
    array = (np.arange(side * side) % 2**20).astype(np.float32).reshape(side, side)
    return array, Mesh({"x": count}, [device.id for device in job.devices])


def _holds(job: DoctorJob, tensor: Any, expected: dict[int, Any]) -> bool:
    """Whether this rank's shards are the arrays that `expected` has for its devices."""
    own = [expected[device.id] for device in job.backend.devices if device.id in expected]
    shards = map(job.backend.to_numpy, unpack(tensor) if own else [])
    return all(np.array_equal(shard, array) for shard, array in zip(shards, own, strict=True))


def _columns(array: Any, mesh: Mesh) -> dict[int, Any]:
    return dict(zip(mesh.devices, np.hsplit(array, mesh.size), strict=True))


def check_relayout(job: DoctorJob) -> CheckResult:
    """Moves rows to columns, to all devices, and to one: two collectives, and plain sends."""
    array, mesh = _numbers(job)
    last = mesh.devices[-1]
    rows = relayout(job.backend.to_tensor(array), Layout("x,*", mesh))
    targets = {
        "columns": (Layout("*,x", mesh), _columns(array, mesh)),
        "copies": (Layout("*,*", mesh), dict.fromkeys(mesh.devices, array)),
        "one device": (Layout("*,*", Mesh({"x": 1}, [last])), {last: array}),
    }
    moved = {name: relayout(rows, layout) for name, (layout, _) in targets.items()}
    if wrong := [name for name, each in moved.items() if not _holds(job, each, targets[name][1])]:
        message = f"Moving rows to {format_list(wrong)} gave wrong values."
        return CheckResult("relayout", "failed", message, REPORT_IT)
    message = f"Shards move intact between layouts on {plural(mesh.size, 'device')}."
    return CheckResult("relayout", "ok", message)


def check_checkpoint(job: DoctorJob) -> CheckResult:
    if not job.is_shared:
        return CheckResult("checkpoint", "skipped", "It needs a folder that all ranks share.")
    array, mesh = _numbers(job)
    path = job.shared / "checkpoint"
    rows = relayout(job.backend.to_tensor(array), Layout("x,*", mesh))
    checkpoint.save(path, {"weight": rows, "step": 7})
    blank = relayout(job.backend.to_tensor(np.zeros_like(array)), Layout("*,x", mesh))
    state = checkpoint.load(path, {"weight": blank, "step": 0})
    if state["step"] != 7 or not _holds(job, state["weight"], _columns(array, mesh)):
        return CheckResult("checkpoint", "failed", "What was loaded was not saved.", REPORT_IT)
    return CheckResult("checkpoint", "ok", "What was saved by rows loads intact by columns.")
