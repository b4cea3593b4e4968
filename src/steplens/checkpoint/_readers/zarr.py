"""Zarr arrays, versions 2 and 3, as far as Orbax writes them. Each chunk is a piece."""

import itertools
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from steplens.checkpoint._boxes import Box, Shape, row_major
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import coded_dtype, itemsize_of, numpy_dtype
from steplens.checkpoint._model import Piece, Span, sizes
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._streams import Window
from steplens.core.dtypes import DTYPES

_MAX_CHUNKS = 1 << 20
# These take time and memory, but no bytes of the checkpoint. Orbax writes one for each shard.
_MAX_ABSENT_CHUNKS = 1 << 15
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class Store:
    folder: Folder
    find: Callable[[str], Span | None]
    has_every_chunk: bool
    """If not, a chunk that holds only the fill value was never written."""

    def read(self, span: Span) -> bytes:
        return Window(self.folder, span).read()


def array(store: Store, name: str, is_version_3: bool) -> tuple[Shape, str, list[Piece]] | None:
    """Its shape, dtype and pieces, or None if its description is gone."""
    if (span := store.find(f"{name}/{description_of(is_version_3)}")) is None:
        return None
    told = json.loads(store.read(span))
    shape = sizes(told["shape"])
    dtype, is_big_endian = _dtype(told["data_type" if is_version_3 else "dtype"])
    chunks = _version_3 if is_version_3 else _version_2
    whole, itemsize, pieces, absent = Box.whole(shape), itemsize_of(dtype), [], 0
    for stored, key, span in chunks(store, name, told, whole):
        if (absent := absent + (span is None)) > _MAX_ABSENT_CHUNKS:
            raise ValueError(f"{name!r} lacks more than {_MAX_ABSENT_CHUNKS:,} of its chunks")
        box = stored.overlap(whole) or whole
        strides = None if stored.shape[1:] == box.shape[1:] else row_major(stored.shape)
        if span is None and not store.has_every_chunk:
            fill = np.array(told["fill_value"] or 0, numpy_dtype(dtype)).tobytes()
            span, strides = Span(key, 0, len(fill), inline=fill), (0,) * len(shape)
        elif span is None:
            span = Span(key, 0, 1)
        elif span.is_plain:
            span = span._replace(stop=span.start + stored.size * itemsize)
        pieces.append(Piece(box, span, strides=strides, is_big_endian=is_big_endian))
    return shape, dtype, pieces


def description_of(is_version_3: bool) -> str:
    return "zarr.json" if is_version_3 else ".zarray"


def _dtype(stated: str) -> tuple[str, bool]:
    name = stated if stated in DTYPES else coded_dtype(stated).name
    return name, stated.startswith(">")


def _cells(box: Box, chunk: Shape) -> Iterator[tuple[Shape, Box]]:
    counts = [-(-size // step) for size, step in zip(box.shape, chunk, strict=True)]
    if math.prod(counts) > _MAX_CHUNKS:
        raise ValueError(f"an array of shape {box.shape} claims {math.prod(counts):,} chunks")
    # `product` makes a tuple of each range, even where another is empty.
    for index in itertools.product(*map(range, counts)) if all(counts) else ():
        yield index, Box.at(tuple(map(int.__mul__, index, chunk)), chunk).moved(box.start)


def _codec(name: str | None) -> Any:
    if name not in (None, "zstd", "gzip"):
        raise ValueError(f"it uses the codec {name!r}, which Orbax does not")
    return name


Chunks = Iterator[tuple[Box, str, Span | None]]


def _version_2(store: Store, name: str, told: Any, whole: Box) -> Chunks:
    if told["order"] != "C" or told["filters"]:
        raise ValueError(f"{name!r} is filtered or column-major, which Orbax never is")
    codec = _codec(told["compressor"] and told["compressor"]["id"])
    for index, box in _cells(whole, sizes(told["chunks"])):
        key = f"{name}/{told.get('dimension_separator', '.').join(map(str, index)) or 0}"
        span = store.find(key)
        yield box, key, span and span._replace(codec=codec)


def _version_3(store: Store, name: str, told: Any, whole: Box) -> Chunks:
    codecs, inner = told["codecs"], None
    if codecs[0]["name"] == "sharding_indexed":
        sharding = codecs[0]["configuration"]
        codecs, inner = sharding["codecs"], sizes(sharding["chunk_shape"])
    first, *rest = codecs
    is_little = first.get("configuration", {}).get("endian", "little") == "little"
    if first["name"] != "bytes" or not is_little or len(rest) > 1:
        raise ValueError(f"{name!r} has a chain of codecs that Orbax does not use")
    codec = _codec(rest[0]["name"] if rest else None)
    for index, box in _cells(whole, sizes(told["chunk_grid"]["configuration"]["chunk_shape"])):
        key = "/".join([name, "c", *map(str, index)])
        span = store.find(key)
        is_there = span and (span.inline is not None or store.folder.stat(span.file))
        if span is None or inner is None or not is_there:
            yield box, key, span and span._replace(codec=codec)
            continue
        for part, own in _inner_chunks(store, span, box, inner):
            if part.overlap(whole):
                yield part, key, own and own._replace(codec=codec)


def _inner_chunks(
    store: Store, span: Span, box: Box, inner: Shape
) -> Iterator[tuple[Box, Span | None]]:
    """A shard ends with an offset and a length for each of its chunks, and their checksum."""
    cells = [cell for _, cell in _cells(box, inner)]
    window = Window(store.folder, span)
    window.seek(-16 * len(cells) - 4, os.SEEK_END)
    table = window.read()
    if crc("crc32c", table[:-4]) != int.from_bytes(table[-4:], "little"):
        raise ValueError(f"the index of a shard in {span.file} fails its checksum")
    for cell, (start, length) in zip(cells, struct.iter_unpack("<QQ", table[:-4]), strict=True):
        inline = span.inline and span.inline[start : start + length]
        own = Span(span.file, span.start + start, span.start + start + length, inline=inline)
        yield cell, None if start == _ABSENT else own
