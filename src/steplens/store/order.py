"""The order of the events table."""

from collections.abc import Iterator

import numpy as np

from steplens.core.arrays import Ints, runs
from steplens.store.schema import Events


def event_order(track: Ints, start: Ints, duration: Ints, kind: Ints) -> Ints:
    """By track, then start, then longest first, then kind, then as given. Starts are from 0."""
    stride = int(start.max(initial=0)) + 1
    if (int(track.max(initial=0)) + 1) * stride >= 2**63:
        return np.lexsort((kind, -duration, start, track))
    # Profilers write long sorted runs, which a stable sort of one key merges in near linear time.
    key = track.astype(np.int64)
    key *= stride
    key += start
    order = np.argsort(key, kind="stable")
    key = key.take(order)
    same = key[1:] == key[:-1]
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
    rows = order[tied]
    order[tied] = rows[np.lexsort((kind[rows], -duration[rows], key[tied]))]
    return order


def track_slices(events: Events) -> Iterator[slice]:
    return runs(events.track)
