"""Captures a PyTorch step on fake tensors, or runs and measures it on this machine.

A capture patches what training steps call besides ops.
"""

import gc
import inspect
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor, OpGraph
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._pytorch.recorder import OpRecorder
from steplens.cluster._pytorch.substitutes import assume_value, use_gpu_paths
from steplens.cluster._workload import NoKernelError, read_trace, time_steps
from steplens.core import torch_compat
from steplens.core.errors import SteplensError
from steplens.core.notes import Note

Build = Callable[..., Callable[[], object]]

# A capture changes PyTorch's global state while it lasts.
_CAPTURE_LOCK = threading.RLock()
_NEEDS_MEMORY = ("not allocated yet", "data pointer", "used with `DistributedDataParallel`")
_NO_CUDA = re.compile(
    "not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|dummy base class"
    "|CUDA driver version is insufficient"
    "|NVTX functions not installed|aten._pin_memory|aten.is_pinned"
)


def check_build(build: Build, axes: Mapping[str, int] | None) -> None:
    names = ("device", "mesh") if axes else ("device",)
    advice = f"write `def build({', '.join(names)})` to make the model and return its step"
    if isinstance(build, torch.nn.Module):
        raise SteplensError(f"build is a {type(build).__name__}; {advice}")
    try:
        inspect.signature(build).bind(*names)
    except TypeError as error:
        raise SteplensError(f"build cannot be called: {error}; {advice}") from None


def _call_build(build: Build, device: Any, mesh: Any) -> Callable[[], object]:
    step = build(device) if mesh is None else build(device, mesh)
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise SteplensError(
            f"`build` gave a {type(step).__name__}; return a function that runs one step"
        )
    return step


def _device_mesh(device_type: str, axes: Mapping[str, int]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def capture(build: Build, axes: Mapping[str, int] | None, on_cpu: bool) -> OpGraph:
    """Capture the second step, since the first lacks the optimizer's state."""
    recorder = OpRecorder(on_cpu)
    with _CAPTURE_LOCK, ExitStack() as stack:
        mesh = stack.enter_context(_fake_process_group(axes, recorder)) if axes else None
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_watch_state(recorder))
        stack.enter_context(_patch_training_calls(recorder, on_cpu))
        stack.enter_context(_explain_errors())
        if not on_cpu:
            stack.enter_context(use_gpu_paths())
        with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False), recorder:
            step = _call_build(build, torch.device("cpu"), mesh)
            recorder.stage = "warming up"
            step()
            # Only the young generations: a full collection could outlast a small capture.
            gc.collect(1)
            recorder.begin()
            step()
            recorder.end()
    recorder.graph.devices = prod(axes.values()) if axes else 1
    return recorder.graph


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if _NO_CUDA.search(str(error)):
            raise SteplensError(
                "the step calls CUDA itself, as `.cuda()`, events and pinning do, and a capture "
                "has none; use the device that `build` is given, and leave such calls out"
            ) from error
        if not any(words in str(error) for words in _NEEDS_MEMORY):
            raise
        raise SteplensError(
            "the step touches a tensor's memory, as DistributedDataParallel and custom kernels do, "
            "and fake tensors have none; use fully_shard, or record it and use Workload.from_run"
        ) from error


@contextmanager
def _watch_state(recorder: OpRecorder) -> Iterator[None]:
    """Tell the recorder about resized storages, streams, and the optimizer's step."""
    resize = torch.UntypedStorage.resize_
    swap = torch.utils.swap_tensors

    def swapped(old: Any, new: Any) -> None:
        """`Module.to` swaps fake parameters, which the weak references to them forbid."""
        if isinstance(old, FakeTensor) and old.device == new.device:
            old.data = new.data
        else:
            with patch.object(weakref, "getweakrefs", lambda _: []):
                swap(old, new)

    def resized(storage: Any, size: int) -> Any:
        before = storage.nbytes()
        result = resize(storage, size)
        if size != before and storage.device.type == "meta":
            recorder.resized(storage)
        return result

    # Clipping takes its `foreach` path only for the types in this list.
    _foreach_utils._foreach_supported_types.append(FakeTensor)
    with (
        ExitStack() as stack,
        patch.object(torch.UntypedStorage, "resize_", resized),
        patch.object(torch.utils, "swap_tensors", swapped),
        register_optimizer_step_pre_hook(lambda *_: setattr(recorder, "in_optimizer", True)),
        register_optimizer_step_post_hook(lambda *_: setattr(recorder, "in_optimizer", False)),
        recorder.streams.patch_streams(),
        # For inference, a whole encoder layer would be one op that has no model.
        patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
    ):
        stack.callback(_foreach_utils._foreach_supported_types.remove, FakeTensor)
        yield


@contextmanager
def _fake_process_group(axes: Mapping[str, int], recorder: OpRecorder) -> Iterator[Any]:
    """Act as rank 0 of a job whose collectives return at once, and yield its mesh."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise SteplensError(
            "this process is already in a process group; capture before init_process_group, or in "
            "a process of its own"
        )

    def unrecorded(owner: Any, name: str, on_real_tensors: bool) -> Any:
        if (original := getattr(owner, name, None)) is None:
            return nullcontext()

        def paused(*args: Any, **kwargs: Any) -> Any:
            with patch.object(recorder, "is_paused", True), ExitStack() as stack:
                if on_real_tensors:
                    stack.enter_context(unset_fake_temporarily())
                return original(*args, **kwargs)

        is_static = isinstance(vars(owner)[name], staticmethod)
        return patch.object(owner, name, staticmethod(paused) if is_static else paused)

    # Joining a group would put the rank before each line of every later traceback.
    with patch.object(sys, "excepthook", sys.excepthook):
        dist.init_process_group("fake", rank=0, world_size=prod(axes.values()), store=FakeStore())
    try:
        with (
            # A mesh computes on the numbers of its ranks.
            unrecorded(torch_compat.DeviceMesh, "__getitem__", True),
            unrecorded(torch_compat.DeviceMesh, "__repr__", True),
            unrecorded(torch_compat.DeviceMesh, "_flatten", True),
            unrecorded(torch_compat.DeviceMesh, "_concatenate", True),
            # DTensor finds the shape of a result by running the op on whole tensors.
            unrecorded(
                torch_compat.ShardingPropagator, torch_compat.shape_propagation_method(), False
            ),
            torch_compat.fsdp_on_cpu_streams(),
        ):
            yield _device_mesh("cpu", axes)
    finally:
        dist.destroy_process_group()


def _autocast(
    original: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if device_type == "cuda":
        device_type = "cpu"
        dtype = dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **kwargs)


def _scaler(original: Any, self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(self, "cpu", *args, **kwargs)


def _update_if_finite(
    original: Any, self: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    for overflowed in state["found_inf_per_device"].values():
        assume_value(overflowed, False)
    return original(self, optimizer, state, *args, **kwargs)


def _format(original: Any, tensor: Any, spec: str) -> Any:
    return format(tensor.item(), spec) if spec and not tensor.dim() else original(tensor, spec)


def _numpy(_: Any, tensor: Any, **options: Any) -> Any:
    if tensor.numel() != 1:
        raise SteplensError(
            "the step reads a whole tensor into NumPy, and fake tensors hold no data; leave that "
            "out, or record the step and use Workload.from_run"
        )
    return np.full(tensor.shape, tensor.item())


@contextmanager
def _patch_training_calls(recorder: OpRecorder, on_cpu: bool) -> Iterator[None]:
    """Make autocast, loss scaling, printing and the like work on fake CPU tensors."""

    def add_group(original: Any, *args: Any, **kwargs: Any) -> None:
        recorder.has_optimizer = True
        original(*args, **kwargs)

    def compiled(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.graph.notes.warn(
            "not_compiled",
            "torch.compile is not captured: these are the eager ops, which take more time and "
            "memory; record the step and use Workload.from_run",
        )
        return original(*args, **kwargs)

    def during_capture(original: Any, substitute: Callable[..., Any]) -> Any:
        """Wrap a function. Other threads get the original, as does a module that copied it."""

        @wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if recorder in _get_current_dispatch_mode_stack():
                return substitute(original, *args, **kwargs)
            return original(*args, **kwargs)

        return dispatch

    substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.amp.GradScaler, "_maybe_opt_step", _update_if_finite),
        (torch.optim.Optimizer, "add_param_group", add_group),
        (torch, "compile", compiled),
        (FakeTensor, "__format__", _format),
        (FakeTensor, "numpy", _numpy),
    ]
    if not on_cpu:
        substitutes += [
            (torch.autocast, "__init__", _autocast),
            (torch.amp.GradScaler, "__init__", _scaler),
            *(
                (module, "synchronize", lambda *_, **__: recorder.synchronize())
                for module in filter(None, [torch.cuda, getattr(torch, "accelerator", None)])
            ),
        ]
    with ExitStack() as stack:
        for owner, name, substitute in substitutes:
            dispatch = during_capture(getattr(owner, name), substitute)
            stack.enter_context(patch.object(owner, name, dispatch))
        yield


def gpu_index() -> int | None:
    return int(torch.cuda.current_device()) if torch.cuda.is_available() else None


def op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def has_kernel(name: str, on_cpu: bool) -> bool:
    namespace, _, op_name = name.partition("::")
    forms = getattr(getattr(torch.ops, namespace), op_name).overloads()
    names = (name if form == "default" else f"{name}.{form}" for form in forms)
    is_computed = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    key = "CPU" if on_cpu else "CUDA"
    return any(torch._C._dispatch_has_kernel(op) and is_computed(op, key) for op in names)


class TorchRunner:
    def __init__(self, build: Build, axes: Mapping[str, int] | None, gpu: int | None) -> None:
        self._build = build
        self._axes = axes
        self._gpu = gpu
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._step: Callable[[], None] | None = None
        if axes and not (dist.is_initialized() and dist.get_world_size() == prod(axes.values())):
            raise SteplensError(
                f"the step's mesh has {prod(axes.values())} ranks; run it under torchrun with that "
                "many, after init_process_group, or use a virtual cluster"
            )

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
                yield
        except NotImplementedError as error:
            if self._gpu is None:
                raise
            raise NoKernelError(str(error).partition(". ")[0]) from error

    def _build_step(self) -> Callable[[], None]:
        mesh = _device_mesh(self._device.type, self._axes) if self._axes else None
        step = _call_build(self._build, self._device, mesh)

        def synchronized_step() -> None:
            step()
            if self._gpu is not None:
                torch.cuda.synchronize(self._device)

        return synchronized_step

    def times_ns(self, warmup: int, repeats: int) -> list[int]:
        with self._on_device():
            self._step = self._build_step()
            if self._gpu is not None:
                torch.cuda.synchronize(self._device)
            return time_steps(self._step, warmup, repeats)

    def profile(self, steps: int, notes: Iterable[Note]) -> Run:
        with self._on_device(), self._profiler(shapes=True) as profiler:
            _run_marked_steps(self._step or self._build_step(), steps)
        return _read_profile(profiler, notes)

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        # The profiler knows only the tensors that are made while it runs.
        # Recording shapes would keep tensors alive.
        with self._on_device(), self._profiler(shapes=False) as profiler:
            step = self._build_step()
            _run_marked_steps(step, 2)
        last_step = RecordedStep.of(_read_profile(profiler, ()), is_last=True)
        message = "the peak is of the second step, and counts what `build` and the step allocate"
        live = last_step.live_at_peak(is_complete=True)
        return live or (), Note("allocator_events", message, level="info")

    def _profiler(self, shapes: bool) -> Any:
        if torch.autograd._profiler_enabled():
            raise SteplensError("another profiler is running; stop it before measuring")
        activities = [ProfilerActivity.CPU]
        if self._gpu is not None:
            activities.append(ProfilerActivity.CUDA)
        return profile(activities=activities, record_shapes=shapes, profile_memory=True)


def _run_marked_steps(step: Callable[[], None], steps: int) -> None:
    for number in range(steps):
        with record_function(f"ProfilerStep#{number}"):
            step()


def _read_profile(profiler: Any, notes: Iterable[Note]) -> Run:
    with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "step.json")))
        return read_trace(path, notes)
