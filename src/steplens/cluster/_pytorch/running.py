"""Really runs a PyTorch step."""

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
from steplens.cluster._pytorch.capture import Build, built, device_mesh
from steplens.cluster._running import NoKernelError, read_trace, timed
from steplens.cluster._simulation.lifetimes import LiveTensor
from steplens.cluster._workloads.recorded import RecordedStep
from steplens.core.errors import SteplensError
from steplens.core.notes import Note


def gpu_index() -> int | None:
    return int(torch.cuda.current_device()) if torch.cuda.is_available() else None


def op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def has_kernel(name: str, on_cpu: bool) -> bool:
    namespace, _, own = name.partition("::")
    forms = getattr(getattr(torch.ops, namespace), own).overloads()
    names = (name if form == "default" else f"{name}.{form}" for form in forms)
    is_computed = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return any(
        torch._C._dispatch_has_kernel(each) and is_computed(each, "CPU" if on_cpu else "CUDA")
        for each in names
    )


class TorchRunner:
    def __init__(self, build: Build, axes: Mapping[str, int] | None, gpu: int | None) -> None:
        self._build, self._axes, self._gpu = build, axes, gpu
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._step: Callable[[], None] | None = None
        if axes and not (dist.is_initialized() and dist.get_world_size() == prod(axes.values())):
            raise SteplensError(
                f"the step's mesh has {prod(axes.values())} ranks; run it under torchrun with that "
                "many, after init_process_group, or use a virtual cluster"
            )

    @contextmanager
    def _placed(self) -> Iterator[None]:
        try:
            with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
                yield
        except NotImplementedError as error:
            if self._gpu is None:
                raise
            raise NoKernelError(str(error).partition(". ")[0]) from error

    def _built(self) -> Callable[[], None]:
        mesh = device_mesh(self._device.type, self._axes) if self._axes else None
        step = built(self._build, self._device, mesh)

        def whole() -> None:
            step()
            if self._gpu is not None:
                torch.cuda.synchronize(self._device)

        return whole

    def times_ns(self, warmup: int, repeats: int) -> list[int]:
        with self._placed():
            self._step = self._built()
            if self._gpu is not None:
                torch.cuda.synchronize(self._device)
            return timed(self._step, warmup, repeats)

    def profile(self, steps: int, notes: Iterable[Note]) -> Run:
        with self._placed(), self._profiler(shapes=True) as profiler:
            _marked(self._step or self._built(), steps)
        return _read(profiler, notes)

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        # The profiler knows only the tensors that are made while it runs.
        # Recording shapes would keep tensors alive.
        with self._placed(), self._profiler(shapes=False) as profiler:
            step = self._built()
            _marked(step, 2)
        live = RecordedStep.of(_read(profiler, ()), is_last=True).live_at_peak(sees_all=True)
        told = "the peak is of the second step, and counts what `build` and the step allocate"
        return live or (), Note("allocator_events", told, level="info")

    def _profiler(self, shapes: bool) -> Any:
        if torch.autograd._profiler_enabled():
            raise SteplensError("another profiler is running; stop it before measuring")
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (self._gpu is not None)
        return profile(activities=activities, record_shapes=shapes, profile_memory=True)


def _marked(step: Callable[[], None], steps: int) -> None:
    for number in range(steps):
        with record_function(f"ProfilerStep#{number}"):
            step()


def _read(profiler: Any, notes: Iterable[Note]) -> Run:
    with tempfile.TemporaryDirectory(prefix="steplens-") as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "step.json")))
        return read_trace(path, notes)
