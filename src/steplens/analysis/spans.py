"""The tree of ops and annotations, with the host and device time of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.arrays import Ints, follow, renumbering, sums
from steplens.core.trees import levels, nearest, subtree_sums
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, NAMED_SPANS, Events, among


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
        return subtree_sums(self.parent, self._launched(self.events.of_kind(*DEVICE_WORK)))
