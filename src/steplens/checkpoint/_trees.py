"""Nested states: mappings, sequences, pytrees, and objects with a `state_dict`."""

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import KeyPath
from steplens.core.dtypes import DTYPES
from steplens.core.notes import listed


class Node(NamedTuple):
    members: dict[str | int, Any]
    update: Callable[[list[Any]], Any]
    """Takes new members in order. Changes the container if it can, and gives what replaces it."""


def is_array(thing: object) -> bool:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(thing, torch.Tensor):
        return True
    if jax and isinstance(thing, jax.Array | jax.ShapeDtypeStruct):
        return True
    return isinstance(thing, np.ndarray) and thing.dtype.name in DTYPES


def node_of(thing: Any) -> Node | None:
    if is_array(thing):
        return None
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return _of_stateful(thing)
    if isinstance(thing, Mapping):
        return _of_mapping(thing)
    if isinstance(thing, list):
        return Node(
            dict(enumerate(thing)), lambda new: thing.__setitem__(slice(None), new) or thing
        )
    if isinstance(thing, tuple) and hasattr(thing, "_fields"):
        return Node(dict(zip(thing._fields, thing, strict=True)), lambda new: type(thing)(*new))
    if isinstance(thing, tuple):
        return Node(dict(enumerate(thing)), type(thing))
    if "jax" in sys.modules and thing is not None:
        from steplens.checkpoint._xla.arrays import children

        return Node(*found) if (found := children(thing)) else None
    return None


def _of_mapping(mapping: Mapping[Any, Any]) -> Node:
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
            f"two of the keys {listed(map(repr, mapping))} read alike; rename one"
        )
    return Node(members, update)


def _of_stateful(stateful: Any) -> Node:
    state = _of_mapping(stateful.state_dict())

    def update(new: list[Any]) -> Any:
        stateful.load_state_dict(state.update(new))
        return stateful

    return Node(state.members, update)


def flattened(thing: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """As DCP does it: a list or tuple of plain values stays one value."""
    node = node_of(thing)
    if node is None or (path and not _is_nested(thing)):
        yield path, thing
    else:
        for key, member in node.members.items():
            yield from flattened(member, (*path, key))


def _is_nested(thing: Any) -> bool:
    if isinstance(thing, list | tuple) and not hasattr(thing, "_fields"):
        return any(map(_is_nested, thing))
    return is_array(thing) or hasattr(thing, "state_dict") or node_of(thing) is not None
