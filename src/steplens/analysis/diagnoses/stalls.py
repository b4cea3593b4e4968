"""Diagnoses of a host that stops feeding the device.

It may load, collect, save or run Python, or wait for the device, which then has nothing queued.
"""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis, idle_time_diagnosis
from steplens.analysis.distributed.stragglers import StragglerCause
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.streams import MIN_LARGE_COPY_BYTES
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.replay.waits import WaitKind
from steplens.core.arrays import NONE, Ints, group_ids, group_sums, take_or
from steplens.core.intervals import NO_INTERVALS, Intervals
from steplens.core.trees import outermost_ancestor
from steplens.core.units import MS, format_bytes, format_time
from steplens.store.schema import FRAMES, NAMED_SPANS, Kind
from steplens.taxonomy.tags import Tag

_MIN_EPOCH_START_SHARE = 0.9
_MIN_STALL_SHARE = 0.1
_MIN_RECURRING_SHARE = 0.75
_MAX_DESCHEDULED_NS = 50 * MS
_MIN_GC_PAUSE_NS = 100 * MS
_MIN_CHECKPOINT_BYTES = 32_000_000
_GC_FIX = (
    "Call gc.freeze() after set-up, or gc.disable() and collect on the same step on every rank."
)


@idle_time_diagnosis
def loader_stall(context: RuleContext) -> Candidate | None:
    events = context.events
    loaders = context.longest_first(context.timeline.host.loaders)
    is_long = events.duration_ns[loaders[:1]] > _MIN_STALL_SHARE * context.step_ns
    if is_long.any() and _is_epoch_start(context, loaders):
        context.notes.info("epoch_start", "one long wait for input looks like an epoch's start")
        loaders = loaders[1:]
    if not len(loaders):
        return None
    fix = "Use more loader workers, prefetch further ahead, or make decoding cheaper."
    if events.has_tag(loaders[:1], Tag.SINGLE_PROCESS_LOADER).any():
        fix = "Give the DataLoader num_workers > 0 and persistent_workers=True."
    elif events.has_tag(loaders[:1], Tag.TF_DATA_LOADER).any():
        fix = "Map with num_parallel_calls, cache, and end the dataset with prefetch."
    time = context.events.time_of(loaders)
    idle = format_time(context.per_step((context.idle_time["input_wait"] & time).length))
    return context.candidate(
        loaders,
        title="The step waits for the data loader",
        detail=f"Loading takes {format_time(context.time_ns(loaders))} a step, and nothing else "
        f"runs for {idle} of that.",
        fix=fix,
        change=Change(host=time),
    )


def _is_epoch_start(context: RuleContext, loaders: Ints) -> bool:
    """Whether one call has nearly all the time, and is the first or follows a loader's end."""
    longest = context.window.ids[loaders[0]]
    events = context.window.capture.events
    calls = events.of_kind(Kind.LOADER)
    per_step = np.unique(events.step[calls], return_counts=True)[1]
    if longest not in calls or len(per_step) < 3:
        return False
    total_ns = events.duration_ns[calls].sum()
    is_alone = events.duration_ns[longest] > _MIN_EPOCH_START_SHARE * total_ns
    has_extra_call = (events.step[calls] == events.step[longest]).sum() > np.median(per_step)
    return bool(is_alone and (longest == calls[0] or has_extra_call))


@idle_time_diagnosis
def gc_pause(context: RuleContext) -> Candidate | None:
    if len(rows := context.timeline.host.garbage_collections):
        return context.candidate(
            rows,
            title="Python's garbage collector stops the host",
            detail=f"{context.describe_time(rows, 'collection')}.",
            fix=_GC_FIX,
            change=Change(host=context.events.time_of(rows)),
        )
    pauses = _long_pauses(context.timeline)
    if not len(pauses.starts) or not _moves_between_ranks(context):
        return None
    context.notes.info(
        "no_gc_spans",
        context.platform.advice(
            "to tell the collector from descheduling, open a range named GC from gc.callbacks",
            pytorch="to tell the collector from descheduling, record with --stacks "
            "(with_stack=True) and _ExperimentalConfig(record_python_gc_info=True)",
        ),
    )
    return Candidate(
        title="Long pauses move from rank to rank; garbage collection is a guess",
        detail=f"The host runs no op for up to {format_time((pauses.ends - pauses.starts).max())}, "
        "on one rank at a time. Descheduling looks the same.",
        fix=_GC_FIX,
        evidence=context.timeline.host.spans_after(pauses),
        size_ns=context.per_step(pauses.length),
        change=Change(host=pauses),
    )


def _long_pauses(timeline: RankTimeline) -> Intervals:
    pauses = timeline.pauses
    return pauses.take(pauses.ends - pauses.starts >= _MIN_GC_PAUSE_NS)


def _moves_between_ranks(context: RuleContext) -> bool:
    """Whether ranks have long pauses in different steps, as the garbage collector causes."""
    paused_steps = []
    for timeline in context.model.timelines:
        steps = timeline.steps
        has_pause = _long_pauses(timeline).overlaps(steps.host_start_ns, steps.host_end_ns)
        paused_steps.append(frozenset(steps.step[has_pause].tolist()))
    in_all = frozenset.intersection(*paused_steps)
    return len({steps - in_all for steps in paused_steps} - {frozenset()}) > 1


@idle_time_diagnosis
def host_pause(context: RuleContext) -> Candidate | None:
    """Finds time in which the host runs no op, and that no other diagnosis accounts for."""
    timeline = context.timeline
    events = context.events
    is_explained = context.explanation and context.explanation.cause == StragglerCause.HOST_PAUSE
    if is_explained or not timeline.host.is_traced:
        return None
    pauses = timeline.pauses - events.time_of(timeline.host.garbage_collections)
    pauses -= _saving_time(context)[0]
    pauses -= events.time_of(context.find(Tag.COMPILING, *NAMED_SPANS))
    if len((long_pauses := _long_pauses(timeline)).starts) and _moves_between_ranks(context):
        pauses -= long_pauses
    pauses = _drop_scheduler_noise(context, pauses)
    idle = pauses & context.idle_time["host_pause"]
    if (idle_ns := context.per_step(idle.length)) <= _MIN_STALL_SHARE * context.step_ns:
        return None
    longest = (idle.ends - idle.starts).argmax()
    frames = events.of_kind(*FRAMES)
    start, end = events.spans(frames)
    # The innermost call that accounts for most of the longest pause.
    overlap = np.minimum(end, idle.ends[longest]) - np.maximum(start, idle.starts[longest])
    frames = frames[2 * overlap > idle.ends[longest] - idle.starts[longest]]
    on_thread = np.isin(events.track[frames], events.track[timeline.host.spans])
    around = timeline.host.spans_at(idle.starts[[longest]])
    around = around[take_or(events.kind, around, Kind.STEP) != Kind.STEP]
    enclosing = np.append(context.longest_first(frames[on_thread])[::-1][:1], around)
    return Candidate(
        title="The host is busy outside any op, or waits, while nothing computes",
        detail=f"For {format_time(idle_ns)} a step it runs no op and waits "
        f"for no device. The longest pause is {format_time((idle.ends - idle.starts).max())}"
        f"{'' if len(enclosing) else ', just before this event'}.",
        fix="Move that work, such as preprocessing, to loader workers or a background thread.",
        evidence=np.append(enclosing, timeline.host.spans_after(idle)),
        size_ns=idle_ns,
        change=Change(host=pauses),
        at_most_ns=idle_ns,
    )


def _drop_scheduler_noise(context: RuleContext, pauses: Intervals) -> Intervals:
    """Keeps the pauses that are long or recur at one place, unlike those of the OS's scheduler."""
    following = context.timeline.host.spans_at(pauses.ends)
    is_marker = take_or(context.events.kind, following, Kind.STEP) == Kind.STEP
    place, places = group_ids(np.where(is_marker, NONE, context.events.name.take(following).codes))
    step = np.searchsorted(np.unique(context.timeline.steps.host_start_ns), pauses.starts, "right")
    steps_with_pause = np.bincount(place[group_ids(place, step)[1]], minlength=len(places))
    recurs = steps_with_pause[place] >= _MIN_RECURRING_SHARE * len(context.window.step_numbers)
    return pauses.take(recurs | (pauses.ends - pauses.starts >= _MAX_DESCHEDULED_NS))


@idle_time_diagnosis
def checkpoint_or_logging_stall(context: RuleContext) -> Candidate | None:
    time, spans, copies = _saving_time(context)
    if not time.length:
        return None
    size = int(take_or(context.window.tables.args.bytes, context.events.args[copies], 0).sum())
    copied = f", after copying {format_bytes(size)} to the host" if size else ""
    return Candidate(
        title="Training stops to save or log",
        detail=f"It stands still for up to {format_time((time.ends - time.starts).max())}{copied}.",
        fix=context.platform.advice(
            "Save less often, or in the background.",
            pytorch="Save less often, or in the background with "
            "torch.distributed.checkpoint.async_save.",
            jax="Save less often, or in the background with Orbax's AsyncCheckpointer.",
        ),
        evidence=context.longest_first(np.append(spans, copies)),
        size_ns=context.per_step(time.length),
        change=context.remove_spans(spans[:0], time),
    )


def _saving_time(context: RuleContext) -> tuple[Intervals, Ints, Ints]:
    """When the host saves or logs, with the spans and the copies that show it."""
    frames = context.find(Tag.SAVING_FRAME, *FRAMES)
    spans = np.append(frames, context.find(Tag.SAVING_RANGE, Kind.ANNOTATION))
    streams = context.timeline.streams
    launches = np.sort(streams.issued[streams.is_kind(Kind.KERNEL)])
    # Activation checkpointing goes by the same name, but computes.
    busy = context.timeline.computing_time if context.window.on_cpu else NO_INTERVALS
    start, end = context.events.spans(spans)
    launched = np.searchsorted(launches, end) - np.searchsorted(launches, start)
    spans = spans[np.maximum(launched * MS, 2 * busy.length_within(start, end)) < end - start]
    copies, after_copies = _checkpoint_copies(context, launches)
    return context.events.time_of(spans) | after_copies, spans, copies


def _checkpoint_copies(context: RuleContext, launches: Ints) -> tuple[Ints, Intervals]:
    """Finds large downloads between two kernels that only some steps have.

    Returns the copies, and the time from each until the next kernel is launched.
    """
    window = context.window
    streams = context.timeline.streams
    copies = window.in_steps(context.find(Tag.DEVICE_TO_HOST, Kind.COPY))
    copies = copies[streams.issued[streams.number[copies]] >= window.start]
    issued = streams.issued[streams.number[copies]]
    burst = np.searchsorted(launches, issued)
    sizes = take_or(window.tables.args.bytes, context.events.args[copies], 0).clip(0)
    is_large = group_sums(burst, sizes, len(launches) + 1)[burst] >= _MIN_CHECKPOINT_BYTES
    capture = window.capture
    if is_large.any():
        downloads = capture.events.with_tag(capture.events.of_kind(Kind.COPY), Tag.DEVICE_TO_HOST)
        moved = take_or(capture.args.bytes, capture.events.args[downloads], 0).clip(0)
        per_step = np.bincount(capture.events.step[downloads] + 1, moved)
        large_steps = (per_step >= _MIN_CHECKPOINT_BYTES).sum()
        is_large &= 2 * large_steps <= len(np.unique(capture.steps.step))
    until = np.append(launches, window.host_end)[burst[is_large]]
    time = Intervals.union_of(issued[is_large], until)
    return copies[is_large], time - context.timeline.host.loading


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
    is_aten = context.events.mask(events.with_tag(events.of_kind(Kind.OP), Tag.ATEN_OP))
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
