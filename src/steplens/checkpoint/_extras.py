"""What we add to a format that has no place for it, as one versioned JSON document."""

import base64
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from steplens.checkpoint._dtypes import as_bytes, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._model import NonTensor
from steplens.core.dtypes import DTYPES

KEY = "steplens"
VERSION = 1
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Extras(msgspec.Struct, omit_defaults=True):
    """Checksums, shapes and non-tensor values, stored in a file's metadata under `KEY`."""

    version: int
    crc32: dict[str, str] = {}
    """The CRC of each tensor's bytes in this file, as eight hex digits."""
    shapes: dict[str, tuple[int, ...]] = {}
    """The global shape of each tensor of which the file has only a part."""
    values: list[tuple[tuple[str | int, ...], Any]] = []
    """Each non-tensor's path, with its data from `encode_value`."""

    def entries(self) -> Iterator[NonTensor]:
        for path, data in self.values:
            is_strings = isinstance(data, dict) and "strings" in data
            shape = tuple(data["strings"][0]) if is_strings else None
            yield NonTensor.constant(path, decode_value(data), shape)


def read_extras(document: Any, where: str) -> Extras:
    if document is None:
        return Extras(VERSION)
    document = msgspec.json.decode(document) if isinstance(document, str) else document
    if document["version"] != VERSION:
        raise CheckpointError(f"{where} was written by a newer steplens; upgrade it")
    return msgspec.convert(document, Extras)


def encode_value(data: Any) -> Any:
    """Plain data as JSON. What JSON would alter becomes an object whose one key names its type."""
    kind = type(data)
    if kind is str and _SURROGATE.search(data):
        raise UnreadableError("this format has no way to keep text that is not Unicode")
    if data is None or kind in (bool, str) or (kind is int and abs(data) < 2**53):
        return data
    if kind is float and math.isfinite(data):
        return data
    if kind in (int, float, complex):
        return {kind.__name__: repr(data)}
    if kind is list:
        return list(map(encode_value, data))
    if kind in _SEQUENCES.values():
        members = data if kind is tuple else sorted(data, key=repr)
        return {kind.__name__: list(map(encode_value, members))}
    if isinstance(data, dict):
        pairs = [[encode_value(key), encode_value(member)] for key, member in data.items()]
        return {"counter" if kind is Counter else "dict": pairs}
    if kind is bytes:
        return {"bytes": base64.b64encode(data).decode()}
    if kind is np.ndarray and data.dtype == object:
        return {"strings": [data.shape, list(map(encode_value, data.flat))]}
    if isinstance(data, np.ndarray | np.generic) and data.dtype.name in DTYPES:
        array = np.array(data, numpy_dtype(data.dtype.name), order="C")
        described = [array.dtype.name, array.shape, encode_value(as_bytes(array).tobytes())]
        return {"array" if kind is np.ndarray else "scalar": described}
    raise UnreadableError(f"this format has no way to keep a {kind.__name__}")


def decode_value(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(decode_value, data))
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(decode_value, body))
    if kind in ("dict", "counter"):
        mapping = dict(map(decode_value, body))
        return mapping if kind == "dict" else Counter(mapping)
    if kind == "strings":
        return np.array(decode_value(body[1]), object).reshape(body[0])
    if kind in ("array", "scalar"):
        array = np.frombuffer(decode_value(body[2]), numpy_dtype(body[0])).reshape(body[1]).copy()
        return array if kind == "array" else array[()]
    parsers: dict[str, Any] = {"int": int, "float": float, "complex": complex}
    return base64.b64decode(body) if kind == "bytes" else parsers[kind](body)
