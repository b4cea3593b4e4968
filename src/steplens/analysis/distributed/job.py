"""The steps and collective calls of all ranks of a run, matched across the ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from statistics import median_high, median_low
from typing import TypeVar

import numpy as np

from steplens.analysis.distributed import matching
from steplens.analysis.distributed.matching import CaptureSummary, CollectiveCalls, TracedGroup
from steplens.analysis.selection import counted_steps, in_steps
from steplens.core import arrays
from steplens.core.arrays import MISSING, NONE, Flags, Floats, Ints, take_or
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.units import plural
from steplens.core.versions import Self
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import Phase, Steps
from steplens.taxonomy.communication import POINT_TO_POINT, SYNCHRONIZING

_Result = TypeVar("_Result")

# Matching this many calls takes about 1.5 GB.
MAX_CALLS = 4_000_000
# Of the time in collectives, the share that may lack a rank before transfer counts as unknown.
_MAX_INCOMPLETE_SHARE = 0.1
# A step that takes more than this many times the median is a stall.
_MAX_STEADY_RATIO = 1.5


@dataclass(frozen=True)
class Matches:
    group: Ints  # For each call, its stated or inferred group: a position in the job's `groups`.
    instance: Ints  # For each call, a number that all calls of one collective share, or NONE.
    clocks: matching.ClockOffsets
    groups_inferred: bool


@dataclass(frozen=True)
class DistributedJob:
    """All ranks of a run. Lists have an item per capture, and columns a value per call."""

    dataset: Dataset
    summaries: list[CaptureSummary]
    calls: CollectiveCalls
    groups: list[TracedGroup]  # The first is `UNNAMED`.
    operation: Text

    @classmethod
    def of(cls, dataset: Dataset, calls: bool | None = None) -> Self:
        """Reads each capture once. By default, calls are read only if there are several ranks."""
        return cls.with_work(dataset, _do_nothing, calls)[0]

    @classmethod
    def with_work(
        cls, dataset: Dataset, work: Callable[[Part, Tables], _Result], calls: bool | None = None
    ) -> tuple[Self, list[_Result]]:
        """Like `of`, and also returns `work` of each capture, which is done while it is loaded."""
        is_wanted = len(dataset.ranks) > 1 if calls is None else calls
        max_calls = max(MAX_CALLS // len(dataset.parts), 1) if is_wanted else 0
        found = dataset.map(partial(_read_capture, work, dataset.steps, max_calls))
        summaries, own_calls, results = map(list, zip(*found, strict=True))
        del found
        return cls(dataset, summaries, *_concat_calls(summaries, own_calls)), results

    # Steps.

    @cached_property
    def _steps_kept(self) -> int | None:
        """For how many steps every capture has its calls. None if no capture was cut."""
        return min((each.steps_kept for each in self.summaries if each.steps_kept), default=None)

    @cached_property
    def steps(self) -> list[Steps]:
        """The steps of each capture that averages are taken over."""
        every = (summary.steps for summary in self.summaries)
        chosen = [steps.filter(in_steps(steps.step, self.dataset.steps)) for steps in every]
        for at, kept in enumerate(counted_steps(chosen, self.part_rank.tolist())):
            if last := self._steps_kept:
                numbers = arrays.sorted_unique(chosen[at].step[kept])
                kept &= np.isin(chosen[at].step, numbers[-last:])
            chosen[at] = chosen[at].filter(kept)
        return chosen

    @cached_property
    def first_job_steps(self) -> list[Steps]:
        """`steps` for the captures of the first job that has any, and none for other jobs."""
        pairs = list(zip(self.dataset.parts, self.steps, strict=True))
        first = next((part.job for part, steps in pairs if len(steps)), 0)
        return [steps if part.job == first else steps.take(np.arange(0)) for part, steps in pairs]

    @cached_property
    def steady_steps(self) -> list[Steps]:
        """`steps` without stalls, such as a wait for a profiler that starts late.

        A figure per step is taken over these, so that it fits the median step beside it. A step is
        a stall on all ranks or on none, since the rank that causes it may show nothing.
        """
        lengths = [steps.duration_ns for steps in self.steps]
        ratios = defaultdict(list)
        for parts in arrays.equal_runs(self.part_rank):
            usual = median_low(np.concatenate(lengths[parts]).tolist() or [1])
            for at in range(parts.start, parts.stop):
                for step, length in zip(self.steps[at].step, lengths[at], strict=True):
                    ratios[self.dataset.parts[at].capture, step].append(length / max(usual, 1))
        stalls = {key for key, own in ratios.items() if median_high(own) > _MAX_STEADY_RATIO}
        kept = [
            steps.take(np.flatnonzero([(part.capture, step) not in stalls for step in steps.step]))
            for part, steps in zip(self.dataset.parts, self.steps, strict=True)
        ]
        for parts in arrays.equal_runs(self.part_rank):
            if not any(map(len, kept[parts])):
                kept[parts] = self.steps[parts]
        return kept

    @cached_property
    def step_ns(self) -> int:
        """The median step of all ranks."""
        lengths = np.concatenate([steps.duration_ns for steps in self.steps])
        return int(median_high(lengths.tolist() or [0]))

    @cached_property
    def step_counts(self) -> Counter[int]:
        return self._count_by_rank(self.steps)

    @cached_property
    def steady_counts(self) -> Counter[int]:
        return self._count_by_rank(self.steady_steps)

    def _count_by_rank(self, chosen: list[Steps]) -> Counter[int]:
        counts = Counter[int]()
        for part, steps in zip(self.dataset.parts, chosen, strict=True):
            counts[part.rank] += arrays.count_distinct(steps.step)
        return counts

    # Ranks and groups.

    @cached_property
    def part_rank(self) -> Ints:
        """The rank of each capture."""
        return np.array([part.rank for part in self.dataset.parts], np.int32)

    @cached_property
    def world_size(self) -> int | None:
        return max((part.info.world_size or 0 for part in self.dataset.parts), default=0) or None

    @cached_property
    def descriptions(self) -> dict[TracedGroup, str]:
        return {group: text for each in self.summaries for group, text in each.declared.items()}

    # Calls.

    def rows_of(self, part: int) -> slice:
        """The calls of one capture."""
        bounds = np.array([part, part + 1], self.calls.part.dtype)
        return slice(*np.searchsorted(self.calls.part, bounds).tolist())

    @cached_property
    def rank(self) -> Ints:
        return self.part_rank[self.calls.part]

    @cached_property
    def duration(self) -> Ints:
        return self.calls.end - self.calls.start

    @cached_property
    def is_p2p(self) -> Flags:
        return self.operation.is_in(*POINT_TO_POINT)

    @cached_property
    def synchronizes(self) -> Flags:
        """ROCm's generic kernel does not name its operation, but nearly always synchronizes."""
        return self.operation.is_in(*SYNCHRONIZING) | (self.operation.codes < 0)

    @cached_property
    def has_backward(self) -> bool:
        return bool((self.calls.phase == Phase.BACKWARD).any())

    @cached_property
    def is_counted(self) -> Flags:
        return self.is_in_steps(self.steps)

    @cached_property
    def is_steady(self) -> Flags:
        return self.is_in_steps(self.steady_steps)

    def is_in_steps(self, chosen: list[Steps]) -> Flags:
        found = np.zeros(len(self.rank), bool)
        for own in arrays.equal_runs(self.calls.part):
            found[own] = np.isin(self.calls.step[own], chosen[self.calls.part[own.start]].step)
        return found

    def group_sizes(self) -> Ints:
        """The number of ranks in each call, or 0.

        A call with no group has the size that all groups share, or the world's if none is named.
        """
        sizes = np.array([group.size for group in self.groups])
        if len(self.groups) == 1:
            sizes[0] = self.world_size or 0
        elif len(distinct := arrays.sorted_unique(sizes[sizes > 1])) == 1:
            sizes[0] = distinct[0]
        return np.where(self.is_p2p, 2, sizes[self.matches.group])

    def payloads(self) -> Ints:
        """The bytes of the whole, unsharded tensor, as nccl-tests counts them, or MISSING."""
        given = self.calls.in_bytes
        size = self.group_sizes()
        gathered = np.where((size > 0) & (given != MISSING), given * size, MISSING)
        whole = np.where(self.operation.is_in("all_gather", "gather"), gathered, given)
        return np.maximum(whole, np.where(self.is_p2p | (whole < 0), self.calls.out_bytes, MISSING))

    def bus_factors(self) -> Floats:
        """How many times each byte crosses the slowest link, or NaN if that is not known."""
        size = self.group_sizes()
        share = np.where(size > 0, (size - 1) / np.maximum(size, 1), np.nan)
        factors = np.where(self.operation.codes < 0, np.nan, 1.0)
        sharded = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
        factors = np.where(self.operation.is_in(*sharded), share, factors)
        return np.where(self.operation.is_in("all_reduce"), 2 * share, factors)

    # Matching.

    @cached_property
    def matches(self) -> Matches:
        """Matches calls by order, aligns the clocks, then matches the rest by their end times."""
        calls = self.calls
        group = calls.group
        align = partial(matching.align_clocks, calls, self.synchronizes, len(self.summaries))
        if not calls.is_timed.any():
            unmatched = np.full(len(group), NONE)
            return Matches(group, unmatched, align(unmatched), False)
        # Jobs that ran at once name their groups alike, and share no collective.
        job = np.array([part.job for part in self.dataset.parts], np.int32)[calls.part]
        job_group = arrays.group_ids(job, group)[0] if job.any() else group
        capture = np.array([part.capture for part in self.dataset.parts], np.int32)[calls.part]
        by_order = matching.match_by_order(calls, self.rank, capture, job_group, self.operation)
        unnamed = (group == 0) & ~self.is_p2p
        is_ambiguous = unnamed.any() and len({g.ranks for g in self.groups if g.size > 1}) > 1
        if is_ambiguous:
            inferred = matching.infer_groups(calls, self.rank, by_order, unnamed, self.groups)
            group = np.where(inferred >= 0, inferred, group)
            by_order = np.where(by_order >= 0, arrays.group_ids(by_order, group)[0], NONE)
            by_order = matching.drop_unmatched(by_order)
        clocks = align(by_order)
        kind, _ = arrays.group_ids(job, group, self.operation.codes)
        end = calls.end - clocks.offset[calls.part]
        instance = matching.match_by_end(by_order, calls.part, kind, end, self.synchronizes)
        if (instance >= 0).sum() > (by_order >= 0).sum():
            clocks = align(instance)
        earliest = calls.start - (clocks.offset + clocks.error)[calls.part]
        latest = calls.end - (clocks.offset - clocks.error)[calls.part]
        instance = matching.drop_impossible(instance, earliest, latest, self.operation)
        return Matches(group, instance, clocks, bool(is_ambiguous))

    @cached_property
    def last_arrival(self) -> Ints:
        """The call that each one waited for, or NONE: the shortest of its collective."""
        instance = self.matches.instance
        rows = np.flatnonzero(instance >= 0)
        size = int(instance.max(initial=0)) + 1
        shortest = take_or(rows, arrays.group_argmax(instance[rows], -self.duration[rows], size))
        return take_or(shortest.astype(np.int32), instance)

    @cached_property
    def transfer(self) -> Ints:
        """Each call's time without waiting: the duration on the rank that arrived last."""
        return np.where(self.last_arrival >= 0, self.duration[self.last_arrival], self.duration)

    @cached_property
    def has_all_ranks(self) -> Flags:
        """For each call, whether the traces of all ranks that take part in it are here.

        If not, its `transfer` may include a wait for a rank that is absent.
        """
        instance = self.matches.instance
        is_enough = np.bincount(instance + 1, minlength=1)[instance + 1] >= self.group_sizes()
        # A simulation includes the effects of all its ranks, whichever of them it writes.
        return np.asarray((instance >= 0) & (is_enough | self.dataset.parts[0].info.is_modelled))

    def is_transfer_known(self, rows: Ints) -> bool:
        """Whether enough of these calls are whole to split their time into wait and transfer."""
        is_whole = self.has_all_ranks[rows]
        time = self.duration[rows]
        return bool(is_whole.any() and time[~is_whole].sum() <= _MAX_INCOMPLETE_SHARE * time.sum())

    def truncation_notes(self) -> Notes:
        notes = Notes()
        if kept := self._steps_kept:
            notes.info(
                "last_steps",
                f"with so many collectives, ranks are compared in the last {plural(kept, 'step')} "
                "of each capture; choose others with --steps",
            )
        return notes

    def notes(self) -> Notes:
        """Notes on how far the collectives could be matched."""
        notes = self.truncation_notes()
        if len(self.dataset.ranks) > 1 and self.calls.is_timed.any():
            is_alone = np.array([group.size == 1 for group in self.groups])[self.matches.group]
            notes.info(
                "unpaired_collectives",
                "{n} {collective has|collectives have} no counterpart on another rank here, so "
                "waiting is not told from transfer there",
                int(np.count_nonzero((self.matches.instance < 0) & self.is_counted & ~is_alone)),
            )
        if self.matches.groups_inferred:
            notes.info(
                "groups_inferred", "collectives name no group, so groups are inferred from timing"
            )
        is_partial = len(self.dataset.ranks) < (self.world_size or 0)
        if self.calls.is_timed.any() and is_partial and not self.dataset.parts[0].info.is_modelled:
            notes.warn(
                "waits_unknown",
                "a wait for a rank that is not here cannot be told from transfer, and such a rank "
                "cannot be named; pass the traces of all ranks",
            )
        return notes


def _do_nothing(part: Part, tables: Tables) -> None:
    """The work of `DistributedJob.of`. A lambda could not be sent to a worker."""


def _read_capture(
    work: Callable[[Part, Tables], _Result], steps: NumberSet | None, max_calls: int, part: Part
) -> tuple[CaptureSummary, CollectiveCalls, _Result]:
    tables = part.load()
    summary, calls = matching.summarize_capture(tables, steps, max_calls)
    # Every job counts its ranks from 0, while the run counts on from one job to the next.
    if first_rank := part.job:

        def shift(group: TracedGroup) -> TracedGroup:
            return replace(group, ranks=tuple(rank + first_rank for rank in group.ranks))

        declared = {shift(group): text for group, text in summary.declared.items()}
        summary = replace(summary, groups=list(map(shift, summary.groups)), declared=declared)
        calls = replace(calls, peer=np.where(calls.peer >= 0, calls.peer + first_rank, calls.peer))
    return summary, calls, work(part, tables)


def _concat_calls(
    summaries: list[CaptureSummary], calls: list[CollectiveCalls]
) -> tuple[CollectiveCalls, list[TracedGroup], Text]:
    """Joins the captures' calls, and numbers captures, groups and operations across all of them."""
    named = {group for summary in summaries for group in (*summary.groups, *summary.declared)}
    named.discard(matching.UNNAMED)
    groups = [matching.UNNAMED, *sorted(named, key=lambda g: (g.name, tuple(g.ranks), g.size))]
    operations = sorted({name for summary in summaries for name in summary.operations})
    position = {group: at for at, group in enumerate(groups)}
    for at, summary in enumerate(summaries):
        own = calls[at]
        codes = np.array(list(map(operations.index, summary.operations)), np.int32)
        group = np.array([position[each] for each in summary.groups], np.int32)[own.group]
        operation = take_or(codes, own.operation)
        calls[at] = replace(own, part=own.part + at, group=group, operation=operation)
    joined = CollectiveCalls.concat(calls)
    return joined, groups, Text(joined.operation, operations)
