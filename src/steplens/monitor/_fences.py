"""Marks a place in a device's queue, so that another thread can learn when the work got there."""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter_ns
from typing import Any, Protocol

from steplens.core.units import MS
from steplens.record.torch_profiler import working_device

_RELAXED_CAPTURE_MODE = 2
_POLL_SECONDS = 0.1
_FIRST_POLL_SECONDS = 0.001
_MAX_PROGRAMS = 8


class Fences(Protocol):
    rest_seconds: float
    """How long the waiting thread may sleep without making a time less exact."""

    def place(self) -> Any:
        """In the loop, which it must not hold up. None if there is nothing to wait for."""

    def wait(self, fence: Any, placed_ns: int) -> int:
        """In the waiting thread. When the work before `fence` ended, on the host's clock."""


def working_framework(has_run_backward: bool) -> str | None:
    """For a script that names none. One in JAX may import PyTorch for its `DataLoader`."""
    torch = sys.modules.get("torch")
    if torch and (has_run_backward or torch.cuda.is_initialized()):
        return "torch"
    # Asking for the arrays would otherwise start a backend.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and sys.modules["jax"].live_arrays():
        return "jax"
    return "torch" if torch else None


def fences_for(framework: str | None) -> Fences | None:
    """None if the framework's work is done when its call returns."""
    module: Any = sys.modules.get(framework or "")
    if framework == "jax":
        return JaxFences(module)
    if framework == "torch" and module.cuda.is_initialized() and (relax := _mode_switch(module)):
        return CudaFences(module.cuda, relax)
    return None


def _mode_switch(torch: Any) -> Callable[[Any], int] | None:
    """The call that lets a thread query events while another captures a graph."""
    for library, name in (
        ("libcuda.so.1", "cuThreadExchangeStreamCaptureMode"),
        (torch._C.__file__, "hipThreadExchangeStreamCaptureMode"),
    ):
        with suppress(OSError, AttributeError):
            switch: Callable[[Any], int] = getattr(ctypes.CDLL(library), name)
            return switch
    return None


class CudaFences:
    """Events carry the device's own time, so they can be read late."""

    rest_seconds = _POLL_SECONDS

    def __init__(self, cuda: Any, mode_switch: Callable[[Any], int]) -> None:
        self._cuda = cuda
        self._device = working_device(cuda)
        self._mode_switch = mode_switch
        self._is_prepared = False
        self._last: tuple[Any, int] | None = None

    def place(self) -> Any:
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def wait(self, fence: Any, placed_ns: int) -> int:
        if not self._is_prepared:
            self._prepare_thread()
        # An event passes no sooner than it is placed, which ties the two clocks together.
        end_ns = placed_ns
        while not fence.query():
            end_ns = perf_counter_ns()
            time.sleep(_POLL_SECONDS if self._last else _FIRST_POLL_SECONDS)
        if self._last:
            event, last_ns = self._last
            end_ns = max(end_ns, last_ns + round(event.elapsed_time(fence) * MS))
        end_ns = min(end_ns, perf_counter_ns())
        self._last = fence, end_ns
        return end_ns

    def _prepare_thread(self) -> None:
        if self._mode_switch(ctypes.pointer(ctypes.c_int(_RELAXED_CAPTURE_MODE))):
            raise RuntimeError("CUDA refuses queries from a second thread")
        # Or the first query would make a context on GPU 0.
        self._cuda.set_device(self._device)
        self._is_prepared = True


class JaxFences:
    """A fence is the result of a tiny program, since a step's own may be donated to the next.

    An accelerator runs programs in order. The CPU does not always, so there the program takes
    an array that is still being computed.
    """

    rest_seconds = 0.0

    def __init__(self, jax: Any) -> None:
        self._jax = jax
        self._programs: dict[object, Any] = {}
        self._operand = self._scalar_on_accelerator()

    def place(self) -> Any:
        operand = self._pending_shard() if self._operand is None else self._operand
        if operand is None:
            return None
        key = operand.shape, operand.dtype, operand.sharding
        if key not in self._programs:
            if len(self._programs) >= _MAX_PROGRAMS:
                return None
            self._programs[key] = self._compile(operand)
        # Under `jax.disable_jit` a compiled program is refused.
        return None if self._jax.config.jax_disable_jit else self._programs[key](operand)

    def wait(self, fence: Any, placed_ns: int) -> int:
        if fence.is_ready():
            # The present would only say how long this thread waited for the GIL.
            return placed_ns
        fence.block_until_ready()
        return perf_counter_ns()

    def _compile(self, operand: Any) -> Any:
        def steplens_fence(array: Any) -> Any:
            return (array.reshape(-1)[:1] != 0).any()

        # A thread of its own is outside the script's mesh, and any trace that it has open.
        with ThreadPoolExecutor(1) as pool:
            lowered = pool.submit(self._jax.jit(steplens_fence).lower, operand).result()
        return lowered.compile()

    def _scalar_on_accelerator(self) -> Any:
        """On the device that holds the largest array, since using another would take its memory."""
        if self._jax.default_backend() == "cpu":
            return None
        arrays = [each for each in self._jax.live_arrays() if each.sharding.addressable_devices]
        devices = self._jax.local_devices()
        if arrays:
            devices = max(arrays, key=lambda each: each.size).sharding.addressable_devices
        return self._jax.device_put(0.0, min(devices, key=lambda device: device.id))

    def _pending_shard(self) -> Any:
        """Of the newest array that is not ready."""
        for array in self._jax.live_arrays():
            # Another thread may donate it meanwhile.
            with suppress(RuntimeError, IndexError):
                if array.size and not array.is_ready():
                    return array.addressable_data(0)
        return None
