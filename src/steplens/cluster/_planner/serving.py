"""How many requests a cluster can serve at once and how fast, for each way to split the model.

There is no queue: a request that ends is replaced at once, and all have the same lengths.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from steplens.cluster._planner.deployment import Deployment, Serving, arithmetic_precision
from steplens.cluster._planner.search import divisors, note_omitted_parts
from steplens.cluster._planner.tables import DEFAULT_TOP, PlanTable, serving_table
from steplens.core.errors import SteplensError, check_counts, check_type
from steplens.core.notes import Note, Notes
from steplens.core.units import US, format_bytes
from steplens.costs.constants import fitted_constants
from steplens.costs.serving import ENGINES, serving_time
from steplens.costs.steps import StepCostModel
from steplens.devices.hardware import Hardware, HardwareLike, usable_bytes
from steplens.models.spec import ModelSpec
from steplens.views.blocks import Block, Display
from steplens.views.cluster import serving_plan_blocks
from steplens.views.notebook import NotebookView

# Engines leave this share of the free memory out of the cache, for what they cannot foresee.
_HEADROOM = 0.1
_MAX_GROWTH = 64


@dataclass(frozen=True, kw_only=True)
class ServingEstimate:
    """A modelled deployment. Rates and requests are of all replicas, and bytes of one device."""

    dp: int
    """The number of replicas, each on the larger of `tp` and `ep` devices."""
    tp: int
    ep: int
    concurrency: int
    """The requests that are served at once. More than `max_concurrency` would wait."""
    max_concurrency: int | None
    """The most requests whose cache fits at their full length. None if memory is not known."""
    tokens_per_s: float
    """Output tokens, with the time of prefill included."""
    low_tokens_per_s: float
    high_tokens_per_s: float
    first_token_ns: int
    """The prefill of one request that does not wait."""
    token_ns: int
    """The mean time for each output token of one request, while the others prefill too."""
    cost_per_million_tokens: float | None
    weights_bytes: int
    cache_bytes: int
    """That of the requests that were asked for, even if they do not fit."""
    buffers_bytes: int
    peak_bytes: int
    fits: bool | None


@dataclass(frozen=True)
class ServingPlan(NotebookView):
    """Every split that was tried: those that fit by their rate, then the rest by memory."""

    rows: tuple[ServingEstimate, ...]
    usable_bytes: int | None
    notes: tuple[Note, ...]
    _table: Callable[[], PlanTable] = field(repr=False, compare=False)

    @property
    def best(self) -> ServingEstimate | None:
        """The fastest split that fits. If none does, this is None and a note says what would."""
        return self.rows[0] if self.rows[0].fits is not False else None

    def _blocks(self) -> list[Block]:
        return list(serving_plan_blocks(*self._table(), Display(DEFAULT_TOP)))


def fitting_batch(deployment: Deployment, usable: int | None) -> int | None:
    """Return the most requests whose cache one scheduler can hold."""
    if usable is None:
        return None
    free = usable - deployment.weights_bytes - deployment.buffers_bytes
    return max(int(free * (1 - _HEADROOM) / max(deployment.request_bytes, 1)), 0)


def running_batch(deployment: Deployment, hardware: Hardware) -> tuple[int, int]:
    """Return the requests that the fullest scheduler is given, and those that it runs at once."""
    serving = deployment.serving
    room = fitting_batch(deployment, usable_bytes(hardware.device))
    if serving.concurrency:
        wanted = -(-serving.concurrency // _schedulers(deployment, hardware))
    elif room is None:
        raise SteplensError(
            f"the memory of {hardware.device.name} is not known; give memory_gib, or a concurrency"
        )
    else:
        wanted = max(min(room, ENGINES[serving.engine].max_batch), 1)
    return wanted, wanted if room is None else max(min(wanted, room), 1)


def _schedulers(deployment: Deployment, hardware: Hardware) -> int:
    return (hardware.count or deployment.devices) // deployment.devices * deployment.schedulers


def _estimate(deployment: Deployment, costs: StepCostModel) -> ServingEstimate:
    hardware = costs.hardware
    serving = deployment.serving
    schedulers = _schedulers(deployment, hardware)
    room = fitting_batch(deployment, usable_bytes(hardware.device))
    wanted, batch = running_batch(deployment, hardware)
    concurrency = min(batch * schedulers, serving.concurrency or batch * schedulers)
    full, alone = (
        serving_time(deployment.work(requests, costs), costs.constants, serving.engine)
        for requests in (batch, 1)
    )
    rate = float(concurrency * serving.output_len / full.total * 1e6)
    low, high = costs.constants.ranges["serving"]
    price = hardware.price_per_hour
    devices = hardware.count or deployment.devices
    sizes = deployment.weights_bytes, wanted * deployment.request_bytes, deployment.buffers_bytes
    weights, cache, buffers = map(round, sizes)
    return ServingEstimate(
        dp=schedulers // deployment.schedulers,
        tp=deployment.tp,
        ep=deployment.ep,
        concurrency=concurrency,
        max_concurrency=room and room * schedulers,
        tokens_per_s=rate,
        low_tokens_per_s=rate * low,
        high_tokens_per_s=rate * high,
        first_token_ns=round(float(alone.prefill) * US),
        token_ns=round(float(full.total) / serving.output_len * US),
        cost_per_million_tokens=price and price * devices / 3600 / rate * 1e6,
        weights_bytes=weights,
        cache_bytes=cache,
        buffers_bytes=buffers,
        peak_bytes=weights + cache + buffers,
        fits=None if room is None else wanted <= room,
    )


def _deployments(
    hardware: Hardware, model: ModelSpec, serving: Serving, tp: int | None, ep: int | None
) -> list[Deployment]:
    """List the splits. Experts are cut as other layers are, or dealt out over a whole replica."""
    count = hardware.count or 1
    reach = count if hardware.network_gb_s else hardware.per_node
    tried = [
        Deployment(model, serving, own_tp, own_ep)
        for own_tp in ([tp] if tp else divisors(count, hardware.per_node))
        for own_ep in ([ep] if ep else divisors(count, reach if model.experts else 1))
        if ep or own_ep == 1 or own_ep >= own_tp
    ]
    valid = [each for each in tried if not (count % each.devices or each.invalid_reason())]
    if not valid:
        first = tried[0]
        reason = first.invalid_reason() or f"a replica on {first.devices} does not divide {count}"
        raise SteplensError(f"no split uses {hardware}: {reason}; change the pins or the cluster")
    return valid


def plan_serving(
    on: HardwareLike,
    model: ModelSpec,
    serving: Serving,
    *,
    tp: int | None = None,
    ep: int | None = None,
) -> ServingPlan:
    """Rank the tensor and expert splits of a cluster by their output tokens a second."""
    check_type("model", model, ModelSpec, "pass ModelSpec.from_config(PATH)")
    check_type("serving", serving, Serving, "pass Serving(input_len=, output_len=)")
    check_counts(tp=1 if tp is None else tp, ep=1 if ep is None else ep)
    hardware = Hardware.of(on)
    hardware = replace(hardware, count=hardware.count or max(tp or 1, ep or 1))
    costs = StepCostModel(fitted_constants(), hardware)
    rows = [_estimate(each, costs) for each in _deployments(hardware, model, serving, tp, ep)]
    rows.sort(key=lambda row: (row.peak_bytes * (row.fits is False), -row.tokens_per_s))
    notes = _notes(hardware, model, serving)
    if rows[0].fits is False:
        notes.warn("nothing_fits", _advice(hardware, model, serving, rows))
    table = partial(serving_table, hardware, model, serving, rows)
    return ServingPlan(tuple(rows), usable_bytes(hardware.device), notes.formatted(), table)


def _advice(
    hardware: Hardware, model: ModelSpec, serving: Serving, rows: list[ServingEstimate]
) -> str:
    def fits(on: Hardware, serving: Serving) -> bool:
        splits = _deployments(on, model, serving, None, None)
        return any(
            running_batch(each, on)[0] <= (fitting_batch(each, usable) or 0) for each in splits
        )

    usable = usable_bytes(hardware.device) or 0
    leanest = rows[0]
    needed = leanest.peak_bytes + round(leanest.cache_bytes * _HEADROOM / (1 - _HEADROOM))
    message = f"nothing fits: the leanest split needs {format_bytes(needed)}, "
    message += f"{format_bytes(needed - usable)} over"
    options = []
    if most := max(row.max_concurrency or 0 for row in rows):
        options.append(f"{most:,} requests at once")
    narrower = ("fp8", "int4") if serving.precision in ("bf16", "fp16") else ("int4",)
    for precision in narrower:
        if fits(hardware, replace(serving, precision=precision)):  # type: ignore[arg-type]
            options.append(f"--precision {precision}")
            break
    for power in range(_MAX_GROWTH.bit_length()):
        if fits(larger := replace(hardware, count=(hardware.count or 1) * 2**power), serving):
            options.append(str(larger) if power else "a split without the pins")
            break
    if not options:
        return f"{message}; use shorter requests, or devices with that much memory"
    return f"{message}; {' or '.join(options)} would fit"


def _notes(hardware: Hardware, model: ModelSpec, serving: Serving) -> Notes:
    notes = Notes()
    notes.info(
        "estimate",
        f"rates are modelled for {serving.engine} with a full batch of equal requests, without "
        "prefix caching or speculative decoding",
    )
    length = serving.input_len + serving.output_len
    if model.max_seq_len and length > model.max_seq_len:
        limit = f"the config allows {model.max_seq_len:,}"
        notes.warn("too_long", f"a request has {length:,} tokens, and {limit}")
    used = arithmetic_precision(hardware.device, serving.precision)
    if serving.precision in ("fp8", "nvfp4", "mxfp4") and used in ("bf16", "fp16"):
        lacks = f"{hardware.device.name} cannot multiply in {serving.precision}"
        notes.warn("other_precision", f"{lacks}, so the weights are expanded to {used} as read")
    note_omitted_parts(model, notes)
    return notes
