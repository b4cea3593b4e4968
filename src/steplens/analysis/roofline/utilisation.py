"""How much of the device's arithmetic and memory bandwidth the steps of one kind use."""

from collections.abc import Iterable, Sequence

import numpy as np

from steplens.analysis.roofline.calls import CaptureCalls, DeviceCalls, own_families
from steplens.analysis.selection import has_step_kind
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.devices.hardware import Device
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Steps
from steplens.taxonomy.kernels import MATRIX_FAMILIES

MIN_COVERED_SHARE = 0.9
"""If the work that is known takes less of the time, a step's rate is only a lower bound."""
MAX_EXACT_ERROR = 0.02
"""If more of a total rests on assumptions, it is an estimate."""


@dataclass(frozen=True)
class WorkTotals:
    """Sums over some steps of one kind. Totals of several captures or devices add up."""

    steps: int = 0
    wall_ns: int = 0
    compute_ns: int = 0
    modelled_ns: int = 0
    estimated_ns: int = 0
    """The part of `modelled_ns` whose work rests on an assumption."""
    matrix_ns: int = 0
    """The time of the modelled ops that multiply matrices."""
    unmodelled_matrix_ns: int = 0
    flops: float = 0
    """With masked attention in full."""
    executed_flops: float = 0
    estimated_flops: float = 0
    bytes: float = 0
    estimated_bytes: float = 0
    arithmetic_ns: float = 0
    """The time that the executed FLOPs would take at their peaks. NaN if a peak is not known."""
    traffic_ns: float = 0
    """The time that the bytes would take at the peak bandwidth, or NaN."""

    @classmethod
    def sum_of(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))

    def _share(self, time_ns: float) -> float | None:
        return time_ns / self.wall_ns if time_ns > 0 and self.wall_ns else None

    @property
    def flop_utilisation(self) -> float | None:
        return self._share(self.arithmetic_ns)

    @property
    def bandwidth_utilisation(self) -> float | None:
        return self._share(self.traffic_ns)

    @property
    def tflops(self) -> float | None:
        return self._share(self.executed_flops / 1e3)

    @property
    def gb_s(self) -> float | None:
        return self._share(self.bytes)

    @property
    def modelled_share(self) -> float | None:
        return self.modelled_ns / self.compute_ns if self.compute_ns else None

    @property
    def matrix_share(self) -> float | None:
        """The part of the time in matmuls, convolutions and attention whose FLOPs are known."""
        total = self.matrix_ns + self.unmodelled_matrix_ns
        return self.matrix_ns / total if total else None

    @property
    def flops_qualifier(self) -> str:
        """The words that go before a rate of FLOPs: `at least `, `about ` or none."""
        return _qualifier(self.matrix_share, self.estimated_flops, self.executed_flops)

    @property
    def bytes_qualifier(self) -> str:
        return _qualifier(self.modelled_share, self.estimated_bytes, self.bytes)


def _qualifier(covered: float | None, estimated: float, total: float) -> str:
    is_estimate = estimated > MAX_EXACT_ERROR * total
    if (covered or 0) < MIN_COVERED_SHARE:
        return "at least about " if is_estimate else "at least "
    return "about " if is_estimate else ""


def totals_of_kind(
    tables: Tables, calls: DeviceCalls, steps: Steps, kind: str | None, spec: Device | None
) -> WorkTotals:
    """Add up the calls in those of `steps` that are of this kind."""
    is_of_kind = has_step_kind(steps, kind)
    is_inside = is_of_kind[calls.step_rows]
    is_missed = is_inside & ~calls.is_modelled
    multiplies = own_families(tables, calls.work[is_missed]).is_in(*MATRIX_FAMILIES)
    parts = [
        WorkTotals(
            steps=int(is_of_kind.sum()),
            wall_ns=int(steps.duration_ns[is_of_kind].sum()),
            compute_ns=int(calls.times_ns[is_inside].sum()),
            unmodelled_matrix_ns=int(calls.times_ns[is_missed][multiplies].sum()),
        )
    ]
    bandwidth = spec.bandwidth_gb_s if spec else np.nan
    for group in calls.groups:
        if group.step_kind != kind:
            continue
        count = len(group.times_ns)
        time_ns = group.time_ns
        executed = count * group.work.executed_flops * group.multiplies
        # What a cache served did not cross the bus.
        moved = min(count * group.work.bytes, time_ns * bandwidth)
        is_estimate = group.work.assumption is not None
        parts.append(
            WorkTotals(
                modelled_ns=time_ns,
                estimated_ns=time_ns * is_estimate,
                matrix_ns=time_ns * group.multiplies,
                flops=count * (group.work.flops or 0) * group.multiplies,
                executed_flops=executed,
                estimated_flops=executed * is_estimate,
                bytes=moved,
                estimated_bytes=moved * is_estimate,
                arithmetic_ns=executed and executed / (group.peak_tflops or np.nan) / 1e3,
                traffic_ns=moved / bandwidth,
            )
        )
    return WorkTotals.sum_of(parts)


def step_utilisation(tables: Tables, samples: Sequence[Steps]) -> list[WorkTotals | None]:
    """The totals of a few steps of one kind for each of `tables.devices`, cheaply.

    None on a CPU, without shapes or stated FLOPs, and if the device's peaks are not known.
    """
    devices = tables.devices
    capture = CaptureCalls(tables)

    def totals(row: int, steps: Steps) -> WorkTotals | None:
        device = devices.device[row] or HOST
        if not len(steps) or device == HOST or not capture.has_figures:
            return None
        if not (spec := capture.spec(row)):
            return None
        return totals_of_kind(
            tables, capture.of_device(device, steps, spec), steps, steps.kind[0], spec
        )

    return [totals(row, steps) for row, steps in enumerate(samples)]
