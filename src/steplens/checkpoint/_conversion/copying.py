"""The work on one batch: read, cast, write, and later read back. Batches share nothing."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from steplens.checkpoint._boxes import Box
from steplens.checkpoint._checksums import Stretch, combined, crc
from steplens.checkpoint._conversion.journal import Copied
from steplens.checkpoint._dtypes import Array, bits, numpy_dtype, overflowed, raw_bytes
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Piece, Span, Tensor
from steplens.checkpoint._quantization import ScaledTensor
from steplens.checkpoint._reading import Reader
from steplens.checkpoint._source import Source
from steplens.checkpoint._sweep import Batch, Scratch
from steplens.checkpoint._writers.blueprint import Crcs

_BYTES_WORTH_HURRYING = 64 << 10


class OverflowingCastError(CheckpointError):
    """Running the same conversion again would fail again."""


def stretches(targets: Sequence[Tensor], batch: Batch) -> Iterator[tuple[int, Box, Piece]]:
    """What a batch writes, in the order of its CRCs: each tensor, box, and piece it is in."""
    for index, slab in batch.slabs:
        for box, piece in targets[index].touching(slab):
            yield index, box, piece


class Copier:
    """One thread's buffers."""

    def __init__(
        self,
        source: Source,
        tensors: Sequence[Tensor],
        targets: Sequence[Tensor],
        draft: Path,
        slab_bytes: int,
        sync: bool,
    ) -> None:
        self._tensors, self._targets, self._draft, self._sync = tensors, targets, draft, sync
        self._reader, self._cast, self._cut = Reader(source, slab_bytes), Scratch(), Scratch()
        self._scale_reader = Reader(source, slab_bytes, checksums=False)

    def copy(self, batch: Batch) -> Copied:
        arrays, evidence = self._reader.arrays([(self._tensors[i], box) for i, box in batch.slabs])
        crcs = []
        for (index, slab), array in zip(batch.slabs, arrays, strict=True):
            target = self._targets[index]
            tensor = self._tensors[index]
            if isinstance(tensor, ScaledTensor):
                (scales,), _ = self._scale_reader.arrays([(tensor.scale, tensor.scale_box(slab))])
                self._scale_reader.forget()
                values = tensor.dequantized(slab, array, scales, target.dtype)
                array = self._converted(values, target)
            elif target.dtype != tensor.dtype:
                array = self._converted(array.view(numpy_dtype(tensor.dtype)), target)
            for box, piece in target.touching(slab):
                part = array[box.within(slab)]
                if not part.flags.c_contiguous:
                    (packed,) = self._cut.arrays([(box.shape, target.dtype)])
                    bits(packed)[...] = bits(part)
                    part = packed
                data = raw_bytes(part)
                skipped = box.offset_in(piece.box, piece.byte_strides(target.itemsize))
                path = self._draft / piece.span.file
                write_at(path, piece.span.start + skipped, data.data, self._sync)
                crcs.append(self._reader.crc32(data))
        return Copied(batch.number, crcs, evidence)

    def _converted(self, array: Array, target: Tensor) -> Array:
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


def bytes_of(targets: Sequence[Tensor], batch: Batch) -> int:
    return sum(box.size * targets[index].itemsize for index, box in batch.slabs)


def piece_checksums(targets: Sequence[Tensor], done: Iterable[tuple[Batch, Copied]]) -> Crcs:
    """From the batches in their order. A piece that none of them wrote has 0."""
    written: dict[tuple[int, Span], list[Stretch]] = defaultdict(list)
    for batch, copied in done:
        for (index, box, piece), own in zip(stretches(targets, batch), copied.crcs, strict=True):
            written[index, piece.span].append(Stretch(0, box.size * targets[index].itemsize, own))
    return [
        [combined("crc32", written.get((index, piece.span), ())) for piece in target.pieces]
        for index, target in enumerate(targets)
    ]


def write_companion(source: Source, name: str, path: Path, step: int) -> None:
    size = source.folder.size(name)
    for start in range(0, size, step):
        write_at(path, start, source.folder.read(name, start, min(start + step, size)))


def reserve(path: Path, size: int) -> None:
    """A hole of the file's full size, so that any part can be written first. Data there stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)


def write_at(path: Path, start: int, data: bytes | memoryview, is_urgent: bool = False) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        view, done = memoryview(data), 0
        while done < len(view):
            done += os.pwrite(file, view[done:], start + done)
        if is_urgent and done >= _BYTES_WORTH_HURRYING and hasattr(os, "posix_fadvise"):
            # Linux starts writing these pages out now, instead of all at once when we sync.
            os.posix_fadvise(file, start, done, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(file)


def is_intact(reader: Reader, targets: Sequence[Tensor], batch: Batch, crcs: Sequence[int]) -> bool:
    """`reader` has the draft open as any checkpoint, so its index is tested along with its data."""
    wanted = []
    for index, box, _ in stretches(targets, batch):
        found = reader.source.catalogue.entries.get(targets[index].name)
        expected = targets[index].shape, targets[index].dtype
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != expected:
            return False
        wanted.append((found, box))
    arrays, _ = reader.arrays(wanted)
    return [crc("crc32", raw_bytes(array)) for array in arrays] == list(crcs)
