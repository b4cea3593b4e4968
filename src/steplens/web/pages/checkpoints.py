"""The checkpoints under the served folder, and the contents of one. Only their indexes are read."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

from steplens.api.operation import Option
from steplens.api.tensors import list_
from steplens.core.errors import SteplensError
from steplens.core.notes import Notes, valid_utf8
from steplens.core.numbers import natural_key
from steplens.core.progress import Progress
from steplens.core.units import format_bytes
from steplens.fs.files import stat
from steplens.fs.url import Location, relative
from steplens.ingest.discover import list_candidates
from steplens.ingest.library import Library
from steplens.store.cache import Cache
from steplens.views import charts
from steplens.views.blocks import Column, DataTable, Row
from steplens.web.pages import blocks
from steplens.web.pages.blocks import PageBlock, pick

# A shard makes a checkpoint of its folder. A whole file is one by itself.
_SHARD = re.compile(
    r"_(CHECKPOINT_)?METADATA|.*(\.distcp|\.index\.json|_optim_states\.pt|-of-[0-9]+\.safetensors)"
)
_WHOLE = re.compile(r".*\.(safetensors|pt|pth|ckpt|index)|(pytorch|adapter)_model.*\.bin")
_ORBAX_STEP = "_CHECKPOINT_METADATA"
_NAME_PART = re.compile(r"[^./]*[./]?")
_LISTED_COLUMNS = [Column.text("name", "checkpoint"), Column.size("bytes", "size")]
_PART_COLUMNS = [
    Column.text("prefix", "names that start with"),
    Column.integer("entries", "entries"),
    Column.size("bytes", "size"),
    Column.share("share", "share"),
]


def find_checkpoints(library: Library) -> dict[str, tuple[Location, list[Location]]]:
    """By its name, the path and the visible files of each. A request can name nothing else."""
    listing = list_candidates(library.root, Cache(), Notes())
    files = [f for f in listing.files if library.follow_links or f not in listing.linked_out]
    if files == [library.root]:
        return {".": (library.root, files)} if _WHOLE.fullmatch(library.root.name) else {}
    places = {relative(file, library.root): file for file in files}
    folders = {place.parent for place in places if _SHARD.fullmatch(place.name)}
    found = defaultdict(list)
    for place, file in places.items():
        if homes := [folder for folder in place.parents if folder in folders]:
            # An Orbax step has a folder for each item, and a run's folder may hold its last save.
            is_step = homes[-1] / _ORBAX_STEP in places
            found[homes[-1] if is_step else homes[0]].append(file)
        elif _WHOLE.fullmatch(place.name):
            found[place].append(file)
    return {
        valid_utf8(place.as_posix()): (library.root / place, found[place])
        for place in sorted(found, key=lambda place: natural_key(str(place)))
    }


def checkpoint_list(library: Library) -> list[PageBlock]:
    """A table of the checkpoints, or nothing if there are none."""
    rows = [
        {"name": name, "bytes": sum(each.size or 0 for each in map(stat, files) if each)}
        for name, (_, files) in find_checkpoints(library).items()
    ]

    def link(row: Row) -> Row:
        return {"page": "checkpoints", "checkpoint": row["name"]}

    table = DataTable.of_rows(rows, _LISTED_COLUMNS)
    return [blocks.table("Checkpoints", table, link)] if rows else []


def checkpoints(
    library: Library,
    checkpoint: Annotated[str | None, Option("A name from the list of checkpoints.")] = None,
    prefix: Annotated[str, Option("Only the entries whose names start so.")] = "",
) -> list[PageBlock]:
    """What a checkpoint holds: by part of the model, by type, and entry by entry."""
    found = find_checkpoints(library)
    if not found:
        advice = "DCP, safetensors, Orbax, DeepSpeed, TensorFlow and torch.save files show here."
        return [blocks.empty("There is no checkpoint under this folder", advice)]
    if checkpoint is None and len(found) > 1:
        return checkpoint_list(library)
    name = checkpoint or next(iter(found))
    names = {each: each for each in found}
    menu = blocks.choice("Checkpoint", "checkpoint", names, name, ["prefix"]) | {"as_menu": True}
    try:
        if name not in found:
            raise SteplensError(f"there is no checkpoint {name!r} here; choose another")
        path, files = found[name]
        result = library.results.get(
            ("checkpoint", path, *map(stat, files)),
            lambda: list_(Progress(), path, follow_links=library.follow_links),  # type: ignore[arg-type]
        )
    except SteplensError as error:
        return [menu, blocks.failure("This checkpoint cannot be read", error)]
    described = blocks.blocks_of(result, 0)
    whole = pick(described, DataTable)[-1]
    rows = [row for row in whole.rows if row["name"].startswith(prefix)]
    page = [menu, blocks.headline(described) | {"notes": blocks.note_items(result.notes)}]
    if prefix:
        ends = [match.end() for match in _NAME_PART.finditer(prefix) if match[0]]
        parts = [
            (prefix[a:b], {"prefix": prefix[:b]}) for a, b in zip([0, *ends], ends, strict=False)
        ]
        page.append(blocks.trail([("All entries", {"prefix": None}), *parts]))
    halves = [*_parts(rows, prefix), *_types(rows)]
    page += [each | {"half": len(halves) == 2} for each in halves]
    return [*page, blocks.table("Entries", DataTable(whole.columns, rows, len(rows)))]


def _parts(rows: Sequence[Row], prefix: str) -> list[PageBlock]:
    """The entries by the next part of their names in which they differ."""
    if len(rows) < 2:
        return []
    depth = len(prefix)
    while True:
        groups = defaultdict(list)
        for row in rows:
            part = _NAME_PART.match(row["name"], depth)
            groups[row["name"][: part.end() if part else depth]].append(row["bytes"] or 0)
        if len(groups) > 1 or len(shared := next(iter(groups))) == depth:
            break
        depth = len(shared)
    total = sum(map(sum, groups.values())) or 1
    parts = [
        {"prefix": name, "entries": len(sizes), "bytes": sum(sizes), "share": sum(sizes) / total}
        for name, sizes in sorted(groups.items(), key=lambda item: natural_key(item[0]))
    ]

    def link(row: Row) -> Row | None:
        return {"prefix": row["prefix"]} if row["entries"] > 1 else None

    return [blocks.table("Parts", DataTable.of_rows(parts, _PART_COLUMNS), link)]


def _types(rows: Sequence[Row]) -> list[PageBlock]:
    sizes = Counter[str]()
    for row in rows:
        sizes[row["dtype"]] += row["bytes"] or 0
    if not (largest := (+sizes).most_common()):
        return []
    unit = format_bytes(largest[0][1]).split()[-1]
    names, values = zip(*largest, strict=True)
    spec = charts.stacked_bars(names, {"size": values}, [charts.BLUE], unit, unit)
    return [blocks.figure(charts.Chart("Size by type", spec))]
