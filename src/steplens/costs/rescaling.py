"""How the time of a recorded kernel, copy or collective changes on other hardware."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from steplens.core.dtypes import precision_of
from steplens.core.notes import Note, Notes
from steplens.costs.collectives import CollectiveKind, collective_us, link_level, link_range_name
from steplens.costs.constants import fitted_constants
from steplens.costs.formulas import OpWork
from steplens.costs.kernels import PRECISION_BYTES, KernelModel, Values
from steplens.devices.hardware import Hardware, nearest_precision
from steplens.store.schema import NameTraits
from steplens.taxonomy.kernels import MATRIX_FAMILIES, OTHER_FAMILY
from steplens.taxonomy.operators import states_tf32

WORK_CATEGORIES = ("arithmetic", "memory", "communication", "transfer")
_ARITHMETIC, _MEMORY, _COMMUNICATION, _TRANSFER = range(len(WORK_CATEGORIES))
# Sizes in bytes, from none to more than any device holds.
_BUFFER_SIZES = np.append(0, np.logspace(3, 12, 64))
# Another family runs another library's kernels. Of the gap between a matmul and its model, this
# share, as a logarithm, is taken to be due to the shape and so to carry over.
_INHERITED_SHARE = 0.5
# A guessed data sheet may be off by this factor, through its clock and the width of its memory.
_GUESS_MARGIN = 1.3


class TimeScale(NamedTuple):
    """Factors on a recorded duration, and the index of its category in `WORK_CATEGORIES`."""

    likely: float
    low: float
    high: float
    category: int
    is_modelled: bool


class RecordedCollective(NamedTuple):
    kind: CollectiveKind
    ranks: int
    """The size of the group, or 0 if it is not known."""
    new_ranks: int
    """The size of the group on the target."""
    stride: int
    size: int | None
    """The full buffer, in bytes."""
    has_group: bool
    """Whether the trace names its group. If not, it is taken to span the job."""


class Rescaler:
    """Scales times from a recording's hardware to other hardware, and notes what it assumes."""

    def __init__(
        self, source: Hardware, target: Hardware, notes: Notes, is_guess: bool = False
    ) -> None:
        """`is_guess` says that the source's data sheet was scaled from another device's."""
        self._margin = _GUESS_MARGIN if is_guess else 1
        self.source = source
        self.target = target
        self.notes = notes
        self._constants = fitted_constants()
        old = source.device
        new = target.device
        is_same_family = old.family and old.family == new.family
        self._changes_family = old != new and not is_same_family
        self._models = KernelModel(self._constants, old), KernelModel(self._constants, new)

    def _with_range(self, factor: float, category: int, name: str, is_modelled: bool) -> TimeScale:
        """Add the error range `name`. In one family, a factor near 1 gets only part of it."""
        spread = 1 if self._changes_family else min(abs(math.log(factor)), 1)
        low, high = (factor * bound**spread for bound in self._constants.ranges[name])
        return TimeScale(factor, low / self._margin, high * self._margin, category, is_modelled)

    def _streaming_factor(self, time_us: float) -> float:
        """Scale a memory-bound kernel, whose time tells how much of it is start-up."""
        old, new = self._models
        start_up = min(old.streaming_us("elementwise", 0) / max(time_us, 1e-3), 1)
        size = time_us * old.device.bandwidth_gb_s * 1e3 + 1
        floors = new.floor_us() / old.floor_us()
        traffic = new.memory_us(size) / old.memory_us(size)
        return float(start_up * floors + (1 - start_up) * traffic)

    def copy(self, is_on_device: bool, time_us: float) -> TimeScale:
        """Scale a copy or a memset. One that leaves the device keeps its time."""
        if is_on_device:
            return self._with_range(self._streaming_factor(time_us), _MEMORY, "streaming", True)
        return TimeScale(1, 1, 1, _TRANSFER, False)

    def kernel(self, names: NameTraits, row: int, work: OpWork | None, time_us: float) -> TimeScale:
        """Scale the kernel in this row of `names`. `work` is its op's, if that is known."""
        family = names.family[row]
        streamed = self._streaming_factor(time_us)
        has_flops = bool(work and work.flops)
        is_unknown = family in (OTHER_FAMILY, "fft", "solver")
        # An op may launch helpers beside the kernel that does its arithmetic.
        multiplies = family in MATRIX_FAMILIES or (is_unknown and has_flops)
        if not multiplies and (work or not is_unknown):
            return self._with_range(streamed, _MEMORY, "streaming", bool(work))
        precision = _precision(names, row, work, multiplies)
        has_peaks = all(nearest_precision(model.device, precision) for model in self._models)
        if multiplies:
            self._note_precision(precision, is_stated=bool(work and work.flops and work.kind))
        if work and has_flops and has_peaks:
            return self._matrix_scale(work, precision, time_us)
        # Without shapes it lies between what arithmetic and what memory would make of it.
        arithmetic = 1.0
        if has_peaks:
            old, new = (m.flops_per_us(_precision_on(m, precision)) for m in self._models)
            arithmetic = old / new
        category = _ARITHMETIC if multiplies else _MEMORY
        scale = self._with_range(arithmetic if multiplies else streamed, category, "matmul", False)
        bounds = (scale.low, scale.high, arithmetic, streamed)
        return scale._replace(low=min(bounds), high=max(bounds))

    def _note_precision(self, precision: str, is_stated: bool) -> None:
        """Note a missing peak. Only an op's stated dtype tells fp16 from bf16; a name does not."""
        old = self.source.device
        new = self.target.device
        for device in (old, new) if old != new and precision in PRECISION_BYTES else ():
            used = nearest_precision(device, precision)
            start = f"{device.name} has no {precision} peak, so those kernels"
            if used is None:
                advice = f"give {precision}_tflops in a spec file"
                self.notes.add_once([Note("no_peak", f"{start} keep their time; {advice}")])
            elif used != precision and is_stated and device is new:
                self.notes.add_once([Note("other_precision", f"{start} are priced in {used}")])

    def _matrix_scale(self, work: OpWork, precision: str, time_us: float) -> TimeScale:
        flops = (work.flops or 0) * work.executed_share

        def modelled_us(model: KernelModel) -> float:
            used = _precision_on(model, precision)
            if work.product and used != "fp8":
                batch, m, n, k = map(float, work.product)
                return float(model.matmul_us(used, batch, m, n, k))
            sharpness = self._constants["tensor.sharpness"]
            return float(model.roofline_us(used, flops, work.bytes, sharpness) + model.floor_us())

        old, new = map(modelled_us, self._models)
        factor = new / old
        if self._changes_family and work.product and time_us > old:
            factor *= (old / time_us) ** (1 - _INHERITED_SHARE)
        source = KernelModel(self._constants, self.source.device)
        arithmetic = flops / source.flops_per_us(_precision_on(source, precision))
        category = _ARITHMETIC if arithmetic > source.memory_us(work.bytes) else _MEMORY
        range_name = "attention" if work.kind == "attention" else "matmul"
        return self._with_range(factor, category, range_name, True)

    def collective(self, call: RecordedCollective, time_us: float, may_wait: bool) -> TimeScale:
        """Scale a collective. `may_wait` says that it may have waited for a rank with no trace."""
        unchanged = TimeScale(1, 1, 1, _COMMUNICATION, False)
        if call.ranks < 2:
            return unchanged._replace(is_modelled=call.ranks == 1)
        ranks = call.new_ranks
        if ranks == 1:
            return TimeScale(0, 0, 0, _COMMUNICATION, True)
        sides = ((self.source, call.ranks), (self.target, ranks))
        # With a new size, the model's own error names the rate that it lacks.
        if ranks == call.ranks and not all(_knows_links(on, n, call.stride) for on, n in sides):
            return unchanged

        def model_us(on: Hardware, ranks: int, size: Values) -> Values:
            nodes = on.nodes_of(ranks, call.stride)
            return collective_us(self._constants, on, call.kind, size * 1.0, ranks, nodes)

        before, after = (partial(model_us, *side) for side in sides)
        if (size := call.size) is None:
            # Take the buffer that would be as slow on the source.
            size = round(float(np.interp(time_us, before(_BUFFER_SIZES), _BUFFER_SIZES)))
        factor = after(size) / before(size)
        level = link_level(self.target, self.target.nodes_of(ranks, call.stride))
        is_stated = call.size is not None and call.has_group
        scale = self._with_range(factor, _COMMUNICATION, link_range_name(level), is_stated)
        bounds = [scale.low, scale.high]
        if call.size is None or may_wait:
            # Most of the recorded time may be a wait for another rank, which stays as it is.
            old = before(call.size or 0)
            bounds.append(max(1 + (after(call.size or 0) - old) / max(time_us, old), 0))
        if not call.has_group:
            # It may be of a smaller group, which keeps its size and its links.
            bounds.append(1)
        return scale._replace(low=min(bounds), high=max(bounds))


def _precision(names: NameTraits, row: int, work: OpWork | None, multiplies: bool) -> str:
    """Return the precision that a kernel's op states, or else the one that its name suggests."""
    if work and work.flops and work.kind:
        precision = precision_of(work.dtype)
        return "tf32" if precision == "fp32" and names.rounds_to_tf32[row] else precision
    if states_tf32(names.name[row] or ""):
        return "tf32"
    return "fp16" if multiplies and names.tensor_cores[row] != 0 else "fp32"


def _precision_on(model: KernelModel, precision: str) -> str:
    return nearest_precision(model.device, precision) or precision


def _knows_links(hardware: Hardware, ranks: int, stride: int) -> bool:
    nodes = hardware.nodes_of(ranks, stride)
    return bool((nodes == ranks or hardware.link_gb_s) and (nodes == 1 or hardware.network_gb_s))
