"""Finds the cycles in a sequence of tokens, whatever comes before, after and among them.

A cycle shows by its anchor: a token, or three in a row, that comes back at a steady distance.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import Flags, Ints, group_ids, lower_median

# Repeats may differ by this share of their length.
_TOLERANCE = 0.1
_MIN_COVERAGE = 0.4
_MIN_LIKENESS = 0.75
_MIN_MATCH = 0.9
_ANCHORS_PER_COUNT = 6
_MAX_ANCHORS = 400


@dataclass(frozen=True)
class Cycle:
    anchors: Ints
    """A position in each repeat."""
    period: int
    """The tokens in a usual repeat."""

    @property
    def is_regular(self) -> Flags:
        """For each anchor but the last, whether the next is a period away."""
        return np.asarray(np.abs(np.diff(self.anchors) - self.period) <= _TOLERANCE * self.period)

    @property
    def covered(self) -> int:
        """How many tokens its usual repeats hold."""
        return (int(self.is_regular.sum()) + 1) * self.period

    @property
    def samples(self) -> Ints:
        """The anchors of a few repeats that have exactly the usual length."""
        exact = np.flatnonzero(np.diff(self.anchors) == self.period)
        return np.unique(exact[[len(exact) // 4, len(exact) // 2, 3 * len(exact) // 4]])

    @property
    def sample(self) -> int:
        samples = self.samples
        return int(samples[len(samples) // 2])

    def usual_repeat(self, tokens: Ints) -> Ints:
        """The tokens of one repeat, from its anchor on."""
        return tokens[self.anchors[self.sample] :][: self.period]

    def without_strays(self) -> "Cycle":
        """Set-up and tear-down may hold the anchor's token too, close to a repeat's own."""
        gaps, regular = np.diff(self.anchors), self.is_regular
        is_close = 2 * gaps < self.period
        is_stray = np.append(is_close, False) | np.append(False, is_close)
        is_stray &= ~(np.append(regular, False) | np.append(False, regular))
        return Cycle(self.anchors[~is_stray], self.period)


def find_cycles(tokens: Ints) -> list[Cycle]:
    """The outermost first, one for each period."""
    if len(tokens) < 2:
        return []
    triples = [group_ids(tokens[:-2], tokens[1:-1], tokens[2:])[0]] if len(tokens) > 3 else []
    found = [cycle for ids in (group_ids(tokens)[0], *triples) for cycle in _anchored(ids)]
    found.sort(key=lambda c: (-c.covered, -c.is_regular.mean(), -len(c.anchors), c.anchors[0]))
    kept: list[Cycle] = []
    for cycle in found:
        is_new = all(abs(cycle.period - k.period) > _TOLERANCE * k.period for k in kept)
        if is_new and cycle.covered >= _MIN_COVERAGE * len(tokens) and _repeats(tokens, cycle):
            kept.append(cycle.without_strays())
    return sorted(kept, key=lambda cycle: -cycle.period)


def _anchored(ids: Ints) -> Iterator[Cycle]:
    counts = np.bincount(ids)
    order = np.argsort(ids, kind="stable")
    stop = np.cumsum(counts)
    first = order[stop - counts]
    span = order[stop - 1] - first
    wide = np.flatnonzero((counts > 1) & (span * counts >= _MIN_COVERAGE * len(ids) * (counts - 1)))
    tried = Counter[int]()
    for each in wide[np.lexsort((first[wide], counts[wide]))].tolist():
        count = int(counts[each])
        if tried[count] == _ANCHORS_PER_COUNT:
            continue
        tried[count] += 1
        anchors = order[stop[each] - count : stop[each]]
        cycle = Cycle(anchors, lower_median(np.diff(anchors)))
        if cycle.is_regular.mean() > 0.5 or (count == 3 and cycle.is_regular[-1]):
            yield cycle
        if tried.total() == _MAX_ANCHORS:
            return


def _repeats(tokens: Ints, cycle: Cycle) -> bool:
    """Whether the tokens between the anchors come back too."""
    regular = np.flatnonzero(cycle.is_regular)
    anchors, period = cycle.anchors, cycle.period
    if len(regular) == 1:
        at = int(anchors[regular[0]])
        places = np.arange(max(at - period, 0), min(at + period, len(tokens) - period))
        matches = int(np.count_nonzero(tokens[places] == tokens[places + period]))
        return matches >= _MIN_MATCH * period
    first, second = regular[(len(regular) - 2) // 2 :][:2]
    pair = (tokens[anchors[at] : anchors[at + 1]] for at in (first, second))
    return likeness(*pair) >= _MIN_LIKENESS


def likeness(first: Ints, second: Ints) -> float:
    """The share of tokens that two stretches have in common, in any order."""
    size = int(max(first.max(initial=0), second.max(initial=0))) + 2
    shared = np.minimum(*(np.bincount(each + 1, minlength=size) for each in (first, second)))
    return float(shared.sum()) / max(len(first), len(second), 1)


def start_offsets(tokens: Ints, cycle: Cycle) -> list[int]:
    """How far before its anchor a repeat may start: by how the loop ends, and how it begins."""
    anchors, period = cycle.anchors, cycle.period
    model = cycle.usual_repeat(tokens)
    after = common_length(tokens[anchors[-1] :], model)
    before = common_length(tokens[: anchors[0]][::-1], model[::-1])
    return [(period - after) % period, before % period]


def common_length(first: Ints, second: Ints) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())
