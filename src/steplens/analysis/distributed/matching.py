"""Finds the calls on different ranks that are one collective, and aligns the ranks' clocks by them.

Each capture is first reduced to its steps and collective calls, which is all that comparing ranks
needs. A matching is an `instance` column: calls with the same number are one collective, and a call
with no counterpart has NONE.
"""

import json
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache

import numpy as np

from steplens.analysis.breakdown import compute_time
from steplens.analysis.selection import filter_counted, in_steps
from steplens.core import arrays
from steplens.core.arrays import (
    MISSING,
    NONE,
    Flags,
    Ints,
    group_argmax,
    group_ids,
    sorted_unique,
    take_or,
)
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.units import US
from steplens.core.versions import Self
from steplens.store.capture import Tables
from steplens.store.columns import Text
from steplens.store.schema import HOST, Kind, Steps
from steplens.taxonomy.communication import POINT_TO_POINT, SYNCHRONIZING

_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "broadcast")
_MAX_END_SPREAD_NS = 500 * US
_MAX_CLOCK_ERROR_NS = 100 * US
_MIN_OVERLAPPING_SHARE = 0.9
_MIN_CALLS_FOR_SPREAD = 3


@dataclass(frozen=True)
class TracedGroup:
    """A process group, as far as the trace describes it."""

    name: str = ""
    ranks: Sequence[int] = ()  # Empty if unknown. A range where possible, to save memory.
    size: int = 0  # 0 if unknown.


UNNAMED = TracedGroup()


@dataclass(frozen=True)
class CollectiveCalls:
    """A row per collective and rank, in the order that each rank issued them. Times are in ns."""

    part: Ints  # The capture's position in the dataset.
    group: Ints  # The position of the stated group in the list of groups.
    operation: Ints  # The position in the list of operations, or NONE.
    event: Ints
    step: Ints
    phase: Ints
    start: Ints
    end: Ints
    exposed: Ints  # How long it ran with no compute beside it.
    exposed_alone: Ints  # The part of that under no earlier collective, so that sums are right.
    on_host: Flags
    is_timed: Flags  # False in a flight record, which has when a call was made, not when it ran.
    in_bytes: Ints
    out_bytes: Ints
    peer: Ints
    sequence: Ints

    @classmethod
    def concat(cls, parts: list[Self]) -> Self:
        """Empties `parts` and frees each column once it is copied, to keep peak memory low."""
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(cls)}
        parts.clear()
        return cls(*(np.concatenate(columns.pop(f.name)) for f in fields(cls)))


@dataclass(frozen=True)
class CaptureSummary:
    """Summary of one capture, without its collective calls."""

    steps: Steps  # Only those of the devices whose work was recorded, if there are any.
    is_measured: bool  # Whether the work of any device was recorded.
    operations: Sequence[str]
    groups: list[TracedGroup]  # The groups that its calls name.
    declared: dict[TracedGroup, str]  # The groups that the rank belongs to, and their descriptions.
    steps_kept: int | None  # With too many calls, how many of the last steps keep theirs.


def summarize_capture(
    tables: Tables, chosen: NumberSet | None, max_calls: int
) -> tuple[CaptureSummary, CollectiveCalls]:
    """Extracts the steps and about `max_calls` calls at most, numbered within this capture."""
    events = tables.events
    table = tables.collectives
    measured = tables.devices.filter(tables.devices.measured).device.tolist()
    steps = tables.steps.filter(tables.steps.device.is_in(*measured) | (not measured))
    steps_kept = None
    if not max_calls:
        table = table.take(np.arange(0))
    elif len(table) > max_calls and len(kept := _last_steps(tables, steps, chosen, max_calls)):
        table = table.filter(np.isin(events.step[table.event], kept))
        steps_kept = len(kept)
    # Work with no launch was issued before the capture began.
    issued = take_or(events.start_ns, events.launch[table.event], MISSING)
    table = table.take(np.lexsort((events.start_ns[table.event], issued)))
    start, end = events.spans(table.event)
    exposed, exposed_alone = _exposed_times(tables, table.event)
    group, firsts = group_ids(table.group_name.codes, table.group_ranks.codes, table.group_size)
    calls = CollectiveCalls(
        part=np.zeros(len(table), np.int32),
        group=group.astype(np.int32),
        operation=table.operation.codes,
        event=table.event,
        step=events.step[table.event],
        phase=events.phase[table.event],
        start=start,
        end=end,
        exposed=exposed,
        exposed_alone=exposed_alone,
        on_host=events.kind[table.event] == Kind.HOST_COLLECTIVE,
        is_timed=table.state.codes < 0,
        in_bytes=table.in_bytes,
        out_bytes=table.out_bytes,
        peer=table.peer,
        sequence=table.sequence,
    )
    named = [_group(table.group_name[r], table.group_ranks[r], table.group_size[r]) for r in firsts]
    own = tables.groups
    declared = {
        _group(own.name[row], own.ranks[row], own.size[row]): own.description[row] or ""
        for row in range(len(own))
    }
    operations = table.operation.values
    return CaptureSummary(steps, bool(measured), operations, named, declared, steps_kept), calls


def _last_steps(tables: Tables, steps: Steps, chosen: NumberSet | None, max_calls: int) -> Ints:
    """The numbers of the last counted steps whose calls fit in `max_calls`, and at least one."""
    steps = steps.filter(in_steps(steps.step, chosen))
    numbers = arrays.sorted_unique(filter_counted(steps).step)[::-1]
    of_calls = np.sort(tables.events.step[tables.collectives.event])
    counts = np.searchsorted(of_calls, numbers, "right") - np.searchsorted(of_calls, numbers)
    return numbers[: max(np.count_nonzero(np.cumsum(counts) <= max_calls), 1)]


def _group(name: str | None, ranks: str | None, size: int) -> TracedGroup:
    members = _parse_ranks(ranks or "[]")
    return TracedGroup(name or "", members, len(members) or max(int(size), 0))


@lru_cache(maxsize=64)
def _parse_ranks(text: str) -> Sequence[int]:
    ranks = json.loads(text)
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(even) == len(ranks) and list(even) == ranks:
            return even
    return tuple(ranks)


def _exposed_times(tables: Tables, rows: Ints) -> Ints:
    """Each collective's time without compute: all of it, and the part after earlier ones ended."""
    start, end = tables.events.spans(rows)
    order = np.argsort(start, kind="stable")
    earlier_end = start.copy()
    earlier_end[order[1:]] = np.maximum.accumulate(end[order])[:-1]
    starts = np.stack([start, np.clip(earlier_end, start, end)])
    exposed: Ints = end - starts
    devices = tables.tracks.device.take(tables.events.track[rows])
    for code in sorted_unique(devices.codes).tolist():
        # A collective on the host is hidden by the host's ops, or by the GPU's kernels.
        device = devices.values[code] if code >= 0 else tables.devices.device[0] or HOST
        own = devices.codes == code
        compute = compute_time(tables, device)
        exposed[:, own] -= [compute.length_within(since[own], end[own]) for since in starts]
    return exposed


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
    ordinal = arrays.group_ordinals(rank_queue)
    checksum = np.zeros(len(firsts), np.uint64)
    np.add.at(checksum, rank_queue, _hash(ordinal * (signature.max(initial=0) + 1) + signature))
    instance, _ = group_ids(queue, checksum[rank_queue], ordinal)
    # With no peer named, a send can be matched only if there is just one other rank.
    is_ambiguous = is_p2p & (np.bincount(instance)[instance] > 2)
    unnamed = np.flatnonzero(is_p2p & (calls.peer < 0))
    talkers = group[unnamed[group_ids(group[unnamed], rank[unnamed])[1]]]
    is_ambiguous[unnamed] |= np.bincount(talkers)[group[unnamed]] > 2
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
    is_repeat = arrays.group_ordinals(group_ids(cluster, part[rows])[0]) > 0
    is_ambiguous = np.isin(cluster, cluster[is_repeat])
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
    position = arrays.group_ordinals(group_ids(calls.part, calls.step)[0])
    positions = int(position.max()) + 1
    usable = np.flatnonzero(wanted & (instance >= 0))
    of_rank = {int(rank[own[0]]): own for own in arrays.split_by(usable, rank[usable])}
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
        score = fits * group.size + 1 / (2 + arrays.group_medians(at, spread, positions))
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
    median_end = arrays.group_medians(instance[known], calls.end[known] - shift, size)
    example = group_argmax(instance[known], calls.start[known] - shift, size)
    rows = rows[~is_aligned[calls.part[rows]] & (example[instance[rows]] >= 0)]
    reached = []
    for capture in arrays.equal_runs(calls.part[rows]):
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
