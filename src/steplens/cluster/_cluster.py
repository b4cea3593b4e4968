"""`Cluster`, its results, and its two engines: one simulates a step, and one runs it here."""

import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

from steplens.api.run import Run
from steplens.cluster import _simulator
from steplens.cluster._graphs.config import ConfigGraph
from steplens.cluster._graphs.graph import OpGraph, OpSpan, PeakMemory, live_at_peak, op_label
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.step import estimate_step
from steplens.cluster._prediction import predict
from steplens.cluster._workload import NoKernelError, RecordedRun, Runner, Workload, load_backend
from steplens.core.errors import SteplensError, check_choice, check_counts, check_type
from steplens.core.notes import Note, Notes, format_list
from steplens.core.progress import Progress
from steplens.core.units import format_bytes
from steplens.costs.collectives import link_range_name
from steplens.costs.constants import fitted_constants
from steplens.costs.formulas import FORMULAS
from steplens.costs.kernels import PRECISION_BYTES
from steplens.costs.ops import VIEW, KernelCost, OpCostModel, lacks_peak
from steplens.devices.hardware import CPU, Device, Hardware, HardwareLike, usable_bytes
from steplens.devices.machine import DeviceInfo, DeviceType, local_devices, peak_gigaops
from steplens.store.capture import MODELLED
from steplens.store.schema import HOST
from steplens.taxonomy import operators

_Result = TypeVar("_Result")
_PROFILED_STEPS = 3


@dataclass(frozen=True, slots=True)
class OpCost:
    """The work, time and memory of one op of a step."""

    name: str
    kind: str
    phase: str
    device: str
    shapes: tuple[Any, ...]
    flops: int | None
    bytes: int | None
    start_ns: int
    time_ns: int
    compute_ns: int | None
    memory_ns: int | None
    """This and `compute_ns` are its times at the device's peaks. None if it was not simulated."""
    output_bytes: int
    temporary_bytes: int
    modelled: bool | None
    """False if its time is carried over or a bound. None if it was not simulated."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The time of one step, measured or modelled."""

    device: str
    """The device that the step was placed on, or the first of several."""
    run_time_ns: int
    low_ns: int | None
    high_ns: int | None
    """The slowest repeat, or the top of a model's range if one is known. Likewise `low_ns`."""
    modelled_share: float | None
    """The share of the device's time that has a model. None if the step was measured."""
    notes: tuple[Note, ...]
    _ops: Callable[[], tuple[OpCost, ...]] = field(repr=False, compare=False)
    _run: Callable[[], Run | None] = field(repr=False, compare=False)

    @cached_property
    def ops(self) -> tuple[OpCost, ...]:
        """The cost of each op. A real cluster has them only with `detailed_stats`."""
        return self._ops()

    @cached_property
    def run(self) -> Run | None:
        """The step as a run. A real cluster has one only with `timeline`."""
        return self._run()


def _recorded_costs(run: Run, device: str) -> tuple[OpCost, ...]:
    return _op_costs(*RecordedStep.of(run).graph(), device)


def _op_costs(
    graph: OpGraph, spans: Sequence[OpSpan], device: str, costs: Sequence[KernelCost] | None = None
) -> tuple[OpCost, ...]:
    """List the ops that do work, which views do not. `costs` is None for a recorded step."""
    type_, _, first = device.partition(":")
    outputs: Counter[int | None] = Counter()
    temporaries: Counter[int | None] = Counter()
    for block in graph.blocks:
        # A trace tells outputs from scratch memory only by when they are freed.
        is_scratch = costs is None and block.freed_after == block.made_by
        (temporaries if is_scratch else outputs)[block.made_by] += block.bytes

    ops = []
    for i, (node, (_, _, start, end)) in enumerate(zip(graph.nodes, spans, strict=True)):
        if (kernel := node.kernel).kind == VIEW:
            continue
        cost = costs[i] if costs else None
        op = OpCost(
            name=op_label(graph, i),
            kind=kernel.kind,
            phase=node.phase,
            device=f"{type_}:{int(first) + node.rank}",
            shapes=kernel.shapes,
            flops=kernel.flops,
            bytes=kernel.bytes,
            start_ns=int(start),
            time_ns=int(end - start) if cost else kernel.recorded_ns or 0,
            compute_ns=round(cost.compute_ns) if cost and cost.compute_ns is not None else None,
            memory_ns=round(cost.memory_ns) if cost and cost.memory_ns is not None else None,
            output_bytes=outputs[i],
            temporary_bytes=temporaries[i] + kernel.scratch_bytes,
            modelled=cost.is_modelled if cost else None,
        )
        ops.append(op)
    return tuple(ops)


class _Simulation(NamedTuple):
    graph: OpGraph
    costs: list[KernelCost]
    spans: list[OpSpan]
    play: Callable[[Sequence[KernelCost]], list[OpSpan]]
    notes: Notes


class _VirtualEngine:
    """Answers for a `Cluster` by simulating a step, or by replaying one that a device recorded."""

    def __init__(self, hardware: Hardware, allow_soft_placement: bool) -> None:
        self._hardware = hardware
        self._allow_soft_placement = allow_soft_placement
        self._on_cpu = hardware.device.family == CPU
        self._usable = usable_bytes(hardware.device)
        self._first = DeviceInfo._from_spec(hardware.device, 0)

    def devices(self, needed: int = 1) -> list[DeviceInfo]:
        count = self._hardware.count or needed
        host = [] if self._on_cpu else [DeviceInfo(name="cpu:0", type="cpu")]
        return host + [DeviceInfo._from_spec(self._hardware.device, n) for n in range(count)]

    def op_names(self) -> set[str]:
        return {*FORMULAS, *operators.known_op_names()}

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        graph = workload._graph(self._on_cpu)
        names = tuple(info.name for info in self.devices(graph.devices) if info.spec)
        return {
            op_label(graph, i): () if lacks_peak(self._hardware.device, node.kernel) else names
            for i, node in enumerate(graph.nodes)
        }

    def measure_costs(self, workload: Workload, warmup: int, repeats: int) -> Costs:
        origin = workload._origin
        if isinstance(origin, RecordedRun) and RecordedStep.of(origin.run).device != HOST:
            return self._replay(origin.run, origin.source)
        graph, costs, spans, _, notes = result = self._simulate(workload)
        busy = sum(cost.device_ns for cost in costs)
        known = sum(cost.device_ns for cost in costs if cost.is_modelled)
        low, high = (None, None) if self._on_cpu else self._error_range(workload, result)
        peak = max(sum(t.bytes for t in live_at_peak(graph, rank, spans)) for rank in graph.ranks)
        if self._usable is not None and peak > self._usable:
            notes.warn(
                "does_not_fit",
                f"the step would run out of memory: it needs about {format_bytes(peak)}, and "
                f"{self._hardware.device.name} has room for {format_bytes(self._usable)}",
            )
        return Costs(
            device=self._first.name,
            run_time_ns=_simulator.step_ns(spans),
            low_ns=low,
            high_ns=high,
            modelled_share=known / busy if busy else None,
            notes=notes.formatted(),
            _ops=partial(_op_costs, graph, spans, self._first.name, costs),
            _run=partial(_simulator.emit, graph, spans, self._first, notes.templates()),
        )

    def peak_memory_usage(self, workload: Workload) -> dict[str, PeakMemory]:
        if isinstance(workload._origin, RecordedRun):
            dataset = workload._origin.run._dataset
            steps = {rank: RecordedStep.of(Run(dataset.select(rank))) for rank in dataset.ranks}
            tensors = {rank: step.live_at_peak(is_complete=False) for rank, step in steps.items()}
            notes = Notes()
            notes.info(MODELLED, "memory is carried over from the recording, whatever the device")
            if None in tensors.values():
                notes.warn("no_allocations", "no memory events here; record with --memory")
            world = max(max(tensors) + 1, *(part.info.world_size or 1 for part in dataset.parts))
            used = self._hardware.count or world
        else:
            graph, _, spans, _, notes = self._simulate(workload)
            tensors = {rank: live_at_peak(graph, rank, spans) for rank in graph.ranks}
            used = graph.devices
        peaks = {}
        for rank, live in tensors.items():
            peak = None if live is None else sum(tensor.bytes for tensor in live)
            fits = None if self._usable is None or peak is None else peak <= self._usable
            peaks[rank] = PeakMemory(peak, live or (), fits, notes.formatted())
        by_device = {info.name: PeakMemory(None) for info in self.devices(used)}
        ranks = sorted(peaks)
        for number in range(used):
            nearest = ranks[max(bisect_right(ranks, number) - 1, 0)]
            by_device[f"{self._first.type}:{number}"] = peaks[nearest]
        return by_device

    def _simulate(self, workload: Workload) -> _Simulation:
        hardware = self._hardware
        origin = workload._origin
        notes = Notes()
        if workload._device not in (None, self._first.type):
            message = f"the workload asks for a {workload._device.upper()}, and {hardware} has none"
            if not self._allow_soft_placement:
                raise SteplensError(f"{message}; change its device, or allow soft placement")
            notes.warn("soft_placement", f"{message}, so it is placed on {self._first.name}")
        graph = workload._graph(self._on_cpu)
        if hardware.count and graph.devices > hardware.count:
            raise SteplensError(
                f"the workload needs {graph.devices:,} devices, more than {hardware}; ask for "
                f"{graph.devices}x of them"
            )
        notes.info(MODELLED, f"this step is modelled on {hardware}: nothing in it was measured")
        notes.extend(graph.notes.templates())
        if hardware.count and graph.devices < hardware.count:
            notes.warn(
                "idle_devices",
                f"the step uses {graph.devices:,} of the {hardware.count:,} devices, and the rest "
                "are idle; its mesh or parallelism sets how many",
            )
        if graph.devices > len(graph.ranks):
            message = "one rank of each pipeline stage is simulated"
            notes.info("ranks_alike", f"{message}; the others are taken to be like it")
        if isinstance(origin, RecordedRun):
            message = "of a run on a CPU, only the ops are simulated"
            notes.warn("ops_only", f"{message}: the time between them is left out")
        model = OpCostModel(hardware, self._allow_soft_placement, notes)
        costs = model.costs([node.kernel for node in graph.nodes], graph.is_compiled)
        software = origin.training.profile if isinstance(origin, TrainingJob) else "eager"
        if isinstance(graph, ConfigGraph):
            costs = graph.software_costs(hardware, costs)
        elif self._on_cpu:
            costs = _simulator.add_cpu_memory_effects(hardware.device, graph, costs)
        contention = fitted_constants().for_software(software, "step.contention")
        play = partial(_simulator.simulate, graph, on_cpu=self._on_cpu, contention=contention)
        return _Simulation(graph, costs, play(costs), play, notes)

    def _error_range(self, workload: Workload, result: _Simulation) -> tuple[int, int]:
        """Simulate with every op at the low end of its model's errors, and then at the high end."""
        total = _simulator.step_ns(result.spans)
        if isinstance(job := workload._origin, TrainingJob):
            step = estimate_step(self._hardware, job.model, job.training, job.parallel)
            return total * step.low_ns // step.step_ns, total * step.high_ns // step.step_ns
        ranges = fitted_constants().ranges
        errors = [
            ranges.get(link_range_name(cost.link) if cost.link else node.kernel.kind)
            or ranges["matmul" if node.kernel.flops else "streaming"]
            for node, cost in zip(result.graph.nodes, result.costs, strict=True)
        ]

        def at_end(side: int) -> int:
            pairs = zip(result.costs, errors, strict=True)
            scaled = [cost._replace(device_ns=cost.device_ns * e[side]) for cost, e in pairs]
            return _simulator.step_ns(result.play(scaled))

        return min(at_end(0), total), max(at_end(1), total)

    def _replay(self, run: Run, source: Hardware | None) -> Costs:
        prediction = predict(run, self._hardware, source=source)
        if prediction.step_ns is None or (replayed := prediction.run) is None:
            raise SteplensError(f"{run._dataset.path} has no step to replay; record a longer one")
        notes = Notes(prediction.notes)
        notes.info(MODELLED, f"this step is a recorded one, replayed on {self._hardware}")
        return Costs(
            device=self._first.name,
            run_time_ns=prediction.step_ns,
            low_ns=prediction.low_ns,
            high_ns=prediction.high_ns,
            modelled_share=prediction.modelled_share,
            notes=notes.formatted(),
            _ops=partial(_recorded_costs, replayed, self._first.name),
            _run=lambda: replayed,
        )


@dataclass(frozen=True)
class _LocalEngine:
    """Answers for a `Cluster` by running the step on this machine."""

    allow_soft_placement: bool
    detailed_stats: bool
    timeline: bool

    def devices(self) -> list[DeviceInfo]:
        return local_devices()

    def op_names(self) -> set[str]:
        installed = filter(find_spec, ("torch", "jax"))
        return {op for name in installed for op in load_backend(name).op_names()}

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        framework = workload._framework()
        module = load_backend(framework)
        has_gpu = module.gpu_index() is not None
        graph = workload._graph(on_cpu=workload._device == "cpu" or not has_gpu)
        usable = [info for info in self.devices() if has_gpu or info.type == "cpu"]
        by_op = {
            name: tuple(
                info.name
                for info in usable
                # XLA compiles every primitive for each of its backends.
                if framework == "jax" or module.has_kernel(name, info.type == "cpu")
            )
            for name in {node.kernel.name for node in graph.nodes}
        }
        return {op_label(graph, i): by_op[n.kernel.name] for i, n in enumerate(graph.nodes)}

    def measure_costs(self, workload: Workload, warmup: int, repeats: int) -> Costs:
        def measure(runner: Runner, device: str, notes: Notes) -> Costs:
            times = runner.times_ns(warmup, repeats)
            run = None
            if self.detailed_stats or self.timeline:
                message = "ops and the timeline come from later steps, which the profiler slows"
                notes.info("profiled", message)
                run = runner.profile(min(repeats, _PROFILED_STEPS), notes.templates())
            if not (self.detailed_stats and self.timeline):
                message = "ops need detailed_stats=True, and a run needs timeline=True"
                notes.info("not_recorded", message)
            return Costs(
                device=device,
                run_time_ns=median_low(times),
                low_ns=min(times),
                high_ns=max(times),
                modelled_share=None,
                notes=notes.formatted(),
                _ops=lambda: _recorded_costs(run, device) if run and self.detailed_stats else (),
                _run=lambda: run if self.timeline else None,
            )

        return self._run_placed(workload, measure)

    def peak_memory_usage(self, workload: Workload) -> dict[str, PeakMemory]:
        def measure(runner: Runner, device: str, notes: Notes) -> dict[str, PeakMemory]:
            live, note = runner.live_at_peak()
            notes.extend([note])
            peak = PeakMemory(sum(tensor.bytes for tensor in live), live, True, notes.formatted())
            return {info.name: PeakMemory(None) for info in self.devices()} | {device: peak}

        return self._run_placed(workload, measure)

    def _run_placed(
        self, workload: Workload, work: Callable[[Runner, str, Notes], _Result]
    ) -> _Result:
        """Do the work on the GPU if there is one, and else on the CPU where that is allowed."""
        framework = workload._framework()
        notes = Notes()
        assert workload._runner
        gpu = None if workload._device == "cpu" else load_backend(framework).gpu_index()
        problem = None
        if gpu is not None:
            try:
                return work(workload._runner(gpu), f"gpu:{gpu}", notes)
            except NoKernelError as error:
                problem = f"gpu:{gpu} cannot run the step ({error})"
        elif workload._device == "gpu":
            problem = f"the workload asks for a GPU, and {framework} finds none here"
        if problem and not self.allow_soft_placement:
            raise SteplensError(f"{problem}; use a virtual cluster, or allow soft placement")
        if problem:
            notes.warn("soft_placement", f"{problem}, so it ran on the CPU")
        return work(workload._runner(None), "cpu:0", notes)


class Cluster:
    """This machine, where steps really run, or any `devices`, on which they are simulated.

    `devices` is a name such as `"64xh100"`, a TOML file, a `Device` or a `Hardware`. On this
    machine, `detailed_stats` adds each op's cost and `timeline` a `Run`; a simulation has both.
    """

    def __init__(
        self,
        devices: HardwareLike | None = None,
        allow_soft_placement: bool = True,
        detailed_stats: bool = False,
        timeline: bool = False,
    ) -> None:
        self._engine: _LocalEngine | _VirtualEngine | None
        if devices is None:
            self._engine = _LocalEngine(allow_soft_placement, detailed_stats, timeline)
        elif isinstance(devices, str | os.PathLike | Device | Hardware):
            self._engine = _VirtualEngine(Hardware.of(devices), allow_soft_placement)
        else:
            raise SteplensError(
                f"devices is {devices!r}; give a name such as 8xh100, a spec file, a Device, or "
                "None for this machine"
            )

    def list_devices(self) -> list[DeviceInfo]:
        return self._open_engine().devices()

    def list_available_ops(self) -> list[str]:
        """List the ops of the installed frameworks, or in a simulation those that have a model."""
        return sorted(self._open_engine().op_names())

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        """Map each op to the devices that have a kernel for it, or a peak for its precision."""
        return self._open_engine().supported_devices(_check_workload(workload))

    def estimate_performance(
        self, device: str | DeviceInfo | Device, precision: str = "fp32"
    ) -> float | None:
        """Return a device's dense peak in GFLOP/s, or None if that is not known."""
        self._open_engine()
        check_choice("precision", precision, PRECISION_BYTES)
        if isinstance(device, Device):
            device = DeviceInfo._from_spec(device, 0)
        elif not isinstance(device, DeviceInfo):
            by_name = {info.name: info for info in self.list_devices()}
            if not isinstance(device, str) or device not in by_name:
                names = format_list(by_name)
                raise SteplensError(f"the cluster has no device {device!r}; use {names}")
            device = by_name[device]
        return peak_gigaops(device, precision)

    def measure_costs(self, workload: Workload, *, warmup: int = 3, repeats: int = 10) -> Costs:
        """Time a step and its ops. On this machine the step's time is the median of the repeats."""
        check_counts(0, warmup=warmup)
        check_counts(repeats=repeats)
        return self._open_engine().measure_costs(_check_workload(workload), warmup, repeats)

    def peak_memory_usage(self, workload: Workload) -> dict[str, PeakMemory]:
        """Map each device to its peak in a step, with the tensors that are alive then."""
        return self._open_engine().peak_memory_usage(_check_workload(workload))

    def shutdown(self) -> None:
        """Close the cluster. This may be repeated, and earlier results stay usable."""
        self._engine = None

    def _open_engine(self) -> _LocalEngine | _VirtualEngine:
        if self._engine is None:
            raise SteplensError("the cluster has been shut down; make a new one")
        return self._engine


@contextmanager
def provision(
    devices: HardwareLike | None = None,
    allow_soft_placement: bool = True,
    detailed_stats: bool = False,
    timeline: bool = False,
) -> Iterator[Cluster]:
    """Yield a `Cluster` that is shut down however the block ends."""
    cluster = Cluster(devices, allow_soft_placement, detailed_stats, timeline)
    try:
        yield cluster
    finally:
        cluster.shutdown()


def _check_workload(workload: Workload) -> Workload:
    advice = "make one with Workload.from_torch, from_jax, from_config or from_run"
    check_type("workload", workload, Workload, advice)
    return workload


def calibrate(device: DeviceType | None = None, *, rounds: int = 3, quick: bool = False) -> Device:
    """Measure a device of this machine into a data sheet, which a `Cluster` can simulate.

    By default that is the GPU if there is one, and else the CPU with the threads PyTorch now uses.
    """
    return measure_device(device, rounds, quick, Progress())


def measure_device(
    device: DeviceType | None, rounds: int, is_quick: bool, progress: Progress
) -> Device:
    check_choice("device", device, (None, "cpu", "gpu"))
    check_counts(rounds=rounds)
    gpu = None if device == "cpu" else load_backend("torch").gpu_index()
    if device == "gpu" and gpu is None:
        raise SteplensError("PyTorch finds no GPU here; calibrate the cpu")
    benchmark = load_backend("torch", "benchmark").Benchmark(gpu, is_quick)
    sheet: Device = benchmark.measure(rounds, progress)
    return sheet
