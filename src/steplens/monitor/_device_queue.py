"""Times steps by the device's work, where the host runs ahead of it.

The loop places a fence in the device's queue after a step. A thread waits for the fence, and only
then passes the step on, with the time at which its work ended.
"""

import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from statistics import median_low
from time import perf_counter_ns
from typing import Any, Protocol

from steplens.core.monitoring import DEVICE
from steplens.core.units import MS, SECOND
from steplens.monitor._clock import Marks, StepRecord, marks_from_phases, phase_durations
from steplens.record.environment import describe_error, log
from steplens.record.jax_profiler import has_backend
from steplens.record.torch_profiler import active_device

_RELAXED_CAPTURE_MODE = 2
_POLL_SECONDS = 0.1
_FIRST_POLL_SECONDS = 0.001
_MAX_PROGRAMS = 8
# A fence costs some microseconds, so steps quicker than this share one.
_FENCE_EVERY_NS = 20 * MS
_MAX_BATCHES = 10_000
_RECENT_BATCHES = 5
# Steps that share a fence share its time evenly, unless that is this many times the usual step.
_MAX_EVEN_SHARE = 1.5
_MIN_CLOSE_TIMEOUT_SECONDS = 3
_CLOSE_TIMEOUT_IN_STEPS = 5
# For the last few steps: a fence placed at closing would time what followed the loop too.
_TOO_LATE = object()

Batch = list[tuple[int, Any]]
"""The steps behind one fence: when each one's host part ended, and its `StepRecord` if any."""


class Fences(Protocol):
    rest_seconds: float
    """How long the waiting thread may sleep without making a time less exact."""

    def place(self) -> Any:
        """Places a fence without blocking the loop. None if there is nothing to wait for."""

    def wait(self, fence: Any, placed_ns: int) -> int:
        """Blocks, then returns when the work before `fence` ended, on the host's clock."""


def active_framework(has_run_backward: bool) -> str | None:
    """The framework that runs the model. A JAX script may import PyTorch for its loader."""
    torch = sys.modules.get("torch")
    if torch and (has_run_backward or torch.cuda.is_initialized()):
        return "torch"
    if has_backend() and sys.modules["jax"].live_arrays():
        return "jax"
    return "torch" if torch else None


def fences_for(framework: str | None) -> Fences | None:
    """The framework's fences, or None if its calls are synchronous."""
    module: Any = sys.modules.get(framework or "")
    if framework == "jax":
        return JaxFences(module)
    if framework == "torch" and module.cuda.is_initialized() and (relax := _mode_switch(module)):
        return CudaFences(module.cuda, relax)
    return None


def _mode_switch(torch: Any) -> Any:
    """The call that lets a thread query events while another captures a graph, or None."""
    for library, name in (
        ("libcuda.so.1", "cuThreadExchangeStreamCaptureMode"),
        (torch._C.__file__, "hipThreadExchangeStreamCaptureMode"),
    ):
        with suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(library), name)
    return None


class CudaFences:
    """Events carry the device's own time, so they can be read late."""

    rest_seconds = _POLL_SECONDS

    def __init__(self, cuda: Any, mode_switch: Callable[[Any], int]) -> None:
        self._cuda = cuda
        self._device = active_device(cuda)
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
        """A scalar on the device with the largest array; using another would take its memory."""
        if self._jax.default_backend() == "cpu":
            return None
        arrays = [each for each in self._jax.live_arrays() if each.sharding.addressable_devices]
        devices = self._jax.local_devices()
        if arrays:
            devices = max(arrays, key=lambda each: each.size).sharding.addressable_devices
        return self._jax.device_put(0.0, min(devices, key=lambda device: device.id))

    def _pending_shard(self) -> Any:
        """A local shard of the newest array that is not ready."""
        for array in self._jax.live_arrays():
            # Another thread may donate it meanwhile.
            with suppress(RuntimeError, IndexError):
                if array.size and not array.is_ready():
                    return array.addressable_data(0)
        return None


class DeviceQueue:
    """A step ends at the latest of its host part's end, its work's end and the last step's end."""

    def __init__(self, fences: Fences, deliver: Callable[[Any], None]) -> None:
        self._fences: Fences | None = fences
        self._rest_seconds = fences.rest_seconds
        self._deliver = deliver
        self._batch: Batch = []
        self._batches = SimpleQueue[tuple[Batch, Any] | None]()
        self._fenced_ns = 0
        self._end_ns = 0
        self._recent = deque[int](maxlen=_RECENT_BATCHES)
        self._step_ns = _FENCE_EVERY_NS
        self._is_closing = threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="steplens-monitor", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._batches.qsize() >= _MAX_BATCHES

    def add(self, note: Any, now_ns: int, needs_fence: bool, is_profiled: bool) -> None:
        """Queues a step from the loop. A capture gets no fence, which would look like job work."""
        batch = self._batch
        batch.append((now_ns, note))
        # One reading may be far off, so steps share no fence until several agree on their length.
        needs_fence |= len(self._recent) < _RECENT_BATCHES
        due_ns = max(len(batch) * self._step_ns, now_ns - self._fenced_ns)
        if not is_profiled and (needs_fence or due_ns >= _FENCE_EVERY_NS):
            self._fenced_ns = now_ns
            self._send()

    def close(self, wait: bool) -> None:
        """Waits for the queued steps while they keep ending, or else only for the current one."""
        if self._batch:
            self._batches.put((self._batch, _TOO_LATE))
        self._is_abandoned = not wait
        self._batches.put(None)
        self._is_closing.set()
        reached_ns = None
        while self._thread.is_alive() and reached_ns != self._end_ns:
            reached_ns = self._end_ns
            timeout = _CLOSE_TIMEOUT_IN_STEPS * self._step_ns / SECOND
            self._thread.join(max(timeout, _MIN_CLOSE_TIMEOUT_SECONDS))
        self._is_abandoned = True

    def _send(self) -> None:
        fence = None
        try:
            if fences := self._fences:
                fence = fences.place()
        except Exception as error:
            self._fall_back(error)
        self._batches.put((self._batch, fence))
        self._batch = []

    def _fall_back(self, error: Exception) -> None:
        self._fences = None
        log(f"could not follow the device ({describe_error(error)}); steps have the host's times")

    def _run(self) -> None:
        while not self._is_abandoned and (sent := self._batches.get()):
            batch, fence = sent
            end_ns = batch[-1][0]
            try:
                if fence is _TOO_LATE:
                    end_ns = max(end_ns, self._end_ns + len(batch) * self._step_ns)
                elif fence is not None and (fences := self._fences):
                    end_ns = max(end_ns, fences.wait(fence, end_ns))
            except Exception as error:
                self._fall_back(error)
            self._settle(batch, max(end_ns, self._end_ns))
            if self._rest_seconds and self._batches.empty():
                self._is_closing.wait(self._rest_seconds)

    def _settle(self, batch: Batch, fence_ns: int) -> None:
        share_ns = 0
        if self._end_ns:
            share_ns = (fence_ns - self._end_ns) // len(batch)
            self._recent.append(share_ns)
            self._step_ns = median_low(self._recent)
            if share_ns > _MAX_EVEN_SHARE * self._step_ns:
                share_ns = self._step_ns
        for place, (host_ns, note) in enumerate(batch):
            left = len(batch) - place
            end_ns = fence_ns
            if left > 1:
                end_ns = max(host_ns, self._end_ns + min(share_ns, (end_ns - self._end_ns) // left))
            if type(note) is tuple:
                note = _retime(note, self._end_ns, end_ns)
            self._end_ns = end_ns
            self._deliver(note)


def _retime(note: StepRecord, after_ns: int, end_ns: int) -> StepRecord:
    number, capture, samples, tokens, eval_hints, marks, gc_ns, pauses = note
    start_ns = max(after_ns, marks[0])
    if (start_ns, end_ns) == (marks[0], marks[-1]):
        return note
    pauses = [(at + start_ns - marks[0], ns) for at, ns in pauses]
    marks = _fit_phases(marks, start_ns, end_ns)
    return number, capture, samples, tokens, eval_hints, marks, gc_ns, pauses


def _fit_phases(marks: Marks, start_ns: int, end_ns: int) -> Marks:
    """Makes the host's phases add up to the step.

    A host part that is longer than its step waited for earlier steps, in its longest phases.
    """
    phases = phase_durations(marks)
    excess_ns = (marks[-1] - marks[0]) - (end_ns - start_ns)
    if excess_ns < 0:
        phases.append((DEVICE, -excess_ns))
    while excess_ns > 0:
        longest = max(range(len(phases)), key=lambda place: phases[place][1])
        name, ns = phases[longest]
        phases[longest] = name, max(ns - excess_ns, 0)
        excess_ns -= ns
    return marks_from_phases(start_ns, phases)
