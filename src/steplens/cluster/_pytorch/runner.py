"""Runs and measures a PyTorch step on this machine."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._pytorch.capture import Build, build_step, device_mesh
from steplens.cluster._runner import NoKernelError, read_trace, time_steps
from steplens.core.errors import SteplensError
from steplens.core.notes import Note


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
        mesh = device_mesh(self._device.type, self._axes) if self._axes else None
        step = build_step(self._build, self._device, mesh)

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
