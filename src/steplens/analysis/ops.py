"""Host ops and annotations, with the device time that they launched."""

from collections.abc import Iterator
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
from steplens.analysis.spans import SpanTree, call_stacks
from steplens.core.arrays import NONE, Ints, take_or
from steplens.core.errors import require_choice
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import DEVICE_WORK, KIND_NAMES

_GROUP_KEYS = {"name": [], "shape": ["shapes", "dtypes"], "stack": ["stack"]}


def ops(dataset: Dataset, by: str) -> AnalysisTable:
    """A row for each op or annotation, by `name`, `shape` or `stack`, most device time first."""
    keys = ["name", *_GROUP_KEYS[require_choice(by, _GROUP_KEYS)]]
    orphans: list[int] = []

    def batches() -> Iterator[list[pl.DataFrame]]:
        for batch in in_batches(dataset, partial(_op_totals, by, dataset.steps)):
            orphans.extend(count for _, count in batch)
            yield [frame for frame, _ in batch]

    rows = sum_batches(batches(), keys, [pl.col("kind").min(), *map(sum_or_null, SPAN_TOTALS)])
    most_time = (-pl.col("self_device_ns"), -pl.col("self_host_ns"))
    rows = rows.select(*keys, "kind", *SPAN_TOTALS).sort(*most_time, *keys, nulls_last=True)
    notes = Notes()
    if by != "name" and rows[_GROUP_KEYS[by][0]].is_null().all():
        hint = recording_hint("shapes" if by == "shape" else "stacks", dataset)
        notes.warn(f"no_{by}s", f"no {by}s in the trace{hint}")
    if rows.is_empty():
        notes.warn("no_ops", "no host ops in the trace" + recording_hint("ops", dataset))
    elif rows["device_ns"].is_null().all():
        notes.info("no_device_time", "no device work in the trace, so device time is absent")
    notes.info(
        "work_without_op",
        "{n} device {event belongs|events belong} to no op, so to no row here; see kernels",
        sum(orphans),
    )
    return AnalysisTable(rows, notes.templates())


def _op_totals(by: str, steps: NumberSet | None, part: Part) -> tuple[pl.DataFrame, int]:
    """The totals of one capture, and the number of its device events that belong to no op."""
    tables = part.load()
    events = tables.events
    tree = SpanTree.of(tables)
    selected = np.flatnonzero(in_steps(events.step[tree.rows], steps))
    rows = tree.rows[selected]
    work = events.of_kind(*DEVICE_WORK)
    keys = {
        "name": events.name.take(rows),
        "kind": Text(events.kind[rows].astype(np.int32), KIND_NAMES),
    }
    if by == "shape":
        keys["shapes"] = tables.args.shapes.take(events.args[rows])
        keys["dtypes"] = tables.args.dtypes.take(events.args[rows])
    elif by == "stack":
        keys["stack"] = call_stacks(tables, rows)
    values = {
        "host_ns": pl.Series(events.duration_ns[rows]),
        "self_host_ns": pl.Series(tree.self_host_ns[selected]),
        "device_ns": series_or_null(tree.device_ns[selected], len(work) > 0),
        "self_device_ns": series_or_null(tree.self_device_ns[selected], len(work) > 0),
    }
    totals = [pl.len().cast(pl.Int64).alias("calls"), *map(sum_or_null, values)]
    work = work[in_steps(events.step[work], steps)]
    is_stated = tables.has_stated_op(work)
    orphans = (take_or(tree.position, events.parent[work]) < 0) & ~is_stated
    compiled = _compiled_op_totals(tables, work[is_stated], list(keys), totals)
    return pl.concat([totals_by(keys, values, totals), compiled]), int(orphans.sum())


def _compiled_op_totals(
    tables: Tables, work: Ints, keys: list[str], totals: list[pl.Expr]
) -> pl.DataFrame:
    """The ops of a compiled program have no span on the host. Each kernel counts as a call."""
    no_codes = np.full(len(work), NONE, np.int32)
    time = tables.events.duration_ns[work]
    texts = dict.fromkeys(keys, Text(no_codes, []))
    texts |= {"name": tables.op_names(work), "kind": Text(np.zeros_like(no_codes), ["op"])}
    values = {name: series_or_null(time, "device" in name) for name in SPAN_TOTALS[1:]}
    return totals_by(texts, values, totals)
