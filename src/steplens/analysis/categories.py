"""Splits the compute time of each step by the family of the kernels that fill it."""

from collections.abc import Sequence

import numpy as np

from steplens.analysis.breakdown import Breakdown, computing_ops
from steplens.analysis.searches import running_max
from steplens.core.arrays import Floats, Ints, concat_ranges, search_sorted, sorted_unique
from steplens.core.intervals import Intervals
from steplens.core.trees import outermost_ancestor
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import HOST, Events, Kind, Steps
from steplens.taxonomy.kernels import OTHER_FAMILY


def compute_by_family(tables: Tables, breakdowns: Sequence[Breakdown]) -> list[dict[str, Ints]]:
    """For each device and family, its nanoseconds in each step, which add up to `compute_ns`.

    Of kernels that overlap on one stream, the earlier has the time, since the later one waits for
    its results. Streams that compute at once share the time equally.
    """
    kind = tables.events.kind
    kernels = [each.work[kind.take(each.work) == Kind.KERNEL] for each in breakdowns]
    families = tables.kernel_families(np.concatenate([np.empty(0, np.intp), *kernels]))
    codes = np.split(families.codes, np.cumsum(list(map(len, kernels)))[:-1])
    return [
        _split_compute(tables, breakdown, rows, Text(own, families.values))
        for breakdown, rows, own in zip(breakdowns, kernels, codes, strict=False)
    ]


def _split_compute(
    tables: Tables, breakdown: Breakdown, rows: Ints, families: Text
) -> dict[str, Ints]:
    if not breakdown.activity or not len(steps := breakdown.steps):
        return {}
    on_host = breakdown.device == HOST
    rows, families = classified_ops(tables) if on_host else (rows, families.compacted())
    compute_ns = breakdown.figures["compute_ns"]
    if not on_host and len(families.values) < 2:
        return dict.fromkeys(families.values, compute_ns) if compute_ns.any() else {}
    compute = breakdown.activity.compute.time
    start, end = _without_overlap(tables.events, rows)
    piece, step, start, end = _cut_at_steps(start, end, steps)
    time = compute.length_within(start, end) if on_host else end - start
    weights = time.astype(float)
    if on_host or time.sum() > compute_ns.sum():
        weights = _shared_time(start, end, compute)
    cell = families.codes.take(piece).astype(np.int64) * len(steps) + step
    table = np.bincount(cell, weights, len(families.values) * len(steps)).reshape(-1, len(steps))
    # Rounding the running sum loses no nanosecond.
    edges = np.minimum(table.cumsum(axis=0).round().astype(np.int64), compute_ns)
    if not on_host:
        edges[-1:] = compute_ns
    times = dict(zip(families.values, np.diff(edges, axis=0, prepend=0), strict=True))
    if on_host:
        times[OTHER_FAMILY] = compute_ns - sum(times.values())
    return {name: per_step for name, per_step in times.items() if per_step.any()}


def classified_ops(tables: Tables) -> tuple[Ints, Text]:
    """The outermost ops of a known family, so that the matmuls inside attention are attention."""
    events = tables.events
    ops = computing_ops(events)
    families = tables.kernel_families(ops)
    known = np.flatnonzero((families.codes >= 0) & ~families.is_in(OTHER_FAMILY))
    outermost = outermost_ancestor(events.parent, events.mask(ops[known]), ops[known])
    known = known[outermost == ops[known]]
    return ops[known], families.take(known).compacted()


def _without_overlap(events: Events, rows: Ints) -> tuple[Ints, Ints]:
    """The span of each event from when all earlier ones of its track have ended."""
    start, end = events.spans(rows)
    track = events.track.take(rows)
    end = running_max(end, track)
    np.maximum(start[1:], end[:-1], out=start[1:], where=track[1:] == track[:-1])
    return start, end


def _cut_at_steps(start: Ints, end: Ints, steps: Steps) -> tuple[Ints, Ints, Ints, Ints]:
    """The pieces of some spans that lie in one step each, as the span, step, start and end."""
    first = search_sorted(steps.end_ns, start, side="right")
    counts = np.maximum(search_sorted(steps.start_ns, end) - first, 0)
    span = np.repeat(np.arange(len(start)), counts)
    step = concat_ranges(first, counts)
    start = np.maximum(start.take(span), steps.start_ns.take(step))
    return span, step, start, np.minimum(end.take(span), steps.end_ns.take(step))


def _shared_time(start: Ints, end: Ints, counted: Intervals) -> Floats:
    """Each span's time within `counted`, with every instant shared among the spans that hold it."""
    edges = sorted_unique(np.append(start, end))
    first = search_sorted(edges, start)
    last = search_sorted(edges, end)
    opened = np.bincount(first, minlength=len(edges)) - np.bincount(last, minlength=len(edges))
    shares = counted.length_within(edges[:-1], edges[1:]) / np.maximum(opened.cumsum()[:-1], 1)
    before = np.append(0, shares.cumsum())
    return np.asarray(before.take(last) - before.take(first))
