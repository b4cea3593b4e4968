"""The step times of a run as one series: its warm-up, its stalls and the error of its mean."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.selection import (
    has_step_kind,
    in_steps,
    main_step_kind,
    time_by_kind,
    usable_steps,
)
from steplens.analysis.step_profile.model import UNKNOWN_BATCH, Batch, group_by
from steplens.core.arrays import (
    MISSING,
    NONE,
    Flags,
    Floats,
    Ints,
    equal_runs,
    group_ids,
    group_medians,
    group_ordinals,
)
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.store.schema import Steps

# A step is an outlier if it is both so many deviations and such a share away from the median.
_MIN_OUTLIER_DEVIATIONS = 4
_MIN_OUTLIER_SHARE = 0.02
_MIN_OUTLIER_SHARE_IF_FEW = 0.5
_MIN_STEPS_TO_JUDGE = 5
# Warm-up fades, so a leading step need only be this fraction as far out.
_MIN_WARM_UP_SCORE = 0.6
# Outliers that are more frequent than this are how the job runs.
_MAX_STALL_SHARE = 0.2
_MAD_TO_DEVIATION = 1.4826
# One run cannot show how runs differ, and more steps do not average that away. Runs are taken to
# differ by this share of the steps' own deviation.
_BETWEEN_RUNS_SHARE = 0.43
# Nor can a few steps show how much each resembles the last, so at least this much is assumed.
MIN_AUTOCORRELATION = 0.7


@dataclass(frozen=True)
class CaptureSteps:
    """The counted steps of one capture, a row per step and device."""

    steps: Steps
    sample: Ints  # The sample that each row is part of.

    def take(self, rows: Ints) -> Self:
        return type(self)(self.steps.take(rows), self.sample[rows])


@dataclass(frozen=True)
class StepSamples:
    """The ranks of a step wait for each other, so one step of all ranks is one sample."""

    captures: list[CaptureSteps]
    devices: Ints  # How many devices each sample has.
    length: Floats  # Its mean length over those, in nanoseconds.
    is_usual: Flags
    is_stall: Flags  # A sample that is neither is warm-up.
    batches: list[Batch]  # Its largest on any device, which sets the pace.

    @classmethod
    def of(cls, job: DistributedJob, rows: list[Ints]) -> Self:
        """The samples of some rows of each capture's steps."""
        chosen = list(zip((each.steps for each in job.summaries), rows, strict=True))
        steps = [every.take(rows) for every, rows in chosen]
        sizes = list(map(len, steps))
        capture = np.repeat([part.capture for part in job.dataset.parts], sizes)
        # Steps are matched by position, since ranks need not number them alike.
        position = [
            group_ordinals(np.where(s.is_pause, NONE, s.device.codes))[rows] for s, rows in chosen
        ]
        sample, firsts = group_ids(capture, np.concatenate(position))
        devices = np.bincount(sample)
        length = np.bincount(sample, np.concatenate([own.duration_ns for own in steps])) / devices
        captures = list(map(CaptureSteps, steps, np.split(sample, np.cumsum(sizes)[:-1])))
        tokens, requests = np.full((2, len(length)), MISSING)
        np.maximum.at(tokens, sample, np.concatenate([own.tokens for own in steps]))
        np.maximum.at(requests, sample, np.concatenate([own.requests for own in steps]))
        tokens, requests = np.maximum([tokens, requests], -1)
        # A step is no stall for having a larger batch.
        batch, examples = group_ids(tokens, requests)
        relative = length / np.maximum(group_medians(batch, length, len(examples)), 1)[batch]
        levelled = relative * np.median(length) if len(examples) > 1 else length
        batches = list(zip(tokens.tolist(), requests.tolist(), strict=True))
        return cls(captures, devices, length, *classify_steps(levelled, capture[firsts]), batches)

    @property
    def known_batches(self) -> list[Batch]:
        """Those of the usual steps and then of the stalls, or none if no step has a known one."""
        rows = np.append(np.flatnonzero(self.is_usual), np.flatnonzero(self.is_stall))
        batches = [self.batches[row] for row in rows.tolist()]
        return batches if any(batch != UNKNOWN_BATCH for batch in batches) else []

    def thinned_to(self, other: Counter[Batch]) -> Self:
        """Leaves out steps until no batch size has a larger share than in the `other` run.

        If both runs are thinned so, they have the same mix. With no size in common, all stay.
        """
        counted = np.flatnonzero(self.is_usual | self.is_stall).tolist()
        rows_by_batch = group_by(counted, self.batches.__getitem__)
        if not (rows_by_batch.keys() & other.keys()):
            return self
        is_kept = np.zeros(len(self.length), bool)
        for batch, rows in rows_by_batch.items():
            count = min(len(rows), math.ceil(len(counted) * other[batch] / other.total()))
            is_kept[[rows[len(rows) * at // count] for at in range(count)]] = True
        if not (self.is_usual & is_kept).any():
            return self
        return replace(self, is_usual=self.is_usual & is_kept, is_stall=self.is_stall & is_kept)

    def weights(self, max_steps: int) -> tuple[Floats, Floats]:
        """Weights of the samples that give the mean of the usual steps, and that with the stalls.

        With more than `max_steps`, one step stands for each group of steps of nearly its length.
        """
        usual, stalls = np.zeros((2, len(self.length)))
        for weights, flags, limit in (
            (usual, self.is_usual, max_steps),
            (stalls, self.is_stall, max_steps // 4),
        ):
            rows = np.flatnonzero(flags)
            rows = rows[np.argsort(self.length[rows], kind="stable")]
            for group in np.array_split(rows, min(max(limit, 1), len(rows))) if len(rows) else ():
                lengths = self.length[group]
                weights[group[np.abs(lengths - lengths.mean()).argmin()]] = len(group)
        return usual / max(usual.sum(), 1), (usual + stalls) / max((usual + stalls).sum(), 1)


def classify_steps(length: Floats, capture: Ints) -> tuple[Flags, Flags]:
    """Which steps are usual, and which are stalls: rare outliers. The others are warm-up."""
    score = _outlier_scores(length)
    is_warm = np.ones(len(length), bool)
    for own in equal_runs(capture):
        is_cold = np.logical_and.accumulate(score[own] > _MIN_WARM_UP_SCORE)
        is_warm[own] = ~is_cold | is_cold.all()
    is_stall = is_warm & (np.abs(score) > 1)
    is_stall &= is_stall.sum() <= _MAX_STALL_SHARE * is_warm.sum()
    return is_warm & ~is_stall, is_stall


def _outlier_scores(length: Floats) -> Floats:
    """Each step's signed distance from the median, on a scale where outliers are beyond 1."""
    if len(length) < 3:
        return np.zeros(len(length))
    middle = np.median(length)
    share = _MIN_OUTLIER_SHARE if len(length) >= _MIN_STEPS_TO_JUDGE else _MIN_OUTLIER_SHARE_IF_FEW
    # The spread of a few steps is often much too small by chance.
    deviations = _MIN_OUTLIER_DEVIATIONS * (1 + _MIN_STEPS_TO_JUDGE / len(length))
    fence = max(deviations * robust_deviation(length), share * middle)
    return np.asarray((length - middle) / (fence or 1))


def robust_deviation(steps: Floats) -> float:
    return float(_MAD_TO_DEVIATION * np.median(np.abs(steps - np.median(steps))))


@cache
def mean_variance_ratio(count: int, autocorrelation: float = MIN_AUTOCORRELATION) -> float:
    """The variance of the mean of `count` steps, as a multiple of the steps' observed variance.

    Steps are modelled as an AR(1) series, which widens the mean's spread and hides part of their
    own. That is one of the ways in which runs differ, so only the larger of the two effects counts.
    """
    lags = np.arange(1, count)
    of_mean = float(1 + 2 * ((1 - lags / count) * autocorrelation**lags).sum()) / count
    return max(of_mean / (1 - of_mean) * (count - 1) / count, 1 / count + _BETWEEN_RUNS_SHARE**2)


def samples_by_kind(job: DistributedJob) -> dict[str | None, StepSamples]:
    """The samples of each kind of step in the first job, the kind that takes most time first."""
    steps = [summary.steps for summary in job.summaries]
    main = main_step_kind(job.first_job_steps)
    counted = [np.isin(s.step, own.step) for s, own in zip(steps, job.first_job_steps, strict=True)]
    found = {main: StepSamples.of(job, _counted_rows(job, counted, main))}
    usable = _usable_steps(job)
    for kind in time_by_kind(steps, usable).keys() - {main}:
        masks = [mask & has_step_kind(own, kind) for own, mask in zip(steps, usable, strict=True)]
        found[kind] = StepSamples.of(job, _counted_rows(job, masks, kind))
    return found


def time_shares(job: DistributedJob) -> dict[str | None, float]:
    """Each kind's share of the time in all steps of the first job."""
    time = time_by_kind([summary.steps for summary in job.summaries], _usable_steps(job))
    return {kind: round(ns / (time.total() or 1), 3) for kind, ns in time.items()}


def _usable_steps(job: DistributedJob) -> list[Flags]:
    """Per capture, the wanted steps of any kind that figures may use."""
    steps = [summary.steps for summary in job.summaries]
    wanted = [in_steps(own.step, job.dataset.steps) & ~own.is_pause for own in steps]
    usable = usable_steps([own.filter(mask) for own, mask in zip(steps, wanted, strict=True)])
    parts = job.dataset.parts
    first_job = next((p.job for p, s in zip(parts, job.first_job_steps, strict=True) if len(s)), 0)
    is_cut = bool(job.truncation_notes().templates())
    for at, mask in enumerate(wanted):
        mask[mask.copy()] = usable[at] & (parts[at].job == first_job)
        if is_cut and len(job.steps[at]):
            # The job has the collective calls of its last steps only.
            mask &= steps[at].step >= job.steps[at].step.min()
    return wanted


def _counted_rows(job: DistributedJob, masks: list[Flags], kind: str | None) -> list[Ints]:
    """Per capture, its complete steps of one kind on measured devices, if the run has any."""
    steps = [summary.steps for summary in job.summaries]
    rows = [
        np.flatnonzero(mask & has_step_kind(own, kind) & ~_ends_early(own))
        for own, mask in zip(steps, masks, strict=True)
    ]
    if not any(map(len, rows)):
        rows = list(map(np.flatnonzero, masks))
    grades = [
        (len(own) > 0, summary.is_measured, bool(summary.steps.complete[own].all()))
        for summary, own in zip(job.summaries, rows, strict=True)
    ]
    best = max(grades)
    return [own if grade == best else own[:0] for own, grade in zip(rows, grades, strict=True)]


def _ends_early(steps: Steps) -> Flags:
    """True for a last step that is short because it lacks the time that follows other markers."""
    found = np.zeros(len(steps), bool)
    following = steps.host_end_ns - steps.host_start_ns - steps.host_ns
    for own in equal_runs(steps.device.codes):
        if (last := own.stop - 1) > own.start:
            lacking = np.median(following[own][:-1]) - following[last]
            shortfall = np.median(steps.duration_ns[own][:-1]) - steps.duration_ns[last]
            found[last] = min(lacking, shortfall) > _MIN_OUTLIER_SHARE * steps.duration_ns[last]
    return found
