"""Repairs impossible times, and notes what a capture does not show."""

from collections.abc import Iterator

import numpy as np

from steplens.core.arrays import MISSING, Flags, Ints, equal_runs, min_max, sorted_unique
from steplens.core.notes import Notes
from steplens.core.units import DAY, MS, SECOND
from steplens.readers.builder.arguments import Arg, values_among
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, MONITOR_LOG, Tables
from steplens.store.schema import DEVICE_WORK, HOST, NAMED_SPANS, ArgValues, Events, Kind
from steplens.taxonomy.communication import HOST_LAUNCH_PREFIXES

_YEAR_NS = 365 * DAY
_MARGIN_BEFORE_NS = 60 * SECOND
_MARGIN_AFTER_NS = 600 * SECOND
# A stream runs launches in order. The next may start early, but not this many start and finish.
_MAX_OVERTAKEN = 3
_MAX_OVERRUN_NS = 100 * MS
_MIN_BOGUS_NS = 1 * MS
_MIN_BOGUS_RATIO = 100
_LOOK_AHEAD_EVENTS = 1000
# Every command prints these, including the commands that they name.
_NO_TIMELINE_MESSAGES = {
    MEMORY_SNAPSHOT: "a memory snapshot has no timeline of work; it serves memory and diagnose",
    FLIGHT_RECORD: "a flight record has no timeline of work; it serves diagnose, ranks and comm",
    MONITOR_LOG: "a monitor's log has no ops or kernels; it serves steps and watch",
}
_UNMEASURED_NOTES = ("unread_accelerator", "device_not_recorded")
_MAX_SAMPLED_VALUES = 50_000
_MIN_OPS = 500
_MAX_SKIPPED_SHARE = 0.3
# Ids that go up in a few fixed strides were numbered that way.
_MIN_STRIDES = 12


def repair_durations(duration: Ints, is_span: Flags, notes: Notes) -> None:
    """Zeroes durations that are negative, missing or absurd, and those of all but spans."""
    unusable = (duration < 0) | (duration > _YEAR_NS)
    notes.warn(
        "bad_duration",
        "{n} {event has|events have} a negative, missing or absurd duration, taken as 0",
        int(np.count_nonzero(unusable & is_span)),
    )
    duration[unusable | ~is_span] = 0


def drop_outlying_times(
    start: Ints, duration: Ints, kept: Flags, on_host: Flags, notes: Notes
) -> None:
    """Clears `kept` for events far from the rest. Device clocks sometimes report 0, or noise."""
    before = int(np.count_nonzero(kept))
    kept &= start != MISSING
    trusted = kept & (start != 0)
    if (trusted & on_host).any():
        trusted &= on_host
    if trusted.any():
        first, last = min_max(start, trusted)
        if last - first > _YEAR_NS:
            middle = int(np.quantile(start[trusted], 0.5, method="higher"))
            trusted &= (start > middle - _YEAR_NS) & (start < middle + _YEAR_NS)
            first, last = min_max(start, trusted)
        earliest = first - max(_MARGIN_BEFORE_NS, last - first)
        early = np.flatnonzero(kept & (start < earliest))
        kept[early] = start[early] + duration[early] >= earliest
        kept &= start <= last + max(_MARGIN_AFTER_NS, last - first)
    notes.warn(
        "bad_timestamp",
        "{n} {event was|events were} set aside: a timestamp of zero, none, or far from all others",
        before - int(np.count_nonzero(kept)),
    )


def clip_overlong_work(events: Events, notes: Notes) -> tuple[Ints, Ints]:
    """Ends bogus device work where the next starts. Returns its rows and recorded durations."""
    work = events.of_kind(*DEVICE_WORK)
    clipped: dict[int, int] = {}
    for stream in equal_runs(events.track[work]):
        clipped.update(_overlong_work(events, work[stream]))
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


def _overlong_work(events: Events, rows: Ints) -> Iterator[tuple[int, int]]:
    """Yields the bogus rows of one stream, each with the time until the next work starts."""
    start, end = events.spans(rows)
    length = end - start
    launch = events.launch[rows]
    soonest_later_end = np.minimum.accumulate(end[::-1])[::-1][1:]
    suspects = np.flatnonzero((end[:-1] > soonest_later_end) & (length[:-1] > _MIN_BOGUS_NS))
    if not len(suspects):
        return
    typical = np.quantile(length, 0.5, method="lower")
    for at in suspects[length[suspects] // _MIN_BOGUS_RATIO > typical].tolist():
        first = int(np.searchsorted(start, start[at], "right"))
        later = slice(first, first + _LOOK_AHEAD_EVENTS)
        # Branches of one graph launch may be reported on one stream.
        other_launch = (launch[later] != launch[at]) | (launch[at] < 0)
        overtaken = np.count_nonzero((end[later] < end[at]) & other_launch)
        overrun = end[at] - start[-1] > max(_MAX_OVERRUN_NS, 2 * (start[-1] - start[0]))
        # Collectives do wait long for other ranks, so they take stronger evidence.
        many = overtaken > _MAX_OVERTAKEN and events.kind[rows[at]] != Kind.COLLECTIVE
        if overtaken and (many or overrun):
            yield int(rows[at]), int(start[first] - start[at])


def note_gaps(tables: Tables, lost_launches: Ints, format_: str | None, notes: Notes) -> None:
    if format_ in _NO_TIMELINE_MESSAGES:
        notes.info("no_timeline", _NO_TIMELINE_MESSAGES[format_])
        return
    events = tables.events
    if _lacks_collective_events(tables):
        notes.warn(
            "host_only_communication",
            "communication seen on host only: the trace has no collective on the device, so any "
            "wait for one does not count as communication",
        )
    if not tables.devices.measured.any():
        if not any(note.kind in _UNMEASURED_NOTES for note in notes.templates()):
            _note_unmeasured(tables, len(events.of_kind(Kind.LAUNCH)), notes)
        return
    notes.warn(
        "lost_kernels",
        "{n} {launch has|launches have} no kernel: the profiler lost that work, so some of the "
        "idle time is not real",
        len(lost_launches),
    )
    if not len(events.of_kind(Kind.LOADER)):
        notes.info(
            "no_loader",
            "{n} {capture has|captures have} no data loader span, so input wait is unknown there",
        )
    if not len(tables.phases):
        notes.info(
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


def _lacks_collective_events(tables: Tables) -> bool:
    events = tables.events
    on_cpu = tables.devices.device[0] == HOST
    if len(events.of_kind(Kind.HOST_COLLECTIVE if on_cpu else Kind.COLLECTIVE)):
        return False
    launched = any(name.startswith(HOST_LAUNCH_PREFIXES) for name in events.name.values)
    return launched or len(tables.collectives) > 0


def note_dropped_ops(events: Events, values: ArgValues, notes: Notes) -> None:
    """Warns if a tool has dropped ops, which shows as gaps in their consecutive ids."""
    sample = values.take(np.arange(min(len(values), _MAX_SAMPLED_VALUES)))
    is_op = events.is_kind(*NAMED_SPANS)
    strides = np.diff(sorted_unique(values_among(sample, is_op, Arg.EXTERNAL_ID)[1]))
    if len(strides) < _MIN_OPS or len(sorted_unique(strides)) < _MIN_STRIDES:
        return
    if np.mean(strides > 1) > _MAX_SKIPPED_SHARE:
        notes.warn(
            "ops_missing",
            "the ops' ids skip often, so events were dropped from this trace and some of its "
            "idle time is not real; use the original",
        )
