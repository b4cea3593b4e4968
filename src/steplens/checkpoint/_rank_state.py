"""The names of state that belongs to one process, such as a loader's position."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from steplens.checkpoint._dtypes import is_inexact
from steplens.checkpoint._model import Entry, KeyPath, Tensor, dotted

# After these, a rank is a matrix's. `.rank3` is how `of_rank` names a process's, after any word.
_OF_A_MATRIX = (
    "lora",
    "dora",
    "lokr",
    "loha",
    "galore",
    "adapter",
    "_low",
    r"\blow",
    "svd",
    "matrix",
)
_RANK_NUMBER = re.compile(
    rf"(?:^|\.(?=rank\d)|{''.join(f'(?<!{word})' for word in _OF_A_MATRIX)}[._/])"
    r"rank[_.-]?(\d{1,6})(?=$|[./])",
    re.IGNORECASE,
)
_OF_RANK = re.compile(r"\.rank\d{1,6}$")
_RANK_WORDS = re.compile(
    r"(?:^|[._/])(?:(?:data)?loaders?|sampler|rngs?|random_states?)(?:$|[._/])", re.IGNORECASE
)


def of_rank(path: KeyPath, rank: int) -> KeyPath:
    """Where state that differs between ranks keeps one rank's version."""
    return (*path, f"rank{rank}")


def for_each_rank(versions: Mapping[int, Entry]) -> Iterator[Entry]:
    for rank, entry in versions.items():
        path = of_rank(entry.path, rank)
        yield replace(entry, name=dotted(path), path=path)


def rank_family(name: str) -> tuple[str, int] | None:
    """For `loader.dp_rank_3.seen`, the name with a `*` for the rank, and the rank."""
    found = _RANK_NUMBER.search(name)
    return found and (f"{name[: found.start(1)]}*{name[found.end(1) :]}", int(found[1]))


def is_rank_bound(entry: Entry) -> bool:
    """It describes one process rather than the model, so it has no meaning on another count."""
    if isinstance(entry, Tensor) and is_inexact(entry.dtype) and not entry.is_number:
        return bool(_OF_RANK.search(entry.name))
    return bool(rank_family(entry.name) or _RANK_WORDS.search(entry.name))
