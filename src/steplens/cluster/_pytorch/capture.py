"""Captures a step on fake tensors, with patches for what training steps call besides ops."""

import gc
import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from math import prod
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
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from steplens.cluster._graphs.graph import OpGraph
from steplens.cluster._pytorch.recorder import OpRecorder
from steplens.cluster._pytorch.substitutes import assume_value, use_gpu_paths
from steplens.core.errors import SteplensError

Build = Callable[..., Callable[[], object]]

# A capture changes PyTorch's global state while it lasts.
_CAPTURE_LOCK = threading.RLock()
_NO_CUDA = re.compile(
    "not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|dummy base class"
    "|NVTX functions not installed|aten._pin_memory"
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


def build_step(build: Build, device: Any, mesh: Any) -> Callable[[], object]:
    step = build(device) if mesh is None else build(device, mesh)
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise SteplensError(
            f"`build` gave a {type(step).__name__}; return a function that runs one step"
        )
    return step


def device_mesh(device_type: str, axes: Mapping[str, int]) -> Any:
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
            step = build_step(build, torch.device("cpu"), mesh)
            recorder.stage = "warming up"
            step()
            # Only the young generations: a full collection could outlast a small capture.
            gc.collect(1)
            recorder.begin()
            step()
            recorder.end()
    graph = recorder.graph
    graph.devices = prod(axes.values()) if axes else 1
    return graph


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
        if not any(words in str(error) for words in ("not allocated yet", "data pointer")):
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

    def note_optimizer(inside: bool) -> Callable[..., None]:
        return lambda *_: setattr(recorder, "in_optimizer", inside)

    # Clipping takes its `foreach` path only for the types in this list.
    _foreach_utils._foreach_supported_types.append(FakeTensor)
    with (
        ExitStack() as stack,
        patch.object(torch.UntypedStorage, "resize_", resized),
        patch.object(torch.utils, "swap_tensors", swapped),
        register_optimizer_step_pre_hook(note_optimizer(True)),
        register_optimizer_step_post_hook(note_optimizer(False)),
        recorder.streams.patch_streams(),
        # For inference, a whole encoder layer would be one op that has no model.
        patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
    ):
        stack.callback(_foreach_utils._foreach_supported_types.remove, FakeTensor)
        yield


@contextmanager
def _fake_process_group(axes: Mapping[str, int], recorder: OpRecorder) -> Iterator[Any]:
    """Act as rank 0 of a job whose collectives return at once, and yield its mesh."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor._sharding_prop import ShardingPropagator
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        raise SteplensError(
            "this process is already in a process group; capture before init_process_group, or in "
            "a process of its own"
        )

    def unrecorded(owner: Any, name: str, on_real_tensors: bool) -> Any:
        original = getattr(owner, name)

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
            unrecorded(DeviceMesh, "_concatenate", True),
            # DTensor finds the shape of a result by running the op on whole tensors.
            unrecorded(ShardingPropagator, "_propagate_tensor_meta_non_cached", False),
        ):
            yield device_mesh("cpu", axes)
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
            (torch.cuda, "synchronize", lambda *_, **__: recorder.synchronize()),
            (torch.accelerator, "synchronize", lambda *_, **__: recorder.synchronize()),
        ]
    with ExitStack() as stack:
        for owner, name, substitute in substitutes:
            dispatch = during_capture(getattr(owner, name), substitute)
            stack.enter_context(patch.object(owner, name, dispatch))
        yield
