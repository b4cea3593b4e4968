"""The host waits for the device, which then has nothing queued."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.streams import LARGE_COPY
from steplens.analysis.replay.waits import Wait
from steplens.core.arrays import Ints, follow
from steplens.core.trees import outermost
from steplens.core.units import format_bytes, format_time
from steplens.store.schema import Kind
from steplens.taxonomy.tags import Tag


def _stalling(subject: RuleContext) -> Ints:
    """The calls that wait for the device, except the one that closes the capture."""
    waits, whole = subject.timeline.waits, subject.excerpt.whole
    calls: Ints = waits.call[np.isin(waits.why, (Wait.SYNC, Wait.COPY))]
    # Events are how one waits on purpose, and freeing has a diagnosis of its own.
    calls = calls[~subject.events.has_tag(calls, Tag.EVENT_SYNC, Tag.FREE)]
    calls = calls[subject.events.start_ns[calls] >= subject.timeline.streams.blind_until]
    if subject.excerpt.host_end < whole.steps.host_end_ns.max():
        return calls
    # Such a sync lies in no op, and nothing is launched after it.
    is_last = subject.events.start_ns[calls] > subject.timeline.streams.issued.max(initial=0)
    return calls.compress(~is_last | subject.events.has_parent_of(calls, Kind.OP))


def _uploads(subject: RuleContext) -> Ints:
    """Large copies from pageable memory."""
    streams, events = subject.timeline.streams, subject.events
    copies = subject.events.with_tag(
        streams.rows[streams.is_kind(Kind.COPY)], Tag.UNPINNED_HOST_TO_DEVICE
    )
    is_pageable = events.has_tag(copies, Tag.PAGEABLE)
    copies = copies[is_pageable | streams.blocks_host[streams.number[copies]]]
    return copies[follow(subject.excerpt.tables.args.bytes, events.args[copies]) >= LARGE_COPY]


def _beside(subject: RuleContext, calls: Ints, copies: Ints) -> Ints:
    """The calls that launched these copies, or that wait in the same op."""
    events = subject.events
    launches = events.launch[copies]
    ops = events.parent[launches[(launches >= 0) & events.has_parent_of(launches, Kind.OP)]]
    return calls[np.isin(calls, launches) | np.isin(events.parent[calls], ops)]


def _outer_ops(subject: RuleContext, calls: Ints) -> Ints:
    """The ATen op that the user's code called, or else the call itself."""
    events = subject.events
    is_aten = subject.excerpt.flags(events.with_tag(events.of_kind(Kind.OP), Tag.ATEN_OP))
    ops = outermost(events.parent, is_aten, calls)
    return np.where(ops >= 0, ops, calls)


def _suspicion(subject: RuleContext, calls: Ints, title: str, fix: str) -> Candidate | None:
    if not len(calls):
        return None
    ops, waited = np.unique(_outer_ops(subject, calls)), subject.time_ns(calls)
    name, ops = subject.main_name(ops), subject.longest(ops)
    is_other = subject.events.name.take(ops).where(name.__ne__)
    # Without the sync a stall might hide behind queued work, but that time is the stall's to win.
    own_idle = (
        time for cause, time in subject.idle.items() if cause not in ("input_wait", "host_pause")
    )
    return Candidate(
        title=title.format(name),
        detail=f"The host waits for the GPU in {subject.count(ops, 'call')}, for "
        f"{format_time(waited)}; the loss is the idle time while it catches up afterwards.",
        fix=fix,
        evidence=ops[np.argsort(is_other, kind="stable")],
        size_ns=waited,
        change=Change(unwaited=calls),
        at_most_ns=subject.per_step(sum(time.length for time in own_idle)),
    )


def _scalar_reads(subject: RuleContext, calls: Ints) -> Ints:
    """Those of the user's code. Inside another op, the read is that op's hidden sync."""
    return calls[subject.events.has_tag(_outer_ops(subject, calls), Tag.SCALAR_READ)]


@idle_time_diagnosis
def scalar_read(subject: RuleContext) -> Candidate | None:
    return _suspicion(
        subject,
        _scalar_reads(subject, _stalling(subject)),
        "Reading a scalar with {} drains the GPU's queue",
        "Accumulate on the device, and read or log less often.",
    )


@idle_time_diagnosis
def hidden_sync(subject: RuleContext) -> Candidate | None:
    calls = _stalling(subject)
    others = np.append(_scalar_reads(subject, calls), _beside(subject, calls, _uploads(subject)))
    platform = subject.platform
    finder = " torch.cuda.set_sync_debug_mode(1) points at each sync."
    return _suspicion(
        subject,
        np.setdiff1d(calls, others),
        "{} waits for the GPU and drains its queue",
        platform.advice(
            "Read results less often, copy asynchronously, and wait on events.",
            pytorch="Keep shapes fixed (torch.where, not masks), copy with non_blocking=True, "
            f"and wait on events.{finder if platform.has_cuda_api else ''}",
        ),
    )


@diagnosis
def pageable_copy(subject: RuleContext) -> Candidate | None:
    events, copies = subject.events, subject.excerpt.in_steps(_uploads(subject))
    if not len(copies):
        return None
    calls = _beside(subject, subject.timeline.host.calls, copies)
    size = int(subject.excerpt.tables.args.bytes[events.args[copies]].sum())
    rate = size / max(int(events.duration_ns[copies].sum()), 1)
    return Candidate(
        title="Input is copied to the GPU from pageable memory",
        detail=f"{format_bytes(subject.per_step(size))} a step at {rate:.1f} GB/s, blocking the "
        f"host for {format_time(subject.time_ns(calls))}.",
        fix=subject.platform.advice(
            "Copy from pinned memory, asynchronously, and a step ahead.",
            pytorch="Use pin_memory=True, copy with non_blocking=True, and prefetch on a side "
            "stream.",
        ),
        evidence=subject.longest(copies),
        size_ns=subject.time_ns(np.append(calls, copies)),
        change=Change(host=subject.excerpt.time_of(calls), removed=copies, unwaited=calls),
        # Pinned, a copy is about twice as fast, and still has to fit in the step.
        at_most_ns=subject.step_ns - subject.time_ns(copies) / 2,
    )
