"""How long a collective takes when nothing else runs: the model, and its public estimate."""

import math
from functools import partial, reduce
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from steplens.core.errors import SteplensError, check_choice, check_counts
from steplens.costs.constants import Constants, fitted_constants
from steplens.costs.kernels import Estimate, KernelModel, Values, smooth_max, to_estimate
from steplens.devices.hardware import Hardware, HardwareLike

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]

# The error range between nodes if the network has the rate that it is said to have. The range
# "network" also covers clusters whose network is far slower than their device's usual one.
KNOWN_NETWORK = "network/known"
_REDUCES_IN_SWITCH = ("hopper", "blackwell")
# With fewer ranks a ring sends less than the switch would.
_MIN_SWITCH_RANKS = 5
# A ring's hops within nodes hide part of each hop between them: 2.7 µs of 5, by NCCL's figures.
_RING_HOP_SHARE = 0.54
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


def link_range_name(level: str) -> str:
    """Name the error range of collectives within a step, whose result states the links' rates."""
    return KNOWN_NETWORK if level == "network" else level


def collective_range_name(hardware: Hardware, nodes: int, launched: bool) -> str:
    """Name the error range. Over a fast link, the skew between launches is most of the error."""
    level = link_level(hardware, nodes)
    return "link/launched" if launched and level == "link" else level


def collective_us(
    c: Constants, hardware: Hardware, kind: CollectiveKind, size: Values, ranks: int, nodes: int
) -> Values:
    """Return the microseconds of a collective among `ranks` devices in `nodes` nodes.

    `size` is the full buffer in bytes: the output of an all-gather, the input of a reduce-scatter.
    As in NCCL, the fastest algorithm and protocol are used; a protocol that
    starts sooner sends more flags.
    """
    if ranks == 1:
        return size * 0.0
    group = _Group(kind, ranks, nodes)
    chunk_us = c[f"{link_level(hardware, nodes)}.chunk_us"]
    mode = "direct" if group.is_direct else "ring"
    # A small buffer is spread over few of the channels, so it does not fill a wide link.
    narrow = c[f"{mode}.narrow_us"] * size / (size + c["link.narrow_bytes"])
    near_hop_us = c.for_device(hardware.device, "link.hop_us")
    near_hop_us *= c["pcie.hop"] if hardware.link == "pcie" else 1
    times = []
    for route in _routes(c, hardware, group):
        wire = size * route.byte_us
        # The smooth minimum needs times above zero.
        near_us = max(route.near_hops * near_hop_us, 1e-6)
        far_us = route.far_hops * c["network.hop_us"]
        simple_us = near_us * c[f"{mode}.hop"] + route.far_hops * c["network.simple_us"]
        protocols = [
            near_us + narrow + wire * c["ll.cost"],
            c[f"{mode}.start_us"] + simple_us + np.sqrt(chunk_us * wire) + wire,
        ]
        if not group.is_direct and hardware.link != "pcie":
            ll128_us = near_us * c["ll128.hop"] + route.far_hops * c["network.ll128_us"]
            protocols.append(c["ll128.start_us"] + ll128_us + wire * c["ll128.cost"])
        best = reduce(partial(smooth_max, sharpness=-_PROTOCOL_SHARPNESS), protocols)
        times.append(far_us + best)
    if switched := _switch_route(c, hardware, group):
        wire = size * switched.byte_us
        far_us = switched.far_hops * (c["network.hop_us"] + c["network.simple_us"])
        times.append(c["switch.start_us"] + far_us + np.sqrt(chunk_us * wire) + wire)
    start = KernelModel(c, hardware.device).floor_us("link.floor_us")
    start += c["network.floor_us"] if nodes > 1 else 0
    return start + reduce(np.minimum, times)


class _Group(NamedTuple):
    kind: CollectiveKind
    ranks: int
    nodes: int

    @property
    def local(self) -> int:
        """The ranks in one node."""
        return -(-self.ranks // self.nodes)

    @property
    def is_direct(self) -> bool:
        return self.kind in ("all_to_all", "send_recv")


class _Route(NamedTuple):
    """One of NCCL's algorithms on a group."""

    near_hops: float
    far_hops: float
    """The steps that wait for each other, within nodes and between them."""
    byte_us: float
    """The time for each byte of the full buffer, on the slowest link."""


def _routes(c: Constants, hardware: Hardware, group: _Group) -> list[_Route]:
    """Return the algorithms in which the ranks pass the data on: direct, or a ring and a tree."""
    kind, ranks, nodes = group
    share = _ring_share(kind, ranks)
    if group.is_direct:
        # Each rank has its own peers, so a node's ranks do not pool their ports.
        leaving = group.local * (1 if kind == "send_recv" else 1 - group.local / ranks)
        return [_Route(math.log2(ranks), nodes > 1, _byte_us(c, hardware, group, share, leaving))]
    laps = 2 if kind == "all_reduce" else 1
    far_hops = laps * (nodes - 1) * (1 if group.local == 1 else _RING_HOP_SHARE)
    routes = [_Route(laps * (ranks - nodes), far_hops, _byte_us(c, hardware, group, share, share))]
    if kind == "all_reduce" and nodes > 1:
        byte_us = _byte_us(c, hardware, group, 2, _tree_share(nodes))
        routes.append(_Route(2 * (group.local - 1), 2 * math.log2(nodes), byte_us))
    return routes


def _switch_route(c: Constants, hardware: Hardware, group: _Group) -> _Route | None:
    """NVLS: the switch reduces and multicasts, so the latency does not grow with a node's ranks."""
    if hardware.link != "switch" or hardware.device.family not in _REDUCES_IN_SWITCH:
        return None
    if group.is_direct or group.local < _MIN_SWITCH_RANKS:
        return None
    if group.kind != "all_reduce":
        return _Route(0, 0, _byte_us(c, hardware, group, 1, 0)) if group.nodes == 1 else None
    share = c.for_device(hardware.device, "link.switch_share")
    byte_us = _byte_us(c, hardware, group, share, _tree_share(group.nodes))
    return _Route(0, 2 * math.log2(group.nodes), byte_us)


def _tree_share(nodes: int) -> float:
    """Return the buffers that a node sends in NCCL's two trees, which each carry half.

    A node sends one half to a parent in each tree, and the result to its children in one. Of two
    nodes each has one child and one parent in all.
    """
    return 1 if nodes == 2 else 2


def _byte_us(c: Constants, hardware: Hardware, group: _Group, near: float, far: float) -> float:
    """Return the time per byte, if a rank sends `near` buffers in its node and a node `far`."""
    time = _intra_node_us(c, hardware, group, near) if group.local > 1 else 0.0
    if group.nodes == 1:
        return time
    rate = hardware.rate("network_gb_s") * 1e3 * group.local
    return max(time, far * (1 + c["network.overhead"]) / rate)


def _intra_node_us(c: Constants, hardware: Hardware, group: _Group, share: float) -> float:
    rate = hardware.rate("link_gb_s") * 1e3
    if hardware.link == "pcie":
        # Beyond a pair, the ranks share the host's bridges, and hosts differ widely in those.
        host_factor = c.factor(f"host/{hardware.device.name}/pcie.contention")
        contention = (group.local / 2) ** (c["pcie.contention"] * host_factor)
        return float(share * contention / rate / c["pcie.efficiency"])
    if hardware.link == "mesh":
        rate *= min((group.local - 1) / max(hardware.per_node - 1, 1), 1)
    copied = 0 if group.kind == "send_recv" else c["link.local_copy"]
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
