"""Turns boxes of pieces into few reads. Pure geometry: nothing here touches a file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Box, Shape
from steplens.checkpoint._model import Piece

# Reads of different pieces are joined across an archive's framing, but not across another tensor.
_FRAMING_BYTES = 2048
# Joining costs a copy, which pays for reads up to this many times the storage's `gap`.
_MAX_JOINED_GAPS = 16


class Fetch(NamedTuple):
    """Ranges of one length which, laid end to end, hold a box of a piece."""

    target: int
    """The index of the request that it serves."""
    piece: Piece
    box: Box
    starts: Sequence[int]
    """Where each range starts, in the file or in the decoded span."""
    length: int
    strides: Shape
    """The byte strides of the box within the fetched bytes."""

    @property
    def nbytes(self) -> int:
        return len(self.starts) * self.length


def plan_fetches(
    target: int, piece: Piece, box: Box, itemsize: int, gap: int, max_bytes: int
) -> Iterator[Fetch]:
    """A box's reads, of `max_bytes` at most. Rows up to `gap` bytes apart share a range."""
    shape = box.shape
    strides = piece.byte_strides(itemsize)
    axes = sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: -strides[a])
    outer = list(axes)
    length = itemsize
    while outer and strides[outer[-1]] - length <= gap:
        axis = outer.pop()
        length += (shape[axis] - 1) * strides[axis]
    count = math.prod(shape[axis] for axis in outer)
    if count * length > max_bytes and axes:
        axis = axes[0]
        step = max(1, shape[axis] * max_bytes // (count * length))
        for start in range(box.start[axis], box.stop[axis], step):
            part = box.with_range(axis, start, min(start + step, box.stop[axis]))
            yield from plan_fetches(target, piece, part, itemsize, gap, max_bytes)
        return

    first = (piece.span.start if piece.span.is_plain else 0) + piece.offset
    first += box.offset_in(piece.box, strides)
    packed = list(strides)
    block = length
    for axis in reversed(outer):
        packed[axis] = block
        block *= shape[axis]
    starts: Sequence[int] = [first]
    if len(outer) == 1:
        starts = range(first, first + count * strides[outer[0]], strides[outer[0]])
    elif outer:
        steps = np.ix_(*(np.arange(shape[axis]) * strides[axis] for axis in outer))
        starts = sum(steps, np.array(first)).ravel().tolist()
    yield Fetch(target, piece, box, starts, length, tuple(packed))


def group_fetches(all_fetches: Iterable[Fetch], gap: int, max_bytes: int) -> list[list[Fetch]]:
    """Groups fetches in file order: one read of a plain file, or one pass over a decoded span."""
    groups: list[list[Fetch]] = []
    stop = 0

    def is_small(fetch: Fetch) -> bool:
        is_one_range = len(fetch.starts) == 1 and fetch.piece.span.is_plain
        return is_one_range and fetch.length <= _MAX_JOINED_GAPS * gap

    for fetch in sorted(all_fetches, key=_position):
        span = fetch.piece.span
        start = fetch.starts[0]
        head = groups[-1][0] if groups else None
        if head is None or head.piece.span.file != span.file:
            joins = False
        elif span.is_plain:
            is_near = start - stop <= _FRAMING_BYTES
            fits = start + fetch.length - head.starts[0] <= max_bytes
            joins = is_small(head) and is_small(fetch) and is_near and fits
        else:
            joins = head.piece.span == span
        if joins:
            groups[-1].append(fetch)
        else:
            groups.append([fetch])
        stop = max(stop if joins else 0, start + fetch.length)
    return groups


def _position(fetch: Fetch) -> tuple[str, int, int]:
    span = fetch.piece.span
    return span.file, -1 if span.is_plain else span.start, fetch.starts[0]


def group_extent(group: Sequence[Fetch]) -> range:
    """The one range that serves several fetches from a plain file."""
    return range(group[0].starts[0], max(fetch.starts[0] + fetch.length for fetch in group))


def merge_ranges(ranges: Iterable[range], max_bytes: int) -> list[range]:
    """Merges ranges that touch, up to `max_bytes` each."""
    result: list[range] = []
    for part in sorted(ranges, key=lambda part: part.start):
        if result and part.start <= result[-1].stop and part.stop - result[-1].start <= max_bytes:
            result[-1] = range(result[-1].start, max(result[-1].stop, part.stop))
        else:
            result.append(part)
    return result
