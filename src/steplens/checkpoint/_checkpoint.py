"""`open`, and the `Checkpoint` that it gives."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

from steplens.checkpoint._boxes import Box, grid_of
from steplens.checkpoint._copies import require_true_copies
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Tensor, Value
from steplens.checkpoint._rank_state import is_rank_bound
from steplens.checkpoint._reading import read_boxes
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.locations import Location, Options
from steplens.core.notes import Note, Notes
from steplens.core.units import format_bytes, plural


@dataclass(frozen=True)
class Entry:
    """One name in a checkpoint. What a value that is no tensor lacks is None."""

    name: str
    shape: tuple[int, ...] | None
    dtype: str | None
    layout: str | None
    """`whole`, the parts on each axis as in `4×1`, or `irregular`."""
    pieces: int | None
    bytes: int | None
    kind: str
    """`tensor`, `value`, or `lost` if its file is gone."""
    per_rank: bool
    """State of one process, such as a loader's position."""


class Checkpoint:
    """Named global tensors and other values, whatever wrote them. Made by `open`."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def format(self) -> str:
        """`dcp`, `safetensors`, `torch`, `tensorflow`, `orbax` or `deepspeed`."""
        return self._source.catalogue.format

    @property
    def ranks(self) -> int:
        """How many processes wrote it, as far as its files tell."""
        return self._source.catalogue.ranks

    @cached_property
    def entries(self) -> Mapping[str, Entry]:
        catalogue = self._source.catalogue
        found = {name: _described(entry) for name, entry in catalogue.entries.items()}
        lost = {n: Entry(n, None, None, None, None, None, "lost", False) for n in catalogue.lost}
        return MappingProxyType(found | lost)

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        """What was inferred, and what is missing. It asks the storage for each file's size."""
        source = self._source
        notes = Notes(source.catalogue.notes.templates())
        source.survey()
        if losses := list(source.losses(source.names)):
            notes.warn("missing", source.describe(losses), len(losses))
        return notes.worded()

    @property
    def bytes_read(self) -> int:
        """So far, indexes included."""
        return self._source.folder.meter.bytes

    @property
    def reads(self) -> int:
        """The ranges that `bytes_read` came in."""
        return self._source.folder.meter.reads

    def read(self, name: str, index: Any = ...) -> Any:
        """A NumPy array, or the value. `index` is integers and slices, as from `np.s_[:8, 3]`."""
        entry = self._source.entry(name)
        if isinstance(entry, Value):
            self._source.require(self._source.losses([name]))
            data = self._source.value(entry)
            return data if index is ... else data[index]
        box, rest = _box_of(index, entry)
        require_true_copies(self._source, [entry])
        return read_boxes(self._source, [(entry, box)])[0][rest]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __repr__(self) -> str:
        sizes = [e.bytes or 0 for e in self.entries.values() if e.kind == "tensor"]
        held = f"{plural(len(sizes), 'tensor')}, {format_bytes(sum(sizes))}"
        return f"<Checkpoint {self._source.label!r}: {self.format}, {held}>"


def open(
    path: Location,
    *,
    storage_options: Options = None,
    follow_links: bool = False,
    checksums: bool = True,
) -> Checkpoint:
    """Reads only the index of the checkpoint at a folder, file, TensorFlow prefix or fsspec URL.

    Every function that takes a checkpoint's path also takes the result, and so these options.
    """
    return Checkpoint(Source.open(path, storage_options, follow_links, checksums))


def source_of(checkpoint: Location | Checkpoint) -> Source:
    return checkpoint._source if isinstance(checkpoint, Checkpoint) else Source.open(checkpoint)


def layout_text(tensor: Tensor) -> str:
    boxes = {piece.box for piece in tensor.pieces}
    if not tensor.nbytes or boxes == {tensor.box}:
        return "whole"
    grid = grid_of(boxes, tensor.shape)
    return "irregular" if grid is None else "×".join(map(str, grid))


def _described(entry: Tensor | Value) -> Entry:
    is_bound = is_rank_bound(entry)
    if isinstance(entry, Value):
        dtype = None if entry.shape is None else "string"
        return Entry(entry.name, entry.shape, dtype, None, None, None, "value", is_bound)
    layout, pieces = layout_text(entry), len(entry.pieces)
    return Entry(
        entry.name, entry.shape, entry.dtype, layout, pieces, entry.nbytes, "tensor", is_bound
    )


def _box_of(index: Any, tensor: Tensor) -> tuple[Box, tuple[Any, ...]]:
    """The box to read, and what then picks the result from it."""
    keys = list(index) if isinstance(index, tuple) else [index]
    at = next((n for n, key in enumerate(keys) if key is ...), len(keys))
    given = keys[:at] + keys[at + 1 :]
    keys = given[:at] + [slice(None)] * (len(tensor.shape) - len(given)) + given[at:]
    starts, stops, rest = [], [], list[Any]()
    try:
        for key, size in zip(keys, tensor.shape, strict=True):
            picked = range(size)[key if isinstance(key, slice) else operator.index(key)]
            own = picked if isinstance(picked, range) else range(picked, picked + 1)
            starts.append(min(own[0], own[-1]) if own else 0)
            stops.append(max(own[0], own[-1]) + 1 if own else 0)
            rest.append(slice(None, None, own.step) if isinstance(picked, range) else 0)
    except (IndexError, TypeError, ValueError):
        raise CheckpointError(
            f"{index!r} does not index {tensor.name!r} of shape {tensor.shape}; "
            "use integers in range and slices"
        ) from None
    return Box(tuple(starts), tuple(stops)), (*rest, ...)
