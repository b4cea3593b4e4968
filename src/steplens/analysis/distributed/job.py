"""The ranks of a run side by side."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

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
    sketches_of,
)
from steplens.analysis.distributed.clocks import Clocks, align
from steplens.core.arrays import NONE, Flags, Ints, follow, greatest, group_ids, runs
from steplens.core.notes import Notes
from steplens.store.columns import Text
from steplens.store.dataset import Dataset
from steplens.store.schema import Steps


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

    @classmethod
    def of(cls, dataset: Dataset, calls: bool | None = None) -> Self:
        """By default one rank's calls are left unread: they have nothing to be compared with."""
        return cls(
            dataset, sketches_of(dataset, len(dataset.ranks) > 1 if calls is None else calls)
        )

    @cached_property
    def steps(self) -> list[Steps]:
        """The steps of each capture that count."""
        return counted_steps(self.dataset, self.sketches)

    @cached_property
    def step_counts(self) -> Counter[int]:
        """By rank."""
        counts = Counter[int]()
        for part, steps in zip(self.dataset.parts, self.steps, strict=True):
            counts[part.rank] += len(np.unique(steps.step))
        return counts

    @cached_property
    def calls(self) -> Calls:
        return Calls.joined([sketch.calls for sketch in self.sketches])

    @cached_property
    def part_rank(self) -> Ints:
        return np.array([part.rank for part in self.dataset.parts])

    @cached_property
    def rank(self) -> Ints:
        return self.part_rank[self.calls.part]

    @cached_property
    def capture(self) -> Ints:
        return np.array([part.capture for part in self.dataset.parts])[self.calls.part]

    @cached_property
    def operation(self) -> Text:
        return Text.of(chain.from_iterable(sketch.operation for sketch in self.sketches))

    @cached_property
    def is_transfer(self) -> Flags:
        return self.operation.where(POINT_TO_POINT.__contains__)

    @cached_property
    def synchronises(self) -> Flags:
        """ROCm's generic kernel does not name its operation, but is nearly always one of these."""
        return self.operation.where(SYNCHRONISING.__contains__) | (self.operation.codes < 0)

    @cached_property
    def is_counted(self) -> Flags:
        found = np.zeros(len(self.rank), bool)
        for own in runs(self.calls.part):
            found[own] = np.isin(self.calls.step[own], self.steps[self.calls.part[own.start]].step)
        return found

    @cached_property
    def world_size(self) -> int | None:
        return max((part.info.world_size or 0 for part in self.dataset.parts), default=0) or None

    @cached_property
    def descriptions(self) -> dict[Group, str]:
        return {group: text for sketch in self.sketches for group, text in sketch.declared.items()}

    @cached_property
    def groups(self) -> list[Group]:
        used = {group for sketch in self.sketches for group in sketch.groups}
        return [UNNAMED, *sorted((used | self.descriptions.keys()) - {UNNAMED})]

    @cached_property
    def matches(self) -> Matches:
        calls, place = self.calls, {group: at for at, group in enumerate(self.groups)}
        group = np.concatenate(
            [np.array([place[g] for g in s.groups], np.int64)[s.group] for s in self.sketches]
        )
        if not calls.is_timed.any():
            alone = np.full(len(group), NONE)
            return Matches(group, alone, self._aligned(alone), False)
        instance = matching.by_order(calls, self.rank, self.capture, group, self.operation)
        unnamed = (group == 0) & ~self.is_transfer
        is_open = unnamed.any() and len({g.ranks for g in self.groups if g.size > 1}) > 1
        if is_open:
            likely = matching.likeliest_groups(calls, self.rank, instance, unnamed, self.groups)
            group = np.where(likely >= 0, likely, group)
            instance = matching.shared(np.where(instance >= 0, group_ids(instance, group)[0], NONE))
        clocks = self._aligned(instance)
        kind, _ = group_ids(group, self.operation.codes)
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
    def arrival(self) -> Ints:
        """When each call started, on the clock that its collective shares."""
        return self.calls.start - self.matches.clocks.offset[self.calls.part]

    @cached_property
    def duration(self) -> Ints:
        return self.calls.end - self.calls.start

    @cached_property
    def transfer(self) -> Ints:
        """The shortest duration on any rank, which is that of the one that waited for nobody."""
        instance = self.matches.instance
        rows = np.flatnonzero(instance >= 0)
        shortest = follow(rows, greatest(instance[rows], -self.duration[rows], len(instance)))
        return np.where(instance >= 0, self.duration[shortest[instance]], self.duration)

    def notes(self) -> Notes:
        """On how far the collectives could be paired."""
        notes, matches = Notes(), self.matches
        if len(self.dataset.ranks) > 1:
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
        if len(self.rank) and len(self.dataset.ranks) < (self.world_size or 0):
            notes.warn(
                "waits_unknown",
                "a wait for a rank that is not here counts as transfer, and such a rank cannot "
                "be named; pass the traces of all ranks",
            )
        return notes
