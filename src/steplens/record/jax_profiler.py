"""JAX: its profiler, and which of a script's compiled functions is its step."""

import functools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import MethodType
from typing import Any

from steplens.core.launchers import launcher_rank
from steplens.core.recording import RecordOptions
from steplens.record.environment import describe_failure, log
from steplens.record.folder import JAX_SUFFIX
from steplens.record.hooks import before_calls
from steplens.record.session import StepListener

# A function that is given none of its own results is the step once it has run this often.
_CALLS_WITHOUT_STATE = 20
# Fewer numbers than this, in one or two arrays, are keys or a counter and not a model.
_MIN_STATE_SIZE = 16


def has_backend() -> bool:
    """Whether JAX has started its devices. Nearly any question about them would start them."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(bridge and bridge.backends_are_initialized())


class JaxProfiler:
    suffix = JAX_SUFFIX
    warmup_steps = 0

    def __init__(self) -> None:
        self._jax: Any = sys.modules["jax"]
        self._annotation = self._jax.profiler.StepTraceAnnotation
        self._open = ExitStack()
        self._step = ExitStack()
        self._scratch = ""
        self._number = 0
        self.is_marking = self.is_own_call = False
        self.marks_steps = True
        """False if the script has markers of its own."""
        self.calls = 0
        """The number of calls to jitted functions since the monitor last read it."""

    def rank_and_world_size(self) -> tuple[int, int | None]:
        # Asking would start a backend, and `jax.distributed.initialize` fails after that.
        if has_backend() and (count := self._jax.process_count()) > 1:
            return self._jax.process_index(), count
        return launcher_rank()

    def can_switch(self) -> bool:
        return True

    def start(self, options: RecordOptions, first_step: int) -> None:
        profiler = self._jax.profiler
        extras = {}
        if hasattr(profiler, "ProfileOptions"):
            extras["profiler_options"] = profiler.ProfileOptions()
            # At JAX 0.6's default of 1, a CPU's trace has no ops.
            extras["profiler_options"].host_tracer_level = 2
            extras["profiler_options"].python_tracer_level = int(options.stacks)
        self.drain()
        self._scratch = self._open.enter_context(tempfile.TemporaryDirectory())
        with self._own_call():
            profiler.start_trace(self._scratch, **extras)
        self._number = first_step
        self.next_step()

    def next_step(self) -> None:
        self._step.close()
        if self.marks_steps:
            self.is_marking = True
            self._step.enter_context(self._annotation("step", step_num=self._number))
            self.is_marking = False
        self._number += 1

    def is_full(self) -> bool:
        return False

    def end_step(self) -> None:
        self._step.close()

    def stop(self, scratch: Path) -> Path:
        with self._open:
            self.end_step()
            self.drain()
            with self._own_call():
                self._jax.profiler.stop_trace()
            trace = next(Path(self._scratch).rglob(f"*{JAX_SUFFIX}"))
            return Path(shutil.move(trace, scratch))

    def cancel(self) -> None:
        with self._open, self._own_call():
            self._step.close()
            self._jax.profiler.stop_trace()

    def interrupt(self, act: Callable[[], None]) -> None:
        act()

    @contextmanager
    def _own_call(self) -> Iterator[None]:
        self.is_own_call = True
        try:
            yield
        finally:
            self.is_own_call = False

    def drain(self) -> bool:
        for array in self._jax.live_arrays():
            with suppress(Exception):
                array.block_until_ready()
        return True

    def span(self, name: str) -> Any:
        return self._jax.profiler.TraceAnnotation(name)

    def settings(self) -> dict[str, object]:
        devices = self._jax.local_devices()
        return {
            "device": devices[0].device_kind,
            "local_devices": len(devices),
            "matmul_precision": self._jax.config.jax_default_matmul_precision,
        }


class _JitProxy:
    """Wraps a jitted function and reports its calls."""

    def __init__(self, function: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._call = call
        # Unwrapping gives the plain function, as it does without this proxy.
        self.__wrapped__ = getattr(function, "__wrapped__", function)
        # From Python 3.12 the check of a protocol, as in `jax.export`, skips `__getattr__`.
        for name in ("lower", "trace"):
            if hasattr(function, name):
                setattr(self, name, getattr(function, name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._function, args, kwargs)

    def __get__(self, instance: object, _: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_function"], name)

    def __reduce__(self) -> Any:
        return self._function.__reduce__()


class _LockProxy:
    """Wraps a lock and reports each time that it is acquired."""

    def __init__(self, lock: Any, observe: Callable[[], None]) -> None:
        self._lock = lock
        self._observe = observe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        self._observe()
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__(*error)


class _StepFinder:
    """Finds the step: the function that is passed its own last result, the model's state."""

    def __init__(self, session: StepListener, profiler: JaxProfiler) -> None:
        self._session = session
        self._profiler = profiler
        self._jax = sys.modules["jax"]
        self._results: dict[int, tuple[set[int], int]] = {}
        self._chosen: object = None
        self._has_failed = False

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._profiler.calls += 1
        if self._session.is_over or self._has_failed or not self._profiler.marks_steps:
            return function(*args, **kwargs)
        is_traced = True
        if self._chosen is None or function is self._chosen:
            with self._giving_up_on_error():
                is_traced = self._before(function, args, kwargs)
        result = function(*args, **kwargs)
        if self._chosen is None and not is_traced:
            with self._giving_up_on_error():
                calls = self._results.get(id(function), ((), 0))[1]
                self._results[id(function)] = self._state(result), calls + 1
        return result

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            log(describe_failure("find the steps", error))

    def _before(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Counts a step if this call starts one. Returns True if JAX is only tracing the call."""
        leaves = self._jax.tree_util.tree_leaves((args, kwargs))
        if any(isinstance(leaf, self._jax.core.Tracer) for leaf in leaves):
            return True
        if self._chosen is None:
            last, calls = self._results.get(id(function), (set(), 0))
            if last & set(map(id, leaves)) or calls >= _CALLS_WITHOUT_STATE:
                self._chosen = function
                self._session.tick(self._profiler, calls)
        else:
            self._session.tick(self._profiler)
        return False

    def _state(self, result: object) -> set[int]:
        arrays = [each for each in self._jax.tree_util.tree_leaves(result) if hasattr(each, "size")]
        is_model = sum(each.size for each in arrays) >= _MIN_STATE_SIZE or len(arrays) > 2
        return set(map(id, arrays)) if is_model else set()


def install_hooks(
    session: StepListener, profiler: JaxProfiler, undo: ExitStack, is_early: bool
) -> None:
    """Reports steps to `session`. Wraps `jax.jit` only if `is_early`: before the script runs."""
    jax: Any = sys.modules["jax"]
    steps = _StepFinder(session, profiler)

    def on_marker() -> None:
        if not profiler.is_marking:
            is_first = profiler.marks_steps
            profiler.marks_steps = False
            if not is_first:
                session.tick(profiler)

    def watched(compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def compile_and_watch(*args: Any, **kwargs: Any) -> Any:
            made = compile_(*args, **kwargs)
            # Called with options alone, it gives a decorator.
            return _JitProxy(made, steps.call) if args or "fun" in kwargs else watched(made)

        return compile_and_watch

    before_calls(undo, jax.profiler.StepTraceAnnotation, "__init__", on_marker)
    # However a script came by `start_trace`, that first takes this lock.
    state = sys.modules["jax._src.profiler"]._profile_state
    undo.callback(setattr, state, "lock", state.lock)
    state.lock = _LockProxy(
        state.lock, lambda: None if profiler.is_own_call else session.yield_to_user_profiler()
    )
    if is_early:
        jax.jit = watched(jax.jit)
        jax.pmap = watched(jax.pmap)
