"""Everything that differs between the supported versions of JAX.

Import it only where JAX is in use.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from math import prod
from typing import Any

from steplens.core.versions import parse_version, require_supported

jax: Any = import_module("jax")
require_supported("jax")
_VERSION = parse_version(jax.__version__) or (1, 0)


@contextmanager
def without_mesh() -> Iterator[None]:
    """Sets aside any mesh that the job has made current."""
    if _VERSION >= (0, 10):
        with jax.set_mesh(None):
            yield
        return
    meshes = import_module("jax._src.mesh")
    concrete = import_module("jax._src.sharding_impls")._internal_use_concrete_mesh
    with (
        meshes.use_abstract_mesh(meshes.empty_abstract_mesh),
        concrete(getattr(meshes, "empty_concrete_mesh", None)),
    ):
        yield


def reshard(array: Any, sharding: Any) -> Any:
    module = jax.sharding if _VERSION >= (0, 7) else import_module("jax.experimental.shard")
    return module.reshard(array, sharding)


def gradient_sharding(traced: Any) -> Any:
    aval = jax.typeof(traced)
    return (getattr(aval, "to_ct_aval", None) or aval.to_cotangent_aval)().sharding


def reduction_of(spec: Any) -> str:
    """How the terms of an unreduced `PartitionSpec` combine: `sum`, `max` or `min`."""
    return str(getattr(getattr(spec, "unreduced_kind", None), "name", "sum"))


def without_terms(spec: Any, reduced: frozenset[str] = frozenset()) -> Any:
    """The `PartitionSpec` of the total of an unreduced array, or of any other array."""
    kind = {"unreduced_kind": None} if hasattr(spec, "unreduced_kind") else {}
    return spec.update(unreduced=frozenset(), reduced=reduced, **kind)


def array_from_shards(shape: Sequence[int], sharding: Any, shards: list[Any], dtype: Any) -> Any:
    """Like `make_array_from_single_device_arrays`, also for no shards or unreduced ones."""
    make = jax.make_array_from_single_device_arrays
    if not shards and _VERSION < (0, 7):
        # Later versions always allow this. It stays set, since using the array needs it too.
        jax.config.update("jax_enable_empty_arrays", True)
    unreduced = getattr(getattr(sharding, "spec", None), "unreduced", ())
    if not unreduced or not hasattr(import_module("jax._src.array"), "UnreducedArray"):
        return make(shape, sharding, shards, dtype=dtype)
    # From 0.12 it cannot make one, but summing along a split dimension can, and moves nothing.
    axes = tuple(axis for axis in sharding.mesh.axis_names if axis in unreduced)
    terms = sharding.update(spec=jax.P(axes, *sharding.spec.partitions))
    count = prod(sharding.mesh.shape[axis] for axis in axes)
    with without_mesh():
        pieces = [shard[None] for shard in shards]
    stacked = make((count, *shape), terms, pieces, dtype=dtype)
    with jax.set_mesh(sharding.mesh):
        return jax.lax.reduce_sum(stacked, (0,), out_sharding=sharding)


def scan_argument_counts(params: Any) -> tuple[int, int]:
    """How many of a `scan`'s arguments are constant, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constant, carried, _ = params["ft_in"].unpack()
    return len(constant), len(carried)


def transforms_of(equation: Any) -> list[str]:
    """Such as `jvp` and `transpose`. Version 0.6 prints them only around a named scope."""
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Transform"]


def wrap_key_data(words: Any, dtype: Any) -> Any:
    if _VERSION >= (0, 10):
        return jax.random.wrap_key_data(words, dtype=dtype)
    return jax.random.wrap_key_data(words, impl=dtype._impl)
