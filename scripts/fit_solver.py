"""A robust least-squares fit of the constants to groups of measurements."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steplens.core.versions import loads_toml
from steplens.costs.constants import Constants

PRIORS = loads_toml(Path(__file__).with_name("fit_priors.toml").read_text())
# Errors beyond this count by their size and not its square, which suits a mean absolute error.
_SMALL_ERROR = 0.05
# Beyond this a row counts less and less: some published runs stalled.
_OUTLIER = 0.5
_NUDGE = 1e-4
_MAX_ROUNDS = 20
_MIN_GAIN = 5e-4
# How far, as a logarithm, each kind of constant is expected to stray from its prior.
_SPREADS = {"kin": 0.2, "family": 0.14, "software": 0.25, "host": 1.5, "source": 3.0}
_SHARED_SPREAD = 0.5
# A factor that is nearer to 1 than this explains too little to keep.
_MIN_FACTOR = 1.05

Priors = Mapping[str, Sequence[float]]
"""By name, the least value of a constant, where its fit starts, and its greatest value."""


@dataclass(frozen=True)
class RowGroup:
    """Rows that one vectorised call predicts."""

    rows: Sequence[Mapping[str, str]]
    measured: np.ndarray
    predict: Callable[[Constants], np.ndarray]
    range_name: str
    """The range that its errors count towards."""


class _TrackedConstants(Constants):
    """Remembers which constants a prediction reads."""

    def __init__(self, values: Mapping[str, float]) -> None:
        super().__init__(values)
        self.read: dict[str, None] = {}

    def __getitem__(self, name: str) -> float:
        self.read[name] = None
        return super().__getitem__(name)

    def factor(self, key: str) -> float:
        self.read[key] = None
        return super().factor(key)


def bounded_prior(key: str, priors: Priors) -> Sequence[float]:
    """Return the least, first and greatest value of a constant, or of a factor on one."""
    if key in priors:
        return priors[key]
    return PRIORS["factors"][key.partition("/")[0]]


def solve(
    groups: Sequence[RowGroup],
    priors: Priors,
    fixed: Mapping[str, float],
    free: Callable[[str], bool] = lambda _: True,
) -> dict[str, float]:
    """Fit within the bounds, drop the factors that hardly matter, and fit the rest again.

    It starts at the priors, so folds share nothing.
    """
    given = {key: start for key, (_, start, _) in priors.items()} | dict(fixed)
    reads = []
    for group in groups:
        group.predict(tracked := _TrackedConstants(given))
        reads.append([key for key in tracked.read if key not in fixed and free(key)])
    found = _descend(groups, reads, priors, given, {})
    kept = {
        key: value
        for key, value in found.items()
        if key in priors or abs(math.log(value)) > math.log(_MIN_FACTOR)
    }
    reads = [[key for key in read if key in kept] for read in reads]
    return given | _descend(groups, reads, priors, given, kept)


def _descend(
    groups: Sequence[RowGroup],
    reads: list[list[str]],
    priors: Priors,
    given: Mapping[str, float],
    first: Mapping[str, float],
) -> dict[str, float]:
    """Fit what each group `reads` by damped Gauss-Newton on logarithms, from `first` if given."""
    keys = sorted({key for read in reads for key in read})
    if not keys:
        return {}
    least, start, most = np.log([bounded_prior(key, priors) for key in keys]).T
    pull = np.array([_SPREADS.get(key.split("/")[0], _SHARED_SPREAD) for key in keys]) ** -2.0
    # The rows of a group share their errors, so a group counts as the root of its size.
    weights = [len(group.measured) ** -0.5 / _SMALL_ERROR for group in groups]

    def values(point: np.ndarray) -> dict[str, float]:
        return {**given, **dict(zip(keys, np.exp(point).tolist(), strict=True))}

    def errors(group: RowGroup, tried: Mapping[str, float]) -> np.ndarray:
        return np.log(group.predict(Constants(tried)) / group.measured)

    def loss(point: np.ndarray) -> float:
        tried = values(point)
        sizes = (np.hypot(errors(group, tried), _SMALL_ERROR) for group in groups)
        losses = (_OUTLIER * np.log1p(size / _OUTLIER).sum() for size in sizes)
        return float(np.dot(weights, list(losses)) + pull @ (point - start) ** 2 / 2)

    point = np.log([first[key] for key in keys]) if first else start
    best = loss(point)
    for _ in range(_MAX_ROUNDS):
        curvature = np.diag(pull)
        slope = pull * (point - start)
        now = values(point)
        for group, read, weight in zip(groups, reads, weights, strict=True):
            error = errors(group, now)
            columns = [keys.index(key) for key in read]
            # A constant and the factors on it multiply, so they have one slope.
            alike = {_base_name(key): key for key in read}
            nudged = {
                name: errors(group, now | {key: now[key] * np.exp(_NUDGE)})
                for name, key in alike.items()
            }
            moved = np.reshape([nudged[_base_name(key)] for key in read], (len(read), len(error)))
            jacobian = (moved - error) / _NUDGE
            size = np.hypot(error, _SMALL_ERROR)
            weighted = jacobian * weight / size / (1 + size / _OUTLIER)
            curvature[np.ix_(columns, columns)] += weighted @ jacobian.T
            slope[columns] += weighted @ error
        # A constant that presses against its bound stays there.
        moves = np.where(slope > 0, point > least + _NUDGE, point < most - _NUDGE)
        step = np.zeros(len(keys))
        step[moves] = np.linalg.solve(curvature[np.ix_(moves, moves)], -slope[moves])
        previous = best
        for share in (1.5, 1, 0.5, 0.1):
            landed = np.clip(point + share * np.clip(step, -0.7, 0.7), least, most)
            if (tried := loss(landed)) < best:
                best = tried
                point = landed
                break
        if 1 - best / previous < _MIN_GAIN:
            break
    return dict(zip(keys, np.exp(point).tolist(), strict=True))


def _base_name(key: str) -> str:
    """Return the constant that a key is a factor on."""
    return key.rpartition("/")[2].replace("current.", "step.")
