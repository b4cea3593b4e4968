"""How the time of each recorded kernel, copy and collective changes on other hardware."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from steplens.analysis.kernel_names import (
    MATRIX_FAMILIES,
    family,
    rounds_to_tf32,
    uses_tensor_cores,
)
from steplens.analysis.roofline import modelled_ops
from steplens.cluster._predictions.resizing import RecordedCollective, Resizing
from steplens.core.arrays import Floats, Ints, follow, group_ids, sums
from steplens.core.dtypes import precision_of
from steplens.core.notes import Note, Notes
from steplens.core.trees import outermost
from steplens.core.units import US
from steplens.costs import kernels
from steplens.costs.call import Cost
from steplens.costs.collectives import Collective, collective_us, level_of
from steplens.costs.constants import Constants
from steplens.costs.ops import cost_at
from steplens.devices.catalogue import Device, nearest_precision
from steplens.devices.hardware import Hardware
from steplens.store.capture import Tables
from steplens.store.schema import Kind

SORTS = ("arithmetic", "memory", "communication", "transfer")
_ARITHMETIC, _MEMORY, _COMMUNICATION, _TRANSFER = range(len(SORTS))
# Bytes, from none to more than any device holds.
_SIZES = np.append(0, np.logspace(3, 12, 64))
_ON_DEVICE = re.compile(r"DtoD|D2D|memset", re.I)
# Another family runs another library's kernels. Of the gap between a matmul and its model, this
# share, as a logarithm, is taken to be due to the shape and so to carry over.
_INHERITED = 0.5


class Scale(NamedTuple):
    """Factors on a duration."""

    likely: float
    low: float
    high: float
    sort: int
    is_modelled: bool


@dataclass(frozen=True)
class Move:
    """From the hardware of a recording to some other."""

    constants: Constants
    source: Hardware
    target: Hardware
    resizing: Resizing
    notes: Notes

    @cached_property
    def _devices(self) -> tuple[Device, Device]:
        old, new = self.source.device, self.target.device
        if old.family and old.family == new.family:
            # What was fitted to one of them alone would show as a difference between the two.
            return replace(old, name=""), replace(new, name="")
        return old, new

    @cached_property
    def _is_foreign(self) -> bool:
        old, new = self._devices
        return old != new and (old.family != new.family or not old.family)

    def scales(self, tables: Tables, work: Ints) -> Floats:
        """A row of `Scale` for each piece of device work, which is sorted."""
        events = tables.events
        is_kernel = events.kind[work] == Kind.KERNEL
        owner = np.where(is_kernel, outermost(events.parent, modelled_ops(tables), work), -1)
        op_name, op_args = follow(events.name.codes, owner), follow(events.args, owner)
        # Calls of one kernel that take about as long are scaled together.
        octave = np.log2(np.maximum(events.duration_ns[work], 1)).astype(np.int64)
        case, firsts = group_ids(events.name.codes[work], op_name, op_args, octave)
        mean_us = sums(case, events.duration_ns[work], len(firsts)) / np.bincount(case) / US
        each = [
            self._kernel(
                events.name[work[at]] or "",
                cost_at(tables, owner[at]) if owner[at] >= 0 else None,
                time,
            )
            if is_kernel[at]
            else self._copy(events.name[work[at]] or "", time)
            for at, time in zip(firsts, mean_us.tolist(), strict=True)
        ]
        found = np.array(each, float).reshape(-1, len(Scale._fields))[case]
        scale_of = cache(self._collective)
        for row in np.flatnonzero(np.isin(tables.collectives.event, work)).tolist():
            event = tables.collectives.event[row]
            time_us = float(f"{events.duration_ns[event] / US:.2g}")
            found[np.searchsorted(work, event)] = scale_of(self.resizing.call(tables, row), time_us)
        return found

    def _ranged(self, factor: float, sort: int, errors: str, is_modelled: bool) -> Scale:
        """Within a family the same kernel runs, so what hardly changes is hardly in doubt."""
        doubt = 1 if self._is_foreign else min(abs(math.log(factor)), 1)
        low, high = (factor * bound**doubt for bound in self.constants.ranges[errors])
        return Scale(factor, low, high, sort, is_modelled)

    def _streamed(self, time_us: float) -> float:
        """The time itself tells how much of a kernel is start-up, and how much is traffic."""
        c, (old, new) = self.constants, self._devices
        start_up = min(kernels.streaming_us(c, old, "elementwise", 0) / max(time_us, 1e-3), 1)
        size = time_us * old.bandwidth_gb_s * 1e3 + 1
        floors = kernels.floor_us(c, new) / kernels.floor_us(c, old)
        traffic = kernels.memory_us(c, new, size) / kernels.memory_us(c, old, size)
        return float(start_up * floors + (1 - start_up) * traffic)

    def _copy(self, name: str, time_us: float) -> Scale:
        if _ON_DEVICE.search(name):
            return self._ranged(self._streamed(time_us), _MEMORY, "streaming", True)
        return Scale(1, 1, 1, _TRANSFER, False)

    def _kernel(self, name: str, cost: Cost | None, time_us: float) -> Scale:
        kind, streamed = family(name), self._streamed(time_us)
        # An op may launch helpers beside the kernel that does its arithmetic.
        multiplies = kind in MATRIX_FAMILIES or (kind == "other" and bool(cost and cost.flops))
        if not multiplies and (cost or kind != "other"):
            return self._ranged(streamed, _MEMORY, "streaming", bool(cost))
        precision = _precision(name, kind, cost)
        has_peaks = all(nearest_precision(device, precision) for device in self._devices)
        if multiplies:
            self._remark_on(precision, is_stated=bool(cost and cost.flops and cost.kind))
        if cost and cost.flops and has_peaks:
            return self._multiplied(cost, precision, time_us)
        # Without shapes it lies between what arithmetic and what memory would make of it.
        arithmetic = 1.0
        if has_peaks:
            old, new = (self._rate(device, precision) for device in self._devices)
            arithmetic = old / new
        sort = _ARITHMETIC if multiplies else _MEMORY
        scale = self._ranged(arithmetic if multiplies else streamed, sort, "matmul", False)
        bounds = (scale.low, scale.high, arithmetic, streamed)
        return scale._replace(low=min(bounds), high=max(bounds))

    def _remark_on(self, precision: str, is_stated: bool) -> None:
        """A kernel's name does not tell fp16 from bf16, so only a stated one has a stand-in."""
        old, new = self.source.device, self.target.device
        for device in (old, new) if old != new and precision in kernels.WIDTHS else ():
            used, told = (
                nearest_precision(device, precision),
                f"{device.name} has no {precision} peak",
            )
            if used is None:
                told += (
                    f", so those kernels keep their time; give {precision}_tflops in a spec file"
                )
                self.notes.once([Note("no_peak", told)])
            elif used != precision and is_stated and device is new:
                self.notes.once(
                    [Note("other_precision", f"{told}, so those kernels are priced in {used}")]
                )

    def _rate(self, device: Device, precision: str) -> float:
        used = nearest_precision(device, precision) or precision
        return kernels.sustained_flops_per_us(self.constants, device, used)

    def _multiplied(self, cost: Cost, precision: str, time_us: float) -> Scale:
        c, flops = self.constants, (cost.flops or 0) * cost.executed_share

        def parts(device: Device) -> tuple[float, float]:
            return flops / self._rate(device, precision), kernels.memory_us(c, device, cost.bytes)

        def modelled(device: Device) -> float:
            used = nearest_precision(device, precision) or precision
            if cost.product and used != "fp8":
                batch, m, n, k = map(float, cost.product)
                return float(kernels.matmul_us(c, device, used, batch, m, n, k))
            roofline = kernels.overlapped(*parts(device), c["tensor.sharpness"])
            return float(roofline + kernels.floor_us(c, device))

        old, new = map(modelled, self._devices)
        factor, (arithmetic, memory) = new / old, parts(self.source.device)
        if self._is_foreign and cost.product and time_us > old:
            factor *= (old / time_us) ** (1 - _INHERITED)
        errors = "attention" if cost.kind == "attention" else "matmul"
        return self._ranged(factor, _ARITHMETIC if arithmetic > memory else _MEMORY, errors, True)

    def _collective(self, call: RecordedCollective, time_us: float) -> Scale:
        kept = Scale(1, 1, 1, _COMMUNICATION, False)
        if call.ranks < 2:
            return kept._replace(is_modelled=call.ranks == 1)
        ranks = self.resizing.new_size(call)
        if ranks == 1:
            return Scale(0, 0, 0, _COMMUNICATION, True)
        sides = ((self.source, call.ranks), (self.target, ranks))
        # With a new size, the model's own error names the rate that it lacks.
        if ranks == call.ranks and not all(_knows_links(on, n, call.stride) for on, n in sides):
            return kept
        before, after = (
            partial(self._collective_us, on, call.kind, n, on.nodes_of(n, call.stride))
            for on, n in sides
        )
        size = self._size_of(call, time_us) if call.size is None else call.size
        factor = after(size) / before(size)
        level = level_of(self.target, self.target.nodes_of(ranks, call.stride))
        is_stated = call.size is not None and call.has_group
        scale = self._ranged(factor, _COMMUNICATION, level, is_stated)
        bounds = [scale.low, scale.high]
        if call.size is None or self.resizing.has_absent_ranks:
            # Most of the recorded time may be a wait for another rank, which stays as it is.
            least = call.size or 0
            bounds.append(max(1 + (after(least) - before(least)) / max(time_us, before(least)), 0))
        if not call.has_group:
            # It may be of a smaller group, which keeps its size and its links.
            bounds.append(1)
        return scale._replace(low=min(bounds), high=max(bounds))

    def _collective_us(
        self, on: Hardware, kind: Collective, ranks: int, nodes: int, size: int
    ) -> float:
        return float(collective_us(self.constants, on, kind, float(size), ranks, nodes))

    def _size_of(self, call: RecordedCollective, time_us: float) -> int:
        """The buffer that would take as long on the source."""
        nodes = self.source.nodes_of(call.ranks, call.stride)
        times = collective_us(self.constants, self.source, call.kind, _SIZES, call.ranks, nodes)
        return round(float(np.interp(time_us, times, _SIZES)))


def _precision(name: str, kind: str, cost: Cost | None) -> str:
    """As its op states it, or else as the kernel's name suggests."""
    if cost and cost.flops and cost.kind:
        precision = precision_of(cost.dtype)
        return "tf32" if precision == "fp32" and rounds_to_tf32(name) else precision
    if "tf32" in name:
        return "tf32"
    multiplies = kind in MATRIX_FAMILIES or bool(cost and cost.flops)
    return "fp16" if multiplies and uses_tensor_cores(name, kind) is not False else "fp32"


def _knows_links(hardware: Hardware, ranks: int, stride: int) -> bool:
    nodes = hardware.nodes_of(ranks, stride)
    return bool((nodes == ranks or hardware.link_gb_s) and (nodes == 1 or hardware.network_gb_s))
