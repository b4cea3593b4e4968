"""What `torch.save` writes: a zip of a pickle and raw storages, or the two in a row before 1.6."""

import math
import struct
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from steplens.checkpoint import _model, _pieces
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import TORCH_DTYPES, itemsize_of, numpy_dtype, parse_type_code
from steplens.checkpoint._errors import CheckpointError, DamageError, UnreadableError, parsing
from steplens.checkpoint._model import EntryCatalog, KeyPath, NonTensor, StoredEntry, Tensor
from steplens.checkpoint._pieces import Box, Checksum, Piece, Shape, Span, check_sizes
from steplens.checkpoint._storage import MAX_INDEX_BYTES, BaseFolder, SpanDecoder, SpanFile
from steplens.core import limits
from steplens.core.dtypes import DTYPES
from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.core.unpickling import Foreign, Reference, load_with_stubs

_STORAGE_DTYPES = {
    f"torch.{t.torch_storage}": name for name, t in DTYPES.items() if t.torch_storage
}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
TENSOR_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_REBUILDERS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
# Python may refuse to write a number of more than 640 digits.
_MAX_INT_BITS = 2048
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)
ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_PICKLES = 5
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# A stride of 0 lets a few stored bytes claim any size.
_MAX_EXPANDED_BYTES = 1 << 32
# A value is loaded whole, and not in slabs.
_MAX_EXPANDED_VALUE_BYTES = 1 << 24
_WHAT = "torch.save file"


Substitute = Callable[[Any], Any]
"""Gives what is to be rebuilt in place of an object that cannot be, or None."""


class StorageView(NamedTuple):
    """A tensor, as elements of a storage."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def unpickle_inert(data: bytes, where: str) -> tuple[Any, int]:
    try:
        return load_with_stubs(data)
    except SteplensError as error:
        raise DamageError(f"cannot read {where}: {error}") from None


def foreign_name(obj: object) -> str | None:
    """The class or function that a stand-in stands for, or None if the object is no stand-in."""
    kind = obj if isinstance(obj, type) else type(obj)
    if not issubclass(kind, Foreign):
        return None
    # The pickle chose it, and may even have assigned something else to it.
    return valid_utf8(str(kind.name))


def shape_of(obj: Any) -> Shape:
    return check_sizes(obj.args[0] if getattr(obj, "name", None) == "torch.Size" else obj)


def dtype_of(obj: object) -> str | None:
    name = (foreign_name(obj) or "").removeprefix("torch.")
    return name if name in TORCH_DTYPES else None


def storage_dtype(reference: Reference) -> str:
    """The dtype of a storage. An untyped storage counts bytes."""
    return _STORAGE_DTYPES.get(foreign_name(reference.args[0][1]) or "", "uint8")


def view_of(obj: Any) -> StorageView | None:
    """The tensor that a stand-in would rebuild, or None if it is none that can be read."""
    name = foreign_name(obj) if isinstance(obj, Foreign) else None
    if name in _PARAMETERS:
        return view_of(obj.args[0])
    if name == TENSOR_SUBCLASS:
        return view_of(obj.args[0](*obj.args[2]))
    if name not in _REBUILDERS:
        return None
    storage, offset, shape, strides, *rest = obj.args
    is_typed = name != _REBUILDERS[2]
    dtype = storage_dtype(storage) if is_typed else dtype_of(rest[2])
    # These flags mean that the stored values are yet to be conjugated or negated.
    if dtype is None or any(rest[2 if is_typed else 3 :]):
        return None
    (offset,) = check_sizes([offset])
    shape = shape_of(shape)
    strides = shape_of(strides)
    if len(shape) != len(strides):
        raise ValueError("a tensor's strides do not fit its shape")
    return StorageView(str(storage.args[0][2]), dtype, offset, shape, strides)


def _key_text(key: object) -> str:
    """A mapping's key as Python would print it. Megatron's may be a pair of dtypes."""
    if isinstance(key, tuple) and any(map(foreign_name, key)):
        return f"({', '.join(foreign_name(member) or repr(member) for member in key)})"
    return foreign_name(key) or str(key)


def _as_mapping(obj: Any) -> dict[Any, Any] | None:
    if isinstance(obj, dict):
        return obj
    if not isinstance(obj, Foreign):
        return None
    if obj.name in ("collections.defaultdict", "collections.Counter"):
        return dict(obj.members) if obj.name.endswith("dict") else dict(*obj.args)
    state = obj.state
    if isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys():
        # A whole nn.Module: these make its state dict.
        members = {**state["_parameters"], **state["_buffers"], **state["_modules"]}
        unsaved = state.get("_non_persistent_buffers_set", ())
        return {key: m for key, m in members.items() if m is not None and key not in unsaved}
    return None


def to_plain_data(
    root: Any,
    pickle_bytes: int,
    tensor: Callable[[StorageView], Any],
    other: Substitute | None = None,
) -> Any:
    """Rebuilds plain data and a few harmless types. `tensor` makes each tensor that is found."""
    budget = iter(range(limits.MAX_OBJECTS_PER_PICKLE_BYTE * pickle_bytes))

    def rebuild(obj: Any) -> Any:
        _spend(budget)
        if isinstance(obj, int) and obj.bit_length() > _MAX_INT_BITS:
            raise UnreadableError(f"it holds a number of {obj.bit_length():,} bits")
        if isinstance(obj, _SCALARS):
            return obj
        if isinstance(obj, dict):
            kind = OrderedDict if isinstance(obj, OrderedDict) else dict
            return kind((rebuild(key), rebuild(member)) for key, member in obj.items())
        if isinstance(obj, list | tuple | set | frozenset):
            return type(obj)(map(rebuild, obj))
        if view := view_of(obj):
            return tensor(view)
        name = (foreign_name(obj) or type(obj).__name__).replace("numpy.core", "numpy._core")
        if isinstance(obj, Foreign) and name in _HARMLESS:
            return _HARMLESS[name](obj, rebuild)
        if other and (substitute := other(obj)) is not None:
            return rebuild(substitute)
        raise UnreadableError(f"only running {name} could rebuild it")

    return rebuild(root)


def _spend(budget: Iterator[int]) -> None:
    if next(budget, None) is None:
        raise ValueError("it unfolds into far more objects than it has bytes")


def _numpy_data(dtype: Foreign, data: object) -> Any:
    if dtype.args[0][0] not in "biufc" or not isinstance(data, bytes):
        raise UnreadableError("it is a NumPy array of something other than numbers")
    return np.frombuffer(data, parse_type_code(dtype.state[1] + dtype.args[0]))


def _numpy_array(obj: Foreign, rebuild: Callable[[Any], Any]) -> Any:
    _, shape, dtype, is_column_major, data = obj.state
    flat = _numpy_data(dtype, rebuild(data))
    return flat.reshape(check_sizes(shape), order="F" if is_column_major else "C").copy()


def _numpy_buffer(obj: Foreign, _: object) -> Any:
    """Rebuilds an array as pickle protocol 5 stores it."""
    data, dtype, shape, order = obj.args[:4]
    flat = _numpy_data(dtype, bytes(data) if isinstance(data, bytearray) else data)
    return flat.reshape(check_sizes(shape), order="F" if order == "F" else "C").copy()


def _numpy_scalar(obj: Foreign, rebuild: Callable[[Any], Any]) -> Any:
    return _numpy_data(obj.args[0], rebuild(obj.args[1]))[0]


_HARMLESS: dict[str, Callable[[Foreign, Callable[[Any], Any]], Any]] = {
    "torch.Size": lambda obj, _: shape_of(obj),
    # Protocol 2 has no opcode for bytes.
    "_codecs.encode": lambda obj, _: obj.args[0].encode("latin1"),
    "builtins.bytes": lambda *_: b"",
    "builtins.complex": lambda obj, rebuild: complex(*rebuild(obj.args)),
    "collections.Counter": lambda obj, rebuild: Counter(rebuild(dict(*obj.args))),
    "collections.defaultdict": lambda obj, rebuild: rebuild(dict(obj.members)),
    "collections.deque": lambda obj, rebuild: deque(rebuild(obj.members), *obj.args[1:]),
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.numeric._frombuffer": _numpy_buffer,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


@dataclass(frozen=True)
class TorchFile:
    folder: BaseFolder
    where: str
    root: Any
    """The pickled object, with stand-ins for tensors and classes."""
    pickle_bytes: int
    storage: Callable[[str], tuple[Piece, int]]
    """Looks a storage up by key, and gives a piece that starts at it, and its size in bytes."""

    def piece(self, view: StorageView) -> Piece:
        start, stored = self.storage(view.storage)
        itemsize = itemsize_of(view.dtype)
        count = math.prod(view.shape)
        last = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
        is_inside = (last + 1) * itemsize <= stored
        if count and not (is_inside and count * itemsize <= max(stored, _MAX_EXPANDED_BYTES)):
            raise ValueError(f"a tensor of shape {view.shape} has a storage of {stored:,} bytes")
        # A stride or offset that is never followed has not been checked, and may be anything.
        usual = _pieces.row_major_strides(view.shape)
        axes = zip(view.shape, view.strides, usual, strict=True)
        strides = tuple(stride if n > 1 and count else other for n, stride, other in axes)
        return start._replace(
            box=Box.whole(view.shape),
            offset=start.offset + (view.offset * itemsize if count else 0),
            strides=None if strides == usual else strides,
        )

    def leaves(self, root: Any) -> Iterator[tuple[KeyPath, Any]]:
        """The leaves by DCP's paths, which enter all mappings, and sequences that hold more."""
        budget = iter(range(limits.MAX_OBJECTS_PER_PICKLE_BYTE * self.pickle_bytes))

        def is_nested(obj: Any) -> bool:
            _spend(budget)
            if isinstance(obj, list | tuple):
                return any(map(is_nested, obj))
            is_subclass = foreign_name(obj) == TENSOR_SUBCLASS
            return is_subclass or _as_mapping(obj) is not None or view_of(obj) is not None

        def walk(path: KeyPath, obj: Any) -> Iterator[tuple[KeyPath, Any]]:
            _spend(budget)
            if (mapping := _as_mapping(obj)) is not None:
                for key, member in mapping.items():
                    yield from walk((*path, _key_text(key)), member)
            elif isinstance(obj, list | tuple) and is_nested(obj):
                for index, member in enumerate(obj):
                    yield from walk((*path, index), member)
            else:
                yield path, obj

        return walk((), root)

    def entries(self, root: Any, prefix: KeyPath = ()) -> Iterator[StoredEntry]:
        return (self.entry((*prefix, *path), obj) for path, obj in self.leaves(root))

    def entry(self, path: KeyPath, obj: Any) -> StoredEntry:
        if view := view_of(obj):
            return Tensor(
                _model.dotted_name(path), path, view.shape, view.dtype, (self.piece(view),)
            )
        return NonTensor(_model.dotted_name(path), path, partial(self.value, obj))

    def value(self, obj: Any, wrap: _model.WrapTensor, other: Substitute | None = None) -> Any:
        with parsing(self.where, _WHAT):
            return to_plain_data(
                obj, self.pickle_bytes, lambda v: wrap(self._array(v), v.dtype), other
            )

    def _array(self, view: StorageView) -> Any:
        piece = self.piece(view)
        dtype = numpy_dtype(view.dtype)
        start, stored = self.storage(view.storage)
        if start.span.stop > self.folder.size(start.span.file):
            raise ValueError(f"a storage claims {stored:,} bytes that are not there")
        if piece.box.size * dtype.itemsize > max(stored, _MAX_EXPANDED_VALUE_BYTES):
            raise UnreadableError(f"it holds a tensor that is expanded to the shape {view.shape}")
        data = bytearray(stored)
        SpanDecoder(self.folder, start.span).read_into(start.offset, memoryview(data))
        if piece.checksum and crc("crc32", data) != piece.checksum.value:
            raise DamageError(f"{self.where} fails its checksum; copy it again")
        strides = piece.byte_strides(dtype.itemsize)
        array = np.ndarray(view.shape, dtype, data, piece.offset - start.offset, strides)
        return array.byteswap() if piece.is_big_endian else array.copy()


MakeEntry = Callable[[TorchFile, KeyPath, Any], StoredEntry]


def open_archive(
    folder: BaseFolder, span: Span, ahead: Mapping[int, bytes] | None = None
) -> TorchFile:
    where = folder.where(span.file)
    file: Any = SpanFile(folder, span, ahead)
    length = span.length
    if span.codec:
        decoder = SpanDecoder(folder, span)
        file = decoder.file
        length = decoder.length()
    members = {info.filename.partition("/")[2]: info for info in zipfile.ZipFile(file).infolist()}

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
            stored = Span(span.file, start, start + info.file_size)
            # PyTorch writes 0 when it is told to skip checksums.
            checksum = Checksum(stored, "crc32", info.CRC) if info.CRC else None
            piece = piece._replace(span=stored, offset=0, checksum=checksum)
        return piece, info.file_size

    return TorchFile(folder, where, *unpickle_inert(read("data.pkl"), where), storage)


def open_file(folder: BaseFolder, name: str) -> TorchFile:
    size = folder.size(name)
    with parsing(folder.where(name), _WHAT):
        if folder.read(name, 0, min(size, 4)) == ZIP_MAGIC:
            return open_archive(folder, Span(name, 0, size))
        return _open_legacy(folder, name, size)


def _open_legacy(folder: BaseFolder, name: str, size: int) -> TorchFile:
    (_, _, system, root, keys), pickle_bytes = _leading_pickles(folder, name, size)
    dtypes = _storage_dtypes(root)
    storages = {}
    at = pickle_bytes
    for key in keys:
        (count,) = check_sizes(struct.unpack("<q", folder.read(name, at, at + 8)))
        span = Span(name, at + 8, at + 8 + count * itemsize_of(dtypes[key]))
        storages[key] = (Piece(Box((), ()), span), span.length)
        at = span.stop
    if not system["little_endian"]:
        raise ValueError("it is big-endian, in the format before PyTorch 1.6")
    return TorchFile(folder, folder.where(name), root, pickle_bytes, storages.__getitem__)


def _leading_pickles(folder: BaseFolder, name: str, size: int) -> tuple[list[Any], int]:
    """The pickles that open a legacy file. Their length is not stored, so ever more is read."""
    found: list[Any] = []
    where = folder.where(name)
    at = 0
    reach = 1 << 16
    while len(found) < _LEGACY_PICKLES:
        try:
            obj, length = unpickle_inert(folder.read(name, at, min(at + reach, size)), where)
        except DamageError:
            if at + reach >= size or reach > MAX_INDEX_BYTES // 16:
                raise
            reach *= 16
            continue
        if not found and obj != _LEGACY_MAGIC:
            raise _not_a_checkpoint(where, obj)
        found.append(obj)
        at += length
    return found, at


def _storage_dtypes(root: Any) -> dict[str, str]:
    dtypes = {}
    seen = set()
    pending = [root]
    while pending:
        if id(obj := pending.pop()) in seen:
            continue
        seen.add(id(obj))
        if isinstance(obj, Reference) and obj.args[0][0] == "storage":
            dtypes[str(obj.args[0][2])] = storage_dtype(obj)
        elif isinstance(obj, Foreign):
            pending += [obj.args, obj.state, obj.members]
        elif isinstance(obj, dict):
            pending += [*obj, *obj.values()]
        elif isinstance(obj, list | tuple | set | frozenset):
            pending += obj
    return dtypes


def _not_a_checkpoint(where: str, obj: object) -> CheckpointError:
    name = foreign_name(obj)
    what = f"would call {name}, so it was refused and nothing was run" if name else "has no tensors"
    return UnreadableError(f"{where} is a pickle that {what}; pass a state dict from torch.save")


def read_entries(
    folder: BaseFolder, name: str, entry: MakeEntry = TorchFile.entry
) -> list[StoredEntry]:
    file = open_file(folder, name)
    with parsing(file.where, _WHAT):
        found = list(file.leaves(file.root))
        if [path for path, _ in found] == [()]:
            if not isinstance(only := entry(file, ("tensor",), file.root), Tensor):
                raise _not_a_checkpoint(file.where, file.root)
            return [only]
        return [entry(file, path, obj) for path, obj in found]


def read(folder: BaseFolder, name: str, entry: MakeEntry = TorchFile.entry) -> EntryCatalog:
    catalog = EntryCatalog("torch", index_files=[name])
    with parsing(folder.where(name), _WHAT):
        try:
            entries = read_entries(folder, name, entry)
        except DamageError:
            _refuse_other_archives(folder, name)
            raise
        catalog.extend(entries)
    return catalog


def _refuse_other_archives(folder: BaseFolder, name: str) -> None:
    """Raises for a valid zip that something else wrote, since that is no damaged checkpoint."""
    try:
        listing = zipfile.ZipFile(SpanFile(folder, Span(name, 0, folder.size(name)))).namelist()
    except zipfile.BadZipFile:
        return
    where = folder.where(name)
    members = {path.partition("/")[2] for path in listing}
    if "archive_format" in members:
        raise CheckpointError(
            f"{where} is a program from torch.export; write its weights with "
            "torch.save(torch.export.load(path).state_dict, ...)"
        )
    if not members & {"data.pkl", "data/0", "version"}:
        raise CheckpointError(
            f"{where} is a zip archive that torch.save did not write; pass a checkpoint, unpacked"
        )
