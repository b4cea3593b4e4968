"""Finds the cycles in a sequence of tokens, despite other tokens before, after and among them.

A cycle is found by its anchor: a token, or three in a row, that recurs at a steady distance.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steplens.core.arrays import Flags, Ints, group_ids, lower_median
from steplens.readers.steps.markers import common_prefix_length

# Repeats may differ by this share of their length.
_TOLERANCE = 0.1
_MIN_COVERAGE = 0.4
_MIN_SIMILARITY = 0.75
_MIN_MATCH = 0.9
_MAX_ANCHORS_PER_COUNT = 6
_MAX_ANCHORS = 400


@dataclass(frozen=True)
class TokenCycle:
    anchors: Ints
    """A position in each repeat."""
    period: int
    """The number of tokens in a typical repeat."""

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

    def typical_repeat(self, tokens: Ints) -> Ints:
        """The tokens of one repeat, from its anchor on."""
        return tokens[self.anchors[self.sample] :][: self.period]

    def drop_stray_anchors(self) -> "TokenCycle":
        """Drops the anchors that set-up and tear-down put close to those of real repeats."""
        gaps = np.diff(self.anchors)
        regular = self.is_regular
        is_close = 2 * gaps < self.period
        is_stray = np.append(is_close, False) | np.append(False, is_close)
        is_stray &= ~(np.append(regular, False) | np.append(False, regular))
        return TokenCycle(self.anchors[~is_stray], self.period)


def find_cycles(tokens: Ints) -> list[TokenCycle]:
    """Returns one cycle for each period, the longest first."""
    if len(tokens) < 2:
        return []
    triples = [group_ids(tokens[:-2], tokens[1:-1], tokens[2:])[0]] if len(tokens) > 3 else []
    candidates = [
        cycle for ids in (group_ids(tokens)[0], *triples) for cycle in _anchored_cycles(ids)
    ]
    candidates.sort(key=lambda c: (-c.covered, -c.is_regular.mean(), -len(c.anchors), c.anchors[0]))
    kept: list[TokenCycle] = []
    for cycle in candidates:
        is_new = all(abs(cycle.period - k.period) > _TOLERANCE * k.period for k in kept)
        is_wide = cycle.covered >= _MIN_COVERAGE * len(tokens)
        if is_new and is_wide and _content_repeats(tokens, cycle):
            kept.append(cycle.drop_stray_anchors())
    return sorted(kept, key=lambda cycle: -cycle.period)


def _anchored_cycles(ids: Ints) -> Iterator[TokenCycle]:
    counts = np.bincount(ids)
    order = np.argsort(ids, kind="stable")
    stop = np.cumsum(counts)
    first = order[stop - counts]
    span = order[stop - 1] - first
    wide = np.flatnonzero((counts > 1) & (span * counts >= _MIN_COVERAGE * len(ids) * (counts - 1)))
    tried = Counter[int]()
    for anchor_id in wide[np.lexsort((first[wide], counts[wide]))].tolist():
        count = int(counts[anchor_id])
        if tried[count] == _MAX_ANCHORS_PER_COUNT:
            continue
        tried[count] += 1
        anchors = order[stop[anchor_id] - count : stop[anchor_id]]
        cycle = TokenCycle(anchors, lower_median(np.diff(anchors)))
        if cycle.is_regular.mean() > 0.5 or (count == 3 and cycle.is_regular[-1]):
            yield cycle
        if tried.total() == _MAX_ANCHORS:
            return


def _content_repeats(tokens: Ints, cycle: TokenCycle) -> bool:
    """Whether the tokens between the anchors come back too."""
    regular = np.flatnonzero(cycle.is_regular)
    anchors = cycle.anchors
    period = cycle.period
    if len(regular) == 1:
        at = int(anchors[regular[0]])
        places = np.arange(max(at - period, 0), min(at + period, len(tokens) - period))
        matches = int(np.count_nonzero(tokens[places] == tokens[places + period]))
        return matches >= _MIN_MATCH * period
    first, second = regular[(len(regular) - 2) // 2 :][:2]
    pair = (tokens[anchors[at] : anchors[at + 1]] for at in (first, second))
    return similarity(*pair) >= _MIN_SIMILARITY


def similarity(first: Ints, second: Ints) -> float:
    """The share of tokens that two stretches have in common, in any order."""
    size = int(max(first.max(initial=0), second.max(initial=0))) + 2
    shared = np.minimum(*(np.bincount(each + 1, minlength=size) for each in (first, second)))
    return float(shared.sum()) / max(len(first), len(second), 1)


def start_offsets(tokens: Ints, cycle: TokenCycle) -> list[int]:
    """How far before its anchor a repeat starts, judged by the loop's end and by its start."""
    reference = cycle.typical_repeat(tokens)
    after = common_prefix_length(tokens[cycle.anchors[-1] :], reference)
    before = common_prefix_length(tokens[: cycle.anchors[0]][::-1], reference[::-1])
    return [-after % cycle.period, before % cycle.period]
