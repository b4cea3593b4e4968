"""What a rank computed, in a form that can be held against another's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self
from zlib import crc32

import numpy as np

from steplens.analysis.replay.excerpt import Excerpt
from steplens.core.arrays import Ints, follow, group_ids, sums
from steplens.store.schema import Events, Kind

Work = tuple[str | None, ...]
"""Name, grid and shapes."""


@dataclass(frozen=True)
class Workload:
    excerpt: Excerpt
    rows: Ints
    kind: Ints
    kinds: list[Work]

    @classmethod
    def of(cls, excerpt: Excerpt, computing: Ints) -> Self:
        events, args, rows = excerpt.events, excerpt.tables.args, excerpt.in_steps(computing)
        op = rows if excerpt.on_cpu else events.parent[rows]
        columns = (
            events.name.take(rows),
            args.grid.take(events.args[rows]),
            args.shapes.take(follow(events.args, op)),
        )
        kind, firsts = group_ids(*(column.codes for column in columns))
        kinds = list(zip(*(column.take(firsts).tolist() for column in columns), strict=True))
        return cls(excerpt, rows, kind, kinds)

    @property
    def events(self) -> Events:
        return self.excerpt.events

    @property
    def steps(self) -> int:
        return len(self.excerpt.step_numbers)

    @property
    def per_step_ns(self) -> float:
        return float(self.events.duration_ns[self.rows].sum()) / self.steps

    @cached_property
    def step(self) -> Ints:
        """For each row, its step's place among the excerpt's."""
        return np.searchsorted(self.excerpt.step_numbers, self.events.step[self.rows])

    @cached_property
    def ns_by_step(self) -> Ints:
        return sums(self.step, self.events.duration_ns[self.rows], self.steps)

    @cached_property
    def fingerprints(self) -> Ints:
        """A number per row, the same on every rank for the same work."""
        return np.array([crc32(repr(kind).encode()) for kind in self.kinds], np.int64)[self.kind]

    def calls(self) -> dict[Work, float]:
        """Per step."""
        counts = np.bincount(self.kind, minlength=len(self.kinds)) / self.steps
        return dict(zip(self.kinds, counts.tolist(), strict=True))

    def undisturbed_ns(self) -> dict[Work, float]:
        """The mean duration of each kind, where no collective was taking its share of the GPU."""
        events = self.events
        communicating = self.excerpt.time_of(events.of_kind(Kind.COLLECTIVE))
        alone = ~communicating.touches(*events.spans(self.rows))
        totals = sums(self.kind[alone], events.duration_ns[self.rows[alone]], len(self.kinds))
        counts = np.bincount(self.kind[alone], minlength=len(self.kinds))
        return {self.kinds[at]: totals[at] / counts[at] for at in np.flatnonzero(counts)}
