"""Searches the ways to spread a transformer's step over a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import product
from math import inf, isqrt, prod
from typing import Any, get_args

from steplens.cluster._planner.job import Parallelism, Training, TrainingJob
from steplens.cluster._planner.step import StepEstimate, estimate_jobs, stage_footprint
from steplens.cluster._planner.tables import DEFAULT_TOP, PlanTable, training_table
from steplens.core.errors import SteplensError, check_choice
from steplens.core.notes import Note, Notes, format_list
from steplens.core.training import Recompute
from steplens.core.units import format_bytes
from steplens.costs.software import SOFTWARE_PROFILES
from steplens.devices.hardware import Hardware, HardwareLike, usable_bytes
from steplens.models.spec import ModelSpec
from steplens.views.blocks import Block, Display
from steplens.views.cluster import plan_blocks
from steplens.views.notebook import NotebookView

_MAX_MICRO_BATCH = 16
# With fewer tokens on a rank, context parallelism only adds communication.
_MIN_CONTEXT_TOKENS = 2048
# Wider tensor parallelism leaves matmuls too small, however many devices a fast link joins.
_MAX_TP = 16
# More experts than this are each too small to cut, so they only fold over tensor-parallel ranks.
_MAX_CUT_EXPERTS = 16
_CHUNKS = range(2, 9)
# The embedding and the output may stand in for layers, as in Llama 3 405B and DeepSeek-V3.
_SPARE_SLOTS = 3
_MAX_GROWTH = 64

Pins = Mapping[str, Any]


@dataclass(frozen=True)
class Plan(NotebookView):
    """Every layout that was tried, best first.

    Those that fit even at the top of their memory's range come first and those that barely fit
    next, each by step time. The rest follow by memory.
    """

    rows: tuple[StepEstimate, ...]
    usable_bytes: int | None
    """The memory of one device that a step may use."""
    notes: tuple[Note, ...]
    _table: Callable[[], PlanTable] = field(repr=False, compare=False)

    @property
    def best(self) -> StepEstimate | None:
        """The first layout. If none fits, this is None and a note says what would."""
        return self.rows[0] if self.rows[0].fits is not False else None

    def _blocks(self) -> list[Block]:
        return list(plan_blocks(*self._table(), Display(DEFAULT_TOP)))

    def __repr__(self) -> str:
        return f"Plan({len(self.rows):,} layouts, best={self.best and self.best.parallelism})"


def plan(on: HardwareLike, model: ModelSpec, training: Training, **pins: Any) -> Plan:
    """Rank the layouts that use all the devices, by their estimated step time.

    A keyword pins that field of `Parallelism`, as in `tp=8`. The other fields are searched.
    """
    for name in pins:
        check_choice("a pin", name, [each.name for each in fields(Parallelism)])
    pins = {name: value for name, value in pins.items() if value is not None}
    TrainingJob(model, training, Parallelism(**pins))  # This checks the arguments.
    hardware = Hardware.of(on)
    hardware = replace(hardware, count=hardware.count or 1)
    rows = _rank_layouts(hardware, model, training, pins)
    notes = _notes(hardware, model, training)
    if rows[0].fits is False:
        notes.warn("nothing_fits", _advice(hardware, model, training, pins, rows[0].peak_bytes))
    table = partial(training_table, hardware, model, training, rows)
    return Plan(tuple(rows), usable_bytes(hardware.device), notes.formatted(), table)


def _rank_layouts(
    hardware: Hardware, model: ModelSpec, training: Training, pins: Pins
) -> list[StepEstimate]:
    candidates = list(_candidates(hardware, model, training, pins))
    if not (jobs := [job for job in candidates if not job.invalid_reason()]):
        reason = candidates[0].invalid_reason() if candidates else _no_layout_reason(hardware, pins)
        raise SteplensError(
            f"no layout uses {hardware}: {reason}; change the batch, the pins or the cluster"
        )
    usable = usable_bytes(hardware.device) or inf

    def order(row: StepEstimate) -> tuple[int, bool, int, int]:
        too_large = row.peak_bytes if row.fits is False else 0
        return too_large, row.high_bytes > usable, row.step_ns, row.peak_bytes

    return sorted(estimate_jobs(jobs, hardware), key=order)


def _no_layout_reason(hardware: Hardware, pins: Pins) -> str:
    count = hardware.count or 1
    pinned = {axis: pins[axis] for axis in ("dp", "tp", "pp", "cp") if axis in pins}
    if count % prod(pinned.values()):
        sizes = " × ".join(f"{axis} {size}" for axis, size in pinned.items())
        return f"{sizes} does not divide {count}"
    return f"no dp × tp × pp × cp that suits the model and the pins makes {count}"


def divisors(number: int, limit: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if not number % n]
    return sorted({divisor for n in small for divisor in (n, number // n) if divisor <= limit})


def _choices(pins: Pins, name: str, defaults: Sequence[Any]) -> Sequence[Any]:
    return [pins[name]] if name in pins else defaults


def _placements(
    hardware: Hardware, model: ModelSpec, training: Training, pins: Pins
) -> Iterator[dict[str, Any]]:
    """Yield the ways to place the weights and their state, as fields of `Parallelism`."""
    choices = partial(_choices, pins)
    count = hardware.count or 1
    max_cp = max(training.seq_len // _MIN_CONTEXT_TOKENS, 1) if training.attention == "flash" else 1
    software = SOFTWARE_PROFILES[training.profile]
    if software.fine_tuning:
        choices = partial(_choices, dict.fromkeys(("tp", "pp", "cp", "ep"), 1) | dict(pins))
    for tp, pp, cp in product(
        choices("tp", divisors(model.heads, min(hardware.per_node, _MAX_TP))),
        choices("pp", divisors(count, len(model.layers))),
        choices("cp", divisors(count, max_cp)),
    ):
        dp, spare = divmod(count, tp * pp * cp)
        if spare or pins.get("dp", dp) != dp:
            continue
        axes: dict[str, Any] = {"dp": dp, "tp": tp, "pp": pp, "cp": cp}
        axes["async_tp"] = software.overlaps_tp and tp > 1 and not model.experts
        cuts: list[int | None] = [None]
        if model.experts and tp > 1 and software.is_current and pins.get("sequence_parallel", True):
            cuts = [1, None] if model.experts <= _MAX_CUT_EXPERTS else [1]
        groups: list[int | None] = [None]
        within = hardware.per_node // tp
        if not (model.experts or software.fine_tuning) and cp < within < dp * cp:
            groups += [] if dp * cp % within or within % cp else [within]
        for expert_tp in choices("expert_tp", cuts):
            for ep, zero, group in product(
                choices("ep", divisors(model.experts or 1, dp * cp * tp // (expert_tp or tp))),
                choices("zero", software.zero_stages if dp * cp > 1 else (0,)),
                choices("shard_group", groups),
            ):
                if not group or zero >= 2 or "shard_group" in pins:
                    yield axes | {
                        "ep": ep,
                        "expert_tp": expert_tp,
                        "zero": zero,
                        "shard_group": group,
                    }


def _candidates(
    hardware: Hardware, model: ModelSpec, training: Training, pins: Pins
) -> Iterator[TrainingJob]:
    software = SOFTWARE_PROFILES[training.profile]
    # Flash attention keeps no scores, so recomputing attention alone would save nothing.
    selective_saves = training.attention != "flash" or software.recomputes_matmuls
    recomputes = [mode for mode in get_args(Recompute) if selective_saves or mode != "selective"]
    if pins.get("recomputed"):
        recomputes = ["selective"]
    # Where each micro-batch reduces its own gradients, a smaller bubble saves little.
    interleaves_shards = pins.keys() & {"zero", "schedule", "chunks"} or software.defers_in_pipeline
    usable = usable_bytes(hardware.device) or inf
    for placement in _placements(hardware, model, training, pins):
        sequences = max(training.global_batch // placement["dp"], 1)
        variants = [
            {"micro_batch": size, "recompute": recompute, "schedule": schedule, "chunks": chunks}
            for size in _choices(pins, "micro_batch", divisors(sequences, _MAX_MICRO_BATCH))
            for recompute in reversed(_choices(pins, "recompute", recomputes))
            for schedule, chunks in _schedules(len(model.layers), placement["pp"], pins)
            if chunks == 1 or placement["zero"] < 2 or interleaves_shards
        ]
        for index, variant in enumerate(variants):
            job = TrainingJob(model, training, Parallelism(**{**placement, **variant, **pins}))
            yield job
            # The first is the leanest. If its state alone is too large, no other can fit.
            if not index and not job.invalid_reason() and _state_bytes(job) > usable:
                break


def _state_bytes(job: TrainingJob) -> float:
    """Count the weights, gradients and optimizer state that the first stage always holds."""
    if job.software.fine_tuning:
        return 0
    footprint = stage_footprint(job, *job.fullest_stages()[0])
    return float(
        footprint.weights + footprint.optimizer + footprint.gradients * job.software.keeps_gradients
    )


def _schedules(layers: int, pp: int, pins: Pins) -> list[tuple[Any, int]]:
    """GPipe takes as long as 1F1B and more memory, so it is tried only when pinned."""
    if "chunks" in pins:
        default = "interleaved" if pins["chunks"] > 1 else "1f1b"
        return [(pins.get("schedule", default), pins["chunks"])]
    fitting = (chunks for chunks in _CHUNKS if 1 < pp <= (layers + 2) // chunks)
    interleaved = [("interleaved", n) for n in fitting if -layers % (pp * n) <= _SPARE_SLOTS]
    if pins.get("schedule") == "interleaved":
        return interleaved or [("interleaved", _CHUNKS[0])]
    return [(pins["schedule"], 1)] if "schedule" in pins else [("1f1b", 1), *interleaved]


def _advice(hardware: Hardware, model: ModelSpec, training: Training, pins: Pins, peak: int) -> str:
    """Say what would fit, given the `peak` bytes of the leanest layout that does not."""

    def fits(on: Hardware, pins: Pins, training: Training = training) -> bool:
        try:
            return bool(_rank_layouts(on, model, training, pins)[0].fits)
        except SteplensError:
            return False

    usable = usable_bytes(hardware.device) or 0
    message = f"nothing fits: the leanest layout needs {format_bytes(peak)}, "
    message += f"{format_bytes(peak - usable)} over"
    if pins and fits(hardware, {}):
        return f"{message}; without pinning {', '.join(pins)} it would fit"
    if SOFTWARE_PROFILES[training.software].fine_tuning:
        savings: dict[str, Any] = {}
        for flag, change in _fine_tuning_savings(training):
            savings[flag] = change
            changes = {name: value for own in savings.values() for name, value in own.items()}
            if fits(hardware, pins, replace(training, **changes)):
                return f"{message}; with {' '.join(savings)} it would fit"
    unpinned = {k: v for k, v in pins.items() if k != "dp"}
    for growth in (2**power for power in range(1, _MAX_GROWTH.bit_length())):
        # Memory falls at best in proportion.
        larger = replace(hardware, count=(hardware.count or 1) * growth)
        if peak <= 2 * growth * usable and fits(larger, unpinned):
            return f"{message}; {larger} would fit"
    return f"{message}; use shorter sequences, or devices with that much memory"


def _fine_tuning_savings(training: Training) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the ways to save memory that are not yet used, those that cost least first."""
    if not training.chunked_loss:
        yield "--chunked-loss", {"chunked_loss": True}
    if training.method == "full" and training.optimizer != "adamw-8bit":
        yield "--optimizer adamw-8bit", {"optimizer": "adamw-8bit"}
    if training.method == "lora":
        yield "--method qlora", {"method": "qlora"}


def _notes(hardware: Hardware, model: ModelSpec, training: Training) -> Notes:
    notes = Notes()
    notes.info(
        "estimate",
        f"times and memory are modelled for the {training.software} profile, not measured; "
        "layouts within a few percent of each other are a tie",
    )
    if (hardware.count or 1) > hardware.per_node and hardware.network_gb_s:
        notes.info(
            "network",
            f"nodes are taken to have {hardware.per_node} devices, each with "
            f"{hardware.network_gb_s:g} GB/s to a network without contention",
        )
    if usable_bytes(hardware.device) is None:
        notes.warn("unknown_memory", "whether a layout fits is not known; give memory_gib")
    note_omitted_parts(model, notes)
    if model.mtp_layers:
        notes.info(
            "mtp_omitted", "the layers for multi-token prediction are taken not to be trained"
        )
    if model.experts:
        notes.warn(
            "experts_unchecked",
            "routing is taken to be even, as it is forced to be in most published runs; real "
            "routing is slower, and needs more memory",
        )
    return notes


def note_omitted_parts(model: ModelSpec, notes: Notes) -> None:
    if model.omitted:
        parts = format_list(f"`{field}`" for field in model.omitted)
        notes.warn("parts_omitted", f"only the language model is counted, not that of {parts}")
