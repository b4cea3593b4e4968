"""The routes behind the timeline, for the page and for a notebook.

Each takes a `RunTimeline`, and gives the members of a JSON object. Their times are on one clock for
all ranks. A capture goes by its place in the layout, which is called its `part`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np

from steplens.analysis.event_query import EventQuery
from steplens.analysis.timeline import Track, bucket_maxima, event_detail, totals_between
from steplens.api.operation import Option, RankList, StepList
from steplens.api.timeline_index import RunTimeline, Search, ShownCapture, ShownRun
from steplens.core.errors import SteplensError
from steplens.core.notes import condense_notes
from steplens.core.numbers import format_numbers
from steplens.core.units import plural
from steplens.taxonomy.kernel_names import short_kernel_name
from steplens.views import slices as view
from steplens.views.text import printable

__all__ = ["ROUTES", "RunTimeline"]

# These keep a response to about a megabyte at the very worst.
_MAX_LANES = 200
_MAX_BUCKETS = 24_000
_MAX_WIDTH_PIXELS = 8192
_MAX_LABELS = 1200
_MAX_TOTALS = 2000
_LANE_RANGE = re.compile(r"([0-9]{1,6}):([0-9]{1,6}):([0-9]{1,5})-([0-9]{1,5})")
PartNumber = Annotated[int, Option("A capture's place in the layout.")]
Time = Annotated[int, Option("Nanoseconds from the run's origin.")]
SearchText = Annotated[str, Option("Part of a name, in any case.")]
Query = Annotated[str, Option("The events of a table's row or of a finding, in place of a text.")]


def layout(timeline: RunTimeline) -> dict[str, Any]:
    """The captures, each with its place on the common clock, and what spoils the picture."""
    parts = list(map(_describe_capture, timeline.captures()))
    for run in timeline.runs:
        for place, (rank, remark) in enumerate(run.index.notable_ranks.items()):
            first = next(part for part in parts[run.first_part :] if part["rank"] == rank)
            first |= {"lead": place, "remark": remark}
    found = {"parts": parts, "warnings": list(_warnings(timeline))}
    if len(timeline.runs) > 1:
        found["aligned"] = list(map(_aligned_step, timeline.runs))
    return found


def _describe_capture(capture: ShownCapture) -> dict[str, Any]:
    part = capture.part
    start_ns = part.offset_ns - capture.ahead_ns
    found: dict[str, Any] = {
        "rank": part.rank,
        "capture": part.capture,
        "ahead_ns": capture.ahead_ns,
        "start_ns": start_ns,
        "end_ns": start_ns + part.info.length_ns,
    }
    if capture.run.first_part:
        found["is_old"] = True
    if part.rank < 0:
        found["remark"] = f"{part.source}, no device work"
    elif part.info.process.is_truncated:
        found["remark"] = "incomplete: its file is cut short"
    return found


def _warnings(timeline: RunTimeline) -> Iterator[str]:
    for run in timeline.runs:
        for note in condense_notes(run.index.dataset.notes().formatted()):
            if note.level == "warning":
                yield printable(f"Older run: {note.message}" if run.first_part else note.message)


def _aligned_step(run: ShownRun) -> dict[str, Any]:
    step = run.index.step(run.step)
    place = {"at": run.step, "count": run.index.step_count}
    return step._asdict() | place | {"start_ns": step.start_ns - run.shift_ns}


def tracks(timeline: RunTimeline, part: PartNumber) -> dict[str, Any]:
    """The tracks of one capture, and where its steps lie."""
    capture = timeline.capture(part)
    index = capture.tracks
    rows = [
        {
            "name": t.name,
            "kind": t.kind,
            "lanes": len(t.lanes),
            "highest": None if t.value is None else float(t.value.max()),
        }
        for t in index.tracks
    ]
    start_ns, end_ns = (time - capture.ahead_ns for time in index.extent)
    found = {"tracks": rows, "start_ns": start_ns, "end_ns": end_ns}
    if index.hidden_counters:
        found["remark"] = f"{plural(index.hidden_counters, 'more counter')} not drawn; SQL has all"
    return found


def slices(
    timeline: RunTimeline,
    lanes: Annotated[str, Option("As capture:track:first-last, split by commas.")],
    start: Time,
    end: Time,
    width: Annotated[int, Option("In pixels.")],
    search: SearchText = "",
    of: Query = "",
    rank: RankList = None,
    steps: StepList = None,
    critical: Annotated[bool, Option("Marks the critical path.")] = False,
) -> dict[str, Any]:
    """What these lanes show between two times. A slice is marked if any event in it is."""
    requested = _parse_lanes(lanes)
    if not (start < end and 0 < width <= _MAX_WIDTH_PIXELS):
        raise SteplensError(f"start must be before end, and width from 1 to {_MAX_WIDTH_PIXELS}")
    count = max(min(width // 2, _MAX_BUCKETS // len(requested)), 1)
    edges = start + (np.arange(count + 1) * ((end - start) / count)).astype(np.int64)
    wanted = Search(search, of, rank, steps)
    found: list[dict[str, Any]] = []
    for part, number, depth in requested:
        capture = timeline.capture(part)
        index = capture.tracks
        shift = capture.ahead_ns
        track = index.tracks[number] if number < len(index.tracks) else Track("", "")
        if track.time is not None and track.value is not None:
            levels = bucket_maxima(track.time, track.value, edges + shift)
            drawn: dict[str, object] = {"levels": view.to_base64(levels.astype("<f4"))}
        elif depth < len(track.lanes):
            lane = track.lanes[depth]
            buckets = lane.between(edges + shift)
            packed = view.pack_slices(buckets, start + shift, width / (end - start))
            packed["look"] = view.colours(index.tables, track, buckets.row)
            run = capture.run.index
            if track.kind != "steps" and (search or of):
                packed["look"][run.marks(wanted, capture.at).within(lane, buckets)] |= view.MATCHES
            if track.kind != "steps" and critical:
                is_critical = run.critical_marks(capture.at).within(lane, buckets)
                packed["look"][is_critical] |= view.CRITICAL
            labels = view.labels(packed, index.tables, track, _MAX_LABELS // len(requested), width)
            drawn = {"slices": view.to_base64(packed), "labels": labels}
        else:
            raise SteplensError(f"capture {part} has no lane {depth} in track {number}")
        found.append({"lane": f"{part}:{number}:{depth}", **drawn})
    return {"lanes": found} | (_path_between(timeline, start, end, width) if critical else {})


def _path_between(timeline: RunTimeline, start: int, end: int, width: int) -> dict[str, Any]:
    """The stretches of the critical path in view, and in which steps it is known."""
    stretches = []
    known = []
    for run in timeline.runs:
        line = run.index.critical_path
        shift = run.shift_ns
        for part, track, first, last, is_joined in line.between(start + shift, end + shift, width):
            stretches.append([run.first_part + part, track, first - shift, last - shift, is_joined])
        noun = "steps" if len(line.steps) > 1 else "step"
        steps = f"{noun} {format_numbers(line.steps)}" if line.steps else "no step"
        known.append(f"{steps} of the older run" if run.first_part else steps)
    return {"path": stretches, "path_remark": f"Traced in {' and '.join(known)}"}


def _parse_lanes(text: str) -> list[tuple[int, int, int]]:
    """The capture, track and depth of each lane that `text` names."""
    found: list[tuple[int, int, int]] = []
    for match in map(_LANE_RANGE.fullmatch, text.split(",")):
        part, track, first, last = map(int, match.groups()) if match else (0, 0, 1, 0)
        if not 0 <= last - first < _MAX_LANES - len(found):
            raise SteplensError(f"write up to {_MAX_LANES} lanes as capture:track:first-last")
        found += [(part, track, depth) for depth in range(first, last + 1)]
    return found


def event(
    timeline: RunTimeline, part: PartNumber, event: Annotated[int, Option("Its id.")]
) -> dict[str, Any]:
    """One event, with the arrows that it is part of."""
    capture = timeline.capture(part)
    index = capture.tracks
    events = index.tables.events
    if not 0 <= event < len(events):
        raise SteplensError(f"capture {part} has no event {event}")

    def point(row: int) -> dict[str, Any]:
        return {
            "event": row,
            "name": view.shorten_label(short_kernel_name(events.name[row] or "")),
            "start_ns": int(events.start_ns[row]) - capture.ahead_ns,
            "place": index.place_of(row),
        }

    detail = event_detail(index.tables, event)
    title = index.title_of(event)
    arrows = [[point(source), point(target)] for source, target in detail.arrows]
    return vars(detail) | point(event) | {"name": detail.name, "title": title, "arrows": arrows}


def search(
    timeline: RunTimeline,
    text: SearchText = "",
    of: Query = "",
    hit: Annotated[int, Option("Which one, in order of time. It wraps around.")] = 0,
    rank: RankList = None,
    steps: StepList = None,
) -> dict[str, Any]:
    """How many events match, and one of them. Those of an older run come last."""
    query = EventQuery.parse(of) if of else None
    # Evidence is given by its ids, which mean nothing in another run.
    runs = timeline.runs[: 1 if query and query.subject == "finding" else None]
    found = [run.index.hits(Search(text, of, rank, steps)) for run in runs]
    count = sum(len(hits.row) for hits in found)
    reply: dict[str, Any] = {"count": count, "total": sum(hits.total for hits in found)}
    if query:
        reply["title"] = printable(query.title)
    at = hit % max(count, 1)
    for run, hits in zip(runs, found, strict=True):
        if 0 <= at < len(hits.row):
            place = {"part": run.first_part + int(hits.part[at]), "event": int(hits.row[at])}
            reply |= {"hit": hit % count, **place}
        at -= len(hits.row)
    return reply


def totals(
    timeline: RunTimeline,
    start: Time,
    end: Time,
    parts: Annotated[str, Option("Captures, split by commas.")],
) -> dict[str, Any]:
    """Time by name within a range, from all events and not just those drawn.

    An older run's figures stand beside the others, with `old_` before their names.
    """
    if start >= end or not re.fullmatch(r"[0-9]{1,6}(,[0-9]{1,6}){0,63}", parts):
        raise SteplensError("start must be before end, and parts up to 64 numbers")
    sides = ("", "old_")[: len(timeline.runs)]
    whole = Counter({f"{side}{name}": 0 for side in sides for name in ("busy_ns", "captures")})
    blank = {f"{side}{name}": 0 for side in sides for name in ("calls", "total_ns")}
    sums: dict[tuple[str, str], dict[str, int]] = {}
    for capture in map(timeline.capture, set(map(int, parts.split(",")))):
        side = "old_" if capture.run.first_part else ""
        shift = capture.ahead_ns
        by_name, busy_ns = totals_between(capture.tracks.tables, start + shift, end + shift)
        whole[f"{side}busy_ns"] += busy_ns
        whole[f"{side}captures"] += 1
        for each in by_name:
            own = sums.setdefault((each.name, each.kind), dict(blank))
            own[f"{side}total_ns"] += each.total_ns
            own[f"{side}calls"] += each.calls
    ranked = sorted(sums, key=lambda key: -max(sums[key][f"{side}total_ns"] for side in sides))
    rows = [{"name": name, "kind": kind, **sums[name, kind]} for name, kind in ranked[:_MAX_TOTALS]]
    return {"rows": rows, "total": len(sums), **whole}


ROUTES: tuple[Callable[..., dict[str, Any]], ...] = (layout, tracks, slices, event, search, totals)
