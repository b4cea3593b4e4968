"""Repairs for times that cannot be true."""

from collections.abc import Iterator

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints, extremes, runs
from steplens.core.notes import Notes
from steplens.core.units import DAY, MS, SECOND
from steplens.store.schema import DEVICE_WORK, Events, Kind

_YEAR = 365 * DAY
_MARGIN_BEFORE = 60 * SECOND
_MARGIN_AFTER = 600 * SECOND
# A stream runs launches in order. The next may start early, but not this many start and finish.
_MAX_OVERTAKEN = 3
_LONG_OVERRUN = 100 * MS
_SHORTEST_BOGUS = 1 * MS
_BOGUS_OVER_TYPICAL = 100
_LOOK_AHEAD = 1000


def repair_durations(duration: Ints, is_span: Flags, notes: Notes) -> None:
    """Makes 0 of every duration that is negative, absent or absurd, and of every instant's."""
    unusable = (duration < 0) | (duration > _YEAR)
    notes.warn(
        "bad_duration",
        "{n} {event has|events have} a negative, missing or absurd duration, taken as 0",
        int(np.count_nonzero(unusable & is_span)),
    )
    duration[unusable | ~is_span] = 0


def set_aside_wild(start: Ints, duration: Ints, kept: Flags, on_host: Flags, notes: Notes) -> None:
    """Clears `kept` for events far from the rest. Device clocks sometimes report 0, or noise."""
    before = int(np.count_nonzero(kept))
    kept &= start != MISSING
    trusted = kept & (start != 0)
    if (trusted & on_host).any():
        trusted &= on_host
    if trusted.any():
        first, last = extremes(start, trusted)
        if last - first > _YEAR:
            middle = int(np.quantile(start[trusted], 0.5, method="higher"))
            first, last = extremes(
                start, trusted & (start > middle - _YEAR) & (start < middle + _YEAR)
            )
        earliest = first - max(_MARGIN_BEFORE, last - first)
        early = np.flatnonzero(kept & (start < earliest))
        kept[early] = start[early] + duration[early] >= earliest
        kept &= start <= last + max(_MARGIN_AFTER, last - first)
    notes.warn(
        "bad_timestamp",
        "{n} {event was|events were} set aside: a timestamp of zero, none, or far from all others",
        before - int(np.count_nonzero(kept)),
    )


def clip_runaway_work(events: Events, notes: Notes) -> tuple[Ints, Ints]:
    """Ends bogus device work where the next starts. Gives its rows and recorded durations."""
    work = events.of_kind(*DEVICE_WORK)
    clipped: dict[int, int] = {}
    for stream in runs(events.track[work]):
        clipped.update(_runaways(events, work[stream]))
    rows = np.array(list(clipped), np.int64)
    recorded = events.duration_ns[rows]
    events.duration_ns[rows] = list(clipped.values())
    notes.warn(
        "clipped_duration",
        "{n} device {event runs|events run} over later work on the same stream, which cannot be; "
        "clipped to where that work starts",
        len(rows),
    )
    return rows, recorded


def _runaways(events: Events, rows: Ints) -> Iterator[tuple[int, int]]:
    """The bogus rows of one stream, each with the time until the next starts."""
    start, end = events.spans(rows)
    length, launch = end - start, events.launch[rows]
    soonest_later_end = np.minimum.accumulate(end[::-1])[::-1][1:]
    suspects = np.flatnonzero((end[:-1] > soonest_later_end) & (length[:-1] > _SHORTEST_BOGUS))
    if not len(suspects):
        return
    typical = np.quantile(length, 0.5, method="lower")
    for at in suspects[length[suspects] // _BOGUS_OVER_TYPICAL > typical].tolist():
        later = slice(first := int(np.searchsorted(start, start[at], "right")), first + _LOOK_AHEAD)
        # Branches of one graph launch may be reported on one stream.
        other_launch = (launch[later] != launch[at]) | (launch[at] < 0)
        overtaken = np.count_nonzero((end[later] < end[at]) & other_launch)
        overrun = end[at] - start[-1] > max(_LONG_OVERRUN, 2 * (start[-1] - start[0]))
        # Collectives do wait long for other ranks, so they take stronger evidence.
        many = overtaken > _MAX_OVERTAKEN and events.kind[rows[at]] != Kind.COLLECTIVE
        if overtaken and (many or overrun):
            yield int(rows[at]), int(start[first] - start[at])
