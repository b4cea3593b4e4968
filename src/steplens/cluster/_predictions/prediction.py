"""A recorded step on other hardware: each piece of device work is rescaled, and all is replayed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from steplens.analysis.distributed.job import Job
from steplens.analysis.distributed.stragglers import Comparison
from steplens.analysis.replay.change import Change
from steplens.analysis.replay.critical import critical_path
from steplens.analysis.replay.scene import Replay, Scene
from steplens.analysis.sampling import THOROUGH, Sample
from steplens.analysis.selection import typical_ns
from steplens.api.run import Run
from steplens.cluster._predictions.remarks import remark_on_host, remark_on_memory, remark_on_method
from steplens.cluster._predictions.replayed import replayed
from steplens.cluster._predictions.rescaling import SORTS, Move, Scale
from steplens.cluster._predictions.resizing import Resizing
from steplens.core.arrays import Floats, Ints
from steplens.core.checks import check_type
from steplens.core.errors import SteplensError
from steplens.core.intervals import Intervals
from steplens.core.notes import Note, Notes
from steplens.core.numbers import Numbers
from steplens.costs.constants import fitted
from steplens.devices.catalogue import recognise
from steplens.devices.hardware import Hardware, On
from steplens.store.dataset import Dataset
from steplens.store.schema import DEVICE_WORK


@dataclass(frozen=True)
class Part:
    """A sort of device work, in a mean step. Sorts may overlap."""

    kind: str
    measured_ns: int
    predicted_ns: int
    modelled_share: float


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Of a median step. Its figures are None if the trace shows no work of an accelerator."""

    cluster: str
    source: str | None = None
    step_ns: int | None = None
    low_ns: int | None = None
    high_ns: int | None = None
    device_busy_ns: int | None = None
    measured_step_ns: int | None = None
    measured_busy_ns: int | None = None
    modelled_share: float | None = None
    """Of the recorded device time, that which has a formula and its sizes."""
    limit: str | None = None
    """The kind of work that has most of the new critical path."""
    break_even_price: float | None = None
    """The multiple of today's price for a device at which a sample costs the same."""
    rows: tuple[Part, ...] = ()
    notes: tuple[Note, ...] = ()
    _replayed: Callable[[], Dataset] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def run(self) -> Run | None:
        """The replayed steps, with their new times."""
        return None if self._replayed is None else Run(self._replayed())


def predict(
    run: Run, on: On, *, source: On | None = None, rank: Numbers = None, steps: Numbers = None
) -> Prediction:
    """A count, as in `64xh100`, resizes data parallelism, and each device keeps its batch."""
    check_type("run", run, Run, "pass steplens.open(PATH)")
    recorded = None if source is None else Hardware.of(source)
    return predict_dataset(run._dataset.select(rank, steps), Hardware.of(on), recorded)


def predict_dataset(dataset: Dataset, target: Hardware, source: Hardware | None) -> Prediction:
    job = Job.of(dataset.keeping_tables(), calls=True)
    sample = Sample(Comparison(job), THOROUGH)
    # The prediction's own notes come first: a screen shows only a few.
    notes, inherited = Notes(), [*sample.notes().templates(), *dataset.notes().templates()]
    scenes = [s for s in sample.scenes if not any(t.excerpt.on_cpu for t in s.timelines)]
    if not scenes:
        notes.warn(
            "nothing_to_predict",
            "a prediction needs the kernels of a GPU or a TPU; record on one, or for a "
            "transformer use steplens plan config.json",
        )
        notes.extend(inherited)
        return Prediction(cluster=str(target), notes=notes.worded())
    timelines = [timeline for scene in scenes for timeline in scene.timelines]
    source = source or _recorded_on(scenes[0])
    resizing = Resizing.of(job, timelines, source.count, target.count)
    move = Move(fitted(), source, target, resizing, notes)
    totals = _Totals()
    for scene in scenes:
        totals.add(scene, move)
    before, busy_before, after, busy, low, high = np.median(np.hstack(totals.steps), axis=1)
    # The replay may have taken only some of the steps.
    measured = typical_ns(job.leading_steps) or 0
    likely, low, high = (round(measured * time / max(before, 1)) for time in (after, low, high))
    share = totals.work[2].sum() / totals.work[0].sum() if totals.work[0].any() else None
    remark_on_method(move, share, totals.communicates)
    limit = max(totals.path, key=totals.path.__getitem__, default=None)
    if limit == "host" and busy and busy != busy_before:
        remark_on_host(notes, scenes, busy_before / busy)
    remark_on_memory(move, scenes)
    notes.extend(inherited)
    return Prediction(
        cluster=str(target),
        source=move.source.device.name,
        step_ns=likely,
        low_ns=min(low, likely),
        high_ns=max(high, likely),
        device_busy_ns=round(busy),
        measured_step_ns=measured,
        measured_busy_ns=round(busy_before),
        modelled_share=None if share is None else float(share),
        limit=limit,
        break_even_price=measured / likely if likely else None,
        rows=totals.parts(),
        notes=notes.worded(),
        _replayed=partial(replayed, dataset, totals.replays, target),
    )


def _recorded_on(scene: Scene) -> Hardware:
    name = scene.timelines[0].excerpt.tables.devices.name[0]
    if device := recognise(name):
        return Hardware.of(device)
    told = f"its device, {name!r}, is not in the catalogue" if name else "it names no device"
    raise SteplensError(
        f"the trace cannot be rescaled: {told}; pass --source with a name or a TOML spec file"
    )


class _Totals:
    def __init__(self) -> None:
        self.steps: list[Floats] = []
        """A column for each step: its length and busy time before and after, then its range."""
        self.work = np.zeros((3, len(SORTS)))
        """By sort: the time recorded, predicted, and recorded for what is modelled."""
        self.weight = 0.0
        self.path: dict[str, float] = defaultdict(float)
        self.replays: list[tuple[Scene, Replay]] = []

    @property
    def communicates(self) -> bool:
        return bool(self.work[0, SORTS.index("communication")])

    def add(self, scene: Scene, move: Move) -> None:
        work = [timeline.events.of_kind(*DEVICE_WORK) for timeline in scene.timelines]
        scales = [
            Scale(*move.scales(timeline.excerpt.tables, rows).T)
            for timeline, rows in zip(scene.timelines, work, strict=True)
        ]
        likely, *bounds = (
            {
                timeline: [Change(work=rows, work_factor=scale[case])]
                for timeline, rows, scale in zip(scene.timelines, work, scales, strict=True)
            }
            for case in range(3)
        )
        replay, (low, high) = scene.replay(likely), map(scene.replay, bounds)
        self.replays.append((scene, replay))
        for place, (rows, scale) in enumerate(zip(work, scales, strict=True)):
            before = scene.lengths(scene.unchanged, place)
            after, *ends = (before - scene.gains(each, place) for each in (replay, low, high))
            busy = [_busy(scene, each, place, rows) for each in (scene.unchanged, replay)]
            self.steps.append(np.array([before, busy[0], after, busy[1], *ends], float))
            self._add_work(scene, replay, place, rows, scale)
        first = scene.timelines[0]
        for stretch in critical_path(scene, replay, likely, np.arange(len(first.steps))):
            self.path[stretch.kind] += scene.weight * float(stretch.time.sum())

    def _add_work(self, scene: Scene, replay: Replay, place: int, rows: Ints, scale: Scale) -> None:
        timeline = scene.timelines[place]
        counted = np.isin(timeline.events.step[rows], timeline.excerpt.step_numbers)
        start, end = scene.work_spans(replay, place, rows)
        recorded, sort = timeline.events.duration_ns[rows], np.asarray(scale.sort, int)
        for at, time in enumerate((recorded, end - start, recorded * scale.is_modelled)):
            total = np.bincount(sort[counted], time[counted], len(SORTS))
            self.work[at] += scene.weight * total / len(timeline.steps)
        self.weight += scene.weight

    def parts(self) -> tuple[Part, ...]:
        return tuple(
            Part(sort, round(before / self.weight), round(after / self.weight), modelled / before)
            for sort, (before, after, modelled) in zip(SORTS, self.work.T.tolist(), strict=True)
            if before
        )


def _busy(scene: Scene, replay: Replay, place: int, work: Ints) -> Ints:
    """For each step, how long anything runs on its device."""
    timeline, firsts = scene.timelines[place], scene.step_starts(place)
    steps, tracks = timeline.steps, timeline.excerpt.tables.tracks
    busy = np.zeros(len(steps), np.int64)
    for device in set(steps.device.tolist()):
        own = steps.device.where(device.__eq__)
        rows = work[tracks.device.where(device.__eq__)[timeline.events.track[work]]]
        running = Intervals.covering(*scene.work_spans(replay, place, rows))
        busy[own] = running.length_within(replay.times[firsts[own]], replay.times[firsts[own] + 1])
    return busy
