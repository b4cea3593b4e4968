"""PyTorch's default process group: its start and stop, its state, and messages via its store."""

import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar, cast
from weakref import ref

import torch
import torch.distributed as dist

from steplens.core.torch_compat import accelerator_type
from steplens.sharding._calls import Answers, PollCounter, StoreGroup, absent_error, group_ranks
from steplens.sharding._errors import PeerTimeoutError, ShardingError
from steplens.sharding._mesh import Mesh, format_devices, name_ids, parse_devices
from steplens.sharding._system import InitOptions, Rendezvous, Runtime, find_rendezvous, local_rank
from steplens.sharding._topology import Topology

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MAX_CACHED_RESULTS = 1024
# How long a rank that has also lost a peer gets to say so.
_GRACE = timedelta(seconds=2)
_UNUSED_TAG = 0x5EB0_FFFF
_SERVERS: dict[int, Any] = {}


@dataclass
class WorldState:
    """State that is valid for one default process group."""

    group: Any
    device_meshes: dict[tuple[Mesh, str], Any] = field(default_factory=dict)
    polls: PollCounter = field(default_factory=PollCounter)
    earlier_polls: dict[str, int] = field(default_factory=dict)
    """For each `StoreGroup`, how many polls earlier process groups made on the same store."""
    mesh_roots: dict[int, list[int]] = field(default_factory=dict)
    """For the id of each of the users' DeviceMeshes in this world, the ranks of its root mesh. One
    from an earlier world has dead groups."""
    prepared_calls: dict[object, Any] = field(default_factory=dict)
    """Calls of `relayout` that were parsed and planned before, by their signature."""
    caches: dict[object, Callable[..., Any]] = field(default_factory=dict)


_world_of = lru_cache(maxsize=1)(WorldState)


def world() -> WorldState:
    if not dist.is_initialized():
        raise ShardingError(
            "PyTorch has no process group; call initialize_system('torch') or init_process_group"
        )
    return _world_of(dist.group.WORLD)


def default_device_type() -> str:
    return "cpu" if dist.get_backend() == "gloo" else accelerator_type() or "cpu"


def find_device(device_type: str, in_use: Iterable[Any] = ()) -> Any:
    """This rank's device of a type: the process group's, one that is in use, or the current one.

    The current one comes last, since a job need not set it, and a new thread starts with the first.
    """
    bound = dist.group.WORLD.bound_device_id if dist.is_initialized() else None
    known = (d for d in (bound, *in_use) if d and d.type == device_type and d.index is not None)
    return next(known, None) or torch.empty(0, device=device_type).device


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def cached_in_world(function: _Function) -> _Function:
    """An `lru_cache` that lasts only as long as the default process group."""

    def cached(*arguments: Any, **keywords: Any) -> Any:
        caches = world().caches
        if function not in caches:
            caches[function] = lru_cache(_MAX_CACHED_RESULTS)(function)
        return caches[function](*arguments, **keywords)

    return cast(_Function, cached)


def store_group(members: set[int], timeout: float) -> StoreGroup:
    """A group of these ranks that talks through the job's key-value store.

    Unlike a collective, that needs no process group for the members, works beside any backend,
    knows who is missing when time runs out, and leaves the process group usable afterwards.
    """
    return StoreGroup(world().group.rank(), tuple(sorted(members)), partial(_poll, timeout))


def _poll(timeout: float, members: tuple[int, ...], text: str) -> Answers:
    state = world()
    with state.polls.next(members) as (key, turn), _store_errors():
        store = dist.PrefixStore(f"steplens/{key}", _store())
        rank = state.group.rank()
        # A store can outlive its process group, so a new group counts on from the last one's end.
        if key not in state.earlier_polls:
            state.earlier_polls[key] = store.add(f"turn/{rank}", 0)
        turn += state.earlier_polls[key]
        # Unlike `add`, this does not wait for an answer.
        store.set(f"turn/{rank}", str(turn))
        return _store_all_gather(store, turn, rank, members, text, timeout)


def _store_all_gather(
    store: Any, key: int, rank: int, members: tuple[int, ...], text: str, timeout: float
) -> Answers:
    """Gathers a line of text from each member, and raises if any is absent.

    The rank that comes last, or that times out first, writes the one verdict that all of them read.
    """
    with _store_errors():
        store.append(f"{key}/said", f"{rank} {text}\n")
        arrived = store.add(f"{key}/count", 1)
        if arrived == 1:
            # The first has time to spare, and everyone is past the call before last.
            for part in ("said", "count", "verdict"):
                store.delete_key(f"{key - 2}/{part}")
        if arrived == len(members):
            verdict = _write_verdict(store, key)
        elif _wait_for_key(store, f"{key}/verdict", timedelta(seconds=timeout)):
            # This only reads, in one exchange where `get` takes two.
            verdict = store.compare_set(f"{key}/verdict", "", "")
        else:
            verdict = _write_verdict(store, key)
    answers = [(answer, parse_devices(ranks)) for answer, ranks in json.loads(verdict)]
    if missing := set(members).difference(*(ranks for _, ranks in answers)):
        raise absent_error(sorted(missing), timeout)
    return answers


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerTimeoutError(
            "the job's store is gone; check that its host, rank 0 or the launcher, is alive", (0,)
        ) from error


def _write_verdict(store: Any, key: int) -> Any:
    lines = (line.partition(" ") for line in store.get(f"{key}/said").decode().splitlines())
    answers = group_ranks((int(rank), text) for rank, _, text in lines)
    verdict = json.dumps([(text, format_devices(ranks)) for text, ranks in answers])
    return store.compare_set(f"{key}/verdict", "", verdict)


def _wait_for_key(store: Any, key: str, timeout: timedelta) -> bool:
    try:
        store.wait([key], timeout)
    except RuntimeError:
        return False
    return True


def close_links(peers: Iterable[int]) -> None:
    """Closes gloo's links to the peers with a wait that fails, so that they need not time out."""
    for peer in set(peers) - {dist.get_rank()}:
        with suppress(RuntimeError):
            world().group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def lost_peer_error(peers: list[int], timeout: float) -> PeerTimeoutError:
    """An error that names the rank that failed first, not one that is itself waiting for it."""
    store = _store()
    seen = {dist.get_rank()}
    with suppress(dist.DistError):
        store.set(f"steplens/lost/{dist.get_rank()}", format_devices(peers))
        while len(peers) == 1 and _wait_for_key(store, key := f"steplens/lost/{peers[0]}", _GRACE):
            seen.add(peers[0])
            if not (further := set(parse_devices(store.get(key).decode())) - seen):
                break
            peers = sorted(further)
    who = ("one of " if len(peers) > 1 else "") + name_ids("rank", peers)
    return PeerTimeoutError(
        f"{who} died or was silent for {timeout:g} s while data moved; restart the process group",
        tuple(peers),
    )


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
    # A cached mesh would keep its process groups' sockets and threads alive.
    _world_of.cache_clear()
    dist.destroy_process_group()


def _initialize(options: InitOptions) -> str:
    """Creates the default process group, and returns its device type."""
    present = ["cpu", accelerator] if (accelerator := accelerator_type()) else ["cpu"]
    device_type = options.device_type or present[-1]
    if device_type not in present:
        raise ShardingError(f"PyTorch finds no {device_type!r} here; use {' or '.join(present)}")
    host = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT")
    address = f"{host}:{port}" if host and port else None
    variables = [address, os.environ.get("RANK"), os.environ.get("WORLD_SIZE")]
    peers = find_rendezvous(options, variables)
    store = _rendezvous(peers, options) if peers else dist.HashStore()
    rank = peers.rank if peers else 0
    size = peers.world_size if peers else 1
    backend = "gloo"
    device = None
    if device_type != "cpu":
        devices = getattr(torch, device_type)
        # A scheduler may show each process only its own GPU.
        index = local_rank(rank) % devices.device_count()
        devices.set_device(index)
        # A bound device connects all ranks now, so that a few of them can exchange later.
        device = torch.device(device_type, index)
        backend = f"cpu:gloo,{device_type}:{dist.Backend.default_device_backend_map[device_type]}"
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
    _store_all_gather(prefixed, 0, rank, tuple(range(size)), "", options.timeout)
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
