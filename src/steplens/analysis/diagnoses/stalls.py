"""The host stops feeding the device: for input, the collector, a checkpoint or Python."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, idle_time_diagnosis
from steplens.analysis.distributed.causes import Cause
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.timeline import Timeline
from steplens.core.arrays import NONE, Ints, follow, group_ids, sums
from steplens.core.intervals import NEVER, Intervals
from steplens.core.units import MS, format_bytes, format_time
from steplens.store.schema import FRAMES, NAMED_SPANS, Kind
from steplens.taxonomy.tags import Tag

_LONE_SPIKE = 0.9
_LONG = 0.1
_MAX_STEPS = 0.75
_BEYOND_SCHEDULING = 50 * MS
_GC_HOLE = 100 * MS
_LARGE_DOWNLOAD = 32_000_000


@idle_time_diagnosis
def loader_stall(subject: RuleContext) -> Candidate | None:
    host, events = subject.timeline.host, subject.events
    loaders = subject.longest(host.loaders)
    is_long = events.duration_ns[loaders[:1]] > _LONG * subject.step_ns
    if is_long.any() and _is_epoch_start(subject, loaders):
        subject.notes.inform("epoch_start", "one long wait for input looks like an epoch's start")
        loaders = loaders[1:]
    if not len(loaders):
        return None
    fix = "Use more loader workers, prefetch further ahead, or make decoding cheaper."
    if events.has_tag(loaders[:1], Tag.SINGLE_PROCESS_LOADER).any():
        fix = "Give the DataLoader num_workers > 0 and persistent_workers=True."
    elif events.has_tag(loaders[:1], Tag.TF_DATA_LOADER).any():
        fix = "Map with num_parallel_calls, cache, and end the dataset with prefetch."
    time = subject.excerpt.time_of(loaders)
    idle = format_time(subject.per_step((subject.idle["input_wait"] & time).length))
    return Candidate(
        title="The step waits for the data loader",
        detail=f"Loading takes {format_time(subject.time_ns(loaders))} a step, and nothing else "
        f"runs for {idle} of that.",
        fix=fix,
        evidence=loaders,
        size_ns=subject.time_ns(loaders),
        change=Change(host=time),
    )


def _is_epoch_start(subject: RuleContext, loaders: Ints) -> bool:
    """One call has nearly all the time, and is the capture's first or follows a loader's end."""
    whole, longest = subject.excerpt.whole, subject.excerpt.ids[loaders[0]]
    events = whole.events
    every = events.of_kind(Kind.LOADER)
    steps = np.unique(events.step[every], return_counts=True)[1]
    if longest not in every or len(steps) < 3:
        return False
    is_alone = events.duration_ns[longest] > _LONE_SPIKE * events.duration_ns[every].sum()
    has_extra_call = (events.step[every] == events.step[longest]).sum() > np.median(steps)
    return bool(is_alone and (longest == every[0] or has_extra_call))


@idle_time_diagnosis
def gc_pause(subject: RuleContext) -> Candidate | None:
    fix = (
        "Call gc.freeze() after set-up, or gc.disable() and collect on the same step on every rank."
    )
    if len(rows := subject.timeline.host.collections):
        return Candidate(
            title="Python's garbage collector stops the host",
            detail=f"{subject.told(rows, 'collection')}.",
            fix=fix,
            evidence=subject.longest(rows),
            size_ns=subject.time_ns(rows),
            change=Change(host=subject.excerpt.time_of(rows)),
        )
    holes = _holes(subject.timeline)
    if not len(holes.starts) or not _moves_between_ranks(subject):
        return None
    subject.notes.inform(
        "no_gc_spans",
        subject.platform.advice(
            "to tell the collector from descheduling, open a range named GC from gc.callbacks",
            pytorch="to tell the collector from descheduling, record with --stacks "
            "(with_stack=True) and _ExperimentalConfig(record_python_gc_info=True)",
        ),
    )
    return Candidate(
        title="Long pauses move from rank to rank; garbage collection is a guess",
        detail=f"The host runs no op for up to {format_time((holes.ends - holes.starts).max())}, "
        "on one rank at a time. Descheduling looks the same.",
        fix=fix,
        evidence=subject.timeline.host.after(holes),
        size_ns=subject.per_step(holes.length),
        change=Change(host=holes),
    )


def _holes(timeline: Timeline) -> Intervals:
    pauses = timeline.pauses
    return pauses.take(pauses.ends - pauses.starts >= _GC_HOLE)


def _moves_between_ranks(subject: RuleContext) -> bool:
    struck = []
    for timeline in subject.scene.timelines:
        steps = timeline.steps
        hit = _holes(timeline).touches(steps.host_start_ns, steps.host_end_ns)
        struck.append(frozenset(steps.step[hit].tolist()))
    in_all = frozenset.intersection(*struck)
    return len({steps - in_all for steps in struck} - {frozenset()}) > 1


@idle_time_diagnosis
def host_pause(subject: RuleContext) -> Candidate | None:
    """Python that runs no op, and that no other diagnosis accounts for."""
    timeline, excerpt, why = subject.timeline, subject.excerpt, subject.explanation
    if (why and why.cause == Cause.HOST_PAUSE) or not timeline.host.is_traced:
        return None
    pauses = timeline.pauses - excerpt.time_of(timeline.host.collections) - _saving(subject)[0]
    pauses -= excerpt.time_of(subject.find(Tag.COMPILING, *NAMED_SPANS))
    if len((holes := _holes(timeline)).starts) and _moves_between_ranks(subject):
        pauses -= holes
    pauses = _no_accident(subject, pauses)
    idle = pauses & subject.idle["host_pause"]
    if subject.per_step(idle.length) <= _LONG * subject.step_ns:
        return None
    longest = (idle.ends - idle.starts).argmax()
    frames = subject.events.of_kind(*FRAMES)
    start, end = subject.events.spans(frames)
    # The innermost call that accounts for most of the longest pause.
    shared = np.minimum(end, idle.ends[longest]) - np.maximum(start, idle.starts[longest])
    frames = frames[2 * shared > idle.ends[longest] - idle.starts[longest]]
    on_thread = np.isin(subject.events.track[frames], subject.events.track[timeline.host.spans])
    around = timeline.host.spans_at(idle.starts[[longest]])
    around = around[follow(subject.events.kind, around, Kind.STEP) != Kind.STEP]
    holders = np.append(subject.longest(frames[on_thread])[::-1][:1], around)
    return Candidate(
        title="The host is busy outside any op, or waits, while nothing computes",
        detail=f"For {format_time(subject.per_step(idle.length))} a step it runs no op and waits "
        f"for no device. The longest pause is {format_time((idle.ends - idle.starts).max())}"
        f"{'' if len(holders) else ', just before this event'}.",
        fix="Move that work, such as preprocessing, to loader workers or a background thread.",
        evidence=np.append(holders, timeline.host.after(idle)),
        size_ns=subject.per_step(idle.length),
        change=Change(host=pauses),
        at_most_ns=subject.per_step(idle.length),
    )


def _no_accident(subject: RuleContext, pauses: Intervals) -> Intervals:
    """Code pauses at the same place in step after step. The scheduler strikes anywhere, briefly."""
    events, host = subject.events, subject.timeline.host
    following = host.spans_at(pauses.ends)
    is_marker = follow(events.kind, following, Kind.STEP) == Kind.STEP
    place, places = group_ids(np.where(is_marker, NONE, events.name.take(following).codes))
    step = np.searchsorted(np.unique(subject.timeline.steps.host_start_ns), pauses.starts, "right")
    steps_struck = np.bincount(place[group_ids(place, step)[1]], minlength=len(places))
    recurs = steps_struck[place] >= _MAX_STEPS * len(subject.excerpt.step_numbers)
    return pauses.take(recurs | (pauses.ends - pauses.starts >= _BEYOND_SCHEDULING))


@idle_time_diagnosis
def checkpoint_or_logging_stall(subject: RuleContext) -> Candidate | None:
    time, named, copies = _saving(subject)
    if not time.length:
        return None
    size = int(follow(subject.excerpt.tables.args.bytes, subject.events.args[copies], 0).sum())
    copied = f", after copying {format_bytes(size)} to the host" if size else ""
    return Candidate(
        title="Training stops to save or log",
        detail=f"It stands still for up to {format_time((time.ends - time.starts).max())}{copied}.",
        fix=subject.platform.advice(
            "Save less often, or in the background.",
            pytorch="Save less often, or in the background with "
            "torch.distributed.checkpoint.async_save.",
            jax="Save less often, or in the background with Orbax's AsyncCheckpointer.",
        ),
        evidence=subject.longest(np.append(named, copies)),
        size_ns=subject.per_step(time.length),
        change=subject.without(named[:0], time),
    )


def _saving(subject: RuleContext) -> tuple[Intervals, Ints, Ints]:
    """When the host saves or logs, with the spans and the copies that show it."""
    excerpt = subject.excerpt
    named = np.append(
        subject.find(Tag.SAVING_FRAME, *FRAMES), subject.find(Tag.SAVING_RANGE, Kind.ANNOTATION)
    )
    # Activation checkpointing goes by the same name, but computes.
    launches = np.sort(
        subject.timeline.streams.issued[subject.timeline.streams.is_kind(Kind.KERNEL)]
    )
    busy = subject.timeline.computing_time if excerpt.on_cpu else NEVER
    start, end = subject.events.spans(named)
    launched = np.searchsorted(launches, end) - np.searchsorted(launches, start)
    named = named[
        (launched * MS < end - start) & (2 * busy.length_within(start, end) < end - start)
    ]
    copies, after_copies = _downloads_then_silence(subject, launches)
    return excerpt.time_of(named) | after_copies, named, copies


def _downloads_then_silence(subject: RuleContext, launches: Ints) -> tuple[Ints, Intervals]:
    """Much is copied to the host between two kernels, in some steps but not in all."""
    excerpt, events, streams = subject.excerpt, subject.events, subject.timeline.streams
    copies = excerpt.in_steps(subject.find(Tag.DEVICE_TO_HOST, Kind.COPY))
    copies = copies[streams.issued[streams.number[copies]] >= excerpt.start]
    issued = streams.issued[streams.number[copies]]
    burst = np.searchsorted(launches, issued)
    sizes = follow(excerpt.tables.args.bytes, events.args[copies], 0).clip(0)
    is_large = sums(burst, sizes, len(launches) + 1)[burst] >= _LARGE_DOWNLOAD
    whole = excerpt.whole
    if is_large.any():
        every = whole.events.of_kind(Kind.COPY)
        every = every[whole.events.has_tag(every, Tag.DEVICE_TO_HOST)]
        moved = follow(whole.args.bytes, whole.events.args[every], 0).clip(0)
        per_step = np.bincount(whole.events.step[every] + 1, moved)
        is_large &= 2 * (per_step >= _LARGE_DOWNLOAD).sum() <= len(np.unique(whole.steps.step))
    until = np.append(launches, excerpt.host_end)[burst[is_large]]
    return copies[is_large], Intervals.covering(
        issued[is_large], until
    ) - subject.timeline.host.loading
