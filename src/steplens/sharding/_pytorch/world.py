"""What is remembered for as long as one default process group lives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch.distributed as dist

from steplens.sharding._agreement import Turns
from steplens.sharding._errors import ShardingError
from steplens.sharding._mesh import Mesh

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_RESULTS = 1024


@dataclass
class World:
    group: Any
    device_meshes: dict[tuple[Mesh, str], Any] = field(default_factory=dict)
    turns: Turns = field(default_factory=Turns)
    earlier_turns: dict[str, int] = field(default_factory=dict)
    """By party, those that earlier process groups took on the same store."""
    read_meshes: set[int] = field(default_factory=set)
    """The ids of users' DeviceMeshes. One from an earlier world has dead groups."""
    readings: dict[object, Any] = field(default_factory=dict)
    caches: dict[object, Callable[..., Any]] = field(default_factory=dict)


def world() -> World:
    if not dist.is_initialized():
        raise ShardingError(
            "PyTorch has no process group; call initialize_system('torch') or init_process_group"
        )
    return _world_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _world_of(group: Any) -> World:
    return World(group)


def forget_world() -> None:
    """A mesh that is remembered keeps its process groups, with their sockets and threads."""
    _world_of.cache_clear()


def cached_in_world(function: _Function) -> _Function:
    def cached(*arguments: Any) -> Any:
        caches = world().caches
        if function not in caches:
            caches[function] = lru_cache(_MAX_RESULTS)(function)
        return caches[function](*arguments)

    return cast(_Function, cached)
