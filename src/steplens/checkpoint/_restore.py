"""`restore`: TensorFlow DTensor's restore operation, for PyTorch, JAX and NumPy."""

import re
import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from steplens.checkpoint._checkpoint import Checkpoint, as_source
from steplens.checkpoint._dtypes import Array, dtype_name, numpy_dtype
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._leaves import Leaf
from steplens.checkpoint._load import LoadItem, load_items
from steplens.checkpoint._model import NonTensor, Tensor
from steplens.checkpoint._pieces import Box, Shape
from steplens.checkpoint._storage import PathOrUrl
from steplens.checkpoint.source import CheckpointSource
from steplens.core.errors import SteplensError, require_choice
from steplens.sharding import Layout
from steplens.sharding.frameworks import has_torch_group

Framework = Literal["numpy", "torch", "jax"]

_SLICE = re.compile(r"((?:\d{1,18} )+)((?:-|\d{1,18},\d{1,18})(?::(?:-|\d{1,18},\d{1,18}))*)")


def restore(
    prefix: PathOrUrl | Checkpoint,
    tensor_names: Sequence[str],
    shape_and_slices: Sequence[str] | None = None,
    input_shapes: Sequence[Sequence[int] | None] | None = None,
    input_layouts: Sequence[Any] | None = None,
    dtypes: Sequence[Any] | None = None,
    *,
    framework: Framework | None = None,
    rank: int | None = None,
) -> list[Any]:
    """One result for each name, of which this process reads only its own part.

    A slice is TensorFlow's text, as in `4 6 2,2:-`, and empty for all. Shapes and dtypes are
    checked. A layout is a `Layout`, TensorFlow's text, a `NamedSharding`, or a `DeviceMesh` with
    its placements. With NumPy, a layout gives the part of device `rank`, or a list of every part.
    """
    if isinstance(tensor_names, str):
        raise CheckpointError(f"tensor_names is a list; pass [{tensor_names!r}]")
    require_choice(framework or "numpy", ("numpy", "torch", "jax"))
    names = list(tensor_names)
    lists = {"shape_and_slices": shape_and_slices, "input_shapes": input_shapes}
    lists |= {"input_layouts": input_layouts, "dtypes": dtypes}
    for what, given in lists.items():
        if given is not None and (isinstance(given, str) or len(given) != len(names)):
            raise CheckpointError(f"{what} needs one item for each of the {len(names)} names")
    columns = ([None] * len(names) if given is None else given for given in lists.values())

    source = as_source(prefix)
    results: list[Any] = []
    items: dict[int, LoadItem] = {}
    for name, text, shape, layout, dtype in zip(names, *columns, strict=True):
        entry = source.entry(name)
        region = _checked_region(source, entry, text, shape, dtype)
        if isinstance(entry, NonTensor):
            data = source.value(entry)
            results.append(data[region.within(Box.whole(entry.shape))] if entry.shape else data)
            continue
        if layout is None:
            source.require_boxes([(entry, region)])
        try:
            leaf = _allocate_leaf(region.shape, entry.dtype, layout, framework, rank)
        except SteplensError as error:
            raise CheckpointError(f"cannot restore {name!r}: {error}") from None
        items[len(results)] = LoadItem(entry, region, leaf)
        results.append(None)
    for position, result in zip(items, load_items(source, [*items.values()]), strict=True):
        results[position] = result
    return results


def _checked_region(
    source: CheckpointSource, entry: Tensor | NonTensor, text: str | None, shape: Any, dtype: Any
) -> Box:
    stored = entry.shape or ()
    region = _parse_slice(text, stored, entry.name) if text else Box.whole(stored)
    if shape is not None and tuple(shape) not in (stored, region.shape):
        raise CheckpointError(
            f"{entry.name!r} has the shape {list(stored)} in {source.label}, not {list(shape)}"
        )
    stored_dtype = entry.dtype if isinstance(entry, Tensor) else "string"
    if dtype is not None and (wanted := dtype_name(dtype)) != stored_dtype:
        actual = "no tensor" if entry.shape is None else stored_dtype
        raise CheckpointError(
            f"{entry.name!r} is {actual} in {source.label}, not {wanted}; "
            "restore it as it is, and cast the result"
        )
    return region


def _parse_slice(text: str, shape: Shape, name: str) -> Box:
    if not (found := _SLICE.fullmatch(text)):
        raise CheckpointError(
            f"{text!r} is no slice; write the sizes, then start,length or - for each axis, "
            "as in '4 6 2,2:-'"
        )
    if tuple(map(int, found[1].split())) != shape:
        raise CheckpointError(
            f"the slice {text!r} is not of {name!r}, whose shape is {list(shape)}"
        )
    if len(extents := found[2].split(":")) != len(shape):
        raise CheckpointError(f"the slice {text!r} needs an extent for each of {len(shape)} axes")
    pairs = [
        (0, size) if extent == "-" else tuple(map(int, extent.split(",")))
        for extent, size in zip(extents, shape, strict=True)
    ]
    region = Box.at(*zip(*pairs, strict=True))
    if not Box.whole(shape).contains(region) or re.search(r",0+(:|$)", found[2]):
        raise CheckpointError(f"the slice {text!r} is empty or reaches outside {list(shape)}")
    return region


def _allocate_leaf(
    shape: Shape, dtype: str, layout: Any, framework: str | None, rank: int | None
) -> Leaf:
    """Allocates the leaf that one result is read into."""
    jax = sys.modules.get("jax")
    sharding = None
    if jax and isinstance(layout, jax.sharding.Sharding):
        framework = framework or "jax"
        if framework == "jax":
            sharding = layout
            layout = None
        else:
            layout = Layout.from_named_sharding(layout, len(shape))
    elif isinstance(layout, tuple) and len(layout) == 2 and hasattr(layout[0], "mesh_dim_names"):
        layout = Layout.from_placements(layout[1], layout[0], len(shape))
        framework = framework or "torch"
    elif isinstance(layout, str):
        layout = Layout.from_string(layout) if layout else None
    elif not (layout is None or isinstance(layout, Layout)):
        raise CheckpointError(f"{layout!r} is no layout; pass Layout('dp,*', Mesh('dp=4'))")
    if layout is not None:
        layout.slices(shape)
        if layout.partial:
            raise CheckpointError("a checkpoint holds no partial sums; leave `partial` out")
        framework = framework or ("torch" if rank is None and has_torch_group() else "numpy")
    if rank is not None and framework not in (None, "numpy"):
        raise CheckpointError(f"{framework} knows its own rank; leave `rank` out")

    if framework == "torch":
        from steplens.checkpoint._pytorch.tensors import TorchLeaf, empty

        return TorchLeaf(empty(shape, dtype, layout))
    if framework == "jax":
        from steplens.checkpoint._xla.arrays import JaxLeaf, abstract

        return JaxLeaf(abstract(shape, dtype, layout.to_named_sharding() if layout else sharding))
    return _NumpyShards(shape, dtype, layout, rank)


class _NumpyShards(Leaf):
    """NumPy arrays for some devices of a layout. Devices with the same part share one array."""

    def __init__(self, shape: Shape, dtype: str, layout: Layout | None, rank: int | None) -> None:
        self.shape = shape
        self.dtype = dtype
        self._wanted = [Box.whole(shape)]
        self._is_list = layout is not None and rank is None
        if layout is not None:
            self._wanted = [Box.of(slices, shape) for slices in layout.slices(shape)]
            if rank is not None:
                layout.mesh.coordinates(rank)
                self._wanted = [self._wanted[layout.mesh.devices.index(rank)]]
        self._arrays = {box: np.empty(box.shape, numpy_dtype(dtype)) for box in self._wanted}
        self.boxes = list(self._arrays)

    def memory(self, position: int) -> Array:
        return self._arrays[self.boxes[position]]

    def assign(self, arrays: Sequence[Array | None]) -> Any:
        parts = [self._arrays[box] for box in self._wanted]
        return parts if self._is_list else parts[0]
