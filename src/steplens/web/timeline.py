"""The routes behind the timeline. Their times are on one clock for all ranks."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.path import critical_events
from steplens.analysis.sampling import QUICK, Sample
from steplens.analysis.selection import in_steps
from steplens.analysis.short_names import short_kernel
from steplens.analysis.timeline.details import detail_of, hits, matching_names, totals_between
from steplens.analysis.timeline.index import Index, Track, highest_between
from steplens.api.declaration import About
from steplens.core.arrays import Flags, Ints, follow
from steplens.core.errors import SteplensError
from steplens.core.numbers import NumberSet
from steplens.core.units import format_time
from steplens.store.dataset import Dataset, Part
from steplens.views.cohorts import MANY
from steplens.web.library import Library, Once
from steplens.web.parameters import Ranks, RunName, StepNumbers
from steplens.web.slices import CRITICAL, MATCHES, Records, dress, encoded, label, records_of

# These keep an answer to about a megabyte at the very worst.
_MAX_LANES, _MAX_BUCKETS, _WIDEST, _MAX_LABELS = 200, 24_000, 8192, 1200
_MAX_TOTALS, _MAX_KEPT = 100, 128
# The captures share these equally.
_MAX_HITS = 8_000_000
_WANTED = re.compile(r"([0-9]{1,6}):([0-9]{1,6}):([0-9]{1,5})-([0-9]{1,5})")

PartNumber = Annotated[int, About("A capture's place in the layout.")]
Time = Annotated[int, About("Nanoseconds from the run's origin.")]


@dataclass(frozen=True)
class _View:
    dataset: Dataset
    _kept: Once = field(default_factory=lambda: Once(_MAX_KEPT))

    @cached_property
    def _compared(self) -> tuple[list[int], dict[int, str]]:
        """Only this much is kept: the table of all collectives may be large."""
        comparison = Comparison(Job.of(self.dataset))
        offsets = comparison.job.matches.clocks.offset.tolist()
        return offsets, _worth_opening(comparison) if len(self.dataset.ranks) > MANY else {}

    @cached_property
    def shown(self) -> Dataset:
        """The ranks' captures, and then the helpers'."""
        return self.dataset.with_helpers()

    @cached_property
    def offsets(self) -> list[int]:
        """A helper has no collectives to align it by, so it goes by the first rank's clock."""
        own = self._compared[0]
        return own + own[:1] * len(self.dataset.helpers)

    @property
    def leading(self) -> dict[int, str]:
        """Of many ranks, those to show first, each with a word on it."""
        return self._compared[1]

    def index(self, part: int) -> Index:
        if not 0 <= part < len(self.shown.parts):
            raise SteplensError(f"there is no capture {part}; the layout lists them")

        def built() -> Index:
            index = Index(self.shown.parts[part].load())
            _ = index.tracks
            return index

        return self._kept.get(part, built)

    def matching(self, part: int, text: str) -> Flags:
        return self._kept.get(
            ("names", part, text), lambda: matching_names(self.index(part).tables, text)
        )

    def critical(self, part: int) -> Ints:
        own = self.shown.parts[part]
        found = self._kept.get("critical", lambda: critical_events(self.dataset))
        return found.get((own.rank, own.capture), np.empty(0, np.int64))

    def hits(self, text: str, rank: str | None, steps: str | None) -> tuple[Ints, Ints]:
        """Captures and events, in order of time."""
        ranks, numbers = NumberSet.of(rank), NumberSet.of(steps)

        def found() -> tuple[Ints, Ints]:
            most = _MAX_HITS // max(
                sum(ranks is None or p.rank in ranks for p in self.shown.parts), 1
            )
            rows, times = zip(
                *self.shown.map(partial(_hits, text, ranks, numbers, most)), strict=True
            )
            part = np.repeat(np.arange(len(rows)), list(map(len, rows)))
            order = np.argsort(np.concatenate(times) - np.array(self.offsets)[part], kind="stable")
            return part[order], np.concatenate(rows)[order]

        return self._kept.get(("hits", text, rank, steps), found)


def _worth_opening(comparison: Comparison) -> dict[int, str]:
    late, found = {each.rank: each.late_ns for each in comparison.late}, {}
    for rank in Sample(comparison, QUICK).telling:
        told = [f"stage {comparison.stages[rank]}"] if comparison.stages else []
        told += [f"late by {format_time(late[rank])} a step"] if rank in late else []
        found[rank] = ", ".join(told)
    return found


def _hits(
    text: str, ranks: NumberSet | None, steps: NumberSet | None, most: int, part: Part
) -> tuple[Ints, Ints]:
    if ranks is not None and part.rank not in ranks:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    rows = hits(tables := part.load(), text)
    rows = rows[in_steps(tables.events.step[rows], steps)]
    rows = rows[np.argsort(tables.events.start_ns[rows], kind="stable")[:most]]
    return rows, tables.events.start_ns[rows]


def _view(library: Library, run: str) -> _View:
    return library.remembered([run], "timeline", lambda: _View(library.dataset(run)))


def layout(library: Library, run: RunName) -> dict[str, Any]:
    """The captures, each with its place on the common clock."""
    view = _view(library, run)
    parts: list[dict[str, Any]] = [
        {
            "rank": part.rank,
            "capture": part.capture,
            "ahead_ns": ahead,
            "start_ns": part.offset_ns - ahead,
            "end_ns": part.offset_ns - ahead + part.info.length_ns,
        }
        for part, ahead in zip(view.shown.parts, view.offsets, strict=True)
    ]
    for place, helper in enumerate(view.dataset.helpers, len(view.dataset.parts)):
        parts[place]["remark"] = f"{helper.source}, no device work"
    for place, (rank, remark) in enumerate(view.leading.items()):
        first = next(part for part in parts if part["rank"] == rank)
        first |= {"lead": place, "remark": remark}
    return {"parts": parts}


def tracks(library: Library, run: RunName, part: PartNumber) -> dict[str, Any]:
    """The tracks of one capture."""
    view = _view(library, run)
    index, steps = view.index(part), view.index(part).tables.steps
    rows = [
        {
            "name": t.name,
            "kind": t.kind,
            "lanes": len(t.lanes),
            "highest": None if t.value is None else float(t.value.max()),
        }
        for t in index.tracks
    ]
    start, end = (
        int(time) - view.offsets[part]
        for time in (steps.start_ns.min(initial=index.end_ns), index.end_ns)
    )
    return {"tracks": rows, "start_ns": start, "end_ns": end}


def slices(
    library: Library,
    run: RunName,
    lanes: Annotated[str, About("As capture:track:first-last, split by commas.")],
    start: Time,
    end: Time,
    width: Annotated[int, About("In pixels.")],
    search: Annotated[str, About("Marks the slices whose names have this.")] = "",
    critical: Annotated[bool, About("Marks the critical path.")] = False,
) -> dict[str, Any]:
    """What these lanes show between two times."""
    view, wanted = _view(library, run), _wanted(lanes)
    if not (start < end and 0 < width <= _WIDEST):
        raise SteplensError(f"start must be before end, and width from 1 to {_WIDEST}")
    count = max(min(width // 2, _MAX_BUCKETS // len(wanted)), 1)
    edges = start + (np.arange(count + 1) * ((end - start) / count)).astype(np.int64)
    found: list[dict[str, Any]] = []
    for part, number, depth in wanted:
        index, shift = view.index(part), view.offsets[part]
        track = index.tracks[number] if number < len(index.tracks) else Track("", "")
        if track.time is not None and track.value is not None:
            drawn: dict[str, object] = {
                "levels": encoded(
                    highest_between(track.time, track.value, edges + shift).astype("<f4")
                )
            }
        elif depth < len(track.lanes):
            buckets = track.lanes[depth].between(edges + shift)
            packed = records_of(buckets, start + shift, width / (end - start))
            labels = dress(packed, index, track, _MAX_LABELS // len(wanted), width)
            if track.kind != "steps":
                _mark(packed, view, part, search, critical)
            drawn = {"slices": encoded(packed), "labels": labels}
        else:
            raise SteplensError(f"capture {part} has no lane {depth} in track {number}")
        found.append({"lane": f"{part}:{number}:{depth}", **drawn})
    return {"lanes": found}


def _wanted(text: str) -> list[tuple[int, int, int]]:
    found: list[tuple[int, int, int]] = []
    for match in map(_WANTED.fullmatch, text.split(",")):
        part, track, first, last = map(int, match.groups()) if match else (0, 0, 1, 0)
        if not 0 <= last - first < _MAX_LANES - len(found):
            raise SteplensError(f"write up to {_MAX_LANES} lanes as capture:track:first-last")
        found += [(part, track, depth) for depth in range(first, last + 1)]
    return found


def _mark(packed: Records, view: _View, part: int, search: str, critical: bool) -> None:
    rows = packed["row"]
    if search:
        codes = view.index(part).tables.events.name.codes[rows]
        packed["look"][view.matching(part, search)[codes]] |= MATCHES
    if critical:
        path = view.critical(part)
        packed["look"][follow(path, np.searchsorted(path, rows, "right") - 1) == rows] |= CRITICAL


def event(
    library: Library, run: RunName, part: PartNumber, event: Annotated[int, About("Its id.")]
) -> dict[str, Any]:
    """One event, with the arrows that it is part of."""
    view = _view(library, run)
    index, shift = view.index(part), view.offsets[part]
    if not 0 <= event < len(index.tables.events):
        raise SteplensError(f"capture {part} has no event {event}")

    def point(row: int) -> dict[str, Any]:
        events = index.tables.events
        start = int(events.start_ns[row]) - shift
        return {
            "event": row,
            "name": label(events.name[row] or "", True),
            "start_ns": start,
            "place": index.place_of(row),
        }

    detail = detail_of(index.tables, event)
    is_kernel = detail.kind in ("kernel", "collective")
    title = short_kernel(detail.name or "") if is_kernel else detail.name
    arrows = [[point(source), point(target)] for source, target in detail.arrows]
    return vars(detail) | point(event) | {"name": detail.name, "title": title, "arrows": arrows}


def search(
    library: Library,
    run: RunName,
    text: Annotated[str, About("Part of a name, in any case.")],
    hit: Annotated[int, About("Which one, in order of time. It wraps around.")] = 0,
    rank: Ranks = None,
    steps: StepNumbers = None,
) -> dict[str, Any]:
    """How many events have this in their name, and one of them."""
    parts, rows = _view(library, run).hits(text, rank, steps)
    if not len(rows):
        return {"count": 0}
    hit %= len(rows)
    return {"count": len(rows), "hit": hit, "part": int(parts[hit]), "event": int(rows[hit])}


def totals(
    library: Library,
    run: RunName,
    start: Time,
    end: Time,
    parts: Annotated[str, About("Captures, split by commas.")],
) -> dict[str, Any]:
    """Time by name within a range, from all events and not just those drawn."""
    view, busy = _view(library, run), 0
    time, calls = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    if start >= end or not re.fullmatch(r"[0-9]{1,6}(,[0-9]{1,6}){0,63}", parts):
        raise SteplensError("start must be before end, and parts up to 64 numbers")
    for part in set(map(int, parts.split(","))):
        tables, shift = view.index(part).tables, view.offsets[part]
        found, own = totals_between(tables, start + shift, end + shift)
        busy += own
        for each in found:
            time[each.name, each.kind] += each.total_ns
            calls[each.name, each.kind] += each.calls
    rows = [
        {"name": name, "kind": kind, "calls": calls[name, kind], "total_ns": total}
        for (name, kind), total in time.most_common(_MAX_TOTALS)
    ]
    return {"rows": rows, "busy_ns": busy}


ROUTES = (layout, tracks, slices, event, search, totals)
