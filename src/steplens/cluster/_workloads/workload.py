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
from steplens.cluster._running import Runner
from steplens.cluster._simulation.lifetimes import op_label
from steplens.cluster._transformers.job import Job, Parallelism, Training, feasible_job
from steplens.cluster._workloads.configured import graph_of
from steplens.cluster._workloads.graph import VIEW, Graph
from steplens.cluster._workloads.recorded import RecordedStep
from steplens.core.checks import check_choice, check_counts, check_type
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.devices.hardware import Hardware, On
from steplens.devices.machine import DeviceType
from steplens.models.transformer import Transformer

Framework = Literal["torch", "jax"]


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    """The op and its place in the step, as in `aten::mm#12`."""
    kind: str
    phase: str
    rank: int
    stream: int
    shapes: tuple[Any, ...]
    dtypes: tuple[str, ...]
    flops: int | None
    bytes: int | None
    """Read and written; of a collective, its full buffer."""
    collective: str | None
    group: tuple[int, ...] | None
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    """This and `reads` are places in `Workload.tensors`."""
    after: tuple[int, ...]
    """The places of the ops that have to end first."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """With its views."""

    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    role: str
    rank: int
    made_by: int | None
    """The place of an op; None if it is there before the step."""
    freed_after: int | None
    """None if it outlives the step."""


@dataclass(frozen=True)
class Recording:
    run: Run
    source: Hardware | None


def backend(framework: Framework, module: str) -> ModuleType:
    if not find_spec(framework):
        raise SteplensError(f"{framework} is not installed; pip install 'steplens[{framework}]'")
    package = "_pytorch" if framework == "torch" else "_xla"
    return import_module(f"steplens.cluster.{package}.{module}")


class Workload:
    """Make one with a `from_` method. A function is captured when its ops are first needed."""

    def __init__(
        self,
        _capture: Callable[[bool], Graph],
        _origin: Framework | Job | Recording,
        _device: DeviceType | None = None,
        _runner: Callable[[int | None], Runner] | None = None,
    ) -> None:
        check_choice("device", _device, (None, "cpu", "gpu"))
        self._capture = cache(_capture)
        self._origin, self._device, self._runner = _origin, _device, _runner

    @classmethod
    def from_torch(
        cls,
        build: Callable[..., Callable[[], object]],
        *,
        mesh: Mapping[str, int] | None = None,
        device: DeviceType | None = None,
    ) -> Self:
        """`build(device)` makes the model and its data, and returns a function that runs a step.

        With a `mesh` such as `{"dp": 8, "tp": 8}`, it is `build(device, device_mesh)`.
        """
        _check_function("build", build)
        if mesh is not None and not (isinstance(mesh, Mapping) and mesh):
            raise SteplensError(f"mesh is {mesh!r}; give the size of each axis, as in {{'dp': 8}}")
        check_counts(**{f"the mesh's {name}": size for name, size in (mesh or {}).items()})
        axes = dict(mesh) if mesh else None
        backend("torch", "capture").check_build(build, axes)
        capture = partial(backend("torch", "capture").capture, build, axes)
        runner = partial(backend("torch", "running").TorchRunner, build, axes)
        return cls(capture, "torch", device, runner)

    @classmethod
    def from_jax(
        cls, function: Callable[..., Any], *arguments: Any, device: DeviceType | None = None
    ) -> Self:
        """The arguments are trees of arrays, or of `jax.ShapeDtypeStruct`."""
        _check_function("function", function)
        capture = partial(backend("jax", "capture").capture, function, arguments)
        runner = partial(backend("jax", "running").JaxRunner, function, arguments)
        return cls(capture, "jax", device, runner)

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | Transformer,
        training: Training,
        parallelism: Parallelism | None = None,
    ) -> Self:
        """From a Hugging Face `config.json`, the folder that has it, or its contents."""
        model = config if isinstance(config, Transformer) else Transformer.from_config(config)
        job = feasible_job(model, training, parallelism)
        graph = cache(partial(graph_of, job))
        return cls(lambda _: graph(), job)

    @classmethod
    def from_run(cls, run: Run, *, source: On | None = None) -> Self:
        """Its ops and tensors are those of the first rank's median step.

        `source` names the hardware of the recording, where the trace does not.
        """
        check_type("run", run, Run, "pass steplens.open(PATH)")
        graph, _ = RecordedStep.of(run).graph()
        return cls(lambda _: graph, Recording(run, None if source is None else Hardware.of(source)))

    def _graph(self, on_cpu: bool | None = None) -> Graph:
        graph = self._capture(self._device == "cpu" if on_cpu is None else on_cpu)
        if all(node.kernel.kind == VIEW for node in graph.nodes):
            raise SteplensError(
                "the step computes nothing; have it run the model, and use a result"
            )
        return graph

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """In the order of their launch, as on a GPU unless `device` is `cpu`."""
        graph = self._graph()
        return tuple(
            Op(
                *(op_label(graph, at), kernel.kind, phase, rank, stream),
                *(kernel.shapes, kernel.dtypes, kernel.flops, kernel.bytes, kernel.operation),
                *(kernel.group and kernel.group.ranks, reads, writes, after),
            )
            for at, (kernel, phase, rank, stream, reads, writes, after) in enumerate(graph.nodes)
        )

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(each.shape, each.dtype, each.bytes, each.role, each.rank, each.made, each.freed)
            for each in self._graph().blocks
        )

    @property
    def notes(self) -> tuple[Note, ...]:
        """What the capture had to assume."""
        return self._graph().notes.worded()


def _check_function(name: str, function: object) -> None:
    if not callable(function):
        raise SteplensError(f"{name} is a {type(function).__name__}; pass a function")
