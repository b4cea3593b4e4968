"""`Cluster`, and its engine for this machine, on which steps really run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median_low
from typing import TypeVar, get_args

from steplens.cluster._graphs.graph import PeakMemory, op_label
from steplens.cluster._results import Costs, recorded_costs
from steplens.cluster._runner import NoKernelError, Runner
from steplens.cluster._virtual import VirtualEngine
from steplens.cluster._workload import Framework, Workload, load_backend
from steplens.core.errors import SteplensError, check_choice, check_counts, check_type
from steplens.core.notes import Notes, format_list
from steplens.costs.kernels import PRECISION_BYTES
from steplens.devices.catalogue import Device
from steplens.devices.hardware import Hardware, HardwareLike
from steplens.devices.machine import DeviceInfo, local_devices, peak_gigaops

_Result = TypeVar("_Result")
_PROFILED_STEPS = 3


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
        self._engine: _LocalEngine | VirtualEngine | None
        if devices is None:
            self._engine = _LocalEngine(allow_soft_placement, detailed_stats, timeline)
        elif isinstance(devices, str | os.PathLike | Device | Hardware):
            self._engine = VirtualEngine(Hardware.of(devices), allow_soft_placement)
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
                raise SteplensError(
                    f"the cluster has no device {device!r}; use {format_list(by_name)}"
                )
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

    def _open_engine(self) -> "_LocalEngine | VirtualEngine":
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


@dataclass(frozen=True)
class _LocalEngine:
    """Answers for a `Cluster` by running the step on this machine."""

    allow_soft_placement: bool
    detailed_stats: bool
    timeline: bool

    def devices(self) -> list[DeviceInfo]:
        return local_devices()

    def op_names(self) -> set[str]:
        installed = filter(find_spec, get_args(Framework))
        return {op for name in installed for op in load_backend(name, "runner").op_names()}

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        framework = _framework(workload)
        module = load_backend(framework, "runner")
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
                _ops=lambda: recorded_costs(run, device) if run and self.detailed_stats else (),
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
        framework = _framework(workload)
        notes = Notes()
        assert workload._runner
        gpu = None if workload._device == "cpu" else load_backend(framework, "runner").gpu_index()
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


def _framework(workload: Workload) -> Framework:
    if not isinstance(workload._origin, str):
        raise SteplensError(
            "a config or a recorded run has no code to run here; use a virtual cluster, such as "
            "Cluster('h100'), or the file that `steplens calibrate` writes"
        )
    return workload._origin
