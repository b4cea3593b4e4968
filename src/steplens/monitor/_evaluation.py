"""Tells an evaluation from a hang while it runs, and from a slow step once it is over."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import median_low
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from steplens.monitor._clock import Clock, Marks, lengths, marks_of
from steplens.record.torch_profiler import working_device

_RECENT_STEPS = 9
_MIN_RECENT_STEPS = 3
# A pause is longer than a step, so the two together are over this many steps.
_LONG_STEP = 2
# Work that is seen this often in a row, with no backward pass between, is an evaluation.
_MIN_SIGHTINGS = 3
# PyTorch numbers its own hooks from 0.
_HOOK_KEY = -1


class Pauses:
    """Finds the evaluation in a step that is long and has more signs of one than usual."""

    def __init__(self) -> None:
        self._recent = deque[tuple[int, int]](maxlen=_RECENT_STEPS)

    def usual(self) -> tuple[int, int]:
        """The median length and number of signs of the latest steps. Any thread may ask."""
        recent = self._recent.copy() or [(0, 0)]
        return median_low(ns for ns, _ in recent), median_low(signs for _, signs in recent)

    def is_evaluation(self, length_ns: int, signs: int) -> bool:
        usual_ns, usual_signs = self.usual()
        return signs > usual_signs and length_ns > _LONG_STEP * usual_ns

    def pause_in(self, length_ns: int, signs: int) -> int:
        """Of a step that has ended. Long steps in a row are a slowdown, whatever they hold."""
        pause_ns = 0
        if signs and len(self._recent) >= _MIN_RECENT_STEPS:
            last_ns = self._recent[-1][0]
            if length_ns > _LONG_STEP * last_ns and self.is_evaluation(length_ns, signs):
                pause_ns = length_ns - self.usual()[0]
        self._recent.append((length_ns, signs))
        return pause_ns


def without_start(marks: Marks, cut_ns: int) -> Marks:
    """An evaluation follows the update that ended the last step, so it comes first in this one."""
    start_ns = marks[0] + cut_ns
    phases = []
    for name, ns in lengths(marks):
        if ns >= cut_ns:
            phases.append((name, ns - cut_ns))
        cut_ns = max(cut_ns - ns, 0)
    return marks_of(start_ns, phases)


class ProgressWatch:
    """Looks for work inside a step that is late. It costs the other steps nothing."""

    def __init__(self, clock: Clock, framework: str | None) -> None:
        self._clock = clock
        self._framework = framework
        self._hooks: dict[int, Any] = {}
        self._work = 0
        self._newest: Callable[[], object] = lambda: None
        self._last: tuple[object, ...] | None = None
        self._step = clock.step
        self._backward_calls = 0
        self._sightings = 0

    def look(self, waited_ns: int, usual_ns: int) -> bool:
        """Returns whether the step is late."""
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
            self._sightings += 1
            if clock.backward_calls != self._backward_calls:
                self._sightings = 0
            if self._sightings >= _MIN_SIGHTINGS:
                clock.signs += 1
        self._last = reading
        self._backward_calls = clock.backward_calls
        return True

    def stop(self) -> None:
        self._unhook()
        self._last = None
        self._sightings = 0

    def _read(self) -> object:
        """Something that changes when the job works."""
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
        stats = torch.cuda.memory_stats_as_nested_dict(working_device(torch.cuda))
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
