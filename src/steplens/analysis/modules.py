"""Totals per `nn.Module`, or per name scope of JAX and TensorFlow, in forward and backward."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from steplens.analysis.aggregation import series_or_null, sum_batches, sum_or_null, totals_by
from steplens.analysis.batches import in_batches
from steplens.analysis.platforms import recording_hint
from steplens.analysis.replayed import ReplayedCalls, count_uncaptured, note_uncaptured
from steplens.analysis.result import AnalysisTable
from steplens.analysis.selection import in_steps
from steplens.analysis.spans import frame_paths, joined_paths, node_paths
from steplens.core.arrays import Flags, Ints, group_ids, group_sums, index_of, renumbering, take_or
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.trees import nearest_ancestor, outermost_ancestor, subtree_sums
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.nesting import enclosing
from steplens.store.schema import DEVICE_WORK, Events, Kind, Phase
from steplens.taxonomy.scopes import is_gradient, scopes_of
from steplens.taxonomy.stacks import module_name

SEPARATOR = "/"
_TOTALS = (
    *("calls", "host_ns", "self_host_ns", "device_ns", "self_device_ns"),
    *("backward_host_ns", "backward_device_ns"),
)
_SCHEMA = {"name": pl.String, **dict.fromkeys(_TOTALS, pl.Int64)}


def modules(dataset: Dataset, by: str) -> AnalysisTable:
    """A row for each module `instance`, named by its path, or for each module `type`."""
    require_choice(by, ("instance", "type"))
    totals = list(map(sum_or_null, _TOTALS))
    uncaptured: list[int] = []

    def batches() -> Iterator[list[pl.DataFrame]]:
        for batch in in_batches(dataset, partial(_module_totals, dataset.steps)):
            uncaptured.extend(count for _, count in batch)
            yield [frame for frame, _ in batch]

    rows = sum_batches(batches(), ["name"], totals)
    if by == "type":
        rows = _by_type(rows)
    rows = rows.group_by("name").agg(totals)
    device = pl.sum_horizontal("device_ns", "backward_device_ns")
    rows = rows.sort(-device, -pl.sum_horizontal("host_ns", "backward_host_ns"), "name")
    notes = Notes()
    if rows.is_empty():
        hint = recording_hint("stacks", dataset)
        notes.warn("no_modules", f"no nn.Module calls or name scopes in the trace{hint}")
    elif rows["calls"].is_null().all():
        notes.info(
            "name_scopes", "these are the ops' name scopes, which have no calls or host time"
        )
    elif rows["backward_host_ns"].is_null().all() and rows["backward_device_ns"].is_null().all():
        notes.info("no_backward", "no backward op links to a forward op, so backward is absent")
    note_uncaptured(sum(uncaptured), "modules", dataset, notes)
    return AnalysisTable(rows, notes.templates())


def _by_type(rows: pl.DataFrame) -> pl.DataFrame:
    """Names each row by its type. One inside another of its type is in that one's time already."""
    types = pl.col("name").str.split(SEPARATOR).list.eval(pl.element().str.replace(r"_\d+$", ""))
    own = types.list.last()
    is_outermost = ~types.list.head(types.list.len() - 1).list.contains(own)
    whole = pl.col("host_ns", "device_ns", "backward_host_ns", "backward_device_ns")
    return rows.with_columns(whole * is_outermost, name=own)


class _ModuleTree:
    """The forward calls of modules. A call during backward, for checkpointing, is not one."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._is_module = events.is_kind(Kind.MODULE)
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

    def paths(self, positions: Ints) -> Text:
        """The names from the outermost module down to each of these calls."""
        names = self._events.name.take(self.rows).map_text(module_name)
        return node_paths(names, self.parent, positions, SEPARATOR)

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


def _module_totals(steps: NumberSet | None, part: Part) -> tuple[pl.DataFrame, int]:
    """The totals of one capture, and the number of its replayed events that have no capture."""
    tables = part.load()
    events = tables.events
    tree = _ModuleTree(events)
    work = events.of_kind(*DEVICE_WORK)
    selected = work[in_steps(events.step[work], steps)]
    frames = [_call_totals(tables, tree, work, steps)]
    if len(replayed := selected[events.frame[selected] >= 0]):
        frames.append(_replayed_totals(events, tree, replayed))
    if not len(tree.rows):
        frames.append(_scope_totals(tables, selected, steps))
    return pl.concat(frames), count_uncaptured(tables, selected)


def calls_of_module(tables: Tables, is_path: Callable[[str], bool]) -> Ints:
    """The forward calls of one row of `modules`. A replayed one or a scope is given by its work."""
    events = tables.events
    tree = _ModuleTree(events)
    if len(calls := tree.rows[tree.paths(np.arange(len(tree.rows))).where(is_path)]):
        return calls

    def has_prefix(names: Sequence[str]) -> bool:
        return any(is_path(SEPARATOR.join(names[: end + 1])) for end in range(len(names)))

    work = events.of_kind(*DEVICE_WORK)
    replayed = work[events.frame[work] >= 0]
    is_module = events.is_kind(Kind.CAPTURED_MODULE)
    inner = nearest_ancestor(events.parent, is_module, events.frame[events.frame[replayed]])
    paths = joined_paths(
        tree.paths(tree.module_around(events.frame[events.launch[replayed]])),
        frame_paths(events, is_module, inner, SEPARATOR, module_name),
        SEPARATOR,
    )
    if len(own := replayed[paths.where(lambda path: has_prefix(path.split(SEPARATOR)))]):
        return own
    work = work if len(work) else events.of_kind(Kind.OP)
    return work[tables.args.op.take(events.args[work]).where(lambda op: has_prefix(scopes_of(op)))]


def _is_backward(events: Events, work: Ints) -> Flags:
    """By the phase of its launch or, as one graph may hold a whole step, that of its capture."""
    captured = take_or(events.phase, events.frame[work], Phase.OTHER)
    return np.asarray((events.phase[work] == Phase.BACKWARD) | (captured == Phase.BACKWARD))


def _call_totals(
    tables: Tables, tree: _ModuleTree, work: Ints, steps: NumberSet | None
) -> pl.DataFrame:
    """The modules that the host called. One has the work of the graphs that it launched, too."""
    events = tables.events
    is_backward = _is_backward(events, work)
    forward = work[~is_backward]
    frames = take_or(events.frame, events.origin_of(forward))
    time = events.duration_ns[forward]
    captured_frames = take_or(events.frame, events.frame[forward])
    is_module = events.is_kind(Kind.CAPTURED_MODULE)
    is_own = nearest_ancestor(events.parent, is_module, captured_frames) < 0
    backward = _backward_costs(tables, tree, work[is_backward])
    has_device = len(work) > 0
    has_backward = bool(backward[0].any())
    device_ns = subtree_sums(tree.parent, tree.attribute(frames, time))
    values = {
        "calls": pl.Series(np.ones(len(tree.rows), np.int64)),
        "host_ns": pl.Series(events.duration_ns[tree.rows]),
        "self_host_ns": pl.Series(np.maximum(tree.self_host_ns(tree.rows), 0)),
        "device_ns": series_or_null(device_ns, has_device),
        "self_device_ns": series_or_null(tree.attribute(frames, time * is_own), has_device),
        "backward_host_ns": series_or_null(backward[0], has_backward),
        "backward_device_ns": series_or_null(backward[1], has_device and has_backward),
    }
    selected = np.flatnonzero(in_steps(events.step[tree.rows], steps))
    return totals_by(
        {"name": tree.paths(selected)},
        {name: series.gather(selected) for name, series in values.items()},
        list(map(sum_or_null, values)),
    )


def _replayed_totals(events: Events, tree: _ModuleTree, work: Ints) -> pl.DataFrame:
    """The modules in replayed graphs, under those that launched the graphs."""
    is_module = events.is_kind(Kind.CAPTURED_MODULE)
    is_backward = _is_backward(events, work)
    frames = []
    for is_forward, own in ((True, work[~is_backward]), (False, work[is_backward])):
        calls = ReplayedCalls.of(events, own, events.frame[events.frame[own]], is_module)
        outer = tree.paths(tree.module_around(events.frame[calls.launch]))
        inner = frame_paths(events, is_module, calls.captured, SEPARATOR, module_name)
        zeros = np.zeros(len(calls.launch), np.int64)
        values = dict.fromkeys(_TOTALS, pl.Series(zeros))
        values["backward_host_ns"] = series_or_null(zeros, False)
        if is_forward:
            values["calls"] = pl.Series(zeros + 1)
            values["device_ns"] = pl.Series(calls.device_ns)
            values["self_device_ns"] = pl.Series(calls.self_device_ns)
            values["backward_device_ns"] = series_or_null(zeros, bool(is_backward.any()))
        else:
            values["backward_device_ns"] = pl.Series(calls.device_ns)
        names = joined_paths(outer, inner, SEPARATOR)
        frames.append(totals_by({"name": names}, values, list(map(sum_or_null, values))))
    return pl.concat(frames)


def _scope_totals(tables: Tables, work: Ints, steps: NumberSet | None) -> pl.DataFrame:
    """The name scopes of the ops that XLA and TensorFlow state for their kernels."""
    events = tables.events
    if not len(work):
        # On a CPU, the host is the device, and an op with no other inside it is the work.
        ops = events.of_kind(Kind.OP)
        work = ops[in_steps(events.step[ops], steps) & ~np.isin(ops, events.parent[ops])]
    ops_text = tables.args.op.take(events.args[work])
    is_stated = ops_text.codes >= 0
    sums = group_sums(
        ops_text.codes[is_stated], events.duration_ns[work[is_stated]], len(ops_text.values)
    )
    totals = defaultdict[str, Counter[str]](Counter)
    for code in ops_text.used().tolist():
        op = ops_text.values[code]
        scopes = scopes_of(op)
        column = "backward_device_ns" if is_gradient(op) else "device_ns"
        for depth in range(1, len(scopes) + 1):
            totals[SEPARATOR.join(scopes[:depth])][column] += int(sums[code])
        if scopes and column == "device_ns":
            totals[SEPARATOR.join(scopes)]["self_device_ns"] += int(sums[code])
    columns = ["device_ns", "self_device_ns"]
    if any("backward_device_ns" in own for own in totals.values()):
        columns.append("backward_device_ns")
    rows = [{"name": name} | {key: own[key] for key in columns} for name, own in totals.items()]
    return pl.DataFrame(rows, _SCHEMA)


def _backward_costs(tables: Tables, tree: _ModuleTree, work: Ints) -> tuple[Ints, Ints]:
    """The backward time of each module on the host and on the device.

    A gradient's time goes to the module of its forward op, and a recomputation's to its own.
    """
    events = tables.events
    links = tables.links.filter(tables.links.kind.is_in(schema.BACKWARD_LINK))
    links = links.take(np.argsort(links.target, kind="stable"))
    is_op = events.is_kind(Kind.OP)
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
