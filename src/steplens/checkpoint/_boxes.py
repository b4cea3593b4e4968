"""Rectangular parts of a tensor."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import add, le, lt, sub
from typing import NamedTuple

Shape = tuple[int, ...]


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

    @property
    def shape(self) -> Shape:
        return tuple(map(sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(lt, start, stop)) else None

    def contains(self, other: "Box") -> bool:
        lower = (*self.start, *other.start, *other.stop)
        upper = (*other.start, *other.stop, *self.stop)
        return len(self.start) == len(other.start) and all(map(le, lower, upper))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The slices that pick this box from an array of `outer`. They always give a view."""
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
        return sum((a - b) * s for a, b, s in zip(self.start, outer.start, strides, strict=True))

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(*self, strict=True))}]"


def row_major_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    """The strides of a contiguous array of this shape."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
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
    boxes = list(boxes)
    counts = []
    for axis, size in enumerate(shape):
        ranges = sorted({(box.start[axis], box.stop[axis]) for box in boxes})
        if [start for start, _ in ranges] + [size] != [0] + [stop for _, stop in ranges]:
            return None
        counts.append(len(ranges))
    return tuple(counts) if math.prod(counts) == len(boxes) == len(set(boxes)) else None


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
