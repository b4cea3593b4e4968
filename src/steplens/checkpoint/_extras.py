"""What we add to a format that has no place for it, as one versioned JSON document."""

import base64
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from steplens.checkpoint._dtypes import numpy_dtype, raw_bytes
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._model import Value, constant, dotted
from steplens.core.dtypes import DTYPES

KEY = "steplens"
VERSION = 1


class Extras(msgspec.Struct, omit_defaults=True):
    version: int
    crc32: dict[str, str] = {}
    """Of each tensor's bytes in this file, as eight hex digits."""
    shapes: dict[str, tuple[int, ...]] = {}
    """The global shape, where the file has a part only."""
    values: list[tuple[tuple[str | int, ...], Any]] = []
    """Each path with its data as `encoded` gives it."""

    def entries(self) -> Iterator[Value]:
        for path, data in self.values:
            is_strings = isinstance(data, dict) and "strings" in data
            shape = tuple(data["strings"][0]) if is_strings else None
            yield constant(dotted(path), path, decoded(data), shape)


def read_extras(document: Any, where: str) -> Extras:
    if document is None:
        return Extras(VERSION)
    document = msgspec.json.decode(document) if isinstance(document, str) else document
    if document["version"] != VERSION:
        raise CheckpointError(f"{where} was written by a newer steplens; upgrade it")
    return msgspec.convert(document, Extras)


_SURROGATE = re.compile("[\ud800-\udfff]")
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encoded(data: Any) -> Any:
    """JSON. What JSON would alter is an object with one key, which says what it was."""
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
        return list(map(encoded, data))
    if kind in _SEQUENCES.values():
        members = data if kind is tuple else sorted(data, key=repr)
        return {kind.__name__: list(map(encoded, members))}
    if isinstance(data, dict):
        pairs = [[encoded(key), encoded(member)] for key, member in data.items()]
        return {"counter" if kind is Counter else "dict": pairs}
    if kind is bytes:
        return {"bytes": base64.b64encode(data).decode()}
    if kind is np.ndarray and data.dtype == object:
        return {"strings": [data.shape, list(map(encoded, data.flat))]}
    if isinstance(data, np.ndarray | np.generic) and data.dtype.name in DTYPES:
        array = np.array(data, numpy_dtype(data.dtype.name), order="C")
        described = [array.dtype.name, array.shape, encoded(raw_bytes(array).tobytes())]
        return {"array" if kind is np.ndarray else "scalar": described}
    raise UnreadableError(f"this format has no way to keep a {kind.__name__}")


def decoded(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(decoded, data))
    if not isinstance(data, dict):
        return data
    ((kind, body),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(decoded, body))
    if kind in ("dict", "counter"):
        mapping = dict(map(decoded, body))
        return mapping if kind == "dict" else Counter(mapping)
    if kind == "strings":
        return np.array(decoded(body[1]), object).reshape(body[0])
    if kind in ("array", "scalar"):
        array = np.frombuffer(decoded(body[2]), numpy_dtype(body[0])).reshape(body[1]).copy()
        return array if kind == "array" else array[()]
    parsers: dict[str, Any] = {"int": int, "float": float, "complex": complex}
    return base64.b64decode(body) if kind == "bytes" else parsers[kind](body)
