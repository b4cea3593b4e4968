"""`ReplicatedVariable`: copies on several devices that act as one variable."""

import hashlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from typing import Any

import numpy as np

from steplens.core.versions import Self
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding.frameworks import backend

_WIDEST_TYPES: dict[str, Any] = {"b": bool, "i": np.int64, "u": np.int64, "c": complex}
_REPLICA: ContextVar[int | None] = ContextVar("replica", default=None)


class ReplicaOps:
    """Operations on the replicas of a variable, for NumPy arrays. Each backend has a subclass."""

    def is_trainable(self, copy: Any) -> bool:
        return bool(np.issubdtype(copy.dtype, np.inexact))

    def has_value(self, copy: Any) -> bool:
        return True

    def to_numpy(self, copy: Any) -> Any:
        return np.array(copy)

    def convert(self, value: Any, like: Any) -> Any:
        """A tensor of `value`. Python numbers take the dtype of `like`; tensors keep theirs."""
        if hasattr(value, "dtype"):
            return np.asarray(value)
        return cast_numbers(value, like.dtype)

    def place(self, value: Any, device: Any) -> Any:
        return value

    def snapshot(self, copy: Any) -> Any:
        return copy.copy()

    def write(self, copy: Any, value: Any) -> Any:
        """Writes in place if the framework can, and returns the replica that holds the value."""
        copy[...] = value
        return copy

    def handle(self, copies: list[Any]) -> Any:
        return copies[0]

    def to_picklable(self, copies: list[Any]) -> tuple[Any, list[Any]]:
        """One value and every device, in a form that pickles."""
        return copies[0], [str(_device_of(copy)) for copy in copies]

    def from_pickled(self, value: Any, device: Any) -> Any:
        return value.copy()

    def checksums(self, copies: list[Any]) -> list[str]:
        """A checksum of each replica's bits. Those of different frameworks do not compare."""
        return [hash_arrays(copy) for copy in copies]


def _device_of(copy: Any) -> Any:
    # NumPy 1's arrays do not say.
    return getattr(copy, "device", "cpu")


def _find_ops(value: object) -> ReplicaOps | None:
    """The operations for this value's framework, or None if it is no tensor."""
    torch = sys.modules.get("torch")
    jax = sys.modules.get("jax")
    ops: ReplicaOps | None = ReplicaOps() if isinstance(value, np.ndarray) else None
    if torch and isinstance(value, torch.Tensor):
        ops = backend("torch", "replicas").TorchReplicaOps()
    elif jax and isinstance(value, jax.Array):
        ops = backend("jax", "replicas").JaxReplicaOps()
    return ops


def cast_numbers(value: Any, dtype: Any) -> Any:
    """Python numbers as an array of `dtype`. A cast such as float to int is a `TypeError`."""
    array = np.asarray(value)
    # Signed and unsigned integers are alike here, since the range of each value is checked.
    widest = _WIDEST_TYPES.get(np.dtype(dtype).kind, float)
    if array.dtype.kind not in "biufc" or not np.can_cast(array.dtype, widest, "same_kind"):
        raise TypeError(f"{array.dtype} values would lose their meaning")
    # NumPy 1 would wrap them around.
    if widest is np.int64 and array.size:
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise OverflowError(f"a value is out of bounds for {np.dtype(dtype)}")
    return np.array(value, dtype)


def hash_arrays(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


class VariableSynchronization(Enum):
    NONE = "none"


class VariableAggregation(Enum):
    NONE = "none"


@contextmanager
def replica_scope(index: int) -> Iterator[None]:
    """Within it, this thread reads every `ReplicatedVariable` from the copy of that index."""
    token = _REPLICA.set(operator.index(index))
    try:
        yield
    finally:
        _REPLICA.reset(token)


def _binary_method(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: "ReplicatedVariable", other: Any) -> Any:
        return operation(*_unwrap((other, self) if is_reflected else (self, other)))

    return method


class ReplicatedVariable:
    """PyTorch tensors, JAX arrays or NumPy arrays of one shape and type, updated together.

    Reads come from the first copy. Values are neither compared nor made equal on construction:
    see `find_drift`. `constraint` is kept for an optimizer to apply, as in TensorFlow.
    """

    synchronization = VariableSynchronization.NONE
    aggregation = VariableAggregation.NONE

    def __init__(
        self,
        variables: Sequence[Any],
        name: str = "ReplicatedVariable",
        *,
        constraint: Callable[[Any], Any] | None = None,
    ) -> None:
        self._ops = _common_ops(variables)
        dtypes = [str(copy.dtype) for copy in variables]
        shapes = [str(tuple(copy.shape)) for copy in variables]
        for fact, found in (("dtype", dtypes), ("shape", shapes)):
            if len(set(found)) > 1:
                raise ShardingError(f"the copies of {name} need one {fact}, not {', '.join(found)}")
        self._copies = list(variables)
        self._lock = threading.RLock()
        self.name = name
        self.constraint = constraint or getattr(variables[0], "constraint", None)

    @property
    def variables(self) -> list[Any]:
        return list(self._copies)

    @property
    def dtype(self) -> Any:
        return self._copies[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._copies[0].shape)

    @property
    def device(self) -> Any:
        return _device_of(self._current)

    @property
    def trainable(self) -> bool:
        return self._ops.is_trainable(self._copies[0])

    @property
    def handle(self) -> Any:
        """What a replicated computation takes, with nothing copied.

        In a `replica_scope`, that replica's copy. Otherwise, in JAX, all copies as one replicated
        array for `jit` or `shard_map`, and elsewhere the first copy.
        """
        return self._ops.handle(self._copies) if _REPLICA.get() is None else self._current

    def is_initialized(self) -> bool:
        """False while a copy is on the meta device, and after JAX has deleted one."""
        return all(map(self._ops.has_value, self._copies))

    def read_value(self) -> Any:
        """The present value, which later assignments leave alone."""
        with self._lock:
            return self._ops.snapshot(self._current)

    def numpy(self) -> Any:
        return self._ops.to_numpy(self._current)

    def assign(self, value: Any) -> None:
        self._update(value, lambda _, new: new)

    def assign_add(self, value: Any) -> None:
        self._update(value, operator.add)

    def assign_sub(self, value: Any) -> None:
        self._update(value, operator.sub)

    def state_dict(self) -> dict[str, Any]:
        """One copy, as PyTorch's distributed checkpoints expect of a stateful object."""
        return {"value": self._ops.snapshot(self._ops.convert(self._copies[0], self._copies[0]))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.assign(state["value"])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.variables)

    def __repr__(self) -> str:
        devices = ", ".join(str(_device_of(copy)) for copy in self._copies)
        return f"<ReplicatedVariable {self.name!r}: {self.dtype}{list(self.shape)} on {devices}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (*self._ops.to_picklable(self._copies), self.name, self.constraint)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __jax_array__(self) -> Any:
        return self._current

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        kwargs = kwargs or {}
        is_in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        first = next(iter(args or kwargs.values()), None)
        if isinstance(first if is_in_place else kwargs.get("out"), cls):
            raise ShardingError(f"{name} would change one copy only; use assign or assign_add")
        return function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})

    def __iadd__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_add(value)
        return self

    def __isub__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_sub(value)
        return self

    def __neg__(self) -> Any:
        return -self._current

    def __getitem__(self, index: Any) -> Any:
        return self._ops.snapshot(self._current[index])

    __add__ = _binary_method(operator.add)
    __radd__ = _binary_method(operator.add, True)
    __sub__ = _binary_method(operator.sub)
    __rsub__ = _binary_method(operator.sub, True)
    __mul__ = _binary_method(operator.mul)
    __rmul__ = _binary_method(operator.mul, True)
    __truediv__ = _binary_method(operator.truediv)
    __rtruediv__ = _binary_method(operator.truediv, True)
    __pow__ = _binary_method(operator.pow)
    __rpow__ = _binary_method(operator.pow, True)
    __matmul__ = _binary_method(operator.matmul)
    __rmatmul__ = _binary_method(operator.matmul, True)
    __lt__ = _binary_method(operator.lt)
    __le__ = _binary_method(operator.le)
    __gt__ = _binary_method(operator.gt)
    __ge__ = _binary_method(operator.ge)

    @property
    def _current(self) -> Any:
        index = _REPLICA.get() or 0
        if not 0 <= index < len(self._copies):
            raise ShardingError(
                f"{self.name} has {len(self._copies)} copies, so no replica {index}"
            )
        return self._copies[index]

    def _update(self, value: Any, combine: Callable[[Any, Any], Any]) -> None:
        """Computes all new values before it writes one, and undoes the writes if one fails."""
        ops = self._ops
        value = self._convert_value(value)
        with self._lock:
            old = [ops.snapshot(ops.convert(copy, copy)) for copy in self._copies]
            new = [combine(copy, ops.place(value, _device_of(copy))) for copy in old]
            written = 0
            try:
                for index, replica in enumerate(new):
                    self._copies[index] = ops.write(self._copies[index], replica)
                    written += 1
            except BaseException:
                # A write can fail after it has changed its copy, so that one is restored too.
                for index, replica in enumerate(old[: written + 1]):
                    with suppress(Exception):
                        self._copies[index] = ops.write(self._copies[index], replica)
                raise

    def _convert_value(self, value: Any) -> Any:
        if not self.is_initialized():
            raise ShardingError(f"a copy of {self.name} has no memory; give it some first")
        try:
            value = value._current if isinstance(value, ReplicatedVariable) else value
            tensor = self._ops.convert(value, self._copies[0])
        except (TypeError, ValueError, OverflowError) as error:
            raise ShardingError(
                f"{self.name} is {self.dtype} and refuses the value: {error}"
            ) from None
        if (tensor.dtype, tuple(tensor.shape)) != (self.dtype, self.shape):
            raise ShardingError(
                f"{self.name} is {self.dtype} of shape {self.shape}, but the value is "
                f"{tensor.dtype} of shape {tuple(tensor.shape)}; cast or reshape it"
            )
        return tensor


def _common_ops(variables: Sequence[Any]) -> ReplicaOps:
    ops = [_find_ops(copy) for copy in variables] if isinstance(variables, Sequence) else []
    if not ops or ops[0] is None or len(set(map(type, ops))) > 1:
        is_list = isinstance(variables, list | tuple)
        given = [type(copy).__name__ for copy in variables] if is_list else type(variables).__name__
        raise ShardingTypeError(
            f"a replicated variable needs a non-empty list of one framework's tensors, not {given}"
        )
    return ops[0]


def _unwrap(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap, value))
    return value._current if isinstance(value, ReplicatedVariable) else value


def _revived(value: Any, devices: list[Any], name: str, constraint: Any) -> ReplicatedVariable:
    """Unpickles a variable. Stored pickles name this function, so it cannot be renamed or moved."""
    copies = [_common_ops([value]).from_pickled(value, device) for device in devices]
    return ReplicatedVariable(copies, name, constraint=constraint)
