"""Totals for the regions that a program marks itself: `record_function`, NVTX and the like."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import field
from functools import partial

import numpy as np

from steplens.analysis.batches import in_batches
from steplens.analysis.platforms import recording_hint
from steplens.analysis.replayed import ReplayedCalls
from steplens.analysis.selection import in_steps
from steplens.core import arrays
from steplens.core.arrays import NONE, Flags, Ints, group_ids, group_sums, take_or
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.core.records import dataclass
from steplens.core.trees import nearest_ancestor, path_ids, rows_by_depth
from steplens.store.capture import Tables
from steplens.store.captured import captured_ops
from steplens.store.columns import Text
from steplens.store.dataset import Dataset, Part
from steplens.store.nesting import enclosing
from steplens.store.schema import DEVICE_WORK, Events, Kind, Phase
from steplens.taxonomy.regions import JIT_CALL, RUNTIME_SPAN, region_name

SEPARATOR = " > "
# Ranges that are never closed nest without limit. Those below this depth count in their ancestor.
MAX_DEPTH = 32
_WORK_KINDS = {Kind.COLLECTIVE: "communication", Kind.COPY: "copy", Kind.MEMSET: "copy"}

_Path = tuple[str, ...]


@dataclass(frozen=True)
class Region:
    """The sums over all calls of one region. Device figures are None if no work is recorded."""

    name: str
    path: str
    """The names from the outermost region down to it; for a name, where it takes most time."""
    depth: int
    calls: int
    host_ns: int
    self_host_ns: int
    device_ns: int | None
    """The kernels, collectives and copies that were launched in it."""
    self_device_ns: int | None
    comm_ns: int | None
    """The collectives among them."""
    device_span_ns: int | None
    """For each call, from the start of its first work on the device to the end of its last."""
    main_kind: str | None
    """The kind of work that takes most of `device_ns`."""
    main_kind_ns: int | None


@dataclass(frozen=True)
class Regions:
    by_name: list[Region]
    """The longest first."""
    by_path: list[Region]
    """Each after its parent, and of siblings the longest first."""
    outside_device_ns: int | None
    """The device work that was launched in no region."""
    notes: Notes


@dataclass
class _RegionSums:
    """Small sums that merge across captures. `work` is by kind, without that of nested regions."""

    times: dict[_Path, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    work: dict[_Path, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, other: "_RegionSums") -> None:
        for own, others in ((self.times, other.times), (self.work, other.work)):
            for path, sums in others.items():
                own[path].update(sums)


def regions(dataset: Dataset, keeps_numbers: bool) -> Regions:
    """Adds up the regions of all captures, by name and by their place among the others."""
    sums = _RegionSums()
    for batch in in_batches(dataset, partial(_sum_capture, dataset.steps, keeps_numbers)):
        for each in batch:
            sums.add(each)
    has_work = any(sums.work.values())
    nested_work: dict[_Path, Counter[str]] = defaultdict(Counter)
    for path, work in sums.work.items():
        for depth in range(1, len(path) + 1):
            nested_work[path[:depth]].update(work)

    def cost(path: _Path) -> tuple[int, int, str]:
        return -nested_work[path].total(), -sums.times[path]["host_ns"], path[-1]

    def region(paths: list[_Path]) -> Region:
        return _merge_paths(sorted(paths, key=cost), sums, nested_work if has_work else None)

    paths = list(sums.times.keys() | nested_work.keys())
    paths.sort(key=lambda path: [cost(path[: depth + 1]) for depth in range(len(path))])
    paths_by_name = defaultdict(list)
    for path in paths:
        paths_by_name[path[-1]].append(path)
    by_name = list(map(region, paths_by_name.values()))
    by_name.sort(key=lambda row: (-(row.device_ns or 0), -row.host_ns, row.name))
    notes = Notes()
    if not paths:
        notes.warn("no_regions", "no annotations in the trace" + recording_hint("regions", dataset))
    elif not has_work:
        notes.info("no_device_time", "no device work in the trace, so device time is absent")
    outside_ns = sums.work[()].total() if has_work else None
    return Regions(by_name, [region([path]) for path in paths], outside_ns, notes)


def _merge_paths(
    paths: list[_Path], sums: _RegionSums, nested_work: dict[_Path, Counter[str]] | None
) -> Region:
    """One row for paths that end in the same name. Time under two calls of it counts once."""
    name = paths[0][-1]
    outermost = [path for path in paths if name not in path[:-1]] or paths
    work = Counter[str]()
    if nested_work is not None:
        for path in outermost:
            work.update(nested_work[path])
    main_kind = max(sorted(+work), key=work.__getitem__, default=None)

    def total(figure: str, among: list[_Path]) -> int:
        return sum(sums.times[path][figure] for path in among)

    def if_measured(value: int) -> int | None:
        return None if nested_work is None else value

    return Region(
        name=name,
        path=SEPARATOR.join(paths[0]),
        depth=len(paths[0]) - 1,
        calls=total("calls", paths),
        host_ns=total("host_ns", outermost),
        self_host_ns=total("self_host_ns", paths),
        device_ns=if_measured(work.total()),
        self_device_ns=if_measured(sum(sums.work[path].total() for path in paths)),
        comm_ns=if_measured(work["communication"]),
        device_span_ns=if_measured(total("device_span_ns", outermost)),
        main_kind=main_kind,
        main_kind_ns=work[main_kind] if main_kind else None,
    )


def _sum_capture(steps: NumberSet | None, keeps_numbers: bool, part: Part) -> _RegionSums:
    tables = part.load()
    events = tables.events
    nesting = RegionPaths(events, keeps_numbers)
    tree = nesting.tree
    path = nesting.path_of_call
    paths = nesting.paths
    work = events.of_kind(*DEVICE_WORK)
    work = work[in_steps(events.step[work], steps)]
    owner = tree.owners(work)

    sums = _RegionSums()
    is_wanted = in_steps(events.step[tree.rows], steps)
    figures = {
        "calls": np.ones(len(tree.rows), np.int64),
        "host_ns": events.duration_ns[tree.rows],
        "self_host_ns": tree.self_host_ns(),
        "device_span_ns": tree.device_span_ns(work, owner),
    }
    for name, values in figures.items():
        totals = group_sums(path[is_wanted], values[is_wanted], len(paths))
        for at in arrays.sorted_unique(path[is_wanted]).tolist():
            sums.times[paths[at]][name] = int(totals[at])
    kinds = work_kinds(tables, work)
    owner_path = take_or(path, owner)
    captured = _CapturedRanges(events, work, keeps_numbers)
    path_of = partial(nesting.joined, captured)
    group, firsts = group_ids(owner_path, captured.innermost, kinds.codes)
    totals = group_sums(group, events.duration_ns[work], len(firsts))
    for first, total in zip(firsts.tolist(), totals.tolist(), strict=True):
        work_by_kind = sums.work[path_of(owner_path[first], captured.innermost[first])]
        work_by_kind[kinds[first] or ""] += total
    calls = captured.calls
    host = take_or(owner_path, arrays.index_of(events.launch[work], calls.launch))
    group, firsts = group_ids(host, calls.captured)
    for first, count in zip(firsts.tolist(), np.bincount(group).tolist(), strict=True):
        sums.times[path_of(host[first], calls.captured[first])]["calls"] += count
    return sums


class RegionPaths:
    """The distinct paths of the regions of one capture, and the events that belong to each."""

    def __init__(self, events: Events, keeps_numbers: bool = False) -> None:
        self._events = events
        self._keeps_numbers = keeps_numbers
        self.tree = tree = _RegionTree(events, keeps_numbers)
        self.path_of_call, examples = path_ids(tree.parent, tree.names.codes)
        self.paths: list[_Path] = []
        parents = take_or(self.path_of_call, tree.parent[examples])
        for row, above in zip(examples, parents, strict=True):
            self.paths.append((*(self.paths[above] if above >= 0 else ()), tree.names[row] or ""))

    def joined(self, captured: "_CapturedRanges", host: int, captured_range: int) -> _Path:
        """One of `paths`, or none, and below it the ranges of a graph that was launched there."""
        outer = self.paths[host] if host >= 0 else ()
        return (*outer, *captured.path(captured_range))[:MAX_DEPTH]

    def around(self, work: Ints) -> tuple[Ints, list[_Path]]:
        """The regions around device work or host ops, as positions in a list of paths."""
        host = take_or(self.path_of_call, self.tree.owners(work))
        captured = _CapturedRanges(self._events, work, self._keeps_numbers)
        group, firsts = group_ids(host, captured.innermost)
        return group, [self.joined(captured, host[at], captured.innermost[at]) for at in firsts]

    def is_inside(self, work: Ints, is_path: Callable[[str], bool]) -> Flags:
        """Flags the work that was launched in a region, or in one below it."""
        group, paths = self.around(work)
        inside = [
            any(is_path(SEPARATOR.join(path[: end + 1])) for end in range(len(path)))
            for path in paths
        ]
        return np.array(inside, bool)[group]

    def calls(self, is_path: Callable[[str], bool]) -> Ints:
        """The calls of one region. One that a graph replays has none, and is given by its work."""
        is_wanted = np.array([is_path(SEPARATOR.join(path)) for path in self.paths], bool)
        calls: Ints = self.tree.rows[is_wanted[self.path_of_call]]
        if len(calls):
            return calls
        work = self._events.of_kind(*DEVICE_WORK)
        return work[self.is_inside(work, is_path)]


class _CapturedRanges:
    """The annotations that were open while a graph was captured. Each replay calls them again."""

    def __init__(self, events: Events, work: Ints, keeps_numbers: bool) -> None:
        self._events = events
        self._keeps_numbers = keeps_numbers
        self._is_range = events.is_kind(Kind.CAPTURED_RANGE)
        self.innermost = nearest_ancestor(events.parent, self._is_range, captured_ops(events, work))
        self.calls = ReplayedCalls.of(events, work, self.innermost, self._is_range)

    def path(self, row: int) -> _Path:
        names = []
        while row != NONE:
            if self._is_range[row]:
                name = self._events.name[row] or ""
                names.append(name if self._keeps_numbers else region_name(name))
            row = int(self._events.parent[row])
        return tuple(reversed(names))


def work_kinds(tables: Tables, work: Ints) -> Text:
    """The family of each compute kernel, and `communication` or `copy` for other work."""
    codes = tables.events.kind[work].astype(np.int32)
    is_kernel = codes == Kind.KERNEL
    families = tables.kernel_families(work[is_kernel])
    codes[is_kernel] = families.codes + len(Kind)
    return Text(codes, [*(_WORK_KINDS.get(kind, "") for kind in Kind), *families.values])


class _RegionTree:
    """The calls of regions in one capture. Columns have a value for each of `rows`.

    Autograd's threads work for the thread that called `backward()`, so their regions and launches
    go under the region that is open there.
    """

    def __init__(self, events: Events, keeps_numbers: bool) -> None:
        self._events = events
        self._is_region = _find_regions(events)
        self._caller = _calling_thread(events, self._is_region)
        self._nest(keeps_numbers)
        # A range that is written twice, one inside the other, is one call.
        is_dropped = self.names.codes == take_or(self.names.codes, self.parent)
        is_dropped &= self._is_nested_on_thread()
        for level in rows_by_depth(self.parent)[MAX_DEPTH - 1 :] if len(self.rows) else ():
            is_dropped[level] = True
        if is_dropped.any():
            self._is_region[self.rows[is_dropped]] = False
            self._nest(keeps_numbers)

    def _nest(self, keeps_numbers: bool) -> None:
        events = self._events
        self.rows = np.flatnonzero(self._is_region)
        self._position = arrays.renumbering(self.rows, len(events))
        names = events.name.take(self.rows).compacted()
        self.names = names if keeps_numbers else names.map_text(region_name)
        above = nearest_ancestor(events.parent, self._is_region, events.parent[self.rows])
        self.parent = self._or_callers(above, self.rows)

    def owners(self, work: Ints) -> Ints:
        """The position in `rows` of the innermost region that launched each piece of work.

        What a runtime launches from threads of its own belongs to the marker of its step.
        """
        events = self._events
        origin = events.origin_of(work)
        found = self._or_callers(nearest_ancestor(events.parent, self._is_region, origin), origin)
        is_foreign = (found < 0) & (take_or(events.track, origin) != self._caller)
        markers = np.flatnonzero(events.kind[self.rows] == Kind.STEP)
        markers = markers[events.step[self.rows[markers]] >= 0]
        in_step = arrays.index_of(events.step[self.rows[markers]], events.step[work[is_foreign]])
        found[is_foreign] = take_or(markers, in_step)
        return found

    def _or_callers(self, found: Ints, spans: Ints) -> Ints:
        events = self._events
        rows = np.flatnonzero((found < 0) & (spans >= 0))
        is_backward = events.phase[spans[rows]] == Phase.BACKWARD
        rows = rows[is_backward & (events.track[spans[rows]] != self._caller)]
        if len(rows) and self._caller != NONE:
            thread = np.full(len(rows), self._caller)
            inner = enclosing(events, self._is_region, thread, events.start_ns[spans[rows]])
            found[rows] = nearest_ancestor(events.parent, self._is_region, inner)
        return take_or(self._position, found)

    def _is_nested_on_thread(self) -> Flags:
        track = self._events.track[self.rows]
        return np.asarray((self.parent >= 0) & (track == take_or(track, self.parent)))

    def self_host_ns(self) -> Ints:
        length = self._events.duration_ns[self.rows]
        nested = self._is_nested_on_thread()
        inside = group_sums(self.parent[nested], length[nested], len(self.rows))
        return np.asarray(np.maximum(length - inside, 0))

    def device_span_ns(self, work: Ints, owner: Ints) -> Ints:
        start, end = self._events.spans(work[owner >= 0])
        first = np.full(len(self.rows), np.iinfo(np.int64).max)
        last = np.full(len(self.rows), np.iinfo(np.int64).min)
        np.minimum.at(first, owner[owner >= 0], start)
        np.maximum.at(last, owner[owner >= 0], end)
        for level in reversed(rows_by_depth(self.parent)):
            np.minimum.at(first, self.parent[level], first[level])
            np.maximum.at(last, self.parent[level], last[level])
        return np.where(last >= first, last - first, 0)


def _find_regions(events: Events) -> Flags:
    """Flags the annotations. In a format that has no such kind, plain spans may be annotations."""
    is_region = events.is_kind(Kind.STEP, Kind.LOADER, Kind.ANNOTATION)
    if events.is_kind(Kind.ANNOTATION).any() or not len(spans := events.of_kind(Kind.SPAN)):
        return is_region
    marks = np.append(events.of_kind(Kind.STEP), events.with_name(spans, JIT_CALL.search))
    if len(marks):
        spans = spans[np.isin(events.track[spans], events.track[marks])]
    elif events.is_kind(Kind.OP, *DEVICE_WORK).any():
        return is_region
    is_runtime = events.mask(events.with_name(spans, RUNTIME_SPAN.search))
    is_runtime |= events.is_kind(Kind.OP, Kind.LOADER)
    is_region[spans[nearest_ancestor(events.parent, is_runtime, spans) < 0]] = True
    return is_region


def _calling_thread(events: Events, is_region: Flags) -> int:
    """The track of the loop: the one with most time in regions that do not start in backward."""
    rows = np.flatnonzero(is_region)
    if (is_marker := events.kind[rows] == Kind.STEP).any():
        rows = rows[is_marker]
    elif (is_forward := events.phase[rows] != Phase.BACKWARD).any():
        rows = rows[is_forward]
    if not len(rows):
        return NONE
    return int(np.bincount(events.track[rows], events.duration_ns[rows]).argmax())
