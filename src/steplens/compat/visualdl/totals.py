"""Calls of operators and other spans, and the statistics of their times by name."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from steplens.compat.visualdl.profile import EventTree, PaddleType, Profile
from steplens.compat.visualdl.protocol import TIME_COLUMNS, Json, TimeUnit, percent
from steplens.core.arrays import Flags, Ints, group_ids, group_sums, renumbering, take_or
from steplens.core.versions import Self
from steplens.store.columns import Text


@dataclass(frozen=True)
class TimeStats:
    calls: int
    total_ns: int
    max_ns: int
    min_ns: int

    @classmethod
    def of(cls, times: Ints) -> Self:
        if not len(times):
            return cls(0, 0, 0, 0)
        return cls(len(times), int(times.sum()), int(times.max()), int(times.min()))

    def cells(self, unit: TimeUnit, all_ns: int, prefix: str = "") -> Json:
        mean_ns = self.total_ns / max(self.calls, 1)
        times = map(unit, (self.total_ns, mean_ns, self.max_ns, self.min_ns))
        cells = {prefix + column: time for column, time in zip(TIME_COLUMNS, times, strict=True)}
        return cells | {f"{prefix}ratio": percent(self.total_ns, all_ns)}

    def row(self, name: str, unit: TimeUnit, all_ns: int) -> Json:
        return {"name": name, "calls": self.calls} | self.cells(unit, all_ns)


@dataclass(frozen=True)
class RowGroups:
    """Rows grouped by key. Groups are numbered as they first appear, which settles later ties."""

    group: Ints
    """Each row's group."""
    first: Ints
    """Each group's first row."""

    @classmethod
    def by(cls, *columns: Ints) -> Self:
        ids, first = group_ids(*columns)
        order = np.argsort(first)
        return cls(np.argsort(order)[ids], first[order])

    def __len__(self) -> int:
        return len(self.first)

    def stats_by_group(self, times: Ints) -> list[TimeStats]:
        longest = times[self.first]
        shortest = times[self.first]
        np.maximum.at(longest, self.group, times)
        np.minimum.at(shortest, self.group, times)
        calls = np.bincount(self.group, minlength=len(self))
        columns = (calls, group_sums(self.group, times, len(self)), longest, shortest)
        return [TimeStats(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]


@dataclass(frozen=True)
class CallTotal:
    name: str
    first: int
    """The position of its first call."""
    cpu: TimeStats
    gpu: TimeStats
    children: tuple["CallTotal", ...] = ()

    def on(self, gpu: bool) -> TimeStats:
        return self.gpu if gpu else self.cpu

    def row(self, unit: TimeUnit, all_cpu_ns: int, all_gpu_ns: int | None) -> Json:
        row = {"name": self.name, "calls": self.cpu.calls}
        row |= self.cpu.cells(unit, all_cpu_ns, "cpu_")
        return row if all_gpu_ns is None else row | self.gpu.cells(unit, all_gpu_ns, "gpu_")


@dataclass(frozen=True)
class SpanCalls:
    event: Ints
    name: Text
    cpu_ns: Ints
    gpu_ns: Ints

    @classmethod
    def of(cls, tree: EventTree, rows: Ints) -> Self:
        events = tree.events
        return cls(rows, events.name.take(rows), events.duration_ns[rows], tree.gpu_ns[rows])

    def take(self, chosen: Flags) -> Self:
        at = np.flatnonzero(chosen)
        return type(self)(self.event[at], self.name.take(at), self.cpu_ns[at], self.gpu_ns[at])

    def grand_totals(self, has_gpu: bool) -> tuple[int, int | None]:
        """Returns the CPU and GPU time of all calls in ns, the second as None without a GPU."""
        return int(self.cpu_ns.sum()), int(self.gpu_ns.sum()) if has_gpu else None

    def totals(self, groups: RowGroups | None = None) -> list[CallTotal]:
        groups = groups or RowGroups.by(self.name.codes)
        cpu = groups.stats_by_group(self.cpu_ns)
        gpu = groups.stats_by_group(self.gpu_ns)
        return [
            CallTotal(self.name[first] or "", first, cpu[group], gpu[group])
            for group, first in enumerate(groups.first.tolist())
        ]

    def totals_with_children(
        self, tree: EventTree, is_child: Flags, *keys: Text
    ) -> list[CallTotal]:
        """Totals by name and `keys`, each with those of its direct children where `is_child`."""
        groups = RowGroups.by(self.name.codes, *(key.codes for key in keys))
        rows = np.flatnonzero(is_child)
        call = take_or(renumbering(self.event, len(is_child)), tree.events.parent[rows])
        order = np.argsort(call, kind="stable")[np.count_nonzero(call < 0) :]
        child_calls = SpanCalls.of(tree, rows[order])
        owner = groups.group[call[order]]
        children = defaultdict(list)
        for child in child_calls.totals(RowGroups.by(owner, child_calls.name.codes)):
            children[int(owner[child.first])].append(child)
        totals = enumerate(self.totals(groups))
        return [replace(total, children=tuple(children[group])) for group, total in totals]


def operator_calls(profile: Profile) -> SpanCalls:
    """Returns all operator calls. A compiled program's kernel is a call of the op it names."""
    tree = profile.tree
    work = profile.compiled_work
    host = SpanCalls.of(tree, tree.depth_first(tree.rows(PaddleType.Operator)))
    if not len(work):
        return host
    stated = profile.tables.op_names(work)
    codes = np.append(host.name.codes, stated.codes + len(host.name.values))
    return SpanCalls(
        event=np.append(host.event, work),
        name=Text(codes, [*host.name.values, *stated.values]).compacted(),
        cpu_ns=np.append(host.cpu_ns, np.zeros(len(work), np.int64)),
        gpu_ns=np.append(host.gpu_ns, tree.events.duration_ns[work]),
    )
