"""The tree of ops and annotations, with the host and device time of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.arrays import Ints, follow, renumbering, runs, sums
from steplens.core.trees import levels, nearest, subtree_sums
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, NAMED_SPANS, Events, Kind, Phase, among
from steplens.taxonomy.phases import is_backward_range


@dataclass(frozen=True)
class SpanTree:
    """Runtime calls are no part of it: a launch or a sync counts as its op's own time."""

    tables: Tables
    rows: Ints
    position: Ints
    """For each event, its position in `rows`, or none."""
    parent: Ints
    """Positions in `rows`."""

    @classmethod
    def of(cls, tables: Tables) -> "SpanTree":
        events = tables.events
        is_span = among(events.kind, *NAMED_SPANS)
        rows = np.flatnonzero(is_span)
        position = renumbering(rows, len(events))
        parent = follow(position, nearest(events.parent, is_span, events.parent.take(rows)))
        return cls(tables, rows, position, parent)

    @property
    def events(self) -> Events:
        return self.tables.events

    @cached_property
    def self_host_ns(self) -> Ints:
        """The part of each span that no child covers."""
        start, end = self.events.spans(self.rows)
        if ((end > end.take(self.parent)) & (self.parent >= 0)).any():
            for level in levels(self.parent):
                end[level] = np.minimum(end[level], end[self.parent[level]])
        children = np.flatnonzero(self.parent >= 0)
        children = children[np.argsort(self.parent.take(children), kind="stable")]
        parent, first, last = self.parent.take(children), start.take(children), end.take(children)
        # Siblings may cross, and their overlap must come off only once.
        np.maximum(first[1:], last[:-1], out=first[1:], where=parent[1:] == parent[:-1])
        return end - start - sums(parent, np.maximum(last - first, 0), len(self.rows))

    @cached_property
    def self_device_ns(self) -> Ints:
        """The device work that each span launched itself, and that is no other op's."""
        work = self.events.of_kind(*DEVICE_WORK)
        return self._launched(work[~self.tables.has_stated_op(work)])

    def _launched(self, work: Ints) -> Ints:
        owner = follow(self.position, self.events.parent.take(work))
        return sums(owner[owner >= 0], self.events.duration_ns[work[owner >= 0]], len(self.rows))

    @cached_property
    def device_ns(self) -> Ints:
        work = self.events.of_kind(*DEVICE_WORK)
        return subtree_sums(self.parent, self._launched(work) + self._launched_by_autograd(work))

    def _launched_by_autograd(self, work: Ints) -> Ints:
        """For each range around `backward()`, the work that other threads launched meanwhile."""
        events = self.events
        totals = np.zeros(len(self.rows), np.int64)
        ranges = events.of_kind(Kind.ANNOTATION)
        ranges = ranges[events.name.take(ranges).where(is_backward_range)]
        work = work[(events.phase[work] == Phase.BACKWARD) & (events.launch[work] >= 0)]
        if not (len(ranges) and len(work)):
            return totals
        launch = events.launch[work]
        for thread in runs(events.track[ranges]):
            own = ranges[thread]
            others = np.flatnonzero(events.track[launch] != events.track[own[0]])
            owner = _innermost_at(events, own, events.start_ns[launch[others]])
            durations = events.duration_ns[work[others[owner >= 0]]]
            totals += sums(self.position[owner[owner >= 0]], durations, len(self.rows))
        return totals


def _innermost_at(events: Events, spans: Ints, times: Ints) -> Ints:
    """For each time, the innermost of some spans of one thread that holds it, or none."""
    is_span = np.zeros(len(events), bool)
    is_span[spans] = True
    found = follow(spans, np.searchsorted(events.start_ns[spans], times, side="right") - 1)
    climbing = np.flatnonzero(found >= 0)
    while len(climbing := climbing[events.spans(found[climbing])[1] <= times[climbing]]):
        found[climbing] = nearest(events.parent, is_span, events.parent[found[climbing]])
        climbing = climbing[found[climbing] >= 0]
    return found
