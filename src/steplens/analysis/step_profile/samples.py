"""The steps of a run as one series, without its warm-up and with its stalls set apart."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.analysis.selection import main_kind, of_kind
from steplens.analysis.step_profile.noise import robust_deviation
from steplens.core.arrays import NONE, Flags, Floats, Ints, group_ids, ordinals, runs
from steplens.core.notes import Notes
from steplens.store.schema import Steps

_FAR_OUT, _MIN_ODD, _SURELY_ODD = 4, 0.02, 0.5
_MIN_TO_JUDGE = 5
_MAX_STALLS = 0.2
# Warm-up fades, so a leading step need not be as far out.
_COLD = 0.6


@dataclass(frozen=True)
class Windows:
    """The steps of one capture that count, a row per step and device."""

    steps: Steps
    sample: Ints

    def take(self, rows: Ints) -> Self:
        return type(self)(self.steps.take(rows), self.sample[rows])


@dataclass(frozen=True)
class Samples:
    """The ranks of a step wait for each other, so together they are one sample."""

    windows: list[Windows]
    capture: Ints
    devices: Ints
    length: Floats
    is_complete: bool

    @classmethod
    def of(cls, job: Job) -> Self:
        parts, chosen = job.dataset.parts, _counted_rows(job)
        steps = [sketch.steps.take(rows) for sketch, rows in zip(job.sketches, chosen, strict=True)]
        sizes = list(map(len, chosen))
        capture = np.repeat([part.capture for part in parts], sizes)
        # By position, since ranks need not number their steps alike.
        position = [
            ordinals(np.where(sketch.steps.is_pause, NONE, sketch.steps.device.codes))[rows]
            for sketch, rows in zip(job.sketches, chosen, strict=True)
        ]
        sample, firsts = group_ids(capture, np.concatenate(position))
        devices = np.bincount(sample)
        length = np.concatenate([own.duration_ns for own in steps])
        return cls(
            windows=list(map(Windows, steps, np.split(sample, np.cumsum(sizes)[:-1]))),
            capture=capture[firsts],
            devices=devices,
            length=np.bincount(sample, length) / devices,
            is_complete=all(own.complete.all() for own in steps),
        )

    @cached_property
    def _kinds(self) -> tuple[Flags, Flags]:
        return classify(self.length, self.capture)

    @property
    def is_usual(self) -> Flags:
        return self._kinds[0]

    @property
    def is_stall(self) -> Flags:
        return self._kinds[1]

    def weights(self, room: int) -> tuple[Floats, Floats]:
        """Weights that give the mean of the usual steps, and that with the stalls.

        If there are more steps than room, each one taken stands for those of nearly its length.
        """
        usual, stalls = np.zeros((2, len(self.length)))
        for weights, flags, most in (
            (usual, self.is_usual, room),
            (stalls, self.is_stall, room // 4),
        ):
            rows = np.flatnonzero(flags)
            rows = rows[np.argsort(self.length[rows], kind="stable")]
            for like in np.array_split(rows, min(max(most, 1), len(rows))) if len(rows) else ():
                lengths = self.length[like]
                weights[like[np.abs(lengths - lengths.mean()).argmin()]] = len(like)
        return usual / max(usual.sum(), 1), (usual + stalls) / max((usual + stalls).sum(), 1)

    def notes(self) -> Notes:
        notes = Notes()
        notes.inform(
            "warm_up",
            "{n} slow {step|steps} at the start of a capture {is|are} left out as warm-up",
            int((~self.is_usual & ~self.is_stall).sum()),
        )
        return notes


def classify(length: Floats, capture: Ints) -> tuple[Flags, Flags]:
    """Which steps are usual, and which are rare and far from the rest. Others are warm-up."""
    odd = _oddness(length)
    is_warm = np.ones(len(length), bool)
    for own in runs(capture):
        is_cold = np.logical_and.accumulate(odd[own] > _COLD)
        is_warm[own] = ~is_cold | is_cold.all()
    is_stall = is_warm & (np.abs(odd) > 1)
    # What happens often is how the job runs.
    is_stall &= is_stall.sum() <= _MAX_STALLS * is_warm.sum()
    return is_warm & ~is_stall, is_stall


def _oddness(length: Floats) -> Floats:
    """The distance from the median, on a scale where 1 is far."""
    if len(length) < 3:
        return np.zeros(len(length))
    middle, deviation = np.median(length), robust_deviation(length)
    least = _MIN_ODD if len(length) >= _MIN_TO_JUDGE else _SURELY_ODD
    # The spread of a few steps is often much too small by chance.
    fence = max(_FAR_OUT * (1 + _MIN_TO_JUDGE / len(length)) * deviation, least * middle)
    return np.asarray((length - middle) / (fence or 1))


def _counted_rows(job: Job) -> list[Ints]:
    """Per capture, its complete steps of the main kind on measured devices, if the run has any."""
    kind = main_kind(job.leading_steps)
    rows = [
        np.flatnonzero(
            np.isin(sketch.steps.step, counted.step)
            & of_kind(sketch.steps, kind)
            & ~_ends_early(sketch.steps)
        )
        for sketch, counted in zip(job.sketches, job.leading_steps, strict=True)
    ]
    if not any(map(len, rows)):
        pairs = zip(job.sketches, job.leading_steps, strict=True)
        rows = [np.flatnonzero(np.isin(sketch.steps.step, own.step)) for sketch, own in pairs]
    grades = [
        (len(own) > 0, sketch.is_measured, bool(sketch.steps.complete[own].all()))
        for sketch, own in zip(job.sketches, rows, strict=True)
    ]
    best = max(grades)
    return [own if grade == best else own[:0] for own, grade in zip(rows, grades, strict=True)]


def _ends_early(steps: Steps) -> Flags:
    """A capture's last step ends with its marker, so it lacks the time that follows the others'."""
    found = np.zeros(len(steps), bool)
    following = steps.host_end_ns - steps.host_start_ns - steps.host_ns
    for own in runs(steps.device.codes):
        last = own.stop - 1
        if last > own.start:
            lacking = np.median(following[own][:-1]) - following[last]
            shortfall = np.median(steps.duration_ns[own][:-1]) - steps.duration_ns[last]
            found[last] = min(lacking, shortfall) > _MIN_ODD * steps.duration_ns[last]
    return found
