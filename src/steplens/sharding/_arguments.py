"""The arguments of `relayout` as both backends read them: named tensors and their targets."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from steplens.core.notes import format_list
from steplens.sharding._errors import INPUT_ERRORS, ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._mesh import Mesh
from steplens.sharding._plan import resolve_dtype
from steplens.sharding._topology import Topology

Flatten = Callable[[Any], tuple[list[tuple[Any, Any]], Any]]
"""A framework's `tree_flatten_with_path`."""

DEFAULT_TIMEOUT_S = 600.0
_NEVER_CAST = re.compile(
    r"(^|[./])step$|_scale_inv$|(^|[._/])(weight|input|activation|[kv])_scale\w*$|absmax\d*$"
)


@dataclass(frozen=True)
class RelayoutOptions:
    """The keyword arguments of `relayout`, and the topology at the time of the call."""

    source: Mesh | None = None
    dtype: Any = None
    max_temp_bytes: int | None = None
    timeout: float = DEFAULT_TIMEOUT_S
    check: bool = True
    topology: Topology | None = None


class NamedLeaves:
    """The leaves of nested containers, by dotted name. A lone tensor has the empty name."""

    def __init__(self, nested: Any, flatten: Flatten) -> None:
        pairs, self._structure = flatten(nested)
        self.leaves = {".".join(map(_key_text, path)): leaf for path, leaf in pairs}
        if len(self.leaves) != len(pairs):
            raise ShardingError("two tensors have the same dotted name; rename one of their keys")

    def rebuild(self, changed: Mapping[str, Any]) -> Any:
        """The same containers, with the leaves of these names replaced."""
        return self._structure.unflatten([changed.get(*pair) for pair in self.leaves.items()])


def _key_text(key: Any) -> str:
    return next(str(getattr(key, name)) for name in ("key", "idx", "name") if hasattr(key, name))


def flatten_targets(targets: Any, flatten: Flatten) -> dict[str, Any]:
    """Flattens targets by dotted pattern. Unlike JAX, it keeps a mapping's order for matching."""
    if not isinstance(targets, Mapping):
        return NamedLeaves(targets, flatten).leaves
    return {
        f"{key}.{rest}" if rest else str(key): target
        for key, value in targets.items()
        for rest, target in flatten_targets(value, flatten).items()
    }


def choose_targets(names: Iterable[str], patterns: Mapping[str, Any]) -> dict[str, Any]:
    """Each name's target: its own, or else that of the first prefix or glob that fits."""
    chosen = {}
    for name in names:
        fitting = (p for p in patterns if not p or name.startswith(f"{p}.") or fnmatchcase(name, p))
        pattern = name if name in patterns else next(fitting, None)
        if pattern is None:
            raise ShardingError(
                f"no layout is given for {describe_tensor(name)}, "
                f"only for {format_list(map(repr, patterns))}; add its name, or '*' for all the "
                "rest"
            )
        chosen[name] = patterns[pattern]
    return chosen


def require_all_used(names: Iterable[str], patterns: Iterable[str]) -> None:
    """Refuses a pattern that matches nothing: a misspelt name would leave its tensor to a `*`."""
    names = list(names)
    parts = [name.split(".") for name in names]
    known = {"", "*", *(".".join(keys[:count]) for keys in parts for count in range(len(keys) + 1))}
    unknown = (pattern for pattern in patterns if pattern not in known)
    if unused := [p for p in unknown if not any(fnmatchcase(name, p) for name in names)]:
        raise ShardingError(
            f"a layout is given for {format_list(map(repr, unused))}, but no tensor has such a "
            "name; correct or remove it"
        )


def describe_tensor(name: str) -> str:
    return repr(name) if name else "the tensor"


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Puts the tensor's name before the message of any input error that is raised inside."""
    try:
        yield
    except INPUT_ERRORS as error:
        if name:
            raise type(error)(f"{name}: {error}") from None
        raise


def tensor_error(value: object) -> ShardingError | ShardingTypeError:
    if value is None:
        return ShardingError("a rank with no tensors must say who has them; pass source=mesh")
    return ShardingTypeError(f"a {type(value).__name__} is no tensor; pass one, or a state dict")


def target_error(value: object) -> ShardingTypeError:
    return ShardingTypeError(
        f"a target is a Layout, a Mesh or a tensor to be like, not {value!r}; "
        "see Layout('dp,*', mesh)"
    )


def require_same_shape(shape: Iterable[int], like: Iterable[int]) -> None:
    if tuple(shape) != tuple(like):
        raise ShardingError(
            f"a tensor of shape {tuple(shape)} cannot lie like one of shape {tuple(like)}"
        )


def require_uncast_terms(source: Layout, old_bytes: int, new_bytes: int) -> None:
    """Refuses to cast the terms of a partial sum to a narrower dtype."""
    if source.partial and new_bytes < old_bytes:
        raise ShardingError(
            "a narrower dtype would round the terms of a partial sum before they are added; "
            "relayout without it, and cast the result"
        )


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0.001 <= timeout <= 10**6:
        raise ShardingError(
            f"timeout={timeout!r} is no time; give seconds, from 0.001 to a million"
        )
    return timeout


def resolve_target(source: Layout, wanted: Layout | Mesh, shape: Shape) -> Layout:
    """The layout that a target stands for. A bare mesh or a `match` keeps the source's splits."""
    layout = source._on_mesh(wanted) if isinstance(wanted, Mesh) else wanted
    layout._require_rank(shape)
    return layout._resolve_match(source)


def cast_dtype_name(dtype: Any) -> str:
    """The name of the type that `dtype=` casts to. It must be a float of 16 bits or more."""
    name = resolve_dtype(dtype)[0]
    if "float" not in name and name not in ("half", "double"):
        raise ShardingError(f"dtype={dtype!r} is no float type; cast to others yourself")
    if resolve_dtype(dtype)[1] == 1:
        raise ShardingError(f"dtype={dtype!r} needs a scale; quantize the tensors yourself")
    return name


def keeps_dtype(name: str, itemsize: int) -> bool:
    """Whether `dtype=` leaves this tensor alone, as a step count, an 8-bit weight or its scale."""
    return itemsize == 1 or bool(_NEVER_CAST.search(name))
