"""Entry points: the `Monitor` class, and the start-up hook of `steplens monitor`."""

import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any, Literal, Self, TypeVar

from steplens.core.errors import SteplensError
from steplens.core.monitoring import DEFAULT_FOLDER, INPUT, VARIABLE, MonitorSettings
from steplens.metrics.profiler_range import enter_range
from steplens.monitor._clock import StepClock
from steplens.monitor._loop import LoopMonitor
from steplens.record.hooks import ImportHook
from steplens.record.recorder import FRAMEWORKS, loaded_frameworks

_Batch = TypeVar("_Batch")
_MAX_PHASES = 50
_MAX_NAME_LENGTH = 100
_EVALUATION = re.compile(r"(^|[\W_])(eval|val($|[\W_]|idat)|test)", re.IGNORECASE)
_END: Any = object()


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
        output: str | os.PathLike[str] = DEFAULT_FOLDER,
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
        if VARIABLE in os.environ:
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
    """Installs the hooks once this process imports PyTorch or JAX."""
    loops: list[LoopMonitor] = []

    def watch(name: str) -> None:
        if not LoopMonitor.current:
            loops.append(LoopMonitor(MonitorSettings.from_environment()))
        if loops and not loops[0].is_over:
            loops[0].watch(name, is_early=True)

    sys.meta_path.insert(0, ImportHook({name: partial(watch, name) for name in FRAMEWORKS}))
