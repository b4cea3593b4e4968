"""The two ways in: a context manager, and the start of a process under `steplens record`."""

import atexit
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from steplens.core.errors import SteplensError, one_of
from steplens.core.numbers import Numbers, NumberSet
from steplens.core.recording import Options
from steplens.record import jax_profiler, torch_profiler
from steplens.record.hooks import OnImport
from steplens.record.messages import harmlessly
from steplens.record.session import Profiler, Session

FRAMEWORKS: dict[str, tuple[Any, Any]] = {
    "torch": (torch_profiler.TorchProfiler, torch_profiler.watch),
    "jax": (jax_profiler.JaxProfiler, jax_profiler.watch),
}


def loaded_frameworks(wanted: str | None) -> list[str]:
    names = FRAMEWORKS if wanted is None else [one_of(wanted, FRAMEWORKS)]
    return [name for name in names if name in sys.modules]


class Recorder:
    """Records some steps of the code inside it, after some steps of warm-up.

    Steps are found from PyTorch's optimizers or JAX's `StepTraceAnnotation`. With neither, call
    `step` at the end of each.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        steps: int = Options.steps,
        warmup: int = Options.warmup,
        rank: Numbers = None,
        shapes: bool = Options.shapes,
        stacks: bool = Options.stacks,
        memory: bool = Options.memory,
        framework: Literal["torch", "jax"] | None = None,
    ) -> None:
        folder, ranks = str(Path(output).expanduser().absolute()), NumberSet.of(rank)
        listed = None if ranks is None else str(ranks)
        self._options = Options(folder, steps, warmup, listed, shapes, stacks, memory)
        if len(loaded := loaded_frameworks(framework)) != 1:
            raise SteplensError("import torch or jax first; with both, choose with framework=")
        self._framework, self._watching = loaded[0], ExitStack()
        self._running: tuple[Session, Profiler] | None = None
        self._is_manual = False

    def __enter__(self) -> Self:
        with harmlessly("record"):
            new, watch = FRAMEWORKS[self._framework]
            self._running, self._is_manual = (Session(self._options), new()), False
            watch(*self._running, self._watching, is_early=False)
        return self

    def step(self) -> None:
        """Ends a step. Once this is called, steps are no longer found in any other way."""
        if self._running:
            session, profiler = self._running
            if not self._is_manual:
                self._watching.close()
                self._is_manual = True
                session.count_afresh()
            session.tick(profiler)

    def __exit__(self, *_: object) -> None:
        self._watching.close()
        if self._running:
            self._running[0].close("no step was seen; call step() at the end of each")
            self._running[0].release()
        self._running = None


def watch_this_process() -> None:
    """Does nothing until the process imports a framework."""
    session, kept = Session(Options.from_environment()), ExitStack()

    def watch(name: str) -> None:
        with harmlessly("find the steps"):
            new, watch = FRAMEWORKS[name]
            watch(session, new(), kept, is_early=True)
            # Handlers run last first, so this comes before the framework shuts down.
            atexit.register(session.close)

    sys.meta_path.insert(0, OnImport({name: partial(watch, name) for name in FRAMEWORKS}))
