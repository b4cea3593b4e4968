"""`Workload`, which is what has to happen in one step, and what runs it on this machine."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

from steplens.api.run import Run
from steplens.cluster._graphs.graph import LiveTensor, OpGraph, op_label
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._graphs.transformer import TransformerGraphBuilder
from steplens.cluster._planner.job import Parallelism, Training, TrainingJob, checked_job
from steplens.cluster._simulator import run_of
from steplens.core.errors import SteplensError, check_choice, check_counts, check_type
from steplens.core.notes import Note
from steplens.core.versions import Self
from steplens.costs.ops import VIEW
from steplens.devices.hardware import Hardware, HardwareLike
from steplens.devices.machine import DeviceType
from steplens.ingest.parse.documents import read_file
from steplens.models.spec import ModelSpec
from steplens.readers.rules import TraceRules
from steplens.store.capture import Capture

Framework = Literal["torch", "jax"]


class Runner(Protocol):
    """Runs one workload on one of this machine's devices."""

    def times_ns(self, warmup: int, repeats: int) -> list[int]: ...

    def profile(self, steps: int, notes: Iterable[Note]) -> Run: ...

    def live_at_peak(self) -> tuple[tuple[LiveTensor, ...], Note]:
        """Return the tensors at the peak, and a note on what was counted."""


class NoKernelError(Exception):
    """The device cannot run the step, though the CPU might."""


def time_steps(
    step: Callable[[], object], warmup: int, repeats: int, before: Callable[[], object] = tuple
) -> list[int]:
    """Return the nanoseconds of each repeat. `step` must not return until the device is done."""
    times = []
    for _ in range(warmup + repeats):
        before()
        start = time.perf_counter_ns()
        step()
        times.append(time.perf_counter_ns() - start)
    return times[warmup:]


def read_trace(path: Path, notes: Iterable[Note]) -> Run:
    """Read a trace into memory, so that its file can be deleted."""
    parts = read_file(path, TraceRules.load(), 1, lambda _: None)
    captures = [part for part in parts if isinstance(part, Capture)]
    return run_of(captures, "a step measured here", notes)


@dataclass(frozen=True, slots=True)
class Op:
    """One op of a step."""

    name: str
    """The op's name and its index in the step, as in `aten::mm#12`."""
    kind: str
    phase: str
    rank: int
    stream: int
    shapes: tuple[Any, ...]
    dtypes: tuple[str, ...]
    flops: int | None
    bytes: int | None
    """Bytes read and written, or the full buffer of a collective."""
    collective: str | None
    group: tuple[int, ...] | None
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    """This and `reads` are indices into `Workload.tensors`."""
    after: tuple[int, ...]
    """The indices of the ops that have to end first."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """The memory of one tensor and of its views."""

    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    role: str
    rank: int
    made_by: int | None
    """The index of the op that allocates it, or None if it exists before the step."""
    freed_after: int | None
    """The index of its last op, or None if it outlives the step."""


@dataclass(frozen=True)
class RecordedRun:
    run: Run
    source: Hardware | None


def load_backend(framework: str, module: str = "backend") -> ModuleType:
    """Import a module of a framework's package. The frameworks are optional and slow to import."""
    if not find_spec(framework):
        raise SteplensError(f"{framework} is not installed; pip install 'steplens[{framework}]'")
    package = "_pytorch" if framework == "torch" else "_xla"
    return import_module(f"steplens.cluster.{package}.{module}")


class Workload:
    """The ops and tensors of one step. Make one with a `from_` method.

    A step function is captured when its ops are first needed.
    """

    def __init__(
        self,
        _capture: Callable[[bool], OpGraph],
        _origin: Framework | TrainingJob | RecordedRun,
        _device: DeviceType | None = None,
        _runner: Callable[[int | None], Runner] | None = None,
    ) -> None:
        check_choice("device", _device, (None, "cpu", "gpu"))
        self._capture = cache(_capture)
        self._origin = _origin
        self._device = _device
        self._runner = _runner

    @classmethod
    def from_torch(
        cls,
        build: Callable[..., Callable[[], object]],
        *,
        mesh: Mapping[str, int] | None = None,
        device: DeviceType | None = None,
    ) -> Self:
        """Describe a PyTorch step.

        `build(device)` makes the model and its data, and returns a function that runs one step.
        With a `mesh` such as `{"dp": 8, "tp": 8}`, it is `build(device, device_mesh)`.
        """
        _check_function("build", build)
        if mesh is not None and not (isinstance(mesh, Mapping) and mesh):
            raise SteplensError(f"mesh is {mesh!r}; give the size of each axis, as in {{'dp': 8}}")
        check_counts(**{f"the mesh's {name}": size for name, size in (mesh or {}).items()})
        axes = dict(mesh) if mesh else None
        backend = load_backend("torch")
        backend.check_build(build, axes)
        runner = partial(backend.TorchRunner, build, axes)
        return cls(partial(backend.capture, build, axes), "torch", device, runner)

    @classmethod
    def from_jax(
        cls, function: Callable[..., Any], *arguments: Any, device: DeviceType | None = None
    ) -> Self:
        """Describe a JAX function. The arguments are trees of arrays or `jax.ShapeDtypeStruct`."""
        _check_function("function", function)
        backend = load_backend("jax")
        runner = partial(backend.JaxRunner, function, arguments)
        return cls(partial(backend.capture, function, arguments), "jax", device, runner)

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | ModelSpec,
        training: Training,
        parallelism: Parallelism | None = None,
    ) -> Self:
        """Describe a transformer's step, from its `config.json`, that file's folder or contents."""
        model = config if isinstance(config, ModelSpec) else ModelSpec.from_config(config)
        job = checked_job(model, training, parallelism)
        graph = cache(lambda: TransformerGraphBuilder(job).build())
        return cls(lambda _: graph(), job)

    @classmethod
    def from_run(cls, run: Run, *, source: HardwareLike | None = None) -> Self:
        """Describe the first rank's median step of a recorded run.

        `source` names the hardware of the recording, where the trace does not.
        """
        check_type("run", run, Run, "pass steplens.open(PATH)")
        graph, _ = RecordedStep.of(run).graph()
        hardware = None if source is None else Hardware.of(source)
        return cls(lambda _: graph, RecordedRun(run, hardware))

    def _graph(self, on_cpu: bool | None = None) -> OpGraph:
        graph = self._capture(self._device == "cpu" if on_cpu is None else on_cpu)
        if all(node.kernel.kind == VIEW for node in graph.nodes):
            raise SteplensError(
                "the step computes nothing; have it run the model, and use a result"
            )
        return graph

    def _framework(self) -> Framework:
        if not isinstance(self._origin, str):
            raise SteplensError(
                "a config or a recorded run has no code to run here; use a virtual cluster, such "
                "as Cluster('h100'), or the file that `steplens calibrate` writes"
            )
        return self._origin

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """The ops in the order of their launch, as on a GPU unless `device` is `cpu`."""
        graph = self._graph()
        return tuple(
            Op(
                *(op_label(graph, i), kernel.kind, phase, rank, stream),
                *(kernel.shapes, kernel.dtypes, kernel.flops, kernel.bytes, kernel.operation),
                *(kernel.group and kernel.group.ranks, reads, writes, after),
            )
            for i, (kernel, phase, rank, stream, reads, writes, after) in enumerate(graph.nodes)
        )

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(b.shape, b.dtype, b.bytes, b.role, b.rank, b.made_by, b.freed_after)
            for b in self._graph().blocks
        )

    @property
    def notes(self) -> tuple[Note, ...]:
        """Notes on what the capture had to assume."""
        return self._graph().notes.formatted()


def _check_function(name: str, function: object) -> None:
    if not callable(function):
        raise SteplensError(f"{name} is a {type(function).__name__}; pass a function")
