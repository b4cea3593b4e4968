"""Collectives that are exposed, needless, tiny or slow."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.distributed.calls import POINT_TO_POINT
from steplens.analysis.replay.change import Change
from steplens.core.arrays import MISSING, Ints, follow, greatest, group_ids
from steplens.core.intervals import Intervals
from steplens.core.units import US, format_bytes, format_time
from steplens.store.schema import Kind, Phase
from steplens.taxonomy.tags import Tag

_TINY_BYTES = 1_000_000
_MANY = 100
# With no size recorded, a collective this short cannot have moved much.
_TINY_DURATION = 50 * US


def _transfers(subject: RuleContext, rows: Ints) -> Intervals:
    """The end of each collective, after its last rank has come. `rows` are of `collectives`."""
    table = subject.excerpt.tables.collectives.take(rows)
    start, end = subject.events.spans(table.event)
    transfer = follow(subject.comparison.job.transfer, subject.member.call[rows], MISSING)
    is_paired = subject.member.instance[rows] >= 0
    transfer = np.where(is_paired, transfer, end - start)
    # Gloo's threads queue for a core, which no overlap would cure. The fastest repeat did not.
    like, firsts = group_ids(table.operation.codes, table.in_bytes, table.group_name.codes)
    fastest = transfer[greatest(like, -transfer, len(firsts))[like]]
    on_host = is_paired & (subject.events.kind[table.event] == Kind.HOST_COLLECTIVE)
    return Intervals.covering(end - np.where(on_host, fastest, transfer), end)


@idle_time_diagnosis
def exposed_communication(subject: RuleContext) -> Candidate | None:
    table, events = subject.excerpt.tables.collectives, subject.events
    rows = np.flatnonzero(~table.operation.where(POINT_TO_POINT.__contains__))
    if not len(rows):
        return None
    work = table.event[rows]
    steps = subject.timeline.steps
    exposed = (_transfers(subject, rows) - subject.timeline.computing_time) & Intervals.covering(
        steps.start_ns, steps.end_ns
    )
    is_whole = follow(subject.comparison.job.is_whole, subject.member.call[rows], False).any()
    caveat = "" if is_whole else " That includes any wait for ranks that are not here."
    # Communication can hide only under compute of its own phase that hides none yet.
    hideable = 0
    for phase in np.unique(events.phase[work]).tolist():
        own = exposed & subject.excerpt.time_of(work[events.phase[work] == phase])
        computing = subject.timeline.computing
        is_cover = (events.phase[computing] == phase) | (phase == Phase.OTHER)
        cover = subject.excerpt.time_of(computing[is_cover])
        hideable += min(own.length, (cover - subject.excerpt.time_of(work)).length)
    fix = subject.platform.advice(
        "Overlap it with work that does not depend on it, or send less, such as values in bf16.",
        pytorch="Overlap it: prefetch, tune the bucket size, or send less, such as gradients in "
        "bf16.",
    )
    if hideable < exposed.length / 2:
        fix = "Overlap alone wins little. Send less or less often, or use a faster link."
        caveat += f" There is compute to hide only {format_time(subject.per_step(hideable))} under."
    bare = exposed.length_within(*events.spans(work))
    operation = table.operation[rows[bare.argmax()]] or "collective"
    return Candidate(
        title="Communication is not hidden under compute",
        detail=f"Transfers run alone for {format_time(subject.per_step(exposed.length))} a step, "
        f"led by {operation}.{caveat}",
        fix=fix,
        evidence=work[np.argsort(-bare, kind="stable")],
        size_ns=subject.per_step(exposed.length),
        change=subject.faster(work, 0),
        at_most_ns=min(
            subject.per_step(hideable), subject.per_step(exposed.length) - _avoidable_ns(subject)
        ),
    )


def _avoidable_ns(subject: RuleContext) -> float:
    """The communication per step that a more specific fix would do away with."""
    saved = [0.0]
    for rule in (tiny_collectives, sync_on_every_microbatch, slow_link):
        if (suspicion := rule(subject)) and (change := suspicion.change):
            faster = subject.events.duration_ns[change.work] * (1 - change.work_factor)
            saved.append(subject.time_ns(change.removed) + subject.per_step(faster.sum()))
    return max(saved)


@diagnosis
def tiny_collectives(subject: RuleContext) -> Candidate | None:
    excerpt, table = subject.excerpt, subject.excerpt.tables.collectives
    size = np.maximum(table.in_bytes, table.out_bytes)
    is_brief = subject.events.duration_ns[table.event] < _TINY_DURATION
    is_tiny = np.where(size >= 0, size < _TINY_BYTES, is_brief)
    is_tiny &= ~table.operation.where(POINT_TO_POINT.__contains__)
    tiny = excerpt.in_steps(table.event[is_tiny])
    if subject.per_step(len(tiny)) < _MANY:
        return None
    launching = excerpt.topmost(subject.find(Tag.COLLECTIVE_LAUNCH, Kind.OP, Kind.ANNOTATION))
    start, end = subject.events.spans(launching)
    streams = subject.timeline.streams
    issued = np.sort(streams.issued[streams.number[tiny]])
    launching = launching[np.searchsorted(issued, end, "right") > np.searchsorted(issued, start)]
    # One in ten stays, as a bucket.
    merged = np.delete(tiny, np.s_[9::10])
    sizes = size[is_tiny & (size >= 0)]
    typical = f", with a median of {format_bytes(np.median(sizes))}" if len(sizes) else ""
    return Candidate(
        title="Hundreds of tiny collectives pay latency for little data",
        detail=f"{subject.told(tiny, 'collective')}{typical}; launching them takes "
        f"{format_time(subject.time_ns(launching))}.",
        fix=subject.platform.advice(
            "Combine them into fewer, larger ones.",
            pytorch="Bucket or coalesce them, wrap larger FSDP units, or drop SyncBatchNorm.",
        ),
        evidence=subject.longest(tiny),
        size_ns=subject.time_ns(np.append(tiny, launching)),
        change=Change(host=excerpt.time_of(launching), host_factor=0.1, removed=merged),
    )


@diagnosis
def sync_on_every_microbatch(subject: RuleContext) -> Candidate | None:
    excerpt, events, table = subject.excerpt, subject.events, subject.excerpt.tables.collectives
    rows = np.flatnonzero(table.operation.where("all_reduce".__eq__))
    passes = subject.find(Tag.DDP_FORWARD, Kind.ANNOTATION, Kind.OP)
    forwards = np.sort(events.start_ns[passes])
    updates = np.sort(events.start_ns[subject.optimizer_steps])
    if not (len(rows) and len(forwards) and len(updates)):
        return None
    streams = subject.timeline.streams
    issued = streams.issued[streams.number[table.event[rows]]]
    # Tensor parallelism reduces in every backward too, but not from a gradient's hook.
    hooks = excerpt.time_of(subject.find(Tag.GRADIENT_HOOK, Kind.OP))
    nodes = excerpt.time_of(subject.find(Tag.AUTOGRAD_ENGINE, Kind.OP))
    is_outside = ~nodes.holds(issued) & ~excerpt.time_of(passes).holds(issued)
    is_gradient = hooks.holds(issued) | is_outside
    rows, issued = rows[is_gradient], issued[is_gradient]
    microbatch, update = np.searchsorted(forwards, issued), np.searchsorted(updates, issued)
    bucket, firsts = group_ids(update, table.in_bytes[rows])
    last = np.zeros(len(firsts), np.int64)
    np.maximum.at(last, bucket, microbatch)
    needless = table.event[rows[microbatch < last[bucket]]]
    if not len(needless):
        return None
    return Candidate(
        title="Gradients are all-reduced on every microbatch",
        detail=f"{subject.told(needless, 'all-reduce')}, and are repeated before the update.",
        fix="Run all but the last microbatch under model.no_sync().",
        evidence=subject.longest(needless),
        size_ns=subject.time_ns(needless),
        change=Change(removed=needless),
    )


@diagnosis
def slow_link(subject: RuleContext) -> Candidate | None:
    job, member = subject.comparison.job, subject.member
    slow = [
        each for each in subject.comparison.slow_groups if np.isin(member.call, each.calls).any()
    ]
    if not slow:
        return None
    factor = np.ones(len(member.call))
    for each in slow:
        factor[np.isin(member.call, each.calls)] = each.bus_gb_s / each.expected_gb_s
    work, worst = (
        subject.excerpt.tables.collectives.event[factor < 1],
        min(slow, key=lambda s: s.bus_gb_s),
    )
    name = job.groups[worst.group].name
    against = "like groups reach" if worst.has_siblings else "a modest fabric would reach"
    suspects = "".join(
        f" All slow groups share rank {rank}." for rank in subject.comparison.badly_linked
    )
    fix = "Check the links in use, the topology, and the ranks' placement."
    if subject.platform.has_cuda_api:
        fix = "Check that RDMA is in use (NCCL_DEBUG=INFO), the topology, and the ranks' placement."
    return Candidate(
        title=f"Large transfers are slow{f' in group {name}' if name else ''}",
        detail=f"With waiting taken out, bus bandwidth is {worst.bus_gb_s:.3g} GB/s, where "
        f"{against} {worst.expected_gb_s:.3g}.{suspects}",
        fix=fix,
        evidence=subject.longest(work),
        size_ns=subject.time_ns(work),
        change=subject.faster(work, factor[factor < 1]),
    )
