"""Totals per op or annotation: its calls, its time on the host, and the work that it launched."""

from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np
import polars as pl

from steplens.analysis.aggregation import series_or_null, sum_batches, sum_or_null, totals_by
from steplens.analysis.batches import in_batches
from steplens.analysis.platforms import ProfilerOption, recording_hint
from steplens.analysis.replayed import ReplayedCalls, count_uncaptured, note_uncaptured
from steplens.analysis.result import AnalysisTable
from steplens.analysis.selection import in_steps
from steplens.analysis.spans import SpanTree, call_stacks, replayed_stacks
from steplens.core.arrays import NONE, Ints, take_or
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor
from steplens.store import schema
from steplens.store.capture import Tables
from steplens.store.captured import captured_ops, has_unknown_size
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import CAPTURED_SPANS, DEVICE_WORK, Kind, decode_args
from steplens.taxonomy.inductor import fused_ops_text
from steplens.taxonomy.scopes import op_type

_OP_KEYS = {
    "name": [],
    "type": [],
    "shape": ["shapes", "dtypes"],
    "inputs": ["shapes", "dtypes", "strides", "scalars"],
    "stack": ["stack"],
}
_STRIDES_ARG = "Input Strides"
_SPAN_TOTALS = ("calls", "host_ns", "self_host_ns", "device_ns", "self_device_ns")
# The last two are for the spread of `device_ns` over the calls that have any.
_CALL_TOTALS = [
    pl.col("kind").min(),
    *map(sum_or_null, _SPAN_TOTALS),
    pl.col("graph_calls").sum(),
    pl.col("min_device_ns").min(),
    pl.col("max_device_ns").max(),
    pl.col("device_calls", "squared_ns").sum(),
]
_KERNEL_TOTALS = [pl.col("kernel_calls", "kernel_ns").sum()]
_MAX_KERNELS_NAMED = 5
_SHOWN_KINDS = np.arange(len(Kind), dtype=np.int32)
_SHOWN_KINDS[[*DEVICE_WORK, Kind.CAPTURED_OP]] = Kind.OP
_SHOWN_KINDS[Kind.CAPTURED_RANGE] = Kind.ANNOTATION


@dataclass(frozen=True)
class _CaptureTotals:
    calls: pl.DataFrame
    kernels: pl.DataFrame
    """For each op, a row for each kernel that it launched itself."""
    without_op: int
    uncaptured: int
    of_unknown_size: int
    """Numbers of device events, for notes."""


def ops(dataset: Dataset, by: str) -> AnalysisTable:
    """A row for each op or annotation, most device time first.

    `by` is `name`; `type`, which drops XLA's scopes; `shape`; `inputs`, which adds strides and
    scalars to that; or `stack`.
    """
    keys = ["name", *_OP_KEYS[require_choice(by, _OP_KEYS)]]
    counts = np.zeros(3, np.int64)
    kernels: list[pl.DataFrame] = []

    def batches() -> Iterator[list[pl.DataFrame]]:
        for batch in in_batches(dataset, partial(_op_totals, by, dataset.steps)):
            for each in batch:
                counts[:] += (each.without_op, each.uncaptured, each.of_unknown_size)
            frames = [*kernels, *(each.kernels for each in batch)]
            kernels[:] = [sum_batches([frames], [*keys, "kernel"], _KERNEL_TOTALS)]
            yield [each.calls for each in batch]

    rows = sum_batches(batches(), keys, _CALL_TOTALS)
    rows = rows.join(_kernels_of_ops(kernels[0], keys), keys, "left", nulls_equal=True)
    launching = pl.when(pl.col("device_calls") > 0).then("device_calls")
    mean = pl.col("device_ns") / launching
    deviation = (pl.col("squared_ns") / launching - mean**2).clip(0).sqrt()
    rows = rows.select(
        *(*keys, "kind", *_SPAN_TOTALS, "graph_calls"),
        mean.round().cast(pl.Int64).alias("mean_device_ns"),
        *("min_device_ns", "max_device_ns"),
        deviation.round().cast(pl.Int64).alias("std_device_ns"),
        pl.when(pl.col("device_ns").is_not_null()).then(pl.col("kernel_calls").fill_null(0)),
        "kernels",
        source_ops=pl.Series(
            Text.of(rows["name"]).map_text(fused_ops_text).tolist(), None, pl.String
        ),
    )
    most_time = (-pl.col("self_device_ns"), -pl.col("self_host_ns"))
    rows = rows.sort(*most_time, *keys, nulls_last=True)
    return AnalysisTable(rows, _notes(rows, by, dataset, *counts.tolist()).templates())


def _kernels_of_ops(kernels: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    longest = pl.col("kernel").sort_by(-pl.col("kernel_ns"), "kernel").head(_MAX_KERNELS_NAMED)
    rows = kernels.group_by(keys).agg(pl.col("kernel_calls").sum(), kernels=longest)
    return rows.with_columns(pl.col("kernels").list.join("; "))


def _notes(
    rows: pl.DataFrame, by: str, dataset: Dataset, without_op: int, uncaptured: int, unsized: int
) -> Notes:
    notes = Notes()
    column = next(iter(_OP_KEYS[by]), None)
    if column == "shapes" and unsized:
        notes.warn(
            "unknown_graph_size",
            "{n} replayed device {event has|events have} an op but no shapes: no one capture is "
            "known to be of {its|their} batch size",
            unsized,
        )
    elif column and rows[column].is_null().all():
        missing: ProfilerOption = "shapes" if column == "shapes" else "stacks"
        notes.warn(f"no_{missing}", f"no {missing} in the trace{recording_hint(missing, dataset)}")
    if rows.is_empty():
        notes.warn("no_ops", "no host ops in the trace" + recording_hint("ops", dataset))
    elif rows["device_ns"].is_null().all():
        notes.info("no_device_time", "no device work in the trace, so device time is absent")
    note_uncaptured(uncaptured, "ops", dataset, notes)
    notes.info(
        "work_without_op",
        "{n} device {event belongs|events belong} to no op, so to no row here; see kernels",
        without_op,
    )
    return notes


def _op_totals(by: str, steps: NumberSet | None, part: Part) -> _CaptureTotals:
    tables = part.load()
    events = tables.events
    tree = SpanTree.of(tables)
    work = events.of_kind(*DEVICE_WORK)
    has_device = len(work) > 0
    work = work[in_steps(events.step[work], steps)]
    captured = captured_ops(events, work)
    is_stated = tables.has_stated_op(work)
    is_replayed = captured >= 0
    owner = np.where(is_stated | is_replayed, NONE, take_or(tree.position, events.parent[work]))

    selected = np.flatnonzero(in_steps(events.step[tree.rows], steps))
    spans = _Calls(tables, by, tree.rows[selected])
    host_times = (events.duration_ns[spans.rows], tree.self_host_ns[selected])
    device_times = (tree.device_ns[selected], tree.self_device_ns[selected])
    calls = [spans.totals(host_times, device_times if has_device else None)]
    kernels = [_Calls(tables, by, tree.rows[owner[owner >= 0]]).kernels(work[owner >= 0])]
    # The ops of a compiled program have no span on the host. Each kernel counts as a call.
    if len(own := work[is_stated]):
        stated = _Calls(tables, by, own, is_stated=True)
        calls.append(stated.totals(None, (events.duration_ns[own],) * 2))
        kernels.append(stated.kernels(own))
    if len(own := work[is_replayed]):
        ops = captured[is_replayed]
        replays = ReplayedCalls.of(events, own, ops, events.is_kind(*CAPTURED_SPANS))
        no_time = np.zeros(len(replays.launch), np.int64)
        times = (replays.device_ns, replays.self_device_ns)
        replayed = _Calls(tables, by, replays.captured, replays.launch)
        calls.append(replayed.totals((no_time, no_time), times))
        kernels.append(_Calls(tables, by, ops, events.launch[own]).kernels(own))
    orphans = work[(owner < 0) & ~is_stated & ~is_replayed]
    return _CaptureTotals(
        calls=pl.concat(calls),
        kernels=pl.concat(kernels),
        without_op=len(orphans) - count_uncaptured(tables, orphans),
        uncaptured=count_uncaptured(tables, work),
        of_unknown_size=int(has_unknown_size(events, tables.args, captured).sum()),
    )


def calls_of_op(
    tables: Tables, by: str, is_name: Callable[[str], bool]
) -> Iterator[tuple[Ints, dict[str, Text]]]:
    """The events behind the rows of `ops` with one name, in batches, with the keys of each event.

    An op that has no span on the host, as in a compiled program or a graph, is given by its work.
    """
    events = tables.events
    spans = events.with_name(events.of_kind(*schema.NAMED_SPANS), is_name)
    if len(spans):
        yield spans, _Calls(tables, by, spans).keys()
    work = events.of_kind(*DEVICE_WORK)
    stated = work[tables.args.op.take(events.args[work]).where(is_name)]
    if len(stated := stated[tables.has_stated_op(stated)]):
        yield stated, _Calls(tables, by, stated, is_stated=True).keys()
    if len(captured := events.with_name(events.of_kind(*CAPTURED_SPANS), is_name)):
        is_wanted = events.mask(captured)
        ops = captured_ops(events, work)
        while (is_inside := (ops := nearest_ancestor(events.parent, is_wanted, ops)) >= 0).any():
            work = work[is_inside]
            yield work, _Calls(tables, by, ops[is_inside], events.launch[work]).keys()
            ops = events.parent[ops[is_inside]]


@dataclass(frozen=True)
class _Calls:
    """Calls of ops: host spans, captured spans with their `launches`, or work that names one."""

    tables: Tables
    by: str
    rows: Ints
    launches: Ints | None = None
    is_stated: bool = False

    def keys(self) -> dict[str, Text]:
        events = self.tables.events
        args = self.tables.args
        arg_rows = events.args[self.rows]
        names = args.op.take(arg_rows) if self.is_stated else events.name.take(self.rows)
        keys = {"name": names.map_text(op_type) if self.is_stated and self.by == "type" else names}
        for key in _OP_KEYS[self.by]:
            if key == "strides":
                keys[key] = args.json.take(arg_rows).map_text(_strides)
            elif key != "stack" or self.is_stated:
                keys[key] = getattr(args, key).take(arg_rows)
            elif self.launches is None:
                keys[key] = call_stacks(self.tables, self.rows)
            else:
                keys[key] = replayed_stacks(self.tables, self.rows, self.launches)
        return keys

    def totals(
        self, host_ns: tuple[Ints, Ints] | None, device_ns: tuple[Ints, Ints] | None
    ) -> pl.DataFrame:
        """Adds up the calls, given the whole and the self time of each, or None if unknown."""
        zeros = np.zeros(len(self.rows), np.int64)
        values = {"calls": pl.Series(zeros + 1)}
        for side, times in (("host", host_ns), ("device", device_ns)):
            whole, own = times or (zeros, zeros)
            values[f"{side}_ns"] = series_or_null(whole, times is not None)
            values[f"self_{side}_ns"] = series_or_null(own, times is not None)
        time = device_ns[0] if device_ns else zeros
        values["graph_calls"] = pl.Series(zeros + (self.launches is not None))
        values["min_device_ns"] = values["max_device_ns"] = pl.Series(time).replace(0, None)
        values["device_calls"] = pl.Series((time > 0).astype(np.int64))
        values["squared_ns"] = pl.Series(time.astype(float) ** 2)
        kinds = _SHOWN_KINDS[self.tables.events.kind[self.rows]]
        keys = self.keys() | {"kind": Text(kinds, schema.KIND_NAMES)}
        return totals_by(keys, values, _CALL_TOTALS[1:])

    def kernels(self, work: Ints) -> pl.DataFrame:
        """Adds up the work by op and short name, given the work of each call."""
        events = self.tables.events
        keys = self.keys() | {"kernel": events.names_of(work).short_name}
        values = {
            "kernel_calls": np.ones(len(work), np.int64),
            "kernel_ns": events.duration_ns[work],
        }
        return totals_by(keys, values, _KERNEL_TOTALS)


def _strides(args: str) -> str | None:
    strides = decode_args(args).get(_STRIDES_ARG) if _STRIDES_ARG in args else None
    return msgspec.json.encode(strides).decode() if strides else None
