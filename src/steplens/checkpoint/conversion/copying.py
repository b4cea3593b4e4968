"""The work on one batch: read, cast, write, and later read back. Batches share nothing.

It is done here or on a cluster's workers, from which only checksums and counts come back. Every
task writes the same bytes however often it runs, so one whose worker dies is just run again.
"""

import copy
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint import _destination
from steplens.checkpoint._checksums import RangeCrc, combine_crcs, crc
from steplens.checkpoint._dtypes import Array, as_bits, as_bytes, numpy_dtype, overflowed
from steplens.checkpoint._errors import CheckpointError, OverflowingCastError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Piece, Span
from steplens.checkpoint._reading import Batch, Lane, ScratchBuffer, TensorReader
from steplens.checkpoint._storage import ReadMeter, store_errors
from steplens.checkpoint._writers.base import Crcs
from steplens.checkpoint.conversion.draft import CopiedBatch, reserve, start_writeback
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
_MIN_WRITEBACK_BYTES = 64 << 10
# An archive's framing lies between two pieces that follow each other.
_MAX_FRAME_BYTES = 2048
# For each of up to 16 threads, where a process may be allowed only 256.
_MAX_OPEN_FILES = 8


def written_ranges(targets: Sequence[Tensor], batch: Batch) -> Iterator[tuple[int, Box, Piece]]:
    """What a batch writes, in the order of its CRCs: each tensor's index, box and piece."""
    for index, slab in batch.slabs:
        for box, piece in targets[index].intersecting(slab):
            yield index, box, piece


@dataclass(frozen=True)
class CopyWork:
    """What all threads and tasks of a conversion share. It is sent once to each worker."""

    source: CheckpointSource
    plan: ConversionPlan
    slab_bytes: int

    @property
    def targets(self) -> list[Tensor]:
        return self.plan.file_layout.tensors

    def write_metadata(
        self, draft: Path, files: Container[str], done: Iterable[tuple[Batch, CopiedBatch]]
    ) -> None:
        """Writes all that is no tensor's into these files, once their batches are `done`."""
        patches = self.plan.file_layout.patches(_piece_checksums(self.targets, done))
        rewritten = ((name, 0, data) for name, data in self.plan.rewritten.items())
        with closing(_DraftWriter(draft, sync=False)) as writer:
            for name, start, data in chain(patches, rewritten):
                if name in files:
                    writer.write(name, start, data)
            for name in (name for name in self.plan.companions if name in files):
                size = self.source.folder.size(name)
                for start in range(0, size, self.slab_bytes):
                    stop = min(start + self.slab_bytes, size)
                    writer.write(name, start, self.source.folder.read(name, start, stop))


class _DraftWriter:
    """Writes ranges into a draft's files, of which it keeps the last few open.

    With `sync`, the disk starts on each stretch once it is written, and not only at the end.
    """

    def __init__(self, draft: Path, sync: bool) -> None:
        self._draft = draft
        self._sync = sync
        self._files: dict[str, int] = {}
        self._stretches: dict[str, range] = {}

    def write(self, name: str, start: int, data: bytes | memoryview) -> None:
        if name not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                self._close(next(iter(self._files)))
            self._files[name] = os.open(f"{self._draft}/{name}", os.O_WRONLY)
        view = memoryview(data)
        done = 0
        while done < len(view):
            done += os.pwrite(self._files[name], view[done:], start + done)
        if self._sync:
            stretch = self._stretches.get(name)
            if stretch and 0 <= start - stretch.stop <= _MAX_FRAME_BYTES:
                self._stretches[name] = range(stretch.start, start + done)
            else:
                self._end_stretch(name)
                self._stretches[name] = range(start, start + done)

    def close(self) -> None:
        with ExitStack() as each:
            for name in self._files:
                each.callback(self._close, name)

    def _close(self, name: str) -> None:
        try:
            self._end_stretch(name)
        finally:
            os.close(self._files.pop(name))

    def _end_stretch(self, name: str) -> None:
        stretch = self._stretches.pop(name, range(0))
        if len(stretch) >= _MIN_WRITEBACK_BYTES:
            start_writeback(self._files[name], stretch)


class Copier:
    """Copies batches from the source into the draft, with one thread's buffers."""

    def __init__(self, work: CopyWork, draft: Path, sync: bool) -> None:
        self.tensors = work.plan.tensors
        self.targets = work.targets
        self.draft = draft
        self.sync = sync
        self._reader = TensorReader(work.source, work.slab_bytes)
        self._cast = ScratchBuffer()
        self._packed = ScratchBuffer()

    def copy(self, batch: Batch) -> CopiedBatch:
        with closing(_DraftWriter(self.draft, self.sync)) as writer:
            return self._copy(batch, writer)

    def _copy(self, batch: Batch, writer: _DraftWriter) -> CopiedBatch:
        arrays, evidence = self._reader.arrays([(self.tensors[i], box) for i, box in batch.slabs])
        crcs = []
        for (index, slab), array in zip(batch.slabs, arrays, strict=True):
            target = self.targets[index]
            tensor = self.tensors[index]
            if target.dtype != tensor.dtype:
                array = self._cast_to(array.view(numpy_dtype(tensor.dtype)), target)
            for box, piece in target.intersecting(slab):
                part = array[box.within(slab)]
                if not part.flags.c_contiguous:
                    (packed,) = self._packed.arrays([(box.shape, target.dtype)])
                    as_bits(packed)[...] = as_bits(part)
                    part = packed
                data = as_bytes(part)
                writer.write(piece.span.file, _start_of(box, piece, array.itemsize), data.data)
                crcs.append(self._reader.crc32(data))
        return CopiedBatch(batch.number, crcs, evidence)

    def _cast_to(self, array: Array, target: Tensor) -> Array:
        result = self._cast.arrays([(array.shape, target.dtype)])[0].view(numpy_dtype(target.dtype))
        with np.errstate(all="ignore"):
            # ml_dtypes has no direct casts between some of its own types.
            is_direct = np.can_cast(array.dtype, result.dtype, "unsafe")
            result[...] = array if is_direct else array.astype(np.float32)
        if overflowed(array, result, target.dtype):
            raise OverflowingCastError(
                f"{target.name!r} has values that {target.dtype} cannot hold; "
                "give it a wider type with --cast NAME=DTYPE"
            )
        return result


def batch_bytes(targets: Sequence[Tensor], batch: Batch) -> int:
    return sum(box.size * targets[index].itemsize for index, box in batch.slabs)


def _piece_checksums(targets: Sequence[Tensor], done: Iterable[tuple[Batch, CopiedBatch]]) -> Crcs:
    """The CRC of each piece, from the batches in their order. One that none wrote has 0."""
    written: dict[tuple[int, Span], list[RangeCrc]] = defaultdict(list)
    for batch, copied in done:
        ranges = written_ranges(targets, batch)
        for (index, box, piece), value in zip(ranges, copied.crcs, strict=True):
            nbytes = box.size * targets[index].itemsize
            written[index, piece.span].append(RangeCrc(0, nbytes, value))
    return [
        [combine_crcs("crc32", written.get((index, piece.span), ())) for piece in target.pieces]
        for index, target in enumerate(targets)
    ]


class Checker:
    """Reads batches back from the draft, with one thread's buffer.

    The draft is opened as a checkpoint, whose own index has to lead to each range that was written.
    """

    def __init__(self, written: CheckpointSource, targets: Sequence[Tensor]) -> None:
        self._written = written
        self._targets = targets
        self._buffer = ScratchBuffer()

    def reads_back(self, batch: Batch, crcs: Sequence[int]) -> bool:
        ranges = list(written_ranges(self._targets, batch))
        if not self._are_indexed([(self._targets[index], piece) for index, _, piece in ranges]):
            return False
        by_file: dict[str, list[RangeCrc]] = defaultdict(list)
        for (index, box, piece), value in zip(ranges, crcs, strict=True):
            itemsize = self._targets[index].itemsize
            part = RangeCrc(_start_of(box, piece, itemsize), box.size * itemsize, value)
            by_file[piece.span.file].append(part)
        return all(
            self._holds(file, run) for file, parts in by_file.items() for run in _runs(parts)
        )

    def _are_indexed(self, planned: Sequence[tuple[Tensor, Piece]]) -> bool:
        """Whether a reader finds these pieces where they were put, and in row-major order."""
        written = self._written
        found = []
        for target, piece in planned:
            entry = written.catalog.entries.get(target.name)
            if not isinstance(entry, Tensor):
                return False
            cell = entry.cells.get(piece.box)
            if not cell or (entry.shape, entry.dtype) != (target.shape, target.dtype):
                return False
            found.append((entry, cell))
        written.resolve_pieces(found)
        for (_, piece), (entry, cell) in zip(planned, found, strict=True):
            stored = written.resolve(entry, cell)
            span = stored.span
            if not span.is_plain or stored.strides or stored.is_big_endian or written.fault(span):
                return False
            if (span.file, span.start + stored.offset) != (piece.span.file, piece.span.start):
                return False
        return True

    def _holds(self, file: str, run: Sequence[RangeCrc]) -> bool:
        base = run[0].start
        data = self._buffer.take(run[-1].start + run[-1].length - base).data
        self._written.folder.read_into(file, [base], data)
        return all(crc("crc32", data[at - base :][:length]) == value for at, length, value in run)


def _runs(parts: Iterable[RangeCrc]) -> list[list[RangeCrc]]:
    """Groups the disjoint ranges of a file that only an archive's framing keeps apart."""
    runs: list[list[RangeCrc]] = []
    reached = -math.inf
    for part in sorted(parts):
        if part.start - reached > _MAX_FRAME_BYTES:
            runs.append([])
        runs[-1].append(part)
        reached = part.start + part.length
    return runs


def _start_of(box: Box, piece: Piece, itemsize: int) -> int:
    """Where a slab's part of a target's piece starts in the piece's file."""
    if box.start == piece.box.start:
        return piece.span.start
    return piece.span.start + box.offset_in(piece.box, piece.byte_strides(itemsize))


class _TaskResult(NamedTuple):
    copied: list[CopiedBatch]
    damaged: list[int]
    bytes: int
    reads: int


def _copy_into_folder(
    work: CopyWork, draft: Path, sync: bool, lanes: Sequence[Lane]
) -> _TaskResult:
    _require_visible(draft)
    work = _for_this_task(work)
    with _destination.write_errors(str(draft), "put that right and run the same command"):
        copied = list(map(Copier(work, draft, sync).copy, chain.from_iterable(lanes)))
    return _task_result(work.source, copied)


def _copy_into_store(work: CopyWork, draft: Url, files: Sequence[_File]) -> _TaskResult:
    work = _for_this_task(work)
    sizes = {name: size for name, size, _ in files}
    batches = [batch for _, _, lane in files for batch in lane]
    with (
        _destination.write_errors("the temporary folder", "make room, or set TMPDIR there"),
        tempfile.TemporaryDirectory(prefix="steplens-") as scratch,
    ):
        for name, size in sizes.items():
            reserve(Path(scratch, name), size)
        copied = list(map(Copier(work, Path(scratch), sync=False).copy, batches))
        work.write_metadata(Path(scratch), sizes, zip(batches, copied, strict=True))
        with store_errors():
            for name in sizes:
                stores.upload(Path(scratch, name), draft / name)
    return _task_result(work.source, copied)


def _for_this_task(work: CopyWork) -> CopyWork:
    _require_visible(work.source.folder.location)
    return replace(work, source=_with_new_meter(work.source))


@dataclass(frozen=True)
class _CheckTask:
    draft: Location
    targets: Sequence[Tensor]

    @cached_property
    def _written(self) -> CheckpointSource:
        return CheckpointSource.open(self.draft, checksums=False)

    def __call__(self, batches: Sequence[tuple[Batch, list[int]]]) -> _TaskResult:
        written = _with_new_meter(self._written)
        is_intact = Checker(written, self.targets).reads_back
        damaged = [batch.number for batch, crcs in batches if not is_intact(batch, crcs)]
        return _task_result(written, [])._replace(damaged=damaged)


class WorkerConversion:
    """Runs the copying and the checking of one conversion as tasks of a scheduler."""

    def __init__(self, scheduler: Scheduler, work: CopyWork) -> None:
        self._scheduler = scheduler
        self._meter = work.source.folder.meter
        # The entries that are wanted travel in the plan, and a value holds a way to load itself.
        bare = replace(work.source, catalog=replace(work.source.catalog, entries={}))
        self._work = replace(work, source=bare)

    def copy_lanes(self, draft: Path, sync: bool, lanes: Sequence[Lane]) -> Iterator[CopiedBatch]:
        work = partial(_copy_into_folder, self._work, draft, sync)
        for done in self._run(work, lanes, len, self._meter):
            yield from done.copied

    def copy_files(self, draft: Url, files: Sequence[_File]) -> Iterator[CopiedBatch]:
        """Has workers make and upload whole files, each given by its name, size and batches."""
        work = partial(_copy_into_store, self._work, draft)
        for done in self._run(work, files, lambda file: max(1, len(file[2])), self._meter):
            yield from done.copied

    def check(
        self, draft: Location, items: Sequence[tuple[Batch, list[int]]], progress: Progress
    ) -> tuple[list[int], int]:
        """The batches that do not read back with the CRCs given, and the bytes read."""
        targets = self._work.targets
        meter = ReadMeter()
        damaged = []
        work = _CheckTask(draft, targets)
        total = sum(batch_bytes(targets, batch) for batch, _ in items)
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


def _require_visible(folder: Location) -> None:
    if isinstance(folder, Path) and not os.access(folder, os.X_OK):
        raise CheckpointError(f"{folder} is not there, or is closed to it; {_SHARING_ADVICE}")
