"""Finds the graphs that were captured in a trace: their nodes, and the ops that made them.

Texts are compared across traces by their hashes, which are valid only within one process.
"""

from collections import Counter
from dataclasses import fields, replace
from functools import cached_property

import msgspec
import numpy as np

from steplens.core.arrays import (
    NONE,
    Flags,
    Ints,
    group_ids,
    group_ordinals,
    index_of,
    split_by,
    take_or,
)
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor, outermost_ancestor
from steplens.core.versions import Self
from steplens.readers.builder.arguments import Arg
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import DEVICE_WORK, RUNTIME_CALLS, Events, Kind, Phase, decode_args
from steplens.taxonomy import graphs
from steplens.taxonomy.events import GRAPH_CAPTURE_BEGIN, GRAPH_CAPTURE_CALL
from steplens.taxonomy.inductor import KERNEL_KWARGS_ARG, generated_kernel_name, launch_grid
from steplens.taxonomy.tags import Tag

# What a node runs, unless it is a kernel whose name is known, and so has the hash of that name.
UNKNOWN = 0
COPY = 1
MEMSET = 2

_CAPTURED_KINDS = np.full(len(Kind), Kind.CAPTURED_RANGE, np.uint8)
_CAPTURED_KINDS[[Kind.OP, Kind.MODULE, Kind.PYTHON, *RUNTIME_CALLS]] = (
    *(Kind.CAPTURED_OP, Kind.CAPTURED_MODULE, Kind.CAPTURED_FRAME),
    *(Kind.CAPTURED_LAUNCH, Kind.CAPTURED_LAUNCH),
)


@dataclass(frozen=True)
class CapturedSpans:
    """The launches of one graph, with the ops and frames around them. Parents come first."""

    kind: Ints
    phase: Ints
    name: Text
    args: Text
    """The arguments as JSON."""
    shapes: Text
    name_hash: Ints
    inputs_hash: Ints
    """Of the shapes, types and scalars."""
    parent: Ints
    frame: Ints


@dataclass(frozen=True)
class GraphNodes:
    """The nodes of one graph, in the order in which they were captured."""

    span: Ints
    """Its launch, as a row of `CapturedSpans`."""
    key: Ints
    """What it runs for certain: `UNKNOWN`, `COPY`, `MEMSET` or the hash of a kernel's name."""
    likely_name: Ints
    likely_grid: Ints
    """The hashes of what the op is expected to launch, or `UNKNOWN`."""
    is_matmul: Flags
    waits: Ints
    """How many times one stream waited for another before it. Streams fork and join so."""

    def take(self, rows: Ints) -> Self:
        return type(self)(*(getattr(self, spec.name)[rows] for spec in fields(self)))


@dataclass(frozen=True, eq=False)
class CapturedGraph:
    spans: CapturedSpans
    nodes: GraphNodes
    end_ns: int
    """When its capture ended, in the time of its own trace."""
    stated_tokens: int | None
    """The batch size that a range around the capture gives."""
    batch_range: int
    """The row of that range, which the pieces of one pass share; or none."""
    region: int
    """The `compiled_regions` of its capture."""

    @cached_property
    def structure(self) -> int:
        """A hash of all that pairing it with a replay depends on, which layers often share."""
        nodes = replace(self.nodes, waits=self.nodes.waits - self.nodes.waits[0])
        columns = [getattr(nodes, spec.name) for spec in fields(nodes)]
        ops = self.spans.parent[nodes.span]
        columns += [ops, take_or(self.spans.name_hash + self.spans.inputs_hash, ops)]
        return hash(tuple(column.tobytes() for column in columns))

    @cached_property
    def tokens(self) -> int | None:
        """The stated batch size, or else the commonest first dimension of its ops' matrices."""
        if self.stated_tokens is not None:
            return self.stated_tokens
        ops = self.spans.parent[self.nodes.span]
        rows = self.spans.shapes.take(ops).map(_leading_dimension, np.int64, 0)
        return Counter(rows[rows > 0].tolist()).most_common(1)[0][0] if rows.any() else None


def _leading_dimension(shapes: str) -> int:
    for shape in msgspec.json.decode(shapes, type=list[msgspec.Raw]):
        first, comma, _ = bytes(shape).lstrip(b"[ ").partition(b",")
        if comma and first.isdigit() and len(first) < 10:
            return int(first)
    return 0


def hashes(text: Text) -> Ints:
    return text.map(hash, np.int64, UNKNOWN)


def capture_windows(events: Events) -> tuple[Ints, Ints]:
    """The calls that begin and end each capture, in order. Captures that overlap are left out."""
    calls = events.with_name(events.of_kind(Kind.RUNTIME), GRAPH_CAPTURE_CALL.search)
    calls = _in_order(events, _outermost(events, calls))
    begins = events.name.take(calls).where(GRAPH_CAPTURE_BEGIN.search)
    # The trace may start in the middle of a capture.
    depth = np.cumsum(np.where(begins, 1, -1)) + (not begins[:1].all())
    first = np.flatnonzero(begins[:-1] & ~begins[1:] & (depth[:-1] == 1))
    return calls[first], calls[first + 1]


def _outermost(events: Events, calls: Ints) -> Ints:
    """A runtime call and the driver call inside it are one."""
    is_inner = events.has_parent_of(calls, Kind.RUNTIME) | events.has_parent_of(calls, Kind.LAUNCH)
    return calls[~is_inner]


def _in_order(events: Events, rows: Ints) -> Ints:
    return rows[np.argsort(events.start_ns[rows], kind="stable")]


def compiled_regions(tables: Tables, calls: Ints) -> Ints:
    """A hash of the spans of `torch.compile` around each call, with their shapes; or `UNKNOWN`."""
    events = tables.events
    found = np.zeros(len(calls), np.int64)
    spans = events.parent[calls]
    while (spans >= 0).any():
        shapes = tables.args.shapes.take(take_or(events.args, spans))
        own = hashes(events.name.take(spans)) ^ hashes(shapes)
        found += np.where(events.has_tag(spans, Tag.COMPILED_CODE), own, 0)
        spans = take_or(events.parent, spans)
    return found


def find_graphs(tables: Tables) -> list[CapturedGraph]:
    """The graphs with at least one node whose whole capture is in the trace, in order of time."""
    begins, ends = capture_windows(tables.events)
    return _GraphFinder(tables, begins, ends).graphs() if len(begins) else []


class _GraphFinder:
    def __init__(self, tables: Tables, begins: Ints, ends: Ints) -> None:
        self._tables = tables
        self._events = events = tables.events
        self._begins = begins
        self._ends = ends
        # For each event, the capture that holds it wholly.
        self._window = np.searchsorted(events.start_ns[begins], events.start_ns, "right") - 1
        closes = take_or(events.start_ns[ends], self._window)
        self._window[events.start_ns + events.duration_ns > closes] = NONE
        self._calls = _in_order(events, _outermost(events, events.of_kind(*RUNTIME_CALLS)))
        names = events.name.take(self._calls)
        is_launch = events.kind[self._calls] == Kind.LAUNCH
        is_copy = names.where(graphs.COPY_CALL.search) | names.where(graphs.MEMSET_CALL.search)
        self._launches = self._calls[is_launch | is_copy]
        # For each launch, some work that it ran. A launch into a graph runs none.
        work = events.of_kind(*DEVICE_WORK)
        work = work[events.launch[work] >= 0]
        calls = outermost_ancestor(
            events.parent, events.is_kind(*RUNTIME_CALLS), events.launch[work]
        )
        self._work = take_or(work, index_of(calls, self._launches))
        self._is_node = (self._work < 0) & (self._window[self._launches] >= 0)
        self._nodes = self._launches[self._is_node]

    def graphs(self) -> list[CapturedGraph]:
        events = self._events
        frame, phase = self._frames_and_phases()
        rows = self._kept_rows(frame)
        position = np.full(len(events), NONE)
        position[rows] = group_ordinals(self._window[rows])
        all_nodes = self._all_nodes(position[self._nodes])
        is_range = events.mask(
            events.with_name(events.of_kind(Kind.ANNOTATION), graphs.CAPTURE_RANGE.match)
        )
        ranges = nearest_ancestor(events.parent, is_range, self._begins).tolist()
        regions = compiled_regions(self._tables, self._begins).tolist()
        args = self._tables.args
        name_hash = np.zeros(len(events), np.int64)
        name_hash[rows] = hashes(events.name.take(rows))
        inputs_hash = np.zeros(len(events), np.int64)
        inputs_hash[rows] = self._inputs(rows)
        found = []
        node_groups = split_by(np.arange(len(self._nodes)), self._window[self._nodes])
        for own, nodes in zip(split_by(rows, self._window[rows]), node_groups, strict=True):
            window = self._window[own[0]]
            parent, own_frame = (
                np.where(take_or(self._window, above) == window, take_or(position, above), NONE)
                for above in (events.parent[own], frame[own])
            )
            spans = CapturedSpans(
                kind=_CAPTURED_KINDS[events.kind[own]],
                phase=phase[own],
                name=events.name.take(own),
                args=args.json.take(events.args[own]),
                shapes=args.shapes.take(events.args[own]),
                name_hash=name_hash[own],
                inputs_hash=inputs_hash[own],
                parent=parent,
                frame=own_frame,
            )
            label = events.name[ranges[window]] if ranges[window] >= 0 else None
            size = graphs.CAPTURE_RANGE.match(label or "")
            graph = CapturedGraph(
                spans=spans,
                nodes=all_nodes.take(nodes),
                end_ns=int(events.start_ns[self._ends[window]]),
                stated_tokens=int(size[1]) if size else None,
                batch_range=ranges[window],
                region=regions[window],
            )
            found.append(graph)
        return found

    def _frames_and_phases(self) -> tuple[Ints, Ints]:
        """Those of all events. A launch for a gradient gets the frame of its forward op."""
        events = self._events
        links = self._tables.links
        links = links.filter(links.kind.is_in(schema.BACKWARD_LINK))
        is_op = events.is_kind(Kind.OP) & (self._window >= 0)
        gradients = outermost_ancestor(events.parent, is_op, links.target)
        own = outermost_ancestor(events.parent, is_op, self._nodes)
        forward = take_or(links.source, np.where(own >= 0, index_of(gradients, own), NONE))
        is_backward = (forward >= 0) | events.has_tag(own, Tag.BACKWARD_NODE)
        frame = events.frame.copy()
        frame[self._nodes[is_backward]] = take_or(events.frame, forward[is_backward])
        phase = np.zeros(len(events), np.uint8)
        phase[self._nodes[is_backward]] = Phase.BACKWARD
        return frame, phase

    def _kept_rows(self, frame: Ints) -> Ints:
        """The nodes' launches, all spans and frames above them, and the children of those ops."""
        events = self._events
        is_kept = np.zeros(len(events), bool)
        rows = self._nodes
        while len(rows):
            is_kept[rows] = True
            above = np.append(events.parent[rows], frame[rows])
            above = above[take_or(self._window, above) == np.tile(self._window[rows], 2)]
            rows = np.unique(above[~is_kept[above]])
        is_op = events.is_kind(Kind.OP) & (self._window >= 0)
        ops = np.flatnonzero(is_op)
        is_kept[ops[nearest_ancestor(events.parent, is_kept & is_op, ops) >= 0]] = True
        return np.flatnonzero(is_kept)

    def _inputs(self, rows: Ints) -> Ints:
        args = self._tables.args
        own = take_or(self._events.args, rows)
        shapes, dtypes, scalars = (
            hashes(column.take(own)) for column in (args.shapes, args.dtypes, args.scalars)
        )
        return shapes + 3 * dtypes + 5 * scalars

    def _all_nodes(self, span: Ints) -> GraphNodes:
        """The nodes of all graphs. `span` is the place of each one's launch in its own graph."""
        events = self._events
        nodes = self._nodes
        names = events.name.take(nodes)
        key = hashes(self._tables.args.json.take(events.args[nodes]).map_text(_launched_kernel))
        key[names.where(graphs.COPY_CALL.search)] = COPY
        key[names.where(graphs.MEMSET_CALL.search)] = MEMSET
        ops = events.parent[nodes]
        likely_name, likely_grid = self._seen_in_eager_runs()
        generated = hashes(events.name.take(ops).map_text(generated_kernel_name))
        likely_name = np.where((likely_name == UNKNOWN) & (key == UNKNOWN), generated, likely_name)
        likely_grid = np.where(likely_grid == UNKNOWN, self._inductor_grids(ops), likely_grid)
        stated_grid = hashes(self._tables.args.grid.take(events.args[nodes]))
        is_stated = (stated_grid != UNKNOWN) & ~events.has_tag(nodes, Tag.GRID_IN_THREADS)
        likely_grid = np.where(is_stated, stated_grid, likely_grid)
        waits = events.start_ns[events.with_tag(self._calls, Tag.STREAM_WAIT)]
        waits_before = np.searchsorted(waits, events.start_ns[nodes])
        is_matmul = events.has_tag(ops, Tag.MATMUL)
        return GraphNodes(span, key, likely_name, likely_grid, is_matmul, waits_before)

    def _inductor_grids(self, ops: Ints) -> Ints:
        """The grid that each of Inductor's ops launches, by its sizes."""
        names = self._events.name.take(ops).map_text(generated_kernel_name)
        texts = self._tables.args.json.take(
            np.where(names.codes >= 0, self._events.args[ops], NONE)
        )
        group, examples = group_ids(names.codes, texts.codes)
        pairs = zip(names.take(examples).tolist(), texts.take(examples).tolist(), strict=True)
        return hashes(Text.of(_inductor_grid(name, text) for name, text in pairs).take(group))

    def _seen_in_eager_runs(self) -> tuple[Ints, Ints]:
        """The kernel and grid that each node's op always launched with these inputs in warm-up."""
        events = self._events
        args = self._tables.args
        ops = events.parent[self._launches]
        call = group_ids(ops)[0]
        site, examples = group_ids(
            take_or(events.name.codes, ops),
            self._inputs(ops),
            group_ordinals(call),
            np.bincount(call)[call],
        )
        has_shapes = args.shapes.take(take_or(events.args, ops)).codes >= 0
        is_seen = has_shapes & (take_or(events.kind, self._work, 0) == Kind.KERNEL)
        seen = self._work[is_seen]
        sites = site[is_seen]
        found = []
        names = events.name.take(seen).map_text(lambda name: generated_kernel_name(name) or name)
        for values in (hashes(names), hashes(args.grid.take(events.args[seen]))):
            usual = np.full(len(examples), UNKNOWN)
            usual[sites] = values
            usual[sites[usual[sites] != values]] = UNKNOWN
            found.append(usual[site[self._is_node]])
        return found[0], found[1]


def _inductor_grid(name: str | None, text: str | None) -> str | None:
    args = decode_args(text)
    kwargs = args.get(KERNEL_KWARGS_ARG)
    scalars = args.get(Arg.SCALARS)
    if not (name and isinstance(kwargs, str) and isinstance(scalars, list)):
        return None
    grid = launch_grid(name, kwargs, scalars)
    return msgspec.json.encode(grid).decode() if grid else None


def _launched_kernel(args: str) -> str | None:
    name = decode_args(args).get(graphs.LAUNCHED_KERNEL_ARG)
    return name if isinstance(name, str) else None
