"""Forests stored as a column of parents, worked on a level at a time."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from steplens.core.arrays import NONE, Flags, Ints, follow, runs

# Climbing is quickest for a few rows of a shallow tree. Spans that never end nest without limit.
_MAX_CLIMBS = 100


def levels(parent: Ints) -> list[Ints]:
    """The rows below the roots, by depth: children of roots first."""
    depth = (parent >= 0).astype(np.int32)
    above = parent.copy()
    climbing = np.flatnonzero(above >= 0)
    while len(climbing):
        through = above[climbing]
        depth[climbing] += depth[through]
        above[climbing] = above[through]
        climbing = climbing[above[climbing] >= 0]
    rows = np.flatnonzero(depth)
    # NumPy sorts 16-bit keys by radix, several times faster.
    keys = depth[rows].astype(np.uint16) if depth.max(initial=0) < 2**16 else depth[rows]
    rows = rows[np.argsort(keys, kind="stable")]
    return [rows[level] for level in runs(depth[rows])]


def subtree_sums(parent: Ints, values: Ints) -> Ints:
    """Each row's value plus those of all its descendants."""
    totals = values.astype(np.int64)
    for rows in reversed(levels(parent)):
        np.add.at(totals, parent[rows], totals[rows])
    return totals


def nearest(parent: Ints, wanted: Flags, rows: Ints) -> Ints:
    """For each row: itself if wanted, else its closest wanted ancestor, else none."""
    found = rows.copy()
    climbing = np.flatnonzero(~follow(wanted, found, True))
    for _ in range(_MAX_CLIMBS):
        if not len(climbing):
            return found
        found[climbing] = parent[found[climbing]]
        climbing = climbing[~follow(wanted, found[climbing], True)]
    return follow(_handed_down(parent, wanted, is_outermost=False), found).astype(rows.dtype)


def outermost(parent: Ints, wanted: Flags, rows: Ints) -> Ints:
    """For each row, the wanted one closest to the root among it and its ancestors, or none."""
    found = above = nearest(parent, wanted, rows)
    for _ in range(_MAX_CLIMBS):
        if not (above >= 0).any():
            return found
        above = nearest(parent, wanted, follow(parent, above))
        found = np.where(above >= 0, above, found)
    return follow(_handed_down(parent, wanted, is_outermost=True), found).astype(found.dtype)


def _handed_down(parent: Ints, wanted: Flags, is_outermost: bool) -> Ints:
    """`nearest` or `outermost` for every row, in time that does not multiply rows by depth."""
    found = np.where(wanted, np.arange(len(parent)), NONE)
    for rows in levels(parent):
        above = found[parent[rows]]
        own = found[rows]
        found[rows] = np.where(above >= 0 if is_outermost else own < 0, above, own)
    return found


def path_ids(parent: Ints, label: Ints) -> tuple[Ints, Ints]:
    """An id per distinct sequence of labels from a root down, and one row that has each id."""
    ids = np.zeros(len(parent), np.int64)
    examples: list[Ints] = [np.empty(0, np.int64)]
    labels = int(label.max(initial=0)) + 1
    known = 0
    for rows in [np.flatnonzero(parent < 0), *levels(parent)]:
        keys = follow(ids, parent[rows]) * labels + label[rows]
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        ids[rows] = inverse + known
        examples.append(rows[first])
        known += len(first)
    return ids, np.concatenate(examples)


def shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    """The names that all the paths begin with."""
    columns = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in columns]
