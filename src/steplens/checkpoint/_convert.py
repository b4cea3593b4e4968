"""`convert`: any checkpoint into DCP, safetensors or Orbax, in any layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from steplens.checkpoint import _target
from steplens.checkpoint._checkpoint import Checkpoint, layout_text, source_of
from steplens.checkpoint._conversion.casting import require_sound_scales, scales_of
from steplens.checkpoint._conversion.planning import Format, Wishes, format_for, plan
from steplens.checkpoint._conversion.running import Job
from steplens.checkpoint._copies import disagreements
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._selection import Patterns
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.locations import Location, Options, folder_at
from steplens.checkpoint._sweep import DEFAULT_MEMORY, Budget
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import connect
from steplens.sharding import Layout, Mesh


@dataclass(frozen=True)
class Converted:
    """One entry of the output. A value that is no tensor has only its names."""

    name: str
    source: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    layout: str | None = None
    source_dtype: str | None = None
    source_layout: str | None = None
    bytes: int | None = None


@dataclass(frozen=True)
class Conversion:
    """What was done, or after a dry run what would be."""

    destination: str
    format: str
    ranks: int
    files: int
    largest_file_bytes: int
    max_memory_bytes: int
    """The cap that it was planned for."""
    bytes_read: int
    """From the source since it was opened, its indexes included."""
    reads: int
    bytes_written: int
    """The output's size, less `bytes_resumed`."""
    bytes_checked: int
    """Read back from the output."""
    bytes_resumed: int
    """Already there from an interrupted run."""
    dry_run: bool
    rows: tuple[Converted, ...] = field(repr=False)
    notes: tuple[Note, ...]


def convert(
    source: Location | Checkpoint,
    destination: Location,
    format: Format | None = None,
    *,
    ranks: int | None = None,
    mesh: Mesh | str | None = None,
    layouts: Mapping[str, Layout | str] | None = None,
    select: Patterns = None,
    drop: Patterns = None,
    rename: Mapping[str, str] | None = None,
    cast: Any = None,
    rank_state: Literal["keep", "drop"] | None = None,
    max_file_size: int | str | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
    dry_run: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    storage_options: Options = None,
    scheduler: Any = None,
) -> Conversion:
    """Streams `source` into a new checkpoint. The same call resumes an interrupted one.

    `format` is by default safetensors if `destination` ends so, and else the source's.
    Patterns are globs on the source's names; `rename` maps regular expressions to replacements.
    `cast` is one dtype for all floating-point weights, or a dtype for each pattern. It applies
    the scales of fp8 weights, and refuses other quantized ones.
    `max_file_size` is for a safetensors folder, and is 5GB unless given.
    `storage_options` go to the destination's fsspec file system; `open` takes the source's.
    `scheduler` is a Dask scheduler's address, or a `distributed.Client`, to do the copying.
    """
    wishes = Wishes(ranks, mesh, layouts, select, drop, rename, cast, rank_state, max_file_size)
    how = How(max_memory, dry_run, overwrite, sync, storage_options, scheduler)
    return run(source_of(source), destination, format, wishes, how, Progress())


@dataclass(frozen=True)
class How:
    max_memory: int | str
    dry_run: bool
    overwrite: bool
    sync: bool
    storage_options: Options = None
    scheduler: Any = None


def run(
    source: Source,
    destination: Location,
    format: Format | None,
    wishes: Wishes,
    how: How,
    progress: Progress,
) -> Conversion:
    at = folder_at(destination, how.storage_options)
    budget = Budget.of(how.max_memory, source.folder)
    is_named_safetensors = at.root.endswith(".safetensors")
    format = format_for(source, format, is_named_safetensors)
    is_one_file = format == "safetensors" and is_named_safetensors
    scheduler = connect(how.scheduler)
    _target.require_apart(at, source)
    planned = plan(source, format, wishes, is_one_file)
    job = Job(source, planned, budget, progress, at, scheduler)
    scales = scales_of(planned.tensors)
    if differing := disagreements(source, [*planned.tensors, *scales], budget.slab_bytes):
        raise CheckpointError(
            f"{differing[0].message}, so {differing[0].name!r} has no one value; "
            "convert just one of the files, or pass --drop"
        )
    unread = 0, 0
    if how.dry_run:
        _target.require_free(at, None if is_one_file else job.sizes, how.overwrite)
        unread = job.cost()
    else:
        require_sound_scales(source, scales, budget)
        job.run(is_one_file, how.overwrite, how.sync)

    rows = [
        Converted(
            name=new.name,
            source=old.name,
            shape=new.shape,
            dtype=new.dtype,
            layout=layout_text(new),
            source_dtype=old.dtype,
            source_layout=layout_text(old),
            bytes=new.nbytes,
        )
        for old, new in zip(planned.tensors, planned.blueprint.tensors, strict=True)
    ]
    rows += [Converted(new, old) for old, new in planned.values.items()]
    return Conversion(
        destination=at.label,
        format=format,
        ranks=planned.ranks,
        files=len(job.sizes),
        largest_file_bytes=max(job.sizes.values()),
        max_memory_bytes=budget.cap_bytes,
        bytes_read=source.folder.meter.bytes + unread[0],
        reads=source.folder.meter.reads + unread[1],
        bytes_written=sum(job.sizes.values()) - job.bytes_resumed,
        bytes_checked=job.bytes_checked,
        bytes_resumed=job.bytes_resumed,
        dry_run=how.dry_run,
        rows=tuple(rows),
        notes=planned.notes.worded(),
    )
