"""Forests stored as a column of parents, worked on a level at a time."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from steplens.core.arrays import Flags, Ints, follow, runs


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
    while len(climbing):
        found[climbing] = parent[found[climbing]]
        climbing = climbing[~follow(wanted, found[climbing], True)]
    return found


def outermost(parent: Ints, wanted: Flags, rows: Ints) -> Ints:
    """For each row, the wanted one closest to the root among it and its ancestors, or none."""
    found = above = nearest(parent, wanted, rows)
    while (above >= 0).any():
        above = nearest(parent, wanted, follow(parent, above))
        found = np.where(above >= 0, above, found)
    return found


def path_ids(parent: Ints, label: Ints) -> tuple[Ints, Ints]:
    """An id per distinct sequence of labels from a root down, and one row that has each id."""
    ids = np.zeros(len(parent), np.int64)
    examples: list[Ints] = [np.empty(0, np.int64)]
    labels, known = int(label.max(initial=0)) + 1, 0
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
