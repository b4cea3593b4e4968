"""Reads one rank's arguments into jobs, and refuses what cannot work."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor

from steplens.sharding._call import Options, not_a_target, require_same_shape, require_uncast_terms
from steplens.sharding._dtypes import float_name, keeps_dtype, read_dtype
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout
from steplens.sharding._mesh import Mesh
from steplens.sharding._pytorch import convert
from steplens.sharding._pytorch.moving import Job, local_of
from steplens.sharding._pytorch.placing import Placing
from steplens.sharding._splits import Shape


@dataclass(frozen=True)
class Held:
    """A tensor as its holders describe it. On a rank that passed none, `tensor` is empty."""

    tensor: Any
    shape: Shape
    placing: Placing

    def describe(self) -> list[Any]:
        tensor = self.tensor
        facts = [str(self.placing), str(tensor.dtype), tensor.device.type, tensor.requires_grad]
        return [self.shape, *facts]

    @classmethod
    def heard_of(cls, description: list[Any]) -> "Held":
        shape, placing, dtype, device, requires_grad = description
        empty = torch.empty(0, dtype=torch_dtype(dtype), device=device, requires_grad=requires_grad)
        return cls(empty, tuple(shape), Placing.parse(placing))


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def mesh_of(value: object) -> Mesh | None:
    if isinstance(value, DTensor):
        return convert.read_mesh(value.device_mesh)
    value = value.layout if isinstance(value, Placing) else value
    return value.mesh if isinstance(value, Layout) else value if isinstance(value, Mesh) else None


def signature_of(value: Any) -> object:
    """Equal for tensors or targets that give the same job. None where that cannot be told."""
    if isinstance(value, Layout | Mesh | Placing):
        return (
            value,
            id(getattr(value, "device_mesh", None)),
            id(getattr(mesh_of(value), "_origin", None)),
        )
    if not isinstance(value, torch.Tensor):
        return None
    facts = (value.shape, value.dtype, value.device, value.layout, value.requires_grad)
    if not isinstance(value, DTensor):
        return facts
    return (
        *facts,
        value.device_mesh,
        id(value.device_mesh),
        convert.ordered_placements(value),
        value._local_tensor.shape,
    )


def torch_dtype(dtype: Any) -> Any:
    found = getattr(torch, read_dtype(dtype)[0], None)
    if not isinstance(found, torch.dtype):
        raise ShardingTypeError(f"PyTorch has no type {dtype!r}; use one such as torch.bfloat16")
    return found


def read_held(value: Any, wanted: Any, holders: set[int], options: Options) -> Held:
    """A plain tensor is whole on every rank of `source`, or else of its target."""
    try:
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    except (TypeError, ValueError):
        raise ShardingTypeError(f"PyTorch takes no NumPy {value.dtype}; pass a tensor") from None
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ShardingError("only dense tensors with values can move, not meta or sparse ones")
    if isinstance(tensor, DTensor):
        return Held(tensor, tuple(tensor.shape), Placing.of(tensor, holders))
    everyone = Mesh({"ranks": -1}, sorted(holders)) if isinstance(wanted, torch.Tensor) else None
    if (mesh := options.source or mesh_of(wanted) or everyone) is None:
        raise not_a_target(wanted)
    return Held(tensor, tuple(tensor.shape), Placing(Layout.replicated(mesh, tensor.ndim)))


def job_of(
    name: str, held: Held, wanted: Any, out: Any, holders: set[int], options: Options
) -> Job:
    dtype, source = held.tensor.dtype, held.placing
    convert.require_in_world(source.layout.mesh)
    _require_shard(local_of(held.tensor), source, held.shape, "its shard")
    is_castable = dtype.is_floating_point and not keeps_dtype(name, dtype.itemsize)
    if options.dtype is not None and is_castable:
        dtype = torch_dtype(float_name(options.dtype))
        require_uncast_terms(source.layout, held.tensor.dtype.itemsize, dtype.itemsize)
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if source.layout.partial and (is_float8 or (is_whole and source.layout.reduce == "avg")):
        raise ShardingError(f"{dtype} terms have no {source.layout.reduce}; use a wider float type")
    target = _target_of(held, wanted, holders)
    convert.require_in_world(target.layout.mesh)
    origin = target.layout.mesh._origin if target.device_mesh is None else target.device_mesh
    device_type = getattr(origin, "device_type", held.tensor.device.type)
    job = Job(name, held.shape, dtype, device_type, source, target, out)
    if out is not None:
        _require_fitting_out(job)
    elif target.placements and target.device_mesh is None:
        convert.require_expressible(target.layout, held.shape)
    return job


def _target_of(held: Held, wanted: Any, holders: set[int]) -> Placing:
    """One with placements but no DeviceMesh gets that once the ranks have agreed."""
    source = held.placing.layout
    if isinstance(wanted, Placing):
        return wanted
    if isinstance(wanted, torch.Tensor):
        require_same_shape(held.shape, wanted.shape)
        if isinstance(wanted, DTensor):
            return Placing.of(wanted, holders).reduced()
        return Placing(Layout.replicated(source.mesh, source.rank))
    if not isinstance(wanted, Layout | Mesh):
        raise not_a_target(wanted)
    layout = source._on(wanted) if isinstance(wanted, Mesh) else wanted
    layout._require_rank(held.shape)
    layout = layout._matched(source)
    if layout.mesh == source.mesh and not isinstance(layout.mesh._origin, DeviceMesh):
        layout = layout._with(mesh=source.mesh)
    return Placing(layout, placements=convert.placements_of(layout))


def _require_shard(local: Any, placing: Placing, shape: Shape, what: str) -> None:
    expected = placing.local_shape(shape, dist.get_rank())
    if expected is not None and tuple(local.shape) != expected:
        raise ShardingError(
            f"{what} has shape {tuple(local.shape)}, but {placing} gives this rank {expected} "
            f"of {shape}; cut shards as layout.slices does"
        )


def _require_fitting_out(job: Job) -> None:
    if not isinstance(job.out, torch.Tensor) or job.out.is_meta:
        raise ShardingTypeError(f"`out` must hold tensors with memory, not {job.out!r}")
    if job.out.dtype != job.dtype:
        raise ShardingError(
            f"`out` is {job.out.dtype}, but {job.dtype} arrives; pass dtype= on every rank"
        )
    if isinstance(job.out, DTensor):
        theirs, ours = Placing.of(job.out, set(job.target.layout.mesh.devices)), job.target
        if tuple(job.out.shape) != job.shape or _positions(theirs) != _positions(ours):
            raise ShardingError(
                f"`out` is {tuple(job.out.shape)} as {theirs}, but {job.shape} arrives as {ours}"
            )
    _require_shard(local_of(job.out), job.target, job.shape, "`out`")


def _positions(placing: Placing) -> tuple[Any, ...]:
    """What a placing means, whatever its axes are called."""
    layout = placing.layout
    counts = [layout.num_shards(dim) for dim in range(layout.rank)]
    holders = np.sort(layout._holders()).tolist()
    return counts, holders, layout.reduce, placing.stripes, placing.striped_dim
