"""Counts a transformer's work: the kernels of a layer and of the head, and a step's collectives."""

from functools import partial

import numpy as np

from steplens.cluster._planner.job import TrainingJob
from steplens.costs.kernels import ATTENTION_BACKWARD
from steplens.costs.steps import LayerWork, StepCostModel, StepWork

# Written with primitives, an op passes over tensors of its size this many times.
_UNFUSED_PASSES = {"gelu_new": 18, "rmsnorm": 14, "rotation": 10}
# As Megatron pads it, for each tensor-parallel rank.
_VOCAB_PADDING = 128
_FP8_CAST_BYTES = 6
# Scoring, choosing, counting and sorting tokens for experts are small kernels of their own.
# Each expert adds two matmuls, launched at half the cost as Python is not involved.
_ROUTING_LAUNCHES = 15


class _LayerCounter:
    """Adds up the forward and the backward pass of one micro-batch on one device."""

    def __init__(self, job: TrainingJob, costs: StepCostModel) -> None:
        self.job = job
        self.costs = costs
        self.forward = dict.fromkeys(LayerWork._fields, 0.0)
        self.backward = dict(self.forward)
        self.share = 1.0
        """The share of the layers that have what is being added."""
        self.not_recomputed = dict(self.forward)
        """The end of the forward pass, whose result the backward pass does not read."""

    def add(self, category: str, forward: float, backward: float, launches: float = 1) -> None:
        is_comm = category in ("exchange", "ring")
        counted = "collectives" if is_comm else "launches"
        self.forward[category] += self.share * forward
        self.backward[category] += self.share * backward
        self.forward[counted] += self.share * launches
        self.backward[counted] += self.share * launches * (1 if is_comm else 2)

    def matmul(self, precision: str, batch: int, m: float, n: float, k: float) -> None:
        time_us = partial(self.costs.gemm_us, precision, batch)
        self.add("matmul", time_us(m, n, k), time_us(m, k, n) + time_us(k, n, m))
        if precision == "fp8":
            # The input and the gradient are read for their scale, then written in two layouts.
            cast = partial(self.costs.streaming_us, "elementwise")
            forward, backward = (cast(batch * m * width * _FP8_CAST_BYTES) for width in (k, n))
            self.add("casts", forward, backward)

    def linear(self, inputs: float, outputs: float) -> None:
        self.matmul(self.job.training.precision, 1, self.job.tokens, outputs, inputs)

    def elementwise(self, size: float, passes: float, category: str = "streaming") -> None:
        """Add `passes` over `size` bytes. The backward pass reads the gradient as well."""
        launches = max(passes // 2.5, 1)
        time_us = partial(self.costs.streaming_us, "elementwise")
        moved = size * passes / launches
        self.add(category, launches * time_us(moved), launches * time_us(1.5 * moved), launches)

    def rowwise(self, size: float, row: float, category: str = "streaming") -> None:
        time_us = partial(self.costs.streaming_us, "softmax")
        self.add(category, time_us(2 * size, row), time_us(3 * size, row))

    def norm(self) -> None:
        job = self.job
        if job.model.gated and not job.software.fused:
            self.elementwise(job.residual_bytes, _UNFUSED_PASSES["rmsnorm"])
        else:
            self.rowwise(job.residual_bytes, job.model.hidden * job.itemsize)

    def tp_collectives(self) -> None:
        """Add the collectives around a pair of tensor-parallel matmuls, in each direction."""
        tp = self.job.parallel.tp
        if tp > 1 and self.job.parallel.sequence_parallel:
            time = 2 * self.costs.collective_us("all_gather", self.job.hidden_bytes, tp, 1)
            self.add("exchange", time, time, launches=2)
        elif tp > 1:
            time = self.costs.collective_us("all_reduce", self.job.hidden_bytes, tp, 1)
            self.add("exchange", time, time)

    def activation(self, size: float) -> None:
        if self.job.model.gated:
            self.elementwise(size, 3 if self.job.fuses_gate else 5)
        else:
            unfused = _UNFUSED_PASSES.get(self.job.model.activation, 2)
            self.elementwise(size, 2 if self.job.software.fused else unfused)

    def total(self, recomputed: dict[str, float]) -> LayerWork:
        if not self.job.trains:
            return LayerWork(**self.forward)
        runs = np.array([1 + recomputed.get(category, 0) for category in LayerWork._fields])
        total = runs * list(self.forward.values()) + list(self.backward.values())
        if self.job.parallel.recompute == "full" and self.job.software.stops_recompute_early:
            total -= list(self.not_recomputed.values())
        return LayerWork(*total.tolist())


def _layer_and_head(job: TrainingJob, costs: StepCostModel) -> tuple[LayerWork, LayerWork]:
    """Return the work of the mean layer, and of the embedding, output layer and loss together."""
    parallel = job.parallel
    degrees = parallel.tp, parallel.cp, parallel.ep, parallel.micro_batch
    key = job.model, job.training, degrees, parallel.recompute, parallel.sequence_parallel
    if key not in costs.layers:
        costs.layers[key] = _layer(job, costs), _head(job, costs)
    return costs.layers[key]


def _layer(job: TrainingJob, costs: StepCostModel) -> LayerWork:
    counter = _LayerCounter(job, costs)
    model = job.model
    for _ in ("attention", "mlp"):
        counter.norm()
        counter.tp_collectives()
        counter.elementwise(job.residual_bytes, 3)
    for inputs, outputs in model._projections(job.parallel.tp):
        counter.linear(inputs, outputs)
    _attention(job, costs, counter)
    sparse = model._sparse_share()
    for share, width in ((1 - sparse, model.ffn), (sparse, model.shared_ffn)):
        if share and width:
            counter.share = share
            local_width = width / job.parallel.tp
            counter.linear(model.hidden, (1 + model.gated) * local_width)
            counter.activation(job.tokens * local_width * job.itemsize)
            counter.linear(local_width, model.hidden)
    if sparse:
        counter.share = sparse
        _experts(job, costs, counter)
    else:
        last = job.training.precision, 1, job.tokens, model.hidden, model.ffn / job.parallel.tp
        counter.not_recomputed["matmul"] = costs.gemm_us(*last)
        collectives = 4 if job.parallel.sequence_parallel else 2
        counter.not_recomputed["exchange"] = counter.forward["exchange"] / collectives
    return counter.total(_recomputed_shares(job))


def _recomputed_shares(job: TrainingJob) -> dict[str, float]:
    """Return the share of each category of forward work that runs again."""
    if job.parallel.recompute == "none":
        return {}
    if job.parallel.recompute == "full":
        return dict.fromkeys(LayerWork._fields, 1)
    if job.software.recomputes_matmuls:
        halved = dict.fromkeys(("matmul", "casts", "exchange", "collectives"), 0.5)
        return halved | dict.fromkeys(("streaming", "score_matmuls", "scores", "launches"), 1)
    return dict.fromkeys(("attention", "score_matmuls", "scores", "ring"), 1)


def _attention(job: TrainingJob, costs: StepCostModel, counter: _LayerCounter) -> None:
    model = job.model
    parallel = job.parallel
    seq_len = job.training.seq_len
    heads, kv_heads = model._heads(parallel.tp)
    head_dim = model.head_dim + model.rope_dim / 2
    head_bytes = job.tokens * head_dim * job.itemsize
    if model.gated:
        passes = 2 if job.software.fused else _UNFUSED_PASSES["rotation"]
        counter.elementwise(head_bytes * (heads + kv_heads), passes)
    if job.training.attention != "flash":
        batch = parallel.micro_batch * heads
        time_us = partial(costs.matmul_us, job.base_precision)
        values_us = time_us(batch, seq_len, head_dim, seq_len)
        forward = time_us(batch, seq_len, seq_len, head_dim) + values_us
        counter.add("score_matmuls", forward, forward + 2 * values_us, launches=2)
        scores = batch * seq_len**2 * job.itemsize
        counter.rowwise(scores, seq_len * job.itemsize, "scores")
        # Dropout, and unless they are fused into the softmax, the scale and the mask.
        # Megatron's fused kernel refuses other shapes, which then also pass through fp32.
        wants_fused = job.training.attention == "fused-softmax"
        is_refused = wants_fused and job.itemsize == 2 and (batch % 4 or seq_len > 4096)
        counter.elementwise(scores, 15 if is_refused else 2.5 if wants_fused else 5, "scores")
        counter.elementwise(head_bytes * heads, 8)
        return
    time = costs.attention_us(
        job.base_precision, parallel.micro_batch, seq_len, heads, kv_heads, head_dim, model.causal
    )
    if model.window and model.window < seq_len:
        time *= 1 - (1 - model.window / seq_len) ** 2
    time = time * costs.attention_slowdown(job.software) / parallel.cp
    counter.add("attention", time, ATTENTION_BACKWARD * time, launches=parallel.cp)
    if parallel.cp > 1:
        size = 2 * kv_heads * head_bytes * parallel.cp
        gather = costs.collective_us("all_gather", size, parallel.cp, parallel.tp)
        counter.add("ring", gather, 2 * gather, launches=parallel.cp - 1)


def _experts(job: TrainingJob, costs: StepCostModel, counter: _LayerCounter) -> None:
    """Routing is taken to be even: each expert gets the same number of tokens."""
    model = job.model
    parallel = job.parallel
    routed = job.tokens * model.active_experts
    local = model.experts // parallel.ep
    tokens = max(routed / local, 1)
    width = model.expert_ffn / parallel.tp
    counter.matmul(job.base_precision, 1, job.tokens, model.experts, model.hidden)
    counter.matmul(job.training.precision, local, tokens, (1 + model.gated) * width, model.hidden)
    counter.activation(routed * width * job.itemsize)
    counter.matmul(job.training.precision, local, tokens, model.hidden, width)
    size = routed * model.hidden * job.itemsize
    # Tokens are sorted by expert, and back.
    counter.elementwise(size, 5)
    counter.add("streaming", 0, 0, launches=_ROUTING_LAUNCHES + local)
    # The shards of an expert need each copy of a token, beyond the one that any MLP gathers.
    copies = size - size / model.active_experts
    if parallel.tp > 1 and copies:
        time = 2 * costs.collective_us("all_gather", copies, parallel.tp, 1)
        counter.add("exchange", time, time, launches=0)
    if parallel.ep > 1:
        local_bytes = job.residual_bytes * model.active_experts
        time = 2 * costs.collective_us("all_to_all", local_bytes, parallel.ep, parallel.tp)
        counter.add("exchange", time, time, launches=2)


def _head(job: TrainingJob, costs: StepCostModel) -> LayerWork:
    counter = _LayerCounter(job, costs)
    model = job.model
    counter.elementwise(job.residual_bytes, 2)
    counter.norm()
    if model.lm_head:
        vocab = -(-model.vocab // (job.parallel.tp * _VOCAB_PADDING)) * _VOCAB_PADDING
        counter.tp_collectives()
        counter.matmul(job.base_precision, 1, job.tokens, vocab, model.hidden)
        if job.trains:
            # The loss is taken in fp32.
            counter.rowwise(job.tokens * vocab * 4, vocab * 4)
            counter.elementwise(job.tokens * vocab * (4 + job.itemsize) / 2, 2)
    return counter.total({})


def step_work(job: TrainingJob, costs: StepCostModel) -> StepWork:
    """Count what the busiest stage of a job has to do in one step."""
    parallel = job.parallel
    software = job.software
    stages = job.stage_layers()
    dense, routed = job.layer_parameters()
    embeddings = 2 if parallel.pp == 1 and job.model.lm_head and not job.model.tied else 1

    def gather_us(dense: float, routed: float, itemsize: int) -> float:
        time = costs.collective_us("all_gather", dense * itemsize, job.replicas, parallel.tp)
        if routed:
            group = job.replicas // parallel.ep, parallel.tp * parallel.ep
            time += costs.collective_us("all_gather", routed * itemsize, *group)
        return time

    def per_micro_batch_us(dense: float, routed: float) -> float:
        if parallel.zero < 2:
            return 0
        gathers = 1 + job.trains if parallel.zero == 3 else int(job.reshards_after_backward)
        reduced = job.trains * job.shards_gradients
        gathered = gathers * gather_us(dense, routed, job.itemsize)
        return gathered + reduced * gather_us(dense, routed, software.reduced_bytes)

    held = max(stages) * dense + embeddings * job.embedding_parameters, max(stages) * routed
    reduction = tied_reduction = optimizer = p2p = 0.0
    if job.trains and not job.shards_gradients:
        rounds = 1 if job.scatters_gradients else 2
        reduction = rounds * gather_us(*held, software.reduced_bytes)
    if parallel.pp > 1:
        # The two ends of the pipeline are the furthest apart, and the slowest pair sets the pace.
        span = parallel.devices - parallel.devices // parallel.pp
        p2p = costs.collective_us("send_recv", job.hidden_bytes / parallel.tp, 2, span)
        if job.syncs_tied_embeddings and job.trains:
            size = job.embedding_parameters * software.reduced_bytes
            tied_reduction = costs.collective_us("all_reduce", size, 2, span)
    if job.training.passes == "step":
        if parallel.zero in (1, 2) and not job.reshards_after_backward:
            reduction += gather_us(*held, job.itemsize)
        updated = job.optimizer_parameters(*held) * software.update_bytes
        optimizer = costs.streaming_us("elementwise", updated)
    gradients = job.zero_shard(dense, routed) if job.shards_gradients else dense + routed
    summed = 3 * gradients * software.gradient_bytes
    accumulates = job.trains and job.micro_batches > 1
    return StepWork(
        *_layer_and_head(job, costs),
        layers=job.model.layers,
        max_layers=max(stages),
        last_layers=stages[-1],
        stages=parallel.pp,
        chunks=parallel.chunks,
        micro_batches=job.micro_batches,
        replicas=job.replicas,
        crosses_nodes=parallel.tp * parallel.ep > costs.hardware.per_node,
        strain=costs.kernels.tensor_strain(job.training.precision),
        overlap=job.training.overlap,
        async_tp=parallel.async_tp,
        sharded_layer=per_micro_batch_us(dense, routed),
        sharded_embedding=embeddings * per_micro_batch_us(job.embedding_parameters, 0),
        accumulation=costs.streaming_us("elementwise", summed) if accumulates else 0,
        p2p=(1 + job.trains) * p2p,
        reduction=reduction,
        tied_reduction=tied_reduction,
        optimizer=optimizer,
        cp=parallel.cp,
        embedding_share=job.embedding_parameters / sum(held),
    )
