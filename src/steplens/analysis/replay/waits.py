"""When the host stands still, and for which work."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from steplens.analysis.replay.host import Host
from steplens.analysis.replay.streams import PROMPTLY, Streams
from steplens.core.arrays import MISSING, NONE, Ints, follow, greatest, runs
from steplens.core.intervals import holding
from steplens.core.units import US
from steplens.store.schema import Kind, among
from steplens.taxonomy.calls import BLOCKING, Call, call_pattern

_WHOLE_DEVICE = call_pattern(Call.DEVICE_SYNC, Call.FREE)
_ONE_STREAM = call_pattern(Call.STREAM_SYNC)
_ONE_EVENT = call_pattern(Call.EVENT_SYNC)
_QUERY = call_pattern(Call.QUERY)
_BLOCKING = call_pattern(*BLOCKING)
_QUEUE_FULL = re.compile(r"^Command Buffer Full")
# CUDA queues about a thousand launches before the next one blocks.
_DEEP_QUEUE = 500
_NEARLY_FULL = 0.95
_SHORTEST_UNTRACED = 500 * US
_SPIN_SLACK = 100 * US
_CLOCK_ERROR = 2 * US
# An allocator asks about several events in a row too, but is done at once.
_MIN_POLLING = 100 * US
# A loop may ask about this many events in each round.
_MAX_QUERIES_A_ROUND = 4


class Wait(IntEnum):
    SYNC = 0
    COPY = 1
    FULL_QUEUE = 2
    UNTRACED = 3
    """No call shows it: the host fell silent, and went on when some work ended."""
    POLL = 4
    """A loop of queries, on this thread or on one that wakes it."""


@dataclass(frozen=True)
class Waits:
    """Disjoint stretches of host time, in order. Each lists the work that it had to wait for."""

    start: Ints
    end: Ints
    call: Ints
    """The runtime call, or none."""
    why: Ints
    wait: Ints
    awaited: Ints
    """With `wait`, pairs of a stretch and some work."""


@dataclass(frozen=True)
class _Found:
    why: Wait
    call: Ints
    start: Ints
    end: Ints
    awaited: list[Ints]


def find_waits(host: Host, streams: Streams) -> Waits:
    found = [
        *_syncs(host, streams),
        _copies(host, streams),
        *_polls(host, streams),
        _full_queue(host, streams),
        _spins(host, streams),
        _untraced(host, streams),
        _for_host_collectives(host, streams),
    ]
    start, end, call = (
        np.concatenate([getattr(each, name) for each in found]) for name in ("start", "end", "call")
    )
    why = np.repeat([each.why for each in found], [len(each.call) for each in found])
    offsets = np.cumsum([0, *(len(each.call) for each in found)])
    pairs = [
        (offset + np.flatnonzero(column >= 0), column[column >= 0])
        for offset, each in zip(offsets, found, strict=False)
        for column in each.awaited
    ]
    wait, awaited = (np.concatenate(column) for column in zip(*pairs, strict=True))
    kept = np.unique(wait)
    kept = kept[end[kept] > start[kept]]
    kept = kept[np.argsort(start[kept], kind="stable")]
    kept = kept[
        start[kept] >= np.append(MISSING, np.maximum.accumulate(end[kept])[:-1])[: len(kept)]
    ]
    place = np.full(len(start), NONE)
    place[kept] = np.arange(len(kept))
    paired = place[wait] >= 0
    return Waits(
        start[kept], end[kept], call[kept], why[kept], place[wait[paired]], awaited[paired]
    )


def _released_by(streams: Streams, start: Ints, end: Ints) -> Ints:
    """Of the work issued before each stretch, that which ended last within it, or none."""
    found = np.full(len(start), NONE)
    for stream in streams.each_on_device:
        last = streams.last_issued(stream, start, end + _CLOCK_ERROR)
        later = follow(streams.end, last, MISSING) > follow(streams.end, found, MISSING)
        found = np.where(later, last, found)
    return np.where(follow(streams.end, found, MISSING) > start, found, NONE)


def _syncs(host: Host, streams: Streams) -> list[_Found]:
    excerpt, found = host.excerpt, []
    stated = excerpt.tables.waits
    for pattern in (_WHOLE_DEVICE, _ONE_STREAM, _ONE_EVENT):
        calls = excerpt.matching(pattern, host.calls)
        start, end = excerpt.events.spans(calls)
        if pattern is _WHOLE_DEVICE:
            by = end + _CLOCK_ERROR
            awaited = [streams.last_issued(stream, start, by) for stream in streams.each_on_device]
        else:
            named = np.full(len(excerpt.events), NONE)
            named[stated.waiter] = streams.number[stated.awaited]
            released = _released_by(streams, start, end)
            awaited = [np.where(named[calls] >= 0, named[calls], released)]
        if pattern is _ONE_STREAM and not len(stated):
            # PyTorch waits for the stream that it has just used.
            order = np.argsort(streams.issued, kind="stable")
            last = follow(order, np.searchsorted(streams.issued[order], start, side="right") - 1)
            awaited.append(np.where(follow(streams.end, last, 0) <= end + _CLOCK_ERROR, last, NONE))
        found.append(_Found(Wait.SYNC, calls, start, end, awaited))
    return found


def _copies(host: Host, streams: Streams) -> _Found:
    events = host.excerpt.events
    copies = np.flatnonzero(streams.blocks_host)
    copies = copies[np.isin(events.launch[streams.rows[copies]], host.calls)]
    calls = events.launch[streams.rows[copies]]
    begun, ended = events.spans(calls)
    return _Found(Wait.COPY, calls, np.maximum(begun, streams.issued[copies]), ended, [copies])


def _polls(host: Host, streams: Streams) -> list[_Found]:
    """The loop's own polling, and its silence until another thread's polling is over."""
    excerpt = host.excerpt
    events = excerpt.events
    queries = excerpt.named(_QUERY, Kind.RUNTIME)
    queries = queries[events.start_ns[queries] >= excerpt.start]
    is_own = np.isin(queries, host.spans)
    others = np.setdiff1d(host.spans, queries)
    # Anything else that the host does between two queries is work, or a wait of its own.
    is_work = among(events.kind[others], Kind.OP, Kind.LAUNCH, Kind.LOADER, Kind.STEP)
    work = np.append(others[is_work], excerpt.matching(_BLOCKING, host.calls))
    breaks = np.sort(events.start_ns[work])
    found = [_polling_loops(host, streams, queries[is_own], breaks)]

    queries = queries[~is_own]
    quiet_start, quiet_end = host.quiet
    for thread in runs(events.track[queries]) if len(quiet_start) else ():
        loops = _polling_loops(host, streams, queries[thread], quiet_end)
        at = holding(quiet_start, quiet_end, events.start_ns[loops.call])
        start = quiet_start[at]
        end = quiet_end[at]
        wakes = (at >= 0) & (10 * (end - loops.end) <= end - start)
        awaited = np.where(wakes, _released_by(streams, start, loops.end), NONE)
        found.append(_Found(Wait.POLL, np.full(len(at), NONE), start, end, [awaited]))
    return found


def _polling_loops(host: Host, streams: Streams, queries: Ints, breaks: Ints) -> _Found:
    """The runs of queries with no break between them that stop as soon as some work has ended."""
    events = host.excerpt.events
    queries = queries[np.argsort(events.start_ns[queries], kind="stable")]
    begun, ended = events.spans(queries)
    _, first, counts = np.unique(
        np.searchsorted(breaks, begun, side="right"), return_index=True, return_counts=True
    )
    last = first + counts - 1
    is_loop = (counts > 1) & (ended[last] - begun[first] >= _MIN_POLLING)
    first = first[is_loop]
    last = last[is_loop]
    awaited = _released_by(streams, begun[first], ended[last])
    last_round = begun[np.maximum(last - _MAX_QUERIES_A_ROUND, first)] - PROMPTLY
    awaited[follow(streams.end, awaited, MISSING) < last_round] = NONE
    return _Found(Wait.POLL, queries[last], begun[first], ended[last], [awaited])


def _full_queue(host: Host, streams: Streams) -> _Found:
    excerpt = host.excerpt
    events = excerpt.events
    launch = events.launch[streams.rows]
    # A graph's kernels take one place in the queue.
    last = greatest(launch[launch >= 0], streams.end[launch >= 0], len(events))
    done = follow(streams.end[launch >= 0], last, MISSING)
    calls = host.calls[done[host.calls] != MISSING]
    start, end = events.spans(calls)
    begun = np.sort(np.append(events.start_ns[last >= 0], np.full((launch < 0).sum(), MISSING)))
    ended = np.sort(np.append(done[last >= 0], streams.end[launch < 0]))
    depth = np.searchsorted(begun, start) - np.searchsorted(ended, start)
    is_full = depth >= max(_DEEP_QUEUE, _NEARLY_FULL * depth.max(initial=0))
    is_full &= end - start > 3 * np.quantile(end - start, 0.25) if len(calls) else False
    if len(told := excerpt.named(_QUEUE_FULL, Kind.PROFILER, Kind.SPAN)):
        is_full |= excerpt.time_of(told).touches(start, end)
    calls, start, end = calls[is_full], start[is_full], end[is_full]
    return _Found(Wait.FULL_QUEUE, calls, start, end, [_released_by(streams, start, end)])


def _untraced(host: Host, streams: Streams) -> _Found:
    """The host falls silent while the device works, and goes on just as it runs dry."""
    start, end = host.quiet
    is_long = (end - start >= _SHORTEST_UNTRACED) | (end == host.excerpt.host_end)
    start, end = start[is_long], end[is_long]
    awaited = _released_by(streams, start, end)
    ended = follow(streams.end, awaited, 0)
    own = np.flatnonzero(~streams.on_host)
    order = own[np.argsort(streams.issued[own], kind="stable")]
    issued = np.searchsorted(streams.issued[order], start, side="right") - 1
    is_dry = follow(np.maximum.accumulate(streams.end[order]), issued, 0) <= ended
    # Without launches, work that starts later cannot be told from work that is queued.
    is_dry |= follow(streams.issued, awaited, 0) == MISSING
    awaited[~is_dry | (10 * (end - ended) > ended - start)] = NONE
    others = [streams.last_issued(stream, start, end) for stream in streams.each_on_device]
    columns = [np.where(awaited >= 0, column, NONE) for column in (awaited, *others)]
    return _Found(Wait.UNTRACED, np.full(len(start), NONE), start, end, columns)


def _spins(host: Host, streams: Streams) -> _Found:
    """The host launches a collective, and spins on memory until that is about to end.

    DeepEP learns so how many tokens will come, while other streams go on computing.
    """
    start, end = host.quiet
    is_long = end - start >= _SHORTEST_UNTRACED
    start = start[is_long]
    end = end[is_long]
    order = np.argsort(streams.issued, kind="stable")
    last = follow(order, np.searchsorted(streams.issued[order], start, side="right") - 1)
    kind = follow(host.excerpt.events.kind, follow(streams.rows, last), Kind.STEP)
    is_cause = (kind == Kind.COLLECTIVE) & (follow(streams.issued, last, 0) > start - _SPIN_SLACK)
    is_cause &= np.abs(follow(streams.end, last, 0) - end) <= _SPIN_SLACK
    return _Found(
        Wait.UNTRACED, np.full(len(start), NONE), start, end, [np.where(is_cause, last, NONE)]
    )


def _for_host_collectives(host: Host, streams: Streams) -> _Found:
    """A wait for gloo leaves no event. Its thread may close the span after the host has woken."""
    (start, end), columns = host.quiet, []
    for stream in streams.each:
        if streams.on_host[stream[0]]:
            last = streams.last_issued(stream, start, 2 * end - start)
            ended = follow(streams.end, last, MISSING)
            waited, after = np.minimum(ended, end) - start, np.abs(end - ended)
            is_cause = (last >= 0) & (waited > 0) & (after <= np.maximum(waited, 10 * PROMPTLY))
            columns.append(np.where(is_cause & (follow(streams.start, last) < end), last, NONE))
    return _Found(Wait.UNTRACED, np.full(len(start), NONE), start, end, columns)
