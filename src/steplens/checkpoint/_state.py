"""A job's live state: its nested containers, its arrays and its processes, in any framework."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._leaves import JobGroup, Leaf
from steplens.checkpoint._model import KeyPath
from steplens.core.dtypes import DTYPES
from steplens.core.notes import format_list
from steplens.core.versions import unsupported_reason
from steplens.sharding.frameworks import has_torch_group


class StateNode(NamedTuple):
    """A container in a state."""

    members: dict[str | int, Any]
    update: Callable[[list[Any]], Any]
    """Takes new members in order, and returns the container: changed in place, or else rebuilt."""


def _leaf_class(value: object) -> Callable[[Any], Leaf] | None:
    """The kind of `Leaf` that wraps this value, or None if it is no array."""
    if isinstance(value, np.ndarray):
        return Leaf if value.dtype.name in DTYPES else None
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from steplens.checkpoint._pytorch.tensors import TorchLeaf

        return TorchLeaf
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        from steplens.checkpoint._xla.arrays import JaxLeaf

        return JaxLeaf
    return None


def is_array(value: object) -> bool:
    return _leaf_class(value) is not None


def leaf_of(value: object) -> Leaf | None:
    return wrap(value) if (wrap := _leaf_class(value)) else None


def require_state(state: object) -> None:
    if node_of(state) is None:
        raise CheckpointError(f"a {type(state).__name__} is no state; pass a dict of tensors")


def node_of(value: Any) -> StateNode | None:
    if _leaf_class(value):
        return None
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _stateful_node(value)
    if isinstance(value, Mapping):
        return _mapping_node(value)
    if isinstance(value, list):
        return StateNode(dict(enumerate(value)), partial(_replace_items, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        members = dict(zip(value._fields, value, strict=True))
        return StateNode(members, lambda new: type(value)(*new))
    if isinstance(value, tuple):
        return StateNode(dict(enumerate(value)), type(value))
    if _has_jax() and value is not None:
        from steplens.checkpoint._xla.arrays import children

        return StateNode(*found) if (found := children(value)) else None
    return None


def _has_jax() -> bool:
    """One that is too old is refused only for its arrays: another library may have imported it."""
    return "jax" in sys.modules and not unsupported_reason("jax")


def _replace_items(items: list[Any], new: list[Any]) -> list[Any]:
    items[:] = new
    return items


def _mapping_node(mapping: Mapping[Any, Any]) -> StateNode:
    def update(new: list[Any]) -> Any:
        pairs = dict(zip(mapping, new, strict=True))
        if not isinstance(mapping, MutableMapping):
            return type(mapping)(pairs)  # type: ignore[call-arg]
        for key, member in pairs.items():
            mapping[key] = member
        return mapping

    members: dict[str | int, Any] = {str(key): member for key, member in mapping.items()}
    if len(members) < len(mapping):
        raise CheckpointError(
            f"two of the keys {format_list(map(repr, mapping))} read alike; rename one"
        )
    return StateNode(members, update)


def _stateful_node(stateful: Any) -> StateNode:
    state = _mapping_node(stateful.state_dict())

    def update(new: list[Any]) -> Any:
        stateful.load_state_dict(state.update(new))
        return stateful

    return StateNode(state.members, update)


def flatten_state(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves of a state by path. As in DCP, a list or tuple of plain values is one leaf."""
    node = node_of(value)
    if node is None or (path and not _is_nested(value)):
        yield path, value
    else:
        for key, member in node.members.items():
            yield from flatten_state(member, (*path, key))


def _is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return any(map(_is_nested, value))
    return bool(_leaf_class(value) or hasattr(value, "state_dict") or node_of(value))


def current_group(process_group: Any = None, leaves: Iterable[Leaf] = ()) -> JobGroup:
    """The processes of the PyTorch or JAX job, or this process alone if there is no job.

    `leaves` is read at each exchange, to learn which GPU is this rank's.
    """
    if has_torch_group():
        from steplens.checkpoint._pytorch.tensors import torch_group

        return torch_group(process_group, leaves)
    if _has_jax() and sys.modules["jax"].distributed.is_initialized():
        from steplens.checkpoint._xla.arrays import jax_group

        return jax_group()
    return JobGroup(0, 1, lambda value: [value])
