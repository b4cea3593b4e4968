"""The life cycle of the runtime that holds the devices, and the operations on its tensors."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from steplens.core.errors import SteplensWarning
from steplens.core.launchers import find_launch
from steplens.sharding._calls import DEFAULT_TIMEOUT_S, RelayoutOptions, check_timeout
from steplens.sharding._errors import ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, check_shape
from steplens.sharding._mesh import Axes, Mesh
from steplens.sharding._topology import Topology
from steplens.sharding.frameworks import Framework, backend, framework_of, has_torch_group


@dataclass(frozen=True)
class InitOptions:
    """The arguments of `initialize_system`. None leaves a choice to the environment."""

    device_type: str | None
    address: str | None
    rank: int | None
    world_size: int | None
    timeout: float


class Rendezvous(NamedTuple):
    host: str
    port: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class Runtime:
    """A PyTorch or JAX runtime that has been started or joined."""

    framework: Framework
    device_type: str
    rank: int
    world_size: int
    topology: Topology
    """The topology that was detected. Its devices are in the order of their processes."""
    stop: Callable[[], None] | None
    """Shuts the runtime down. None if the job started it, and so must stop it itself."""
    is_alive: Callable[[], bool]


@dataclass
class _SystemState:
    runtime: Runtime | None = None
    topology: Topology | None = None


_STATE = _SystemState()
_LOCK = threading.RLock()


def initialize_system(
    framework: Framework,
    *,
    device_type: str | None = None,
    address: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> list[int]:
    """Starts or joins the runtime of `"torch"` or `"jax"`, and returns all device ids.

    Every process calls it. Without `address` (`host:port` of rank 0), `rank` and `world_size` it
    takes them from the launcher's variables, or else runs alone. A TPU is used only with JAX and
    `device_type="tpu"`. Calling it again changes nothing.
    """
    if framework not in get_args(Framework):
        raise ShardingError(f"{framework!r} is no framework here; use 'torch' or 'jax'")
    if framework == "torch" and device_type == "tpu":
        raise ShardingError("TPUs go through JAX; use initialize_system('jax', device_type='tpu')")
    start = InitOptions(device_type, address, rank, world_size, check_timeout(timeout))
    with _LOCK:
        runtime = _STATE.runtime = current_runtime() or backend(framework, "runtime").start(start)
        for name, wanted in {"framework": framework, **vars(start)}.items():
            if wanted is not None and (actual := getattr(runtime, name, wanted)) != wanted:
                raise ShardingError(
                    f"the system runs with {name}={actual!r}, not {wanted!r}; shut it down first"
                )
        return list(runtime.topology.devices)


def set_topology(topology: Topology | bytes | None) -> None:
    """Replaces the topology that was found, for new meshes and relayouts. None restores that.

    Bytes are a serialized TPU `TopologyProto`, whose tasks are the processes in order. Set the
    same topology on every rank.
    """
    with _LOCK:
        runtime = current_runtime()
        ids = runtime.topology.devices if runtime else ()
        if topology is not None and not isinstance(topology, Topology):
            topology = Topology.from_bytes(topology)
            if len(ids) == len(topology.devices):
                topology = replace(topology, devices=ids)
        if topology and ids:
            if len(ids) != len(topology.devices):
                raise ShardingError(f"{topology!r} does not fit the system's {len(ids)} devices")
            topology._rows_of(np.array(ids))
        _STATE.topology = topology


def get_topology() -> Topology | None:
    """The topology from `set_topology`, or else the one that `initialize_system` detected."""
    runtime = current_runtime()
    return _STATE.topology or (runtime.topology if runtime else None)


def create_mesh(axes: Axes, busiest: str | Sequence[str] = (), name: str = "") -> Mesh:
    """Lays out a mesh on the system's topology, as `Topology.mesh` does."""
    if (topology := get_topology()) is None:
        raise ShardingError("no topology is known; call initialize_system or set_topology first")
    return topology.mesh(axes, busiest, name)


def shutdown_system() -> bool:
    """Stops what `initialize_system` started, and forgets the topology. It may be repeated.

    If the teardown fails, this warns and returns False.
    """
    with _LOCK:
        runtime = current_runtime()
        _STATE.runtime = _STATE.topology = None
        try:
            if runtime and runtime.stop:
                runtime.stop()
        except RuntimeError as error:
            warnings.warn(f"the runtime did not stop cleanly: {error}", SteplensWarning, 2)
            return False
        return True


def current_runtime() -> Runtime | None:
    """The runtime that `initialize_system` started, unless the job has stopped it since."""
    runtime = _STATE.runtime
    return runtime if runtime and runtime.is_alive() else None


def find_rendezvous(options: InitOptions, variables: Sequence[str | None]) -> Rendezvous | None:
    """Where and as whom to join the job, or None if this process runs alone.

    An address, rank or world size that was not given comes from `variables`, which has the
    framework's own, or else from the launcher.
    """
    if options.world_size == 1 and options.address is None and not options.rank:
        return None
    launch = find_launch()
    # An index alone may as well number jobs that have nothing to do with each other.
    if launch and not (launch.world_size or options.world_size):
        launch = None
    given = (options.address, options.rank, options.world_size)
    launched = (launch.address, launch.rank, launch.world_size) if launch else (None,) * 3
    address, rank, size = (
        next((value for value in choices if value is not None), None)
        for choices in zip(given, variables, launched, strict=True)
    )
    is_alone = str(size or 1) == "1" and str(rank or 0) == "0"
    if is_alone and options.address is None and variables[0] is None:
        return None
    if launch and address is None:
        raise ShardingError(
            f"{launch.launcher} started {size} processes, but gave them no address to meet at; set "
            "MASTER_ADDR and MASTER_PORT to rank 0's host and a free port, or pass world_size=1"
        )
    host, _, port = str(address).rpartition(":")
    numbers = [int(str(n)) if str(n).isdecimal() else -1 for n in (port, rank, size)]
    if not (host and 0 < numbers[0] < 65536 and 0 <= numbers[1] < numbers[2]):
        raise ShardingError(
            f"cannot join with address={address!r}, rank={rank!r} and world_size={size!r}; "
            "give host:port of rank 0, and a rank from 0 that is below the world size"
        )
    return Rendezvous(host, *numbers)


def local_rank(default: int) -> int:
    """This process's number on its machine, if the launcher says."""
    launch = find_launch()
    return default if launch is None or launch.local_rank is None else launch.local_rank


def relayout(
    tensors: Any,
    layout: Any,
    *,
    source: Mesh | None = None,
    out: Any = None,
    dtype: Any = None,
    max_temp_bytes: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    check: bool = True,
) -> Any:
    """The same values in another layout, on any mesh. Every rank of both meshes calls it.

    `tensors` is a DTensor, a JAX array, a plain tensor, or a state dict or other tree of them.
    `layout` is a `Layout`, a `Mesh` (keep the splits over axes that it also has), a tensor (lie
    as it does), or a mapping from names, prefixes or globs to those. Gradients flow back.

    `source` is the mesh that holds the tensors; with it, other PyTorch ranks pass None for them.
    `out` holds PyTorch tensors to write into. `dtype` casts floats before they travel, except a
    `step`, 8-bit floats and their scales.
    `check=False` skips the comparison of the call among the ranks.
    """
    if source is not None and not isinstance(source, Mesh):
        raise ShardingTypeError(f"`source` is the Mesh that holds the tensors, not {source!r}")
    timeout = check_timeout(timeout)
    options = RelayoutOptions(source, dtype, max_temp_bytes, timeout, check, get_topology())
    framework = _choose_framework([tensors, out, layout])
    return backend(framework, "relayout").relayout(tensors, layout, out, options)


def copy_to_mesh(tensors: Any, layout: Any, **options: Any) -> Any:
    """TensorFlow's name for a relayout onto another mesh. It takes what `relayout` takes."""
    return relayout(tensors, layout, **options)


def relayout_grad(gradient: Any, forward_input: Any, **options: Any) -> Any:
    """The gradient, unchanged in value, on the mesh and in the layout of the forward input.

    Where that input was a partial sum, the gradient is replicated: each term has the same one.
    """
    return relayout(gradient, forward_input, **options)


def copy_to_mesh_grad(
    gradient: Any, forward_input: Any, reference_layout: Layout | str | None = None, **options: Any
) -> Any:
    """Like `relayout_grad`, but into `reference_layout` if given. That may be TensorFlow's text."""
    if isinstance(reference_layout, str):
        reference_layout = Layout.from_string(reference_layout) if reference_layout else None
    return relayout(gradient, reference_layout or forward_input, **options)


def layout_of(tensor: Any) -> Layout:
    """The layout of a DTensor or a JAX array."""
    layout: Layout = _convert_module(tensor).layout_of(tensor)
    return layout


def pack(pieces: Sequence[Any], layout: Layout, shape: Iterable[int]) -> Any:
    """One tensor of this global shape from pieces that are in place already. Nothing moves.

    There is a piece for each of this process's devices, in the mesh's order: in PyTorch, one.
    """
    if not isinstance(pieces, list | tuple) or not isinstance(layout, Layout):
        raise ShardingTypeError("pack takes a list of pieces, a Layout and the global shape")
    return backend(_choose_framework(pieces), "convert").pack(pieces, layout, check_shape(shape))


def unpack(tensor: Any) -> list[Any]:
    """The pieces on this process's devices, in the mesh's order."""
    pieces: list[Any] = _convert_module(tensor).unpack(tensor)
    return pieces


def _convert_module(tensor: Any) -> Any:
    framework = framework_of(tensor)
    if framework is None or not (hasattr(tensor, "placements") or hasattr(tensor, "sharding")):
        raise ShardingTypeError(
            f"a {type(tensor).__name__} has no layout; pass a DTensor or a concrete JAX array"
        )
    return backend(framework, "convert")


def _choose_framework(values: Any) -> Framework:
    """The framework for a call. NumPy arrays and None go to whichever runtime is up."""
    if detected := framework_of(values):
        return detected
    if runtime := current_runtime():
        return runtime.framework
    if has_torch_group():
        return "torch"
    if "jax" in sys.modules:
        return "jax"
    raise ShardingError("no PyTorch or JAX tensor was passed; call initialize_system to choose one")
