"""Captures that cannot be trusted."""

import numpy as np

from steplens.analysis.diagnoses.rule import Candidate, RuleContext, diagnosis
from steplens.core.arrays import Ints
from steplens.core.units import US, format_time
from steplens.store.capture import CaptureInfo

_ONE_IN = 100
_CLOCK_ERROR = 5 * US
_EVENT_CAP = 1_000_000
_WORTH_TELLING = 0.05


def _early(subject: RuleContext) -> Ints:
    """Work that starts before its launch, if there is enough to mean that the clocks differ."""
    events, work = subject.events, subject.timeline.streams.rows
    work = work[events.launch[work] >= 0]
    early = work[events.start_ns[work] + _CLOCK_ERROR < events.start_ns[events.launch[work]]]
    return early if len(early) * _ONE_IN > len(work) else early[:0]


def _lost(subject: RuleContext) -> Ints:
    """The launches with no kernel, if they make the steps incomplete."""
    lost, work = subject.timeline.lost_launches, subject.timeline.streams.rows
    return lost if len(lost) * _ONE_IN > len(lost) + len(work) else lost[:0]


def _info(subject: RuleContext) -> CaptureInfo:
    rank, capture = subject.timeline.rank, subject.timeline.capture
    parts = subject.comparison.job.dataset.parts
    return next(part.info for part in parts if (part.rank, part.capture) == (rank, capture))


def _was_slowed(subject: RuleContext) -> bool:
    return any(note.kind == "profiler_overhead" for note in _info(subject).notes)


def _about_the_file(subject: RuleContext) -> list[str]:
    info = _info(subject)
    noted = {note.kind for note in info.notes}
    problems = {
        "the file stops short": "truncated" in noted and not subject.timeline.steps.complete.all(),
        "the events stop at the exporter's cap": "event_cap" in noted,
        "many ops were dropped": "ops_missing" in noted,
        "there are exactly a million events, which may be a cap": _EVENT_CAP
        in (info.entries, len(subject.excerpt.whole.events)),
    }
    return [problem for problem, applies in problems.items() if applies]


def falsifies_gaps(subject: RuleContext) -> bool:
    """Whether idle time, and the host's part in it, may not be real."""
    return bool(len(_lost(subject)) or len(_early(subject)) or _about_the_file(subject))


@diagnosis
def unreliable_capture(subject: RuleContext) -> Candidate | None:
    lost, early, streams = _lost(subject), _early(subject), subject.timeline.streams
    blind = streams.blind_until - subject.excerpt.start
    unseen = streams.rows[streams.start == streams.blind_until]
    unseen = unseen if subject.per_step(blind) > _WORTH_TELLING * subject.step_ns else unseen[:0]
    problems = [
        *[f"{len(lost):,} launches have no kernel"] * bool(len(lost)),
        *[f"{len(early):,} kernels start before their launch"] * bool(len(early)),
        *_about_the_file(subject),
        *["the profiler made the steps much slower"] * _was_slowed(subject),
        *[f"for its first {format_time(blind)} the device ran older work that is not in it"]
        * bool(len(unseen)),
    ]
    if not problems:
        return None
    withheld = " Verdicts that rest on idle time are withheld." * falsifies_gaps(subject)
    return Candidate(
        title="The capture is unreliable: some of its idle time is not real",
        detail=f"In this capture, {'; '.join(problems)}.{withheld}",
        fix="Record again with a warm-up step, fewer active steps and no stacks.",
        evidence=np.concatenate([lost, early, unseen]),
        size_ns=len(lost) + len(early),
        is_warning=True,
    )
