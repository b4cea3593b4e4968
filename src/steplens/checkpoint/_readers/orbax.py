"""Orbax's tree checkpoints: a JSON tree over Zarr arrays, in plain files or in OCDBT.

Zarr versions 2 and 3 are read as far as Orbax writes them. Each chunk is a piece.
"""

import itertools
import json
import math
import os
import posixpath
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from steplens.checkpoint import _extras
from steplens.checkpoint._checksums import crc
from steplens.checkpoint._dtypes import itemsize_of, numpy_dtype, parse_type_code
from steplens.checkpoint._errors import CheckpointError, DamageError, parsing
from steplens.checkpoint._model import EntryCatalog, KeyPath, NonTensor, Tensor, dotted_name
from steplens.checkpoint._pieces import Box, Piece, Shape, Span, check_sizes, row_major_strides
from steplens.checkpoint._storage import BaseFolder, SpanFile
from steplens.core.dtypes import DTYPES

_Chunks = Iterator[tuple[Box, str, Span | None]]

_OCDBT_MANIFEST = "manifest.ocdbt"
TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
SEQUENCE_KEY = 1
MAPPING_KEY = 2
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_OWN_FILES = (STEP, STRINGS, "_sharding", "commit_success.txt", "array_metadatas", "d")
_JSON_ITEMS = ("metadata", "metrics")
_PROCESS = "ocdbt.process_"
_OWN_FOLDER = re.compile(r"array_metadatas|descriptor|d|ocdbt\.process_\w+(/d)?")
_OWN_FILE = re.compile(
    rf"{STEP}|_strings\.json|_sharding|commit_success\.txt|array_metadatas/process_\w+"
    r"|descriptor/descriptor\.pbtxt|(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
)
_MAX_CHUNKS = 1 << 20
# These take time and memory, but no bytes of the checkpoint. Orbax writes one for each shard.
_MAX_ABSENT_CHUNKS = 1 << 15
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class _ZarrStore:
    """The key-value store under Zarr arrays: plain files, or an OCDBT database."""

    folder: BaseFolder
    find: Callable[[str], Span | None]
    has_every_chunk: bool
    """If false, a chunk that holds only the fill value was never written."""


def _read_array(
    store: _ZarrStore, name: str, is_version_3: bool
) -> tuple[Shape, str, list[Piece]] | None:
    """The shape, dtype and pieces of an array, or None if its metadata is missing."""
    if (span := store.find(f"{name}/{_metadata_name(is_version_3)}")) is None:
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


def _metadata_name(is_version_3: bool) -> str:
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


def _chunks_v2(store: _ZarrStore, name: str, metadata: Any, whole: Box) -> _Chunks:
    if metadata["order"] != "C" or metadata["filters"]:
        raise ValueError(f"{name!r} is filtered or column-major, which Orbax never is")
    codec = _codec(metadata["compressor"] and metadata["compressor"]["id"])
    for index, box in _cells(whole, check_sizes(metadata["chunks"])):
        key = f"{name}/{metadata.get('dimension_separator', '.').join(map(str, index)) or 0}"
        span = store.find(key)
        yield box, key, span and span._replace(codec=codec)


def _chunks_v3(store: _ZarrStore, name: str, metadata: Any, whole: Box) -> _Chunks:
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
    store: _ZarrStore, span: Span, box: Box, inner: Shape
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


def _ocdbt_spans(folder: BaseFolder, files_read: list[str]) -> dict[str, Span]:
    """Where each value of an OCDBT database lies. TensorStore decodes the nodes that we fetch."""
    try:
        import tensorstore
    except ImportError:
        raise CheckpointError(
            f"{folder.label} is an Orbax checkpoint in TensorStore's OCDBT format; "
            "run pip install 'steplens[orbax]'"
        ) from None

    def decode(file: str, data: bytes, node: str | None) -> Any:
        files_read.append(file)
        store = tensorstore.KvStore.open("memory://").result()
        store[file] = data
        return tensorstore.ocdbt.dump(store, node).result()

    spans: dict[str, Span] = {}

    def visit(location: str, prefix: bytes) -> None:
        holder = _ocdbt_span(folder, location)
        alone = f"{location.rsplit(':', 2)[0]}:0:{holder.length}"
        for entry in decode(holder.file, folder.read(*holder[:3]), alone)["entries"]:
            if "location" in entry:
                visit(entry["location"], prefix + entry["subtree_common_prefix"])
                continue
            key = (prefix + entry["key"]).decode()
            if (inline := entry.get("inline_value")) is None:
                spans[key] = _ocdbt_span(folder, entry["indirect_value"])
            else:
                spans[key] = Span(holder.file, 0, len(inline), inline=inline)

    versions = decode(_OCDBT_MANIFEST, folder.read(_OCDBT_MANIFEST), None)["versions"]
    if versions and versions[-1]["root"]["statistics"]["num_keys"]:
        visit(versions[-1]["root"]["location"], b"")
    return spans


def _ocdbt_span(folder: BaseFolder, location: str) -> Span:
    _, base, relative, start, length = location.split(":")
    file = unquote(base + relative)
    folder.require_inside(file)
    return Span(file, int(start), int(start) + int(length))


def read(folder: BaseFolder) -> EntryCatalog:
    catalog = EntryCatalog("orbax")
    with parsing(folder.label, "Orbax checkpoint"):
        if folder.stat(TREE):
            _add_tree(catalog, folder, "", ())
        else:
            _add_items(catalog, folder)
    catalog.index_files += [n for n in folder.names() if n in _OWN_FILES or n.startswith(_PROCESS)]
    if ".orbax-checkpoint-tmp" in folder.root:
        catalog.notes.warn("unfinished", "Orbax never finished this save")
        catalog.broken["commit_success.txt"] = "was never written, as Orbax never finished"
    return catalog


def auxiliary_files(folder: BaseFolder, catalog: EntryCatalog) -> Iterator[str]:
    """The files that Orbax writes and reading does not need."""

    def under(item: str, inner: str) -> Iterator[str]:
        for name, is_folder in folder.names(posixpath.join(item, inner).rstrip("/")).items():
            path = posixpath.join(inner, name)
            if is_folder and _OWN_FOLDER.fullmatch(path):
                yield from under(item, path)
            elif _OWN_FILE.fullmatch(path):
                yield posixpath.join(item, path)

    items = {""}
    for parent, name in map(posixpath.split, catalog.index_files):
        if name in (TREE, *_JSON_ITEMS):
            items.add(parent)
        elif name == _metadata_name(False):
            # The one chunk of a number, which is read from our metadata instead.
            yield f"{parent}/0"
    for item in items:
        yield from under(item, "")


def _add_items(catalog: EntryCatalog, folder: BaseFolder) -> None:
    """Adds the items of a `CheckpointManager` step, which has a folder for each."""
    handlers = json.loads(folder.read(STEP)).get("item_handlers")
    if isinstance(handlers, str):
        raise DamageError(f"{folder.where(TREE)} is missing; put it back")
    items = list(handlers or (name for name, is_folder in folder.names().items() if is_folder))
    for item in items:
        files = [f"{item}/{name}" for name in _JSON_ITEMS if folder.stat(f"{item}/{name}")]
        if folder.stat(f"{item}/{TREE}"):
            # One unnamed item is called this, and is restored without the name.
            _add_tree(catalog, folder, item, () if items == ["default"] else (item,))
        elif files:
            catalog.add(NonTensor.constant((item,), json.loads(folder.read(files[0]))))
            catalog.index_files += files
        elif folder.names(item):
            cause = "it is an item with no tree that is not JSON either"
            catalog.add(NonTensor.unreadable((item,), cause))
        else:
            catalog.lost[item] = item


def _add_tree(catalog: EntryCatalog, outer: BaseFolder, item: str, prefix: KeyPath) -> None:
    folder = outer.relative(item) if item else outer
    metadata = json.loads(folder.read(TREE))
    custom = metadata.get("custom_metadata") or {}
    extras = _extras.read_extras(custom.pop(_extras.KEY, None), folder.label)
    catalog.metadata |= {key: json.dumps(data) for key, data in custom.items()}
    exact = {value.path: value for value in extras.entries()}
    strings = json.loads(folder.read(STRINGS)) if folder.stat(STRINGS) else {}
    files = [TREE]
    store = _open_store(folder, metadata, files)
    is_version_3 = bool(metadata.get("use_zarr3"))
    inside = partial(posixpath.join, item)
    for leaf in metadata["tree_metadata"].values():
        tree_path = tuple(map(_key, leaf["key_metadata"]))
        kind = leaf["value_metadata"]["value_type"]
        key = dotted_name(tree_path)
        path = (*prefix, *tree_path)
        name = dotted_name(path)
        description = f"{key}/{_metadata_name(is_version_3)}"
        if store.find(description) and not metadata.get("use_ocdbt"):
            files.append(description)
        if tree_path in exact:
            continue
        if kind in _EMPTY or key in strings:
            catalog.add(NonTensor.constant(path, strings.get(key, _EMPTY.get(kind))))
        elif found := _read_array(store, key, is_version_3):
            shape, dtype, pieces = found
            moved = (p._replace(span=p.span._replace(file=inside(p.span.file))) for p in pieces)
            catalog.add(Tensor(name, path, shape, dtype, tuple(moved), kind == "scalar"))
        else:
            catalog.lost[name] = inside(STRINGS if kind == "string" else description)
    for tree_path, value in exact.items():
        path = (*prefix, *tree_path)
        catalog.add(replace(value, name=dotted_name(path), path=path))
    catalog.index_files += map(inside, files)
    processes = [name for name in folder.names() if name.startswith(_PROCESS)]
    catalog.ranks = max(catalog.ranks, len(processes))
    if not (store.has_every_chunk or metadata.get("use_ocdbt")):
        catalog.notes.info(
            "sparse_chunks", "this Orbax left out chunks of zeros, so a lost chunk reads as zeros"
        )


def _key(metadata: dict[str, Any]) -> str | int:
    return int(metadata["key"]) if metadata["key_type"] == SEQUENCE_KEY else str(metadata["key"])


def _open_store(folder: BaseFolder, metadata: dict[str, Any], files_read: list[str]) -> _ZarrStore:
    def in_files(key: str) -> Span | None:
        found = folder.stat(key)
        return found and Span(key, 0, found.size)

    metadata.setdefault("use_ocdbt", bool(folder.stat(_OCDBT_MANIFEST)))
    find = _ocdbt_spans(folder, files_read).get if metadata["use_ocdbt"] else in_files
    return _ZarrStore(folder, find, bool(metadata.get("store_array_data_equal_to_fill_value")))
