"""Explains a hung job in words: who stopped it, where, and what to look at."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone

from steplens.analysis.distributed.flight_records import FlightCall, flight_records
from steplens.analysis.distributed.hangs import Culprit, Hang, HangCause, find_hang
from steplens.analysis.findings import HUNG_COLLECTIVE, MAX_EVIDENCE, Evidence, Finding
from steplens.core.numbers import format_numbers
from steplens.core.records import dataclass
from steplens.core.units import plural
from steplens.store.dataset import Dataset

_MAX_SENTENCES = 4
# An earlier time is a count of entries, from a dump that has no clock.
_MIN_DATE_NS = 10**18
_TIMING = "With TORCH_NCCL_ENABLE_TIMING=1 a dump shows which calls have started."
_FIXES = {
    HangCause.MISMATCH: "Make every rank call the same collective with the same sizes and types.",
    HangCause.DEVICE_STOPPED: "Look in that rank's log for a CUDA error or a kernel that never "
    "ends, and in its node's dmesg for an Xid.",
    HangCause.NEVER_ENTERED: "Look at what that rank's host did next, with py-spy or in its log: a "
    "branch or an exception that only it took, a lock, or a loader that ran dry.",
    HangCause.DEADLOCK: "Make all ranks issue their collectives, sends and receives in one order.",
    HangCause.NO_DUMP: "Look in that rank's log for a crash or a kill. If it has a dump, pass it.",
}


@dataclass(frozen=True)
class HangReport:
    """The text of a finding about a hang, and the calls that show it."""

    title: str
    detail: str
    fix: str
    evidence: list[FlightCall]


def hang_findings(dataset: Dataset) -> Iterator[Finding]:
    """The one finding about the flight records of a hung job, if any rank has an open call."""
    hang = find_hang(flight_records(dataset))
    if not (report := describe_hang(hang, dataset.origin_ns)):
        return
    parts = {(part.rank, part.capture): part for part in dataset.parts}
    calls = [call for call in report.evidence if call.event is not None][:MAX_EVIDENCE]
    evidence = []
    for call in calls:
        events = parts[call.rank, call.capture].load().events
        item = Evidence.of(call.rank, call.capture, events, call.event or 0)
        evidence.append(replace(item, step=None))
    yield Finding(
        kind=HUNG_COLLECTIVE,
        title=report.title,
        recoverable_ns=0,
        share=0,
        detail=report.detail,
        evidence=tuple(evidence),
        source=calls[0].line if calls else None,
        fix=report.fix,
        ranks=tuple(culprit.rank for culprit in hang.culprits) or None,
    )


def describe_hang(hang: Hang, origin_ns: int) -> HangReport | None:
    """Explains a hang in words, or gives None if no rank has an open call.

    `origin_ns` is the trace's clock at time 0 of the calls.
    """
    if not hang.culprits:
        return _describe_without_culprit(hang)
    groups: dict[tuple[HangCause, str, str], list[Culprit]] = defaultdict(list)
    for culprit in hang.culprits:
        groups[culprit.cause, str(culprit.call), _describe_culprit(hang, culprit)].append(culprit)
    sentences = [
        f"{_name_ranks([culprit.rank for culprit in group])}: {what}."
        for (_, _, what), group in list(groups.items())[:_MAX_SENTENCES]
    ]
    if omitted := sum(map(len, list(groups.values())[_MAX_SENTENCES:])):
        sentences.append(f"And {plural(omitted, 'more rank')}; steplens ranks lists each.")
    blamed = {culprit.rank for culprit in hang.culprits}
    if blocked := hang.waits_in.keys() - blamed:
        verb = "waits" if len(blocked) == 1 else "wait"
        sentences.append(f"In all, {plural(len(blocked), 'other rank')} {verb} behind that.")
    if missing := hang.records.missing - blamed:
        subject = _name_ranks(sorted(missing))
        sentences.append(f"{subject} left no dump, so may be at fault as well.")
    issued = [origin_ns + c.call.start_ns for c in hang.culprits if c.call.start_ns is not None]
    if issued and min(issued) >= _MIN_DATE_NS:
        date = datetime.fromtimestamp(min(issued) // 10**9, timezone.utc)
        sentences.append(f"The call was issued at {date:%Y-%m-%d %H:%M:%S} UTC.")
    causes = dict.fromkeys(culprit.cause for culprit in hang.culprits)
    last_calls = [_last_call(hang, culprit) for culprit in hang.culprits]
    others = [call for culprit in hang.culprits for call in (culprit.call, culprit.witness)]
    return HangReport(
        title=_title(hang.culprits),
        detail=" ".join(sentences),
        fix=" ".join(_FIXES[cause] for cause in causes),
        evidence=[call for call in dict.fromkeys([*last_calls, *others]) if call],
    )


def _name_ranks(ranks: list[int]) -> str:
    """As in `Rank 3`, `Ranks 3 and 5` or `Ranks 0-7`."""
    if len(ranks) == 2:
        return f"Ranks {ranks[0]} and {ranks[1]}"
    return f"{'Rank' if len(ranks) == 1 else 'Ranks'} {format_numbers(ranks)}"


def _where(call: FlightCall) -> str:
    return f" at {call.line}" if call.line else ""


def _title(culprits: list[Culprit]) -> str:
    subject = _name_ranks([culprit.rank for culprit in culprits])
    if len({culprit.cause for culprit in culprits}) > 1:
        return f"{subject} stopped the job"
    first = culprits[0]
    is_one = len(culprits) == 1
    is_one_call = len({(culprit.call.group, culprit.call.number) for culprit in culprits}) == 1
    call = str(first.call) if is_one or (is_one_call and first.call.number is not None) else None
    match first.cause:
        case HangCause.MISMATCH:
            usual = first.witness if call and first.call.number is not None else call
            return f"{subject} entered {usual or 'a call'} with another operation or other sizes"
        case HangCause.DEVICE_STOPPED:
            whose = "its device stands" if is_one else "their devices stand"
            where = f" at {call}" if call else ""
            return f"{subject} stopped the job: {whose} still{where}"
        case HangCause.NEVER_ENTERED if first.call.number is None and is_one:
            return f"{subject} never answered rank {first.call.rank}'s {first.call.operation}"
        case HangCause.NEVER_ENTERED:
            return f"{subject} never entered {call or 'calls that others wait in'}"
        case HangCause.DEADLOCK:
            return (
                f"{subject} deadlocked the job, with calls in another order than the other side's"
            )
        case HangCause.NO_DUMP:
            return f"{subject} left no dump, and the others wait for {'it' if is_one else 'them'}"


def _last_call(hang: Hang, culprit: Culprit) -> FlightCall | None:
    """The call that the culprit is stuck in, or else the last one that it made."""
    if culprit.call.rank == culprit.rank:
        return culprit.call
    record = hang.records.by_rank.get(culprit.rank)
    return record.calls[-1] if record and record.calls else None


def _describe_culprit(hang: Hang, culprit: Culprit) -> str:
    call = culprit.call
    other = culprit.witness or call
    match culprit.cause:
        case HangCause.MISMATCH:
            return (
                f"called {call.operation} on {call.inputs}{_where(call)}, where rank {other.rank} "
                f"called {other.operation} on {other.inputs}"
            )
        case HangCause.DEVICE_STOPPED if other.state == "started" and other.event is not None:
            return f"issued {call}{_where(call)} but never started it, while rank {other.rank} has"
        case HangCause.DEVICE_STOPPED:
            return f"still in {call}{_where(call)}, which rank {other.rank} has finished"
        case HangCause.DEADLOCK:
            return f"in {call}{_where(call)}, while rank {other.rank} is in {other}{_where(other)}"
        case HangCause.NO_DUMP:
            return f"no dump here, and rank {call.rank} waits in {call}{_where(call)}"
        case HangCause.NEVER_ENTERED:
            last = _last_call(hang, culprit)
            where = "no open call"
            if last:
                where = f"last {'issued' if last.is_open else 'finished'} {last}{_where(last)}"
            verb = "gave up on" if call.state == "failed" else "waits in"
            return f"{where}, while rank {call.rank} {verb} {call}{_where(call)}"


def _describe_without_culprit(hang: Hang) -> HangReport | None:
    """Explains a job that waits although the dumps show no rank to be at fault."""
    records = hang.records
    waiting = list(hang.waits_in.values())
    if hang.outdated and (waiting or any(r.hides_failures for r in records.by_rank.values())):
        return HangReport(
            title="The dumps are of different moments, so they name no culprit",
            detail=f"{_name_ranks(hang.outdated)}: the dump stops before a collective that has "
            "ended on others. Either the job went on after that dump, or the others gave up "
            "waiting.",
            fix="Dump all ranks while the job hangs, as TORCH_NCCL_DUMP_ON_TIMEOUT=1 does.",
            evidence=waiting,
        )
    if not waiting:
        unnamed = [rank for rank, record in records.by_rank.items() if record.has_unlisted_calls]
        if not unnamed:
            return None
        return HangReport(
            title="Calls are open, but the dumps do not list them",
            detail=f"{_name_ranks(unnamed)}: pg_status counts more calls issued than finished.",
            fix="Dump with includeCollectives=True, and TORCH_FR_BUFFER_SIZE above 0.",
            evidence=[],
        )
    if hang.cycles and not hang.stalled and not records.missing:
        first = hang.waits_in[hang.cycles[0][0]]
        return HangReport(
            title=f"{_name_ranks(hang.cycles[0])} wait for each other, or one's device has stopped",
            detail=f"Rank {first.rank} waits in {first}{_where(first)}. The dumps do not show "
            "whether these ranks wait for their open sends and receives, or have passed them.",
            fix=f"Check the order of those ranks' sends and receives, and their GPUs. {_TIMING}",
            evidence=[hang.waits_in[rank] for rank in hang.cycles[0]],
        )
    if not hang.stalled:
        awaited = sorted(set().union(*hang.waits_for.values()))
        missing = sorted(records.missing.intersection(awaited))
        return HangReport(
            title="The job waits, but these dumps do not show who stopped it",
            detail=f"{_name_ranks([waiting[0].rank])} waits in {waiting[0]}{_where(waiting[0])}."
            + (f" {_name_ranks(missing)} may be waited for, and left no dump." if missing else ""),
            fix="Pass the dumps of all ranks, with no --rank.",
            evidence=waiting,
        )
    first = hang.stalled[0]
    places = {(call.group, call.number) for call in hang.stalled}
    inside = sorted(call.rank for call in hang.stalled)
    more = f", or in {plural(len(places) - 1, 'other such call')}" if len(places) > 1 else ""
    title = f"Every rank entered {first}, and it has not finished"
    if first.number is None:
        title = f"A send or receive of group {first.group.name} has not finished"
    return HangReport(
        title=title,
        detail=f"{_name_ranks(inside)}: still in it{_where(first)}{more}, and waiting for no "
        "other rank. A dump of a running job looks the same.",
        fix="If the job hangs, suspect those ranks' GPUs and links: see NCCL_DEBUG=INFO and dmesg. "
        + _TIMING,
        evidence=hang.stalled,
    )
