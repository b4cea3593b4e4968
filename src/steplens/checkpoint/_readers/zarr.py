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

from steplens.checkpoint._boxes import Box, Shape, row_major_strides
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import itemsize_of, numpy_dtype, parse_type_code
from steplens.checkpoint._model import Piece, Span, check_sizes
from steplens.checkpoint._storage import BaseFolder, SpanFile
from steplens.core.dtypes import DTYPES

_MAX_CHUNKS = 1 << 20
# These take time and memory, but no bytes of the checkpoint. Orbax writes one for each shard.
_MAX_ABSENT_CHUNKS = 1 << 15
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class ZarrStore:
    """The key-value store under Zarr arrays: plain files, or an OCDBT database."""

    folder: BaseFolder
    find: Callable[[str], Span | None]
    has_every_chunk: bool
    """If false, a chunk that holds only the fill value was never written."""


def read_array(
    store: ZarrStore, name: str, is_version_3: bool
) -> tuple[Shape, str, list[Piece]] | None:
    """The shape, dtype and pieces of an array, or None if its metadata is missing."""
    if (span := store.find(f"{name}/{metadata_name(is_version_3)}")) is None:
        return None
    metadata = json.loads(SpanFile(store.folder, span).read())
    shape = check_sizes(metadata["shape"])
    stated = metadata["data_type" if is_version_3 else "dtype"]
    dtype = stated if stated in DTYPES else parse_type_code(stated).name
    chunks = _chunks_v3 if is_version_3 else _chunks_v2
    whole = Box.whole(shape)
    itemsize = itemsize_of(dtype)
    pieces = []
    absent = 0
    for stored, key, span in chunks(store, name, metadata, whole):
        if (absent := absent + (span is None)) > _MAX_ABSENT_CHUNKS:
            raise ValueError(f"{name!r} lacks more than {_MAX_ABSENT_CHUNKS:,} of its chunks")
        box = stored.intersect(whole) or whole
        strides = None if stored.shape[1:] == box.shape[1:] else row_major_strides(stored.shape)
        if span is None and not store.has_every_chunk:
            fill = np.array(metadata["fill_value"] or 0, numpy_dtype(dtype)).tobytes()
            span = Span(key, 0, len(fill), inline=fill)
            strides = (0,) * len(shape)
        elif span is None:
            span = Span(key, 0, 1)
        elif span.is_plain:
            span = span._replace(stop=span.start + stored.size * itemsize)
        pieces.append(Piece(box, span, strides=strides, is_big_endian=stated.startswith(">")))
    return shape, dtype, pieces


def metadata_name(is_version_3: bool) -> str:
    return "zarr.json" if is_version_3 else ".zarray"


def _cells(box: Box, chunk: Shape) -> Iterator[tuple[Shape, Box]]:
    counts = [-(-size // step) for size, step in zip(box.shape, chunk, strict=True)]
    if math.prod(counts) > _MAX_CHUNKS:
        raise ValueError(f"an array of shape {box.shape} claims {math.prod(counts):,} chunks")
    # `product` makes a tuple of each range, even where another is empty.
    for index in itertools.product(*map(range, counts)) if all(counts) else ():
        yield index, Box.at(tuple(map(int.__mul__, index, chunk)), chunk).shifted(box.start)


def _codec(name: str | None) -> Any:
    if name not in (None, "zstd", "gzip"):
        raise ValueError(f"it uses the codec {name!r}, which Orbax does not")
    return name


Chunks = Iterator[tuple[Box, str, Span | None]]


def _chunks_v2(store: ZarrStore, name: str, metadata: Any, whole: Box) -> Chunks:
    if metadata["order"] != "C" or metadata["filters"]:
        raise ValueError(f"{name!r} is filtered or column-major, which Orbax never is")
    codec = _codec(metadata["compressor"] and metadata["compressor"]["id"])
    for index, box in _cells(whole, check_sizes(metadata["chunks"])):
        key = f"{name}/{metadata.get('dimension_separator', '.').join(map(str, index)) or 0}"
        span = store.find(key)
        yield box, key, span and span._replace(codec=codec)


def _chunks_v3(store: ZarrStore, name: str, metadata: Any, whole: Box) -> Chunks:
    codecs = metadata["codecs"]
    inner = None
    if codecs[0]["name"] == "sharding_indexed":
        sharding = codecs[0]["configuration"]
        codecs = sharding["codecs"]
        inner = check_sizes(sharding["chunk_shape"])
    first, *rest = codecs
    is_little = first.get("configuration", {}).get("endian", "little") == "little"
    if first["name"] != "bytes" or not is_little or len(rest) > 1:
        raise ValueError(f"{name!r} has a chain of codecs that Orbax does not use")
    codec = _codec(rest[0]["name"] if rest else None)
    chunk = check_sizes(metadata["chunk_grid"]["configuration"]["chunk_shape"])
    for index, box in _cells(whole, chunk):
        key = "/".join([name, "c", *map(str, index)])
        span = store.find(key)
        is_there = span and (span.inline is not None or store.folder.stat(span.file))
        if span is None or inner is None or not is_there:
            yield box, key, span and span._replace(codec=codec)
            continue
        for part, chunk_span in _inner_chunks(store, span, box, inner):
            if part.intersect(whole):
                yield part, key, chunk_span and chunk_span._replace(codec=codec)


def _inner_chunks(
    store: ZarrStore, span: Span, box: Box, inner: Shape
) -> Iterator[tuple[Box, Span | None]]:
    """The chunks in a shard, which ends with their offsets and lengths, and a checksum of those."""
    cells = [cell for _, cell in _cells(box, inner)]
    window = SpanFile(store.folder, span)
    window.seek(-16 * len(cells) - 4, os.SEEK_END)
    table = window.read()
    if crc("crc32c", table[:-4]) != int.from_bytes(table[-4:], "little"):
        raise ValueError(f"the index of a shard in {span.file} fails its checksum")
    for cell, (start, length) in zip(cells, struct.iter_unpack("<QQ", table[:-4]), strict=True):
        inline = span.inline and span.inline[start : start + length]
        chunk_span = Span(span.file, span.start + start, span.start + start + length, inline=inline)
        yield cell, None if start == _ABSENT else chunk_span
