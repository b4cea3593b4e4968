"""`Cluster`: where a step happens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from steplens.cluster._costs import Costs
from steplens.cluster._real import Real
from steplens.cluster._simulation.lifetimes import PeakMemory
from steplens.cluster._virtual import Virtual
from steplens.cluster._workloads.workload import Workload
from steplens.core.checks import check_choice, check_counts, check_type
from steplens.core.errors import SteplensError
from steplens.core.notes import listed
from steplens.costs.kernels import WIDTHS
from steplens.devices.catalogue import Device
from steplens.devices.hardware import Hardware, On
from steplens.devices.machine import DeviceInfo, peak_gigaops


class Cluster:
    """This machine, where steps really run, or any `devices`, on which they are simulated.

    `devices` is a name such as `"64xh100"`, a TOML file, a `Device` or a `Hardware`. On this
    machine, `detailed_stats` adds each op's cost and `timeline` a `Run`; a simulation has both.
    """

    def __init__(
        self,
        devices: On | None = None,
        allow_soft_placement: bool = True,
        detailed_stats: bool = False,
        timeline: bool = False,
    ) -> None:
        self._engine: Real | Virtual | None
        if devices is None:
            self._engine = Real(allow_soft_placement, detailed_stats, timeline)
        elif isinstance(devices, str | os.PathLike | Device | Hardware):
            self._engine = Virtual(Hardware.of(devices), allow_soft_placement)
        else:
            raise SteplensError(
                f"devices is {devices!r}; give a name such as 8xh100, a spec file, a Device, or "
                "None for this machine"
            )

    def list_devices(self) -> list[DeviceInfo]:
        return self._live().devices()

    def list_available_ops(self) -> list[str]:
        """Those of the installed frameworks, or in a simulation those that have a model."""
        return sorted(self._live().op_names())

    def supported_devices(self, workload: Workload) -> dict[str, tuple[str, ...]]:
        """For each op, the devices that have a kernel for it, or a peak for its precision."""
        return self._live().supported_devices(_checked(workload))

    def estimate_performance(
        self, device: str | DeviceInfo | Device, precision: str = "fp32"
    ) -> float | None:
        """Its dense peak in GFLOP/s. None if that is not known."""
        self._live()
        check_choice("precision", precision, WIDTHS)
        if isinstance(device, Device):
            device = DeviceInfo._of(device, 0)
        elif not isinstance(device, DeviceInfo):
            own = {each.name: each for each in self.list_devices()}
            if not isinstance(device, str) or device not in own:
                raise SteplensError(f"the cluster has no device {device!r}; use {listed(own)}")
            device = own[device]
        return peak_gigaops(device, precision)

    def measure_costs(self, workload: Workload, *, warmup: int = 3, repeats: int = 10) -> Costs:
        """The time of a step and of its ops. On this machine it is the median of the repeats."""
        check_counts(0, warmup=warmup)
        check_counts(repeats=repeats)
        return self._live().measure_costs(_checked(workload), warmup, repeats)

    def peak_memory_usage(self, workload: Workload) -> dict[str, PeakMemory]:
        """For each device, its peak in a step and the tensors that are alive then."""
        return self._live().peak_memory_usage(_checked(workload))

    def shutdown(self) -> None:
        """May be repeated. Results stay usable."""
        self._engine = None

    def _live(self) -> Real | Virtual:
        if self._engine is None:
            raise SteplensError("the cluster has been shut down; make a new one")
        return self._engine


@contextmanager
def provision(
    devices: On | None = None,
    allow_soft_placement: bool = True,
    detailed_stats: bool = False,
    timeline: bool = False,
) -> Iterator[Cluster]:
    """A `Cluster` that is shut down however the block ends."""
    cluster = Cluster(devices, allow_soft_placement, detailed_stats, timeline)
    try:
        yield cluster
    finally:
        cluster.shutdown()


def _checked(workload: Workload) -> Workload:
    advice = "make one with Workload.from_torch, from_jax, from_config or from_run"
    check_type("workload", workload, Workload, advice)
    return workload
