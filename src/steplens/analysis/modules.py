"""Time per `nn.Module`, forward and backward."""

from functools import partial

import numpy as np
import polars as pl

from steplens.analysis.batches import in_batches
from steplens.analysis.grouping import (
    SPAN_TOTALS,
    series_or_null,
    sum_batches,
    sum_or_null,
    totals_by,
)
from steplens.analysis.platforms import recording_hint
from steplens.analysis.result import AnalysisTable
from steplens.analysis.selection import in_steps
from steplens.analysis.spans import node_paths
from steplens.core.arrays import Ints, group_ids, group_sums, index_of, renumbering, take_or
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.trees import nearest_ancestor, outermost_ancestor, subtree_sums
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.nesting import enclosing
from steplens.store.schema import BACKWARD_LINK, DEVICE_WORK, Events, Kind, Phase, among
from steplens.taxonomy.stacks import module_name

SEPARATOR = "/"
_BACKWARD_TOTALS = ("backward_host_ns", "backward_device_ns")


def modules(dataset: Dataset, by: str) -> AnalysisTable:
    """A row for each module `instance`, named by its path, or for each module `type`."""
    require_choice(by, ("instance", "type"))
    totals = list(map(sum_or_null, (*SPAN_TOTALS, *_BACKWARD_TOTALS)))
    batches = in_batches(dataset, partial(_module_totals, dataset.steps))
    rows = sum_batches(batches, ["name"], totals)
    if by == "type":
        last = pl.col("name").str.split(SEPARATOR).list.last()
        rows = rows.with_columns(last.str.replace(r"_\d+$", ""))
    rows = rows.group_by("name").agg(totals)
    device = pl.sum_horizontal("device_ns", "backward_device_ns")
    rows = rows.sort(-device, -pl.sum_horizontal("host_ns", "backward_host_ns"), "name")
    notes = Notes()
    if rows.is_empty():
        hint = recording_hint("stacks", dataset)
        notes.warn("no_modules", f"no nn.Module calls in the trace{hint}")
    elif rows["backward_host_ns"].is_null().all():
        notes.info("no_backward", "no backward op links to a forward op, so backward is absent")
    return AnalysisTable(rows, notes.templates())


class _ModuleTree:
    """The forward calls of modules. A call during backward, for checkpointing, is not one."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._is_module = among(events.kind, Kind.MODULE)
        is_forward = self._is_module & (events.phase != Phase.BACKWARD)
        self.rows = np.flatnonzero(is_forward)
        self.recomputed = np.flatnonzero(self._is_module & ~is_forward)
        self._position = renumbering(self.rows, len(events))
        # A recomputed call stands for a forward call of its instance, in its step if there is one.
        calls = np.append(self.rows, self.recomputed)
        call_group, _ = group_ids(events.name.codes[calls], events.step[calls])
        in_step = index_of(call_group[: len(self.rows)], call_group[len(self.rows) :])
        anywhere = index_of(events.name.codes[self.rows], events.name.codes[self.recomputed])
        self._position[self.recomputed] = np.where(in_step >= 0, in_step, anywhere)
        self.parent = self.module_around(events.parent[self.rows])

    def call_around(self, frames: Ints) -> Ints:
        """The innermost module call around each frame, as a row of the events."""
        return nearest_ancestor(self._events.parent, self._is_module, frames)

    def module_around(self, frames: Ints) -> Ints:
        """The position in `rows` of the innermost module around each frame."""
        return take_or(self._position, self.call_around(frames))

    def attribute(self, frames: Ints, costs: Ints) -> Ints:
        """Adds each cost to the module around its frame."""
        owner = self.module_around(frames)
        return group_sums(owner[owner >= 0], costs[owner >= 0], len(self.rows))

    def self_host_ns(self, calls: Ints) -> Ints:
        length = self._events.duration_ns[calls]
        return self.attribute(calls, length) - self.attribute(self._events.parent[calls], length)


def _module_totals(steps: NumberSet | None, part: Part) -> pl.DataFrame:
    tables = part.load()
    events = tables.events
    tree = _ModuleTree(events)
    work = events.of_kind(*DEVICE_WORK)
    is_backward = events.phase[work] == Phase.BACKWARD
    forward = work[~is_backward]
    frames = take_or(events.frame, events.origin_of(forward))
    self_device = tree.attribute(frames, events.duration_ns[forward])
    backward = _backward_costs(tables, tree, work[is_backward])
    has_device = len(work) > 0
    has_backward = bool(backward[0].any())
    values = {
        "calls": pl.Series(np.ones(len(tree.rows), np.int64)),
        "host_ns": pl.Series(events.duration_ns[tree.rows]),
        "self_host_ns": pl.Series(np.maximum(tree.self_host_ns(tree.rows), 0)),
        "device_ns": series_or_null(subtree_sums(tree.parent, self_device), has_device),
        "self_device_ns": series_or_null(self_device, has_device),
        "backward_host_ns": series_or_null(backward[0], has_backward),
        "backward_device_ns": series_or_null(backward[1], has_device and has_backward),
    }
    names = events.name.take(tree.rows).map_text(module_name)
    selected = np.flatnonzero(in_steps(events.step[tree.rows], steps))
    return totals_by(
        {"name": node_paths(names, tree.parent, selected, SEPARATOR)},
        {name: series.gather(selected) for name, series in values.items()},
        list(map(sum_or_null, values)),
    )


def _backward_costs(tables: Tables, tree: _ModuleTree, work: Ints) -> tuple[Ints, Ints]:
    """The backward time of each module on the host and on the device.

    A gradient's time goes to the module of its forward op, and a recomputation's to its own.
    """
    events = tables.events
    links = tables.links.filter(tables.links.kind.is_in(BACKWARD_LINK))
    links = links.take(np.argsort(links.target, kind="stable"))
    is_op = among(events.kind, Kind.OP)
    outermost_op = partial(outermost_ancestor, events.parent, is_op)
    nodes, first = np.unique(outermost_op(links.target), return_index=True)
    forward_frame = events.frame[links.source[first[nodes >= 0]]]
    nodes = nodes[nodes >= 0]

    def frame_of_forward(host_events: Ints) -> Ints:
        return take_or(forward_frame, index_of(nodes, outermost_op(host_events)))

    origin = events.origin_of(work)
    call = tree.call_around(take_or(events.frame, origin))
    frames = np.where(np.isin(call, tree.recomputed), call, frame_of_forward(origin))
    device = tree.attribute(frames, events.duration_ns[work])

    roots = tree.recomputed[tree.call_around(events.parent[tree.recomputed]) < 0]
    enclosing_ops = enclosing(events, is_op, events.track[roots], events.start_ns[roots])
    host = (
        tree.attribute(forward_frame, events.duration_ns[nodes])
        + tree.self_host_ns(tree.recomputed)
        - tree.attribute(frame_of_forward(enclosing_ops), events.duration_ns[roots])
    )
    return subtree_sums(tree.parent, np.maximum(host, 0)), subtree_sums(tree.parent, device)
