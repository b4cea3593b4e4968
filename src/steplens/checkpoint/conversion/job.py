"""`convert`: any checkpoint into DCP, safetensors or Orbax, in any layout."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress
from typing import Any, Literal

from steplens.checkpoint import _reading
from steplens.checkpoint._adapters import open_adapter_weights
from steplens.checkpoint._checkpoint import Checkpoint, as_source, describe_layout
from steplens.checkpoint._checksums import ChecksumAudit
from steplens.checkpoint._computed import recipes_of, stored_dtype, stored_inputs
from steplens.checkpoint._destination import is_on_disk, require_outside_source, require_writable
from steplens.checkpoint._errors import CheckpointError, ChecksumError, OverflowingCastError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Span
from steplens.checkpoint._reading import DEFAULT_MEMORY, Batch, MemoryBudget
from steplens.checkpoint._storage import BaseFolder, PathOrUrl, RemoteFolder, Stat, folder_at
from steplens.checkpoint._unpacking import UnpackedSpans
from steplens.checkpoint.conversion import copying, mapping, planning
from steplens.checkpoint.conversion.copying import Checker, Copier, WorkerConversion
from steplens.checkpoint.conversion.draft import CopiedBatch, Draft, StagedDraft, workdir_of
from steplens.checkpoint.conversion.planning import ConversionPlan, ConvertOptions, Format
from steplens.checkpoint.mapping.mapped import regions_of, unmapped_boxes
from steplens.checkpoint.selection import Patterns
from steplens.checkpoint.source import CheckpointSource
from steplens.checkpoint.tensor_map import MapOrPath
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.units import plural
from steplens.core.workers.scheduler import Scheduler, connect
from steplens.fs.stores import map_requests
from steplens.fs.url import StorageOptions
from steplens.models.hugging_face import ConfigSource
from steplens.sharding import Layout, Mesh


def _regions(tensor: Tensor, target: Tensor) -> list[Box]:
    """The parts in which a tensor is copied. Each piece of the target must be written in order."""
    regions = regions_of(tensor)
    if len(regions) > 1 and all(box == p.box for r in regions for box, p in target.intersecting(r)):
        return regions
    return [tensor.box]


@dataclass(eq=False)
class _ConversionJob:
    """Carries out a plan: copy what the journal lacks, write the indexes, check, flush, publish."""

    source: CheckpointSource
    plan: ConversionPlan
    budget: MemoryBudget
    progress: Progress
    output: BaseFolder
    scheduler: Scheduler | None

    def __post_init__(self) -> None:
        planned = self.plan
        self._targets = planned.file_layout.tensors
        self._bytes_of = partial(copying.batch_bytes, self._targets)
        self.source.resolve_tensors([*planned.tensors, *stored_inputs(planned.tensors)])
        beside = {name: len(data) for name, data in planned.rewritten.items()}
        beside |= {name: self.source.folder.size(name) for name in planned.companions}
        self.sizes = planned.file_layout.file_sizes | beside
        elements = map(self._slab_size, planned.tensors, self._targets)
        self._is_staged = bool(self.scheduler) and isinstance(self.output, RemoteFolder)
        if self._is_staged:
            self._lanes = _reading.lanes_by_file(self._targets, elements, self.sizes)
        else:
            regions = list(map(_regions, planned.tensors, self._targets))
            self._lanes = _reading.plan_lanes(planned.tensors, elements, regions)
        self._batches = [batch for lane in self._lanes for batch in lane]
        self._total_bytes = sum(map(self._bytes_of, self._batches))
        pieces = sum(len(tensor.pieces) for tensor in chain(planned.tensors, self._targets))
        self._threads = self.budget.threads_for(2 * self._total_bytes, pieces, self.source.folder)
        self._work = copying.CopyWork(self.source, planned, self.budget.slab_bytes)
        self._workers = WorkerConversion(self.scheduler, self._work) if self.scheduler else None
        self.bytes_resumed = self.bytes_checked = 0

    def _slab_size(self, tensor: Tensor, target: Tensor) -> int:
        nbytes = self.budget.slab_bytes_for(self.source, tensor)
        return max(1, nbytes // max(tensor.itemsize, target.itemsize))

    def cost(self) -> tuple[int, int]:
        """The bytes and reads that copying will take."""
        decoded: set[Span] = set()
        costs = [(self.sizes[name], 1) for name in self.plan.companions]
        for batch in self._batches:
            wanted = [(self.plan.tensors[index], box) for index, box in batch.slabs]
            wanted = list(unmapped_boxes(wanted, self.budget.slab_bytes))
            groups = _reading.plan_reads(self.source, wanted, self.budget.slab_bytes)
            costs.append(_reading.read_cost(groups, decoded))
        return sum(nbytes for nbytes, _ in costs), sum(reads for _, reads in costs)

    def run(self, is_one_file: bool, overwrite: bool, sync: bool) -> None:
        files = None if is_one_file else self.sizes
        check = partial(require_writable, self.output, files, overwrite)
        if not workdir_of(self.output).exists():
            check()
        versions = self._versions()
        fingerprint = self._fingerprint(versions)
        kind = StagedDraft if self._is_staged else Draft
        draft = kind(self.output, self.plan.file_layout, self.sizes, is_one_file, fingerprint)
        with draft.open():
            is_resumed = draft.journal.resume(fingerprint)
            if is_resumed and draft.journal.is_publishing and draft.was_published():
                self.bytes_resumed = self._total_bytes
                draft.discard()
                return
            check()
            # Without a sync, a power cut could take both the old checkpoint and the new one.
            sync = sync or is_on_disk(self.output)
            draft.begin(is_resumed, self.plan.notes)
            for record in [each for each in draft.journal.copied.values() if not self._fits(each)]:
                del draft.journal.copied[record.batch]
            done = (self._batches[number] for number in draft.journal.copied)
            self.bytes_resumed = sum(map(self._bytes_of, done))
            try:
                # The system's temporary folder may be small, or lie in memory.
                self.source.unpacked.scratch = workdir_of(self.output)
                self._copy_and_check(draft, sync)
                if self._versions(fresh=True) != versions:
                    raise ChecksumError(f"{self.source.label} changed while it was read; try again")
            except (ChecksumError, OverflowingCastError):
                draft.discard()
                raise
            finally:
                self.source.unpacked = UnpackedSpans()
            draft.publish(check, sync, self.progress)
            draft.discard()

    def _fits(self, copied: CopiedBatch) -> bool:
        """Whether a record fits the plan. A damaged line of the journal may still be valid JSON."""
        if not 0 <= copied.batch < len(self._batches):
            return False
        ranges = copying.written_ranges(self._targets, self._batches[copied.batch])
        return len(copied.crcs) == len(list(ranges))

    def _copy_and_check(self, draft: Draft, sync: bool) -> None:
        # A power cut can lose writes that the journal has, so a failed check gets a second try.
        for _ in range(2):
            self._copy(draft, sync)
            if not self._is_staged:
                done = ((batch, draft.journal.copied[batch.number]) for batch in self._batches)
                self._work.write_metadata(draft.folder, self.sizes, done)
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
        source = self.source
        tensors = self.plan.tensors
        journal = draft.journal
        audit = ChecksumAudit(source.folder)
        self.progress.begin("Converting", self._total_bytes)

        def work(copier: Copier, batch: Batch) -> None:
            if batch.number not in journal.copied:
                journal.add(copier.copy(batch))
            count(batch)

        def count(batch: Batch) -> None:
            audit.add(journal.copied[batch.number].evidence if source.checksums else [])
            _reading.require_checksums(source, audit, tensors)
            self.progress.advance(self._bytes_of(batch))

        if self._workers:
            fresh = self._copied_by_workers(self._workers, draft, sync)
            for number in list(journal.copied):
                count(self._batches[number])
            for copied in fresh:
                journal.add(copied)
                count(self._batches[copied.batch])
        else:
            begin = partial(Copier, self._work, draft.folder, sync)
            _reading.run_lanes(self._lanes, self._threads, begin, work)
        if source.checksums:
            # The reads of a recipe's inputs may overlap, or leave gaps in the order of the file.
            audit.finish(source.checksums_of(stored_inputs(tensors)), math.inf)
            unchecked = audit.finish(source.checksums_of(tensors))
            _reading.require_checksums(source, audit, tensors)
            message = (
                f"left {plural(unchecked, 'checksum')} of the source unchecked, for bytes that "
                "were skipped or read out of order; `steplens checkpoint verify` checks all"
            )
            self.plan.notes.add_once([Note("unchecked", message, 1, "info")] if unchecked else [])

    def _copied_by_workers(
        self, workers: WorkerConversion, draft: Draft, sync: bool
    ) -> Iterator[CopiedBatch]:
        """Has workers copy what the journal lacks. It forgets at once what must be redone."""
        done = draft.journal.copied
        if not isinstance(draft, StagedDraft):
            left = ([batch for batch in lane if batch.number not in done] for lane in self._lanes)
            return workers.copy_lanes(draft.folder, sync, list(filter(None, left)))
        by_file = dict(zip(self.sizes, self._lanes, strict=True))
        finished = [
            n for n, lane in by_file.items() if lane and all(b.number in done for b in lane)
        ]
        whole = set(compress(finished, map_requests(draft.has, finished)))
        files = [(n, self.sizes[n], lane) for n, lane in by_file.items() if n not in whole]
        for batch in (batch for _, _, lane in files for batch in lane):
            done.pop(batch.number, None)
        return workers.copy_files(draft.location, files)

    def _check(self, draft: Draft) -> list[int]:
        """The batches that do not read back as they were written."""
        self.progress.begin("Checking", self._total_bytes)
        if self._workers:
            items = [(batch, draft.journal.copied[batch.number].crcs) for batch in self._batches]
            found, read = self._workers.check(draft.location, items, self.progress)
            self.bytes_checked += read
            return found
        written = CheckpointSource.open(draft.folder, checksums=False)
        # File by file, rather than batch by batch, few archives have to be parsed.
        written.resolve_tensors(
            e for e in written.catalog.entries.values() if isinstance(e, Tensor)
        )
        damaged = []

        def work(checker: Checker, batch: Batch) -> None:
            crcs = draft.journal.copied[batch.number].crcs
            if not checker.reads_back(batch, crcs):
                damaged.append(batch.number)
            self.progress.advance(self._bytes_of(batch))

        begin = partial(Checker, written, self._targets)
        _reading.run_lanes([[batch] for batch in self._batches], self._threads, begin, work)
        self.bytes_checked += written.folder.meter.bytes
        return damaged

    def _versions(self, fresh: bool = False) -> list[tuple[str, Stat | None]]:
        return [(name, self.source.folder.stat(name, fresh)) for name in self.source.files()]

    def _fingerprint(self, files: list[tuple[str, Stat | None]]) -> str:
        """A hash of the source's files and the plan, which journals store.

        It is made of the reprs of `Stat`, `Tensor`, `Piece`, `Span`, `Box`, `Batch` and `Slab`.
        Renaming one of them or a field makes conversions that were interrupted start again.
        """
        folder = self.source.folder
        digest = hashlib.sha256()
        pairs = zip((tensor.name for tensor in self.plan.tensors), self._targets, strict=True)
        staged = ["staged"] if self._is_staged else []
        for part in chain([folder.root, self.sizes, *staged], files, pairs, self._batches):
            digest.update(ascii(part).encode())
        for recipe in recipes_of(self.plan.tensors):
            digest.update(ascii((recipe.name, recipe.dtype, recipe.settings())).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class ConvertedEntry:
    """One entry of the output. A value that is no tensor has only its names."""

    name: str
    source: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    layout: str | None = None
    source_dtype: str | None = None
    source_layout: str | None = None
    bytes: int | None = None
    change: str | None = None
    """What a tensor map does besides renaming, as `join, permute`."""
    sources: tuple[str, ...] = ()
    """All the entries that it is made from. `source` is the first."""


@dataclass(frozen=True)
class Conversion:
    """What was done, or after a dry run what would be."""

    destination: str
    format: str
    ranks: int
    files: int
    largest_file_bytes: int
    max_memory_bytes: int
    """The memory cap that the conversion was planned for."""
    bytes_read: int
    """Bytes read from the source since it was opened, its indexes included."""
    reads: int
    bytes_written: int
    """The output's size, less `bytes_resumed`."""
    bytes_checked: int
    """Bytes read back from the output to check it."""
    bytes_resumed: int
    """Bytes that an interrupted run had already written."""
    dry_run: bool
    rows: tuple[ConvertedEntry, ...] = field(repr=False)
    notes: tuple[Note, ...]


def convert(
    source: PathOrUrl | Checkpoint,
    destination: PathOrUrl,
    format: Format | None = None,
    *,
    ranks: int | None = None,
    mesh: Mesh | str | None = None,
    layouts: Mapping[str, Layout | str] | None = None,
    select: Patterns = None,
    drop: Patterns = None,
    rename: Mapping[str, str] | None = None,
    cast: Any = None,
    rank_state: Literal["keep", "drop"] | None = None,
    max_file_size: int | str | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    storage_options: StorageOptions = None,
    scheduler: Any = None,
    tensor_map: MapOrPath | None = None,
    merge_adapter: PathOrUrl | None = None,
    quantize: Literal["fp8"] | None = None,
    unquantized: Patterns = None,
    to: str | None = None,
    config: ConfigSource | None = None,
    variant: str | Iterable[str] | None = None,
    vocab: int | None = None,
    weights_only: bool = False,
) -> Conversion:
    """Streams `source` into a new checkpoint. The same call resumes an interrupted one.

    `format` is by default safetensors if `destination` ends so, and else the source's.
    Patterns are globs on the source's names; `rename` maps regular expressions to replacements.
    `cast` is one dtype for all floating-point weights, or a dtype for each pattern. It applies
    the scales of fp8 and MXFP4 weights, and refuses other quantized ones.
    `max_file_size` is for a safetensors folder, and is 5GB unless given.
    `storage_options` go to the destination's fsspec file system; `open` takes the source's.
    `scheduler` is a Dask scheduler's address, or a `distributed.Client`, to do the copying.
    `tensor_map` applies after `select`, `drop` and `cast`, and before `rename` and `layouts`.
    `merge_adapter` is the folder of a peft LoRA adapter, which is folded into the weights.
    `quantize` makes the output's projections block-scaled fp8, but for those in `unquantized`.
    `to` and the four after it make a map, as `TensorMap.for_model` does. `config` is by default the
    one beside the source.
    """
    opened = as_source(source)
    target = mapping.TargetOptions(to, config, variant, vocab, weights_only)
    tensor_map = target.tensor_map(tensor_map, [opened])
    options = ConvertOptions(
        ranks=ranks,
        mesh=mesh,
        layouts=layouts,
        select=select,
        drop=drop,
        rename=rename,
        cast=cast,
        rank_state=rank_state,
        max_file_size=max_file_size,
        tensor_map=tensor_map,
        merge_adapter=merge_adapter,
        quantize=quantize,
        unquantized=unquantized,
    )
    execution = ExecutionOptions(max_memory, dry_run, overwrite, sync, storage_options, scheduler)
    return run_conversion(opened, destination, format, options, execution, Progress())


@dataclass(frozen=True)
class ExecutionOptions:
    """The arguments of `convert` that decide how the work is done, but not what is written."""

    max_memory: int | str
    dry_run: bool
    overwrite: bool
    sync: bool
    storage_options: StorageOptions = None
    scheduler: Any = None


def run_conversion(
    source: CheckpointSource,
    destination: PathOrUrl,
    format: Format | None,
    options: ConvertOptions,
    execution: ExecutionOptions,
    progress: Progress,
) -> Conversion:
    """`convert` on an open checkpoint, with a progress bar."""
    folder = folder_at(destination, execution.storage_options)
    budget = MemoryBudget.of(execution.max_memory, source.folder)
    is_named_safetensors = folder.root.endswith(".safetensors")
    format = planning.choose_format(source, format, is_named_safetensors, options.tensor_map)
    options = replace(options, tensor_map=mapping.for_format(options.tensor_map, format))
    is_one_file = format == "safetensors" and is_named_safetensors
    scheduler = connect(execution.scheduler)
    require_outside_source(folder, source)
    if options.merge_adapter is not None:
        require_outside_source(folder, open_adapter_weights(options.merge_adapter, source))
    planned = planning.plan_conversion(source, format, options, is_one_file)
    job = _ConversionJob(source, planned, budget, progress, folder, scheduler)
    stored = [*planned.tensors, *stored_inputs(planned.tensors)]
    mismatches = _reading.compare_replicas(source, stored, budget.slab_bytes)
    _reading.refuse_mismatches(mismatches, "convert just one of the files, or pass --drop")
    unread_bytes = unread_ranges = 0
    if execution.dry_run:
        require_writable(folder, None if is_one_file else job.sizes, execution.overwrite)
        unread_bytes, unread_ranges = job.cost()
    else:
        job.run(is_one_file, execution.overwrite, execution.sync)

    return Conversion(
        destination=folder.label,
        format=format,
        ranks=planned.ranks,
        files=len(job.sizes),
        largest_file_bytes=max(job.sizes.values()),
        max_memory_bytes=budget.cap_bytes,
        bytes_read=source.folder.meter.bytes + unread_bytes,
        reads=source.folder.meter.reads + unread_ranges,
        bytes_written=sum(job.sizes.values()) - job.bytes_resumed,
        bytes_checked=job.bytes_checked,
        bytes_resumed=job.bytes_resumed,
        dry_run=execution.dry_run,
        rows=tuple(_rows(source, planned)),
        notes=planned.notes.formatted(),
    )


def _rows(source: CheckpointSource, planned: ConversionPlan) -> Iterator[ConvertedEntry]:
    mapped = planned.map_plan

    def sources_of(name: str) -> tuple[str, ...]:
        return tuple(mapped.sources(name)) if name in mapped.shapes else (name,)

    for old, new in zip(planned.tensors, planned.file_layout.tensors, strict=True):
        sources = sources_of(old.name)
        first = source.catalog.entries.get(sources[0]) if sources else None
        yield ConvertedEntry(
            name=new.name,
            source=sources[0] if sources else "",
            shape=new.shape,
            dtype=new.dtype,
            layout=describe_layout(new),
            source_dtype=stored_dtype(old),
            source_layout=describe_layout(first if isinstance(first, Tensor) else old),
            bytes=new.nbytes,
            change=mapped.describe(old.name) if old.name in mapped.links else None,
            sources=sources,
        )
    for old_name, name in planned.values.items():
        sources = () if old_name in mapped.values else sources_of(old_name)
        yield ConvertedEntry(name, "".join(sources), sources=sources)
