"""Detects lasting slowdowns, the overhead that a capture leaves, and evaluations."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import median, median_low
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from steplens.monitor._clock import Marks, StepClock, marks_from_phases, phase_durations
from steplens.record.torch_profiler import active_device

_BLOCKS = 5
_MIN_BLOCK_STEPS = 3
_MAX_USUAL = 30
# Three standard deviations, in median absolute deviations.
_NOISE = 3 * 1.4826
_STEPS_AROUND_CAPTURE = 100
_MIN_AFTER = 20
_RECENT_STEPS = 9
_MIN_RECENT_STEPS = 3
# A pause is longer than a step, so the two together are over this many steps.
_LONG_STEP = 2
# Work that is seen this often in a row, with no backward pass between, is an evaluation.
_MIN_PROGRESS_POLLS = 3
# PyTorch numbers its own hooks from 0.
_HOOK_KEY = -1


class SlowdownDetector:
    """Steps are slow when each of the last five blocks of them is slower than usual.

    A block gives its mean, which holds when the host runs ahead and catches up every few steps.
    A checkpoint or an evaluation spoils one block and not all five.
    """

    def __init__(self, slowdown: float, patience_ns: float) -> None:
        self._min_ratio = 1 + slowdown
        self._block_ns = patience_ns / _BLOCKS
        self._total = self._count = 0
        self._is_warm = False
        self._recent = deque[float](maxlen=_BLOCKS)
        self.block_steps = deque[int](maxlen=_BLOCKS)
        self._usual: list[float] = []
        self.usual_ns: float | None = None
        self.ratio: float | None = None
        """The recent step time divided by the usual one."""
        self.limit = self._min_ratio
        self.is_slow = False
        self.is_healthy = True

    @property
    def quickest_ns(self) -> float | None:
        return min(self._recent.copy(), default=None)

    def add(self, step_ns: int) -> None:
        self._total += step_ns
        self._count += 1
        # After a long step, a host that runs ahead has just caught up.
        is_even = step_ns * self._count >= self._total or self._total >= 2 * self._block_ns
        if is_even and self._total >= self._block_ns and self._count >= _MIN_BLOCK_STEPS:
            # The first block has the compiling and the tuning.
            if self._is_warm:
                self.block_steps.append(self._count)
                self._judge(self._total / self._count)
            self._is_warm = True
            self._total = 0
            self._count = 0

    def _judge(self, mean: float) -> None:
        self._recent.append(mean)
        if self.usual_ns and max(self._recent) * self.limit < self.usual_ns:
            self._usual = list(self._recent)
        # What is usual then stays put, or a slow creep would become usual.
        elif len(self._usual) < _MAX_USUAL and mean <= (self.usual_ns or mean) * self.limit:
            self._usual.append(mean)
        if len(self._usual) < _BLOCKS or not (usual := median(self._usual)):
            return
        spread = median(abs(each - usual) for each in self._usual) / usual
        self.ratio = median(self._recent) / usual
        self.usual_ns = usual
        self.limit = max(self._min_ratio, 1 + _NOISE * spread)
        slow = [each > usual * self.limit for each in self._recent]
        self.is_slow = all(slow) or (self.is_slow and self.ratio > (1 + self.limit) / 2)
        self.is_healthy = not (self.is_slow or any(slow))


class CaptureOverhead:
    """Compares the steps before and after each capture: a profiler can slow a job for good."""

    def __init__(self) -> None:
        self._steps = deque[int](maxlen=_STEPS_AROUND_CAPTURE)
        self._capture = 0
        self._before = 0.0
        self.changes: dict[str, float] = {}
        """For each capture's number, the median step after it over the one before, less 1."""

    def add(self, step_ns: int) -> None:
        self._steps.append(step_ns)
        if self._before and len(self._steps) % _MIN_AFTER == 0:
            self.changes[str(self._capture)] = median(self._steps) / self._before - 1
            if len(self._steps) == _STEPS_AROUND_CAPTURE:
                self._before = 0

    def add_profiled(self, capture: int, detector: SlowdownDetector) -> None:
        if capture != self._capture:
            # The steps before a slowdown began say nothing about its capture.
            alike = list(self._steps)[-sum(detector.block_steps) if detector.is_slow else 0 :]
            usual = median(alike or [0])
            latest = median(alike[-_BLOCKS:] or [0])
            self._capture = capture
            self._before = latest if latest > usual * detector.limit else usual
            self._steps.clear()


class PauseDetector:
    """Finds the evaluation in a step that is long and has more hints of one than usual."""

    def __init__(self) -> None:
        self._recent = deque[tuple[int, int]](maxlen=_RECENT_STEPS)

    def usual(self) -> tuple[int, int]:
        """The median length and number of evaluation hints of the latest steps. Thread-safe."""
        lengths, hints = zip(*(self._recent.copy() or [(0, 0)]), strict=True)
        return median_low(lengths), median_low(hints)

    def is_evaluation(self, length_ns: int, eval_hints: int) -> bool:
        usual_ns, usual_hints = self.usual()
        return eval_hints > usual_hints and length_ns > _LONG_STEP * usual_ns

    def pause_in(self, length_ns: int, eval_hints: int) -> int:
        """The evaluation time in a finished step. Long steps in a row are a slowdown instead."""
        pause_ns = 0
        if eval_hints and len(self._recent) >= _MIN_RECENT_STEPS:
            last_ns = self._recent[-1][0]
            if length_ns > _LONG_STEP * last_ns and self.is_evaluation(length_ns, eval_hints):
                pause_ns = length_ns - self.usual()[0]
        self._recent.append((length_ns, eval_hints))
        return pause_ns


def trim_start(marks: Marks, cut_ns: int) -> Marks:
    """Removes a step's first `cut_ns`, where an evaluation after the last update falls."""
    start_ns = marks[0] + cut_ns
    phases = []
    for name, ns in phase_durations(marks):
        if ns >= cut_ns:
            phases.append((name, ns - cut_ns))
        cut_ns = max(cut_ns - ns, 0)
    return marks_from_phases(start_ns, phases)


class ProgressWatch:
    """Looks for work inside a step that is late. It costs the other steps nothing."""

    def __init__(self, clock: StepClock, framework: str | None) -> None:
        self._clock = clock
        self._framework = framework
        self._hooks: dict[int, Any] = {}
        self._work = 0
        self._newest: Callable[[], object] = lambda: None
        self._last: tuple[object, ...] | None = None
        self._step = clock.step
        self._backward_calls = 0
        self._progress_polls = 0

    def poll(self, waited_ns: int, usual_ns: int) -> bool:
        """Records any progress in the current step, and returns whether the step is late."""
        clock = self._clock
        is_late = waited_ns > _LONG_STEP * usual_ns
        if not is_late or clock.step != self._step:
            self.stop()
            self._step = clock.step
        if not is_late:
            return False
        reading = (clock.batches, self._read())
        if self._last is not None and reading != self._last:
            clock.progress_ns = perf_counter_ns()
            self._progress_polls += 1
            if clock.backward_calls != self._backward_calls:
                self._progress_polls = 0
            if self._progress_polls >= _MIN_PROGRESS_POLLS:
                clock.eval_hints += 1
        self._last = reading
        self._backward_calls = clock.backward_calls
        return True

    def stop(self) -> None:
        self._unhook()
        self._last = None
        self._progress_polls = 0

    def _read(self) -> object:
        """A value that changes whenever the job does work."""
        with suppress(Exception):
            if self._framework == "torch":
                return self._read_torch(sys.modules["torch"])
            if self._framework == "jax":
                return self._read_jax(sys.modules["jax"])
        return None

    def _read_jax(self, jax: Any) -> int:
        if (arrays := jax.live_arrays()) and arrays[0] is not self._newest():
            self._newest = weakref.ref(arrays[0])
            self._work += 1
        return self._work

    def _read_torch(self, torch: Any) -> int:
        dynamo = sys.modules.get("torch._dynamo.convert_frame")
        if not getattr(dynamo, "FRAME_COUNTER", 0):
            self._hook_next_call(torch)
            return self._work
        # A hook on modules would make compiled code compile again.
        self._unhook()
        if not torch.cuda.is_initialized():
            return 0
        stats = torch.cuda.memory_stats_as_nested_dict(active_device(torch.cuda))
        return int(stats["allocation"]["all"]["allocated"])

    def _hook_next_call(self, torch: Any) -> None:
        def before_module(*_: object) -> None:
            if not torch.compiler.is_dynamo_compiling() and get_ident() == self._clock.thread:
                self._work += 1
                self._unhook()

        self._hooks = torch.nn.modules.module._global_forward_pre_hooks
        self._hooks[_HOOK_KEY] = before_module

    def _unhook(self) -> None:
        self._hooks.pop(_HOOK_KEY, None)
