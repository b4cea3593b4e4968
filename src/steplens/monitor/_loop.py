"""One process's monitor, as the training loop meets it."""

import atexit
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from steplens import metrics
from steplens.core.errors import SteplensError
from steplens.core.monitoring import OPTIMIZER, PROFILER, Settings
from steplens.monitor._background import Background
from steplens.monitor._capture import Capturer
from steplens.monitor._clock import Clock
from steplens.monitor._cuda import DeviceClock
from steplens.monitor._device_queue import DeviceQueue
from steplens.monitor._digest import Digest, Restart
from steplens.monitor._evaluation import ProgressWatch
from steplens.monitor._fences import fences_for, working_framework
from steplens.monitor._phases import watch_phases
from steplens.monitor._sensors import Sensors
from steplens.record.facts import launched_as
from steplens.record.hooks import before_calls, replaced
from steplens.record.jax_profiler import JaxProfiler
from steplens.record.messages import harmlessly
from steplens.record.recorder import FRAMEWORKS
from steplens.record.session import Profiler

_MAX_UNDIGESTED = 50_000


class Loop:
    """Nothing is written, and no thread runs, until the first step has ended."""

    current: "Loop | None" = None

    def __init__(self, settings: Settings, first_step: int = 0) -> None:
        if Loop.current:
            Loop.current.close()
        Loop.current, self.is_over, self.is_manual = self, False, False
        self.clock, self._capturer = Clock(), Capturer()
        self._settings, self._pid, self._undo = settings, os.getpid(), ExitStack()
        self._first_step = self._step = self.clock.step = first_step
        self._queue: DeviceQueue | None = None
        self._jax: JaxProfiler | None = None
        self._last_signs = 0
        self._profilers: dict[str, Profiler] = {}
        self._running: tuple[Digest, Background] | None = None
        self._capture: int | None = None
        """The one that the present step pays for."""
        if settings.port:
            with suppress(SteplensError):
                metrics.share()

    def watch(self, framework: str, is_early: bool) -> None:
        with harmlessly("find the steps"):
            new, watch = FRAMEWORKS[framework]
            self._profilers[framework] = profiler = new()
            if framework == "torch":
                watch_phases(self.clock, self._undo)
            elif isinstance(profiler, JaxProfiler):
                self._jax = profiler
            # Without an optimizer PyTorch's steps would take a hook on every module, for good.
            watch(self, profiler, self._undo, is_early and framework != "torch")

    def tick(self, profiler: Profiler, steps: int = 1) -> None:
        """Hears of steps that were found. Several at once were not timed one by one."""
        if not self.is_manual:
            self._capturer.profiler = self._capturer.profiler or profiler
            self.end_step(steps)

    def give_way(self) -> None:
        """Only one profiler can run, and the job's own comes first."""
        self._capturer.refusal = "the job runs a profiler of its own"
        self._capturer.stop()

    def end_first_marked_step(self, samples: int | None, tokens: int | None) -> None:
        """The script's own steps replace those that were found, which may be parts of them."""
        self.is_manual = True
        if self.is_over or not self._running:
            self.end_step(1, samples, tokens)
            return
        self._capturer.drop("the script began to mark its own steps")
        self._capture = None
        digest = self._running[0]
        now_ns = self.clock.end_step(self._step)[0][-1]
        self._step = self.clock.step = self._first_step + 1
        if self._queue:
            self._queue.add(Restart(), now_ns, needs_fence=True, is_profiled=False)
        else:
            digest.inbox.append(Restart())

    def end_step(
        self, steps: int = 1, samples: int | None = None, tokens: int | None = None
    ) -> None:
        if self.is_over or not (self._running or self._start()):
            return
        assert self._running
        clock, capturer, digest = self.clock, self._capturer, self._running[0]
        if OPTIMIZER in clock.open and not self.is_manual:
            clock.leave(OPTIMIZER)
        timed = clock.end_step(self._step)
        digest.exported.steps.increase_by(steps)
        signs = clock.signs
        clock.signs = 0
        if self._jax:
            signs += self._jax.calls
            self._jax.calls = 0
        note = (self._step, self._capture, samples, tokens, signs, *timed) if steps == 1 else None
        self._step += steps
        request = capturer.wanted if capturer.is_due(self._step) else None
        queue = self._queue
        if len(digest.inbox) >= _MAX_UNDIGESTED or (queue and queue.is_full):
            digest.lose("steps")
        elif queue:
            needs_fence = request is not None or signs > self._last_signs
            queue.add(note, timed[0][-1], needs_fence, capturer.is_running)
        else:
            digest.inbox.append(note)
        clock.step = self._step
        self._last_signs = signs
        self._capture = None
        if request:
            self._capture = request.number
            clock.enter(PROFILER)
            capturer.advance(self._step)
            clock.leave(PROFILER)

    def _start(self) -> bool:
        """By now the process knows its rank and its device."""
        self.is_over, self._pid, capturer = True, os.getpid(), self._capturer
        with harmlessly("monitor"):
            if not capturer.profiler and len(self._profilers) == 1:
                (capturer.profiler,) = self._profilers.values()
            if not capturer.profiler:
                capturer.refusal = "it needs torch or jax; with both, choose with framework="
            names = (name for name, each in self._profilers.items() if each is capturer.profiler)
            framework = next(names, None)
            place = capturer.profiler.place() if capturer.profiler else launched_as()
            digest = Digest(self._settings, place, self.clock, capturer, Sensors(framework))
            if framework == "torch" and (cuda := sys.modules["torch"].cuda).is_initialized():
                self.clock.device = DeviceClock(cuda, digest.inbox.append)
            with harmlessly("follow the device"):
                framework = framework or working_framework(self.clock.backward_calls > 0)
                if fences := fences_for(framework):
                    self._queue = DeviceQueue(fences, digest.inbox.append)
                    capturer.runs_ahead = True
            gc.callbacks.append(self.clock.on_collection)
            self._undo.callback(gc.callbacks.remove, self.clock.on_collection)
            progress = ProgressWatch(self.clock, framework)
            self._running = digest, Background(self._settings, digest, capturer, progress)
            self._close_at_exit()
            self.is_over = False
        return not self.is_over

    def _close_at_exit(self) -> None:
        exits: dict[int, SystemExit] = {}

        # Unlike other exceptions, this one leaves no trace for an exit handler to find.
        def exiting(original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
            def exit(status: object = None, /) -> NoReturn:
                try:
                    original(status)
                except SystemExit as error:
                    if threading.current_thread() is threading.main_thread():
                        exits.clear()
                        exits[self._step] = error
                    raise

            return exit

        def close() -> None:
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            self.close(uncaught or exits.get(self._step))

        self._undo.enter_context(replaced(sys, "exit", exiting))

        # Handlers run last first, so this comes before the framework shuts down.
        atexit.register(close)
        self._undo.callback(atexit.unregister, close)
        # A child of multiprocessing ends without running those, and while its error is handled.
        if (family := sys.modules.get("multiprocessing")) and family.parent_process():
            from multiprocessing.util import Finalize

            Finalize(None, lambda: self.close(_failure(sys.exception())), exitpriority=0)
            self._undo.enter_context(before_calls(traceback, "print_exc", self._on_traceback))

    def _on_traceback(self) -> None:
        """On newer Pythons such a child ends later, and only its printing shows the error."""
        if sys._getframe(2).f_globals.get("__name__") == "multiprocessing.process":
            self.close(sys.exception())

    @classmethod
    def after_fork(cls) -> None:
        """A forked worker of a loader has no steps; one of a launcher is a rank of its own."""
        if cls.current and cls.current._running:
            cls.current.is_over = True

    def close(self, error: BaseException | None = None) -> None:
        running, self._running, self.is_over = self._running, None, True
        with harmlessly("end the monitor"), self._undo:
            if running and self._pid == os.getpid():
                self._capturer.stop()
                if self._queue:
                    self._queue.close(wait=_failure(error) is None)
                running[1].end(_failure(error))


def _failure(error: BaseException | None) -> BaseException | None:
    if isinstance(error, SystemExit):
        return _failure(error.__context__) or error if error.code else None
    return error


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Loop.after_fork)
