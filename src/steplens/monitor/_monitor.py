"""One process's monitor: its entry points, its part in the training loop, and its threads."""

import atexit
import gc
import operator
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any, Literal, NoReturn, TypeVar

from steplens import metrics
from steplens.core import monitoring
from steplens.core.errors import SteplensError
from steplens.core.monitoring import INPUT, OPTIMIZER, PROFILER, MonitorSettings
from steplens.core.versions import Self
from steplens.metrics.profiler_range import enter_range
from steplens.monitor._aggregator import Aggregator, Restart
from steplens.monitor._capture import Capturer
from steplens.monitor._clock import DeviceClock, StepClock, install_phase_hooks
from steplens.monitor._detection import ProgressWatch
from steplens.monitor._device_queue import DeviceQueue, active_framework, fences_for
from steplens.monitor._stacks import format_frames, stop_dumping
from steplens.monitor._writer import FolderWriter
from steplens.monitor.sensors import Sensors
from steplens.record.environment import describe_error, describe_failure, log, log_errors
from steplens.record.hooks import ImportHook, ThreadEndHook, at_child_exit, before_calls, patch
from steplens.record.jax_profiler import JaxProfiler
from steplens.record.recorder import FRAMEWORKS, is_supported, loaded_frameworks
from steplens.record.session import Profiler

_Batch = TypeVar("_Batch")
_MAX_PHASES = 50
_MAX_NAME_LENGTH = 100
_EVALUATION = re.compile(r"(^|[\W_])(eval|val($|[\W_]|idat)|test)", re.IGNORECASE)
_END: Any = object()
_ROUNDS_BETWEEN_READINGS = 3
_PROGRESS_POLL_SECONDS = 2.0
_LATE_PROGRESS_POLL_SECONDS = 0.25
_JOIN_TIMEOUT_SECONDS = 3
_STORE_TIMEOUT_SECONDS = 60
_MAX_PENDING_STEPS = 50_000


class _PhaseTimer:
    __slots__ = ("_clock", "_is_evaluation", "_name", "_ranges")

    def __init__(self, clock: StepClock, name: str) -> None:
        self._clock = clock
        self._name = name
        self._is_evaluation = bool(_EVALUATION.search(name))
        self._ranges: list[Any] = []

    def __enter__(self) -> None:
        if get_ident() == self._clock.thread:
            self._ranges.append(enter_range(self._name))
            self._clock.enter(self._name)
            if self._is_evaluation:
                self._clock.note_evaluation()

    def __exit__(self, *_: object) -> None:
        if get_ident() == self._clock.thread and self._ranges:
            self._clock.leave(self._name)
            if range_ := self._ranges.pop():
                range_.__exit__(None, None, None)


class Monitor:
    """Times a training loop from now on, and captures it when it slows down.

    Steps are found from PyTorch's optimizers or JAX's `StepTraceAnnotation`. With neither, call
    `step` at the end of each. A process has one monitor: a new one closes the last.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] = monitoring.DEFAULT_FOLDER,
        *,
        slowdown: float = MonitorSettings.slowdown,
        patience_seconds: float = MonitorSettings.patience_seconds,
        hang_seconds: float = MonitorSettings.hang_seconds,
        interval_seconds: float = MonitorSettings.interval_seconds,
        captures: int = MonitorSettings.captures,
        capture_steps: int = MonitorSettings.capture_steps,
        capture_mb: float = MonitorSettings.capture_mb,
        log_mb: float = MonitorSettings.log_mb,
        flops_per_step: float | None = None,
        peak_tflops: float | None = None,
        port: int | None = None,
        host: str = MonitorSettings.host,
        first_step: int = 0,
        framework: Literal["torch", "jax"] | None = None,
    ) -> None:
        given = locals()
        own = {each.name: given[each.name] for each in fields(MonitorSettings) if each.metadata}
        settings = MonitorSettings(str(Path(output).expanduser().absolute()), sys.executable, **own)
        if monitoring.VARIABLE in os.environ:
            settings = settings.under(MonitorSettings.from_environment())
        if not (frameworks := loaded_frameworks(framework)) and framework:
            raise SteplensError(f"import {framework} before the monitor is made")
        self._loop = LoopMonitor(settings, _checked_count(first_step, "first_step"))
        self._phases: dict[str, _PhaseTimer] = {}
        for name in frameworks:
            self._loop.watch(name, is_early=False)

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """Ends a step, in which this rank handled so many samples and tokens.

        Once this is called, steps are no longer found in any other way.
        """
        if samples is not None:
            samples = _checked_count(samples, "samples")
        if tokens is not None:
            tokens = _checked_count(tokens, "tokens")
        if self._loop.is_manual:
            self._loop.end_step(1, samples, tokens)
        else:
            self._loop.end_first_marked_step(samples, tokens)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Times a block of the loop's own thread. Time in an inner phase is that phase's alone."""
        if name not in self._phases:
            if not (isinstance(name, str) and name):
                raise TypeError(f"a phase needs a name, not {name!r}")
            if len(self._phases) >= _MAX_PHASES:
                name = "__overflow__"
            self._phases.setdefault(name, _PhaseTimer(self._loop.clock, name[:_MAX_NAME_LENGTH]))
        return self._phases[name]

    def batches(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        """Counts the wait for each item as input. PyTorch's `DataLoader` needs none of this."""
        phase = self.phase(INPUT)
        with phase:
            items = iter(loader)
        while True:
            with phase:
                item = next(items, _END)
            if item is _END:
                return
            self._loop.clock.batches += 1
            yield item

    def close(self) -> None:
        """Says that the loop has ended, so that what follows is no hang. Exiting does the same."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._loop.close(error)


def _checked_count(value: Any, name: str) -> int:
    # Reading a tensor on a GPU would wait for it.
    is_on_host = type(value) is int or not hasattr(value, "is_cuda") or not value.is_cuda
    try:
        if is_on_host and 0 <= (count := operator.index(value)) < 2**62:
            return count
    except TypeError:
        pass
    raise ValueError(f"{name} must be a count on the host, such as len(batch)")


def watch_this_process() -> None:
    """The start-up hook of `steplens monitor`: it acts once PyTorch or JAX is imported."""
    loops: list[LoopMonitor] = []

    def watch(name: str) -> None:
        if not LoopMonitor.current:
            loops.append(LoopMonitor(MonitorSettings.from_environment()))
        if loops and not loops[0].is_over:
            loops[0].watch(name, is_early=True)

    sys.meta_path.insert(0, ImportHook({name: partial(watch, name) for name in FRAMEWORKS}))


class BackgroundThreads:
    """The monitor's threads. The disk and the sensors each have one, since either may block."""

    def __init__(self, aggregator: Aggregator, progress: ProgressWatch) -> None:
        self._progress = progress
        self._settings = aggregator.settings
        self._aggregator = aggregator
        self._writer = FolderWriter(aggregator)
        self._server: metrics.Server | None = None
        self._is_ending = threading.Event()
        self._has_posted = threading.Semaphore(0)
        self._is_last_round = False
        self._aggregating = _start_thread(self._run_aggregator)
        self._writing = _start_thread(self._run_writer)
        self._watching = _start_thread(self._run_progress_watch)
        _start_thread(self._run_sensors)

    def end(self, error: BaseException | None) -> None:
        """Waits a little for the last write, but not for a disk that is blocked."""
        has_trace = bool(self._aggregator.capturer.outcomes)
        self._is_ending.set()
        self._aggregating.join(_JOIN_TIMEOUT_SECONDS)
        self._watching.join(_JOIN_TIMEOUT_SECONDS)
        lines = self._aggregator.lines()
        status = replace(self._aggregator.status(), state="finished", stack=[], is_evaluating=False)
        if error:
            stack = format_frames(reversed(list(traceback.walk_tb(error.__traceback__))))
            status = replace(status, state="failed", error=describe_error(error), stack=stack)
        self._aggregator.metrics.running.set(error is not None)
        self._aggregator.metrics.evaluating.set(False)
        self._writer.post(lines, status)
        self._is_last_round = True
        self._has_posted.release()
        self._writing.join(_STORE_TIMEOUT_SECONDS if has_trace else _JOIN_TIMEOUT_SECONDS)
        stop_dumping()
        if self._server:
            self._server.close()

    def _run_aggregator(self) -> None:
        while True:
            self._writer.post(self._aggregator.lines(), self._aggregator.status())
            self._has_posted.release()
            if self._is_ending.wait(self._settings.interval_seconds):
                return

    def _run_writer(self) -> None:
        is_last = False
        while not is_last:
            self._has_posted.acquire()
            while self._has_posted.acquire(blocking=False):
                pass
            is_last = self._is_last_round
            self._writer.write()
        self._writer.release()

    def _run_progress_watch(self) -> None:
        seconds = _PROGRESS_POLL_SECONDS
        while not self._is_ending.wait(min(seconds, self._settings.interval_seconds)):
            usual_ns, _ = self._aggregator.pauses.usual()
            is_late = self._progress.poll(self._aggregator.waited_ns(), usual_ns)
            seconds = _LATE_PROGRESS_POLL_SECONDS if is_late else _PROGRESS_POLL_SECONDS
        self._progress.stop()

    def _run_sensors(self) -> None:
        self._find_peak()
        while True:
            self._serve()
            self._aggregator.inbox.append(self._aggregator.sensors.read())
            if self._is_ending.wait(_ROUNDS_BETWEEN_READINGS * self._settings.interval_seconds):
                return

    def _find_peak(self) -> None:
        if self._aggregator.peak_tflops or not (names := self._aggregator.sensors.device_names):
            return
        # Under the launcher, the job's Python may lack what the catalogue needs.
        with suppress(ImportError):
            from steplens.devices.hardware import recognise_device

            device = recognise_device(names[0])
            if device and (peak := device.bf16_tflops or device.fp16_tflops):
                self._aggregator.peak_tflops = peak * len(names)

    def _serve(self) -> None:
        """One rank of each machine gets the port, and another takes over if that one ends."""
        if self._settings.port and not self._server:
            with suppress(SteplensError):
                self._server = metrics.serve(self._settings.port, self._settings.host)
            self._aggregator.is_serving = self._server is not None


def _start_thread(loop: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        with log_errors("go on monitoring"):
            loop()

    thread = threading.Thread(target=run, name="steplens-monitor", daemon=True)
    thread.start()
    return thread


class LoopMonitor:
    """Runs in the training thread. It writes nothing and starts no thread until a step ends."""

    current: "LoopMonitor | None" = None
    _aggregator: Aggregator

    def __init__(self, settings: MonitorSettings, first_step: int = 0) -> None:
        if LoopMonitor.current:
            LoopMonitor.current.close()
        LoopMonitor.current = self
        self.is_over = False
        self.is_manual = False
        self.clock = StepClock()
        self._capturer = Capturer()
        self._settings = settings
        self._pid = os.getpid()
        self._undo = ExitStack()
        self._first_step = self._step = self.clock.step = first_step
        self._queue: DeviceQueue | None = None
        self._jax: JaxProfiler | None = None
        self._last_eval_hints = 0
        self._profilers: dict[str, Profiler] = {}
        self._threads: BackgroundThreads | None = None
        self._capture: int | None = None
        """The number of the capture whose overhead is in the current step."""
        if settings.port:
            with suppress(SteplensError):
                metrics.share()

    def watch(self, framework: str, is_early: bool) -> None:
        if not is_supported(framework):
            return
        with log_errors("find the steps"):
            new, watch = FRAMEWORKS[framework]
            self._profilers[framework] = profiler = new()
            if framework == "torch":
                install_phase_hooks(self.clock, self._undo)
            elif isinstance(profiler, JaxProfiler):
                self._jax = profiler
            # Without an optimizer PyTorch's steps would take a hook on every module, for good.
            watch(self, profiler, self._undo, is_early and framework != "torch")

    def tick(self, profiler: Profiler, steps: int = 1) -> None:
        """Ends steps that the hooks found. Several that end at once are counted but not timed."""
        if not self.is_manual:
            self._capturer.profiler = self._capturer.profiler or profiler
            if profiler is self._capturer.profiler:
                self.end_step(steps)

    def yield_to_user_profiler(self) -> None:
        """Stops our profiler because the job starts its own; only one can run at a time."""
        self._capturer.refusal = "the job runs a profiler of its own"
        self._capturer.stop()

    def end_first_marked_step(self, samples: int | None, tokens: int | None) -> None:
        """The script's own steps replace those that were found, which may be parts of them."""
        self.is_manual = True
        if self.is_over or not self._threads:
            self.end_step(1, samples, tokens)
            return
        self._capturer.drop("the script began to mark its own steps")
        self._capture = None
        now_ns = self.clock.end_step(self._step)[0][-1]
        self._step = self.clock.step = self._first_step + 1
        if self._queue:
            self._queue.add(Restart(), now_ns, needs_fence=True, is_profiled=False)
        else:
            self._aggregator.inbox.append(Restart())

    def end_step(self, steps: int, samples: int | None = None, tokens: int | None = None) -> None:
        if self.is_over or not (self._threads or self._start()):
            return
        try:
            self._end_step(steps, samples, tokens)
        except Exception as error:
            log(describe_failure("go on monitoring", error))
            self.close()

    def _end_step(self, steps: int, samples: int | None, tokens: int | None) -> None:
        clock = self.clock
        capturer = self._capturer
        aggregator = self._aggregator
        if OPTIMIZER in clock.open and not self.is_manual:
            clock.leave(OPTIMIZER)
        timed = clock.end_step(self._step)
        aggregator.metrics.steps.increase_by(steps)
        eval_hints = clock.eval_hints
        clock.eval_hints = 0
        if self._jax:
            eval_hints += self._jax.calls
            self._jax.calls = 0
        note = (
            (self._step, self._capture, samples, tokens, eval_hints, *timed) if steps == 1 else None
        )
        self._step += steps
        request = capturer.request if capturer.is_due(self._step) else None
        queue = self._queue
        if len(aggregator.inbox) >= _MAX_PENDING_STEPS or (queue and queue.is_full):
            aggregator.count_lost("steps")
        elif queue:
            needs_fence = request is not None or eval_hints > self._last_eval_hints
            queue.add(note, timed[0][-1], needs_fence, capturer.is_running)
        else:
            aggregator.inbox.append(note)
        clock.step = self._step
        self._last_eval_hints = eval_hints
        self._capture = None
        if request:
            self._capture = request.number
            clock.enter(PROFILER)
            capturer.advance(self._step)
            clock.leave(PROFILER)

    def _start(self) -> bool:
        """Starts the threads after the first step, when rank and device are known. True if so."""
        self.is_over = True
        self._pid = os.getpid()
        capturer = self._capturer
        with log_errors("monitor"):
            if not capturer.profiler and len(self._profilers) == 1:
                (capturer.profiler,) = self._profilers.values()
            if not capturer.profiler:
                capturer.refusal = "it needs torch or jax; with both, choose with framework="
            names = (name for name, each in self._profilers.items() if each is capturer.profiler)
            framework = next(names, None)
            aggregator = Aggregator(self._settings, self.clock, capturer, Sensors(framework))
            self._aggregator = aggregator
            if framework == "torch" and (cuda := sys.modules["torch"].cuda).is_initialized():
                self.clock.device = DeviceClock(cuda, aggregator.inbox.append)
            with log_errors("follow the device"):
                framework = framework or active_framework(self.clock.backward_calls > 0)
                if fences := fences_for(framework):
                    self._queue = DeviceQueue(fences, aggregator.inbox.append)
                    capturer.runs_ahead = True
            gc.callbacks.append(self.clock.on_collection)
            self._undo.callback(gc.callbacks.remove, self.clock.on_collection)
            self._threads = BackgroundThreads(aggregator, ProgressWatch(self.clock, framework))
            self._close_at_exit()
            self.is_over = False
        return not self.is_over

    def _close_at_exit(self) -> None:
        exits: dict[int, SystemExit] = {}
        original_exit = sys.exit

        # Unlike other exceptions, this one leaves no trace for an exit handler to find.
        def exit(status: Any = None, /) -> NoReturn:
            try:
                original_exit(status)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    exits.clear()
                    exits[self._step] = error
                raise

        def close() -> None:
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            self.close(uncaught or exits.get(self._step))

        patch(self._undo, sys, "exit", exit)
        # Handlers run last first, so this comes before the framework shuts down.
        atexit.register(close)
        self._undo.callback(atexit.unregister, close)
        # Ray Train runs the loop in a thread, and kills the process once that has returned.
        if "ray.train" in sys.modules and threading.current_thread() is not threading.main_thread():
            self._undo.callback(ThreadEndHook(lambda: self.close(_ray_error())).cancel)
        # A child of multiprocessing ends while its error is handled.
        if at_child_exit(lambda: self.close(_failure(sys.exc_info()[1]))):
            before_calls(self._undo, traceback, "print_exc", self._on_traceback)

    def _on_traceback(self) -> None:
        """Closes with the error that a multiprocessing child prints; newer Pythons then drop it."""
        if sys._getframe(2).f_globals.get("__name__") == "multiprocessing.process":
            self.close(sys.exc_info()[1])

    @classmethod
    def after_fork(cls) -> None:
        """A forked worker of a loader has no steps; one of a launcher is a rank of its own."""
        if cls.current and cls.current._threads:
            cls.current.is_over = True

    def close(self, error: BaseException | None = None) -> None:
        threads = self._threads
        self._threads = None
        self.is_over = True
        with log_errors("end the monitor"), self._undo:
            if threads and self._pid == os.getpid():
                self._capturer.stop()
                if self._queue:
                    self._queue.close(wait=_failure(error) is None)
                threads.end(_failure(error))


def _ray_error() -> BaseException | None:
    """What Ray Train has caught from this worker's loop, if anything."""
    with suppress(Exception):
        context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        caught = context.execution_context.training_thread_runner.get_error()
        error: BaseException | None = getattr(caught, "_base_exc", caught)
        return error
    return None


def _failure(error: BaseException | None) -> BaseException | None:
    if isinstance(error, SystemExit):
        return _failure(error.__context__) or error if error.code else None
    return error


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LoopMonitor.after_fork)
