"""Finds the calls on different ranks that are one collective, and aligns the ranks' clocks by them.

A matching is an `instance` column: calls with the same number are one collective, and a call with
no counterpart has NONE.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steplens.analysis.distributed.calls import CollectiveCalls, TracedGroup
from steplens.core.arrays import (
    MISSING,
    NONE,
    Flags,
    Ints,
    equal_runs,
    group_argmax,
    group_ids,
    group_medians,
    group_ordinals,
    split_by,
    take_or,
)
from steplens.core.units import US
from steplens.store.columns import Text
from steplens.taxonomy.process_groups import POINT_TO_POINT, SYNCHRONIZING

_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "broadcast")
_MAX_END_SPREAD_NS = 500 * US
_MAX_CLOCK_ERROR_NS = 100 * US
_MIN_OVERLAPPING_SHARE = 0.9
_MIN_CALLS_FOR_SPREAD = 3


def match_by_order(
    calls: CollectiveCalls, rank: Ints, capture: Ints, group: Ints, operation: Text
) -> Ints:
    """Matches calls by their order, since all ranks issue a group's collectives in the same one.

    Where the trace has no sequence numbers, only ranks whose whole step agrees are matched: after
    one lost kernel, counting would match every later call wrongly.
    """
    is_send = operation.is_in("send")
    sender = np.where(calls.peer >= 0, np.where(is_send, rank, calls.peer), NONE)
    receiver = np.where(calls.peer >= 0, np.where(is_send, calls.peer, rank), NONE)
    two_way = operation.is_in("send_recv")
    sender[two_way], receiver[two_way] = np.sort([sender[two_way], receiver[two_way]], axis=0)
    is_p2p = operation.is_in(*POINT_TO_POINT)
    numbered = (calls.sequence != MISSING) & ~is_p2p
    position = np.where(numbered, calls.sequence, calls.step)
    size = np.where(operation.is_in(*_SAME_SIZE_ON_ALL_RANKS), calls.in_bytes, 0)
    signature, _ = group_ids(np.where(is_p2p, NONE, operation.codes), size)
    # Gloo's threads race each other to start, so only calls of one signature keep their order.
    kind = np.where(calls.on_host | is_p2p, signature, NONE)
    queue, _ = group_ids(group, capture * ~numbered, numbered, position, kind, sender, receiver)
    rank_queue, firsts = group_ids(queue, calls.part)
    ordinal = group_ordinals(rank_queue)
    checksum = np.zeros(len(firsts), np.uint64)
    np.add.at(checksum, rank_queue, _hash(ordinal * (signature.max(initial=0) + 1) + signature))
    instance, _ = group_ids(queue, checksum[rank_queue], ordinal)
    # With no peer named, a send can be matched only if there is just one other rank.
    is_ambiguous = is_p2p & (np.bincount(instance)[instance] > 2)
    return drop_unmatched(np.where(is_ambiguous, NONE, instance))


def _hash(values: Ints) -> Ints:
    """Mixes the bits, so that sums of the results differ unless their terms are the same."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9))


def drop_unmatched(instance: Ints) -> Ints:
    """Renumbers the instances from 0, with NONE for those that have a single call."""
    _, ids, counts = np.unique(instance, return_inverse=True, return_counts=True)
    kept = np.flatnonzero((instance >= 0) & (counts[ids] > 1))
    found = np.full(len(instance), NONE)
    found[kept] = np.unique(ids[kept], return_inverse=True)[1]
    return found


def match_by_end(instance: Ints, part: Ints, kind: Ints, end: Ints, wanted: Flags) -> Ints:
    """Adds matches among the wanted calls that have none: those of one kind that end together."""
    rows = np.flatnonzero(wanted & (instance < 0))
    rows = rows[np.lexsort((end[rows], kind[rows]))]
    apart = (np.diff(end[rows]) > _MAX_END_SPREAD_NS) | (np.diff(kind[rows]) != 0)
    cluster = np.cumsum(np.append(False, apart))[: len(rows)]
    is_ambiguous = np.isin(cluster, cluster[group_ordinals(group_ids(cluster, part[rows])[0]) > 0])
    found = instance.copy()
    found[rows] = np.where(is_ambiguous, NONE, cluster + len(instance))
    return drop_unmatched(found)


def drop_impossible(instance: Ints, start: Ints, end: Ints, operation: Text) -> Ints:
    """Undoes the matches of synchronizing calls in which one rank left before another entered."""
    rows = np.flatnonzero((instance >= 0) & operation.is_in(*SYNCHRONIZING))
    apart = _is_disjoint(instance[rows], start[rows], end[rows], len(instance))
    return drop_unmatched(np.where(take_or(apart, instance, False), NONE, instance))


def _is_disjoint(instance: Ints, start: Ints, end: Ints, size: int) -> Flags:
    last_start = take_or(start, group_argmax(instance, start, size), 0)
    first_end = take_or(end, group_argmax(instance, -end, size), 0)
    return np.asarray(last_start > first_end + _MAX_CLOCK_ERROR_NS)


def infer_groups(
    calls: CollectiveCalls, rank: Ints, instance: Ints, wanted: Flags, groups: Sequence[TracedGroup]
) -> Ints:
    """The likeliest of `groups` for each wanted call, or NONE. Gloo does not record the group.

    For each position in the step, this takes the largest group whose ranks are all inside the call
    at once. Of equally large groups it takes the one whose calls end closest together.
    """
    found = np.full(len(rank), NONE)
    best = np.full(len(rank), -np.inf)
    position = group_ordinals(group_ids(calls.part, calls.step)[0])
    positions = int(position.max()) + 1
    usable = np.flatnonzero(wanted & (instance >= 0))
    of_rank = {int(rank[own[0]]): own for own in split_by(usable, rank[usable])}
    for number, group in enumerate(groups):
        if len(present := sorted({each for each in group.ranks if each in of_rank})) < 2:
            continue
        rows = np.concatenate([of_rank[each] for each in present])
        collective, firsts = group_ids(instance[rows])
        end = calls.end[rows]
        size = len(firsts)
        last_end = end[group_argmax(collective, end, size)]
        spread = last_end - end[group_argmax(collective, -end, size)]
        at = position[rows[firsts]]
        is_overlapping = ~_is_disjoint(collective, calls.start[rows], end, size)
        overlaps = np.bincount(at, is_overlapping, positions)
        fits = overlaps >= _MIN_OVERLAPPING_SHARE * np.bincount(at, minlength=positions)
        score = fits * group.size + 1 / (2 + group_medians(at, spread, positions))
        better = rows[score[position[rows]] > best[rows]]
        found[better] = number
        best[better] = score[position[better]]
    return found


@dataclass(frozen=True)
class ClockOffsets:
    """Columns with a value per capture."""

    offset: Ints  # How many nanoseconds its clock is ahead of its root's.
    error: Ints  # How far off that may be.
    root: Ints  # The first capture that collectives connect it to, directly or through others.


def align_clocks(
    calls: CollectiveCalls, synchronizes: Flags, captures: int, instance: Ints
) -> ClockOffsets:
    """Estimates clock offsets from the fact that ranks leave a collective at about the same time.

    Alignment spreads outwards from each root, and errors add up along the way.
    """
    paired = np.flatnonzero(instance >= 0)
    example = np.zeros(int(instance.max(initial=0)) + 1, calls.part.dtype)
    example[instance[paired]] = calls.part[paired]
    root = connected_components(calls.part[paired], example[instance[paired]], captures)
    clocks = ClockOffsets(np.zeros(captures, np.int64), np.zeros(captures, np.int64), root)
    is_aligned = root == np.arange(captures)
    # A send and its receive end less closely together, so they are the last resort.
    tiers = [paired[usable[paired]] for usable in (synchronizes, ~synchronizes)]
    while not is_aligned.all():
        reached = (_align_neighbours(calls, instance, rows, is_aligned, clocks) for rows in tiers)
        is_aligned[next(filter(None, reached))] = True
    return clocks


def _align_neighbours(
    calls: CollectiveCalls, instance: Ints, rows: Ints, is_aligned: Flags, clocks: ClockOffsets
) -> list[int]:
    """Sets the clocks of the captures that share a call with an aligned one, and lists them."""
    size = int(instance.max()) + 1
    known = rows[is_aligned[calls.part[rows]]]
    shift = clocks.offset[calls.part[known]]
    median_end = group_medians(instance[known], calls.end[known] - shift, size)
    example = group_argmax(instance[known], calls.start[known] - shift, size)
    rows = rows[~is_aligned[calls.part[rows]] & (example[instance[rows]] >= 0)]
    reached = []
    for capture in equal_runs(calls.part[rows]):
        own = rows[capture]
        other = known[example[instance[own]]]
        ahead = np.sort(calls.end[own] - median_end[instance[own]])
        part = int(calls.part[own[0]])
        clocks.offset[part] = offset = int(np.median(ahead))
        if len(own) >= _MIN_CALLS_FOR_SPREAD:
            # The order statistics that hold the median 19 times in 20, or else the extremes.
            outer = max(int(len(own) / 2 - 0.98 * len(own) ** 0.5), 0)
            error = max(offset - ahead[outer], ahead[-1 - outer] - offset)
        else:
            # All that is certain is that the two were inside the call at the same time.
            error = np.maximum(*(calls.end[r] - calls.start[r] for r in (own, other))).min()
        clocks.error[part] = error + clocks.error[calls.part[other]].min()
        reached.append(part)
    return reached


def connected_components(first: Ints, second: Ints, size: int) -> Ints:
    """For each of `size` nodes, the lowest node that the edges (first, second) connect it to."""
    lowest = np.arange(size)
    while (apart := lowest[first] != lowest[second]).any():
        first = first[apart]
        second = second[apart]
        ends = lowest[first], lowest[second]
        np.minimum.at(lowest, np.maximum(*ends), np.minimum(*ends))
        while (lowest != (lower := lowest[lowest])).any():
            lowest = lower
    return lowest
