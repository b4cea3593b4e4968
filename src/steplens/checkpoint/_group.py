"""The processes of a job, whichever framework joins them."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from steplens.sharding.frameworks import has_torch_group


class Group(NamedTuple):
    """The processes that make a call together."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]]


def group_of(process_group: Any = None) -> Group:
    if has_torch_group():
        from steplens.checkpoint._pytorch.tensors import torch_group

        return torch_group(process_group)
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        from steplens.checkpoint._xla.arrays import jax_group

        return jax_group()
    return Group(0, 1, lambda own: [own])
