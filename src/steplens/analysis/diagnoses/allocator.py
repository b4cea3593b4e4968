"""Time lost to the allocator."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis
from steplens.analysis.replay.change import Change
from steplens.core.trees import outermost
from steplens.store.schema import FRAMES, NAMED_SPANS, Kind, among
from steplens.taxonomy.tags import Tag

_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@diagnosis
def allocator_retries(subject: RuleContext) -> Candidate | None:
    excerpt, events, calls = subject.excerpt, subject.events, subject.timeline.host.calls
    frees, mallocs = (
        events.with_tag(calls, Tag.ALLOCATOR_FREE),
        events.with_tag(calls, Tag.ALLOCATOR_MALLOC),
    )
    # A library that sets itself up frees a null pointer, and growth in warm-up frees nothing.
    frees = frees[excerpt.holder(frees, subject.setting_up) < 0]
    emptying = excerpt.time_of(subject.find(Tag.EMPTY_CACHE, *FRAMES, *NAMED_SPANS))
    frees = frees[~emptying.holds(events.start_ns[frees])]
    is_op = among(events.kind, Kind.OP)
    freeing, allocating = (outermost(events.parent, is_op, rows) for rows in (frees, mallocs))
    # Outside any op, only an allocation straight after the frees shows that they were for it.
    issued = np.sort(subject.timeline.streams.issued)
    freeing, allocating = (
        np.where(op >= 0, op, -1 - np.searchsorted(issued, events.start_ns[rows]))
        for op, rows in ((freeing, frees), (allocating, mallocs))
    )
    if not len(both := np.intersect1d(freeing, allocating)):
        return None
    frees, mallocs = frees[np.isin(freeing, both)], mallocs[np.isin(allocating, both)]
    rows = np.append(frees, mallocs)
    fix = f"{_EXPANDABLE}, lower the peak, and check that the caching allocator is on."
    if events.has_tag(frees[:1], Tag.SEGMENT_UNMAP).any():
        fix = "Expandable segments are on already, so lower the peak."
    fix = subject.platform.advice(
        "Reuse buffers or allocate from a pool, and lower the peak.", pytorch=fix
    )
    return Candidate(
        title="The allocator frees and reallocates GPU memory in mid-step",
        detail=f"{subject.told(frees, 'free')}; each makes the host wait for the GPU.",
        fix=fix,
        evidence=subject.longest(rows),
        size_ns=subject.time_ns(rows),
        change=Change(host=excerpt.time_of(rows), unwaited=frees),
    )
