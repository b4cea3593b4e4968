"""Which ranks keep the others waiting, through no fault of any third."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.core.arrays import Flags, Floats, Ints, greatest, group_ids, runs, sums
from steplens.core.student import t_exceeds
from steplens.core.units import US
from steplens.store.schema import StepSource

_WORTH_NAMING = 0.02
# So large a share of every step needs no statistics, if there are several.
_GLARING = 0.2
_LARGE = 0.1
_HALF = 0.5
_FAR_APART = 4
_NEARLY_ALWAYS = 0.8
_SEVERAL_CALLS = 8
_MANY_CALLS = 20
_MIN_STEPS = 2
# The chance that noise alone names any rank of a healthy job.
_FALSE_ALARM = 0.002
_MAX_FREEDOM = 200
# A call that starts this soon after the one before it was queued behind that.
_QUEUED = 20 * US
# Time for no more than the launch of a call.
_BARE_START = 200 * US


@dataclass(frozen=True)
class Lateness:
    """One rank against the like ranks of the group in which it is latest."""

    rank: int
    group: int
    late_ns: int
    """Per step: what the others spent waiting for it, less what it waited for them."""
    behind_ns: int
    """Per step, the most that it comes after its peers in any group, through anyone's fault."""
    last_share: float
    is_straggler: bool
    calls: Ints
    """Its calls in that group, the latest first."""


@dataclass(frozen=True)
class _Record:
    lateness: Lateness
    shares: Floats
    """Of each step."""
    clock_error: int
    repeats: "_Repeats"


@dataclass(frozen=True)
class _Repeats:
    """The separate occasions on which a rank could be late. One delay can span many calls."""

    chance: float
    """That a rank like its peers comes last on so many of them."""
    share: float
    """Of the step: its lateness without the largest occasion."""


def lateness_of(job: Job, stages: dict[int, int]) -> dict[int, Lateness]:
    instance, group = job.matches.instance, job.matches.group
    stage = np.array([stages.get(int(rank), 0) for rank in job.part_rank])[job.calls.part]
    rows = np.flatnonzero((instance >= 0) & job.synchronises & job.is_steady)
    peers, _ = group_ids(instance[rows], stage[rows])
    has_peers = np.bincount(peers)[peers] > 1
    rows, peers = rows[has_peers], np.unique(peers[has_peers], return_inverse=True)[1]

    def beyond_peers(values: Ints) -> Ints:
        return values - _median_of_others(peers, values)

    arrival = job.calls.start[rows] - job.matches.clocks.offset[job.calls.part[rows]]
    exposed = job.calls.exposed_alone[rows]
    late = beyond_peers(arrival)
    # A rank that was itself held up in another group only passes the delay on.
    own = np.minimum(late, np.maximum(beyond_peers(arrival - _waited_elsewhere(job)[rows]), 0))
    cost = np.clip(own, -exposed, _median_of_others(peers, exposed))
    is_last = np.zeros(len(rows), bool)
    is_last[greatest(peers, arrival, int(peers.max(initial=-1)) + 1)] = True
    is_last &= late > 0
    head_start = np.maximum(beyond_peers(_capture_starts(job)[job.calls.part[rows]]), 0)

    end_apart = np.abs(beyond_peers(arrival + job.duration[rows]))

    is_fresh = _starts_afresh(job, rows, peers)
    rivals = np.bincount(peers)[peers]

    order = np.lexsort((group[rows], job.rank[rows]))
    records = [
        _record(
            job,
            rows[at],
            cost[at],
            int(late[at].sum()),
            is_last[at],
            is_fresh[at],
            int(rivals[at].min()),
            head_start[at],
            end_apart[at],
        )
        for at in (order[run] for run in runs(group_ids(job.rank[rows], group[rows])[0][order]))
    ]
    by_group = defaultdict(list)
    for record in records:
        by_group[record.lateness.group].append(record)
    found: dict[int, Lateness] = {}
    for members in by_group.values():
        noise = _noise(members)
        runner_up_ns = sorted([0, *(record.lateness.late_ns for record in members)])[-2]
        for record in members:
            stands_out = _stands_out(record, *noise, runner_up_ns, len(records))
            each = replace(record.lateness, is_straggler=stands_out)
            best = found.setdefault(each.rank, each)
            behind = max(each.behind_ns, best.behind_ns)
            best = max(best, each, key=lambda own: (own.is_straggler, own.late_ns))
            found[each.rank] = replace(best, behind_ns=behind)
    return found


def _median_of_others(groups: Ints, values: Ints) -> Ints:
    """The median of each row's group without it."""
    order = np.lexsort((values, groups))
    counts, places = np.bincount(groups), np.arange(len(order))
    found = np.zeros(len(values), np.int64)
    for middle in ((counts - 2) // 2, (counts - 1) // 2):
        at = (np.cumsum(counts) - counts + middle)[groups[order]]
        found[order] += values[order][at + (places <= at)]
    return found // 2


def _waited_elsewhere(job: Job) -> Ints:
    """For each call, the rank's exposed time in other groups since its last call in this one."""
    calls = job.calls
    by_start, by_end = np.zeros((2, len(calls.part)), np.int64)
    for part in runs(calls.part):
        order = np.argsort(calls.end[part], kind="stable")
        ends, total = (
            calls.end[part][order],
            np.append(0, np.cumsum(calls.exposed_alone[part][order])),
        )
        by_start[part], by_end[part] = total[
            np.searchsorted(ends, [calls.start[part], calls.end[part]], side="right")
        ]
    lane, _ = group_ids(calls.part, job.matches.group, job.is_transfer)
    order = np.lexsort((calls.start, lane))
    since = np.zeros(len(lane), np.int64)
    since[order[1:]] = np.where(np.diff(lane[order]) == 0, by_end[order[:-1]], 0)
    return np.asarray(np.maximum(by_start - since, 0))


def _starts_afresh(job: Job, rows: Ints, peers: Ints) -> Flags:
    """For each of these calls, whether the ranks were level again before it.

    They are if the collective before it held them all. While collectives run beside compute, or
    queue behind each other, a rank that was delayed once stays last.
    """
    calls = job.calls
    size = int(peers.max(initial=-1)) + 1
    longest = rows[greatest(peers, job.duration[rows], size)][peers]
    has_held = 2 * calls.exposed[longest] > job.duration[longest]
    lane, _ = group_ids(calls.part[rows], job.matches.group[rows])
    order = np.argsort(lane, kind="stable")
    gap = np.full(len(rows), np.iinfo(np.int64).max)
    follows = np.diff(lane[order]) == 0
    before = order[:-1][follows]
    after = order[1:][follows]
    gap[after] = calls.start[rows[after]] - calls.end[rows[before]]
    # The rank that came first shows whether the call was already queued.
    is_fresh = gap[greatest(peers, -gap, size)][peers] > _QUEUED
    is_fresh[after] &= has_held[before]
    return np.asarray(is_fresh)


def _capture_starts(job: Job) -> Ints:
    """Profilers start one by one, which makes a rank look late in its first step."""
    starts = np.array([int(s.steps.host_start_ns.min(initial=2**62)) for s in job.sketches])
    for place, sketch in enumerate(job.sketches):
        # A window starts with its first event. If that is the collective, it shows no more.
        if len(sketch.steps) and (sketch.steps.source == StepSource.WINDOW).all():
            first_call = job.calls.start[job.rows_of(place)].min(initial=2**62)
            if first_call - starts[place] < _BARE_START:
                return np.zeros(len(starts), np.int64)
    return np.asarray(starts - job.matches.clocks.offset)


def _record(
    job: Job,
    rows: Ints,
    cost: Ints,
    behind: int,
    is_last: Flags,
    is_fresh: Flags,
    rivals: int,
    head_start: Ints,
    end_apart: Ints,
) -> _Record:
    part, step = job.calls.part[rows], job.calls.step[rows]
    which, firsts = group_ids(part, step)
    per_step = sums(which, cost, len(firsts))
    for at, first in enumerate(firsts.tolist()):
        if step[first] == job.sketches[part[first]].steps.step[0] and per_step[at] > 0:
            per_step[at] = max(per_step[at] - head_start[first], 0)
    steps = job.steps[part[0]]
    step_ns = max(float(np.median(steps.end_ns - steps.start_ns)), job.step_ns, 1)
    shares = per_step / step_ns
    # With few collectives the error is only a bound, and the durations speak for themselves.
    # With many, ends that agree within the group prove its clocks, however weakly tied to others.
    error = min(job.matches.clocks.error[part[0]], np.median(end_apart)) if len(rows) > 2 else 0
    lateness = Lateness(
        rank=int(job.rank[rows[0]]),
        group=int(job.matches.group[rows[0]]),
        late_ns=round(min(per_step.mean(), step_ns)),
        behind_ns=behind // len(firsts),
        last_share=float(is_last.mean()),
        is_straggler=False,
        calls=rows[np.argsort(-cost, kind="stable")],
    )
    occasion = np.cumsum(np.append(False, is_fresh[1:]))
    by_occasion = np.bincount(occasion, cost)
    times_last = np.count_nonzero(np.bincount(occasion, is_last) > np.bincount(occasion) / 2)
    repeats = _Repeats(
        chance=_chance_of(int(times_last), len(by_occasion), 1 / rivals),
        share=float(by_occasion.sum() - by_occasion.max()) / len(firsts) / step_ns,
    )
    return _Record(lateness, shares, int(error), repeats)


def _chance_of(successes: int, trials: int, each: float) -> float:
    """At least so many successes, by Chernoff's bound. It is exact if all trials succeed."""
    rate = successes / trials
    if rate <= each:
        return 1
    divergence = rate * math.log(rate / each)
    if rate < 1:
        divergence += (1 - rate) * math.log((1 - rate) / (1 - each))
    return math.exp(-trials * divergence)


def _noise(members: list[_Record]) -> tuple[float, int]:
    """How much a group's ranks vary from step to step, and the degrees of freedom of that."""
    steps = min(len(record.shares) for record in members)
    if steps < _MIN_STEPS:
        return np.inf, 1
    spread = np.sqrt(np.mean([record.shares.var(ddof=1) for record in members]))
    return float(spread), min((steps - 1) * max(len(members) - 1, 1), _MAX_FREEDOM)


def _stands_out(
    record: _Record, spread: float, freedom: int, runner_up_ns: int, candidates: int
) -> bool:
    """Is the lateness large enough, steady, and more than noise?"""
    shares, lateness = record.shares, record.lateness
    usual = min(shares.mean(), np.median(shares)) if len(shares) > 2 else shares.min()
    if usual < _WORTH_NAMING or lateness.late_ns <= record.clock_error:
        return False
    is_nearly_always = lateness.last_share >= _NEARLY_ALWAYS
    repeats = record.repeats
    is_repeated = repeats.share >= _WORTH_NAMING and repeats.chance * candidates < _FALSE_ALARM
    if is_nearly_always and is_repeated:
        return True
    if len(shares) < _MIN_STEPS:
        # Some rank is last in any one step. Chance does not double the step for one rank alone.
        is_alone = lateness.late_ns >= _FAR_APART * runner_up_ns
        return bool(is_nearly_always and is_alone and usual >= _HALF)
    if (shares >= _GLARING).all() or not spread:
        return True
    calls = len(lateness.calls)
    if is_nearly_always and calls >= _MANY_CALLS and len(shares) > _MIN_STEPS:
        return True
    if is_nearly_always and calls >= _SEVERAL_CALLS and (shares >= _LARGE).all():
        return True
    return t_exceeds(usual * len(shares) ** 0.5 / spread, freedom) * candidates < _FALSE_ALARM
