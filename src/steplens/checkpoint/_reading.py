"""Reads boxes of tensors into arrays, and compares the replicas that a checkpoint stores.

Whole tensors are passed over in slabs, on several threads, in bounded memory.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from threading import Event
from typing import NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint import _computed, _dtypes, _pieces
from steplens.checkpoint._checksums import (
    MAX_HOLE_BYTES,
    ChecksumAudit,
    Evidence,
    RangeCrc,
    crc,
    join_evidence,
)
from steplens.checkpoint._dtypes import Array, as_bits, as_bytes, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, ChecksumError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Checksum, Fetch, Piece, Shape, Span
from steplens.checkpoint._readers.safetensors import REPEATED
from steplens.checkpoint._storage import BaseFolder, SpanDecoder
from steplens.checkpoint.source import CheckpointSource, PiecePart
from steplens.core.notes import format_list
from steplens.core.units import format_bytes, parse_bytes, plural

_Item = TypeVar("_Item")
_State = TypeVar("_State")

DEFAULT_MEMORY = "1GB"
_MIN_MEMORY_BYTES = 1 << 16
# Python, NumPy and the checkpoint's index.
_RESERVED_BYTES = 96_000_000
# A thread holds a slab as it was fetched, assembled, cast, and cut for one target.
_COPIES_OF_A_SLAB = 4
_SLAB_BYTES = 4 << 20
_REMOTE_SLAB_BYTES = 16 << 20
_MAX_SLABS_IN_A_BATCH = 256
_ALIGNMENT_BYTES = 64
_FETCH_BYTES = 4 << 20
_MAX_PADDING_FRACTION = 0.04
_MIN_THREADED_BYTES = 8 << 20
# Below this, the calls around each range outweigh the copy, and threads only fight over the GIL.
_MIN_THREADED_RANGE_BYTES = 64 << 10


class Slab(NamedTuple):
    tensor: int
    box: Box


class Batch(NamedTuple):
    """What one thread has in memory at once: one large slab, or many small ones."""

    number: int
    slabs: list[Slab]


Lane = list[Batch]
"""Batches that one thread must take in order, as they continue the same compressed chunk."""


class MemoryBudget(NamedTuple):
    """How a memory cap is divided into threads and slabs."""

    cap_bytes: int
    threads: int
    slab_bytes: int
    max_slab_bytes: int
    """The largest slab that the cap allows."""

    @classmethod
    def of(cls, max_memory: int | str, folder: BaseFolder) -> "MemoryBudget":
        if (cap := parse_bytes(max_memory, CheckpointError)) < _MIN_MEMORY_BYTES:
            raise CheckpointError(f"a memory cap of {cap:,} bytes is too small; write it as 256MB")
        share = max(cap - _RESERVED_BYTES, cap // 8) // _COPIES_OF_A_SLAB
        is_remote = folder.small_read_threads > 1
        slab = min(share, _REMOTE_SLAB_BYTES if is_remote else _SLAB_BYTES)
        threads = min(folder.threads, share // slab)
        return cls(cap, threads, slab, share // threads)

    def slab_bytes_for(self, source: CheckpointSource, tensor: Tensor) -> int:
        # A slab of a transposed tensor takes a little from every column, so it should be large.
        pieces = source.readable_pieces(tensor)
        is_strided = any(piece.strides and not piece.span.codec for piece in pieces)
        is_strided |= any(recipe.is_strided for recipe in _computed.recipes_of([tensor]))
        return self.max_slab_bytes if is_strided else self.slab_bytes

    def threads_for(self, nbytes: int, ranges: int, folder: BaseFolder) -> int:
        """How many threads are worth using for so many bytes, which lie in so many ranges."""
        is_large = nbytes >= ranges * _MIN_THREADED_RANGE_BYTES
        return self.threads if is_large else min(self.threads, folder.small_read_threads)


def plan_lanes(
    tensors: Sequence[Tensor],
    elements: Iterable[int],
    regions: Sequence[Sequence[Box]] | None = None,
) -> list[Lane]:
    """Cuts tensors into batches, and those into lanes. `elements` is each one's batch capacity.

    No slab crosses from one of a tensor's `regions` into the next.
    """
    result: list[Lane] = []
    numbers = itertools.count()
    filled = math.inf
    open_spans = set[Span]()
    for index, (tensor, max_elements) in enumerate(zip(tensors, elements, strict=True)):
        is_compressed = any(piece.span.codec for piece in tensor.pieces)
        parts = [tensor.box] if regions is None else regions[index]
        for box in chain.from_iterable(part.slabs(max_elements) for part in parts):
            share = _batch_fraction(box, max_elements)
            pieces = tensor.intersecting(box) if is_compressed else ()
            spans = {piece.span for _, piece in pieces}
            if filled + share > 1:
                if not spans & open_spans:
                    result.append([])
                result[-1].append(Batch(next(numbers), []))
                filled = 0
            result[-1][-1].slabs.append(Slab(index, box))
            filled += share
            open_spans = spans
    return result


def _batch_fraction(slab: Box, max_elements: int) -> float:
    return max(slab.size / max_elements, 1 / _MAX_SLABS_IN_A_BATCH)


def run_lanes(
    lanes: Sequence[Sequence[_Item]],
    threads: int,
    begin: Callable[[], _State],
    work: Callable[[_State, _Item], None],
) -> None:
    """Calls `work` on every item, a lane to a thread. Each thread's state comes from `begin`.

    After an error, no thread is left running.
    """
    pending = iter(lanes)
    stopped = Event()

    def serve() -> None:
        try:
            state = begin()
            for item in itertools.chain.from_iterable(pending):
                if stopped.is_set():
                    return
                work(state, item)
        except BaseException:
            stopped.set()
            raise

    others = min(threads, len(lanes)) - 1
    with ThreadPoolExecutor(max(1, others)) as pool:
        running = [pool.submit(serve) for _ in range(others)]
        serve()
        try:
            for thread in running:
                thread.result()
        except BaseException:
            stopped.set()
            raise


class ScratchBuffer:
    """Memory that is used again and again, as fresh pages cost more than filling them does."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > len(self._bytes):
            del self._bytes
            self._bytes = np.empty(size, np.uint8)
        return self._bytes[:size]

    def arrays(self, specs: Iterable[tuple[Shape, str]]) -> list[Array]:
        """Arrays of these shapes and dtypes' `carrier_dtype`, valid until the next call."""
        offsets = []
        at = 0
        for shape, name in specs:
            offsets.append((shape, _dtypes.carrier_dtype(name), at))
            at += (
                -(-math.prod(shape) * _dtypes.itemsize_of(name) // _ALIGNMENT_BYTES)
                * _ALIGNMENT_BYTES
            )
        memory = self.take(at)
        return [np.ndarray(shape, dtype, memory, start) for shape, dtype, start in offsets]


def lanes_by_file(
    targets: Sequence[Tensor], elements: Iterable[int], files: Iterable[str]
) -> list[Lane]:
    """A lane for each file. An object is written whole, so one worker must make all of it."""
    groups: dict[str, list[list[Slab]]] = {name: [] for name in files}
    filled = dict.fromkeys(groups, math.inf)
    for index, (target, max_elements) in enumerate(zip(targets, elements, strict=True)):
        for piece in target.pieces:
            name = piece.span.file
            for box in piece.box.slabs(max_elements):
                share = _batch_fraction(box, max_elements)
                if filled[name] + share > 1:
                    groups[name].append([])
                    filled[name] = 0
                groups[name][-1].append(Slab(index, box))
                filled[name] += share
    numbers = itertools.count()
    return [[Batch(next(numbers), slabs) for slabs in batches] for batches in groups.values()]


class ReadRequest(NamedTuple):
    tensor: Tensor
    box: Box
    out: Array
    """The array to fill, of the box's shape and the tensor's item size. Any strides will do."""


def plan_reads(
    source: CheckpointSource,
    wanted: Sequence[tuple[Tensor, Box]],
    max_bytes: int,
    parts: Sequence[list[PiecePart]] | None = None,
) -> list[list[Fetch]]:
    """Groups of fetches that read the wanted boxes. `parts` overrides the choice among replicas."""
    gap = source.folder.gap
    all_fetches = (
        fetch
        for index, covering in enumerate(source.parts(wanted) if parts is None else parts)
        for box, piece in covering
        for fetch in _pieces.plan_fetches(
            index, piece, box, wanted[index][0].itemsize, gap, max_bytes
        )
    )
    return _pieces.group_fetches(all_fetches, gap, max_bytes)


def read_cost(groups: Iterable[list[Fetch]], decoded: set[Span]) -> tuple[int, int]:
    """The bytes and reads of these groups. A compressed span counts once, and joins `decoded`."""
    nbytes = reads = 0
    for group in groups:
        first = group[0]
        span = first.piece.span
        if span.is_plain:
            nbytes += first.nbytes if len(group) == 1 else len(_pieces.group_extent(group))
            reads += len(first.starts)
        elif span.computed:
            nbytes += _computed.input_bytes(span.computed, first.nbytes)
            reads += 1
        elif span.inline is None and span not in decoded:
            decoded.add(span)
            nbytes += span.length
            reads += 1
    return nbytes, reads


class TensorReader:
    """One thread's reads. It keeps its place in the spans that it is decoding."""

    def __init__(
        self, source: CheckpointSource, max_bytes: int = _FETCH_BYTES, checksums: bool = True
    ) -> None:
        self.source = source
        self._max_bytes = max_bytes
        self._is_checked = checksums and source.checksums
        self._scratch = ScratchBuffer()
        self._results = ScratchBuffer()
        self._known_crcs: dict[tuple[int, int], int] = {}
        self._decoders: dict[Span, SpanDecoder] = {}
        self._inputs: TensorReader | None = None
        self._is_inner = False

    def arrays(
        self, wanted: Sequence[tuple[Tensor, Box]], parts: Sequence[list[PiecePart]] | None = None
    ) -> tuple[list[Array], Evidence]:
        """The boxes as arrays that last until the next call, and the CRCs of what was read."""
        self._known_crcs.clear()
        arrays = self._results.arrays([(box.shape, tensor.dtype) for tensor, box in wanted])
        requests = [ReadRequest(*each, out) for each, out in zip(wanted, arrays, strict=True)]
        groups = plan_reads(self.source, wanted, self._max_bytes, parts)
        return arrays, [x for group in groups for x in self.run(group, requests, self._is_checked)]

    def run(
        self, group: list[Fetch], requests: Sequence[ReadRequest], is_checked: bool
    ) -> Evidence:
        """Reads one group into its requests. If `is_checked`, returns the CRCs of what was read."""
        span = group[0].piece.span
        if span.computed:
            return self._compute(group[0], requests[group[0].target], is_checked)
        shared = None
        base = 0
        if span.is_plain and len(group) > 1:
            whole = _pieces.group_extent(group)
            shared = self._scratch.take(len(whole))
            base = whole.start
            self.source.folder.read_into(span.file, [base], shared.data)
        evidence = []
        for fetch in group:
            request = requests[fetch.target]
            out = request.out[fetch.box.within(request.box)]
            if shared is None:
                is_direct = out.flags.c_contiguous and _is_laid_out_as(fetch, out)
                data = as_bytes(out) if is_direct else self._scratch.take(fetch.nbytes)
                self._fetch(fetch, out.itemsize, data.data)
            else:
                is_direct = False
                data = shared[fetch.starts[0] - base :][: fetch.length]
            if is_checked and (checksum := fetch.piece.checksum) and len(fetch.starts) == 1:
                found = crc(checksum.kind, data)
                evidence.append((checksum, RangeCrc(fetch.starts[0], fetch.length, found)))
                if is_direct and checksum.kind == "crc32" and not fetch.piece.is_big_endian:
                    self._known_crcs[data.ctypes.data, len(data)] = found
            if not is_direct:
                target = as_bits(out)
                target[...] = np.ndarray(out.shape, target.dtype, data, strides=fetch.strides)
            if fetch.piece.is_big_endian:
                (out if out.dtype.kind == "c" else as_bits(out)).byteswap(inplace=True)
        return evidence

    def _compute(self, fetch: Fetch, request: ReadRequest, is_checked: bool) -> Evidence:
        """Fills a request from a computed piece. The CRCs are those of the recipe's inputs."""
        inputs = self._inputs = self._inputs or TensorReader(self.source, self._max_bytes)
        inputs._is_checked = is_checked
        inputs._is_inner = True
        evidence = []

        def read(tensor: Tensor, box: Box) -> Array:
            (array,), found = inputs.arrays([(tensor, box)])
            evidence.extend(found)
            return array.view(numpy_dtype(tensor.dtype))

        out = request.out[fetch.box.within(request.box)]
        fetch.piece.span.computed.fill(out, fetch.piece, fetch.box, self._max_bytes, read)
        inputs.close_decoders()
        return join_evidence(evidence)

    def crc32(self, data: Array) -> int:
        """The CRC-32 of some bytes, reused if `arrays` has just read them in one go."""
        known = self._known_crcs.get((data.ctypes.data, len(data))) if self._known_crcs else None
        return crc("crc32", data) if known is None else known

    def close_decoders(self) -> None:
        """Frees the decoders that stopped before the end of their span."""
        self._decoders.clear()

    def _fetch(self, fetch: Fetch, itemsize: int, into: memoryview) -> None:
        span = fetch.piece.span
        if span.is_plain:
            self.source.folder.read_into(span.file, fetch.starts, into)
            return
        unpacked = self.source.unpacked
        is_started = span in self._decoders and self._decoders[span].file.tell() <= fetch.starts[0]
        if self._is_inner and span.codec and not is_started and unpacked.is_repeated(span):
            self._decoders.pop(span, None)
            unpacked.read_into(self.source.folder, fetch.piece, itemsize, fetch.starts, into)
            return
        decoder = self._decoders.pop(span, None) or SpanDecoder(self.source.folder, span)
        for index, start in enumerate(fetch.starts):
            decoder.read_into(start, into[index * fetch.length :][: fetch.length])
        if fetch.box.stop != fetch.piece.box.stop:
            self._decoders[span] = decoder


def _is_laid_out_as(fetch: Fetch, out: Array) -> bool:
    if fetch.nbytes == out.nbytes and out.strides == fetch.strides:
        return True
    axes = zip(out.shape, out.strides, fetch.strides, strict=True)
    return fetch.nbytes == out.nbytes and all(size == 1 or a == b for size, a, b in axes)


def read_into(source: CheckpointSource, requests: Sequence[ReadRequest]) -> None:
    """Fills the requests, or touches none if data is missing. Checksums read whole are checked."""
    folder = source.folder
    wanted = [request[:2] for request in requests]
    groups = plan_reads(source, wanted, _FETCH_BYTES)
    whole = _covered_checksums(groups) if source.checksums else set()
    nbytes, reads = read_cost(groups, set())
    is_large = nbytes >= max(_MIN_THREADED_BYTES, reads * _MIN_THREADED_RANGE_BYTES)
    threads = folder.threads if is_large else folder.small_read_threads
    audit = ChecksumAudit(folder)

    def work(reader: TensorReader, group: list[Fetch]) -> None:
        is_checked = any(fetch.piece.checksum in whole for fetch in group)
        is_checked |= source.checksums and bool(group[0].piece.span.computed)
        audit.add(reader.run(group, requests, is_checked))
        reader.close_decoders()

    run_lanes([[group] for group in groups], threads, lambda: TensorReader(source), work)
    audit.finish(whole)
    tensors = [tensor for tensor, _ in wanted]
    if source.checksums:
        # A wrong scale spoils a whole block, so scales are checked however little of them is used.
        scales = _computed.stored_inputs(tensors, only_scales=True)
        audit.finish(source.checksums_of(scales), math.inf)
    require_checksums(source, audit, tensors)


def _covered_checksums(groups: Iterable[list[Fetch]]) -> set[Checksum]:
    """The checksums worth computing: all of their bytes are read, but for padding."""
    covered: Counter[Checksum] = Counter()
    for fetch in chain.from_iterable(groups):
        if fetch.piece.checksum:
            covered[fetch.piece.checksum] += fetch.nbytes
    return {
        checksum
        for checksum, nbytes in covered.items()
        if checksum.span.length - nbytes <= min(MAX_HOLE_BYTES, _MAX_PADDING_FRACTION * nbytes)
    }


def require_checksums(
    source: CheckpointSource, audit: ChecksumAudit, tensors: Iterable[Tensor]
) -> None:
    if audit.wrong:
        names = tensors_under(source, audit.wrong[:1], tensors)[audit.wrong[0]].values()
        raise ChecksumError(
            f"{source.folder.where(audit.wrong[0].span.file)} fails its checksum in "
            f"{format_list(names)}; copy it again, or pass --no-checksums to take the bytes as "
            "they are"
        )


def tensors_under(
    source: CheckpointSource, checksums: Iterable[Checksum], tensors: Iterable[Tensor]
) -> dict[Checksum, dict[str, str]]:
    """The tensors that each checksum covers, each with a label that may give the piece's range."""
    found: dict[Checksum, dict[str, str]] = {checksum: {} for checksum in checksums}
    tensors = list(tensors if found else ())
    for tensor in [*tensors, *_computed.stored_inputs(tensors)]:
        for piece in source.readable_pieces(tensor):
            if piece.checksum and piece.checksum in found:
                label = f"{tensor.name}{piece.box if len(tensor.pieces) > 1 else ''}"
                found[piece.checksum][tensor.name] = label
    return found


def read_boxes(source: CheckpointSource, wanted: Sequence[tuple[Tensor, Box]]) -> list[Array]:
    # An index may promise far more than its files hold, so that is found out first.
    source.require_boxes(wanted)
    try:
        arrays = [np.empty(box.shape, numpy_dtype(tensor.dtype)) for tensor, box in wanted]
    except MemoryError:
        size = format_bytes(sum(box.size * tensor.itemsize for tensor, box in wanted))
        raise CheckpointError(f"{size} of {source.label} do not fit in memory; read less") from None
    read_into(source, [ReadRequest(*each, out) for each, out in zip(wanted, arrays, strict=True)])
    return arrays


class ReplicaMismatch(NamedTuple):
    name: str
    message: str
    elements: int


def piece_overlaps(source: CheckpointSource, tensor: Tensor) -> Iterator[tuple[Box, Piece, Piece]]:
    """Each overlap, with its two pieces. Of many replicas, each is paired with the first only."""
    if tensor.grid is not None:
        return
    firsts: dict[Box, Piece] = {}
    for piece in tensor.pieces:
        if source.fault(piece.span):
            continue
        if (first := firsts.setdefault(piece.box, piece)) is not piece:
            yield piece.box, first, piece
            continue
        for common, other in tensor.intersecting(piece.box):
            if other is not piece and firsts.get(other.box) is other:
                yield common, other, piece


def refuse_mismatches(mismatches: Sequence[ReplicaMismatch], advice: str) -> None:
    for name, message, _ in mismatches:
        raise CheckpointError(f"{message}, so {name!r} has no one value; {advice}")


def compare_replicas(
    source: CheckpointSource, tensors: Sequence[Tensor], slab_bytes: int
) -> list[ReplicaMismatch]:
    """Compares the elements that a checkpoint stores more than once."""
    found = []
    readers = [TensorReader(source, slab_bytes), TensorReader(source, slab_bytes)]
    for tensor in tensors:
        for common, *pair in piece_overlaps(source, tensor):
            count = 0
            for box in common.slabs(slab_bytes // tensor.itemsize):
                a, b = (
                    reader.arrays([(tensor, box)], [[(box, source.resolve(tensor, piece))]])[0][0]
                    for reader, piece in zip(readers, pair, strict=True)
                )
                count += int((as_bits(a) != as_bits(b)).sum())
            if count:
                files = " and ".join(source.folder.where(piece.span.file) for piece in pair)
                message = f"{files} differ in {plural(count, 'element')} of {common}"
                found.append(ReplicaMismatch(tensor.name, message, count))
    return found


def require_equal_replicas(source: CheckpointSource, tensors: Sequence[Tensor]) -> None:
    """Raises if a tensor differs between files that have no offsets, and were taken for replicas.

    Files that only share a folder may hold different epochs or ranks.
    """
    if any(note.kind == REPEATED for note in source.catalog.notes.templates()):
        mismatches = compare_replicas(source, tensors, _FETCH_BYTES)
        refuse_mismatches(mismatches, "pass just one of the files")
