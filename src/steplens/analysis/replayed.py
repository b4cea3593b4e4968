"""The calls of ops and modules that a graph replays, which have no span of their own.

One call is a captured event and a launch of its graph.
"""

import numpy as np

from steplens.analysis.platforms import recording_hint
from steplens.core.arrays import Flags, Ints, group_sums
from steplens.core.notes import Notes
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor
from steplens.core.versions import Self
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset
from steplens.store.schema import Events


@dataclass(frozen=True)
class ReplayedCalls:
    """Columns with a row for each call that has any device work."""

    captured: Ints
    launch: Ints
    device_ns: Ints
    self_device_ns: Ints

    @classmethod
    def of(cls, events: Events, work: Ints, innermost: Ints, is_wanted: Flags) -> Self:
        """The calls of the wanted events at and above `innermost`, the origin of each work."""
        owner = nearest_ancestor(events.parent, is_wanted, innermost)
        work = work[owner >= 0]
        size = len(events)
        calls: Ints = events.launch[work].astype(np.int64) * size + owner[owner >= 0]
        own_calls, own_ns = _sums(calls, events.duration_ns[work])
        levels = [(own_calls, own_ns)]
        while len(levels[-1][0]):
            calls, time = levels[-1]
            rows = calls % size
            above = nearest_ancestor(events.parent, is_wanted, events.parent[rows])
            levels.append(_sums((calls - rows + above)[above >= 0], time[above >= 0]))
        calls, device_ns = _sums(*map(np.concatenate, zip(*levels, strict=True)))
        self_ns = np.zeros(len(calls), np.int64)
        self_ns[np.searchsorted(calls, own_calls)] = own_ns
        return cls(calls % size, calls // size, device_ns, self_ns)


def _sums(keys: Ints, values: Ints) -> tuple[Ints, Ints]:
    distinct, group = np.unique(keys, return_inverse=True)
    return distinct, group_sums(group, values, len(distinct))


def count_uncaptured(tables: Tables, work: Ints) -> int:
    """How much of the work was replayed from a graph with no capture, and states no op."""
    work = work[tables.events.is_replayed(work)]
    return int(np.count_nonzero((tables.events.frame[work] < 0) & ~tables.has_stated_op(work)))


def note_uncaptured(count: int, what: str, dataset: Dataset, notes: Notes) -> None:
    """Says that `count` replayed events lack `what`, and how to record their capture."""
    if count:
        notes.warn(
            "no_graph_capture",
            f"{{n}} device {{event was|events were}} replayed from a graph, and no capture here "
            f"gives {{its|their}} {what}" + recording_hint("graph_capture", dataset),
            count,
        )
