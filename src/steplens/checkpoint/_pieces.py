"""Boxes of a tensor, the pieces in which they are stored, and the few reads that fetch them.

This is pure geometry: nothing here touches a file.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import add, le, lt, mul, sub
from typing import Any, Literal, NamedTuple

import numpy as np

from steplens.core import limits

Shape = tuple[int, ...]

# Reads of different pieces are joined across an archive's framing, but not across another tensor.
_FRAMING_BYTES = 2048
# Joining costs a copy, which pays for reads up to this many times the storage's `gap`.
_MAX_JOINED_GAPS = 16
MAX_BOXES_TO_SCAN = 8
_MAX_CACHED_BOXES = 4096


class Box(NamedTuple):
    """A rectangular part of a tensor, from `start` up to but not including `stop` on each axis."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Box":
        if len(start) != len(shape):
            raise ValueError(f"the offsets {start} do not fit the shape {shape}")
        return cls(tuple(start), tuple(map(add, start, shape)))

    @classmethod
    def of(cls, slices: Sequence[slice], shape: Shape) -> "Box":
        ranges = [range(*s.indices(n)) for s, n in zip(slices, shape, strict=True)]
        return cls.at([r.start for r in ranges], [len(r) for r in ranges])

    # A checkpoint has many pieces, but few different boxes.
    @property
    @lru_cache(_MAX_CACHED_BOXES)  # noqa: B019 (a box holds nothing else alive)
    def shape(self) -> Shape:
        return tuple(map(int, map(sub, self.stop, self.start)))

    @property
    @lru_cache(_MAX_CACHED_BOXES)  # noqa: B019
    def size(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(lt, start, stop)) else None

    @lru_cache(_MAX_CACHED_BOXES)  # noqa: B019
    def contains(self, other: "Box") -> bool:
        lower = (*self.start, *other.start, *other.stop)
        upper = (*other.start, *other.stop, *self.stop)
        return len(self.start) == len(other.start) and all(map(le, lower, upper))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The slices that pick this box from an array of `outer`. They always give a view."""
        if self == outer:
            return (...,)  # type: ignore[return-value]
        bounds = zip(self.start, self.stop, outer.start, strict=True)
        return (*(slice(a - base, b - base) for a, b, base in bounds), ...)  # type: ignore[arg-type]

    def shifted(self, by: Shape) -> "Box":
        return Box.at(tuple(map(add, self.start, by)), self.shape)

    def with_range(self, axis: int, start: int, stop: int) -> "Box":
        return Box(
            (*self.start[:axis], start, *self.start[axis + 1 :]),
            (*self.stop[:axis], stop, *self.stop[axis + 1 :]),
        )

    def without(self, other: "Box") -> list["Box"]:
        """Boxes that together are the part of this one outside `other`."""
        common = self.intersect(other)
        if common is None:
            return [self]
        rest = self
        parts = []
        for axis, (start, stop) in enumerate(zip(*common, strict=True)):
            parts += [rest.with_range(axis, rest.start[axis], start)]
            parts += [rest.with_range(axis, stop, rest.stop[axis])]
            rest = rest.with_range(axis, start, stop)
        return [part for part in parts if part.size]

    def slabs(self, max_elements: int, axis: int = 0) -> Iterator["Box"]:
        """Parts of at most `max_elements` elements, each one stretch of the row-major order.

        A slab meets any other box in one stretch of that box's order too. So whatever the
        layouts, it takes one read from each source piece and one write to each target piece.
        """
        if self.size <= max_elements:
            yield from [self] if self.size else []
            return
        step = max(1, max_elements // (self.size // self.shape[axis]))
        for start in range(self.start[axis], self.stop[axis], step):
            part = self.with_range(axis, start, min(start + step, self.stop[axis]))
            yield from part.slabs(max_elements, axis + 1)

    def offset_in(self, outer: "Box", strides: Shape) -> int:
        """The offset of this box's first element in an array of `outer`, in the strides' unit."""
        return sum(map(mul, map(sub, self.start, outer.start), strides))

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(*self, strict=True))}]"


def check_sizes(values: Any) -> Shape:
    """Checks a shape, offsets or strides that were read from an index."""
    if len(checked := tuple(values)) > limits.MAX_AXES:
        raise ValueError(f"a shape has {len(checked):,} axes")
    for value in checked:
        if type(value) is not int or not 0 <= value < 1 << 62:
            raise ValueError("a size or offset is no count")
    return checked


@lru_cache(1024)
def row_major_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """The strides of a contiguous array of this shape."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= int(size)
    return tuple(reversed(strides))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """Elements `start:stop` of the flattened tensor as a few boxes, each with its flat index."""
    strides = row_major_strides(shape)
    while start < stop:
        corner = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        sizes = list(shape)
        for axis, stride in enumerate(strides):
            fits = start % stride == 0 and stop - start >= stride
            sizes[axis] = min((stop - start) // stride, shape[axis] - corner[axis]) if fits else 1
            if fits:
                break
        yield start, Box.at(corner, sizes)
        start += math.prod(sizes)


def grid_of(boxes: Iterable[Box], shape: Shape) -> Shape | None:
    """How many parts each axis has, if the boxes are exactly the cells of a grid."""
    return _grid_of(tuple(boxes), shape)


@lru_cache(64)
def _grid_of(boxes: tuple[Box, ...], shape: Shape) -> Shape | None:
    counts = []
    for axis, size in enumerate(shape):
        ranges = sorted({(box.start[axis], box.stop[axis]) for box in boxes})
        if [start for start, _ in ranges] + [size] != [0] + [stop for _, stop in ranges]:
            return None
        counts.append(len(ranges))
    return tuple(counts) if math.prod(counts) == len(boxes) == len(set(boxes)) else None


class BoxIndex:
    """Finds the boxes that may meet another, without looking at each of them."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        corners = np.array(boxes, np.int64)
        # The axis that is cut most often rules out the most.
        self._axis = int(np.argmax([len(set(starts)) for starts in corners[:, 0].T.tolist()]))
        self._order = np.argsort(corners[:, 0, self._axis], kind="stable")
        self._starts, self._stops = corners[self._order].swapaxes(0, 1)
        self._sorted_starts = self._starts[:, self._axis].tolist()
        self._reached = np.maximum.accumulate(self._stops[:, self._axis]).tolist()

    def near(self, box: Box) -> list[int]:
        """The positions, in order, of all that meet the box, and perhaps of a few that do not."""
        first = bisect_right(self._reached, box.start[self._axis])
        rows = slice(first, bisect_left(self._sorted_starts, box.stop[self._axis]))
        found = self._order[rows]
        if len(found) > MAX_BOXES_TO_SCAN:
            meets = (self._starts[rows] < box.stop) & (self._stops[rows] > box.start)
            found = found[meets.all(axis=1)]
        return sorted(found.tolist())


def merge_boxes(boxes: Iterable[Box]) -> list[Box]:
    """Merges neighbours that together make one box, to shorten a message."""
    result: list[Box] = []
    for box in sorted(boxes):
        if result:
            last = result[-1]
            hull = Box(tuple(map(min, last.start, box.start)), tuple(map(max, last.stop, box.stop)))
            if hull.size == last.size + box.size:
                result[-1] = hull
                continue
        result.append(box)
    return result


class Span(NamedTuple):
    """Bytes: a range of a file, bytes that the index itself holds, or a computed array."""

    file: str
    start: int
    stop: int
    codec: Literal["zstd", "gzip"] | None = None
    inline: bytes | None = None
    computed: Any = None
    """The `Recipe` that makes these bytes. `file` is then only its name."""

    def __repr__(self) -> str:
        """Without the recipe. Journals store a hash of this text."""
        fields = zip(self._fields[:-1], self, strict=False)
        return f"Span({', '.join(f'{name}={value!r}' for name, value in fields)})"

    @property
    def is_plain(self) -> bool:
        return self.codec is None and self.inline is None and self.computed is None

    @property
    def length(self) -> int:
        return self.stop - self.start


class Checksum(NamedTuple):
    """A CRC that the checkpoint stores for a span."""

    span: Span
    kind: Literal["crc32", "crc32c"]
    value: int


class Piece(NamedTuple):
    """One box of a tensor, and where its bytes lie."""

    box: Box
    span: Span
    offset: int = 0
    """The bytes before the first element, counted in the span once it is decoded."""
    strides: Shape | None = None
    """In elements, or None for row-major order."""
    checksum: Checksum | None = None
    """The stored checksum over the piece's bytes. It may cover other pieces too."""
    is_archive: bool = False
    """The span is a `torch.save` archive, in which the data has yet to be found."""
    is_big_endian: bool = False

    def byte_strides(self, itemsize: int) -> Shape:
        if self.strides is None:
            return row_major_strides(self.box.shape, itemsize)
        return tuple(stride * itemsize for stride in self.strides)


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
    if piece.span.computed:
        yield Fetch(target, piece, box, [0], box.size * itemsize, strides)
        return
    first = (piece.span.start if piece.span.is_plain else 0) + piece.offset
    if piece.strides is None and box == piece.box and (nbytes := box.size * itemsize) <= max_bytes:
        yield Fetch(target, piece, box, [first], nbytes, strides)
        return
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
        if head is None or head.piece.span.file != span.file or span.computed:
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
