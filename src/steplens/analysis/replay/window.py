"""A few consecutive steps of one capture, as tables of their own."""

from dataclasses import replace

import numpy as np

from steplens.core.arrays import NONE, Ints, take_or
from steplens.core.intervals import Intervals
from steplens.core.trees import nearest_ancestor, outermost_ancestor
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, FRAMES, HOST, POINTS, Events, Kind, Steps, among
from steplens.taxonomy.tags import Tag

# How many events of a stream, before and after the steps, are searched for work of the steps.
_MAX_QUEUED_EVENTS = 50_000


class StepWindow:
    """The events of some steps. Methods take and return rows of the window's own `events`."""

    def __init__(self, capture: Tables, steps: Steps) -> None:
        """Cuts out the events that overlap `steps`, with their parents and launches."""
        self.capture = capture  # The capture that the window was cut from.
        self.on_cpu = capture.devices.device[0] == HOST
        self.step_numbers = np.unique(steps.step)
        self.start = int(steps.host_start_ns.min())  # When the first step starts on the host.
        # When the last step ends on the host. The device may still be working.
        self.host_end = int(steps.host_end_ns.max())
        self.host_time = Intervals.between(self.start, self.host_end)
        overlapping = _overlapping_rows(capture, self.start, self.host_end, int(steps.end_ns.max()))
        # The row of each event in `capture`.
        self.ids = ids = _with_ancestors(capture.events, overlapping)

        def renumber(rows: Ints) -> Ints:
            at = np.searchsorted(ids, rows)
            at[at == len(ids)] = NONE
            return np.where((rows >= 0) & (take_or(ids, at) == rows), at, NONE)

        events = capture.events.take(ids)
        collectives = replace(capture.collectives, event=renumber(capture.collectives.event))
        waits = type(capture.waits)(*map(renumber, capture.waits.columns().values()))
        self.events = replace(
            events,
            name=events.name.pruned(),  # Or every search would visit all the capture's names.
            parent=renumber(events.parent),
            frame=renumber(events.frame),
            launch=renumber(events.launch),
        )
        # Its events, steps, collectives and waits are cut; other tables are whole.
        self.tables = replace(
            capture,
            events=self.events,
            steps=steps,
            collectives=collectives.filter(collectives.event >= 0),
            waits=waits.filter((waits.waiter >= 0) & (waits.awaited >= 0)),
        )

    def find(self, tag: Tag, *kinds: Kind) -> Ints:
        """The events of these kinds that have the tag, and do not end before the window starts."""
        rows = self.events.with_tag(self.events.of_kind(*kinds), tag)
        return rows[self.events.spans(rows)[1] > self.start]

    def in_steps(self, rows: Ints) -> Ints:
        return rows[np.isin(self.events.step[rows], self.step_numbers)]

    def sort_by_start(self, rows: Ints) -> Ints:
        return rows[np.argsort(self.events.start_ns[rows], kind="stable")]

    def enclosing(self, rows: Ints, spans: Ints) -> Ints:
        """For each event, the innermost of `spans` that is it, encloses it or launched it."""
        return nearest_ancestor(self.events.parent, self.events.mask(spans), rows)

    def under(self, rows: Ints, spans: Ints) -> Ints:
        """The events that one of `spans` encloses or launched."""
        return rows[self.enclosing(rows, spans) >= 0] if len(spans) else rows[:0]

    def outermost(self, spans: Ints) -> Ints:
        """The spans that are not nested in another of them."""
        roots = outermost_ancestor(self.events.parent, self.events.mask(spans), spans)
        return spans.compress(roots == spans)


def _overlapping_rows(tables: Tables, start: int, host_end: int, end: int) -> Ints:
    """The host spans between `start` and `host_end`, and the work that runs or is launched there.

    Each track is bisected, so the cost follows the size of the window and not of the capture.
    """
    events = tables.events
    found = [np.empty(0, np.int64)]
    tracks = np.arange(len(tables.tracks) + 1, dtype=events.track.dtype)
    bounds = np.searchsorted(events.track, tracks).tolist()
    for track, is_stream in enumerate((tables.tracks.device.codes >= 0).tolist()):
        low, high = bounds[track : track + 2]
        times = events.start_ns[low:high]
        first, last = low + np.searchsorted(times, [start, (end if is_stream else host_end) + 1])
        before, after = (_MAX_QUEUED_EVENTS, _MAX_QUEUED_EVENTS) if is_stream else (1, 0)
        rows = np.arange(max(first - before, low), min(last + after, high))
        begun, ended = events.spans(rows)
        wanted = (begun >= start) | (ended > start)
        if is_stream:
            launch = events.launch[rows]
            wanted &= (begun <= end) | ((launch >= 0) & (events.start_ns[launch] <= host_end))
            wanted &= among(events.kind[rows], *DEVICE_WORK)
        found.append(rows[wanted & ~among(events.kind[rows], *POINTS)])
    return np.concatenate(found)


def _with_ancestors(events: Events, rows: Ints) -> Ints:
    kept = np.zeros(len(events) + 1, bool)
    kept[NONE] = True  # The extra last slot, so that a missing reference ends the climb.
    while len(rows):
        kept[rows] = True
        spans = rows[~among(events.kind[rows], *FRAMES)]
        rows = np.concatenate([events.parent[rows], events.frame[spans], events.launch[spans]])
        rows = rows[~kept[rows]]
    return np.flatnonzero(kept[:-1])
