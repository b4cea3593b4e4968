"""What each piece of device work waits for: its launch, its stream, and other streams."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.analysis.replay.excerpt import Excerpt
from steplens.analysis.replay.graph import Edges, Tie
from steplens.core.arrays import MISSING, NONE, Flags, Ints, follow, ranges, renumbering, runs
from steplens.core.intervals import Intervals
from steplens.core.units import MS, US
from steplens.store.schema import DEVICE_WORK, Kind, among

# A cause that ends this close before an effect is taken to have released it.
PROMPTLY = 50 * US
_USUAL_DELAY = 2 * US
_BLIND_START = 1 * MS
# A smaller copy takes as long from pinned memory as from pageable.
LARGE_COPY = 256_000
_STREAM_WAIT = re.compile(r"StreamWaitEvent")
_HOST_COLLECTIVE_LAUNCH = re.compile(r"^c10d::")
_BLOCKING_COPY = re.compile(r"Memcpy(?!.*Async)")
_PAGEABLE = re.compile(r"Pageable")


def nodes_of(work: Ints, end: bool) -> Ints:
    """Work number `n` starts at node `2n` and ends at the next."""
    return np.where(work >= 0, 2 * work + end, NONE)


@dataclass(frozen=True)
class Streams:
    """Work is numbered by its place in `rows`. A thread of gloo's counts as a stream."""

    excerpt: Excerpt

    @cached_property
    def rows(self) -> Ints:
        return self.excerpt.events.of_kind(*DEVICE_WORK, Kind.HOST_COLLECTIVE)

    @cached_property
    def number(self) -> Ints:
        return renumbering(self.rows, len(self.excerpt.events))

    @cached_property
    def start(self) -> Ints:
        return self.excerpt.events.start_ns[self.rows]

    @cached_property
    def end(self) -> Ints:
        return self.excerpt.events.spans(self.rows)[1]

    @cached_property
    def on_host(self) -> Flags:
        return self.is_kind(Kind.HOST_COLLECTIVE)

    def is_kind(self, kind: Kind) -> Flags:
        return np.asarray(self.excerpt.events.kind[self.rows] == kind)

    @cached_property
    def each(self) -> list[Ints]:
        """The work of each stream, in order."""
        return [np.arange(stream.start, stream.stop) for stream in runs(self._stream_of)]

    @cached_property
    def each_on_device(self) -> list[Ints]:
        return [stream for stream in self.each if not self.on_host[stream[0]]]

    @cached_property
    def blocks_host(self) -> Flags:
        """The copies whose call does not return until they have run."""
        events = self.excerpt.events
        launch, name = events.launch[self.rows], events.name.take(self.rows)
        begun, ended = events.spans(launch)
        is_synchronous = events.name.take(launch).where(_BLOCKING_COPY.search)
        # The driver stages a small upload and returns, whatever the stream is doing.
        is_staged = name.where(lambda text: "HtoD" in text) & (ended - begun < PROMPTLY)
        may_block = is_synchronous | (name.where(_PAGEABLE.search) & ~is_staged)
        return self.is_kind(Kind.COPY) & (launch >= 0) & may_block & (self.start <= ended)

    @cached_property
    def issued(self) -> Ints:
        """When the host handed each piece over; missing if that was before the excerpt."""
        events, excerpt = self.excerpt.events, self.excerpt
        launch = events.launch[self.rows]
        begun, ended = events.spans(launch)
        issued = np.maximum(np.minimum(ended, self.start), begun)
        was_queued = follow(self.end, self.previous, MISSING) > begun
        issued = np.where(self.blocks_host & was_queued, begun, issued)
        issued[launch < 0] = MISSING
        self._issue_host_collectives(issued)
        for stream in self.each:
            # Work whose launch was not recorded still came from the host, and in order.
            known = issued[stream] != MISSING
            lacking = stream[~known & np.logical_or.accumulate(known)]
            next_known = np.where(known, issued[stream], excerpt.host_end)
            limit = np.minimum.accumulate(next_known[::-1])[::-1][lacking - stream[0]]
            issued[lacking] = np.minimum(self.start[lacking], limit)
        issued[issued < excerpt.start] = MISSING
        if self.blind_until > excerpt.start:
            issued[self.start == self.blind_until] = MISSING
        return issued

    def _issue_host_collectives(self, issued: Ints) -> None:
        if len(own := np.flatnonzero(self.on_host)):
            ops = self.excerpt.named(_HOST_COLLECTIVE_LAUNCH, Kind.OP)
            times = np.sort(self.excerpt.events.start_ns[ops])
            latest = np.searchsorted(times, self.start[own], side="right") - 1
            issued[own] = np.where(latest >= 0, follow(times, latest), self.start[own])

    @cached_property
    def blind_until(self) -> int:
        """A stream's first work may queue behind older work that the capture does not have."""
        excerpt = self.excerpt
        if excerpt.start > excerpt.whole.steps.host_start_ns.min():
            return excerpt.start
        busy = excerpt.time_of(self.rows[~self.on_host])
        first = np.array([stream[0] for stream in self.each], np.int64)
        launch, start = excerpt.events.launch[self.rows[first]], self.start[first]
        begun, ended = excerpt.events.spans(launch)
        size = follow(excerpt.tables.args.bytes, excerpt.events.args[self.rows[first]])
        # Staging a large copy takes the host a while.
        ready = np.where(self.blocks_host[first] & (size < LARGE_COPY), begun, ended)
        longest = np.maximum(_BLIND_START, 10 * busy.length_within(ready, self.end[first]))
        return int(start[(launch >= 0) & (start - ready > longest)].max(initial=excerpt.start))

    @cached_property
    def previous(self) -> Ints:
        """The work before each on its stream, unless that ran beside it."""
        found = np.arange(len(self.rows)) - 1
        found[[stream[0] for stream in self.each]] = NONE
        found[follow(self.end, found, 0) > np.where(self.on_host, self.start, self.end)] = NONE
        return found

    def last_issued(self, stream: Ints, by: Ints, ended_by: Ints) -> Ints:
        """The latest work on a stream that had been issued by one time and was over by another."""
        issued = np.searchsorted(np.maximum.accumulate(self.issued[stream]), by, side="right")
        reach = np.maximum.accumulate(self.end[stream])
        ended = np.searchsorted(reach, ended_by, side="right")
        holder = np.maximum.accumulate(np.where(reach == self.end[stream], stream, NONE))
        return follow(holder, np.minimum(issued, ended) - 1)

    @cached_property
    def launch_delay(self) -> int:
        """From a launch to the start of its work, on an idle stream."""
        is_idle = self.issued > follow(self.end, self.previous, MISSING)
        return _usual((self.start - self.issued)[is_idle & ~self.on_host])

    @cached_property
    def stream_delay(self) -> int:
        """Between two pieces of work that are both queued."""
        before = follow(self.end, self.previous, MISSING)
        is_queued = (self.previous >= 0) & (self.issued < before - PROMPTLY) & ~self.on_host
        return _usual((self.start - before)[is_queued])

    def edges(self, launch_nodes: Ints) -> list[Edges]:
        work = np.arange(len(self.rows))
        starts = nodes_of(work, end=False)
        awaited, waiter = self._waits()
        return [
            Edges.of(Tie.WORK, starts, starts + 1, self.end - self.start, self.rows),
            Edges.of(Tie.LAUNCH, launch_nodes, starts, self.launch_delay, self.rows),
            Edges.of(
                Tie.STREAM, nodes_of(self.previous, end=True), starts, self.stream_delay, self.rows
            ),
            Edges.of(
                Tie.OTHER_STREAM,
                nodes_of(np.where(awaited == self.previous[waiter], NONE, awaited), end=True),
                starts[waiter],
                max(self.stream_delay, _USUAL_DELAY),
                self.rows[waiter],
            ),
        ]

    def _waits(self) -> tuple[Ints, Ints]:
        """Pairs of work, the second of which could not start before the first had ended."""
        stated = self.excerpt.tables.waits
        is_work = self.number[stated.waiter] >= 0
        pairs = [(self.number[stated.awaited[is_work]], self.number[stated.waiter[is_work]])]
        told = self._told_to_wait()
        for stream in self.each_on_device:
            # Branches of a graph may be reported on one stream, and later work joins them all.
            pairs.append((self.last_issued(stream, self.start[stream], self.start[stream]), stream))
            pairs.append((self.last_issued(stream, self.issued[told], self.start[told]), told))
            pairs.append(self._held_up_by(stream))
        awaited, waiter = (np.concatenate(column) for column in zip(*pairs, strict=True))
        # What ended before the stream's previous work began is waited for through that.
        is_implied = self.end[awaited] <= follow(self.start, self.previous[waiter], MISSING)
        is_implied &= self._stream_of[awaited] == self._stream_of[waiter]
        # Work of no length at one instant would otherwise wait for itself, in a circle.
        is_later = (awaited >= waiter) & (self.start[awaited] >= self.start[waiter])
        return np.where(is_later | is_implied, NONE, awaited), waiter

    @cached_property
    def _stream_of(self) -> Ints:
        return self.excerpt.events.track[self.rows]

    @cached_property
    def are_waits_stated(self) -> bool:
        whole = self.excerpt.whole
        return bool(among(whole.events.kind[whole.waits.waiter], *DEVICE_WORK).any())

    def _told_to_wait(self) -> Ints:
        """Work behind a wait whose event the trace does not name."""
        found = np.zeros(len(self.rows), bool)
        if not self.are_waits_stated:
            # PyTorch makes every collective wait for the stream that it was called on.
            found |= self.is_kind(Kind.COLLECTIVE)
            calls = self.excerpt.events.start_ns[self.excerpt.named(_STREAM_WAIT, Kind.RUNTIME)]
            order = np.argsort(self.issued, kind="stable")
            after = np.searchsorted(self.issued[order], calls)
            found[order[after[after < len(order)]]] = True
        return np.flatnonzero(found & ~self.on_host & (self.issued != MISSING))

    @cached_property
    def _delayed(self) -> tuple[Ints, Ints]:
        """Work that started later than its launch and stream explain, and when, in that order."""
        after_previous = follow(self.end, self.previous, MISSING) + max(self.stream_delay, 0)
        ready = np.maximum(self.issued + self.launch_delay, after_previous)
        work = np.flatnonzero((self.start > ready + 2 * _USUAL_DELAY) & ~self.on_host)
        work = work[np.argsort(self.start[work], kind="stable")]
        return work, self.start[work]

    def _held_up_by(self, stream: Ints) -> tuple[Ints, Ints]:
        """Pairs of a stream's work and the delayed work that started promptly after it."""
        (delayed, starts), end = self._delayed, self.end[stream]
        # Only these are looked at, or the cost would be that of all work for every stream.
        near = Intervals.covering(*np.searchsorted(starts, [end, end + PROMPTLY + 1]))
        delayed = delayed[ranges(near.starts, near.ends - near.starts)]
        start, issued = self.start[delayed], self.issued[delayed]
        awaited = self.last_issued(stream, np.where(issued == MISSING, start, issued), start)
        return np.where(start - self.end[awaited] > PROMPTLY, NONE, awaited), delayed


def _usual(delays: Ints) -> int:
    """The median of the delays that are short enough to be nothing but latency."""
    delays = delays[np.abs(delays) < PROMPTLY]
    return int(np.median(delays)) if len(delays) else _USUAL_DELAY
