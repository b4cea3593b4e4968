"""What the inert stand-ins of a PyTorch pickle mean: tensors, plain data, or neither."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Shape
from steplens.checkpoint._dtypes import TORCH_DTYPES, TORCH_STORAGES, parse_type_code
from steplens.checkpoint._errors import DamageError, UnreadableError
from steplens.checkpoint._model import KeyPath, check_sizes
from steplens.core import limits
from steplens.core.errors import SteplensError
from steplens.core.unpickling import Foreign, Reference, load_inert

_STORAGE_DTYPES = {f"torch.{storage}": dtype for dtype, storage in TORCH_STORAGES.items()}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_REBUILDERS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
# Python may refuse to write a number of more than 640 digits.
_MAX_INT_BITS = 2048
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)


class StorageView(NamedTuple):
    """A tensor, as elements of a storage."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def unpickle_inert(data: bytes, where: str) -> tuple[Any, int]:
    try:
        return load_inert(data)
    except SteplensError as error:
        raise DamageError(f"cannot read {where}: {error}") from None


def foreign_name(obj: object) -> str | None:
    """The class or function that a stand-in stands for, or None if the object is no stand-in."""
    kind = obj if isinstance(obj, type) else type(obj)
    if not issubclass(kind, Foreign):
        return None
    # The pickle chose it, and may even have assigned something else to it.
    return str(kind.name).encode(errors="replace").decode()


def shape_of(obj: Any) -> Shape:
    return check_sizes(obj.args[0] if getattr(obj, "name", None) == "torch.Size" else obj)


def dtype_of(obj: object) -> str | None:
    name = (foreign_name(obj) or "").removeprefix("torch.")
    return name if name in TORCH_DTYPES else None


def storage_dtype(reference: Reference) -> str:
    """The dtype of a storage. An untyped storage counts bytes."""
    return _STORAGE_DTYPES.get(foreign_name(reference.args[0][1]) or "", "uint8")


def view_of(obj: Any) -> StorageView | None:
    """The tensor that a stand-in would rebuild, or None if it is none that can be read."""
    name = foreign_name(obj) if isinstance(obj, Foreign) else None
    if name in _PARAMETERS:
        return view_of(obj.args[0])
    if name == "torch._tensor._rebuild_from_type_v2":
        return view_of(obj.args[0](*obj.args[2]))
    if name not in _REBUILDERS:
        return None
    storage, offset, shape, strides, *rest = obj.args
    is_typed = name != _REBUILDERS[2]
    dtype = storage_dtype(storage) if is_typed else dtype_of(rest[2])
    # These flags mean that the stored values are yet to be conjugated or negated.
    if dtype is None or any(rest[2 if is_typed else 3 :]):
        return None
    (offset,) = check_sizes([offset])
    shape = shape_of(shape)
    strides = shape_of(strides)
    if len(shape) != len(strides):
        raise ValueError("a tensor's strides do not fit its shape")
    return StorageView(str(storage.args[0][2]), dtype, offset, shape, strides)


def pickle_leaves(root: Any, pickle_bytes: int) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves by DCP's paths: mappings are always entered, and sequences if they hold more."""
    budget = iter(range(limits.OBJECTS_PER_PICKLE_BYTE * pickle_bytes))

    def is_nested(obj: Any) -> bool:
        _spend(budget)
        if isinstance(obj, list | tuple):
            return any(map(is_nested, obj))
        return _as_mapping(obj) is not None or view_of(obj) is not None

    def walk(path: KeyPath, obj: Any) -> Iterator[tuple[KeyPath, Any]]:
        _spend(budget)
        if (mapping := _as_mapping(obj)) is not None:
            for key, member in mapping.items():
                yield from walk((*path, foreign_name(key) or str(key)), member)
        elif isinstance(obj, list | tuple) and is_nested(obj):
            for index, member in enumerate(obj):
                yield from walk((*path, index), member)
        else:
            yield path, obj

    return walk((), root)


def _as_mapping(obj: Any) -> dict[Any, Any] | None:
    if isinstance(obj, dict):
        return obj
    if not isinstance(obj, Foreign):
        return None
    if obj.name in ("collections.defaultdict", "collections.Counter"):
        return dict(obj.members) if obj.name.endswith("dict") else dict(*obj.args)
    state = obj.state
    if isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys():
        # A whole nn.Module: these make its state dict.
        members = {**state["_parameters"], **state["_buffers"], **state["_modules"]}
        unsaved = state.get("_non_persistent_buffers_set", ())
        return {key: m for key, m in members.items() if m is not None and key not in unsaved}
    return None


def to_plain_data(root: Any, pickle_bytes: int, tensor: Callable[[StorageView], Any]) -> Any:
    """Rebuilds plain data and a few harmless types. `tensor` makes each tensor that is found."""
    budget = iter(range(limits.OBJECTS_PER_PICKLE_BYTE * pickle_bytes))

    def rebuild(obj: Any) -> Any:
        _spend(budget)
        if isinstance(obj, int) and obj.bit_length() > _MAX_INT_BITS:
            raise UnreadableError(f"it holds a number of {obj.bit_length():,} bits")
        if isinstance(obj, _SCALARS):
            return obj
        if isinstance(obj, dict):
            kind = OrderedDict if isinstance(obj, OrderedDict) else dict
            return kind((rebuild(key), rebuild(member)) for key, member in obj.items())
        if isinstance(obj, list | tuple | set | frozenset):
            return type(obj)(map(rebuild, obj))
        if view := view_of(obj):
            return tensor(view)
        name = (foreign_name(obj) or type(obj).__name__).replace("numpy.core", "numpy._core")
        if isinstance(obj, Foreign) and name in _HARMLESS:
            return _HARMLESS[name](obj, rebuild)
        raise UnreadableError(f"only running {name} could rebuild it")

    return rebuild(root)


def _spend(budget: Iterator[int]) -> None:
    if next(budget, None) is None:
        raise ValueError("it unfolds into far more objects than it has bytes")


def _numpy_data(dtype: Foreign, data: object) -> Any:
    if dtype.args[0][0] not in "biufc" or not isinstance(data, bytes):
        raise UnreadableError("it is a NumPy array of something other than numbers")
    return np.frombuffer(data, parse_type_code(dtype.state[1] + dtype.args[0]))


def _numpy_array(obj: Foreign, rebuild: Callable[[Any], Any]) -> Any:
    _, shape, dtype, is_column_major, data = obj.state
    flat = _numpy_data(dtype, rebuild(data))
    return flat.reshape(check_sizes(shape), order="F" if is_column_major else "C").copy()


def _numpy_buffer(obj: Foreign, _: object) -> Any:
    """Rebuilds an array as pickle protocol 5 stores it."""
    data, dtype, shape, order = obj.args[:4]
    flat = _numpy_data(dtype, bytes(data) if isinstance(data, bytearray) else data)
    return flat.reshape(check_sizes(shape), order="F" if order == "F" else "C").copy()


def _numpy_scalar(obj: Foreign, rebuild: Callable[[Any], Any]) -> Any:
    return _numpy_data(obj.args[0], rebuild(obj.args[1]))[0]


_HARMLESS: dict[str, Callable[[Foreign, Callable[[Any], Any]], Any]] = {
    "torch.Size": lambda obj, _: shape_of(obj),
    # Protocol 2 has no opcode for bytes.
    "_codecs.encode": lambda obj, _: obj.args[0].encode("latin1"),
    "builtins.bytes": lambda *_: b"",
    "builtins.complex": lambda obj, rebuild: complex(*rebuild(obj.args)),
    "collections.Counter": lambda obj, rebuild: Counter(rebuild(dict(*obj.args))),
    "collections.defaultdict": lambda obj, rebuild: rebuild(dict(obj.members)),
    "collections.deque": lambda obj, rebuild: deque(rebuild(obj.members), *obj.args[1:]),
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.numeric._frombuffer": _numpy_buffer,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}
