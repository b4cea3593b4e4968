"""Sorts processes into runs. Two are in one run only on evidence.

That is, in this order: they are in one file; their times overlap; they are different ranks of
one world; or their collectives match.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath

from steplens.core.numbers import natural_key
from steplens.core.units import SECOND
from steplens.ingest.candidates import Candidate
from steplens.ingest.processes import (
    Process,
    collectives_match,
    find_processes,
    name_pattern,
)

# A capture with rank metadata overlaps one in another folder only with its first minute. So the
# first bytes of a file can show that it belongs to an older run.
FIRST_MINUTE_NS = 60 * SECOND
_MAX_HELPER_GAP_NS = 5 * SECOND
_MAX_COMPARED = 64
_ENDS_IN_ZERO = re.compile(r"(?<!\d)0+$")

_Span = tuple[int, int, Process]


@dataclass(frozen=True, eq=False)
class RunGroup:
    """The processes of a run, or of a part of one."""

    processes: list[Process]

    @cached_property
    def captures(self) -> list[Candidate]:
        return [capture for process in self.processes for capture in process.captures]

    @cached_property
    def ranks(self) -> set[int]:
        """Those that metadata or names give. A front end may call itself a rank that is taken."""
        return {process.rank for process in self.processes if process.rank is not None}

    @cached_property
    def world_sizes(self) -> set[int]:
        return {process.world_size for process in self.processes if process.world_size}

    @cached_property
    def folders(self) -> set[PurePosixPath]:
        return {capture.folder for capture in self.captures}

    @cached_property
    def start_ns(self) -> int:
        timed = [each for each in self.captures if not each.is_empty_dump] or self.captures
        return min(capture.time_ns for capture in timed)

    @cached_property
    def end_ns(self) -> int:
        return max(capture.end_ns for capture in self.captures)

    @cached_property
    def recency(self) -> tuple[int, list[tuple[int, str]]]:
        """When its last file starts. An XPlane with no clock has only its folder's name, a date."""
        if not any(
            each.has_clock or not each.format.startswith("xplane") for each in self.captures
        ):
            return 0, max(
                natural_key(f"{each.folder.name}/{each.location}") for each in self.captures
            )
        starts: dict[PurePosixPath, int] = {}
        for each in self.captures:
            starts[each.location] = min(each.time_ns, starts.get(each.location, each.time_ns))
        last = max(starts, key=starts.__getitem__)
        return starts[last], natural_key(str(last))


def find_runs(candidates: Sequence[Candidate]) -> list[RunGroup]:
    """The runs, the newest first."""
    processes = find_processes(candidates)
    links = _Links(processes)
    links.join_by((capture.location, p) for p in processes for capture in p.captures)
    clocks = _Clocks(processes)
    _join_overlapping([p for p in processes if p.has_device or p.is_truncated], clocks, links)
    rest = _join_helpers(processes, links)
    _join_overlapping(rest, clocks, links)
    _join_truncated(links)
    return sorted(_completed(links.groups()), key=lambda run: run.recency, reverse=True)


def can_complete(ranks: set[int], world_sizes: set[int], other: RunGroup) -> bool:
    """Whether `other` holds different ranks of the same world."""
    if not (ranks and other.ranks and ranks.isdisjoint(other.ranks)):
        return False
    if world_sizes and other.world_sizes:
        return world_sizes == other.world_sizes
    sizes = world_sizes or other.world_sizes
    return not sizes or max(ranks | other.ranks) < max(sizes)


class _Links:
    """Disjoint sets of processes."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._parent = {process: process for process in processes}

    def root(self, process: Process) -> Process:
        while (parent := self._parent[process]) is not process:
            self._parent[process] = self._parent[parent]
            process = parent
        return process

    def join(self, one: Process, other: Process) -> None:
        self._parent[self.root(one)] = self.root(other)

    def join_by(self, keyed: Iterable[tuple[Hashable, Process]]) -> None:
        first: dict[Hashable, Process] = {}
        for key, process in keyed:
            self.join(process, first.setdefault(key, process))

    def groups(self) -> list[RunGroup]:
        members = defaultdict(list)
        for process in self._parent:
            members[self.root(process)].append(process)
        return list(map(RunGroup, members.values()))


class _Clocks:
    """Says which captures' times can be compared.

    Those that count from their own start all overlap, which shows nothing. There the names must
    look like those of one job's workers.
    """

    def __init__(self, processes: Sequence[Process]) -> None:
        own = [process.first for process in processes if not process.first.has_clock]
        self._pids = Counter(each.process.pid for each in own)
        self._stems = Counter(each.stem for each in own)
        self._counted_from_zero = {name_pattern(c) for c in own if _ENDS_IN_ZERO.search(c.worker)}

    def key(self, each: Candidate) -> Hashable:
        pid = each.process.pid
        is_kineto = each.format in ("pytorch", "chrome") and pid is not None
        if each.has_clock or (is_kineto and self._pids[pid] <= 1):
            return None
        if each.folder.parent.name == "profile" and each.format.startswith("xplane"):
            return each.folder  # one session, with a file for each host
        if is_kineto or name_pattern(each) in self._counted_from_zero:
            return name_pattern(each), each.folder if self._stems[each.stem] > 1 else None
        return each.location


def _reach_ns(each: Candidate) -> int:
    """Until when a capture can overlap one in another folder."""
    return each.end_ns if each.rank is None else min(each.end_ns, each.time_ns + FIRST_MINUTE_NS)


def _join_overlapping(processes: Sequence[Process], clocks: _Clocks, links: _Links) -> None:
    spans: dict[Hashable, list[_Span]] = defaultdict(list)
    for process in processes:
        for each in process.captures:
            clock = clocks.key(each)
            spans[clock, each.folder].append((each.time_ns, each.end_ns, process))
            spans[clock, None].append((each.time_ns, _reach_ns(each), process))
    for own in spans.values():
        own.sort(key=lambda span: span[0])
        _, reached, longest = own[0]
        for start, end, process in own[1:]:
            if start < reached:
                links.join(process, longest)
            if end > reached:
                reached = end
                longest = process


def _join_helpers(processes: Sequence[Process], links: _Links) -> list[Process]:
    """Puts each process with no device beside the last that it overlaps and that has one.

    It joins one run only, since a front end may outlive several. Gives those that found none.
    """
    working = [(each, p) for p in processes if p.has_device for each in p.captures]
    working.sort(key=lambda pair: pair[0].time_ns)
    starts = [each.time_ns for each, _ in working]
    placed = {links.root(process) for _, process in working}
    rest = []
    for process in processes:
        if process.has_device or links.root(process) in placed:
            continue
        beside = (
            other
            for each in reversed(process.captures)
            for place in range(bisect_left(starts, each.end_ns + _MAX_HELPER_GAP_NS) - 1, -1, -1)
            for capture, other in [working[place]]
            if _is_beside(each, capture)
        )
        if worker := next(beside, None):
            links.join(process, worker)
        else:
            rest.append(process)
    return rest


def _is_beside(helper: Candidate, worker: Candidate) -> bool:
    # One script that profiles the CPU and then the GPU is no server.
    gap = 0 if helper.process.pid == worker.process.pid else _MAX_HELPER_GAP_NS
    if helper.folder == worker.folder:
        ends = helper.end_ns, worker.end_ns
    else:
        ends = _reach_ns(helper), _reach_ns(worker)
    return max(helper.time_ns, worker.time_ns) <= min(ends) + gap


def _join_truncated(links: _Links) -> None:
    """What is left of a cut file may be too short to overlap the others, and may lack its rank."""
    groups = links.groups()
    whole = [group for group in groups if not all(p.is_truncated for p in group.processes)]
    for group in groups:
        if whole and not group.ranks and all(p.is_truncated for p in group.processes):
            nearest = min(whole, key=partial(_gap_ns, group))
            longest = max(each.end_ns - each.time_ns for each in nearest.captures)
            pids = {each.process.pid for each in nearest.captures} - {None}
            is_same_pid = group.captures[0].process.pid in pids
            if _gap_ns(group, nearest) <= min(longest, FIRST_MINUTE_NS) and not is_same_pid:
                links.join(group.processes[0], nearest.processes[0])


def _gap_ns(one: RunGroup, other: RunGroup) -> int:
    return max(one.start_ns - other.end_ns, other.start_ns - one.end_ns, 0)


def _completed(groups: list[RunGroup]) -> Iterable[RunGroup]:
    """Joins the parts of a run whose clocks differ. Each takes the newest that fit it."""
    left = dict.fromkeys(sorted(groups, key=lambda group: group.recency, reverse=True))
    copies = Counter(rank for group in groups for rank in group.ranks)
    while left:
        seed = next(iter(left))
        del left[seed]
        parts = _same_world(seed, list(left), copies) if seed.ranks else _same_calls(seed, left)
        for part in parts:
            del left[part]
        copies.subtract(rank for part in (seed, *parts) for rank in part.ranks)
        yield RunGroup([process for part in (seed, *parts) for process in part.processes])


def _same_world(seed: RunGroup, others: list[RunGroup], copies: Counter[int]) -> list[RunGroup]:
    """`copies` counts, for each rank, the groups that have it and are in no run yet."""
    ranks = set(seed.ranks)
    sizes = set(seed.world_sizes)
    if sizes and len(ranks) >= max(sizes):
        return []
    fitting = [other for other in others if can_complete(ranks, sizes, other)]
    fitting.sort(key=lambda other: other.folders.isdisjoint(seed.folders))
    rivals = [other for other in others if not other.ranks.isdisjoint(ranks)] if fitting else []
    parts = []
    for other in fitting:
        # If some run lacks these ranks, they go to the one that is nearest in time.
        is_scarce = copies[min(other.ranks)] < copies[min(seed.ranks)]
        is_taken = is_scarce and any(
            _gap_ns(rival, other) < _gap_ns(seed, other)
            and can_complete(rival.ranks, rival.world_sizes, other)
            for rival in rivals
        )
        if not is_taken and can_complete(ranks, sizes, other):
            parts.append(other)
            ranks |= other.ranks
            sizes |= other.world_sizes
    return parts


def _same_calls(seed: RunGroup, others: Iterable[RunGroup]) -> list[RunGroup]:
    """The groups with no rank numbers that took part in the seed's collectives."""
    own = _caller(seed)
    if own is None:
        return []
    parts = []
    misses = 0
    for other in others:
        if other.ranks or (caller := _caller(other)) is None:
            continue
        is_same_host = own.first.host is not None and own.first.host == caller.first.host
        if not is_same_host and collectives_match(own, caller, must_wait=True):
            parts.append(other)
        elif (misses := misses + 1) > _MAX_COMPARED:
            break
    return parts


def _caller(group: RunGroup) -> Process | None:
    callers = [process for process in group.processes if process.first.process.collectives_ns]
    return min(callers, key=lambda each: natural_key(str(each.first.source)), default=None)
