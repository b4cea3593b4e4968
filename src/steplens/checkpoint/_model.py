"""What every format becomes: named global tensors stored in pieces, and other named values."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from steplens.checkpoint._boxes import Box, Shape, grid_of, row_major
from steplens.checkpoint._dtypes import Array, itemsize_of
from steplens.checkpoint._errors import NameClashError, UnreadableError
from steplens.core import limits
from steplens.core.notes import Notes

KeyPath = tuple[str | int, ...]
"""Where an entry sat in its nested state: a key of a mapping, or an index into a list."""

MAX_TENSOR_BYTES = 1 << 46
MAX_INDEX_BYTES = 1 << 30
_MAX_AXES = 32
_PIECES_WORTH_AN_INDEX = 16


class Span(NamedTuple):
    """Stored bytes: a range of a file, or bytes that the index itself holds."""

    file: str
    start: int
    stop: int
    codec: Literal["zstd", "gzip"] | None = None
    inline: bytes | None = None

    @property
    def is_plain(self) -> bool:
        return self.codec is None and self.inline is None

    @property
    def length(self) -> int:
        return self.stop - self.start


class Checksum(NamedTuple):
    span: Span
    kind: Literal["crc32", "crc32c"]
    value: int


class Piece(NamedTuple):
    """One box of a tensor, and where its bytes lie."""

    box: Box
    span: Span
    offset: int = 0
    """Bytes before the first element, in the span once it is decoded."""
    strides: Shape | None = None
    """In elements. None is row-major."""
    checksum: Checksum | None = None
    """It may cover more than this piece."""
    is_archive: bool = False
    """The span is a `torch.save` archive, which must be looked into for the fields above."""
    is_big_endian: bool = False

    def byte_strides(self, itemsize: int) -> Shape:
        if self.strides is None:
            return row_major(self.box.shape, itemsize)
        return tuple(stride * itemsize for stride in self.strides)


@dataclass(frozen=True)
class Tensor:
    name: str
    path: KeyPath
    shape: Shape
    dtype: str
    pieces: tuple[Piece, ...]
    """They may leave holes, or overlap as copies do."""
    is_number: bool = False
    """It was a Python number, which its format stores as an array."""

    def __post_init__(self) -> None:
        # NumPy cannot make even an empty array whose other axes are too long.
        nbytes = math.prod(filter(None, self.shape)) * self.itemsize
        if len(self.shape) > _MAX_AXES or nbytes > MAX_TENSOR_BYTES:
            raise ValueError(f"{self.name!r} claims the absurd shape {self.shape[:_MAX_AXES]}")
        object.__setattr__(self, "pieces", tuple(p for p in self.pieces if p.box.size))
        whole = self.box
        for piece in self.pieces:
            if not whole.holds(piece.box):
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
        """Parts on each axis, if the pieces tile the tensor as a grid with no hole or overlap."""
        return grid_of((piece.box for piece in self.pieces), self.shape)

    def touching(self, box: Box) -> list[tuple[Box, Piece]]:
        """The pieces that meet the box, each with the part in common."""
        pieces: Iterable[Piece] = self.pieces
        if len(self.pieces) > _PIECES_WORTH_AN_INDEX:
            starts, stops = self._corners
            near = ((starts < box.stop) & (stops > box.start)).all(axis=1)
            pieces = (self.pieces[index] for index in np.flatnonzero(near).tolist())
        return [(common, piece) for piece in pieces if (common := piece.box.overlap(box))]

    @cached_property
    def _corners(self) -> Array:
        return np.array([piece.box for piece in self.pieces], np.int64).swapaxes(0, 1)


Wrap = Callable[[Array, str], Any]
"""Makes a tensor that is found inside a value from its array and its dtype's name."""


def as_array(array: Array, dtype: str) -> Array:
    return array


@dataclass(frozen=True)
class Value:
    """Anything but a tensor of numbers: a step count, hyperparameters, a loader's position."""

    name: str
    path: KeyPath
    load: Callable[[Wrap], Any]
    archive: Span | None = None
    """A `torch.save` archive of just this value, which can be copied without being loaded."""
    shape: Shape | None = None
    """Of a TensorFlow tensor of strings."""


def constant(name: str, path: KeyPath, data: object, shape: Shape | None = None) -> Value:
    return Value(name, path, lambda _: deepcopy(data), shape=shape)


def unreadable(name: str, cause: str) -> Value:
    def refuse(_: Wrap) -> Any:
        raise UnreadableError(cause)

    return Value(name, (name,), refuse)


Entry = Tensor | Value


@dataclass
class Catalogue:
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    ranks: int = 1
    """How many processes wrote it, as far as its files tell."""
    index_files: list[str] = field(default_factory=list)
    """Files that were read to make this."""
    lost: dict[str, str] = field(default_factory=dict)
    """Names of which not even the shape is left, each with the file that held it."""
    broken: dict[str, str] = field(default_factory=dict)
    """Files that could not be made sense of, each with what is the matter: `is missing`."""
    metadata: dict[str, str] = field(default_factory=dict)
    """What its author attached to the file as a whole."""
    notes: Notes = field(default_factory=Notes)

    def add(self, entry: Entry) -> None:
        entry.name.encode()  # A pickle's text need not be Unicode, but JSON's must.
        if entry.name in self.entries:
            raise NameClashError(f"two entries are called {entry.name!r} once dots join their keys")
        self.entries[entry.name] = entry

    def require_unicode(self) -> None:
        """Of the texts that `add` has not seen. An index's JSON can spell half a surrogate pair."""
        for texts in (self.lost, self.broken, self.metadata, self.metadata.values()):
            "".join(texts).encode()


def sizes(values: Any) -> Shape:
    """Checks a shape, offsets or strides from an index."""
    if len(checked := tuple(values)) > limits.AXES:
        raise ValueError(f"a shape has {len(checked):,} axes")
    for value in checked:
        if type(value) is not int or not 0 <= value < 1 << 62:
            raise ValueError("a size or offset is no count")
    return checked


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
