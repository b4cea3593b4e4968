"""Runs every rule, prices each fix with the replay, and ranks what is worth telling."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import numpy as np

from steplens.analysis.allocations import MIN_STEPS
from steplens.analysis.diagnoses import (
    allocator,
    capture,
    communication,
    first_use,
    kernels,
    launching,
    matmuls,
    pipeline,
    ranks,
    stalls,
    syncs,
)
from steplens.analysis.diagnoses.rule import (
    IDLE_TIME_RULES,
    Candidate,
    Rule,
    RuleContext,
)
from steplens.analysis.diagnoses.rule import RULES as RULES
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.findings import Evidence, Finding, Review, most_telling
from steplens.analysis.observed import observed
from steplens.analysis.profiler_options import way_to
from steplens.analysis.replay.scene import Changes, Scene
from steplens.analysis.sampling import QUICK, THOROUGH, Budget, Sample
from steplens.analysis.selection import TYPICAL_WITHIN, typical_ns
from steplens.analysis.stacks import stack_of
from steplens.core.notes import Notes
from steplens.core.units import format_share, format_time
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.store.dataset import Dataset
from steplens.store.schema import FRAMES, Kind
from steplens.taxonomy.stacks import source_line
from steplens.taxonomy.tags import Tag

# Importing a module registers its rules. Findings that are worth the same come in this order.
_TOPICS = (
    *(capture, ranks, stalls, syncs, launching, first_use),
    *(communication, pipeline, matmuls, kernels, allocator),
)
_WORTH_TELLING = 0.02
# A rank is among those affected if it has this share of what the worst one has.
_AFFECTED = 0.25
_MUCH = 0.3
# Beyond this, even one step would hold up the summary.
_LARGEST_QUICK_STEP = 4 * QUICK.entries


@dataclass(frozen=True)
class _Case:
    """One rule in one scene."""

    gain_ns: float
    seen: list[tuple[RuleContext, Candidate]]
    """The worst rank first."""
    stall_ns: float = 0
    """The part of the gain that only makes long steps as short as a typical one."""


def diagnose(dataset: Dataset, budget: Budget = THOROUGH) -> Review:
    return review(Comparison(Job.of(dataset.keeping_tables())), budget)


def review(comparison: Comparison, budget: Budget) -> Review:
    job, sample = comparison.job, Sample(comparison, budget)
    if budget == QUICK and sample.entries_per_step > _LARGEST_QUICK_STEP:
        notes = Notes()
        notes.inform("findings_skipped", "steps this large take a while; run diagnose for findings")
        return Review((), None, notes)
    is_dump = job.dataset.parts[0].info.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD)
    notes, whole = (
        Notes() if is_dump else sample.notes(),
        sum(scene.weight for scene in sample.scenes),
    )
    cases: dict[str, list[_Case]] = defaultdict(list)
    step_ns = typical_ns(job.leading_steps) or 0
    for scene in sample.scenes:
        found = Notes()
        subjects = [
            RuleContext(member, scene, sample.comparison, found) for member in scene.members
        ]
        is_doubtful = any(map(capture.falsifies_gaps, subjects))
        for rule in sorted(RULES, key=_rule_order):
            if not (is_doubtful and rule in IDLE_TIME_RULES) and (
                case := _case(rule, scene, subjects, whole, step_ns)
            ):
                cases[rule.__name__].append(case)
        notes.once(found.templates())
    findings = [
        _finding(kind, each, step_ns)
        for kind, each in cases.items()
        if each[0].seen[0][1].is_warning or _share(each, step_ns) >= _WORTH_TELLING
    ]
    findings[:0] = observed(job.dataset, sample.ranks or job.dataset.ranks)
    findings.sort(key=lambda finding: (-finding.recoverable_ns, -finding.share))
    _note_gaps(sample, findings, notes)
    return Review(tuple(findings), step_ns if sample.scenes else None, notes)


def _rule_order(rule: Rule) -> tuple[bool, bool, int]:
    """The check of the capture, then the rules on idle time, then the rest, each by topic."""
    topics = [*(topic.__name__ for topic in _TOPICS), rule.__module__]
    topic = topics.index(rule.__module__)
    return topic > 0, rule not in IDLE_TIME_RULES, topic


def _case(
    rule: Rule, scene: Scene, subjects: list[RuleContext], whole: float, step_ns: int
) -> _Case | None:
    seen = [(subject, suspicion) for subject in subjects if (suspicion := rule(subject))]
    if not seen:
        return None
    seen.sort(key=lambda pair: -pair[1].size_ns)
    if seen[0][1].is_warning:
        return _Case(0, seen)
    limits = [suspicion.at_most_ns for _, suspicion in seen]
    # A limit may come from all the run's steps, and these can be shorter.
    gain = min(limits[0], median(limits), scene.step_ns)
    stall = max(min(gain, scene.step_ns - (1 + TYPICAL_WITHIN) * step_ns), 0)
    if changes := {subject.timeline: [each.change] for subject, each in seen if each.change}:
        is_cut_off = seen[0][1].holds_up_others and len(scene.members) < len(
            seen[0][0].comparison.job.step_counts
        )
        replayed, stall = _gains(scene.without_absent() if is_cut_off else scene, changes, step_ns)
        gain = min(gain, replayed)
    weight = scene.weight / whole
    return _Case(max(gain, 0) * weight, seen, max(min(stall, gain), 0) * weight)


def _gains(scene: Scene, changes: Changes, step_ns: int) -> tuple[float, float]:
    """The gain per step as the mean of the ranks, and the part of it that is won in stalls."""
    replay, gains, stalls = scene.replay(changes), [], []
    for place, timeline in enumerate(scene.timelines):
        own = scene.gains(replay, place)
        excess = timeline.steps.duration_ns - step_ns
        excess[excess < TYPICAL_WITHIN * step_ns] = 0
        gains.append(own.mean())
        stalls.append(np.clip(own, 0, excess).mean())
    return float(np.mean(gains)), float(np.mean(stalls))


def _share(cases: list[_Case], step_ns: int) -> float:
    """Of the typical step, with the stalls that the fix would remove spread over it."""
    whole = step_ns + sum(case.stall_ns for case in cases)
    return min(sum(case.gain_ns for case in cases) / whole, 1) if whole else 0


def _finding(kind: str, cases: list[_Case], step_ns: int) -> Finding:
    gain, best = sum(case.gain_ns for case in cases), max(cases, key=lambda case: case.gain_ns)
    subject, suspicion = best.seen[0]
    timeline, excerpt = subject.timeline, subject.excerpt
    rows = most_telling(suspicion.evidence)
    affected = [
        s.timeline.rank for s, each in best.seen if each.size_ns >= _AFFECTED * suspicion.size_ns
    ]
    stack = stack_of(subject.excerpt.tables, rows[0]) if rows else None
    detail = suspicion.detail
    if gain > step_ns:
        detail += f" Spread over all steps that is {format_time(gain)}, more than a typical one."
    return Finding(
        kind=kind,
        title=suspicion.title,
        recoverable_ns=min(round(gain), step_ns),
        share=_share(cases, step_ns),
        detail=detail,
        evidence=tuple(
            Evidence.of(
                timeline.rank, timeline.capture, excerpt.whole.events, int(excerpt.ids[row])
            )
            for row in rows
        ),
        source=stack and source_line(stack),
        fix=suspicion.fix,
        ranks=tuple(sorted(affected)) if len(affected) < len(subject.scene.members) else None,
    )


def _note_gaps(sample: Sample, findings: list[Finding], notes: Notes) -> None:
    """What the recording lacks, and the option that would add it."""
    job = sample.comparison.job
    if not sample.scenes:
        is_snapshot = job.dataset.parts[0].info.format == MEMORY_SNAPSHOT
        if is_snapshot and len(job.sketches[0].steps) < MIN_STEPS:
            notes.inform("few_steps", f"leaks were not checked; that needs {MIN_STEPS} steps")
        return
    steps = job.sketches[0].steps
    paused = steps.duration_ns[steps.is_pause].sum() / max(steps.duration_ns.sum(), 1)
    if paused >= _WORTH_TELLING and job.dataset.steps is None:
        notes.warn(
            "pauses",
            f"pauses, such as checkpoints, take {format_share(paused)} of the time and are in no "
            "step, so in no finding; see steps",
        )
    excerpt = sample.scenes[0].timelines[0].excerpt
    events, args = excerpt.events, excerpt.tables.args
    notes.extend(job.notes().templates())
    if not (is_pytorch := job.dataset.parts[0].info.format == "pytorch"):
        if not events.has_tag(np.arange(len(events)), Tag.ATEN_OP).any():
            notes.inform(
                "other_framework", "diagnoses that go by PyTorch's op names do not apply here"
            )
    elif not len(ops := events.of_kind(Kind.OP)):
        notes.warn("no_ops", "most diagnoses need host ops" + way_to("ops", job.dataset))
    elif not (args.shapes.take(events.args[ops]).codes >= 0).any():
        notes.warn(
            "no_shapes",
            "alignment, attention and message sizes were not checked in full"
            + way_to("shapes", job.dataset),
        )
    if (
        is_pytorch
        and findings
        and not len(events.of_kind(*FRAMES))
        and not np.any(args.stack.codes >= 0)
    ):
        notes.inform("no_stacks", "findings have no source lines" + way_to("stacks", job.dataset))
    if is_pytorch and not len(excerpt.whole.allocations):
        notes.inform(
            "no_allocations",
            "leaks and spare memory were not checked" + way_to("memory", job.dataset),
        )
    timelines = sample.scenes[0].timelines
    computing = np.mean(
        [t.per_step(a.compute.time.length) for t in timelines for a in t.activities.values()]
    )
    rest = 1 - computing / max(sample.scenes[0].step_ns, 1)
    if rest > _MUCH and sum(finding.share for finding in findings) < rest / 3:
        notes.warn(
            "unexplained",
            f"nothing computes for {format_share(rest)} of the step, and these findings explain "
            "little of that; see idle, path and ranks",
        )
    if len(job.dataset.ranks) == 1 and len(excerpt.tables.collectives):
        notes.inform(
            "one_rank", "slow ranks and links were not checked; pass all ranks, with no --rank"
        )
