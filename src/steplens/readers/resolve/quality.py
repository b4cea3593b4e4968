"""Repairs for times that cannot be true."""

from collections.abc import Iterator

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints, distinct, extremes, runs
from steplens.core.notes import Notes
from steplens.core.units import DAY, MS, SECOND
from steplens.readers.builder.arguments import Arg, values_among
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG, Tables
from steplens.store.schema import DEVICE_WORK, HOST, NAMED_SPANS, ArgValues, Events, Kind, among
from steplens.taxonomy.communication import HOST_LAUNCH_PREFIXES

_YEAR = 365 * DAY
_MARGIN_BEFORE = 60 * SECOND
_MARGIN_AFTER = 600 * SECOND
# A stream runs launches in order. The next may start early, but not this many start and finish.
_MAX_OVERTAKEN = 3
_LONG_OVERRUN = 100 * MS
_SHORTEST_BOGUS = 1 * MS
_BOGUS_OVER_TYPICAL = 100
_LOOK_AHEAD = 1000
# Every command prints these, the ones that they name too.
_WHAT_IT_SERVES = {
    MEMORY_SNAPSHOT: "a memory snapshot has no timeline of work; it serves memory and diagnose",
    FLIGHT_RECORD: "a flight record has no timeline of work; it serves diagnose, ranks and comm",
    MONITOR_LOG: "a monitor's log has no ops or kernels; it serves steps and watch",
}
_WHY_UNMEASURED = ("unread_accelerator", "device_not_recorded")
_SAMPLE = 50_000
_MIN_OPS = 500
_MANY_SKIPS = 0.3
# Ids that go up in a few fixed strides were numbered that way.
_MIN_STRIDES = 12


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


def note_gaps(tables: Tables, lost_launches: Ints, format_: str | None, notes: Notes) -> None:
    if format_ in _WHAT_IT_SERVES:
        notes.inform("no_timeline", _WHAT_IT_SERVES[format_])
        return
    events = tables.events
    if _communicates_unseen(tables):
        notes.warn(
            "host_only_communication",
            "communication seen on host only: the trace has no collective on the device, so any "
            "wait for one does not count as communication",
        )
    if not tables.devices.measured.any():
        if not any(note.kind in _WHY_UNMEASURED for note in notes.templates()):
            _note_unmeasured(tables, len(events.of_kind(Kind.LAUNCH)), notes)
        return
    notes.warn(
        "lost_kernels",
        "{n} {launch has|launches have} no kernel: the profiler lost that work, so some of the "
        "idle time is not real",
        len(lost_launches),
    )
    if not len(events.of_kind(Kind.LOADER)):
        notes.inform(
            "no_loader",
            "{n} {capture has|captures have} no data loader span, so input wait is unknown there",
        )
    if not len(tables.phases):
        notes.inform(
            "no_phases",
            "no op in {n} {capture|captures} names a phase, so phases are unknown there",
        )


def _note_unmeasured(tables: Tables, launches: int, notes: Notes) -> None:
    if launches:
        notes.warn(
            "no_device_work",
            "{n} {launch|launches}, no GPU work captured, so device figures are unknown; record "
            "with ProfilerActivity.CUDA and no other CUPTI tool or counter mode",
            launches,
        )
    elif tables.devices.device[0] == HOST:
        notes.warn(
            "generic_trace",
            "no event here is known to be work: it opens as plain tracks for ops, sql and "
            "export, and the step breakdown is unknown",
        )
    else:
        notes.warn(
            "unknown_device_work",
            "this accelerator's events are kept but not known to be work, so device figures "
            "are unknown",
        )


def _communicates_unseen(tables: Tables) -> bool:
    events, on_cpu = tables.events, tables.devices.device[0] == HOST
    if len(events.of_kind(Kind.HOST_COLLECTIVE if on_cpu else Kind.COLLECTIVE)):
        return False
    launched = any(name.startswith(HOST_LAUNCH_PREFIXES) for name in events.name.values)
    return launched or len(tables.collectives) > 0


def note_thinning(events: Events, values: ArgValues, notes: Notes) -> None:
    """The profiler numbers ops one by one, so in a whole trace almost no number is skipped."""
    sample = values.take(np.arange(min(len(values), _SAMPLE)))
    is_op = among(events.kind, *NAMED_SPANS)
    strides = np.diff(distinct(values_among(sample, is_op, Arg.EXTERNAL_ID)[1]))
    if len(strides) < _MIN_OPS or len(distinct(strides)) < _MIN_STRIDES:
        return
    if np.mean(strides > 1) > _MANY_SKIPS:
        notes.warn(
            "ops_missing",
            "the ops' ids skip often, so events were dropped from this trace and some of its "
            "idle time is not real; use the original",
        )
