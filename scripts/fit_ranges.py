"""The ranges around predictions, and how often they hold rows that they never saw."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from benchmarks.predict_rows import Devices, Row, job_of
from scripts.fit_groups import group_by
from steplens.cluster._planner.step import software_tag
from steplens.costs.constants import Constants, measurement_tags

_MIN_MEASURED_ROWS = 30
# Nearly all rows of these ranges are of one device, so model sizes are left out instead.
_BY_MODEL_SIZE = ("memory", "step/nanotron")

Range = tuple[float, float]


@dataclass(frozen=True)
class Score:
    table: str
    range_name: str
    fold: str | None
    row: Row
    ratio: float
    """Measured over predicted."""


def middle_range(scores: list[Score]) -> Range:
    """Return the middle 90% of the ratios, widened if need be to hold the prediction."""
    low, high = np.quantile([s.ratio for s in scores], [0.05, 0.95])
    return min(low, 1), max(high, 1)


def unseen_range(scores: list[Score]) -> Range:
    """Widen the range for a new fold. A fold's rows err together, so few folds understate it."""
    folds = group_by(scores, lambda s: s.fold).values()
    biases = [np.median(np.log([s.ratio for s in members])) for members in folds]
    margin = np.exp(np.std(biases, ddof=1) / np.sqrt(len(biases))) if len(biases) > 1 else 1
    low, high = middle_range(scores)
    return float(low / margin), float(high * margin)


def within(scores: list[Score], bounds: Range) -> list[bool]:
    return [bounds[0] <= s.ratio <= bounds[1] for s in scores]


def coverage(scores: list[Score]) -> str:
    """Return the share of rows that lie in the range which the other folds give."""
    inside = []
    for fold, members in group_by(scores, lambda s: s.fold).items():
        if others := [s for s in scores if s.fold != fold]:
            inside += within(members, unseen_range(others))
    return f"{np.mean(inside):.0%}" if inside else "-"


def with_ranges(
    constants: Constants, results: dict[str, list[Score]], devices: Devices
) -> Constants:
    """Add the error ranges to the constants, and print them."""
    ranges = {}
    measured = {}
    print("| Range | Unlike device | Folds | Holds | Fold left out | Measured device |")
    print("|---" * 6 + "|")
    for key in sorted({s.range_name for s in results["fitted"]}):
        by_fold = {by: [s for s in scores if s.range_name == key] for by, scores in results.items()}
        unseen = by_fold["model size"]
        if key not in _BY_MODEL_SIZE:
            # A step between nodes has all the errors of a step within one.
            alike = ("step", "step/nodes") if key.startswith("step") else (key,)
            unseen = [s for s in results["device"] if s.range_name in alike]
        ranges[key] = unseen_range(unseen)
        narrow = "-"
        if key not in _BY_MODEL_SIZE:
            # Ops and collectives have no model size, and far more rows than constants.
            seen = by_fold["model size"] or by_fold["fitted"]
            low, high = ranges[f"measured/{key}"] = middle_range(seen)
            ranges[key] = min(ranges[key][0], low), max(ranges[key][1], high)
            measured[key] = _well_measured(seen, devices)
            narrow = _format_range(middle_range(seen))
        folds = len({s.fold for s in unseen})
        holds = np.mean(within(unseen, ranges[key]))
        wide = _format_range(ranges[key])
        print(f"| {key} | {wide} | {folds} | {holds:.0%} | {coverage(unseen)} | {narrow} |")
    return Constants(constants.values, ranges, measured)


def _well_measured(scores: list[Score], devices: Devices) -> list[str]:
    counts = Counter(
        tag
        for s in scores
        for tag in measurement_tags(
            devices[s.row["device"]], software_tag(job_of(s.row)[1]) if "arch" in s.row else ""
        )
    )
    return sorted(tag for tag, count in counts.items() if count >= _MIN_MEASURED_ROWS)


def _format_range(bounds: Range) -> str:
    return "×{:.2f} to ×{:.2f}".format(*bounds)
