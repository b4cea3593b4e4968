"""Compute that need not take so long, or need not happen."""

import json
import math

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis
from steplens.analysis.replay.change import Change
from steplens.core.arrays import MISSING, Ints, follow, greatest, sums
from steplens.core.intervals import Intervals
from steplens.core.units import US, format_bytes, format_share, format_time
from steplens.store.schema import Kind, Phase
from steplens.taxonomy.kernels import MATRIX_FAMILIES
from steplens.taxonomy.tags import Tag

# A shorter kernel is bound by latency, however many blocks it has.
_SHORTEST_FILLABLE = 20 * US
_POORLY_FILLED = 0.6
_MAX_SPEEDUP = 4
_SHORTEST_RUN = 3
_WORTH_FUSING = 0.05
_SPARE = 0.75
_DOMINANT = 0.4


@diagnosis
def underfilled_gpu(subject: RuleContext) -> Candidate | None:
    events, processors = subject.events, int(subject.excerpt.tables.devices.multiprocessors[0])
    if processors <= 0 or subject.platform.device != "GPU":
        return None
    kernels = subject.kernels[events.duration_ns[subject.kernels] >= _SHORTEST_FILLABLE]
    kernels = kernels[~events.has_tag(kernels, Tag.PERSISTENT_KERNEL)]
    blocks = subject.argument("grid", kernels).map(_blocks, float, 0)
    threads = subject.argument("block", kernels).map(_blocks, float, 0).clip(1)
    counts_threads = events.has_tag(events.launch[kernels], Tag.GRID_IN_THREADS)
    blocks = np.where(counts_threads & (blocks % threads == 0), blocks / threads, blocks)
    filled = blocks / np.maximum(np.ceil(blocks / processors) * processors, 1)
    is_poor = (blocks > 0) & (filled < _POORLY_FILLED)
    # Kernels that run side by side fill the GPU together.
    others = subject.excerpt.time_of(np.setdiff1d(subject.kernels, kernels[is_poor]))
    start, end = events.spans(kernels)
    is_poor &= 2 * others.length_within(start, end) < end - start
    kernels, blocks, filled = kernels[is_poor], blocks[is_poor], filled[is_poor]
    if not len(kernels):
        return None
    worst = (events.duration_ns[kernels] * (1 - filled)).argmax()
    return Candidate(
        title="Some kernels leave much of the GPU unused",
        detail=f"{subject.told(kernels, 'kernel')}. {subject.main_name(kernels[[worst]])} has "
        f"{blocks[worst]:,.0f} blocks for {processors} multiprocessors.",
        fix="Batch or group the work, so that each kernel has more blocks.",
        evidence=kernels[np.argsort(events.duration_ns[kernels] * (filled - 1), kind="stable")],
        size_ns=subject.time_ns(kernels),
        change=subject.faster(kernels, np.maximum(filled, 1 / _MAX_SPEEDUP)),
    )


def _blocks(grid: str) -> float:
    extents = json.loads(grid)
    return (
        math.prod(extents)
        if all(type(n) is int and 0 < n < 2**32 for n in extents[:3]) and len(extents) <= 3
        else 0
    )


@diagnosis
def elementwise_and_layout_churn(subject: RuleContext) -> Candidate | None:
    # All that runs on a TPU has been through XLA, which fuses what can be fused.
    if subject.platform.device == "TPU":
        return None
    events, kernels = subject.events, subject.kernels
    is_simple = subject.families.where(("elementwise", "layout").__contains__)
    is_simple &= ~events.has_tag(kernels, Tag.FUSED_KERNEL) & (
        events.phase[kernels] != Phase.OPTIMIZER
    )
    breaks = np.append(True, np.diff(events.track[kernels]) != 0)[: len(kernels)] | ~is_simple
    run = np.cumsum(breaks)
    duration = np.where(is_simple, events.duration_ns[kernels], 0)
    is_spare = is_simple & (np.bincount(run, is_simple)[run] >= _SHORTEST_RUN)
    # Fused, a run makes one pass, which costs about what its longest kernel did.
    longest = greatest(run, duration, len(kernels) + 1)
    is_spare[longest[longest >= 0]] = False
    converts = events.has_tag(kernels, Tag.LAYOUT_CONVERSION)
    spare = kernels[is_spare | converts]
    if subject.time_ns(spare) <= _WORTH_FUSING * subject.step_ns:
        return None
    fix = subject.platform.advice(
        "Fuse them into one kernel, and cast less often.",
        pytorch="Fuse them with torch.compile, and cast less often.",
        jax="Put them under one jax.jit, and cast less often.",
        tensorflow="Fuse them with tf.function(jit_compile=True), and cast less often.",
    )
    if 2 * subject.time_ns(kernels[converts]) > subject.time_ns(spare):
        fix = subject.platform.advice(
            "Keep images in the NHWC layout.", pytorch="Use memory_format=torch.channels_last."
        )
    return Candidate(
        title="Elementwise and layout kernels pass over the same data again and again",
        detail=f"{subject.told(spare, 'kernel')} that fusing would save, led by "
        f"{subject.main_name(spare)}.",
        fix=fix,
        evidence=subject.longest(spare),
        size_ns=subject.time_ns(spare),
        change=Change(removed=spare),
    )


@diagnosis
def excess_recomputation(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    ops = subject.find(Tag.FORWARD_ONLY, Kind.OP)
    ops = excerpt.topmost(ops[events.phase[ops] == Phase.BACKWARD])
    if not len(ops):
        return None
    used, total = _peak_memory(subject), int(excerpt.tables.devices.memory_bytes[0])
    if used and used > _SPARE * total > 0:
        return None
    room = "The trace does not show whether there is memory to spare."
    if used and total > 0:
        room = f"Memory peaks at {format_bytes(used)} of {format_bytes(total)}."
    # What lies between two such ops of one backward node is being recomputed too.
    node = np.unique(events.parent[ops], return_inverse=True)[1]
    start, end = events.spans(ops)
    nodes = int(node.max()) + 1
    time = Intervals.covering(start[greatest(node, -start, nodes)], end[greatest(node, end, nodes)])
    change = subject.without(ops, time)
    size = subject.per_step(time.length) if excerpt.on_cpu else subject.time_ns(change.removed)
    return Candidate(
        title="Activation checkpointing runs the forward pass twice",
        detail=f"Recomputing takes {format_time(size)} a step. {room}",
        fix="Checkpoint fewer layers, as far as memory allows.",
        evidence=subject.longest(ops),
        size_ns=max(size, subject.per_step(time.length)),
        change=change,
    )


def _peak_memory(subject: RuleContext) -> int:
    allocations, device = subject.excerpt.whole.allocations, subject.timeline.steps.device[0]
    own = allocations.allocated_bytes[allocations.device.where(lambda label: label == device)]
    return int(own[own != MISSING].max(initial=0))


@diagnosis
def dominant_op(subject: RuleContext) -> Candidate | None:
    """No known fault, but one op that is no matrix product takes much of the step."""
    events, work = subject.events, subject.excerpt.in_steps(subject.timeline.computing)
    if subject.excerpt.on_cpu:
        owner = work
    else:
        is_matrix = subject.families.where(MATRIX_FAMILIES.__contains__)
        work = np.intersect1d(work, subject.kernels[~is_matrix])
        owner = events.op_of(work)
        work = work[follow(events.kind, owner, Kind.STEP) == Kind.OP]
        owner = events.op_of(work)
    names = events.name.take(owner)
    totals = sums(names.codes, events.duration_ns[work], len(names.values))
    totals[names.codes[events.has_tag(owner, Tag.HEAVY_OP)]] = 0
    if not len(work) or subject.per_step(totals.max()) < _DOMINANT * subject.step_ns:
        return None
    rows: Ints = work[names.codes == totals.argmax()]
    share = format_share(min(subject.time_ns(rows) / subject.step_ns, 1))
    return Candidate(
        title=f"{names.values[int(totals.argmax())]} takes {share} of the step",
        detail=f"{subject.told(rows, 'call')}. The estimate takes it to be twice as fast.",
        fix="Check its arguments and shapes, or replace it with a cheaper or fused op.",
        evidence=subject.longest(rows),
        size_ns=subject.time_ns(rows),
        change=Change.of_compute(subject.timeline, rows, 0.5),
    )
