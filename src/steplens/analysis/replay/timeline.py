"""One rank's part of the graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steplens.analysis.activity import Activity, activity_of
from steplens.analysis.replay.excerpt import Excerpt
from steplens.analysis.replay.graph import Edges, Tie
from steplens.analysis.replay.host import SHORTEST_PAUSE, Host
from steplens.analysis.replay.streams import Streams, nodes_of
from steplens.analysis.replay.waits import Waits, find_waits
from steplens.analysis.replay.workload import Workload
from steplens.core.arrays import MISSING, NONE, Ints, distinct, follow, greatest, group_ids, runs
from steplens.core.intervals import Intervals, holding
from steplens.core.units import US
from steplens.store.schema import Events, Kind, Steps

# What a call costs when there is nothing to wait for.
_BARE_CALL = 4 * US


@dataclass(frozen=True, eq=False)
class Timeline:
    """Its nodes are the starts and ends of work, then times on the host, then those of steps."""

    rank: int
    capture: int
    excerpt: Excerpt

    @property
    def events(self) -> Events:
        return self.excerpt.events

    @property
    def steps(self) -> Steps:
        return self.excerpt.tables.steps

    @cached_property
    def host(self) -> Host:
        return Host(self.excerpt)

    @cached_property
    def streams(self) -> Streams:
        return Streams(self.excerpt)

    @cached_property
    def waits(self) -> Waits:
        return find_waits(self.host, self.streams)

    @cached_property
    def waiting(self) -> Intervals:
        return Intervals.covering(self.waits.start, self.waits.end)

    @cached_property
    def pauses(self) -> Intervals:
        """Garbage collections, and long stretches with no op in which the host awaits nothing."""
        start, end = self.host.quiet
        is_long = end - start >= SHORTEST_PAUSE
        silent = Intervals.covering(start[is_long], end[is_long]) - self.waiting
        return silent | self.excerpt.time_of(self.host.collections)

    @cached_property
    def activities(self) -> dict[str, Activity]:
        devices = self.steps.device.compacted().values
        return {device: activity_of(self.excerpt.tables, device) for device in devices}

    @cached_property
    def computing(self) -> Ints:
        """Compute kernels; on a CPU, the outermost ops that compute."""
        if not self.excerpt.on_cpu:
            return self.events.of_kind(Kind.KERNEL)
        ops = self.host.working_ops
        return self.excerpt.topmost(ops[self.excerpt.holder(ops, self.host.loaders) < 0])

    @cached_property
    def computing_time(self) -> Intervals:
        return self.excerpt.time_of(self.computing)

    @cached_property
    def workload(self) -> Workload:
        return Workload.of(self.excerpt, self.computing)

    def per_step(self, total: float | np.number[Any]) -> float:
        return float(total) / len(self.excerpt.step_numbers)

    @cached_property
    def lost_launches(self) -> Ints:
        """Launches whose kernel the profiler did not record."""
        events, launch = self.events, self.events.launch[self.streams.rows]
        has_work = self.excerpt.flags(launch[launch >= 0])
        inner = events.parent[launch[launch >= 0]]
        has_work[inner[inner >= 0]] = True
        calls = self.host.calls
        return calls.compress((events.kind[calls] == Kind.LAUNCH) & ~has_work[calls])

    @cached_property
    def host_times(self) -> Ints:
        steps, waits, issued = self.steps, self.waits, self.streams.issued
        times = np.concatenate([issued[issued != MISSING], steps.start_ns])
        markers = [steps.host_start_ns, steps.host_end_ns]
        times = np.concatenate([times, *markers])
        return distinct(np.concatenate([self._outside_waits(times), waits.start, waits.end]))

    def _outside_waits(self, times: Ints) -> Ints:
        """A wait is one edge, so what another thread does meanwhile counts from its start."""
        wait = holding(self.waits.start, self.waits.end, times)
        return np.where(wait >= 0, follow(self.waits.start, wait), times)

    def host_nodes(self, times: Ints) -> Ints:
        at = np.searchsorted(self.host_times, self._outside_waits(times))
        return np.where(times != MISSING, 2 * len(self.streams.rows) + at, NONE)

    @cached_property
    def step_starts(self) -> Ints:
        """The node at which each step starts. It ends at the next one."""
        first = 2 * len(self.streams.rows) + len(self.host_times)
        return first + 2 * np.arange(len(self.steps))

    @cached_property
    def measured(self) -> Ints:
        work = np.column_stack([self.streams.start, self.streams.end]).ravel()
        steps = np.column_stack([self.steps.start_ns, self.steps.end_ns]).ravel()
        return np.concatenate([work, self.host_times, steps])

    @cached_property
    def edges(self) -> Edges:
        on_device = self.streams.edges(self.host_nodes(self.streams.issued))
        return Edges.joined([*on_device, *self._host_edges(), *self._step_edges()])

    def _host_edges(self) -> list[Edges]:
        waits, times = self.waits, self.host_times
        nodes = 2 * len(self.streams.rows) + np.arange(len(times))
        ended = self.streams.end[waits.awaited]
        last = greatest(waits.wait, ended, len(waits.start))
        length, after = waits.end - waits.start, waits.end - ended[last]
        # A call keeps the time that it took once the work was done.
        delay, call = np.diff(times), np.full(len(times) - 1, NONE)
        at = np.searchsorted(times, waits.start)
        delay[at], call[at] = np.minimum(np.maximum(after, _BARE_CALL), length), waits.call
        wake = np.full(len(ended), _BARE_CALL)
        wake[last[after < length]] = after[after < length]
        return [
            Edges.of(Tie.HOST, nodes[:-1], nodes[1:], delay, call),
            Edges.of(
                Tie.SYNC,
                nodes_of(waits.awaited, end=True),
                nodes[at + 1][waits.wait],
                wake,
                waits.call[waits.wait],
            ),
        ]

    def _step_edges(self) -> list[Edges]:
        """A step starts after its marker and earlier work, and ends after its marker and work."""
        steps, starts, streams = self.steps, self.step_starts, self.streams
        edges = [
            Edges.of(Tie.ORDER, self.host_nodes(steps.host_start_ns), starts),
            Edges.of(Tie.ORDER, starts, starts + 1),
            Edges.of(Tie.ORDER, self.host_nodes(steps.host_end_ns), starts + 1),
        ]
        events, rows = self.events, streams.rows
        origin = follow(events.start_ns, events.origin_of(rows), MISSING)
        stream_device = self.excerpt.tables.tracks.device.take(events.track[rows])
        for device in runs(steps.device.codes):
            own = starts[device]
            edges.append(Edges.of(Tie.FINISH, own[:-1] + 1, own[1:]))
            label = steps.device[device.start] or ""
            is_own = stream_device.where(label.__eq__)
            edges.append(self._after_older_work(device.start, np.flatnonzero(is_own)))
            work = np.flatnonzero(is_own & (origin != MISSING))
            begun = steps.host_start_ns[device]
            step = holding(begun, steps.host_end_ns[device], origin[work])
            node = np.where(origin[work] < begun[0], own[0], follow(own + 1, step))
            node[streams.end[work] > follow(self.measured, node, 0)] = NONE
            group, first = group_ids(node, events.track[rows[work]])
            last = greatest(group, streams.end[work], len(first))
            edges.append(Edges.of(Tie.FINISH, nodes_of(work[last], end=True), node[last]))
        return edges

    def _after_older_work(self, step: int, work: Ints) -> Edges:
        """A device's first step starts when the work from before it ends, launched or not.

        If no work ends there, the trace lacks that work, and the step keeps its distance from
        its marker.
        """
        steps = self.steps.take(np.array([step]))
        node = self.step_starts[[step]]
        older = work[self.streams.end[work] == steps.start_ns[0]]
        if len(older):
            return Edges.of(Tie.FINISH, nodes_of(older[:1], end=True), node)
        lead = steps.start_ns - steps.host_start_ns
        return Edges.of(Tie.ORDER, self.host_nodes(steps.host_start_ns), node, lead)
