"""The trees of a capture: its host spans with their time, and its call stacks."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from steplens.core.arrays import (
    NONE,
    Flags,
    Ints,
    equal_runs,
    group_ids,
    group_sums,
    renumbering,
    take_or,
)
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor, path_ids, rows_by_depth, subtree_sums
from steplens.store.capture import Tables
from steplens.store.captured import captured_ops
from steplens.store.columns import Text
from steplens.store.schema import (
    CAPTURED_FRAMES,
    DEVICE_WORK,
    FRAMES,
    NAMED_SPANS,
    Events,
    Kind,
    Phase,
    decode_args,
)
from steplens.taxonomy.inductor import STACK_TRACE_ARG, traceback_stack
from steplens.taxonomy.steps import is_backward_range


@dataclass(frozen=True)
class SpanTree:
    """The ops and annotations of a capture. A runtime call counts as its op's self time."""

    tables: Tables
    events: Events
    rows: Ints
    position: Ints
    """For each event, its position in `rows`, or none."""
    parent: Ints
    """For each span, the position of its parent in `rows`, or none."""

    @classmethod
    def of(cls, tables: Tables) -> "SpanTree":
        events = tables.events
        is_span = events.is_kind(*NAMED_SPANS)
        rows = np.flatnonzero(is_span)
        position = renumbering(rows, len(events))
        parent = nearest_ancestor(events.parent, is_span, events.parent.take(rows))
        return cls(tables, events, rows, position, take_or(position, parent))

    @cached_property
    def self_host_ns(self) -> Ints:
        """The part of each span that no child covers."""
        start, end = self.events.spans(self.rows)
        if ((end > end.take(self.parent)) & (self.parent >= 0)).any():
            for level in rows_by_depth(self.parent):
                end[level] = np.minimum(end[level], end[self.parent[level]])
        children = np.flatnonzero(self.parent >= 0)
        children = children[np.argsort(self.parent.take(children), kind="stable")]
        parent = self.parent.take(children)
        first = start.take(children)
        last = end.take(children)
        # Siblings may cross, and their overlap must come off only once.
        np.maximum(first[1:], last[:-1], out=first[1:], where=parent[1:] == parent[:-1])
        return end - start - group_sums(parent, np.maximum(last - first, 0), len(self.rows))

    @cached_property
    def self_device_ns(self) -> Ints:
        """The device work that each span launched itself, and that is no other op's."""
        work = self.events.of_kind(*DEVICE_WORK)
        is_own = ~self.tables.has_stated_op(work) & (captured_ops(self.events, work) < 0)
        return self._launched(work[is_own])

    def _launched(self, work: Ints) -> Ints:
        owner = take_or(self.position, self.events.parent.take(work))
        durations = self.events.duration_ns[work[owner >= 0]]
        return group_sums(owner[owner >= 0], durations, len(self.rows))

    @cached_property
    def device_ns(self) -> Ints:
        """The device work that each span and its descendants launched."""
        work = self.events.of_kind(*DEVICE_WORK)
        return subtree_sums(self.parent, self._launched(work) + self._launched_by_autograd(work))

    def _launched_by_autograd(self, work: Ints) -> Ints:
        """For each range around `backward()`, the work that other threads launched meanwhile."""
        events = self.events
        totals = np.zeros(len(self.rows), np.int64)
        ranges = events.of_kind(Kind.ANNOTATION)
        ranges = ranges[events.name.take(ranges).where(is_backward_range)]
        work = work[(events.phase[work] == Phase.BACKWARD) & (events.launch[work] >= 0)]
        if not (len(ranges) and len(work)):
            return totals
        launch = events.launch[work]
        for thread in equal_runs(events.track[ranges]):
            thread_ranges = ranges[thread]
            others = np.flatnonzero(events.track[launch] != events.track[thread_ranges[0]])
            owner = _innermost_at(events, thread_ranges, events.start_ns[launch[others]])
            durations = events.duration_ns[work[others[owner >= 0]]]
            totals += group_sums(self.position[owner[owner >= 0]], durations, len(self.rows))
        return totals


def _innermost_at(events: Events, spans: Ints, times: Ints) -> Ints:
    """For each time, the innermost of some spans of one thread that holds it, or none."""
    is_span = events.mask(spans)
    found = take_or(spans, np.searchsorted(events.start_ns[spans], times, side="right") - 1)
    climbing = np.flatnonzero(found >= 0)
    while len(climbing := climbing[events.spans(found[climbing])[1] <= times[climbing]]):
        found[climbing] = nearest_ancestor(events.parent, is_span, events.parent[found[climbing]])
        climbing = climbing[found[climbing] >= 0]
    return found


def node_paths(names: Text, parent: Ints, wanted: Ints, separator: str) -> Text:
    """For each wanted node of a forest, the names from its root down to it."""
    ids, examples = path_ids(parent, names.codes)
    parent_path = take_or(ids, parent[examples]).tolist()
    labels = names.take(examples).tolist()
    used, codes = np.unique(take_or(ids, wanted), return_inverse=True)

    def spell(path: int) -> str | None:
        parts = []
        while path != NONE:
            parts.append(labels[path] or "")
            path = parent_path[path]
        return separator.join(reversed(parts)) if parts else None

    return Text.of(map(spell, used.tolist())).take(codes)


def frame_paths(
    events: Events,
    is_frame: Flags,
    wanted: Ints,
    separator: str,
    label: Callable[[str], str] | None = None,
) -> Text:
    """For each wanted frame, the names of the flagged frames from the outermost down to it."""
    frames = np.flatnonzero(is_frame)
    position = renumbering(frames, len(events))
    parent = take_or(position, nearest_ancestor(events.parent, is_frame, events.parent[frames]))
    names = events.name.take(frames)
    names = names.map_text(label) if label else names
    return node_paths(names, parent, take_or(position, wanted), separator)


def joined_paths(outer: Text, inner: Text, separator: str) -> Text:
    """Each row's two paths as one. Either may be null."""
    group, examples = group_ids(outer.codes, inner.codes)
    pairs = zip(outer.take(examples).tolist(), inner.take(examples).tolist(), strict=True)
    return Text.of(separator.join(filter(None, pair)) or None for pair in pairs).take(group)


def call_stacks(tables: Tables, rows: Ints) -> Text:
    """The call stack of each event: outermost frame first, split by `;`.

    It comes from the Python frames or, in a trace with none, from the text in the arguments. That
    of a captured event starts where the capture began.
    """
    events = tables.events
    is_frame = events.is_kind(*FRAMES, *CAPTURED_FRAMES)
    if is_frame.any():
        return frame_paths(events, is_frame, events.frame[rows], ";")
    return _stated_stacks(tables, rows)


def _stated_stacks(tables: Tables, rows: Ints) -> Text:
    arg_rows = tables.events.args[rows]
    stacks = tables.args.stack.take(arg_rows)
    if (stacks.codes >= 0).any():
        return stacks
    return tables.args.json.take(arg_rows).map_text(_fx_stack)


def stated_stack(tables: Tables, row: int) -> str | None:
    """The stack that one event has as text in its arguments."""
    if (args := int(tables.events.args[row])) < 0:
        return None
    stack = tables.args.stack[args]
    return _fx_stack(tables.args.json[args] or "") if stack is None else stack


def _fx_stack(args: str) -> str | None:
    """The stack in the model's own code, which FX can add to the ops of a traced graph."""
    text = decode_args(args).get(STACK_TRACE_ARG) if STACK_TRACE_ARG in args else None
    return traceback_stack(text) if isinstance(text, str) else None


def replayed_stacks(tables: Tables, captured: Ints, launches: Ints) -> Text:
    """The stack of each launch of a graph, and then that of an event captured in the graph."""
    stacks = call_stacks(tables, np.append(launches, captured))
    outer, inner = map(stacks.take, np.split(np.arange(len(stacks)), 2))
    return joined_paths(outer, inner, ";")


def call_stack(tables: Tables, row: int) -> str | None:
    """The call stack of one event. Work has the stack of its launch, and a call that of its op."""
    events = tables.events
    if int(events.kind[row]) in DEVICE_WORK:
        if (args := int(events.args[row])) >= 0 and (stated := tables.args.stack[args]):
            return stated
        origins = (events.origin_of(np.array([row]))[0], events.frame[row])
        return (
            ";".join(filter(None, (call_stack(tables, int(o)) for o in origins if o >= 0))) or None
        )
    while row != NONE:
        frame = row if int(events.kind[row]) in FRAMES else int(events.frame[row])
        frames = []
        while frame != NONE:
            frames.append(events.name[frame] or "")
            frame = int(events.parent[frame])
        if stack := ";".join(reversed(frames)) or stated_stack(tables, row):
            return stack
        row = int(events.parent[row])
    return None
