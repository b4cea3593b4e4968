"""What a timeline shows of a run, at a cost that follows the pixels and not the events.

A track is split into lanes of slices that do not overlap, so that binary search finds those in
view. One event's details, the hits of a search and the totals of a range are found on request.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import cached_property, partial

import numpy as np

from steplens.analysis.platforms import device_title
from steplens.analysis.spans import call_stack
from steplens.core import arrays
from steplens.core.arrays import MISSING, NONE, Flags, Floats, Ints, take_or
from steplens.core.intervals import Intervals
from steplens.core.numbers import natural_key
from steplens.core.records import dataclass
from steplens.core.trees import depths, nearest_ancestor
from steplens.core.versions import Self
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.schema import DEVICE_WORK, Events, Kind, Phase, among
from steplens.taxonomy.kernel_names import distinct_names
from steplens.taxonomy.stable_names import stable_kernel

# Slices that overlap deeper than this are drawn cut.
_MAX_EXTRA_LANES = 8
_MAX_COUNTERS = 32
_MAX_ARROWS = 32


class _Layer(IntEnum):
    """The events of one thread or stream that share a row of the timeline."""

    WORK = 0
    OTHER = 1
    FRAMES = 2
    HIDDEN = 3


_LAYERS = {
    **dict.fromkeys(DEVICE_WORK, _Layer.WORK),
    **dict.fromkeys(schema.FRAMES, _Layer.FRAMES),
    Kind.ALLOCATION: _Layer.HIDDEN,
}
_LAYER_OF_KIND = np.array([_LAYERS.get(kind, _Layer.OTHER) for kind in Kind], np.uint8)


@dataclass(frozen=True)
class LaneBuckets:
    """One slice for each stretch of pixels in which any starts, and one that enters the view."""

    row: Ints
    start: Ints
    end: Ints
    count: Ints
    busy: Ints
    """The time that the slices cover between `start` and `end`."""
    first: Ints
    """The place in the lane of the first of the `count` slices."""


@dataclass(frozen=True, eq=False)
class Lane:
    """Slices that do not overlap, sorted by start. `row` is the event or step of each."""

    row: Ints
    start: Ints
    end: Ints
    covered: Ints
    """The total length of the slices before each, and last of all of them."""

    @classmethod
    def of(cls, row: Ints, start: Ints, end: Ints) -> Self:
        end = np.minimum(end, np.append(start[1:], end[-1:]))
        return cls(
            row.astype(np.int32, copy=False), start, end, np.append(0, np.cumsum(end - start))
        )

    def between(self, edges: Ints) -> LaneBuckets:
        """Reduces the slices to a bucket for each pair of neighbouring `edges`, which are times.

        A slice that outlasts its bucket is the last to start in it, so no wide one is lost.
        """
        bounds = np.searchsorted(self.start, edges)
        entering = int(bounds[0]) - 1
        if entering >= 0 and self.end[entering] > edges[0]:
            bounds = np.append(entering, bounds)
        filled = np.flatnonzero(bounds[1:] > bounds[:-1])
        first = bounds[filled]
        last = bounds[filled + 1] - 1
        # A wide slice keeps its own edges; the small ones before it get a bucket of their own.
        is_split = (last > first) & (self.end[last] - self.start[last] > edges[1] - edges[0])
        first = np.sort(np.append(first, last[is_split]))
        last = np.sort(np.append(last, last[is_split] - 1))
        busy = self.covered[last + 1] - self.covered[first]
        count = last - first + 1
        return LaneBuckets(self.row[last], self.start[first], self.end[last], count, busy, first)


class Lanes:
    """The lanes of a track. Each is indexed when it is first drawn, as there may be thousands."""

    def __init__(self, rows: list[Ints], spans: Callable[[Ints], tuple[Ints, Ints]]) -> None:
        self.rows = rows
        self._spans = spans
        self._built: dict[int, Lane] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, depth: int) -> Lane:
        if depth not in self._built:
            self._built[depth] = Lane.of(self.rows[depth], *self._spans(self.rows[depth]))
        return self._built[depth]


class Marks:
    """Some events of a capture, indexed so that a merged slice can tell if it holds any."""

    def __init__(self, events: Events, rows: Ints) -> None:
        self.rows = rows
        self._is_marked = events.mask(rows)
        self._places: dict[Lane, Ints] = {}

    def within(self, lane: Lane, buckets: LaneBuckets) -> Flags:
        if lane not in self._places:
            self._places[lane] = np.flatnonzero(arrays.gather(self._is_marked, lane.row))
        places = self._places[lane]
        after = places.searchsorted(buckets.first + buckets.count)
        return np.asarray(after > places.searchsorted(buckets.first))


def _rows_by_lane(events: Events, layer: Ints) -> dict[tuple[int, int], list[Ints]]:
    """For each track and layer, the events of each lane: one lane or more for each depth."""
    parent = events.parent
    is_nested = arrays.gather(events.track, parent) == events.track
    is_nested &= arrays.gather(layer, parent) == layer
    level = depths(np.where(is_nested, parent, NONE)) * len(_Layer) + layer
    rows = arrays.order_of_codes(level).astype(np.int32)
    level = arrays.gather(level, rows)
    track = arrays.gather(events.track, rows)
    follows = (level[1:] == level[:-1]) & (track[1:] == track[:-1])
    bounds = np.concatenate([[0], np.flatnonzero(~follows) + 1, [len(rows)]])

    def overlaps_next(block: slice) -> Flags:
        start, end = events.spans(rows[block.start : block.stop + 1])
        return np.asarray(follows[block] & (start[1:] < end[:-1]))

    overlapping = arrays.rows_where(overlaps_next, len(follows))
    has_overlaps = np.diff(overlapping.searchsorted(bounds)) > 0
    columns = (bounds[:-1], bounds[1:], track[bounds[:-1]], layer[rows[bounds[:-1]]], has_overlaps)
    found: dict[tuple[int, int], list[Ints]] = defaultdict(list)
    for first, stop, own_track, own_layer, is_split in zip(
        *(c.tolist() for c in columns), strict=True
    ):
        if own_layer != _Layer.HIDDEN:
            own = rows[first:stop]
            found[own_track, own_layer] += split_overlaps(events, own) if is_split else [own]
    return found


def split_overlaps(events: Events, rows: Ints) -> list[Ints]:
    """Spreads sorted events over as few lanes as keep them from overlapping."""
    start, end = events.spans(rows)
    lane = np.zeros(len(rows), np.int8)
    rest = np.arange(len(rows))
    for _ in range(_MAX_EXTRA_LANES):
        overlaps = np.append(False, start[rest[1:]] < np.maximum.accumulate(end[rest])[:-1])
        # Of a chain in which each overlaps only the one before, every other one can stay.
        position = np.arange(len(rest))
        is_odd = (position - np.maximum.accumulate(np.where(overlaps, 0, position))) % 2 == 1
        reach = np.maximum.accumulate(np.where(is_odd, start[rest], end[rest]))
        rest = rest[is_odd | np.append(False, start[rest[1:]] < reach[:-1])]
        if not len(rest):
            break
        lane[rest] += 1
    return arrays.split_by(rows, lane)


@dataclass(frozen=True)
class Track:
    """A row of the timeline, with either `lanes` of slices or samples of a counter."""

    name: str
    kind: str
    """`steps`, `stream`, `marks`, `thread`, `python`, `memory` or `counter`."""
    lanes: Lanes | tuple[()] = ()
    time: Ints | None = None
    value: Floats | None = None
    source: int = NONE
    """The row in the table of tracks whose events it shows."""
    layer: int = NONE


@dataclass(frozen=True)
class TrackIndex:
    tables: Tables

    @cached_property
    def tracks(self) -> list[Track]:
        """All tracks, with the device's first, since that is what a step waits for."""
        spans = list(self._spans())
        on_device = [track for track in spans if track.kind in ("stream", "marks")]
        on_host = [track for track in spans if track.kind in ("thread", "python")]
        return [*self._steps(), *on_device, *self._counters(), *on_host]

    @cached_property
    def extent(self) -> tuple[int, int]:
        """From the start of the first step to the end of the last; with none, of the events."""
        steps = self.tables.steps
        events = self.tables.events
        if len(steps):
            return int(steps.start_ns.min()), int(steps.end_ns.max())
        start, end = events.spans(np.arange(len(events)))
        return (int(start.min()), int(end.max())) if len(events) else (0, 0)

    def tracks_of(self, rows: Ints) -> Ints:
        """The number of the track that shows each of these events, or none."""
        events = self.tables.events
        keys = np.array([track.source * len(_Layer) + track.layer for track in self.tracks], int)
        wanted = events.track[rows].astype(int) * len(_Layer) + _LAYER_OF_KIND[events.kind[rows]]
        return arrays.index_of(keys, wanted)

    def title_of(self, event: int) -> str:
        """An event's name. A kernel's is short, but tells it from the capture's other kernels."""
        events = self.tables.events
        name = events.name[event] or ""
        if int(events.kind[event]) not in schema.KERNELS:
            return name
        traits = events.name_index.tables[0]
        stem = events.display_name(event)
        alike = traits.name.take(np.flatnonzero(traits.short_name.is_in(stem))).tolist()
        return distinct_names(dict.fromkeys(filter(None, alike), stem)).get(name, stem)

    def place_of(self, event: int) -> tuple[int, int] | None:
        """The numbers of the track and the lane that show an event, or None."""
        source = int(self.tables.events.track[event])
        for number, track in enumerate(self.tracks):
            for depth, rows in enumerate(
                track.lanes.rows if track.lanes and track.source == source else ()
            ):
                position = int(np.searchsorted(rows, np.int32(event)))
                if position < len(rows) and rows[position] == event:
                    return number, depth
        return None

    def _steps(self) -> list[Track]:
        steps = self.tables.steps
        rows = [np.arange(run.start, run.stop) for run in arrays.equal_runs(steps.device.codes)]
        lanes = Lanes(rows, lambda own: (steps.start_ns[own], steps.end_ns[own]))
        return (
            [Track("Steps, by device" if len(rows) > 1 else "Steps", "steps", lanes)]
            if rows
            else []
        )

    def _spans(self) -> Iterator[Track]:
        events = self.tables.events
        if not len(events):
            return
        tracks = self.tables.tracks
        first = np.append(0, np.flatnonzero(events.track[1:] != events.track[:-1]) + 1)
        numbers = events.track[first]
        has_steps = np.logical_or.reduceat(events.is_kind(Kind.STEP), first)
        is_remark = events.is_kind(Kind.PROFILER, Kind.INSTANT, *schema.CAPTURED)
        only_remarks = np.logical_and.reduceat(is_remark, first).tolist()
        devices = tracks.device.take(numbers)
        titles = devices.map_text(partial(device_title, self.tables)).tolist()
        ranked = sorted({"", *devices.values}, key=natural_key)
        place = devices.map(
            {name: at for at, name in enumerate(ranked)}.get, np.int64, ranked.index("")
        )
        lanes = _rows_by_lane(events, arrays.gather(_LAYER_OF_KIND, events.kind))
        for at in np.lexsort((-np.diff(first, append=len(events)), ~has_steps, place)).tolist():
            track = int(numbers[at])
            # The profiler's remarks about itself lie on made-up threads.
            if only_remarks[at] and not (tracks.tid[track] or "").isdecimal():
                continue
            device = devices[at]
            name = tracks.name[track]
            noun = "stream" if device else "thread"
            name = (name or f"{noun} {(tracks.tid[track] or '').removeprefix(f'{noun} ')}").strip()
            name = f"{titles[at]} · {name}" if device else name
            layers = {
                _Layer.WORK: (name, "stream"),
                _Layer.OTHER: (f"{name} · marks", "marks") if device else (name, "thread"),
                _Layer.FRAMES: (f"{name} · Python", "python"),
            }
            for layer, (title, kind) in layers.items():
                if rows := lanes.get((track, layer)):
                    yield Track(title, kind, Lanes(rows, events.spans), source=track, layer=layer)

    @cached_property
    def _counter_series(self) -> list[Ints]:
        counters = self.tables.counters
        known = np.flatnonzero(np.isfinite(counters.value))
        series = arrays.group_ids(counters.track, counters.name.codes, counters.series.codes)[0]
        return arrays.split_by(known, series[known])

    @property
    def hidden_counters(self) -> int:
        return max(len(self._counter_series) - _MAX_COUNTERS, 0)

    def _counters(self) -> Iterator[Track]:
        blocks = self.tables.allocations
        counters = self.tables.counters
        known = np.flatnonzero(blocks.allocated_bytes != MISSING)
        for rows in arrays.split_by(known, blocks.device.codes[known]):
            name = f"Memory · {device_title(self.tables, blocks.device[rows[0]])}"
            levels = blocks.allocated_bytes[rows].astype(float)
            yield _counter_track(name, "memory", blocks.time_ns[rows], levels)
        for rows in self._counter_series[:_MAX_COUNTERS]:
            name = f"{counters.name[rows[0]]} · {counters.series[rows[0]]}"
            yield _counter_track(name, "counter", counters.time_ns[rows], counters.value[rows])


@dataclass(frozen=True)
class CriticalEvents:
    """The part of the critical path that lies in one capture."""

    rows: Ints
    """The sorted events that it spends any time in."""
    anchor: Ints
    """For each piece of it, an event on the track where that lies."""
    start: Ints
    end: Ints


NO_CRITICAL_EVENTS = CriticalEvents(*np.empty((4, 0), np.int64))


@dataclass(frozen=True)
class PathLine:
    """The critical path as stretches that each stay on one track, in order of time."""

    part: Ints
    track: Ints
    start: Ints
    end: Ints
    is_joined: Flags
    """Whether it follows from the one before, which it does not after steps with no path."""
    steps: list[int]

    @classmethod
    def of(cls, captures: Iterable[tuple[int, TrackIndex, CriticalEvents, int]]) -> Self:
        """From each capture's number, index, part of the path, and how far its clock is ahead."""
        columns = [np.empty((5, 0), np.int64)]
        for part, index, path, ahead in captures:
            places = (np.full(len(path.anchor), part), index.tracks_of(path.anchor))
            step = index.tables.events.step[path.anchor]
            columns.append(np.array([*places, path.start - ahead, path.end - ahead, step]))
        table = np.hstack(columns)
        table = table[:, (table[2] < table[3]) & (table[1] >= 0)]
        part, track, start, end, step = table[:, np.lexsort((table[3], table[2]))]
        is_joined = np.abs(np.diff(step, prepend=step[:1] - 2)) <= 1
        stays = (np.diff(part, prepend=-1) == 0) & (np.diff(track, prepend=-1) == 0) & is_joined
        first = np.flatnonzero(~stays)
        ends = np.maximum.reduceat(end, first) if len(first) else end
        ends[:-1] = np.minimum(ends[:-1], start[first[1:]])
        steps = arrays.sorted_unique(step[step >= 0]).tolist()
        return cls(part[first], track[first], start[first], ends, is_joined[first], steps)

    def between(self, start: int, end: int, width: int) -> list[tuple[int, int, int, int, bool]]:
        """The stretches in a view and next to it. Of those that start in one pixel, the last."""
        first = max(int(self.end.searchsorted(start)) - 1, 0)
        rows = np.arange(first, min(int(self.start.searchsorted(end)) + 1, len(self.start)))
        pixel = (self.start[rows] - start) // max((end - start) // width, 1)
        rows = rows[np.diff(pixel, append=pixel[-1:] + 1) > 0]
        columns = (self.part, self.track, self.start, self.end, self.is_joined)
        return list(zip(*(column[rows].tolist() for column in columns), strict=True))


def _counter_track(name: str, kind: str, time: Ints, value: Floats) -> Track:
    order = np.argsort(time, kind="stable")
    return Track(name, kind, time=time[order], value=value[order])


def bucket_maxima(time: Ints, value: Floats, edges: Ints) -> Floats:
    """For each bucket, the highest level that holds in it. NaN before the first sample."""
    bounds = np.searchsorted(time, edges)
    maxima = np.where(bounds[:-1] > 0, value[bounds[:-1] - 1], np.nan)
    if len(filled := np.flatnonzero(bounds[1:] > bounds[:-1])):
        highest = np.maximum.reduceat(value[: bounds[-1]], bounds[filled])
        maxima[filled] = np.fmax(maxima[filled], highest)
    return maxima


@dataclass(frozen=True)
class EventDetail:
    """What the panel of a selected event shows."""

    name: str | None
    kind: str
    start_ns: int
    duration_ns: int
    step: int | None
    phase: str
    op: str | None
    args: str | None
    stack: str | None
    arrows: list[tuple[int, int]]
    """Pairs of events: a launch and its work, or an op and its gradient."""
    hidden_arrows: int


@dataclass(frozen=True)
class NameTotal:
    name: str
    kind: str
    calls: int
    total_ns: int


def event_detail(tables: Tables, event: int) -> EventDetail:
    events = tables.events
    links = tables.links
    row = np.array([event])
    is_work = bool(among(events.kind[row], *DEVICE_WORK)[0])
    work = row if is_work else np.flatnonzero((events.launch == event) | (events.parent == event))
    work = work[events.launch[work] >= 0]
    linked = np.flatnonzero((links.source == event) | (links.target == event))
    arrow_count = len(work) + len(linked)
    work = work[:_MAX_ARROWS]
    linked = linked[:_MAX_ARROWS]
    sources = np.append(events.launch[work], links.source[linked]).tolist()
    return EventDetail(
        name=events.name[event],
        kind=schema.KIND_NAMES[events.kind[event]],
        start_ns=int(events.start_ns[event]),
        duration_ns=int(events.duration_ns[event]),
        step=int(events.step[event]) if events.step[event] >= 0 else None,
        phase=Phase(events.phase[event]).name.lower(),
        op=tables.op_names(row)[0] if is_work else None,
        args=tables.args.json.take(events.args[row])[0],
        stack=call_stack(tables, event),
        arrows=list(zip(sources, np.append(work, links.target[linked]).tolist(), strict=True)),
        hidden_arrows=arrow_count - len(sources),
    )


def _matching_names(tables: Tables, text: str) -> Flags:
    """Flags the name codes that match a search, plus a last for none. An exact match wins alone."""
    names = tables.events.name.values
    wanted = text.casefold()
    if text in names:
        return np.array([*(name == text for name in names), False])
    matches = [wanted in name.casefold() for name in names]
    if not any(matches):
        # A table shows a kernel by a short name, which need not be part of its whole one.
        matches = [stable_kernel(name) == text for name in names]
    return np.array([*matches, False])


def search_events(tables: Tables, text: str) -> Ints:
    """The rows of the events whose name matches a search, or whose stated op does.

    A captured event stands for its work.
    """
    events = tables.events
    matches = arrays.gather(_matching_names(tables, text), events.name.codes)
    if text not in events.name.values and (tables.args.op.codes >= 0).any():
        wanted = text.casefold()
        is_op = tables.args.op.is_in(text)
        is_op = is_op if is_op.any() else tables.args.op.where(lambda op: wanted in op.casefold())
        matches |= take_or(is_op, events.args, False)
    is_captured = events.is_kind(*schema.CAPTURED)
    if (is_hit := matches & is_captured).any():
        work = events.of_kind(*DEVICE_WORK)
        launches = events.frame[work]
        for rows in (launches, take_or(events.frame, launches)):
            matches[work[nearest_ancestor(events.parent, is_hit, rows) >= 0]] = True
    return np.flatnonzero(matches & ~is_captured & (events.kind != Kind.ALLOCATION))


def totals_between(tables: Tables, start: int, end: int) -> tuple[list[NameTotal], int]:
    """Totals by name of the parts of events in a range, and how long any device was busy in it."""
    events = tables.events
    rows = np.flatnonzero((events.start_ns < end) & (events.start_ns + events.duration_ns > start))
    rows = rows[among(events.kind[rows], *DEVICE_WORK, *schema.NAMED_SPANS, *schema.RUNTIME_CALLS)]
    first, last = (times.clip(start, end) for times in events.spans(rows))
    is_work = among(events.kind[rows], *DEVICE_WORK)
    ids, examples = arrays.group_ids(events.name.codes[rows], events.kind[rows])
    time = arrays.group_sums(ids, last - first, len(examples))
    columns = (rows[examples], np.bincount(ids), time)
    totals = [
        NameTotal(events.display_name(row), schema.KIND_NAMES[events.kind[row]], calls, total)
        for row, calls, total in zip(*(each.tolist() for each in columns), strict=True)
        if events.name[row]
    ]
    return totals, Intervals.union_of(first[is_work], last[is_work]).length
