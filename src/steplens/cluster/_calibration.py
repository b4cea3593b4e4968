"""Measures one of this machine's devices into a data sheet."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from steplens.cluster._workload import load_backend
from steplens.core.errors import SteplensError, check_choice, check_counts
from steplens.core.notes import Notes
from steplens.core.progress import Progress
from steplens.costs.kernels import PRECISION_BYTES
from steplens.costs.ops import Kernel, OpCostModel, curve_name, curve_sizes
from steplens.devices.catalogue import CPU, GIB, Calibration, Curve, Device
from steplens.devices.hardware import Hardware
from steplens.devices.machine import DeviceInfo, DeviceType, local_devices

if TYPE_CHECKING:
    from steplens.cluster._pytorch.benchmark import Timings


def calibrate(device: DeviceType | None = None, *, rounds: int = 3, quick: bool = False) -> Device:
    """Measure a device of this machine into a data sheet, which a `Cluster` can simulate.

    By default that is the GPU if there is one, and else the CPU with the threads PyTorch now uses.
    """
    return measure_device(device, rounds, quick, Progress())


def measure_device(
    device: DeviceType | None, rounds: int, is_quick: bool, progress: Progress
) -> Device:
    check_choice("device", device, (None, "cpu", "gpu"))
    check_counts(rounds=rounds)
    gpu = None if device == "cpu" else load_backend("torch", "runner").gpu_index()
    if device == "gpu" and gpu is None:
        raise SteplensError("PyTorch finds no GPU here; calibrate the cpu")
    timings = load_backend("torch", "benchmark").Benchmark(gpu, is_quick).measure(rounds, progress)
    name = "cpu:0" if gpu is None else f"gpu:{gpu}"
    return _data_sheet(next(info for info in local_devices() if info.name == name), timings)


def _data_sheet(info: DeviceInfo, timings: "Timings") -> Device:
    measured = Calibration(
        software=timings.software,
        threads=timings.threads,
        op_ns=0,
        page_ns_per_mb=round(timings.page_ns_per_mb),
        curves=_curves(timings.kernels),
    )
    sheet = replace(info.spec or _sheet_from_timings(info, timings), measured=measured, match=None)
    total_ns, chain = timings.chain
    if info.type == "cpu":
        # There the host also runs the kernels, so their time is not overhead.
        costs = OpCostModel(Hardware.of(sheet), True, Notes()).costs(chain, is_compiled=False)
        total_ns -= sum(cost.device_ns for cost in costs)
    return replace(sheet, measured=replace(measured, op_ns=round(max(total_ns, 0) / len(chain))))


def _sheet_from_timings(info: DeviceInfo, timings: "Timings") -> Device:
    """Make a sheet for a device that has none published. A peak is the best rate that was seen."""
    peaks: dict[str, Any] = defaultdict(float)
    for kernel, time in timings.kernels.items():
        if kernel.kind == "matmul" and kernel.precision in PRECISION_BYTES:
            field = f"{kernel.precision}_tflops"
            peaks[field] = max(peaks[field], float(f"{(kernel.flops or 0) / time / 1e3:.4g}"))
    on_cpu = info.type == "cpu"
    return Device(
        name=info.product or info.name,
        bandwidth_gb_s=round(timings.bandwidth_gb_s, 2),
        family=CPU if on_cpu else None,
        memory_gib=round(info.memory_bytes / GIB, 2) if info.memory_bytes else None,
        multiprocessors=info.cores,
        cache_mb=round(info.cache_bytes / 1e6, 2) if info.cache_bytes else None,
        per_node=1 if on_cpu else None,
        **peaks,
    )


def _curves(timings: dict[Kernel, float]) -> tuple[Curve, ...]:
    curves: dict[tuple[str, str], dict[tuple[float, ...], tuple[float, ...]]] = defaultdict(dict)
    for kernel, time in timings.items():
        sizes = tuple(map(round, curve_sizes(kernel)))
        sample = max(round(time), 1), kernel.flops or 0, kernel.bytes or 0, *sizes
        if kernel.precision in PRECISION_BYTES:
            curves[curve_name(kernel), kernel.precision].setdefault(sizes, sample)
    return tuple(
        Curve(*key, tuple(samples[sizes] for sizes in sorted(samples)))
        for key, samples in sorted(curves.items())
    )
