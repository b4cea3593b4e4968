"""Entry points: the `Recorder` context manager, and the start-up hook of `steplens record`."""

import atexit
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from steplens.core.errors import SteplensError, require_choice
from steplens.core.numbers import Numbers, NumberSet
from steplens.core.recording import RecordOptions
from steplens.core.versions import Self, unsupported_reason
from steplens.record import jax_profiler, torch_profiler
from steplens.record.environment import log_errors, log_once
from steplens.record.hooks import ImportHook
from steplens.record.session import Profiler, RecordingSession

FRAMEWORKS: dict[str, tuple[Any, Any]] = {
    "torch": (torch_profiler.TorchProfiler, torch_profiler.install_hooks),
    "jax": (jax_profiler.JaxProfiler, jax_profiler.install_hooks),
}


def loaded_frameworks(wanted: str | None) -> list[str]:
    names = FRAMEWORKS if wanted is None else [require_choice(wanted, FRAMEWORKS)]
    return [name for name in names if name in sys.modules]


def is_supported(framework: str) -> bool:
    """Whether an imported framework is new enough. If not, it says so once."""
    if reason := unsupported_reason(framework):
        log_once(f"{reason}; the job runs without it")
    return not reason


class Recorder:
    """Records some steps of the code inside it, after some steps of warm-up.

    Steps are found from PyTorch's optimizers or JAX's `StepTraceAnnotation`. With neither, call
    `step` at the end of each.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        steps: int = RecordOptions.steps,
        warmup: int = RecordOptions.warmup,
        rank: Numbers = None,
        shapes: bool = RecordOptions.shapes,
        stacks: bool = RecordOptions.stacks,
        memory: bool = RecordOptions.memory,
        framework: Literal["torch", "jax"] | None = None,
    ) -> None:
        folder = str(Path(output).expanduser().absolute())
        ranks = NumberSet.of(rank)
        listed = None if ranks is None else str(ranks)
        self._options = RecordOptions(folder, steps, warmup, listed, shapes, stacks, memory)
        if len(loaded := loaded_frameworks(framework)) != 1:
            raise SteplensError("import torch or jax first; with both, choose with framework=")
        self._framework = loaded[0]
        self._watching = ExitStack()
        self._running: tuple[RecordingSession, Profiler] | None = None
        self._is_manual = False

    def __enter__(self) -> Self:
        if not is_supported(self._framework):
            return self
        with log_errors("record"):
            new, watch = FRAMEWORKS[self._framework]
            self._running = (RecordingSession(self._options), new())
            self._is_manual = False
            watch(*self._running, self._watching, is_early=False)
        return self

    def step(self) -> None:
        """Ends a step. Once this is called, steps are no longer found in any other way."""
        if self._running:
            session, profiler = self._running
            if not self._is_manual:
                self._watching.close()
                self._is_manual = True
                session.reset_steps()
            session.tick(profiler)

    def __exit__(self, *_: object) -> None:
        self._watching.close()
        if self._running:
            self._running[0].close("no step was seen; call step() at the end of each")
            self._running[0].release()
        self._running = None


def watch_this_process() -> None:
    """Installs the hooks once this process imports PyTorch or JAX."""
    session = RecordingSession(RecordOptions.from_environment())
    kept = ExitStack()

    def watch(name: str) -> None:
        if is_supported(name):
            new, watch = FRAMEWORKS[name]
            watch(session, new(), kept, is_early=True)
            # Handlers run last first, so this comes before the framework shuts down.
            atexit.register(session.close)

    sys.meta_path.insert(0, ImportHook({name: partial(watch, name) for name in FRAMEWORKS}))
