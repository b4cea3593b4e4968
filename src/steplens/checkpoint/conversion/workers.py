"""Copying and checking on a cluster's workers. Only checksums and counts come back.

Every task writes the same bytes however often it runs, so one whose worker dies is just run again.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from steplens.checkpoint import _destination
from steplens.checkpoint._batches import Batch, Lane
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._reading import TensorReader
from steplens.checkpoint._storage import ReadMeter, store_errors
from steplens.checkpoint._writers.base import FileLayout
from steplens.checkpoint.conversion import copying
from steplens.checkpoint.conversion.copying import Copier
from steplens.checkpoint.conversion.journal import CopiedBatch
from steplens.checkpoint.conversion.planning import ConversionPlan
from steplens.checkpoint.source import CheckpointSource
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.fs import stores
from steplens.fs.url import Location, Url

_Item = TypeVar("_Item")
_File = tuple[str, int, Lane]

# Enough tasks to keep workers level and lose little to a death, and no more.
_MAX_TASKS = 1024
_MIN_BATCHES_PER_TASK = 8
_SHARING_ADVICE = "use URLs, or folders that every worker sees under the same path"


class _TaskResult(NamedTuple):
    copied: list[CopiedBatch]
    damaged: list[int]
    bytes: int
    reads: int


@dataclass(frozen=True)
class _CopyTask:
    """What all tasks share. It is sent once to each worker."""

    source: CheckpointSource
    tensors: Sequence[Tensor]
    file_layout: FileLayout
    companions: Sequence[str]
    slab_bytes: int

    def into_folder(self, draft: Path, sync: bool, lanes: Sequence[Lane]) -> _TaskResult:
        _require_visible(draft)
        source = self._task_source()
        with _destination.write_errors(str(draft), "put that right and run the same command"):
            return _task_result(source, self._copy_lanes(source, draft, sync, lanes))

    def into_store(self, draft: Url, files: Sequence[_File]) -> _TaskResult:
        source = self._task_source()
        lanes = [lane for _, _, lane in files]
        with (
            _destination.write_errors("the temporary folder", "make room, or set TMPDIR there"),
            tempfile.TemporaryDirectory(prefix="steplens-") as scratch,
        ):
            paths = {name: Path(scratch, name) for name, _, _ in files}
            for name, size, _ in files:
                copying.reserve(paths[name], size)
            copied = self._copy_lanes(source, Path(scratch), False, lanes)
            batches = (batch for lane in lanes for batch in lane)
            done = zip(batches, copied, strict=True)
            crcs = copying.piece_checksums(self.file_layout.tensors, done)
            for file, start, data in self.file_layout.patches(crcs):
                if file in paths:
                    copying.write_at(paths[file], start, data)
            for name in paths.keys() & self.companions:
                copying.write_companion(source, name, paths[name], self.slab_bytes)
            with store_errors():
                for name, path in paths.items():
                    stores.upload(path, draft / name)
        return _task_result(source, copied)

    def _task_source(self) -> CheckpointSource:
        if not isinstance(self.source.folder.location, Url):
            _require_visible(self.source.folder.location)
        return _with_new_meter(self.source)

    def _copy_lanes(
        self, source: CheckpointSource, to: Path, sync: bool, lanes: Sequence[Lane]
    ) -> list[CopiedBatch]:
        copier = Copier(source, self.tensors, self.file_layout.tensors, to, self.slab_bytes, sync)
        return [copier.copy(batch) for lane in lanes for batch in lane]


@dataclass(frozen=True)
class _CheckTask:
    draft: Location
    targets: Sequence[Tensor]
    slab_bytes: int

    @cached_property
    def _written(self) -> CheckpointSource:
        return CheckpointSource.open(self.draft, checksums=False)

    def __call__(self, batches: Sequence[tuple[Batch, list[int]]]) -> _TaskResult:
        reader = TensorReader(written := _with_new_meter(self._written), self.slab_bytes)
        reads_back = partial(copying.reads_back, reader, self.targets)
        damaged = [batch.number for batch, crcs in batches if not reads_back(batch, crcs)]
        return _task_result(written, [])._replace(damaged=damaged)


class WorkerConversion:
    """Runs the copying and the checking of one conversion as tasks of a scheduler."""

    def __init__(
        self, scheduler: Scheduler, source: CheckpointSource, plan: ConversionPlan, slab_bytes: int
    ) -> None:
        self._scheduler = scheduler
        self._meter = source.folder.meter
        # The entries that are wanted travel as `tensors`, and a value holds a way to load itself.
        bare = replace(source, catalog=replace(source.catalog, entries={}))
        self._task = _CopyTask(bare, plan.tensors, plan.file_layout, plan.companions, slab_bytes)

    def copy_lanes(self, draft: Path, sync: bool, lanes: Sequence[Lane]) -> Iterator[CopiedBatch]:
        work = partial(self._task.into_folder, draft, sync)
        for done in self._run(work, lanes, len, self._meter):
            yield from done.copied

    def copy_files(self, draft: Url, files: Sequence[_File]) -> Iterator[CopiedBatch]:
        """Has workers make and upload whole files, each given by its name, size and batches."""
        work = partial(self._task.into_store, draft)
        for done in self._run(work, files, lambda file: max(1, len(file[2])), self._meter):
            yield from done.copied

    def check(
        self, draft: Location, items: Sequence[tuple[Batch, list[int]]], progress: Progress
    ) -> tuple[list[int], int]:
        """The batches that do not read back with the CRCs given, and the bytes read."""
        targets = self._task.file_layout.tensors
        meter = ReadMeter()
        damaged = []
        work = _CheckTask(draft, targets, self._task.slab_bytes)
        total = sum(copying.batch_bytes(targets, batch) for batch, _ in items)
        reported = 0
        for done in self._run(work, items, lambda _: 1, meter):
            damaged += done.damaged
            progress.advance(min(meter.bytes, total) - reported)
            reported = min(meter.bytes, total)
        return sorted(damaged), meter.bytes

    def _run(
        self,
        work: Callable[[Sequence[_Item]], _TaskResult],
        items: Sequence[_Item],
        batches_in: Callable[[_Item], int],
        meter: ReadMeter,
    ) -> Iterator[_TaskResult]:
        tasks = _group_into_tasks(items, list(map(batches_in, items)))
        keys = [f"part {number + 1} of the conversion" for number in range(len(tasks))]
        for _, done in self._scheduler.results(work, tasks, keys):
            meter.add(done.reads, done.bytes)
            yield done


def _group_into_tasks(items: Sequence[_Item], batches: Sequence[int]) -> list[list[_Item]]:
    enough = max(_MIN_BATCHES_PER_TASK, sum(batches) / _MAX_TASKS)
    tasks: list[list[_Item]] = []
    filled = enough
    for item, count in zip(items, batches, strict=True):
        if filled >= enough:
            tasks.append([])
            filled = 0
        tasks[-1].append(item)
        filled += count
    return tasks


def _with_new_meter(source: CheckpointSource) -> CheckpointSource:
    """The same source with a meter of its own, as a worker's threads share the one it was sent."""
    folder = copy.copy(source.folder)
    folder.meter = ReadMeter()
    return replace(source, folder=folder)


def _task_result(source: CheckpointSource, copied: list[CopiedBatch]) -> _TaskResult:
    return _TaskResult(copied, [], source.folder.meter.bytes, source.folder.meter.reads)


def _require_visible(folder: Path) -> None:
    if not os.access(folder, os.X_OK):
        raise CheckpointError(f"{folder} is not there, or is closed to it; {_SHARING_ADVICE}")
