"""The same steps on several ranks as one graph: its replay, its gains and its critical path.

An `index` is a position in a model's list of ranks, not a rank's number. `retime` writes a replay
back into tables, so that every analysis and view works on a prediction.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from steplens.analysis.cut import filter_events
from steplens.analysis.replay.changes import WORK_CATEGORIES, Change
from steplens.analysis.replay.graph import DependencyGraph, EdgeKind, Edges
from steplens.analysis.replay.streams import MAX_LATENCY_NS, start_nodes
from steplens.analysis.replay.timeline import RankTimeline
from steplens.core import arrays
from steplens.core.arrays import NONE, Flags, Floats, Ints, take_or
from steplens.core.intervals import Intervals
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor
from steplens.store.capture import Tables
from steplens.store.columns import TIME, Table
from steplens.store.schema import DEVICE_WORK, RUNTIME_CALLS, Kind, among

Changes = Mapping[RankTimeline, Sequence[Change]]

# So many at a time stay in the CPU's cache.
_PIECES_PER_BLOCK = 1 << 16


@dataclass(frozen=True)
class ReplayRank:
    """One rank of a model. The columns have a value for each collective in its window."""

    timeline: RankTimeline
    clock_offset: int  # How far its clock is ahead of the model's.
    call: Ints  # The row among the calls of all ranks, or NONE.
    instance: Ints  # A number that all ranks in the collective share, or NONE.
    transfer: Ints | None = None  # How long it took once the last of all ranks had entered.


@dataclass(frozen=True)
class Replay:
    delay: Ints  # Of each edge, after the changes.
    times: Ints  # Of each node, on the model's clock.


@dataclass(eq=False)
class ReplayModel:
    """Some ranks' timelines, joined at their collectives.

    A rank that is not in the model keeps its recorded effect: waiting for it is part of each
    collective's transfer time.
    """

    ranks: Sequence[ReplayRank]
    weight: float  # How many of the run's steps the model's steps stand for.
    waits_for_absent: bool = True
    """If False, it is as if no rank outside the model were ever the last to enter a collective."""

    @cached_property
    def timelines(self) -> list[RankTimeline]:
        return [member.timeline for member in self.ranks]

    @cached_property
    def first_nodes(self) -> Ints:
        return np.cumsum([0, *(len(timeline.measured) for timeline in self.timelines)])

    @cached_property
    def graph(self) -> DependencyGraph:
        """All the ranks' nodes and edges, and a node for the last arrival at each collective.

        Each rank leaves the collective its recorded transfer time after that node, so its wait for
        the others grows or shrinks with their lateness in the replay.
        """
        measured = np.concatenate([m.timeline.measured - m.clock_offset for m in self.ranks])
        offsets = list(zip(self.ranks, self.first_nodes.tolist(), strict=False))
        edges = Edges.concat([member.timeline.edges.shift(first) for member, first in offsets])
        parts = []
        for member, first in offsets:
            rows = member.timeline.window.tables.collectives.event[member.instance >= 0]
            starts = first + start_nodes(member.timeline.streams.number[rows])
            limits = member.timeline.max_transfer_ns(rows)
            parts.append((member.instance[member.instance >= 0], rows, starts, limits))
        instance, rows, starts, limits = (
            np.concatenate(column) for column in zip(*parts, strict=True)
        )
        distinct, collective = np.unique(instance, return_inverse=True)
        latest = arrays.group_argmax(collective, measured[starts], len(distinct))
        last_arrival = measured[starts[latest]]
        arrival_node = len(measured) + collective
        transfer = np.minimum(measured[starts + 1] - last_arrival[collective], limits)
        # The root of a broadcast, or a buffered send, may leave before the others come.
        waits = transfer >= 0
        if not self.waits_for_absent:
            alone = [m.transfer[m.instance >= 0] for m in self.ranks if m.transfer is not None]
            transfer = np.minimum(transfer, np.concatenate(alone))
        own_time = np.full(len(measured), np.iinfo(np.int64).max)
        own_time[starts[waits]] = transfer[waits]
        is_work = edges.kind == EdgeKind.WORK
        delay = np.where(is_work, np.minimum(edges.delay, own_time[edges.source]), edges.delay)
        arrivals = Edges.of(EdgeKind.ARRIVAL, starts, arrival_node)
        released_by = np.where(waits, arrival_node, NONE)
        transfers = Edges.of(EdgeKind.TRANSFER, released_by, starts + 1, transfer, rows)
        edges = Edges.concat([replace(edges, delay=delay), arrivals, transfers])
        return DependencyGraph(np.append(measured, last_arrival), edges)

    @cached_property
    def edge_owner(self) -> Ints:
        """The index of the rank that each edge leads into."""
        return np.searchsorted(self.first_nodes, self.graph.edges.target, side="right") - 1

    @cached_property
    def _rank_edges(self) -> list[tuple[Ints, Edges]]:
        owned = (np.flatnonzero(self.edge_owner == index) for index in range(len(self.ranks)))
        return [(rows, self.graph.edges.take(rows)) for rows in owned]

    def rank_clock(self, index: int) -> Ints:
        """The recorded time of every node, on one rank's clock."""
        return self.graph.measured + self.ranks[index].clock_offset

    def step_starts(self, index: int) -> Ints:
        return np.asarray(self.first_nodes[index] + self.timelines[index].step_starts)

    def replay(self, changes: Changes) -> Replay:
        """Applies each rank's changes in order, and computes the time of every node again."""
        delay = self.graph.delay.copy()
        for index, timeline in enumerate(self.timelines):
            rows, edges = self._rank_edges[index]
            for change in changes.get(timeline, ()):
                delay[rows] = change.apply(timeline, edges, delay[rows], self.rank_clock(index))
        return Replay(delay, self.graph.times(delay))

    @cached_property
    def unchanged(self) -> Replay:
        return self.replay({})

    def step_lengths(self, replay: Replay, index: int) -> Ints:
        """The length of each of one rank's steps in a replay."""
        starts = self.step_starts(index)
        return replay.times[starts + 1] - replay.times[starts]

    def work_spans(self, replay: Replay, index: int, rows: Ints) -> tuple[Ints, Ints]:
        """When these events of one rank's device work start and end in a replay."""
        starts = self.first_nodes[index] + start_nodes(self.timelines[index].streams.number[rows])
        return replay.times[starts], replay.times[starts + 1]

    def _host_time(self, replay: Replay, index: int) -> Ints:
        """The time that the host needs for each step when it waits for nothing."""
        rows, edges = self._rank_edges[index]
        rows = rows[edges.kind == EdgeKind.HOST]
        steps = self.timelines[index].steps
        begun = self.rank_clock(index)[self.graph.edges.source[rows]]
        order = np.argsort(begun)
        total = np.append(0, np.cumsum(replay.delay[rows[order]]))
        first, last = np.searchsorted(begun[order], [steps.host_start_ns, steps.host_end_ns])
        return np.asarray(total[last] - total[first])

    def gains(self, replay: Replay, index: int) -> Floats:
        """By how many nanoseconds each of one rank's steps would be shorter in the long run.

        A host that runs ahead hides its own time only until its lead is used up, so in the long
        run no step is shorter than the time that the host needs for it.
        """
        before = self.step_lengths(self.unchanged, index)
        gains = before - self.step_lengths(replay, index)
        longest = np.maximum(before, self._host_time(self.unchanged, index))
        max_gains = longest - self._host_time(replay, index)
        # A change can move time from one step to the next, so the limit is on their sum.
        excess = max(gains.sum() - max_gains.sum(), 0) / len(gains)
        return np.asarray(gains - excess, np.float64)

    @cached_property
    def step_ns(self) -> float:
        """The mean step of the median rank. A rank whose capture starts late has a shorter one."""
        return float(np.median([t.steps.duration_ns.mean() for t in self.timelines]))


@dataclass(frozen=True)
class PathSegments:
    """The pieces of the critical path that are of one kind and on one rank."""

    timeline: RankTimeline
    kind: str  # One of `WORK_CATEGORIES`, "launch", "input", "host" or "unknown".
    event: Ints  # The device work or the innermost host span of each piece, or NONE.
    time: Floats  # The length of each piece in nanoseconds.
    host_spans: tuple[Ints, Ints] | None = None  # When the path is on the host. Given only once.


def critical_path(
    model: ReplayModel, replay: Replay, changes: Changes, steps: Ints
) -> Iterator[PathSegments]:
    """Splits some steps of the model's first rank among the events that decided their length.

    The path follows binding edges back from the end of each step to its start, through whichever
    ranks they lead. `steps` are positions in that rank's steps, and the times add up to them.
    """
    graph = model.graph
    times = replay.times
    starts = model.step_starts(0)[steps]
    paths = graph.binding_paths(times, replay.delay, starts + 1, times[starts])
    spent = []
    unexplained = 0
    for path, start in zip(paths, starts.tolist(), strict=True):
        # Kernels may overlap, so going back an edge can go forward in time.
        reached = np.append(times[start + 1], times[graph.edges.source[path]])
        reached = np.maximum(np.minimum.accumulate(reached), times[start])
        spent.append(-np.diff(reached))
        unexplained += reached[-1] - times[start]
    yield _without_event(model.timelines[0], "unknown", unexplained)
    edges = np.concatenate(paths)
    time = np.concatenate(spent)
    is_host = np.isin(graph.edges.kind[edges], (EdgeKind.HOST, EdgeKind.SYNC))
    for index, timeline in enumerate(model.timelines):
        own = (model.edge_owner[edges] == index) & (time > 0)
        yield from _device_segments(graph, timeline, edges[own & ~is_host], time[own & ~is_host])
        own &= is_host
        rows = edges[own]
        start, end = model.rank_clock(index)[[graph.edges.source[rows], graph.edges.target[rows]]]
        # The path may take only the end of its earliest edge.
        start = end - np.ceil((end - start) * time[own] / replay.delay[rows]).astype(int)
        yield from _host_segments(timeline, changes.get(timeline, ()), start, end, time[own])


def _without_event(timeline: RankTimeline, kind: str, time: int) -> PathSegments:
    return PathSegments(timeline, kind, np.array([NONE]), np.array([time], float))


def _device_segments(
    graph: DependencyGraph, timeline: RankTimeline, edges: Ints, time: Ints
) -> Iterator[PathSegments]:
    event = graph.edges.event[edges]
    kind = take_or(timeline.events.kind, event, Kind.STEP)
    is_work = np.isin(graph.edges.kind[edges], (EdgeKind.WORK, EdgeKind.TRANSFER))
    for category, kinds in WORK_CATEGORIES.items():
        own = is_work & among(kind, *kinds)
        yield PathSegments(timeline, category, event[own], time[own].astype(float))
    # Waking one of gloo's threads takes as long as the scheduler likes.
    is_latency = (graph.unexplained[edges] <= MAX_LATENCY_NS) | (kind == Kind.HOST_COLLECTIVE)
    yield _without_event(timeline, "launch", time[~is_work & is_latency].sum())
    yield _without_event(timeline, "unknown", time[~is_work & ~is_latency].sum())


def _host_segments(
    timeline: RankTimeline, changes: Sequence[Change], start: Ints, end: Ints, time: Ints
) -> Iterator[PathSegments]:
    """Shares each edge's replayed `time` among the spans recorded from its `start` to its `end`."""
    if not len(start):
        return
    host = timeline.host
    events = timeline.events
    cuts = np.concatenate([[np.iinfo(np.int64).min], host.boundaries, [np.iinfo(np.int64).max]])
    first = arrays.search_sorted(cuts, start, "right") - 1
    counts = np.maximum(arrays.search_sorted(cuts, end) - first, 1)
    begins = []
    shares = []
    for block in arrays.equal_runs(np.cumsum(counts) // _PIECES_PER_BLOCK):
        edge = np.repeat(np.arange(block.stop - block.start), counts[block])
        piece = arrays.concat_ranges(first[block], counts[block])
        begun = np.maximum(cuts.take(piece), start[block].take(edge))
        ended = np.minimum(cuts.take(piece + 1), end[block].take(edge))
        weight = np.maximum(ended - begun, 0).astype(float)
        for change in changes:
            weight *= change.host_factors(begun, ended)
        weight += np.finfo(float).tiny
        begins.append(begun)
        shares.append(weight / np.bincount(edge, weight).take(edge) * time[block].take(edge))

    # Pieces are added up by their innermost span, and by whether the CPU computes in them.
    begun = np.concatenate(begins)
    key = 2 * (host.spans_at(begun) + 1)
    if timeline.window.on_cpu:
        key += timeline.computing_time.contains(begun)
    keys = np.flatnonzero(arrays.occurs(key.__getitem__, len(key), 2 * len(events) + 2))
    share = np.bincount(key, np.concatenate(shares)).take(keys).astype(float)

    is_call = events.is_kind(*RUNTIME_CALLS)
    span = nearest_ancestor(events.parent, ~is_call, keys // 2 - 1)
    loader = timeline.window.enclosing(span, host.loaders)
    span[take_or(events.kind, span, Kind.STEP) == Kind.STEP] = NONE
    computes = (keys % 2 == 1) & (loader < 0)
    rest = ~computes & (loader < 0)
    yield PathSegments(timeline, "input", loader[loader >= 0], share[loader >= 0])
    yield PathSegments(timeline, "compute", span[computes], share[computes])
    yield PathSegments(timeline, "host", span[rest], share[rest], (start, end))


def retime(model: ReplayModel, replay: Replay, index: int) -> Tables:
    """One rank's window with the times of a replay, on the model's clock.

    Device work and steps take the times of their nodes. Host events have no nodes of their own,
    so they are interpolated between the host's instants.
    """
    timeline = model.timelines[index]
    window = timeline.window
    steps = timeline.steps
    times = replay.times[model.first_nodes[index] : model.first_nodes[index + 1]]
    on_host = _interpolator(timeline.host_times, times[timeline.host_nodes(timeline.host_times)])
    kept = _display_only_events(window.capture, window.host_time)
    kept[window.ids] = True
    tables = filter_events(window.capture, kept, steps, window.host_time)

    events = tables.events
    recorded = np.array(events.spans(np.arange(len(events))))
    spans = on_host(recorded)
    work = arrays.renumbering(np.flatnonzero(kept), len(kept))[window.ids[timeline.streams.rows]]
    spans[:, work] = model.work_spans(replay, index, timeline.streams.rows)
    _move_device_annotations(tables, recorded, spans)
    marker_end = steps.host_start_ns + steps.host_ns
    marker = on_host(np.array([steps.host_start_ns, marker_end, steps.host_end_ns]))
    moved = {}
    for name, table in tables.by_name().items():
        columns = [column for column, type_ in table.types().items() if type_ is TIME]
        moved[name] = replace(table, **{c: on_host(getattr(table, c)) for c in columns})
    moved["events"] = replace(events, start_ns=spans[0], duration_ns=spans[1] - spans[0])
    moved["steps"] = replace(
        steps,
        host_start_ns=marker[0],
        host_end_ns=marker[2],
        host_ns=marker[1] - marker[0],
        start_ns=times[timeline.step_starts],
        end_ns=times[timeline.step_starts + 1],
    )
    # Work that overlapped on a stream may have changed places.
    return _reorder_events(moved, np.lexsort((spans[0], events.track)))


def _interpolator(before: Ints, after: Ints) -> Callable[[Ints], Ints]:
    """A monotonic map of times that moves `before` to `after`, and is linear in between."""
    order = np.lexsort((after, before))
    known = before[order]
    shift = np.maximum.accumulate(after[order]) - known
    return lambda times: times + np.rint(np.interp(times, known, shift)).astype(np.int64)


def _display_only_events(tables: Tables, during: Intervals) -> Flags:
    """The events of the steps that a window leaves out, because the replay does not need them."""
    events = tables.events
    is_beside = events.is_kind(Kind.ALLOCATION, Kind.INSTANT, Kind.SYNC)
    last = tables.steps.end_ns[during.contains(tables.steps.host_start_ns)].max()
    on_device = Intervals.between(int(during.starts[0]), int(last)).contains(events.start_ns)
    is_annotation = events.is_kind(Kind.DEVICE_ANNOTATION)
    return (is_beside & during.contains(events.start_ns)) | (is_annotation & on_device)


def _move_device_annotations(tables: Tables, recorded: Ints, spans: Ints) -> None:
    """Keeps each annotation in `spans` around the work of its stream, or else of any stream."""
    events = tables.events
    work = events.of_kind(*DEVICE_WORK)
    annotations = events.of_kind(Kind.DEVICE_ANNOTATION)
    for track in arrays.sorted_unique(events.track[annotations]).tolist() if len(work) else ():
        rows, own = (each[events.track[each] == track] for each in (annotations, work))
        own = own if len(own) else work
        move = _interpolator(recorded[:, own].ravel(), spans[:, own].ravel())
        spans[:, rows] = move(recorded[:, rows])


def _reorder_events(tables: dict[str, Table], order: Ints) -> Tables:
    """Puts the events in this order, and updates every column that refers to them."""
    new = arrays.renumbering(order, len(order))
    tables = tables | {"events": tables["events"].take(order)}
    ordered: dict[str, Any] = {}
    for name, table in tables.items():
        links = [column for column, type_ in table.types().items() if type_.refers_to == "events"]
        ordered[name] = replace(table, **{c: take_or(new, getattr(table, c)) for c in links})
    calls = ordered["collectives"]
    return Tables(**ordered | {"collectives": calls.take(np.argsort(calls.event, kind="stable"))})
