"""Carries a plan out: copy what the journal lacks, write the indexes, check, flush, publish."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, compress

from steplens.checkpoint import _target
from steplens.checkpoint._checksums import Audit
from steplens.checkpoint._conversion.copying import (
    Copier,
    OverflowingCastError,
    bytes_of,
    is_intact,
    piece_checksums,
    stretches,
    write_at,
    write_companion,
)
from steplens.checkpoint._conversion.draft import Draft, workplace_of
from steplens.checkpoint._conversion.journal import Copied
from steplens.checkpoint._conversion.planning import Plan
from steplens.checkpoint._conversion.spreading import Spread
from steplens.checkpoint._conversion.staging import StagedDraft, lanes_by_file
from steplens.checkpoint._errors import CheckpointError, ChecksumError
from steplens.checkpoint._model import Span, Tensor
from steplens.checkpoint._quantization import ScaledTensor
from steplens.checkpoint._reading import Reader, cost, plan, require_sound
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._storage.remote import RemoteFolder
from steplens.checkpoint._sweep import Batch, Budget, lanes, sweep
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.units import plural
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.stores import side_by_side

# Dequantizing holds an element and its scale as wide floats, and the index of that scale.
_DEQUANTIZING_BYTES = 16


class Job:
    def __init__(
        self,
        source: Source,
        planned: Plan,
        budget: Budget,
        progress: Progress,
        at: Folder,
        scheduler: Scheduler | None,
    ) -> None:
        self._source, self._plan, self._budget, self._progress = source, planned, budget, progress
        self._at, self._targets = at, planned.blueprint.tensors
        self._bytes_of = partial(bytes_of, self._targets)
        source.locate_all(planned.tensors)
        beside = {name: source.folder.size(name) for name in planned.companions}
        self.sizes = planned.blueprint.file_sizes | beside
        elements = map(self._slab_size, planned.tensors, self._targets)
        self._is_staged = bool(scheduler) and isinstance(at, RemoteFolder)
        if self._is_staged:
            self._lanes = list(lanes_by_file(self._targets, elements, self.sizes).values())
        else:
            self._lanes = lanes(planned.tensors, elements)
        self._batches = [batch for lane in self._lanes for batch in lane]
        what = (planned.tensors, planned.blueprint, planned.companions, budget.slab_bytes)
        self._spread = Spread(scheduler, source, *what) if scheduler else None
        self.bytes_resumed = self.bytes_checked = 0

    def _slab_size(self, tensor: Tensor, target: Tensor) -> int:
        # A slab of a transposed tensor takes a little from every column, so it should be large.
        pieces = self._source.sound_pieces(tensor)
        is_strided = any(piece.strides and piece.span.is_plain for piece in pieces)
        nbytes = self._budget.widest_bytes if is_strided else self._budget.slab_bytes
        if isinstance(tensor, ScaledTensor):
            return max(1, nbytes // _DEQUANTIZING_BYTES)
        return max(1, nbytes // max(tensor.itemsize, target.itemsize))

    def cost(self) -> tuple[int, int]:
        """The bytes and reads that copying will take."""
        decoded: set[Span] = set()
        costs = [(self.sizes[name], 1) for name in self._plan.companions]
        for batch in self._batches:
            wanted = [(self._plan.tensors[index], box) for index, box in batch.slabs]
            costs.append(cost(plan(self._source, wanted, self._budget.slab_bytes), decoded))
        return sum(nbytes for nbytes, _ in costs), sum(reads for _, reads in costs)

    def run(self, is_one_file: bool, overwrite: bool, sync: bool) -> None:
        at = self._at
        files = None if is_one_file else self.sizes
        check = partial(_target.require_free, at, files, overwrite)
        if not workplace_of(at).exists():
            check()
        fingerprint = self._fingerprint()
        kind = StagedDraft if self._is_staged else Draft
        with kind.opened(at, self._plan.blueprint, self.sizes, is_one_file, fingerprint) as draft:
            is_resumed = draft.journal.resume(fingerprint)
            if is_resumed and draft.journal.is_publishing and draft.was_published():
                self.bytes_resumed = sum(map(self._bytes_of, self._batches))
                draft.discard()
                return
            check()
            # Without a sync, a power cut could take both the old checkpoint and the new one.
            sync = sync or _target.is_on_disk(at)
            draft.begin(is_resumed, self._plan.notes)
            for stray in [each for each in draft.journal.copied.values() if not self._fits(each)]:
                del draft.journal.copied[stray.batch]
            done = (self._batches[number] for number in draft.journal.copied)
            self.bytes_resumed = sum(map(self._bytes_of, done))
            try:
                self._make(draft, sync)
                if self._fingerprint(fresh=True) != fingerprint:
                    raise ChecksumError(
                        f"{self._source.label} changed while it was read; try again"
                    )
            except (ChecksumError, OverflowingCastError):
                draft.discard()
                raise
            draft.publish(check, sync, self._progress)
            draft.discard()

    def _fits(self, copied: Copied) -> bool:
        """A damaged line of the journal may still be sound JSON."""
        if not 0 <= copied.batch < len(self._batches):
            return False
        return len(copied.crcs) == len([*stretches(self._targets, self._batches[copied.batch])])

    def _make(self, draft: Draft, sync: bool) -> None:
        # A power cut can lose writes that the journal has, so a failed check gets a second try.
        for _ in range(2):
            self._copy(draft, sync)
            if not self._is_staged:
                self._write_the_rest(draft)
            with ThreadPoolExecutor(1) as waiting:
                flushed = waiting.submit(draft.flush if sync else int)
                damaged = self._check(draft)
                flushed.result()
            if not damaged:
                return
            for number in damaged:
                del draft.journal.copied[number]
        name = self._targets[self._batches[damaged[0]].slabs[0].tensor].name
        raise CheckpointError(
            f"{name!r} in {draft.location} does not read back as it was written; check that disk"
        )

    def _copy(self, draft: Draft, sync: bool) -> None:
        source, tensors, journal = self._source, self._plan.tensors, draft.journal
        audit = Audit(source.folder)
        self._progress.begin("Converting", sum(map(self._bytes_of, self._batches)))

        def work(copier: Copier, batch: Batch) -> None:
            if batch.number not in journal.copied:
                journal.add(copier.copy(batch))
            count(batch)

        def count(batch: Batch) -> None:
            audit.add(journal.copied[batch.number].evidence * source.checksums)
            require_sound(source, audit, tensors)
            self._progress.advance(self._bytes_of(batch))

        if self._spread:
            fresh = self._copied_by_workers(self._spread, draft, sync)
            for number in list(journal.copied):
                count(self._batches[number])
            for copied in fresh:
                journal.add(copied)
                count(self._batches[copied.batch])
        else:
            slab_bytes = self._budget.slab_bytes
            begin = partial(Copier, source, tensors, self._targets, draft.folder, slab_bytes, sync)
            sweep(self._lanes, self._budget.threads, begin, work)
        if source.checksums:
            unchecked = audit.finish(source.checksums_of(tensors))
            require_sound(source, audit, tensors)
            self._plan.notes.once([_unchecked(unchecked)] * bool(unchecked))

    def _copied_by_workers(self, spread: Spread, draft: Draft, sync: bool) -> Iterator[Copied]:
        """The batches that the journal lacks. It forgets at once those that must be made again."""
        done = draft.journal.copied
        if not isinstance(draft, StagedDraft):
            left = ([batch for batch in lane if batch.number not in done] for lane in self._lanes)
            return spread.copy_lanes(draft.folder, sync, list(filter(None, left)))
        by_file = dict(zip(self.sizes, self._lanes, strict=True))
        noted = [n for n, lane in by_file.items() if lane and all(b.number in done for b in lane)]
        whole = set(compress(noted, side_by_side(draft.has, noted)))
        files = [(n, self.sizes[n], lane) for n, lane in by_file.items() if n not in whole]
        for batch in (batch for _, _, lane in files for batch in lane):
            done.pop(batch.number, None)
        return spread.copy_files(draft.location, files)

    def _write_the_rest(self, draft: Draft) -> None:
        done = ((batch, draft.journal.copied[batch.number]) for batch in self._batches)
        for file, start, data in self._plan.blueprint.patches(piece_checksums(self._targets, done)):
            write_at(draft.folder / file, start, data)
        for name in self._plan.companions:
            write_companion(self._source, name, draft.folder / name, self._budget.slab_bytes)

    def _check(self, draft: Draft) -> list[int]:
        """The batches that do not read back as they were written."""
        self._progress.begin("Checking", sum(map(self._bytes_of, self._batches)))
        if self._spread:
            copied = draft.journal.copied
            found, read = self._spread.check(draft.location, self._batches, copied, self._progress)
            self.bytes_checked += read
            return found
        written, damaged = Source.open(draft.folder, checksums=False), []

        def work(reader: Reader, batch: Batch) -> None:
            if not is_intact(reader, self._targets, batch, draft.journal.copied[batch.number].crcs):
                damaged.append(batch.number)
            self._progress.advance(self._bytes_of(batch))

        alone = [[batch] for batch in self._batches]
        sweep(alone, self._budget.threads, partial(Reader, written, self._budget.slab_bytes), work)
        self.bytes_checked += written.folder.meter.bytes
        return damaged

    def _fingerprint(self, fresh: bool = False) -> str:
        folder, digest = self._source.folder, hashlib.sha256()
        files = [(name, folder.stat(name, fresh)) for name in self._source.files()]
        pairs = zip((tensor.name for tensor in self._plan.tensors), self._targets, strict=True)
        for part in chain(
            [folder.root, self.sizes, *["staged"] * self._is_staged], files, pairs, self._batches
        ):
            digest.update(ascii(part).encode())
        for tensor in self._plan.tensors:
            if isinstance(tensor, ScaledTensor):
                digest.update(ascii(tensor.block).encode())
        return digest.hexdigest()


def _unchecked(count: int) -> Note:
    message = (
        f"left {plural(count, 'checksum')} of the source unchecked, for bytes that were skipped or "
        "read out of order; `steplens checkpoint verify` checks all"
    )
    return Note("unchecked", message, level="info")
