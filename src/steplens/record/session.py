"""Counts steps, and runs a framework's profiler over some of them."""

import gc
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from steplens.core.recording import GC_ANNOTATION, RecordOptions
from steplens.core.units import SECOND, format_time, plural
from steplens.record import folder
from steplens.record.environment import job_settings, log, log_errors
from steplens.record.hooks import ThreadEndHook, at_child_exit

_LONG_EXPORT_NS = 10 * SECOND
# A profiler holds its events in memory, and an evaluation can have millions.
_TIMEOUT_IN_STEPS = 20
_MIN_TIMEOUT_SECONDS = 30


class Profiler(Protocol):
    suffix: str
    warmup_steps: int
    """The number of steps that the profiler runs for before it records."""

    def rank_and_world_size(self) -> tuple[int, int | None]: ...
    def can_switch(self) -> bool:
        """Whether it is safe to start, step or stop the profiler here and now."""

    def start(self, options: RecordOptions, first_step: int) -> None: ...
    def next_step(self) -> None: ...
    def is_full(self) -> bool:
        """Whether the profiler has stopped by itself, because its buffers have overflowed."""

    def end_step(self) -> None:
        """Closes the last step's marker, so that the wait for its work is no part of it."""

    def drain(self) -> bool:
        """Waits for all launched work. False if the framework queues none."""

    def stop(self, scratch: Path) -> Path: ...
    def cancel(self) -> None: ...
    def interrupt(self, act: Callable[[], None]) -> None:
        """Calls `act` soon, where the profiler can be stopped. Any thread may call this."""

    def span(self, name: str) -> AbstractContextManager[Any]: ...
    def settings(self) -> dict[str, object]: ...


class StepListener(Protocol):
    """Receives a script's steps: a recording session or a monitor."""

    is_over: bool

    def tick(self, profiler: Profiler, steps: int = 1) -> None: ...
    def yield_to_user_profiler(self) -> None: ...


class ProfileHooks:
    """What a running profile needs around it, until this is closed.

    It shows garbage collections, and calls `on_thread_end` if the profiled thread ends, after which
    PyTorch's profiler could not be stopped.
    """

    def __init__(self, profiler: Profiler, on_thread_end: Callable[[], None]) -> None:
        self._profiler = profiler
        self._collecting: list[AbstractContextManager[Any]] = []
        self._timer: threading.Timer | None = None
        self._thread_end = ThreadEndHook(on_thread_end)
        gc.callbacks.append(self._mark)

    def set_timeout(self, seconds: float, act: Callable[[], None]) -> None:
        """Calls `act` where the profiler can be stopped, unless this is called again in time."""

        def unless_replaced() -> None:
            if self._timer is timer:
                act()

        self._cancel_timeout()
        self._timer = timer = threading.Timer(seconds, self._profiler.interrupt, [unless_replaced])
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        self._cancel_timeout()
        self._thread_end.cancel()
        with suppress(ValueError):
            gc.callbacks.remove(self._mark)

    def _cancel_timeout(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _mark(self, phase: str, _: object) -> None:
        with suppress(Exception):
            if phase == "start":
                self._collecting.append(self._profiler.span(GC_ANNOTATION))
                self._collecting[-1].__enter__()
            elif self._collecting:
                self._collecting.pop().__exit__(None, None, None)


class RecordingSession:
    """One process's recording. `tick` is called at the end of every step.

    Steps are timed in three stretches: before, during and after the profile. Where the host runs
    ahead, it waits for the device at both ends of a stretch and nowhere between.
    """

    def __init__(self, options: RecordOptions) -> None:
        self.options = options
        self.is_over = False
        self._pid = os.getpid()
        self._ticks = 0
        self._source: Profiler | None = None
        self._profiler: Profiler | None = None
        """The source, while it runs."""
        self._times: dict[str, list[int]] = {"before": [], "during": [], "after": []}
        self._facts: dict[str, Any] | None = None
        self._has_saved = False
        self._runs_ahead = False
        self._claim: folder.FolderClaim | None = None
        self._place: tuple[int, int | None] = (0, None)
        """The rank and the world size, which a job that has shut down no longer knows."""
        self._lock = threading.RLock()

    def tick(self, profiler: Profiler, steps: int = 1) -> None:
        """Advances the recording by the `steps` that have ended since the last call."""
        if self.is_over:
            return
        if os.getpid() != self._pid:
            # A forked worker of a loader has no steps; one of a launcher is a rank of its own.
            self.is_over = bool(self._ticks)
            self._pid = os.getpid()
            self._lock = threading.RLock()
        # A step of another thread is dropped, so that it never waits for an export.
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._tick(profiler, steps)
        finally:
            self._lock.release()

    def _tick(self, profiler: Profiler, steps: int) -> None:
        was_over = self.is_over
        self.is_over = True
        with log_errors("record"):
            # In a job that uses both frameworks, the steps are of the first to end one.
            self._source = self._source or profiler
            if was_over or profiler is not self._source or not profiler.can_switch():
                self.is_over = was_over
                return
            self._ticks += steps
            self.is_over = self._advance(profiler)
        if self.is_over and self._profiler:
            self.close()

    def reset_steps(self) -> None:
        """Starts counting again when the script marks its own steps, replacing what is recorded."""
        profiler = self._profiler
        self._profiler = None
        if profiler:
            with log_errors("record"):
                self._hooks.close()
                profiler.cancel()
        if self._facts:
            self.is_over = False
            self._facts = None
        self._ticks = 0
        self._times = {when: [] for when in self._times}

    def _advance(self, profiler: Profiler) -> bool:
        """Handles the end of one step. Returns True when the recording is finished."""
        if self._facts:
            after = self._times["after"]
            is_done = len(after) >= self.options.steps
            after.append(self._now(profiler, drain=is_done or not after))
            if is_done:
                self._write_facts()
            return is_done
        if not self._profiler:
            return self._warm_up(profiler)
        during = self._times["during"]
        if self._ticks >= profiler.warmup_steps + self.options.steps:
            profiler.end_step()
            during.append(self._now(profiler, drain=True))
            self._save()
        else:
            # The profiler waits for the device before its first step, and only then.
            profiler.next_step()
            if profiler.is_full():
                log("the profiler's buffers are full, so the recording ends; record fewer --steps")
                return True
            self._set_timeout()
            if self._ticks >= profiler.warmup_steps:
                during.append(time.perf_counter_ns())
        return False

    def _warm_up(self, profiler: Profiler) -> bool:
        """Starts the profiler when it is time. True if this rank is not recorded."""
        rank, world_size = profiler.rank_and_world_size()
        is_due = self._ticks >= self.options.warmup
        if not self.options.wants(rank):
            return is_due
        before = self._times["before"]
        before.append(self._now(profiler, drain=is_due or not before))
        if not is_due:
            return False
        if not self._claim:
            self._claim = folder.claim_folder(Path(self.options.output), "record", rank, world_size)
            at_child_exit(self.close)
            if self._claim.is_first:
                folder.archive_earlier(self._claim.folder)
        self._place = rank, world_size
        profiler.start(self.options, self._ticks)
        self._profiler = profiler
        self._ticks = 0
        self._hooks = ProfileHooks(profiler, self.close)
        if not profiler.warmup_steps:
            self._set_timeout()
            self._times["during"].append(time.perf_counter_ns())
        return False

    def _set_timeout(self) -> None:
        """Ends the recording if a step runs far longer than those before it."""

        def end() -> None:
            log("a step runs far longer than the others, so the recording ends in it")
            self.close()

        lengths = self._lengths(self._times["before"]) + self._lengths(self._times["during"])
        # With one step of warm-up, nothing says yet what is usual.
        if lengths:
            # A host that runs ahead may wait in one step for the work of all before it.
            steps = _TIMEOUT_IN_STEPS + self._ticks
            self._hooks.set_timeout(max(steps * max(lengths) / SECOND, _MIN_TIMEOUT_SECONDS), end)

    def _now(self, profiler: Profiler, drain: bool) -> int:
        if drain and profiler.drain():
            self._runs_ahead = True
        return time.perf_counter_ns()

    def release(self) -> None:
        """Releases the claim on the folder."""
        if self._claim:
            self._claim.release()

    def yield_to_user_profiler(self) -> None:
        """Stops our profiler because the job starts its own; only one can run at a time."""
        if not (self.is_over or self._profiler or self._facts):
            self.is_over = True
            log("nothing was recorded: the job runs a profiler of its own")
        self.close()

    def close(self, if_no_steps: str | None = None) -> None:
        """Saves what was recorded, or logs why there is nothing."""
        if os.getpid() != self._pid:
            return
        with self._lock, log_errors("save the recording"):
            was_over = self.is_over
            self.is_over = True
            if self._profiler:
                self._profiler.end_step()
                self._drop_launch_times("during")
                self._save()
            elif self._facts and not was_over:
                self._drop_launch_times("after")
                self._write_facts()
            elif not was_over and (if_no_steps or self._ticks):
                steps = plural(self._ticks, "step")
                short = f"the job ended after {steps}, in warm-up; lower --warmup"
                log(f"nothing was recorded: {short if self._ticks else if_no_steps}")

    def _drop_launch_times(self, stretch: str) -> None:
        """Drops the times of a stretch that the job cut short: its last device work is untimed."""
        if self._runs_ahead:
            self._times[stretch].clear()

    def _save(self) -> None:
        profiler = self._profiler
        self._profiler = None
        assert profiler and self._claim
        self._hooks.close()
        rank, world_size = self._place
        started = time.perf_counter_ns()
        path = self._claim.folder / f"rank{rank}{profiler.suffix}"
        with tempfile.TemporaryDirectory() as scratch:
            trace = profiler.stop(Path(scratch))
            if not self._has_saved:
                folder.archive_earlier(path.parent, str(rank))
            folder.store_trace(trace, path)
            self._has_saved = True
        export_ns = time.perf_counter_ns() - started
        steps = max(self._ticks - profiler.warmup_steps, 0)
        self._facts = {"rank": rank, "world_size": world_size}
        self._facts |= {"settings": job_settings(profiler.settings()), "export_ns": export_ns}
        self._write_facts()
        advice = "; record fewer --steps to shorten that" if export_ns > _LONG_EXPORT_NS else ""
        took = format_time(export_ns)
        log(f"recorded {plural(steps, 'step')} to {path}; writing took {took}{advice}")

    def _write_facts(self) -> None:
        assert self._facts and self._claim
        lengths = {when: self._lengths(times) for when, times in self._times.items()}
        unprofiled = lengths["before"] + lengths["after"]
        figures = {}
        if unprofiled:
            # A mean may hold a compilation or an evaluation, so the lower of the two counts.
            typical = min if self._runs_ahead else statistics.median_low
            figures["unprofiled_step_ns"] = typical(unprofiled)
        if lengths["during"]:
            figures["profiled_step_ns"] = statistics.median_low(lengths["during"])
            # Noise makes some steps slow, and a profiler's overhead all of them.
            figures["quickest_profiled_step_ns"] = min(lengths["during"])
        folder.store_metadata(self._claim.folder, self._facts | figures)

    def _lengths(self, times: list[int]) -> list[int]:
        """Each step of a stretch, or only their mean if the times inside it are of launches."""
        if self._runs_ahead and len(times) > 1:
            return [(times[-1] - times[0]) // (len(times) - 1)]
        return [end - start for start, end in pairwise(times)]
