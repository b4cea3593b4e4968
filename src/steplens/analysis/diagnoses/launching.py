"""The host's pace against the device's."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.streams import PROMPTLY
from steplens.analysis.replay.waits import Wait
from steplens.core.arrays import Ints, runs
from steplens.core.intervals import Intervals
from steplens.core.units import MS, US, format_share, format_time
from steplens.store.schema import FRAMES, NAMED_SPANS, Kind, Phase
from steplens.taxonomy.tags import Tag, compiled_frame

_MIN_KERNELS = 10
_OFTEN = 0.1
# Longer than both of these, a gap is some stall and not the pace of launching.
_LONGEST_SMALL_GAP = 2 * MS
_STALL_OVER_USUAL = 5
# What the profiler adds for each Python call, roughly.
_FRAME_COST = 1 * US
_LONG_QUEUEING = 0.05
_MIN_GRAPHS = 3
_MIN_KERNELS_TO_FUSE = 100
# On a CPU the loop is PyTorch's default, and costs little until the tensors are many.
_MIN_OPS_TO_FUSE = 300


@idle_time_diagnosis
def host_bound_launches(subject: RuleContext) -> Candidate | None:
    excerpt, streams = subject.excerpt, subject.timeline.streams
    kernels = excerpt.in_steps(subject.kernels)
    if subject.per_step(len(kernels)) < _MIN_KERNELS:
        return None
    gaps = subject.idle["launch"]
    lengths = gaps.ends - gaps.starts
    usual = np.median(lengths) if len(lengths) >= _MIN_KERNELS else 0
    gaps = gaps.take(lengths <= max(_LONGEST_SMALL_GAP, _STALL_OVER_USUAL * usual))
    work = streams.number[kernels]
    is_prompt = streams.issued[work] >= streams.start[work] - PROMPTLY
    starved = kernels[is_prompt & gaps.holds(streams.start[work] - 1)]
    if len(starved) < _OFTEN * len(kernels):
        return None
    idle, caveat = subject.per_step(gaps.length), ""
    overhead = subject.per_step(len(subject.events.of_kind(*FRAMES))) * _FRAME_COST
    if overhead:
        subject.notes.warn(
            "stacks_slow_the_host",
            "recording stacks slows the host; judge its pace without them",
        )
        caveat = f" Recording stacks may account for {format_time(min(overhead, idle))}."
    if overhead > idle / 2:
        return None
    platform = subject.platform
    typical = format_time(np.median(subject.events.duration_ns[starved]))
    dispatch = Intervals.between(excerpt.start, excerpt.host_end) - subject.timeline.host.loading
    return Candidate(
        title="The host cannot launch kernels fast enough",
        detail=f"{format_share(len(starved) / len(kernels))} of kernels (median {typical}) start "
        f"on an idle {platform.device} as soon as launched; the gaps are {format_time(idle)} "
        f"a step.{caveat}",
        fix=platform.advice(
            f"Launch fewer kernels, with {platform.graphs} or fusion, or use a larger batch.",
            pytorch=f"Use {platform.graphs} or torch.compile, or a larger batch.",
            jax="Put more of the step under one jax.jit, or use a larger batch.",
            tensorflow="Use tf.function(jit_compile=True), or a larger batch.",
            paddle="Use paddle.jit.to_static, or a larger batch.",
        ),
        evidence=_after_longest(subject, starved, gaps),
        size_ns=idle,
        change=Change(host=dispatch - subject.timeline.pauses),
        at_most_ns=idle - overhead,
    )


def _after_longest(subject: RuleContext, kernels: Ints, gaps: Intervals) -> Ints:
    before = np.searchsorted(gaps.ends, subject.events.start_ns[kernels])
    return kernels[np.argsort((gaps.starts - gaps.ends)[before], kind="stable")]


@diagnosis
def full_launch_queue(subject: RuleContext) -> Candidate | None:
    waits = subject.timeline.waits
    calls = waits.call[waits.why == Wait.FULL_QUEUE]
    if subject.time_ns(calls) < _LONG_QUEUEING * subject.step_ns:
        return None
    return Candidate(
        title="The launch queue is full: the GPU sets the pace, not the host",
        detail=f"{subject.told(calls, 'launch call')}, waiting for room while the GPU is busy.",
        fix="Nothing on the host will help. Speed up the kernels.",
        evidence=subject.longest(calls),
        size_ns=subject.time_ns(calls),
        is_warning=True,
    )


@idle_time_diagnosis
def graph_breaks(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    regions = excerpt.in_steps(subject.find(Tag.COMPILED_REGION, *NAMED_SPANS))
    # A block that is compiled on purpose is one frame, however often it runs.
    frames = events.name.take(regions).relabelled(compiled_frame).values
    if len(frames) < _MIN_GRAPHS:
        return None
    regions = regions[np.argsort(events.start_ns[regions], kind="stable")]
    start, end = events.spans(regions)
    steps = list(runs(events.step[regions]))
    span = Intervals.covering(
        np.array([start[step].min() for step in steps]),
        np.array([end[step].max() for step in steps]),
    )
    phases = excerpt.tables.phases
    later = phases.phase > Phase.FORWARD
    between = span - Intervals.covering(phases.start_ns[later], phases.end_ns[later])
    between -= excerpt.time_of(subject.find(Tag.GRAPH_WORK, *NAMED_SPANS))
    return Candidate(
        title="Graph breaks split the compiled model",
        detail=f"{len(frames)} different compiled regions run, with "
        f"{format_time(subject.per_step(between.length))} a step of Python and guards around them.",
        fix="Compile with fullgraph=True, or set TORCH_LOGS=graph_breaks, to find each break.",
        evidence=regions,
        size_ns=subject.per_step(between.length),
        change=Change(host=between),
    )


@diagnosis
def unfused_optimizer(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    steps = excerpt.in_steps(subject.optimizer_steps)
    # One that multiplies matrices, as Muon and Shampoo do, has no fused form.
    steps = np.setdiff1d(steps, excerpt.holder(subject.find(Tag.UNSCALED_MATMUL, Kind.OP), steps))
    inside = excerpt.under(np.flatnonzero(events.phase == Phase.OPTIMIZER), steps)
    fused = events.with_tag(inside[events.kind[inside] != Kind.ANNOTATION], Tag.FUSED_UPDATE)
    inside = inside[excerpt.holder(inside, fused) < 0]
    updates = excerpt.topmost(events.with_tag(inside, Tag.SINGLE_UPDATE))
    kernels = excerpt.under(inside[events.kind[inside] == Kind.KERNEL], updates)
    # With no kernels in a GPU job, the optimizer has been offloaded on purpose.
    many, noun = (updates, "op") if excerpt.on_cpu else (kernels, "kernel")
    fewest = _MIN_OPS_TO_FUSE if excerpt.on_cpu else _MIN_KERNELS_TO_FUSE
    if not len(steps) or len(many) < fewest * len(steps):
        return None
    start, end = events.spans(updates)
    step = excerpt.holder(updates, steps)
    time = Intervals.covering(
        np.array([start[run].min() for run in runs(step)]),
        np.array([end[run].max() for run in runs(step)]),
    )
    # One pass over the state replaces several, and one call hundreds.
    change = Change(time, 0.25 if excerpt.on_cpu else 0.1, kernels, work_factor=0.5)
    return Candidate(
        title="The optimizer updates one tensor at a time",
        detail=f"{subject.main_name(steps)} runs {subject.count(many, noun)}"
        f", taking {format_time(subject.per_step(time.length))} on the host.",
        fix="Pass fused=True, or foreach=True, to the optimizer.",
        evidence=subject.longest(steps),
        size_ns=max(subject.per_step(time.length), subject.time_ns(kernels)),
        change=change,
    )
