"""What every format becomes: named global tensors stored in pieces, and other named values."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from steplens.checkpoint._dtypes import Array, is_inexact, itemsize_of
from steplens.checkpoint._errors import NameClashError, UnreadableError
from steplens.checkpoint._pieces import (
    MAX_BOXES_TO_SCAN,
    Box,
    BoxIndex,
    Piece,
    Shape,
    Span,
    grid_of,
)
from steplens.core.notes import Notes

KeyPath = tuple[str | int, ...]
"""Where an entry sat in its nested state: a key of a mapping, or an index into a list."""
WrapTensor = Callable[[Array, str], Any]
"""Makes a tensor that is found inside a value from its array and its dtype's name."""

MAX_TENSOR_BYTES = 1 << 46
_MAX_AXES = 32
# After these words, "rank" is that of a matrix. But `.rank3` from `rank_path` is a process.
_MATRIX_WORDS = r"lora|dora|lokr|loha|galore|adapter|_low|\blow|svd|matrix"
_RANK_NUMBER = re.compile(
    rf"(?:^|\.(?=rank\d)|{''.join(f'(?<!{word})' for word in _MATRIX_WORDS.split('|'))}[._/])"
    r"rank[_.-]?(\d{1,6})(?=$|[./])",
    re.IGNORECASE,
)
_RANK_SUFFIX = re.compile(r"\.rank\d{1,6}$")
_RANK_WORDS = re.compile(
    r"(?:^|[._/])(?:(?:data)?loaders?|sampler|rngs?|random_states?)(?:$|[._/])", re.IGNORECASE
)


@dataclass(frozen=True)
class Tensor:
    """A global tensor, and the pieces in which it is stored."""

    name: str
    path: KeyPath
    shape: Shape
    dtype: str
    pieces: tuple[Piece, ...]
    """The pieces may leave holes, or overlap as replicas do."""
    is_number: bool = False
    """It was a Python number, which its format stores as an array."""

    def __post_init__(self) -> None:
        # NumPy cannot make even an empty array whose other axes are too long.
        nbytes = math.prod(filter(None, self.shape)) * self.itemsize
        if len(self.shape) > _MAX_AXES or nbytes > MAX_TENSOR_BYTES:
            raise ValueError(f"{self.name!r} claims the absurd shape {self.shape[:_MAX_AXES]}")
        object.__setattr__(self, "pieces", tuple([p for p in self.pieces if p.box.size]))
        whole = self.box
        for piece in self.pieces:
            if not whole.contains(piece.box):
                raise ValueError(f"{self.name!r} of shape {self.shape} has a piece at {piece.box}")

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def itemsize(self) -> int:
        return itemsize_of(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @cached_property
    def grid(self) -> Shape | None:
        """The parts on each axis, if the pieces tile the tensor with no hole or overlap."""
        return grid_of([piece.box for piece in self.pieces], self.shape)

    def intersecting(self, box: Box) -> list[tuple[Box, Piece]]:
        """The pieces that meet the box, each with the part in common."""
        pieces: Iterable[Piece] = self.pieces
        if box.stop == self.shape and not any(box.start):
            return [(piece.box, piece) for piece in pieces]
        if cell := self.cells.get(box):
            return [(box, cell)]
        if len(self.pieces) > MAX_BOXES_TO_SCAN:
            pieces = [self.pieces[position] for position in self._index.near(box)]
        return [(common, piece) for piece in pieces if (common := piece.box.intersect(box))]

    @cached_property
    def cells(self) -> dict[Box, Piece]:
        """The pieces by their boxes, if they tile the tensor. Otherwise it is empty."""
        return {} if self.grid is None else {piece.box: piece for piece in self.pieces}

    @cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex([piece.box for piece in self.pieces])


@dataclass(frozen=True)
class NonTensor:
    """Anything but a tensor of numbers: a step count, hyperparameters, a loader's position."""

    name: str
    path: KeyPath
    loader: Callable[[WrapTensor], Any]
    archive: Span | None = None
    """A `torch.save` archive of just this value, which can be copied without being loaded."""
    shape: Shape | None = None
    """The shape, if this is a TensorFlow tensor of strings."""

    @classmethod
    def constant(cls, path: KeyPath, data: object, shape: Shape | None = None) -> "NonTensor":
        return cls(dotted_name(path), path, lambda _: deepcopy(data), shape=shape)

    @classmethod
    def unreadable(cls, path: KeyPath, cause: str) -> "NonTensor":
        def refuse(_: WrapTensor) -> Any:
            raise UnreadableError(cause)

        return cls(dotted_name(path), path, refuse)

    def load(self, wrap: WrapTensor | None = None) -> Any:
        """The value. Tensors inside it are NumPy arrays, unless `wrap` converts them."""
        return self.loader(wrap or (lambda array, _: array))


StoredEntry = Tensor | NonTensor


@dataclass
class EntryCatalog:
    """All that a reader learns from a checkpoint's index files."""

    format: str
    entries: dict[str, StoredEntry] = field(default_factory=dict)
    ranks: int = 1
    """How many processes wrote it, as far as its files tell."""
    index_files: list[str] = field(default_factory=list)
    """The files that were read to make this catalog."""
    lost: dict[str, str] = field(default_factory=dict)
    """Entries of which not even the shape is left, each with the file that held it."""
    broken: dict[str, str] = field(default_factory=dict)
    """Files that could not be parsed, each with the fault, such as `is missing`."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What the author attached to the checkpoint as a whole."""
    notes: Notes = field(default_factory=Notes)

    def add(self, entry: StoredEntry) -> None:
        entry.name.encode()  # A pickle's text need not be Unicode, but JSON's must.
        if entry.name in self.entries:
            raise NameClashError(f"two entries are called {entry.name!r} once dots join their keys")
        self.entries[entry.name] = entry

    def extend(self, entries: Iterable[StoredEntry]) -> None:
        for entry in entries:
            self.add(entry)

    def require_unicode(self) -> None:
        """Checks the texts that `add` has not seen. JSON can spell half of a surrogate pair."""
        for texts in (self.lost, self.broken, self.metadata, self.metadata.values()):
            "".join(texts).encode()


def dotted_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def rank_path(path: KeyPath, rank: int) -> KeyPath:
    """The path under which one rank's version is kept, for state that differs between ranks."""
    return (*path, f"rank{rank}")


def per_rank_entries(versions: Mapping[int, StoredEntry]) -> Iterator[StoredEntry]:
    """Renames each rank's version of an entry, so that all can be kept."""
    for rank, entry in versions.items():
        path = rank_path(entry.path, rank)
        yield replace(entry, name=dotted_name(path), path=path)


def rank_family(name: str) -> tuple[str, int] | None:
    """For `loader.dp_rank_3.seen`, the name with a `*` for the rank, and the rank."""
    found = _RANK_NUMBER.search(name)
    return found and (f"{name[: found.start(1)]}*{name[found.end(1) :]}", int(found[1]))


def is_per_rank(entry: StoredEntry) -> bool:
    """Whether it describes one process, and so means nothing on another number of ranks."""
    # A job's arguments have names such as `no_save_rng`.
    if entry.path[:1] == ("args",):
        return False
    if isinstance(entry, Tensor) and is_inexact(entry.dtype) and not entry.is_number:
        return bool(_RANK_SUFFIX.search(entry.name))
    return bool(rank_family(entry.name) or _RANK_WORDS.search(entry.name))
