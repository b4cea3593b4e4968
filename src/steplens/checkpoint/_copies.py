"""Elements that a checkpoint stores more than once, and whether the copies agree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steplens.checkpoint._boxes import Box
from steplens.checkpoint._dtypes import bits
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._model import Piece, Tensor
from steplens.checkpoint._readers.safetensors import REPEATED
from steplens.checkpoint._reading import FETCH_BYTES, Reader
from steplens.checkpoint._source import Source
from steplens.core.units import plural


class Disagreement(NamedTuple):
    name: str
    message: str
    elements: int


def meetings(source: Source, tensor: Tensor) -> Iterator[tuple[Box, Piece, Piece]]:
    """Where pieces meet. Of many copies, each is paired with the first only."""
    if tensor.grid is not None:
        return
    firsts: dict[Box, Piece] = {}
    for piece in tensor.pieces:
        if source.fault(piece.span):
            continue
        if (first := firsts.setdefault(piece.box, piece)) is not piece:
            yield piece.box, first, piece
            continue
        for common, other in tensor.touching(piece.box):
            if other is not piece and firsts.get(other.box) is other:
                yield common, other, piece


def disagreements(source: Source, tensors: Sequence[Tensor], slab_bytes: int) -> list[Disagreement]:
    found = []
    readers = [Reader(source, slab_bytes), Reader(source, slab_bytes)]
    for tensor in tensors:
        for common, *pair in meetings(source, tensor):
            count = 0
            for box in common.slabs(slab_bytes // tensor.itemsize):
                a, b = (
                    reader.arrays([(tensor, box)], [[(box, source.located(tensor, piece))]])[0][0]
                    for reader, piece in zip(readers, pair, strict=True)
                )
                count += int((bits(a) != bits(b)).sum())
            if count:
                files = " and ".join(source.folder.where(piece.span.file) for piece in pair)
                message = f"{files} differ in {plural(count, 'element')} of {common}"
                found.append(Disagreement(tensor.name, message, count))
    return found


def require_true_copies(source: Source, tensors: Sequence[Tensor]) -> None:
    """Files that only share a folder may be different epochs or ranks, and not copies at all."""
    if not any(note.kind == REPEATED for note in source.catalogue.notes.templates()):
        return
    if differing := disagreements(source, tensors, FETCH_BYTES):
        raise CheckpointError(
            f"{differing[0].message}, so {differing[0].name!r} has no one value; "
            "pass just one of the files"
        )
