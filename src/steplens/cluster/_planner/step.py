"""The memory and the time of a transformer's step on hardware that is not here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from steplens.cluster._planner.activations import activation_bytes
from steplens.cluster._planner.fine_tuning import Moment, fine_tuning_moments
from steplens.cluster._planner.job import (
    Parallelism,
    Training,
    TrainingJob,
    checked_job,
    largest_weight,
)
from steplens.cluster._planner.work import step_work
from steplens.core.errors import SteplensError
from steplens.core.units import HOUR, SECOND, US
from steplens.costs.constants import Constants, fitted_constants
from steplens.costs.kernels import Values
from steplens.costs.software import SOFTWARE_PROFILES
from steplens.costs.steps import StepCostModel, step_time
from steplens.devices.hardware import CPU, Hardware, HardwareLike, usable_bytes
from steplens.models.spec import ModelSpec

_Record = TypeVar("_Record", bound=tuple[Any, ...])

# No mixture of experts is among the runs of the older stacks, and routing can stall.
_EXPERTS_MARGIN = 1.25
# The tensors of Megatron's own test runs peak at 0.96 to 1.08 times the estimate, and with real
# routing at up to 1.16 (benchmarks/megatron_memory.py). The rest is for the allocator and NCCL.
_MEGATRON_RANGE = 0.95, 1.15
_MEGATRON_EXPERTS_RANGE = 0.95, 1.25
# A chunked loss keeps the 16-bit logits and one chunk in fp32, which is about this share.
_CHUNKED_LOGITS = 0.3
# While activations go to the host and back, those of this many layers are on the device.
_RESIDENT_LAYERS = 2


@dataclass(frozen=True)
class Memory:
    """The modelled bytes on one device at its peak, by role."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    logits_bytes: int
    buffers_bytes: int
    """Gathered weights, communication buckets, workspaces and the allocator's slack."""

    @property
    def peak_bytes(self) -> int:
        return sum(vars(self).values())


class StageFootprint(NamedTuple):
    """The tensors of one stage before fitted factors, in bytes unless named otherwise."""

    weights: Values
    gradients: Values
    optimizer: Values
    gathered: Values
    bucketed_parameters: Values
    """The parameters with a 16-bit copy of their gradient, beside the one the optimizer reads."""
    saved: Values
    """The activations saved for the backward pass, over all micro-batches in flight."""
    working: Values
    """The activations of the one layer that is running."""
    gathered_inputs: Values
    """One tensor between layers that is not split over tp, for each layer in flight."""
    logit_elements: Values
    accumulates: Values
    runs_ahead: Values = False
    """No pipeline holds the host back, so it allocates before collectives let go of buffers."""


def stage_footprint(job: TrainingJob, stage: int, layers: int) -> StageFootprint:
    model = job.model
    parallel = job.parallel
    software = job.software
    is_first = stage == 0
    has_head = stage == parallel.pp - 1 and model.lm_head
    before, after = job.end_parameters()
    dense, routed = job.layer_parameters()
    embedding = is_first * before + (stage == parallel.pp - 1) * after
    held = layers * (dense + routed) + embedding
    shard = job.zero_shard(layers * dense + embedding, layers * routed)
    updates = job.training.passes == "step"
    gathered = 0.0
    weights = (shard if parallel.zero == 3 else held) * software.weight_bytes
    if parallel.zero == 2 and software.weight_bytes > job.itemsize:
        # FSDP shards the wide weights at this stage too, and keeps what it has gathered.
        weights = shard * software.weight_bytes + held * job.itemsize
    if parallel.zero >= 2 and job.replicas > 1:
        # One layer runs while the next arrives, and the last one's gradients are being reduced.
        unit = dense + routed if software.gathers_layers else largest_weight(model, *job.split)
        largest = max(unit, job.embedding_parameters) if is_first or has_head else unit
        gathered = largest * software.reduced_bytes if job.trains else 0
        ends = embedding * software.gathers_layers
        gathered += (2 * unit + ends) * job.itemsize if parallel.zero == 3 else 0
    elif software.weight_bytes > job.itemsize:
        gathered = held * job.itemsize
    copies = software.copies_to_buckets * (parallel.zero == 0 and job.replicas > 1)
    copies += software.narrow_gradients
    total, kept = activation_bytes(job)
    # These are the micro-batches that have run forward on this stage, and not yet backward.
    batches = min((job.warmup_passes(stage) + 1) / parallel.chunks, job.micro_batches)
    in_flight = job.trains * layers * batches
    gathers = parallel.recompute != "full" and parallel.sequence_parallel and parallel.tp > 1
    logits = has_head * job.tokens * model.vocab / parallel.tp
    if job.training.chunked_loss:
        logits *= _CHUNKED_LOGITS
    # Each further prediction keeps its probabilities in fp32, and shares the temporaries.
    probabilities = job.trains * (model.predictions - 1) * logits * 4
    logits *= 2 / 3 if software.saves_memory else 1
    if "activations" in job.training.offload:
        in_flight = min(in_flight, _RESIDENT_LAYERS)
    updates = updates and "optimizer" not in job.training.offload
    if parallel.schedule == "gpipe":
        logits *= batches
    return StageFootprint(
        weights=weights,
        gradients=job.trains * (shard if job.shards_gradients else held) * software.gradient_bytes,
        optimizer=updates * (shard if parallel.zero else held) * software.optimizer_bytes,
        gathered=gathered,
        bucketed_parameters=job.trains * held * copies,
        saved=in_flight * kept + probabilities,
        working=total,
        gathered_inputs=(gathers and software.holds_gathered) * in_flight * job.hidden_bytes,
        logit_elements=logits,
        accumulates=job.micro_batches > 1,
        runs_ahead=parallel.pp == 1,
    )


def bytes_by_role(footprint: StageFootprint, constants: Constants, software: str) -> list[Values]:
    """Apply the fitted factors, and return the fields of `Memory` as numbers or whole columns."""
    c = partial(constants.for_software, software)
    f = footprint
    inputs = f.gathered_inputs * (c("bytes.whole") + f.runs_ahead * c("bytes.ahead"))
    working = f.working * c("bytes.working")
    logits = f.logit_elements * (c("bytes.logit") + f.accumulates * c("bytes.stale_logit"))
    if SOFTWARE_PROFILES[software].is_current:
        # Their allocators give the logits' memory to the layers that run after the loss.
        working = np.maximum(working - logits, 0)
    activations = f.saved * c("bytes.saved") + inputs + working
    if SOFTWARE_PROFILES[software].keeps_gradients:
        buffers = f.gathered + f.bucketed_parameters * c("bytes.bucket") + c("bytes.fixed")
        buffers = buffers + f.optimizer * c("bytes.optimizer_slack")
        return [f.weights, f.gradients, f.optimizer, activations, logits, buffers]
    # The peak is at the start of the backward pass, or in the update, which copies one moment.
    backward = [f.gradients * f.accumulates, activations, logits, f.gathered]
    update = [f.gradients, 0, 0, f.optimizer / 2]
    is_backward = sum(backward) > sum(update)
    gradients, *rest = (np.where(is_backward, *pair) for pair in zip(backward, update, strict=True))
    return [f.weights, gradients, f.optimizer, *rest]


def allocator_reserve(peak: Moment, constants: Constants) -> Values:
    """Return what a GPU's caching allocator holds beyond the tensors at a fine-tuning's peak.

    Tensors that come and go leave holes that the next, of another size, cannot use.
    """
    state = (peak.weights + peak.gradients + peak.optimizer) * constants["reserve.state"]
    passing = peak.activations * constants["reserve.activations"]
    passing += peak.logits * constants["reserve.logits"]
    return state + passing + constants["reserve.bytes"]


def fine_tuning_memory(job: TrainingJob, on_cpu: bool = False) -> tuple[Memory, int]:
    """Return the peak by role, and the bytes of its tensors alone."""
    moments = fine_tuning_moments(job, on_cpu)
    tensors = max(map(sum, moments))
    if not on_cpu:
        reserves = (allocator_reserve(moment, fitted_constants()) for moment in moments)
        moments = [
            m._replace(buffers=m.buffers + r) for m, r in zip(moments, reserves, strict=True)
        ]
    return Memory(*map(round, max(moments, key=sum))), round(tensors)


@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """A modelled step. Its five parts, from compute to optimizer, are the busiest stage's."""

    parallelism: Parallelism
    step_ns: int
    low_ns: int
    high_ns: int
    compute_ns: int
    exposed_comm_ns: int
    bubble_ns: int
    host_ns: int
    optimizer_ns: int
    tokens_per_s: float
    flop_utilisation: float
    """The share of the dense peak; under fp8, of the bf16 peak."""
    cost_per_billion_tokens: float | None
    """None if the hardware has no price."""
    memory: Memory
    """The memory of the fullest device."""
    first_stage: Memory
    last_stage: Memory
    peak_bytes: int
    low_bytes: int
    high_bytes: int
    fits: bool | None
    """None if the device's memory is not known."""
    accumulation: int
    """The micro-batches of one replica in a step."""
    allocated_bytes: int | None
    """In fine-tuning, the peak of the tensors without the allocator's reserve."""


def estimate_step(
    on: HardwareLike, model: ModelSpec, training: Training, parallelism: Parallelism | None = None
) -> StepEstimate:
    """Estimate the time and memory of one step, by default on one device."""
    hardware = Hardware.of(on)
    job = checked_job(model, training, parallelism)
    if hardware.count and job.parallel.devices > hardware.count:
        raise SteplensError(
            f"dp × tp × pp × cp is {job.parallel.devices}, more than {hardware}; lower one of them"
        )
    return estimate_jobs([job], hardware)[0]


def estimate_jobs(jobs: Sequence[TrainingJob], hardware: Hardware) -> list[StepEstimate]:
    """Estimate many jobs at once, which must have the same software."""
    constants = fitted_constants()
    costs = StepCostModel(constants, hardware)
    software = jobs[0].training.profile
    timing = step_time(stack_columns([step_work(job, costs) for job in jobs]), constants, software)
    times = np.rint(np.transpose(timing) * US).tolist()
    return [
        _estimate(job, hardware, list(map(int, parts)), *memory)
        for job, parts, memory in zip(jobs, times, _memories(jobs, hardware), strict=True)
    ]


def _memories(
    jobs: Sequence[TrainingJob], hardware: Hardware
) -> list[tuple[list[Memory], int | None]]:
    """Return for each job its `fullest_stages`, and the bytes of its tensors if known."""
    if jobs[0].software.fine_tuning:
        peaks = (fine_tuning_memory(job, hardware.device.family == CPU) for job in jobs)
        return [([memory], tensors) for memory, tensors in peaks]
    stages = [[stage_footprint(job, *stage) for stage in job.fullest_stages()] for job in jobs]
    footprints = stack_columns([footprint for own in stages for footprint in own])
    roles = bytes_by_role(footprints, fitted_constants(), jobs[0].training.profile)
    memories = (Memory(*map(int, row)) for row in np.transpose(roles).tolist())
    return [([next(memories) for _ in own], None) for own in stages]


def _memory_range(job: TrainingJob) -> tuple[float, float]:
    if job.training.profile == "megatron-core":
        return _MEGATRON_EXPERTS_RANGE if job.model.experts else _MEGATRON_RANGE
    return fitted_constants().ranges["memory/fine-tuning" if job.software.fine_tuning else "memory"]


def step_range_name(job: TrainingJob, hardware: Hardware) -> str:
    """Name the error range. Nanotron's published times are erratic, so it has one of its own."""
    if job.training.software == "nanotron":
        return "step/nanotron"
    if job.software.is_current:
        return "step/current-experts" if job.model.experts else "step/current"
    if job.software.fine_tuning:
        return "step/fine-tuning"
    return "step/nodes" if job.parallel.devices > hardware.per_node else "step"


def software_tag(training: Training) -> str:
    """Name the software for ranges. Runs without flash attention say little of one with it."""
    return f"{training.software}/{training.attention}"


def stack_columns(records: Sequence[_Record]) -> _Record:
    """Turn named tuples of numbers into one named tuple of columns."""
    columns = zip(*records, strict=True)
    fields = (stack_columns(c) if isinstance(c[0], tuple) else np.array(c, float) for c in columns)
    return type(records[0])(*fields)


def _estimate(
    job: TrainingJob,
    hardware: Hardware,
    parts: list[int],
    stages: list[Memory],
    allocated: int | None,
) -> StepEstimate:
    constants = fitted_constants()
    training = job.training
    compute, communication, bubble, host, optimizer = parts
    step = sum(parts)
    memory = max(stages, key=lambda stage: stage.peak_bytes)
    peak = memory.peak_bytes
    usable = usable_bytes(hardware.device)
    tokens = training.global_batch * training.seq_len
    flops = tokens * job.model.flops_per_token(training.seq_len)
    # Frozen weights get no gradients, so two of the three passes remain.
    flops *= 1 / 3 if not job.trains else 2 / 3 if job.adapters else 1
    tflops = hardware.device.required_tflops(job.base_precision)
    range_name = step_range_name(job, hardware)
    low, high = constants.error_range(hardware.device, range_name, software_tag(training))
    high *= _EXPERTS_MARGIN if job.model.experts and not job.software.is_current else 1
    low_memory, high_memory = _memory_range(job)
    price = hardware.price_per_hour
    return StepEstimate(
        parallelism=job.parallel,
        step_ns=step,
        low_ns=round(step * low),
        high_ns=round(step * high),
        compute_ns=compute,
        exposed_comm_ns=communication,
        bubble_ns=bubble,
        host_ns=host,
        optimizer_ns=optimizer,
        tokens_per_s=tokens * SECOND / step,
        flop_utilisation=flops / (job.parallel.devices * tflops * 1e3 * step),
        cost_per_billion_tokens=price and price * job.parallel.devices * step / HOUR * 1e9 / tokens,
        memory=memory,
        first_stage=stages[0],
        last_stage=stages[-1],
        peak_bytes=peak,
        low_bytes=round(peak * low_memory),
        high_bytes=round(peak * high_memory),
        fits=None if usable is None else peak <= usable,
        accumulation=job.micro_batches,
        allocated_bytes=allocated,
    )
