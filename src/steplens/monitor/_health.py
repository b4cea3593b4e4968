"""Which ranks still run, and if the job has stopped, which of them stopped it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from steplens.core.monitoring import WAIT
from steplens.core.notes import fill_template
from steplens.core.numbers import format_numbers
from steplens.core.processes import Process
from steplens.core.units import SECOND, format_time, plural
from steplens.monitor._stacks import ask_for_stacks, dumped_stack
from steplens.monitor.folder import Incident, MonitorFolder, RankStatus

_SILENT_INTERVALS = 6
_MIN_SILENCE_NS = 5 * SECOND
_MAX_PLACES = 3
# Counts that differ by more than this many, and by this share, include sends and receives.
_MAX_LAG = 16
_MAX_LAG_SHARE = 0.1
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3|^<")
_COLLECTIVE = re.compile(r"[/\\]torch[/\\](distributed|nn[/\\]parallel)[/\\]|multihost_utils")
# In the order in which one state is the likelier cause of another.
_STATE_TEXT = {
    "dead": "died without a word: killed, out of memory or crashed",
    "stopped": "{was|were} stopped by a signal or a debugger",
    "silent": "fell silent: dead, stopped, holding the GIL, or cut off from the folder",
    "failed": "failed",
    "hung": "stopped",
    "terminated": "{was|were} terminated",
}
ENDED = ("finished", "failed", "dead", "terminated")


@dataclass(frozen=True)
class RankHealth:
    status: RankStatus
    state: str
    stack: list[str]

    @property
    def place(self) -> str | None:
        """The innermost line that is the job's own, and not a library's."""
        own = [line for line in self.stack if not _LIBRARY.search(line)]
        return next(iter(own), None) or next(iter(self.stack), None)

    @property
    def is_waiting(self) -> bool:
        if self.status.is_in_sync:
            return True
        return self.status.phase == WAIT or any(map(_COLLECTIVE.search, self.stack[:3]))


def check_rank(folder: MonitorFolder, status: RankStatus, now_ns: int) -> RankHealth:
    if status.state != "running":
        state = "finished" if status.state == "finished" else "failed"
        return RankHealth(status, state, status.stack)
    process = _process(status).state()
    max_silence_ns = max(_SILENT_INTERVALS * status.interval_ns, _MIN_SILENCE_NS)
    is_silent = now_ns - status.time_ns > max_silence_ns
    if process == "gone" or (is_silent and not process):
        if (stack := dumped_stack(folder, status, "terminated")) is not None:
            return RankHealth(status, "terminated", stack)
        # It may have ended in order since its status was read.
        if (latest := folder.status(status.rank)) and latest.state != "running":
            return check_rank(folder, latest, now_ns)
    if process in ("gone", "stopped"):
        return RankHealth(status, "dead" if process == "gone" else "stopped", status.stack)
    if is_silent:
        return RankHealth(status, "silent", dumped_stack(folder, status, "stack") or status.stack)
    if status.overdue_ns > 0:
        return RankHealth(status, "hung", status.stack)
    return RankHealth(status, "evaluating" if status.is_evaluating else "running", status.stack)


def _process(status: RankStatus) -> Process:
    return Process(status.machine, status.pid, status.process_started)


def check_ranks(folder: MonitorFolder, now_ns: int) -> list[RankHealth]:
    """The ranks of the newest job in the folder."""
    statuses = [status for rank in folder.ranks() if (status := folder.status(rank))]
    if not statuses:
        return []
    newest = max(statuses, key=lambda status: status.started_ns)
    ranks = [check_rank(folder, each, now_ns) for each in statuses if is_same_job(each, newest)]
    unresponsive = [r.status for r in ranks if r.state == "silent" and _process(r.status).state()]
    ask_for_stacks(folder, unresponsive)
    ranks = [check_rank(folder, r.status, now_ns) if r.status in unresponsive else r for r in ranks]
    progress_ns = max(rank.status.progress_ns or 0 for rank in ranks)
    return [_unless_peer_works(rank, progress_ns) for rank in ranks]


def _unless_peer_works(rank: RankHealth, progress_ns: int) -> RankHealth:
    """A rank is not hung while it waits for another that works, as one that evaluates does."""
    status = rank.status
    is_others = progress_ns > (status.progress_ns or 0)
    if rank.state == "hung" and is_others and status.time_ns - progress_ns < status.hang_ns:
        return replace(rank, state="running", stack=[])
    return rank


def is_same_job(earlier: RankStatus, later: RankStatus) -> bool:
    """Whether two ranks have one world size and were alive together, give or take a write."""
    is_timely = earlier.time_ns + 2 * earlier.interval_ns >= later.started_ns
    return is_timely and earlier.world_size == later.world_size


def find_incident(ranks: Sequence[RankHealth], now_ns: int) -> Incident | None:
    kind = next((state for state in _STATE_TEXT if any(r.state == state for r in ranks)), None)
    if not kind:
        return None
    affected = [rank for rank in ranks if rank.state == kind]
    if kind == "failed":
        # The others then fail in their next collective.
        first = min(affected, key=lambda rank: (rank.is_waiting, rank.status.time_ns))
        affected = [rank for rank in affected if rank.place == first.place]
        affected.sort(key=lambda rank: rank is not first)
    suspects = _find_culprits(affected, len(ranks)) if kind == "hung" else affected
    named = suspects or affected
    first = named[0]
    text = _describe_state(kind, suspects) if suspects else _describe_places(affected)
    if kind == "hung":
        waited_ns = first.status.time_ns - first.status.step_started_ns
        text = f"No step for {format_time(waited_ns)}. {text}"
    # One that runs out of data leaves the others waiting, or breaks their connections.
    left = [rank for rank in ranks if rank.state == "finished"]
    if left and kind in ("hung", "failed"):
        text += f" {_format_ranks(left)} had finished, after {plural(left[0].status.step, 'step')}."
    return Incident(kind, sorted(r.status.rank for r in named), first.status.step, now_ns, text)


def _find_culprits(hung: Sequence[RankHealth], rank_count: int) -> list[RankHealth]:
    """Returns the ranks that the others wait for, or none if all of them look alike."""
    if behind := _behind_in_collectives(hung):
        return [rank for rank in behind if not rank.is_waiting] or behind
    busy = [rank for rank in hung if not rank.is_waiting]
    groups = _group_by_place(busy if 0 < len(busy) < rank_count else hung)
    if len(groups) == 1:
        return groups[0] if len(groups[0]) < rank_count or rank_count == 1 else []
    return groups[0] if _suspicion_order(groups[0]) < _suspicion_order(groups[1]) else []


def _behind_in_collectives(hung: Sequence[RankHealth]) -> list[RankHealth]:
    """The ranks that have not launched a collective that others have, and wait for none themselves.

    NCCL's calls return at once, so a rank's stack does not show that it waits for one.
    """
    groups = defaultdict[str, dict[int, int]](dict)
    for rank in hung:
        for group, count in rank.status.collectives.items():
            groups[group][rank.status.rank] = count
    behind: set[int] = set()
    ahead: set[int] = set()
    for counts in groups.values():
        low = min(counts.values())
        high = max(counts.values())
        if 0 < high - low <= max(_MAX_LAG, _MAX_LAG_SHARE * high):
            for number, count in counts.items():
                (behind if count == low else ahead).add(number)
    behind -= ahead
    return [rank for rank in hung if rank.status.rank in behind]


def _group_by_place(ranks: Sequence[RankHealth]) -> list[list[RankHealth]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[rank.status.step, rank.place].append(rank)
    return sorted(groups.values(), key=_suspicion_order)


def _suspicion_order(group: list[RankHealth]) -> tuple[int, int]:
    return len(group), group[0].status.step


def _format_ranks(ranks: Sequence[RankHealth]) -> str:
    numbers = format_numbers(rank.status.rank for rank in ranks)
    return f"Ranks {numbers}" if len(ranks) > 1 else f"Rank {numbers}"


def _format_place(rank: RankHealth, error: str = "") -> str:
    return f"in step {rank.status.step}{error}" + (f", at {rank.place}" if rank.place else "")


def _describe_places(hung: Sequence[RankHealth]) -> str:
    if len(groups := _group_by_place(hung)) == 1:
        return f"All ranks stand {_format_place(hung[0])}."
    text = (
        f"{_format_ranks(own)} stand{'' if len(own) > 1 else 's'} {_format_place(own[0])}."
        for own in groups
    )
    return " ".join(islice(text, _MAX_PLACES))


def _describe_state(kind: str, ranks: Sequence[RankHealth]) -> str:
    what = fill_template(_STATE_TEXT[kind], len(ranks))
    if kind in ("hung", "failed"):
        error = f" with {ranks[0].status.error}" if kind == "failed" else ""
        return f"{_format_ranks(ranks)} {what} {_format_place(ranks[0], error)}."
    return f"{_format_ranks(ranks)} {what}. Last seen {_format_place(ranks[0])}."
