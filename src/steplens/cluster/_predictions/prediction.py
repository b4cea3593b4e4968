"""A recorded step on other hardware: each piece of device work is rescaled, and all is replayed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.distributed.stragglers import RankComparison
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.model import Replay, ReplayModel, critical_path
from steplens.analysis.replay.retiming import retime
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.sampling import THOROUGH, ReplaySample
from steplens.analysis.selection import typical_step_ns
from steplens.api.run import Run
from steplens.cluster._predictions.resizing import Resizing
from steplens.core.arrays import Floats, Ints
from steplens.core.errors import SteplensError, check_type
from steplens.core.intervals import Intervals
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.core.units import format_bytes, format_share
from steplens.costs.rescaling import WORK_CATEGORIES, Rescaler, TimeScale
from steplens.devices.catalogue import Device, memory_bytes, recognise_device, usable_bytes
from steplens.devices.hardware import Hardware, HardwareLike
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.store.capture import MODELLED, CaptureInfo, Tables
from steplens.store.dataset import Dataset, Part, StoredCapture
from steplens.store.schema import DEVICE_WORK, FRAMES, HOST


@dataclass(frozen=True)
class PredictedWork:
    """One category of device work in a mean step. Categories may overlap in time."""

    kind: str
    measured_ns: int
    predicted_ns: int
    modelled_share: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A median step on other hardware. Its figures are None if the trace has no device work."""

    cluster: str
    source: str | None = None
    step_ns: int | None = None
    low_ns: int | None = None
    high_ns: int | None = None
    device_busy_ns: int | None = None
    measured_step_ns: int | None = None
    measured_busy_ns: int | None = None
    modelled_share: float | None = None
    """The share of the recorded device time that has a formula and its sizes."""
    limit: str | None = None
    """The kind of work that has most of the new critical path."""
    break_even_price: float | None = None
    """The multiple of today's price for a device at which a sample costs the same."""
    rows: tuple[PredictedWork, ...] = ()
    notes: tuple[Note, ...] = ()
    _replayed: Callable[[], Dataset] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def run(self) -> Run | None:
        """The replayed steps, with their new times."""
        return None if self._replayed is None else Run(self._replayed())


def predict(
    run: Run,
    on: HardwareLike,
    *,
    source: HardwareLike | None = None,
    rank: Numbers = None,
    steps: Numbers = None,
) -> Prediction:
    """Predict a recorded run's step on other hardware.

    A count, as in `64xh100`, resizes data parallelism, and each device keeps its batch. `source`
    names the hardware of the recording, where the trace does not.
    """
    check_type("run", run, Run, "pass steplens.open(PATH)")
    recorded = None if source is None else Hardware.of(source)
    return predict_dataset(run._dataset.select(rank, steps), Hardware.of(on), recorded)


def predict_dataset(dataset: Dataset, target: Hardware, source: Hardware | None) -> Prediction:
    job = DistributedJob.of(dataset.with_cached_tables(), calls=True)
    sample = ReplaySample(RankComparison(job), THOROUGH)
    # The prediction's own notes come first, since a screen shows only a few.
    notes = Notes()
    inherited = [*sample.notes().templates(), *dataset.notes().templates()]
    models = [m for m in sample.models if not any(t.window.on_cpu for t in m.timelines)]
    if not models:
        notes.warn(
            "nothing_to_predict",
            "a prediction needs the kernels of a GPU or a TPU; record on one, or for a "
            "transformer use steplens plan config.json",
        )
        notes.extend(inherited)
        return Prediction(cluster=str(target), notes=notes.formatted())
    timelines = [timeline for model in models for timeline in model.timelines]
    source = source or _recorded_hardware(models[0])
    resizing = Resizing.of(job, timelines, source.count, target.count)
    rescaler = Rescaler(source, target, notes)
    totals = _ReplayTotals()
    for model in models:
        totals.add(model, resizing, rescaler)
    before, busy_before, after, busy, low, high = np.median(np.hstack(totals.steps), axis=1)
    # The replay may have taken only some of the steps.
    measured = typical_step_ns(job.first_job_steps) or 0
    likely, low, high = (round(measured * time / max(before, 1)) for time in (after, low, high))
    share = totals.work[2].sum() / totals.work[0].sum() if totals.work[0].any() else None
    has_comm = totals.work[0, WORK_CATEGORIES.index("communication")] != 0
    _note_method(notes, resizing, share, has_comm)
    limit = max(totals.path, key=totals.path.__getitem__, default=None)
    if limit == "host" and busy and busy != busy_before:
        _note_host(notes, timelines, busy_before / busy)
    _note_memory(notes, timelines, source.device, target.device)
    notes.extend(inherited)
    return Prediction(
        cluster=str(target),
        source=source.device.name,
        step_ns=likely,
        low_ns=min(low, likely),
        high_ns=max(high, likely),
        device_busy_ns=round(busy),
        measured_step_ns=measured,
        measured_busy_ns=round(busy_before),
        modelled_share=None if share is None else float(share),
        limit=limit,
        break_even_price=measured / likely if likely else None,
        rows=totals.rows(),
        notes=notes.formatted(),
        _replayed=partial(_replayed_dataset, dataset, totals.replays, target),
    )


def _recorded_hardware(model: ReplayModel) -> Hardware:
    name = model.timelines[0].window.tables.devices.name[0]
    if device := recognise_device(name):
        return Hardware.of(device)
    message = f"its device, {name!r}, is not in the catalogue" if name else "it names no device"
    raise SteplensError(
        f"the trace cannot be rescaled: {message}; pass --source with a name or a TOML spec file"
    )


class _ReplayTotals:
    """Replays each model with its work rescaled, and adds up the results."""

    def __init__(self) -> None:
        self.steps: list[Floats] = []
        """A column for each step: its length and busy time before and after, then its range."""
        self.work = np.zeros((3, len(WORK_CATEGORIES)))
        """By category: the recorded time, the predicted time, and the part that has a model."""
        self.weight = 0.0
        self.path: dict[str, float] = defaultdict(float)
        self.replays: list[tuple[ReplayModel, Replay]] = []

    def add(self, model: ReplayModel, resizing: Resizing, rescaler: Rescaler) -> None:
        work = [timeline.events.of_kind(*DEVICE_WORK) for timeline in model.timelines]
        scales = [
            TimeScale(*resizing.scales(rescaler, timeline.window.tables, rows).T)
            for timeline, rows in zip(model.timelines, work, strict=True)
        ]
        likely, *bounds = (
            {
                timeline: [Change(work=rows, work_factor=scale[case])]
                for timeline, rows, scale in zip(model.timelines, work, scales, strict=True)
            }
            for case in range(3)
        )
        replay, low, high = map(model.replay, (likely, *bounds))
        self.replays.append((model, replay))
        for index, (rows, scale) in enumerate(zip(work, scales, strict=True)):
            before = model.step_lengths(model.unchanged, index)
            after, *ends = (before - model.gains(r, index) for r in (replay, low, high))
            busy = [_busy_ns(model, r, index, rows) for r in (model.unchanged, replay)]
            self.steps.append(np.array([before, busy[0], after, busy[1], *ends], float))
            self._add_work(model, replay, index, rows, scale)
        first = model.timelines[0]
        for segment in critical_path(model, replay, likely, np.arange(len(first.steps))):
            self.path[segment.kind] += model.weight * float(segment.time.sum())

    def _add_work(
        self, model: ReplayModel, replay: Replay, index: int, rows: Ints, scale: TimeScale
    ) -> None:
        timeline = model.timelines[index]
        counted = np.isin(timeline.events.step[rows], timeline.window.step_numbers)
        start, end = model.work_spans(replay, index, rows)
        recorded = timeline.events.duration_ns[rows]
        category = np.asarray(scale.category, int)
        for i, time in enumerate((recorded, end - start, recorded * scale.is_modelled)):
            total = np.bincount(category[counted], time[counted], len(WORK_CATEGORIES))
            self.work[i] += model.weight * total / len(timeline.steps)
        self.weight += model.weight

    def rows(self) -> tuple[PredictedWork, ...]:
        rows = zip(WORK_CATEGORIES, self.work.T.tolist(), strict=True)
        return tuple(
            PredictedWork(kind, round(old / self.weight), round(new / self.weight), modelled / old)
            for kind, (old, new, modelled) in rows
            if old
        )


def _busy_ns(model: ReplayModel, replay: Replay, index: int, work: Ints) -> Ints:
    """Return for each step how long anything runs on its device."""
    timeline = model.timelines[index]
    firsts = model.step_starts(index)
    ends = firsts + 1
    tracks = timeline.window.tables.tracks
    busy = np.zeros(len(timeline.steps), np.int64)
    for device in set(timeline.steps.device.tolist()):
        mask = timeline.steps.device.where(device.__eq__)
        rows = work[tracks.device.where(device.__eq__)[timeline.events.track[work]]]
        running = Intervals.union_of(*model.work_spans(replay, index, rows))
        busy[mask] = running.length_within(replay.times[firsts[mask]], replay.times[ends[mask]])
    return busy


def _note_method(notes: Notes, resizing: Resizing, share: float | None, has_comm: bool) -> None:
    notes.info(
        "estimate", "the new times are estimates, from a replay; the host's time is kept as it was"
    )
    if share is not None and share < 1:
        notes.info(
            "partly_modelled",
            f"{format_share(1 - share)} of device time lacks a formula, sizes or a rate: its "
            "kernels are scaled by their kind and bounded, its collectives sized from their "
            "time and taken to span the job, and its copies to and from the host carried over",
        )
    if resizing.changes_count:
        sizes = f"{resizing.devices:,} to {resizing.new_devices:,} devices"
        notes.info("resized", f"going from {sizes} changes only data-parallel collectives")
    if has_comm:
        notes.info(
            "links_assumed",
            "a trace does not describe its links; unless --source does, they are the usual ones",
        )


def _note_host(notes: Notes, timelines: Sequence[RankTimeline], speedup: float) -> None:
    has_stacks = any(len(timeline.events.of_kind(*FRAMES)) for timeline in timelines)
    notes.warn(
        "host_bound",
        "the host sets the pace, and the range covers neither another host nor the profiler's "
        f"overhead{', which stacks make large' if has_stacks else ''}; the device's own work runs "
        f"{speedup:.2f}× as fast",
    )


def _note_memory(notes: Notes, timelines: Sequence[RankTimeline], old: Device, new: Device) -> None:
    before = old.memory_gib
    after = new.memory_gib
    if not (before and after) or before == after:
        return
    allocations = (timeline.window.capture.allocations for timeline in timelines)
    levels = (a.allocated_bytes[~a.device.where(HOST.__eq__)] for a in allocations)
    peak = max(int(level.max(initial=0)) for level in levels)
    usable = usable_bytes(new) or 0
    has = f"{new.name} has {after:g} GiB against {before:g}"
    if peak > usable:
        over = f"{format_bytes(peak)}, is {format_bytes(peak - usable)} too much"
        notes.warn("does_not_fit", f"{has}, and this step's peak, {over}; use a smaller batch")
    elif after > before:
        notes.info("more_memory", f"{has}; a larger batch is another case, for steplens plan")
    elif not peak:
        notes.warn("may_not_fit", f"{has}; record with --memory to learn whether this step fits")


def _replayed_dataset(
    recorded: Dataset, replays: Sequence[tuple[ReplayModel, Replay]], target: Hardware
) -> Dataset:
    """Turn the replays into a dataset, in which each stretch of replayed steps is a capture."""
    sources = {(part.rank, part.capture): part for part in recorded.parts}
    pieces = [
        (sources[timeline.rank, timeline.capture], retime(model, replay, index))
        for model, replay in replays
        for index, timeline in enumerate(model.timelines)
    ]
    first = min(int(tables.events.start_ns.min()) for _, tables in pieces)
    message = (
        f"this run is an estimate for {target}, not a measurement: recorded steps were replayed "
        "with new times; kernel names, process groups and memory are as recorded"
    )
    parts = []
    captures = Counter[int]()
    for source, tables in sorted(pieces, key=lambda piece: piece[0].rank):
        tables = _with_device(target.device, tables.shifted(-first))
        start = tables.events.start_ns
        info = CaptureInfo(
            format=source.info.format,
            origin_ns=recorded.origin_ns + first,
            length_ns=int((start + tables.events.duration_ns).max() - start.min()),
            entries=len(tables.events),
            rank=source.rank,
            world_size=source.info.world_size,
            notes=(Note(MODELLED, message, level="info"),),
        )
        stored = StoredCapture(info, partial(replace, tables))
        parts.append(Part(source.rank, captures[source.rank], source.source, stored, 0))
        captures[source.rank] += 1
    return Dataset(recorded.path, recorded.origin_ns + first, tuple(parts))


def _with_device(device: Device, tables: Tables) -> Tables:
    labels = list(map(str, tables.devices.device.tolist()))
    sms = device.multiprocessors
    spec = DeviceProperties(None, device.name, memory_bytes(device), multiprocessors=sms)
    metadata = CaptureMetadata(accelerators=[spec._replace(device=label) for label in labels])
    return replace(tables, devices=metadata.devices(labels, measured=True, is_host=False))
