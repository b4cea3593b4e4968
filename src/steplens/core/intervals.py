"""Sets of instants, as half-open integer intervals."""

import numpy as np

from steplens.core.arrays import (
    NONE,
    Flags,
    Ints,
    concat_ranges,
    equal_runs,
    search_sorted,
    take_or,
)
from steplens.core.lazy import use_native
from steplens.core.records import dataclass
from steplens.core.versions import Self


@dataclass(frozen=True)
class Intervals:
    """Sorted, non-empty intervals that neither overlap nor touch."""

    starts: Ints
    ends: Ints

    @classmethod
    def union_of(cls, starts: Ints, ends: Ints) -> Self:
        """Returns the union of any intervals. It is fastest when they are sorted by start."""
        if not len(starts):
            return cls(np.empty(0, np.int64), np.empty(0, np.int64))
        non_empty = ends > starts
        if np.count_nonzero(non_empty) < len(starts):
            return cls.union_of(starts[non_empty], ends[non_empty])
        if np.count_nonzero(starts[1:] < starts[:-1]):
            # A union is the same whichever end belongs to which start, so each is sorted alone.
            starts = np.sort(starts, kind="stable")
            reach = np.sort(ends, kind="stable")
        else:
            reach = np.maximum.accumulate(ends)
        is_gap = np.empty(len(starts) + 1, bool)
        is_gap[0] = is_gap[-1] = True
        np.greater(starts[1:], reach[:-1], out=is_gap[1:-1])
        gaps = is_gap.nonzero()[0]
        return cls(starts.take(gaps[:-1]), reach.take(gaps[1:] - 1))

    @classmethod
    def between(cls, start: int, end: int) -> Self:
        return cls.union_of(np.array([start], np.int64), np.array([end], np.int64))

    def __or__(self, other: Self) -> Self:
        if not len(other.starts):
            return self
        starts = np.concatenate([self.starts, other.starts])
        return self.union_of(starts, np.concatenate([self.ends, other.ends]))

    def __and__(self, other: Self) -> Self:
        """The cost follows the smaller set and the result."""
        few, many = sorted((self, other), key=lambda each: len(each.starts))
        if not len(few.starts):
            return few
        first = search_sorted(many.ends, few.starts, side="right")
        counts = search_sorted(many.starts, few.ends) - first
        rows = concat_ranges(first, counts)
        starts = np.maximum(many.starts.take(rows), np.repeat(few.starts, counts))
        return type(self)(starts, np.minimum(many.ends.take(rows), np.repeat(few.ends, counts)))

    def __sub__(self, other: Self) -> Self:
        if not len((shared := self & other).starts):
            return self
        starts = np.sort(np.append(self.starts, shared.ends), kind="stable")
        ends = np.sort(np.append(self.ends, shared.starts), kind="stable")
        return type(self)(starts[ends > starts], ends[ends > starts])

    def contains(self, times: Ints) -> Flags:
        """Returns whether the set contains each time."""
        return window_index(self.starts, self.ends, times) >= 0

    def take(self, chosen: Flags) -> Self:
        return type(self)(self.starts[chosen], self.ends[chosen])

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    def length_within(self, starts: Ints, ends: Ints) -> Ints:
        """Returns how much of each window the set covers."""
        if not len(self.starts):
            return np.zeros(len(starts), np.int64)
        up_to_end = (self.ends - self.starts).cumsum()

        def length_before(times: Ints) -> Ints:
            last = search_sorted(self.starts, times, side="right") - 1
            unreached = np.maximum(self.ends.take(last) - times, 0)
            return np.where(last >= 0, up_to_end.take(last) - unreached, 0)

        return length_before(ends) - length_before(starts)

    def overlaps(self, starts: Ints, ends: Ints) -> Flags:
        """Returns whether each span overlaps the set. An empty span counts as its start."""
        return self.length_within(starts, np.maximum(ends, starts + 1)) > 0


NO_INTERVALS = Intervals.between(0, 0)


def window_index(starts: Ints, ends: Ints, times: Ints) -> Ints:
    """Returns, for each time, which of the sorted, disjoint windows contains it, or `NONE`."""
    last = search_sorted(starts, times, side="right") - 1
    last[times >= take_or(ends, last)] = NONE
    return last


def window_values(times: Ints, starts: Ints, ends: Ints, values: Ints, default: int) -> Ints:
    """Returns, for each sorted time, the value of the window that contains it, or `default`.

    The windows must be sorted and disjoint.
    """
    if len(times) < len(starts):
        window = window_index(starts, ends, times)
        return take_or(values, window, default)
    edges = search_sorted(times, np.column_stack([starts, ends]).ravel())
    segment_values = np.full(len(edges) + 1, default, values.dtype)
    segment_values[1::2] = values
    return np.repeat(segment_values, np.diff(edges, prepend=0, append=len(times)))


def nesting_lanes_portably(group: Ints, start: Ints, end: Ints) -> Ints:
    """Puts each span on the first lane of its group where it partly overlaps no other.

    The spans are sorted by group and then by start, outer ones first.
    """
    chosen = []
    for rows in equal_runs(group):
        stacks: list[list[int]] = []
        for span_start, span_end in zip(start[rows].tolist(), end[rows].tolist(), strict=True):
            lane = 0
            for stack in stacks:
                while stack and stack[-1] <= span_start:
                    stack.pop()
                if not stack or span_end <= stack[-1]:
                    break
                lane += 1
            else:
                stacks.append([])
            stacks[lane].append(span_end)
            chosen.append(lane)
    return np.array(chosen, np.int32)


def nesting_lanes(group: Ints, start: Ints, end: Ints) -> Ints:
    """`nesting_lanes_portably`, in the C extension if there is one."""
    if not use_native():
        return nesting_lanes_portably(group, start, end)
    from steplens.core import _native

    chosen = np.empty(len(group), np.int32)
    start, end = (np.ascontiguousarray(times, np.int64) for times in (start, end))
    _native.nesting_lanes(np.ascontiguousarray(group, np.int32), start, end, chosen)
    return chosen
