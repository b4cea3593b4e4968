"""Links, of which every tensor map is made: elements of one tensor, and their place in another.

This is pure geometry. A link walks a grid of indexes, and each index steps along one axis of the
source and one of the target. That covers slices, stacks, interleaves, transposes and reshapes, and
swapping the two sides inverts it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from steplens.checkpoint._dtypes import Array
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import KeyPath
from steplens.checkpoint._pieces import Box, Shape
from steplens.core.notes import Notes

Shapes = Mapping[str, Shape | None]
"""The entries of a checkpoint or state. A value that is no tensor has None."""
Arguments = Mapping[str, Any]
"""The trainer's arguments, where a checkpoint stores them."""

# Reading this many unwanted elements costs about as much as handling one more link.
_MAX_SKIPPED_ELEMENTS = 1 << 15


class View(NamedTuple):
    """Where the elements of a link lie in one tensor."""

    name: str
    start: Shape
    """The position of the first element."""
    axes: Shape
    """For each index of the link, the axis that it runs along."""
    steps: Shape
    """For each index, the distance between two of its elements on that axis."""

    def hull(self, extent: Shape) -> Box:
        """The smallest box that holds all the elements."""
        stop = [at + 1 for at in self.start]
        for size, axis, step in zip(extent, self.axes, self.steps, strict=True):
            stop[axis] += (size - 1) * step
        return Box(self.start, tuple(stop))

    def select(self, extent: Shape, array: Array, box: Box) -> Array:
        """The elements as a writable view of shape `extent`, in an array that holds `box`."""
        part = array[self.hull(extent).within(box)]
        pairs = zip(self.axes, self.steps, strict=True)
        return as_strided(part, extent, [part.strides[axis] * step for axis, step in pairs])

    def advanced(self, firsts: Sequence[int]) -> "View":
        start = list(self.start)
        for first, axis, step in zip(firsts, self.axes, self.steps, strict=True):
            start[axis] += first * step
        return View(self.name, tuple(start), self.axes, self.steps)


class Link(NamedTuple):
    """A grid of elements, as `target = source * scale + shift`."""

    extent: Shape
    source: View
    target: View
    scale: float = 1.0
    shift: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.extent)

    @property
    def source_box(self) -> Box:
        return self.source.hull(self.extent)

    @property
    def target_box(self) -> Box:
        return self.target.hull(self.extent)

    @property
    def changes_values(self) -> bool:
        return self.scale != 1 or self.shift != 0

    @property
    def is_transposed(self) -> bool:
        """Whether a row of the target takes its elements from many rows of the source."""
        pairs = sorted(zip(self.target.axes, self.source.axes, strict=True))
        return any(first[1] > second[1] for first, second in pairwise(pairs))

    @property
    def is_permuted(self) -> bool:
        """Whether elements along one axis of the source change their order."""
        indexes = zip(
            self.source.axes, self.target.axes, self.target.steps, self.source.steps, strict=True
        )
        return any(a[:2] == b[:2] and a[3] > b[3] for a, b in pairwise(sorted(indexes)))

    def scaled(self, values: Array) -> Array:
        """Values of the source as they are in the target, in float64."""
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            wide *= self.scale
            if self.shift:
                wide += self.shift
        return wide

    def within_target(self, box: Box) -> Iterator["Link"]:
        """Links that together are the part of this one that lands in a box of the target."""
        return self._within(self.target, box)

    def within_source(self, box: Box) -> Iterator["Link"]:
        """Links that together are the part of this one that comes from a box of the source."""
        return self._within(self.source, box)

    def dense_parts(self) -> Iterator["Link"]:
        """Links that together are this one, and whose source boxes have no wide gaps."""
        hull = self.source_box
        for index in sorted(range(len(self.extent)), key=lambda i: -self.source.steps[i]):
            if (count := self.extent[index]) == 1:
                continue
            ranges = [range(size) for size in self.extent]
            ranges[index] = range(1)
            skipped = hull.size - count * self._part(ranges).source_box.size
            if skipped >= (count - 1) * _MAX_SKIPPED_ELEMENTS:
                for at in range(count):
                    ranges[index] = range(at, at + 1)
                    yield from self._part(ranges).dense_parts()
                return
        yield self

    def _within(self, view: View, box: Box) -> Iterator["Link"]:
        if box.contains(view.hull(self.extent)):
            yield self
            return
        order = sorted(range(len(self.extent)), key=lambda i: (view.axes[i], -view.steps[i]))
        choices = []
        for axis, (low, high) in enumerate(zip(*box, strict=True)):
            indexes = [(self.extent[i], view.steps[i]) for i in order if view.axes[i] == axis]
            choices.append(list(_cut(indexes, low - view.start[axis], high - view.start[axis])))
        for choice in product(*choices):
            ranges = dict(zip(order, (each for axis in choice for each in axis), strict=True))
            yield self._part([ranges[index] for index in range(len(order))])

    def _part(self, ranges: Sequence[range]) -> "Link":
        firsts = [each.start for each in ranges]
        source = self.source.advanced(firsts)
        target = self.target.advanced(firsts)
        return Link(tuple(map(len, ranges)), source, target, self.scale, self.shift)


def _cut(indexes: Sequence[tuple[int, int]], low: int, high: int) -> Iterator[tuple[range, ...]]:
    """The ranges of one axis's indexes, given as size and step, that fall in `low:high`."""
    if not indexes:
        if low <= 0 < high:
            yield ()
        return
    (size, step), *inner = indexes
    reach = sum((count - 1) * stride for count, stride in inner)

    def first_from(position: int) -> int:
        return min(max(0, -(-position // step)), size)

    whole = range(first_from(low), first_from(high - reach))
    touched = range(first_from(low - reach), first_from(high))
    if whole:
        yield (whole, *(range(count) for count, _ in inner))
    edges = (*range(touched.start, whole.start), *range(whole.stop, touched.stop))
    for at in edges if whole else touched:
        for rest in _cut(inner, low - at * step, high - at * step):
            yield (range(at, at + 1), *rest)


@dataclass
class MapPlan:
    """A tensor map, applied to the names and shapes of one checkpoint or state."""

    shapes: dict[str, Shape | None] = field(default_factory=dict)
    """Every entry of the result, in order. A value that is no tensor has None."""
    copies: dict[str, str] = field(default_factory=dict)
    """The entries that are another unchanged, each with that one's name."""
    links: dict[str, list[Link]] = field(default_factory=dict)
    """What each of the other tensors is made of. Elements that no link reaches are zero."""
    values: dict[str, object] = field(default_factory=dict)
    """New values, which the target's framework expects beside the tensors."""
    zeros: list[str] = field(default_factory=list)
    """Tensors of the source that are left out, and so should be zero."""
    twins: list[tuple[str, str]] = field(default_factory=list)
    """Tied tensors of the source: one that is left out, and the one that it should equal."""
    parameters: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each parameter, as an optimizer's groups name it, those that it goes into."""
    dtypes_like: dict[str, str] = field(default_factory=dict)
    """Tensors that were widened to be scaled, each with a source's tensor whose dtype it takes."""
    notes: Notes = field(default_factory=Notes)
    paths: dict[str, KeyPath] = field(default_factory=dict)
    """Places in the nested state, for the entries that are not to be nested as their source is."""

    def copy(self, name: str, source: str, shape: Shape | None) -> None:
        self.shapes[name] = shape
        self.copies[name] = source

    def add_parameter(self, old: str, new: str) -> None:
        self.parameters.setdefault(old, {})[new] = None

    def link(self, link: Link, source_shape: Shape, shape: Shape) -> None:
        """Adds a link from a tensor of `source_shape` into one of `shape`."""
        name = link.target.name
        if self.shapes.get(name, shape) != shape:
            raise CheckpointError(
                f"the parts of {name!r} differ in their shapes, so none can be joined"
            )
        if name in self.copies:
            return  # The copy fills it, so this part is empty.
        is_whole = (
            source_shape == shape and link.size == math.prod(shape) and name not in self.links
        )
        if is_whole and link.source[1:] == link.target[1:] and not link.changes_values:
            self.copy(name, link.source.name, shape)
        else:
            self.shapes[name] = shape
            self.links.setdefault(name, []).append(link)

    def sources(self, name: str) -> list[str]:
        """The names that an entry of the result is made from."""
        if name in self.copies:
            return [self.copies[name]]
        return list(dict.fromkeys(link.source.name for link in self.links[name]))

    def describe(self, name: str) -> str:
        """What is done to make one of the linked tensors, in a few words."""
        links = self.links[name]
        sources = self.sources(name)
        is_stack = any(len(link.source.start) < len(link.target.start) for link in links)
        done = {
            "zeros": not links,
            "split": any(source in self._shared_sources for source in sources),
            "stack" if is_stack else "join": len(sources) > 1,
            "transpose": any(link.is_transposed for link in links),
            "permute": any(link.is_permuted for link in links),
            "pad": 0 < sum(link.size for link in links) < math.prod(self.shapes[name] or ()),
            "scale": any(link.scale != 1 for link in links),
            "shift": any(link.shift for link in links),
        }
        return ", ".join(word for word, is_done in done.items() if is_done) or "reshape or cut"

    @cached_property
    def _shared_sources(self) -> set[str]:
        uses = Counter(source for name in self.links for source in self.sources(name))
        return {source for source, count in uses.items() if count > 1}

    def links_into(self, name: str) -> list[Link]:
        """The links of any tensor of the result. A copy is one link."""
        if name in self.links:
            return [link for link in self.links[name] if link.size]
        shape = self.shapes[name] or ()
        whole = View(name, (0,) * len(shape), tuple(range(len(shape))), (1,) * len(shape))
        return [] if 0 in shape else [Link(shape, whole._replace(name=self.copies[name]), whole)]
