"""Orbax's plain layout: uncompressed Zarr 2, a file for each chunk. It needs no TensorStore."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from steplens.checkpoint import _extras
from steplens.checkpoint._dtypes import is_numpy_dtype
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import KeyPath, Tensor, dotted_name
from steplens.checkpoint._pieces import Box, Piece, Shape, Span
from steplens.checkpoint._readers.orbax import MAPPING_KEY, SEQUENCE_KEY, STEP, STRINGS, TREE
from steplens.checkpoint._writers.base import Crcs, FileLayout, OutputTensor, Patch

# TensorStore reads a chunk whole, whatever part of it is wanted.
_MAX_CHUNK_BYTES = 64 << 20
_MAX_FILE_NAME_BYTES = 255
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_COMMIT = "commit_success.txt"
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
# Orbax's leaves that have no data, as `encode_value` gives them.
_EMPTY: dict[str, Any] = {"None": None, "Dict": {"dict": []}, "List": [], "Tuple": {"tuple": []}}


class OrbaxLayout(FileLayout):
    index = TREE

    def __init__(self, outputs: Sequence[OutputTensor], values: Mapping[KeyPath, Any]) -> None:
        """All values are kept exactly in the metadata. Simple ones are also leaves of the tree."""
        self._outputs = outputs
        self._values = values
        self._leaves = {
            path: data
            for path, data in values.items()
            if type(data) in (*_NUMBERS, str) or data in _EMPTY.values()
        }
        _require_tree([*(output.path for output in outputs), *self._leaves])
        self._chunks = list(map(_chunk_shape, outputs))
        self.tensors = list(map(_tensor, outputs, self._chunks))

    def patches(self, crcs: Crcs) -> Iterator[Patch]:
        kinds = {}
        strings = {}
        for output, tensor, chunk in zip(self._outputs, self.tensors, self._chunks, strict=True):
            kinds[output.path] = "scalar" if output.is_number else "np.ndarray"
            yield _zarray_patch(output.name, output.shape, chunk, output.dtype)
            for piece in tensor.pieces:
                # Zarr stores a chunk at the edge at its full size.
                if piece.box.shape != chunk:
                    yield Patch(piece.span.file, math.prod(chunk) * output.itemsize - 1, b"\0")
        for path, data in self._leaves.items():
            name = dotted_name(path)
            if dtype := _NUMBERS.get(type(data)):
                kinds[path] = "scalar"
                yield _zarray_patch(name, (), (), dtype)
                yield Patch(f"{name}/0", 0, np.array(data, dtype).tobytes())
            elif isinstance(data, str):
                kinds[path] = "string"
                strings[name] = data
            else:
                kinds[path] = next(kind for kind, empty in _EMPTY.items() if data == empty)
        if strings:
            yield _json_patch(STRINGS, strings)
        yield _json_patch(STEP, {"item_handlers": _HANDLER, "metrics": {}, "custom_metadata": {}})
        yield Patch(_COMMIT, 0, b"Written by steplens.\n")
        yield _json_patch(TREE, self._tree(kinds))

    def _tree(self, kinds: dict[KeyPath, str]) -> dict[str, Any]:
        extras = _extras.Extras(_extras.VERSION, values=list(self._values.items()))
        # Orbax rebuilds a list from its members, so it needs them in order and with no holes.
        lists = _whole_lists(kinds)
        leaves = {}
        for path in sorted(kinds, key=lambda path: [(isinstance(k, str), k) for k in path]):
            types = (SEQUENCE_KEY if path[:n] in lists else MAPPING_KEY for n in range(len(path)))
            keys = [{"key": str(k), "key_type": t} for k, t in zip(path, types, strict=True)]
            info = {"value_type": kinds[path], "skip_deserialize": kinds[path] in _EMPTY}
            leaves[str(tuple(map(str, path)))] = {"key_metadata": keys, "value_metadata": info}
        return {
            "tree_metadata": leaves,
            "use_ocdbt": False,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": {_extras.KEY: msgspec.to_builtins(extras)},
        }


def _whole_lists(paths: Iterable[KeyPath]) -> set[KeyPath]:
    keys: dict[KeyPath, set[str | int]] = defaultdict(set)
    for path in paths:
        for depth, key in enumerate(path):
            keys[path[:depth]].add(key)
    return {parent for parent, children in keys.items() if children == set(range(len(children)))}


def _require_tree(paths: Sequence[KeyPath]) -> None:
    parents = {dotted_name(path[:depth]) for path in paths for depth in range(1, len(path))}
    for name in map(dotted_name, paths):
        parts = name.split("/")
        is_long = any(len(part.encode(errors="replace")) > _MAX_FILE_NAME_BYTES for part in parts)
        is_reserved = parts[0] in (TREE, STEP, STRINGS, _COMMIT, "manifest.ocdbt")
        is_odd = {"", ".", ".."} & set(parts) or not name.isprintable() or "\\" in name
        if is_long or is_reserved or is_odd or name in parents:
            raise CheckpointError(
                f"Orbax makes a folder and a leaf of each name, and cannot of {name!r}; "
                "use --rename"
            )


def _chunk_shape(output: OutputTensor) -> Shape:
    """Zarr's chunks are all alike, so an axis but the first is cut only where it divides."""
    shard = next(iter(output.owners), Box.whole(output.shape)).shape
    chunk = [
        max(1, size if size % max(1, part) else part)
        for size, part in zip(output.shape, shard, strict=True)
    ]
    if chunk:
        chunk[0] = max(1, shard[0])
        if shard[0] == output.shape[0]:
            count = -(-math.prod(chunk) * output.itemsize // _MAX_CHUNK_BYTES)
            chunk[0] = -(-chunk[0] // count)
    return tuple(chunk)


def _tensor(output: OutputTensor, chunk: Shape) -> Tensor:
    whole = Box.whole(output.shape)
    pieces = []
    counts = [range(-(-size // step)) for size, step in zip(output.shape, chunk, strict=True)]
    for index in itertools.product(*counts):
        if box := Box.at(tuple(map(int.__mul__, index, chunk)), chunk).intersect(whole):
            file = f"{output.name}/{'.'.join(map(str, index)) or 0}"
            pieces.append(Piece(box, Span(file, 0, box.size * output.itemsize)))
    return Tensor(output.name, output.path, output.shape, output.dtype, tuple(pieces))


def _zarray_patch(name: str, shape: Shape, chunk: Shape, dtype: str) -> Patch:
    described = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunk,
        "dtype": np.dtype(dtype).str if is_numpy_dtype(dtype) else dtype,
        "order": "C",
        "dimension_separator": ".",
        **dict.fromkeys(("compressor", "filters", "fill_value")),
    }
    return _json_patch(f"{name}/.zarray", described)


def _json_patch(file: str, document: object) -> Patch:
    return Patch(file, 0, json.dumps(document).encode())
