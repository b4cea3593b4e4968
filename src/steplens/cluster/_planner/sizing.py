"""How long a whole training run takes and what it costs, and the fewest devices for a limit."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from steplens.cluster._planner.job import Parallelism, Training, TrainingJob
from steplens.cluster._planner.search import Plan
from steplens.cluster._planner.step import StepEstimate
from steplens.core.errors import SteplensError
from steplens.core.units import HOUR
from steplens.devices.hardware import Hardware, usable_bytes
from steplens.models.spec import ModelSpec

_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MAX_TOKENS = 1e18
_MAX_DEVICES = 2**17
# More devices can gain more than in proportion, by needing less recomputation, but not by this.
_MAX_EXTRA_GAIN = 1.4
# The search ends after this many counts in a row that are no nearer to the limits.
_MAX_SETBACKS = 3
# Below the first count that keeps the limits, counts are tried in steps of this share of it.
_FINE_STEPS = 16


def parse_tokens(text: object) -> int:
    """Read a count such as `15T`, `300B` or `2e9`."""
    match = re.fullmatch(
        r"([\d.]+(?:e\+?\d{1,2})?) ?([kmbgt]?)", re.sub("[,_]", "", str(text).lower())
    )
    try:
        count = float(match[1]) * _MULTIPLES[match[2]] if match else 0
    except ValueError:
        count = 0
    if not 1 <= count <= _MAX_TOKENS:
        raise SteplensError(f"--tokens is {text!r:.40}; give a count such as 300B, 15T or 2e9")
    return round(count)


@dataclass(frozen=True)
class Goal:
    """The tokens to train on, and the limits that the run must keep."""

    tokens: int
    days: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--within", self.days), ("--budget", self.budget)):
            if limit is not None and not 0 < limit < math.inf:
                raise SteplensError(f"{flag} is {limit}; give a positive number")

    def totals(
        self, step: StepEstimate, training: Training, hardware: Hardware
    ) -> dict[str, float | None]:
        """Return the days and the cost of the whole run, each with its range."""
        steps = -(-self.tokens // (training.global_batch * training.seq_len))
        price = hardware.price_per_hour
        totals: dict[str, float | None] = {}
        for end, time in (("", step.step_ns), ("low_", step.low_ns), ("high_", step.high_ns)):
            hours = steps * time / HOUR
            totals[f"{end}days"] = hours / 24
            totals[f"{end}cost"] = price and price * hours * step.parallelism.devices
        return totals


def _counts(hardware: Hardware) -> Iterator[int]:
    """Yield powers of two, and halfway between them what fills whole nodes."""
    limit = hardware.count or _MAX_DEVICES
    if not hardware.link_gb_s:
        limit = 1
    elif not hardware.network_gb_s:
        limit = min(limit, hardware.per_node)
    powers = [2**power for power in range(limit.bit_length())]
    between = (3 * count for count in powers if not 3 * count % min(hardware.per_node, 8))
    yield from sorted(count for count in {*powers, *between, limit} if count <= limit)


def fewest_devices(
    hardware: Hardware,
    model: ModelSpec,
    goal: Goal,
    training_on: Callable[[Hardware], Training],
    plan_on: Callable[[Hardware, Training], Plan],
) -> tuple[Hardware, bool]:
    """Find the smallest cluster that keeps the limits, or else the nearest, and say which it is.

    `hardware.count`, if it is set, is the most that may be used.
    """
    if goal.budget and not hardware.price_per_hour:
        raise SteplensError("--budget needs the price of a device; pass --price-per-hour")
    counts = list(_counts(hardware))
    least = _least_devices(hardware, model, goal, training_on(replace(hardware, count=counts[-1])))
    nearest = math.inf, replace(hardware, count=counts[-1])
    setbacks = 0

    def shares_of_limits(count: int) -> tuple[float, float] | None:
        """Return the days over their limit, and the worse of that and the cost over its own."""
        tried = replace(hardware, count=count)
        try:
            training = training_on(tried)
            best = plan_on(tried, training).best
        except SteplensError:
            # The batch or the pins do not suit this count.
            return None
        if best is None:
            return None
        totals = goal.totals(best, training, tried)
        lateness = (totals["days"] or 0) / (goal.days or math.inf)
        return lateness, max(lateness, (totals["cost"] or 0) / (goal.budget or math.inf))

    for smaller, count in pairwise([0, *counts]):
        if count < min(least, counts[-1]) or not (shares := shares_of_limits(count)):
            continue
        lateness, excess = shares
        if excess <= 1:
            floor = max(smaller, count * lateness / _MAX_EXTRA_GAIN)
            between = (n for n in _counts_below(count, hardware) if n > floor)
            kept = (n for n in between if (own := shares_of_limits(n)) and own[1] <= 1)
            return replace(hardware, count=next(kept, count)), True
        setbacks = 0 if excess < nearest[0] else setbacks + 1
        nearest = min(nearest, (excess, replace(hardware, count=count)), key=lambda pair: pair[0])
        if setbacks == _MAX_SETBACKS:
            break
        least = count * lateness / _MAX_EXTRA_GAIN
    return nearest[1], False


def _counts_below(count: int, hardware: Hardware) -> range:
    """Return smaller counts in even steps, which beyond one node are whole nodes."""
    node = min(hardware.per_node, 8)
    step = node * max(2 ** (count - 1).bit_length() // _FINE_STEPS // node, 1)
    return range(1, count) if count <= node else range(step, count, step)


def _least_devices(hardware: Hardware, model: ModelSpec, goal: Goal, training: Training) -> float:
    """Bound the count from below, by the peak FLOP/s and by the memory of the weights' state."""
    job = TrainingJob(model, training, Parallelism())
    own = job.software
    state = 0 if training.offload else job.gathered_bytes + own.optimizer_bytes
    by_memory = model.parameters * state / (usable_bytes(hardware.device) or math.inf)
    # Even adapters need a forward pass and half a backward one through every active weight.
    flops = 4 * (model.active_parameters - model.embedding.parameters) * goal.tokens
    peak = hardware.device.required_tflops(job.matmul_precision) * 1e12
    return max(by_memory, flops / peak / 86400 / (goal.days or math.inf))
