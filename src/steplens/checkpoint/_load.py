"""Reading into live arrays of PyTorch, JAX or NumPy.

`load` fills a whole state in place, each array in the layout that it already has. `restore` is
TensorFlow DTensor's restore operation, which makes new arrays in the layouts that it is given.
"""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from steplens.checkpoint import _model
from steplens.checkpoint._casting import Quantization, checked_cast, widened
from steplens.checkpoint._checkpoint import Checkpoint, as_source
from steplens.checkpoint._computed import stored_inputs
from steplens.checkpoint._dtypes import Array, dtype_name, is_floating, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, DamageError
from steplens.checkpoint._leaves import JobGroup, Leaf
from steplens.checkpoint._model import KeyPath, NonTensor, Tensor, dotted_name, rank_family
from steplens.checkpoint._pieces import Box, Shape
from steplens.checkpoint._readers.detect import STALE_INDEX
from steplens.checkpoint._reading import ReadRequest, read_boxes, read_into, require_equal_replicas
from steplens.checkpoint._state import (
    StateNode,
    current_group,
    flatten_state,
    leaf_of,
    node_of,
    require_state,
)
from steplens.checkpoint._storage import PathOrUrl
from steplens.checkpoint.selection import prefixes
from steplens.checkpoint.source import CheckpointSource
from steplens.checkpoint.tensor_map import MapOrPath, mapped_source
from steplens.core.errors import SteplensError, SteplensWarning, require_choice
from steplens.core.notes import format_list
from steplens.core.unpickling import gc_paused
from steplens.sharding import Layout
from steplens.sharding.frameworks import has_torch_group

_State = TypeVar("_State")
Framework = Literal["numpy", "torch", "jax"]
Rebuild = Callable[[], Any]
"""Returns the loaded form of one part of the state, once all tensors have been read."""

# For arrays that cannot be read into where they are, such as those on a GPU.
_MAX_STAGED_BYTES = 256 << 20
_SLICE = re.compile(r"((?:\d{1,18} )+)((?:-|\d{1,18},\d{1,18})(?::(?:-|\d{1,18},\d{1,18}))*)")


class _LoadItem(NamedTuple):
    """A stored tensor, and the live array that it is read into."""

    tensor: Tensor
    region: Box
    """The part of the tensor that the leaf, over all processes, stands for."""
    leaf: Leaf

    @property
    def boxes(self) -> list[Box]:
        """The leaf's boxes, in the stored tensor's coordinates."""
        return [box.shifted(self.region.start) for box in self.leaf.boxes]


def _apply_scales(
    source: CheckpointSource, items: Sequence[_LoadItem]
) -> tuple[list[_LoadItem], set[str]]:
    """Makes each cast of a quantized weight apply its scale, or refuses it.

    Also gives the names of the scales that the state then has no use for.
    """
    result = list(items)
    applied: set[str] = set()
    casts = [
        (position, tensor, leaf.dtype)
        for position, (tensor, _, leaf) in enumerate(items)
        if leaf.dtype != tensor.dtype and is_floating(leaf.dtype) and is_floating(tensor.dtype)
    ]
    if not casts:
        return result, applied
    quantization = Quantization(source)
    wanted = {item.tensor.name for item in items}
    for position, tensor, dtype in casts:
        try:
            is_exact = np.can_cast(numpy_dtype(tensor.dtype), numpy_dtype(dtype))
            if tensor.name in quantization.scales:
                if is_exact:
                    continue
                raise CheckpointError(f"{tensor.name!r} is a scale, which {dtype} would round")
            read = quantization.for_cast(tensor, dtype)
            if read is not tensor:
                if twice := wanted.intersection(quantization.weights[tensor.name]):
                    raise CheckpointError(
                        f"the state has {min(twice)!r} too, so it may be applied twice"
                    )
                applied.update(quantization.replaced_by(tensor.name))
        except DamageError:
            raise
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot load {source.label}: {error}; make {tensor.name!r} {tensor.dtype} in the "
                "state"
            ) from None
        result[position] = result[position]._replace(tensor=read)
    return result, applied


@gc_paused()
def _load_items(source: CheckpointSource, items: Sequence[_LoadItem]) -> list[Any]:
    """Reads each tensor into its leaf, and returns the arrays. If data is missing, none changes."""
    for tensor, region, leaf in items:
        is_cast = is_floating(leaf.dtype) and is_floating(tensor.dtype)
        if leaf.shape != region.shape or not (leaf.dtype == tensor.dtype or is_cast):
            raise CheckpointError(
                f"{tensor.name!r} is {tensor.dtype}{list(region.shape)} in {source.label}, but "
                f"{leaf.dtype}{list(leaf.shape)} here; make them agree"
            )
    source.require_boxes((item.tensor, box) for item in items for box in item.boxes)
    inputs = stored_inputs(item.tensor for item in items)
    source.require_boxes((tensor, tensor.box) for tensor in inputs)
    require_equal_replicas(source, [*(item.tensor for item in items), *inputs])
    results: list[Any] = []
    requests: list[ReadRequest] = []
    waiting: list[tuple[_LoadItem, list[Array | None]]] = []
    staged_bytes = 0
    addresses = set[int]()
    for item in items:
        tensor, _, leaf = item
        staged: list[Array | None] = []
        for position, box in enumerate(item.boxes):
            memory = leaf.memory(position) if leaf.dtype == tensor.dtype else None
            # Two threads must not read into the same memory, as with tied weights they would.
            if memory is None or memory.ctypes.data in addresses:
                memory = np.empty(box.shape, numpy_dtype(tensor.dtype))
                staged.append(memory)
                staged_bytes += memory.nbytes
            else:
                staged.append(None)
                addresses.add(memory.ctypes.data)
            requests.append(ReadRequest(tensor, box, memory))
        waiting.append((item, staged))
        if staged_bytes > _MAX_STAGED_BYTES or item is items[-1]:
            read_into(source, requests)
            for done, arrays in waiting:
                results.append(done.leaf.assign(_to_leaf_dtype(source, done, arrays)))
            requests = []
            waiting = []
            staged_bytes = 0
    return results


def _to_leaf_dtype(
    source: CheckpointSource, item: _LoadItem, staged: list[Array | None]
) -> list[Array | None]:
    """What was read for each of the leaf's boxes, in the leaf's dtype."""
    tensor, _, leaf = item
    return [
        None if array is None else checked_cast(array, leaf.dtype, tensor.name, source)
        for array in staged
    ]


def load(
    path: PathOrUrl | Checkpoint,
    state: _State,
    *,
    strict: bool = True,
    rank_state: Literal["keep", "drop"] | None = None,
    group: Any = None,
    tensor_map: MapOrPath | None = None,
) -> _State:
    """Fills `state` from the entries of the same names, and returns it. No rank waits for another.

    Tensors and NumPy arrays are written in place. JAX arrays and plain values are replaced in
    their containers. Without `strict`, what the checkpoint lacks stays as it is, with a warning.
    If each rank saved state of its own and their number has changed, `rank_state` must say
    whether the ranks that had some `keep` it, or all `drop` it. With `tensor_map`, the state
    is filled from what that makes of the checkpoint.
    """
    if rank_state is not None:
        require_choice(rank_state, ("keep", "drop"))
    require_state(state)
    source = as_source(path)
    if tensor_map is not None or Quantization(source).weights:
        source = source_for_state(source, tensor_map, state)
    loader = _Loader(source, current_group(group), rank_state)
    rebuild = loader.visit((), state)
    loader.require_choice()
    for note in loader.source.catalog.notes.formatted():
        if note.kind == STALE_INDEX:
            warnings.warn(note.message, SteplensWarning, stacklevel=2)
    if absent := loader.absent():
        message = f"{loader.source.label} has no {format_list(map(repr, absent))}"
        if strict:
            raise CheckpointError(
                f"{message}; see `steplens checkpoint list`, or pass strict=False"
            )
        warnings.warn(f"{message}, so that was left as it was", SteplensWarning, stacklevel=2)
    items, applied = _apply_scales(loader.source, loader.items)
    if unread := [name for name in loader.unread() if name not in applied]:
        advice = "add that to the state, or it is not loaded"
        if any(name.startswith(tuple(loader.unstepped)) for name in unread):
            advice = "an optimizer has none before its first step, "
            advice += "unless it comes from get_state_dict"
        message = (
            f"the state has no place for {format_list(unread)} of {loader.source.label}; {advice}"
        )
        warnings.warn(message, SteplensWarning, stacklevel=2)
    loader.loaded = _load_items(loader.source, items)
    loaded: _State = rebuild()
    return loaded


def source_for_state(
    source: CheckpointSource, tensor_map: MapOrPath | None, state: Any
) -> CheckpointSource:
    """The checkpoint under the state's names: with MXFP4 unpacked, and through the map."""
    leaves = {dotted_name(key): value for key, value in flatten_state(state)}
    if tensor_map is None:
        return widened(source, leaves)
    # A map would part a weight from its scale, so a state of plain weights gets them applied first.
    dtypes = {
        str(getattr(value, "dtype", ""))
        for value in leaves.values()
        if getattr(value, "ndim", 0) > 1
    }
    if not any(re.search(r"(?:int|float)[48]", dtype) for dtype in dtypes):
        source = widened(source)
    wanted = {name: getattr(value, "shape", None) for name, value in leaves.items()}
    return mapped_source(source, tensor_map, wanted)


class _Loader:
    """First finds and checks every entry, and only then changes anything."""

    def __init__(self, source: CheckpointSource, group: JobGroup, choice: str | None) -> None:
        self.source = source
        self._group = group
        self._choice = choice
        self._names = set(source.names)
        self._families: dict[str, set[int]] = defaultdict(set)
        for family, rank in filter(None, map(rank_family, source.names)):
            self._families[family].add(rank)
        self._stranded: dict[str, int] = {}
        self._visited: set[str] = set()
        self._wanted_whole: set[str | None] = set()
        """Names under which the state must have everything. None stands for the top."""
        self._unmatched: dict[str, Any] = {}
        self.unstepped: list[str] = []
        """Where the moments of optimizers that have none yet would be."""
        self.items: list[_LoadItem] = []
        self.loaded: list[Any] = []

    def visit(self, path: KeyPath, value: Any) -> Rebuild:
        """Matches one part of the state with the checkpoint, without changing it yet."""
        name = dotted_name(path)
        rank_name = dotted_name(_model.rank_path(path, self._group.rank))
        is_always_entered = isinstance(value, Mapping) or hasattr(value, "state_dict")
        if not (is_always_entered or name in self._names) and (family := rank_family(rank_name)):
            name = rank_name if family[0] in self._families else name
        self._visited.add(name)
        if self._is_skipped(name):
            return lambda: value
        if path and name in self._names:
            return self._entry(name, value)
        if (node := node_of(value)) is None and value is not None:
            self._unmatched[name] = value
            return lambda: value
        # Only the keys of an outermost, plain mapping choose among what was saved.
        if len(path) == 1:
            self._wanted_whole.add(name)
        elif not path and (not isinstance(value, Mapping) or _is_state_dict(value)):
            self._wanted_whole.add(None)
        if node is None:
            return lambda: value
        if _is_unstepped(node):
            self.unstepped.append(dotted_name((*path, "state", "")))
        members = [self.visit((*path, key), member) for key, member in node.members.items()]
        return lambda: node.update([rebuild() for rebuild in members])

    def absent(self) -> list[str]:
        """The names that the checkpoint lacks. Of tied weights, one saved name is enough."""
        if not self._unmatched:
            return []
        filled = {item.leaf.memory_key() for item in self.items} - {None}
        return [name for name, value in self._unmatched.items() if _memory_key(value) not in filled]

    def unread(self) -> list[str]:
        """Entries that the state has no place for, although it has what they lie under."""
        whole = self._wanted_whole
        names = (name for name in self.source.names if name not in self._visited)
        under = (name for name in names if None in whole or not whole.isdisjoint(prefixes(name)))
        return [name for name in under if not rank_family(name)]

    def _is_skipped(self, name: str) -> bool:
        """Whether `rank_state` says not to load this. Also records per-rank state that needs it."""
        family = rank_family(name)
        if family is None or family[0] not in self._families:
            return False
        count = len(self._families[family[0]])
        if self._choice is None and self._group.size not in (count, self.source.catalog.ranks):
            self._stranded[family[0]] = count
        return self._choice == "drop" or (self._choice == "keep" and name not in self._names)

    def require_choice(self) -> None:
        if self._stranded:
            raise CheckpointError(
                f"state for {max(self._stranded.values())} ranks cannot move to "
                f"{self._group.size}: {format_list(self._stranded, 16)}; pass rank_state='keep' "
                "for the ranks that had some, or 'drop'"
            )

    def _entry(self, name: str, value: Any) -> Rebuild:
        entry = self.source.entry(name)
        try:
            leaf = leaf_of(value)
        except SteplensError as error:
            raise CheckpointError(f"cannot load {name!r}: {error}") from None
        if leaf is not None and isinstance(entry, Tensor):
            position = len(self.items)
            self.items.append(_LoadItem(entry, entry.box, leaf))
            return lambda: self.loaded[position]
        wrap = _tensor_wrapper(self.source)
        if isinstance(entry, Tensor):
            require_equal_replicas(self.source, [entry])
            (array,) = read_boxes(self.source, [(entry, entry.box)])
            is_number = entry.is_number or isinstance(value, int | float)
            data = array.item() if is_number and not entry.shape else wrap(array, entry.dtype)
        else:
            self.source.require_entries([name])
            data = self.source.value(entry, wrap)
        if leaf is not None:
            # An optimizer's step is a number in one framework and a tensor in the next.
            array = np.asarray(data)
            if array.shape != leaf.shape or array.dtype.kind not in "biufc" or leaf.is_sharded:
                raise CheckpointError(f"{name!r} is no such tensor in {self.source.label}")
            ready = checked_cast(array, leaf.dtype, name, self.source)
            return lambda: leaf.assign([ready])
        if self._is_placeholder(data, value):
            return lambda: value
        if hasattr(value, "load_state_dict"):
            return partial(_load_stateful, value, data)
        return lambda: data

    def _is_placeholder(self, data: object, value: Any) -> bool:
        """Whether both are empty. Only the state knows the container's type, as for optax's."""
        if data is None:
            # Orbax stores None for containers. In other formats a None for a list was meant.
            if type(value) in (list, dict) and self.source.catalog.format != "orbax":
                return False
        elif not isinstance(data, dict | list | tuple) or data:
            return False
        return (node := node_of(value)) is not None and not node.members


def _is_state_dict(mapping: Mapping[Any, Any]) -> bool:
    """Whether it is the state dict of a PyTorch module or optimizer."""
    return hasattr(mapping, "_metadata") or {"state", "param_groups"} <= set(mapping)


def _is_unstepped(node: StateNode) -> bool:
    moments = node.members.get("state")
    return "param_groups" in node.members and isinstance(moments, Mapping) and not moments


def _memory_key(value: Any) -> Hashable | None:
    try:
        leaf = leaf_of(value)
    except SteplensError:
        return None
    return leaf.memory_key() if leaf else None


def _load_stateful(stateful: Any, data: object) -> Any:
    stateful.load_state_dict(data)
    return stateful


def _tensor_wrapper(source: CheckpointSource) -> _model.WrapTensor:
    """What PyTorch saved as a tensor comes back as one, if PyTorch is in use."""
    if "torch" in sys.modules and source.catalog.format in ("dcp", "torch", "deepspeed"):
        from steplens.checkpoint._pytorch.tensors import from_array

        return from_array
    return lambda array, _: array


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
    tensor_map: MapOrPath | None = None,
) -> list[Any]:
    """One result for each name, of which this process reads only its own part.

    A slice is TensorFlow's text, as in `4 6 2,2:-`, and empty for all. Shapes and dtypes are
    checked. A layout is a `Layout`, TensorFlow's text, a `NamedSharding`, or a `DeviceMesh` with
    its placements. With NumPy, a layout gives the part of device `rank`, or a list of every part.
    With `tensor_map`, the names and shapes are those of its result.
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

    source = mapped_source(as_source(prefix), tensor_map)
    results: list[Any] = []
    items: dict[int, _LoadItem] = {}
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
        items[len(results)] = _LoadItem(entry, region, leaf)
        results.append(None)
    for position, result in zip(items, _load_items(source, [*items.values()]), strict=True):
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
