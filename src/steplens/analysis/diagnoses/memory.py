"""The allocator: time lost to it, and memory lost in it."""

import re

import numpy as np

from steplens.analysis.diagnoses.rule import Subject, Suspicion
from steplens.analysis.replay.change import Change
from steplens.core.arrays import MISSING, Ints, find, follow
from steplens.core.trees import nearest, outermost
from steplens.core.units import format_bytes
from steplens.store.schema import FRAMES, NAMED_SPANS, Allocations, Kind, among

_FREE = re.compile(r"^(cuda|hip|cuMem)Free(_v\d)?$")
_MALLOC = re.compile(r"^(cuda|hip)Malloc$|^cuMemAlloc(_v\d)?$")
_EMPTY_CACHE = re.compile(r"empty_?cache", re.IGNORECASE)
_FEWEST_RISES = 3
# Less than this a step would take a million steps to fill a GPU.
_SMALLEST_LEAK = 32_000
_MUCH_UNUSED = 0.25
_LARGE_REQUEST = 10_000_000
_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def allocator_retries(subject: Subject) -> Suspicion | None:
    excerpt, events, calls = subject.excerpt, subject.events, subject.timeline.host.calls
    frees, mallocs = excerpt.matching(_FREE, calls), excerpt.matching(_MALLOC, calls)
    # A library that sets itself up frees a null pointer, and growth in warm-up frees nothing.
    frees = frees[excerpt.holder(frees, subject.setting_up) < 0]
    emptying = excerpt.time_of(excerpt.named(_EMPTY_CACHE, *FRAMES, *NAMED_SPANS))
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
    return Suspicion(
        title="The allocator frees and reallocates GPU memory in mid-step",
        detail=f"{subject.told(frees, 'free')}; each makes the host wait for the GPU.",
        fix=f"{_EXPANDABLE}, lower the peak, and check that the caching allocator is on.",
        evidence=subject.longest(rows),
        size_ns=subject.time_ns(rows),
        change=Change(host=excerpt.time_of(rows), unwaited=frees),
    )


def _own(subject: Subject) -> Allocations:
    every, device = subject.excerpt.whole.allocations, subject.timeline.steps.device[0]
    is_own = every.device.where(lambda label: label == device) & (every.bytes != MISSING)
    return every.take(np.flatnonzero(is_own))


def _ops_of(subject: Subject, allocations: Ints) -> Ints:
    """The ops of the excerpt that made some allocations, in their order."""
    events = subject.excerpt.whole.events
    ops = nearest(events.parent, ~among(events.kind, Kind.ALLOCATION), allocations)
    rows = find(subject.excerpt.ids, ops)
    return rows[rows >= 0]


def leak(subject: Subject) -> Suspicion | None:
    own, steps = _own(subject), subject.excerpt.whole.steps
    if not len(own):
        return None
    ends = np.unique((steps.host_start_ns + steps.host_ns)[steps.complete])
    rises = np.diff(follow(np.cumsum(own.bytes), np.searchsorted(own.time_ns, ends) - 1, 0))
    # The first step's own rise, where optimizer state appears, is not among these.
    if len(rises) < _FEWEST_RISES - 1 or rises.min() < _SMALLEST_LEAK:
        return None
    order = np.argsort(own.address, kind="stable")
    is_last = np.append(np.diff(own.address[order]) != 0, True)
    kept = order[is_last & (own.bytes[order] > 0)]
    kept = (
        kept[(own.time_ns[kept] >= ends[0]) & (own.time_ns[kept] < ends[-2])]
        if len(ends) > 2
        else kept
    )
    ops = _ops_of(subject, own.event[kept[np.argsort(-own.bytes[kept], kind="stable")]])
    return Suspicion(
        title=f"Memory grows by {format_bytes(np.median(rises))} every step",
        detail=f"It rose in each of {len(rises)} steps. That costs no time until it runs out.",
        fix="Detach or drop the tensors that are kept, such as losses appended to a list.",
        evidence=ops,
        size_ns=float(np.median(rises)),
        is_warning=True,
    )


def fragmentation(subject: Subject) -> Suspicion | None:
    own = _own(subject)
    if subject.excerpt.on_cpu or len(own) < 2 or (own.reserved_bytes <= 0).any():
        return None
    request, reserved = own.bytes[1:], own.reserved_bytes[:-1]
    unused = reserved - own.allocated_bytes[:-1]
    # The allocator went back to the driver, although it held enough in all.
    is_refused = (own.reserved_bytes[1:] != reserved) & (request >= _LARGE_REQUEST)
    is_refused &= (unused >= request) & (unused >= _MUCH_UNUSED * reserved)
    is_refused &= own.time_ns[1:] >= subject.excerpt.whole.steps.end_ns[0]
    if not len(rows := np.flatnonzero(is_refused)):
        return None
    rows = rows[np.argsort(-unused[rows], kind="stable")]
    return Suspicion(
        title="The allocator's free memory is fragmented",
        detail=f"No free block fit {format_bytes(request[rows[0]])}, although "
        f"{format_bytes(unused[rows[0]])} of {format_bytes(reserved[rows[0]])} was unused.",
        fix=f"{_EXPANDABLE}, or keep shapes steady.",
        evidence=_ops_of(subject, own.event[rows + 1]),
        size_ns=float(unused[rows[0]]),
        is_warning=True,
    )
