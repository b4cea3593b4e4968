"""The public estimates of one op or collective on hardware that is not here."""

from dataclasses import dataclass
from typing import get_args

from steplens.core.errors import SteplensError, check_choice, check_counts
from steplens.core.units import US
from steplens.costs.collectives import (
    CollectiveKind,
    collective_range_name,
    collective_us,
    launched_collective_us,
)
from steplens.costs.constants import fitted_constants
from steplens.costs.kernels import PRECISION_BYTES, KernelModel, StreamingKind
from steplens.devices.catalogue import Device
from steplens.devices.hardware import Hardware, HardwareLike


@dataclass(frozen=True)
class Estimate:
    """A modelled time. The range is meant to hold 90% of measurements."""

    time_ns: int
    low_ns: int
    high_ns: int


def _estimate(time_us: float, range_name: str, device: Device) -> Estimate:
    low, high = fitted_constants().error_range(device, range_name)
    return Estimate(*(round(float(time_us) * US * factor) for factor in (1, low, high)))


def _kernel_model(on: HardwareLike, precision: str) -> KernelModel:
    check_choice("precision", precision, PRECISION_BYTES)
    return KernelModel(fitted_constants(), Hardware.of(on).device)


def estimate_matmul(
    on: HardwareLike,
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    precision: str = "bf16",
    launched: bool = False,
) -> Estimate:
    """Estimate `batch` products of [m, k] and [k, n]. `launched` adds the launch from Python."""
    check_counts(m=m, n=n, k=k, batch=batch)
    model = _kernel_model(on, precision)
    time = model.matmul_us(precision, float(batch), float(m), float(n), float(k), alone=True)
    return _estimate(model.launched_us(time) if launched else time, "matmul", model.device)


def estimate_attention(
    on: HardwareLike,
    batch: int,
    seq_len: int,
    heads: int,
    head_dim: int,
    *,
    kv_heads: int | None = None,
    causal: bool = True,
    precision: str = "bf16",
    launched: bool = False,
) -> Estimate:
    """Estimate the forward pass of fused attention."""
    kv_heads = heads if kv_heads is None else kv_heads
    check_counts(batch=batch, seq_len=seq_len, heads=heads, head_dim=head_dim, kv_heads=kv_heads)
    model = _kernel_model(on, precision)
    time = model.attention_us(
        precision, float(batch), seq_len, heads, kv_heads, head_dim, causal, alone=True
    )
    return _estimate(model.launched_us(time) if launched else time, "attention", model.device)


def estimate_streaming(
    on: HardwareLike,
    kind: StreamingKind,
    rows: int,
    columns: int,
    *,
    inputs: int = 1,
    precision: str = "bf16",
    launched: bool = False,
) -> Estimate:
    """Estimate a memory-bound op that writes [rows, columns] from `inputs` such tensors."""
    check_counts(rows=rows, columns=columns)
    check_counts(0, inputs=inputs)
    check_choice("kind", kind, get_args(StreamingKind))
    model = _kernel_model(on, precision)
    row_bytes = float(columns * PRECISION_BYTES[precision])
    time = model.streaming_us(kind, (inputs + 1) * rows * row_bytes, row_bytes)
    return _estimate(model.launched_us(time) if launched else time, "streaming", model.device)


def estimate_collective(
    on: HardwareLike,
    kind: CollectiveKind,
    size_bytes: int,
    ranks: int,
    *,
    nodes: int | None = None,
    launched: bool = False,
) -> Estimate:
    """Estimate a collective. By default the ranks fill their nodes.

    `size_bytes` is the full buffer, as in nccl-tests.
    """
    check_counts(ranks=ranks, nodes=1 if nodes is None else nodes)
    check_counts(0, size_bytes=size_bytes)
    check_choice("kind", kind, get_args(CollectiveKind))
    hardware = Hardware.of(on)
    nodes = nodes or hardware.nodes_of(ranks)
    if not hardware.nodes_of(ranks) <= nodes <= ranks:
        raise SteplensError(
            f"{ranks} ranks cannot span {nodes} nodes of {hardware.per_node}; change nodes"
        )
    time = collective_us(fitted_constants(), hardware, kind, float(size_bytes), ranks, nodes)
    if launched and ranks > 1:
        time = launched_collective_us(fitted_constants(), kind, time)
    return _estimate(time, collective_range_name(hardware, nodes, launched), hardware.device)
