"""Drift among the devices that hold copies of a JAX array's shards."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
from jax.tree_util import tree_flatten_with_path

from steplens.sharding._calls import NamedLeaves, RelayoutOptions
from steplens.sharding._drift import Drift, compare_checksums, repair_layouts
from steplens.sharding._errors import ShardingError
from steplens.sharding._variable import ReplicatedVariable
from steplens.sharding._xla import convert
from steplens.sharding._xla.relayout import is_traced, relayout
from steplens.sharding._xla.replicas import JaxReplicaOps
from steplens.sharding._xla.runtime import store_group

_flatten = partial(tree_flatten_with_path, is_leaf=lambda v: isinstance(v, ReplicatedVariable))


def find(tensors: Any, ranks: Iterable[int] | None, timeout: float) -> list[Drift]:
    leaves = NamedLeaves(tensors, _flatten).leaves
    if ranks is not None or any(map(is_traced, leaves.values())):
        raise ShardingError("JAX arrays compare outside `jit`, on all their devices; pass no ranks")
    arrays = {
        name: leaf
        for name, leaf in sorted(leaves.items())
        if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
    }
    layouts = {name: convert.layout_of(array) for name, array in arrays.items()}
    shards = [
        (name, shard)
        for name, array in arrays.items()
        if layouts[name]._replica_axes
        for shard in array.addressable_shards
    ]
    sums = JaxReplicaOps().checksums([shard.data for _, shard in shards])
    facts = {n: {"shape": a.shape, "layout": repr(layouts[n])} for n, a in arrays.items()}
    checksums = [(name, s.device.id, sum_) for (name, s), sum_ in zip(shards, sums, strict=True)]
    group = store_group({d for layout in layouts.values() for d in layout.mesh.devices}, timeout)
    answers = group.agree({"operation": "find_drift", "tensors": facts, "checksums": checksums})
    known = {(name, id_): sum_ for answer, _ in answers for name, id_, sum_ in answer["checksums"]}
    return [
        drift
        for name, layout in layouts.items()
        for replicas in layout.mesh.groups(*layout._replica_axes)
        if (name, replicas[0]) in known
        for drift in compare_checksums(name, {device: known[name, device] for device in replicas})
    ]


def repair(tensors: Any, drifts: list[Drift], ranks: Iterable[int] | None, timeout: float) -> Any:
    tree = NamedLeaves(tensors, _flatten)
    repaired = dict[str, Any]()
    for drift in drifts:
        array = repaired.get(drift.name, tree.leaves[drift.name])
        pieces = convert.local_shards(array)
        shape = convert.layout_of(array).local_shapes(array.shape)[0]
        good, bad = repair_layouts(drift, array.ndim)
        source = convert.wrap(pieces, good, shape, array.dtype)
        sent = relayout(source, bad, None, RelayoutOptions(timeout=timeout))
        pieces |= convert.local_shards(sent)
        repaired[drift.name] = convert.assemble(pieces, array.sharding, array.shape, array.dtype)
    return tree.rebuild(repaired)
