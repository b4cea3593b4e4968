"""The mean step of a run, split into cells."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from steplens.analysis.batches import in_batches
from steplens.analysis.distributed.origins import awaited
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.step_profile.attribution import LateCalls
from steplens.analysis.step_profile.merge import tidied
from steplens.analysis.step_profile.model import Cell
from steplens.analysis.step_profile.names import digests
from steplens.analysis.step_profile.noise import mean_variance
from steplens.analysis.step_profile.samples import Samples, Windows
from steplens.analysis.step_profile.tally import Tally, Weights, tally
from steplens.core.arrays import Floats, renumbering
from steplens.core.notes import Notes
from steplens.store.dataset import Part

# Trace records of a rank to look into, so that the cost does not grow with the run.
_ENTRIES = 500_000
_MIN_STEPS, _MAX_STEPS = 3, 200


def cells_of(comparison: Comparison, samples: Samples, notes: Notes) -> tuple[list[Cell], str]:
    """With the digests of the ops' inputs."""
    job = comparison.job
    entries = sum(part.info.entries for part in job.dataset.parts)
    per_step = entries / sum(len(np.unique(sketch.steps.step)) for sketch in job.sketches)
    usual, every = samples.weights(int(np.clip(_ENTRIES // per_step, _MIN_STEPS, _MAX_STEPS)))
    taken = np.flatnonzero(every)
    weights = Weights(renumbering(taken, len(every)), 1 / samples.devices, usual)
    if len(taken) < (kept := int((samples.is_usual | samples.is_stall).sum())):
        notes.inform(
            "sampled", f"the rows come from {len(taken):,} of {kept:,} steps, chosen by length"
        )
    total = Tally()
    for batch in in_batches(
        job.dataset, partial(_of_capture, weights), samples.windows, _late_calls(comparison)
    ):
        for each in batch:
            total.add(each)
    known = {d for at, own in total.shapes.items() for text in own for d in digests(at.op, text)}
    return tidied(_means(total, usual[taken], every[taken])), " ".join(sorted(known))


def _of_capture(weights: Weights, part: Part, windows: Windows, late: LateCalls) -> Tally:
    return tally(part.load(), windows, weights, late)


def _means(total: Tally, usual: Floats, every: Floats) -> list[Cell]:
    places = list(total.wall | total.shadow | total.own)
    wall, shadow, own = (
        np.array([values.get(place, np.zeros(size)) for place in places]).reshape(-1, size)
        for values, size in ((total.wall, len(usual)), (total.shadow, len(usual)), (total.own, 3))
    )
    variance = np.maximum(*(mean_variance(each[:, usual > 0]) for each in (wall, wall + shadow)))
    times = [wall @ usual, shadow @ usual, wall @ (every - usual), np.sqrt(variance), own[:, 0]]
    rows: list[list[Any]] = np.column_stack(times).round().astype(np.int64).tolist()
    for row, place, counts in zip(rows, places, own[:, 1:].tolist(), strict=True):
        row += [*counts, _heaviest(total.shapes[place]), total.sources.get(place)]
    return [Cell(place, *row) for place, row in zip(places, rows, strict=True)]


def _heaviest(shapes: Counter[str]) -> str | None:
    return max(sorted(shapes), key=shapes.__getitem__, default=None)


def _late_calls(comparison: Comparison) -> list[LateCalls]:
    """A collective waits until the rank with the shortest call has come."""
    job, rank, found = comparison.job, awaited(comparison), []
    for own in map(job.rows_of, range(len(job.sketches))):
        rows = own.start + np.flatnonzero(job.duration[own] > job.transfer[own])
        until = job.calls.end[rows] - job.transfer[rows]
        found.append(LateCalls(job.calls.event[rows], until, rank[rows]))
    return found
