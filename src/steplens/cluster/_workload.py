"""`Workload`: what has to happen in one step."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal, Self

from steplens.api.run import Run
from steplens.cluster._graphs.graph import OpGraph, op_label
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._graphs.transformer import transformer_graph
from steplens.cluster._planner.job import Parallelism, Training, TrainingJob, checked_job
from steplens.cluster._runner import Runner
from steplens.core.errors import SteplensError, check_choice, check_counts, check_type
from steplens.core.notes import Note
from steplens.costs.ops import VIEW
from steplens.devices.hardware import Hardware, HardwareLike
from steplens.devices.machine import DeviceType
from steplens.models.transformer import Transformer

Framework = Literal["torch", "jax"]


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


def load_backend(framework: Framework, module: str) -> ModuleType:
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
        load_backend("torch", "capture").check_build(build, axes)
        capture = partial(load_backend("torch", "capture").capture, build, axes)
        runner = partial(load_backend("torch", "runner").TorchRunner, build, axes)
        return cls(capture, "torch", device, runner)

    @classmethod
    def from_jax(
        cls, function: Callable[..., Any], *arguments: Any, device: DeviceType | None = None
    ) -> Self:
        """Describe a JAX function. The arguments are trees of arrays or `jax.ShapeDtypeStruct`."""
        _check_function("function", function)
        capture = partial(load_backend("jax", "capture").capture, function, arguments)
        runner = partial(load_backend("jax", "runner").JaxRunner, function, arguments)
        return cls(capture, "jax", device, runner)

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | Transformer,
        training: Training,
        parallelism: Parallelism | None = None,
    ) -> Self:
        """Describe a transformer's step, from its `config.json`, that file's folder or contents."""
        model = config if isinstance(config, Transformer) else Transformer.from_config(config)
        job = checked_job(model, training, parallelism)
        graph = cache(partial(transformer_graph, job))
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
