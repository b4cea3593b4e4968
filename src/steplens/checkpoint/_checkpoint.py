"""`open`, and the `Checkpoint` that it gives."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import NonTensor, Tensor, is_per_rank
from steplens.checkpoint._pieces import Box, grid_of
from steplens.checkpoint._reading import read_boxes, require_equal_replicas
from steplens.checkpoint._storage import PathOrUrl
from steplens.checkpoint.source import CheckpointSource
from steplens.core.notes import Note, Notes
from steplens.core.units import format_bytes, plural
from steplens.fs.url import StorageOptions


@dataclass(frozen=True)
class Entry:
    """One name in a checkpoint. The fields that do not apply to a non-tensor are None."""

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
    """Whether it is the state of one process, such as a loader's position."""


class Checkpoint:
    """Named global tensors and other values, whatever wrote them. Made by `open`."""

    def __init__(self, source: CheckpointSource) -> None:
        self._source = source

    @property
    def format(self) -> str:
        """`dcp`, `safetensors`, `torch`, `tensorflow`, `orbax` or `deepspeed`."""
        return self._source.catalog.format

    @property
    def ranks(self) -> int:
        """How many processes wrote it, as far as its files tell."""
        return self._source.catalog.ranks

    @cached_property
    def entries(self) -> Mapping[str, Entry]:
        catalog = self._source.catalog
        found = {name: _public_entry(entry) for name, entry in catalog.entries.items()}
        lost = {n: Entry(n, None, None, None, None, None, "lost", False) for n in catalog.lost}
        return MappingProxyType(found | lost)

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        """What was inferred, and what is missing. It asks the storage for each file's size."""
        source = self._source
        notes = Notes(source.catalog.notes.templates())
        source.stat_files()
        if losses := list(source.losses(source.names)):
            notes.warn("missing", source.describe(losses), len(losses))
        return notes.formatted()

    @property
    def bytes_read(self) -> int:
        """The bytes read from storage so far, indexes included."""
        return self._source.folder.meter.bytes

    @property
    def reads(self) -> int:
        """The number of ranges in which `bytes_read` came."""
        return self._source.folder.meter.reads

    def read(self, name: str, index: Any = ...) -> Any:
        """Reads a NumPy array or a value. `index` has integers and slices, as `np.s_[:8, 3]`."""
        entry = self._source.entry(name)
        if isinstance(entry, NonTensor):
            self._source.require_entries([name])
            data = self._source.value(entry)
            return data if index is ... else data[index]
        box, rest = _box_of(index, entry)
        require_equal_replicas(self._source, [entry])
        return read_boxes(self._source, [(entry, box)])[0][rest]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __repr__(self) -> str:
        sizes = [e.bytes or 0 for e in self.entries.values() if e.kind == "tensor"]
        contents = f"{plural(len(sizes), 'tensor')}, {format_bytes(sum(sizes))}"
        return f"<Checkpoint {self._source.label!r}: {self.format}, {contents}>"


def open(
    path: PathOrUrl,
    *,
    storage_options: StorageOptions = None,
    follow_links: bool = False,
    checksums: bool = True,
) -> Checkpoint:
    """Reads only the index of the checkpoint at a folder, file, TensorFlow prefix or fsspec URL.

    Every function that takes a checkpoint's path also takes the result, and so these options.
    """
    return Checkpoint(CheckpointSource.open(path, storage_options, follow_links, checksums))


def as_source(checkpoint: PathOrUrl | Checkpoint) -> CheckpointSource:
    if isinstance(checkpoint, Checkpoint):
        return checkpoint._source
    return CheckpointSource.open(checkpoint)


def describe_layout(tensor: Tensor) -> str:
    boxes = {piece.box for piece in tensor.pieces}
    if not tensor.nbytes or boxes == {tensor.box}:
        return "whole"
    grid = grid_of(boxes, tensor.shape)
    return "irregular" if grid is None else "×".join(map(str, grid))


def _public_entry(entry: Tensor | NonTensor) -> Entry:
    per_rank = is_per_rank(entry)
    if isinstance(entry, NonTensor):
        dtype = None if entry.shape is None else "string"
        return Entry(entry.name, entry.shape, dtype, None, None, None, "value", per_rank)
    storage = (describe_layout(entry), len(entry.pieces), entry.nbytes)
    return Entry(entry.name, entry.shape, entry.dtype, *storage, "tensor", per_rank)


def _box_of(index: Any, tensor: Tensor) -> tuple[Box, tuple[Any, ...]]:
    """The box to read, and what then picks the result from it."""
    keys = list(index) if isinstance(index, tuple) else [index]
    at = next((n for n, key in enumerate(keys) if key is ...), len(keys))
    given = keys[:at] + keys[at + 1 :]
    keys = given[:at] + [slice(None)] * (len(tensor.shape) - len(given)) + given[at:]
    starts = []
    stops = []
    rest = list[Any]()
    try:
        for key, size in zip(keys, tensor.shape, strict=True):
            picked = range(size)[key if isinstance(key, slice) else operator.index(key)]
            indexes = picked if isinstance(picked, range) else range(picked, picked + 1)
            starts.append(min(indexes[0], indexes[-1]) if indexes else 0)
            stops.append(max(indexes[0], indexes[-1]) + 1 if indexes else 0)
            rest.append(slice(None, None, indexes.step) if isinstance(picked, range) else 0)
    except (IndexError, TypeError, ValueError):
        raise CheckpointError(
            f"{index!r} does not index {tensor.name!r} of shape {tensor.shape}; "
            "use integers in range and slices"
        ) from None
    return Box(tuple(starts), tuple(stops)), (*rest, ...)
