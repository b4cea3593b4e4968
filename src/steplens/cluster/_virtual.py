"""A cluster that is not here: steps are simulated."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from steplens.api.run import Run
from steplens.cluster._costs import Costs, op_costs
from steplens.cluster._predictions.prediction import predict
from steplens.cluster._simulation.emitting import emit
from steplens.cluster._simulation.fitted_rates import with_fitted_rates
from steplens.cluster._simulation.host_memory import with_memory_effects
from steplens.cluster._simulation.lifetimes import LiveTensor, PeakMemory, live_at_peak, op_label
from steplens.cluster._simulation.pricing import Price, Pricer, lacks_peak
from steplens.cluster._simulation.simulator import Times, simulate, step_ns
from steplens.cluster._transformers.job import Job
from steplens.cluster._transformers.step import estimate_step
from steplens.cluster._workloads.graph import Graph
from steplens.cluster._workloads.kinds import modelled_names
from steplens.cluster._workloads.recorded import RecordedStep
from steplens.cluster._workloads.workload import Recording, Workload
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes
from steplens.core.units import format_bytes
from steplens.costs.constants import fitted
from steplens.devices.catalogue import CPU, usable_bytes
from steplens.devices.hardware import Hardware
from steplens.devices.machine import DeviceInfo
from steplens.store.capture import MODELLED
from steplens.store.schema import HOST


@dataclass(frozen=True)
class _Simulation:
    graph: Graph
    prices: list[Price]
    times: list[Times]
    play: Callable[[Sequence[Price]], list[Times]]
    notes: Notes


class Virtual:
    def __init__(self, hardware: Hardware, is_soft: bool) -> None:
        self._hardware, self._is_soft = hardware, is_soft
        self._on_cpu = hardware.device.family == CPU
        self._first = DeviceInfo._of(hardware.device, 0)

    def devices(self, needed: int = 1) -> list[DeviceInfo]:
        own = (
            DeviceInfo._of(self._hardware.device, n) for n in range(self._hardware.count or needed)
        )
        host = [] if self._on_cpu else [DeviceInfo(name="cpu:0", type="cpu")]
        return [*host, *own]

    def op_names(self) -> set[str]:
        return modelled_names()

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        graph, spec = workload._graph(self._on_cpu), self._hardware.device
        names = tuple(each.name for each in self.devices(graph.devices) if each.spec)
        return {
            op_label(graph, at): () if lacks_peak(spec, node.kernel) else names
            for at, node in enumerate(graph.nodes)
        }

    def measure_costs(self, workload: Workload, warmup: int, repeats: int) -> Costs:
        origin = workload._origin
        if isinstance(origin, Recording) and RecordedStep.of(origin.run).device != HOST:
            return self._predicted(origin)
        done = self._simulated(workload)
        graph, prices, total = done.graph, done.prices, step_ns(done.times)
        busy = sum(price.device for price in prices)
        known = sum(price.device for price in prices if price.is_modelled)
        low, high = self._range(workload, done)
        self._remark_on_memory(done)
        return Costs(
            device=self._first.name,
            run_time_ns=total,
            low_ns=low,
            high_ns=high,
            modelled_share=known / busy if busy else None,
            notes=done.notes.worded(),
            _ops=partial(op_costs, graph, done.times, self._first.name, prices),
            _run=partial(emit, graph, done.times, self._first, done.notes.templates()),
        )

    def peak_memory_usage(self, workload: Workload) -> dict[str, PeakMemory]:
        origin, notes = workload._origin, Notes()
        lives: dict[int, tuple[LiveTensor, ...] | None]
        if isinstance(origin, Recording):
            lives, used = self._recorded_memory(origin.run, notes)
        else:
            done = self._simulated(workload)
            notes, used = done.notes, done.graph.devices
            lives = {rank: live_at_peak(done.graph, rank, done.times) for rank in done.graph.ranks}
        room, told = usable_bytes(self._hardware.device), notes.worded()
        peaks = {}
        for rank, live in lives.items():
            peak = None if live is None else sum(each.bytes for each in live)
            fits = None if room is None or peak is None else peak <= room
            peaks[rank] = PeakMemory(peak, live or (), fits, told)
        found = {each.name: PeakMemory(None) for each in self.devices(used)}
        ranks = sorted(peaks)
        for number in range(min(used, self._hardware.count or used)):
            like = ranks[max(bisect_right(ranks, number) - 1, 0)]
            found[f"{self._first.type}:{number}"] = peaks[like]
        return found

    def _remark_on_memory(self, done: _Simulation) -> None:
        lives = (live_at_peak(done.graph, rank, done.times) for rank in done.graph.ranks)
        peak = max(sum(each.bytes for each in live) for live in lives)
        if (room := usable_bytes(self._hardware.device)) is not None and peak > room:
            done.notes.warn(
                "does_not_fit",
                f"the step would run out of memory: it needs about {format_bytes(peak)}, and "
                f"{self._hardware.device.name} has room for {format_bytes(room)}",
            )

    def _recorded_memory(
        self, run: Run, notes: Notes
    ) -> tuple[dict[int, tuple[LiveTensor, ...] | None], int]:
        dataset = run._dataset
        steps = {rank: RecordedStep.of(Run(dataset.select(rank))) for rank in dataset.ranks}
        lives = {rank: step.live_at_peak(sees_all=False) for rank, step in steps.items()}
        notes.inform(MODELLED, "memory is carried over from the recording, whatever the device")
        if None in lives.values():
            notes.warn("no_allocations", "no memory events here; record with --memory")
        world = max(max(lives) + 1, *(part.info.world_size or 1 for part in dataset.parts))
        return lives, self._hardware.count or world

    def _simulated(self, workload: Workload) -> _Simulation:
        hardware, origin, notes = self._hardware, workload._origin, Notes()
        if workload._device not in (None, self._first.type):
            told = f"the workload asks for a {workload._device.upper()}, and {hardware} has none"
            if not self._is_soft:
                raise SteplensError(f"{told}; change its device, or allow soft placement")
            notes.warn("soft_placement", f"{told}, so it is placed on {self._first.name}")
        graph = workload._graph(self._on_cpu)
        if hardware.count and graph.devices > hardware.count:
            raise SteplensError(
                f"the workload needs {graph.devices:,} devices, more than {hardware}; ask for "
                f"{graph.devices}x of them"
            )
        notes.inform(MODELLED, f"this step is modelled on {hardware}: nothing in it was measured")
        notes.extend(graph.notes.templates())
        if hardware.count and graph.devices < hardware.count:
            notes.warn(
                "idle_devices",
                f"the step uses {graph.devices:,} of the {hardware.count:,} devices, and the rest "
                "are idle; its mesh or parallelism sets how many",
            )
        if graph.devices > len(graph.ranks):
            told = (
                "one rank of each pipeline stage is simulated; the others are taken to be like it"
            )
            notes.inform("ranks_alike", told)
        if isinstance(origin, Recording):
            told = (
                "of a run on a CPU, only the ops are simulated: the time between them is left out"
            )
            notes.warn("ops_only", told)
        prices = Pricer(hardware, self._is_soft, notes).prices(graph)
        software = origin.training.software if isinstance(origin, Job) else "eager"
        if isinstance(origin, Job):
            prices = with_fitted_rates(origin, hardware, graph, prices)
        elif self._on_cpu:
            prices = with_memory_effects(hardware.device, graph, prices)
        contention = fitted().under(software, "step.contention")
        play = partial(simulate, graph, on_cpu=self._on_cpu, contention=contention)
        return _Simulation(graph, prices, play(prices), play, notes)

    def _range(self, workload: Workload, done: _Simulation) -> tuple[int | None, int | None]:
        """With every op at the low end of its model's errors, and then at the high end."""
        total, job = step_ns(done.times), workload._origin
        if self._on_cpu:
            return None, None
        if isinstance(job, Job):
            step = estimate_step(self._hardware, job.model, job.training, job.split)
            return total * step.low_ns // step.step_ns, total * step.high_ns // step.step_ns
        ranges = fitted().ranges
        errors = [
            ranges.get(price.link or node.kernel.kind)
            or ranges["matmul" if node.kernel.flops else "streaming"]
            for node, price in zip(done.graph.nodes, done.prices, strict=True)
        ]

        def at_end(side: int) -> int:
            pairs = zip(done.prices, errors, strict=True)
            return step_ns(done.play([p._replace(device=p.device * e[side]) for p, e in pairs]))

        return min(at_end(0), total), max(at_end(1), total)

    def _predicted(self, recording: Recording) -> Costs:
        run = recording.run
        found = predict(run, self._hardware, source=recording.source)
        replayed = found.run
        if found.step_ns is None or replayed is None:
            raise SteplensError(f"{run._dataset.path} has no step to replay; record a longer one")
        notes = Notes(found.notes)
        notes.inform(MODELLED, f"this step is a recorded one, replayed on {self._hardware}")
        return Costs(
            device=self._first.name,
            run_time_ns=found.step_ns,
            low_ns=found.low_ns,
            high_ns=found.high_ns,
            modelled_share=found.modelled_share,
            notes=notes.worded(),
            _ops=lambda: op_costs(*RecordedStep.of(replayed).graph(), self._first.name),
            _run=lambda: replayed,
        )
