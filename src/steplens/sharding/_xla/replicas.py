"""JAX arrays as the copies of a replicated variable."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steplens.core import jax_compat
from steplens.sharding._layout import replicated_on
from steplens.sharding._variable import ReplicaOps, ReplicatedVariable, cast_numbers, hash_arrays
from steplens.sharding._xla.convert import jax_devices, wrap

_COLUMNS = 1024

# A compiled function that is passed a variable gets its value, as a plain array.
jax.tree_util.register_pytree_node(
    ReplicatedVariable, lambda variable: ([variable._current], None), lambda _, leaves: leaves[0]
)


class JaxReplicaOps(ReplicaOps):
    def is_trainable(self, copy: Any) -> bool:
        return bool(jnp.issubdtype(copy.dtype, jnp.inexact))

    def has_value(self, copy: Any) -> bool:
        return not copy.is_deleted()

    def convert(self, value: Any, like: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it is traced; return it from the compiled function, and assign then")
        if isinstance(value, jax.Array):
            return value
        return np.array(value) if hasattr(value, "dtype") else cast_numbers(value, like.dtype)

    def place(self, value: Any, device: Any) -> Any:
        return jax.device_put(value, device)

    def snapshot(self, copy: Any) -> Any:
        return copy

    def write(self, copy: Any, value: Any) -> Any:
        return value

    def handle(self, copies: list[Any]) -> Any:
        """All copies as one replicated array, if each has a device to itself."""
        pieces = {min(device.id for device in copy.devices()): copy for copy in copies}
        if len(pieces) < len(copies) or any(len(copy.devices()) > 1 for copy in copies):
            return copies[0]
        shape = copies[0].shape
        return wrap(pieces, replicated_on("replica", pieces, len(shape)), shape)

    def to_picklable(self, copies: list[Any]) -> tuple[Any, list[Any]]:
        return copies[0], [min(device.id for device in copy.devices()) for copy in copies]

    def from_pickled(self, value: Any, device: Any) -> Any:
        return jax.device_put(value, jax_devices([device])[0])

    def checksums(self, copies: list[Any]) -> list[str]:
        with jax_compat.without_mesh():
            sums = jax.device_get([jax.jit(_row_and_column_sums)(copy) for copy in copies])
        return [hash_arrays(*pair) for pair in sums]


def _row_and_column_sums(array: Any) -> tuple[Any, Any]:
    """Sums of the 16-bit words as a matrix. JAX may lack the int64 that wider words need."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    flat = array.ravel()
    words = flat.view(jnp.uint16) if flat.dtype.itemsize > 1 else _as_bytes(flat)
    matrix = jnp.pad(words, (0, -len(words) % _COLUMNS)).reshape(-1, _COLUMNS).astype(jnp.uint32)
    return matrix.sum(0), matrix.sum(1)


def _as_bytes(flat: Any) -> Any:
    is_float = jnp.issubdtype(flat.dtype, jnp.floating)
    return flat.view(f"uint{jnp.finfo(flat.dtype).bits}") if is_float else flat
