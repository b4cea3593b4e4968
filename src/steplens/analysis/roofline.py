"""Each op's FLOPs and bytes against the device's peaks, and the step's FLOP utilisation."""

from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import polars as pl

from steplens.analysis.platforms import recording_hint
from steplens.analysis.result import AnalysisTable
from steplens.analysis.selection import counted_steps, filter_counted, select_steps
from steplens.analysis.spans import SpanTree
from steplens.core.arrays import MISSING, Flags, Ints, group_ids, group_sums, take_or
from steplens.core.dtypes import precision_of
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.trees import outermost_ancestor
from steplens.costs.formulas import OpWork, event_work, has_formula
from steplens.devices.hardware import Device, recognise_device
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Kind, Steps, among

_KEY_SCHEMA = {
    **dict.fromkeys(("name", "kind", "shapes", "precision", "spec"), pl.String),
    **dict.fromkeys(("flops", "bytes"), pl.Int64),
    **dict.fromkeys(("executed_share", "peak_tflops", "peak_gb_s"), pl.Float64),
}
_OP_SCHEMA: dict[str, Any] = {**_KEY_SCHEMA, "calls": pl.Int64, "time_ns": pl.Int64}
_RANK_SCHEMA: dict[str, Any] = {
    "rank": pl.Int64,
    "device": pl.String,
    "spec": pl.String,
    **dict.fromkeys(("steps", "wall_ns", "compute_ns", "modelled_ns"), pl.Int64),
    **dict.fromkeys(("flops", "ideal_ns"), pl.Float64),
}


@dataclass(frozen=True)
class _DeviceRoofline:
    """The ops and totals of one device in one capture."""

    rank: int
    ops: pl.DataFrame
    totals: dict[str, Any]
    unknown_device: str | None
    steps: Steps


def roofline(dataset: Dataset, device: Device | None) -> AnalysisTable:
    """A row for each op and shape that has a cost formula, and totals for each rank and device.

    `device` gives the peaks. If it is None, they are those of the device that the trace names.
    """
    per_capture = dataset.map(partial(_roofline_of_capture, device, dataset.steps))
    devices = list(chain.from_iterable(per_capture))
    flags = counted_steps([each.steps for each in devices], [each.rank for each in devices])
    counted = list(compress(devices, map(np.any, flags)))
    ops = _per_op(pl.concat([pl.DataFrame([], _OP_SCHEMA), *(result.ops for result in counted)]))
    ranks = _per_rank(pl.DataFrame([result.totals for result in counted], _RANK_SCHEMA))
    return AnalysisTable(ops, _notes(dataset, ops, counted).templates(), ranks)


def _roofline_of_capture(
    given: Device | None, steps: NumberSet | None, part: Part
) -> list[_DeviceRoofline]:
    tables = part.load()
    results = []
    modelled = modelled_ops(tables)
    for row in np.flatnonzero(tables.devices.measured):
        label = tables.devices.device[row] or ""
        name = tables.devices.name[row]
        spec = given or recognise_device(name)
        counted = filter_counted(select_steps(tables.steps, label, steps))
        work = _compute_work(tables, label, counted.step)
        owner = outermost_ancestor(tables.events.parent, modelled, work)
        time = tables.events.duration_ns[work] if label != HOST else _self_host_ns(tables, work)
        ops = _op_rows(tables, work[owner >= 0], owner[owner >= 0], time[owner >= 0], spec)
        matrix_ops = [op for op in ops if op["flops"]]
        flops = [op["flops"] * op["calls"] for op in matrix_ops]
        peaks = [op["peak_tflops"] for op in matrix_ops]
        totals = {
            "rank": part.rank,
            "device": label,
            "spec": spec and spec.name,
            "steps": len(counted),
            "wall_ns": int(counted.duration_ns.sum()),
            "compute_ns": int(time.sum()),
            "modelled_ns": int(time[owner >= 0].sum()),
            "flops": float(sum(flops)) if flops else None,
        }
        if peaks and all(peaks):
            totals["ideal_ns"] = sum(n / peak / 1e3 for n, peak in zip(flops, peaks, strict=True))
        unknown_device = None if spec else name or f"device {label}"
        frame = pl.DataFrame(ops, _OP_SCHEMA)
        results.append(_DeviceRoofline(part.rank, frame, totals, unknown_device, counted))
    return results


def modelled_ops(tables: Tables) -> Flags:
    """Flags the ops and kernels whose FLOPs and bytes are known, from a formula or the compiler."""
    events = tables.events
    has_flops = take_or(tables.args.flops, events.args, MISSING) >= 0
    is_known_op = events.is_kind(Kind.OP) & events.name.where(has_formula)
    rows = np.flatnonzero(is_known_op | (events.is_kind(Kind.KERNEL) & has_flops))
    group, examples = group_ids(events.name.codes[rows], events.args[rows])
    modelled = np.zeros(len(events), bool)
    has_work = np.array([bool(event_work(tables, row)) for row in rows[examples]], bool)
    modelled[rows] = has_work[group]
    return modelled


def _compute_work(tables: Tables, device: str, steps: Ints) -> Ints:
    """The compute kernels of these steps; on a CPU, their ops."""
    events = tables.events
    rows = events.of_kind(Kind.OP) if device == HOST else events.work_on(tables.tracks, device)
    is_compute = among(events.kind[rows], Kind.OP, Kind.KERNEL)
    return rows.compress(is_compute & np.isin(events.step[rows], steps))


def _self_host_ns(tables: Tables, ops: Ints) -> Ints:
    tree = SpanTree.of(tables)
    return tree.self_host_ns.take(tree.position[ops])


def _op_rows(
    tables: Tables, work: Ints, owner: Ints, time: Ints, spec: Device | None
) -> list[dict[str, Any]]:
    events = tables.events
    calls, call = np.unique(owner, return_inverse=True)
    in_tf32 = np.zeros(len(calls), np.int8)
    in_tf32[call[events.names_of(work).rounds_to_tf32]] = 1
    group, examples = group_ids(events.name.codes[calls], events.args[calls], in_tf32)
    rows = []
    totals = group_sums(group[call], time, len(examples))
    families = tables.kernel_families(calls[examples]).tolist()
    counts = np.bincount(group)
    for example, count, total, family in zip(examples, counts, totals, families, strict=True):
        op = calls[example]
        cost = event_work(tables, op)
        assert cost
        precision = precision_of(cost.dtype)
        if precision == "fp32" and cost.flops and in_tf32[example]:
            precision = "tf32"
        rows.append(
            {
                "name": events.name[op],
                "kind": cost.kind or family,
                "precision": precision,
                "shapes": tables.args.shapes[events.args[op]],
                "spec": spec and spec.name,
                "flops": cost.flops,
                "bytes": cost.bytes,
                "executed_share": cost.executed_share,
                "peak_tflops": _peak_tflops(spec, precision, cost) if spec and cost.flops else None,
                "peak_gb_s": spec and spec.bandwidth_gb_s,
                "calls": int(count),
                "time_ns": int(total),
            }
        )
    return rows


def _peak_tflops(spec: Device, precision: str, cost: OpWork) -> float | None:
    """The peak for an op. A compiler states only its result's type, so its ops count as bf16."""
    return spec.matrix_tflops(precision if cost.kind else "bf16")


def _per_op(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.group_by(list(_KEY_SCHEMA)).agg(pl.col("calls", "time_ns").sum())
    each_ns = pl.when(pl.col("time_ns") > 0).then(pl.col("time_ns") / pl.col("calls"))
    rows = rows.with_columns(
        tflops=pl.col("flops") * pl.col("executed_share") / each_ns / 1e3,
        gb_s=pl.col("bytes") / each_ns,
    )
    arithmetic = pl.col("tflops") / pl.col("peak_tflops")
    memory = pl.col("gb_s") / pl.col("peak_gb_s")
    known = memory.is_not_null() & (arithmetic.is_not_null() | (pl.col("flops").fill_null(0) == 0))
    bound = pl.when(arithmetic > memory).then(pl.lit("compute")).otherwise(pl.lit("memory"))
    return rows.select(
        *("name", "kind", "shapes", "precision", "calls", "time_ns", "flops", "bytes"),
        *("tflops", "gb_s", "spec", "peak_tflops", "peak_gb_s"),
        bound=pl.when(known).then(bound),
        efficiency=pl.when(known).then(pl.max_horizontal(arithmetic, memory)),
    ).sort(-pl.col("time_ns"), "name", "shapes", "precision", "spec")


def _per_rank(rows: pl.DataFrame) -> pl.DataFrame:
    def total(name: str) -> pl.Expr:
        return pl.when(pl.col(name).null_count() == 0).then(pl.col(name).sum())

    def ratio(above: str, below: str) -> pl.Expr:
        return pl.when(total(below) > 0).then(total(above) / total(below))

    return rows.group_by("rank", "device", maintain_order=True).agg(
        pl.col("spec").first(),
        flops_per_step=ratio("flops", "steps"),
        tflops=ratio("flops", "wall_ns") / 1e3,
        flop_utilisation=ratio("ideal_ns", "wall_ns"),
        modelled_share=ratio("modelled_ns", "compute_ns"),
    )


def _notes(dataset: Dataset, ops: pl.DataFrame, results: list[_DeviceRoofline]) -> Notes:
    notes = Notes()
    if ops.is_empty():
        hint = recording_hint("shapes", dataset)
        notes.warn("nothing_modelled", f"no op here has a formula and shapes{hint}")
        return notes
    for name in sorted({result.unknown_device for result in results if result.unknown_device}):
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
    notes.info("estimate", "FLOPs and bytes are estimates, from shapes or the compiler")
    if "optimizer" in ops["kind"]:
        notes.info("lists_as_fp32", "a trace gives no type for lists of tensors; taken as fp32")
    notes.info(
        "above_peak",
        "{n} {row exceeds|rows exceed} the peak: data may come from a cache, or work be skipped",
        int((ops["efficiency"] > 1).sum()),
    )
    return notes
