"""Copying and checking on a cluster's workers. Only checksums and counts come back.

Every task writes the same bytes however often it runs, so one whose worker dies is just run again.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from steplens.checkpoint import _target
from steplens.checkpoint._conversion.copying import (
    Copier,
    bytes_of,
    is_intact,
    piece_checksums,
    reserve,
    write_at,
    write_companion,
)
from steplens.checkpoint._conversion.journal import Copied
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._reading import Reader
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.folder import Meter
from steplens.checkpoint._storage.remote import reaching
from steplens.checkpoint._sweep import Batch, Lane
from steplens.checkpoint._writers.blueprint import Blueprint
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.fs import stores
from steplens.fs.url import Url

_Item = TypeVar("_Item")

# Enough tasks to keep workers level and lose little to a death, and no more.
_MAX_TASKS = 1024
_BATCHES_WORTH_A_TASK = 8
_SHARE = "use URLs, or folders that every worker sees under the same path"


class _Done(NamedTuple):
    copied: list[Copied]
    damaged: list[int]
    bytes: int
    reads: int


@dataclass(frozen=True)
class _Copying:
    """What all tasks share. It is sent once to each worker."""

    source: Source
    tensors: Sequence[Tensor]
    blueprint: Blueprint
    companions: Sequence[str]
    slab_bytes: int

    def into_folder(self, draft: Path, sync: bool, lanes: Sequence[Lane]) -> _Done:
        _require_seen(draft)
        source = self._own_source()
        with _target.writing(str(draft), "put that right and run the same command"):
            return _done(source, self._copied(source, draft, sync, lanes))

    def into_store(self, draft: Url, files: Sequence[tuple[str, int, Lane]]) -> _Done:
        source, lanes = self._own_source(), [lane for _, _, lane in files]
        paths: dict[str, Path] = {}
        with (
            _target.writing("the temporary folder", "make room, or set TMPDIR there"),
            tempfile.TemporaryDirectory(prefix="steplens-") as scratch,
        ):
            for name, size, _ in files:
                paths[name] = Path(scratch, name)
                reserve(paths[name], size)
            copied = self._copied(source, Path(scratch), False, lanes)
            batches = (batch for lane in lanes for batch in lane)
            crcs = piece_checksums(self.blueprint.tensors, zip(batches, copied, strict=True))
            for file, start, data in self.blueprint.patches(crcs):
                if file in paths:
                    write_at(paths[file], start, data)
            for name in paths.keys() & self.companions:
                write_companion(source, name, paths[name], self.slab_bytes)
            with reaching():
                for name, path in paths.items():
                    stores.upload(path, draft / name)
        return _done(source, copied)

    def _own_source(self) -> Source:
        if not isinstance(self.source.folder.location, Url):
            _require_seen(self.source.folder.location)
        return _metered(self.source)

    def _copied(self, source: Source, to: Path, sync: bool, lanes: Sequence[Lane]) -> list[Copied]:
        copier = Copier(source, self.tensors, self.blueprint.tensors, to, self.slab_bytes, sync)
        return [copier.copy(batch) for lane in lanes for batch in lane]


@dataclass(frozen=True)
class _Checking:
    draft: Path | Url
    targets: Sequence[Tensor]
    slab_bytes: int

    @cached_property
    def _written(self) -> Source:
        return Source.open(self.draft, checksums=False)

    def __call__(self, batches: Sequence[tuple[Batch, list[int]]]) -> _Done:
        reader = Reader(written := _metered(self._written), self.slab_bytes)
        damaged = [b.number for b, crcs in batches if not is_intact(reader, self.targets, b, crcs)]
        return _done(written, [])._replace(damaged=damaged)


class Spread:
    def __init__(
        self,
        scheduler: Scheduler,
        source: Source,
        tensors: Sequence[Tensor],
        blueprint: Blueprint,
        companions: Sequence[str],
        slab_bytes: int,
    ) -> None:
        self._scheduler, self._meter = scheduler, source.folder.meter
        # The entries that are wanted travel as `tensors`, and a value holds a way to load itself.
        bare = copy.copy(source)
        bare.catalogue = replace(source.catalogue, entries={})
        self._copying = _Copying(bare, tensors, blueprint, companions, slab_bytes)

    def copy_lanes(self, draft: Path, sync: bool, lanes: Sequence[Lane]) -> Iterator[Copied]:
        work = partial(self._copying.into_folder, draft, sync)
        for done in self._run(work, lanes, len, self._meter):
            yield from done.copied

    def copy_files(self, draft: Url, files: Sequence[tuple[str, int, Lane]]) -> Iterator[Copied]:
        """Each file comes with its size and its batches."""
        work = partial(self._copying.into_store, draft)
        for done in self._run(work, files, lambda file: max(1, len(file[2])), self._meter):
            yield from done.copied

    def check(
        self,
        draft: Path | Url,
        batches: Sequence[Batch],
        copied: Mapping[int, Copied],
        progress: Progress,
    ) -> tuple[list[int], int]:
        """The batches that do not read back as they were written, and the bytes read."""
        targets, meter, damaged = self._copying.blueprint.tensors, Meter(), []
        work = _Checking(draft, targets, self._copying.slab_bytes)
        items = [(batch, copied[batch.number].crcs) for batch in batches]
        total, reported = sum(bytes_of(targets, batch) for batch in batches), 0
        for done in self._run(work, items, lambda _: 1, meter):
            damaged += done.damaged
            progress.advance(min(meter.bytes, total) - reported)
            reported = min(meter.bytes, total)
        return sorted(damaged), meter.bytes

    def _run(
        self,
        work: Callable[[Sequence[_Item]], _Done],
        items: Sequence[_Item],
        batches_in: Callable[[_Item], int],
        meter: Meter,
    ) -> Iterator[_Done]:
        tasks = _grouped(items, list(map(batches_in, items)))
        keys = [f"part {number + 1} of the conversion" for number in range(len(tasks))]
        for _, done in self._scheduler.results(work, tasks, keys):
            meter.add(done.reads, done.bytes)
            yield done


def _grouped(items: Sequence[_Item], batches: Sequence[int]) -> list[list[_Item]]:
    enough = max(_BATCHES_WORTH_A_TASK, sum(batches) / _MAX_TASKS)
    tasks: list[list[_Item]] = []
    filled = enough
    for item, count in zip(items, batches, strict=True):
        if filled >= enough:
            tasks.append([])
            filled = 0
        tasks[-1].append(item)
        filled += count
    return tasks


def _metered(source: Source) -> Source:
    """The same source with a meter of its own, as a worker's threads share the one it was sent."""
    own = copy.copy(source)
    own.folder = copy.copy(source.folder)
    own.folder.meter = Meter()
    return own


def _done(source: Source, copied: list[Copied]) -> _Done:
    return _Done(copied, [], source.folder.meter.bytes, source.folder.meter.reads)


def _require_seen(folder: Path) -> None:
    if not os.access(folder, os.X_OK):
        raise CheckpointError(f"{folder} is not there, or is closed to it; {_SHARE}")
