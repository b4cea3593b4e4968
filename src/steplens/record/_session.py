"""Counts steps, and runs a framework's profiler over some of them."""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

from steplens.core.recording import COLLECTION, Options
from steplens.core.units import SECOND, format_time, plural
from steplens.record._facts import settings
from steplens.record._folder import set_aside, store_facts, store_trace
from steplens.record._messages import harmlessly, say

_LONG_EXPORT = 10 * SECOND


class Profiler(Protocol):
    suffix: str
    lead_in: int
    """Steps that it must run for before it records."""

    def place(self) -> tuple[int, int | None]: ...
    def start(self, options: Options, first_step: int) -> None: ...
    def next_step(self) -> None: ...
    def stop(self, scratch: Path) -> Path: ...
    def cancel(self) -> None: ...
    def interrupt(self, act: Callable[[], None]) -> None:
        """From any thread. Calls `act` soon, where the profiler can be stopped."""

    def span(self, name: str) -> AbstractContextManager[Any]: ...
    def settings(self) -> dict[str, object]: ...


class Listener(Protocol):
    """Whoever is told of a script's steps."""

    is_over: bool

    def tick(self, profiler: Profiler, steps: int = 1) -> None: ...
    def give_way(self) -> None: ...


class CollectionMarks:
    """Shows garbage collections in a running profile, until it is closed."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._collecting: list[AbstractContextManager[Any]] = []
        gc.callbacks.append(self._mark)

    def close(self) -> None:
        gc.callbacks.remove(self._mark)

    def _mark(self, phase: str, _: object) -> None:
        with suppress(Exception):
            if phase == "start":
                self._collecting.append(self._profiler.span(COLLECTION))
                self._collecting[-1].__enter__()
            elif self._collecting:
                self._collecting.pop().__exit__(None, None, None)


class Session:
    """One process's recording. `tick` is called at the end of every step."""

    def __init__(self, options: Options) -> None:
        self.options, self.is_over = options, False
        self._pid, self._ticks = os.getpid(), 0
        self._profiler: Profiler | None = None
        self._times: dict[str, list[int]] = {"before": [], "during": [], "after": []}
        self._facts: dict[str, Any] | None = None
        self._has_saved = False

    def tick(self, profiler: Profiler, steps: int = 1) -> None:
        """`steps` is how many have ended since the last call."""
        if self.is_over:
            return
        if os.getpid() != self._pid:
            # A forked worker of a loader has no steps; one of a launcher is a rank of its own.
            self.is_over, self._pid = bool(self._ticks), os.getpid()
        was_over, self.is_over = self.is_over, True
        with harmlessly("record"):
            self._ticks += steps
            self.is_over = was_over or self._advance(profiler)
        if self.is_over and self._profiler:
            self.close()

    def count_afresh(self) -> None:
        """For when the steps so far were not the ones meant. A recording of them is replaced."""
        profiler, self._profiler = self._profiler, None
        if profiler:
            with harmlessly("record"):
                self._marks.close()
                profiler.cancel()
        if self._facts:
            self.is_over = False
            self._facts = None
        self._ticks = 0
        self._times = {when: [] for when in self._times}

    def _advance(self, profiler: Profiler) -> bool:
        """True when there is nothing more to do."""
        now, options = time.perf_counter_ns(), self.options
        if self._facts:
            self._times["after"].append(now)
            if is_done := len(self._times["after"]) > options.steps:
                self._write_facts()
            return is_done
        if not self._profiler:
            self._times["before"].append(now)
            if self._ticks < options.warmup:
                return False
            if not options.wants(profiler.place()[0]):
                return True
            profiler.start(options, self._ticks)
            self._profiler, self._ticks = profiler, 0
            self._marks = CollectionMarks(profiler)
        elif self._ticks < profiler.lead_in + options.steps:
            self._profiler.next_step()
        if self._ticks >= profiler.lead_in:
            self._times["during"].append(now if self._ticks else time.perf_counter_ns())
        if self._ticks >= profiler.lead_in + options.steps:
            self._save()
        return False

    def give_way(self) -> None:
        """Only one profiler can run, and the job's own comes first."""
        if not (self.is_over or self._profiler or self._facts):
            self.is_over = True
            say("nothing was recorded: the job runs a profiler of its own")
        self.close()

    def close(self, if_no_steps: str | None = None) -> None:
        """Keeps what there is."""
        if os.getpid() != self._pid:
            return
        was_over, self.is_over = self.is_over, True
        with harmlessly("save the recording"):
            if self._profiler:
                self._save()
            elif self._facts and not was_over:
                self._write_facts()
            elif not was_over and (if_no_steps or self._ticks):
                steps = plural(self._ticks, "step")
                short = f"the job ended after {steps}, in warm-up; lower --warmup"
                say(f"nothing was recorded: {short if self._ticks else if_no_steps}")

    def _save(self) -> None:
        profiler, self._profiler = self._profiler, None
        assert profiler
        self._marks.close()
        (rank, world_size), started = profiler.place(), time.perf_counter_ns()
        path = Path(self.options.output, f"rank{rank}{profiler.suffix}")
        with tempfile.TemporaryDirectory() as scratch:
            trace = profiler.stop(Path(scratch))
            if not self._has_saved:
                set_aside(path.parent, str(rank))
            store_trace(trace, path)
            self._has_saved = True
        export_ns, steps = time.perf_counter_ns() - started, max(len(self._times["during"]) - 1, 0)
        self._facts = {"rank": rank, "world_size": world_size}
        self._facts |= {"settings": settings(profiler.settings()), "export_ns": export_ns}
        self._write_facts()
        advice = "; record fewer --steps to shorten that" * (export_ns > _LONG_EXPORT)
        took = format_time(export_ns)
        say(f"recorded {plural(steps, 'step')} to {path}; writing took {took}{advice}")

    def _write_facts(self) -> None:
        assert self._facts
        lengths = {when: [b - a for a, b in pairwise(ticks)] for when, ticks in self._times.items()}
        kinds = {"unprofiled": lengths["before"] + lengths["after"], "profiled": lengths["during"]}
        medians = {f"{kind}_step_ns": statistics.median_low(ns) for kind, ns in kinds.items() if ns}
        # Noise makes some steps slow, and a profiler's overhead all of them.
        if lengths["during"]:
            medians["quickest_profiled_step_ns"] = min(lengths["during"])
        store_facts(Path(self.options.output), self._facts | medians)
