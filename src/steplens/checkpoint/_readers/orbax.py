"""Orbax's tree checkpoints: a JSON tree over Zarr arrays, in plain files or in OCDBT."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from steplens.checkpoint import _extras
from steplens.checkpoint._errors import DamageError, parsing
from steplens.checkpoint._model import (
    Catalogue,
    KeyPath,
    Span,
    Tensor,
    constant,
    dotted,
    unreadable,
)
from steplens.checkpoint._readers import ocdbt, zarr
from steplens.checkpoint._storage.folder import Folder

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
SEQUENCE_KEY, MAPPING_KEY = 1, 2
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_OWN_FILES = (STEP, STRINGS, "_sharding", "commit_success.txt", "array_metadatas", "d")
_JSON_ITEMS = ("metadata", "metrics")
_PROCESS = "ocdbt.process_"
_OWN_FOLDER = re.compile(r"array_metadatas|descriptor|d|ocdbt\.process_\w+(/d)?")
_OWN_FILE = re.compile(
    rf"{STEP}|_strings\.json|_sharding|commit_success\.txt|array_metadatas/process_\w+"
    r"|descriptor/descriptor\.pbtxt|(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
)
_WHAT = "Orbax checkpoint"


def read(folder: Folder) -> Catalogue:
    catalogue = Catalogue("orbax")
    with parsing(folder.label, _WHAT):
        if folder.stat(TREE):
            _add_tree(catalogue, folder, "", ())
        else:
            _add_items(catalogue, folder)
    names = folder.names()
    catalogue.index_files += [n for n in names if n in _OWN_FILES or n.startswith(_PROCESS)]
    if ".orbax-checkpoint-tmp" in folder.root:
        catalogue.notes.warn("unfinished", "Orbax never finished this save")
        catalogue.broken["commit_success.txt"] = "was never written, as Orbax never finished"
    return catalogue


def bookkeeping(folder: Folder, catalogue: Catalogue) -> Iterator[str]:
    """The files that Orbax writes and reading does not need."""

    def under(item: str, inner: str) -> Iterator[str]:
        for name, is_folder in folder.names(posixpath.join(item, inner).rstrip("/")).items():
            path = posixpath.join(inner, name)
            if is_folder and _OWN_FOLDER.fullmatch(path):
                yield from under(item, path)
            elif _OWN_FILE.fullmatch(path):
                yield posixpath.join(item, path)

    items = {""}
    for parent, name in map(posixpath.split, catalogue.index_files):
        if name in (TREE, *_JSON_ITEMS):
            items.add(parent)
        elif name == zarr.description_of(False):
            # The one chunk of a number, which is read from our metadata instead.
            yield f"{parent}/0"
    for item in items:
        yield from under(item, "")


def _add_items(catalogue: Catalogue, folder: Folder) -> None:
    """A manager's step has a folder for each."""
    handlers = json.loads(folder.read(STEP)).get("item_handlers")
    if isinstance(handlers, str):
        raise DamageError(f"{folder.where(TREE)} is missing; put it back")
    items = list(handlers or (name for name, is_folder in folder.names().items() if is_folder))
    for item in items:
        files = [f"{item}/{name}" for name in _JSON_ITEMS if folder.stat(f"{item}/{name}")]
        if folder.stat(f"{item}/{TREE}"):
            # One unnamed item is called this, and is restored without the name.
            _add_tree(catalogue, folder, item, () if items == ["default"] else (item,))
        elif files:
            catalogue.add(constant(item, (item,), json.loads(folder.read(files[0]))))
            catalogue.index_files += files
        elif folder.names(item):
            catalogue.add(unreadable(item, "it is an item with no tree that is not JSON either"))
        else:
            catalogue.lost[item] = item


def _add_tree(catalogue: Catalogue, outer: Folder, item: str, prefix: KeyPath) -> None:
    folder = outer.beside(item) if item else outer
    told = json.loads(folder.read(TREE))
    custom = told.get("custom_metadata") or {}
    extras = _extras.read_extras(custom.pop(_extras.KEY, None), folder.label)
    catalogue.metadata |= {key: json.dumps(data) for key, data in custom.items()}
    exact = {value.path: value for value in extras.entries()}
    strings = json.loads(folder.read(STRINGS)) if folder.stat(STRINGS) else {}
    files = [TREE]
    store = _store(folder, told, files)
    is_version_3 = bool(told.get("use_zarr3"))

    def inside(name: str) -> str:
        return posixpath.join(item, name)

    for leaf in told["tree_metadata"].values():
        own = tuple(map(_key, leaf["key_metadata"]))
        kind, key, path = leaf["value_metadata"]["value_type"], dotted(own), (*prefix, *own)
        name, description = dotted(path), f"{key}/{zarr.description_of(is_version_3)}"
        if store.find(description) and not told.get("use_ocdbt"):
            files.append(description)
        if own in exact:
            continue
        if kind in _EMPTY or key in strings:
            catalogue.add(constant(name, path, strings.get(key, _EMPTY.get(kind))))
        elif found := zarr.array(store, key, is_version_3):
            shape, dtype, pieces = found
            moved = (p._replace(span=p.span._replace(file=inside(p.span.file))) for p in pieces)
            catalogue.add(Tensor(name, path, shape, dtype, tuple(moved), kind == "scalar"))
        else:
            catalogue.lost[name] = inside(STRINGS if kind == "string" else description)
    for own, value in exact.items():
        catalogue.add(replace(value, name=dotted((*prefix, *own)), path=(*prefix, *own)))
    catalogue.index_files += map(inside, files)
    processes = [name for name in folder.names() if name.startswith(_PROCESS)]
    catalogue.ranks = max(catalogue.ranks, len(processes))
    if not (store.has_every_chunk or told.get("use_ocdbt")):
        catalogue.notes.inform(
            "sparse_chunks", "this Orbax left out chunks of zeros, so a lost chunk reads as zeros"
        )


def _key(told: dict[str, Any]) -> str | int:
    return int(told["key"]) if told["key_type"] == SEQUENCE_KEY else str(told["key"])


def _store(folder: Folder, told: dict[str, Any], files_read: list[str]) -> zarr.Store:
    def in_files(key: str) -> Span | None:
        found = folder.stat(key)
        return found and Span(key, 0, found.size)

    told.setdefault("use_ocdbt", bool(folder.stat(ocdbt.MANIFEST)))
    find = ocdbt.spans_by_key(folder, files_read).get if told["use_ocdbt"] else in_files
    return zarr.Store(folder, find, bool(told.get("store_array_data_equal_to_fill_value")))
