"""`relayout` for PyTorch: find who takes part, agree with them, and move, under autograd."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_flatten_with_path

from steplens.core.torch_compat import DeviceMesh, DTensor
from steplens.sharding import _calls
from steplens.sharding._calls import Answers, NamedLeaves, RelayoutOptions, StoreGroup
from steplens.sharding._errors import INPUT_ERRORS, ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan, resolve_dtype
from steplens.sharding._pytorch import convert
from steplens.sharding._pytorch.convert import ShardingSpec
from steplens.sharding._pytorch.runtime import store_group, world
from steplens.sharding._pytorch.transport import TorchJob, local_shard, plan_jobs, run_jobs

_MAX_CACHED_CALLS = 256


@dataclass(frozen=True)
class _Operand:
    """A tensor to be moved, and where it lies. On a rank that passed none, `tensor` is empty."""

    tensor: Any
    shape: Shape
    spec: ShardingSpec

    def describe(self) -> list[Any]:
        tensor = self.tensor
        facts = [str(self.spec), str(tensor.dtype), tensor.device.type, tensor.requires_grad]
        return [self.shape, *facts]

    @classmethod
    def from_description(cls, description: list[Any]) -> "_Operand":
        shape, spec, dtype, device, needs_grad = description
        empty = torch.empty(0, dtype=_torch_dtype(dtype), device=device, requires_grad=needs_grad)
        return cls(empty, tuple(shape), ShardingSpec.parse(spec))


def _mesh_of(value: object) -> Mesh | None:
    if isinstance(value, DTensor):
        return convert.from_device_mesh(value.device_mesh)
    value = value.layout if isinstance(value, ShardingSpec) else value
    return value.mesh if isinstance(value, Layout) else value if isinstance(value, Mesh) else None


def _cache_key(value: Any) -> object:
    """A key that is equal for tensors or targets that give the same job, or None if unknown."""
    if isinstance(value, Layout | Mesh | ShardingSpec):
        origin = getattr(_mesh_of(value), "_origin", None)
        return value, id(getattr(value, "device_mesh", None)), id(origin)
    if not isinstance(value, torch.Tensor):
        return None
    facts = (value.shape, value.dtype, value.device, value.layout, value.requires_grad)
    if not isinstance(value, DTensor):
        return facts
    mesh = value.device_mesh
    return *facts, mesh, id(mesh), convert.ordered_placements(value), value._local_tensor.shape


def _torch_dtype(dtype: Any) -> Any:
    resolved = getattr(torch, resolve_dtype(dtype)[0], None)
    if not isinstance(resolved, torch.dtype):
        raise ShardingTypeError(f"PyTorch has no type {dtype!r}; use one such as torch.bfloat16")
    return resolved


def _read_operand(value: Any, wanted: Any, holders: set[int], options: RelayoutOptions) -> _Operand:
    """Checks a tensor. A plain one is whole on every rank of `source`, or else of its target."""
    try:
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    except (TypeError, ValueError):
        raise ShardingTypeError(f"PyTorch takes no NumPy {value.dtype}; pass a tensor") from None
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ShardingError("only dense tensors with values can move, not meta or sparse ones")
    if isinstance(tensor, DTensor):
        return _Operand(tensor, tuple(tensor.shape), ShardingSpec.of(tensor, holders))
    everyone = Mesh({"ranks": -1}, sorted(holders)) if isinstance(wanted, torch.Tensor) else None
    if (mesh := options.source or _mesh_of(wanted) or everyone) is None:
        raise _calls.target_error(wanted)
    return _Operand(tensor, tuple(tensor.shape), ShardingSpec(Layout.replicated(mesh, tensor.ndim)))


def _build_job(
    name: str, operand: _Operand, wanted: Any, out: Any, holders: set[int], options: RelayoutOptions
) -> TorchJob:
    """Chooses the dtype and the target of one tensor, and refuses what cannot work."""
    dtype = operand.tensor.dtype
    source = operand.spec
    convert.require_in_world(source.layout.mesh)
    _require_shard(local_shard(operand.tensor), source, operand.shape, "its shard")
    is_castable = dtype.is_floating_point and not _calls.keeps_dtype(name, dtype.itemsize)
    if options.dtype is not None and is_castable:
        old_bytes = dtype.itemsize
        dtype = _torch_dtype(_calls.cast_dtype_name(options.dtype))
        _calls.require_uncast_terms(source.layout, old_bytes, dtype.itemsize)
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if source.layout.partial and (is_float8 or (is_integer and source.layout.reduce == "avg")):
        raise ShardingError(f"{dtype} terms have no {source.layout.reduce}; use a wider float type")
    target = _target_spec(operand, wanted, holders)
    convert.require_in_world(target.layout.mesh)
    origin = target.layout.mesh._origin if target.device_mesh is None else target.device_mesh
    device_type = getattr(origin, "device_type", operand.tensor.device.type)
    job = TorchJob(name, operand.shape, dtype, device_type, source, target, out)
    if out is not None:
        _require_fitting_out(job)
    elif target.placements and target.device_mesh is None:
        convert.require_usable(target.layout, operand.shape)
    return job


def _target_spec(operand: _Operand, wanted: Any, holders: set[int]) -> ShardingSpec:
    """The target's spec. Any DeviceMesh that it still lacks is added after the ranks agree."""
    source = operand.spec.layout
    if isinstance(wanted, ShardingSpec):
        return wanted
    if isinstance(wanted, torch.Tensor):
        _calls.require_same_shape(operand.shape, wanted.shape)
        if isinstance(wanted, DTensor):
            return ShardingSpec.of(wanted, holders).reduced()
        return ShardingSpec(Layout.replicated(source.mesh, source.rank))
    if not isinstance(wanted, Layout | Mesh):
        raise _calls.target_error(wanted)
    layout = _calls.resolve_target(source, wanted, operand.shape)
    if layout.mesh == source.mesh and not isinstance(layout.mesh._origin, DeviceMesh):
        layout = layout._replace(mesh=source.mesh)
    return ShardingSpec(layout, placements=convert.to_placements(layout))


def _require_shard(local: Any, spec: ShardingSpec, shape: Shape, what: str) -> None:
    expected = spec.local_shape(shape, dist.get_rank())
    if expected is not None and tuple(local.shape) != expected:
        raise ShardingError(
            f"{what} has shape {tuple(local.shape)}, but {spec} gives this rank {expected} "
            f"of {shape}; cut shards as layout.slices does"
        )


def _require_fitting_out(job: TorchJob) -> None:
    if not isinstance(job.out, torch.Tensor) or job.out.is_meta:
        raise ShardingTypeError(f"`out` must hold tensors with memory, not {job.out!r}")
    if job.out.dtype != job.dtype:
        raise ShardingError(
            f"`out` is {job.out.dtype}, but {job.dtype} arrives; pass dtype= on every rank"
        )
    if isinstance(job.out, DTensor):
        actual = ShardingSpec.of(job.out, set(job.target.layout.mesh.devices))
        wanted = job.target
        if tuple(job.out.shape) != job.shape or _assignment(actual) != _assignment(wanted):
            raise ShardingError(
                f"`out` is {tuple(job.out.shape)} as {actual}, but {job.shape} arrives as {wanted}"
            )
    _require_shard(local_shard(job.out), job.target, job.shape, "`out`")


def _assignment(spec: ShardingSpec) -> tuple[Any, ...]:
    """Which devices hold which shard under a spec, whatever its axes are called."""
    layout = spec.layout
    counts = [layout.num_shards(dim) for dim in range(layout.rank)]
    holders = np.sort(layout._holders()).tolist()
    return counts, holders, layout.reduce, spec.stripes, spec.striped_dim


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

    def run(self, tensors: Sequence[Any], call: _TorchCall) -> list[Any]:
        return run_jobs(self.jobs, self.plans, tensors, call.group.members, call.options.timeout)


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
    _calls.raise_peer_error(answers)
    if any(answer is None for answer, _ in answers):
        sender = next((answer for answer, _ in answers if answer and "held" in answer), None)
        if sender is None:
            raise ShardingError(f"no rank passed tensors; those of {options.source} must")
        if call.tensors is None:
            prepared, description = _try_prepare(call, sender["held"], sender["others"])
        answers = group.gather(description)
    _calls.require_agreement(answers)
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
        return None, _calls.describe_error(error)
    jobs = prepared.jobs
    description = _calls.describe_call({job.name: job.describe() for job in jobs}, call.options)
    completed = list(map(_with_device_mesh, jobs))
    lacking = filter(_needs_device_mesh, completed)
    description["lacks"] = sorted({(str(j.target.layout.mesh), j.device_type) for j in lacking})
    if call.options.source is not None:
        pairs = zip(jobs, prepared.tensors, strict=True)
        description["held"] = {j.name: _Operand(t, j.shape, j.source).describe() for j, t in pairs}
        description["others"] = sorted(others)
    if key is not None and not description["lacks"]:
        if len(cache) >= _MAX_CACHED_CALLS:
            cache.clear()
        cache[key] = _PreparedCall([], completed, prepared.plans), description
    return prepared, description


def _call_key(call: _TorchCall, others: Iterable[str]) -> object:
    """A cache key for the prepared call, which a training loop repeats every step, or None."""
    if call.tensors is None or call.outs:
        return None
    parts = [*call.tensors.items(), *call.targets.items()]
    keys = tuple((name, _cache_key(value)) for name, value in parts)
    is_known = all(key is not None for _, key in keys)
    is_plain = isinstance(call.options.max_temp_bytes, int | None)
    options = replace(call.options, dtype=str(call.options.dtype))
    return (keys, tuple(others), options, call.group.members) if is_known and is_plain else None


def _prepare(call: _TorchCall, described: Mapping[str, Any] | None, others: Any) -> _PreparedCall:
    options = call.options
    tensors = call.tensors or {}
    names = sorted(tensors if described is None else described)
    _calls.require_all_used([*names, *others], call.targets)
    if unknown := call.outs.keys() - {*names, *others}:
        raise ShardingError(f"`out` has {min(unknown)!r}, which no rank sends; leave it out")
    holders = set(call.group.members if options.source is None else options.source.devices)
    inputs = []
    jobs = []
    for name, wanted in _calls.choose_targets(names, call.targets).items():
        with _calls.naming_errors(name):
            if described is None:
                operand = _read_operand(tensors[name], wanted, holders, options)
            else:
                operand = _Operand.from_description(described[name])
                if call.group.rank in operand.spec.layout.mesh:
                    raise ShardingError(f"it passed None, but holds a shard of {operand.spec}")
            inputs.append(operand.tensor)
            jobs.append(_build_job(name, operand, wanted, call.outs.get(name), holders, options))
    return _PreparedCall(inputs, jobs, plan_jobs(jobs, options))


def _needs_device_mesh(job: TorchJob) -> bool:
    return job.out is None and bool(job.target.placements) and job.target.device_mesh is None


def _make_device_meshes(answers: Answers, group: StoreGroup | None) -> None:
    lacking = {tuple(pair) for description, _ in answers for pair in description["lacks"]}
    for mesh, device_type in sorted(lacking):
        if group is None or len(group.members) < dist.get_world_size():
            raise ShardingError(
                f"the mesh {mesh} has no process groups yet, and making them takes the whole "
                "world; call its to_device_mesh() on every rank first"
            )
        convert.new_device_mesh(Mesh(mesh), device_type)


def _with_device_mesh(job: TorchJob) -> TorchJob:
    if not _needs_device_mesh(job):
        return job
    device_mesh = convert.known_device_mesh(job.target.layout.mesh, job.device_type)
    return replace(job, target=replace(job.target, device_mesh=device_mesh))


def relayout(tensors: Any, targets: Any, out: Any, options: RelayoutOptions) -> Any:
    tree, out_tree = (NamedLeaves(nested, tree_flatten_with_path) for nested in (tensors, out))
    patterns = _calls.flatten_targets(targets, tree_flatten_with_path)
    values = [*tree.leaves.values(), *patterns.values(), options.source]
    members = {rank for mesh in set(map(_mesh_of, values)) if mesh for rank in mesh.devices}
    group = store_group(members & set(range(world().group.size())), options.timeout)
    if group.rank not in members:
        group = group.alone()
    by_name = {n: x for n, x in tree.leaves.items() if isinstance(x, torch.Tensor | np.ndarray)}
    if (options.source is None or tensors is not None) and not by_name and "" in tree.leaves:
        # The other ranks are waiting to hear from this one, and must raise the same error.
        peers = group if options.check else group.alone()
        peers.agree(_calls.describe_error(_calls.tensor_error(tensors)))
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
            results = prepared.run(tensors, call)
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
        results = prepared.run(tensors, call)
        for result in results:
            convert.make_differentiable(result)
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
