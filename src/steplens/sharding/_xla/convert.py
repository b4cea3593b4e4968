"""Meshes and layouts to and from JAX's, and local pieces into a `jax.Array`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from steplens.core import jax_compat
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import MATCH, Layout, Shape, replicated_on
from steplens.sharding._mesh import Mesh, format_devices, name_ids


def from_jax_mesh(jax_mesh: Any) -> Mesh:
    if not isinstance(jax_mesh, jax.sharding.Mesh):
        raise ShardingTypeError(f"expected a jax.sharding.Mesh, not a {type(jax_mesh).__name__}")
    ids = [device.id for device in jax_mesh.devices.flat]
    return Mesh(jax_mesh.shape, ids)._with_origin(jax_mesh)


def jax_devices(ids: Iterable[int]) -> list[Any]:
    by_id = {device.id: device for device in jax.devices()}
    wanted = list(ids)
    if absent := [id_ for id_ in wanted if id_ not in by_id]:
        raise ShardingError(
            f"JAX has no {name_ids('device', absent)}, only {format_devices(sorted(by_id))}; "
            "choose among those"
        )
    return [by_id[id_] for id_ in wanted]


def to_jax_mesh(mesh: Mesh) -> Any:
    if isinstance(mesh._origin, jax.sharding.Mesh):
        return mesh._origin
    return jax.sharding.Mesh(np.reshape(jax_devices(mesh.devices), mesh.shape), mesh.axis_names)


def from_sharding(sharding: Any, rank: int | None) -> Layout:
    if not isinstance(sharding, NamedSharding):
        raise ShardingTypeError(f"expected a NamedSharding, not a {type(sharding).__name__}")
    partitions = jax_compat.without_terms(sharding.spec)
    spec = [MATCH if entry is PartitionSpec.UNCONSTRAINED else entry for entry in partitions]
    if rank is not None and len(spec) > rank:
        raise ShardingError(f"{sharding.spec} does not fit a tensor of rank {rank}")
    spec += [None] * ((rank or 0) - len(spec))
    partial = tuple(sharding.spec.unreduced)
    reduce: Any = jax_compat.reduction_of(sharding.spec)
    return Layout(spec, from_jax_mesh(sharding.mesh), partial=partial, reduce=reduce)


def to_sharding(layout: Layout) -> Any:
    jax_mesh = to_jax_mesh(layout.mesh)
    if layout.reduce != "sum":
        raise ShardingError(f"JAX has partial sums only, not {str(layout)!r}; use reduce='sum'")
    if layout.partial:
        # JAX allows unreduced values on explicit axes only.
        explicit = (AxisType.Explicit,) * len(layout.mesh.shape)
        jax_mesh = jax.sharding.Mesh(jax_mesh.devices, jax_mesh.axis_names, axis_types=explicit)
    entries = (PartitionSpec.UNCONSTRAINED if e == MATCH else e or None for e in layout.spec)
    return NamedSharding(jax_mesh, PartitionSpec(*entries, unreduced=set(layout.partial)))


def layout_of(array: Any) -> Layout:
    if isinstance(array.sharding, NamedSharding) and array.sharding.mesh.axis_names:
        return from_sharding(array.sharding, array.ndim)
    if not array.sharding.is_fully_replicated:
        raise ShardingError(
            f"no Layout describes a {type(array.sharding).__name__}; give the array a NamedSharding"
        )
    ids = sorted(device.id for device in array.sharding.device_set)
    return replicated_on("device", ids, array.ndim)


def require_expressible(layout: Layout, shape: Shape) -> None:
    layout._require_rank(shape)
    layout._require_even(shape, "JAX has no uneven shards, so pad it")


def wrap(pieces: Mapping[int, Any], layout: Layout, shape: Shape, dtype: Any = None) -> Any:
    """An array from the piece of each of this process's devices, by id.

    A process with no device in the mesh has no piece, and must give the `dtype`.
    """
    require_expressible(layout, shape)
    return assemble(pieces, to_sharding(layout), shape, dtype)


def assemble(pieces: Mapping[int, Any], sharding: Any, shape: Shape, dtype: Any) -> Any:
    """Like `wrap`, but for a JAX sharding."""
    local = sorted(sharding.addressable_devices, key=lambda device: device.id)
    if absent := [device.id for device in local if device.id not in pieces]:
        raise ShardingError(
            f"no piece was given for {name_ids('device', absent)}; give one for each"
        )
    with jax_compat.without_mesh():
        arrays = jax.device_put([pieces[device.id] for device in local], local)
    return jax_compat.array_from_shards(shape, sharding, arrays, dtype)


def pack(pieces: Sequence[Any], layout: Layout, shape: Shape) -> Any:
    require_expressible(layout, shape)
    ids = [d.id for d in jax_devices(layout.mesh.devices) if d.process_index == jax.process_index()]
    expected = layout.local_shapes(shape)[0]
    kinds = {(p.shape, str(p.dtype)) for p in pieces}
    if len(pieces) != len(ids) or len(kinds) != 1 or pieces[0].shape != expected:
        raise ShardingError(
            f"{layout!r} needs {len(ids)} pieces of shape {expected} and one type here, "
            f"not {len(pieces)} of {sorted(kinds)}"
        )
    return wrap(dict(zip(ids, pieces, strict=True)), layout, shape)


def unpack(array: Any) -> list[Any]:
    pieces = local_shards(array)
    return [pieces[device] for device in layout_of(array).mesh.devices if device in pieces]


def local_shards(array: Any) -> dict[int, Any]:
    """The array's shards on this process, by device id."""
    return {shard.device.id: shard.data for shard in array.addressable_shards}
