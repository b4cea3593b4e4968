"""`relayout` for JAX: read the call, agree on it, and move, with a rule for gradients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import tree_flatten_with_path

from steplens.sharding import _agreement
from steplens.sharding._call import (
    Options,
    Tree,
    choose_targets,
    concerning,
    not_a_tensor,
    patterns_of,
    require_all_used,
)
from steplens.sharding._dtypes import float_name, keeps_dtype
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._plan import Plan, cap_for
from steplens.sharding._xla import convert, program
from steplens.sharding._xla.jobs import (
    Job,
    constrained,
    devices_in,
    is_traced,
    job_of,
    read_target,
    way_back,
)
from steplens.sharding._xla.party import party_of


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Targets:
    """By name. It holds no array, so JAX can carry it to the backward pass."""

    layouts: tuple[tuple[str, Any], ...]
    dtypes: tuple[Any, ...]


def relayout(tensors: Any, targets: Any, out: Any, options: Options) -> Any:
    if out is not None or tensors is None:
        raise ShardingError(
            "JAX arrays are immutable and known to every process, so pass the arrays and no `out`"
        )
    tree = Tree(tensors, tree_flatten_with_path)
    patterns = patterns_of(targets, tree_flatten_with_path)
    arrays = {
        n: leaf for n, leaf in tree.leaves.items() if isinstance(leaf, jax.Array | np.ndarray)
    }
    if not arrays and "" in tree.leaves:
        raise not_a_tensor(tensors)
    try:
        require_all_used(tree.leaves, patterns)
        wanted = _wanted(arrays, choose_targets(arrays, patterns), options)
    except (ShardingError, ShardingTypeError) as error:
        _tell(_agreement.refusal(error), [*arrays.values(), *patterns.values()], options)
        raise
    moved = _relayout(wanted, options, list(arrays.values()))
    return tree.rebuilt(dict(zip(arrays, moved, strict=True)))


def _wanted(arrays: Mapping[str, Any], targets: Mapping[str, Any], options: Options) -> _Targets:
    cast = None if options.dtype is None else jnp.dtype(float_name(options.dtype))
    layouts, dtypes = [], []
    for name, array in arrays.items():
        with concerning(name):
            layouts.append((name, read_target(targets[name], array.shape)))
        is_cast = cast is not None and jnp.issubdtype(array.dtype, jnp.floating)
        is_cast = is_cast and not keeps_dtype(name, array.dtype.itemsize)
        dtypes.append(jax.dtypes.canonicalize_dtype(cast if is_cast else array.dtype, True))
    return _Targets(tuple(layouts), tuple(dtypes))


def _move(wanted: _Targets, options: Options, arrays: list[Any]) -> list[Any]:
    entries = list(zip(arrays, wanted.layouts, wanted.dtypes, strict=True))
    results, jobs = {}, []
    involved = [*arrays, *(target for _, target in wanted.layouts)]
    try:
        for array, (name, target), dtype in entries:
            with concerning(name):
                if is_traced(array):
                    results[name] = constrained(array, target, dtype)
                else:
                    jobs.append(job_of(name, array, target, dtype))
        held = sum(job.held_bytes for job in jobs)
        cap = cap_for(options.max_temp_bytes, held, 1)
        plans = [job.plan(cap, options.topology) for job in jobs]
    except (ShardingError, ShardingTypeError) as error:
        _tell(_agreement.refusal(error), involved, options)
        raise
    if jobs:
        facts = {job.name: job.facts() for job in sorted(jobs, key=lambda job: job.name)}
        _tell(_agreement.statement(facts, options), involved, options)
    planned = []
    for job, plan in sorted(zip(jobs, plans, strict=True), key=lambda pair: pair[0].name):
        if plan is None:
            results[job.name] = job.put()
        else:
            planned.append((job, plan))
    for batch in _batches(planned, cap):
        sources, own = [job.placed() for job, _ in batch], tuple(plan for _, plan in batch)
        shards = program.run(sources, own, may_copy=options.max_temp_bytes is None)
        for (job, _), pieces in zip(batch, shards, strict=True):
            results[job.name] = convert.assemble(pieces, job.sharding, job.array.shape, job.dtype)
    return [results[name] for name, _ in wanted.layouts]


def _tell(said: dict[str, Any], involved: list[Any], options: Options) -> None:
    if options.check and jax.process_count() > 1:
        devices = {device for value in involved for device in devices_in(value)}
        _agreement.require_agreement(party_of(devices, options.timeout).gather(said))


def _batches(planned: list[tuple[Job, Plan]], cap: int) -> Iterator[list[tuple[Job, Plan]]]:
    """Tensors that share a program. The cap bounds the blanks of devices in one mesh only."""
    by_devices: dict[tuple[int, ...], list[tuple[Job, Plan]]] = {}
    for job, plan in planned:
        by_devices.setdefault(plan.devices, []).append((job, plan))
    for same in by_devices.values():
        first = size = 0
        for index, (job, _) in enumerate(same):
            if size and size + job.held_bytes > cap:
                yield same[first:index]
                first, size = index, 0
            size += job.held_bytes
        yield same[first:]


def _forward(wanted: _Targets, options: Options, arrays: list[Any]) -> tuple[list[Any], _Targets]:
    pairs = zip(wanted.layouts, arrays, strict=True)
    back = tuple((name, way_back(array)) for (name, _), array in pairs)
    return _relayout(wanted, options, arrays), _Targets(back, tuple(a.dtype for a in arrays))


def _backward(_: _Targets, options: Options, back: _Targets, gradients: list[Any]) -> tuple[Any]:
    real = [i for i, gradient in enumerate(gradients) if gradient.dtype != jax.dtypes.float0]
    wanted = _Targets(*(tuple(column[i] for i in real) for column in (back.layouts, back.dtypes)))
    moved = dict(zip(real, _relayout(wanted, options, [gradients[i] for i in real]), strict=True))
    return ([moved.get(index) for index in range(len(gradients))],)


_relayout = jax.custom_vjp(_move, nondiff_argnums=(0, 1))
_relayout.defvjp(_forward, _backward)
