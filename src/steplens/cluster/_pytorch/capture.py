"""Runs a step on fake tensors, which have shapes and no memory."""

import gc
import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils import _foreach_utils

from steplens.cluster._pytorch.accelerator import as_on_a_gpu
from steplens.cluster._pytorch.fake_patches import with_habits
from steplens.cluster._pytorch.recorder import Recorder
from steplens.cluster._workloads.graph import Graph
from steplens.core.errors import SteplensError

Build = Callable[..., Callable[[], object]]

# A capture changes PyTorch's global state while it lasts.
_ONE_AT_A_TIME = threading.RLock()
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


def built(build: Build, device: Any, mesh: Any) -> Callable[[], object]:
    step = build(device) if mesh is None else build(device, mesh)
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise SteplensError(
            f"`build` gave a {type(step).__name__}; return a function that runs one step"
        )
    return step


def device_mesh(device_type: str, axes: Mapping[str, int]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def capture(build: Build, axes: Mapping[str, int] | None, on_cpu: bool) -> Graph:
    """Of the second step, since the first lacks the optimizer's state."""
    recorder = Recorder(on_cpu)
    with _ONE_AT_A_TIME, ExitStack() as stack:
        mesh = stack.enter_context(_fake_job(axes, recorder)) if axes else None
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_watching(recorder))
        stack.enter_context(with_habits(recorder, on_cpu))
        stack.enter_context(_explained())
        if not on_cpu:
            stack.enter_context(as_on_a_gpu())
        with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False), recorder:
            step = built(build, torch.device("cpu"), mesh)
            recorder.stage = "warming up"
            step()
            # The young generations: a full pass over a large process outlasts a small capture.
            gc.collect(1)
            recorder.begin()
            step()
            recorder.end()
    graph = recorder.graph
    graph.devices = prod(axes.values()) if axes else 1
    return graph


@contextmanager
def _explained() -> Iterator[None]:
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
def _watching(recorder: Recorder) -> Iterator[None]:
    resize, swap = torch.UntypedStorage.resize_, torch.utils.swap_tensors

    def swapped(old: Any, new: Any) -> None:
        """`Module.to` swaps fake parameters, which the weak references to them forbid."""
        if isinstance(old, FakeTensor) and old.device == new.device:
            old.data = new.data
        else:
            with patch.object(weakref, "getweakrefs", lambda _: []):
                swap(old, new)

    def resized(storage: Any, size: int) -> Any:
        before, result = storage.nbytes(), resize(storage, size)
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
        recorder.streams.watching(),
        # For inference, a whole encoder layer would be one op that has no model.
        patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
    ):
        stack.callback(_foreach_utils._foreach_supported_types.remove, FakeTensor)
        yield


@contextmanager
def _fake_job(axes: Mapping[str, int], recorder: Recorder) -> Iterator[Any]:
    """Rank 0 of a job whose collectives return at once."""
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

        def aside(*args: Any, **kwargs: Any) -> Any:
            with patch.object(recorder, "is_paused", True), ExitStack() as stack:
                if on_real_tensors:
                    stack.enter_context(unset_fake_temporarily())
                return original(*args, **kwargs)

        is_static = isinstance(vars(owner)[name], staticmethod)
        return patch.object(owner, name, staticmethod(aside) if is_static else aside)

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
