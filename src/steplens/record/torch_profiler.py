"""PyTorch: its profiler, and where a script's steps end."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from steplens.core.launchers import launcher_rank
from steplens.core.recording import RecordOptions
from steplens.record.environment import describe_failure, log_once
from steplens.record.folder import TORCH_SUFFIX
from steplens.record.hooks import CallCycle, after_calls, before_calls, patch
from steplens.record.jax_profiler import has_backend
from steplens.record.session import Profiler, StepListener

# Gloo's thread ends a collective's event only after the loop has gone on.
_GLOO_LAG_SECONDS = 0.02


def active_device(cuda: Any) -> int:
    """The index of the GPU that holds this rank's tensors, which may not be the current one."""

    def held(index: int) -> int:
        # An allocator that the job has plugged in keeps no statistics.
        with suppress(RuntimeError, KeyError):
            return int(cuda.memory_stats_as_nested_dict(index)["reserved_bytes"]["all"]["current"])
        return 0

    current: int = cuda.current_device()
    return current if held(current) else max([current, *range(cuda.device_count())], key=held)


def _is_in_backward(torch: Any) -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def _is_capturing_graph(torch: Any) -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _is_tracing(torch: Any) -> bool:
    """Whether ops are being recorded as a graph, which would get a step's marker too."""
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy_mode is not None or torch.jit.is_tracing()


class TorchProfiler:
    """PyTorch keeps a profile in the thread that started it. Stopping it in another crashes."""

    suffix = TORCH_SUFFIX
    warmup_steps = 1
    running: "TorchProfiler | None" = None

    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._profile: Any = None
        self.is_starting = False

    def rank_and_world_size(self) -> tuple[int, int | None]:
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return launcher_rank()

    def can_switch(self) -> bool:
        if self._profile is not None and get_ident() != self._thread:
            return False
        # A backward pass restores the thread's profile as it ends. Synchronizing spoils a capture.
        torch = self._torch
        return not (_is_in_backward(torch) or _is_capturing_graph(torch) or _is_tracing(torch))

    def start(self, options: RecordOptions, first_step: int) -> None:
        torch = self._torch
        profiler = torch.profiler
        if torch.autograd._profiler_enabled():
            raise RuntimeError("the job runs a profiler of its own")
        extras = {}
        self._thread = get_ident()
        with suppress(AttributeError, TypeError):
            if torch.cuda.is_initialized():
                config = profiler._ExperimentalConfig(enable_cuda_sync_events=True)
                extras["experimental_config"] = config
        on_gpu = [profiler.ProfilerActivity.CUDA] if torch.cuda.is_initialized() else []
        if torch.xpu.is_initialized():
            on_gpu = [profiler.ProfilerActivity.XPU]
        actions = profiler.ProfilerAction
        self.is_starting = True
        try:
            profile = profiler.profile(
                activities=[profiler.ProfilerActivity.CPU, *on_gpu],
                schedule=lambda step: actions.WARMUP if step <= first_step else actions.RECORD,
                record_shapes=options.shapes,
                with_stack=options.stacks,
                profile_memory=options.memory,
                **extras,
            )
            profile.step_num = self._warmup_step = first_step
            with self._on_active_device():
                profile.start()
        finally:
            self.is_starting = False
        self._profile = profile
        self._has_stacks = options.stacks
        TorchProfiler.running = self

    def next_step(self) -> None:
        if self._profile.step_num == self._warmup_step:
            self.drain()
        with self._on_active_device():
            self._profile.step()

    def is_full(self) -> bool:
        return bool(self._profile.current_action.name == "DEVICE_STOPPED")

    def end_step(self) -> None:
        if get_ident() != self._thread:
            return
        if marker := getattr(self._profile, "step_rec_fn", None):
            self._profile.step_rec_fn = None
            marker.__exit__(None, None, None)

    def drain(self) -> bool:
        cuda = self._torch.cuda
        if self._torch.xpu.is_initialized():
            with suppress(RuntimeError):
                self._torch.xpu.synchronize()
            return True
        if not cuda.is_initialized():
            return False
        # The job's own next call will raise a device's error, with the right traceback.
        with suppress(RuntimeError):
            if not cuda.is_current_stream_capturing():
                cuda.synchronize(active_device(cuda))
        return True

    def stop(self, scratch: Path) -> Path:
        self.end_step()
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            time.sleep(_GLOO_LAG_SECONDS)
        profile = self._profile
        self.cancel()
        # Exporting a session that was cancelled crashes.
        if profile.profiler.kineto_results is None:
            raise RuntimeError("another profiler has ended this one's session")
        profile.export_chrome_trace(str(trace := scratch / "trace.json"))
        return trace

    def cancel(self) -> None:
        if not self.can_switch():
            self.interrupt(self.cancel)
            raise RuntimeError("it can be stopped only between two steps of the loop's thread")
        profile = self._profile
        self._profile = TorchProfiler.running = None
        with self._on_active_device():
            profile.stop()

    @classmethod
    def after_fork(cls) -> None:
        """A loader's worker inherits the profile, and would collect events as long as it lives."""
        if (running := cls.running) and get_ident() == running._thread:
            running._torch.autograd._enable_record_function(False)
            if running._has_stacks:
                sys.setprofile(None)
        cls.running = None

    def _on_active_device(self) -> AbstractContextManager[Any]:
        """The profiler synchronizes the current GPU, which on an unused one makes a context."""
        cuda = self._torch.cuda
        return cuda.device(active_device(cuda)) if cuda.is_initialized() else nullcontext()

    def interrupt(self, act: Callable[[], None]) -> None:
        """Calls `act` at the next module call in the profiled thread, which alone can stop it."""
        torch = self._torch
        profile = self._profile

        def before_module(*_: object) -> None:
            if torch.compiler.is_dynamo_compiling():
                return
            if self._profile is not profile:
                hook.remove()
            elif self.can_switch():
                hook.remove()
                with suppress(Exception):
                    act()

        hooks = torch.nn.modules.module._global_forward_pre_hooks
        hook = torch.utils.hooks.RemovableHandle(hooks)
        hooks[hook.id] = before_module

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        # `record_function` is an op, so it would enter any graph that is being traced.
        handle = self._torch.autograd._record_function_with_args_enter(name)
        try:
            yield
        finally:
            self._torch.autograd._record_function_with_args_exit(handle)

    def settings(self) -> dict[str, object]:
        torch = self._torch
        readers: dict[str, Callable[[], object]] = {
            "cuda_version": lambda: torch.version.cuda,
            "hip_version": lambda: torch.version.hip,
            "threads": torch.get_num_threads,
            "float32_matmul_precision": torch.get_float32_matmul_precision,
            "cudnn_benchmark": lambda: torch.backends.cudnn.benchmark,
            "cudnn_allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
            "deterministic": torch.are_deterministic_algorithms_enabled,
        }
        if torch.cuda.is_initialized():
            readers["gpu"] = torch.cuda.get_device_name
            readers["cudnn_version"] = torch.backends.cudnn.version
        found = {}
        for name, read in readers.items():
            with suppress(Exception):
                found[name] = read()
        return found


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TorchProfiler.after_fork)


def install_hooks(
    session: StepListener, profiler: TorchProfiler, undo: ExitStack, is_early: bool
) -> None:
    """Reports a step to `session` whenever the script's optimizers have stepped.

    Without an optimizer, the next batch or the model's call ends a step. That there is none can be
    known only if this `is_early`: before the script has begun.
    """
    torch: Any = sys.modules["torch"]
    optimizers = CallCycle()
    fallbacks = undo.enter_context(ExitStack())
    calls = undo.enter_context(ExitStack())

    is_compiling = torch.compiler.is_dynamo_compiling
    has_optimizer = has_batch = False

    def on_update(optimizer: object, *_: object) -> None:
        nonlocal has_optimizer
        if is_compiling():
            return
        try:
            if not has_optimizer:
                has_optimizer = True
                without_fallbacks()
            if _is_capturing_graph(torch):
                graphs.note_update(optimizer)
            else:
                on_update_key(_update_key(optimizer))
        except Exception as error:
            log_once(describe_failure("find the steps", error))

    def on_update_key(key: Hashable) -> None:
        if session.is_over or not (ended := optimizers.record_call(key)):
            return
        if _is_in_backward(torch):
            deferred.add(ended)
        else:
            session.tick(profiler, ended)

    graphs = _GraphedUpdates(on_update_key, undo)
    deferred = _UpdatesInBackward(lambda steps: session.tick(profiler, steps), undo)

    def without_fallbacks(*_: object) -> None:
        fallbacks.close()
        calls.close()

    def on_batch(*_: object) -> None:
        nonlocal has_batch
        calls.close()
        # A JAX job may use PyTorch for its loader alone.
        if has_batch and not (session.is_over or has_backend()):
            session.tick(profiler)
        has_batch = True

    def on_other_profiler(*_: object) -> None:
        if not profiler.is_starting:
            session.yield_to_user_profiler()

    hooks = sys.modules["torch.optim.optimizer"]
    undo.callback(hooks.register_optimizer_step_post_hook(on_update).remove)
    before_calls(undo, torch.profiler.profile, "__init__", on_other_profiler)
    # A profiler that was made earlier, or one of the older kind, is noticed only when it starts.
    before_calls(undo, torch.autograd.profiler.profile, "_prepare_trace", on_other_profiler)
    before_calls(undo, torch.autograd.profiler.emit_nvtx, "__enter__", on_other_profiler)
    if is_early:
        before_calls(undo, torch.optim.Optimizer, "__init__", without_fallbacks)
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        before_calls(fallbacks, iterator, "__next__", on_batch)
        _hook_models(torch, session, profiler, calls)


def _update_key(optimizer: Any) -> Hashable:
    """Identifies an update. ZeRO steps one optimizer several times, on another group each."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            return id(optimizer), getattr(parameter, "shape", None)
    return id(optimizer)


class _UpdatesInBackward:
    """A step whose update runs in a gradient's hook ends when the backward call returns."""

    def __init__(self, end_steps: Callable[[int], None], undo: ExitStack) -> None:
        self._end_steps = end_steps
        self._undo = undo
        self._steps: int | None = None

    def add(self, steps: int) -> None:
        if self._steps is None:
            self._hook_backward(sys.modules["torch"])
        self._steps = (self._steps or 0) + steps

    def _hook_backward(self, torch: Any) -> None:
        original = torch.autograd.backward

        def backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            is_outermost = not (torch.compiler.is_dynamo_compiling() or _is_in_backward(torch))
            if is_outermost and (steps := self._steps):
                self._steps = 0
                self._end_steps(steps)
            return result

        patch(self._undo, torch.autograd, "backward", backward)


class _GraphedUpdates:
    """An update that was captured in a CUDA graph happens whenever that graph is replayed."""

    def __init__(self, on_update_key: Callable[[Hashable], None], undo: ExitStack) -> None:
        self._on_update_key = on_update_key
        self._undo = undo
        self._capturing: list[Hashable] = []
        self._keys: WeakKeyDictionary[object, list[Hashable]] | None = None

    def note_update(self, optimizer: object) -> None:
        self._capturing.append(_update_key(optimizer))
        if self._keys is None:
            self._keys = keys = WeakKeyDictionary[object, list[Hashable]]()

            def on_captured(graph: object) -> None:
                keys[graph] = self._capturing
                self._capturing = []

            def on_replayed(graph: object) -> None:
                for key in keys.get(graph, ()):
                    self._on_update_key(key)

            graph_type = sys.modules["torch"].cuda.CUDAGraph
            after_calls(self._undo, graph_type, "capture_end", on_captured)
            after_calls(self._undo, graph_type, "replay", on_replayed)


def _hook_models(torch: Any, session: StepListener, profiler: Profiler, undo: ExitStack) -> None:
    """Finds steps from the calls of outermost modules."""
    models = CallCycle()
    depths = Counter[int]()

    def before(*_: object) -> None:
        if not torch.compiler.is_compiling():
            depths[get_ident()] += 1

    def after(model: object, *_: object) -> None:
        if not torch.compiler.is_compiling():
            depths[get_ident()] = depth = max(depths[get_ident()] - 1, 0)
            is_outermost = not (depth or session.is_over or has_backend())
            if is_outermost and (ended := models.record_call(id(model))):
                session.tick(profiler, ended)
            if session.is_over:
                undo.close()

    hooks = torch.nn.modules.module
    # Its only use is a warning of `torch.compile`, which a job may have made an error.
    if hasattr(hooks, "_has_any_global_hook"):
        patch(undo, hooks, "_has_any_global_hook", lambda: False)
    undo.callback(hooks.register_module_forward_pre_hook(before).remove)
    undo.callback(hooks.register_module_forward_hook(after, always_call=True).remove)
