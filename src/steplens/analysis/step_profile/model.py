"""The step profile, and how those of several runs are merged.

A baseline file is a profile encoded as it is, so the encoded names here must never change.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean, variance
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from steplens.core.notes import format_list
from steplens.core.versions import StrEnum
from steplens.taxonomy.stable_names import MAX_NAME_CHARS

_MAX_VALUE = 2**62
_MAX_DETAILED_SITES = 1500
_MAX_DIGESTED_TENSORS = 2
_TIME_FIELDS = ("wall_ns", "host_paced_ns", "stall_ns", "work_ns")
# msgspec omits a float only if it is the default's very object.
_ZERO = 0.0

Amount = Annotated[int, Meta(ge=0, lt=_MAX_VALUE)]
SignedAmount = Annotated[int, Meta(gt=-_MAX_VALUE, lt=_MAX_VALUE)]
Rate = Annotated[float, Meta(ge=0, lt=_MAX_VALUE)]
Batch = tuple[SignedAmount, SignedAmount]
"""A step's tokens and requests, each -1 if it is not known."""
UNKNOWN_BATCH = (-1, -1)
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class StepPart(StrEnum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    COPY = "copy"
    HOST = "host"  # The device is idle, and the host has launched nothing.
    INPUT = "input"  # Likewise, while the host loads data.
    LATE_RANK = "late_rank"  # A collective waits for another rank.
    QUEUE = "queue"  # The device is idle between kernels that are already launched.


WORK_PARTS = (StepPart.COMPUTE, StepPart.COMMUNICATION, StepPart.COPY)


class _Encoded(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Site(_Encoded, frozen=True):
    """Where in the program some time was spent, in names that are stable from run to run."""

    part: StepPart
    phase: str | None = None
    module: str | None = None
    caller: str | None = None  # The outermost op, autograd node or optimizer around the op.
    forward: str | None = None  # In backward, the caller whose gradient this computes.
    op: str | None = None
    kernel: str | None = None  # On the host, the runtime call.
    compiled: bool = False
    after_sync: str | None = None  # The op whose wait had drained the device.
    late_rank: Amount | None = None
    family: str | None = None  # The kernel's, if its name alone would give another.


class SiteCost(_Encoded, frozen=True, rename={"site": "at", "host_paced_ns": "shadow_ns"}):
    """What one site costs, as means per usual step and device."""

    site: Site
    wall_ns: Amount = 0  # Its share of the step. Those of all sites add up to the step.
    host_paced_ns: SignedAmount = 0  # Added to that to charge the host where it sets the pace.
    stall_ns: SignedAmount = 0  # Added to that to count the stalls too.
    error_ns: Amount = 0  # The standard error of `wall_ns`.
    work_ns: Amount = 0  # Its own duration, whether or not other work hides it.
    calls: Rate = _ZERO
    launches: Rate = _ZERO
    shapes: str | None = None  # The `input_signature` that takes the most time.
    source: str | None = None


class RunTiming(_Encoded, frozen=True):
    steps_ns: list[Amount] = []  # The usual steps in order, each the mean over the ranks.
    stalls_ns: list[Amount] = []  # The rare steps that are far from the rest.
    peak_bytes: Amount | None = None
    between_ns: Amount = 0  # Only in version 1, whose steps left out this time between markers.
    pause_ns: Amount = 0  # The time in pauses, divided by the number of steps.
    batches: list[Batch] = []  # Of the usual steps and then the stalls. Empty if none is known.


class MemoryHolder(_Encoded, frozen=True):
    role: str
    op: str | None
    bytes: Amount


class CommTotals(_Encoded, frozen=True):
    """One kind of collective, per step and rank."""

    operation: str
    calls: Rate
    time_ns: Amount
    exposed_ns: Amount
    bytes: Amount | None = None


class FindingSummary(_Encoded, frozen=True):
    kind: str
    title: str
    recoverable_ns: Amount
    share: Rate


class StepProfile(_Encoded, frozen=True, rename={"costs": "cells", "findings": "symptoms"}):
    """One or more runs of the same program, by their steps of one kind."""

    runs: Annotated[list[RunTiming], Meta(min_length=1)]
    step_source: str | None = None  # How steps were found. None if there is no timeline.
    step_kind: str | None = None
    kind_share: Rate = 1.0  # The share of that kind in the time of all steps.
    has_plain_steps: bool = False  # Its steps are of the simple kind that version 1 found alike.
    has_old_steps: bool = False  # Some run comes from a baseline of version 1.
    is_complete: bool = True
    on_host: bool = False  # The CPU is the device.
    settings: dict[str, str] = {}
    costs: list[SiteCost] = []
    shapes: str = ""  # The `input_digests` of all ops, split by spaces.
    traffic: list[CommTotals] = []
    memory_on_host: bool = False
    holders: list[MemoryHolder] = []  # What was alive at the peak of memory.
    findings: list[FindingSummary] | None = None  # None if they were not looked for.
    other_kinds: "list[StepProfile]" = []  # Those that take less time, without settings or memory.

    def by_kind(self) -> dict[str | None, "StepProfile"]:
        """A profile for each kind of step, the main one first. All have the run's settings."""
        others = (replace(each, settings=self.settings) for each in self.other_kinds)
        return {each.step_kind: each for each in (replace(self, other_kinds=[]), *others)}


def input_signature(shapes: str | None, dtypes: str | None, scalars: str | None) -> str | None:
    """An op's tensors and list arguments, as in `float[8,64] (3,3)`, from the trace's JSON."""
    if shapes is None:
        return None
    sizes, types, values = map(_parse_list, (shapes, dtypes, scalars))
    words = []
    for at, size in enumerate(sizes):
        dtype, value = (str(each[at]) if at < len(each) else "" for each in (types, values))
        if size:
            words.append(f"{dtype.removeprefix('c10::')}{json.dumps(size, separators=(',', ':'))}")
        elif value.startswith("[") and value != "[]":
            words.append(f"({value.strip('[]').replace(' ', '')})")
    return " ".join(words)[:MAX_NAME_CHARS] or None


def _parse_list(text: str | None) -> list[Any]:
    try:
        found = json.loads(text or "[]")
    except ValueError:
        return []
    return found if isinstance(found, list) else []


def input_digests(op: str | None, signature: str) -> list[str]:
    """Two hashes of an op's inputs: of the sizes alone, and with the dtypes and list arguments.

    Older profilers record only the sizes. Later tensors are left out, since they come and go with
    the way in which an op is called, as `out=` does.
    """
    tensors = [word for word in signature.split() if word[0] != "("][:_MAX_DIGESTED_TENSORS]
    lists = [word for word in signature.split() if word[0] == "("]
    forms = ([word.partition("[")[2] for word in tensors], tensors + lists)
    return [f"{zlib.crc32(ascii([op, *form]).encode()):08x}" for form in forms]


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def compact_costs(costs: list[SiteCost]) -> list[SiteCost]:
    """Rounds and sorts costs, and keeps them few enough for a file in version control.

    Past the limit, the smallest sites are merged by op, and if that is not enough, by phase.
    """
    for limit, keeps_op in ((_MAX_DETAILED_SITES, True), (2 * _MAX_DETAILED_SITES, False)):
        if len(costs) > limit:
            groups = defaultdict(list)
            for at, cost in enumerate(sorted(costs, key=lambda c: -max(c.wall_ns, c.work_ns))):
                site = cost.site
                op = site.op if keeps_op else "other small ops"
                coarse = Site(site.part, site.phase, op=op, compiled=site.compiled)
                groups[site if at < _MAX_DETAILED_SITES else coarse].append((cost, 1))
            costs = [_weighted_sum(site, group) for site, group in groups.items()]
    costs = [
        replace(c, calls=round(c.calls, 3) or _ZERO, launches=round(c.launches, 3) or _ZERO)
        for c in costs
    ]
    costs = [c for c in costs if c.launches or any(getattr(c, name) for name in _TIME_FIELDS)]
    return sorted(costs, key=lambda cost: [str(value or "") for value in astuple(cost.site)])


def _weighted_sum(site: Site, costs: Sequence[tuple[SiteCost, float]]) -> SiteCost:
    if len(costs) == 1 and costs[0][1] == 1:
        return replace(costs[0][0], site=site)
    times: dict[str, Any] = {name: round(_total(costs, name)) for name in _TIME_FIELDS}
    counts = {name: _total(costs, name) for name in ("calls", "launches")}
    error = math.hypot(*(cost.error_ns * weight for cost, weight in costs))
    largest = max((cost for cost, _ in costs), key=lambda cost: cost.work_ns)
    return replace(largest, site=site, error_ns=round(error), **times, **counts)


def _total(weighted: Sequence[tuple[Struct, float]], field: str) -> float:
    return sum(getattr(record, field) * weight for record, weight in weighted)


def merge_profiles(profiles: Sequence[StepProfile]) -> StepProfile:
    """The mean of several profiles. Every run counts the same, however many steps it has."""
    if len(profiles) == 1:
        return profiles[0]
    whole = _merge_one_kind(profiles)
    timed = [profile for profile in profiles if profile.step_source]
    kinds = group_by((k for each in timed for k in each.by_kind().values()), lambda k: k.step_kind)
    if len(kinds) < 2 or any(profile.step_kind is None for profile in timed):
        return whole
    merged = [
        replace(_merge_one_kind(own), kind_share=sum(k.kind_share for k in own) / len(timed))
        for own in kinds.values()
    ]
    main, *others = sorted(merged, key=lambda each: -each.kind_share)
    # A run with no step of the main kind still has a peak of memory.
    lacking = [each for each in profiles if main.step_kind not in each.by_kind()]
    return replace(
        main,
        runs=[
            *main.runs,
            *(RunTiming(peak_bytes=run.peak_bytes) for each in lacking for run in each.runs),
        ],
        settings=whole.settings,
        memory_on_host=whole.memory_on_host,
        holders=whole.holders,
        other_kinds=[replace(each, settings={}, holders=[], findings=None) for each in others],
    )


def _merge_one_kind(profiles: Sequence[StepProfile]) -> StepProfile:
    timed = [profile for profile in profiles if profile.step_source] or profiles
    with_memory = [profile for profile in profiles if profile.holders] or profiles
    by_peak = sorted(with_memory, key=lambda profile: profile.runs[0].peak_bytes or 0)
    typical = by_peak[(len(by_peak) - 1) // 2]
    has_window = any(profile.step_source == "window" for profile in timed)
    kinds = {profile.step_kind for profile in timed}
    return StepProfile(
        runs=[run for profile in profiles for run in profile.runs],
        step_source="window" if has_window else timed[0].step_source,
        step_kind=timed[0].step_kind if len(kinds) == 1 else format_list(sorted(map(str, kinds))),
        has_plain_steps=all(each.has_plain_steps or each.has_old_steps for each in timed),
        has_old_steps=any(profile.has_old_steps for profile in timed),
        is_complete=all(profile.is_complete for profile in timed),
        on_host=timed[0].on_host,
        settings={
            key: format_list(sorted({each.settings.get(key, "unset") for each in profiles}), 3)
            for key in sorted({key for profile in profiles for key in profile.settings})
        },
        costs=_mean_costs([profile for profile in timed if profile.costs]),
        shapes=" ".join(sorted({digest for each in profiles for digest in each.shapes.split()})),
        traffic=_mean_traffic(timed),
        memory_on_host=typical.memory_on_host,
        holders=typical.holders,
        findings=_common_findings([p.findings for p in profiles if p.findings is not None]),
    )


def _mean_costs(profiles: Sequence[StepProfile]) -> list[SiteCost]:
    runs = sum(len(profile.runs) for profile in profiles)
    weighted = ((cost, len(each.runs) / runs) for each in profiles for cost in each.costs)
    found = []
    for site, group in group_by(weighted, lambda pair: pair[0].site).items():
        mean = _weighted_sum(site, group)
        walls = [float(cost.wall_ns) for cost, _ in group] + [0.0] * (len(profiles) - len(group))
        between_runs = math.sqrt(variance(walls) / len(walls)) if len(walls) > 1 else 0
        found.append(replace(mean, error_ns=max(mean.error_ns, round(between_runs))))
    return compact_costs(found)


def _mean_traffic(profiles: Sequence[StepProfile]) -> list[CommTotals]:
    runs = sum(len(profile.runs) for profile in profiles)
    weighted = ((totals, len(each.runs) / runs) for each in profiles for totals in each.traffic)
    return [
        CommTotals(
            operation,
            calls=round(_total(group, "calls"), 3),
            time_ns=round(_total(group, "time_ns")),
            exposed_ns=round(_total(group, "exposed_ns")),
            bytes=None if any(t.bytes is None for t, _ in group) else round(_total(group, "bytes")),
        )
        for operation, group in sorted(group_by(weighted, lambda pair: pair[0].operation).items())
    ]


def _common_findings(lists: Sequence[list[FindingSummary]]) -> list[FindingSummary] | None:
    """The findings that at least half of the lists have, or None if there is no list."""
    by_kind = group_by((finding for own in lists for finding in own), lambda each: each.kind)
    found = [
        replace(
            group[0],
            recoverable_ns=round(fmean(each.recoverable_ns for each in group)),
            share=round(fmean(each.share for each in group), 3),
        )
        for _, group in sorted(by_kind.items())
        if 2 * len(group) >= len(lists)
    ]
    return found if lists else None
