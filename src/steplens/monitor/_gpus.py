"""A GPU's clocks, power, temperature and throttling: from NVML for NVIDIA, and `amdsmi` for AMD.

Both libraries number GPUs in their own way and ignore `CUDA_VISIBLE_DEVICES`, so a framework's
ordinal is first turned into a UUID or a PCI address.
"""

import ctypes
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import UUID

from steplens.core.errors import SteplensError
from steplens.record.environment import describe_error

# NVML's reasons for a low clock, less being idle and what an administrator has set.
THROTTLES = {"power_cap": 0x04, "hardware": 0x08, "heat": 0x20 | 0x40, "power_brake": 0x80}
# AMD's firmware counts the cycles in which each limit held the clock back. MI300 is the first.
_AMD_THROTTLES = {
    "power_cap": ("ppt_residency_acc",),
    "hardware": ("prochot_residency_acc",),
    "heat": ("socket_thm_residency_acc", "vr_thm_residency_acc", "hbm_thm_residency_acc"),
}
_AMD_CYCLES = "accumulation_counter"
_MIN_THROTTLED_SHARE = 0.1
# What `amdsmi` does not know is "N/A", or in older versions all bits of a field of 16 or more.
_AMD_UNKNOWN = 0xFFFF
_HIP_LIBRARY = re.compile(r"(/.*/libamdhip64[^/\n]*)$", re.MULTILINE)

Reader = Callable[[], dict[str, float]]


def nvidia_reader(ordinal: int, properties: Any = None) -> Reader:
    """Connects to the GPU with this CUDA ordinal, or raises `SteplensError` with the reason."""
    # PyTorch 2.4 has no UUID, and a later one gives that of a MIG slice, which has no sensors.
    if not (uuid := _cuda_uuid(ordinal) or getattr(properties, "uuid", None)):
        raise SteplensError("NVIDIA's driver does not know this GPU")
    try:
        nvml = import_module("pynvml")
        nvml.nvmlInit()
        return partial(_nvml_readings, nvml, nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    except ImportError:
        raise SteplensError("nvidia-ml-py is not installed") from None
    except Exception as error:
        raise SteplensError(f"NVML says: {error}") from None


def amd_reader(ordinal: int, properties: Any = None) -> Reader:
    """Connects to the GPU with this HIP ordinal, or raises `SteplensError` with the reason."""
    if not (address := _hip_address(ordinal) or _pci_address(properties)):
        raise SteplensError("HIP does not give this GPU's PCI address")
    try:
        smi = import_module("amdsmi")
        smi.amdsmi_init()
        return _AmdGpu(smi, smi.amdsmi_get_processor_handle_from_bdf(address)).read
    except ImportError:
        raise SteplensError("amdsmi is not installed; ROCm has it in share/amd_smi") from None
    except Exception as error:
        # Its messages have several lines.
        text = " ".join(str(error).split()) or describe_error(error)
        raise SteplensError(f"amdsmi says: {text}") from None


def _cuda_uuid(ordinal: int) -> UUID | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.pointer(device), ordinal) or driver.cuDeviceGetUuid(uuid, device):
        return None
    return UUID(bytes=uuid.raw)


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


def _hip_address(ordinal: int) -> str | None:
    """Asks the HIP runtime that the job has loaded. A second copy would fight it for the GPU."""
    with suppress(OSError, AttributeError):
        if loaded := _HIP_LIBRARY.search(Path("/proc/self/maps").read_text(errors="replace")):
            address = ctypes.create_string_buffer(64)
            if not ctypes.CDLL(loaded[1]).hipDeviceGetPCIBusId(address, len(address), ordinal):
                return address.value.decode()
    return None


def _pci_address(gpu: Any) -> str | None:
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


class _AmdGpu:
    def __init__(self, smi: Any, handle: Any) -> None:
        self._smi = smi
        self._handle = handle
        self._counters: dict[str, Any] = {}

    def read(self) -> dict[str, float]:
        smi = self._smi
        clock = self._call("clock_info", smi.AmdSmiClkType.GFX) or {}
        power = self._call("power_info") or {}
        sensors = (smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureType.EDGE)
        now = smi.AmdSmiTemperatureMetric.CURRENT
        # Which of several fields is filled depends on the GPU and on ROCm's version.
        sources = {
            "clock_hertz": (1e6, map(clock.get, ("clk", "cur_clk"))),
            "max_clock_hertz": (1e6, [clock.get("max_clk")]),
            "power_watts": (1, map(power.get, ("current_socket_power", "average_socket_power"))),
            "temperature_celsius": (1, (self._call("temp_metric", each, now) for each in sensors)),
        }
        found = {}
        for name, (unit, values) in sources.items():
            known = (each for each in values if isinstance(each, int | float))
            if value := next((each for each in known if 0 < each < _AMD_UNKNOWN), None):
                found[name] = value * unit
        return found | self._throttles()

    def _throttles(self) -> dict[str, float]:
        """Whether each limit has held for a fair share of the time since the last reading."""
        before = self._counters
        self._counters = after = self._call("gpu_metrics_info") or {}

        def rise(name: str) -> int | None:
            is_known = type(before.get(name)) is type(after.get(name)) is int
            return after[name] - before[name] if is_known else None

        found: dict[str, float] = {}
        if (cycles := rise(_AMD_CYCLES) or 0) > 0:
            for reason, names in _AMD_THROTTLES.items():
                if rises := [each for each in map(rise, names) if each is not None]:
                    found[reason] = int(max(rises) >= _MIN_THROTTLED_SHARE * cycles)
        return found

    def _call(self, name: str, *arguments: object) -> Any:
        with suppress(self._smi.AmdSmiException, AttributeError):
            return getattr(self._smi, f"amdsmi_get_{name}")(self._handle, *arguments)
        return None
