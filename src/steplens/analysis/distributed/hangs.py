"""Finds the ranks that hung a job, as the sinks of the wait-for graph of its flight records.

A rank waits in its head calls: its first open collective, and the open sends and receives before
that. A call waits for the ranks that have not reached it. A rank that is waited for, and waits for
nobody, is a culprit. The age of a call says nothing, since a pipeline posts its receives early.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from steplens.analysis.distributed.flight_records import (
    FlightCall,
    FlightRecord,
    FlightRecords,
    GroupKey,
)
from steplens.core.records import dataclass
from steplens.core.trees import sink_components
from steplens.core.versions import StrEnum
from steplens.taxonomy.communication import SYNCHRONIZING

# In these operations, ranks may rightly differ in the size of their input.
_UNEVEN_OPERATIONS = ("all_to_all", "gather", "scatter")


class HangCause(StrEnum):
    MISMATCH = "mismatch"
    DEVICE_STOPPED = "device_stopped"
    NEVER_ENTERED = "never_entered"
    DEADLOCK = "deadlock"
    NO_DUMP = "no_dump"


class Culprit(NamedTuple):
    rank: int
    cause: HangCause
    call: FlightCall  # Its own call if it has made it, or else that of a rank which waits for it.
    witness: FlightCall | None = None  # What another rank did, to contrast with `call`.


@dataclass(frozen=True)
class Hang:
    records: FlightRecords
    culprits: list[Culprit]
    waits_in: dict[int, FlightCall]  # The open call that each rank is most likely blocked in.
    waits_for: dict[int, frozenset[int]]  # The ranks that have not reached that call.
    stalled: list[FlightCall]  # The open calls that wait for no rank.
    cycles: list[list[int]]  # Ranks that seem to wait only for each other.
    outdated: list[int]  # The ranks whose dump is older than a call that others did with them.


class _CallState(Enum):
    ABSENT = auto()
    OPEN = auto()
    DONE = auto()


@dataclass(frozen=True)
class _CollectiveState:
    """One collective, and the members of its group by their progress in it."""

    calls: dict[int, FlightCall]  # By rank, for the ranks whose dump has the call.
    open: list[int]
    done: list[int]
    absent: list[int]  # The ranks that have not issued it.
    missing: list[int]  # The ranks that have no dump.

    @cached_property
    def synchronizes(self) -> bool:
        return all(c.operation in SYNCHRONIZING or c.event is None for c in self.calls.values())


def find_hang(records: FlightRecords) -> Hang:
    graph = _WaitGraph(records)
    if failed := graph.failed_calls():
        by_rank = {rank: _reopen(record, failed) for rank, record in records.by_rank.items()}
        graph = _WaitGraph(replace(records, by_rank=by_rank))
    return graph.hang()


def _reopen(record: FlightRecord, failed: set[FlightCall]) -> FlightRecord:
    calls = [call._replace(state="failed") if call in failed else call for call in record.calls]
    return replace(record, calls=calls)


class _WaitGraph:
    def __init__(self, records: FlightRecords) -> None:
        self._records = records
        self._by_rank = records.by_rank
        self._collectives: dict[tuple[GroupKey, int], _CollectiveState] = {}
        self._laggards: dict[tuple[GroupKey, int], frozenset[int]] = {}

    def hang(self) -> Hang:
        """Blames ranks by the strongest evidence first. A rank keeps the first cause it gets."""
        culprits: dict[int, Culprit] = {}
        mismatched = list(self._mismatched())
        for each in (*mismatched, *self._device_stopped(mismatched), *self._never_entered()):
            if each.rank not in self._outdated:
                culprits.setdefault(each.rank, each)
        cycles, stalled = self._find_sinks(set(culprits))
        if not self._outdated:
            # An open send or receive need not block its rank, so such a cycle is the last resort.
            certain = [c for c in cycles if all(call.number is not None for call in c)]
            culprits |= {each.rank: each for cycle in certain for each in _deadlocked(cycle)}
            if not culprits:
                culprits = {each.rank: each for each in self._without_dump()}
            if not culprits and not stalled and not self._records.missing:
                culprits = {c.rank: c for cycle in cycles for c in self._cycle_culprits(cycle)}
        waits_in = {rank: self._blocked_in(calls) for rank, calls in self._heads.items()}
        return Hang(
            records=self._records,
            culprits=[culprits[rank] for rank in sorted(culprits)],
            waits_in=waits_in,
            waits_for={rank: self._awaited(call) for rank, call in waits_in.items()},
            stalled=stalled,
            cycles=[[call.rank for call in cycle] for cycle in cycles],
            outdated=sorted(self._outdated),
        )

    # Where each rank is blocked.

    @cached_property
    def _is_timed(self) -> bool:
        """Only with TORCH_NCCL_ENABLE_TIMING does a dump tell a running call from a queued one."""
        return any(c.state == "started" for r in self._by_rank.values() for c in r.open_calls)

    @cached_property
    def _heads(self) -> dict[int, list[FlightCall]]:
        """Each rank's open calls up to its first open collective. The rest only queue."""
        found = {}
        for rank, record in self._by_rank.items():
            calls = record.open_calls
            first = next((at for at, c in enumerate(calls) if c.number is not None), len(calls))
            if calls:
                found[rank] = calls[: first + 1]
        return found

    def _blocked_in(self, heads: list[FlightCall]) -> FlightCall:
        """Of a rank's head calls: the collective if it can block, or else the latest receive."""
        last = heads[-1]
        if last.number is not None and (self._has_reached(last) or self._collective(last).absent):
            return last
        waiting = [call for call in heads if call.number is None and self._awaited(call)]
        return max(reversed(waiting), key=lambda call: call.operation == "recv", default=last)

    @cached_property
    def _last_numbers(self) -> dict[GroupKey, dict[int, int]]:
        """For each group, the last collective that each rank's dump has of it."""
        found: dict[GroupKey, dict[int, int]] = defaultdict(dict)
        for rank, record in self._by_rank.items():
            for group, calls in record.collectives.items():
                found[group][rank] = max(calls)
        return found

    def _collective(self, call: FlightCall) -> _CollectiveState:
        key = (call.group, call.number or 0)
        if key not in self._collectives:
            members = self._records.members[call.group]
            present = sorted(members & self._by_rank.keys())
            calls = {
                rank: own
                for rank in present
                if (own := self._by_rank[rank].collectives.get(call.group, {}).get(key[1]))
            }
            ranks: dict[_CallState, list[int]] = {state: [] for state in _CallState}
            for rank in present:
                ranks[self._call_state(self._by_rank[rank], call)].append(rank)
            self._collectives[key] = _CollectiveState(
                calls=calls,
                open=ranks[_CallState.OPEN],
                done=ranks[_CallState.DONE],
                absent=ranks[_CallState.ABSENT],
                missing=sorted(members - self._by_rank.keys()),
            )
        return self._collectives[key]

    def _call_state(self, record: FlightRecord, call: FlightCall) -> _CallState:
        """How far a rank is with another rank's collective."""
        number = call.number or 0
        if not (own := record.collectives.get(call.group)):
            return self._call_state_by_counters(record, call)
        if number in own:
            return _CallState.OPEN if own[number].is_open else _CallState.DONE
        if number > self._last_numbers[call.group][record.rank]:
            return _CallState.ABSENT
        is_behind = any(other < number and each.is_open for other, each in own.items())
        return _CallState.OPEN if is_behind else _CallState.DONE

    def _call_state_by_counters(self, record: FlightRecord, call: FlightCall) -> _CallState:
        """The progress of a dump that has no call of the group, judged by unnamed counters."""
        if not record.is_partial:
            return _CallState.ABSENT
        number = call.number or 0
        caller = self._by_rank[call.rank]
        issued = caller.collectives[call.group]
        # All have issued what the caller finished, and none can finish what it has not issued.
        finished = min((n for n, each in issued.items() if each.is_open), default=number) - 1
        last = self._last_numbers[call.group][call.rank]
        fitting = [
            status
            for status in record.statuses
            if status.name is None and status.enqueued >= finished and status.completed <= last
        ]
        # Ranks number their groups in the order that they create them, so the ids nearly agree.
        own_id = next((s.id for s in caller.statuses if s.name == call.group.name), None)
        if own_id is None or not fitting:
            return _CallState.ABSENT
        status = min(fitting, key=lambda each: abs(each.id - own_id))
        is_alike = {s.id for s in caller.statuses} == {s.id for s in record.statuses}
        if not finished and not (is_alike and status.id == own_id):
            # A group that was never used has no counters.
            return _CallState.ABSENT
        if status.completed >= number:
            return _CallState.DONE
        return _CallState.OPEN if status.enqueued >= number else _CallState.ABSENT

    def _has_reached(self, call: FlightCall) -> bool:
        """Whether nothing of its own rank can be holding an open call back."""
        if self._is_timed and call.event is not None:
            return call.state == "started"
        return call == self._heads[call.rank][0]

    def _awaited(self, call: FlightCall) -> frozenset[int]:
        """The other ranks that have not, or may not have, reached an open call."""
        if call.number is None:
            if call.peer is None or call.peer == call.rank:
                return frozenset()
            other = self._counterpart(call)
            return frozenset() if other and self._has_reached(other) else frozenset([call.peer])
        laggards = self._laggards_of(call)
        return laggards - {call.rank} if call.rank in laggards else laggards

    def _laggards_of(self, call: FlightCall) -> frozenset[int]:
        key = (call.group, call.number or 0)
        if key not in self._laggards:
            collective = self._collective(call)
            queued = [
                rank
                for rank in collective.open
                if rank not in collective.calls or not self._has_reached(collective.calls[rank])
            ]
            self._laggards[key] = frozenset([*collective.absent, *collective.missing, *queued])
        return self._laggards[key]

    def _peer_record(self, call: FlightCall) -> FlightRecord | None:
        return None if call.peer is None else self._by_rank.get(call.peer)

    def _counterpart(self, call: FlightCall) -> FlightCall | None:
        """The peer's first open call that goes the other way."""
        record = self._peer_record(call)
        for other in record.open_calls if record else ():
            is_same_link = other.peer == call.rank and other.group == call.group
            if is_same_link and other.operation != call.operation:
                return other
        return None

    # Dumps that contradict each other.

    @cached_property
    def _ended_alone(self) -> dict[GroupKey, list[FlightCall]]:
        """Collectives that ended although a member's dump stops before them."""
        found = defaultdict(list)
        for group, last in self._last_numbers.items():
            members = self._records.members[group] & self._by_rank.keys()
            whole = [r for r in members if r in last or not self._by_rank[r].is_partial]
            lowest = min(last.get(rank, 0) for rank in whole)
            for rank in last:
                for number, call in self._by_rank[rank].collectives[group].items():
                    if number > lowest and not call.is_open and call.operation in SYNCHRONIZING:
                        found[group].append(call)
        return found

    def failed_calls(self) -> set[FlightCall]:
        """The calls that gloo gave up on. They are retired like any other.

        Dumps of a running job differ too, but by any amount, while ranks that time out all stop
        at the same call.
        """
        failed = set()
        for group, calls in self._ended_alone.items():
            ranks = {call.rank for call in calls}
            if not all(self._by_rank[rank].hides_failures for rank in ranks):
                continue
            is_one_call = len({call.number for call in calls}) == 1
            ends = {self._last_numbers[group][rank] for rank in ranks}
            if is_one_call or (len(ranks) > 1 and len(ends) == 1):
                failed.update(calls)
        return failed

    @cached_property
    def _outdated(self) -> set[int]:
        found = set()
        for calls in self._ended_alone.values():
            last = max(calls, key=lambda call: call.number or 0)
            found.update(self._collective(last).absent)
        return found

    # The culprits.

    @cached_property
    def _head_collectives(self) -> list[FlightCall]:
        """One call for each collective that is some rank's head, the smallest group first."""
        calls = (heads[-1] for heads in self._heads.values() if heads[-1].number is not None)
        distinct = {(call.group, call.number): call for call in calls}.values()
        return sorted(distinct, key=lambda call: len(self._records.members[call.group]))

    def _mismatched(self) -> Iterator[Culprit]:
        """Ranks whose call has another operation, size or dtype than its counterparts."""
        for head in self._head_collectives:
            calls = [c for c in self._collective(head).calls.values() if c.event is not None]
            counts = Counter(map(_signature, calls))
            for odd in _minority(calls, _signature):
                usual = next(each for each, _ in counts.most_common(2) if each != _signature(odd))
                witness = next(call for call in calls if _signature(call) == usual)
                yield Culprit(odd.rank, HangCause.MISMATCH, odd, witness)
        for heads in self._heads.values():
            call = heads[0]
            other = self._counterpart(call) if call.number is None else None
            if other and other == self._heads[other.rank][0] and other.payload != call.payload:
                yield Culprit(call.rank, HangCause.MISMATCH, call, other)

    def _device_stopped(self, mismatches: list[Culprit]) -> Iterator[Culprit]:
        """Ranks still in a collective that others have left, or with a call that never starts."""
        mismatched = {(each.call.group, each.call.number) for each in mismatches}
        for rank, heads in self._heads.items():
            left = []
            # Unnamed counters may be another group's, so they must agree about its first call.
            is_passed = heads[-1].number is not None and bool(self._collective(heads[-1]).done)
            for calls in self._by_rank[rank].collectives.values():
                for call in [call for call in calls.values() if call.is_open][:2]:
                    collective = self._collective(call)
                    elsewhere = collective.absent + collective.missing
                    is_last = len(collective.open) == 1 and not elsewhere
                    is_proof = collective.synchronizes or (is_last and call == heads[0])
                    is_seen = is_passed or any(peer in collective.calls for peer in collective.done)
                    is_proof &= is_seen and (call.group, call.number) not in mismatched
                    if collective.done and is_proof:
                        left.append((call, collective))
            # A device that dies inside a collective can keep most of its group there.
            if len(left) > 1 or any(len(m.open) <= len(m.done) for _, m in left):
                call, collective = min(left, key=lambda pair: pair[0].start_ns or 0)
                peer = collective.done[0]
                witness = collective.calls.get(peer) or call._replace(rank=peer, event=None)
                yield Culprit(rank, HangCause.DEVICE_STOPPED, call, witness)
            elif self._is_timed and (waiter := self._unstarted_call(rank)):
                yield Culprit(rank, HangCause.DEVICE_STOPPED, *waiter)

    def _unstarted_call(self, rank: int) -> tuple[FlightCall, FlightCall] | None:
        """A rank's call that could start and has not, and a peer's running call that awaits it."""
        heads = self._heads[rank]
        for at, call in enumerate(heads):
            if call.state != "scheduled":
                continue
            if call.number is None:
                others = list(filter(None, [self._counterpart(call)]))
            else:
                others = list(self._collective(call).calls.values())
            for other in others:
                if other.state == "started" and self._has_passed(other, heads[:at]):
                    return call, other
            break
        return None

    def _has_passed(self, call: FlightCall, p2p_calls: list[FlightCall]) -> bool:
        """Whether the call's rank came to it with the same sends and receives still open.

        If so, they are ones that the program does not wait for there.
        """
        calls = self._by_rank[call.rank].open_calls
        before = {(each.operation, each.p2p_number) for each in calls[: calls.index(call)]}
        return all((each.operation, each.p2p_number) in before for each in p2p_calls)

    def _never_entered(self) -> Iterator[Culprit]:
        """Ranks that others wait for, though they wait for nothing themselves."""
        calls = [*self._head_collectives]
        # A second culprit may only hold up calls that queue behind the first one's.
        for group, last in self._last_numbers.items():
            ahead = self._by_rank[max(last, key=last.__getitem__)].collectives[group]
            if (furthest := ahead[max(ahead)]).is_open:
                calls.append(furthest)
        for call in calls:
            collective = self._collective(call)
            waiters = [each for each in collective.calls.values() if each.is_open]
            for rank in collective.absent:
                own = self._heads.get(rank, [])
                if self._by_rank[rank].has_unlisted_calls or (own and own[-1].number is not None):
                    continue
                if waiter := next((w for w in waiters if self._has_passed(w, own)), None):
                    yield Culprit(rank, HangCause.NEVER_ENTERED, waiter)
        for call in chain.from_iterable(self._heads.values()):
            peer = self._peer_record(call)
            if peer and peer.rank not in self._heads and not peer.has_unlisted_calls:
                yield Culprit(peer.rank, HangCause.NEVER_ENTERED, call)

    def _without_dump(self) -> Iterator[Culprit]:
        """Ranks with no dump, if they are few and are all that some call waits for."""
        missing = self._records.missing
        if len(missing) > len(self._by_rank):
            return
        firsts = [heads[0] for heads in self._heads.values()]
        every = [call for heads in self._heads.values() for call in heads]
        for calls in (firsts, every):
            waiting = [call for call in calls if (own := self._awaited(call)) and own <= missing]
            found = {rank: call for call in reversed(waiting) for rank in self._awaited(call)}
            if found:
                yield from (Culprit(rank, HangCause.NO_DUMP, call) for rank, call in found.items())
                return

    def _cycle_culprits(self, cycle: list[FlightCall]) -> list[Culprit]:
        """The culprits of a cycle that leads through sends or receives."""
        ranks = {call.rank for call in cycle}
        unanswered = {
            call.peer: call
            for call in cycle
            if call.peer is not None and call.peer in ranks and not self._counterpart(call)
        }
        idle = [rank for rank in unanswered if self._heads[rank][-1].number is None]
        if len(unanswered) == 1 and idle:
            # All others have issued their side, and this one has only posted a transfer early.
            return [Culprit(idle[0], HangCause.NEVER_ENTERED, unanswered[idle[0]])]
        heads = [self._heads[rank] for rank in ranks]
        if self._is_timed or all(len(own) == 1 or own[-1].number is None for own in heads):
            return list(_deadlocked(cycle))
        # A device that has stopped behind an early receive would look the same.
        return []

    def _find_sinks(self, culprits: set[int]) -> tuple[list[list[FlightCall]], list[FlightCall]]:
        """The cycles that lead to no culprit, and the calls that wait for no rank."""
        # A collective is a node of its own, or a large group would have an edge for each pair.
        edges: dict[object, list[object]] = {rank: [] for rank in self._by_rank}
        for rank, heads in self._heads.items():
            for call in heads if rank not in culprits else ():
                if call.number is None:
                    edges[rank] += self._awaited(call) & self._by_rank.keys()
                    continue
                key = (call.group, call.number)
                if key not in edges:
                    edges[key] = list(self._laggards_of(call) & self._by_rank.keys())
                if edges[key]:
                    edges[rank].append(key)
        cycles = []
        stalled = []
        for component in sink_components(edges):
            ranks = sorted(node for node in component if isinstance(node, int))
            calls = [
                self._blocked_in(self._heads[rank])
                for rank in ranks
                if rank in self._heads and rank not in culprits
            ]
            is_one_call = len({(call.group, call.number) for call in calls}) == 1
            if len(calls) > 1 and not (is_one_call and calls[0].number is not None):
                is_certain = all(len(self._heads[rank]) == 1 for rank in ranks)
                cycles.append(calls if is_certain else [self._heads[rank][0] for rank in ranks])
            else:
                stalled += [call for call in calls if not self._awaited(call) - set(ranks)]
        return cycles, sorted(stalled, key=lambda call: (call.number is None, call.rank))


def _signature(call: FlightCall) -> tuple[object, ...]:
    return call.operation, None if call.operation in _UNEVEN_OPERATIONS else call.payload


def _minority(calls: list[FlightCall], key: Callable[[FlightCall], object]) -> list[FlightCall]:
    """The calls whose key is not the commonest. All of them, if two keys are equally common."""
    counts = Counter(map(key, calls)).most_common(2)
    if len(counts) < 2:
        return []
    if counts[0][1] == counts[1][1]:
        return calls
    return [call for call in calls if key(call) != counts[0][0]]


def _deadlocked(cycle: list[FlightCall]) -> Iterator[Culprit]:
    """Of ranks that wait for each other, those that are in another call than the majority."""
    position = {c: (c.group, c.rank if c.number is None else -c.number) for c in cycle}
    for call in _minority(cycle, position.get):
        witness = next(other for other in cycle if position[other] != position[call])
        yield Culprit(call.rank, HangCause.DEADLOCK, call, witness)
