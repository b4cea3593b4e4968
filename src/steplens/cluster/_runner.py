"""What a real cluster needs of a framework, and the parts that both frameworks share."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor
from steplens.cluster._simulation.emitting import run_of
from steplens.core.notes import Note
from steplens.ingest.parse.documents import read_file
from steplens.readers.rules import TraceRules
from steplens.store.capture import Capture


class Runner(Protocol):
    """Runs one workload on one of this machine's devices."""

    def times_ns(self, warmup: int, repeats: int) -> list[int]: ...

    def profile(self, steps: int, notes: Iterable[Note]) -> Run: ...

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        """Return the tensors at the peak, and a note on what was counted."""


class NoKernelError(Exception):
    """The device cannot run the step, though the CPU might."""


def time_steps(
    step: Callable[[], object], warmup: int, repeats: int, before: Callable[[], object] = tuple
) -> list[int]:
    """Return the nanoseconds of each repeat. `step` must not return until the device is done."""
    times = []
    for _ in range(warmup + repeats):
        before()
        start = time.perf_counter_ns()
        step()
        times.append(time.perf_counter_ns() - start)
    return times[warmup:]


def read_trace(path: Path, notes: Iterable[Note]) -> Run:
    """Read a trace into memory, so that its file can be deleted."""
    parts = read_file(path, TraceRules.load(), 1, lambda _: None)
    captures = [part for part in parts if isinstance(part, Capture)]
    return run_of(captures, "a step measured here", notes)
