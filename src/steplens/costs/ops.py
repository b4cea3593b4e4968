"""The time of each op of a captured step: from a device's calibration, or else from the models."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes, format_list
from steplens.core.units import US
from steplens.costs.collectives import collective_kind, collective_us, link_level
from steplens.costs.constants import fitted_constants
from steplens.costs.kernels import KernelModel, Values
from steplens.devices.hardware import CPU, Curve, Device, Hardware, nearest_precision

# Beside the kinds in `taxonomy.operators`, an op may have one of these.
COLLECTIVE = "collective"
VIEW = "view"
"""The op runs on the host alone."""
SYNC = "sync"
"""The op makes the host wait for the device."""
OTHER = "other"
"""The op has no model."""
MATRIX_KINDS = ("matmul", "convolution", "attention", "recurrent")

# Nominal times of a host that drives an accelerator. A calibration replaces the first two.
_LAUNCH_NS = 10 * US
_VIEW_NS = 2 * US
_COLLECTIVE_LAUNCH_NS = 50 * US
_COMPILED_LAUNCH_NS = US
# These stand in for a precision that has nothing near it on the device.
_FALLBACK_PRECISIONS = ("fp32", "bf16", "fp16")
# The calibrated kernel that stands for the others of its kind.
_TYPICAL_CURVES = {
    "elementwise": "add",
    "optimizer": "addcmul_",
    "reduction": "sum",
    "normalization": "native_layer_norm",
    "softmax": "_softmax",
    "lookup": "index_select",
    OTHER: "add",
}
# This is about the least that a call takes, and keeps a tiny kernel's roofline from vanishing.
_MIN_CALL_NS = 2000
# This lets a curve miss a sample a little, where noise has put it far from its neighbours.
_SMOOTHING = 0.05


class RankGroup(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Kernel(NamedTuple):
    """All that an op's time depends on. Shapes, types and scalars are as a trace has them."""

    name: str
    kind: str
    shapes: tuple[Any, ...] = ()
    dtypes: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    precision: str = "fp32"
    flops: int | None = None
    bytes: int | None = None
    """Bytes read and written, or the full buffer of a collective."""
    sizes: tuple[float, ...] = ()
    """The sizes that the model of its kind needs.

    matmul: batch, m, n, k, and whether each side is transposed.
    attention: batch, heads, key-value heads, queries, keys, width, and whether it is causal.
    convolution: output positions, those of one image, a group's inputs and outputs, window, stride.
    recurrent: steps, batch, inputs and width. normalization and softmax: the bytes of a row.
    """
    variant: str = ""
    """The name of another code path of the same op, such as `depthwise`."""
    scratch_bytes: int = 0
    operation: str | None = None
    """A collective's operation, such as `all_reduce`."""
    group: RankGroup | None = None
    recorded_ns: int | None = None


class KernelCost(NamedTuple):
    """The times of one op on the device and on the host."""

    device_ns: float
    host_ns: float
    compute_ns: float | None = None
    """This and `memory_ns` are the two sides of the roofline, at the device's peaks."""
    memory_ns: float | None = None
    is_modelled: bool = True
    link: str | None = None
    """The link that a collective occupies: `link`, `pcie` or `network`."""
    gap_ns: float = 0
    """How long the op's stream stands idle before it."""


def curve_name(kernel: Kernel) -> str:
    """Name the calibration curve that holds this kernel's samples."""
    name = kernel.name.rpartition("::")[2].removeprefix("_foreach_")
    if kernel.kind in MATRIX_KINDS:
        is_backward = "backward" in name and kernel.kind != "matmul"
        name = f"{kernel.kind}_backward" if is_backward else kernel.kind
    return f"{name}/{kernel.variant}" if kernel.variant else name


def curve_sizes(kernel: Kernel) -> tuple[float, ...]:
    return kernel.sizes if kernel.kind in MATRIX_KINDS else (kernel.bytes or 0,)


def lacks_peak(device: Device, kernel: Kernel) -> bool:
    return bool(kernel.flops) and not device.matrix_tflops(kernel.precision)


class CurveModel:
    """Interpolates a calibrated kernel's distance from its roofline, over the logs of its sizes.

    The basis is the distance to each sample: along one axis that gives straight lines between
    samples, and beyond the last the efficiency stays as it was.
    """

    def __init__(self, device: Device, curve: Curve) -> None:
        self._flops_per_ns = (device.matrix_tflops(curve.precision) or np.inf) * 1e3
        self._bytes_per_ns = device.bandwidth_gb_s
        samples = np.array(curve.samples)
        self._points = np.log2(samples[:, 3:] + 1)
        count, self.axes = self._points.shape
        system = np.ones((count + 1, count + 1))
        distances = np.linalg.norm(self._points[:, None] - self._points, axis=2)
        system[:count, :count] = distances - _SMOOTHING * np.eye(count)
        system[count, count] = 0
        gaps = np.log(samples[:, 0] / self._roofline(samples[:, 1], samples[:, 2]))
        self._weights = np.linalg.solve(system, np.append(gaps, 0))

    def _roofline(self, flops: Values, size: Values) -> Values:
        return _MIN_CALL_NS + flops / self._flops_per_ns + size / self._bytes_per_ns

    def time_ns(self, flops: float, size: float, sizes: Sequence[float]) -> float:
        point = np.log2(np.array(sizes, float) + 1)
        inside = np.clip(point, self._points.min(axis=0), self._points.max(axis=0))
        distances = np.linalg.norm(self._points - inside, axis=1)
        return float(self._roofline(flops, size) * np.exp(np.append(distances, 1) @ self._weights))


class OpCostModel:
    """Times ops on one kind of hardware, and adds to `notes` what it had to assume."""

    def __init__(self, hardware: Hardware, allow_soft_placement: bool, notes: Notes) -> None:
        self._hardware = hardware
        self._device = hardware.device
        self._allow_soft_placement = allow_soft_placement
        self._notes = notes
        self._model = KernelModel(fitted_constants(), hardware.device)
        self._on_cpu = self._device.family == CPU
        self._curves: dict[str, dict[str, CurveModel]] = defaultdict(dict)
        for curve in self._device.measured.curves if self._device.measured else ():
            self._curves[curve.kernel][curve.precision] = CurveModel(self._device, curve)

    def costs(self, kernels: Sequence[Kernel], is_compiled: bool) -> list[KernelCost]:
        """Return the cost of each kernel. A compiled program launches its kernels faster."""
        costs = list(map(cache(partial(self._cost, is_compiled=is_compiled)), kernels))
        pairs = zip(kernels, costs, strict=True)
        names = Counter(kernel.name for kernel, cost in pairs if not cost.is_modelled)
        self._notes.info(
            "partly_modelled",
            f"{{n}} {{op has|ops have}} no model or no shapes ({format_list(names)}): a recorded "
            "time is carried over, and otherwise the roofline gives the least that it can take",
            names.total(),
        )
        return costs

    def _cost(self, kernel: Kernel, is_compiled: bool) -> KernelCost:
        host_ns = self._host_ns(kernel, is_compiled)
        if kernel.kind in (VIEW, SYNC):
            return KernelCost(0, host_ns)
        if kernel.kind == COLLECTIVE:
            return self._collective(kernel, host_ns)
        is_carried = self._on_cpu and kernel.kind == OTHER and kernel.recorded_ns is not None
        if kernel.bytes is None or is_carried:
            return KernelCost(kernel.recorded_ns or 0, host_ns, is_modelled=False)
        precision = self._precision(kernel)
        is_causal = kernel.kind == "attention" and kernel.sizes and kernel.sizes[-1]
        executed = (kernel.flops or 0) / (2 if is_causal else 1)
        compute = executed / self._device.required_tflops(precision) / 1e3 if executed else None
        memory = kernel.bytes / self._device.bandwidth_gb_s
        time = self._calibrated_ns(kernel, precision)
        is_modelled = kernel.kind != OTHER
        if time is None and self._on_cpu:
            time = (compute or 0) + memory
        elif time is None:
            time = float(self._modelled_us(kernel, precision, executed)) * US
            is_modelled &= kernel.kind != "recurrent"
        return KernelCost(time, host_ns, compute, memory, is_modelled)

    def _host_ns(self, kernel: Kernel, is_compiled: bool) -> float:
        measured = self._device.measured
        if self._on_cpu:
            return measured.op_ns if measured and not is_compiled else 0
        if is_compiled:
            return 0 if kernel.kind == VIEW else _COMPILED_LAUNCH_NS
        if kernel.kind == COLLECTIVE:
            return _COLLECTIVE_LAUNCH_NS
        return measured.op_ns if measured else _VIEW_NS if kernel.kind == VIEW else _LAUNCH_NS

    def _precision(self, kernel: Kernel) -> str:
        if not lacks_peak(self._device, kernel):
            return kernel.precision
        fallback = next(filter(self._device.matrix_tflops, _FALLBACK_PRECISIONS), None)
        used = nearest_precision(self._device, kernel.precision) or fallback
        problem = f"{self._device.name} has no {kernel.precision} peak"
        if not (self._allow_soft_placement and used):
            raise SteplensError(
                f"{problem}, which {kernel.name} needs; give {kernel.precision}_tflops in a spec "
                "file, or allow soft placement"
            )
        message = f"{problem}, so those ops are priced in {used}"
        self._notes.add_once([Note("soft_placement", message)])
        return used

    def _calibrated_ns(self, kernel: Kernel, precision: str) -> float | None:
        name = curve_name(kernel)
        sizes = curve_sizes(kernel)
        plain = name.partition("/")[0]
        typical = _TYPICAL_CURVES.get(kernel.kind)
        names = (name, f"{typical}/{kernel.variant}", plain, plain.rstrip("_"), typical)
        by_precision = next((self._curves[key] for key in names if key in self._curves), {})
        curve = by_precision.get(precision)
        if not kernel.flops:
            curve = curve or next(iter(by_precision.values()), None)
        if not curve or curve.axes != len(sizes):
            return None
        return curve.time_ns(kernel.flops or 0, kernel.bytes or 0, sizes)

    def _modelled_us(self, kernel: Kernel, precision: str, executed_flops: float) -> Values:
        model = self._model
        size = float(kernel.bytes or 0)
        if not kernel.flops:
            if kernel.kind in ("normalization", "softmax") and kernel.sizes:
                return model.streaming_us("softmax", size, kernel.sizes[0])
            return model.streaming_us("elementwise", size)
        if kernel.kind == "matmul" and kernel.sizes:
            batch, m, n, k = map(float, kernel.sizes[:4])
            return model.gemm_us(precision, batch, m, n, k)
        if kernel.kind == "attention" and kernel.sizes:
            batch, heads, kv_heads, queries, keys, width, causal = kernel.sizes
            if queries == keys and width:
                shape = batch, keys, heads, kv_heads, width, bool(causal)
                passes = kernel.flops / (4 * batch * heads * queries * keys * width)
                return model.attention_us(precision, *shape) * passes
        start_up = model.streaming_us("elementwise", 0)
        return model.roofline_us(precision, executed_flops, size, sharpness=2) + start_up

    def _collective(self, kernel: Kernel, host_ns: float) -> KernelCost:
        if kernel.group is None or kernel.bytes is None:
            return KernelCost(kernel.recorded_ns or 0, host_ns, is_modelled=False)
        ranks = kernel.group.ranks
        nodes = len({rank // self._hardware.per_node for rank in ranks})
        call = collective_kind(kernel.operation), float(kernel.bytes), len(ranks), nodes
        time_us = float(collective_us(fitted_constants(), self._hardware, *call))
        return KernelCost(time_us * US, host_ns, link=link_level(self._hardware, nodes))
