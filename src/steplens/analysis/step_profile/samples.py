"""The step times of a run as one series: its warm-up, its stalls and the error of its mean."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.selection import has_step_kind, main_step_kind
from steplens.core.arrays import NONE, Flags, Floats, Ints, equal_runs, group_ids, group_ordinals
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

    @classmethod
    def of(cls, job: DistributedJob) -> Self:
        chosen = list(zip((each.steps for each in job.summaries), _counted_rows(job), strict=True))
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
        return cls(captures, devices, length, *classify_steps(length, capture[firsts]))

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


def _counted_rows(job: DistributedJob) -> list[Ints]:
    """Per capture, its complete steps of the main kind on measured devices, if the run has any."""
    kind = main_step_kind(job.first_job_steps)
    steps = [summary.steps for summary in job.summaries]
    masks = [np.isin(s.step, own.step) for s, own in zip(steps, job.first_job_steps, strict=True)]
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
