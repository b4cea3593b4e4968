"""Times steps and their phases, on the host and with CUDA events, inside the training loop."""

import functools
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import pairwise
from operator import sub
from threading import get_ident
from time import perf_counter_ns
from typing import Any, NamedTuple

from steplens.core.monitoring import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, WAIT
from steplens.core.units import MS
from steplens.record.hooks import before_calls, patch
from steplens.record.torch_profiler import active_device

# An event costs microseconds, so quick steps are sampled.
_SAMPLE_INTERVAL_NS = 250 * MS
_MAX_WAITING = 16
_MAX_MARKS = 1000
_MAX_PHASE_DEPTH = 64
_MAX_PAUSES = 16
_LONG_PAUSE_NS = 1_000_000

Marks = list[Any]
"""Alternating times in nanoseconds and the names of the phases that began at them."""
StepRecord = tuple[int, int | None, int | None, int | None, int, Marks, int, list[tuple[int, int]]]
"""A step's number, capture, samples, tokens and evaluation hints, then `end_step`'s result."""


class DevicePhases(NamedTuple):
    step: int
    phases: dict[str, int]


class DeviceClock:
    """Times phases with CUDA events, read in the loop so as not to break a graph capture."""

    def __init__(self, cuda: Any, report: Callable[[DevicePhases], None]) -> None:
        self._cuda = cuda
        self._report = report
        self._device = active_device(cuda)
        self._events: list[Any] = []
        """The current step's events; empty if this step is not sampled."""
        self._waiting = deque[tuple[int, list[str], list[Any]]]()
        self._next_ns: float = 0

    def mark(self) -> None:
        if self._events:
            self._events = [*self._events, event] if (event := self._recorded()) else []

    def skip_step(self) -> None:
        self._events = []

    def end_step(self, number: int, phases: list[str], now_ns: int) -> None:
        is_due = now_ns >= self._next_ns and len(self._waiting) < _MAX_WAITING
        event = self._recorded() if self._events or is_due else None
        if event and self._events:
            self._waiting.append((number, phases, [*self._events, event]))
        self._events = [event] if event and is_due else []
        if self._events:
            self._next_ns = now_ns + _SAMPLE_INTERVAL_NS
        if self._waiting:
            self._read_passed()

    def _recorded(self) -> Any:
        try:
            if self._cuda.is_current_stream_capturing():
                return None
            event = self._cuda.Event(enable_timing=True)
            event.record(self._cuda.current_stream(self._device))
        except RuntimeError:
            # The job's own next call will raise it, with the right traceback.
            return None
        return event

    def _read_passed(self) -> None:
        try:
            if self._cuda.is_current_stream_capturing():
                return
            while self._waiting and self._waiting[0][2][-1].query():
                number, phases, events = self._waiting.popleft()
                totals = Counter[str]()
                for name, (start, end) in zip(phases, pairwise(events), strict=True):
                    totals[name] += round(start.elapsed_time(end) * MS)
                # Less than nothing means that the events lay on different streams.
                if min(totals.values()) >= 0:
                    self._report(DevicePhases(number, totals))
        except (RuntimeError, ValueError):
            self._waiting.clear()


def marks_from_phases(start_ns: int, phases: Iterable[tuple[str, int]]) -> Marks:
    marks: Marks = [start_ns]
    for name, ns in phases:
        marks += name, marks[-1] + ns
    return marks


def phase_durations(marks: Marks) -> list[tuple[str, int]]:
    return list(zip(marks[1::2], map(sub, marks[2::2], marks[::2]), strict=False))


def phase_totals(phases: Iterable[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, ns in phases:
        found[name] = found.get(name, 0) + ns
    return found


class StepClock:
    """At each instant the step is in one phase, the innermost, so the phases add up to it.

    After a step's real work the caches are cold and each call costs microseconds, so the methods
    repeat two lines rather than share them.
    """

    def __init__(self) -> None:
        self.thread = get_ident()
        self.device: DeviceClock | None = None
        self.open = [OTHER]
        self.step = 0
        """The number of the step that the host is in."""
        self.progress_ns = 0
        """When work was last seen inside a step, which shows that a long one is no hang."""
        self.eval_hints = 0
        """Counts what is typical of an evaluation in this step, such as `Module.eval` calls."""
        self.batches = 0
        self.backward_calls = 0
        self.marks: Marks = [perf_counter_ns(), OTHER]
        self._gc_ns = self._gc_start = 0
        self._pauses: list[tuple[int, int]] = []

    def enter(self, name: str) -> None:
        if get_ident() == self.thread:
            self.open.append(name)
            self.marks += perf_counter_ns(), name
            if self.device:
                self.device.mark()
            if len(self.marks) > _MAX_MARKS:
                self._fold()

    def leave(self, name: str) -> None:
        """Leaves a phase, and any phase that an exception has left open inside it."""
        if get_ident() == self.thread and name in (names := self.open) and len(names) > 1:
            while names.pop() != name and len(names) > 1:
                pass
            self.marks += perf_counter_ns(), names[-1]
            if self.device:
                self.device.mark()

    def switch_to(self, name: str) -> None:
        """Switches to a phase until the next mark. A thread that the loop waits for may call it."""
        self.marks += perf_counter_ns(), name
        if self.device:
            self.device.mark()

    def end_step(self, number: int) -> tuple[Marks, int, list[tuple[int, int]]]:
        """Returns the step's marks, its GC time, and each long GC pause as (start, length)."""
        now = perf_counter_ns()
        self.thread = get_ident()
        (marks := self.marks).append(now)
        timed = marks, self._gc_ns, self._pauses
        self.marks = [now, self.open[-1]]
        self._gc_ns = 0
        self._pauses = []
        if self.device:
            self.device.end_step(number, marks[1::2], now)
        return timed

    def note_evaluation(self) -> None:
        self.eval_hints += 1
        self.progress_ns = perf_counter_ns()

    def on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._gc_start = perf_counter_ns()
        elif self._gc_start:
            pause = perf_counter_ns() - self._gc_start
            self._gc_ns += pause
            if pause >= _LONG_PAUSE_NS and len(self._pauses) < _MAX_PAUSES:
                self._pauses.append((self._gc_start, pause))

    def _fold(self) -> None:
        """Merges the marks by phase, to bound an evaluation's many. Only their order is lost."""
        marks = marks_from_phases(self.marks[0], phase_totals(phase_durations(self.marks)).items())
        self.marks = [*marks, self.marks[-1]]
        del self.open[1:-_MAX_PHASE_DEPTH]
        if self.device:
            self.device.skip_step()


def install_phase_hooks(clock: StepClock, undo: ExitStack) -> None:
    """Hooks loaders, backward and optimizers. Forward is inferred: module hooks are too slow."""
    torch: Any = sys.modules["torch"]
    is_compiling = torch.compiler.is_dynamo_compiling
    distributed = torch.distributed
    engine = torch.autograd.Variable._execution_engine
    has_gradients = torch.is_grad_enabled
    original_backward = torch.autograd.backward
    in_backward = has_peers = False
    on_last_gradient = functools.partial(clock.switch_to, WAIT)

    def time_as_input(owner: type, name: str) -> None:
        original = getattr(owner, name)

        def load(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            clock.enter(INPUT)
            if get_ident() == clock.thread:
                clock.batches += 1
                if not has_gradients():
                    clock.eval_hints += 1
            try:
                return original(*args, **kwargs)
            finally:
                clock.leave(INPUT)

        patch(undo, owner, name, load)

    def on_first_gradient(_: object) -> None:
        # Callbacks run in order once the last gradient is made, and DDP's and FSDP's then wait.
        if in_backward:
            engine.queue_callback(on_last_gradient)

    hooks_of_loss = OrderedDict({"steplens": on_first_gradient})

    def backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal in_backward, has_peers
        if is_compiling() or in_backward or get_ident() != clock.thread:
            return original_backward(*args, **kwargs)
        # Lightning runs forward and backward inside the optimizer's step.
        if clock.marks[-1] in (OTHER, OPTIMIZER):
            clock.marks[-1] = FORWARD
        has_peers = has_peers or (distributed.is_available() and distributed.is_initialized())
        hooked = _hook_loss(args[0], hooks_of_loss) if has_peers and args else None
        in_backward = True
        clock.backward_calls += 1
        clock.enter(BACKWARD)
        try:
            return original_backward(*args, **kwargs)
        finally:
            clock.leave(BACKWARD)
            in_backward = False
            if hooked is not None:
                hooked._backward_hooks = None

    def before_update(*_: object) -> None:
        if not is_compiling():
            clock.enter(OPTIMIZER)

    def after_update(*_: object) -> None:
        if not is_compiling():
            clock.leave(OPTIMIZER)

    def before_eval() -> None:
        if not is_compiling():
            clock.eval_hints += 1

    before_calls(undo, torch.nn.Module, "eval", before_eval)
    time_as_input(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
    # Starting an epoch's workers is waiting for input too.
    time_as_input(torch.utils.data.dataloader.DataLoader, "__iter__")
    patch(undo, torch.autograd, "backward", backward)
    hooks = sys.modules["torch.optim.optimizer"]
    undo.callback(hooks.register_optimizer_step_pre_hook(before_update).remove)
    undo.callback(hooks.register_optimizer_step_post_hook(after_update).remove)


def _hook_loss(loss: Any, hooks: dict[str, Any]) -> Any:
    """What `register_hook` does, at a third of its cost. None if the loss is not hooked."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    try:
        if loss._backward_hooks is None and not (compiled and compiled.compiled_autograd_enabled):
            register = loss.grad_fn._register_hook_dict
            loss._backward_hooks = hooks
            register(loss)
            return loss
    except (AttributeError, RuntimeError, TypeError):
        pass  # Several losses, a leaf, or a PyTorch that does it otherwise.
    return None
