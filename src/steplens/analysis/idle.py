"""Why a device stands idle."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from steplens.analysis.profiler_options import way_to
from steplens.analysis.replay.excerpt import Excerpt
from steplens.analysis.replay.gaps import CAUSES, idle_by_cause
from steplens.analysis.replay.timeline import Timeline
from steplens.analysis.sampling import THOROUGH
from steplens.analysis.selection import counted, counted_alone, in_steps, steps_on
from steplens.core.arrays import runs
from steplens.core.notes import Notes
from steplens.core.numbers import NumberSet, natural_key
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import Steps


@dataclass(frozen=True)
class Idle:
    """Means per step. The causes add up to `idle_ns`."""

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


@dataclass(frozen=True)
class _Share:
    rank: int
    device: str
    sees_input: bool
    steps: Steps
    totals: list[int]
    """The number of steps, their length, and each of `CAUSES`."""


def idle(dataset: Dataset) -> tuple[list[Idle], Notes]:
    found = [share for own in dataset.map(partial(_of_capture, dataset.steps)) for share in own]
    by_row = defaultdict(list)
    flags = counted([share.steps for share in found], [share.rank for share in found])
    for share, own in zip(found, flags, strict=True):
        if own.any():
            by_row[share.rank, share.device].append(share)
    rows = [_mean(by_row[key]) for key in sorted(by_row, key=lambda k: (k[0], natural_key(k[1])))]
    notes = Notes()
    if any(row.host_pause_ns for row in rows):
        notes.inform(
            "pauses_inferred",
            "a host pause is 2 ms or more with no op, and only stacks see into it"
            + way_to("stacks", dataset),
        )
    return rows, notes


def _of_capture(chosen: NumberSet | None, part: Part) -> list[_Share]:
    tables, shares = part.load(), []
    measured = tables.devices.device.take(np.flatnonzero(tables.devices.measured)).tolist()
    # A cut by time may lie between steps.
    if not measured or not len(tables.steps):
        return []
    steps = tables.steps
    steps = steps.take(
        np.flatnonzero(steps.device.where(measured.__contains__) & in_steps(steps.step, chosen))
    )
    steps = counted_alone(steps)
    every = tables.steps.step[tables.steps.device.codes == tables.steps.device.codes[0]]
    # Neighbouring steps, as many at a time as keeps memory small.
    batch = np.arange(len(every)) * part.info.entries // (len(every) * THOROUGH.entries)
    is_counted = np.isin(every, steps.step)
    for run in (run for run in runs(2 * batch + is_counted) if is_counted[run.start]):
        own = steps.take(np.flatnonzero(np.isin(steps.step, every[run])))
        timeline = Timeline(part.rank, part.capture, Excerpt.of(tables, own))
        for device in timeline.activities:
            lengths = (own.end_ns - own.start_ns)[own.device.where(device.__eq__)]
            causes = [time.length for time in idle_by_cause(timeline, device).values()]
            totals = [len(lengths), int(lengths.sum()), *causes]
            facts = bool(len(timeline.host.loaders)), steps_on(own, device, None)
            shares.append(_Share(part.rank, device, *facts, totals))
    return shares


def _mean(shares: list[_Share]) -> Idle:
    count, length, *causes = map(sum, zip(*(share.totals for share in shares), strict=True))
    # Rounds the running total rather than each cause, so no nanosecond goes missing.
    means = np.diff(np.cumsum([0, *causes]) // count).tolist()
    fields = {f"{cause}_ns": mean for cause, mean in zip(CAUSES, means, strict=True)}
    if not any(share.sees_input for share in shares):
        fields["input_wait_ns"] = None
    return Idle(shares[0].rank, shares[0].device, length // count, sum(means), **fields)
