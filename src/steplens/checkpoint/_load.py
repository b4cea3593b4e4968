"""`load`: a whole state, in place, each array in the layout that it already has."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from steplens.checkpoint._checkpoint import Checkpoint, source_of
from steplens.checkpoint._copies import require_true_copies
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._filling import Filling, cast, fill, with_scales
from steplens.checkpoint._group import Group, group_of
from steplens.checkpoint._leaves import leaf_of
from steplens.checkpoint._model import KeyPath, Tensor, Wrap, as_array, dotted
from steplens.checkpoint._rank_state import of_rank, rank_family
from steplens.checkpoint._readers.detect import STALE_INDEX
from steplens.checkpoint._reading import read_boxes
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.locations import Location
from steplens.checkpoint._trees import Node, node_of
from steplens.core.errors import SteplensError, SteplensWarning, one_of
from steplens.core.notes import listed

_State = TypeVar("_State")
Rebuild = Callable[[], Any]


def load(
    path: Location | Checkpoint,
    state: _State,
    *,
    strict: bool = True,
    rank_state: Literal["keep", "drop"] | None = None,
    group: Any = None,
) -> _State:
    """Fills `state` from the entries of the same names, and returns it. No rank waits for another.

    Tensors and NumPy arrays are written in place. JAX arrays and plain values are replaced in
    their containers. Without `strict`, what the checkpoint lacks stays as it is, with a warning.
    If each rank saved state of its own and their number has changed, `rank_state` must say
    whether the ranks that had some `keep` it, or all `drop` it.
    """
    if rank_state is not None:
        one_of(rank_state, ("keep", "drop"))
    if node_of(state) is None:
        raise CheckpointError(f"a {type(state).__name__} is no state; pass a dict of tensors")
    loader = _Loader(source_of(path), group_of(group), rank_state)
    rebuild = loader.visit((), state)
    loader.require_choice()
    for note in loader.source.catalogue.notes.worded():
        if note.kind == STALE_INDEX:
            warnings.warn(note.message, SteplensWarning, stacklevel=2)
    if absent := loader.absent():
        message = f"{loader.source.label} has no {listed(map(repr, absent))}"
        if strict:
            raise CheckpointError(
                f"{message}; see `steplens checkpoint list`, or pass strict=False"
            )
        warnings.warn(f"{message}, so that was left as it was", SteplensWarning, stacklevel=2)
    fillings, applied = with_scales(loader.source, loader.fillings)
    if unread := [name for name in loader.unread() if name not in applied]:
        advice = "add that to the state, or it is not loaded"
        if any(name.startswith(tuple(loader.unstepped)) for name in unread):
            advice = (
                "an optimizer has none before its first step, unless it comes from get_state_dict"
            )
        message = f"the state has no place for {listed(unread)} of {loader.source.label}; {advice}"
        warnings.warn(message, SteplensWarning, stacklevel=2)
    loader.filled = fill(loader.source, fillings)
    loaded: _State = rebuild()
    return loaded


class _Loader:
    """First finds and checks every entry, and only then changes anything."""

    def __init__(self, source: Source, group: Group, choice: str | None) -> None:
        self.source, self._group, self._choice = source, group, choice
        self._names = set(source.names)
        self._families: dict[str, set[int]] = defaultdict(set)
        for family, rank in filter(None, map(rank_family, source.names)):
            self._families[family].add(rank)
        self._stuck: dict[str, int] = {}
        self._visited: set[str] = set()
        self._wanted_whole: list[str] = []
        self._unmatched: dict[str, Any] = {}
        self.unstepped: list[str] = []
        """Where the moments of optimizers that have none yet would be."""
        self.fillings: list[Filling] = []
        self.filled: list[Any] = []

    def visit(self, path: KeyPath, thing: Any) -> Rebuild:
        name, own = dotted(path), dotted(of_rank(path, self._group.rank))
        is_always_entered = isinstance(thing, Mapping) or hasattr(thing, "state_dict")
        if not (is_always_entered or name in self._names) and (family := rank_family(own)):
            name = own if family[0] in self._families else name
        self._visited.add(name)
        if self._is_left_alone(name):
            return lambda: thing
        if path and name in self._names:
            return self._entry(name, thing)
        if (node := node_of(thing)) is None and thing is not None:
            self._unmatched[name] = thing
            return lambda: thing
        # Only the keys of an outermost, plain mapping choose among what was saved.
        if len(path) == 1:
            self._wanted_whole.append(f"{name}.")
        elif not path and (not isinstance(thing, Mapping) or _is_state_dict(thing)):
            self._wanted_whole.append("")
        if node is None:
            return lambda: thing
        if _is_unstepped(node):
            self.unstepped.append(dotted((*path, "state", "")))
        members = [self.visit((*path, key), member) for key, member in node.members.items()]
        return lambda: node.update([rebuild() for rebuild in members])

    def absent(self) -> list[str]:
        """Of tied weights, only one needs to have been saved."""
        if not self._unmatched:
            return []
        filled = {filling.leaf.place() for filling in self.fillings} - {None}
        return [name for name, thing in self._unmatched.items() if _place(thing) not in filled]

    def unread(self) -> list[str]:
        """Entries under something that the state has, which will have been meant too."""
        under = (name for name in self.source.names if name.startswith(tuple(self._wanted_whole)))
        return [name for name in under if name not in self._visited and not rank_family(name)]

    def _is_left_alone(self, name: str) -> bool:
        """Also notes the state of single ranks that needs a choice."""
        family = rank_family(name)
        if family is None or family[0] not in self._families:
            return False
        count = len(self._families[family[0]])
        if self._choice is None and self._group.size not in (count, self.source.catalogue.ranks):
            self._stuck[family[0]] = count
        return self._choice == "drop" or (self._choice == "keep" and name not in self._names)

    def require_choice(self) -> None:
        if self._stuck:
            raise CheckpointError(
                f"state for {max(self._stuck.values())} ranks cannot move to {self._group.size}: "
                f"{listed(self._stuck, 16)}; pass rank_state='keep' for the ranks that had some, "
                "or 'drop'"
            )

    def _entry(self, name: str, thing: Any) -> Rebuild:
        entry = self.source.entry(name)
        try:
            leaf = leaf_of(thing)
        except SteplensError as error:
            raise CheckpointError(f"cannot load {name!r}: {error}") from None
        if leaf is not None and isinstance(entry, Tensor):
            position = len(self.fillings)
            self.fillings.append(Filling(entry, entry.box, leaf))
            return lambda: self.filled[position]
        wrap = _wrap_for(self.source)
        if isinstance(entry, Tensor):
            require_true_copies(self.source, [entry])
            (array,) = read_boxes(self.source, [(entry, entry.box)])
            is_number = entry.is_number or isinstance(thing, int | float)
            data = array.item() if is_number and not entry.shape else wrap(array, entry.dtype)
        else:
            self.source.require(self.source.losses([name]))
            data = self.source.value(entry, wrap)
        if leaf is not None:
            # An optimizer's step is a number in one framework and a tensor in the next.
            array = np.asarray(data)
            if array.shape != leaf.shape or array.dtype.kind not in "biufc" or leaf.is_sharded:
                raise CheckpointError(f"{name!r} is no such tensor in {self.source.label}")
            ready = cast(array, leaf.dtype, name, self.source)
            return lambda: leaf.filled([ready])
        if self._is_placeholder(data, thing):
            return lambda: thing
        if hasattr(thing, "load_state_dict"):
            return partial(_loaded, thing, data)
        return lambda: data

    def _is_placeholder(self, data: object, thing: Any) -> bool:
        """Both are empty. Only the state knows the container's type, as of optax's EmptyState."""
        if data is None:
            # Orbax stores None for containers. In other formats a None for a list was meant.
            if type(thing) in (list, dict) and self.source.catalogue.format != "orbax":
                return False
        elif not isinstance(data, dict | list | tuple) or data:
            return False
        return (node := node_of(thing)) is not None and not node.members


def _is_state_dict(mapping: Mapping[Any, Any]) -> bool:
    """Of a PyTorch module or optimizer."""
    return hasattr(mapping, "_metadata") or {"state", "param_groups"} <= set(mapping)


def _is_unstepped(node: Node) -> bool:
    moments = node.members.get("state")
    return "param_groups" in node.members and isinstance(moments, Mapping) and not moments


def _place(thing: Any) -> Hashable | None:
    try:
        leaf = leaf_of(thing)
    except SteplensError:
        return None
    return leaf.place() if leaf else None


def _loaded(stateful: Any, data: object) -> Any:
    stateful.load_state_dict(data)
    return stateful


def _wrap_for(source: Source) -> Wrap:
    """What PyTorch saved as a tensor comes back as one, if PyTorch is in use."""
    if "torch" in sys.modules and source.catalogue.format in ("dcp", "torch", "deepspeed"):
        from steplens.checkpoint._pytorch.tensors import from_array

        return from_array
    return as_array
