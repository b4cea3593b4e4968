"""The critical path of a step, as recorded or with some work made faster."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from steplens.analysis.distributed.stragglers import RankComparison
from steplens.analysis.replay.changes import WORK_CATEGORIES, what_if_changes
from steplens.analysis.replay.model import (
    Changes,
    PathSegments,
    Replay,
    ReplayModel,
    critical_path,
)
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.sampling import THOROUGH, ReplaySample
from steplens.analysis.selection import is_typical_step
from steplens.analysis.timeline import CriticalEvents
from steplens.core.arrays import NONE, Ints, equal_runs, group_ids, sorted_unique, take_or
from steplens.core.errors import SteplensError, require_choice
from steplens.core.notes import Notes
from steplens.core.records import dataclass
from steplens.store.dataset import Dataset
from steplens.store.schema import DEVICE_WORK, Kind, among
from steplens.taxonomy.kernel_names import distinct_names, short_kernel_name

_MAX_UNKNOWN_SHARE = 0.05


@dataclass(frozen=True)
class PathRow:
    """The time per step that the path spends on one kernel, op, kind of time or rank."""

    name: str | None
    kind: str | None
    op: str | None
    rank: int | None
    per_step_ns: int
    share: float


@dataclass(frozen=True)
class ReplayedStep:
    rank: int
    device: str | None
    capture: int
    step: int
    measured_ns: int
    replayed_ns: int


@dataclass(frozen=True)
class CriticalPath:
    """The result of `path`. All times are per step, and `kinds` adds up `rows` by kind."""

    rows: list[PathRow]
    steps: list[ReplayedStep]
    kinds: dict[str, int]
    ranks: dict[int, int]
    """Time per step on each rank that the path leads through."""
    step_ns: int | None
    replayed_ns: int | None
    notes: Notes
    short_names: dict[str, str]
    """For each kernel in the replayed steps, a name that no other has and that `what_if` takes."""


class _PathKey(NamedTuple):
    name: str | None
    kind: str | None
    op: str | None
    rank: int | None


GROUPINGS: dict[str, Callable[[_PathKey], _PathKey]] = {
    "op": lambda key: _PathKey(key.op or key.name, key.kind, key.op, None),
    "kernel": lambda key: _PathKey(key.name, key.kind, key.op, None),
    "kind": lambda key: _PathKey(None, key.kind, None, None),
    "rank": lambda key: _PathKey(None, None, None, key.rank),
}


def path(dataset: Dataset, by: str, what_if: str | None, speedup: float | None) -> CriticalPath:
    """The critical path of the typical step, grouped by one of `GROUPINGS`.

    With `what_if`, it is the path after that work has become `speedup` times as fast, or has gone
    if `speedup` is None.
    """
    require_choice(by, GROUPINGS)
    if what_if is None and speedup is not None:
        raise SteplensError("a speed-up needs something to apply to; name it with --what-if")
    sample = ReplaySample(RankComparison.of(dataset), THOROUGH)
    timelines = [timeline for model in sample.models for timeline in model.timelines]
    changes: Changes = {}
    short_names = distinct_names(dict(_work_names(timelines)))
    if what_if is not None and timelines:
        name = _full_name(what_if, short_names)
        by_timeline = what_if_changes(name, np.inf if speedup is None else speedup, timelines)
        changes = {timeline: [change] for timeline, change in by_timeline.items()}

    time: dict[_PathKey, float] = defaultdict(float)
    steps = []
    measured = 0.0
    for model, (rows, weight) in zip(sample.models, _typical_steps(sample), strict=True):
        replay = model.replay(changes) if changes else model.unchanged
        steps += _replayed_steps(model, replay)
        if not len(rows):
            continue
        leading = model.timelines[0]
        lengths = model.step_lengths(model.unchanged, 0)
        for stretch in critical_path(model, replay, changes, rows):
            for key, total in _stretch_totals(stretch):
                time[key] += weight * total
        host_delay = lengths - model.gains(replay, 0) - model.step_lengths(replay, 0)
        time[_PathKey(None, "host", None, leading.rank)] += weight * host_delay[rows].sum()
        measured += weight * leading.steps.duration_ns[rows].sum()
    return CriticalPath(
        rows=_path_rows(time, by),
        steps=sorted(steps, key=lambda row: (row.rank, row.device or "", row.capture, row.step)),
        kinds={row.kind or "": row.per_step_ns for row in _path_rows(time, "kind")},
        ranks={row.rank or 0: row.per_step_ns for row in _path_rows(time, "rank")},
        step_ns=round(measured) if steps else None,
        replayed_ns=round(sum(time.values())) if steps else None,
        notes=_notes(sample, time, what_if),
        short_names=short_names,
    )


def _work_names(timelines: list[RankTimeline]) -> Iterator[tuple[str, str]]:
    """The name and the short name of each distinct piece of device work."""
    for timeline in timelines:
        events = timeline.events
        short_names = events.name_index.tables[0].short_name
        for code in events.name.take(events.of_kind(*DEVICE_WORK)).used().tolist():
            yield events.name.values[code], short_names[code] or ""


def _full_name(name: str, short_names: dict[str, str]) -> str:
    """The one kernel that a short name singles out by its arguments. Any other name stays."""
    matches = (full for full, short in short_names.items() if short == name)
    return next((full for full in matches if short_kernel_name(full) != name), name)


def _typical_steps(sample: ReplaySample) -> list[tuple[Ints, float]]:
    """For each window, the typical steps of its first rank's slowest device, and their weight."""
    job = sample.comparison.job
    all_rows = []
    typical_rows = []
    weights = []
    for model in sample.models:
        timeline = model.timelines[0]
        rows = _slowest_device_steps(model)
        device = timeline.steps.device[rows[0]] or ""
        parts = np.flatnonzero(job.part_rank == timeline.rank).tolist()
        lengths = np.concatenate([job.steps[part].on_device(device).duration_ns for part in parts])
        all_rows.append(rows)
        typical_rows.append(rows[is_typical_step(timeline.steps.duration_ns[rows], lengths)])
        weights.append(model.weight / len(rows))
    selected = typical_rows if any(map(len, typical_rows)) else all_rows
    total = sum(len(rows) * weight for rows, weight in zip(selected, weights, strict=True))
    return [(rows, weight / total) for rows, weight in zip(selected, weights, strict=True)]


def critical_events(dataset: Dataset) -> dict[tuple[int, int], CriticalEvents]:
    """By rank and capture, where the path of the replayed steps leads."""
    events = defaultdict(list)
    pieces = defaultdict(list)
    for model in ReplaySample(RankComparison.of(dataset), THOROUGH).models:
        for stretch in critical_path(model, model.unchanged, {}, _slowest_device_steps(model)):
            timeline = stretch.timeline
            key = (timeline.rank, timeline.capture)
            events[key].append(timeline.window.ids[stretch.event[stretch.event >= 0]])
            anchor, start, end = _recorded_pieces(stretch)
            pieces[key].append(np.array([timeline.window.ids[anchor], start, end], np.int64))
    return {
        key: CriticalEvents(sorted_unique(np.concatenate(events[key])), *np.hstack(pieces[key]))
        for key in events
    }


def _recorded_pieces(stretch: PathSegments) -> tuple[Ints, Ints, Ints]:
    """For each piece, an event on its track, and when it starts and ends."""
    timeline = stretch.timeline
    events = timeline.events
    if stretch.host_spans:
        start, end = stretch.host_spans
        span = timeline.host.spans_at((start + end) // 2)
        # Between two spans, the host is taken to be on the thread of the one before.
        spans = timeline.host.spans[np.argsort(events.start_ns[timeline.host.spans])]
        before = np.maximum(np.searchsorted(events.start_ns[spans], start, "right") - 1, 0)
        span = np.where(span >= 0, span, spans[before] if len(spans) else NONE)
        return span[span >= 0], start[span >= 0], end[span >= 0]
    kind = take_or(events.kind, stretch.event, Kind.STEP)
    is_work = among(kind, *DEVICE_WORK, Kind.HOST_COLLECTIVE)
    is_work &= stretch.kind in WORK_CATEGORIES
    work = stretch.event[is_work]
    # A collective first waits for other ranks, and meanwhile the path is on those.
    start, end = events.spans(work)
    return work, np.maximum(start, end - stretch.time[is_work].astype(np.int64)), end


def _slowest_device_steps(model: ReplayModel) -> Ints:
    """The steps of the first rank's slowest device."""
    lengths = model.step_lengths(model.unchanged, 0)
    devices = equal_runs(model.timelines[0].steps.device.codes)
    return np.arange(len(lengths))[max(devices, key=lambda run: int(lengths[run].sum()))]


def _stretch_totals(stretch: PathSegments) -> list[tuple[_PathKey, float]]:
    rank = stretch.timeline.rank
    event = stretch.event
    if not (event >= 0).any():
        return [(_PathKey(None, stretch.kind, None, rank), float(stretch.time.sum()))]
    is_work = among(take_or(stretch.timeline.events.kind, event, Kind.STEP), *DEVICE_WORK)
    names = stretch.timeline.events.name.take(event)
    ops = stretch.timeline.window.tables.op_names(event) if is_work.all() else names
    ids, first_rows = group_ids(names.codes, ops.codes)
    totals = np.bincount(ids, stretch.time, len(first_rows)).tolist()
    rows = zip(names.take(first_rows).tolist(), ops.take(first_rows).tolist(), totals, strict=True)
    return [(_PathKey(name, stretch.kind, op, rank), total) for name, op, total in rows]


def _path_rows(time: dict[_PathKey, float], by: str) -> list[PathRow]:
    grouped: dict[_PathKey, float] = defaultdict(float)
    for key, total in time.items():
        grouped[GROUPINGS[by](key)] += total
    step_ns = sum(grouped.values())
    rows = [
        PathRow(*key, round(total), float(total / step_ns))
        for key, total in grouped.items()
        if round(total) > 0
    ]
    return sorted(rows, key=lambda row: (-row.per_step_ns, row.name or "", row.kind or ""))


def _replayed_steps(model: ReplayModel, replay: Replay) -> list[ReplayedStep]:
    rows = []
    for index, timeline in enumerate(model.timelines):
        steps = timeline.steps
        replayed = np.rint(model.step_lengths(model.unchanged, index) - model.gains(replay, index))
        columns = (steps.device, steps.step, steps.duration_ns, replayed.astype(int))
        for device, *values in zip(*(column.tolist() for column in columns), strict=True):
            rows.append(ReplayedStep(timeline.rank, device, timeline.capture, *values))
    return rows


def _notes(sample: ReplaySample, time: dict[_PathKey, float], what_if: str | None) -> Notes:
    notes = sample.notes()
    notes.extend(sample.comparison.job.notes().templates())
    timelines = [timeline for model in sample.models for timeline in model.timelines]
    unknown = sum(total for key, total in time.items() if key.kind == "unknown")
    if unknown > _MAX_UNKNOWN_SHARE * sum(time.values()):
        notes.warn(
            "path_unknown",
            "the device waited for something that the trace does not show; a replay keeps those "
            "delays as they were",
        )
    has_streams = any(len(t.streams.first) > 1 and not t.window.on_cpu for t in timelines)
    if has_streams and not any(timeline.streams.are_waits_stated for timeline in timelines):
        message = "waits between streams are inferred from order and timing"
        info = sample.comparison.job.dataset.parts[0].info
        if info.format == "pytorch" and "hip_runtime_version" not in info.metadata:
            option = "_ExperimentalConfig(enable_cuda_sync_events=True)"
            message += f"; PyTorch states them with {option}"
        notes.info("waits_inferred", message)
    if what_if is not None:
        notes.info("estimate", "the new step time is an estimate, from a replay")
    return notes
