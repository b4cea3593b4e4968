"""A track as lanes of slices that do not overlap, so that binary search finds any of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from steplens.core.arrays import Ints, follow, renumbering, split_by
from steplens.core.trees import levels
from steplens.store.schema import Events

# Slices that overlap deeper than this are drawn cut.
_MAX_EXTRA_LANES = 8


@dataclass(frozen=True)
class Buckets:
    """One slice for each stretch of pixels in which any starts, and one that enters the view."""

    row: Ints
    start: Ints
    end: Ints
    count: Ints
    busy: Ints
    """The time that the slices cover between `start` and `end`."""


@dataclass(frozen=True)
class Lane:
    row: Ints
    start: Ints
    end: Ints
    covered: Ints
    """The total length of the slices before each, and last of all of them."""

    @classmethod
    def of(cls, row: Ints, start: Ints, end: Ints) -> Self:
        end = np.minimum(end, np.append(start[1:], end[-1:]))
        return cls(row.astype(np.int32), start, end, np.append(0, np.cumsum(end - start)))

    def between(self, edges: Ints) -> Buckets:
        """A slice that outlasts its bucket is the last to start in it, so no wide one is lost."""
        at = np.searchsorted(self.start, edges)
        entering = int(at[0]) - 1
        if entering >= 0 and self.end[entering] > edges[0]:
            at = np.append(entering, at)
        filled = np.flatnonzero(at[1:] > at[:-1])
        first, last = at[filled], at[filled + 1] - 1
        start, end = self.start[last], self.end[last]
        # A wide slice keeps its own edges; the small ones before it get a bucket of their own.
        is_split = (last > first) & (end - start > edges[1] - edges[0])
        first = np.sort(np.append(first, last[is_split]))
        last = np.sort(np.append(last, last[is_split] - 1))
        busy = self.covered[last + 1] - self.covered[first]
        return Buckets(self.row[last], self.start[first], self.end[last], last - first + 1, busy)


def lanes_of(events: Events, rows: Ints) -> list[Lane]:
    """For some events of one track, in the table's order: a lane for each depth."""
    low, size = int(rows[0]), int(rows[-1] - rows[0]) + 1
    parent = events.parent[rows] - low
    parent = follow(renumbering(rows - low, size), np.where(parent < size, parent, -1).clip(-1))
    by_depth = [np.flatnonzero(parent < 0), *levels(parent)]
    return [lane for level in by_depth for lane in _without_overlaps(events, rows[level])]


def _without_overlaps(events: Events, rows: Ints) -> list[Lane]:
    start, end = events.spans(rows)
    lane, rest = np.zeros(len(rows), np.int8), np.arange(len(rows))
    for _ in range(_MAX_EXTRA_LANES):
        overlaps = np.append(False, start[rest[1:]] < np.maximum.accumulate(end[rest])[:-1])
        # Of a chain in which each overlaps only the one before, every other one can stay.
        position = np.arange(len(rest))
        is_odd = (position - np.maximum.accumulate(np.where(overlaps, 0, position))) % 2 == 1
        reach = np.maximum.accumulate(np.where(is_odd, start[rest], end[rest]))
        rest = rest[is_odd | np.append(False, start[rest[1:]] < reach[:-1])]
        if not len(rest):
            break
        lane[rest] += 1
    parts = split_by(np.arange(len(rows)), lane) if lane.any() else [slice(None)]
    return [Lane.of(rows[part], start[part], end[part]) for part in parts]
