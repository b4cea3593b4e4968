"""The time of one op or collective on hardware that is not here."""

from dataclasses import dataclass
from typing import Self, get_args

from steplens.core.checks import check_choice, check_counts
from steplens.core.errors import SteplensError
from steplens.core.units import US
from steplens.costs import collectives, kernels
from steplens.costs.collectives import Collective
from steplens.costs.constants import fitted
from steplens.costs.kernels import WIDTHS, Streaming
from steplens.devices.catalogue import Device
from steplens.devices.hardware import Hardware, On


@dataclass(frozen=True)
class Estimate:
    """A modelled time. The range is meant to hold 90% of measurements."""

    time_ns: int
    low_ns: int
    high_ns: int

    @classmethod
    def _of(cls, time_us: float, sort: str, device: Device) -> Self:
        low, high = fitted().range_on(device, sort)
        return cls(*(round(float(time_us) * US * factor) for factor in (1, low, high)))


def _kernel(time_us: float, sort: str, device: Device, launched: bool) -> Estimate:
    time_us = kernels.launched_us(fitted(), time_us) if launched else time_us
    return Estimate._of(time_us, sort, device)


def estimate_matmul(
    on: On,
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    precision: str = "bf16",
    launched: bool = False,
) -> Estimate:
    """`batch` products of [m, k] and [k, n]. `launched` adds the launch from Python."""
    check_counts(m=m, n=n, k=k, batch=batch)
    check_choice("precision", precision, WIDTHS)
    device, (batches, rows, columns, depth) = Hardware.of(on).device, map(float, (batch, m, n, k))
    time = kernels.matmul_us(fitted(), device, precision, batches, rows, columns, depth, alone=True)
    return _kernel(time, "matmul", device, launched)


def estimate_attention(
    on: On,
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
    """The forward pass of fused attention."""
    kv_heads = heads if kv_heads is None else kv_heads
    check_counts(batch=batch, seq_len=seq_len, heads=heads, head_dim=head_dim, kv_heads=kv_heads)
    check_choice("precision", precision, WIDTHS)
    device = Hardware.of(on).device
    time = kernels.attention_us(
        fitted(),
        device,
        precision,
        float(batch),
        seq_len,
        heads,
        kv_heads,
        head_dim,
        causal,
        alone=True,
    )
    return _kernel(time, "attention", device, launched)


def estimate_streaming(
    on: On,
    kind: Streaming,
    rows: int,
    columns: int,
    *,
    inputs: int = 1,
    precision: str = "bf16",
    launched: bool = False,
) -> Estimate:
    """An op that writes [rows, columns] from `inputs` tensors of that shape."""
    check_counts(rows=rows, columns=columns)
    check_counts(0, inputs=inputs)
    check_choice("kind", kind, get_args(Streaming))
    check_choice("precision", precision, WIDTHS)
    row = float(columns * WIDTHS[precision])
    size, device = (inputs + 1) * rows * row, Hardware.of(on).device
    time = kernels.streaming_us(fitted(), device, kind, size, row)
    return _kernel(time, "streaming", device, launched)


def estimate_collective(
    on: On,
    kind: Collective,
    size_bytes: int,
    ranks: int,
    *,
    nodes: int | None = None,
    launched: bool = False,
) -> Estimate:
    """`size_bytes` is the full buffer, as in nccl-tests. By default the ranks fill their nodes."""
    check_counts(ranks=ranks, nodes=1 if nodes is None else nodes)
    check_counts(0, size_bytes=size_bytes)
    check_choice("kind", kind, get_args(Collective))
    hardware = Hardware.of(on)
    nodes = nodes or hardware.nodes_of(ranks)
    if not hardware.nodes_of(ranks) <= nodes <= ranks:
        raise SteplensError(
            f"{ranks} ranks cannot span {nodes} nodes of {hardware.per_node}; change nodes"
        )
    time = collectives.collective_us(fitted(), hardware, kind, float(size_bytes), ranks, nodes)
    if launched and ranks > 1:
        time = collectives.launched_collective_us(fitted(), kind, time)
    return Estimate._of(time, collectives.range_name(hardware, nodes, launched), hardware.device)
