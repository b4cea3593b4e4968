"""Cuts the steps of one device into slices, and finds the one event that each is spent on."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, equal_runs, sorted_unique, split_by, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals, window_index, window_values
from steplens.store.nesting import climb_to
from steplens.store.schema import RUNTIME_CALLS, Events, Kind, Phase, Steps, among
from steplens.taxonomy.tags import BLOCKING, Tag

_MAX_RANKED_STREAMS = 8


class StepSlices:
    """The pieces of time within which nothing starts or ends, in order.

    `spans` are the sorted host spans, `work` is the device's kernels, collectives and copies, and
    `cuts` are further times to cut at. Columns have a value per slice. An owner is an event.
    """

    def __init__(
        self, events: Events, spans: Ints, work: Ints, steps: Steps, cuts: Ints, on_host: bool
    ) -> None:
        self.events = events
        self.spans = spans
        self.work = work
        self.steps = steps
        self.on_host = on_host
        times = [*events.spans(np.append(spans, work)), steps.start_ns, steps.end_ns, cuts]
        cuts = sorted_unique(np.concatenate(times))
        step = window_values(cuts, steps.start_ns, steps.end_ns, np.arange(len(steps)), NONE)
        inside = np.flatnonzero(step >= 0)
        self.start = cuts[inside]
        self.length = cuts[inside + 1] - self.start
        self.step = step[inside]
        self._idle = steps.device_time() - events.time_of(work)

    @cached_property
    def device_owner(self) -> Ints:
        """Compute hides communication, which hides copies. A busier stream hides the others."""
        kind = self.events.kind[self.work]
        kernels = self.work[kind == Kind.KERNEL]
        streams = split_by(kernels, self.events.track[kernels])
        streams.sort(key=lambda rows: -self.events.duration_ns[rows].sum())
        layers = [
            *streams[:_MAX_RANKED_STREAMS],
            np.concatenate([kernels[:0], *streams[_MAX_RANKED_STREAMS:]]),
            self.work[kind == Kind.COLLECTIVE],
            self.work[among(kind, Kind.COPY, Kind.MEMSET)],
        ]
        return self._coalesce(map(self._earliest_running, filter(len, layers)))

    @cached_property
    def host_owner(self) -> Ints:
        """An op that does work, or else a collective, or else a span that only wraps others."""
        events = self.events
        working, wrapping = np.full((2, len(self.start)), NONE)
        for thread in self._threads():
            # Only while the thread lives: DataParallel starts new threads for every pass.
            start, end = events.spans(thread)
            alive = slice(*np.searchsorted(self.start, [start[0], end.max()]))
            times = self.start[alive]
            until = np.append(start[1:], self.steps.end_ns[-1:].clip(start[-1]))
            owner = climb_to(events, window_values(times, start, until, thread, NONE), times + 1)
            kind = take_or(events.kind, owner, Kind.STEP)
            works = among(kind, Kind.OP) & ~events.has_tag(owner, Tag.WRAPPER_OP)
            works |= among(kind, Kind.LOADER, *RUNTIME_CALLS)
            np.copyto(working[alive], owner, where=(working[alive] < 0) & works)
            np.copyto(wrapping[alive], owner, where=wrapping[alive] < 0)
        collectives = self.spans[events.kind[self.spans] == Kind.HOST_COLLECTIVE]
        owner = self._coalesce([working, self._earliest_running(collectives), wrapping])
        return np.where(events.kind[owner] == Kind.STEP, NONE, owner)

    @cached_property
    def is_queued(self) -> Flags:
        """True in an idle gap that began with the next work already launched."""
        gaps = self._idle
        covered = self._pending.length_within(gaps.starts, gaps.ends)
        return self._within(gaps.take(covered == gaps.ends - gaps.starts))

    @cached_property
    def drained_by(self) -> Ints:
        """In an idle gap, the blocking call that was under way when the gap began."""
        calls = self._blocking_calls
        call = take_or(calls, window_index(*self.events.spans(calls), self._idle.starts))
        return window_values(self.start, self._idle.starts, self._idle.ends, call, NONE)

    @cached_property
    def is_host_paced(self) -> Flags:
        """True under work that neither the host nor the end of the step waits for."""
        start, end = self.events.spans(self._blocking_calls)
        step_end = self.steps.end_ns
        waits = Intervals.union_of(np.append(start, step_end - 1), np.append(end, step_end))
        unawaited = self._pending.take(~waits.overlaps(self._pending.starts, self._pending.ends))
        return self._within(unawaited if len(self.spans) else NO_INTERVALS)

    @cached_property
    def _pending(self) -> Intervals:
        """The time in which some work has been launched and has not ended."""
        start, end = self.events.spans(self.work)
        launch = self.events.launch[self.work]
        issued = np.where(launch >= 0, self.events.spans(launch)[1], start)
        return Intervals.union_of(np.minimum(issued, start), end)

    @cached_property
    def _blocking_calls(self) -> Ints:
        calls = self.spans[among(self.events.kind[self.spans], *RUNTIME_CALLS)]
        calls = self.events.with_tag(calls, *BLOCKING)
        return calls[np.argsort(self.events.start_ns[calls], kind="stable")]

    def _within(self, time: Intervals) -> Flags:
        ones = np.ones(len(time.starts), np.int8)
        return np.asarray(window_values(self.start, time.starts, time.ends, ones, 0), bool)

    def _threads(self) -> list[Ints]:
        """The spans by thread: autograd's, as the loop only waits for it; the loop's; helpers."""
        events = self.events
        rows = self.spans[events.kind[self.spans] != Kind.HOST_COLLECTIVE]
        ranked = []
        for thread in (rows[own] for own in equal_runs(events.track[rows])):
            kind = events.kind[thread]
            is_loop = Kind.STEP in kind
            is_autograd = Kind.LAUNCH in kind and (events.phase[thread] == Phase.BACKWARD).all()
            works = Kind.LAUNCH in kind or (self.on_host and Kind.OP in kind)
            ranked.append(((is_autograd and not is_loop, is_loop, works), thread))
        ranked.sort(key=lambda each: (each[0], len(each[1])), reverse=True)
        return [thread for at, (roles, thread) in enumerate(ranked) if any(roles) or not at]

    def _earliest_running(self, rows: Ints) -> Ints:
        """For each slice, the first to start of these events that are running, or NONE."""
        rows = rows[np.argsort(self.events.start_ns[rows], kind="stable")]
        start, end = self.events.spans(rows)
        end = np.maximum.accumulate(end)
        np.maximum(start[1:], end[:-1], out=start[1:])
        return window_values(self.start, start, end, rows, NONE)

    def _coalesce(self, layers: Iterable[Ints]) -> Ints:
        """For each slice, the owner in the first layer that has one."""
        found = np.full(len(self.start), NONE)
        for layer in layers:
            np.copyto(found, layer, where=found < 0)
        return found
