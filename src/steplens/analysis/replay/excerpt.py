"""A few consecutive steps of a capture, taken out at a cost that follows their size."""

from dataclasses import dataclass, replace
from functools import cached_property
from re import Pattern
from typing import Self

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, follow
from steplens.core.intervals import Intervals
from steplens.core.trees import nearest, outermost
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, FRAMES, HOST, POINTS, Events, Kind, Steps, among

# Work starts this long after its launch at most. Further on, its step is not looked for.
_QUEUE_ROWS = 50_000


@dataclass(frozen=True)
class Excerpt:
    tables: Tables
    """Its `events`, `steps`, `collectives` and `waits` are the excerpt's, the rest whole."""
    whole: Tables
    ids: Ints
    """The row in `whole` of each event."""
    start: int
    host_end: int

    @classmethod
    def of(cls, whole: Tables, steps: Steps) -> Self:
        start = int(steps.host_start_ns.min())
        host_end = int(steps.host_end_ns.max())
        ids = _with_ancestors(whole.events, _rows(whole, start, host_end, int(steps.end_ns.max())))

        def placed(rows: Ints) -> Ints:
            at = np.searchsorted(ids, rows)
            at[at == len(ids)] = NONE
            return np.where((rows >= 0) & (follow(ids, at) == rows), at, NONE)

        events = whole.events.take(ids)
        collectives = replace(whole.collectives, event=placed(whole.collectives.event))
        waits = type(whole.waits)(*map(placed, whole.waits.columns().values()))
        events = replace(
            events,
            name=_dense(events.name),
            parent=placed(events.parent),
            frame=placed(events.frame),
            launch=placed(events.launch),
        )
        tables = replace(
            whole,
            events=events,
            steps=steps,
            collectives=collectives.take(np.flatnonzero(collectives.event >= 0)),
            waits=waits.take(np.flatnonzero((waits.waiter >= 0) & (waits.awaited >= 0))),
        )
        return cls(tables, whole, ids, start, host_end)

    @property
    def events(self) -> Events:
        return self.tables.events

    @cached_property
    def on_cpu(self) -> bool:
        return self.tables.devices.device[0] == HOST

    @cached_property
    def step_numbers(self) -> Ints:
        return np.unique(self.tables.steps.step)

    def named(self, pattern: Pattern[str], *kinds: Kind) -> Ints:
        """The events of these kinds with the pattern in their name."""
        rows = self.events.of_kind(*kinds)
        rows = rows[self.events.start_ns[rows] + self.events.duration_ns[rows] > self.start]
        return self.matching(pattern, rows)

    def matching(self, pattern: Pattern[str], rows: Ints) -> Ints:
        return rows[self.events.name.take(rows).where(pattern.search)]

    def in_steps(self, rows: Ints) -> Ints:
        return rows[np.isin(self.events.step[rows], self.step_numbers)]

    def time_of(self, rows: Ints) -> Intervals:
        return Intervals.covering(*self.events.spans(rows))

    def flags(self, rows: Ints) -> Flags:
        found = np.zeros(len(self.events), bool)
        found[rows] = True
        return found

    def holder(self, rows: Ints, spans: Ints) -> Ints:
        """For each event, the innermost of the spans that it is, lies in or was launched in."""
        return nearest(self.events.parent, self.flags(spans), rows)

    def under(self, rows: Ints, spans: Ints) -> Ints:
        return rows[self.holder(rows, spans) >= 0] if len(spans) else rows[:0]

    def topmost(self, spans: Ints) -> Ints:
        """Without those that lie in another."""
        return spans.compress(outermost(self.events.parent, self.flags(spans), spans) == spans)


def _rows(tables: Tables, start: int, host_end: int, end: int) -> Ints:
    events, found = tables.events, [np.empty(0, np.int64)]
    tracks = np.arange(len(tables.tracks) + 1, dtype=events.track.dtype)
    bounds = np.searchsorted(events.track, tracks).tolist()
    for track, is_stream in enumerate((tables.tracks.device.codes >= 0).tolist()):
        low, high = bounds[track : track + 2]
        times = events.start_ns[low:high]
        first, last = low + np.searchsorted(times, [start, (end if is_stream else host_end) + 1])
        rows = np.arange(
            max(first - 1, low) if not is_stream else max(first - _QUEUE_ROWS, low),
            min(last + _QUEUE_ROWS * is_stream, high),
        )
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
    kept[NONE] = True
    while len(rows):
        kept[rows] = True
        spans = rows[~among(events.kind[rows], *FRAMES)]
        rows = np.concatenate([events.parent[rows], events.frame[spans], events.launch[spans]])
        rows = rows[~kept[rows]]
    return np.flatnonzero(kept[:-1])


def _dense(text: Text) -> Text:
    """Rules look at the names again and again, so drop those that are not here."""
    return text.relabelled(str)
