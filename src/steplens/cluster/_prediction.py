"""A recorded step on other hardware: each piece of device work is rescaled, and all is replayed.

Another count of devices resizes the job's data-parallel groups.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from steplens.analysis.by_device import rows_by_device
from steplens.analysis.distributed.groups import described_role, infer_role
from steplens.analysis.distributed.job import DistributedJob
from steplens.analysis.distributed.stragglers import RankComparison
from steplens.analysis.replay.changes import Change
from steplens.analysis.replay.model import Replay, ReplayModel, critical_path, retime
from steplens.analysis.replay.timeline import RankTimeline
from steplens.analysis.roofline.calls import modelled_ops
from steplens.analysis.sampling import THOROUGH, ReplaySample
from steplens.analysis.selection import typical_step_ns
from steplens.api.run import Run
from steplens.core.arrays import Floats, Ints, group_ids, group_sums, split_by, take_or
from steplens.core.errors import SteplensError, check_type
from steplens.core.intervals import Intervals
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.core.trees import outermost_ancestor
from steplens.core.units import US, format_bytes, format_share, plural
from steplens.core.versions import Self
from steplens.costs.collectives import buffer_bytes, collective_kind
from steplens.costs.formulas import event_work
from steplens.costs.rescaling import WORK_CATEGORIES, RecordedCollective, Rescaler, TimeScale
from steplens.devices.hardware import (
    Device,
    Hardware,
    HardwareLike,
    memory_bytes,
    recognise_device,
    usable_bytes,
)
from steplens.devices.recognition import stand_in_device, traced_device
from steplens.readers.builder.metadata import CaptureMetadata, DeviceProperties
from steplens.store.capture import MODELLED, CaptureInfo, Tables
from steplens.store.dataset import Dataset, Part, StoredCapture
from steplens.store.schema import DEVICE_WORK, FRAMES, HOST, Kind, among
from steplens.taxonomy.tags import Tag
from steplens.views.blocks import Block, Display
from steplens.views.cluster import prediction_blocks
from steplens.views.notebook import NotebookView

_ALTERNATIVES = "leave out the count to keep the recorded one, or use steplens plan config.json"


@dataclass(frozen=True)
class _Resizing:
    """The counts of devices before and after, and the role of each process group."""

    devices: int
    new_devices: int
    has_absent_ranks: bool
    roles: dict[str, str]
    """By a group's name, `dp`, `tp` and so on, where its description or its calls tell."""

    @classmethod
    def of(
        cls, job: DistributedJob, timelines: list[RankTimeline], old: int | None, new: int | None
    ) -> Self:
        """Take the counts that the user gave as `old` and `new`, and refuse an impossible one."""
        present = len(job.dataset.ranks)
        per_rank = max(len(set(timeline.steps.device.tolist())) for timeline in timelines)
        spanned = (max(group.size, max(group.ranks, default=-1) + 1) for group in job.groups)
        devices = max(present, job.world_size or 0, *spanned) * per_rank
        if old and not job.world_size:
            devices = max(devices, old)
        has_ops = any(len(timeline.events.of_kind(Kind.OP)) for timeline in timelines)
        resizing = cls(devices, new or devices, present * per_rank < devices, _roles(job, has_ops))
        if resizing.changes_count:
            resizing._check(timelines)
        return resizing

    @property
    def changes_count(self) -> bool:
        return self.new_devices != self.devices

    def scales(self, rescaler: Rescaler, tables: Tables, work: Ints) -> Floats:
        """Return a row of `TimeScale` for each piece of device work, whose rows are sorted."""
        events = tables.events
        is_kernel = events.kind[work] == Kind.KERNEL
        owner = outermost_ancestor(events.parent, modelled_ops(tables), work)
        owner = np.where(is_kernel, owner, -1)
        op = take_or(events.name.codes, owner), take_or(events.args, owner)
        # Calls of one kernel that take about as long are scaled together.
        octave = np.log2(np.maximum(events.duration_ns[work], 1)).astype(np.int64)
        case, firsts = group_ids(events.name.codes[work], *op, octave)
        mean_us = group_sums(case, events.duration_ns[work], len(firsts)) / np.bincount(case) / US
        names = events.names_of(work[firsts])
        stays_on_device = events.has_tag(work[firsts], Tag.WITHIN_DEVICE)
        by_case = []
        for i, (first, time_us) in enumerate(zip(firsts, mean_us.tolist(), strict=True)):
            if is_kernel[first]:
                op_work = event_work(tables, owner[first]) if owner[first] >= 0 else None
                by_case.append(rescaler.kernel(names, i, op_work, time_us))
            else:
                by_case.append(rescaler.copy(stays_on_device[i], time_us))
        scales = np.array(by_case, float).reshape(-1, len(TimeScale._fields))[case]
        rows = np.flatnonzero(events.mask(work)[tables.collectives.event])
        positions = np.searchsorted(work, tables.collectives.event[rows])
        scales[positions] = self._collective_scales(rescaler, tables, rows)
        return scales

    def _collective_scales(self, rescaler: Rescaler, tables: Tables, rows: Ints) -> Floats:
        """Scale these rows of `collectives`. Like calls that take about as long go together."""
        calls = tables.collectives.take(rows)
        durations, of_row = np.unique(tables.events.duration_ns[calls.event], return_inverse=True)
        time_us = np.array([float(f"{each / US:.2g}") for each in durations.tolist()])[of_row]
        case, firsts = group_ids(
            *(text.codes for text in (calls.operation, calls.group_name, calls.group_ranks)),
            *(calls.group_size, calls.in_bytes, calls.out_bytes, time_us.view(np.int64)),
        )
        scale_of = cache(partial(rescaler.collective, may_wait=self.has_absent_ranks))
        scales = np.empty((len(firsts), len(TimeScale._fields)))
        for first in np.sort(firsts).tolist():
            call, _ = self._call(tables, int(rows[first]))
            scales[case[first]] = scale_of(call, float(time_us[first]))
        return scales[case]

    def _call(self, tables: Tables, row: int) -> tuple[RecordedCollective, bool]:
        """Describe one row of `collectives`, and say whether it is data-parallel."""
        calls = tables.collectives
        # ROCm's generic kernel does not name its operation, which is most often this one.
        operation = calls.operation[row] or "all_reduce"
        kind = collective_kind(operation)
        ranks = int(calls.group_size[row])
        has_group = ranks > 0
        if not has_group:
            ranks = self.devices if self.devices > 1 else 0
        members = json.loads(calls.group_ranks[row] or "[]")
        role = self.roles.get(calls.group_name[row] or "")
        # A tensor-parallel job uses the group of all ranks too, as for gathering its logits.
        is_unassigned = role is None and "tp" not in self.roles.values()
        is_dp = (role == "dp" or (is_unassigned and ranks == self.devices)) and kind != "send_recv"
        sizes = int(calls.in_bytes[row]), int(calls.out_bytes[row])
        call = RecordedCollective(
            kind=kind,
            ranks=ranks,
            new_ranks=ranks * self.new_devices // self.devices if is_dp else ranks,
            stride=max(abs(members[1] - members[0]), 1) if len(members) > 1 else 1,
            size=buffer_bytes(operation, *sizes, ranks),
            has_group=has_group,
        )
        return call, is_dp

    def _check(self, timelines: list[RankTimeline]) -> None:
        calls: set[tuple[RecordedCollective, bool]] = set()
        for tables in (timeline.window.tables for timeline in timelines):
            on_device = among(tables.events.kind[tables.collectives.event], *DEVICE_WORK)
            calls.update(self._call(tables, row) for row in np.flatnonzero(on_device).tolist())
        refusal = f"the step cannot be predicted on {plural(self.new_devices, 'device')}"
        if calls and all(call.ranks == 0 for call, _ in calls):
            raise SteplensError(
                f"{refusal}: the trace has collectives, but does not say of how many devices; "
                "pass all ranks' traces, or the recorded count with --source, as in 8xa100"
            )
        if not any(call.ranks > 1 for call, _ in calls):
            raise SteplensError(
                f"{refusal}: the trace has no collectives on its device, so does not show what "
                f"devices would exchange; record on two or more, {_ALTERNATIVES}"
            )
        sizes = {call.ranks for call, is_dp in calls if is_dp and call.ranks > 1}
        if not sizes:
            raise SteplensError(
                f"{refusal}: a count resizes data parallelism, and the trace shows no "
                f"data-parallel group; record two or more replicas with a profiler that "
                f"names process groups, as PyTorch's does, {_ALTERNATIVES}"
            )
        if uneven := [size for size in sizes if size * self.new_devices % self.devices]:
            replica = self.devices // math.gcd(self.devices, *uneven)
            raise SteplensError(
                f"{refusal}: one replica of the model takes {replica:,}; pass a multiple of that"
            )


def _roles(job: DistributedJob, has_ops: bool) -> dict[str, str]:
    """Find the groups' roles. Without ops there are no phases, so only descriptions count."""
    rows = np.flatnonzero(job.is_counted)
    roles = {}
    for calls in split_by(rows, job.calls.group[rows]):
        group = int(job.calls.group[calls[0]])
        role = infer_role(job, group, calls) if has_ops else described_role(job, group)
        if role:
            roles[job.groups[group].name] = role
    return roles


@dataclass(frozen=True)
class PredictedWork:
    """One category of device work in a mean step. Categories may overlap in time."""

    kind: str
    measured_ns: int
    predicted_ns: int
    modelled_share: float


@dataclass(frozen=True, kw_only=True)
class Prediction(NotebookView):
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

    def _blocks(self) -> list[Block]:
        return list(prediction_blocks(list(map(vars, self.rows)), vars(self), Display(0)))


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
    is_guess = False
    if source is None:
        source, is_guess = _recorded_hardware(models[0], notes)
    resizing = _Resizing.of(job, timelines, source.count, target.count)
    rescaler = Rescaler(source, target, notes, is_guess)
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


def _recorded_hardware(model: ReplayModel, notes: Notes) -> tuple[Hardware, bool]:
    """Return what the trace ran on, and whether its data sheet is a guess."""
    devices = model.timelines[0].window.tables.devices
    name = devices.name[0]
    if device := recognise_device(name) or traced_device(name, devices.properties[0]):
        return Hardware.of(device), False
    if guess := stand_in_device(name, devices.properties[0]):
        device, relative = guess
        notes.warn(
            "device_guessed",
            f"{device.name} is not in the catalogue, so it is taken for a {relative} with "
            f"{device.multiprocessors} multiprocessors and {device.bandwidth_gb_s:,.0f} GB/s, and "
            "the range is wider; pass --source with a TOML spec file of its real peaks",
        )
        return Hardware.of(device), True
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

    def add(self, model: ReplayModel, resizing: _Resizing, rescaler: Rescaler) -> None:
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
            busy = [_busy_ns(model, r, index) for r in (model.unchanged, replay)]
            self.steps.append(np.array([before, busy[0], after, busy[1], *ends], float))
            self._add_work(model, replay, index, rows, scale)
        steps = np.arange(len(model.timelines[0].steps))
        for segment in critical_path(model, replay, likely, steps):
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


def _busy_ns(model: ReplayModel, replay: Replay, index: int) -> Ints:
    """Return for each step how long anything runs on its device."""
    timeline = model.timelines[index]
    firsts = model.step_starts(index)
    ends = firsts + 1
    busy = np.zeros(len(timeline.steps), np.int64)
    for device, steps in rows_by_device(np.arange(len(busy)), timeline.steps.device).items():
        running = Intervals.union_of(*model.work_spans(replay, index, timeline.work[device]))
        busy[steps] = running.length_within(replay.times[firsts[steps]], replay.times[ends[steps]])
    return busy


def _note_method(notes: Notes, resizing: _Resizing, share: float | None, has_comm: bool) -> None:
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


def _note_host(notes: Notes, timelines: list[RankTimeline], speedup: float) -> None:
    has_stacks = any(len(timeline.events.of_kind(*FRAMES)) for timeline in timelines)
    notes.warn(
        "host_bound",
        "the host sets the pace, and the range covers neither another host nor the profiler's "
        f"overhead{', which stacks make large' if has_stacks else ''}; the device's own work runs "
        f"{speedup:.2f}× as fast",
    )


def _note_memory(notes: Notes, timelines: list[RankTimeline], old: Device, new: Device) -> None:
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
