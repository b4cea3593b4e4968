"""The rows of the roofline: for each op and shape, each rank, and each kind of step."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from steplens.analysis.by_device import StepsByDevice
from steplens.analysis.platforms import recording_hint
from steplens.analysis.roofline.calls import CallGroup, CaptureCalls, unmodelled_time
from steplens.analysis.roofline.outliers import (
    OpTimes,
    Outlier,
    find_outliers,
    op_times,
    runs_alone,
)
from steplens.analysis.roofline.utilisation import MIN_COVERED_SHARE, WorkTotals, totals_of_kind
from steplens.analysis.selection import in_steps, usable_steps
from steplens.core.arrays import Flags, Ints
from steplens.core.notes import Note, Notes, format_list
from steplens.core.numbers import NumberSet
from steplens.core.trees import nearest_ancestor
from steplens.core.units import format_share
from steplens.costs.formulas.inputs import Assumption
from steplens.devices.hardware import Device
from steplens.store.capture import Tables
from steplens.store.captured import has_unknown_size
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Kind
from steplens.taxonomy import library_ops
from steplens.taxonomy.stable_names import stable_name

_KEY_SCHEMA = {
    **dict.fromkeys(("name", "kind", "step_kind", "shapes", "precision", "spec"), pl.String),
    **dict.fromkeys(("basis", "assumption", "product"), pl.String),
    **dict.fromkeys(("peak_tflops", "peak_gb_s"), pl.Float64),
    # Calls whose work differs get rows of their own, unless it differs with the step's requests.
    "variant": pl.String,
}
_GROUP_SCHEMA: dict[str, Any] = {
    **_KEY_SCHEMA,
    **dict.fromkeys(("kernel", "op"), pl.String),
    **dict.fromkeys(("calls", "time_ns", "min_ns", "max_ns", "flops", "bytes"), pl.Int64),
    "overlapped_ns": pl.Int64,
    "executed_flops": pl.Float64,
}
_TOTALS_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("flops_per_step", "tflops", "flop_utilisation", "modelled_share"), pl.Float64),
    "step_kind": pl.String,
    "steps": pl.Int64,
    **dict.fromkeys(("gb_s", "bandwidth_utilisation", "estimated_share"), pl.Float64),
}
_RANK_SCHEMA: dict[str, Any] = {"rank": pl.Int64, "device": pl.String, "spec": pl.String}
_XPLANE_HINT = (
    "an XPlane has them only for what XLA compiled (jax.jit, or tf.function(jit_compile=True)), "
    "and only as .xplane.pb with its HLO"
)
# A note names what takes at least this share of the compute time.
_MIN_NOTED_SHARE = 0.01


@dataclass(frozen=True)
class Roofline:
    ops: pl.DataFrame
    ranks: pl.DataFrame
    """A row for each rank and device, over the kind of step that takes most of its time."""
    kinds: dict[str | None, WorkTotals]
    """For each kind of step, over all ranks. The kind that takes most time comes first."""
    outliers: list[Outlier]
    notes: tuple[Note, ...]

    def kinds_frame(self) -> pl.DataFrame:
        rows = [_totals_row(kind, totals) for kind, totals in self.kinds.items()]
        return pl.DataFrame(rows, _TOTALS_SCHEMA).select("step_kind", pl.exclude("step_kind"))


@dataclass(frozen=True)
class _DeviceRoofline:
    """The ops and totals of one device in one capture."""

    rank: int
    device: str
    spec: str | None
    unknown_device: str | None
    has_complete_step: bool
    groups: list[dict[str, Any]]
    """Rows of `_GROUP_SCHEMA`."""
    kinds: dict[str | None, WorkTotals]
    unmodelled_ns: Counter[str]
    replayed_ns: int
    """The time of the unmodelled kernels that a graph replayed and that have no op."""
    unsized_ns: int
    """The time of those that have an op, but fit the captures of several batch sizes."""
    times: list[OpTimes]


def roofline(dataset: Dataset, device: Device | None) -> Roofline:
    """Measure each op whose work is known against the peaks, over the usable steps.

    `device` gives the peaks. If it is None, they are those of the traced device.
    """
    per_capture = dataset.map(partial(_roofline_of_capture, device, dataset.steps))
    devices = list(chain.from_iterable(per_capture))
    if any(each.has_complete_step for each in devices):
        devices = [each for each in devices if each.has_complete_step]
    ops = _per_op(pl.DataFrame([row for each in devices for row in each.groups], _GROUP_SCHEMA))
    by_device = defaultdict(list)
    for each in devices:
        by_device[each.rank, each.device].append(each)
    ranks = []
    compute_ns = {}
    for (rank, label), captures in by_device.items():
        kinds = _by_kind(captures)
        compute_ns[rank, label] = sum(totals.compute_ns for totals in kinds.values())
        for kind, totals in list(kinds.items())[:1]:
            row = {"rank": rank, "device": label, "spec": captures[0].spec}
            ranks.append(row | _totals_row(kind, totals))
    outliers = find_outliers([op for each in devices for op in each.times], compute_ns)
    notes = _notes(dataset, ops, devices, sum(compute_ns.values()))
    frame = pl.DataFrame(ranks, _RANK_SCHEMA | _TOTALS_SCHEMA)
    return Roofline(ops.drop("assumption"), frame, _by_kind(devices), outliers, notes.templates())


def _roofline_of_capture(
    given: Device | None, wanted: NumberSet | None, part: Part
) -> list[_DeviceRoofline]:
    tables = part.load()
    events = tables.events
    capture = CaptureCalls(tables)
    wanted_steps = StepsByDevice(tables.steps.filter(in_steps(tables.steps.step, wanted)))
    is_alone = runs_alone(events, capture.work.values()) | events.is_kind(Kind.OP)
    results = []
    for row in np.flatnonzero(tables.devices.measured).tolist():
        label = tables.devices.device[row] or ""
        name = tables.devices.name[row]
        spec = given or capture.spec(row)
        steps = wanted_steps[label]
        steps = steps.filter(usable_steps([steps])[0])
        calls = capture.of_device(label, steps, spec)
        kinds = dict.fromkeys(steps.kind.tolist())
        is_hidden = ~calls.is_modelled & events.is_replayed(calls.work)
        ops = tables.source_ops(calls.work[is_hidden])
        is_unsized = has_unknown_size(events, tables.args, ops)
        hidden_ns = calls.times_ns[is_hidden]
        rows = [_group_row(tables, group, spec, is_alone) for group in calls.groups]
        results.append(
            _DeviceRoofline(
                rank=part.rank,
                device=label,
                spec=spec.name if spec else None,
                unknown_device=None if spec else name or f"device {label}",
                has_complete_step=bool(steps.complete.any()),
                groups=rows,
                kinds={kind: totals_of_kind(tables, calls, steps, kind, spec) for kind in kinds},
                unmodelled_ns=unmodelled_time(tables, calls),
                replayed_ns=int(hidden_ns[ops < 0].sum()),
                unsized_ns=int(hidden_ns[is_unsized].sum()),
                times=op_times(tables, part.rank, row, calls, is_alone),
            )
        )
    return results


def rated_calls(tables: Tables) -> Iterator[tuple[str, str | None, str, Ints]]:
    """Each group's name, shapes and precision, and its calls: main kernels, or a CPU's ops."""
    capture = CaptureCalls(tables)
    by_device = StepsByDevice(tables.steps)
    for row in np.flatnonzero(tables.devices.measured).tolist():
        label = tables.devices.device[row] or ""
        steps = by_device[label].filter(usable_steps([by_device[label]])[0])
        for group in capture.of_device(label, steps, capture.spec(row)).groups:
            shapes = tables.args.shapes[tables.events.args[group.op]]
            calls = group.kernels
            if label == HOST:
                is_op = tables.events.name.is_in(group.name)
                calls = nearest_ancestor(tables.events.parent, is_op, calls)
            yield _row_name(tables, group), shapes, group.precision, calls


def _is_compiled(tables: Tables, group: CallGroup) -> bool:
    return not group.work.kind or bool(tables.events.kind[group.op] == Kind.KERNEL)


def _row_name(tables: Tables, group: CallGroup) -> str:
    rename = stable_name if _is_compiled(tables, group) else library_ops.without_serial
    return rename(group.name)


def _group_row(
    tables: Tables, group: CallGroup, spec: Device | None, is_alone: Flags
) -> dict[str, Any]:
    work = group.work
    is_compiled = _is_compiled(tables, group)
    return {
        "name": _row_name(tables, group),
        "op": tables.args.op[tables.events.args[group.op]] if is_compiled else None,
        "kind": group.kind,
        "step_kind": group.step_kind,
        "shapes": tables.args.shapes[tables.events.args[group.op]],
        "precision": group.precision,
        "spec": spec and spec.name,
        "basis": work.assumption.basis if work.assumption else "exact",
        "assumption": work.assumption and work.assumption.name,
        "peak_tflops": group.peak_tflops,
        "peak_gb_s": spec and spec.bandwidth_gb_s,
        "variant": ""
        if group.depends_on_batch
        else f"{work.flops} {work.executed_share} {work.bytes}",
        "kernel": tables.events.display_name(group.kernels[0]),
        "calls": len(group.times_ns),
        "time_ns": group.time_ns,
        "overlapped_ns": int(group.times_ns[~is_alone[group.kernels]].sum()),
        "product": json.dumps(work.product, separators=(",", ":")) if work.product else None,
        "min_ns": int(group.times_ns.min()),
        "max_ns": int(group.times_ns.max()),
        "flops": work.flops,
        "bytes": work.bytes,
        "executed_flops": None if work.flops is None else work.executed_flops,
    }


def _per_op(groups: pl.DataFrame) -> pl.DataFrame:
    def mean(name: str) -> pl.Expr:
        """The mean over calls, as a step from the first, so that equal integers stay exact."""
        first = pl.col(name).first()
        above = (pl.col(name) - first).cast(pl.Float64) * pl.col("calls")
        return first + (above.sum() / pl.col("calls").sum()).cast(groups.schema[name])

    rows = groups.group_by(list(_KEY_SCHEMA)).agg(
        *map(mean, ("flops", "bytes", "executed_flops")),
        pl.col("kernel", "op").sort_by("time_ns", "kernel", "op").last(),
        pl.col("calls", "time_ns", "overlapped_ns").sum(),
        pl.col("min_ns").min(),
        pl.col("max_ns").max(),
    )
    each_ns = pl.when(pl.col("time_ns") > 0).then(pl.col("time_ns") / pl.col("calls"))
    rows = rows.with_columns(
        tflops=pl.col("executed_flops") / each_ns / 1e3, gb_s=pl.col("bytes") / each_ns
    )
    arithmetic = pl.col("tflops") / pl.col("peak_tflops")
    memory = pl.col("gb_s") / pl.col("peak_gb_s")
    known = memory.is_not_null() & (arithmetic.is_not_null() | (pl.col("flops").fill_null(0) == 0))
    bound = pl.when(arithmetic > memory).then(pl.lit("compute")).otherwise(pl.lit("memory"))
    return rows.select(
        *("name", "kind", "shapes", "precision", "calls", "time_ns", "flops", "bytes"),
        *("tflops", "gb_s", "spec", "peak_tflops", "peak_gb_s"),
        pl.when(known).then(bound).alias("bound"),
        pl.when(known).then(pl.max_horizontal(arithmetic, memory)).alias("efficiency"),
        *(
            "step_kind",
            "basis",
            "kernel",
            "op",
            "product",
            "min_ns",
            "max_ns",
            "overlapped_ns",
            "assumption",
        ),
    ).sort(-pl.col("time_ns"), "name", "shapes", "precision", "spec", "step_kind", "bytes")


def _by_kind(devices: Sequence[_DeviceRoofline]) -> dict[str | None, WorkTotals]:
    parts = defaultdict(list)
    for each in devices:
        for kind, totals in each.kinds.items():
            parts[kind].append(totals)
    sums = {kind: WorkTotals.sum_of(totals) for kind, totals in parts.items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1].wall_ns))


def _totals_row(kind: str | None, totals: WorkTotals) -> dict[str, Any]:
    return {
        "flops_per_step": totals.flops / totals.steps if totals.flops else None,
        "tflops": totals.tflops,
        "flop_utilisation": totals.flop_utilisation,
        "modelled_share": totals.modelled_share,
        "step_kind": kind,
        "steps": totals.steps,
        "gb_s": totals.gb_s,
        "bandwidth_utilisation": totals.bandwidth_utilisation,
        "estimated_share": totals.estimated_ns / totals.compute_ns if totals.compute_ns else None,
    }


def _coverage_notes(
    notes: Notes, dataset: Dataset, devices: Sequence[_DeviceRoofline], compute_ns: int
) -> None:
    """Say what the rows leave out, and how to record it."""
    missed = sum((each.unmodelled_ns for each in devices), Counter[str]())
    large = [(name, ns) for name, ns in missed.most_common() if ns >= _MIN_NOTED_SHARE * compute_ns]
    if (replayed := sum(each.replayed_ns for each in devices)) > (
        1 - MIN_COVERED_SHARE
    ) * compute_ns:
        notes.warn(
            "graph_without_capture",
            f"{format_share(replayed / compute_ns)} of compute time is replayed from graphs, and "
            f"has no shapes{recording_hint('graph_capture', dataset)}",
        )
    elif unsized := sum(each.unsized_ns for each in devices):
        notes.warn(
            "unknown_batch_size",
            f"{format_share(unsized / compute_ns)} of compute time is in graphs that fit the "
            "captures of several batch sizes, so their shapes are not known",
        )
    elif large:
        shares = (f"{name} ({format_share(ns / compute_ns)})" for name, ns in large)
        text = format_list(shares).replace("{", "(").replace("}", ")")
        notes.info("not_modelled", f"the work of these is not known: {text}")
    if any(library_ops.uses_batch(name) for name, _ in large):
        notes.info(
            "unknown_context",
            "attention over a cache has figures only if the step's annotation sums up the context "
            f"lengths ({library_ops.CONTEXT_SUMS_OPTIONS}), and no sliding window is hidden",
        )


def _notes(
    dataset: Dataset, ops: pl.DataFrame, devices: Sequence[_DeviceRoofline], compute_ns: int
) -> Notes:
    notes = Notes()
    if ops.is_empty():
        is_replayed = 2 * sum(each.replayed_ns for each in devices) > compute_ns
        hint = recording_hint("graph_capture" if is_replayed else "shapes", dataset)
        if not hint and any(part.info.format.startswith("xplane") for part in dataset.parts):
            hint = f"; {_XPLANE_HINT}"
        notes.warn("nothing_modelled", f"no op here has a formula and shapes{hint}")
        return notes
    for name in sorted({each.unknown_device for each in devices if each.unknown_device}):
        notes.warn(
            "unknown_device",
            f"the peaks of {name} are not known; pass --device with a name or a TOML spec file",
        )
    lacking = ops.filter(
        pl.col("spec").is_not_null(), pl.col("flops") > 0, pl.col("peak_tflops").is_null()
    )
    for spec, precision in lacking.select("spec", "precision").unique(maintain_order=True).rows():
        notes.warn(
            "unknown_peak",
            f"{spec} has no {precision} peak; pass --device with a spec file that has",
        )
    _coverage_notes(notes, dataset, devices, compute_ns)
    assumed = ops.drop_nulls("assumption").group_by("assumption", maintain_order=True)
    for key, names, time_ns in assumed.agg("name", pl.col("time_ns").sum()).rows():
        if time_ns >= _MIN_NOTED_SHARE * compute_ns:
            subjects = format_list(dict.fromkeys(names), 2).replace("{", "(").replace("}", ")")
            notes.info("assumption", f"{subjects}: {Assumption[key].text}")
    notes.info("estimate", "FLOPs and bytes are estimates, from shapes or the compiler")
    notes.info(
        "above_peak",
        "{n} {row exceeds|rows exceed} the peak: data may come from a cache, or work be skipped",
        int((ops["efficiency"] > 1).sum()),
    )
    return notes
