"""From a run to its ledger."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from steplens.analysis.diagnose import review
from steplens.analysis.distributed.comm import payloads
from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.sampling import QUICK
from steplens.analysis.step_profile.cells import cells_of
from steplens.analysis.step_profile.model import Holder, Ledger, Symptom, Timing, Traffic
from steplens.analysis.step_profile.names import stable_name
from steplens.analysis.step_profile.samples import Samples
from steplens.core.arrays import split_by
from steplens.core.notes import Notes, listed
from steplens.core.numbers import NumberSet
from steplens.core.recording import TIMES
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT, Tables
from steplens.store.dataset import Dataset, Part
from steplens.store.schema import HOST, Steps, StepSource
from steplens.taxonomy.steps import PROFILER_STEP

_NOT_SETTINGS = ("host_name", *TIMES)


@dataclass(frozen=True)
class _Facts:
    """Of one capture."""

    device_names: set[str]
    memory: list[dict[str, Any]]


def survey(dataset: Dataset) -> tuple[Ledger, Notes]:
    """In two passes over the captures: the second needs to know who waited for whom."""
    job, facts = Job.along_with(dataset.keeping_tables(), partial(_facts, dataset.steps), True)
    samples = Samples.of(job)
    comparison, (peak, on_host, holders) = Comparison(job), _memory(facts)
    ledger = Ledger(
        runs=[Timing(peak_bytes=peak)],
        settings=_settings(job, facts),
        memory_on_host=on_host,
        holders=holders,
        symptoms=_symptoms(comparison),
    )
    is_dump = dataset.parts[0].info.format in (MEMORY_SNAPSHOT, FLIGHT_RECORD)
    if is_dump or not samples.length[samples.is_usual].any():
        return ledger, Notes()
    notes, lengths = samples.notes(), samples.length.round().astype(np.int64)
    notes.extend(job.cut_notes().templates())
    if len(dataset.jobs) > 1:
        notes.warn("first_job", "only the first job is compared; choose another with --rank")
    counted = [at for at, windows in enumerate(samples.windows) if len(windows.steps)]
    steps = [samples.windows[at].steps for at in counted]
    cells, shapes = (
        cells_of(comparison, samples, notes) if job.sketches[counted[0]].is_measured else ([], "")
    )
    timing = Timing(
        lengths[samples.is_usual].tolist(),
        lengths[samples.is_stall].tolist(),
        peak,
        pause_ns=_pause_ns(job),
    )
    return replace(
        ledger,
        runs=[timing],
        step_source=_source(steps).name.lower(),
        step_kind=steps[0].kind[0],
        has_plain_steps=all(_are_plain(sketch.steps) for sketch in job.sketches),
        is_complete=samples.is_complete,
        on_host=steps[0].device[0] == HOST,
        cells=cells,
        shapes=shapes,
        traffic=_traffic(job, samples),
    ), notes


def _source(captures: Sequence[Steps]) -> StepSource:
    sources = np.concatenate([steps.source for steps in captures])
    is_window = (sources == StepSource.WINDOW).any()
    return StepSource.WINDOW if is_window else StepSource(int(np.bincount(sources).argmax()))


def _are_plain(steps: Steps) -> bool:
    is_profilers = steps.name.where(PROFILER_STEP.search) & (steps.source == StepSource.MARKER)
    return bool(is_profilers.all()) and len(steps.kind.used()) < 2


def _pause_ns(job: Job) -> int:
    """The time in pauses, for each step."""
    if job.dataset.steps is not None:
        return 0
    captures = [sketch.steps for sketch in job.sketches]
    total = sum(int(steps.duration_ns[steps.is_pause].sum()) for steps in captures)
    return total // max(sum(int((~steps.is_pause).sum()) for steps in captures), 1)


def _facts(steps: NumberSet | None, part: Part, tables: Tables) -> _Facts:
    names = zip(tables.devices.device.tolist(), tables.devices.name.tolist(), strict=True)
    devices, memory = {name or "CPU" for device, name in names if name or device == HOST}, []
    if len(tables.allocations):
        from steplens.analysis.memory import devices_of

        memory = devices_of(steps, part, tables)
    return _Facts(devices, memory)


def _traffic(job: Job, samples: Samples) -> list[Traffic]:
    calls, is_counted, steps = job.calls, np.zeros(len(job.rank), bool), 0
    for at, windows in enumerate(samples.windows):
        numbers, own = (
            np.unique(windows.steps.step[samples.is_usual[windows.sample]]),
            job.rows_of(at),
        )
        is_counted[own], steps = np.isin(calls.step[own], numbers), steps + len(numbers)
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


def _settings(job: Job, captures: Sequence[_Facts]) -> dict[str, str]:
    dataset, values = job.dataset, defaultdict(set)
    for part, own in zip(dataset.parts, captures, strict=True):
        facts = [*part.info.metadata.items(), *(("device", name) for name in own.device_names)]
        for key, value in [*facts, ("format", part.info.format)]:
            values[key].add(value)
    if "device" in values:
        values.pop("gpu", None)
    found = {
        key: listed(sorted(each), 3) for key, each in values.items() if key not in _NOT_SETTINGS
    }
    found |= {"world_size": str(job.world_size or len(dataset.ranks))}
    return dict(sorted(found.items()))


def _memory(captures: Sequence[_Facts]) -> tuple[int | None, bool, list[Holder]]:
    """Of the fullest device; of the host only if there is no other."""
    if not any(own.memory for own in captures):
        return None, False, []
    from steplens.analysis.memory import peaks

    known = [row for row in peaks(own.memory for own in captures) if row["peak_bytes"] is not None]
    if not known:
        return None, False, []
    row = max(known, key=lambda row: (row["device"] != HOST, row["peak_bytes"]))
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for holder in row["live"] or ():
        sizes[holder["role"], stable_name(holder["op"]) if holder["op"] else ""] += holder["bytes"]
    holders = [Holder(role, op or None, size) for (role, op), size in sorted(sizes.items())]
    return max(row["peak_bytes"], 0), row["device"] == HOST, holders


def _symptoms(comparison: Comparison) -> list[Symptom] | None:
    found = review(comparison, QUICK)
    if any(note.kind == "findings_skipped" for note in found.notes.templates()):
        return None
    symptoms = (
        Symptom(f.kind, f.title, f.recoverable_ns, round(f.share, 3)) for f in found.findings
    )
    return sorted(symptoms, key=lambda symptom: symptom.kind)
