"""Joins the indexes of a DCP checkpoint in which each rank wrote its own.

PyTorch gives each rank back what it saved, so state that differs is kept for each, as in `save`.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from steplens.checkpoint._errors import DamageError, UnreadableError
from steplens.checkpoint._extras import encoded
from steplens.checkpoint._model import Entry, Span, Tensor, Value, as_array
from steplens.checkpoint._ranges import united
from steplens.checkpoint._rank_state import for_each_rank
from steplens.checkpoint._readers import dcp_pieces
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._streams import Window

_MAX_READ_AT_ONCE = 1 << 20


def joined(folder: Folder, indexes: Mapping[int, Sequence[Entry]]) -> Iterator[Entry]:
    mentions: dict[str, dict[int, Entry]] = defaultdict(dict)
    for rank, entries in sorted(indexes.items()):
        for entry in entries:
            mentions[entry.name][rank] = entry
    compared = {
        n for n, own in mentions.items() if len(own) > 1 and all(map(_is_whole, own.values()))
    }
    marks = {
        rank: _marks(folder, [entry for entry in entries if entry.name in compared])
        for rank, entries in indexes.items()
    }
    for name, by_rank in mentions.items():
        versions = {marks[rank].get(name): entry for rank, entry in by_rank.items()}
        if len(versions) > 1 and not _are_equal_values([*versions.values()]):
            yield from for_each_rank(by_rank)
        else:
            yield _as_one([*by_rank.values()])


def _is_whole(entry: Entry) -> bool:
    return isinstance(entry, Value) or sum(p.box.size for p in entry.pieces) == entry.box.size


def _marks(folder: Folder, entries: Sequence[Entry]) -> dict[str, object]:
    """By name, equal for equal bytes."""
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    marks: dict[str, object] = {tensor.name: (tensor.dtype, tensor.shape) for tensor in tensors}
    pieces = [(t, piece) for t in tensors for piece in t.pieces]
    archives = {e.name: e.archive for e in entries if isinstance(e, Value) and e.archive}
    try:
        located = dcp_pieces.locate(folder, pieces, is_thorough=False)
        for (tensor, _), piece in zip(pieces, located, strict=True):
            marks[tensor.name] = marks[tensor.name], piece.checksum and piece.checksum.value
        marks |= _digests(folder, archives)
    except DamageError:
        # What is lost cannot be taken to equal another rank's. Reading it will say why.
        marks |= dict.fromkeys([*archives, *(tensor.name for tensor, _ in pieces)])
    return marks


def _digests(folder: Folder, archives: Mapping[str, Span]) -> dict[str, bytes]:
    """A file's values lie together, so they take one read."""
    by_file: dict[str, dict[str, Span]] = defaultdict(dict)
    for name, span in archives.items():
        by_file[span.file][name] = span
    digests = {}
    for file, spans in by_file.items():
        ranges = united((range(s.start, s.stop) for s in spans.values()), _MAX_READ_AT_ONCE)
        ahead = {part.start: folder.read(file, part.start, part.stop) for part in ranges}
        for name, span in spans.items():
            digests[name] = hashlib.sha256(Window(folder, span, ahead).read()).digest()
    return digests


def _are_equal_values(entries: Sequence[Entry]) -> bool:
    """Their pickles may differ all the same, as a set's do."""
    values = [entry for entry in entries if isinstance(entry, Value)]
    if len(values) < len(entries):
        return False
    try:
        first = repr(encoded(values[0].load(as_array)))
        return all(repr(encoded(value.load(as_array))) == first for value in values[1:])
    except (DamageError, UnreadableError):
        return False


def _as_one(entries: Sequence[Entry]) -> Entry:
    first, parts = entries[0], [entry for entry in entries if isinstance(entry, Tensor)]
    if len(entries) == 1 or not isinstance(first, Tensor):
        return first
    if len({(part.dtype, part.shape) for part in parts}) > 1:
        raise ValueError(f"its ranks disagree about the shape of {first.name!r}")
    return replace(first, pieces=tuple(piece for part in parts for piece in part.pieces))
