"""Instants, and the delays between them. An instant comes when the last of its causes allows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Self

import numpy as np

from steplens.core.arrays import MISSING, NONE, Ints, greatest

# The delay of a dependency that has been taken away.
CUT = MISSING // 2
_QUICK_ROUNDS = 16


class Tie(IntEnum):
    """Why one instant follows another. Where two are equally binding, the later one counts."""

    ORDER = 0
    """Takes no time, as from a step's last work to its end."""
    HOST = 1
    LAUNCH = 2
    STREAM = 3
    OTHER_STREAM = 4
    SYNC = 5
    ARRIVAL = 6
    TRANSFER = 7
    WORK = 8
    FINISH = 9
    """`ORDER`, but preferred: a step that ends with its work is held up by that work."""


@dataclass(frozen=True)
class Edges:
    source: Ints
    target: Ints
    delay: Ints
    tie: Ints
    event: Ints
    """The work or the waiting call that the edge belongs to, or none."""

    @classmethod
    def of(
        cls, tie: Tie, source: Ints, target: Ints, delay: Ints | int = 0, event: Ints | int = NONE
    ) -> Self:
        """Leaves out those with an end that is none."""
        columns = (np.broadcast_to(c, len(source)) for c in (source, target, delay, tie, event))
        edges = cls(*(column.astype(np.int64) for column in columns))
        return edges.take(np.flatnonzero((source >= 0) & (target >= 0)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def take(self, rows: Ints) -> Self:
        return type(self)(*(getattr(self, f.name).take(rows) for f in fields(self)))

    def moved(self, offset: int) -> Self:
        return replace(self, source=self.source + offset, target=self.target + offset)


class Graph:
    """Edges come with the delay that is usual for their kind.

    The cause that came last in the recording takes the delay that was really seen. No other
    keeps its recorded gap: that was slack, and a replay may use it up.
    """

    def __init__(self, measured: Ints, edges: Edges) -> None:
        place = _topological_places(measured, edges)
        key = place[edges.target] * len(Tie) + edges.tie
        forward = np.flatnonzero(place[edges.source] < place[edges.target])
        order = forward[np.argsort(key[forward], kind="stable")]
        self.measured, self.edges = measured, edges.take(order)
        source, target = self.edges.source, self.edges.target
        gap = measured[target] - measured[source]
        self.delay = np.minimum(self.edges.delay, gap)
        binding = greatest(target, self.delay - gap, len(measured))
        self._earliest = np.where(binding < 0, measured, CUT).tolist()
        binding = binding[binding >= 0]
        self.unexplained = np.zeros(len(gap), np.int64)
        """How much longer than usual a binding edge took."""
        self.unexplained[binding] = gap[binding] - self.delay[binding]
        self.delay += self.unexplained
        self._ends = source.tolist(), target.tolist()

    def times(self, delay: Ints) -> Ints:
        """When every instant comes. One without a cause stays where it was recorded."""
        times = self._earliest.copy()
        for source, target, later in zip(*self._ends, delay.tolist(), strict=True):
            if (time := times[source] + later) > times[target]:
                times[target] = time
        return np.array(times, np.int64)

    def binding(self, times: Ints, delay: Ints) -> Ints:
        """For each instant, the edge that decided it, or none."""
        tight = np.flatnonzero(times[self.edges.source] + delay == times[self.edges.target])
        found = np.full(len(times), NONE)
        found[self.edges.target[tight]] = tight
        return found

    def chains(self, times: Ints, delay: Ints, ends: Ints, since: Ints) -> list[Ints]:
        """The binding edges back from each end, until they reach a time or run out of causes."""
        binding, clock, sources = self.binding(times, delay).tolist(), times.tolist(), self._ends[0]
        chains: list[Ints] = []
        for node, limit in zip(ends.tolist(), since.tolist(), strict=True):
            chain = []
            while clock[node] > limit and (edge := binding[node]) >= 0:
                chain.append(edge)
                node = sources[edge]
            chains.append(np.array(chain, np.int64))
        return chains


def _topological_places(measured: Ints, edges: Edges) -> Ints:
    """Causes first. Time alone will not do: clocks tie and err, and kernels overlap."""
    place = np.empty(len(measured), np.int64)
    place[np.argsort(measured, kind="stable")] = np.arange(len(measured)) * (_QUICK_ROUNDS + 1)
    for _ in range(_QUICK_ROUNDS):
        if not len(early := np.flatnonzero(place[edges.target] <= place[edges.source])):
            return place
        np.maximum.at(place, edges.target[early], place[edges.source[early]] + 1)
    return _by_search(measured, edges)


def _by_search(measured: Ints, edges: Edges) -> Ints:
    """For when much is out of order. Some edge of each cycle is left pointing backwards."""
    by_target = np.argsort(edges.target, kind="stable")
    bounds = np.searchsorted(edges.target[by_target], np.arange(len(measured) + 1))
    sources, cursor, last = edges.source[by_target].tolist(), bounds.tolist(), bounds[1:].tolist()
    seen, order = bytearray(len(measured)), []
    for root in np.argsort(measured, kind="stable").tolist():
        if seen[root]:
            continue
        seen[root], stack = 1, [root]
        while stack:
            node = stack[-1]
            at, end = cursor[node], last[node]
            while at < end and seen[sources[at]]:
                at += 1
            if at < end:
                cursor[node], seen[sources[at]] = at, 1
                stack.append(sources[at])
            else:
                order.append(stack.pop())
    place = np.empty(len(order), np.int64)
    place[order] = np.arange(len(order))
    return place
