"""The critical path of a step, as recorded or with some work made faster."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.replay.critical import Stretch, critical_path
from steplens.analysis.replay.scene import Changes, Replay, Scene
from steplens.analysis.replay.what_if import changes_for
from steplens.analysis.sampling import THOROUGH, Sample
from steplens.analysis.selection import steps_on, typical
from steplens.core.arrays import Ints, follow, group_ids, runs
from steplens.core.errors import SteplensError, one_of
from steplens.core.notes import Notes
from steplens.store.dataset import Dataset
from steplens.store.schema import DEVICE_WORK, Kind, among

_UNKNOWN_WORTH_A_WARNING = 0.05


@dataclass(frozen=True)
class PathRow:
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
    rows: list[PathRow]
    steps: list[ReplayedStep]
    kinds: dict[str, int]
    ranks: dict[int, int]
    """Time per step on each rank that the path leads through."""
    step_ns: int | None
    replayed_ns: int | None
    notes: Notes


class _Key(NamedTuple):
    name: str | None
    kind: str | None
    op: str | None
    rank: int | None


BY: dict[str, Callable[[_Key], _Key]] = {
    "op": lambda key: _Key(key.op or key.name, key.kind, key.op, None),
    "kernel": lambda key: key._replace(rank=None),
    "kind": lambda key: _Key(None, key.kind, None, None),
    "rank": lambda key: _Key(None, None, None, key.rank),
}


def path(dataset: Dataset, by: str, what_if: str | None, speedup: float | None) -> CriticalPath:
    one_of(by, BY)
    if what_if is None and speedup is not None:
        raise SteplensError("a speed-up needs something to apply to; name it with --what-if")
    sample = Sample(Comparison(Job.of(dataset.keeping_tables())), THOROUGH)
    timelines = [timeline for scene in sample.scenes for timeline in scene.timelines]
    changes: Changes = {}
    if what_if is not None and timelines:
        found = changes_for(what_if, np.inf if speedup is None else speedup, timelines)
        changes = {timeline: [change] for timeline, change in found.items()}

    time: dict[_Key, float] = defaultdict(float)
    steps, measured = [], 0.0
    for scene, (device, weight) in zip(sample.scenes, _typical_steps(sample), strict=True):
        replay = scene.replay(changes) if changes else scene.unchanged
        steps += _steps(scene, replay)
        if not len(device):
            continue
        own = scene.timelines[0]
        lengths = scene.lengths(scene.unchanged, 0)
        for stretch in critical_path(scene, replay, changes, device):
            for key, total in _totals(stretch):
                time[key] += weight * total
        held_back = lengths - scene.gains(replay, 0) - scene.lengths(replay, 0)
        time[_Key(None, "host", None, own.rank)] += weight * held_back[device].sum()
        measured += weight * (own.steps.end_ns - own.steps.start_ns)[device].sum()
    kinds = {row.kind or "": row.per_step_ns for row in _rows(time, "kind")}
    return CriticalPath(
        rows=_rows(time, by),
        steps=sorted(steps, key=lambda row: (row.rank, row.device or "", row.capture, row.step)),
        kinds=kinds,
        ranks={row.rank or 0: row.per_step_ns for row in _rows(time, "rank")},
        step_ns=round(measured) if steps else None,
        replayed_ns=round(sum(time.values())) if steps else None,
        notes=_notes(sample, time, what_if),
    )


def _typical_steps(sample: Sample) -> list[tuple[Ints, float]]:
    """Per scene, the typical steps of its first rank's slowest device, and the weight of one."""
    job, every, usual, weights = sample.comparison.job, [], [], []
    for scene in sample.scenes:
        own = scene.timelines[0]
        rows = np.arange(len(own.steps))[_slowest(scene)]
        device = own.steps.device[rows[0]] or ""
        counted = (job.steps[at] for at in np.flatnonzero(job.part_rank == own.rank).tolist())
        lengths = np.concatenate([steps_on(steps, device, None).duration_ns for steps in counted])
        every.append(rows)
        usual.append(rows[typical(own.steps.duration_ns[rows], lengths)])
        weights.append(scene.weight / len(rows))
    chosen = usual if any(map(len, usual)) else every
    whole = sum(len(rows) * weight for rows, weight in zip(chosen, weights, strict=True))
    return [(rows, weight / whole) for rows, weight in zip(chosen, weights, strict=True)]


def critical_events(dataset: Dataset) -> dict[tuple[int, int], Ints]:
    """By rank and capture, the sorted ids of the events on the path of the replayed steps."""
    found = defaultdict(list)
    for scene in Sample(Comparison(Job.of(dataset.keeping_tables())), THOROUGH).scenes:
        steps = np.arange(len(scene.timelines[0].steps))[_slowest(scene)]
        for stretch in critical_path(scene, scene.unchanged, {}, steps):
            own, rows = stretch.timeline, stretch.event[stretch.event >= 0]
            found[own.rank, own.capture].append(own.excerpt.ids[rows])
    return {key: np.unique(np.concatenate(ids)) for key, ids in found.items()}


def _slowest(scene: Scene) -> slice:
    """The steps of the first rank's slowest device."""
    lengths = scene.lengths(scene.unchanged, 0)
    return max(runs(scene.timelines[0].steps.device.codes), key=lambda run: int(lengths[run].sum()))


def _totals(stretch: Stretch) -> list[tuple[_Key, float]]:
    events, rank = stretch.timeline.events, stretch.timeline.rank
    if not (stretch.event >= 0).any():
        return [(_Key(None, stretch.kind, None, rank), float(stretch.time.sum()))]
    event = stretch.event
    is_work = among(follow(events.kind, event, Kind.STEP), *DEVICE_WORK)
    names = events.name.take(event)
    ops = stretch.timeline.excerpt.tables.op_names(event) if is_work.all() else names
    ids, firsts = group_ids(names.codes, ops.codes)
    totals = np.bincount(ids, stretch.time, len(firsts)).tolist()
    return [
        (_Key(names[first], stretch.kind, ops[first], rank), total)
        for first, total in zip(firsts.tolist(), totals, strict=True)
    ]


def _rows(time: dict[_Key, float], by: str) -> list[PathRow]:
    grouped: dict[_Key, float] = defaultdict(float)
    for key, total in time.items():
        grouped[BY[by](key)] += total
    whole = sum(grouped.values())
    rows = [
        PathRow(key.name, key.kind, key.op, key.rank, round(total), float(total / whole))
        for key, total in grouped.items()
        if round(total) > 0
    ]
    return sorted(rows, key=lambda row: (-row.per_step_ns, row.name or "", row.kind or ""))


def _steps(scene: Scene, replay: Replay) -> list[ReplayedStep]:
    rows = []
    for place, timeline in enumerate(scene.timelines):
        steps = timeline.steps
        replayed = np.rint(scene.lengths(scene.unchanged, place) - scene.gains(replay, place))
        columns = (steps.device, steps.step, steps.end_ns - steps.start_ns, replayed.astype(int))
        for device, step, measured, length in zip(*(c.tolist() for c in columns), strict=True):
            rows.append(
                ReplayedStep(timeline.rank, device, timeline.capture, step, measured, length)
            )
    return rows


def _notes(sample: Sample, time: dict[_Key, float], what_if: str | None) -> Notes:
    notes = sample.notes()
    notes.extend(sample.comparison.job.notes().templates())
    timelines = [timeline for scene in sample.scenes for timeline in scene.timelines]
    unknown = sum(total for key, total in time.items() if key.kind == "unknown")
    if unknown > _UNKNOWN_WORTH_A_WARNING * sum(time.values()):
        notes.warn(
            "path_unknown",
            "the device waited for something that the trace does not show; a replay keeps those "
            "delays as they were",
        )
    if any(len(t.streams.each) > 1 and not t.excerpt.on_cpu for t in timelines) and not any(
        t.streams.are_waits_stated for t in timelines
    ):
        told = "waits between streams are inferred from order and timing"
        info = sample.comparison.job.dataset.parts[0].info
        if info.format == "pytorch" and "hip_runtime_version" not in info.metadata:
            told += "; PyTorch states them with _ExperimentalConfig(enable_cuda_sync_events=True)"
        notes.inform("waits_inferred", told)
    if what_if is not None:
        notes.inform("estimate", "the new step time is an estimate, from a replay")
    return notes
