"""The dependency graph: nodes are instants, and an edge is the least delay between two of them.

A node's time is the latest `time[source] + delay` over its incoming edges. The edge that decides
it is called binding; the others have slack.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from enum import IntEnum

import numpy as np

from steplens.core.arrays import MISSING, NONE, Ints, group_argmax
from steplens.core.records import dataclass
from steplens.core.trees import relax
from steplens.core.versions import Self

# The delay of a removed edge: so far below zero that it never binds, yet safe to add to a time.
CUT = MISSING // 2
_MAX_REORDER_ROUNDS = 16


class EdgeKind(IntEnum):
    """Why one instant follows another. Of two edges that bind equally, the higher value wins."""

    ORDER = 0  # Only an ordering, as from a step's start to its end.
    HOST = 1  # The host runs from one instant to its next.
    LAUNCH = 2  # From a launch call to the start of its work.
    STREAM = 3  # From the end of some work to the start of the next on its stream.
    OTHER_STREAM = 4  # From the end of some work to the start of work that waits for it.
    SYNC = 5  # From the end of some work to the end of the host's wait for it.
    ARRIVAL = 6  # From a rank's entry into a collective to the instant when all have entered.
    TRANSFER = 7  # From that instant to the end of the collective on one rank.
    WORK = 8  # From the start of a kernel, copy or collective to its end.
    FINISH = 9  # Like ORDER, but wins ties: a step that ends with its work was held up by it.


@dataclass(frozen=True)
class Edges:
    """A table with a row per edge."""

    source: Ints
    target: Ints
    delay: Ints
    kind: Ints
    event: Ints  # The work or the blocking call that the edge belongs to, or NONE.

    @classmethod
    def of(
        cls,
        kind: EdgeKind,
        source: Ints,
        target: Ints,
        delay: Ints | int = 0,
        event: Ints | int = NONE,
    ) -> Self:
        """Builds edges of one kind, and drops those whose source or target is NONE."""
        columns = (np.broadcast_to(c, len(source)) for c in (source, target, delay, kind, event))
        edges = cls(*(column.astype(np.int64) for column in columns))
        return edges.take(np.flatnonzero((source >= 0) & (target >= 0)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def take(self, rows: Ints) -> Self:
        return type(self)(*(getattr(self, f.name).take(rows) for f in fields(self)))

    def shift(self, offset: int) -> Self:
        return replace(self, source=self.source + offset, target=self.target + offset)


class DependencyGraph:
    """Edges in topological order, with delays fitted so that they give the recorded times.

    `measured` is the recorded time of each node, and `edges` carry the usual delay for their kind.
    A node's binding edge is stretched to the gap that was really seen, and `unexplained` says by
    how much. The other edges keep their usual delay: the rest of their gap was slack, which a
    replay may use up.
    """

    def __init__(self, measured: Ints, edges: Edges) -> None:
        position = _topological_positions(measured, edges)
        key = position[edges.target] * len(EdgeKind) + edges.kind
        forward = np.flatnonzero(position[edges.source] < position[edges.target])
        self.measured = measured
        self.edges = edges = edges.take(forward[np.argsort(key[forward], kind="stable")])
        gap = measured[edges.target] - measured[edges.source]
        self.delay = np.minimum(edges.delay, gap)
        binding = group_argmax(edges.target, self.delay - gap, len(measured))
        self._earliest = np.where(binding < 0, measured, CUT)
        binding = binding[binding >= 0]
        self.unexplained = np.zeros(len(gap), np.int64)
        self.unexplained[binding] = gap[binding] - self.delay[binding]
        self.delay += self.unexplained

    def times(self, delay: Ints) -> Ints:
        """The time of every node, given each edge's delay. A node with no cause does not move."""
        times = self._earliest.copy()
        relax(self.edges.source, self.edges.target, np.ascontiguousarray(delay, np.int64), times)
        return times

    def binding_paths(self, times: Ints, delay: Ints, ends: Ints, since: Ints) -> list[Ints]:
        """For each node in `ends`, the binding edges that lead back from it to its `since` time."""
        tight = np.flatnonzero(times[self.edges.source] + delay == times[self.edges.target])
        decided_by = np.full(len(times), NONE)
        decided_by[self.edges.target[tight]] = tight
        # A view gives plain integers without converting the many that no path visits.
        binding, clock, sources = (each.data for each in (decided_by, times, self.edges.source))
        paths: list[Ints] = []
        for node, limit in zip(ends.tolist(), since.tolist(), strict=True):
            path = []
            while clock[node] > limit and (edge := binding[node]) >= 0:
                path.append(edge)
                node = sources[edge]
            paths.append(np.array(path, np.int64))
        return paths


def _topological_positions(measured: Ints, edges: Edges) -> Ints:
    """A sort key for each node that puts causes first.

    Recorded time is nearly one, but clocks tie and err, and kernels overlap. So nodes start in
    order of time, spaced apart, and each round moves those that are too early behind their causes.
    """
    spaced = np.arange(len(measured)) * (_MAX_REORDER_ROUNDS + 1)
    position = np.empty(len(measured), np.int64)
    position[np.argsort(measured, kind="stable")] = spaced
    for _ in range(_MAX_REORDER_ROUNDS):
        if not len(early := np.flatnonzero(position[edges.target] <= position[edges.source])):
            return position
        np.maximum.at(position, edges.target[early], position[edges.source[early]] + 1)
    return _depth_first_positions(measured, edges)


def _depth_first_positions(measured: Ints, edges: Edges) -> Ints:
    """The slow fallback. It leaves one edge of each cycle pointing backwards, to be dropped."""
    by_target = np.argsort(edges.target, kind="stable")
    bounds = np.searchsorted(edges.target[by_target], np.arange(len(measured) + 1)).tolist()
    sources = edges.source[by_target].tolist()
    cursor = bounds.copy()
    seen = bytearray(len(measured))
    order = []
    for root in np.argsort(measured, kind="stable").tolist():
        stack = [] if seen[root] else [root]
        while stack:
            node = stack[-1]
            seen[node] = 1
            at = cursor[node]
            end = bounds[node + 1]
            while at < end and seen[sources[at]]:
                at += 1
            if at < end:
                cursor[node] = at
                stack.append(sources[at])
            else:
                order.append(stack.pop())
    position = np.empty(len(order), np.int64)
    position[order] = np.arange(len(order))
    return position
