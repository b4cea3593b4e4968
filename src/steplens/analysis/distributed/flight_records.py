"""Each rank's flight record, reduced to its open calls and how far it got in each group."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from steplens.analysis.distributed.calls import POINT_TO_POINT
from steplens.analysis.short_names import source_line
from steplens.core.arrays import MISSING, ordinals
from steplens.core.flight import GROUP_STATUS, IS_PARTIAL, P2P_NUMBER, GroupStatus
from steplens.core.numbers import natural_key
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part

# Of a group's calls that have ended, only the last few can be one that others are stuck in.
_MAX_ENDED_CALLS = 32
# PyTorch's name for the group of all ranks.
_WORLD = "0"


class GroupKey(NamedTuple):
    """The same on every member. A name alone is not: the parts of a split group share theirs."""

    name: str
    members: frozenset[int]
    """Empty if no dump lists them."""


class FlightCall(NamedTuple):
    rank: int
    capture: int
    event: int | None
    """None for an open call that the ring buffer has lost."""
    group: GroupKey
    number: int | None
    """Its place among the group's collectives. None for a send or a receive."""
    operation: str
    state: str
    inputs: str = ""
    payload: tuple[int, str | None] = (MISSING, None)
    """The bytes and the type of its input."""
    peer: int | None = None
    p2p_number: int | None = None
    line: str | None = None
    start_ns: int | None = None

    @property
    def is_open(self) -> bool:
        return self.state != "completed"

    def __str__(self) -> str:
        which = "" if self.number is None else f" #{self.number}"
        if self.peer is not None:
            which = f" {'to' if self.operation == 'send' else 'from'} rank {self.peer}"
        return f"{self.operation}{which} of group {self.group.name}"


@dataclass(frozen=True)
class FlightRecord:
    rank: int
    capture: int
    calls: list[FlightCall]
    """In the order of issue: all that are open, and each group's last few that have ended."""
    groups: dict[GroupKey, str]
    """The groups that it lists, with their descriptions."""
    statuses: list[GroupStatus]
    is_partial: bool
    """Whether it lacks some of the rank's calls."""
    hides_failures: bool
    """Whether a call that timed out looks like one that completed, as with gloo."""

    @cached_property
    def open_calls(self) -> list[FlightCall]:
        return [call for call in self.calls if call.is_open]

    @property
    def has_unlisted_calls(self) -> bool:
        """Whether it has only counters, and those show an open call."""
        return not self.calls and any(s.enqueued > max(s.completed, 0) for s in self.statuses)

    @cached_property
    def collectives(self) -> dict[GroupKey, dict[int, FlightCall]]:
        """By group and number. The last call of a batch stands for it."""
        found: dict[GroupKey, dict[int, FlightCall]] = {}
        for call in self.calls:
            if call.number is not None:
                found.setdefault(call.group, {})[call.number] = call
        return found


@dataclass(frozen=True)
class FlightRecords:
    """The latest dump of each rank."""

    by_rank: dict[int, FlightRecord]
    members: dict[GroupKey, set[int]] = field(repr=False)

    @cached_property
    def missing(self) -> set[int]:
        """The members of any group that have no dump."""
        return set().union(*self.members.values()) - self.by_rank.keys()


def flight_records(dataset: Dataset) -> FlightRecords:
    by_rank = {record.rank: record for record in dataset.map(_record_of)}
    by_rank = _with_shared_keys(by_rank)
    members: dict[GroupKey, set[int]] = {}
    for record in by_rank.values():
        used = {call.group for call in record.calls}
        for group in (used | record.groups.keys()) - members.keys():
            members[group] = set(group.members)
        for group in used:
            members[group].add(record.rank)
    if (world := GroupKey(_WORLD, frozenset())) in members:
        listed = set(by_rank).union(*members.values())
        # Gloo lists no members. A gap in the numbers is a rank, unless most are gaps.
        is_dense = 2 * len(listed) > max(listed)
        members[world] = set(range(max(listed) + 1)) if is_dense else listed
    with_transfers = {c.group for r in by_rank.values() for c in r.calls if c.number is None}
    by_rank = {rank: _with_lost_calls(own, with_transfers) for rank, own in by_rank.items()}
    return FlightRecords(by_rank, members)


def _record_of(part: Part) -> FlightRecord:
    tables = part.load()
    events = tables.events
    table = tables.collectives
    table = table.take(events.start_ns[table.event].argsort(kind="stable"))
    from_the_end = ordinals(table.group_name.codes[::-1] + 1)[::-1]
    is_done = table.state.where("completed".__eq__)
    table = table.take(np.flatnonzero(~is_done | (from_the_end < _MAX_ENDED_CALLS)))
    args = tables.args.take(events.args[table.event])
    calls = []
    for row, event in enumerate(table.event.tolist()):
        operation = table.operation[row] or (events.name[event] or "?").rpartition(":")[2]
        is_numbered = table.sequence[row] != MISSING and operation not in POINT_TO_POINT
        stack = args.stack[row]
        call = FlightCall(
            rank=part.rank,
            capture=part.capture,
            event=event,
            group=GroupKey(table.group_name[row] or "?", _members(table.group_ranks[row])),
            number=int(table.sequence[row]) if is_numbered else None,
            operation=operation,
            state=table.state[row] or "scheduled",
            inputs=_inputs(args.shapes[row], args.dtypes[row]),
            payload=(int(table.in_bytes[row]), table.dtype[row]),
            peer=int(table.peer[row]) if table.peer[row] >= 0 else None,
            p2p_number=None if is_numbered else _about(args.json[row]).p2p_number,
            line=stack and source_line(stack),
            start_ns=int(events.start_ns[event]),
        )
        calls.append(call)
    listed = tables.groups
    groups = {
        GroupKey(name, _members(listed.ranks[row])): listed.description[row] or ""
        for row, name in enumerate(listed.name.tolist())
        if name
    }
    about = _about_dump(tables)
    is_gloo = bool(events.name.where(lambda name: name.startswith("gloo:")).any())
    return FlightRecord(
        part.rank, part.capture, calls, groups, about.statuses, about.is_partial, is_gloo
    )


class _About(msgspec.Struct):
    statuses: list[GroupStatus] = msgspec.field(default_factory=list, name=GROUP_STATUS)
    is_partial: bool = msgspec.field(default=False, name=IS_PARTIAL)
    p2p_number: int | None = msgspec.field(default=None, name=P2P_NUMBER)


def _about(text: str | None) -> _About:
    try:
        return msgspec.json.decode(text or "{}", type=_About)
    except msgspec.DecodeError:
        return _About()


def _about_dump(tables: Tables) -> _About:
    others = np.setdiff1d(np.arange(len(tables.events)), tables.collectives.event)
    texts = tables.args.json.take(tables.events.args[others]).tolist()
    return _about(next(filter(None, texts), None))


@lru_cache(maxsize=256)
def _members(text: str | None) -> frozenset[int]:
    return frozenset(json.loads(text or "[]"))


def _inputs(shapes: str | None, types: str | None) -> str:
    kinds = sorted(set(map(str, json.loads(types or "[]"))))
    return " ".join([(shapes or "[]")[1:-1], *kinds]).strip()


def _with_shared_keys(by_rank: dict[int, FlightRecord]) -> dict[int, FlightRecord]:
    """Gives a group one key, where its members call it by different names or do not all list it."""
    listers: dict[GroupKey, set[int]] = defaultdict(set)
    for record in by_rank.values():
        for group in record.groups:
            listers[group].add(record.rank)
    by_name: dict[str, list[GroupKey]] = defaultdict(list)
    for group in listers:
        by_name[group.name].append(group)
    # A member that does not list a group may not have used it yet. But if one has finished a
    # collective in it, they all have, under some name.
    is_local = {g: len(g.members & by_rank.keys()) > len(own) for g, own in listers.items()}
    aliases: dict[tuple[frozenset[int], str, int], GroupKey] = {}
    found = {}
    for rank, record in by_rank.items():
        keys = {}
        seen = Counter[tuple[frozenset[int], str]]()
        for group in sorted(record.collectives, key=lambda group: natural_key(group.name)):
            if not group.members:
                keys[group] = next((g for g in by_name[group.name] if rank in g.members), group)
            elif is_local.get(group) and _has_finished_any(record.collectives[group].values()):
                kind = (group.members, record.groups.get(group, ""))
                keys[group] = aliases.setdefault((*kind, seen[kind]), group)
                seen[kind] += 1
        calls = [call._replace(group=keys.get(call.group, call.group)) for call in record.calls]
        names = {old.name: new.name for old, new in keys.items()}
        statuses = [
            msgspec.structs.replace(status, name=names.get(status.name or "", status.name))
            for status in record.statuses
        ]
        found[rank] = replace(record, calls=calls, statuses=statuses)
    return found


def _has_finished_any(calls: Iterable[FlightCall]) -> bool:
    first = next(iter(calls))
    return not first.is_open or (first.number or 0) > 1


def _with_lost_calls(record: FlightRecord, with_transfers: set[GroupKey]) -> FlightRecord:
    """Puts back a group's first open call, if the host ran so far ahead that it was overwritten.

    Sends and receives are numbered apart but share the counters, so those of their groups say
    nothing about collectives.
    """
    if not record.is_partial or record.hides_failures:
        return record
    completed = {status.name: max(status.completed, 0) for status in record.statuses}
    lost = []
    for group, calls in record.collectives.items():
        first = min(calls)
        if group in with_transfers or not calls[first].is_open:
            continue
        if (number := completed.get(group.name, first) + 1) < first:
            lost.append(
                FlightCall(record.rank, record.capture, None, group, number, "collective", "lost")
            )
    return replace(record, calls=lost + record.calls) if lost else record
