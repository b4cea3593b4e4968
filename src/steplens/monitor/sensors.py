"""Memory, and a GPU's clocks and throttling. No reading waits for the device's work."""

import mmap
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from steplens.core.errors import SteplensError
from steplens.core.monitoring import HOST
from steplens.monitor._gpus import THROTTLES, Reader, amd_reader, nvidia_reader
from steplens.record.torch_profiler import active_device

Readings = dict[str, dict[str, float]]
"""By device, and then by what was read. What cannot be read is left out."""


class Sensors:
    """Made in the training loop, which knows its devices; read from another thread."""

    def __init__(self, framework: str | None) -> None:
        self.device_names: list[str] = []
        self.clocks_error: str | None = None
        """Why the clocks of a GPU are not known."""
        self._readers: list[tuple[str, Reader]] = [(HOST, _host_memory)]
        self._gpus: dict[str, Callable[[], Reader]] = {}
        """How to connect to each GPU's sensors. That may block, so the first `read` does it."""
        if framework == "torch":
            self._find_cuda(sys.modules["torch"])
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

    def _find_cuda(self, torch: Any) -> None:
        cuda = torch.cuda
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
        connect = amd_reader if torch.version.hip else nvidia_reader
        self._gpus[str(index)] = partial(connect, index, properties)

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
            if device.platform == "gpu":
                is_amd = "rocm" in device.client.platform_version.lower()
                self._gpus[str(index)] = partial(amd_reader if is_amd else nvidia_reader, index)

    def _connect(self) -> None:
        gpus = self._gpus
        self._gpus = {}
        for device, connect in gpus.items():
            try:
                self._readers.append((device, connect()))
            except SteplensError as error:
                self.clocks_error = str(error)


def throttles_of(devices: Collection[dict[str, float]]) -> list[str]:
    """The reasons for which any of these devices is throttled, from their readings."""
    return [name for name in THROTTLES if any(own.get(name) for own in devices)]


def _host_memory() -> dict[str, float]:
    return {"memory_bytes": int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE}
