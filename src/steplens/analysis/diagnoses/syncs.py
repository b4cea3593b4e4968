"""Diagnoses of a host that waits for the device, which then has nothing queued."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.streams import MIN_LARGE_COPY_BYTES
from steplens.analysis.replay.waits import WaitKind
from steplens.core.arrays import Ints, take_or
from steplens.core.trees import outermost_ancestor
from steplens.core.units import format_bytes, format_time
from steplens.store.schema import Kind
from steplens.taxonomy.tags import Tag


def _stalling_calls(context: RuleContext) -> Ints:
    """The calls that wait for the device, except the one that closes the capture."""
    waits = context.timeline.waits
    calls: Ints = waits.call[np.isin(waits.kind, (WaitKind.SYNC, WaitKind.COPY))]
    # Events are how one waits on purpose, and freeing has a diagnosis of its own.
    calls = calls[~context.events.has_tag(calls, Tag.EVENT_SYNC, Tag.FREE)]
    calls = calls[context.events.start_ns[calls] >= context.timeline.streams.blind_until]
    if context.window.host_end < context.window.capture.steps.host_end_ns.max():
        return calls
    # Such a sync lies in no op, and nothing is launched after it.
    is_last = context.events.start_ns[calls] > context.timeline.streams.issued.max(initial=0)
    return calls.compress(~is_last | context.events.has_parent_of(calls, Kind.OP))


def _pageable_uploads(context: RuleContext) -> Ints:
    """The large copies to the device from pageable memory."""
    streams = context.timeline.streams
    events = context.events
    copies = events.with_tag(streams.rows[streams.is_kind(Kind.COPY)], Tag.UNPINNED_HOST_TO_DEVICE)
    is_pageable = events.has_tag(copies, Tag.PAGEABLE)
    copies = copies[is_pageable | streams.blocks_host[streams.number[copies]]]
    sizes = take_or(context.window.tables.args.bytes, events.args[copies])
    return copies[sizes >= MIN_LARGE_COPY_BYTES]


def _calls_for_copies(context: RuleContext, calls: Ints, copies: Ints) -> Ints:
    """The calls that launched these copies, or that wait in the same op."""
    events = context.events
    launches = events.launch[copies]
    ops = events.parent[launches[(launches >= 0) & events.has_parent_of(launches, Kind.OP)]]
    return calls[np.isin(calls, launches) | np.isin(events.parent[calls], ops)]


def _outer_ops(context: RuleContext, calls: Ints) -> Ints:
    """The ATen op that the user's code called, or else the call itself."""
    events = context.events
    is_aten = context.window.mask(events.with_tag(events.of_kind(Kind.OP), Tag.ATEN_OP))
    ops = outermost_ancestor(events.parent, is_aten, calls)
    return np.where(ops >= 0, ops, calls)


def _sync_candidate(context: RuleContext, calls: Ints, title: str, fix: str) -> Candidate | None:
    """The candidate for these blocking calls. `title` has a `{}` for the name of the main op."""
    if not len(calls):
        return None
    ops = np.unique(_outer_ops(context, calls))
    waited = context.time_ns(calls)
    name = context.main_name(ops)
    ops = context.longest_first(ops)
    is_other = context.events.name.take(ops).where(lambda other: other != name)
    # Without the sync a stall might hide behind queued work, but that time is the stall's to win.
    causes = context.idle_time.keys() - {"input_wait", "host_pause"}
    return Candidate(
        title=title.format(name),
        detail=f"The host waits for the GPU in {context.describe_count(ops, 'call')}, for "
        f"{format_time(waited)}; the loss is the idle time while it catches up afterwards.",
        fix=fix,
        evidence=ops[np.argsort(is_other, kind="stable")],
        size_ns=waited,
        change=Change(unblocked=calls),
        at_most_ns=context.per_step(sum(context.idle_time[cause].length for cause in causes)),
    )


def _scalar_reads(context: RuleContext, calls: Ints) -> Ints:
    """The calls that read a scalar for the user. Inside another op, a read is a hidden sync."""
    return calls[context.events.has_tag(_outer_ops(context, calls), Tag.SCALAR_READ)]


@idle_time_diagnosis
def scalar_read(context: RuleContext) -> Candidate | None:
    return _sync_candidate(
        context,
        _scalar_reads(context, _stalling_calls(context)),
        "Reading a scalar with {} drains the GPU's queue",
        "Accumulate on the device, and read or log less often.",
    )


@idle_time_diagnosis
def hidden_sync(context: RuleContext) -> Candidate | None:
    """Syncs that neither `scalar_read` nor `pageable_copy` accounts for."""
    calls = _stalling_calls(context)
    for_uploads = _calls_for_copies(context, calls, _pageable_uploads(context))
    debug_tip = " torch.cuda.set_sync_debug_mode(1) points at each sync."
    return _sync_candidate(
        context,
        np.setdiff1d(calls, np.append(_scalar_reads(context, calls), for_uploads)),
        "{} waits for the GPU and drains its queue",
        context.platform.advice(
            "Read results less often, copy asynchronously, and wait on events.",
            pytorch="Keep shapes fixed (torch.where, not masks), copy with non_blocking=True, "
            f"and wait on events.{debug_tip if context.platform.has_cuda_api else ''}",
        ),
    )


@diagnosis
def pageable_copy(context: RuleContext) -> Candidate | None:
    copies = context.window.in_steps(_pageable_uploads(context))
    if not len(copies):
        return None
    calls = _calls_for_copies(context, context.timeline.host.calls, copies)
    size = int(context.window.tables.args.bytes[context.events.args[copies]].sum())
    rate = size / max(int(context.events.duration_ns[copies].sum()), 1)
    return Candidate(
        title="Input is copied to the GPU from pageable memory",
        detail=f"{format_bytes(context.per_step(size))} a step at {rate:.1f} GB/s, blocking the "
        f"host for {format_time(context.time_ns(calls))}.",
        fix=context.platform.advice(
            "Copy from pinned memory, asynchronously, and a step ahead.",
            pytorch="Use pin_memory=True, copy with non_blocking=True, and prefetch on a side "
            "stream.",
        ),
        evidence=context.longest_first(copies),
        size_ns=context.time_ns(np.append(calls, copies)),
        change=Change(host=context.events.time_of(calls), removed=copies, unblocked=calls),
        # Pinned, a copy is about twice as fast, and still has to fit in the step.
        at_most_ns=context.step_ns - context.time_ns(copies) / 2,
    )
