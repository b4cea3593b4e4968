"""Searches the ways to spread a transformer's step over a cluster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from math import isqrt, prod
from typing import Any, get_args

from steplens.cluster._transformers.job import Job, Parallelism, Training
from steplens.cluster._transformers.layer import Prices
from steplens.cluster._transformers.software import SOFTWARE
from steplens.cluster._transformers.step import StepEstimate, estimate_jobs
from steplens.core.checks import check_choice
from steplens.core.errors import SteplensError
from steplens.core.notes import Note, Notes
from steplens.core.training import Recompute
from steplens.core.units import format_bytes
from steplens.costs.constants import fitted
from steplens.devices.catalogue import usable_bytes
from steplens.devices.hardware import Hardware, On
from steplens.models.transformer import Transformer

_LARGEST_MICRO_BATCH = 16
# With fewer tokens on a rank, context parallelism only adds communication.
_SHORTEST_CONTEXT = 2048
_CHUNKS = range(2, 9)
# The embedding and the output may stand in for layers, as in Llama 3 405B and DeepSeek-V3.
_SPARE_SLOTS = 3
_MAX_GROWTH = 64

Pins = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """Every layout that was tried: those that fit by step time, then the rest by memory."""

    rows: tuple[StepEstimate, ...]
    usable_bytes: int | None
    """Of each device's memory."""
    notes: tuple[Note, ...]

    @property
    def best(self) -> StepEstimate | None:
        """None if nothing fits; a note then says what would."""
        return self.rows[0] if self.rows[0].fits is not False else None

    def __repr__(self) -> str:
        return f"Plan({len(self.rows):,} layouts, best={self.best and self.best.parallelism})"


def plan(on: On, model: Transformer, training: Training, **pins: Any) -> Plan:
    """Uses all the devices. A keyword pins that field of `Parallelism`, as in `tp=8`."""
    for name in pins:
        check_choice("a pin", name, [field.name for field in fields(Parallelism)])
    pins = {name: value for name, value in pins.items() if value is not None}
    Job(model, training, Parallelism(**pins))
    hardware = Hardware.of(on)
    hardware = replace(hardware, count=hardware.count or 1)
    rows = _ranked(hardware, model, training, pins)
    notes = _notes(hardware, model, training)
    if rows[0].fits is False:
        notes.warn("nothing_fits", _remedy(hardware, model, training, pins, rows[0]))
    return Plan(tuple(rows), usable_bytes(hardware.device), notes.worded())


def _ranked(
    hardware: Hardware, model: Transformer, training: Training, pins: Pins
) -> list[StepEstimate]:
    tried = [Job(model, training, split) for split in _splits(hardware, model, training, pins)]
    if not (jobs := [job for job in tried if not job.objection()]):
        reason = tried[0].objection() if tried else _why_no_split(hardware.count or 1, pins)
        raise SteplensError(
            f"no layout uses {hardware}: {reason}; change the batch, the pins or the cluster"
        )
    return sorted(
        estimate_jobs(jobs, Prices(fitted(), hardware)),
        key=lambda row: (row.peak_bytes * (row.fits is False), row.step_ns, row.peak_bytes),
    )


def _why_no_split(count: int, pins: Pins) -> str:
    pinned = {axis: pins[axis] for axis in ("dp", "tp", "pp", "cp") if axis in pins}
    if count % prod(pinned.values()):
        sizes = " × ".join(f"{axis} {size}" for axis, size in pinned.items())
        return f"{sizes} does not divide {count}"
    return f"no dp × tp × pp × cp that suits the model and the pins makes {count}"


def _divisors(number: int, most: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if not number % each]
    return sorted({each for n in small for each in (n, number // n) if each <= most})


def _splits(
    hardware: Hardware, model: Transformer, training: Training, pins: Pins
) -> Iterator[Parallelism]:
    def choices(name: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [pins[name]] if name in pins else usual

    count = hardware.count or 1
    longest = max(training.seq_len // _SHORTEST_CONTEXT, 1) if training.attention == "flash" else 1
    # Where each micro-batch reduces its own gradients, a smaller bubble saves little.
    is_pinned = pins.keys() & {"zero", "schedule", "chunks"}
    skips_sharded_chunks = not (is_pinned or SOFTWARE[training.software].defers_in_pipeline)
    for tp, pp, cp in product(
        choices("tp", _divisors(model.heads, hardware.per_node)),
        choices("pp", _divisors(count, model.layers)),
        choices("cp", _divisors(count, longest)),
    ):
        dp, spare = divmod(count, tp * pp * cp)
        if spare or pins.get("dp", dp) != dp:
            continue
        sequences = max(training.global_batch // dp, 1)
        stages = SOFTWARE[training.software].zero_stages if dp * cp > 1 else (0,)
        for ep, zero, micro_batch, recompute, (schedule, chunks) in product(
            choices("ep", _divisors(model.experts or 1, dp * cp)),
            choices("zero", stages),
            choices("micro_batch", _divisors(sequences, _LARGEST_MICRO_BATCH)),
            choices("recompute", _recomputations(training)),
            _schedules(model.layers, pp, pins),
        ):
            if chunks > 1 and zero > 1 and skips_sharded_chunks:
                continue
            yield Parallelism(
                dp=dp,
                tp=tp,
                pp=pp,
                cp=cp,
                ep=ep,
                zero=zero,
                micro_batch=micro_batch,
                recompute=recompute,
                schedule=schedule,
                chunks=chunks,
                sequence_parallel=pins.get("sequence_parallel", True),
                async_tp=pins.get("async_tp", False),
            )


def _recomputations(training: Training) -> Sequence[str]:
    """Flash attention keeps no scores, so recomputing attention alone would save nothing."""
    saves = training.attention != "flash" or SOFTWARE[training.software].recomputes_matmuls
    return [each for each in get_args(Recompute) if saves or each != "selective"]


def _schedules(layers: int, pp: int, pins: Pins) -> list[tuple[Any, int]]:
    """GPipe takes as long as 1F1B and more memory, so it is tried only when pinned."""
    if "chunks" in pins:
        usual = "interleaved" if pins["chunks"] > 1 else "1f1b"
        return [(pins.get("schedule", usual), pins["chunks"])]
    even = [
        n for n in _CHUNKS if 1 < pp <= (layers + 2) // n and -layers % (pp * n) <= _SPARE_SLOTS
    ]
    interleaved = [("interleaved", chunks) for chunks in even]
    if pins.get("schedule") == "interleaved":
        return interleaved or [("interleaved", _CHUNKS[0])]
    return [(pins["schedule"], 1)] if "schedule" in pins else [("1f1b", 1), *interleaved]


def _remedy(
    hardware: Hardware, model: Transformer, training: Training, pins: Pins, least: StepEstimate
) -> str:
    def fits(on: Hardware, pins: Pins) -> bool:
        try:
            return bool(_ranked(on, model, training, pins)[0].fits)
        except SteplensError:
            return False

    room = usable_bytes(hardware.device) or 0
    excess = format_bytes(least.peak_bytes - room)
    told = f"nothing fits: the leanest layout needs {format_bytes(least.peak_bytes)}, {excess} over"
    if pins and fits(hardware, {}):
        return f"{told}; without pinning {', '.join(pins)} it would fit"
    count, unpinned = hardware.count or 1, {k: v for k, v in pins.items() if k != "dp"}
    for growth in (2**power for power in range(1, _MAX_GROWTH.bit_length())):
        # Memory falls at best in proportion.
        larger = replace(hardware, count=count * growth)
        if least.peak_bytes <= 2 * growth * room and fits(larger, unpinned):
            return f"{told}; {larger} would fit"
    return f"{told}; use shorter sequences, or devices with that much memory"


def _notes(hardware: Hardware, model: Transformer, training: Training) -> Notes:
    notes = Notes()
    notes.inform(
        "estimate",
        f"times and memory are modelled for the {training.software} profile, not measured; "
        "layouts within a few percent of each other are a tie",
    )
    if (hardware.count or 1) > hardware.per_node and hardware.network_gb_s:
        notes.inform(
            "network",
            f"nodes are taken to have {hardware.per_node} devices, each with "
            f"{hardware.network_gb_s:g} GB/s to a network without contention",
        )
    if usable_bytes(hardware.device) is None:
        notes.warn("unknown_memory", "whether a layout fits is not known; give memory_gib")
    if model.experts:
        notes.warn(
            "experts_unchecked",
            "routing is taken to be even, and no measured mixture of experts has checked the range",
        )
    return notes
