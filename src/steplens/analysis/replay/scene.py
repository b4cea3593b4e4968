"""The same steps on some ranks, joined at their collectives into one graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from steplens.analysis.replay.change import Change
from steplens.analysis.replay.graph import Edges, Graph, Tie
from steplens.analysis.replay.streams import nodes_of
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import NONE, Floats, Ints, greatest

Changes = Mapping[Timeline, Sequence[Change]]


@dataclass(frozen=True)
class Member:
    timeline: Timeline
    clock_offset: int
    call: Ints
    """For each row of its `collectives`, the row among all ranks' calls, or none."""
    instance: Ints
    """Likewise, a number that all ranks in that collective share."""
    transfer: Ints | None = None
    """Likewise, how long the collective took once the last of all ranks had come."""


@dataclass(frozen=True)
class Replay:
    delay: Ints
    times: Ints


class Scene:
    """A rank that is not in it keeps its recorded effect: it is part of each transfer's time."""

    def __init__(
        self, members: Sequence[Member], weight: float, waits_for_absent: bool = True
    ) -> None:
        self.members, self._waits_for_absent = members, waits_for_absent
        self.timelines = [member.timeline for member in members]
        self.weight = weight
        """How many of the run's steps these stand for."""

    def without_absent(self) -> "Scene":
        """As if the other ranks were never the last to come."""
        return Scene(self.members, self.weight, waits_for_absent=False)

    @cached_property
    def _first_nodes(self) -> Ints:
        return np.cumsum([0, *(len(timeline.measured) for timeline in self.timelines)])

    @cached_property
    def graph(self) -> Graph:
        first = self._first_nodes.tolist()
        measured = np.concatenate([m.timeline.measured - m.clock_offset for m in self.members])
        edges = Edges.joined(
            [t.edges.moved(at) for t, at in zip(self.timelines, first, strict=False)]
        )
        return Graph(*self._joined(measured, edges))

    def _joined(self, measured: Ints, edges: Edges) -> tuple[Ints, Edges]:
        """Gives each collective a node for the last arrival, from which its transfers count."""
        parts = []
        for member, first in zip(self.members, self._first_nodes, strict=False):
            rows = member.timeline.excerpt.tables.collectives.event[member.instance >= 0]
            starts = first + nodes_of(member.timeline.streams.number[rows], end=False)
            parts.append((member.instance[member.instance >= 0], rows, starts))
        instance, rows, starts = (np.concatenate(column) for column in zip(*parts, strict=True))
        distinct, meeting = np.unique(instance, return_inverse=True)
        last_arrival = measured[starts[greatest(meeting, measured[starts], len(distinct))]]
        hub, transfer = len(measured) + meeting, measured[starts + 1] - last_arrival[meeting]
        # The root of a broadcast, or a buffered send, may leave before the others come.
        waits = transfer >= 0
        if not self._waits_for_absent:
            alone = [m.transfer[m.instance >= 0] for m in self.members if m.transfer is not None]
            transfer = np.minimum(transfer, np.concatenate(alone))
        own_time = np.full(len(measured), np.iinfo(np.int64).max)
        own_time[starts[waits]] = transfer[waits]
        is_work = edges.tie == Tie.WORK
        delay = np.where(is_work, np.minimum(edges.delay, own_time[edges.source]), edges.delay)
        return np.append(measured, last_arrival), Edges.joined(
            [
                replace(edges, delay=delay),
                Edges.of(Tie.ARRIVAL, starts, hub),
                Edges.of(Tie.TRANSFER, np.where(waits, hub, NONE), starts + 1, transfer, rows),
            ]
        )

    @cached_property
    def edge_owner(self) -> Ints:
        """The place in `timelines` of the one that each edge leads into."""
        return np.searchsorted(self._first_nodes, self.graph.edges.target, side="right") - 1

    @cached_property
    def _own_edges(self) -> list[tuple[Ints, Edges]]:
        rows = (np.flatnonzero(self.edge_owner == at) for at in range(len(self.timelines)))
        return [(own, self.graph.edges.take(own)) for own in rows]

    def own_clock(self, place: int) -> Ints:
        """When each node was recorded, on one timeline's clock."""
        return self.graph.measured + self.members[place].clock_offset

    def nodes(self, place: int) -> slice:
        return slice(*self._first_nodes[place : place + 2])

    def step_starts(self, place: int) -> Ints:
        return np.asarray(self._first_nodes[place] + self.timelines[place].step_starts)

    def replay(self, changes: Changes) -> Replay:
        delay = self.graph.delay.copy()
        for place, timeline in enumerate(self.timelines):
            rows, edges = self._own_edges[place]
            for change in changes.get(timeline, ()):
                delay[rows] = change.applied(timeline, edges, delay[rows], self.own_clock(place))
        return Replay(delay, self.graph.times(delay))

    @cached_property
    def unchanged(self) -> Replay:
        return self.replay({})

    def lengths(self, replay: Replay, place: int) -> Ints:
        """Of one timeline's steps."""
        starts = self.step_starts(place)
        return replay.times[starts + 1] - replay.times[starts]

    def work_spans(self, replay: Replay, place: int, rows: Ints) -> tuple[Ints, Ints]:
        """When these pieces of one timeline's work start and end."""
        number = self.timelines[place].streams.number[rows]
        starts = self._first_nodes[place] + nodes_of(number, end=False)
        return replay.times[starts], replay.times[starts + 1]

    def _host_time(self, replay: Replay, place: int) -> Ints:
        """What the host needs for each step when it waits for nothing."""
        rows, edges = self._own_edges[place]
        rows, steps = rows[edges.tie == Tie.HOST], self.timelines[place].steps
        begun = self.own_clock(place)[self.graph.edges.source[rows]]
        order = np.argsort(begun)
        total = np.append(0, np.cumsum(replay.delay[rows[order]]))
        first, last = np.searchsorted(begun[order], [steps.host_start_ns, steps.host_end_ns])
        return np.asarray(total[last] - total[first])

    def gains(self, replay: Replay, place: int) -> Floats:
        """How much shorter each step would be, for good.

        A host that is ahead hides its own time only until its lead is used up, so in the long run
        no step is shorter than the host needs for it.
        """
        before, after = self.lengths(self.unchanged, place), self.lengths(replay, place)
        longest = np.maximum(before, self._host_time(self.unchanged, place))
        gains, most = before - after, longest - self._host_time(replay, place)
        steps = self.timelines[place].steps
        # A change can move time from one step to the next, so the limit is on their sum.
        excess = max(gains.sum() - most.sum(), 0) / len(steps)
        return np.asarray(gains - excess, np.float64)

    @cached_property
    def step_ns(self) -> float:
        """The mean step of the median rank. A rank whose capture starts late has a shorter one."""
        means = [(t.steps.end_ns - t.steps.start_ns).mean() for t in self.timelines]
        return float(np.median(means))
