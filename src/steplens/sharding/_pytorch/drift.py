"""Drift among the ranks of a PyTorch job."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map

from steplens.core.torch_compat import DTensor
from steplens.sharding import _calls
from steplens.sharding._calls import Answers, NamedLeaves, describe_tensor
from steplens.sharding._drift import Drift, compare_checksums, repair_layouts
from steplens.sharding._errors import ShardingError
from steplens.sharding._mesh import Mesh, name_ids
from steplens.sharding._plan import plan_relayout
from steplens.sharding._pytorch.convert import ShardingSpec, require_in_world
from steplens.sharding._pytorch.replicas import TorchReplicaOps
from steplens.sharding._pytorch.runtime import store_group, world
from steplens.sharding._pytorch.transport import LocalPlan, Transport, local_shard


def find(tensors: Any, ranks: Iterable[int] | None, timeout: float) -> list[Drift]:
    """Compares checksums within each set of replicas, then tells all ranks what any set found."""
    rank = world().group.rank()
    members = _members(ranks)
    if rank not in members:
        raise ShardingError(
            f"rank {rank} is not among {name_ids('rank', members)}; call it on those"
        )
    require_in_world(Mesh({"ranks": len(members)}, members))
    replica_sets: dict[tuple[int, ...], dict[str, Any]] = {}
    for name, tensor in sorted(_named_tensors(tensors).items()):
        with _calls.naming_errors(name):
            holders = _replica_ranks(tensor, rank, members)
        if len(holders) > 1:
            replica_sets.setdefault(holders, {})[name] = local_shard(tensor)
    set_answers = [
        store_group(set(holders), timeout).gather(_describe_shards(shards))
        for holders, shards in sorted(replica_sets.items())
    ]
    if list(replica_sets) == [members]:
        return sorted(_find_in_answers(set_answers[0]))
    try:
        found = [astuple(drift) for answers in set_answers for drift in _find_in_answers(answers)]
        report = {"operation": "find_drift", "tensors": {}, "found": found}
    except ShardingError as error:
        report = _calls.describe_error(error)
    answers = store_group(set(members), timeout).agree(report)
    rows = (row for answer, _ in answers for row in answer["found"])
    drifts = {Drift(name, tuple(drifted), tuple(majority)) for name, drifted, majority in rows}
    return sorted(drifts)


def repair(tensors: Any, drifts: list[Drift], ranks: Iterable[int] | None, timeout: float) -> Any:
    shards = {name: local_shard(tensor) for name, tensor in _named_tensors(tensors).items()}
    rank = world().group.rank()
    in_use = list(dict.fromkeys(shard.device for shard in shards.values()))
    transport = Transport([device.type for device in in_use], in_use, timeout)
    transport.connect(_members(ranks))
    for drift in drifts:
        if rank in drift.majority + drift.replicas:
            local = shards[drift.name]
            plan = plan_relayout(local.shape, local.dtype, *repair_layouts(drift, local.ndim))
            transport.run([LocalPlan(plan, local, local)])
    return tensors


def _members(ranks: Iterable[int] | None) -> tuple[int, ...]:
    return tuple(range(world().group.size()) if ranks is None else sorted(set(ranks)))


def _named_tensors(tensors: Any) -> dict[str, Any]:
    states = tree_map(lambda v: v.state_dict() if isinstance(v, torch.nn.Module) else v, tensors)
    leaves = NamedLeaves(states, tree_flatten_with_path).leaves
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def _replica_ranks(tensor: Any, rank: int, members: tuple[int, ...]) -> tuple[int, ...]:
    """The members that hold a copy of this rank's shard, this rank included."""
    if not isinstance(tensor, DTensor):
        return members
    holders = ShardingSpec.of(tensor, set()).layout._holders()
    replicas = holders[(holders == rank).any(axis=2)].ravel().tolist()
    return tuple(sorted(set(replicas) & set(members)))


def _describe_shards(shards: dict[str, Any]) -> dict[str, Any]:
    for name, tensor in shards.items():
        if tensor.is_meta or tensor.layout != torch.strided:
            message = f"{describe_tensor(name)} is meta or sparse; compare dense values only"
            return _calls.describe_error(ShardingError(message))
    facts = {n: {"shape": str(tuple(t.shape)), "type": str(t.dtype)} for n, t in shards.items()}
    sums = dict(zip(shards, TorchReplicaOps().checksums(list(shards.values())), strict=True))
    return {"operation": "find_drift", "tensors": facts, "checksums": sums}


def _find_in_answers(answers: Answers) -> list[Drift]:
    _calls.require_agreement(answers)
    if len(answers) == 1:
        return []
    by_rank = {rank: answer["checksums"] for answer, ranks in answers for rank in ranks}
    return [
        drift
        for name in answers[0][0]["checksums"]
        for drift in compare_checksums(name, {rank: sums[name] for rank, sums in by_rank.items()})
    ]
