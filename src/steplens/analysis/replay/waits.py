"""Finds when the host was blocked, and which device work it was waiting for.

This separates the host's own time from its waiting: only a wait shrinks when the device gets
faster. Each detector below proposes intervals, and `find_waits` keeps those that awaited some work.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from steplens.analysis.replay.host import HostPeriods, HostThreads
from steplens.analysis.replay.streams import MAX_LATENCY_NS, DeviceStreams
from steplens.core.arrays import MISSING, NONE, Ints, equal_runs, group_argmax, renumbering, take_or
from steplens.core.intervals import window_index
from steplens.core.units import US
from steplens.store.schema import Kind, among
from steplens.taxonomy.tags import BLOCKING, Tag

# CUDA queues about a thousand launches before the next one blocks.
_MIN_FULL_QUEUE_DEPTH = 500
_MIN_SHARE_OF_PEAK_DEPTH = 0.95
_MIN_UNTRACED_WAIT_NS = 500 * US
_MAX_SPIN_SLACK_NS = 100 * US
_MAX_CLOCK_ERROR_NS = 2 * US
# An allocator also queries several events in a row, but is done at once.
_MIN_POLLING_NS = 100 * US
_MAX_QUERIES_PER_ROUND = 4


class WaitKind(IntEnum):
    SYNC = 0  # A call that synchronizes with the device, a stream or an event.
    COPY = 1  # A copy whose call does not return until it has run.
    FULL_QUEUE = 2  # A launch that blocks until the driver's queue has room.
    UNTRACED = 3  # No call shows it: the host fell silent, and went on when some work ended.
    POLL = 4  # A loop of queries, on this thread or on one that wakes it.


@dataclass(frozen=True)
class HostWaits:
    """Sorted, disjoint intervals in which the host was blocked, and the work that each awaited."""

    start: Ints
    end: Ints
    call: Ints  # The runtime call, or NONE.
    kind: Ints  # A `WaitKind`.
    wait: Ints  # With `awaited`, a table of pairs: the position of a wait above,
    awaited: Ints  # and the number of some work that it waited for.


class _Candidates(NamedTuple):
    """The intervals that one detector proposes."""

    kind: WaitKind
    time: HostPeriods
    awaited: list[Ints]  # Columns of work numbers or NONE, each with a value per interval.
    call: Ints | int = NONE


def find_waits(host: HostThreads, streams: DeviceStreams) -> HostWaits:
    """Runs every detector. Of intervals that overlap, the first to start is kept."""
    found = [
        *_syncs(host, streams),
        _blocking_copies(host, streams),
        *_polls(host, streams),
        _full_queue(host, streams),
        _spins(host, streams),
        _untraced(host, streams),
        _gloo_waits(host, streams),
    ]
    sizes = [len(each.time.starts) for each in found]
    start = np.concatenate([each.time.starts for each in found])
    end = np.concatenate([each.time.ends for each in found])
    call = np.concatenate([np.broadcast_to(each.call, each.time.starts.shape) for each in found])
    kind = np.repeat([each.kind for each in found], sizes)
    pairs = [
        (offset + np.flatnonzero(column >= 0), column[column >= 0])
        for offset, each in zip(np.cumsum([0, *sizes]), found, strict=False)
        for column in each.awaited
    ]
    wait, awaited = (np.concatenate(column) for column in zip(*pairs, strict=True))
    kept = np.unique(wait)
    kept = kept[end[kept] > start[kept]]
    kept = kept[np.argsort(start[kept], kind="stable")]
    kept = kept[start[kept] >= np.append(MISSING, np.maximum.accumulate(end[kept]))[:-1]]
    wait = renumbering(kept, len(start))[wait]
    paired = wait >= 0
    return HostWaits(start[kept], end[kept], call[kept], kind[kept], wait[paired], awaited[paired])


def _releasing_work(streams: DeviceStreams, start: Ints, end: Ints) -> Ints:
    """For each interval, the work that was issued before it and ended last within it, or NONE."""
    found = np.full(len(start), NONE)
    for stream in streams.device_streams:
        last = streams.last_finished(stream, start, end + _MAX_CLOCK_ERROR_NS)
        later = take_or(streams.end, last, MISSING) > take_or(streams.end, found, MISSING)
        found = np.where(later, last, found)
    return np.where(take_or(streams.end, found, MISSING) > start, found, NONE)


def _syncs(host: HostThreads, streams: DeviceStreams) -> Iterator[_Candidates]:
    """A device sync awaits every stream; others, the work that is stated or that released them."""
    window = host.window
    stated = window.tables.waits
    stated_work = np.full(len(window.events), NONE)
    stated_work[stated.waiter] = streams.number[stated.awaited]
    for tags in ((Tag.DEVICE_SYNC, Tag.FREE), (Tag.STREAM_SYNC,), (Tag.EVENT_SYNC,)):
        calls = window.events.with_tag(host.calls, *tags)
        start, end = window.events.spans(calls)
        limit = end + _MAX_CLOCK_ERROR_NS
        if Tag.DEVICE_SYNC in tags:
            awaited = [streams.last_finished(each, start, limit) for each in streams.device_streams]
        else:
            named = stated_work[calls]
            awaited = [np.where(named >= 0, named, _releasing_work(streams, start, end))]
        if Tag.STREAM_SYNC in tags and not len(stated):
            # PyTorch waits for the stream that it has just used.
            last = streams.last_issued(start)
            awaited.append(np.where(take_or(streams.end, last, 0) <= limit, last, NONE))
        yield _Candidates(WaitKind.SYNC, HostPeriods(start, end), awaited, calls)


def _blocking_copies(host: HostThreads, streams: DeviceStreams) -> _Candidates:
    events = host.window.events
    copies = np.flatnonzero(streams.blocks_host)
    copies = copies[np.isin(events.launch[streams.rows[copies]], host.calls)]
    calls = events.launch[streams.rows[copies]]
    begun, ended = events.spans(calls)
    time = HostPeriods(np.maximum(begun, streams.issued[copies]), ended)
    return _Candidates(WaitKind.COPY, time, [copies], calls)


def _polls(host: HostThreads, streams: DeviceStreams) -> Iterator[_Candidates]:
    """The main thread's own polling, and its silence until another thread's polling is over."""
    events = host.window.events
    queries = host.window.find(Tag.QUERY, Kind.RUNTIME)
    queries = queries[events.start_ns[queries] >= host.window.start]
    is_own = np.isin(queries, host.spans)
    others = np.setdiff1d(host.spans, queries)
    # Anything else that the host does between two queries is work, or a wait of its own.
    is_work = among(events.kind[others], Kind.OP, Kind.LAUNCH, Kind.LOADER, Kind.STEP)
    work = np.append(others[is_work], events.with_tag(host.calls, *BLOCKING))
    yield _polling_loops(host, streams, queries[is_own], np.sort(events.start_ns[work]))

    queries = queries[~is_own]
    quiet = host.quiet
    for thread in equal_runs(events.track[queries]) if len(quiet.starts) else ():
        loops = _polling_loops(host, streams, queries[thread], quiet.ends)
        at = window_index(*quiet, events.start_ns[loops.call])
        time = quiet.take(at)
        # The loop woke the main thread if it ended in the last tenth of the silence.
        wakes = (at >= 0) & (10 * (time.ends - loops.time.ends) <= time.ends - time.starts)
        awaited = np.where(wakes, _releasing_work(streams, time.starts, loops.time.ends), NONE)
        yield _Candidates(WaitKind.POLL, time, [awaited])


def _polling_loops(
    host: HostThreads, streams: DeviceStreams, queries: Ints, breaks: Ints
) -> _Candidates:
    """The runs of queries between the times in `breaks` that stop as soon as some work ends."""
    queries = host.window.sort_by_start(queries)
    begun, ended = host.window.events.spans(queries)
    run = np.searchsorted(breaks, begun, side="right")
    _, first, counts = np.unique(run, return_index=True, return_counts=True)
    last = first + counts - 1
    is_loop = (counts > 1) & (ended[last] - begun[first] >= _MIN_POLLING_NS)
    first = first[is_loop]
    last = last[is_loop]
    awaited = _releasing_work(streams, begun[first], ended[last])
    last_round = begun[np.maximum(last - _MAX_QUERIES_PER_ROUND, first)] - MAX_LATENCY_NS
    awaited[take_or(streams.end, awaited, MISSING) < last_round] = NONE
    time = HostPeriods(begun[first], ended[last])
    return _Candidates(WaitKind.POLL, time, [awaited], queries[last])


def _full_queue(host: HostThreads, streams: DeviceStreams) -> _Candidates:
    """The launches that were slow while the queue was at its deepest, or are marked as blocked."""
    events = host.window.events
    launch = events.launch[streams.rows]
    # All the kernels of a graph take one slot in the queue, until the last of them ends.
    last = group_argmax(launch[launch >= 0], streams.end[launch >= 0], len(events))
    done = take_or(streams.end[launch >= 0], last, MISSING)
    calls = host.calls[done[host.calls] != MISSING]
    start, end = events.spans(calls)
    begun = np.sort(np.append(events.start_ns[last >= 0], np.full((launch < 0).sum(), MISSING)))
    ended = np.sort(np.append(done[last >= 0], streams.end[launch < 0]))
    depth = np.searchsorted(begun, start) - np.searchsorted(ended, start)
    is_full = depth >= max(_MIN_FULL_QUEUE_DEPTH, _MIN_SHARE_OF_PEAK_DEPTH * depth.max(initial=0))
    is_full &= end - start > 3 * np.quantile(end - start, 0.25) if len(calls) else False
    if len(marks := host.window.find(Tag.QUEUE_FULL, Kind.PROFILER, Kind.SPAN)):
        is_full |= events.time_of(marks).overlaps(start, end)
    time = HostPeriods(start, end).take(is_full)
    awaited = _releasing_work(streams, *time)
    return _Candidates(WaitKind.FULL_QUEUE, time, [awaited], calls[is_full])


def _untraced(host: HostThreads, streams: DeviceStreams) -> _Candidates:
    """The host falls silent while the device works, and goes on just as the device runs dry."""
    is_long = host.quiet.ends - host.quiet.starts >= _MIN_UNTRACED_WAIT_NS
    time = host.quiet.take(is_long | (host.quiet.ends == host.window.host_end))
    awaited = _releasing_work(streams, *time)
    ended = take_or(streams.end, awaited, 0)
    order = streams.issue_order[~streams.on_host[streams.issue_order]]
    issued = np.searchsorted(streams.issued[order], time.starts, side="right") - 1
    is_dry = take_or(np.maximum.accumulate(streams.end[order]), issued, 0) <= ended
    # Without launches, work that starts later cannot be told from work that is queued.
    is_dry |= take_or(streams.issued, awaited, 0) == MISSING
    awaited[~is_dry | (10 * (time.ends - ended) > ended - time.starts)] = NONE
    others = [streams.last_finished(s, *time) for s in streams.device_streams]
    columns = [np.where(awaited >= 0, column, NONE) for column in (awaited, *others)]
    return _Candidates(WaitKind.UNTRACED, time, columns)


def _spins(host: HostThreads, streams: DeviceStreams) -> _Candidates:
    """The host launches a collective, and spins on memory until that is about to end.

    This is how DeepEP learns how many tokens will come, while other streams go on computing.
    """
    time = host.quiet.take(host.quiet.ends - host.quiet.starts >= _MIN_UNTRACED_WAIT_NS)
    last = streams.last_issued(time.starts)
    is_cause = take_or(streams.is_kind(Kind.COLLECTIVE), last, False)
    is_cause &= take_or(streams.issued, last, 0) > time.starts - _MAX_SPIN_SLACK_NS
    is_cause &= np.abs(take_or(streams.end, last, 0) - time.ends) <= _MAX_SPIN_SLACK_NS
    return _Candidates(WaitKind.UNTRACED, time, [np.where(is_cause, last, NONE)])


def _gloo_waits(host: HostThreads, streams: DeviceStreams) -> _Candidates:
    """A wait for gloo leaves no event. Its thread may close the span after the host has woken."""
    time = host.quiet
    columns = []
    for stream in streams.by_stream:
        if streams.on_host[stream[0]]:
            last = streams.last_finished(stream, time.starts, 2 * time.ends - time.starts)
            ended = take_or(streams.end, last, MISSING)
            waited = np.minimum(ended, time.ends) - time.starts
            is_cause = (last >= 0) & (waited > 0) & (take_or(streams.start, last) < time.ends)
            is_cause &= np.abs(time.ends - ended) <= np.maximum(waited, 10 * MAX_LATENCY_NS)
            columns.append(np.where(is_cause, last, NONE))
    return _Candidates(WaitKind.UNTRACED, time, columns)
