"""Which steps a figure is taken over: those chosen, those that count, and the typical ones."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from steplens.core.arrays import Flags, Ints, lower_median
from steplens.core.numbers import NumberSet
from steplens.store.schema import Steps

TYPICAL_WITHIN = 0.15


def in_steps(step: Ints, steps: NumberSet | None) -> Flags:
    """Which step numbers are chosen. With no choice made, all are, even "no step"."""
    chosen = np.full(len(step), steps is None)
    for first, last in steps.ranges if steps else ():
        chosen |= (step >= first) & (step <= last)
    return chosen


def steps_on(steps: Steps, device: str, chosen: NumberSet | None) -> Steps:
    return steps.take(
        np.flatnonzero(steps.device.where(device.__eq__) & in_steps(steps.step, chosen))
    )


def usable(captures: Sequence[Steps]) -> list[Flags]:
    """The steps of any kind that figures may use: the complete ones, if the run has any."""
    has_complete = any((steps.complete & ~steps.is_pause).any() for steps in captures)
    return [~steps.is_pause & (steps.complete | (not has_complete)) for steps in captures]


def time_by_kind(captures: Sequence[Steps], chosen: Sequence[Flags]) -> Counter[str | None]:
    time = Counter[str | None]()
    for steps, own in zip(captures, chosen, strict=True):
        for code in np.unique(steps.kind.codes[own]).tolist():
            kind = steps.kind.values[code] if code >= 0 else None
            time[kind] += int(steps.duration_ns[own & (steps.kind.codes == code)].sum())
    return time


def of_kind(steps: Steps, kind: str | None) -> Flags:
    return steps.kind.codes < 0 if kind is None else steps.kind.where(kind.__eq__)


def main_kind(captures: Sequence[Steps]) -> str | None:
    """The kind of step that takes the most time."""
    time = time_by_kind(captures, usable(captures))
    return max(time, key=time.__getitem__, default=None)


def counted(captures: Sequence[Steps], ranks: Sequence[Hashable] | None = None) -> list[Flags]:
    """For each capture, the steps to average: the usable ones of the kind that takes most time.

    `ranks` has the rank of each capture. One with no step of that kind goes by its own main kind.
    """
    chosen, main = usable(captures), main_kind(captures)
    places = defaultdict(list)
    for place in range(len(captures)):
        places[ranks[place] if ranks else None].append(place)
    for own in places.values():
        time = time_by_kind([captures[at] for at in own], [chosen[at] for at in own])
        kind = main if main in time else max(time, key=time.__getitem__, default=None)
        for at in own:
            chosen[at] = chosen[at] & of_kind(captures[at], kind)
    return chosen


def counted_alone(steps: Steps) -> Steps:
    """`counted`, for one capture. Pass the results of all to `counted` to see which remain."""
    return steps.take(np.flatnonzero(counted([steps])[0]))


def typical(lengths: Ints, among: Ints | None = None) -> Flags:
    """The steps whose mean is the typical step: those within 15% of the lower median.

    `among` has the lengths of all the steps that count, if these are only some of them.
    """
    among = lengths if among is None else among
    if not len(among):
        return np.zeros(len(lengths), bool)
    middle = lower_median(among)
    return np.asarray((np.abs(lengths - middle) < TYPICAL_WITHIN * middle) | (lengths == middle))


def typical_ns(captures: Sequence[Steps]) -> int | None:
    """The length of the typical step of a run, from the steps that count."""
    kind = main_kind(captures)
    lengths = [steps.duration_ns[of_kind(steps, kind)] for steps in captures]
    every = np.concatenate([np.empty(0, np.int64), *lengths])
    own = every[typical(every)].tolist()
    return sum(own) // len(own) if own else None
