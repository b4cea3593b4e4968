"""The time and memory of a transformer's step on hardware that is not here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from steplens.cluster._transformers.job import Job, Parallelism, Training, feasible_job
from steplens.cluster._transformers.layer import Prices
from steplens.cluster._transformers.memory import Memory, footprint_of, roles_of
from steplens.cluster._transformers.timing import timing_of, work_of
from steplens.core.errors import SteplensError
from steplens.core.units import HOUR, SECOND, US
from steplens.costs.constants import fitted
from steplens.devices.catalogue import usable_bytes
from steplens.devices.hardware import Hardware, On
from steplens.models.transformer import Transformer

_Record = TypeVar("_Record", bound=tuple[Any, ...])

# No mixture of experts is among the fitted runs, and routing stalls in ways that are not modelled.
_EXPERTS_DOUBT = 1.25


@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """Modelled, not measured. The five parts of the step are those of its busiest stage."""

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
    """Of the dense peak; under fp8, of the bf16 peak."""
    cost_per_billion_tokens: float | None
    """None without a price."""
    memory: Memory
    """Of the fullest device, which is on one of the next two."""
    first_stage: Memory
    last_stage: Memory
    peak_bytes: int
    low_bytes: int
    high_bytes: int
    fits: bool | None
    """None if the device's memory is not known."""


def estimate_step(
    on: On, model: Transformer, training: Training, parallelism: Parallelism | None = None
) -> StepEstimate:
    """One step, by default on one device."""
    hardware, job = Hardware.of(on), feasible_job(model, training, parallelism)
    if hardware.count and job.split.devices > hardware.count:
        raise SteplensError(
            f"dp × tp × pp × cp is {job.split.devices}, more than {hardware}; lower one of them"
        )
    return estimate_jobs([job], Prices(fitted(), hardware))[0]


def estimate_jobs(jobs: Sequence[Job], prices: Prices) -> list[StepEstimate]:
    """For jobs with the same software."""
    constants, software = prices.constants, jobs[0].training.software
    timing = timing_of(stacked([work_of(job, prices) for job in jobs]), constants, software)
    times = np.rint(np.transpose(timing) * US).tolist()
    ends = [[footprint_of(job, *end) for end in job.end_stages()] for job in jobs]
    roles = roles_of(stacked([end for own in ends for end in own]), constants, software)
    memories = (Memory(*map(int, row)) for row in np.transpose(roles).tolist())
    return [
        _estimate(job, prices, list(map(int, parts)), next(memories), next(memories))
        for job, parts in zip(jobs, times, strict=True)
    ]


def range_name(job: Job, hardware: Hardware) -> str:
    """Nanotron's published times are erratic, so it has a range of its own."""
    if job.training.software == "nanotron":
        return "step/nanotron"
    return "step/nodes" if job.split.devices > hardware.per_node else "step"


def stack_of(training: Training) -> str:
    """Runs without flash attention say little of how one with it will go."""
    return f"{training.software}/{training.attention}"


def stacked(records: Sequence[_Record]) -> _Record:
    """Named tuples of numbers as one named tuple of columns."""
    columns = zip(*records, strict=True)
    return type(records[0])(
        *(stacked(own) if isinstance(own[0], tuple) else np.array(own, float) for own in columns)
    )


def _estimate(
    job: Job, prices: Prices, parts: list[int], first: Memory, last: Memory
) -> StepEstimate:
    constants, hardware, training = prices.constants, prices.hardware, job.training
    (compute, communication, bubble, host, optimizer), step = parts, sum(parts)
    memory = max(first, last, key=lambda stage: stage.peak_bytes)
    peak, room = memory.peak_bytes, usable_bytes(hardware.device)
    tokens, devices = training.global_batch * training.seq_len, job.split.devices
    flops = tokens * job.model.flops_per_token(training.seq_len)
    flops /= 3 if training.passes == "forward" else 1
    tflops = hardware.device.required_tflops(job.wide_precision)
    low, high = constants.range_on(hardware.device, range_name(job, hardware), stack_of(training))
    high *= _EXPERTS_DOUBT if job.model.experts else 1
    least, most = constants.ranges["memory"]
    price = hardware.price_per_hour
    return StepEstimate(
        parallelism=job.split,
        step_ns=step,
        low_ns=round(step * low),
        high_ns=round(step * high),
        compute_ns=compute,
        exposed_comm_ns=communication,
        bubble_ns=bubble,
        host_ns=host,
        optimizer_ns=optimizer,
        tokens_per_s=tokens * SECOND / step,
        flop_utilisation=flops / (devices * tflops * 1e3 * step),
        cost_per_billion_tokens=price and price * devices * step / HOUR * 1e9 / tokens,
        memory=memory,
        first_stage=first,
        last_stage=last,
        peak_bytes=peak,
        low_bytes=round(peak * least),
        high_bytes=round(peak * most),
        fits=None if room is None else peak <= room,
    )
