"""Everything that differs between the supported versions of PyTorch.

Import it only where PyTorch is in use. Names that have moved are attributes of this module, and
are imported on first use. Features are tested for where possible, since vendors' builds lie
between releases.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FunctionType
from typing import Any

from steplens.core.versions import parse_version, require_supported

torch: Any = import_module("torch")
require_supported("torch")
_VERSION = parse_version(torch.__version__) or (3, 0)

# DTensor became public in 2.5.
_TENSOR = "torch.distributed.tensor"
_OLD_TENSOR = "torch.distributed._tensor"
_LOCATIONS = {
    **{
        name: (f"{_TENSOR}:{name}", f"{_OLD_TENSOR}:{name}")
        for name in ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor")
    },
    "DeviceMesh": ("torch.distributed.device_mesh:DeviceMesh",),
    "StridedShard": (f"{_TENSOR}.placement_types:_StridedShard",),
    "ShardingPropagator": (
        f"{_TENSOR}._sharding_prop:ShardingPropagator",
        f"{_OLD_TENSOR}._sharding_prop:ShardingPropagator",
    ),
    "fully_shard": (
        "torch.distributed.fsdp:fully_shard",
        "torch.distributed._composable.fsdp:fully_shard",
    ),
}

CHUNKS_STRIDES_IN_TURN = _VERSION >= (2, 10)
"""Whether DTensor's operations cut an uneven strided shard as FSDP2 does: one axis at a time."""


def __getattr__(name: str) -> Any:
    """A name from `_LOCATIONS`, or None if this version has no such thing."""
    if name not in _LOCATIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = next(_found_at(_LOCATIONS[name]), None)
    return found


def _found_at(locations: tuple[str, ...]) -> Iterator[Any]:
    for location in locations:
        module, _, name = location.partition(":")
        with suppress(ImportError, AttributeError):
            yield getattr(import_module(module), name)


def accelerator_type() -> str | None:
    """The type of the devices that are present beside the CPU, such as `cuda`."""
    if not hasattr(torch, "accelerator"):
        return "cuda" if torch.cuda.is_available() else None
    is_present = torch.accelerator.is_available()
    return str(torch.accelerator.current_accelerator().type) if is_present else None


def aten_op(name: str) -> Any:
    """An op that older versions lack, or None."""
    return getattr(torch.ops.aten, name, None)


def is_reduction(op: Any) -> bool:
    if hasattr(torch.Tag, "reduction"):
        return torch.Tag.reduction in op.tags
    return op._opname in ("aminmax", "count_nonzero", "nansum", "prod", "std_mean")


def uses_tf32(kind: str) -> bool:
    """Whether a GPU takes TF32 for a `convolution`, a `recurrent` layer or another product."""
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if not hasattr(cudnn, "conv"):
        return bool((cudnn if kind in ("convolution", "recurrent") else matmul).allow_tf32)
    library = {"convolution": cudnn.conv, "recurrent": cudnn.rnn}.get(kind, matmul)
    return bool(library.fp32_precision == "tf32")


def is_async_collective(arguments: dict[str, Any]) -> bool:
    """Whether the `c10d` op that is being dispatched was called with `async_op=True`."""
    if "async_op" in arguments:
        return bool(arguments["async_op"])
    # Before 2.8, only the Python function that called the op knows.
    c10d = vars(torch.distributed.distributed_c10d)
    callers = (f.f_locals for f, _ in traceback.walk_stack(sys._getframe()) if f.f_globals is c10d)
    return bool(next((names["async_op"] for names in callers if "async_op" in names), True))


def finished_collective(op: Any, args: tuple[Any, ...]) -> Any:
    """What a `c10d` op returns, for the versions in which fake tensors cannot run one."""
    done = torch.futures.Future()
    done.set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if len(op._schema.returns) == 2 else work


def shape_propagation_method() -> str:
    """The method of `ShardingPropagator` that runs an op on whole tensors to find its shapes."""
    name = "_propagate_tensor_meta"
    uncached = f"{name}_non_cached"
    return uncached if hasattr(__getattr__("ShardingPropagator"), uncached) else name


class _TorchWithCpuStreams:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, "cpu" if name == "cuda" else name)


@contextmanager
def fsdp_on_cpu_streams() -> Iterator[None]:
    """Before 2.6, FSDP2 makes CUDA's streams and events whatever its mesh's device is."""
    package = __getattr__("fully_shard").__module__.rpartition(".")[0]
    loaded = (module for name, module in list(sys.modules.items()) if name.startswith(package))
    modules = [m for m in loaded if "_composable" in package and hasattr(m, "torch")]
    try:
        for module in modules:
            vars(module)["torch"] = _TorchWithCpuStreams()
        yield
    finally:
        for module in modules:
            vars(module)["torch"] = torch


def flat_collective(kind: str) -> Any:
    """The function for an `all_gather`, `reduce_scatter` or `all_to_all` of one tensor each way."""
    old_names = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    dist = torch.distributed
    return getattr(dist, f"{kind}_single", None) or getattr(dist, old_names[kind])


def new_unsorted_group(ranks: list[int]) -> Any:
    """Like `new_group`, but the group's ranks keep this order."""
    c10d = torch.distributed.distributed_c10d
    if "sort_ranks" in inspect.signature(c10d.new_group).parameters:
        return c10d.new_group(ranks, sort_ranks=False)
    # That option only skips one call of `sorted`. So does this private copy of the function.
    create = c10d._new_group_with_tag
    names = create.__globals__ | {"sorted": list}
    return FunctionType(create.__code__, names, argdefs=create.__defaults__)(ranks)


def root_mesh_ranks(device_mesh: Any) -> list[int]:
    """The ranks, in row-major order, of the mesh from which this one was sliced, or its own."""
    if (ranks := getattr(device_mesh, "_rank_map", None)) is None:
        meshes = torch.distributed.device_mesh._mesh_resources
        find_root = getattr(meshes, "get_root_mesh", None) or meshes.get_parent_mesh
        ranks = (find_root(device_mesh) or device_mesh).mesh
    return list(ranks.flatten().tolist())


def has_misordered_fsdp_shards(device_mesh: Any) -> bool:
    """Whether FSDP2 has sharded tensor-parallel weights on this mesh, and hidden their order.

    Without `StridedShard`, it labels rows that were cut by the second axis first as if they had
    been cut by the first.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    if registry is None or __getattr__("StridedShard"):
        return False
    groups = (
        getattr(s, "_fsdp_param_group", None) for s in registry._module_state_mapping.values()
    )
    params = (param for group in groups if group for param in group.fsdp_params)
    return any(param.is_dtensor and param._spmd_mesh == device_mesh for param in params)
