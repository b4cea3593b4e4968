"""Phases and steps of a memory snapshot, which has only the stacks of its allocations to go by."""

from itertools import pairwise

import numpy as np

from steplens.core.arrays import Ints, group_ids, runs
from steplens.readers.chrome import vocabulary as words
from steplens.readers.dumps.stacks import Stacks
from steplens.readers.translation import Case
from steplens.store.schema import Phase

_MIN_REPEATS = 3
_LABELS = {Phase.FORWARD: "forward", Phase.BACKWARD: "backward"}
_LABELS |= {Phase.OPTIMIZER: "optimizer", Phase.INPUT: "data_load"}


def inferred_spans(
    time: Ints, stack: Ints, size: Ints, stacks: Stacks, end: int
) -> list[tuple[int, int, Case]]:
    """From the allocations of one device. A phase lasts until another one allocates."""
    phase = np.array([each.phase for each in stacks.found], np.int64)[stack]
    edges, spans = np.append(time, end), []
    for run in runs(phase):
        if label := _LABELS.get(Phase(phase[run.start])):
            length = int(edges[run.stop] - edges[run.start])
            spans.append((int(edges[run.start]), length, Case("user_annotation", label)))
    starts = np.append(time[_step_starts(stack, size, phase)], end)
    step = Case(words.INFERRED_STEP, "iteration")
    return spans + [(int(a), int(b - a), step) for a, b in pairwise(starts)]


def _step_starts(stack: Ints, size: Ints, phase: Ints) -> Ints:
    """Where forward resumes after the optimizer; else where the rarest regular allocation is."""
    known = np.flatnonzero(phase != Phase.OTHER)
    resumes = known[1:][(phase[known[:-1]] == Phase.OPTIMIZER) & (np.diff(phase[known]) != 0)]
    resumes = resumes[phase[resumes] != Phase.BACKWARD]
    if len(resumes):
        return np.append(known[0], resumes)
    for kind, _ in (group_ids(stack), group_ids(stack, size)):
        counts = np.bincount(kind)
        first, last = np.full(len(counts), len(kind)), np.zeros(len(counts), np.int64)
        np.minimum.at(first, kind, np.arange(len(kind)))
        np.maximum.at(last, kind, np.arange(len(kind)))
        regular = np.flatnonzero((counts >= _MIN_REPEATS) & (2 * (last - first) > len(kind)))
        if len(regular):
            best = regular[np.lexsort((first[regular], counts[regular]))[0]]
            # Layers repeat too, but then the model's first and last parts run less often.
            forward = np.bincount(stack[phase == Phase.FORWARD])
            if (forward[forward > 0] >= counts[best] - 1).all():
                return np.flatnonzero(kind == best)
    return stack[:0]
