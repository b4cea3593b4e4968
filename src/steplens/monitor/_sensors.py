"""Memory, and a GPU's clocks and throttling. No reading waits for the device's work."""

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import UUID

from steplens.core.monitoring import HOST
from steplens.record.torch_profiler import active_device

# NVML's reasons for a low clock, less being idle and what an administrator has set.
THROTTLES = {"power_cap": 0x04, "hardware": 0x08, "heat": 0x20 | 0x40, "power_brake": 0x80}

Readings = dict[str, dict[str, float]]
"""By device, and then by what was read. What cannot be read is left out."""


class Sensors:
    """Made in the training loop, which knows its devices; read from another thread."""

    def __init__(self, framework: str | None) -> None:
        self.device_names: list[str] = []
        self.clocks_error: str | None = None
        """Why the clocks of a GPU are not known."""
        self._readers: list[tuple[str, Callable[[], dict[str, float]]]] = [(HOST, _host_memory)]
        self._gpus: dict[str, str] = {}
        """The UUID of each GPU that NVML has not been asked for yet."""
        if framework == "torch":
            self._find_cuda(sys.modules["torch"].cuda)
        elif framework == "jax":
            self._find_xla(sys.modules["jax"])

    def read(self) -> Readings:
        if self._gpus:
            self._connect()
        readings: Readings = {}
        for device, read in self._readers:
            with suppress(Exception):
                found = read()
                readings.setdefault(device, {}).update(found)
        return readings

    def _find_cuda(self, cuda: Any) -> None:
        if not cuda.is_initialized():
            return
        index = active_device(cuda)
        properties = cuda.get_device_properties(index)

        def memory() -> dict[str, float]:
            found = cuda.memory_stats_as_nested_dict(index)
            return {
                "memory_bytes": found["allocated_bytes"]["all"]["current"],
                "peak_memory_bytes": found["allocated_bytes"]["all"]["peak"],
                "reserved_memory_bytes": found["reserved_bytes"]["all"]["current"],
            }

        self.device_names = [properties.name]
        self._readers.append((str(index), memory))
        self._gpus[str(index)] = f"GPU-{getattr(properties, 'uuid', '')}"

    def _find_xla(self, jax: Any) -> None:
        def memory(device: Any) -> dict[str, float]:
            found = device.memory_stats()
            return {
                "memory_bytes": found["bytes_in_use"],
                "peak_memory_bytes": found["peak_bytes_in_use"],
            }

        for device in (each for each in jax.local_devices() if each.platform != "cpu"):
            index = device.local_hardware_id
            self.device_names.append(device.device_kind)
            self._readers.append((str(index), partial(memory, device)))
            if device.platform != "gpu":
                continue
            if uuid := _cuda_uuid(index):
                self._gpus[str(index)] = f"GPU-{uuid}"
            else:
                self.clocks_error = "NVIDIA's driver does not know this GPU"

    def _connect(self) -> None:
        gpus = self._gpus
        self._gpus = {}
        try:
            nvml = import_module("pynvml")
            nvml.nvmlInit()
            for device, uuid in gpus.items():
                handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
                self._readers.append((device, partial(_nvml_readings, nvml, handle)))
        except ImportError:
            self.clocks_error = "nvidia-ml-py is not installed"
        except Exception as error:
            self.clocks_error = f"NVML says: {error}"


def _cuda_uuid(ordinal: int) -> UUID | None:
    """A GPU's UUID from its CUDA ordinal, which is all that JAX gives and differs from NVML's."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.pointer(device), ordinal) or driver.cuDeviceGetUuid(uuid, device):
        return None
    return UUID(bytes=uuid.raw)


def _host_memory() -> dict[str, float]:
    return {"memory_bytes": int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE}


def _nvml_readings(nvml: Any, gpu: Any) -> dict[str, float]:
    # Of each pair of calls, new drivers have the first and old ones the second.
    calls: list[tuple[str, Callable[[], float]]] = [
        ("clock_hertz", lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM) * 1e6),
        ("max_clock_hertz", lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM) * 1e6),
        ("power_watts", lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        ("temperature_celsius", lambda: nvml.nvmlDeviceGetTemperatureV(gpu, 0)),
        ("temperature_celsius", lambda: nvml.nvmlDeviceGetTemperature(gpu, 0)),
        ("reasons", lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)),
        ("reasons", lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)),
    ]
    found = {}
    for name, call in calls:
        if name not in found:
            with suppress(nvml.NVMLError, AttributeError):
                found[name] = call()
    if (reasons := found.pop("reasons", None)) is not None:
        found |= {name: int(bool(int(reasons) & bits)) for name, bits in THROTTLES.items()}
    return found
