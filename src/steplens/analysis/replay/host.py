"""The host's side of a window, as one sequence of work.

The training loop's thread and autograd's take turns, so they are merged. A thread that runs beside
them, such as a prefetcher, is taken to keep pace and to hold nothing up.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steplens.analysis.replay.window import StepWindow
from steplens.core.arrays import NONE, Flags, Ints, equal_runs, sorted_unique, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals
from steplens.core.units import US
from steplens.store.nesting import innermost_at
from steplens.store.schema import FRAMES, HOST_SPANS, RUNTIME_CALLS, Kind, Phase, among
from steplens.taxonomy.tags import Tag

# Two threads take turns if no more than this share of one's busy time overlaps the other's.
_MAX_OVERLAP_SHARE = 0.1
_MIN_QUIET_NS = 50 * US


class HostPeriods(NamedTuple):
    """Periods of host time. Unlike `Intervals`, those that touch are not merged."""

    starts: Ints
    ends: Ints

    def take(self, rows: Flags | Ints) -> "HostPeriods":
        return HostPeriods(self.starts[rows], self.ends[rows])


@dataclass(frozen=True)
class HostThreads:
    window: StepWindow

    @cached_property
    def spans(self) -> Ints:
        """The spans of the main thread and of the threads that take turns with it.

        The main thread is the one with the step markers, or else with the most launches.
        """
        window = self.window
        events = window.events
        rows = events.of_kind(*(kind for kind in HOST_SPANS if kind != Kind.HOST_COLLECTIVE))
        threads = [rows[thread] for thread in equal_runs(events.track[rows])]
        # TensorFlow names a launch after its kernel, so only the kernel's link identifies it.
        launches = window.mask(events.launch[events.launch >= 0]) | (events.kind == Kind.LAUNCH)

        def importance(thread: Ints) -> tuple[bool, int, int]:
            return Kind.STEP in events.kind[thread], int(launches[thread].sum()), len(thread)

        chosen: list[Ints] = []
        busy = NO_INTERVALS
        main_has_ops = False
        for thread in sorted(threads, key=importance, reverse=True):
            kind = events.kind[thread]
            # A thread that polls is waiting, so another may take its turn meanwhile.
            is_busy = among(kind, Kind.OP, *RUNTIME_CALLS) & ~events.has_tag(thread, Tag.QUERY)
            own = events.time_of(thread[is_busy])
            overlap = busy.length_within(own.starts, own.ends).sum()
            drives = launches[thread].any() or (events.phase[thread] == Phase.BACKWARD).all()
            takes_turns = drives and overlap <= _MAX_OVERLAP_SHARE * own.length
            if not chosen:
                main_has_ops = Kind.OP in kind
            # A runtime such as XLA's computes on a pool of threads, which the loop waits for.
            is_pool = window.on_cpu and not main_has_ops and Kind.OP in kind
            # An op on the main thread may call `backward`, and then overlaps all of autograd's.
            is_autograd = events.has_tag(thread[:100], Tag.AUTOGRAD_ENGINE).any()
            if not chosen or takes_turns or is_pool or (is_autograd and len(chosen) == 1):
                chosen.append(thread)
                busy |= own
        return np.sort(np.concatenate([rows[:0], *chosen]))

    @cached_property
    def calls(self) -> Ints:
        """The outermost runtime calls, in order of time."""
        events = self.window.events
        rows = self.spans[among(events.kind[self.spans], *RUNTIME_CALLS)]
        parent = events.parent[rows]
        rows = rows[(parent < 0) | ~among(events.kind[parent], *RUNTIME_CALLS)]
        return self.window.sort_by_start(rows[events.start_ns[rows] >= self.window.start])

    @cached_property
    def boundaries(self) -> Ints:
        """The sorted times at which a span or a step starts or ends."""
        steps = self.window.tables.steps
        times = [*self.window.events.spans(self.spans), steps.host_start_ns, steps.host_end_ns]
        return sorted_unique(np.concatenate(times).clip(self.window.start, self.window.host_end))

    def spans_at(self, times: Ints) -> Ints:
        """The innermost span at each time, or NONE. Across threads, the latest to start wins."""
        events = self.window.events
        found = np.full(len(times), NONE)
        for thread in equal_runs(events.track[self.spans]):
            span = innermost_at(events, self.spans[thread], times)
            newer = (found < 0) | (events.start_ns[span] >= events.start_ns[found])
            found = np.where((span >= 0) & newer, span, found)
        return found

    @cached_property
    def quiet(self) -> HostPeriods:
        """The gaps between boundaries that lie in no loader and in no op that does work."""
        gaps = HostPeriods(self.boundaries[:-1], self.boundaries[1:])
        is_long = gaps.ends - gaps.starts >= _MIN_QUIET_NS
        gaps = gaps.take(is_long | (gaps.ends == self.window.host_end))
        spans = self.spans_at(gaps.starts)
        kind = take_or(self.window.events.kind, spans, Kind.STEP)
        is_quiet = among(kind, Kind.STEP, Kind.ANNOTATION, Kind.SPAN)
        is_quiet |= (kind == Kind.OP) & self.window.events.has_tag(spans, Tag.WRAPPER_OP)
        return gaps.take(is_quiet & ~self.loading.contains(gaps.starts))

    @cached_property
    def working_ops(self) -> Ints:
        """The ops, without those that only wait or only wrap other ops."""
        ops: Ints = self.spans[self.window.events.kind[self.spans] == Kind.OP]
        return ops.compress(~self.window.events.has_tag(ops, Tag.WRAPPER_OP))

    @cached_property
    def is_traced(self) -> bool:
        """Whether the profiler recorded any op or runtime call."""
        return bool(among(self.window.events.kind[self.spans], Kind.OP, *RUNTIME_CALLS).any())

    def spans_after(self, time: Intervals) -> Ints:
        """The first span to start after each interval, for the longest interval first."""
        spans = self.window.sort_by_start(self.spans)
        ends = time.ends[np.argsort(time.starts - time.ends)]
        at = np.searchsorted(self.window.events.start_ns[spans], ends)
        return np.asarray(spans[at[at < len(spans)]])

    @cached_property
    def loaders(self) -> Ints:
        """The outermost spans that fetch input, without annotations that copy it to the device."""
        events = self.window.events
        rows = self.spans[among(events.kind[self.spans], Kind.LOADER, Kind.ANNOTATION)]
        rows = rows[events.phase[rows] == Phase.INPUT]
        launching = self.window.enclosing(events.launch[events.launch >= 0], rows)
        moves_data = np.isin(rows, launching) & (events.kind[rows] != Kind.LOADER)
        return self.window.outermost(rows[~moves_data])

    @cached_property
    def loading(self) -> Intervals:
        return self.window.events.time_of(self.loaders)

    @cached_property
    def garbage_collections(self) -> Ints:
        """Garbage collections on any thread, since they stop the whole interpreter."""
        return self.window.find(Tag.GARBAGE_COLLECTION, *FRAMES, Kind.ANNOTATION, Kind.SPAN)
