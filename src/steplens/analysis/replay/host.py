"""The host as one line of work.

The loop's thread and autograd's take turns, so they are merged. A thread that runs beside them,
such as a prefetcher, keeps pace with them and holds nothing up.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.analysis.op_names import AUTOGRAD_NODE, COMPILING, WAITING_OP
from steplens.analysis.replay.excerpt import Excerpt
from steplens.core.arrays import NONE, Ints, distinct, follow, runs
from steplens.core.intervals import NEVER, Intervals
from steplens.core.units import MS, US
from steplens.store.schema import FRAMES, HOST_SPANS, RUNTIME_CALLS, Kind, Phase, among
from steplens.taxonomy.calls import Call, call_pattern

_MAX_OVERLAP = 0.1
_QUERY = call_pattern(Call.QUERY)
_COLLECTION = re.compile(r"^(Python )?GC\b|^gc\.collect|^garbage.collect", re.IGNORECASE)
SHORTEST_PAUSE = 2 * MS
_SHORTEST_QUIET = 50 * US


@dataclass(frozen=True)
class Host:
    excerpt: Excerpt

    @cached_property
    def spans(self) -> Ints:
        """The spans on the threads that drive the step."""
        events = self.excerpt.events
        rows = events.of_kind(*(kind for kind in HOST_SPANS if kind != Kind.HOST_COLLECTIVE))
        threads = [rows[thread] for thread in runs(events.track[rows])]

        # TensorFlow names a launch after its kernel, so only the link tells it.
        launches = self.excerpt.flags(events.launch[events.launch >= 0])
        launches |= events.kind == Kind.LAUNCH

        def importance(thread: Ints) -> tuple[bool, int, int]:
            kind = events.kind[thread]
            return bool((kind == Kind.STEP).any()), int(launches[thread].sum()), len(thread)

        chosen, busy, has_ops = [rows[:0]], NEVER, False
        for thread in sorted(threads, key=importance, reverse=True):
            kind = events.kind[thread]
            # A thread that polls is waiting, so another may take its turn meanwhile.
            is_busy = among(kind, Kind.OP, *RUNTIME_CALLS)
            is_busy &= ~events.name.take(thread).where(_QUERY.search)
            own = self.excerpt.time_of(thread[is_busy])
            overlap = busy.length_within(own.starts, own.ends).sum()
            drives = launches[thread].any() or (events.phase[thread] == Phase.BACKWARD).all()
            takes_turns = drives and overlap <= _MAX_OVERLAP * own.length
            # A runtime such as XLA's computes on a pool of threads, which the loop waits for.
            is_pool = self.excerpt.on_cpu and len(chosen) > 1 and not has_ops and Kind.OP in kind
            has_ops |= len(chosen) == 1 and Kind.OP in kind
            if (
                len(chosen) == 1
                or takes_turns
                or is_pool
                or self._is_only_autograd(thread, len(chosen))
            ):
                chosen.append(thread)
                busy |= own
        return np.sort(np.concatenate(chosen))

    def _is_only_autograd(self, thread: Ints, position: int) -> bool:
        """An op on the loop's thread may call `backward`, and then holds all of this thread."""
        return position == 2 and bool(len(self.excerpt.matching(AUTOGRAD_NODE, thread[:100])))

    @cached_property
    def calls(self) -> Ints:
        """The outermost runtime calls, in order of time."""
        events = self.excerpt.events
        rows = self.spans[among(events.kind[self.spans], *RUNTIME_CALLS)]
        parent = events.parent[rows]
        rows = rows[(parent < 0) | ~among(events.kind[parent], *RUNTIME_CALLS)]
        rows = rows[events.start_ns[rows] >= self.excerpt.start]
        return rows[np.argsort(events.start_ns[rows], kind="stable")]

    @cached_property
    def cuts(self) -> Ints:
        """The times at which the innermost span changes."""
        steps = self.excerpt.tables.steps
        markers = [steps.host_start_ns, steps.host_end_ns]
        times = np.concatenate([*self.excerpt.events.spans(self.spans), *markers])
        return distinct(times.clip(self.excerpt.start, self.excerpt.host_end))

    def spans_at(self, times: Ints) -> Ints:
        """The innermost span at each time, or none."""
        events = self.excerpt.events
        ends = events.start_ns + events.duration_ns
        found = np.full(len(times), NONE)
        for thread in runs(events.track[self.spans]):
            rows = self.spans[thread]
            own = follow(rows, np.searchsorted(events.start_ns[rows], times, side="right") - 1)
            climbing = np.flatnonzero(own >= 0)
            while len(climbing := climbing[ends[own[climbing]] <= times[climbing]]):
                own[climbing] = events.parent[own[climbing]]
                climbing = climbing[own[climbing] >= 0]
            newer = (found < 0) | (events.start_ns[own] >= events.start_ns[found])
            found = np.where((own >= 0) & newer, own, found)
        return found

    @cached_property
    def quiet(self) -> tuple[Ints, Ints]:
        """The stretches in which nothing starts or ends, outside any op that does work."""
        start, end = self.cuts[:-1], self.cuts[1:]
        is_long = (end - start >= _SHORTEST_QUIET) | (end == self.excerpt.host_end)
        start, end = start[is_long], end[is_long]
        events, owners = self.excerpt.events, self.spans_at(start)
        kind = follow(events.kind, owners, Kind.STEP)
        is_quiet = among(kind, Kind.STEP, Kind.ANNOTATION, Kind.SPAN)
        is_quiet |= (kind == Kind.OP) & events.name.take(owners).where(WAITING_OP.search)
        is_quiet &= ~self.loading.holds(start)
        return start[is_quiet], end[is_quiet]

    @cached_property
    def working_ops(self) -> Ints:
        """Not those that only hold others, or wait."""
        ops: Ints = self.spans[self.excerpt.events.kind[self.spans] == Kind.OP]
        return ops.compress(~self.excerpt.events.name.take(ops).where(WAITING_OP.search))

    @cached_property
    def is_traced(self) -> bool:
        return bool(among(self.excerpt.events.kind[self.spans], Kind.OP, *RUNTIME_CALLS).any())

    def after(self, time: Intervals) -> Ints:
        """The span that follows each stretch, for the longest stretch first."""
        starts = self.excerpt.events.start_ns
        spans = self.spans[np.argsort(starts[self.spans], kind="stable")]
        at = np.searchsorted(starts[spans], time.ends[np.argsort(time.starts - time.ends)])
        return np.asarray(spans[at[at < len(spans)]])

    @cached_property
    def loaders(self) -> Ints:
        """The outermost spans that fetch input. One that copies it to the device does not."""
        events = self.excerpt.events
        rows = self.spans[among(events.kind[self.spans], Kind.LOADER, Kind.ANNOTATION)]
        rows = rows[events.phase[rows] == Phase.INPUT]
        launches = self.excerpt.holder(events.launch[events.launch >= 0], rows)
        moves_data = np.isin(rows, launches) & (events.kind[rows] != Kind.LOADER)
        return self.excerpt.topmost(rows[~moves_data])

    @cached_property
    def loading(self) -> Intervals:
        return self.excerpt.time_of(self.loaders)

    @cached_property
    def collections(self) -> Ints:
        """Garbage collections. They hold the interpreter, whichever thread they are on."""
        rows = self.excerpt.named(_COLLECTION, *FRAMES, Kind.ANNOTATION, Kind.SPAN)
        return rows.compress(~self.excerpt.events.name.take(rows).where(COMPILING.search))
