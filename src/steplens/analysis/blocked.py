"""When a thread of a CPU-only run is blocked on a collective, although an op is open on it."""

import numpy as np

from steplens.core.arrays import Flags, Ints, follow
from steplens.core.intervals import Intervals
from steplens.store.schema import HOST_SPANS, Events, Kind, among
from steplens.taxonomy.tags import Tag

# A thread that a collective has woken goes on within this share of the time that it waited.
_MAX_WAKING_SHARE = 0.5


def blocked_time(events: Events) -> dict[int, Intervals]:
    """The time in which each thread waits for a collective, by track.

    Only a span's own time counts, outside its children. `wait_tensor` always waits. Other spans
    wait in a stretch that lies mostly under collectives, if it is the op that began one of them,
    or if the stretch ends about when one does. That is all that shows of a wait from Python, as
    in an autograd function or a hook of FSDP's.
    """
    collectives = events.with_tag(events.of_kind(Kind.HOST_COLLECTIVE), Tag.CPU_COLLECTIVE)
    if not len(collectives):
        return {}
    collective_start, collective_end = events.spans(collectives)
    running = Intervals.covering(collective_start, collective_end)

    owner, start, end = _own_time(events, _may_wait(events))
    is_wait = events.has_tag(owner, Tag.COLLECTIVE_WAIT)
    is_wait |= events.kind[owner] == Kind.HOST_COLLECTIVE
    waited = running.length_within(start, end)
    begins = np.sort(collective_start)
    has_begun_one = np.searchsorted(begins, end) > np.searchsorted(begins, start)
    is_blocked = events.has_tag(owner, Tag.COLLECTIVE_OP) & has_begun_one
    is_blocked |= _distance(end, np.sort(collective_end)) <= _MAX_WAKING_SHARE * waited
    is_blocked &= 2 * waited > end - start

    track = events.track[owner]
    blocked = {}
    for number in np.unique(track[is_wait | is_blocked]).tolist():
        always = is_wait & (track == number)
        while_running = is_blocked & (track == number)
        blocked[number] = Intervals.covering(start[always], end[always]) | (
            Intervals.covering(start[while_running], end[while_running]) & running
        )
    return blocked


def _may_wait(events: Events) -> Flags:
    """The spans within ops that are not known to compute in their own time."""
    found = among(events.kind, Kind.OP, Kind.ANNOTATION)
    found[events.with_tag(np.flatnonzero(found), Tag.COMPUTING_OP)] = False
    rows = np.flatnonzero(found)
    # A library's op with nothing inside it is a native kernel.
    is_kernel = events.has_tag(rows, Tag.LIBRARY_OP) & ~events.has_tag(rows, Tag.COLLECTIVE_OP)
    kernels = rows[is_kernel]
    found[kernels] = np.isin(kernels, events.parent[among(events.kind, *HOST_SPANS)])
    # A send or receive runs on its caller's thread.
    return found | (among(events.kind, Kind.HOST_COLLECTIVE) & (events.parent >= 0))


def _own_time(events: Events, is_wanted: Flags) -> tuple[Ints, Ints, Ints]:
    """The stretches of some spans that no child covers, as the span's row, start and end."""
    spans = np.flatnonzero(is_wanted)
    children = np.flatnonzero(
        among(events.kind, *HOST_SPANS) & follow(is_wanted, events.parent, False)
    )
    span_start, span_end = events.spans(spans)
    child_start, child_end = events.spans(children)
    owner = np.append(spans, events.parent[children])
    start = np.append(span_start, child_end)
    end = np.append(span_end, child_start)
    start = start[np.lexsort((start, owner))]
    end = end[np.lexsort((end, owner))]
    owner.sort()
    lasts = end > start
    return owner[lasts], start[lasts], end[lasts]


def _distance(times: Ints, targets: Ints) -> Ints:
    """How far each time is from the nearest of some sorted targets."""
    after = np.searchsorted(targets, times)
    earlier = targets[np.maximum(after - 1, 0)]
    later = targets[np.minimum(after, len(targets) - 1)]
    return np.asarray(np.minimum(np.abs(times - earlier), np.abs(later - times)))
