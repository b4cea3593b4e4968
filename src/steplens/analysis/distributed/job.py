"""The ranks of a run side by side."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median_high, median_low
from typing import Self, TypeVar

import numpy as np

from steplens.analysis.distributed import matching
from steplens.analysis.distributed.calls import (
    POINT_TO_POINT,
    SYNCHRONISING,
    UNNAMED,
    Calls,
    Group,
    Sketch,
    counted_steps,
    sketch_of,
    steps_kept,
)
from steplens.analysis.distributed.clocks import Clocks, align
from steplens.core.arrays import NONE, Flags, Ints, follow, greatest, group_ids, runs
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.units import plural
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import Phase, Steps

_Result = TypeVar("_Result")

# Comparing this many takes about 1.5 GB.
MAX_CALLS = 4_000_000
# Of the time in collectives, the share that may lack a rank before transfer counts as unknown.
_MAX_UNTOLD = 0.1
# A step that takes this many times the median is a stall.
_STALL = 1.5


@dataclass(frozen=True)
class Matches:
    """A value per call."""

    group: Ints
    """Its place in `Job.groups`."""
    instance: Ints
    """Shared by the calls that are one collective; none for a call with no counterpart here."""
    clocks: Clocks
    groups_inferred: bool


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    sketches: list[Sketch]
    calls: Calls
    groups: list[Group]
    operation: Text

    @classmethod
    def of(cls, dataset: Dataset, calls: bool | None = None) -> Self:
        """By default one rank's calls are left unread: they have nothing to be compared with."""
        return cls.along_with(dataset, _nothing, calls)[0]

    @classmethod
    def along_with(
        cls, dataset: Dataset, work: Callable[[Part, Tables], _Result], calls: bool | None = None
    ) -> tuple[Self, list[_Result]]:
        """Also does other work on each capture, while it is loaded."""
        is_wanted = len(dataset.ranks) > 1 if calls is None else calls
        most = max(MAX_CALLS // len(dataset.parts), 1) * is_wanted
        found = dataset.map(partial(_of_capture, work, dataset.steps, most))
        sketches, own_calls, results = map(list, zip(*found, strict=True))
        del found
        return cls(dataset, sketches, *_joined(sketches, own_calls)), results

    @cached_property
    def steps(self) -> list[Steps]:
        """The steps of each capture that count."""
        return counted_steps(self.dataset, self.sketches)

    @cached_property
    def leading_steps(self) -> list[Steps]:
        """`steps`, but none for a capture of another job than the first that has any."""
        jobs = [part.job for part in self.dataset.parts]
        first = next((job for job, own in zip(jobs, self.steps, strict=True) if len(own)), 0)
        none = np.empty(0, np.int64)
        return [
            own if job == first else own.take(none)
            for job, own in zip(jobs, self.steps, strict=True)
        ]

    @cached_property
    def step_counts(self) -> Counter[int]:
        """By rank."""
        return self._counts(self.steps)

    def _counts(self, chosen: list[Steps]) -> Counter[int]:
        counts = Counter[int]()
        for part, steps in zip(self.dataset.parts, chosen, strict=True):
            counts[part.rank] += len(np.unique(steps.step))
        return counts

    @cached_property
    def part_rank(self) -> Ints:
        return np.array([part.rank for part in self.dataset.parts], np.int32)

    @cached_property
    def rank(self) -> Ints:
        return self.part_rank[self.calls.part]

    @property
    def capture(self) -> Ints:
        return np.array([part.capture for part in self.dataset.parts], np.int32)[self.calls.part]

    @cached_property
    def is_transfer(self) -> Flags:
        return self.operation.where(POINT_TO_POINT.__contains__)

    @cached_property
    def synchronises(self) -> Flags:
        """ROCm's generic kernel does not name its operation, but is nearly always one of these."""
        return self.operation.where(SYNCHRONISING.__contains__) | (self.operation.codes < 0)

    @cached_property
    def is_counted(self) -> Flags:
        return self._is_in(self.steps)

    def _is_in(self, chosen: list[Steps]) -> Flags:
        found = np.zeros(len(self.rank), bool)
        for own in runs(self.calls.part):
            found[own] = np.isin(self.calls.step[own], chosen[self.calls.part[own.start]].step)
        return found

    @cached_property
    def step_ns(self) -> int:
        """The median step of all ranks."""
        lengths = np.concatenate([steps.end_ns - steps.start_ns for steps in self.steps])
        return int(median_high(lengths.tolist() or [0]))

    @cached_property
    def steady_steps(self) -> list[Steps]:
        """Those of `steps` that are no stall, such as a wait for a profiler that starts late.

        A figure per step is taken over these, so that it fits the median step beside it. A step is
        a stall on all ranks or on none, since the rank that causes it may show nothing.
        """
        lengths = [steps.end_ns - steps.start_ns for steps in self.steps]
        ratios = defaultdict(list)
        for parts in runs(self.part_rank):
            usual = median_low(np.concatenate(lengths[parts]).tolist() or [1])
            for place in range(parts.start, parts.stop):
                capture = self.dataset.parts[place].capture
                for step, length in zip(self.steps[place].step, lengths[place], strict=True):
                    ratios[capture, step].append(length / max(usual, 1))
        stalls = {key for key, own in ratios.items() if median_high(own) > _STALL}
        kept = [
            steps.take(np.flatnonzero([(part.capture, step) not in stalls for step in steps.step]))
            for part, steps in zip(self.dataset.parts, self.steps, strict=True)
        ]
        for parts in runs(self.part_rank):
            if not any(map(len, kept[parts])):
                kept[parts] = self.steps[parts]
        return kept

    @cached_property
    def steady_counts(self) -> Counter[int]:
        """The number of steady steps, by rank."""
        return self._counts(self.steady_steps)

    @cached_property
    def is_steady(self) -> Flags:
        return self._is_in(self.steady_steps)

    @cached_property
    def is_whole(self) -> Flags:
        """For each call, whether every rank that takes part has it here.

        If not, no rank's time in it can be told from a wait for one that is absent.
        """
        instance = self.matches.instance
        seen = np.bincount(instance + 1, minlength=1)[instance + 1]
        sizes = np.array([group.size for group in self.groups])
        if len(self.groups) == 1:
            sizes[0] = self.world_size or 0
        is_enough = seen >= np.where(self.is_transfer, 2, sizes[self.matches.group])
        # A model has all of its ranks' effects, whichever of them it writes.
        return np.asarray((instance >= 0) & (is_enough | self.dataset.parts[0].info.is_modelled))

    def tells_transfer(self, rows: Ints) -> bool:
        """Whether enough of these calls are whole for their wait and transfer to be known."""
        is_whole = self.is_whole[rows]
        duration = self.duration[rows]
        return bool(is_whole.any() and duration[~is_whole].sum() <= _MAX_UNTOLD * duration.sum())

    @cached_property
    def world_size(self) -> int | None:
        return max((part.info.world_size or 0 for part in self.dataset.parts), default=0) or None

    @cached_property
    def descriptions(self) -> dict[Group, str]:
        return {group: text for sketch in self.sketches for group, text in sketch.declared.items()}

    @cached_property
    def matches(self) -> Matches:
        calls, group = self.calls, self.calls.group
        if not calls.is_timed.any():
            alone = np.full(len(group), NONE)
            return Matches(group, alone, self._aligned(alone), False)
        # Jobs that ran at once name their groups alike, and share no collective.
        job = np.array([part.job for part in self.dataset.parts], np.int32)[calls.part]
        own_group = group_ids(job, group)[0] if job.any() else group
        instance = matching.by_order(calls, self.rank, self.capture, own_group, self.operation)
        unnamed = (group == 0) & ~self.is_transfer
        is_open = unnamed.any() and len({g.ranks for g in self.groups if g.size > 1}) > 1
        if is_open:
            likely = matching.likeliest_groups(calls, self.rank, instance, unnamed, self.groups)
            group = np.where(likely >= 0, likely, group)
            instance = matching.shared(np.where(instance >= 0, group_ids(instance, group)[0], NONE))
        clocks = self._aligned(instance)
        kind, _ = group_ids(job, group, self.operation.codes)
        shift = clocks.offset[calls.part]
        more = matching.by_end(instance, calls.part, kind, calls.end - shift, self.synchronises)
        if (more >= 0).sum() > (instance >= 0).sum():
            clocks = self._aligned(more)
            shift = clocks.offset[calls.part]
        instance = matching.plausible(
            more, calls.start - shift, calls.end - shift, self.operation, clocks.error[calls.part]
        )
        return Matches(group, instance, clocks, bool(is_open))

    def _aligned(self, instance: Ints) -> Clocks:
        return align(self.calls, instance, self.synchronises, len(self.sketches))

    @cached_property
    def duration(self) -> Ints:
        return self.calls.end - self.calls.start

    @cached_property
    def last_call(self) -> Ints:
        """The call that each one waited for: the shortest of its collective, on any rank."""
        instance = self.matches.instance
        rows = np.flatnonzero(instance >= 0)
        size = int(instance.max(initial=0)) + 1
        shortest = follow(rows, greatest(instance[rows], -self.duration[rows], size))
        return follow(shortest.astype(np.int32), instance)

    @cached_property
    def transfer(self) -> Ints:
        """The shortest duration on any rank, which is that of the one that waited for nobody."""
        return np.where(self.last_call >= 0, self.duration[self.last_call], self.duration)

    @cached_property
    def has_backward(self) -> bool:
        return bool((self.calls.phase == Phase.BACKWARD).any())

    def rows_of(self, part: int) -> slice:
        """One capture's calls."""
        return slice(*self._bounds[part : part + 2])

    @cached_property
    def _bounds(self) -> list[int]:
        parts = np.arange(len(self.sketches) + 1, dtype=self.calls.part.dtype)
        bounds: list[int] = np.searchsorted(self.calls.part, parts).tolist()
        return bounds

    def cut_notes(self) -> Notes:
        notes = Notes()
        if kept := steps_kept(self.sketches):
            notes.inform(
                "last_steps",
                f"with so many collectives, ranks are compared in the last {plural(kept, 'step')} "
                "of each capture; choose others with --steps",
            )
        return notes

    def notes(self) -> Notes:
        """On how far the collectives could be paired."""
        notes, matches = self.cut_notes(), self.matches
        if len(self.dataset.ranks) > 1 and self.calls.is_timed.any():
            is_alone = np.array([group.size == 1 for group in self.groups])[matches.group]
            notes.inform(
                "unpaired_collectives",
                "{n} {collective has|collectives have} no counterpart on another rank here, so "
                "waiting is not told from transfer there",
                int(np.count_nonzero((matches.instance < 0) & self.is_counted & ~is_alone)),
            )
        if matches.groups_inferred:
            notes.inform(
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


def _nothing(part: Part, tables: Tables) -> None:
    return None


def _of_capture(
    work: Callable[[Part, Tables], _Result], steps: NumberSet | None, most_calls: int, part: Part
) -> tuple[Sketch, Calls, _Result]:
    tables = part.load()
    sketch, calls = sketch_of(tables, steps, most_calls)
    return *_renumbered(sketch, calls, part.job), work(part, tables)


def _renumbered(sketch: Sketch, calls: Calls, first_rank: int) -> tuple[Sketch, Calls]:
    """With the ranks of a job's groups and peers as the run numbers them."""
    if not first_rank:
        return sketch, calls

    def moved(group: Group) -> Group:
        return replace(group, ranks=tuple(rank + first_rank for rank in group.ranks))

    declared = {moved(group): text for group, text in sketch.declared.items()}
    sketch = replace(sketch, groups=list(map(moved, sketch.groups)), declared=declared)
    return sketch, replace(
        calls, peer=np.where(calls.peer >= 0, calls.peer + first_rank, calls.peer)
    )


def _joined(sketches: list[Sketch], calls: list[Calls]) -> tuple[Calls, list[Group], Text]:
    """Numbers the captures, groups and operations across the job."""
    named = {group for sketch in sketches for group in (*sketch.groups, *sketch.declared)}
    groups = [UNNAMED, *sorted(named - {UNNAMED}, key=lambda g: (g.name, tuple(g.ranks), g.size))]
    operations = sorted({name for sketch in sketches for name in sketch.operations})
    place = {group: at for at, group in enumerate(groups)}
    for at, sketch in enumerate(sketches):
        own = calls[at]
        codes = np.array(list(map(operations.index, sketch.operations)), np.int32)
        calls[at] = replace(
            own,
            part=own.part + at,
            group=np.array([place[group] for group in sketch.groups], np.int32)[own.group],
            operation=follow(codes, own.operation),
        )
    joined = Calls.joined(calls)
    return joined, groups, Text(joined.operation, operations)
