"""Passing over whole tensors in slabs, on several threads, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._dtypes import Array, carrier, itemsize_of
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Span, Tensor
from steplens.checkpoint._storage.folder import Folder
from steplens.core.units import parse_bytes

_Item = TypeVar("_Item")
_State = TypeVar("_State")

DEFAULT_MEMORY = "1GB"
_MIN_MEMORY = 1 << 16
# Python, NumPy and the checkpoint's index.
_RESERVED_BYTES = 96_000_000
# A thread holds a slab as it was fetched, assembled, cast, and cut for one target.
_COPIES_OF_A_SLAB = 4
_SLAB_BYTES = 4 << 20
_REMOTE_SLAB_BYTES = 16 << 20
_MAX_SLABS_IN_A_BATCH = 256
_ALIGNMENT = 64


class Slab(NamedTuple):
    tensor: int
    box: Box


class Batch(NamedTuple):
    """What one thread has in memory at once: one large slab, or many small ones."""

    number: int
    slabs: list[Slab]


Lane = list[Batch]
"""Batches that one thread must take in order, as they continue the same compressed chunk."""


class Budget(NamedTuple):
    cap_bytes: int
    threads: int
    slab_bytes: int
    widest_bytes: int
    """The largest slab that the cap allows."""

    @classmethod
    def of(cls, max_memory: int | str, folder: Folder) -> "Budget":
        cap = _parse_memory(max_memory)
        share = max(cap - _RESERVED_BYTES, cap // 8) // _COPIES_OF_A_SLAB
        is_remote = folder.threads_for_small_reads > 1
        slab = min(share, _REMOTE_SLAB_BYTES if is_remote else _SLAB_BYTES)
        threads = min(folder.threads, share // slab)
        return cls(cap, threads, slab, share // threads)


def _parse_memory(size: int | str) -> int:
    if (cap := parse_bytes(size, CheckpointError)) < _MIN_MEMORY:
        raise CheckpointError(f"a memory cap of {cap:,} bytes is too small; write it as 256MB")
    return cap


def lanes(tensors: Sequence[Tensor], elements: Iterable[int]) -> list[Lane]:
    """`elements` has, for each tensor, how many fill a batch."""
    result: list[Lane] = []
    count, filled, open_spans = 0, math.inf, set[Span]()
    for index, (tensor, most) in enumerate(zip(tensors, elements, strict=True)):
        is_compressed = any(piece.span.codec for piece in tensor.pieces)
        for box in tensor.box.slabs(most):
            slab, share = Slab(index, box), share_of_batch(box, most)
            spans = {piece.span for _, piece in tensor.touching(box)} if is_compressed else set()
            if filled + share > 1:
                if not spans & open_spans:
                    result.append([])
                result[-1].append(Batch(count, []))
                count, filled = count + 1, 0
            result[-1][-1].slabs.append(slab)
            filled, open_spans = filled + share, spans
    return result


def share_of_batch(slab: Box, most: int) -> float:
    return max(slab.size / most, 1 / _MAX_SLABS_IN_A_BATCH)


def sweep(
    every: Sequence[Lane],
    threads: int,
    begin: Callable[[], _State],
    work: Callable[[_State, Batch], None],
) -> None:
    stop = Event()

    def follow(state: _State, lane: Lane) -> None:
        for batch in lane:
            if not stop.is_set():
                work(state, batch)

    share_out(every, threads, begin, follow, stop)


def share_out(
    items: Sequence[_Item],
    threads: int,
    begin: Callable[[], _State],
    work: Callable[[_State, _Item], None],
    stop: Event | None = None,
) -> None:
    """Each thread has its own state. After an error or Ctrl-C, none is left running."""
    pending, stopped = iter(items), stop or Event()

    def serve() -> None:
        try:
            state = begin()
            for item in pending:
                if stopped.is_set():
                    return
                work(state, item)
        except BaseException:
            stopped.set()
            raise

    others = min(threads, len(items)) - 1
    with ThreadPoolExecutor(max(1, others)) as pool:
        running = [pool.submit(serve) for _ in range(others)]
        serve()
        try:
            for thread in running:
                thread.result()
        except BaseException:
            stopped.set()
            raise


class Scratch:
    """Memory that is used again and again, as fresh pages cost more than filling them does."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > len(self._bytes):
            del self._bytes
            self._bytes = np.empty(size, np.uint8)
        return self._bytes[:size]

    def arrays(self, described: Iterable[tuple[Shape, str]]) -> list[Array]:
        """Of each dtype's `carrier`."""
        places, at = [], 0
        for shape, name in described:
            places.append((shape, carrier(name), at))
            at += -(-math.prod(shape) * itemsize_of(name) // _ALIGNMENT) * _ALIGNMENT
        memory = self.take(at)
        return [np.ndarray(shape, dtype, memory, start) for shape, dtype, start in places]
