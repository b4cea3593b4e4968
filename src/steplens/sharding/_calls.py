"""A call of `relayout` as both backends read it: named tensors and their targets.

Before any data moves, the ranks compare their calls, to make sure that all mean the same one.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from steplens.core.notes import format_list
from steplens.sharding import _errors
from steplens.sharding._errors import PeerTimeoutError, ShardingError, ShardingTypeError
from steplens.sharding._layout import Layout, Shape
from steplens.sharding._mesh import Mesh, format_devices, name_ids
from steplens.sharding._plan import resolve_dtype
from steplens.sharding._topology import Topology

Flatten = Callable[[Any], tuple[list[tuple[Any, Any]], Any]]
"""A framework's `tree_flatten_with_path`."""
Answers = list[tuple[Any, list[int]]]
"""Each distinct answer, with the ranks that gave it."""

DEFAULT_TIMEOUT_S = 600.0
_NEVER_CAST = re.compile(
    r"(^|[./])step$|_scale_inv$|(^|[._/])(weight|input|activation|[kv])_scale\w*$|absmax\d*$"
)
_MAX_INLINE_CHARS = 64
_MAX_VERSIONS_SHOWN = 4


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
    except _errors.INPUT_ERRORS as error:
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
    name, itemsize = resolve_dtype(dtype)
    if "float" not in name and name not in ("half", "double"):
        raise ShardingError(f"dtype={dtype!r} is no float type; cast to others yourself")
    if itemsize == 1:
        raise ShardingError(f"dtype={dtype!r} needs a scale; quantize the tensors yourself")
    return name


def keeps_dtype(name: str, itemsize: int) -> bool:
    """Whether `dtype=` leaves this tensor alone, as a step count, an 8-bit weight or its scale."""
    return itemsize == 1 or bool(_NEVER_CAST.search(name))


@dataclass(frozen=True)
class StoreGroup:
    """Ranks that exchange messages through the job's key-value store, not the tensors' links."""

    rank: int
    members: tuple[int, ...]
    poll: Callable[[tuple[int, ...], str], Answers]
    """Exchanges one line of text among the members."""

    def gather(self, value: Any) -> Answers:
        """Each distinct JSON value with its ranks. Long ones travel in full only if they differ."""
        if len(self.members) == 1:
            return [(value, [self.rank])]
        text = json.dumps(value)
        is_short = len(text) <= _MAX_INLINE_CHARS
        answers = self.poll(self.members, text if is_short else f"#{_digest(text)}")
        if len(answers) == 1:
            return [(value, answers[0][1])]
        if any(short.startswith("#") for short, _ in answers):
            is_first = any(ranks[0] == self.rank for _, ranks in answers)
            in_full = self.poll(self.members, text if is_first else "")
            full_texts = {ranks[0]: full for full, ranks in in_full}
            answers = [(full_texts[ranks[0]], ranks) for _, ranks in answers]
        return [(json.loads(full), ranks) for full, ranks in answers]

    def agree(self, description: dict[str, Any]) -> Answers:
        """Gathers each member's description of a call, and raises unless they agree."""
        answers = self.gather(description)
        require_agreement(answers)
        return answers

    def alone(self) -> "StoreGroup":
        return replace(self, members=(self.rank,))


class PollCounter:
    """Numbers each group's polls. That number alone pairs one rank's call with another's."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._absences: dict[str, tuple[int, ...]] = {}

    @contextmanager
    def next(self, members: tuple[int, ...]) -> Iterator[tuple[str, int]]:
        """Yields the group's key in the store, and the number of this poll.

        A rank that was absent may be late or may have skipped the call. In the second case every
        later call would mix the tensors of two steps, so none is made.
        """
        key = _digest(format_devices(members))
        if absentees := self._absences.get(key):
            raise PeerTimeoutError(
                f"{name_ids('rank', absentees)} missed an earlier call, so the ranks may be "
                "out of step; restart with shutdown_system and initialize_system",
                absentees,
            )
        self._counts[key] += 1
        try:
            yield key, self._counts[key]
        except PeerTimeoutError as error:
            self._absences[key] = error.ranks
            raise


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def group_ranks(texts: Iterable[tuple[int, str]]) -> Answers:
    """Groups pairs of a rank and its text by text."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in sorted(texts):
        ranks_by_text.setdefault(text, []).append(rank)
    return list(ranks_by_text.items())


def absent_error(ranks: Sequence[int], timeout: float) -> PeerTimeoutError:
    return PeerTimeoutError(
        f"{name_ids('rank', ranks)} did not join the call within {timeout:g} s; check that "
        "every rank involved is alive and makes it",
        tuple(ranks),
    )


def describe_call(tensors: Mapping[str, Any], options: RelayoutOptions) -> dict[str, Any]:
    """Everything that the plan depends on, as a rank sends it to the others to compare."""
    topology = options.topology
    settings = {
        "max_temp_bytes": str(options.max_temp_bytes),
        "the topology": f"{topology!r} #{hash(topology) % 10**6}" if topology else "none",
    }
    return {"tensors": tensors, "settings": settings}


def describe_error(error: Exception) -> dict[str, Any]:
    """What a rank with bad input sends in place of a description of its call."""
    return {"error": str(error), "kind": type(error).__name__}


def raise_peer_error(answers: Answers) -> None:
    """Raises one rank's input error on every rank."""
    for answer, ranks in answers:
        if isinstance(answer, dict) and "error" in answer:
            kind = getattr(_errors, answer["kind"])
            where = f"on {name_ids('rank', ranks)}: " if len(answers) > 1 else ""
            raise kind(where + answer["error"])


def require_agreement(answers: Answers) -> None:
    """Raises a `DisagreementError` about the first thing that the ranks describe differently."""
    raise_peer_error(answers)
    if len(answers) == 1:
        return
    views = [(_flatten_description(answer), ranks) for answer, ranks in answers]
    for topic in dict.fromkeys(topic for view, _ in views for topic in view):
        claims = ((rank, view.get(topic, "absent")) for view, ranks in views for rank in ranks)
        if len(versions := group_ranks(claims)) > 1:
            texts = [f"{text} on {name_ids('rank', ranks)}" for text, ranks in versions]
            more = " and others" if len(texts) > _MAX_VERSIONS_SHOWN else ""
            raise _errors.DisagreementError(
                f"ranks disagree about {topic}: {'; '.join(texts[:_MAX_VERSIONS_SHOWN])}{more}. "
                "Make the same call on every rank"
            )


def _flatten_description(answer: Any) -> dict[str, str]:
    """Flattens a description of a call into a text for each topic that a message can name."""
    if not isinstance(answer, dict) or "tensors" not in answer:
        return {"the operation": "another"}
    claims = {"the operation": answer.get("operation", "relayout"), **answer.get("settings", {})}
    for name, facts in answer["tensors"].items():
        tensor = describe_tensor(name)
        claims |= {f"the {key} of {tensor}": str(value) for key, value in facts.items()}
    return claims
