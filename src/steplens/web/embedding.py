"""Packs an excerpt of the timeline into a given number of bytes, for `static/embedded.js`.

What does not fit is given up in this order: all but two captures, and then the separate identity of
short neighbouring slices, Python frames first and device work last. The picture stays true, since a
merged slice keeps its count and how busy it is.
"""

import base64
import gzip
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from steplens.analysis.path import critical_events
from steplens.analysis.spans import stated_stack
from steplens.analysis.timeline import (
    NO_CRITICAL_EVENTS,
    CriticalEvents,
    Lane,
    LaneBuckets,
    Marks,
    PathLine,
    Track,
    TrackIndex,
    bucket_maxima,
)
from steplens.api import timeline as routes
from steplens.api.timeline import RunTimeline
from steplens.api.timeline_index import RunIndex
from steplens.core import arrays
from steplens.core.arrays import NONE, Ints
from steplens.core.numbers import format_numbers
from steplens.core.units import format_time, plural
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, Phase, among
from steplens.views import slices
from steplens.views.serialization import to_json
from steplens.views.text import truncate
from steplens.web.excerpts import EventId, Excerpt

# A slice takes about this much of the file, until an attempt has measured it.
_BYTES_PER_SLICE = 6
_MIN_CAPTURES = 2
# Further captures are added up to this many slices, so that an ordinary report stays small.
_MAX_SLICES_OF_MANY = 150_000
_MAX_SLICES_OF_EVIDENCE = 30_000
# The most slices in a lane of device work, from no limit on. Other lanes get a share of that.
_LANE_LIMITS = (None, *(2**bits for bits in range(19, 4, -1)))
_SHARES = {"python": 1 / 16, "thread": 1 / 4, "marks": 1 / 4}
_MAX_SAMPLES = 2048
_MAX_TEXT_CHARS = 20_000
_LONG_ARGS = '{"arguments": "too long for a report"}'
_NO_ROWS: Ints = np.empty(0, np.int64)


def pack(data: bytes) -> str:
    """Compresses what a browser will read with `unpack` in `static/embedded.js`."""
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


@dataclass(frozen=True)
class Embedded:
    """An excerpt as a report holds it."""

    excerpt: Excerpt
    packed: str | None
    """None if not even its coarsest form fits."""
    remarks: list[str]
    """What was left out."""
    events: dict[tuple[int, int], Ints] = field(default_factory=dict)
    """By rank and capture, the sorted ids of the events that can be selected."""
    names: Sequence[str] = ()

    def has(self, event: EventId) -> bool:
        return event.row in self.events.get((event.rank, event.capture), _NO_ROWS)


def embed(timeline: RunTimeline, excerpt: Excerpt, max_bytes: int) -> Embedded:
    index = timeline.runs[0].index
    max_slices = max_bytes // _BYTES_PER_SLICE
    many = _MAX_SLICES_OF_EVIDENCE if excerpt.evidence else _MAX_SLICES_OF_MANY
    windows: list[_Window] = []
    for part in excerpt.parts:
        window = _Window(index, excerpt, part)
        total = sum(each.slice_count(None) for each in (*windows, window))
        if len(windows) >= _MIN_CAPTURES and total > min(many, max_slices):
            break
        windows.append(window)
    critical = cache(partial(_critical_rows, index, excerpt))
    # Evidence needs its own event, so a step that would be merged gives way to a shorter stretch.
    limits = _LANE_LIMITS[:1] if excerpt.evidence and excerpt.step is not None else _LANE_LIMITS
    attempts = [(windows, None)] if len(windows) > _MIN_CAPTURES else []
    for kept, limit in [*attempts, *((windows[:_MIN_CAPTURES], each) for each in limits)]:
        count = sum(each.slice_count(limit) for each in kept)
        if count <= max_slices or (limit and limit == limits[-1]):
            embedded = _encode(timeline, excerpt, kept, critical(), limit)
            if (size := len(embedded.packed or "")) <= max_bytes:
                return embedded
            max_slices = count * max_bytes // size
    return Embedded(excerpt, None, ["This has too many tracks for a report; use steplens serve."])


def _critical_rows(index: RunIndex, excerpt: Excerpt) -> dict[int, CriticalEvents]:
    """For each capture, its part of the critical path of the excerpt's step."""
    if excerpt.step is None:
        return {}
    found = critical_events(index.dataset.select(steps=excerpt.step))
    places = enumerate((part.rank, part.capture) for part in index.parts)
    return {at: found[place] for at, place in places if place in found}


class _LaneSlices(NamedTuple):
    lane: Lane
    buckets: LaneBuckets


@dataclass(frozen=True)
class _Window:
    """What one capture has in an excerpt: all that overlaps it, and all of its step."""

    index: RunIndex
    excerpt: Excerpt
    part: int

    @cached_property
    def tracks(self) -> TrackIndex:
        return self.index.tracks(self.part)

    @property
    def ahead_ns(self) -> int:
        return self.index.offsets[self.part]

    @property
    def span(self) -> tuple[int, int]:
        """The excerpt on this capture's clock."""
        return self.excerpt.start_ns + self.ahead_ns, self.excerpt.end_ns + self.ahead_ns

    @cached_property
    def lanes(self) -> list[list[Lane]]:
        """Those of each track, without the empty ones at its end."""
        found = []
        for track in self.tracks.tracks:
            lanes = [self._cut(track, track.lanes[depth]) for depth in range(len(track.lanes))]
            while lanes and not len(lanes[-1].row):
                lanes.pop()
            found.append(lanes)
        return found

    def _cut(self, track: Track, lane: Lane) -> Lane:
        start, end = self.span
        is_kept = (lane.start < end) & ((lane.end > start) | (lane.start >= start))
        step = self.excerpt.parts[self.part]
        # The host runs ahead, so it launches a step's work before that step starts on the device.
        if step is not None and track.kind != "steps":
            is_kept |= self.tracks.tables.events.step[lane.row] == step
        return Lane.of(lane.row[is_kept], lane.start[is_kept], lane.end[is_kept])

    def slice_count(self, limit: int | None) -> int:
        """About how many slices it has, with at most `limit` in a lane."""
        return sum(
            min(len(lane.row), _limit_of(track, limit) or len(lane.row))
            for track, lanes in zip(self.tracks.tracks, self.lanes, strict=True)
            for lane in lanes
        )


def _limit_of(track: Track, limit: int | None) -> int | None:
    return limit and int(limit * _SHARES.get(track.kind, 1))


def _reduce(lane: Lane, limit: int | None) -> LaneBuckets:
    count = len(lane.row)
    if limit is None or count <= limit:
        ones = np.ones(count, np.int64)
        lengths = lane.end - lane.start
        return LaneBuckets(lane.row, lane.start, lane.end, ones, lengths, np.arange(count))
    width = (int(lane.start[-1]) - int(lane.start[0])) // limit + 1
    return lane.between(lane.start[0] + np.arange(limit + 1) * width)


class _Texts:
    """Each text once. A stack is a node of a tree, with its caller's node and its frame's text."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.stacks: dict[tuple[int, int], int] = {}

    def add(self, text: str | None) -> int:
        return NONE if text is None else self.texts.setdefault(text, len(self.texts))

    def add_name(self, text: str | None) -> int:
        return self.add(text and truncate(text, _MAX_TEXT_CHARS))

    def add_args(self, text: str | None) -> int:
        return self.add(_LONG_ARGS if text and len(text) > _MAX_TEXT_CHARS else text)

    def add_frame(self, caller: int, name: str | None) -> int:
        return self.stacks.setdefault((caller, self.add_name(name or "")), len(self.stacks))


class _Stacks:
    """`call_stack` of many events, as nodes. Spelling each out would be quadratic in the depth."""

    def __init__(self, tables: Tables, texts: _Texts) -> None:
        self._tables = tables
        self._events = tables.events
        self._texts = texts
        self._of_frame = {NONE: NONE}
        self._of_row = {NONE: NONE}
        self._of_args: dict[int, int] = {}

    def of_event(self, row: int) -> tuple[int, int]:
        """The stack, and for replayed work the one inside it, from where the graph was captured."""
        events = self._events
        if events.kind.item(row) not in DEVICE_WORK:
            return self._of_host(row), NONE
        if (args := events.args.item(row)) >= 0 and self._tables.args.stack[args]:
            return self._stated(row), NONE
        launch = events.launch.item(row)
        origin = launch if launch >= 0 else events.parent.item(row)
        return self._of_host(origin), self._of_host(events.frame.item(row))

    def _of_host(self, row: int) -> int:
        events = self._events
        passed = []
        while (node := self._of_row.get(row)) is None:
            passed.append(row)
            frame = row if events.kind.item(row) in schema.FRAMES else events.frame.item(row)
            if (node := self._frames(frame) if frame != NONE else self._stated(row)) != NONE:
                break
            row = events.parent.item(row)
        self._of_row.update(dict.fromkeys(passed, node))
        return node

    def _frames(self, frame: int) -> int:
        passed = []
        while frame not in self._of_frame:
            passed.append(frame)
            frame = self._events.parent.item(frame)
        node = self._of_frame[frame]
        for each in reversed(passed):
            node = self._of_frame[each] = self._texts.add_frame(node, self._events.name[each])
        return node

    def _stated(self, row: int) -> int:
        if (args := self._events.args.item(row)) not in self._of_args:
            stack = stated_stack(self._tables, row)
            self._of_args[args] = reduce(
                self._texts.add_frame, stack.split(";") if stack else (), NONE
            )
        return self._of_args[args]


def _encode(
    timeline: RunTimeline,
    excerpt: Excerpt,
    windows: Sequence[_Window],
    critical: dict[int, CriticalEvents],
    limit: int | None,
) -> Embedded:
    index = timeline.runs[0].index
    layout = routes.layout(timeline)
    texts = _Texts()
    windows = sorted(windows, key=lambda window: window.part)
    encoders = [
        _Encoder(each, critical.get(each.part, NO_CRITICAL_EVENTS), limit, texts)
        for each in windows
    ]
    parts = [layout["parts"][each.window.part] | each.capture(timeline) for each in encoders]
    on_path = [
        (at, each.window.tracks, each.critical, each.window.ahead_ns)
        for at, each in enumerate(encoders)
    ]
    line = PathLine.of(on_path)
    columns = (line.part, line.track, line.start, line.end, line.is_joined)
    absent = {index.parts[at].rank for at in critical} - {part["rank"] for part in parts}
    data = {
        "parts": parts,
        "warnings": layout["warnings"],
        "texts": list(texts.texts),
        "stacks": list(texts.stacks),
        "path": list(zip(*(column.tolist() for column in columns), strict=True)),
        "path_remark": _describe_path(line, absent),
    }
    events = {
        (part["rank"], part["capture"]): each.rows
        for part, each in zip(parts, encoders, strict=True)
    }
    names = [
        name
        for each in encoders
        for name in each.tables.events.name.take(each.rows).pruned().values
    ]
    return Embedded(excerpt, pack(to_json(data)), list(_omissions(index, encoders)), events, names)


def _describe_path(line: PathLine, absent_ranks: set[int]) -> str:
    rest = f"; it also runs on rank {format_numbers(absent_ranks)}" if absent_ranks else ""
    return f"Traced in step {format_numbers(line.steps)}{rest}"


def _omissions(index: RunIndex, encoders: Sequence["_Encoder"]) -> Iterator[str]:
    shown = {index.parts[each.window.part].rank for each in encoders}
    if absent := set(index.dataset.ranks) - shown:
        yield f"{'Ranks' if len(absent) > 1 else 'Rank'} {format_numbers(absent)} left out."
    merged = [
        (buckets.end - buckets.start)[buckets.count > 1]
        for each in encoders
        for _, buckets in each.all_lanes
    ]
    if widest_ns := int(np.concatenate([_NO_ROWS, *merged]).max(initial=0)):
        count = sum(int((b.count - 1).sum()) for each in encoders for _, b in each.all_lanes)
        yield (
            f"{plural(count, 'short event')} merged into slices of up to {format_time(widest_ns)}, "
            "and not found by a search."
        )


class _Encoder:
    """One capture's part of the data. Times are on the common clock."""

    def __init__(
        self, window: _Window, critical: CriticalEvents, limit: int | None, texts: _Texts
    ) -> None:
        self.window = window
        self.tables = window.tracks.tables
        self._texts = texts
        self._limit = limit
        self._tracks = window.tracks.tracks
        self._lanes = [
            [_LaneSlices(lane, _reduce(lane, _limit_of(track, limit))) for lane in lanes]
            for track, lanes in zip(self._tracks, window.lanes, strict=True)
        ]
        self.all_lanes = [
            lane
            for track, lanes in zip(self._tracks, self._lanes, strict=True)
            if track.kind != "steps"
            for lane in lanes
        ]
        self.rows = np.sort(np.concatenate([_NO_ROWS, *(b.row for _, b in self.all_lanes)]))
        self.critical = critical
        self._marks = Marks(self.tables.events, critical.rows)

    def capture(self, timeline: RunTimeline) -> dict[str, Any]:
        window = self.window
        described = routes.tracks(timeline, window.part)
        details, detail_of_row = self._details()
        tracks = []
        for track, about, lanes in zip(self._tracks, described["tracks"], self._lanes, strict=True):
            encoded = [self._lane(track, *lane, detail_of_row) for lane in lanes]
            tracks.append(about | {"lanes": encoded} | self._samples(track))
        return {
            "start_ns": window.excerpt.start_ns,
            "end_ns": window.excerpt.end_ns,
            "tracks": tracks,
            "tracks_remark": described.get("remark"),
            "details": details,
            "arrows": self._arrows(),
        }

    def _lane(self, track: Track, lane: Lane, buckets: LaneBuckets, detail_of_row: Ints) -> Any:
        """Columns of small numbers, most of them zero. The last event stands for a merged slice."""
        rows = buckets.row
        length = buckets.end - buckets.start
        look = slices.colours(self.tables, track, rows)
        columns = {
            "row_steps": np.diff(rows, prepend=0),
            "gaps": buckets.start - np.append(self.window.ahead_ns, buckets.end[:-1]),
            "lengths": length,
            "counts": buckets.count,
            "idle": length - buckets.busy,
        }
        if track.kind == "steps":
            labels = [slices.label(self.tables, track, row) for row in rows.tolist()]
            more = {"looks": look.tolist(), "labels": labels}
            return {name: column.tolist() for name, column in columns.items()} | more
        start, end = self.tables.events.spans(rows)
        columns["insets"] = start - buckets.start
        columns["overhangs"] = end - buckets.end
        columns["critical"] = self._marks.within(lane, buckets).astype(int)
        columns["details"] = detail_of_row[np.searchsorted(self.rows, rows)]
        return {name: column.tolist() for name, column in columns.items()}

    def _details(self) -> tuple[dict[str, list[Any]], Ints]:
        """What events say besides their times, with each distinct combination once."""
        tables = self.tables
        events = tables.events
        rows = self.rows
        work = np.flatnonzero(among(events.kind[rows], *DEVICE_WORK))
        ops = Text(np.full(len(rows), NONE), []).overlay(work, tables.op_names(rows[work]))
        stacks = list(map(_Stacks(tables, self._texts).of_event, rows.tolist()))
        outer, inner = np.array(stacks, np.int64).reshape(-1, 2).T
        keys = (events.name.codes, events.kind, events.phase, events.step, events.args)
        ids, first = arrays.group_ids(*(key[rows] for key in keys), ops.codes, outer, inner)
        rows = rows[first]
        texts = self._texts
        titles = list(map(events.display_name, rows.tolist()))
        totalled = among(
            events.kind[rows], *DEVICE_WORK, *schema.NAMED_SPANS, *schema.RUNTIME_CALLS
        )
        details: dict[str, list[Any]] = {
            "name": list(map(texts.add_name, events.name.take(rows).tolist())),
            "title": list(map(texts.add_name, titles)),
            "label": [texts.add(slices.shorten_label(title)) for title in titles],
            "kind": [texts.add(schema.KIND_NAMES[kind]) for kind in events.kind[rows].tolist()],
            "phase": [texts.add(Phase(each).name.lower()) for each in events.phase[rows].tolist()],
            "op": list(map(texts.add_name, ops.take(first).tolist())),
            "args": list(map(texts.add_args, tables.args.json.take(events.args[rows]).tolist())),
            "stack": outer[first].tolist(),
            "inner_stack": inner[first].tolist(),
            "step": events.step[rows].tolist(),
            "look": slices.colours(tables, Track("", ""), rows).tolist(),
            "is_totalled": totalled.astype(int).tolist(),
            "is_work": among(events.kind[rows], *DEVICE_WORK).astype(int).tolist(),
        }
        return details, ids

    def _arrows(self) -> dict[str, list[int]]:
        """Each arrow's ends, and the op around a launch, whose selection shows the arrow too."""
        events = self.tables.events
        links = self.tables.links
        work = self.rows[among(events.kind[self.rows], *DEVICE_WORK)]
        source = np.append(events.launch[work], links.source)
        target = np.append(work, links.target)
        owner = np.append(events.parent[work], links.source)
        kept = np.isin(source, self.rows) & np.isin(target, self.rows)
        columns = {"source": source[kept], "target": target[kept], "owner": owner[kept]}
        return {name: np.diff(column, prepend=0).tolist() for name, column in columns.items()}

    def _samples(self, track: Track) -> dict[str, Any]:
        """A counter's levels in the excerpt. Of many, the highest in each stretch."""
        if track.time is None or track.value is None:
            return {}
        start, end = self.window.span
        first, after = track.time.searchsorted([start, end]).tolist()
        time = track.time[max(first - 1, 0) : after].clip(start)
        value = track.value[max(first - 1, 0) : after]
        if len(time) > (count := min(_MAX_SAMPLES, self._limit or _MAX_SAMPLES)):
            edges = np.linspace(time[0], end, count + 1).astype(np.int64)
            value = bucket_maxima(track.time, track.value, edges)
            time = edges[:-1]
        return {"times": (time - self.window.ahead_ns).tolist(), "levels": value.tolist()}
