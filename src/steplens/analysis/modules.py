"""Time per `nn.Module`, forward and backward."""

from functools import partial

import numpy as np
import polars as pl

from steplens.analysis.batches import in_batches
from steplens.analysis.grouping import SPAN_TOTALS, if_known, known_sum, summed, totals_by
from steplens.analysis.profiler_options import way_to
from steplens.analysis.result import Result
from steplens.analysis.selection import in_steps
from steplens.analysis.stacks import paths
from steplens.core.arrays import Ints, find, follow, group_ids, renumbering, sums
from steplens.core.errors import one_of
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.trees import nearest, outermost, subtree_sums
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.nesting import enclosing
from steplens.store.schema import BACKWARD_LINK, DEVICE_WORK, Events, Kind, Phase, among
from steplens.taxonomy.stacks import module_name

SEPARATOR = "/"
_BACKWARD = ("backward_host_ns", "backward_device_ns")


def modules(dataset: Dataset, by: str) -> Result:
    one_of(by, ("instance", "type"))
    totals = list(map(known_sum, (*SPAN_TOTALS, *_BACKWARD)))
    rows = summed(in_batches(dataset, partial(_of_capture, dataset.steps)), ["name"], totals)
    if by == "type":
        last = pl.col("name").str.split(SEPARATOR).list.last()
        rows = rows.with_columns(last.str.replace(r"_\d+$", ""))
    rows = rows.group_by("name").agg(totals)
    device = pl.sum_horizontal("device_ns", "backward_device_ns")
    rows = rows.sort(-device, -pl.sum_horizontal("host_ns", "backward_host_ns"), "name")
    notes = Notes()
    if rows.is_empty():
        notes.warn("no_modules", "no nn.Module calls in the trace" + way_to("stacks", dataset))
    elif rows["backward_host_ns"].is_null().all():
        notes.inform("no_backward", "no backward op links to a forward op, so backward is absent")
    return Result(rows, notes.templates())


class _ModuleTree:
    """The forward calls of modules. A call during backward, for checkpointing, is not one."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._is_module = among(events.kind, Kind.MODULE)
        is_forward = self._is_module & (events.phase != Phase.BACKWARD)
        self.rows = np.flatnonzero(is_forward)
        self.repeats = np.flatnonzero(self._is_module & ~is_forward)
        self._position = renumbering(self.rows, len(events))
        # A repeat stands for a forward call of the same instance, in the same step if it can.
        calls = np.append(self.rows, self.repeats)
        same, _ = group_ids(events.name.codes[calls], events.step[calls])
        in_step = find(same[: len(self.rows)], same[len(self.rows) :])
        anywhere = find(events.name.codes[self.rows], events.name.codes[self.repeats])
        self._position[self.repeats] = np.where(in_step >= 0, in_step, anywhere)
        self.parent = self.around(events.parent[self.rows])

    def call_around(self, frames: Ints) -> Ints:
        return nearest(self._events.parent, self._is_module, frames)

    def around(self, frames: Ints) -> Ints:
        """The position in `rows` of the innermost module around each frame."""
        return follow(self._position, self.call_around(frames))

    def charge(self, frames: Ints, costs: Ints) -> Ints:
        """Adds each cost to the module around its frame."""
        owner = self.around(frames)
        return sums(owner[owner >= 0], costs[owner >= 0], len(self.rows))

    def self_host_ns(self, calls: Ints) -> Ints:
        length = self._events.duration_ns[calls]
        return self.charge(calls, length) - self.charge(self._events.parent[calls], length)


def _of_capture(steps: NumberSet | None, part: Part) -> pl.DataFrame:
    tables = part.load()
    events, tree = tables.events, _ModuleTree(tables.events)
    work = events.of_kind(*DEVICE_WORK)
    is_backward = events.phase[work] == Phase.BACKWARD
    forward = work[~is_backward]
    frames = follow(events.frame, events.origin_of(forward))
    self_device = tree.charge(frames, events.duration_ns[forward])
    backward = _backward_costs(tables, tree, work[is_backward])
    has_device, has_backward = len(work) > 0, bool(backward[0].any())
    values = {
        "calls": pl.Series(np.ones(len(tree.rows), np.int64)),
        "host_ns": pl.Series(events.duration_ns[tree.rows]),
        "self_host_ns": pl.Series(np.maximum(tree.self_host_ns(tree.rows), 0)),
        "device_ns": if_known(subtree_sums(tree.parent, self_device), has_device),
        "self_device_ns": if_known(self_device, has_device),
        "backward_host_ns": if_known(backward[0], has_backward),
        "backward_device_ns": if_known(backward[1], has_device and has_backward),
    }
    names = list(map(module_name, events.name.values))
    chosen = np.flatnonzero(in_steps(events.step[tree.rows], steps))
    return totals_by(
        {"name": paths(Text(events.name.codes[tree.rows], names), tree.parent, chosen, SEPARATOR)},
        {name: series.gather(chosen) for name, series in values.items()},
        list(map(known_sum, values)),
    )


def _backward_costs(tables: Tables, tree: _ModuleTree, work: Ints) -> tuple[Ints, Ints]:
    """Host and device time: a gradient's goes to its forward op, a recomputation's to itself."""
    events, links = tables.events, tables.links
    links = links.take(np.flatnonzero(links.kind.where(BACKWARD_LINK.__eq__)))
    links = links.take(np.argsort(links.target, kind="stable"))
    is_op = among(events.kind, Kind.OP)
    nodes, first = np.unique(outermost(events.parent, is_op, links.target), return_index=True)
    nodes, forward_frame = nodes[nodes >= 0], events.frame[links.source[first[nodes >= 0]]]

    def charged_frame(host_events: Ints) -> Ints:
        return follow(forward_frame, find(nodes, outermost(events.parent, is_op, host_events)))

    origin = events.origin_of(work)
    repeat = tree.call_around(follow(events.frame, origin))
    is_repeat = np.isin(repeat, tree.repeats)
    device = tree.charge(
        np.where(is_repeat, repeat, charged_frame(origin)), events.duration_ns[work]
    )

    roots = tree.repeats[tree.call_around(events.parent[tree.repeats]) < 0]
    holders = enclosing(events, is_op, events.track[roots], events.start_ns[roots])
    host = (
        tree.charge(forward_frame, events.duration_ns[nodes])
        + tree.self_host_ns(tree.repeats)
        - tree.charge(charged_frame(holders), events.duration_ns[roots])
    )
    return subtree_sums(tree.parent, np.maximum(host, 0)), subtree_sums(tree.parent, device)
