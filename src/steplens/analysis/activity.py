"""When a device computes, communicates and copies."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.analysis.blocked import blocked_time
from steplens.core.arrays import Ints, runs
from steplens.core.intervals import NEVER, Intervals
from steplens.core.trees import nearest
from steplens.store.capture import Tables
from steplens.store.schema import HOST, Events, Kind, Steps, among


@dataclass(frozen=True)
class Work:
    """Some events, sorted by start."""

    start: Ints
    end: Ints
    phase: Ints

    @classmethod
    def of(cls, events: Events, rows: Ints) -> "Work":
        rows = rows[np.argsort(events.start_ns.take(rows), kind="stable")]
        return cls(*events.spans(rows), events.phase.take(rows))

    @cached_property
    def time(self) -> Intervals:
        return Intervals.covering(self.start, self.end)

    def time_in(self, phase: int) -> Intervals:
        rows = np.flatnonzero(self.phase == int(phase))
        return Intervals.covering(self.start.take(rows), self.end.take(rows))


@dataclass(frozen=True)
class Activity:
    compute: Work
    communication: Work
    copies: Work

    @cached_property
    def compute_or_communication(self) -> Intervals:
        return self.compute.time | self.communication.time

    @cached_property
    def busy(self) -> Intervals:
        return self.compute_or_communication | self.copies.time

    def idle(self, steps: Steps) -> Intervals:
        """The part of this device's steps in which it does nothing."""
        return steps.device_time() - self.busy


def activity_of(tables: Tables, device: str) -> Activity:
    events = tables.events
    if device == HOST:
        collectives = events.of_kind(Kind.HOST_COLLECTIVE)
        return Activity(
            _host_compute(events), Work.of(events, collectives), Work.of(events, collectives[:0])
        )
    rows = events.work_on(tables.tracks, device)
    kind = events.kind.take(rows)
    kinds = ([Kind.KERNEL], [Kind.COLLECTIVE], [Kind.COPY, Kind.MEMSET])
    return Activity(*(Work.of(events, rows[among(kind, *each)]) for each in kinds))


def compute_time(tables: Tables, device: str) -> Intervals:
    """`activity_of(...).compute.time`, without the cost of the rest."""
    events = tables.events
    if device == HOST:
        return _host_compute(events).time
    rows = events.work_on(tables.tracks, device)
    return Intervals.covering(*events.spans(rows[among(events.kind[rows], Kind.KERNEL)]))


def _host_compute(events: Events) -> Work:
    """The ops, cut into pieces where their thread is blocked on a collective."""
    ops = _computing_ops(events)
    blocked = blocked_time(events)
    if not (blocked and len(ops)):
        return Work.of(events, ops)
    pieces = []
    for thread in runs(events.track[ops]):
        rows = ops[thread]
        start, end = events.spans(rows)
        phase = events.phase[rows]
        waiting = blocked.get(int(events.track[rows[0]]), NEVER)
        is_cut = waiting.length_within(start, end) > 0
        pieces.append((start[~is_cut], end[~is_cut], phase[~is_cut]))
        for each in np.unique(phase[is_cut]):
            chosen = is_cut & (phase == each)
            left = Intervals.covering(start[chosen], end[chosen]) - waiting
            pieces.append((left.starts, left.ends, np.full(len(left.starts), each)))
    start, end, phase = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = np.argsort(start, kind="stable")
    return Work(start[order], end[order], phase[order])


def _computing_ops(events: Events) -> Ints:
    """Ops outside the loader, less those that add nothing because another op holds them."""
    ops = events.of_kind(Kind.OP)
    is_loader = among(events.kind, Kind.LOADER)
    if is_loader.any():
        ops = ops[nearest(events.parent, is_loader, ops) < 0]
    parent = events.parent.take(ops)
    held = events.has_parent_of(ops, Kind.OP)
    return ops.compress(~held | (events.spans(ops)[1] > events.spans(parent)[1]))
