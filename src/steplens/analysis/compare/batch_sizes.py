"""Puts the steps of two sides on one footing, where they come in several batch sizes."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from steplens.analysis.compare.interval import StepTimes
from steplens.analysis.step_profile.model import Batch, RunTiming, StepProfile, group_by
from steplens.core.records import dataclass

# The causes are means over a side's own mix of sizes. They explain the change between like steps
# only if the two mixes move the difference by less than this share of it, or else of the step.
_MAX_MIX_SHARE_OF_CHANGE = 0.1
_MAX_MIX_SHARE_OF_STEP = 0.01


@dataclass(frozen=True)
class BatchChange:
    """The usual steps of one kind and size. A side with none has no length."""

    kind: str | None
    tokens: int | None
    requests: int | None
    old_steps: int
    new_steps: int
    old_step_ns: int | None
    new_step_ns: int | None


class BatchMatch:
    """Two profiles of one kind of step, as `old` and `new`, without the effect of batch size.

    Only sizes that both have remain. Each step is then moved by the difference between its size's
    mean and the mean of all sizes, both taken over the two sides, so that the change between the
    sides stays and the spread between sizes goes. If a side states no sizes, nothing is done.
    """

    def __init__(self, old: StepProfile, new: StepProfile) -> None:
        self.old = old
        self.new = new
        self.unlike_steps = 0
        self.has_other_mix = False
        self._lengths = (_lengths_by_batch(old), _lengths_by_batch(new))
        before, after = self._lengths
        shared = before.keys() & after.keys()
        self.has_none_alike = bool(before and after and not shared)
        if not shared or len(before.keys() | after.keys()) == 1:
            return
        means = {batch: (fmean(before[batch]) + fmean(after[batch])) / 2 for batch in shared}
        overall = fmean(
            fmean(means[batch] for batch in means for _ in side[batch]) for side in (before, after)
        )
        shifts = {batch: round(overall - mean) for batch, mean in means.items()}
        self.old, self.new = (
            replace(side, runs=[_shift(run, shifts) for run in side.runs]) for side in (old, new)
        )
        self.unlike_steps = sum(
            len(lengths) for side in self._lengths for b, lengths in side.items() if b not in shared
        )
        delta = _mean(self.new) - _mean(self.old)
        allowed = max(_MAX_MIX_SHARE_OF_CHANGE * abs(delta), _MAX_MIX_SHARE_OF_STEP * overall)
        self.has_other_mix = abs(_mean(new) - _mean(old) - delta) > allowed

    @property
    def rows(self) -> Iterator[BatchChange]:
        """A row for each size, the one with the most time first. Empty unless both state sizes."""
        before, after = self._lengths
        batches = before | after if before and after else {}
        for batch in sorted(batches, key=lambda b: -sum([*before.get(b, ()), *after.get(b, ())])):
            old = before.get(batch, ())
            new = after.get(batch, ())
            tokens, requests = (None if count < 0 else count for count in batch)
            means = (_rounded_mean(old), _rounded_mean(new))
            yield BatchChange(self.old.step_kind, tokens, requests, len(old), len(new), *means)


def _lengths_by_batch(profile: StepProfile) -> dict[Batch, list[int]]:
    """The lengths of the usual steps of all runs. Empty unless every run states its sizes."""
    runs = [run for run in profile.runs if run.steps_ns]
    if not all(len(run.batches) == len(run.steps_ns) + len(run.stalls_ns) for run in runs):
        return {}
    steps = (pair for run in runs for pair in zip(run.batches, run.steps_ns, strict=False))
    groups = group_by(steps, lambda pair: pair[0])
    return {batch: [ns for _, ns in own] for batch, own in groups.items()}


def _shift(run: RunTiming, shifts: dict[Batch, int]) -> RunTiming:
    def shifted(lengths: Sequence[int], batches: Sequence[Batch]) -> list[int]:
        return [ns + shifts[b] for ns, b in zip(lengths, batches, strict=False) if b in shifts]

    return replace(
        run,
        steps_ns=shifted(run.steps_ns, run.batches),
        stalls_ns=shifted(run.stalls_ns, run.batches[len(run.steps_ns) :]),
        batches=[],
    )


def _mean(profile: StepProfile) -> float:
    return StepTimes(profile.runs, with_stalls=False).mean


def _rounded_mean(lengths: Sequence[int]) -> int | None:
    return round(fmean(lengths)) if lengths else None
