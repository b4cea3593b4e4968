"""`relayout` for JAX: read the call, agree on it, and move, with a rule for gradients."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import tree_flatten_with_path

from steplens.core import jax_compat
from steplens.sharding import _calls
from steplens.sharding._calls import NamedLeaves, RelayoutOptions
from steplens.sharding._errors import INPUT_ERRORS, ShardingError
from steplens.sharding._layout import MATCH, Layout, Shape
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan, choose_cap, largest_shard, plan_relayout
from steplens.sharding._topology import Topology
from steplens.sharding._xla import convert, program
from steplens.sharding._xla.runtime import store_group


@dataclass(frozen=True)
class _JaxTarget:
    """Where an array should go. With neither field, it becomes whole on the devices where it is."""

    wanted: Layout | Mesh | None = None
    sharding: Any = None
    """Tells apart layouts that are equal to us but not to JAX, such as on explicit axes."""


@dataclass(frozen=True)
class _JaxJob:
    """The relayout of one JAX array."""

    name: str
    array: Any
    dtype: Any
    source: Layout | None
    """None for an array that is not tied to devices, and so whole on every process."""
    target: Layout
    sharding: Any

    @property
    def held_bytes(self) -> int:
        sides = filter(None, (self.source, self.target))
        elements = max(largest_shard(side, self.array.shape) for side in sides)
        return int(elements * self.dtype.itemsize)

    def describe(self) -> dict[str, str]:
        source = f"'{self.source}' on {self.source.mesh}" if self.source else "plain"
        facts = {"shape": str(self.array.shape), "type": str(self.dtype), "source": source}
        return facts | {"target": f"'{self.target}' on {self.target.mesh}"}

    def plan(self, cap: int, topology: Topology | None) -> Plan | None:
        """The plan, or None if no data has to move between devices, so that `put` does it all."""
        is_keys = jax.dtypes.issubdtype(self.dtype, jax.dtypes.extended)
        is_there = self.source == self.target and self.array.dtype == self.dtype
        if is_keys or is_there or not self.array.size or not (self.source or self.target.partial):
            return None
        source = self.source or self.target._replace(partial=())
        return plan_relayout(
            self.array.shape, self.dtype, source, self.target, max_temp_bytes=cap, topology=topology
        )

    def put(self) -> Any:
        """The result of a job that has no plan."""
        array = self.array
        if jax.dtypes.issubdtype(self.dtype, jax.dtypes.extended):
            return jax.device_put(array, self.sharding)
        if not array.size:
            empty = np.empty(self.sharding.shard_shape(array.shape), self.dtype)
            pieces = dict.fromkeys(self.target.mesh.devices, empty)
        elif self.source:
            pieces = convert.local_shards(array)
        else:
            return self.source_on_devices()
        return convert.assemble(pieces, self.sharding, array.shape, self.dtype)

    def source_on_devices(self) -> Any:
        """The array on devices. If it is a plain one, each takes only its part of the target."""
        if self.source:
            return self.array
        layout = self.target._replace(partial=())
        whole = self.array.astype(self.dtype)
        sharding = convert.to_sharding(layout) if self.target.partial else self.sharding
        if sharding.is_fully_addressable:
            return jax.device_put(whole, sharding)
        # Across processes, `device_put` would send every process the whole, to compare it.
        slices = zip(layout.mesh.devices, layout.slices(whole.shape), strict=True)
        pieces = {device: np.asarray(whole)[box] for device, box in slices}
        return convert.assemble(pieces, sharding, whole.shape, self.dtype)


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _is_placed(array: Any) -> bool:
    if not isinstance(array, jax.Array) or is_traced(array):
        return False
    return bool(array.committed or len(array.sharding.device_set) > 1)


def _device_ids(value: Any) -> Iterable[int]:
    value = value.wanted if isinstance(value, _JaxTarget) else value
    if isinstance(value, Layout | Mesh):
        return (value if isinstance(value, Mesh) else value.mesh).devices
    return [device.id for device in value.sharding.device_set] if _is_placed(value) else []


def _read_target(wanted: Any, shape: Shape) -> _JaxTarget:
    if isinstance(wanted, Layout | Mesh):
        return _JaxTarget(wanted)
    if not isinstance(wanted, jax.Array | np.ndarray):
        raise _calls.target_error(wanted)
    _calls.require_same_shape(shape, wanted.shape)
    if is_traced(wanted):
        raise ShardingError("a traced array does not know its devices; pass its Layout instead")
    layout = convert.layout_of(wanted)._replace(partial=()) if _is_placed(wanted) else None
    return _JaxTarget(layout)


def _gradient_target(array: Any) -> _JaxTarget:
    """The target of the array's gradient. JAX marks that of a partial sum as `reduced`."""
    if is_traced(array) and jax.typeof(array).sharding.mesh.explicit_axes:
        return _JaxTarget(sharding=jax_compat.gradient_sharding(array))
    if not _is_placed(array):
        return _JaxTarget()
    sharding = array.sharding
    layout = convert.layout_of(array)
    if isinstance(sharding, NamedSharding):
        spec = jax_compat.without_terms(sharding.spec, reduced=sharding.spec.unreduced)
        sharding = sharding.update(spec=spec)
    return _JaxTarget(layout._replace(partial=()), sharding)


def _build_job(name: str, array: Any, target: _JaxTarget, dtype: Any) -> _JaxJob:
    source = convert.layout_of(array) if _is_placed(array) else None
    if source and source.reduce != "sum":
        raise ShardingError(f"JAX's partial {source.reduce} cannot move; reshard it first")
    wanted = target.wanted
    if wanted is None:
        mesh = source.mesh if source else Mesh("device=1", [jax.local_devices()[0].id])
        wanted = Layout.replicated(mesh, array.ndim)
    mesh = wanted if isinstance(wanted, Mesh) else wanted.mesh
    present = source or Layout.replicated(mesh, array.ndim)
    _calls.require_uncast_terms(present, array.dtype.itemsize, dtype.itemsize)
    layout = _calls.resolve_target(present, wanted, array.shape)
    convert.require_expressible(layout, array.shape)
    if mesh == present.mesh and not isinstance(mesh._origin, jax.sharding.Mesh):
        layout = layout._replace(mesh=present.mesh)
    sharding = target.sharding or convert.to_sharding(layout)
    return _JaxJob(name, array, dtype, source, layout, sharding)


def _constrain(array: Any, target: _JaxTarget, dtype: Any) -> Any:
    """Constrains a traced array to its target. Inside `jit`, the compiler chooses the moves."""
    array = array.astype(dtype)
    layout = target.wanted
    if layout is None:
        return array if target.sharding is None else jax_compat.reshard(array, target.sharding)
    if isinstance(layout, Mesh):
        raise ShardingError("a traced array has no splits to keep; pass a Layout, not a Mesh")
    convert.require_expressible(layout, array.shape)
    sharding = target.sharding or convert.to_sharding(layout)
    traced = jax.typeof(array).sharding
    if not traced.mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(array, sharding)
    spec = [
        current if entry == MATCH else entry or None
        for entry, current in zip(layout.spec, jax_compat.without_terms(traced.spec), strict=True)
    ]
    explicit = NamedSharding(traced.mesh, sharding.spec.update(partitions=spec))
    return jax_compat.reshard(array, explicit)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _JaxTargets:
    """Each array's name, target and dtype. It holds no array, so JAX can carry it to backward."""

    each: tuple[tuple[str, _JaxTarget, Any], ...]


def relayout(tensors: Any, targets: Any, out: Any, options: RelayoutOptions) -> Any:
    if out is not None or tensors is None:
        raise ShardingError(
            "JAX arrays are immutable and known to every process, so pass the arrays and no `out`"
        )
    tree = NamedLeaves(tensors, tree_flatten_with_path)
    patterns = _calls.flatten_targets(targets, tree_flatten_with_path)
    arrays = {n: x for n, x in tree.leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    if not arrays and "" in tree.leaves:
        raise _calls.tensor_error(tensors)
    try:
        _calls.require_all_used(tree.leaves, patterns)
        wanted = _read_targets(arrays, _calls.choose_targets(arrays, patterns), options)
    except INPUT_ERRORS as error:
        _agree(_calls.describe_error(error), [*arrays.values(), *patterns.values()], options)
        raise
    moved = _relayout(wanted, options, list(arrays.values()))
    return tree.rebuild(dict(zip(arrays, moved, strict=True)))


def _read_targets(
    arrays: Mapping[str, Any], targets: Mapping[str, Any], options: RelayoutOptions
) -> _JaxTargets:
    cast = None if options.dtype is None else jnp.dtype(_calls.cast_dtype_name(options.dtype))
    each = []
    for name, array in arrays.items():
        with _calls.naming_errors(name):
            target = _read_target(targets[name], array.shape)
        is_cast = cast is not None and jnp.issubdtype(array.dtype, jnp.floating)
        is_cast = is_cast and not _calls.keeps_dtype(name, array.dtype.itemsize)
        dtype = jax.dtypes.canonicalize_dtype(cast if is_cast else array.dtype, True)
        each.append((name, target, dtype))
    return _JaxTargets(tuple(each))


def _move(wanted: _JaxTargets, options: RelayoutOptions, arrays: list[Any]) -> list[Any]:
    results = {}
    jobs = []
    involved = [*arrays, *(target for _, target, _ in wanted.each)]
    try:
        for array, (name, target, dtype) in zip(arrays, wanted.each, strict=True):
            with _calls.naming_errors(name):
                if is_traced(array):
                    results[name] = _constrain(array, target, dtype)
                else:
                    jobs.append(_build_job(name, array, target, dtype))
        cap = choose_cap(options.max_temp_bytes, sum(job.held_bytes for job in jobs), 1)
        plans = [job.plan(cap, options.topology) for job in jobs]
    except INPUT_ERRORS as error:
        _agree(_calls.describe_error(error), involved, options)
        raise
    if jobs:
        facts = {job.name: job.describe() for job in sorted(jobs, key=lambda job: job.name)}
        _agree(_calls.describe_call(facts, options), involved, options)
    planned = []
    for job, plan in sorted(zip(jobs, plans, strict=True), key=lambda pair: pair[0].name):
        if plan is None:
            results[job.name] = job.put()
        else:
            planned.append((job, plan))
    for batch in _batches(planned, cap):
        sources = [job.source_on_devices() for job, _ in batch]
        batch_plans = tuple(plan for _, plan in batch)
        shards = program.run(sources, batch_plans, may_copy=options.max_temp_bytes is None)
        for (job, _), pieces in zip(batch, shards, strict=True):
            results[job.name] = convert.assemble(pieces, job.sharding, job.array.shape, job.dtype)
    return [results[name] for name, _, _ in wanted.each]


def _agree(description: dict[str, Any], involved: list[Any], options: RelayoutOptions) -> None:
    """Compares this process's description of the call with those of the others involved."""
    if options.check and jax.process_count() > 1:
        devices = {device for value in involved for device in _device_ids(value)}
        store_group(devices, options.timeout).agree(description)


def _batches(planned: list[tuple[_JaxJob, Plan]], cap: int) -> Iterator[list[tuple[_JaxJob, Plan]]]:
    """Groups jobs that share a program. The cap bounds the blanks of devices in one mesh only."""
    by_devices: dict[tuple[int, ...], list[tuple[_JaxJob, Plan]]] = {}
    for job, plan in planned:
        by_devices.setdefault(plan.devices, []).append((job, plan))
    for pairs in by_devices.values():
        first = size = 0
        for index, (job, _) in enumerate(pairs):
            if size and size + job.held_bytes > cap:
                yield pairs[first:index]
                first = index
                size = 0
            size += job.held_bytes
        yield pairs[first:]


def _forward(
    wanted: _JaxTargets, options: RelayoutOptions, arrays: list[Any]
) -> tuple[list[Any], _JaxTargets]:
    pairs = zip(wanted.each, arrays, strict=True)
    back = tuple((name, _gradient_target(array), array.dtype) for (name, _, _), array in pairs)
    return _relayout(wanted, options, arrays), _JaxTargets(back)


def _backward(
    _: _JaxTargets, options: RelayoutOptions, back: _JaxTargets, gradients: list[Any]
) -> tuple[Any]:
    real = [i for i, gradient in enumerate(gradients) if gradient.dtype != jax.dtypes.float0]
    wanted = _JaxTargets(tuple(back.each[i] for i in real))
    moved = dict(zip(real, _relayout(wanted, options, [gradients[i] for i in real]), strict=True))
    return ([moved.get(index) for index in range(len(gradients))],)


_relayout = jax.custom_vjp(_move, nondiff_argnums=(0, 1))
_relayout.defvjp(_forward, _backward)
