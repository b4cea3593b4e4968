"""From a run to its ledger."""

from collections import defaultdict

import numpy as np

from steplens.analysis.diagnose import review
from steplens.analysis.distributed.comm import payloads
from steplens.analysis.distributed.job import Job
from steplens.analysis.ledger.merge import tidied
from steplens.analysis.ledger.model import Cell, Holder, Ledger, Symptom, Timing, Traffic
from steplens.analysis.ledger.names import digests, stable_name
from steplens.analysis.ledger.noise import mean_variance
from steplens.analysis.ledger.samples import Samples
from steplens.analysis.ledger.tally import Lateness, Tally, Weights, tally
from steplens.analysis.sampling import QUICK
from steplens.core.arrays import NONE, Floats, follow, greatest, renumbering, split_by
from steplens.core.notes import Notes, listed
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, StepSource

# Trace records of a rank to look into, so that the cost does not grow with the run.
_ENTRIES = 500_000
_FEWEST_STEPS, _MOST_STEPS = 3, 200
_NOT_SETTINGS = ("host_name", "unprofiled_step_ns", "profiled_step_ns", "export_ns")


def survey(dataset: Dataset) -> tuple[Ledger, Notes]:
    job = Job.of(dataset.keeping_tables(), calls=True)
    samples = Samples.of(job)
    notes = samples.notes()
    has_time = dataset.parts[0].info.format not in (MEMORY_SNAPSHOT, FLIGHT_RECORD)
    has_time &= bool(samples.length.any())
    counted = [windows.steps for windows in samples.windows if len(windows.steps)]
    is_measured = any(sketch.is_measured for sketch in job.sketches)
    cells, shapes = _cells(job, samples, notes) if has_time and is_measured else ([], "")
    lengths = samples.length.round().astype(np.int64) * has_time
    peak, on_host, holders = _memory(job.dataset)
    ledger = Ledger(
        runs=[
            Timing(
                lengths[samples.is_usual & has_time].tolist(),
                lengths[samples.is_stall & has_time].tolist(),
                peak,
            )
        ],
        step_source=StepSource(max(s.source[0] for s in counted)).name.lower()
        if has_time
        else None,
        is_complete=samples.is_complete,
        on_host=has_time and counted[0].device[0] == HOST,
        settings=_settings(job),
        cells=cells,
        shapes=shapes,
        traffic=_traffic(job, samples) if has_time else [],
        memory_on_host=on_host,
        holders=holders,
        symptoms=_symptoms(job),
    )
    return ledger, notes


def _cells(job: Job, samples: Samples, notes: Notes) -> tuple[list[Cell], str]:
    parts = job.dataset.parts
    entries = sum(part.info.entries for part in parts)
    per_step = entries / sum(len(np.unique(sketch.steps.step)) for sketch in job.sketches)
    usual, every = samples.weights(int(np.clip(_ENTRIES // per_step, _FEWEST_STEPS, _MOST_STEPS)))
    taken = np.flatnonzero(every)
    weights = Weights(renumbering(taken, len(every)), 1 / samples.devices, usual)
    if len(taken) < (kept := int((samples.is_usual | samples.is_stall).sum())):
        notes.inform(
            "sampled", f"the rows come from {len(taken):,} of {kept:,} steps, chosen by length"
        )
    inputs = dict(
        zip(map(id, parts), zip(samples.windows, _lateness(job), strict=True), strict=True)
    )

    def of_capture(part: Part) -> Tally:
        windows, late = inputs[id(part)]
        return tally(part.load(), windows, weights, late)

    total = Tally()
    for each in job.dataset.map(of_capture):
        total.add(each)
    known = {d for at, own in total.shapes.items() for text in own for d in digests(at.op, text)}
    return tidied(_means(total, usual[taken], every[taken])), " ".join(sorted(known))


def _means(total: Tally, usual: Floats, every: Floats) -> list[Cell]:
    places = list(total.wall | total.shadow | total.own)
    wall, shadow, own = (
        np.array([values.get(place, np.zeros(size)) for place in places])
        for values, size in ((total.wall, len(usual)), (total.shadow, len(usual)), (total.own, 3))
    )
    variance = np.maximum(*(mean_variance(each[:, usual > 0]) for each in (wall, wall + shadow)))
    times = [wall @ usual, shadow @ usual, wall @ (every - usual), np.sqrt(variance), own[:, 0]]
    rows = zip(
        places,
        np.column_stack(times).round().astype(np.int64).tolist(),
        own[:, 1:].tolist(),
        strict=True,
    )
    return [
        Cell(
            place,
            *nanoseconds,
            *counts,
            shapes=max(
                sorted(total.shapes[place]), key=total.shapes[place].__getitem__, default=None
            ),
            source=total.sources.get(place),
        )
        for place, nanoseconds, counts in rows
    ]


def _lateness(job: Job) -> list[Lateness]:
    """A collective waits until the rank with the shortest call has come."""
    calls, instance = job.calls, job.matches.instance
    paired = np.flatnonzero(instance >= 0)
    last = follow(paired, greatest(instance[paired], -job.duration[paired], len(instance)))
    rows = np.flatnonzero(job.duration > job.transfer)
    until, rank = calls.end - job.transfer, follow(job.rank, follow(last, instance), NONE)
    bounds = np.searchsorted(calls.part[rows], np.arange(1, len(job.sketches)))
    return [Lateness(calls.event[own], until[own], rank[own]) for own in np.split(rows, bounds)]


def _traffic(job: Job, samples: Samples) -> list[Traffic]:
    calls, is_counted, steps = job.calls, np.zeros(len(job.rank), bool), 0
    bounds = np.searchsorted(calls.part, np.arange(len(job.sketches) + 1)).tolist()
    for windows, low, high in zip(samples.windows, bounds, bounds[1:], strict=False):
        numbers = np.unique(windows.steps.step[samples.is_usual[windows.sample]])
        is_counted[low:high], steps = np.isin(calls.step[low:high], numbers), steps + len(numbers)
    rows, sizes = np.flatnonzero(is_counted & calls.is_timed), payloads(job)
    found = [
        Traffic(
            operation=job.operation[own[0]] or "unknown",
            calls=round(len(own) / steps, 3),
            time_ns=round(job.duration[own].sum() / steps),
            exposed_ns=round(calls.exposed_alone[own].sum() / steps),
            bytes=sum(sizes[own].tolist()) // steps if (sizes[own] >= 0).all() else None,
        )
        for own in split_by(rows, job.operation.codes[rows])
    ]
    return sorted(found, key=lambda each: each.operation)


def _settings(job: Job) -> dict[str, str]:
    dataset, values = job.dataset, defaultdict(set)
    for part, names in zip(dataset.parts, dataset.map(_device_names), strict=True):
        facts = [*part.info.metadata.items(), *(("device", name) for name in names)]
        for key, value in [*facts, ("format", part.info.format)]:
            values[key].add(value)
    if "device" in values:
        values.pop("gpu", None)
    found = {
        key: listed(sorted(each), 3) for key, each in values.items() if key not in _NOT_SETTINGS
    }
    found |= {"world_size": str(job.world_size or len(dataset.ranks))}
    return dict(sorted(found.items()))


def _device_names(part: Part) -> set[str]:
    devices = part.load().devices
    names = zip(devices.device.tolist(), devices.name.tolist(), strict=True)
    return {name or "CPU" for device, name in names if name or device == HOST}


def _memory(dataset: Dataset) -> tuple[int | None, bool, list[Holder]]:
    """Of the fullest device; of the host only if there is no other."""
    if not any(dataset.map(lambda part: len(part.load().allocations))):
        return None, False, []
    from steplens.analysis.memory import peaks

    known = [row for row in peaks(dataset) if row["peak_bytes"] is not None]
    if not known:
        return None, False, []
    row = max(known, key=lambda row: (row["device"] != HOST, row["peak_bytes"]))
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for holder in row["live"] or ():
        sizes[holder["role"], stable_name(holder["op"] or "")] += holder["bytes"]
    holders = [Holder(role, op or None, size) for (role, op), size in sorted(sizes.items())]
    return max(row["peak_bytes"], 0), row["device"] == HOST, holders


def _symptoms(job: Job) -> list[Symptom] | None:
    found = review(job, QUICK)
    if any(note.kind == "findings_skipped" for note in found.notes.templates()):
        return None
    symptoms = (
        Symptom(f.kind, f.title, f.recoverable_ns, round(f.share, 3)) for f in found.findings
    )
    return sorted(symptoms, key=lambda symptom: symptom.kind)
