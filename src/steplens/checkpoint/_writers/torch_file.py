"""Pickles that name PyTorch's classes, and `torch.save` archives, made without PyTorch."""

import math
import pickle
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from steplens.checkpoint._boxes import Shape, row_major_strides
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import TORCH_STORAGES, itemsize_of

_ALIGNMENT_BYTES = 64
_ZIP32_LIMIT = 0xFFFFFFFF
_ZIP64_VERSION = 45
_FIRST_OF_1980 = 0x21


@dataclass(frozen=True)
class Name:
    """A class or function that a pickle refers to. Calling it describes a call."""

    module: str
    name: str

    def __call__(self, *args: Any) -> "ReduceCall":
        return ReduceCall(self, args)


@dataclass(frozen=True)
class ReduceCall:
    function: Name
    args: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Instance:
    """An object that is made without its `__init__`, and then given its state."""

    kind: Name
    state: Any


@dataclass(frozen=True)
class Persistent:
    key: tuple[Any, ...]


def dumps(root: Any) -> bytes:
    """Protocol 2, with only the opcodes that `torch.load(weights_only=True)` takes."""
    out = bytearray(pickle.PROTO + b"\2")
    memo: dict[str | Name, int] = {}

    def put(*objects: Any) -> None:
        for obj in objects:
            if isinstance(obj, bytes):
                out.extend(obj)
            elif isinstance(obj, str | Name) and obj in memo:
                out.extend(pickle.LONG_BINGET + struct.pack("<I", memo[obj]))
            elif isinstance(obj, str | Name):
                memo[obj] = len(memo)
                out.extend(_encode_name(obj) + pickle.LONG_BINPUT + struct.pack("<I", memo[obj]))
            else:
                put(*_opcodes(obj))

    put(root, pickle.STOP)
    return bytes(out)


def _encode_name(obj: str | Name) -> bytes:
    if isinstance(obj, Name):
        return pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode()
    text = obj.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text


def _opcodes(obj: Any) -> list[Any]:
    """Opcodes, as bytes, and the objects to put between them."""
    match obj:
        case None | bool() | int():
            return [pickle.dumps(obj, 2)[2:-1]]
        case tuple():
            return [pickle.MARK, *obj, pickle.TUPLE]
        case list():
            return [pickle.EMPTY_LIST, pickle.MARK, *obj, pickle.APPENDS]
        case dict():
            members = [member for pair in obj.items() for member in pair]
            return [pickle.EMPTY_DICT, pickle.MARK, *members, pickle.SETITEMS]
        case ReduceCall(function, args):
            return [function, args, pickle.REDUCE]
        case Instance(kind, state):
            return [kind, pickle.EMPTY_TUPLE, pickle.NEWOBJ, state, pickle.BUILD]
        case Persistent(key):
            return [key, pickle.BINPERSID]
    raise TypeError(type(obj))


def tensor_frame(shape: Shape, dtype: str, checksum: int = 0) -> tuple[bytes, bytes]:
    """The bytes of a `torch.save` archive that go before and after a tensor's own.

    `zipfile` would need the data in order, on one thread.
    """
    nbytes = math.prod(shape) * itemsize_of(dtype)
    return _frame(_tensor_pickle(shape, dtype), (nbytes, checksum))


def value_archive(data: object) -> bytes:
    return b"".join(_frame(pickle.dumps(data, 2), None))


@lru_cache(256)
def _tensor_pickle(shape: Shape, dtype: str) -> bytes:
    count = math.prod(shape)
    rest = (0, shape, row_major_strides(shape), False, Name("collections", "OrderedDict")())
    if dtype in TORCH_STORAGES:
        typed = Persistent(("storage", Name("torch", TORCH_STORAGES[dtype]), "0", "cpu", count))
        return dumps(Name("torch._utils", "_rebuild_tensor_v2")(typed, *rest))
    nbytes = count * itemsize_of(dtype)
    untyped = Persistent(("storage", Name("torch.storage", "UntypedStorage"), "0", "cpu", nbytes))
    return dumps(Name("torch._utils", "_rebuild_tensor_v3")(untyped, *rest, Name("torch", dtype)))


def _frame(pickled: bytes, storage: tuple[int, int] | None) -> tuple[bytes, bytes]:
    """The zip around a storage of this size and CRC. It comes last, so all else starts early."""
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    members = [(name, len(data), crc("crc32", data), data) for name, data in small.items()]
    members += [("data/0", *storage, b"")] if storage else []
    head = b""
    directory = b""
    for member, size, checksum, data in members:
        name = f"archive/{member}".encode()
        extra = struct.pack("<2H2Q", 1, 16, size, size) if size >= _ZIP32_LIMIT else b""
        stated = min(size, _ZIP32_LIMIT)
        common = struct.pack(
            "<5H3IH", _ZIP64_VERSION, 0, 0, 0, _FIRST_OF_1980, checksum, stated, stated, len(name)
        )
        where = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, len(head))
        directory += b"PK\1\2" + struct.pack("<H", _ZIP64_VERSION) + common + where + name + extra
        if member == "data/0":
            padding = -(len(head) + 34 + len(name) + len(extra)) % _ALIGNMENT_BYTES
            extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        head += b"PK\3\4" + common + struct.pack("<H", len(extra)) + name + extra + data
    start = len(head) + (storage[0] if storage else 0)
    return head, directory + _end_records(len(members), start, len(directory))


def _end_records(count: int, start: int, size: int) -> bytes:
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, size, min(start, _ZIP32_LIMIT), 0)
    if start < _ZIP32_LIMIT:
        return end
    version = _ZIP64_VERSION
    record = struct.pack("<Q2H2I4Q", 44, version, version, 0, 0, count, count, size, start)
    return b"PK\6\6" + record + b"PK\6\7" + struct.pack("<IQI", 0, start + size, 1) + end
