"""Cuts the steps of one device into slices, and gives each the one event that it is spent on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.analysis.op_names import WAITING_OP
from steplens.core.arrays import NONE, Flags, Ints, distinct, follow, runs, split_by
from steplens.core.intervals import NEVER, Intervals, holding, paint
from steplens.store.nesting import climb_to
from steplens.store.schema import RUNTIME_CALLS, Events, Kind, Phase, among
from steplens.taxonomy.calls import BLOCKING, call_pattern

_BLOCKING = call_pattern(*BLOCKING)
_MAX_STREAMS = 8


@dataclass(frozen=True)
class Slices:
    """Nothing starts or ends within a slice. An owner is a row of the events, or none."""

    events: Events
    spans: Ints
    """Host spans, in the table's order."""
    work: Ints
    """The device's kernels, collectives and copies."""
    step_start: Ints
    step_end: Ints
    more_cuts: Ints
    on_host: bool

    @cached_property
    def _cuts(self) -> tuple[Ints, Ints, Ints]:
        times = [self.step_start, self.step_end, self.more_cuts]
        cuts = distinct(
            np.concatenate([*self.events.spans(np.append(self.spans, self.work)), *times])
        )
        step = paint(cuts, self.step_start, self.step_end, np.arange(len(self.step_start)), NONE)
        inside = np.flatnonzero(step >= 0)
        return cuts[inside], cuts[inside + 1] - cuts[inside], step[inside]

    @property
    def start(self) -> Ints:
        return self._cuts[0]

    @property
    def length(self) -> Ints:
        return self._cuts[1]

    @property
    def step(self) -> Ints:
        return self._cuts[2]

    @cached_property
    def device_owner(self) -> Ints:
        """Compute hides communication, which hides copies; a busier stream hides the others."""
        events, kind = self.events, self.events.kind[self.work]
        kernels = self.work[kind == Kind.KERNEL]
        streams = split_by(kernels, events.track[kernels])
        streams.sort(key=lambda rows: -events.duration_ns[rows].sum())
        layers = [
            *streams[:_MAX_STREAMS],
            np.concatenate([kernels[:0], *streams[_MAX_STREAMS:]]),
            self.work[kind == Kind.COLLECTIVE],
            self.work[among(kind, Kind.COPY, Kind.MEMSET)],
        ]
        return self._topmost(map(self._earliest_of, filter(len, layers)))

    @cached_property
    def host_owner(self) -> Ints:
        """An op that works, else a collective, else the span that only holds others."""
        events, kind = self.events, self.events.kind[self.spans]
        working, around = np.full((2, len(self.start)), NONE)
        for thread in self._threads():
            # Only while it lives: DataParallel starts new threads for every pass.
            start, end = events.spans(thread)
            alive = slice(*np.searchsorted(self.start, [start[0], end.max()]))
            owner = self._innermost(thread, self.start[alive])
            np.copyto(working[alive], owner, where=(working[alive] < 0) & self._works(owner))
            np.copyto(around[alive], owner, where=around[alive] < 0)
        collectives = self._earliest_of(self.spans[kind == Kind.HOST_COLLECTIVE])
        owner = self._topmost([working, collectives, around])
        return np.where(events.kind[owner] == Kind.STEP, NONE, owner)

    @cached_property
    def is_queued(self) -> Flags:
        """Idle, in a gap that began with the next work already launched."""
        gaps = self._gaps
        covered = self._pending.length_within(gaps.starts, gaps.ends)
        return self._within(gaps.take(covered == gaps.ends - gaps.starts))

    @cached_property
    def drained_by(self) -> Ints:
        """For an idle slice, the blocking call that was under way when the gap began."""
        calls, gaps = self._blocking, self._gaps
        call = follow(calls, holding(*self.events.spans(calls), gaps.starts))
        return paint(self.start, gaps.starts, gaps.ends, call, NONE)

    @cached_property
    def is_shadowed(self) -> Flags:
        """Busy with work that neither the host nor the end of the step waits for."""
        pending, (start, end) = self._pending, self.events.spans(self._blocking)
        awaited = Intervals.covering(
            np.append(start, self.step_end - 1), np.append(end, self.step_end)
        )
        unawaited = pending.take(~awaited.touches(pending.starts, pending.ends))
        return self._within(unawaited if len(self.spans) else NEVER)

    @cached_property
    def _gaps(self) -> Intervals:
        steps = Intervals.covering(self.step_start, self.step_end)
        return steps - Intervals.covering(*self.events.spans(self.work))

    @cached_property
    def _pending(self) -> Intervals:
        """When some work has been launched and has not ended."""
        start, end = self.events.spans(self.work)
        launch = self.events.launch[self.work]
        issued = np.where(launch >= 0, self.events.spans(launch)[1], start)
        return Intervals.covering(np.minimum(issued, start), end)

    @cached_property
    def _blocking(self) -> Ints:
        calls = self.spans[among(self.events.kind[self.spans], *RUNTIME_CALLS)]
        calls = calls.compress(self.events.name.take(calls).where(_BLOCKING.search))
        return calls[np.argsort(self.events.start_ns[calls], kind="stable")]

    def _within(self, time: Intervals) -> Flags:
        ones = np.ones(len(time.starts), np.int8)
        return np.asarray(paint(self.start, time.starts, time.ends, ones, 0), bool)

    def _threads(self) -> Iterator[Ints]:
        """Autograd's first, as the loop's only waits for it; then the loop's; then any helpers."""
        events = self.events
        rows = self.spans[events.kind[self.spans] != Kind.HOST_COLLECTIVE]
        ranked = []
        for thread in (rows[own] for own in runs(events.track[rows])):
            kind = events.kind[thread]
            is_loop, launches = Kind.STEP in kind, Kind.LAUNCH in kind
            is_autograd = launches and (events.phase[thread] == Phase.BACKWARD).all()
            computes = self.on_host and Kind.OP in kind
            ranked.append(((is_autograd and not is_loop, is_loop, launches or computes), thread))
        ranked.sort(key=lambda each: (each[0], len(each[1])), reverse=True)
        yield from (thread for at, (roles, thread) in enumerate(ranked) if any(roles) or not at)

    def _works(self, owner: Ints) -> Flags:
        kind = follow(self.events.kind, owner, Kind.STEP)
        waits = self.events.name.take(owner).where(WAITING_OP.search)
        return among(kind, Kind.LOADER, *RUNTIME_CALLS) | (among(kind, Kind.OP) & ~waits)

    def _innermost(self, thread: Ints, times: Ints) -> Ints:
        start = self.events.start_ns[thread]
        until = np.append(start[1:], self.step_end[-1:].clip(start[-1]))
        return climb_to(self.events, paint(times, start, until, thread, NONE), times + 1)

    def _earliest_of(self, rows: Ints) -> Ints:
        """Of events that overlap, the one that started first."""
        rows = rows[np.argsort(self.events.start_ns[rows], kind="stable")]
        start, end = self.events.spans(rows)
        end = np.maximum.accumulate(end)
        np.maximum(start[1:], end[:-1], out=start[1:])
        return paint(self.start, start, end, rows, NONE)

    def _topmost(self, layers: Iterable[Ints]) -> Ints:
        found = np.full(len(self.start), NONE)
        for layer in layers:
            np.copyto(found, layer, where=found < 0)
        return found
