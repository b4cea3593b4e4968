"""Where a typical step goes, on each rank and device, and what the other steps add."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from steplens.analysis.breakdown import DETAILS, FIGURES, PARTS, PHASES, Breakdown, break_down
from steplens.analysis.diagnose import review
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.findings import Finding
from steplens.analysis.sampling import QUICK
from steplens.analysis.selection import (
    counted,
    counted_alone,
    in_steps,
    main_kind,
    of_kind,
    time_by_kind,
    typical,
    usable,
)
from steplens.analysis.spans import SpanTree
from steplens.core.arrays import Flags, Ints, sums
from steplens.core.intervals import Intervals
from steplens.core.notes import Note
from steplens.core.numbers import NumberSet, natural_key
from steplens.store.capture import FLIGHT_RECORD, MONITOR_LOG, Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, KERNELS, PAUSE, Kind, Steps, StepSource, among

_TOP = 5
_FINDINGS = 3
_NOTES_KEPT = ("sampled", "last_steps", "findings_skipped")

StepFigures = dict[str, int | None]
"""`step_ns`, and each of `FIGURES`, as means over some steps."""


@dataclass(frozen=True)
class RankSummary:
    rank: int
    device: str
    device_name: str | None
    captures: int
    events: int
    kernels: int
    steps: int
    complete_steps: int
    step_source: str | None
    step_kind: str | None
    step_ns: int | None
    """The median of the steps that count: the complete ones of the kind that takes most time."""
    min_step_ns: int | None
    max_step_ns: int | None
    device_busy_ns: int | None
    comm_ns: int | None
    exposed_comm_ns: int | None
    mean: StepFigures
    """Over the steps that count."""
    typical: StepFigures
    """Over those within 15% of their lower median."""

    def flat(self) -> dict[str, object]:
        found = dict(vars(self))
        for group in ("mean", "typical"):
            found |= {f"{group}_{name}": value for name, value in found.pop(group).items()}
        found["step_kind"] = found.pop("step_kind")
        return found


@dataclass(frozen=True)
class KindSummary:
    kind: str | None
    steps: int
    """On the rank that has the most."""
    step_ns: int
    """The length of a typical one; for pauses, their mean."""
    share: float
    """Of the time in all steps and pauses."""


@dataclass(frozen=True)
class OtherSteps:
    """The steps of the main kind that are not typical."""

    steps: int
    """On the rank that has the most."""
    share: float
    """Of the time in all steps of that kind."""
    mean: StepFigures
    longest: int
    """The number of the longest."""
    are_first: bool
    """Each is the first of its capture."""


@dataclass(frozen=True)
class TopItem:
    """A kernel, or on a CPU-only run an op by its self time."""

    name: str
    per_step_ns: int


@dataclass(frozen=True)
class Overview:
    path: str
    ranks: tuple[RankSummary, ...]
    first_job: tuple[int, ...] | None
    """If several jobs ran at once, the ranks of the one that all but `ranks` describes."""
    kind: str | None
    """The kind of step that takes the most time."""
    typical: StepFigures
    """The typical step of that kind, over all ranks."""
    others: OtherSteps | None
    kinds: tuple[KindSummary, ...]
    top: tuple[TopItem, ...]
    findings: tuple[Finding, ...]
    notes: tuple[Note, ...]
    format: str
    is_modelled: bool


@dataclass(frozen=True)
class _Share:
    """One capture's small contribution to one row."""

    rank: int
    job: int
    device: str
    device_name: str | None
    entries: int
    kernels: int
    steps: Steps
    per_step: dict[str, Ints]
    totals: dict[str, int]
    time_by_name: Counter[str]
    named_steps: int
    """How many typical steps of its own `time_by_name` is the total of."""


_Chosen = list[tuple[_Share, Flags]]
"""Some steps of some captures."""


def summarize(dataset: Dataset) -> Overview:
    dataset = dataset.keeping_tables()
    job, found = Job.along_with(dataset, partial(_of_capture, dataset.steps))
    shares = [share for own in found for share in own]
    flags = counted([share.steps for share in shares], [share.rank for share in shares])
    by_row: dict[tuple[int, str], _Chosen] = defaultdict(list)
    for share, own in zip(shares, flags, strict=True):
        by_row[share.rank, share.device].append((share, own))
    rows = [by_row[key] for key in sorted(by_row, key=lambda k: (k[0], natural_key(k[1])))]

    leading = [row for row in rows if any(share.totals and own.any() for share, own in row)] or rows
    # Jobs or engines that ran at once are never averaged, so the first speaks for itself.
    leading = [row for row in leading if row[0][0].job == leading[0][0][0].job]
    kind = main_kind([share.steps for row in leading for share, _ in row])
    main = [(share, own & of_kind(share.steps, kind)) for row in leading for share, own in row]
    usual = _typical(main)
    diagnosis = review(Comparison(job), QUICK)
    info = dataset.parts[0].info
    return Overview(
        path=dataset.path,
        ranks=tuple(map(_merge, rows)),
        first_job=_ranks_of(leading) if len(dataset.jobs) > 1 else None,
        kind=kind,
        typical=_means(usual),
        others=_others(main, usual),
        kinds=_kinds([share for row in leading for share, _ in row]),
        top=() if info.format in (MONITOR_LOG, FLIGHT_RECORD) else _top(main),
        findings=diagnosis.findings[:_FINDINGS],
        notes=tuple(note for note in diagnosis.notes.templates() if note.kind in _NOTES_KEPT),
        format=info.format,
        is_modelled=info.is_modelled,
    )


def _of_capture(chosen: NumberSet | None, part: Part, tables: Tables) -> list[_Share]:
    events, shares = tables.events, []
    for row, each in enumerate(break_down(tables, chosen)):
        work = events.work_on(tables.tracks, each.device)
        kernels = work[
            among(events.kind.take(work), *KERNELS) & in_steps(events.step[work], chosen)
        ]
        own = counted_alone(each.steps)
        named = own.step[typical(own.duration_ns)]
        shares.append(
            _Share(
                rank=part.rank,
                job=part.job,
                device=each.device,
                device_name=tables.devices.name[row],
                entries=part.info.entries,
                kernels=len(kernels),
                steps=each.steps,
                per_step={"step_ns": each.steps.duration_ns, **each.figures},
                totals=_totals(each, whole_capture=chosen is None),
                time_by_name=_time_by_name(tables, each.device, kernels, named),
                named_steps=len(named),
            )
        )
    return shares


def _totals(breakdown: Breakdown, whole_capture: bool) -> dict[str, int]:
    def length(time: Intervals) -> int:
        steps = breakdown.steps
        return (
            time.length
            if whole_capture
            else int(time.length_within(steps.start_ns, steps.end_ns).sum())
        )

    if not (activity := breakdown.activity):
        return {}
    return {
        "device_busy_ns": length(activity.busy),
        "comm_ns": length(activity.communication.time),
        "exposed_comm_ns": length(activity.compute_or_communication)
        - length(activity.compute.time),
    }


def _time_by_name(tables: Tables, device: str, kernels: Ints, steps: Ints) -> Counter[str]:
    events = tables.events
    rows, time = kernels, events.duration_ns.take(kernels)
    if device == HOST:
        tree = SpanTree.of(tables)
        kinds = events.kind.take(tree.rows)
        # Other spans are a runtime's plumbing if there are ops, and else all there is.
        is_work = kinds == (Kind.OP if (kinds == Kind.OP).any() else Kind.SPAN)
        rows, time = tree.rows[is_work], tree.self_host_ns[is_work]
    wanted = np.isin(events.step.take(rows), steps)
    totals = sums(events.name.codes.take(rows[wanted]), time[wanted], len(events.name.values))
    return Counter(
        {events.name.values[code]: int(totals[code]) for code in np.flatnonzero(totals).tolist()}
    )


def _ranks_of(rows: Sequence[_Chosen]) -> tuple[int, ...]:
    return tuple(sorted({share.rank for row in rows for share, _ in row}))


def _lengths(chosen: _Chosen) -> Ints:
    return np.concatenate([share.steps.duration_ns[own] for share, own in chosen])


def _typical(chosen: _Chosen) -> _Chosen:
    sizes = np.cumsum([np.count_nonzero(own) for _, own in chosen])
    found = []
    for (share, own), kept in zip(chosen, np.split(typical(_lengths(chosen)), sizes), strict=False):
        flags = own.copy()
        flags[own] = kept
        found.append((share, flags))
    return found


def _means(chosen: _Chosen) -> StepFigures:
    chosen = [(share, own) for share, own in chosen if own.any()]
    count = sum(int(own.sum()) for _, own in chosen)
    totals = {
        name: sum(sum(share.per_step[name][own].tolist()) for share, own in chosen)
        for name in ("step_ns", *FIGURES)
        if chosen and all(name in share.per_step for share, _ in chosen)
    }
    # Only one stage of a pipeline may load data, and the others then wait for no loader.
    for name in ("input_wait_ns", "input_ns"):
        known = [share.per_step[name][own] for share, own in chosen if name in share.per_step]
        if known and len({share.rank for share, _ in chosen}) > 1:
            totals[name] = sum(sum(each.tolist()) for each in known)
    mean: StepFigures = dict.fromkeys(("step_ns", *FIGURES))
    for names in (["step_ns"], PARTS, PHASES, *([name] for name in DETAILS)):
        mean |= _means_that_add_up(totals, names, count)
    return mean


def _means_that_add_up(totals: Mapping[str, int], names: Iterable[str], count: int) -> StepFigures:
    """Rounds the running total rather than each part, so no nanosecond goes missing."""
    known = [name for name in names if name in totals]
    running = accumulate((totals[name] for name in known), initial=0)
    edges = [total // count for total in running] if known else []
    return {name: high - low for name, (low, high) in zip(known, pairwise(edges), strict=True)}


def _merge(row: _Chosen) -> RankSummary:
    shares = [share for share, _ in row]
    totals = {
        name: sum(s.totals[name] for s in shares) if all(s.totals for s in shares) else None
        for name in ("device_busy_ns", "comm_ns", "exposed_comm_ns")
    }
    lengths = _lengths(row).tolist()
    middle = (
        (statistics.median_low(lengths) + statistics.median_high(lengths)) // 2 if lengths else None
    )
    described = [share.steps.take(np.flatnonzero(own)) for share, own in row if own.any()]
    sources = Counter(code for steps in described for code in steps.source.tolist())
    return RankSummary(
        rank=shares[0].rank,
        device=shares[0].device,
        device_name=shares[0].device_name,
        captures=len(shares),
        events=sum(share.entries for share in shares),
        kernels=sum(share.kernels for share in shares),
        steps=sum(int((~share.steps.is_pause).sum()) for share in shares),
        complete_steps=sum(int((s.steps.complete & ~s.steps.is_pause).sum()) for s in shares),
        step_source=StepSource(sources.most_common(1)[0][0]).name.lower() if sources else None,
        step_kind=described[0].kind[0] if described else None,
        step_ns=middle,
        min_step_ns=min(lengths, default=None),
        max_step_ns=max(lengths, default=None),
        mean=_means(row),
        typical=_means(_typical(row)),
        **totals,
    )


def _most_on_a_rank(chosen: _Chosen) -> int:
    counts = Counter[tuple[int, str]]()
    for share, own in chosen:
        counts[share.rank, share.device] += int(own.sum())
    return max(counts.values())


def _others(main: _Chosen, usual: _Chosen) -> OtherSteps | None:
    others = [(share, own & ~kept) for (share, own), (_, kept) in zip(main, usual, strict=True)]
    if not (lengths := _lengths(others)).any():
        return None
    numbers = np.concatenate([share.steps.step[own] for share, own in others])
    return OtherSteps(
        steps=_most_on_a_rank(others),
        share=float(lengths.sum(dtype=float) / _lengths(main).sum(dtype=float)),
        mean=_means(others),
        longest=int(numbers[lengths.argmax()]),
        are_first=not any(own[1:].any() for _, own in others),
    )


def _kinds(shares: Sequence[_Share]) -> tuple[KindSummary, ...]:
    """The kind that takes the most time first, and pauses last."""
    captures = [share.steps for share in shares]
    flags = [own | steps.is_pause for steps, own in zip(captures, usable(captures), strict=True)]
    time, found = time_by_kind(captures, flags), []
    for kind in sorted(time, key=lambda kind: (kind == PAUSE, -time[kind])):
        chosen = [(s, own & of_kind(s.steps, kind)) for s, own in zip(shares, flags, strict=True)]
        lengths = _lengths(chosen if kind == PAUSE else _typical(chosen)).tolist()
        share = time[kind] / (time.total() or 1)
        found.append(
            KindSummary(kind, _most_on_a_rank(chosen), sum(lengths) // len(lengths), share)
        )
    return tuple(found)


def _top(main: _Chosen) -> tuple[TopItem, ...]:
    time, steps = Counter[str](), 0
    for share, own in main:
        if own.any():
            time.update(share.time_by_name)
            steps += share.named_steps
    largest = sorted(time.items(), key=lambda item: (-item[1], item[0]))[:_TOP]
    return tuple(TopItem(name, total // steps) for name, total in largest)
