"""JAX's runtime: its start and stop, and messages through the coordinator's key-value store."""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.extend
from jax._src import xla_bridge
from jax._src.distributed import global_state

from steplens.sharding._calls import Answers, PollCounter, StoreGroup, absent_error, group_ranks
from steplens.sharding._errors import ShardingError
from steplens.sharding._system import InitOptions, Rendezvous, Runtime, find_rendezvous, local_rank
from steplens.sharding._topology import Topology
from steplens.sharding._xla import program

_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES")
_GPU_CHOICES = ("JAX_PROCESS_ID", "JAX_LOCAL_DEVICE_IDS")
_GPU_PLATFORMS = ("cuda", "rocm")
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_CLOSE_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.02


def start(options: InitOptions) -> Runtime:
    peers = find_rendezvous(options, [os.environ.get(name) for name in _VARIABLES])
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if peers and is_torchruns and str(peers.port) == os.environ.get("MASTER_PORT"):
        # torchrun's own store listens there.
        peers = peers._replace(port=peers.port + 1)
    is_up = xla_bridge.backends_are_initialized() or jax.distributed.is_initialized()
    if is_up and peers and peers.world_size > 1 and not jax.distributed.is_initialized():
        raise ShardingError("JAX has already run alone; call initialize_system before any JAX work")
    stop = None if is_up else partial(_stop, jax.config.jax_platforms, peers)
    try:
        if stop:
            _initialize(options, peers)
        devices = jax.devices()
    except RuntimeError as error:
        if stop:
            stop()
        reason = str(error).partition("\n")[0]
        raise ShardingError(
            f"JAX cannot start ({reason}); check device_type and address"
        ) from error
    client = devices[0].client
    platform = devices[0].platform
    if platform == "gpu" and options.device_type in _GPU_PLATFORMS:
        platform = options.device_type
    return Runtime(
        "jax",
        platform,
        jax.process_index(),
        jax.process_count(),
        topology_of(devices),
        stop,
        is_alive=lambda: (
            xla_bridge.backends_are_initialized() and jax.devices()[0].client is client
        ),
    )


def _initialize(options: InitOptions, peers: Rendezvous | None) -> None:
    # Left to itself, JAX takes any TPU that it finds, and asks the cloud about it.
    gpu = next(filter(_has_plugin, _GPU_PLATFORMS), None)
    platform = options.device_type or jax.config.jax_platforms or gpu or "cpu"
    platform = gpu if gpu and platform == "gpu" else platform
    jax.config.update("jax_platforms", ",".join(dict.fromkeys([*platform.split(","), "cpu"])))
    timeout_s = max(round(options.timeout), 1)
    if peers:
        host, port, rank, size = peers
        jax.distributed.initialize(
            f"{host}:{port}",
            size,
            rank,
            local_device_ids=_own_gpu(options) if gpu and platform.startswith(gpu) else None,
            cluster_detection_method="deactivate",
            initialization_timeout=timeout_s,
            coordinator_bind_address=f"{host}:{port}" if host in _LOOPBACK else None,
        )
    elif options.device_type == "tpu" and options.world_size is None:
        jax.distributed.initialize(initialization_timeout=timeout_s)


def _own_gpu(options: InitOptions) -> list[int] | None:
    """As in JAX's own cluster detection, a launcher's process takes the GPU of its local rank."""
    is_chosen = options.rank is not None or any(name in os.environ for name in _GPU_CHOICES)
    if is_chosen or (index := local_rank(-1)) < 0:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    return [index % len(visible.split(",")) if visible else index]


def _has_plugin(platform: str) -> bool:
    return any(find_spec(f"jax_{platform}{version}_plugin") for version in (7, 12, 13, 60))


def _stop(platforms: str | None, peers: Rendezvous | None) -> None:
    program.compiled.cache_clear()
    _poll_counter.cache_clear()
    try:
        jax.extend.backend.clear_backends()
        has_joined = jax.distributed.is_initialized()
        jax.distributed.shutdown()
        if peers and has_joined and peers.world_size > 1:
            _wait_for_coordinator_exit(peers.host, peers.port, peers.rank)
    finally:
        jax.config.update("jax_platforms", platforms)


def _wait_for_coordinator_exit(host: str, port: int, rank: int) -> None:
    """Waits until the coordinator is gone. JAX would kill a restart that reached the dying one."""
    if rank == 0:
        # Its port stays closed long enough for the others to see.
        time.sleep(10 * _POLL_INTERVAL_S)
        return
    deadline = time.monotonic() + _CLOSE_TIMEOUT_S
    with suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection((host.strip("[]"), port), _CLOSE_TIMEOUT_S).close()
            time.sleep(_POLL_INTERVAL_S)


def topology_of(devices: list[Any]) -> Topology:
    """A torus for one TPU slice. Otherwise an island for each slice, host or process."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    ids = tuple(device.id for device in ordered)
    slices = [getattr(device, "slice_index", None) for device in ordered]
    processes = tuple(device.process_index for device in ordered)
    if ordered[0].platform != "tpu" or len(set(slices)) > 1:
        return Topology.from_hosts(processes if None in slices else slices, ids)
    coordinates = tuple((*device.coords, device.core_on_chip) for device in ordered)
    shape = tuple(max(along) + 1 for along in zip(*coordinates, strict=True))
    return Topology(ids, processes, shape, coordinates)


def store_group(device_ids: Iterable[int], timeout: float) -> StoreGroup:
    """A group of the processes of these devices, or of this one alone if it has none of them."""
    wanted = set(device_ids)
    process = jax.process_index()
    members = {device.process_index for device in jax.devices() if device.id in wanted}
    ranks = tuple(sorted(members)) if process in members else (process,)
    return StoreGroup(process, ranks, partial(_poll, timeout))


@lru_cache(maxsize=1)
def _poll_counter(client: Any) -> PollCounter:
    return PollCounter()


def _poll(timeout: float, members: tuple[int, ...], text: str) -> Answers:
    client = global_state.client
    process = jax.process_index()

    def read_texts(key: str) -> dict[int, str]:
        return {int(path.rpartition("/")[2]): line for path, line in client.key_value_dir_get(key)}

    with _poll_counter(client).next(members) as (name, turn):
        key = f"steplens/{name}/{turn}"
        client.key_value_set(f"{key}/{process}", text)
        try:
            client.wait_at_barrier(key, int(timeout * 1000), list(members))
        except jax.errors.JaxRuntimeError as error:
            absent = sorted(set(members) - read_texts(key).keys())
            raise absent_error(absent or [process], timeout) from error
        # Everyone has now read the one before.
        client.key_value_delete(f"steplens/{name}/{turn - 1}/{process}")
        return group_ranks(read_texts(key).items())
