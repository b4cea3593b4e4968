"""Gathers captures into the processes that recorded them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steplens.core.units import SECOND, US
from steplens.ingest.candidates import Candidate
from steplens.store.capture import MONITOR_LOG

_SAME_WORK_WITHIN = 0.05
# Later than this, the same pid with another file name is more likely a restarted container.
_MAX_SAME_WORK_GAP_NS = 600 * SECOND
_MIN_RESTART_NS = 10 * SECOND
_MIN_COLLECTIVES = 4
_MAX_COLLECTIVES_MISSED = 8
_MAX_END_ERROR_NS = 500 * US
_MAX_END_ERROR_SHARE = 0.002
_MIN_WAIT_OVER_ERROR = 3
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True, eq=False)
class Process:
    captures: list[Candidate]
    """In order of time."""

    @property
    def first(self) -> Candidate:
        return self.captures[0]

    @property
    def rank(self) -> int | None:
        return self.first.named_rank

    @cached_property
    def world_size(self) -> int | None:
        return next((each.world_size for each in self.captures[::-1] if each.world_size), None)

    @cached_property
    def has_device(self) -> bool:
        return not all(each.process.is_host_only for each in self.captures)

    @cached_property
    def is_truncated(self) -> bool:
        """Then it may have device work that is not seen: Kineto writes the host's events first."""
        return all(each.process.is_truncated for each in self.captures)


def find_processes(candidates: Sequence[Candidate]) -> list[Process]:
    """One process that profiles several workloads under different names counts as several."""
    chains: dict[Hashable, list[list[Candidate]]] = defaultdict(list)
    for each in sorted(candidates, key=lambda each: each.time_ns):
        own = chains[_identity(each)]
        # A chain of its own name comes last, and so is tried first.
        likeliest = own + [chain for chain in own if chain[-1].series == each.series]
        chain = next((chain for chain in reversed(likeliest) if _continues(chain[-1], each)), None)
        if chain is None:
            own.append([each])
        else:
            chain.append(each)
    return [Process(chain) for own in chains.values() for chain in own]


def _identity(each: Candidate) -> Hashable:
    """What the captures of one process must have in common."""
    if each.process.job is not None or each.format == MONITOR_LOG:
        return each.location, each.process.job, each.rank, each.process.is_host_only
    if each.process.pid is None:
        return each.named_rank, each.series, each.section if each.has_siblings else ""
    return each.named_rank, each.series_folder, each.process.pid, each.host


def _continues(before: Candidate, after: Candidate) -> bool:
    """Whether a later capture with the same identity is more of the same work."""
    if before.process.job is not None or before.format == MONITOR_LOG:
        return True
    # Containers hand out the same pids, but one process has one profiler.
    overlap = min(before.end_ns, after.end_ns) - after.time_ns
    shorter = min(before.end_ns - before.time_ns, after.end_ns - after.time_ns)
    is_same_name = before.worker == after.worker or before.location == after.location
    if 2 * overlap > shorter and (after.has_clock or not is_same_name):
        return False
    if before.world_size and after.world_size and before.world_size != after.world_size:
        return False
    steps = before.process.step_numbers, after.process.step_numbers
    steps_go_on = bool(steps[0] and steps[1] and steps[1][0] > steps[0][1])
    ids = before.process.op_ids, after.process.op_ids
    ids_restart = bool(ids[0] and ids[1] and ids[1][0] <= ids[0][1])
    if ids_restart and not steps_go_on and -overlap >= _MIN_RESTART_NS:
        return False
    if before.series == after.series:
        return True
    # One script may profile a baseline and then its improvement, which must not be averaged.
    return not ids_restart and (steps_go_on or _do_the_same(before, after))


def _do_the_same(one: Candidate, other: Candidate) -> bool:
    (count, time) = one.process.work
    (other_count, other_time) = other.process.work
    is_soon = other.time_ns - one.end_ns <= _MAX_SAME_WORK_GAP_NS
    return (
        is_soon and count == other_count > 0 and abs(time - other_time) <= _SAME_WORK_WITHIN * time
    )


def name_pattern(each: Candidate) -> str:
    """The worker's name without its numbers."""
    return _NUMBER.sub("#", each.worker)


def collectives_match(one: Process, other: Process, must_wait: bool) -> bool:
    """Whether the two leave their collectives together, once their clocks are aligned.

    Two runs of a steady job may do so too. With `must_wait` they must also enter them apart, as
    only ranks that wait for each other do.
    """
    own = np.array(one.first.process.collectives_ns, np.int64)
    theirs = np.array(other.first.process.collectives_ns, np.int64)
    for shift in range(-_MAX_COLLECTIVES_MISSED, _MAX_COLLECTIVES_MISSED + 1):
        left = own[max(shift, 0) :]
        right = theirs[max(-shift, 0) :]
        count = min(len(left), len(right))
        if count < max(_MIN_COLLECTIVES, min(len(own), len(theirs)) // 2):
            continue
        apart = left[:count] - right[:count]
        waits, errors = np.abs(apart - np.sort(apart[:, 1])[count // 2]).T
        error = np.sort(errors)[count * 3 // 4]
        span = left[count - 1, 1] - left[0, 1]
        is_together = error <= min(_MAX_END_ERROR_NS, _MAX_END_ERROR_SHARE * span)
        has_waits = np.sort(waits)[count * 3 // 4] > _MIN_WAIT_OVER_ERROR * error
        if is_together and (has_waits or not must_wait):
            return True
    return False
