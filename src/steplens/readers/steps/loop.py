"""What the job's loop did, in the order that the host asked for it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints, follow, group_ids, runs, sums
from steplens.core.intervals import Intervals
from steplens.core.units import MS
from steplens.readers.builder.arguments import Arg, values_among
from steplens.readers.steps.cpu_queue import CpuQueue, cpu_queue
from steplens.store.schema import (
    DEVICE_WORK,
    HOST_SPANS,
    KERNELS,
    RUNTIME_CALLS,
    Args,
    ArgValues,
    Events,
    Kind,
    Tracks,
    among,
)
from steplens.taxonomy import steps as names
from steplens.taxonomy.steps import Sign

# A thread with a smaller share of the ops runs beside the loop, as the one that pins memory does.
_MIN_THREAD_SHARE = 0.05
# An op that lasts this share of the capture is a user's range, in a file with no such category.
_WRAPPER_SHARE = 0.4
_MAX_LAUNCH_LATENCY = 5 * MS


def after_unseen_work(events: Events, launched: Ints, launches: Ints, ready: int) -> int:
    """Older work is not recorded at all if the profiler started after its launch.

    It shows only in that the first launched work starts long after it could have.
    """
    first = events.start_ns[launched].argmin()
    if (launch := launches[first]) < 0:
        return ready
    start = int(events.start_ns[launched[first]])
    possible = max(ready, int(events.start_ns[launch] + events.duration_ns[launch]))
    return start if start - possible > _MAX_LAUNCH_LATENCY else ready


@dataclass(frozen=True)
class Calls:
    """Things that the loop asked for, sorted by the time at which it did."""

    token: Ints
    """Equal for calls that do the same: a name's code, or a higher number for a graph."""
    start: Ints
    end: Ints

    @classmethod
    def in_order(cls, token: Ints, start: Ints, end: Ints) -> "Calls":
        return cls(token, start, end).take(np.argsort(start, kind="stable"))

    def __len__(self) -> int:
        return len(self.token)

    def take(self, rows: Ints | Flags | slice) -> "Calls":
        return Calls(self.token[rows], self.start[rows], self.end[rows])

    def between(self, start: int, end: int) -> "Calls":
        return self.take(slice(*np.searchsorted(self.start, [start, end])))

    def count(self, start: Ints, end: Ints) -> Ints:
        return np.searchsorted(self.start, end) - np.searchsorted(self.start, start)


@dataclass(frozen=True)
class Loop:
    """Each part is worked out when it is first needed, so good markers cost next to nothing."""

    events: Events
    tracks: Tracks
    values: ArgValues
    args: Args

    @cached_property
    def work(self) -> Ints:
        return self.events.of_kind(*DEVICE_WORK)

    @cached_property
    def origin(self) -> Ints:
        """For each piece of `work`, the host event that it goes back to, or none."""
        return self.events.origin_of(self.work)

    @cached_property
    def cpu_queue(self) -> CpuQueue:
        """Work that runs behind the loop on the host itself, as JAX's does."""
        if len(self.work) or not len(self.program_calls):
            return CpuQueue.empty()
        return cpu_queue(self.events, self.values, self.args, self.ranges)

    @cached_property
    def queued(self) -> tuple[Ints, Ints, Flags]:
        """`work`, `origin` and `is_older`, or the same of the CPU's queue."""
        if len((queue := self.cpu_queue).ops):
            return queue.ops, queue.launch, queue.launch < 0
        return self.work, self.origin, self.is_older

    @cached_property
    def has_launches(self) -> bool:
        """Whether most device work can be traced to the host. That of a TPU cannot."""
        return bool(2 * np.count_nonzero(self.origin >= 0) > np.count_nonzero(~self.is_older))

    @cached_property
    def is_older(self) -> Flags:
        """Which pieces of `work` were launched before the capture began."""
        is_launched = self.origin >= 0
        older = np.zeros(len(self.work), bool)
        if is_launched.all() or not is_launched.any():
            return older
        start = self.events.start_ns[self.work]
        streams = list(runs(self.events.track[self.work]))
        used = [stream for stream in streams if is_launched[stream].any()]
        for stream in used:
            older[stream.start : stream.start + int(is_launched[stream].argmax())] = True
        older[older] = ~self._has_recent_id(self.work[older])
        # On a stream with no launch at all, work is known to be older if it runs beside that, or
        # while the first launched work is held up.
        drained = int(self.events.spans(self.work[older])[1].max(initial=MISSING))
        launched = self.work[is_launched]
        drained = after_unseen_work(self.events, launched, self.events.launch[launched], drained)
        for stream in streams:
            if not is_launched[stream].any():
                early = stream.start + np.flatnonzero(start[stream] < drained)
                older[early] = ~self._has_recent_id(self.work[early])
        return older

    def _has_recent_id(self, rows: Ints) -> Flags:
        """An id among those of the recorded calls shows a launch that went unrecorded."""
        if not len(rows) or not len(recorded := self._call_ids):
            return np.zeros(len(rows), bool)
        wanted = np.zeros(len(self.events), bool)
        wanted[rows] = True
        found, ids = values_among(self.values, wanted, Arg.CORRELATION)
        return np.isin(rows, found[(ids > recorded.min()) & (ids < recorded.max())])

    @cached_property
    def _call_ids(self) -> Ints:
        is_call = among(self.events.kind, *RUNTIME_CALLS)
        ids = values_among(self.values, is_call, Arg.CORRELATION)[1]
        return ids[ids > 0]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """From the first to the last thing that happened, without the profiler's own spans."""
        rows = self.events.of_kind(*HOST_SPANS, Kind.MODULE, *DEVICE_WORK)
        start, end = self.events.spans(rows if len(rows) else np.arange(len(self.events)))
        return (int(start.min()), int(end.max())) if len(start) else (0, 0)

    def events_between(self, start: Ints, end: Ints) -> Ints:
        """How many events of any kind the loop starts in each stretch. Far cheaper than `calls`."""
        found = np.zeros(len(start), np.int64)
        for rows in self._own_tracks:
            first, last = np.searchsorted(self.events.start_ns[rows], [start, end])
            found += last - first
        return found

    @cached_property
    def _own_tracks(self) -> list[slice]:
        """The host's, and the devices' if their work cannot be traced to the host."""
        track = self.events.track
        bounds = np.searchsorted(track, np.arange(len(self.tracks) + 1, dtype=track.dtype))
        wanted = np.flatnonzero((self.tracks.device.codes < 0) | (not self.has_launches))
        return [slice(*bounds[at : at + 2]) for at in wanted.tolist()]

    def finish(self, times: Ints) -> Ints:
        """When all that was launched before each time had run, and no earlier than that time."""
        launched, reached = self._progress
        drained = follow(reached, np.searchsorted(launched, times) - 1, MISSING)
        return np.asarray(np.maximum(times, drained))

    @cached_property
    def _progress(self) -> tuple[Ints, Ints]:
        work, origin, is_older = self.queued
        is_launched = origin >= 0
        launched = np.where(is_launched, self.events.start_ns[origin], MISSING)
        kept = np.flatnonzero(is_launched | is_older)
        kept = kept[np.argsort(launched[kept], kind="stable")]
        return launched[kept], np.maximum.accumulate(self.events.spans(work[kept])[1])

    @cached_property
    def loading(self) -> Intervals:
        return Intervals.covering(*self.events.spans(self.events.of_kind(Kind.LOADER)))

    @cached_property
    def ranges(self) -> Ints:
        """The spans that someone named: a user, a library or a runtime."""
        return self.events.of_kind(Kind.ANNOTATION, Kind.SPAN)

    @cached_property
    def program_calls(self) -> Ints:
        """Calls of compiled XLA programs. Each is written twice, one inside the other."""
        events = self.events
        rows = self.ranges[events.name.take(self.ranges).where(names.PROGRAM_CALL.match)]
        return rows[~np.isin(events.parent[rows], rows)]

    @cached_property
    def calls(self) -> Calls:
        """The outermost ops and fetches of input, and the kernels and graphs that no op launched.

        In XLA they are the calls of programs, whose ops run later and on other threads.
        """
        if len(self.work) and not self.has_launches:
            return self.kernels
        if len(self.program_calls):
            return self.of_rows(self.program_calls)
        ops = self.of_rows(self._outer_ops())
        if not len(self.work):
            return ops if len(ops) else self.of_rows(self.events.of_kind(Kind.LAUNCH))
        bare = self._launched(~self.events.has_parent_of(self.work, Kind.OP))
        if not len(bare):
            return ops
        return Calls.in_order(
            np.append(ops.token, bare.token),
            np.append(ops.start, bare.start),
            np.append(ops.end, bare.end),
        )

    @cached_property
    def kernels(self) -> Calls:
        """Kernels at the time of their launch. The replay of a graph is one call."""
        return self._launched(np.ones(len(self.work), bool))

    @cached_property
    def replays(self) -> Calls:
        return self.kernels.take(self.kernels.token >= len(self.events.name.values))

    def of_rows(self, rows: Ints) -> Calls:
        return Calls.in_order(self.events.name.codes[rows], *self.events.spans(rows))

    def _outer_ops(self) -> Ints:
        events = self.events
        is_op = among(events.kind, Kind.OP, Kind.LOADER)
        length = int(events.start_ns.max(initial=0))
        long = np.flatnonzero(events.duration_ns > _WRAPPER_SHARE * length)
        is_op[long[events.name.take(long).where(lambda name: "::" not in name)]] = False
        is_op[long[events.kind[long] == Kind.LOADER]] = True
        rows: Ints = np.flatnonzero(is_op)
        rows = rows.compress(~follow(is_op, events.parent.take(rows), False))
        per_thread = np.bincount(events.track.take(rows))
        is_busy: Flags = per_thread >= _MIN_THREAD_SHARE * len(rows)
        return rows.compress(is_busy.take(events.track.take(rows)))

    def _launched(self, wanted: Flags) -> Calls:
        events = self.events
        wanted = wanted & among(events.kind.take(self.work), *KERNELS) & ~self.is_older
        if self.has_launches:
            wanted &= self.origin >= 0
        rows = self.work[wanted]
        devices = self.tracks.device.codes.take(events.track.take(rows))
        if len(rows) and devices.min() != devices.max():
            rows = rows[devices == np.bincount(devices).argmax()]
        if not self.has_launches:
            return self.of_rows(rows)
        origin = events.origin_of(rows)
        token = events.name.codes.take(rows).astype(np.int64)
        kept = ~events.is_replayed(rows)
        if len(replayed := np.flatnonzero(~kept)):
            replay, firsts = group_ids(origin[replayed])
            contents = sums(replay, token[replayed], len(firsts))
            graph, _ = group_ids(np.bincount(replay), contents)
            token[replayed[firsts]] = len(events.name.values) + graph
            kept[replayed[firsts]] = True
        return Calls.in_order(token[kept], *events.spans(origin[kept]))

    def signs_of(self, tokens: Ints) -> Ints:
        distinct, place = np.unique(tokens, return_inverse=True)
        known = self.events.name.values
        found = [names.signs_of(known[t]) if 0 <= t < len(known) else 0 for t in distinct.tolist()]
        return np.array(found, np.int64).take(place)

    @cached_property
    def _named(self) -> tuple[Calls, Ints]:
        """Every op, range and piece of device work at its time on the host, and its kind."""
        events = self.events
        kinds = (Kind.OP, Kind.ANNOTATION, Kind.LOADER, Kind.MODULE, Kind.RUNTIME)
        on_host = events.of_kind(*kinds)
        work = self.work[~self.is_older]
        origin = self.origin[~self.is_older]
        rows = np.append(on_host, work)
        time = events.start_ns[np.append(on_host, np.where(origin != NONE, origin, work))]
        order = np.argsort(time, kind="stable")
        rows = rows[order]
        return Calls(events.name.codes[rows], time[order], time[order]), events.kind[rows]

    def contents(self, start: int, end: int) -> "Contents":
        """What the host ran or launched in a stretch of time."""
        named, kind = self._named
        rows = slice(*np.searchsorted(named.start, [start, end]))
        token, first, count = np.unique(named.token[rows], return_index=True, return_counts=True)
        kind = kind[rows][first]
        signs = self.signs_of(token)
        signs[kind == Kind.LOADER] = Sign.INPUT
        known = self.events.name.values
        layers = {
            code
            for code, own in zip(token.tolist(), kind.tolist(), strict=True)
            if own == Kind.MODULE
            or (own == Kind.ANNOTATION and names.NUMBERED_LAYER.search(known[code]))
        }
        return Contents(
            signs=Sign(int(np.bitwise_or.reduce(signs, initial=0))),
            norms=int(count[signs & Sign.NORM > 0].max(initial=0)),
            layers=frozenset(layers),
        )


@dataclass(frozen=True)
class Contents:
    signs: Sign
    norms: int
    """How often its most frequent normalization runs."""
    layers: frozenset[int]
    """The names of the modules and numbered layers that it calls, as codes."""
