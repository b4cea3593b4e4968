"""Compares each rank with its peers: which ranks hold the job up, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import median
from weakref import WeakKeyDictionary

import numpy as np

from steplens.analysis.distributed import groups
from steplens.analysis.distributed.experts import ExpertLoad, expert_loads
from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.distributed.lateness import Lateness, measure_lateness
from steplens.analysis.distributed.stages import StageBalance, stage_balance
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.holders import find_holder
from steplens.analysis.replay.model import ReplayModel
from steplens.analysis.replay.timeline import ComputeWork, RankTimeline, WorkSignature
from steplens.core.arrays import Ints, count_distinct, group_ids, group_sums, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals
from steplens.core.records import dataclass
from steplens.core.versions import StrEnum
from steplens.store.dataset import Dataset

# A device is slow if the same work takes more than this many times as long as on its peers.
_MIN_SLOWDOWN = 1.1
# The share of a lateness or an imbalance that a cause must account for.
_MIN_EXPLAINED_SHARE = 0.3
# The share of a straggler's cost that a rank must lose to it and pass on, to count as its relay.
_MIN_RELAYED_SHARE = 0.2
_MIN_IMBALANCE_STEP_SHARE = 0.05


class StragglerCause(StrEnum):
    SLOW_DEVICE = "slow_device"
    MORE_WORK = "more_work"
    EXPERT_IMBALANCE = "expert_imbalance"
    INPUT = "input"
    HOST_PAUSE = "host_pause"
    SLOW_HOST = "slow_host"
    LINK = "link"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Explanation:
    """Why a straggler is late."""

    cause: StragglerCause
    extra_ns: int  # The time per step that the cause takes beyond the peers' median.
    slowdown: float | None  # How many times as long the work takes that the peers do too.
    rows: Ints  # The events that show it.
    change: Change | None  # What would make the rank like its peers.


@dataclass(frozen=True)
class RankComparison:
    job: DistributedJob

    @classmethod
    def of(cls, dataset: Dataset) -> "RankComparison":
        return cls(DistributedJob.of(dataset.with_cached_tables()))

    @cached_property
    def pipelines(self) -> dict[int, list[int]]:
        return groups.find_pipelines(self.job)

    @cached_property
    def stages(self) -> dict[int, int]:
        return groups.find_stages(self.job, self.pipelines)

    @cached_property
    def lateness(self) -> dict[int, Lateness]:
        return measure_lateness(self.job, self.stages) if len(self.job.rank) else {}

    @cached_property
    def stragglers(self) -> list[Lateness]:
        """The stragglers, the costliest first."""
        found = (each for each in self.lateness.values() if each.is_straggler)
        return sorted(found, key=lambda each: (-each.late_ns, each.rank))

    @cached_property
    def _late_ns(self) -> dict[int, int]:
        return {straggler.rank: straggler.late_ns for straggler in self.stragglers}

    @cached_property
    def slow_groups(self) -> list[groups.SlowGroup]:
        return groups.find_slow_groups(self.job) if len(self.job.rank) else []

    @cached_property
    def slow_link_ranks(self) -> dict[int, int]:
        """Each rank that is all that several slow groups share, with the ns per step it loses."""
        job = self.job
        groups_of = defaultdict(list)
        for slow in self.slow_groups:
            members = set(job.rank[slow.calls].tolist()) if slow.has_siblings else set()
            for rank in sorted(members):
                groups_of[rank].append((slow, members))
        found = {}
        for rank, own in groups_of.items():
            if len(own) > 1 and set.intersection(*(members for _, members in own)) == {rank}:
                lost = NO_INTERVALS
                for slow, _ in own:
                    rows = slow.calls[(job.rank[slow.calls] == rank) & job.is_steady[slow.calls]]
                    excess = job.transfer[rows] * (1 - slow.bus_gb_s / slow.expected_gb_s)
                    end = job.calls.end[rows]
                    lost |= Intervals.union_of(end - excess.astype(np.int64), end)
                found[rank] = round(lost.length / job.steady_counts[rank])
        return found

    @cached_property
    def _job_and_stage(self) -> dict[int, tuple[int, int | None]]:
        return {p.rank: (p.job, self.stages.get(p.rank)) for p in self.job.dataset.parts}

    def are_peers(self, one: int, other: int) -> bool:
        """Whether two ranks are in one job and one pipeline stage, and so do the same work."""
        return self._job_and_stage[one] == self._job_and_stage[other]

    def peers_of(self, rank: int) -> list[int]:
        """A rank's peers: stragglers last, and otherwise those of its own group first."""
        own = self.lateness.get(rank)
        group = self.job.groups[own.group].ranks if own else ()
        peers = [r for r in self.job.dataset.ranks if self.are_peers(r, rank) and r != rank]
        return sorted(peers, key=lambda peer: (peer in self._late_ns, peer not in group))

    @cached_property
    def _expert_loads(self) -> WeakKeyDictionary[ReplayModel, dict[int, ExpertLoad]]:
        return WeakKeyDictionary()

    def expert_loads(self, model: ReplayModel) -> dict[int, ExpertLoad]:
        """The load of each of a model's ranks that is in a group with unevenly loaded experts."""
        if model not in self._expert_loads:
            self._expert_loads[model] = expert_loads(model, self.job, self.are_peers)
        return self._expert_loads[model]

    @cached_property
    def _stage_balances(self) -> WeakKeyDictionary[ReplayModel, StageBalance | None]:
        return WeakKeyDictionary()

    def stage_balance(self, model: ReplayModel) -> StageBalance | None:
        """The pipeline stages of a model's ranks, if one of them is heavy."""
        if model not in self._stage_balances:
            self._stage_balances[model] = stage_balance(model.timelines, self.stages)
        return self._stage_balances[model]

    def explain(self, model: ReplayModel, timeline: RankTimeline) -> Explanation | None:
        """Why a rank is late. None unless it is a straggler with a healthy peer in the model."""
        if (late_ns := self._late_ns.get(timeline.rank)) is None:
            return None
        healthy = set(self.peers_of(timeline.rank)) - self._late_ns.keys()
        if not (peers := [other for other in model.timelines if other.rank in healthy]):
            return None
        load = self.expert_loads(model).get(timeline.rank)
        if load and load.excess_ns >= _MIN_EXPLAINED_SHARE * late_ns:
            extra_ns = round(load.time_ns - load.mean_ns)
            return Explanation(StragglerCause.EXPERT_IMBALANCE, extra_ns, None, load.rows, None)
        found = [*_compute_causes(timeline, peers), *_host_causes(timeline, peers)]
        best = max(found, key=lambda each: each.extra_ns)
        if best.extra_ns >= _MIN_EXPLAINED_SHARE * late_ns and best.extra_ns > 0:
            return best
        is_link = timeline.rank in self.slow_link_ranks
        cause = StragglerCause.LINK if is_link else StragglerCause.UNKNOWN
        return Explanation(cause, 0, None, best.rows[:0], None)

    def awaited_ranks(self) -> Ints:
        """For each call, the rank to blame for its wait, or NONE.

        That is the last rank to arrive, or the straggler whose delay it only passes on. A send or
        a receive always waits for its own peer.
        """
        last = take_or(self.job.rank, self.job.last_arrival)
        if not self.stragglers:
            return last
        origin = np.arange(int(self.job.part_rank.max()) + 1, dtype=last.dtype)
        for rank, straggler in self._relays(last).items():
            origin[rank] = straggler
        return np.where(self.job.synchronizes, take_or(origin, last), last)

    def _relays(self, last: Ints) -> dict[int, int]:
        """Maps each rank that is late from waiting, directly or not, for a straggler to that."""
        job = self.job
        rows = np.flatnonzero((last >= 0) & (last != job.rank) & job.is_counted)
        wait = np.minimum(job.duration[rows] - job.transfer[rows], job.calls.exposed[rows])
        pair, firsts = group_ids(last[rows], job.rank[rows])
        columns = (last[rows[firsts]], job.rank[rows[firsts]], group_sums(pair, wait, len(firsts)))
        waiters = defaultdict(list)
        for late, rank, total in zip(*(column.tolist() for column in columns), strict=True):
            waiters[late].append((rank, total / job.step_counts[rank]))
        origin = {rank: rank for rank in self._late_ns}
        reached = list(origin)
        while reached:
            lost: dict[int, Counter[int]] = defaultdict(Counter)
            for late in reached:
                for rank, time in waiters[late]:
                    if rank not in origin:
                        lost[rank][origin[late]] += round(time)
            reached = []
            for rank, by_straggler in lost.items():
                straggler, time = by_straggler.most_common(1)[0]
                behind = self.lateness[rank].behind_ns if rank in self.lateness else 0
                if min(time, behind) >= _MIN_RELAYED_SHARE * self._late_ns[straggler]:
                    origin[rank] = straggler
                    reached.append(rank)
        return origin


def _compute_causes(timeline: RankTimeline, peers: Sequence[RankTimeline]) -> Iterator[Explanation]:
    """The time that the rank loses by doing the same work more slowly, and by doing more work."""
    own = timeline.workload
    calls = own.calls()
    times = own.undisturbed_ns()
    ratios = []
    extra_work = []
    for other in (peer.workload for peer in peers):
        their_calls = other.calls()
        their_times = other.undisturbed_ns()
        same = {k: min(calls[k], their_calls[k]) for k in times.keys() & their_times.keys()}
        mine, theirs = (sum(n * each[k] for k, n in same.items()) for each in (times, their_times))
        if theirs:
            ratios.append(mine / theirs)
        extra_work.append(_unshared_ns(own, their_calls) - _unshared_ns(other, calls))
    slowdown = float(median(ratios)) if ratios else None
    slower = own.per_step_ns * (1 - 1 / slowdown) if slowdown and slowdown > _MIN_SLOWDOWN else 0
    longest = own.rows[np.argsort(-own.duration, kind="stable")]
    extras = {StragglerCause.SLOW_DEVICE: slower, StragglerCause.MORE_WORK: median(extra_work)}
    for cause, extra_ns in extras.items():
        if timeline.window.on_cpu:
            factor = 1 - extra_ns / own.per_step_ns if own.per_step_ns else 1
            change = Change.of_compute(timeline, own.rows, factor)
        else:
            # Step by step, since a device may throttle in only some.
            usual = np.median([peer.workload.ns_by_step for peer in peers], axis=0)
            factors = np.minimum(usual / np.maximum(own.ns_by_step, 1), 1)
            change = Change(work=own.rows, work_factor=factors[own.step])
        yield Explanation(cause, round(extra_ns), slowdown, longest, change)


def _unshared_ns(work: ComputeWork, their_calls: dict[WorkSignature, float]) -> float:
    """The time per step of the calls that the other rank does not make."""
    totals = group_sums(work.group, work.duration, len(work.signatures))
    shares = [max(1 - their_calls.get(key, 0) / n, 0) for key, n in work.calls().items()]
    return float(totals @ np.array(shares)) / work.steps


def _host_time_by_cause(timeline: RankTimeline) -> dict[StragglerCause, Intervals]:
    loading = timeline.host.loading
    rest = timeline.window.host_time - timeline.waiting - loading - timeline.pauses
    if timeline.window.on_cpu:
        rest -= timeline.computing_time
    return {
        StragglerCause.INPUT: loading,
        StragglerCause.HOST_PAUSE: timeline.pauses - loading,
        StragglerCause.SLOW_HOST: rest,
    }


def _host_causes(timeline: RankTimeline, peers: Sequence[RankTimeline]) -> Iterator[Explanation]:
    """The host time beyond the peers'. Only that which left the device idle made the rank late."""

    def idle_ns(each: RankTimeline, time: Intervals) -> float:
        return each.per_step((time - each.computing_time).length)

    host = timeline.host
    others = [(peer, _host_time_by_cause(peer)) for peer in peers]
    for cause, time in _host_time_by_cause(timeline).items():
        total = timeline.per_step(time.length)
        longer = total - median(peer.per_step(own[cause].length) for peer, own in others)
        idler = idle_ns(timeline, time) - median(idle_ns(peer, own[cause]) for peer, own in others)
        # With no host events, all that is known is that the device stood still.
        extra_ns = min(longer, idler) if host.is_traced else 0
        rows = host.loaders if cause == StragglerCause.INPUT else host.spans_after(time)
        if cause == StragglerCause.HOST_PAUSE and (holder := find_holder(timeline, time)):
            rows = np.append(holder.inner, rows)
        change = Change(host=time, host_factor=1 - longer / total if total else 1)
        yield Explanation(cause, round(extra_ns), None, rows, change)


@dataclass(frozen=True)
class Imbalance:
    excess_ns: float  # Per step, how much more the busiest rank computes than the mean.
    rows: Ints  # The rank's work, with that which most exceeds the mean first.
    change: Change | None  # Gives the rank the mean work of each step. None on a CPU.


def find_imbalance(
    model: ReplayModel, comparison: RankComparison, timeline: RankTimeline
) -> Imbalance | None:
    """Finds work that is uneven within each step, though no one rank is always the busiest."""
    peers = [t for t in model.timelines if comparison.are_peers(t.rank, timeline.rank)]
    if len(peers) < 2 or not (model.ranks[0].instance >= 0).any():
        return None
    if timeline.rank in comparison.expert_loads(model):
        return None
    loads = [peer.workload for peer in peers]
    time = np.array([load.ns_by_step for load in loads])
    busiest = time.argmax(0)
    # The same work at different speeds is noise, or a slow device.
    extremes = enumerate(zip(busiest, time.argmin(0), strict=True))
    unmatched = np.array([_unmatched_ns(loads[a], loads[b], step) for step, (a, b) in extremes])
    differs = unmatched > _MIN_EXPLAINED_SHARE * (time.max(0) - time.min(0))
    mean = time.mean(0)
    excess = float(((time.max(0) - mean) * differs).mean())
    if excess < _MIN_IMBALANCE_STEP_SHARE * model.step_ns or count_distinct(busiest[differs]) < 2:
        return None
    work = timeline.workload
    factor = np.where(differs, mean / np.maximum(work.ns_by_step, 1), 1)[work.step]
    rows = work.rows[np.argsort(work.duration * (factor - 1), kind="stable")]
    change = None if timeline.window.on_cpu else Change(work=work.rows, work_factor=factor)
    return Imbalance(excess, rows, change)


def _unmatched_ns(own: ComputeWork, peer: ComputeWork, step: int) -> float:
    """The time of the calls in one step that the peer has no match for in that step."""
    in_step = own.step == step
    keys, key, calls = np.unique(own.fingerprints[in_step], return_inverse=True, return_counts=True)
    theirs = Counter(peer.fingerprints[peer.step == step].tolist())
    unmatched = np.maximum(1 - np.array([theirs[each] for each in keys.tolist()]) / calls, 0)
    return float(own.duration[in_step] @ unmatched[key])
