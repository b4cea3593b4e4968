"""The devices of this machine. Listing them imports no framework."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from steplens.core.versions import Self
from steplens.devices.hardware import CPU, Device, memory_bytes, recognise_device

DeviceType = Literal["cpu", "gpu"]
# fp32 lanes in a multiprocessor, by compute capability or else its major part.
_LANES = {"2.0": 32, "2.1": 48, "3": 192, "5": 128, "6.0": 64, "6": 128, "7": 64, "8.0": 64}
_LANES |= dict.fromkeys(("8", "9", "10", "11", "12"), 128)
# fp32 FLOPs of a core in a cycle, with two fused multiply-add units.
_FLOPS_PER_CYCLE = {"avx512f": 64, "avx2": 32, "avx": 16, "asimd": 16, "sse2": 8, "scalar": 1}


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device of a cluster. What is not known is None."""

    name: str
    """A name such as `cpu:0` or `gpu:3`."""
    type: DeviceType
    product: str | None = None
    cores: int | None = None
    """A CPU's cores, or a GPU's multiprocessors."""
    clock_mhz: float | None = None
    architecture: str | None = None
    """A CPU's widest vector instructions, or a GPU's compute capability."""
    memory_bytes: int | None = None
    cache_bytes: int | None = None
    """The size of the last-level cache."""
    spec: Device | None = field(default=None, repr=False)

    @classmethod
    def _from_spec(cls, spec: Device, index: int) -> Self:
        type_: DeviceType = "cpu" if spec.family == CPU else "gpu"
        return cls(
            name=f"{type_}:{index}",
            type=type_,
            product=spec.name,
            cores=spec.multiprocessors,
            memory_bytes=memory_bytes(spec),
            cache_bytes=round(spec.cache_mb * 1e6) if spec.cache_mb else None,
            spec=spec,
        )


def peak_gigaops(device: DeviceInfo, precision: str) -> float | None:
    """Return the peak in GFLOP/s, from the data sheet or else from the cores and the clock."""
    if device.spec and (peak := device.spec.matrix_tflops(precision)):
        return peak * 1e3
    architecture = device.architecture or ""
    per_cycle = None
    if device.type == "cpu":
        per_cycle = _FLOPS_PER_CYCLE.get(architecture)
    elif device.type == "gpu":
        major, _, minor = architecture.partition(".")
        per_cycle = 2 * _LANES.get(f"{major}.{minor or 0}", _LANES.get(major, 0))
    if precision != "fp32" or not (per_cycle and device.cores and device.clock_mhz):
        return None
    return device.cores * device.clock_mhz * per_cycle / 1e3


def local_devices() -> list[DeviceInfo]:
    torch = sys.modules.get("torch")
    gpus = _torch_gpus(torch) if torch and torch.cuda.is_available() else _nvml_gpus()
    return [local_cpu(), *(replace(gpu, spec=recognise_device(gpu.product)) for gpu in gpus)]


def _read_text(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text("utf-8", "replace")
    return ""


def local_cpu() -> DeviceInfo:
    """Describe the part of this machine's CPU that this process may use."""
    first = _read_text("/proc/cpuinfo").partition("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
    flags = facts.get("flags", facts.get("Features", "")).split()
    folder = Path("/sys/devices/system/cpu")
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    # Threads of one core share its arithmetic units.
    cores = {_read_text(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in usable}
    caches = re.findall(r"(\d+)K", " ".join(map(_read_text, folder.glob("cpu0/cache/index*/size"))))
    max_khz = _read_text(folder / "cpu0/cpufreq/cpuinfo_max_freq").strip()
    frequency = int(max_khz) / 1e3 if max_khz.isdigit() else float(facts.get("cpu MHz", 0))
    memory = None
    with suppress(AttributeError, ValueError, OSError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return DeviceInfo(
        name="cpu:0",
        type="cpu",
        product=facts.get("model name") or platform.machine() or None,
        cores=len(cores) or os.cpu_count(),
        clock_mhz=frequency or None,
        architecture=next((name for name in _FLOPS_PER_CYCLE if name in flags), None),
        memory_bytes=memory,
        cache_bytes=max(map(int, caches), default=0) * 1024 or None,
    )


def _torch_gpus(torch: Any) -> list[DeviceInfo]:
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        DeviceInfo(
            name=f"gpu:{index}",
            type="gpu",
            product=gpu.name,
            cores=gpu.multi_processor_count,
            clock_mhz=getattr(gpu, "clock_rate", 0) / 1e3 or None,
            architecture=gpu.gcnArchName if torch.version.hip else f"{gpu.major}.{gpu.minor}",
            memory_bytes=gpu.total_memory,
            cache_bytes=getattr(gpu, "L2_cache_size", None),
        )
        for index, gpu in enumerate(properties)
    ]


def _nvml_gpus() -> list[DeviceInfo]:
    try:
        nvml = import_module("pynvml")
    except ImportError:
        return []
    gpus: list[DeviceInfo] = []
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            for handle in _visible_handles(nvml):
                major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
                info = DeviceInfo(
                    name=f"gpu:{len(gpus)}",
                    type="gpu",
                    product=nvml.nvmlDeviceGetName(handle),
                    clock_mhz=nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM),
                    architecture=f"{major}.{minor}",
                    memory_bytes=nvml.nvmlDeviceGetMemoryInfo(handle).total,
                )
                gpus.append(info)
        finally:
            nvml.nvmlShutdown()
    return gpus


def _visible_handles(nvml: Any) -> list[Any]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML itself ignores."""
    handles = [nvml.nvmlDeviceGetHandleByIndex(n) for n in range(nvml.nvmlDeviceGetCount())]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    return [
        handle
        for word in visible.replace(",", " ").split()
        for index, handle in enumerate(handles)
        if word == str(index) or nvml.nvmlDeviceGetUUID(handle).startswith(word)
    ]
