"""Turns each tensor of a call into a job, and runs the jobs once the ranks have agreed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor

from steplens.sharding import _arguments
from steplens.sharding._arguments import RelayoutOptions
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import Plan, choose_cap, largest_shard, plan_relayout, resolve_dtype
from steplens.sharding._pytorch import transport
from steplens.sharding._pytorch.convert import (
    SIBLING_AXIS,
    ShardingSpec,
    from_device_mesh,
    from_local,
    ordered_placements,
    require_expressible,
    require_in_world,
    to_placements,
)
from steplens.sharding._pytorch.transport import LocalPlan, Transport
from steplens.sharding._pytorch.world import cached_in_world
from steplens.sharding._topology import Topology

# In a batch, smaller tensors gain more from sharing messages than from a collective each.
_MIN_COLLECTIVE_BYTES = 4 << 20


@dataclass(frozen=True)
class TorchJob:
    """The relayout of one PyTorch tensor."""

    name: str
    shape: Shape
    dtype: Any
    """The dtype in which the tensor travels and arrives."""
    device_type: str
    """The device type of the result."""
    source: ShardingSpec
    target: ShardingSpec
    out: Any = None

    @cached_property
    def local_shape(self) -> Shape | None:
        """The shape of this rank's result, or None if the rank is outside the target mesh."""
        return self.target.local_shape(self.shape, dist.get_rank())

    def describe(self) -> dict[str, str]:
        facts = {"shape": str(self.shape), "type": f"{self.dtype} on {self.device_type}"}
        return facts | {"source": str(self.source), "target": str(self.target)}


def local_shard(tensor: Any) -> Any:
    """This rank's shard as a plain tensor with no autograd history."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    local = local.wait() if isinstance(local, AsyncCollectiveTensor) else local
    return local.detach().resolve_conj().resolve_neg()


def plan_jobs(jobs: Sequence[TorchJob], options: RelayoutOptions) -> list[list[Plan]]:
    """For each job, a plan from each part of its source to each part of its target."""
    held_bytes = sum(
        max(largest_shard(side.layout, job.shape) for side in (job.source, job.target))
        * job.dtype.itemsize
        for job in jobs
    )
    cap = choose_cap(options.max_temp_bytes, held_bytes, 1)
    return [
        [
            _plan(job.shape, job.dtype, *pair, cap, options.topology)
            for pair in itertools.product(job.source.parts(), job.target.parts())
        ]
        for job in jobs
    ]


@cached_in_world
def _plan(
    shape: Shape, dtype: Any, source: Layout, target: Layout, cap: int, topology: Topology | None
) -> Plan:
    return plan_relayout(shape, dtype, source, target, max_temp_bytes=cap, topology=topology)


def run_jobs(
    jobs: Sequence[TorchJob], plans: list[list[Plan]], tensors: Sequence[Any], timeout: float
) -> list[Any]:
    """Runs the jobs' plans on `tensors`, and returns the result of each job."""
    rank = dist.get_rank()
    links = Transport(jobs[0].device_type, timeout)
    results = []
    point_to_point = []
    written = {_storage_address(local_shard(job.out)) for job in jobs if job.out is not None}
    for job, job_plans, tensor in zip(jobs, plans, tensors, strict=True):
        source = local_shard(tensor)
        source = source.clone() if _storage_address(source) in written else source
        target = _target_shard(job, job_plans[0], source, rank)
        results.append(target)
        sources = job.source.views(source, job.shape, rank)
        targets = job.target.views(target, job.shape, rank)
        for plan, pair in zip(job_plans, itertools.product(sources, targets), strict=True):
            # Gloo's collectives copy through buffers of their own, and are slower than its sends.
            if links.is_gloo or not _prefers_collective(plan, len(jobs)):
                point_to_point.append(LocalPlan(plan, *pair))
            elif rank in plan.source.mesh:
                transport.run_collective(LocalPlan(plan, *pair), job.source.device_mesh, links)
    links.run(point_to_point)
    for (plan, *_), target in zip(plans, results, strict=True):
        if plan.source.reduce == "avg" and (terms := plan._term_count(plan.source)) > 1:
            target.div_(terms)
    return [_wrap_result(job, target) for job, target in zip(jobs, results, strict=True)]


def _prefers_collective(plan: Plan, jobs: int) -> bool:
    size = largest_shard(plan.source, plan.shape) * plan.element_bytes
    is_large = jobs == 1 or size >= _MIN_COLLECTIVE_BYTES
    has_groups = SIBLING_AXIS not in plan.source.mesh.axis_names
    return has_groups and is_large and transport.has_collective(plan)


def _storage_address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _target_shard(job: TorchJob, plan: Plan, source: Any, rank: int) -> Any:
    """The tensor that receives this rank's result. It is `source` if nothing has to change."""
    if (shape := job.local_shape) is None:
        return torch.empty(0, dtype=job.dtype, device=job.device_type)
    if job.out is not None:
        target = local_shard(job.out)
    elif source.shape == shape and _is_in_place(job, plan, source, rank):
        return source
    else:
        target = transport.allocate(shape, job.dtype, job.device_type)
    return target.zero_() if plan._term_count(plan.target) > 1 else target


def _is_in_place(job: TorchJob, plan: Plan, source: Any, rank: int) -> bool:
    return (
        rank in plan.source.mesh
        and (source.dtype, source.device.type) == (job.dtype, job.device_type)
        and source.is_contiguous()
        and job.source.stripes == job.target.stripes == 1
        and plan._term_count(plan.source) == plan._term_count(plan.target) == 1
        and plan.source._box(job.shape, rank) == plan.target._box(job.shape, rank)
    )


def _wrap_result(job: TorchJob, local: Any) -> Any:
    if job.out is not None:
        torch.autograd.graph.increment_version(job.out)
        return job.out
    if job.target.device_mesh is None:
        return local
    return from_local(local, job.target.device_mesh, job.target.placements, job.shape)


@dataclass(frozen=True)
class Operand:
    """A tensor to be moved, and where it lies. On a rank that passed none, `tensor` is empty."""

    tensor: Any
    shape: Shape
    spec: ShardingSpec

    def describe(self) -> list[Any]:
        tensor = self.tensor
        facts = [str(self.spec), str(tensor.dtype), tensor.device.type, tensor.requires_grad]
        return [self.shape, *facts]

    @classmethod
    def from_description(cls, description: list[Any]) -> "Operand":
        shape, spec, dtype, device, requires_grad = description
        empty = torch.empty(0, dtype=torch_dtype(dtype), device=device, requires_grad=requires_grad)
        return cls(empty, tuple(shape), ShardingSpec.parse(spec))


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def mesh_of(value: object) -> Mesh | None:
    if isinstance(value, DTensor):
        return from_device_mesh(value.device_mesh)
    value = value.layout if isinstance(value, ShardingSpec) else value
    return value.mesh if isinstance(value, Layout) else value if isinstance(value, Mesh) else None


def cache_key(value: Any) -> object:
    """A key that is equal for tensors or targets that give the same job, or None if unknown."""
    if isinstance(value, Layout | Mesh | ShardingSpec):
        origin = getattr(mesh_of(value), "_origin", None)
        return value, id(getattr(value, "device_mesh", None)), id(origin)
    if not isinstance(value, torch.Tensor):
        return None
    facts = (value.shape, value.dtype, value.device, value.layout, value.requires_grad)
    if not isinstance(value, DTensor):
        return facts
    mesh = value.device_mesh
    return *facts, mesh, id(mesh), ordered_placements(value), value._local_tensor.shape


def torch_dtype(dtype: Any) -> Any:
    resolved = getattr(torch, resolve_dtype(dtype)[0], None)
    if not isinstance(resolved, torch.dtype):
        raise ShardingTypeError(f"PyTorch has no type {dtype!r}; use one such as torch.bfloat16")
    return resolved


def read_operand(value: Any, wanted: Any, holders: set[int], options: RelayoutOptions) -> Operand:
    """Checks a tensor. A plain one is whole on every rank of `source`, or else of its target."""
    try:
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    except (TypeError, ValueError):
        raise ShardingTypeError(f"PyTorch takes no NumPy {value.dtype}; pass a tensor") from None
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ShardingError("only dense tensors with values can move, not meta or sparse ones")
    if isinstance(tensor, DTensor):
        return Operand(tensor, tuple(tensor.shape), ShardingSpec.of(tensor, holders))
    everyone = Mesh({"ranks": -1}, sorted(holders)) if isinstance(wanted, torch.Tensor) else None
    if (mesh := options.source or mesh_of(wanted) or everyone) is None:
        raise _arguments.target_error(wanted)
    return Operand(tensor, tuple(tensor.shape), ShardingSpec(Layout.replicated(mesh, tensor.ndim)))


def build_job(
    name: str, operand: Operand, wanted: Any, out: Any, holders: set[int], options: RelayoutOptions
) -> TorchJob:
    """Chooses the dtype and the target of one tensor, and refuses what cannot work."""
    dtype = operand.tensor.dtype
    source = operand.spec
    require_in_world(source.layout.mesh)
    _require_shard(local_shard(operand.tensor), source, operand.shape, "its shard")
    is_castable = dtype.is_floating_point and not _arguments.keeps_dtype(name, dtype.itemsize)
    if options.dtype is not None and is_castable:
        old_bytes = dtype.itemsize
        dtype = torch_dtype(_arguments.cast_dtype_name(options.dtype))
        _arguments.require_uncast_terms(source.layout, old_bytes, dtype.itemsize)
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if source.layout.partial and (is_float8 or (is_integer and source.layout.reduce == "avg")):
        raise ShardingError(f"{dtype} terms have no {source.layout.reduce}; use a wider float type")
    target = _target_spec(operand, wanted, holders)
    require_in_world(target.layout.mesh)
    origin = target.layout.mesh._origin if target.device_mesh is None else target.device_mesh
    device_type = getattr(origin, "device_type", operand.tensor.device.type)
    job = TorchJob(name, operand.shape, dtype, device_type, source, target, out)
    if out is not None:
        _require_fitting_out(job)
    elif target.placements and target.device_mesh is None:
        require_expressible(target.layout, operand.shape)
    return job


def _target_spec(operand: Operand, wanted: Any, holders: set[int]) -> ShardingSpec:
    """The target's spec. Any DeviceMesh that it still lacks is added after the ranks agree."""
    source = operand.spec.layout
    if isinstance(wanted, ShardingSpec):
        return wanted
    if isinstance(wanted, torch.Tensor):
        _arguments.require_same_shape(operand.shape, wanted.shape)
        if isinstance(wanted, DTensor):
            return ShardingSpec.of(wanted, holders).reduced()
        return ShardingSpec(Layout.replicated(source.mesh, source.rank))
    if not isinstance(wanted, Layout | Mesh):
        raise _arguments.target_error(wanted)
    layout = _arguments.resolve_target(source, wanted, operand.shape)
    if layout.mesh == source.mesh and not isinstance(layout.mesh._origin, DeviceMesh):
        layout = layout._replace(mesh=source.mesh)
    return ShardingSpec(layout, placements=to_placements(layout))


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
