"""`relayout` for PyTorch: find who takes part, agree with them, and move, under autograd."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_flatten_with_path

from steplens.sharding import _agreement, _arguments
from steplens.sharding._agreement import Answers, StoreGroup
from steplens.sharding._arguments import NamedLeaves, RelayoutOptions
from steplens.sharding._errors import INPUT_ERRORS, ShardingError
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan
from steplens.sharding._pytorch.convert import (
    known_device_mesh,
    make_differentiable,
    new_device_mesh,
)
from steplens.sharding._pytorch.jobs import (
    Operand,
    TorchJob,
    build_job,
    cache_key,
    is_tensor,
    mesh_of,
    plan_jobs,
    read_operand,
    run_jobs,
)
from steplens.sharding._pytorch.world import store_group, world

_MAX_CACHED_CALLS = 256


@dataclass(frozen=True)
class _TorchCall:
    """One rank's arguments, flattened by name."""

    tensors: Mapping[str, Any] | None
    """None on a rank that only receives."""
    targets: Mapping[str, Any]
    outs: Mapping[str, Any]
    options: RelayoutOptions
    group: StoreGroup


@dataclass(frozen=True)
class _PreparedCall:
    """A call's tensors, with the job and the plans of each."""

    tensors: list[Any]
    jobs: list[TorchJob]
    plans: list[list[Plan]]


def _prepare_and_agree(call: _TorchCall, others: Mapping[str, Any]) -> _PreparedCall:
    """Prepares a call, and checks that all ranks prepared the same.

    Ranks that passed no tensors first learn of them from the others. `others` has all leaves by
    name, tensors or not.
    """
    options = call.options
    group = call.group.alone() if not options.check and options.source is None else call.group
    prepared = description = None
    if call.tensors is not None:
        prepared, description = _try_prepare(call, None, others)
    answers = group.gather(description)
    _agreement.raise_peer_error(answers)
    if any(answer is None for answer, _ in answers):
        sender = next((answer for answer, _ in answers if answer and "held" in answer), None)
        if sender is None:
            raise ShardingError(f"no rank passed tensors; those of {options.source} must")
        if call.tensors is None:
            prepared, description = _try_prepare(call, sender["held"], sender["others"])
        answers = group.gather(description)
    _agreement.require_agreement(answers)
    assert prepared is not None
    _make_device_meshes(answers, call.group if options.check else None)
    return replace(prepared, jobs=[_with_device_mesh(job) for job in prepared.jobs])


def _try_prepare(
    call: _TorchCall, described: Mapping[str, Any] | None, others: Any
) -> tuple[_PreparedCall | None, dict[str, Any]]:
    """The prepared call and its description for the other ranks, or None and the input error.

    `described` has the tensors as another rank described them, if this rank passed none.
    """
    key = _call_key(call, others)
    cache = world().prepared_calls
    if key in cache:
        prepared, description = cache[key]
        tensors = [(call.tensors or {})[job.name] for job in prepared.jobs]
        return replace(prepared, tensors=tensors), description
    try:
        prepared = _prepare(call, described, others)
    except INPUT_ERRORS as error:
        return None, _agreement.describe_error(error)
    jobs = prepared.jobs
    description = _agreement.describe_call({job.name: job.describe() for job in jobs}, call.options)
    lacking = filter(_lacks_device_mesh, jobs)
    description["lacks"] = sorted({(str(j.target.layout.mesh), j.device_type) for j in lacking})
    if call.options.source is not None:
        pairs = zip(jobs, prepared.tensors, strict=True)
        description["held"] = {j.name: Operand(t, j.shape, j.source).describe() for j, t in pairs}
        description["others"] = sorted(others)
    if key is not None and not description["lacks"]:
        if len(cache) >= _MAX_CACHED_CALLS:
            cache.clear()
        cache[key] = _PreparedCall([], [*map(_with_device_mesh, jobs)], prepared.plans), description
    return prepared, description


def _call_key(call: _TorchCall, others: Iterable[str]) -> object:
    """A cache key for the prepared call, which a training loop repeats every step, or None."""
    if call.tensors is None or call.outs:
        return None
    parts = [*call.tensors.items(), *call.targets.items()]
    keys = tuple((name, cache_key(value)) for name, value in parts)
    is_known = all(key is not None for _, key in keys)
    is_plain = isinstance(call.options.max_temp_bytes, int | None)
    options = replace(call.options, dtype=str(call.options.dtype))
    return (keys, tuple(others), options, call.group.members) if is_known and is_plain else None


def _prepare(call: _TorchCall, described: Mapping[str, Any] | None, others: Any) -> _PreparedCall:
    options = call.options
    tensors = call.tensors or {}
    names = sorted(tensors if described is None else described)
    _arguments.require_all_used([*names, *others], call.targets)
    if unknown := call.outs.keys() - {*names, *others}:
        raise ShardingError(f"`out` has {min(unknown)!r}, which no rank sends; leave it out")
    holders = set(call.group.members if options.source is None else options.source.devices)
    inputs = []
    jobs = []
    for name, wanted in _arguments.choose_targets(names, call.targets).items():
        with _arguments.naming_errors(name):
            if described is None:
                operand = read_operand(tensors[name], wanted, holders, options)
            else:
                operand = Operand.from_description(described[name])
                if call.group.rank in operand.spec.layout.mesh:
                    raise ShardingError(f"it passed None, but holds a shard of {operand.spec}")
            inputs.append(operand.tensor)
            jobs.append(build_job(name, operand, wanted, call.outs.get(name), holders, options))
    return _PreparedCall(inputs, jobs, plan_jobs(jobs, options))


def _needs_device_mesh(job: TorchJob) -> bool:
    return job.out is None and bool(job.target.placements) and job.target.device_mesh is None


def _lacks_device_mesh(job: TorchJob) -> bool:
    mesh = job.target.layout.mesh
    return _needs_device_mesh(job) and known_device_mesh(mesh, job.device_type) is None


def _make_device_meshes(answers: Answers, group: StoreGroup | None) -> None:
    lacking = {tuple(pair) for description, _ in answers for pair in description["lacks"]}
    for mesh, device_type in sorted(lacking):
        if group is None or len(group.members) < dist.get_world_size():
            raise ShardingError(
                f"the mesh {mesh} has no process groups yet, and making them takes the whole "
                "world; call its to_device_mesh() on every rank first"
            )
        new_device_mesh(Mesh(mesh), device_type)


def _with_device_mesh(job: TorchJob) -> TorchJob:
    if not _needs_device_mesh(job):
        return job
    device_mesh = known_device_mesh(job.target.layout.mesh, job.device_type)
    return replace(job, target=replace(job.target, device_mesh=device_mesh))


def relayout(tensors: Any, targets: Any, out: Any, options: RelayoutOptions) -> Any:
    tree, out_tree = (NamedLeaves(nested, tree_flatten_with_path) for nested in (tensors, out))
    patterns = _arguments.flatten_targets(targets, tree_flatten_with_path)
    values = [*tree.leaves.values(), *patterns.values(), options.source]
    members = {rank for mesh in set(map(mesh_of, values)) if mesh for rank in mesh.devices}
    group = store_group(members & set(range(world().group.size())), options.timeout)
    if group.rank not in members:
        group = group.alone()
    by_name = {name: leaf for name, leaf in tree.leaves.items() if is_tensor(leaf)}
    if (options.source is None or tensors is not None) and not by_name and "" in tree.leaves:
        # The other ranks are waiting to hear from this one, and must raise the same error.
        peers = group if options.check else group.alone()
        peers.agree(_agreement.describe_error(_arguments.tensor_error(tensors)))
    outs = {name: leaf for name, leaf in out_tree.leaves.items() if leaf is not None}
    call = _TorchCall(None if tensors is None else by_name, patterns, outs, options, group)
    results = _run(call, tree.leaves)
    if tensors is not None:
        return tree.rebuild(results)
    return out_tree.rebuild(results) if outs.keys() == results.keys() else results.get("", results)


def _run(call: _TorchCall, others: Mapping[str, Any]) -> dict[str, Any]:
    prepared = _prepare_and_agree(call, others)
    tensors = prepared.tensors
    if not tensors:
        return {}
    if call.outs or not any(tensor.requires_grad for tensor in tensors):
        # A server may have made its weights in inference mode, and only that can write them.
        is_served = any(job.out is not None and job.out.is_inference() for job in prepared.jobs)
        with torch.inference_mode() if is_served else torch.no_grad():
            results = run_jobs(prepared.jobs, prepared.plans, tensors, call.options.timeout)
    else:
        results = _Relayout.apply(call, prepared, *tensors)
    return {job.name: result for job, result in zip(prepared.jobs, results, strict=True)}


class _Relayout(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, call: _TorchCall, prepared: _PreparedCall, *tensors: Any
    ) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.group = call.group
        ctx.options = replace(call.options, source=None, dtype=None)
        ctx.sources = {job.name: job.source.reduced() for job in prepared.jobs}
        results = run_jobs(prepared.jobs, prepared.plans, tensors, call.options.timeout)
        for result in results:
            make_differentiable(result)
        pairs = zip(tensors, results, strict=True)
        ctx.mark_non_differentiable(*(new for old, new in pairs if not old.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        given = {n: g for n, g in zip(ctx.sources, gradients, strict=True) if g is not None}
        moved = _run(_TorchCall(given, ctx.sources, {}, ctx.options, ctx.group), ctx.sources)
        # A plain tensor on a rank outside the source mesh had no part in the result.
        for name, spec in ctx.sources.items():
            if spec.device_mesh is None and ctx.group.rank not in spec.layout.mesh:
                moved.pop(name, None)
        return None, None, *map(moved.get, ctx.sources)
