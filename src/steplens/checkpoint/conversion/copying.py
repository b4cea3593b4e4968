"""The work on one batch: read, cast, write, and later read back. Batches share nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steplens.checkpoint._batches import Batch, ScratchBuffer
from steplens.checkpoint._boxes import Box
from steplens.checkpoint._checksums import RangeCrc, combine_crcs, crc
from steplens.checkpoint._dtypes import Array, as_bits, as_bytes, numpy_dtype, overflowed
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Piece, Span, Tensor
from steplens.checkpoint._quantization import ScaledTensor
from steplens.checkpoint._reading import TensorReader
from steplens.checkpoint._writers.base import Crcs
from steplens.checkpoint.conversion.journal import CopiedBatch
from steplens.checkpoint.source import CheckpointSource

_MIN_WRITEBACK_BYTES = 64 << 10


class OverflowingCastError(CheckpointError):
    """A cast would overflow. Unlike after other failures, running again cannot help."""


def written_ranges(targets: Sequence[Tensor], batch: Batch) -> Iterator[tuple[int, Box, Piece]]:
    """What a batch writes, in the order of its CRCs: each tensor's index, box and piece."""
    for index, slab in batch.slabs:
        for box, piece in targets[index].intersecting(slab):
            yield index, box, piece


@dataclass(eq=False)
class Copier:
    """Copies batches from the source into the draft, with one thread's buffers."""

    source: CheckpointSource
    tensors: Sequence[Tensor]
    targets: Sequence[Tensor]
    draft: Path
    slab_bytes: int
    sync: bool

    def __post_init__(self) -> None:
        self._reader = TensorReader(self.source, self.slab_bytes)
        self._scale_reader = TensorReader(self.source, self.slab_bytes, checksums=False)
        self._cast = ScratchBuffer()
        self._packed = ScratchBuffer()

    def copy(self, batch: Batch) -> CopiedBatch:
        arrays, evidence = self._reader.arrays([(self.tensors[i], box) for i, box in batch.slabs])
        crcs = []
        for (index, slab), array in zip(batch.slabs, arrays, strict=True):
            target = self.targets[index]
            tensor = self.tensors[index]
            if isinstance(tensor, ScaledTensor):
                (scales,), _ = self._scale_reader.arrays([(tensor.scale, tensor.scale_box(slab))])
                self._scale_reader.close_decoders()
                values = tensor.dequantized(slab, array, scales, target.dtype)
                array = self._cast_to(values, target)
            elif target.dtype != tensor.dtype:
                array = self._cast_to(array.view(numpy_dtype(tensor.dtype)), target)
            for box, piece in target.intersecting(slab):
                part = array[box.within(slab)]
                if not part.flags.c_contiguous:
                    (packed,) = self._packed.arrays([(box.shape, target.dtype)])
                    as_bits(packed)[...] = as_bits(part)
                    part = packed
                data = as_bytes(part)
                skipped = box.offset_in(piece.box, piece.byte_strides(target.itemsize))
                path = self.draft / piece.span.file
                write_at(path, piece.span.start + skipped, data.data, self.sync)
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


def piece_checksums(targets: Sequence[Tensor], done: Iterable[tuple[Batch, CopiedBatch]]) -> Crcs:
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


def write_companion(source: CheckpointSource, name: str, path: Path, step: int) -> None:
    size = source.folder.size(name)
    for start in range(0, size, step):
        write_at(path, start, source.folder.read(name, start, min(start + step, size)))


def reserve(path: Path, size: int) -> None:
    """Makes or keeps a sparse file of the full size, so that any part can be written first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)


def write_at(path: Path, start: int, data: bytes | memoryview, flush: bool = False) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        view = memoryview(data)
        done = 0
        while done < len(view):
            done += os.pwrite(file, view[done:], start + done)
        if flush and done >= _MIN_WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing these pages out now, instead of all at once when we sync.
            os.posix_fadvise(file, start, done, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(file)


def reads_back(
    reader: TensorReader, targets: Sequence[Tensor], batch: Batch, crcs: Sequence[int]
) -> bool:
    """Whether a batch reads back as written. The draft is read as a checkpoint, index and all."""
    wanted = []
    for index, box, _ in written_ranges(targets, batch):
        found = reader.source.catalog.entries.get(targets[index].name)
        expected = targets[index].shape, targets[index].dtype
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != expected:
            return False
        wanted.append((found, box))
    arrays, _ = reader.arrays(wanted)
    return [crc("crc32", as_bytes(array)) for array in arrays] == list(crcs)
