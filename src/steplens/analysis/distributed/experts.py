"""Compares the work that the ranks of an expert-parallel group do in their experts.

A rank's *round* is what its experts compute before one collective returns their results. All ranks
wait there for the one with the most, so rounds are compared one by one: the busiest rank may differ
from layer to layer.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.findings import top_evidence
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.model import ReplayModel, ReplayRank
from steplens.analysis.replay.timeline import RankTimeline
from steplens.core.arrays import (
    MISSING,
    NONE,
    Flags,
    Floats,
    Ints,
    group_ids,
    group_sums,
    sorted_unique,
    take_or,
)
from steplens.core.records import dataclass
from steplens.store.schema import Phase
from steplens.taxonomy.kernels import GEMM_FAMILIES, MATRIX_FAMILIES
from steplens.taxonomy.tags import Tag

# The busiest rank must have this many times the mean.
_MIN_SKEW = 1.07
# Without sizes only the times tell, and those of a CPU are noisy.
_MIN_SKEW_ON_CPU = 1.25
# Less other compute than this, as a share of the experts', is too little to judge a rank's speed.
_MIN_CONTROL_SHARE = 0.01
_MIN_MATMUL_SHARE = 0.5
_UNRETURNED = -1
# Kernels of these families show that what lies between two all-to-alls is no expert.
_DENSE_FAMILIES = ("attention", "linear_attention", "normalization", "loss", "embedding")


@dataclass(frozen=True)
class ExpertLoad:
    """One rank's experts against those of its group. Times are per step."""

    time_ns: float
    mean_ns: float
    """The mean of the group's ranks."""
    excess_ns: float
    """Its time above the mean, in the rounds in which it is the busiest."""
    lost_ns: float
    """What the group's busiest ranks take above the mean, whichever they are."""
    token_ratio: float | None
    """Its tokens over the group's mean, by the sizes that it returns. None if unrecorded."""
    group_size: int
    rows: Ints
    """Its experts' work, that which most exceeds the mean first."""
    change: Change
    """Gives it the mean work of each round."""


@dataclass(frozen=True)
class RankExperts:
    """What the experts of one rank compute in a step, whether or not the load is even."""

    rank: int
    capture: int
    group: str | None
    time_ns: int
    returned_bytes: int | None
    """The results that it sends back, which grow with its tokens. None if unrecorded."""
    events: list[int]
    """The longest of that work."""
    rounds: dict[int, tuple[int, list[int]]]
    """For each place in the step, that round's time and its longest work."""


@dataclass(frozen=True)
class _Rounds:
    """One rank's rounds. `keys` name each alike on all ranks: its step, and its place in that."""

    timeline: RankTimeline
    group: int
    group_size: int
    keys: list[tuple[int, int]]
    rows: Ints
    round: Ints  # For each of `rows`, a position in `keys`.
    time: Ints  # This and the next two have a value for each round.
    returned_bytes: Ints  # Its input to the collective that ends it, MISSING or `_UNRETURNED`.
    sent_bytes: Ints  # What it put into the one before.
    signatures: frozenset[int]  # The fingerprints of its experts' kernels or ops.
    control_ns: int  # Its other compute, which shows how fast the device is.


def expert_loads(
    model: ReplayModel, job: DistributedJob, are_peers: Callable[[int, int], bool]
) -> dict[int, ExpertLoad]:
    """The load of each replayed rank of every group whose experts are loaded unevenly."""
    groups: dict[tuple[int, int], list[_Rounds]] = defaultdict(list)
    for member in model.ranks if len(model.ranks) > 1 else ():
        if rounds := _find_rounds(member, job):
            rank = member.timeline.rank
            first_peer = next(t.rank for t in model.timelines if are_peers(t.rank, rank))
            groups[rounds.group, first_peer].append(rounds)
    return {rank: load for ranks in groups.values() for rank, load in _compare(ranks).items()}


def experts_by_rank(models: list[ReplayModel], job: DistributedJob) -> list[RankExperts]:
    """The experts' work on each replayed rank that has any, in the steps that stand for most."""
    found = {}
    for model in sorted(models, key=lambda each: each.weight):
        for member in model.ranks:
            if experts := _rank_experts(member, job):
                found[experts.rank] = experts
    return [found[rank] for rank in sorted(found)]


def _rank_experts(member: ReplayRank, job: DistributedJob) -> RankExperts | None:
    timeline = member.timeline
    work = timeline.workload
    rounds = _find_rounds(member, job)
    rows = rounds.rows if rounds else work.rows[_is_named_expert(timeline, work.rows)]
    if not len(rows):
        return None
    lengths = timeline.events.duration_ns[rows]

    def longest(own: Flags | slice) -> list[int]:
        return top_evidence(timeline.window.ids[rows[own][np.argsort(-lengths[own])]])

    by_place = {}
    returned = None
    if rounds:
        places = np.array([place for _, place in rounds.keys])
        for place in sorted_unique(places).tolist():
            time_ns = round(timeline.per_step(rounds.time[places == place].sum()))
            by_place[place] = (time_ns, longest(places[rounds.round] == place))
        sizes = rounds.returned_bytes[rounds.returned_bytes != _UNRETURNED]
        returned = round(timeline.per_step(sizes.sum())) if sizes.min(initial=0) >= 0 else None
    return RankExperts(
        rank=timeline.rank,
        capture=timeline.capture,
        group=(job.groups[rounds.group].name or None) if rounds else None,
        time_ns=round(timeline.per_step(rounds.time.sum() if rounds else lengths.sum())),
        returned_bytes=returned or None,
        events=longest(slice(None)),
        rounds=by_place,
    )


def _find_rounds(member: ReplayRank, job: DistributedJob) -> _Rounds | None:
    timeline = member.timeline
    events = timeline.events
    table = timeline.window.tables.collectives
    work = timeline.workload
    is_exchange = table.operation.is_in("all_to_all")
    if not (len(table) and len(work.rows)):
        return None
    is_expert = _is_named_expert(timeline, work.rows)
    if not (is_expert.any() or is_exchange.sum() >= 2):
        return None
    # Without an all-to-all, a reduction returns the results.
    closing = np.flatnonzero(is_exchange if is_exchange.any() else table.event >= 0)
    closing = closing[np.isin(events.step[table.event[closing]], timeline.window.step_numbers)]
    closing = closing[np.argsort(events.start_ns[table.event[closing]], kind="stable")]
    if not len(closing):
        return None
    start = events.start_ns[table.event[closing]]
    step = events.step[table.event[closing]]
    # A segment is the work of one step that the same collective follows.
    work_step = events.step[work.rows]
    following = np.searchsorted(start, events.start_ns[work.rows])
    first = np.searchsorted(np.sort(step), work_step)
    count = np.searchsorted(np.sort(step), work_step, "right") - first
    place = np.clip(following - first, 0, count)
    segment = group_ids(work_step, place)[0]
    if not is_expert.any():
        # The first layer's input needs no gradient, so nothing returns from its experts' backward.
        is_backward = events.phase[table.event[closing]] == Phase.BACKWARD
        backward_steps, exchanges = np.unique(step[is_backward], return_counts=True)
        is_unreturned = np.isin(work_step, backward_steps[exchanges % 2 == 1])
        is_unreturned &= events.phase[work.rows] == Phase.BACKWARD
        is_inside = (place > 0) & ((place < count) | is_unreturned)
        is_expert = is_inside & _is_like_experts(timeline, segment, is_inside)
    if not (is_expert := is_expert & (count > 0)).any():
        return None
    round_, firsts = group_ids(segment[is_expert])
    one_each = np.flatnonzero(is_expert)[firsts]
    first = first[one_each]
    count = count[one_each]
    place = place[one_each]
    size = np.where(is_exchange[closing], table.in_bytes[closing], MISSING)
    returned = take_or(size, np.where(place < count, first + place, NONE), MISSING)
    sent = take_or(size, np.where(place > 0, first + place - 1, NONE), MISSING)
    group = int(take_or(job.matches.group, member.call[closing[first[:1] + count[:1] // 2]], 0)[0])
    return _Rounds(
        timeline=timeline,
        group=group,
        group_size=job.groups[group].size,
        keys=list(zip(work_step[one_each].tolist(), place.tolist(), strict=True)),
        rows=work.rows[is_expert],
        round=round_,
        time=group_sums(round_, work.duration[is_expert], len(firsts)),
        returned_bytes=np.where(place < count, returned, _UNRETURNED),
        sent_bytes=sent,
        signatures=frozenset(sorted_unique(work.fingerprints[is_expert]).tolist()),
        control_ns=_control_ns(timeline, ~is_expert),
    )


def _is_named_expert(timeline: RankTimeline, rows: Ints) -> Flags:
    """The work that its name shows to be an expert's matrix product."""
    if timeline.window.on_cpu:
        return timeline.events.has_tag(rows, Tag.GROUPED_MATMUL)
    return timeline.window.tables.kernel_families(rows).is_in("expert_matmul")


def _is_like_experts(timeline: RankTimeline, segment: Ints, counts: Flags) -> Flags:
    """Flags the segments' work that is mostly matrix products, going by the rows that count.

    Attention also lies between two all-to-alls, as do a recommender's dense layers with their loss.
    """
    work = timeline.workload
    events = timeline.events
    size = int(segment.max()) + 1
    if timeline.window.on_cpu:
        inside = events.with_tag(timeline.host.working_ops, Tag.DENSE_LAYER_OP)
        is_dense = events.time_of(inside).overlaps(*events.spans(work.rows))
        is_product = ~is_dense
    else:
        families = timeline.window.tables.kernel_families(work.rows)
        is_dense = families.is_in(*_DENSE_FAMILIES)
        is_product = families.is_in(*GEMM_FAMILIES, "other")
    time = work.duration * counts
    total = group_sums(segment, time, size)
    is_round = group_sums(segment, time * is_product, size) >= _MIN_MATMUL_SHARE * total
    is_round &= np.bincount(segment, is_dense & counts, size) == 0
    phases = [events.phase[work.rows] == phase for phase in (Phase.FORWARD, Phase.BACKWARD)]
    is_round &= np.minimum(*(np.bincount(segment, flags & counts, size) for flags in phases)) == 0
    return np.asarray(is_round[segment])


def _control_ns(timeline: RankTimeline, is_other: Flags) -> int:
    """The time of the matrix products outside the experts, or else of all other compute.

    A throttled clock slows products more than it slows kernels that are bound by memory.
    """
    work = timeline.workload
    if not timeline.window.on_cpu:
        is_product = timeline.window.tables.kernel_families(work.rows).is_in(*MATRIX_FAMILIES)
        is_other = is_other & is_product if (is_other & is_product).any() else is_other
    return int(work.duration[is_other].sum())


def _compare(ranks: list[_Rounds]) -> dict[int, ExpertLoad]:
    """The loads of one group's ranks, or nothing if they are even or have another cause."""
    if len(ranks) < 2:
        return {}
    keys = {key: at for at, key in enumerate(sorted({k for rank in ranks for k in rank.keys}))}
    places = [np.array([keys[key] for key in rank.keys]) for rank in ranks]
    # A rank whose experts get no token may compute nothing.
    time, returned, sent = np.zeros((3, len(ranks), len(keys)))
    for at, (rank, place) in enumerate(zip(ranks, places, strict=True)):
        time[at, place] = rank.time
        returned[at, place] = rank.returned_bytes
        sent[at, place] = rank.sent_bytes
    size = max(ranks[0].group_size, len(ranks))
    is_open = (returned == _UNRETURNED).any(0)
    returned[:, is_open] = 0
    has_sizes = bool((returned >= 0).all() and returned.any())
    speed = np.ones(len(ranks))
    if has_sizes:
        # Rounds in which the ranks return what they sent are even, however long they took.
        is_uneven = returned.max(0) >= _MIN_SKEW * _group_mean(returned, size)
        is_uneven &= np.abs(returned - sent).max(0) > (_MIN_SKEW - 1) * returned.mean(0)
        is_uneven &= (time.argmax(0) == returned.argmax(0)) & ~is_open
        # A round that returns nothing has the tokens of its step's first uneven round.
        steps = np.array([step for step, _ in keys])
        for at in np.flatnonzero(is_open).tolist():
            earlier = np.flatnonzero(is_uneven & (steps == steps[at]))
            is_uneven[at] = len(earlier) and time[:, at].argmax() == time[:, earlier[0]].argmax()
    else:
        control = np.array([rank.control_ns for rank in ranks], float)
        is_uneven = np.ones(len(keys), bool)
        if control.min() > _MIN_CONTROL_SHARE * time.sum(1).mean():
            speed = np.maximum(control / np.median(control), 1)
        elif len({rank.signatures for rank in ranks}) == 1:
            # The same calls take longer, and nothing tells more tokens from a slower device.
            return {}
    load = time / speed[:, None]
    mean = _group_mean(load, size)
    lost = (load.max(0) - mean) * is_uneven
    min_skew = _MIN_SKEW_ON_CPU if ranks[0].timeline.window.on_cpu else _MIN_SKEW
    if lost.sum() <= (0 if has_sizes else (min_skew - 1) * mean.sum()):
        return {}
    factors = np.where(is_uneven, mean / np.maximum(load, 1), 1)
    tokens = returned[:, is_uneven]
    loads = {}
    for at, (rank, place) in enumerate(zip(ranks, places, strict=True)):
        per_step = rank.timeline.per_step
        factor = factors[at, place][rank.round]
        above_mean = rank.timeline.events.duration_ns[rank.rows] * (1 - factor)
        loads[rank.timeline.rank] = ExpertLoad(
            time_ns=per_step(time[at].sum()),
            mean_ns=per_step(mean.sum()),
            excess_ns=per_step(lost[load.argmax(0) == at].sum()),
            lost_ns=per_step(lost.sum()),
            token_ratio=tokens[at].sum() / _group_mean(tokens, size).sum() if has_sizes else None,
            group_size=size,
            rows=rank.rows[np.argsort(-above_mean, kind="stable")],
            change=Change.of_compute(rank.timeline, rank.rows, factor),
        )
    return loads


def _group_mean(values: Floats, size: int) -> Floats:
    """Each column's mean over `size` ranks. Those without a row are like all but the largest."""
    total = values.sum(0)
    others = (total - values.max(0)) / (len(values) - 1)
    return np.asarray((total + others * (size - len(values))) / size)
