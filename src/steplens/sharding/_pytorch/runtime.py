"""Starts, joins and stops PyTorch's default process group."""

import os
import socket
from datetime import timedelta
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from steplens.sharding._errors import PeerTimeoutError, ShardingError
from steplens.sharding._pytorch.convert import default_device_type
from steplens.sharding._pytorch.world import forget_world, store_all_gather, store_group
from steplens.sharding._system import InitOptions, Rendezvous, Runtime, find_rendezvous
from steplens.sharding._topology import Topology

_SERVERS: dict[int, Any] = {}


def start(options: InitOptions) -> Runtime:
    is_ours = not dist.is_initialized()
    device_type = _initialize(options) if is_ours else options.device_type or default_device_type()
    group = ref(dist.group.WORLD)
    size = dist.get_world_size()
    answers = store_group(set(range(size)), options.timeout).gather(socket.gethostname())
    hosts = {rank: host for host, ranks in answers for rank in ranks}
    return Runtime(
        "torch",
        device_type,
        dist.get_rank(),
        size,
        Topology.from_hosts(hosts[rank] for rank in range(size)),
        stop=_stop if is_ours else None,
        is_alive=lambda: dist.is_initialized() and dist.group.WORLD is group(),
    )


def _stop() -> None:
    forget_world()
    dist.destroy_process_group()


def _initialize(options: InitOptions) -> str:
    """Creates the default process group, and returns its device type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    device_type = options.device_type or present[-1]
    if device_type not in present:
        raise ShardingError(f"PyTorch finds no {device_type!r} here; use {' or '.join(present)}")
    host = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT")
    variables = [host and f"{host}:{port}", os.environ.get("RANK"), os.environ.get("WORLD_SIZE")]
    peers = find_rendezvous(options, variables)
    store = _rendezvous(peers, options) if peers else dist.HashStore()
    rank = peers.rank if peers else 0
    size = peers.world_size if peers else 1
    backend = "gloo"
    device = None
    if device_type != "cpu":
        index = int(os.environ.get("LOCAL_RANK", rank % torch.accelerator.device_count()))
        torch.accelerator.set_device_index(index)
        # A bound device connects all ranks now, so that a few of them can exchange later.
        device = torch.device(device_type, index)
        backend = f"cpu:gloo,{device_type}:{dist.get_default_backend_for_device(device)}"
    limit = timedelta(seconds=options.timeout)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=limit, device_id=device
    )
    return device_type


def _rendezvous(peers: Rendezvous, options: InitOptions) -> Any:
    """Waits for every rank, and returns a store with a prefix that no earlier start has used."""
    host, port, rank, size = peers
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not options.address
    try:
        store = _tcp_store(host, port, rank == 0 and not is_launchers, options.timeout)
    except dist.DistError as error:
        if rank == 0:
            raise ShardingError(f"cannot use {host}:{port}; choose a free port") from error
        raise PeerTimeoutError(
            f"rank 0 did not answer at {host}:{port} within {options.timeout:g} s; start it", (0,)
        ) from error
    prefix = f"steplens/start/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefixed = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/by/{rank}', 1)}", store)
    store_all_gather(prefixed, 0, rank, tuple(range(size)), "", options.timeout)
    return prefixed


def _tcp_store(host: str, port: int, is_server: bool, timeout: float) -> Any:
    """A client of the store. The server outlives a shutdown, lest a restart reach a dying one."""
    limit = timedelta(seconds=timeout)
    store = dist.TCPStore(
        host, port, is_master=is_server, timeout=limit, wait_for_workers=False, multi_tenant=True
    )
    if is_server:
        _SERVERS[port] = store
    return store
