"""Reads boxes of tensors into arrays, and only the bytes that they need."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Box
from steplens.checkpoint._checksums import SMALL_HOLES, Audit, Evidence, Stretch, crc
from steplens.checkpoint._dtypes import Array, bits, numpy_dtype, raw_bytes
from steplens.checkpoint._errors import CheckpointError, ChecksumError
from steplens.checkpoint._model import Checksum, Span, Tensor
from steplens.checkpoint._ranges import Fetch, extent, fetches, grouped
from steplens.checkpoint._source import Part, Source
from steplens.checkpoint._streams import Decoder
from steplens.checkpoint._sweep import Scratch, share_out
from steplens.core.notes import listed
from steplens.core.units import format_bytes

FETCH_BYTES = 4 << 20
_MAX_PADDING = 0.04
_BYTES_WORTH_THREADS = 8 << 20
# Below this, the calls around each range outweigh the copy, and threads only fight over the GIL.
_RANGE_WORTH_THREADS = 64 << 10


class Request(NamedTuple):
    tensor: Tensor
    box: Box
    out: Array
    """Of the box's shape and the tensor's item size. Any strides will do."""


def plan(
    source: Source,
    wanted: Sequence[tuple[Tensor, Box]],
    most: int,
    parts: Sequence[list[Part]] | None = None,
) -> list[list[Fetch]]:
    """`parts` overrules the choice among copies."""
    gap = source.folder.gap
    every = (
        fetch
        for index, own in enumerate(source.parts(wanted) if parts is None else parts)
        for box, piece in own
        for fetch in fetches(index, piece, box, wanted[index][0].itemsize, gap, most)
    )
    return grouped(every, gap, most)


def cost(groups: Iterable[list[Fetch]], decoded: set[Span]) -> tuple[int, int]:
    """Bytes and reads. A span that must be decoded counts once, and is added to `decoded`."""
    nbytes = reads = 0
    for group in groups:
        first, span = group[0], group[0].piece.span
        if span.is_plain:
            nbytes += first.nbytes if len(group) == 1 else len(extent(group))
            reads += len(first.starts)
        elif span.inline is None and span not in decoded:
            decoded.add(span)
            nbytes, reads = nbytes + span.length, reads + 1
    return nbytes, reads


class Reader:
    """One thread's reads. It keeps its place in the spans that it is decoding."""

    def __init__(self, source: Source, most: int = FETCH_BYTES, checksums: bool = True) -> None:
        self.source, self._most, self._is_checked = source, most, checksums and source.checksums
        self._scratch, self._results = Scratch(), Scratch()
        self._known_crcs: dict[tuple[int, int], int] = {}
        self._decoders: dict[Span, Decoder] = {}

    def arrays(
        self, wanted: Sequence[tuple[Tensor, Box]], parts: Sequence[list[Part]] | None = None
    ) -> tuple[list[Array], Evidence]:
        """The arrays last until the next call. The CRCs of what was read are for an `Audit`."""
        self._known_crcs.clear()
        arrays = self._results.arrays([(box.shape, tensor.dtype) for tensor, box in wanted])
        requests = [Request(*each, out) for each, out in zip(wanted, arrays, strict=True)]
        groups, is_checked = plan(self.source, wanted, self._most, parts), self._is_checked
        return arrays, [seen for group in groups for seen in self.run(group, requests, is_checked)]

    def run(self, group: list[Fetch], requests: Sequence[Request], is_checked: bool) -> Evidence:
        span, shared, base = group[0].piece.span, None, 0
        if span.is_plain and len(group) > 1:
            whole = extent(group)
            shared, base = self._scratch.take(len(whole)), whole.start
            self.source.folder.read_into(span.file, [base], shared.data)
        evidence = []
        for fetch in group:
            request = requests[fetch.target]
            out = request.out[fetch.box.within(request.box)]
            if shared is None:
                is_direct = out.flags.c_contiguous and _is_laid_out_as(fetch, out)
                data = raw_bytes(out) if is_direct else self._scratch.take(fetch.nbytes)
                self._fetch(fetch, data.data)
            else:
                is_direct, data = False, shared[fetch.starts[0] - base :][: fetch.length]
            if is_checked and (checksum := fetch.piece.checksum) and len(fetch.starts) == 1:
                found = crc(checksum.kind, data)
                evidence.append((checksum, Stretch(fetch.starts[0], fetch.length, found)))
                if is_direct and checksum.kind == "crc32" and not fetch.piece.is_big_endian:
                    self._known_crcs[data.ctypes.data, len(data)] = found
            if not is_direct:
                target = bits(out)
                target[...] = np.ndarray(out.shape, target.dtype, data, strides=fetch.strides)
            if fetch.piece.is_big_endian:
                (out if out.dtype.kind == "c" else bits(out)).byteswap(inplace=True)
        return evidence

    def crc32(self, data: Array) -> int:
        """Of any bytes. It is known already for those that `arrays` has just read in one go."""
        known = self._known_crcs.get((data.ctypes.data, len(data)))
        return crc("crc32", data) if known is None else known

    def forget(self) -> None:
        """Frees the decoders that stopped before the end of their span."""
        self._decoders.clear()

    def _fetch(self, fetch: Fetch, into: memoryview) -> None:
        span = fetch.piece.span
        if span.is_plain:
            self.source.folder.read_into(span.file, fetch.starts, into)
            return
        decoder = self._decoders.pop(span, None) or Decoder(self.source.folder, span)
        for index, start in enumerate(fetch.starts):
            decoder.read_into(start, into[index * fetch.length :][: fetch.length])
        if fetch.box.stop != fetch.piece.box.stop:
            self._decoders[span] = decoder


def _is_laid_out_as(fetch: Fetch, out: Array) -> bool:
    axes = zip(out.shape, out.strides, fetch.strides, strict=True)
    return fetch.nbytes == out.nbytes and all(size == 1 or a == b for size, a, b in axes)


def read_into(source: Source, requests: Sequence[Request]) -> None:
    """Nothing is touched unless all is there. Checks each stored checksum that is read whole."""
    folder, wanted = source.folder, [request[:2] for request in requests]
    groups = plan(source, wanted, FETCH_BYTES)
    whole = _read_whole(groups) if source.checksums else set()
    nbytes, reads = cost(groups, set())
    is_large = nbytes >= max(_BYTES_WORTH_THREADS, reads * _RANGE_WORTH_THREADS)
    threads = folder.threads if is_large else folder.threads_for_small_reads
    audit = Audit(folder)

    def work(reader: Reader, group: list[Fetch]) -> None:
        is_checked = any(fetch.piece.checksum in whole for fetch in group)
        audit.add(reader.run(group, requests, is_checked))
        reader.forget()

    share_out(groups, threads, lambda: Reader(source), work)
    audit.finish(whole)
    require_sound(source, audit, (tensor for tensor, _ in wanted))


def _read_whole(groups: Iterable[list[Fetch]]) -> set[Checksum]:
    """The checksums worth computing: all of their bytes are read, but for padding."""
    covered: Counter[Checksum] = Counter()
    for group in groups:
        for fetch in group:
            if fetch.piece.checksum:
                covered[fetch.piece.checksum] += fetch.nbytes
    return {
        checksum
        for checksum, nbytes in covered.items()
        if checksum.span.length - nbytes <= min(SMALL_HOLES, _MAX_PADDING * nbytes)
    }


def require_sound(source: Source, audit: Audit, tensors: Iterable[Tensor]) -> None:
    if audit.wrong:
        raise ChecksumError(
            f"{source.folder.where(audit.wrong[0].span.file)} fails its checksum in "
            f"{listed(owners(source, audit.wrong[0], tensors).values())}; copy it again, or pass "
            "--no-checksums to take the bytes as they are"
        )


def owners(source: Source, checksum: Checksum, tensors: Iterable[Tensor]) -> dict[str, str]:
    """The tensors that a checksum covers, each with the part's range if it has several."""
    return {
        tensor.name: f"{tensor.name}{piece.box if len(tensor.pieces) > 1 else ''}"
        for tensor in tensors
        for piece in source.sound_pieces(tensor)
        if piece.checksum == checksum
    }


def read_boxes(source: Source, wanted: Sequence[tuple[Tensor, Box]]) -> list[Array]:
    # An index may promise far more than its files hold, so that is found out first.
    source.require_boxes(wanted)
    try:
        arrays = [np.empty(box.shape, numpy_dtype(tensor.dtype)) for tensor, box in wanted]
    except MemoryError:
        size = format_bytes(sum(box.size * tensor.itemsize for tensor, box in wanted))
        raise CheckpointError(f"{size} of {source.label} do not fit in memory; read less") from None
    read_into(source, [Request(*each, out) for each, out in zip(wanted, arrays, strict=True)])
    return arrays
