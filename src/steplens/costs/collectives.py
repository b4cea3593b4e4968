"""How long a collective takes when nothing else runs: the model, and its public estimate."""

import math
from functools import partial, reduce
from typing import Literal, cast, get_args

import numpy as np

from steplens.core.errors import SteplensError, check_choice, check_counts
from steplens.costs.constants import Constants, fitted_constants
from steplens.costs.kernels import Estimate, KernelModel, Values, smooth_max, to_estimate
from steplens.devices.hardware import Hardware, HardwareLike

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]

_REDUCES_IN_SWITCH = ("hopper", "blackwell")
# How sharply the best protocol takes over from the next.
_PROTOCOL_SHARPNESS = 8


def collective_kind(operation: str | None) -> CollectiveKind:
    """Choose the model for an operation. A broadcast or a reduce moves as much as an all-gather."""
    if operation in ("send", "recv"):
        return "send_recv"
    return (
        cast(CollectiveKind, operation) if operation in get_args(CollectiveKind) else "all_gather"
    )


def buffer_bytes(operation: str | None, in_bytes: int, out_bytes: int, ranks: int) -> int | None:
    """Return the full buffer's size from one rank's sizes, of which a negative one is unknown."""
    gathers = operation in ("all_gather", "gather") and ranks > 0
    size = max(in_bytes * ranks if gathers else in_bytes, out_bytes)
    return size if size >= 0 else None


def _ring_share(kind: CollectiveKind, ranks: int) -> float:
    """Return what each rank sends, as a multiple of the full buffer."""
    if kind == "send_recv":
        return 1
    return (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def link_level(hardware: Hardware, nodes: int) -> str:
    """Name the slowest kind of link that a group of this many nodes crosses."""
    return "network" if nodes > 1 else "pcie" if hardware.link == "pcie" else "link"


def collective_range_name(hardware: Hardware, nodes: int, launched: bool) -> str:
    """Name the error range. Over a fast link, the skew between launches is most of the error."""
    level = link_level(hardware, nodes)
    return "link/launched" if launched and level == "link" else level


def collective_us(
    c: Constants, hardware: Hardware, kind: CollectiveKind, size: Values, ranks: int, nodes: int
) -> Values:
    """Return the microseconds of a collective among `ranks` devices in `nodes` nodes.

    `size` is the full buffer in bytes: the output of an all-gather, the input of a reduce-scatter.
    As in NCCL, the fastest protocol is used; one that starts sooner sends more flags.
    """
    if ranks == 1:
        return size * 0.0
    local = -(-ranks // nodes)
    is_direct = kind in ("all_to_all", "send_recv")
    wire = size * (_intra_node_us(c, hardware, kind, ranks, local) if local > 1 else 0.0)
    if nodes > 1:
        wire = np.maximum(wire, size * _inter_node_us(c, hardware, kind, ranks, local))
    near_hops, far_hops = _hops(kind, local, nodes)
    near_us = near_hops * c.for_device(hardware.device, "link.hop_us")
    near_us *= c["pcie.hop"] if hardware.link == "pcie" else 1
    is_ring = kind in ("all_gather", "reduce_scatter")
    hops_us = near_us + far_hops * c["network.ring_hop_us" if is_ring else "network.hop_us"]
    algorithm = "direct" if is_direct else "ring"
    # A small buffer is spread over few of the channels, so it does not fill a wide link.
    narrow = c[f"{algorithm}.narrow_us"] * size / (size + c["link.narrow_bytes"])
    filling = np.sqrt(c[f"{link_level(hardware, nodes)}.chunk_us"] * wire)
    times = [
        hops_us + narrow + wire * c["ll.cost"],
        c[f"{algorithm}.start_us"] + hops_us * c[f"{algorithm}.hop"] + filling + wire,
    ]
    if not is_direct and hardware.link != "pcie":
        times.append(c["ll128.start_us"] + hops_us * c["ll128.hop"] + wire * c["ll128.cost"])
    start = KernelModel(c, hardware.device).floor_us("link.floor_us")
    start += c["network.floor_us"] if nodes > 1 else 0
    return start + reduce(partial(smooth_max, sharpness=-_PROTOCOL_SHARPNESS), times)


def _hops(kind: CollectiveKind, local: int, nodes: int) -> tuple[float, float]:
    """Count the steps that wait for each other, within nodes and between them."""
    if kind in ("all_to_all", "send_recv"):
        return math.log2(local * nodes), float(nodes > 1)
    if kind == "all_reduce":
        # Up and down a tree of nodes, where a gather or a scatter goes round a ring of all ranks.
        return 2 * (local - 1), 2 * math.log2(nodes)
    return (local - 1) * nodes, nodes - 1


def _inter_node_us(
    c: Constants, hardware: Hardware, kind: CollectiveKind, ranks: int, local: int
) -> float:
    """Return the time per byte. A node's ranks pool their ports, unless each has its own peers."""
    shares = {"send_recv": 1, "all_to_all": (ranks - local) / ranks}
    share = shares.get(kind, _ring_share(kind, ranks) / local)
    return share * (1 + c["network.overhead"]) / (hardware.rate("network_gb_s") * 1e3)


def _intra_node_us(
    c: Constants, hardware: Hardware, kind: CollectiveKind, ranks: int, local: int
) -> float:
    """Return the time per byte of the full buffer."""
    share = _ring_share(kind, ranks)
    rate = hardware.rate("link_gb_s") * 1e3
    if hardware.link == "pcie":
        # Beyond a pair, the ranks share the host's bridges, and hosts differ widely in those.
        host_factor = c.factor(f"device/{hardware.device.name}/pcie.contention")
        contention = (local / 2) ** (c["pcie.contention"] * host_factor)
        return float(share * contention / rate / c["pcie.efficiency"])
    if hardware.link == "mesh":
        rate *= min((local - 1) / max(hardware.per_node - 1, 1), 1)
    elif kind == "all_reduce" and local > 4 and hardware.device.family in _REDUCES_IN_SWITCH:
        share *= c.for_device(hardware.device, "link.switch_reduction")
    copied = 0 if kind == "send_recv" else c["link.local_copy"]
    overhead = 1 + c.for_device(hardware.device, "link.overhead")
    return (share + copied) / (1 + c["link.local_copy"] / 2) * overhead / rate


def launched_collective_us(c: Constants, kind: CollectiveKind, time_us: Values) -> Values:
    """Ranks that each launch from Python arrive apart, and the early ones wait."""
    return time_us if kind == "send_recv" else smooth_max(time_us, c["link.skew_us"], 3)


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
    return to_estimate(time, collective_range_name(hardware, nodes, launched), hardware.device)
