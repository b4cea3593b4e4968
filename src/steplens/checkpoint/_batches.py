"""Passing over whole tensors in slabs, on several threads, in bounded memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint._dtypes import Array, carrier_dtype, itemsize_of
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._pieces import Box, Shape, Span
from steplens.checkpoint._storage import BaseFolder
from steplens.core.units import parse_bytes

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


def plan_lanes(tensors: Sequence[Tensor], elements: Iterable[int]) -> list[Lane]:
    """Cuts tensors into batches, and those into lanes. `elements` is each one's batch capacity."""
    result: list[Lane] = []
    numbers = itertools.count()
    filled = math.inf
    open_spans = set[Span]()
    for index, (tensor, max_elements) in enumerate(zip(tensors, elements, strict=True)):
        is_compressed = any(piece.span.codec for piece in tensor.pieces)
        for box in tensor.box.slabs(max_elements):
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
            offsets.append((shape, carrier_dtype(name), at))
            at += -(-math.prod(shape) * itemsize_of(name) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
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
