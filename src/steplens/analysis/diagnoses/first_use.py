"""Costs that are paid once: compiling, autotuning and loading."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis
from steplens.analysis.replay.change import Change
from steplens.core.arrays import Ints, group_ids
from steplens.core.trees import outermost
from steplens.core.units import MS
from steplens.store.schema import NAMED_SPANS, Kind, among
from steplens.taxonomy.tags import SYNCS, Tag

_MANY_VARIANTS = 5
_SLOW_FIRST_USE = 5 * MS


@diagnosis
def recompilation(subject: RuleContext) -> Candidate | None:
    excerpt, events = subject.excerpt, subject.events
    spans = excerpt.topmost(excerpt.in_steps(subject.find(Tag.COMPILING, *NAMED_SPANS)))
    if not len(spans):
        return None
    again = events.step[subject.find(Tag.RECOMPILED, *NAMED_SPANS)]
    is_warm = (events.step[spans] != excerpt.whole.steps.step[0]) | np.isin(
        events.step[spans], again
    )
    if not is_warm.all():
        subject.notes.warn(
            "first_compile", "the first step compiles; leave it out with --steps, or warm up longer"
        )
    if not len(spans := spans[is_warm]):
        return None
    what, noun = "compiles", "compilation"
    fix = "See why with TORCH_LOGS=recompiles; bucket shapes or mark them dynamic."
    if events.has_tag(subject.main_event(spans), Tag.GRAPH_RECORDING).any():
        what, noun = "records CUDA graphs", "recording"
        fix = "Each new shape needs a graph of its own, so pad to a few."
    return Candidate(
        title=f"torch.compile {what} again after warm-up",
        detail=f"{subject.told(spans, noun)}.",
        fix=fix,
        evidence=subject.longest(spans),
        size_ns=subject.time_ns(spans),
        change=Change(host=excerpt.time_of(spans)),
    )


@diagnosis
def autotuning_lazy_loading(subject: RuleContext) -> Candidate | None:
    tuning = _autotuned(subject)
    loading = np.append(
        subject.find(Tag.LAZY_LOADING, Kind.PROFILER, Kind.SPAN, Kind.RUNTIME),
        _slow_only_once(subject),
    )
    if not len(rows := np.append(tuning, loading)):
        return None
    time = subject.excerpt.time_of(rows)
    told = [subject.told(tuning, "autotuned convolution")] * bool(len(tuning))
    told += [subject.told(loading, "set-up call")] * bool(len(loading))
    change = subject.without(tuning)
    return Candidate(
        title="First-use costs are in the capture: autotuning or lazy loading",
        detail=f"{', and '.join(told)}, led by {subject.main_name(rows)}.",
        fix=subject.platform.advice(
            "Warm up before profiling. If it recurs, keep the shapes fixed.",
            pytorch="Warm up before profiling. If it recurs, fix the shapes or turn "
            "cudnn.benchmark off.",
        ),
        evidence=subject.longest(rows),
        size_ns=subject.time_ns(rows),
        change=Change(host=time, removed=change.removed, unwaited=change.unwaited),
    )


def _autotuned(subject: RuleContext) -> Ints:
    """Convolutions that run many different convolution kernels, and wait to time them."""
    excerpt, events = subject.excerpt, subject.events
    ops = subject.find(Tag.CONVOLUTION, Kind.OP)
    kernels = subject.kernels[subject.families.where(("convolution", "matmul").__contains__)]
    op = outermost(events.parent, excerpt.flags(ops), kernels)
    _, firsts = group_ids(op, events.name.codes[kernels])
    variants = np.bincount(op[firsts] + 1, minlength=len(events) + 1)[1:]
    is_backward = events.has_tag(ops, Tag.CONVOLUTION_BACKWARD)
    return ops[variants[ops] >= _MANY_VARIANTS * (1 + is_backward)]


def _slow_only_once(subject: RuleContext) -> Ints:
    """Runtime calls that take milliseconds in the capture's first step, and in no later one."""
    excerpt, events = subject.excerpt, subject.events
    calls: Ints = subject.timeline.host.calls
    calls = calls[events.duration_ns[calls] >= _SLOW_FIRST_USE]
    start, end = events.spans(calls)
    busy = next(iter(subject.timeline.activities.values())).busy
    calls = calls[2 * busy.length_within(start, end) < end - start]
    calls = calls[~events.has_tag(calls, *SYNCS, Tag.COPY)]
    # Elsewhere, a slow free or allocation is the allocator's doing.
    is_memory = events.has_tag(calls, Tag.MEMORY_CALL)
    calls = calls[~is_memory | (excerpt.holder(calls, subject.setting_up) >= 0)]
    calls = calls.compress(events.step[calls] == excerpt.whole.steps.step[0])
    if not len(calls):
        return np.empty(0, np.int64)
    whole = excerpt.whole.events
    again = among(whole.kind, Kind.LAUNCH, Kind.RUNTIME) & (whole.duration_ns >= _SLOW_FIRST_USE)
    later = whole.name.take(np.flatnonzero(again & (whole.step > excerpt.whole.steps.step[0])))
    return calls.compress(~events.name.take(calls).where(set(later.tolist()).__contains__))
