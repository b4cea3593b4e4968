"""The engine of a cluster that is not here, on which steps are simulated."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from steplens.api.run import Run
from steplens.cluster._graphs.graph import OpGraph, OpSpan, PeakMemory, live_at_peak, op_label
from steplens.cluster._graphs.recorded import RecordedStep
from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.step import estimate_step
from steplens.cluster._predictions.prediction import predict
from steplens.cluster._results import Costs, op_costs, recorded_costs
from steplens.cluster._simulation import simulator
from steplens.cluster._simulation.emitting import emit
from steplens.cluster._workload import RecordedRun, Workload
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.units import format_bytes
from steplens.costs.constants import fitted_constants
from steplens.costs.formulas import FORMULAS
from steplens.costs.ops import KernelCost, OpCostModel, lacks_peak
from steplens.devices.catalogue import CPU, usable_bytes
from steplens.devices.hardware import Hardware
from steplens.devices.machine import DeviceInfo
from steplens.store.capture import MODELLED
from steplens.store.schema import HOST
from steplens.taxonomy import operators


class _Simulation(NamedTuple):
    graph: OpGraph
    costs: list[KernelCost]
    spans: list[OpSpan]
    play: Callable[[Sequence[KernelCost]], list[OpSpan]]
    notes: Notes


class VirtualEngine:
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
        spec = self._hardware.device
        names = tuple(info.name for info in self.devices(graph.devices) if info.spec)
        return {
            op_label(graph, i): () if lacks_peak(spec, node.kernel) else names
            for i, node in enumerate(graph.nodes)
        }

    def measure_costs(self, workload: Workload, warmup: int, repeats: int) -> Costs:
        origin = workload._origin
        if isinstance(origin, RecordedRun) and RecordedStep.of(origin.run).device != HOST:
            return self._replay(origin)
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
            run_time_ns=simulator.step_ns(spans),
            low_ns=low,
            high_ns=high,
            modelled_share=known / busy if busy else None,
            notes=notes.formatted(),
            _ops=partial(op_costs, graph, spans, self._first.name, costs),
            _run=partial(emit, graph, spans, self._first, notes.templates()),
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
        software = origin.training.software if isinstance(origin, TrainingJob) else "eager"
        if isinstance(origin, TrainingJob):
            costs = simulator.scale_to_planner(origin, hardware, graph, costs)
        elif self._on_cpu:
            costs = simulator.add_cpu_memory_effects(hardware.device, graph, costs)
        contention = fitted_constants().for_software(software, "step.contention")
        play = partial(simulator.simulate, graph, on_cpu=self._on_cpu, contention=contention)
        return _Simulation(graph, costs, play(costs), play, notes)

    def _error_range(self, workload: Workload, result: _Simulation) -> tuple[int, int]:
        """Simulate with every op at the low end of its model's errors, and then at the high end."""
        total = simulator.step_ns(result.spans)
        if isinstance(job := workload._origin, TrainingJob):
            step = estimate_step(self._hardware, job.model, job.training, job.parallel)
            return total * step.low_ns // step.step_ns, total * step.high_ns // step.step_ns
        ranges = fitted_constants().ranges
        errors = [
            ranges.get(cost.link or node.kernel.kind)
            or ranges["matmul" if node.kernel.flops else "streaming"]
            for node, cost in zip(result.graph.nodes, result.costs, strict=True)
        ]

        def at_end(side: int) -> int:
            pairs = zip(result.costs, errors, strict=True)
            scaled = [cost._replace(device_ns=cost.device_ns * e[side]) for cost, e in pairs]
            return simulator.step_ns(result.play(scaled))

        return min(at_end(0), total), max(at_end(1), total)

    def _replay(self, recording: RecordedRun) -> Costs:
        run = recording.run
        prediction = predict(run, self._hardware, source=recording.source)
        replayed = prediction.run
        if prediction.step_ns is None or replayed is None:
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
            _ops=partial(recorded_costs, replayed, self._first.name),
            _run=lambda: replayed,
        )
