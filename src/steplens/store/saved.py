"""Saved runs: a manifest, and a folder of Parquet files for each table."""

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from steplens.core.errors import SteplensError
from steplens.core.progress import Progress
from steplens.store.capture import TABLE_TYPES, ProcessInfo, Tables
from steplens.store.dataset import Dataset, Part, Stored
from steplens.store.frames import from_frame, to_frame
from steplens.store.manifest import (
    MANIFEST_NAME,
    SAVED_VERSION,
    Manifest,
    SavedCapture,
    read_manifest,
)
from steplens.store.soundness import faults

_ABOUT_ONE_INVOCATION = ("python_scanner", "cache_unavailable", "no_such_rank")


def write_saved(dataset: Dataset, folder: Path, progress: Progress) -> None:
    """Fills an empty folder. Times in the files count from the run's origin."""
    captures = []
    helpers = []
    for part in dataset.with_helpers().parts:
        info = replace(part.info, origin_ns=dataset.origin_ns, member="", process=ProcessInfo())
        info = replace(info, has_old_steps=False)
        saved = SavedCapture(part.rank, part.capture, part.source, info, part.job)
        if part.rank < 0:
            helpers.append(saved)
        else:
            captures.append(saved)
        for name, table in part.load().by_name().items():
            (folder / name).mkdir(exist_ok=True)
            # Polars would report a full disk as an error of its own.
            encoded = io.BytesIO()
            to_frame(name, table, part.rank, part.capture).write_parquet(encoded)
            (folder / name / saved.file_name).write_bytes(encoded.getbuffer())
        progress.advance(part.info.entries)
    notes = [note for note in dataset.own_notes if note.kind not in _ABOUT_ONE_INVOCATION]
    manifest = Manifest("steplens-run", SAVED_VERSION, dataset.origin_ns, captures, notes, helpers)
    (folder / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def open_saved(folder: Path, is_portable: bool = False) -> Dataset:
    """A portable one can be sent to other processes, and so keeps no tables."""
    read = partial(_read_capture, folder.absolute())
    load = read if is_portable else lru_cache(maxsize=1)(read)
    return dataset_of(str(folder), read_manifest(folder), lambda c: partial(load, c.file_name))


def dataset_of(
    folder: str, manifest: Manifest, loader: Callable[[SavedCapture], Callable[[], Tables]]
) -> Dataset:
    if not manifest.captures:
        raise SteplensError(f"{folder}/{MANIFEST_NAME} lists no captures; export the run again")

    def part_of(saved: SavedCapture) -> Part:
        stored = Stored(replace(saved.info, has_old_steps=manifest.version == 1), loader(saved))
        key = f"{folder}/{saved.file_name}"
        return Part(saved.rank, saved.capture, saved.source, stored, 0, key, saved.job)

    parts = tuple(map(part_of, manifest.captures))
    helpers = tuple(map(part_of, manifest.helpers))
    return Dataset(folder, manifest.origin_ns, parts, tuple(manifest.notes), helpers=helpers)


def _read_capture(folder: Path, file_name: str) -> Tables:
    return read_tables({name: folder / name / file_name for name in TABLE_TYPES}, str(folder))


def read_tables(files: Mapping[str, Path], folder: str) -> Tables:
    """From each table's file, which may be a copy of the one in `folder`."""
    tables: dict[str, Any] = {}
    for name, table in TABLE_TYPES.items():
        try:
            with files[name].open("rb") as file:
                frame = pl.read_parquet(file)
            tables[name] = from_frame(table, _upgraded(frame) if name == "steps" else frame)
        except (OSError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            raise SteplensError(
                f"{folder}/{name}/{files[name].name} is missing or damaged; copy or export it again"
            ) from None
    read = Tables(**tables)
    for name, fault in faults(read):
        raise SteplensError(f"{folder}/{name}/{files[name].name} {fault}; export it again")
    return read


def _upgraded(steps: pl.DataFrame) -> pl.DataFrame:
    """In version 1 a step had no kind, and its host part was its marker."""
    if "host_end_ns" in steps.columns:
        return steps
    host_end = pl.col("host_start_ns") + pl.col("host_ns")
    return steps.with_columns(kind=pl.lit(None, pl.String), host_end_ns=host_end)
