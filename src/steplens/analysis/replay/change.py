"""What a replay does differently."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from steplens.analysis.replay.graph import CUT, Edges, Tie
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import Floats, Ints, follow
from steplens.core.intervals import NEVER, Intervals


def _nothing() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Change:
    """For one timeline. A factor multiplies a duration: 0 is free, and 0.5 twice as fast."""

    host: Intervals = NEVER
    host_factor: float = 0
    work: Ints = field(default_factory=_nothing)
    work_factor: Floats | float = 0
    removed: Ints = field(default_factory=_nothing)
    """Work that no longer runs, so it waits for no other rank and has no latency."""
    unwaited: Ints = field(default_factory=_nothing)
    """Runtime calls that no longer wait for the device."""

    @classmethod
    def of_compute(cls, timeline: Timeline, rows: Ints, factor: float) -> Self:
        """For kernels, or on a CPU for ops."""
        if timeline.excerpt.on_cpu:
            return cls(host=timeline.excerpt.time_of(rows), host_factor=factor)
        return cls(work=rows, work_factor=factor)

    def host_factors(self, starts: Ints, ends: Ints) -> Floats:
        """The mean factor of each stretch of host time."""
        covered = self.host.length_within(starts, ends) / np.maximum(ends - starts, 1)
        return np.asarray(1 - (1 - self.host_factor) * covered)

    def applied(self, timeline: Timeline, edges: Edges, delay: Ints, measured: Ints) -> Ints:
        """The new delays of the timeline's edges. `measured` is on its own clock."""
        tie, factor = edges.tie, np.ones(len(delay))
        if len(self.host.starts):
            own = np.flatnonzero((tie == Tie.HOST) | ((tie == Tie.SYNC) & (delay > 0)))
            factor[own] = self.host_factors(
                measured[edges.source[own]], measured[edges.target[own]]
            )
        by_event = np.ones(len(timeline.events))
        by_event[self.work] = self.work_factor
        runs = (tie == Tie.WORK) | (tie == Tie.TRANSFER)
        # Work that overlaps the one before it gains less from the overlap as it shrinks.
        scaled = np.flatnonzero(runs | ((tie == Tie.STREAM) & (delay < 0)))
        factor[scaled] = follow(by_event, edges.event[scaled], 1)
        is_removed = follow(timeline.excerpt.flags(self.removed), edges.event, False)
        factor[is_removed] = 0
        is_unwaited = follow(timeline.excerpt.flags(self.unwaited), edges.event, False)
        is_cut = (is_removed & (tie == Tie.TRANSFER)) | (is_unwaited & (tie == Tie.SYNC))
        return np.where(is_cut | (delay == CUT), CUT, np.rint(delay * factor).astype(np.int64))
