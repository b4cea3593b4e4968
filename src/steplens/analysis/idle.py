"""The idle time of each device, split by cause. `replay.gaps` decides the causes."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from steplens.analysis.platforms import recording_hint
from steplens.analysis.replay.gaps import CAUSES, idle_by_cause
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.replay.window import StepWindow
from steplens.analysis.sampling import THOROUGH
from steplens.analysis.selection import (
    counted_by_device,
    filter_counted,
    in_steps,
    means_that_add_up,
)
from steplens.core.arrays import equal_runs
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import Steps


@dataclass(frozen=True)
class Idle:
    """The means per step of one device. The causes add up to `idle_ns`."""

    rank: int
    device: str
    step_ns: int
    idle_ns: int
    input_wait_ns: int | None
    launch_ns: int
    sync_ns: int
    stream_wait_ns: int
    host_pause_ns: int
    between_kernels_ns: int
    unknown_ns: int


@dataclass
class _DeviceIdle:
    """The idle time of one device in some consecutive steps."""

    rank: int
    device: str
    has_loader: bool
    steps: Steps
    totals: list[int]
    """The number of steps, their length, and each of `CAUSES`."""


def idle(dataset: Dataset) -> tuple[list[Idle], Notes]:
    """A row for each rank and device whose work the trace shows."""
    per_capture = dataset.map(partial(_idle_in_capture, dataset.steps))
    rows = [
        _mean_per_step(counted)
        for pieces in counted_by_device(list(chain.from_iterable(per_capture)))
        if (counted := [piece for piece, flags in pieces if flags.any()])
    ]
    notes = Notes()
    if any(row.host_pause_ns for row in rows):
        notes.info(
            "pauses_inferred",
            "a host pause is 2 ms or more with no op, and only stacks see into it"
            + recording_hint("stacks", dataset),
        )
    return rows, notes


def _idle_in_capture(wanted: NumberSet | None, part: Part) -> list[_DeviceIdle]:
    tables = part.load()
    pieces = []
    measured = tables.devices.device.take(np.flatnonzero(tables.devices.measured)).tolist()
    # A cut by time may lie between steps.
    if not measured or not len(tables.steps):
        return []
    steps = tables.steps
    numbers = steps.step[steps.device.codes == steps.device.codes[0]]
    steps = steps.filter(steps.device.is_in(*measured) & in_steps(steps.step, wanted))
    steps = filter_counted(steps)
    # Consecutive steps are taken in batches that are small enough to keep in memory.
    batch = np.arange(len(numbers)) * part.info.entries // (len(numbers) * THOROUGH.entries)
    is_counted = np.isin(numbers, steps.step)
    for run in (run for run in equal_runs(2 * batch + is_counted) if is_counted[run.start]):
        window_steps = steps.filter(np.isin(steps.step, numbers[run]))
        timeline = RankTimeline(part.rank, part.capture, StepWindow.of(tables, window_steps))
        for device in timeline.activities:
            device_steps = window_steps.on_device(device)
            causes = [time.length for time in idle_by_cause(timeline, device).values()]
            totals = [len(device_steps), int(device_steps.duration_ns.sum()), *causes]
            has_loader = bool(len(timeline.host.loaders))
            pieces.append(_DeviceIdle(part.rank, device, has_loader, device_steps, totals))
    return pieces


def _mean_per_step(pieces: list[_DeviceIdle]) -> Idle:
    count, length, *causes = map(sum, zip(*(piece.totals for piece in pieces), strict=True))
    totals = {f"{cause}_ns": total for cause, total in zip(CAUSES, causes, strict=True)}
    means: dict[str, Any] = means_that_add_up(totals, count)
    idle_ns = sum(means.values())
    if not any(piece.has_loader for piece in pieces):
        means["input_wait_ns"] = None
    return Idle(pieces[0].rank, pieces[0].device, length // count, idle_ns, **means)
