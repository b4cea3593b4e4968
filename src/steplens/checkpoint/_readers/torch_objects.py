"""What the inert stand-ins of a PyTorch pickle mean: tensors, plain data, or neither."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Shape
from steplens.checkpoint._dtypes import TORCH_DTYPES, TORCH_STORAGES, coded_dtype
from steplens.checkpoint._errors import DamageError, UnreadableError
from steplens.checkpoint._model import KeyPath, sizes
from steplens.core import limits
from steplens.core.errors import SteplensError
from steplens.core.unpickling import Foreign, Reference, load_inert

_STORAGE_DTYPES = {f"torch.{storage}": dtype for dtype, storage in TORCH_STORAGES.items()}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_REBUILDERS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
# Python may refuse to write a number of more than 640 digits.
_MAX_BITS = 2048
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)


class View(NamedTuple):
    """A tensor, as elements of a storage."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def unpickled(data: bytes, where: str) -> tuple[Any, int]:
    try:
        return load_inert(data)
    except SteplensError as error:
        raise DamageError(f"cannot read {where}: {error}") from None


def foreign_name(thing: object) -> str | None:
    """Of a stand-in for a class, or for what calling it would have made."""
    kind = thing if isinstance(thing, type) else type(thing)
    if not issubclass(kind, Foreign):
        return None
    # The pickle chose it, and may even have assigned something else to it.
    return str(kind.name).encode(errors="replace").decode()


def shape_of(thing: Any) -> Shape:
    return sizes(thing.args[0] if getattr(thing, "name", None) == "torch.Size" else thing)


def dtype_of(thing: object) -> str | None:
    name = (foreign_name(thing) or "").removeprefix("torch.")
    return name if name in TORCH_DTYPES else None


def storage_dtype(reference: Reference) -> str:
    """An untyped storage counts bytes."""
    return _STORAGE_DTYPES.get(foreign_name(reference.args[0][1]) or "", "uint8")


def view_of(thing: Any) -> View | None:
    name = foreign_name(thing) if isinstance(thing, Foreign) else None
    if name in _PARAMETERS:
        return view_of(thing.args[0])
    if name == "torch._tensor._rebuild_from_type_v2":
        return view_of(thing.args[0](*thing.args[2]))
    if name not in _REBUILDERS:
        return None
    storage, offset, shape, strides, *rest = thing.args
    is_typed = name != _REBUILDERS[2]
    dtype = storage_dtype(storage) if is_typed else dtype_of(rest[2])
    # These flags mean that the stored values are yet to be conjugated or negated.
    if dtype is None or any(rest[2 if is_typed else 3 :]):
        return None
    (offset,), shape, strides = sizes([offset]), shape_of(shape), shape_of(strides)
    if len(shape) != len(strides):
        raise ValueError("a tensor's strides do not fit its shape")
    return View(str(storage.args[0][2]), dtype, offset, shape, strides)


def leaves(root: Any, pickle_bytes: int) -> Iterator[tuple[KeyPath, Any]]:
    """Named as DCP names them: mappings are always entered, sequences if they hold more."""
    budget = iter(range(limits.OBJECTS_PER_PICKLE_BYTE * pickle_bytes))

    def is_nested(thing: Any) -> bool:
        _spend(budget)
        if isinstance(thing, list | tuple):
            return any(map(is_nested, thing))
        return _mapping(thing) is not None or view_of(thing) is not None

    def walk(path: KeyPath, thing: Any) -> Iterator[tuple[KeyPath, Any]]:
        _spend(budget)
        if (mapping := _mapping(thing)) is not None:
            for key, member in mapping.items():
                yield from walk((*path, foreign_name(key) or str(key)), member)
        elif isinstance(thing, list | tuple) and is_nested(thing):
            for index, member in enumerate(thing):
                yield from walk((*path, index), member)
        else:
            yield path, thing

    return walk((), root)


def _mapping(thing: Any) -> dict[Any, Any] | None:
    if isinstance(thing, dict):
        return thing
    if not isinstance(thing, Foreign):
        return None
    if thing.name in ("collections.defaultdict", "collections.Counter"):
        return dict(thing.members) if thing.name.endswith("dict") else dict(*thing.args)
    state = thing.state
    if isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys():
        # A whole nn.Module: these make its state dict.
        members = {**state["_parameters"], **state["_buffers"], **state["_modules"]}
        unsaved = state.get("_non_persistent_buffers_set", ())
        return {key: m for key, m in members.items() if m is not None and key not in unsaved}
    return None


def plain(root: Any, pickle_bytes: int, tensor: Callable[[View], Any]) -> Any:
    """Real data in place of the stand-ins for a few harmless types."""
    budget = iter(range(limits.OBJECTS_PER_PICKLE_BYTE * pickle_bytes))

    def rebuilt(thing: Any) -> Any:
        _spend(budget)
        if isinstance(thing, int) and thing.bit_length() > _MAX_BITS:
            raise UnreadableError(f"it holds a number of {thing.bit_length():,} bits")
        if isinstance(thing, _SCALARS):
            return thing
        if isinstance(thing, dict):
            kind = OrderedDict if isinstance(thing, OrderedDict) else dict
            return kind((rebuilt(key), rebuilt(member)) for key, member in thing.items())
        if isinstance(thing, list | tuple | set | frozenset):
            return type(thing)(map(rebuilt, thing))
        if view := view_of(thing):
            return tensor(view)
        name = (foreign_name(thing) or type(thing).__name__).replace("numpy.core", "numpy._core")
        if isinstance(thing, Foreign) and name in _HARMLESS:
            return _HARMLESS[name](thing, rebuilt)
        raise UnreadableError(f"only running {name} could rebuild it")

    return rebuilt(root)


def _spend(budget: Iterator[int]) -> None:
    if next(budget, None) is None:
        raise ValueError("it unfolds into far more objects than it has bytes")


def _numpy_data(dtype: Foreign, data: object) -> Any:
    if dtype.args[0][0] not in "biufc" or not isinstance(data, bytes):
        raise UnreadableError("it is a NumPy array of something other than numbers")
    return np.frombuffer(data, coded_dtype(dtype.state[1] + dtype.args[0]))


def _numpy_array(thing: Foreign, rebuilt: Callable[[Any], Any]) -> Any:
    _, shape, dtype, is_column_major, data = thing.state
    flat = _numpy_data(dtype, rebuilt(data))
    return flat.reshape(sizes(shape), order="F" if is_column_major else "C").copy()


def _numpy_buffer(thing: Foreign, _: object) -> Any:
    """As protocol 5 has an array."""
    data, dtype, shape, order = thing.args[:4]
    flat = _numpy_data(dtype, bytes(data) if isinstance(data, bytearray) else data)
    return flat.reshape(sizes(shape), order="F" if order == "F" else "C").copy()


_HARMLESS: dict[str, Callable[[Foreign, Callable[[Any], Any]], Any]] = {
    "torch.Size": lambda thing, _: shape_of(thing),
    # Protocol 2 has no opcode for bytes.
    "_codecs.encode": lambda thing, _: thing.args[0].encode("latin1"),
    "builtins.bytes": lambda *_: b"",
    "builtins.complex": lambda thing, rebuilt: complex(*rebuilt(thing.args)),
    "collections.Counter": lambda thing, rebuilt: Counter(rebuilt(dict(*thing.args))),
    "collections.defaultdict": lambda thing, rebuilt: rebuilt(dict(thing.members)),
    "collections.deque": lambda thing, rebuilt: deque(rebuilt(thing.members), *thing.args[1:]),
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.numeric._frombuffer": _numpy_buffer,
    "numpy._core.multiarray.scalar": lambda t, rebuilt: _numpy_data(t.args[0], rebuilt(t.args[1]))[
        0
    ],
}
