"""What `torch.save` writes: a zip of a pickle and raw storages, or the two in a row before 1.6."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from steplens.checkpoint._boxes import Box, row_major
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import itemsize_of, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, DamageError, UnreadableError, parsing
from steplens.checkpoint._model import (
    MAX_INDEX_BYTES,
    Catalogue,
    Checksum,
    Entry,
    KeyPath,
    Piece,
    Span,
    Tensor,
    Value,
    Wrap,
    dotted,
    sizes,
)
from steplens.checkpoint._readers.torch_objects import (
    View,
    foreign_name,
    leaves,
    plain,
    storage_dtype,
    unpickled,
    view_of,
)
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._streams import Decoder, Window
from steplens.core.unpickling import Foreign, Reference

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_PICKLES = 5
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# A stride of 0 lets a few stored bytes claim any size.
_MAX_EXPANDED_BYTES = 1 << 32
# A value is loaded whole, and not in slabs.
_MAX_EXPANDED_IN_A_VALUE = 1 << 24
_WHAT = "torch.save file"


@dataclass(frozen=True)
class TorchFile:
    folder: Folder
    where: str
    root: Any
    """The pickled object, with stand-ins for tensors and classes."""
    pickle_bytes: int
    storage: Callable[[str], tuple[Piece, int]]
    """By key: where a storage starts, and its bytes."""

    def piece(self, view: View) -> Piece:
        start, stored = self.storage(view.storage)
        itemsize, count = itemsize_of(view.dtype), math.prod(view.shape)
        last = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
        is_inside = (last + 1) * itemsize <= stored
        if count and not (is_inside and count * itemsize <= max(stored, _MAX_EXPANDED_BYTES)):
            raise ValueError(f"a tensor of shape {view.shape} has a storage of {stored:,} bytes")
        # A stride or offset that is never followed has not been checked, and may be anything.
        usual = row_major(view.shape)
        axes = zip(view.shape, view.strides, usual, strict=True)
        strides = tuple(own if n > 1 and count else other for n, own, other in axes)
        return start._replace(
            box=Box.whole(view.shape),
            offset=start.offset + view.offset * itemsize * bool(count),
            strides=None if strides == usual else strides,
        )

    def leaves(self, thing: Any) -> Iterator[tuple[KeyPath, Any]]:
        return leaves(thing, self.pickle_bytes)

    def entry(self, path: KeyPath, thing: Any) -> Entry:
        if view := view_of(thing):
            return Tensor(dotted(path), path, view.shape, view.dtype, (self.piece(view),))
        return Value(dotted(path), path, partial(self.value, thing))

    def value(self, thing: Any, wrap: Wrap) -> Any:
        with parsing(self.where, _WHAT):
            return plain(thing, self.pickle_bytes, lambda view: wrap(self._array(view), view.dtype))

    def _array(self, view: View) -> Any:
        piece, dtype = self.piece(view), numpy_dtype(view.dtype)
        start, stored = self.storage(view.storage)
        if start.span.stop > self.folder.size(start.span.file):
            raise ValueError(f"a storage claims {stored:,} bytes that are not there")
        if piece.box.size * dtype.itemsize > max(stored, _MAX_EXPANDED_IN_A_VALUE):
            raise UnreadableError(f"it holds a tensor that is expanded to the shape {view.shape}")
        data = bytearray(stored)
        Decoder(self.folder, start.span).read_into(start.offset, memoryview(data))
        if piece.checksum and crc("crc32", data) != piece.checksum.value:
            raise DamageError(f"{self.where} fails its checksum; copy it again")
        strides = piece.byte_strides(dtype.itemsize)
        array = np.ndarray(view.shape, dtype, data, piece.offset - start.offset, strides)
        return array.byteswap() if piece.is_big_endian else array.copy()


def open_archive(folder: Folder, span: Span, ahead: Mapping[int, bytes] | None = None) -> TorchFile:
    where = folder.where(span.file)
    file: Any = Window(folder, span, ahead)
    length = span.length
    if span.codec:
        decoder = Decoder(folder, span)
        file, length = decoder.file, decoder.length()
    listing = zipfile.ZipFile(file).infolist()
    members = {info.filename.partition("/")[2]: info for info in listing}

    def start_of(info: zipfile.ZipInfo) -> int:
        file.seek(info.header_offset)
        magic, *skipped = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start: int = info.header_offset + _LOCAL_HEADER.size + sum(skipped)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after it was saved")
        if magic != ZIP_MAGIC or start + info.file_size > length:
            raise ValueError(
                f"{info.filename!r} claims {info.file_size:,} bytes that are not there"
            )
        return start

    def read(name: str) -> bytes:
        info = members[name]
        file.seek(start_of(info))
        data: bytes = file.read(min(info.file_size, MAX_INDEX_BYTES))
        if info.CRC not in (0, crc("crc32", data)):
            raise ValueError(f"its {name} fails its checksum")
        return data

    is_big_endian = "byteorder" in members and read("byteorder") == b"big"

    @cache
    def storage(key: str) -> tuple[Piece, int]:
        info = members[f"data/{key}"]
        piece = Piece(Box((), ()), span, start_of(info), is_big_endian=is_big_endian)
        if span.is_plain:
            start = span.start + piece.offset
            own = Span(span.file, start, start + info.file_size)
            # PyTorch writes 0 when it is told to skip checksums.
            checksum = Checksum(own, "crc32", info.CRC) if info.CRC else None
            piece = piece._replace(span=own, offset=0, checksum=checksum)
        return piece, info.file_size

    return TorchFile(folder, where, *unpickled(read("data.pkl"), where), storage)


def open_file(folder: Folder, name: str) -> TorchFile:
    size = folder.size(name)
    with parsing(folder.where(name), _WHAT):
        if folder.read(name, 0, min(size, 4)) == ZIP_MAGIC:
            return open_archive(folder, Span(name, 0, size))
        return _open_legacy(folder, name, size)


def _open_legacy(folder: Folder, name: str, size: int) -> TorchFile:
    where = folder.where(name)
    (_, _, system, root, keys), pickle_bytes = _leading_pickles(folder, name, size)
    dtypes, storages, at = _storage_dtypes(root), {}, pickle_bytes
    for key in keys:
        (count,) = sizes(struct.unpack("<q", folder.read(name, at, at + 8)))
        span = Span(name, at + 8, at + 8 + count * itemsize_of(dtypes[key]))
        storages[key], at = (Piece(Box((), ()), span), span.length), span.stop
    if not system["little_endian"]:
        raise ValueError("it is big-endian, in the format before PyTorch 1.6")
    return TorchFile(folder, where, root, pickle_bytes, storages.__getitem__)


def _leading_pickles(folder: Folder, name: str, size: int) -> tuple[list[Any], int]:
    """Nothing says how long they are, so ever more of the file is tried."""
    found: list[Any] = []
    where, at, reach = folder.where(name), 0, 1 << 16
    while len(found) < _LEGACY_PICKLES:
        try:
            thing, length = unpickled(folder.read(name, at, min(at + reach, size)), where)
        except DamageError:
            if at + reach >= size or reach > MAX_INDEX_BYTES // 16:
                raise
            reach *= 16
            continue
        if not found and thing != _LEGACY_MAGIC:
            raise _refusal(where, thing)
        found.append(thing)
        at += length
    return found, at


def _storage_dtypes(root: Any) -> dict[str, str]:
    dtypes, seen, pending = {}, set(), [root]
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, Reference) and thing.args[0][0] == "storage":
            dtypes[str(thing.args[0][2])] = storage_dtype(thing)
        elif isinstance(thing, Foreign):
            pending += [thing.args, thing.state, thing.members]
        elif isinstance(thing, dict):
            pending += [*thing, *thing.values()]
        elif isinstance(thing, list | tuple | set | frozenset):
            pending += thing
    return dtypes


def _refusal(where: str, thing: object) -> CheckpointError:
    name = foreign_name(thing)
    what = f"would call {name}, so it was refused and nothing was run" if name else "has no tensors"
    return UnreadableError(f"{where} is a pickle that {what}; pass a state dict from torch.save")


def entries_of(folder: Folder, name: str) -> list[Entry]:
    file = open_file(folder, name)
    with parsing(file.where, _WHAT):
        found = list(file.leaves(file.root))
        if [path for path, _ in found] == [()]:
            if not view_of(file.root):
                raise _refusal(file.where, file.root)
            found = [(("tensor",), file.root)]
        return [file.entry(path, thing) for path, thing in found]


def read(folder: Folder, name: str) -> Catalogue:
    catalogue = Catalogue("torch", index_files=[name])
    with parsing(folder.where(name), _WHAT):
        try:
            entries = entries_of(folder, name)
        except DamageError:
            _refuse_other_archives(folder, name)
            raise
        for entry in entries:
            catalogue.add(entry)
    return catalogue


def _refuse_other_archives(folder: Folder, name: str) -> None:
    """A sound zip that something else wrote is not damaged."""
    try:
        listing = zipfile.ZipFile(Window(folder, Span(name, 0, folder.size(name)))).namelist()
    except zipfile.BadZipFile:
        return
    where, members = folder.where(name), {path.partition("/")[2] for path in listing}
    if "archive_format" in members:
        raise CheckpointError(
            f"{where} is a program from torch.export; write its weights with "
            "torch.save(torch.export.load(path).state_dict, ...)"
        )
    if not members & {"data.pkl", "data/0", "version"}:
        raise CheckpointError(
            f"{where} is a zip archive that torch.save did not write; pass a checkpoint, unpacked"
        )
