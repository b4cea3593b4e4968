"""`diff`: two checkpoints by name and value, whatever their formats and layouts."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from steplens.checkpoint import _reading, selection
from steplens.checkpoint._checkpoint import Checkpoint, as_source
from steplens.checkpoint._computed import is_computed, stored_inputs
from steplens.checkpoint._dtypes import Array, as_bits, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encode_value
from steplens.checkpoint._model import NonTensor, StoredEntry, Tensor
from steplens.checkpoint._reading import DEFAULT_MEMORY, Batch, MemoryBudget, TensorReader
from steplens.checkpoint._storage import PathOrUrl, SpanDecoder
from steplens.checkpoint.mapping.mapped import regions_of, shapes_of
from steplens.checkpoint.selection import Patterns
from steplens.checkpoint.source import CheckpointSource
from steplens.checkpoint.tensor_map import MapOrPath, mapped_source
from steplens.core.notes import Note, Notes
from steplens.core.progress import Progress

# Comparing widens the elements that differ, several times over.
_MAX_COMPARED_ELEMENTS = 1 << 15
_MAX_SHOWN_CHARS = 40
_Operand = tuple[CheckpointSource, StoredEntry]


@dataclass(frozen=True)
class EntryDiff:
    name: str
    kind: str
    """`only_first`, `only_second`, `shape`, `dtype`, `values` or `copies_disagree`.

    `unreadable`, for an entry, and `not_read`, for a file, say that it was not compared.
    """
    message: str
    count: int | None = None
    """The number of elements that differ."""
    max_abs: float | None = None
    """The largest difference between two finite elements."""


@dataclass(frozen=True)
class Diff:
    differences: tuple[EntryDiff, ...]
    compared: int
    """The number of names that both checkpoints have."""
    notes: tuple[Note, ...]

    @property
    def same(self) -> bool:
        """Whether everything was compared and is equal."""
        return not self.differences

    @property
    def unchecked(self) -> tuple[EntryDiff, ...]:
        """Those of `differences` that were not compared, and so may be equal."""
        return tuple(each for each in self.differences if each.kind in ("unreadable", "not_read"))


@dataclass(frozen=True)
class DiffOptions:
    """The arguments of `diff` that decide what is compared, and how exactly."""

    select: Patterns
    drop: Patterns
    rename: Mapping[str, str] | None
    atol: float | None
    rtol: float | None
    tensor_map: MapOrPath | None = None

    @property
    def is_exact(self) -> bool:
        return self.atol is None and self.rtol is None


def diff(
    first: PathOrUrl | Checkpoint,
    second: PathOrUrl | Checkpoint,
    *,
    select: Patterns = None,
    drop: Patterns = None,
    rename: Mapping[str, str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
    tensor_map: MapOrPath | None = None,
) -> Diff:
    """Bit for bit, or with a tolerance by value: `|a - b| <= atol + rtol * |b|`, in any dtypes.

    `tensor_map` and then `rename` change the first, before `select` and `drop` apply to both.
    """
    options = DiffOptions(
        selection.as_list(select), selection.as_list(drop), rename, atol, rtol, tensor_map
    )
    return run_diff(as_source(first), as_source(second), options, max_memory, Progress())


def run_diff(
    a: CheckpointSource,
    b: CheckpointSource,
    options: DiffOptions,
    max_memory: int | str,
    progress: Progress,
) -> Diff:
    """`diff` on two open checkpoints, with a progress bar."""
    if not all(limit is None or 0 <= limit < math.inf for limit in (options.atol, options.rtol)):
        raise CheckpointError("a tolerance must be 0 or more; write it as 1e-6")
    budget = MemoryBudget.of(max_memory, max(a.folder, b.folder, key=lambda folder: folder.gap))
    a = mapped_source(a, options.tensor_map, shapes_of(b.catalog.entries))
    in_a = {new: old for old, new in selection.rename_all(a.names, options.rename).items()}
    in_b = set(b.names)
    all_names = [*dict.fromkeys([*in_a, *b.names])]
    _require_new_names(options, in_a, all_names)
    label = f"{a.label} or {b.label}"
    names = selection.select_names(all_names, options.select, options.drop, label)
    both = [name for name in names if name in in_a and name in in_b]
    for source in (a, b):
        source.folder.require_unchanged()
    a.require_entries(in_a[name] for name in both)
    b.require_entries(both)

    found: dict[str, EntryDiff | None] = {}
    pairs = []
    for name in names:
        if name not in in_a or name not in in_b:
            kind, side = ("only_first", a) if name in in_a else ("only_second", b)
            found[name] = EntryDiff(name, kind, f"only in {side.label}")
            continue
        x = a.entry(in_a[name])
        y = b.entry(name)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            found[name] = _diff_values(name, (a, x), (b, y), options)
        elif x.shape != y.shape:
            found[name] = EntryDiff(name, "shape", f"{list(x.shape)} against {list(y.shape)}")
        else:
            found[name] = None
            pairs.append((x, y))
    found |= _diff_tensors(a, b, pairs, options, budget, progress)
    for at, source in enumerate((a, b)):
        # Only one copy of each element was compared.
        new_names = {pair[at].name: pair[1].name for pair in pairs}
        tensors = [pair[at] for pair in pairs]
        tensors += stored_inputs(tensors)
        for stored_name, message, count in _reading.compare_replicas(
            source, tensors, budget.slab_bytes
        ):
            name = new_names.get(stored_name, stored_name)
            found[name] = found.get(name) or EntryDiff(name, "copies_disagree", message, count)
    differences = list(filter(None, found.values()))
    equal_files: list[str] = []
    if not options.select:
        files = set(a.unread_data()) & set(b.unread_data())
        equal_files = [file for file in files if _is_same_file(a, b, file, budget.slab_bytes)]
        differences += dict.fromkeys(x for side in (a, b) for x in _unread_files(side, equal_files))
    if not names:
        differences.append(EntryDiff(a.label, "not_read", "no entry is left to compare"))
    notes = Notes()
    for source in (a, b):
        notes.add_once([*source.catalog.notes.formatted(), *source.unread_notes(equal_files)])
    return Diff(tuple(differences), len(both), notes.formatted())


def _is_same_file(a: CheckpointSource, b: CheckpointSource, name: str, step: int) -> bool:
    first = a.folder.stat(name)
    second = b.folder.stat(name)
    if first is None or second is None or first.size != second.size:
        return False
    ranges = ((start, min(start + step, first.size)) for start in range(0, first.size, step))
    return all(a.folder.read(name, *each) == b.folder.read(name, *each) for each in ranges)


def _unread_files(source: CheckpointSource, equal_files: Collection[str]) -> Iterator[EntryDiff]:
    for file, message in source.unnamed_losses().items():
        yield EntryDiff(file, "not_read", message)
    for file in source.unread_data():
        if file not in equal_files:
            where = source.folder.where(file)
            yield EntryDiff(file, "not_read", f"not compared; pass {where} to compare it")


def _require_new_names(options: DiffOptions, in_a: Mapping[str, str], names: Sequence[str]) -> None:
    """Refuses a pattern that matches only the names from before the renaming, a likely slip."""
    for pattern in (*selection.as_list(options.select), *selection.as_list(options.drop)):
        if any(selection.matches(name, pattern) for name in names):
            continue
        for new, old in in_a.items():
            if selection.matches(old, pattern):
                raise CheckpointError(
                    f"{pattern!r} matches only names from before --rename, which diff applies "
                    f"first; match the new names, such as {new!r}"
                )


def _diff_tensors(
    a: CheckpointSource,
    b: CheckpointSource,
    pairs: Sequence[tuple[Tensor, Tensor]],
    options: DiffOptions,
    budget: MemoryBudget,
    progress: Progress,
) -> dict[str, EntryDiff]:
    tallies: dict[int, list[tuple[int, float | None]]] = defaultdict(list)
    progress.begin("Comparing", sum(x.box.size for x, _ in pairs))

    def work(readers: tuple[TensorReader, TensorReader], batch: Batch) -> None:
        xs, ys = (
            reader.arrays([(pairs[index][side], box) for index, box in batch.slabs])[0]
            for side, reader in enumerate(readers)
        )
        for (index, box), x, y in zip(batch.slabs, xs, ys, strict=True):
            flat_x = x.reshape(-1).view(numpy_dtype(pairs[index][0].dtype))
            flat_y = y.reshape(-1).view(numpy_dtype(pairs[index][1].dtype))
            for start in range(0, box.size, _MAX_COMPARED_ELEMENTS):
                part = slice(start, start + _MAX_COMPARED_ELEMENTS)
                if (tally := _count_differences(flat_x[part], flat_y[part], options))[0]:
                    tallies[index].append(tally)
            progress.advance(box.size)

    def begin() -> tuple[TensorReader, TensorReader]:
        return TensorReader(a, budget.slab_bytes, False), TensorReader(b, budget.slab_bytes, False)

    # A slab must wait for the one before it if either side is compressed.
    leading = [x if any(piece.span.codec for piece in x.pieces) else y for x, y in pairs]
    sizes = (
        (budget.slab_bytes_for(a, x) if is_computed(x) else budget.slab_bytes)
        // max(x.itemsize, y.itemsize)
        for x, y in pairs
    )
    tensors = list(chain.from_iterable(pairs))
    totals = sum(each.nbytes for each in tensors), sum(len(each.pieces) for each in tensors)
    threads = max(budget.threads_for(*totals, source.folder) for source in (a, b))
    lanes = _reading.plan_lanes(leading, sizes, [regions_of(x) for x, _ in pairs])
    _reading.run_lanes(lanes, threads, begin, work)

    found = {}
    for index, (x, y) in enumerate(pairs):
        count = sum(count for count, _ in tallies[index])
        largest = max((gap for _, gap in tallies[index] if gap is not None), default=None)
        dtypes = f"{x.dtype} against {y.dtype}"
        if count:
            message = f"{count:,} of {x.box.size:,} differ"
            message += f", by up to {largest:.3g}" if largest is not None else ""
            message += f"; {dtypes}" if x.dtype != y.dtype else ""
            found[y.name] = EntryDiff(y.name, "values", message, count, largest)
        elif x.dtype != y.dtype and options.is_exact:
            found[y.name] = EntryDiff(y.name, "dtype", f"{dtypes}, with equal values", 0)
    return found


def _count_differences(x: Array, y: Array, options: DiffOptions) -> tuple[int, float | None]:
    """How many elements differ, and the largest finite difference among them."""
    is_alike = x.dtype == y.dtype
    if is_alike:
        if not (unequal := as_bits(x) != as_bits(y)).any():
            return 0, None
        x = x[unequal]
        y = y[unequal]
    with np.errstate(all="ignore"):
        wide = np.result_type(*(np.complex128 if z.dtype.kind == "c" else float for z in (x, y)))
        wide_x = x.astype(wide)
        wide_y = y.astype(wide)
        gaps = np.abs(wide_x - wide_y)
        if x.dtype.kind in "iu" and y.dtype.kind in "iu":
            # Floats cannot tell large integers apart.
            gaps = np.maximum(gaps, x != y)
        is_close = gaps <= (options.atol or 0) + (options.rtol or 0) * np.abs(wide_y)
        is_close &= np.isfinite(gaps)
        is_close |= np.isnan(gaps) & ((wide_x == wide_y) | np.isnan(wide_x) & np.isnan(wide_y))
    gaps = gaps if is_alike and options.is_exact else gaps[~is_close]
    finite = gaps[np.isfinite(gaps)]
    return len(gaps), float(finite.max()) if len(finite) else None


def _diff_values(
    name: str, first: _Operand, second: _Operand, options: DiffOptions
) -> EntryDiff | None:
    try:
        x = _load_entry(*first)
        y = _load_entry(*second)
        if encode_value(x) == encode_value(y):
            return None
    except UnreadableError as error:
        archives = [
            SpanDecoder(source.folder, entry.archive).whole()
            for source, entry in (first, second)
            if isinstance(entry, NonTensor) and entry.archive
        ]
        is_same = len(archives) == 2 and archives[0] == archives[1]
        return None if is_same else EntryDiff(name, "unreadable", f"not compared, as {error}")
    is_numbers = isinstance(x, float) and isinstance(y, float)
    if is_numbers and not _count_differences(np.array([x]), np.array([y]), options)[0]:
        return None
    return EntryDiff(name, "values", f"{_short_repr(x)} against {_short_repr(y)}")


def _load_entry(source: CheckpointSource, entry: StoredEntry) -> Any:
    """An entry as plain data. One format keeps a number as a value, and another as a tensor."""
    if isinstance(entry, NonTensor):
        return entry.load()
    if entry.box.size > _MAX_COMPARED_ELEMENTS:
        raise UnreadableError("one is a tensor and the other is not")
    (array,) = _reading.read_boxes(source, [(entry, entry.box)])
    return array if entry.shape else array.item()


def _short_repr(data: object) -> str:
    text = " ".join(repr(data).split())
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[: _MAX_SHOWN_CHARS - 1]}…"
