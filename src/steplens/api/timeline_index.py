"""What the timeline knows of a run: its captures on one clock, and their indexes and searches."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.distributed.stragglers import RankComparison
from steplens.analysis.event_query import EventQuery, collective_events
from steplens.analysis.path import critical_events
from steplens.analysis.sampling import QUICK, ReplaySample
from steplens.analysis.selection import counted_steps, in_steps, is_typical_step
from steplens.analysis.timeline import Marks, PathLine, TrackIndex, search_events
from steplens.core.arrays import Ints
from steplens.core.errors import SteplensError
from steplens.core.numbers import NumberSet
from steplens.core.units import format_time
from steplens.core.versions import Self
from steplens.ingest.library import ResultCache
from steplens.store.capture import Tables
from steplens.store.dataset import Dataset, Part
from steplens.views.cohorts import MAX_UNGROUPED_RANKS
from steplens.views.slices import label_of_step

_MAX_INDEXES = 128
_MAX_MARKS = 64
_MAX_SEARCHES = 4
# The captures share these equally.
MAX_HITS = 8_000_000
_NO_ROWS: Ints = np.empty(0, np.int64)


class Search(NamedTuple):
    """Events by part of their name, or else by a query, in some ranks and steps."""

    text: str = ""
    query: str = ""
    rank: str | None = None
    steps: str | None = None


class Hits(NamedTuple):
    """The capture and the row of each hit, in the order to step through them."""

    part: Ints
    row: Ints
    total: int
    """Includes those beyond `MAX_HITS`."""


class StepPlace(NamedTuple):
    label: str
    start_ns: int
    duration_ns: int


class RunIndex:
    """The indexes and searches of one run, each built on first use. Helpers follow the ranks."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.parts = dataset.with_helpers().parts
        self._indexes = ResultCache(_MAX_INDEXES)
        self._marks = ResultCache(_MAX_MARKS)
        self._searches = ResultCache(_MAX_SEARCHES)
        self._whole = ResultCache(1)

    @cached_property
    def _alignment(self) -> tuple[list[int], dict[int, str]]:
        """The clock offsets and notable ranks, without the large table that they come from."""
        comparison = RankComparison(DistributedJob.of(self.dataset))
        is_many = len(self.dataset.ranks) > MAX_UNGROUPED_RANKS
        notable = _notable_ranks(comparison) if is_many else {}
        return comparison.job.matches.clocks.offset.tolist(), notable

    @property
    def notable_ranks(self) -> dict[int, str]:
        return self._alignment[1]

    @cached_property
    def offsets(self) -> list[int]:
        """How far each capture's clock is ahead, in nanoseconds. Helpers go by the first rank's."""
        offsets = self._alignment[0]
        return offsets + offsets[:1] * len(self.dataset.helpers)

    def tracks(self, part: int) -> TrackIndex:
        def build() -> TrackIndex:
            index = TrackIndex(self.parts[part].load())
            _ = index.tracks
            return index

        return self._indexes.get(part, build)

    @cached_property
    def _steps(self) -> tuple[Ints, Ints, int]:
        """The capture and row of each step of the first rank's first device, and a typical one."""
        own = [at for at, part in enumerate(self.parts) if part.rank == self.parts[0].rank]
        tables = [self.parts[at].stored.load().steps for at in own]
        rows = [
            np.flatnonzero((t.device.codes == t.device.codes[:1]) & ~t.is_pause) for t in tables
        ]
        steps = [table.take(kept) for table, kept in zip(tables, rows, strict=True)]
        counted = np.flatnonzero(np.concatenate(counted_steps(steps)))
        lengths = np.concatenate([each.duration_ns for each in steps])
        typical = counted[is_typical_step(lengths[counted])]
        middle = int(typical[len(typical) // 2]) if len(typical) else 0
        return np.repeat(own, list(map(len, rows))), np.concatenate(rows), middle

    @property
    def step_count(self) -> int:
        return len(self._steps[0])

    @property
    def typical_step(self) -> int:
        return self._steps[2]

    def step(self, ordinal: int) -> StepPlace:
        """One of the first rank's steps, counted from 0 through all its captures."""
        if not self.step_count:
            return StepPlace("No step", 0, self.parts[0].info.length_ns)
        part = int(self._steps[0][ordinal])
        row = int(self._steps[1][ordinal])
        steps = self.tracks(part).tables.steps
        start_ns = int(steps.start_ns[row]) - self.offsets[part]
        return StepPlace(label_of_step(steps, row), start_ns, int(steps.duration_ns[row]))

    def _found(self, search: Search, part: int, tables: Tables) -> Ints:
        if not search.query:
            return _in_chosen_steps(search, tables, search_events(tables, search.text))
        query = EventQuery.parse(search.query)
        if query.subject == "finding":
            rank, capture, events = query.evidence
            is_here = (self.parts[part].rank, self.parts[part].capture) == (rank, capture)
            return np.array([e for e in events if is_here and e < len(tables.events)], np.int64)
        if query.subject != "collective":
            return _in_chosen_steps(search, tables, query.events_of(tables))

        def collectives() -> list[Ints]:
            chosen = self.dataset.select(search.rank)
            job = DistributedJob.of(chosen, calls=True)
            keys = ((each.rank, each.capture) for each in chosen.parts)
            rows = dict(zip(keys, collective_events(query, job), strict=True))
            return [rows.get((each.rank, each.capture), _NO_ROWS) for each in self.parts]

        rows = self._searches.get(("collectives", search), collectives)[part]
        return _in_chosen_steps(search, tables, rows)

    def marks(self, search: Search, part: int) -> Marks:
        def find() -> Marks:
            tables = self.tracks(part).tables
            return Marks(tables.events, self._found(search, part, tables))

        return self._marks.get((search, part), find)

    def hits(self, search: Search) -> Hits:
        """In order of time; a finding's evidence keeps its own order."""
        return self._searches.get(search, partial(self._hits, search))

    def _hits(self, search: Search) -> Hits:
        ranks = NumberSet.of(search.rank)
        parts = [at for at, part in enumerate(self.parts) if ranks is None or part.rank in ranks]
        query = EventQuery.parse(search.query) if search.query else None
        if query and query.subject == "finding":
            place = query.evidence[:2]
            parts = [at for at, part in enumerate(self.parts) if (part.rank, part.capture) == place]
            rows = self.marks(search, parts[0]).rows if parts else _NO_ROWS
            return Hits(np.repeat(parts, len(rows)), rows, len(rows))
        total = 0
        kept = [_NO_ROWS]
        times = [_NO_ROWS]
        for part in parts:
            is_few = len(parts) <= MAX_UNGROUPED_RANKS
            tables = self.tracks(part).tables if is_few else self.parts[part].load()
            rows = self.marks(search, part).rows if is_few else self._found(search, part, tables)
            total += len(rows)
            start = tables.events.start_ns[rows]
            earliest = np.argsort(start, kind="stable")[: MAX_HITS // len(parts)]
            kept.append(rows[earliest])
            times.append(start[earliest] - self.offsets[part])
        order = np.argsort(np.concatenate(times), kind="stable")
        part_of_hit = np.repeat(np.array(parts, np.int32), list(map(len, kept[1:])))
        return Hits(part_of_hit[order], np.concatenate(kept)[order], total)

    def _critical(self) -> tuple[dict[int, Ints], PathLine]:
        def find() -> tuple[dict[int, Ints], PathLine]:
            found = critical_events(self.dataset)
            keys = enumerate((part.rank, part.capture) for part in self.parts)
            own = {at: found[key] for at, key in keys if key in found}
            line = PathLine.of((at, self.tracks(at), own[at], self.offsets[at]) for at in own)
            return {at: path.rows for at, path in own.items()}, line

        return self._whole.get("critical", find)

    @property
    def critical_path(self) -> PathLine:
        return self._critical()[1]

    def critical_marks(self, part: int) -> Marks:
        rows = self._critical()[0].get(part, _NO_ROWS)
        return self._marks.get(part, lambda: Marks(self.tracks(part).tables.events, rows))


def _in_chosen_steps(search: Search, tables: Tables, rows: Ints) -> Ints:
    return rows[in_steps(tables.events.step[rows], NumberSet.of(search.steps))]


def _notable_ranks(comparison: RankComparison) -> dict[int, str]:
    """Of many ranks, those to show first, each with a remark."""
    late = {each.rank: each.late_ns for each in comparison.stragglers}
    found = {}
    for rank in ReplaySample(comparison, QUICK).ranks_by_interest:
        remarks = [f"stage {comparison.stages[rank]}"] if comparison.stages else []
        remarks += [f"late by {format_time(late[rank])} a step"] if rank in late else []
        found[rank] = ", ".join(remarks)
    return found


@dataclass(frozen=True)
class ShownRun:
    """A run in its place on a timeline."""

    index: RunIndex
    first_part: int = 0
    """The number on the timeline of its first capture."""
    shift_ns: int = 0
    """What is taken off its times, to bring one of its steps under the other run's."""
    step: int = 0
    """That step, as `RunIndex.step` counts them."""


@dataclass(frozen=True)
class ShownCapture:
    run: ShownRun
    at: int
    """Its place among the captures of its run."""

    @property
    def part(self) -> Part:
        return self.run.index.parts[self.at]

    @property
    def tracks(self) -> TrackIndex:
        return self.run.index.tracks(self.at)

    @property
    def ahead_ns(self) -> int:
        return self.run.index.offsets[self.at] + self.run.shift_ns


@dataclass(frozen=True)
class RunTimeline:
    """The timeline of a run, and perhaps of an older one under it."""

    dataset: Dataset
    runs: list[ShownRun] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.runs:
            self.runs.append(ShownRun(RunIndex(self.dataset)))

    def above(self, older: "RunTimeline", step: int | None, older_step: int | None) -> Self:
        """Both runs, with a step of each starting at one time. By default, a typical one."""
        new = self.runs[0].index
        old = older.runs[0].index
        new_at, old_at = (
            run.typical_step if at is None else max(min(at, run.step_count - 1), 0)
            for run, at in ((new, step), (old, older_step))
        )
        shift_ns = old.step(old_at).start_ns - new.step(new_at).start_ns
        under = ShownRun(old, len(new.parts), shift_ns, old_at)
        return replace(self, runs=[ShownRun(new, step=new_at), under])

    def captures(self) -> Iterator[ShownCapture]:
        return (ShownCapture(run, at) for run in self.runs for at in range(len(run.index.parts)))

    def capture(self, part: int) -> ShownCapture:
        for run in self.runs:
            if 0 <= part - run.first_part < len(run.index.parts):
                return ShownCapture(run, part - run.first_part)
        raise SteplensError(f"there is no capture {part}; the layout lists them")
