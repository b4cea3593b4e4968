"""The work of a typical step by category, region, op and kernel, to be narrowed by any of them."""

from functools import partial

import numpy as np
import polars as pl

from steplens.analysis.aggregation import sum_batches, totals_by
from steplens.analysis.batches import in_batches
from steplens.analysis.breakdown import computing_ops
from steplens.analysis.categories import classified_ops
from steplens.analysis.regions import SEPARATOR, RegionPaths, work_kinds
from steplens.analysis.selection import has_step_kind, in_steps, is_typical_step, usable_steps
from steplens.analysis.spans import SpanTree
from steplens.core.arrays import NONE, Ints, index_of
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import DEVICE_WORK, Kind, Steps
from steplens.taxonomy.kernels import OTHER_FAMILY
from steplens.taxonomy.regions import region_name

KEYS = ("category", "region", "op", "name")
_TOTALS = [pl.col("calls", "total_ns").sum()]


@dataclass(frozen=True)
class StepWork:
    rows: pl.DataFrame
    """`KEYS`, then `calls` and `total_ns` over all the steps. Work that overlaps counts in full."""
    steps: int
    """How many steps that is, counting each device's."""
    on_host: bool
    """Whether the work is a CPU's ops, by their self time. Then `op` is null."""


class WorkLabels:
    """The work of one capture, and the value of each of `KEYS` for any of it."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        events = tables.events
        self.rows = events.of_kind(*DEVICE_WORK)
        self.on_host = not len(self.rows)
        if self.on_host:
            self.rows = np.union1d(computing_ops(events), events.of_kind(Kind.HOST_COLLECTIVE))

    def time_ns(self, rows: Ints) -> Ints:
        if not self.on_host:
            return self._tables.events.duration_ns[rows]
        tree = SpanTree.of(self._tables)
        return tree.self_host_ns[tree.position[rows]]

    def category(self, rows: Ints) -> Text:
        if not self.on_host:
            return work_kinds(self._tables, rows)
        events = self._tables.events
        ops, families = classified_ops(self._tables)
        outer = index_of(ops, nearest_ancestor(events.parent, events.mask(ops), rows))
        is_collective = events.kind[rows] == Kind.HOST_COLLECTIVE
        rest = Text(is_collective.astype(np.int32), [OTHER_FAMILY, "communication"])
        return rest.overlay(np.arange(len(rows)), families.take(outer))

    def region(self, rows: Ints) -> Text:
        group, paths = RegionPaths(self._tables.events).around(rows)
        return Text.of(SEPARATOR.join(path) or None for path in paths).take(group)

    def op(self, rows: Ints) -> Text:
        """A compiler's ops are numbered through all layers, so those lose their numbers."""
        if self.on_host:
            return Text(np.full(len(rows), NONE, np.int32), [])
        ops = self._tables.op_names(rows)
        stated = np.flatnonzero(self._tables.has_stated_op(rows))
        return ops.overlay(stated, ops.take(stated).map_text(region_name))

    def name(self, rows: Ints) -> Text:
        return self._tables.events.name.take(rows)


def step_work(dataset: Dataset, kind: str | None) -> StepWork:
    """Adds up the typical steps of one kind, which are those that the summary averages."""
    captures = dataset.map(partial(_steps_to_average, dataset.steps, dataset.jobs[0]))
    usable = usable_steps(captures)
    chosen = [s.filter(f & has_step_kind(s, kind)) for s, f in zip(captures, usable, strict=True)]
    lengths = np.concatenate([steps.duration_ns for steps in chosen])
    typical = [steps.filter(is_typical_step(steps.duration_ns, lengths)) for steps in chosen]
    rows = sum_batches(in_batches(dataset, _sum_capture, typical), KEYS, _TOTALS)
    on_host = not dataset.parts[0].stored.load().events.is_kind(*DEVICE_WORK).any()
    return StepWork(rows, sum(map(len, typical)), on_host)


def _steps_to_average(wanted: NumberSet | None, job: int, part: Part) -> Steps:
    tables = part.stored.load()
    measured = tables.devices.filter(tables.devices.measured).device.tolist()
    is_wanted = in_steps(tables.steps.step, wanted) & tables.steps.device.is_in(*measured)
    return tables.steps.filter(is_wanted & (part.job == job))


def _sum_capture(part: Part, steps: Steps) -> pl.DataFrame:
    tables = part.stored.load()
    events = tables.events
    labels = WorkLabels(tables)
    is_wanted = np.zeros(len(labels.rows), bool)
    for device in steps.device.pruned().values:
        is_here = labels.on_host | tables.tracks.device.is_in(device)[events.track[labels.rows]]
        is_wanted |= is_here & np.isin(events.step[labels.rows], steps.on_device(device).step)
    rows = labels.rows[is_wanted]
    keys = {key: getattr(labels, key)(rows) for key in KEYS}
    values = {"calls": np.ones(len(rows), np.int64), "total_ns": labels.time_ns(rows)}
    return totals_by(keys, values, _TOTALS)
