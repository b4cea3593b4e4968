"""Adds up a model's work: the kernels of its mean layer and its ends, and a step's collectives."""

from collections.abc import Iterable

import numpy as np

from steplens.cluster._planner.job import TrainingJob
from steplens.cluster._planner.tasks import Task, end_tasks, layer_tasks
from steplens.costs.steps import LayerWork, StepCostModel, StepWork


def task_us(task: Task, job: TrainingJob, costs: StepCostModel) -> float:
    """Time a task by the models of kernels and collectives, before the software's constants."""
    if task.kind == "matmul":
        time = costs.gemm_us(*task.sizes)
    elif task.kind == "attention":
        time = costs.attention_us(*task.sizes) * costs.attention_slowdown(job.software)
    elif task.category == "dispatch" and job.software.is_current:
        time = _dispatch_us(task, costs)
    elif task.kind == "collective":
        time = costs.collective_us(*task.sizes)
    else:
        time = costs.streaming_us(*task.sizes)
    return task.repeats * time


def _dispatch_us(task: Task, costs: StepCostModel) -> float:
    """Time an all-to-all that sends a token once to each node and rank that has experts for it."""
    kind, size, ranks, stride = task.sizes
    copies, groups, active_groups = task.shape

    def sent(places: int) -> float:
        # A router that first chooses groups of experts leaves out the places that have none.
        reach = places * (1 - (1 - active_groups / groups) ** max(groups / places, 1))
        reach = max(reach, 1)
        return float(size / copies * reach * (1 - (1 - 1 / reach) ** copies))

    nodes = costs.hardware.nodes_of(ranks, stride)
    within = costs.collective_us(kind, sent(ranks), ranks // nodes, stride)
    return max(within, costs.collective_us(kind, sent(nodes), nodes, costs.hardware.per_node))


def total_work(tasks: Iterable[Task], job: TrainingJob, costs: StepCostModel) -> LayerWork:
    totals = dict.fromkeys(LayerWork._fields, 0.0)
    for task in tasks:
        totals[task.category] += task_us(task, job, costs)
        totals["collectives" if task.kind == "collective" else "launches"] += task.launches
    return LayerWork(**totals)


def _layer_and_head(job: TrainingJob, costs: StepCostModel) -> tuple[LayerWork, LayerWork]:
    """Return the work of the mean layer, and of the embedding, output layer and loss together."""
    key = job.model, job.training, job.shape, job.parallel.recompute, job.parallel.recomputed
    if key not in costs.layers:
        counts = job.model.layer_counts
        layers = [total_work(layer_tasks(job, layer).all, job, costs) for layer in counts]
        mean = np.average(layers, axis=0, weights=list(counts.values()))
        first, last = end_tasks(job)
        costs.layers[key] = LayerWork(*mean.tolist()), total_work(first.all + last.all, job, costs)
    return costs.layers[key]


def accumulated_bytes(job: TrainingJob, dense: float, routed: float) -> float:
    """Return the traffic of adding such parameters' gradients to those of earlier micro-batches."""
    if not job.trains or job.micro_batches == 1:
        return 0
    gradients = job.zero_shard(dense, routed) if job.shards_gradients else dense + routed
    return 3 * gradients * job.software.gradient_bytes


def _offload_us(job: TrainingJob, costs: StepCostModel, dense: float, routed: float) -> float:
    """Time the copies to and from the host that a step waits for. Those of activations overlap."""
    size = 0.0
    if "optimizer" in job.training.offload and job.training.passes == "step":
        size += 2 * job.optimizer_parameters(dense, routed) * job.software.optimizer_bytes
    if "parameters" in job.training.offload:
        held = job.zero_shard(dense, routed) if job.parallel.zero == 3 else dense + routed
        size += job.micro_batches * held * (2 * job.gathered_bytes + job.software.gradient_bytes)
    return costs.host_copy_us(size)


def step_work(job: TrainingJob, costs: StepCostModel) -> StepWork:
    """Count what the busiest stage of a job has to do in one step."""
    parallel = job.parallel
    software = job.software
    stages = job.stage_layers()
    dense, routed = job.layer_parameters()
    shards, expert_shards = job.shards if parallel.zero else (job.replicas, job.expert_replicas)
    ends = (sum if parallel.pp == 1 else max)(job.end_parameters())

    def gather_us(dense: float, routed: float, itemsize: float) -> float:
        time = costs.collective_us("all_gather", dense * itemsize, shards, parallel.tp)
        if routed:
            group = expert_shards, job.expert_tp * parallel.ep
            time += costs.collective_us("all_gather", routed * itemsize, *group)
        return time

    def per_micro_batch_us(dense: float, routed: float) -> float:
        if parallel.zero < 2:
            return 0
        gathers = 1 + job.trains if parallel.zero == 3 else int(job.reshards_after_backward)
        reduced = job.trains * job.shards_gradients
        gathered = gathers * gather_us(dense, routed, job.gathered_bytes)
        return gathered + reduced * gather_us(dense, routed, software.reduced_bytes)

    held = max(stages) * dense + ends, max(stages) * routed
    reduction = tied_reduction = optimizer = p2p = 0.0
    if job.trains and not job.shards_gradients:
        rounds = 1 if job.scatters_gradients else 2
        reduction = rounds * gather_us(*held, software.reduced_bytes)
    if job.trains and shards < job.replicas:
        # Each shard is then summed with its copies in the other groups.
        size = job.zero_shard(*held) * software.reduced_bytes
        group = job.replicas // shards, shards * parallel.tp
        reduction += costs.collective_us("all_reduce", size, *group)
    if parallel.pp > 1:
        # The two ends of the pipeline are the furthest apart, and the slowest pair sets the pace.
        span = parallel.devices - parallel.devices // parallel.pp
        p2p = costs.collective_us("send_recv", job.p2p_bytes, 2, span)
        if job.syncs_tied_embeddings and job.trains:
            size = job.embedding_parameters * software.reduced_bytes
            tied_reduction = costs.collective_us("all_reduce", size, 2, span)
    if job.training.passes == "step":
        if parallel.zero in (1, 2) and not job.reshards_after_backward:
            reduction += gather_us(*held, job.itemsize * job.trained_share)
        updated = job.optimizer_parameters(*held) * job.update_bytes
        optimizer = costs.streaming_us("elementwise", updated)
    summed = accumulated_bytes(job, dense, routed)
    tables = 2 if parallel.pp == 1 and job.model.lm_head and not job.model.tied else 1
    return StepWork(
        *_layer_and_head(job, costs),
        layers=len(job.model.layers),
        max_layers=max(stages),
        last_layers=stages[-1],
        stages=parallel.pp,
        chunks=parallel.chunks,
        micro_batches=job.micro_batches,
        replicas=job.replicas,
        crosses_nodes=max(parallel.tp, job.expert_tp * parallel.ep) > costs.hardware.per_node,
        strain=costs.kernels.tensor_strain(job.matmul_precision),
        overlap=job.training.overlap,
        async_tp=parallel.async_tp,
        sharded_layer=per_micro_batch_us(dense, routed),
        sharded_embedding=tables * per_micro_batch_us(ends / tables, 0),
        accumulation=costs.streaming_us("elementwise", summed) if summed else 0,
        p2p=(1 + job.trains) * p2p,
        reduction=reduction,
        tied_reduction=tied_reduction,
        optimizer=optimizer,
        cp=parallel.cp,
        rendezvous=software.waits_in_pipeline * (parallel.pp > 1) * parallel.tp,
        async_ep=parallel.async_ep,
        is_narrow=job.matmul_precision != job.base_precision,
        fused_experts=job.training.fused_experts,
        cuda_graphs=job.training.cuda_graphs,
        offload=_offload_us(job, costs, *held),
        embedding_share=job.embedding_parameters / sum(held),
    )
