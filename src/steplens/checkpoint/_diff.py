"""`diff`: two checkpoints by name and value, whatever their formats and layouts."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steplens.checkpoint import _selection
from steplens.checkpoint._checkpoint import Checkpoint, source_of
from steplens.checkpoint._copies import disagreements
from steplens.checkpoint._dtypes import Array, bits, numpy_dtype
from steplens.checkpoint._errors import CheckpointError, UnreadableError
from steplens.checkpoint._extras import encoded
from steplens.checkpoint._model import Entry, Tensor, Value, as_array
from steplens.checkpoint._reading import Reader, read_boxes
from steplens.checkpoint._selection import Patterns
from steplens.checkpoint._source import Source
from steplens.checkpoint._storage.locations import Location
from steplens.checkpoint._streams import Decoder
from steplens.checkpoint._sweep import DEFAULT_MEMORY, Batch, Budget, lanes, sweep
from steplens.core.notes import Note, Notes
from steplens.core.progress import Progress

# Comparing widens the elements that differ, several times over.
_COMPARED_AT_ONCE = 1 << 15
_LONGEST_SHOWN = 40


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str
    """`only_first`, `only_second`, `shape`, `dtype`, `values` or `copies_disagree`.

    `unreadable`, for an entry, and `not_read`, for a file, say that it was not compared.
    """
    message: str
    count: int | None = None
    """Elements that differ."""
    max_abs: float | None = None
    """The largest difference between two finite elements."""


@dataclass(frozen=True)
class Diff:
    differences: tuple[Difference, ...]
    compared: int
    """Names that both have."""
    notes: tuple[Note, ...]

    @property
    def same(self) -> bool:
        """Everything was compared, and is equal."""
        return not self.differences

    @property
    def unchecked(self) -> tuple[Difference, ...]:
        """Those of `differences` that were not compared, and so may be equal."""
        return tuple(each for each in self.differences if each.kind in ("unreadable", "not_read"))


@dataclass(frozen=True)
class Rules:
    select: Patterns
    drop: Patterns
    rename: Mapping[str, str] | None
    atol: float | None
    rtol: float | None

    @property
    def is_exact(self) -> bool:
        return self.atol is None and self.rtol is None


def diff(
    first: Location | Checkpoint,
    second: Location | Checkpoint,
    *,
    select: Patterns = None,
    drop: Patterns = None,
    rename: Mapping[str, str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    max_memory: int | str = DEFAULT_MEMORY,
) -> Diff:
    """Bit for bit, or with a tolerance by value: `|a - b| <= atol + rtol * |b|`, in any dtypes.

    `rename` changes the first's names, before `select` and `drop` apply to both.
    """
    rules = Rules(_selection.as_list(select), _selection.as_list(drop), rename, atol, rtol)
    return run(source_of(first), source_of(second), rules, max_memory, Progress())


def run(a: Source, b: Source, rules: Rules, max_memory: int | str, progress: Progress) -> Diff:
    if not all(limit is None or 0 <= limit < math.inf for limit in (rules.atol, rules.rtol)):
        raise CheckpointError("a tolerance must be 0 or more; write it as 1e-6")
    budget = Budget.of(max_memory, max(a.folder, b.folder, key=lambda folder: folder.gap))
    in_a = {new: old for old, new in _selection.renamed(a.names, rules.rename).items()}
    in_b = set(b.names)
    every = [*dict.fromkeys([*in_a, *b.names])]
    _require_new_names(rules, in_a, every)
    names = _selection.chosen(every, rules.select, rules.drop, f"{a.label} or {b.label}")
    both = [name for name in names if name in in_a and name in in_b]
    for source in (a, b):
        source.folder.require_unchanged()
    a.require(a.losses(in_a[name] for name in both))
    b.require(b.losses(both))

    found: dict[str, Difference | None] = {}
    pairs = []
    for name in names:
        if name not in in_a or name not in in_b:
            kind, side = ("only_first", a) if name in in_a else ("only_second", b)
            found[name] = Difference(name, kind, f"only in {side.label}")
            continue
        x, y = a.entry(in_a[name]), b.entry(name)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            found[name] = _of_values(name, (a, x), (b, y), rules)
        elif x.shape != y.shape:
            found[name] = Difference(name, "shape", f"{list(x.shape)} against {list(y.shape)}")
        else:
            found[name] = None
            pairs.append((x, y))
    found |= _of_tensors(a, b, pairs, rules, budget, progress)
    for at, source in enumerate((a, b)):
        # Only one copy of each element was compared.
        common = {pair[at].name: pair for pair in pairs}
        tensors = [pair[at] for pair in pairs]
        for own, message, count in disagreements(source, tensors, budget.slab_bytes):
            name = common[own][1].name
            found[name] = found[name] or Difference(name, "copies_disagree", message, count)
    differences = list(filter(None, found.values()))
    equal_files: list[str] = []
    if not rules.select:
        files = set(a.unread_data()) & set(b.unread_data())
        equal_files = [file for file in files if _is_same_file(a, b, file, budget.slab_bytes)]
        differences += dict.fromkeys([*_not_read(a, equal_files), *_not_read(b, equal_files)])
    if not names:
        differences.append(Difference(a.label, "not_read", "no entry is left to compare"))
    notes = Notes()
    for source in (a, b):
        notes.once([*source.catalogue.notes.worded(), *source.unread(equal_files)])
    return Diff(tuple(differences), len(both), notes.worded())


def _is_same_file(a: Source, b: Source, name: str, step: int) -> bool:
    first = a.folder.stat(name)
    second = b.folder.stat(name)
    if first is None or second is None or first.size != second.size:
        return False
    ranges = ((start, min(start + step, first.size)) for start in range(0, first.size, step))
    return all(a.folder.read(name, *each) == b.folder.read(name, *each) for each in ranges)


def _not_read(source: Source, equal_files: Collection[str]) -> Iterator[Difference]:
    for file, message in source.unnamed_losses().items():
        yield Difference(file, "not_read", message)
    for file in source.unread_data():
        if file not in equal_files:
            where = source.folder.where(file)
            yield Difference(file, "not_read", f"not compared; pass {where} to compare it")


def _require_new_names(rules: Rules, in_a: Mapping[str, str], every: Sequence[str]) -> None:
    """In `convert`, patterns match the names from before the renaming, so this slip is likely."""
    for pattern in (*_selection.as_list(rules.select), *_selection.as_list(rules.drop)):
        if any(_selection.matches(name, pattern) for name in every):
            continue
        for new, old in in_a.items():
            if _selection.matches(old, pattern):
                raise CheckpointError(
                    f"{pattern!r} matches only names from before --rename, which diff applies "
                    f"first; match the new names, such as {new!r}"
                )


def _of_tensors(
    a: Source,
    b: Source,
    pairs: Sequence[tuple[Tensor, Tensor]],
    rules: Rules,
    budget: Budget,
    progress: Progress,
) -> dict[str, Difference]:
    tallies: dict[int, list[tuple[int, float | None]]] = defaultdict(list)
    progress.begin("Comparing", sum(x.box.size for x, _ in pairs))

    def work(readers: tuple[Reader, Reader], batch: Batch) -> None:
        xs, ys = (
            reader.arrays([(pairs[index][side], box) for index, box in batch.slabs])[0]
            for side, reader in enumerate(readers)
        )
        for (index, box), x, y in zip(batch.slabs, xs, ys, strict=True):
            dtypes = (numpy_dtype(tensor.dtype) for tensor in pairs[index])
            flat_x, flat_y = (
                z.reshape(-1).view(own) for z, own in zip((x, y), dtypes, strict=True)
            )
            for start in range(0, box.size, _COMPARED_AT_ONCE):
                part = slice(start, start + _COMPARED_AT_ONCE)
                if (tally := _tally(flat_x[part], flat_y[part], rules))[0]:
                    tallies[index].append(tally)
            progress.advance(box.size)

    def begin() -> tuple[Reader, Reader]:
        return Reader(a, budget.slab_bytes, False), Reader(b, budget.slab_bytes, False)

    # A slab must wait for the one before it if either side is compressed.
    leading = [x if any(piece.span.codec for piece in x.pieces) else y for x, y in pairs]
    sizes = (budget.slab_bytes // max(x.itemsize, y.itemsize) for x, y in pairs)
    sweep(lanes(leading, sizes), budget.threads, begin, work)

    found = {}
    for index, (x, y) in enumerate(pairs):
        count = sum(count for count, _ in tallies[index])
        largest = max((gap for _, gap in tallies[index] if gap is not None), default=None)
        dtypes = f"{x.dtype} against {y.dtype}"
        if count:
            message = f"{count:,} of {x.box.size:,} differ"
            message += f", by up to {largest:.3g}" if largest is not None else ""
            message += f"; {dtypes}" * (x.dtype != y.dtype)
            found[y.name] = Difference(y.name, "values", message, count, largest)
        elif x.dtype != y.dtype and rules.is_exact:
            found[y.name] = Difference(y.name, "dtype", f"{dtypes}, with equal values", 0)
    return found


def _tally(x: Array, y: Array, rules: Rules) -> tuple[int, float | None]:
    is_alike = x.dtype == y.dtype
    if is_alike:
        if not (unequal := bits(x) != bits(y)).any():
            return 0, None
        x, y = x[unequal], y[unequal]
    with np.errstate(all="ignore"):
        wide = np.result_type(*(np.complex128 if z.dtype.kind == "c" else float for z in (x, y)))
        wide_x, wide_y = x.astype(wide), y.astype(wide)
        gaps = np.abs(wide_x - wide_y)
        if x.dtype.kind in "iu" and y.dtype.kind in "iu":
            # Floats cannot tell large integers apart.
            gaps = np.maximum(gaps, x != y)
        is_close = gaps <= (rules.atol or 0) + (rules.rtol or 0) * np.abs(wide_y)
        is_close &= np.isfinite(gaps)
        is_close |= np.isnan(gaps) & ((wide_x == wide_y) | np.isnan(wide_x) & np.isnan(wide_y))
    gaps = gaps if is_alike and rules.is_exact else gaps[~is_close]
    finite = gaps[np.isfinite(gaps)]
    return len(gaps), float(finite.max()) if len(finite) else None


def _of_values(
    name: str, first: tuple[Source, Entry], second: tuple[Source, Entry], rules: Rules
) -> Difference | None:
    try:
        x, y = _loaded(*first), _loaded(*second)
        if encoded(x) == encoded(y):
            return None
    except UnreadableError as error:
        archives = [
            Decoder(source.folder, entry.archive).whole()
            for source, entry in (first, second)
            if isinstance(entry, Value) and entry.archive
        ]
        is_same = len(archives) == 2 and archives[0] == archives[1]
        return None if is_same else Difference(name, "unreadable", f"not compared, as {error}")
    is_numbers = isinstance(x, float) and isinstance(y, float)
    if is_numbers and not _tally(np.array([x]), np.array([y]), rules)[0]:
        return None
    return Difference(name, "values", f"{_shown(x)} against {_shown(y)}")


def _loaded(source: Source, entry: Entry) -> Any:
    """One format keeps a number as a value, and another as a tensor."""
    if isinstance(entry, Value):
        return entry.load(as_array)
    if entry.box.size > _COMPARED_AT_ONCE:
        raise UnreadableError("one is a tensor and the other is not")
    (array,) = read_boxes(source, [(entry, entry.box)])
    return array if entry.shape else array.item()


def _shown(data: object) -> str:
    text = " ".join(repr(data).split())
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 1]}…"
