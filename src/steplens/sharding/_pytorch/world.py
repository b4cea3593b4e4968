"""State that lives as long as the default process group, and messages through its store."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from steplens.sharding._agreement import Answers, PollCounter, StoreGroup, absent_error, group_ranks
from steplens.sharding._errors import PeerTimeoutError, ShardingError
from steplens.sharding._mesh import Mesh, format_devices, name_ids, parse_devices

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MAX_CACHED_RESULTS = 1024
# How long a rank that has also lost a peer gets to say so.
_GRACE = timedelta(seconds=2)
_UNUSED_TAG = 0x5EB0_FFFF


@dataclass
class WorldState:
    """State that is valid for one default process group."""

    group: Any
    device_meshes: dict[tuple[Mesh, str], Any] = field(default_factory=dict)
    polls: PollCounter = field(default_factory=PollCounter)
    earlier_polls: dict[str, int] = field(default_factory=dict)
    """For each `StoreGroup`, how many polls earlier process groups made on the same store."""
    seen_mesh_ids: set[int] = field(default_factory=set)
    """The ids of users' DeviceMeshes in this world. One from an earlier world has dead groups."""
    prepared_calls: dict[object, Any] = field(default_factory=dict)
    """Calls of `relayout` that were parsed and planned before, by their signature."""
    caches: dict[object, Callable[..., Any]] = field(default_factory=dict)


def world() -> WorldState:
    if not dist.is_initialized():
        raise ShardingError(
            "PyTorch has no process group; call initialize_system('torch') or init_process_group"
        )
    return _world_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _world_of(group: Any) -> WorldState:
    return WorldState(group)


def forget_world() -> None:
    """Drops the state. A cached mesh would keep its process groups' sockets and threads alive."""
    _world_of.cache_clear()


def cached_in_world(function: _Function) -> _Function:
    """An `lru_cache` that lasts only as long as the default process group."""

    def cached(*arguments: Any) -> Any:
        caches = world().caches
        if function not in caches:
            caches[function] = lru_cache(_MAX_CACHED_RESULTS)(function)
        return caches[function](*arguments)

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
        store = dist.PrefixStore(f"steplens/{key}", state.group.get_group_store())
        rank = state.group.rank()
        # A store can outlive its process group, so a new group counts on from the last one's end.
        if key not in state.earlier_polls:
            state.earlier_polls[key] = store.add(f"turn/{rank}", 0)
        turn += state.earlier_polls[key]
        # Unlike `add`, this does not wait for an answer.
        store.set(f"turn/{rank}", str(turn))
        return store_all_gather(store, turn, rank, members, text, timeout)


def store_all_gather(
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
    store = world().group.get_group_store()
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
