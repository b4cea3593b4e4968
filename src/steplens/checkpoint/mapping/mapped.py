"""A planned tensor map over stored entries: tensors that are put together as they are read."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from steplens.checkpoint._computed import ReadBox, Recipe, recipe_of
from steplens.checkpoint._dtypes import Array, as_bits, is_floating, itemsize_of, numpy_dtype
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import MAX_BOXES_TO_SCAN, Box, BoxIndex, Piece, Shape
from steplens.checkpoint.mapping.links import Link, MapPlan
from steplens.checkpoint.mapping.optimizer import PARAMETER_LIST
from steplens.checkpoint.selection import renamed_path

# The rows of the source that a transpose takes at once, so that they stay in the nearest cache.
_TILE_ROWS = 16
_MIN_TILED_ELEMENTS = 1 << 14
_MIN_REGION_BYTES = 256 << 10
_MAX_REGION_BYTES = 16 << 20
_MAX_READ_BYTES = 4 << 20
# A value that is scaled is held as it was read, as float64, and rounded.
_SCALED_BYTES_PER_ELEMENT = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Linked(Recipe):
    """A tensor whose elements come from those of its inputs. All others are zero."""

    links: tuple[Link, ...]

    def settings(self) -> object:
        return self.links

    @property
    def scales(self) -> tuple[Tensor, ...]:
        return ()

    @cached_property
    def is_strided(self) -> bool:
        return any(link.is_transposed for link in self.links)

    @cached_property
    def regions(self) -> list[Box]:
        """Boxes of one shape that tile a large transposed tensor, each from few rows of one input.

        A run of its own rows would take a few columns from every row of every layer in a stack.
        """
        first = self.links[0] if self.is_strided else None
        if first is None or first.size * itemsize_of(self.dtype) < _MIN_REGION_BYTES:
            return [Box.whole(self.shape)]
        hulls = {link.target_box.shape for link in self.links}
        tile = [1 if all(h[axis] == 1 for h in hulls) else n for axis, n in enumerate(self.shape)]
        source = first.source
        outermost = min(range(len(first.extent)), key=lambda i: (source.axes[i], -source.steps[i]))
        axis = first.target.axes[outermost]
        fewest = -(-math.prod(tile) * itemsize_of(self.dtype) // _MAX_REGION_BYTES)
        tile[axis] //= next((n for n in range(fewest, 8 * fewest) if tile[axis] % n == 0), 1)
        corners = product(*map(range, [0] * len(tile), self.shape, tile))
        return [Box.at(corner, tile) for corner in corners]

    def reads(self, box: Box, max_bytes: int) -> Iterator[tuple[Tensor, Box]]:
        return ((tensor, link.source_box) for tensor, link in self._parts(box, max_bytes))

    def compute(self, box: Box, read: ReadBox) -> Array:
        out = np.empty(box.shape, numpy_dtype(self.dtype))
        self._fill(out, box, _MAX_READ_BYTES, read)
        return out

    def fill(self, out: Array, piece: Piece, box: Box, max_bytes: int, read: ReadBox) -> None:
        self._fill(out, box, max_bytes, read)

    def _fill(self, out: Array, box: Box, max_bytes: int, read: ReadBox) -> None:
        parts = list(self._parts(box, max_bytes))
        bits = as_bits(out)
        if sum(link.size for _, link in parts) < box.size:
            bits[...] = np.zeros((), bits.dtype)
        for tensor, link in parts:
            values = read(tensor, link.source_box)
            if link.changes_values or tensor.dtype != self.dtype:
                values = self.rounded(link.scaled(values))
            old = link.source.select(link.extent, as_bits(values), link.source_box)
            copy_elements(link.target.select(link.extent, bits, box), old)

    def links_near(self, box: Box) -> Sequence[Link]:
        """The links that reach a box, and perhaps a few that do not."""
        if len(self.links) <= MAX_BOXES_TO_SCAN:
            return self.links
        return [self.links[position] for position in self._link_index.near(box)]

    def _parts(self, box: Box, max_bytes: int) -> Iterator[tuple[Tensor, Link]]:
        """Links that make up the box, each with an input of which it needs `max_bytes` at most."""
        for link in self.links_near(box):
            tensor = self._by_name[link.source.name]
            is_plain = tensor.dtype == self.dtype and not link.changes_values
            element_bytes = tensor.itemsize if is_plain else _SCALED_BYTES_PER_ELEMENT
            for inside in link.within_target(box):
                for dense in inside.dense_parts():
                    for slab in dense.source_box.slabs(max(1, max_bytes // element_bytes)):
                        yield from ((tensor, part) for part in dense.within_source(slab))

    @cached_property
    def _by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.inputs}

    @cached_property
    def _link_index(self) -> BoxIndex:
        return BoxIndex([link.target_box for link in self.links])


def copy_elements(target: Array, source: Array) -> None:
    """`target[...] = source`, which NumPy alone does slowly for a large transpose."""
    if target.size >= _MIN_TILED_ELEMENTS:
        axes = [axis for axis, size in enumerate(target.shape) if size > 2]
        across = min(axes, key=lambda axis: target.strides[axis], default=0)
        if axes and across != min(axes, key=lambda axis: source.strides[axis]):
            for start in range(0, target.shape[across], _TILE_ROWS):
                tile = (*[slice(None)] * across, slice(start, start + _TILE_ROWS))
                target[tile] = source[tile]
            return
    target[...] = source


def regions_of(tensor: Tensor) -> list[Box]:
    """A tensor's box, in parts that are best read one after the other."""
    recipe = recipe_of(tensor)
    return recipe.regions if isinstance(recipe, Linked) else [tensor.box]


def unmapped_boxes(
    wanted: Iterable[tuple[Tensor, Box]], max_bytes: int
) -> Iterator[tuple[Tensor, Box]]:
    """The wanted boxes, with those of mapped tensors replaced by what is read for them."""
    for tensor, box in wanted:
        recipe = recipe_of(tensor)
        yield from recipe.reads(box, max_bytes) if isinstance(recipe, Linked) else [(tensor, box)]


def shapes_of(entries: Mapping[str, StoredEntry]) -> dict[str, Shape | None]:
    return {
        name: each.shape if isinstance(each, Tensor) else None for name, each in entries.items()
    }


def apply_plan(plan: MapPlan, entries: Mapping[str, StoredEntry]) -> dict[str, StoredEntry]:
    """The entries of the result, by their names. Nothing is read yet."""
    result: dict[str, StoredEntry] = {}
    for name, shape in plan.shapes.items():
        inputs = [entries[source] for source in plan.sources(name)]
        path = plan.paths.get(name) or (renamed_path(inputs[0].path, name) if inputs else (name,))
        if name in plan.copies:
            entry = inputs[0]
            if isinstance(entry, NonTensor) and PARAMETER_LIST.search(name):
                entry = _renamed_parameters(entry, plan.parameters)
            result[name] = replace(entry, name=name, path=path)
            continue
        tensors = tuple(each for each in inputs if isinstance(each, Tensor))
        links = tuple(link for link in plan.links[name] if link.size)
        dtype = _common_dtype(name, tensors, links)
        if isinstance(like := entries.get(plan.dtypes_like.get(name, "")), Tensor):
            dtype = like.dtype
        recipe = Linked(name=name, shape=shape or (), dtype=dtype, inputs=tensors, links=links)
        result[name] = recipe.tensor(path)
    for name, value in plan.values.items():
        result[name] = NonTensor.constant((name,), value)
    return result


def _common_dtype(name: str, tensors: Sequence[Tensor], links: Sequence[Link]) -> str:
    """The inputs' dtype, or a wider one if that would round their values."""
    dtypes = {tensor.dtype for tensor in tensors} or {"float32"}
    scales = {link.scale for link in links}
    # With the range of float32, a power of two changes only the exponent.
    is_exact = dtypes == {"bfloat16"} and all(math.frexp(scale)[0] == 0.5 for scale in scales)
    if len(dtypes) == 1 and (is_exact or scales <= {1}) and not any(link.shift for link in links):
        return dtypes.pop()
    for tensor in tensors:
        if not is_floating(tensor.dtype) or tensor.itemsize == 1:
            raise CheckpointError(
                f"{name!r} would mix or scale {tensor.name!r}, which is {tensor.dtype}; cast that "
                "to a wider float"
            )
    return "float64" if "float64" in dtypes else "float32"


def _renamed_parameters(value: NonTensor, new_names: Mapping[str, Iterable[str]]) -> NonTensor:
    """An optimizer group's list of parameters, with the names that they now have."""
    names = value.load()
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return value
    renamed = dict.fromkeys(new for old in names for new in new_names.get(old, [old]))
    return NonTensor.constant(value.path, list(renamed))
