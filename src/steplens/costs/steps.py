"""The time of a transformer's training step under one software stack.

The planner counts a step's work with `StepCostModel`, as a `StepWork`. `step_time` then applies the
stack's fitted constants. It takes numbers or whole columns, so that a search or a fit can time
thousands of jobs at once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from steplens.costs.collectives import CollectiveKind, collective_us
from steplens.costs.constants import Constants
from steplens.costs.kernels import KernelModel, Values, smooth_max
from steplens.costs.software import SOFTWARE_PROFILES, SoftwareProfile
from steplens.devices.hardware import Hardware

_BACKWARD_SHARE = 2 / 3
# What is left of the host's time when kernels are replayed from graphs.
_REPLAY_SHARE = 0.25
_USUAL_HOST_LINK_GB_S = 32
# On these families, FlashAttention-2 is well below a kernel that was written for them.
_NEEDS_TUNED_ATTENTION = ("hopper", "blackwell")


class StepCostModel:
    """Microseconds for kernels and collectives on some hardware. Each size is computed once."""

    def __init__(self, constants: Constants, hardware: Hardware) -> None:
        self.constants = constants
        self.hardware = hardware
        self.kernels = KernelModel(constants, hardware.device)
        self.matmul_us: Callable[..., float] = cache(self.kernels.matmul_us)
        self.gemm_us: Callable[..., float] = cache(self.kernels.gemm_us)
        self.attention_us: Callable[..., float] = cache(self.kernels.attention_us)
        self.streaming_us: Callable[..., float] = cache(self.kernels.streaming_us)
        self.collective_us = cache(self._collective_us)
        self.layers: dict[object, tuple[LayerWork, LayerWork]] = {}
        """The planner's cache of the work in a layer and in the head."""

    def _collective_us(self, kind: CollectiveKind, size: float, ranks: int, stride: int) -> float:
        nodes = self.hardware.nodes_of(ranks, stride)
        return float(collective_us(self.constants, self.hardware, kind, size, ranks, nodes))

    def host_copy_us(self, size: float) -> float:
        """Time a copy between the device and pinned memory."""
        rate = self.hardware.device.host_link_gb_s or _USUAL_HOST_LINK_GB_S
        return size and size / (rate * 1e3 * self.constants["pcie.efficiency"])

    def attention_slowdown(self, software: SoftwareProfile) -> float:
        """Return the factor on attention's time for a stack that runs a portable kernel."""
        needs_tuning = self.hardware.device.family in _NEEDS_TUNED_ATTENTION
        is_portable = needs_tuning and not software.tunes_attention
        return self.constants["attention.portable"] if is_portable else 1


class LayerWork(NamedTuple):
    """Microseconds by category of work, over all passes, and the counts that the host launches."""

    matmul: float = 0
    attention: float = 0
    score_matmuls: float = 0
    """Without flash attention, the matmuls around the scores. `scores` is the passes over them."""
    scores: float = 0
    streaming: float = 0
    exchange: float = 0
    """Collectives that the next kernel waits for."""
    ring: float = 0
    """Keys and values passed between context-parallel ranks, beside attention."""
    launches: float = 0
    collectives: float = 0
    casts: float = 0
    """Conversions to 8 or 4 bits."""
    experts: float = 0
    """The grouped matmuls of routed experts."""
    routing: float = 0
    """Sorting tokens for their experts and back, with the activations and casts in between."""
    dispatch: float = 0
    """The all-to-alls that take tokens to their experts and back."""
    scans: float = 0
    """Matmuls without weights: those inside a state-space scan, linear attention or an indexer."""


class StepWork(NamedTuple):
    """What one step has to do, before the software's constants. Times are in microseconds."""

    layer: LayerWork
    head: LayerWork
    layers: Values
    max_layers: Values
    last_layers: Values
    stages: Values
    chunks: Values
    micro_batches: Values
    replicas: Values
    crosses_nodes: Values
    """Tensor or expert parallelism reaches past one node."""
    strain: Values
    overlap: Values
    async_tp: Values
    sharded_layer: Values
    """ZeRO's collectives for one layer, which each micro-batch repeats."""
    sharded_embedding: Values
    accumulation: Values
    """Adding one layer's gradients to those of earlier micro-batches."""
    p2p: Values
    """Sending one activation to the next stage, and its gradient back."""
    reduction: Values
    """Collectives that run once a step, and can overlap a backward pass."""
    tied_reduction: Values
    """Summing the gradients of tied embeddings once a step, with nothing beside it."""
    optimizer: Values
    cp: Values = 1
    rendezvous: Values = 0
    """The ranks that the host waits for, one after another, at each collective of a layer."""
    embedding_share: Values = 0
    """The embedding's share of `reduction`, whose gradient comes after the backward pass."""
    offload: Values = 0
    """Copies of weights and optimizer state to and from the host, which nothing hides."""
    async_ep: Values = False
    cuda_graphs: Values = False
    fused_experts: Values = False
    is_narrow: Values = False
    """The blocks' matmuls have 8 bits or fewer."""


class StepTime(NamedTuple):
    """Microseconds on the busiest stage. They add up to the step."""

    compute: Values
    communication: Values
    bubble: Values
    host: Values
    optimizer: Values


class LayerTime(NamedTuple):
    """Microseconds that one micro-batch spends in a layer."""

    compute: Values
    communication: Values
    waiting: Values
    """The wait for the host's launches."""
    exchange: Values
    """The part of `communication` that the next kernel waits for."""


def software_rates(work: StepWork, constants: Constants, software: str) -> dict[str, Values]:
    """Return the software's fitted factor on the modelled time of each category of work."""
    c = partial(constants.for_software, software)
    flash = "step.matmul" if SOFTWARE_PROFILES[software].tunes_attention else "step.attention"
    throttle = work.strain ** c("step.throttle")
    matmul = throttle * c("step.matmul")
    own: dict[str, Values]
    exchange: Values = np.where(work.crosses_nodes, c("step.far"), c("step.exchange"))
    if SOFTWARE_PROFILES[software].is_current:
        own = {name: c(f"step.{name}") for name in ("experts", "routing", "dispatch", "scans")}
        matmul = matmul * np.where(work.is_narrow, c("step.narrow"), 1)
        own["experts"] *= matmul
        for name in ("routing", "dispatch"):
            own[name] *= np.where(work.fused_experts, c("step.fused"), 1)
        flash = "step.attention"
        exchange = c("step.exchange")
    else:
        # No run of these stacks that had experts or scans was measured.
        own = {"experts": matmul, "scans": matmul, "routing": c("step.streaming")}
        own["dispatch"] = exchange
    return own | {
        "matmul": matmul,
        "score_matmuls": throttle * c("step.matmul"),
        # Each turn of a context-parallel ring is a smaller kernel, whose result must be merged.
        "attention": throttle * c(flash) * work.cp ** c("step.context_growth"),
        "scores": throttle * c("step.scores"),
        "streaming": c("step.streaming"),
        "casts": c("step.casts"),
        "accumulation": c("step.accumulation"),
        "optimizer": c("step.optimizer"),
        "exchange": exchange,
        # A ring runs at the pace of its slowest link, and a longer one has more to choose from.
        "replicas": c("step.reduction") * work.replicas ** c("step.ring_growth"),
    }


class StepOverheads(NamedTuple):
    """Microseconds that no kernel's size explains."""

    handover: Values
    """Passing one activation to the next stage, and its gradient back."""
    buckets: Values
    """Gradients go in many buckets, and each passes every replica in turn."""
    fixed: Values


def step_overheads(work: StepWork, constants: Constants, software: str) -> StepOverheads:
    c = partial(constants.for_software, software)
    return StepOverheads(
        handover=work.p2p * c("step.handover") + (work.stages > 1) * c("step.handover_us"),
        buckets=(work.replicas - 1) * c("step.replica_us"),
        fixed=(work.optimizer > 0) * c("step.fixed_us") + work.offload,
    )


def _exposed(time: Values, beside: Values, contention: float) -> Values:
    """A hidden collective still takes multiprocessors and bandwidth from the kernels."""
    return time - np.minimum(time, beside) * max(1 - contention, 0)


def layer_times(work: StepWork, constants: Constants, software: str) -> tuple[LayerTime, LayerTime]:
    """Apply the software's constants and overlap to the layer, and to the model's two ends."""
    c = partial(constants.for_software, software)
    rates = software_rates(work, constants, software)
    exposed = partial(_exposed, contention=c("step.contention"))

    def cost(part: LayerWork, sharded: Values, accumulation: Values) -> LayerTime:
        attention = part.attention * rates["attention"] + part.scores * rates["scores"]
        compute = (part.matmul + part.score_matmuls) * rates["matmul"] + attention
        compute = compute + part.streaming * rates["streaming"] + part.casts * rates["casts"]
        compute = compute + accumulation * rates["accumulation"]
        for name in ("experts", "routing", "scans"):
            compute = compute + getattr(part, name) * rates[name]
        dispatch = part.dispatch * rates["dispatch"]
        dispatch = dispatch - work.async_ep * np.minimum(dispatch, compute) * c("step.async_gain")
        exchange = part.exchange * rates["exchange"]
        exchange = exchange - work.async_tp * np.minimum(exchange, compute) * c("step.async_gain")
        comm = exchange + dispatch + exposed(part.ring, attention)
        comm = comm + exposed(sharded * rates["replicas"], work.overlap * compute)
        collective_us = c("step.collective_us")
        if SOFTWARE_PROFILES[software].waits_in_pipeline:
            collective_us = collective_us + work.rendezvous * c("step.rendezvous_us")
        host: Values = part.launches * c("step.launch_us") + part.collectives * collective_us
        host = host * np.where(work.cuda_graphs, _REPLAY_SHARE, 1)
        waiting = smooth_max(compute + comm, host, c("step.sharpness")) - compute - comm
        return LayerTime(compute, comm, waiting, exchange)

    layer = cost(work.layer, work.sharded_layer, work.accumulation)
    return layer, cost(work.head, work.sharded_embedding, 0)


def step_time(work: StepWork, constants: Constants, software: str) -> StepTime:
    """Apply the software's fitted constants, overlap and the pipeline's bubble to the work."""
    rates = software_rates(work, constants, software)
    p2p, buckets, fixed = step_overheads(work, constants, software)
    layer, head = (np.array(part[:3]) for part in layer_times(work, constants, software))
    fullest = work.max_layers * layer
    last = work.last_layers * layer + head
    compute, comm, waiting = np.where(last.sum(0) >= fullest.sum(0), last, fullest)
    busiest = compute + comm + waiting
    # The first micro-batch passes every stage. Each later one adds the time of the busiest.
    others = (work.layers * layer + head).sum(0) - busiest
    bubble = np.maximum(others, 0) / work.chunks + (work.stages - 1) * p2p
    reduction = work.reduction * rates["replicas"]
    beside = np.minimum(compute * _BACKWARD_SHARE, reduction * (1 - work.embedding_share))
    contention = constants.for_software(software, "step.contention")
    once = _exposed(reduction, work.overlap * beside, contention) + work.tied_reduction + buckets
    return StepTime(
        compute=work.micro_batches * compute,
        communication=work.micro_batches * (comm + work.chunks * p2p) + once,
        bubble=bubble,
        host=work.micro_batches * waiting + fixed,
        optimizer=work.optimizer * rates["optimizer"],
    )
