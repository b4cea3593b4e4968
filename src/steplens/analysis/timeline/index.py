"""The tracks of one capture, ready to be drawn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from steplens.analysis.platforms import device_title
from steplens.analysis.timeline.lanes import Lane, lanes_of
from steplens.core.arrays import MISSING, Floats, Ints, group_ids, runs, split_by
from steplens.core.numbers import natural_key
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, FRAMES, Kind, among

_MAX_COUNTERS = 32


@dataclass(frozen=True)
class Track:
    name: str
    kind: str
    """`steps`, `stream`, `marks`, `thread`, `python`, `memory` or `counter`."""
    lanes: list[Lane] = field(default_factory=list)
    time: Ints | None = None
    value: Floats | None = None


@dataclass(frozen=True)
class Index:
    tables: Tables

    @cached_property
    def tracks(self) -> list[Track]:
        """The device first, as that is what a step waits for."""
        spans = list(self._spans())
        on_device = [track for track in spans if track.kind in ("stream", "marks")]
        on_host = [track for track in spans if track.kind in ("thread", "python")]
        return [*self._steps(), *on_device, *self._counters(), *on_host]

    @cached_property
    def end_ns(self) -> int:
        return int(self.tables.steps.end_ns.max(initial=0))

    def place_of(self, event: int) -> tuple[int, int] | None:
        """Its track and lane."""
        for number, track in enumerate(self.tracks):
            for depth, lane in enumerate(track.lanes if track.kind != "steps" else ()):
                at = int(np.searchsorted(lane.row, np.int32(event)))
                if at < len(lane.row) and lane.row[at] == event:
                    return number, depth
        return None

    def _steps(self) -> Iterator[Track]:
        steps = self.tables.steps
        lanes = [
            Lane.of(np.arange(own.start, own.stop), steps.start_ns[own], steps.end_ns[own])
            for own in runs(steps.device.codes)
        ]
        if lanes:
            yield Track("Steps", "steps", lanes)

    def _spans(self) -> Iterator[Track]:
        events, tracks = self.tables.events, self.tables.tracks

        def order(own: slice) -> tuple[object, ...]:
            device = tracks.device[events.track[own.start]] or ""
            return natural_key(device), Kind.STEP not in events.kind[own], own.start - own.stop

        for own in sorted(runs(events.track), key=order):
            track, kind = events.track[own.start], events.kind[own]
            # The profiler's remarks about itself lie on made-up threads.
            if (
                among(kind, Kind.PROFILER, Kind.INSTANT).all()
                and not (tracks.tid[track] or "").isdecimal()
            ):
                continue
            device, name = tracks.device[track], tracks.name[track]
            name = (name or f"{'stream' if device else 'thread'} {tracks.tid[track]}").strip()
            is_frame, is_work = among(kind, *FRAMES), among(kind, *DEVICE_WORK)
            is_other = ~is_frame & ~is_work & (kind != Kind.ALLOCATION)
            name = f"{device_title(self.tables, device)} · {name}" if device else name
            layers = [
                (name, "stream", is_work),
                (f"{name} · marks", "marks", is_other) if device else (name, "thread", is_other),
                (f"{name} · Python", "python", is_frame),
            ]
            for title, layer, flags in layers:
                if len(rows := np.flatnonzero(flags) + own.start):
                    yield Track(title, layer, lanes_of(events, rows))

    def _counters(self) -> Iterator[Track]:
        blocks, counters = self.tables.allocations, self.tables.counters
        known = np.flatnonzero(blocks.allocated_bytes != MISSING)
        for rows in split_by(known, blocks.device.codes[known]):
            device = blocks.device[rows[0]]
            name = f"Memory · {device_title(self.tables, device)}"
            yield _series(
                name, "memory", blocks.time_ns[rows], blocks.allocated_bytes[rows].astype(float)
            )
        known = np.flatnonzero(np.isfinite(counters.value))
        series = group_ids(counters.track, counters.name.codes, counters.series.codes)[0]
        for rows in split_by(known, series[known])[:_MAX_COUNTERS]:
            name = f"{counters.name[rows[0]]} · {counters.series[rows[0]]}"
            yield _series(name, "counter", counters.time_ns[rows], counters.value[rows])


def _series(name: str, kind: str, time: Ints, value: Floats) -> Track:
    order = np.argsort(time, kind="stable")
    return Track(name, kind, time=time[order], value=value[order])


def highest_between(time: Ints, value: Floats, edges: Ints) -> Floats:
    """For each bucket, the highest level that holds in it. NaN before the first sample."""
    at = np.searchsorted(time, edges)
    found = np.where(at[:-1] > 0, value[at[:-1] - 1], np.nan)
    if len(filled := np.flatnonzero(at[1:] > at[:-1])):
        found[filled] = np.fmax(found[filled], np.maximum.reduceat(value[: at[-1]], at[filled]))
    return found
