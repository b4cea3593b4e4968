"""Chooses the stretches of a run that a report's timeline holds, and the captures shown in each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from steplens.analysis.selection import (
    counted_steps,
    has_step_kind,
    in_steps,
    main_step_kind,
    typical_step_ns,
)
from steplens.api.timeline_index import RunIndex
from steplens.core.units import format_time
from steplens.store.dataset import Part
from steplens.store.schema import Steps, StepSource
from steplens.views.slices import label_of_step

_MAX_CAPTURES = 16
# Around evidence without its step, this many times its length is shown on each side.
_ROOM = 3
_MIN_ROOM_NS = 1_000_000


class EventId(NamedTuple):
    rank: int
    capture: int
    row: int


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a run, on the clock that all its ranks share."""

    title: str
    detail: str
    start_ns: int
    end_ns: int
    step: int | None
    parts: dict[int, int | None]
    """The captures to show, the most wanted first, each with its step if that is the same one."""
    evidence: EventId | None = None
    """The event for whose sake it is here, unless it is the typical or the worst step."""


class _StepRow(NamedTuple):
    part: int
    row: int


def choose_excerpts(index: RunIndex, evidence: Sequence[EventId]) -> list[Excerpt]:
    """The typical step, the worst one, and then the excerpts that could show each of the events."""
    chooser = _Chooser(index, [event.rank for event in evidence])
    return [*chooser.main_steps(), *(each for e in evidence for each in chooser.around_event(e))]


def _steps_of(part: Part) -> Steps:
    return part.load().steps


class _Chooser:
    def __init__(self, index: RunIndex, blamed_ranks: Sequence[int]) -> None:
        self._index = index
        self._steps = index.dataset.with_helpers().map(_steps_of)
        self._notable = list(dict.fromkeys([*index.notable_ranks, *blamed_ranks]))

    def main_steps(self) -> Iterator[Excerpt]:
        """Of the steps that the summary averages, the nearest to its length, and the longest."""
        dataset = self._index.dataset
        own = self._steps[: len(dataset.parts)]
        wanted = [np.flatnonzero(in_steps(steps.step, dataset.steps)) for steps in own]
        tables = [steps.take(rows) for steps, rows in zip(own, wanted, strict=True)]
        flags = counted_steps(tables, [part.rank for part in dataset.parts])
        kind = main_step_kind(tables)
        rows = [
            rows[is_counted & has_step_kind(steps, kind)]
            for rows, is_counted, steps in zip(wanted, flags, tables, strict=True)
        ]
        counted = [steps.take(each) for steps, each in zip(own, rows, strict=True)]
        if (typical_ns := typical_step_ns(counted)) is None:
            return
        lengths = np.concatenate([steps.duration_ns for steps in counted])
        parts = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        typical, worst = (
            _StepRow(int(parts[at]), int(np.concatenate(rows)[at]))
            for at in (np.abs(lengths - typical_ns).argmin(), lengths.argmax())
        )
        self._notable.insert(0, dataset.parts[worst.part].rank)
        first = self._around(typical, "Typical step")
        second = self._around(worst, "Worst step")
        if first.parts.get(worst.part) != second.step:
            yield from (first, second)
            return
        # One rank's typical step can be another's worst.
        detail = first.detail if worst == typical else f"{first.detail}; {second.detail}"
        order = dict.fromkeys([typical.part, worst.part]) | first.parts
        title = "Typical and worst step"
        if own[typical.part].source[typical.row] == StepSource.WINDOW:
            title = "Whole capture"
            detail = f"no steps found, {format_time(first.end_ns - first.start_ns)}"
        yield replace(first, title=title, detail=detail, parts=order)

    def around_event(self, event: EventId) -> Iterator[Excerpt]:
        """Its step, and then, in case that is too large, only its surroundings."""
        part = [(each.rank, each.capture) for each in self._index.parts].index(event[:2])
        events = self._index.tracks(part).tables.events
        step = int(events.step[event.row])
        if step >= 0 and len(rows := np.flatnonzero(self._steps[part].step == step)):
            yield replace(self._around(_StepRow(part, int(rows[0])), "Evidence"), evidence=event)
        start_ns = int(events.start_ns[event.row]) - self._index.offsets[part]
        duration_ns = int(events.duration_ns[event.row])
        room_ns = max(_ROOM * duration_ns, _MIN_ROOM_NS)
        span = (start_ns - room_ns, start_ns + duration_ns + room_ns)
        detail = f"rank {event.rank}, at {format_time(start_ns)}"
        yield Excerpt("Evidence", detail, *span, None, {part: None}, event)

    def _around(self, anchor: _StepRow, title: str) -> Excerpt:
        """One step of one device, with what the other captures show at that time."""
        index = self._index
        steps = self._steps[anchor.part]
        number = int(steps.step[anchor.row])
        own_start = int(steps.start_ns[anchor.row]) - index.offsets[anchor.part]
        own_end = int(steps.end_ns[anchor.row]) - index.offsets[anchor.part]
        times = [own_start, own_end]
        # The host starts a step early, and the device's work meanwhile must not look like a gap.
        host_start = int(steps.host_start_ns[anchor.row]) - index.offsets[anchor.part]
        times.append(max(host_start, 2 * own_start - own_end))
        parts: dict[int, int | None] = {anchor.part: number}
        for part in sorted(range(len(index.parts)), key=self._priority):
            other = self._steps[part]
            start = other.start_ns - index.offsets[part]
            end = other.end_ns - index.offsets[part]
            overlaps = (start < own_end) & (end > own_start)
            is_helper = part >= len(index.dataset.parts)
            if len(parts) < _MAX_CAPTURES and (overlaps.any() or is_helper):
                is_same = overlaps & (other.step == number) & (not is_helper)
                parts.setdefault(part, number if is_same.any() else None)
                times += [*start[is_same].tolist(), *end[is_same].tolist()]
        label = label_of_step(steps, anchor.row).lower()
        where = f" of rank {index.parts[anchor.part].rank}" if len(index.dataset.ranks) > 1 else ""
        detail = f"{label}{where}, {format_time(own_end - own_start)}"
        return Excerpt(title, detail, min(times), max(times), number, parts)

    def _priority(self, part: int) -> int:
        rank = self._index.parts[part].rank
        return self._notable.index(rank) if rank in self._notable else len(self._notable)
