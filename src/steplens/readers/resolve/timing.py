"""Repairs for times that cannot be true."""

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints, runs
from steplens.core.notes import Notes
from steplens.core.units import DAY, MS, SECOND
from steplens.store.schema import DEVICE_WORK, Events, Kind

_YEAR = 365 * DAY
_MARGIN_BEFORE = 60 * SECOND
_MARGIN_AFTER = 600 * SECOND
# A stream runs launches in order. The next may start early, but not this many start and finish.
_MOST_OVERTAKEN = 3
_LONG_OVERRUN = 100 * MS


def repair_durations(duration: Ints, is_span: Flags, notes: Notes) -> None:
    """Makes 0 of every duration that is negative, absent or absurd, and of every instant's."""
    unusable = (duration < 0) | (duration > _YEAR)
    notes.warn(
        "bad_duration",
        "{n} {event has|events have} a negative, missing or absurd duration, taken as 0",
        int(np.count_nonzero(unusable & is_span)),
    )
    duration[unusable | ~is_span] = 0


def plausible_starts(start: Ints, duration: Ints, on_host: Flags, notes: Notes) -> Flags:
    """Which events lie near the rest. Device clocks sometimes report 0, or noise."""
    kept = start != MISSING
    if len(start) and int(start.max()) - int(start.min()) > _MARGIN_BEFORE:
        trusted = kept & (start != 0)
        times = start[trusted & on_host if (trusted & on_host).any() else trusted]
        if len(times) and int(times.max()) - int(times.min()) > _YEAR:
            middle = int(np.partition(times, len(times) // 2)[len(times) // 2])
            times = times[(times > middle - _YEAR) & (times < middle + _YEAR)]
        if len(times):
            first, last = int(times.min()), int(times.max())
            kept &= start + duration >= first - max(_MARGIN_BEFORE, last - first)
            kept &= start <= last + max(_MARGIN_AFTER, last - first)
    notes.warn(
        "bad_timestamp",
        "{n} {event was|events were} set aside: a timestamp of zero, none, or far from all others",
        len(kept) - int(np.count_nonzero(kept)),
    )
    return kept


def clip_runaway_work(events: Events, notes: Notes) -> tuple[Ints, Ints]:
    """Ends bogus device work where the next starts. Gives its rows and recorded durations."""
    work = events.of_kind(*DEVICE_WORK)
    clipped: dict[int, int] = {}
    for stream in runs(events.track[work]):
        rows = work[stream]
        start, end = events.spans(rows)
        launch = events.launch[rows]
        last_start = int(start[-1])
        for at in np.flatnonzero((end[:-1] > end[1:]) & (start[:-1] < start[1:])).tolist():
            covered = slice(at + 1, min(int(np.searchsorted(start, end[at])), at + 1000))
            # Branches of one graph launch may be reported on one stream.
            overtaken = (end[covered] < end[at]) & (
                (launch[covered] != launch[at]) | (launch[at] < 0)
            )
            count = np.count_nonzero(overtaken)
            overrun = end[at] - last_start > max(_LONG_OVERRUN, 2 * (last_start - start[0]))
            # Collectives do wait long for other ranks, so they take stronger evidence.
            many = count > _MOST_OVERTAKEN and events.kind[rows[at]] != Kind.COLLECTIVE
            if count and (many or overrun):
                clipped[int(rows[at])] = int(start[at + 1] - start[at])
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
