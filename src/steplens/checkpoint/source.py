"""An open checkpoint: which stored pieces give a box, and what is lost."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steplens.checkpoint._computed import is_computed, stored_inputs
from steplens.checkpoint._errors import CheckpointError, DamageError, UnreadableError, parsing
from steplens.checkpoint._model import EntryCatalog, NonTensor, StoredEntry, Tensor, WrapTensor
from steplens.checkpoint._pieces import Box, Checksum, Piece, Span, merge_boxes
from steplens.checkpoint._readers import dcp, detect
from steplens.checkpoint._storage import BaseFolder, PathOrUrl, folder_at
from steplens.checkpoint._unpacking import UnpackedSpans
from steplens.checkpoint.selection import unknown_name
from steplens.core.notes import Note, format_list
from steplens.core.parallel import map_in_threads
from steplens.core.unpickling import gc_paused
from steplens.fs.url import StorageOptions

PiecePart = tuple[Box, Piece]

# A model's configuration, tokenizer, card and licence.
COMPANION_ENDINGS = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".md", ".yaml", "LICENSE")
# Code, pictures and logs are no part of a model's state.
_STATELESS_ENDINGS = (
    *COMPANION_ENDINGS,
    *(".py", ".pyc", ".sh", ".ipynb", ".yml", ".toml", ".cfg", ".log", ".out", ".csv", ".html"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf", "NOTICE", "README", "COPYING"),
)
_MAX_FOLDER_DEPTH = 3
_MAX_LISTED = 16


class Loss(NamedTuple):
    """A part of an entry that cannot be read, and why."""

    name: str
    box: Box | None
    """None if the whole entry is lost."""
    file: str | None
    """None if the index itself leaves a hole."""
    cause: str

    def __str__(self) -> str:
        return f"{self.name}{self.box if self.box and self.box.shape else ''}"


@dataclass(eq=False, repr=False)
class CheckpointSource:
    """An open checkpoint: its folder, and the catalog of what is in there."""

    folder: BaseFolder
    catalog: EntryCatalog
    label: str
    is_folder: bool
    """The user named the folder, so its other files belong to the checkpoint."""
    checksums: bool
    _resolved: dict[tuple[str, Piece], Piece] = field(default_factory=dict)
    unpacked: UnpackedSpans = field(default_factory=UnpackedSpans)

    @classmethod
    def open(
        cls,
        location: PathOrUrl,
        options: StorageOptions = None,
        follow_links: bool = False,
        checksums: bool = True,
    ) -> "CheckpointSource":
        at = folder_at(location, options, follow_links)
        with gc_paused():
            folder, catalog, is_folder = detect.read(at)
        with parsing(at.label, "checkpoint"):
            catalog.require_unicode()
        if catalog.index_files:
            folder.pin(catalog.index_files[0])
        return cls(folder, catalog, at.label, is_folder, checksums)

    @property
    def names(self) -> list[str]:
        return [*self.catalog.entries, *self.catalog.lost]

    def entry(self, name: str) -> StoredEntry:
        if name in self.catalog.lost:
            raise self._error(list(self.losses([name])))
        if name not in self.catalog.entries:
            raise unknown_name(name, self.label, self.names)
        return self.catalog.entries[name]

    def value(self, value: NonTensor, wrap: WrapTensor | None = None) -> Any:
        if value.archive:
            self.folder.require_unchanged([value.archive.file])
        try:
            return value.load(wrap)
        except UnreadableError as error:
            raise UnreadableError(
                f"{value.name!r} in {self.label} was not loaded, as {error}; leave it out"
            ) from None

    def files(self) -> list[str]:
        """All the files that belong to the checkpoint."""
        files = dict.fromkeys(self.catalog.index_files)
        for entry in self.catalog.entries.values():
            spans = [p.span for p in entry.pieces] if isinstance(entry, Tensor) else [entry.archive]
            files |= dict.fromkeys(span.file for span in spans if span and span.inline is None)
        return list(files)

    def other_files(self) -> list[str]:
        """What else is in the folder that the user named."""
        if not self.is_folder:
            return []
        used = {name.partition("/")[0] for name in self.files()}
        visible = (name for name in self.folder.names() if not name.startswith("."))
        return [name for name in visible if name not in used and not name.endswith(".distcp")]

    def unread_data(self) -> list[str]:
        """The other files and folders that may hold state, such as a Trainer's `optimizer.pt`."""
        others = self.other_files()
        listing = self.folder.names() if others else {}
        return [name for name in others if self._may_hold_state(name, listing[name])]

    def _may_hold_state(self, path: str, is_folder: bool) -> bool:
        if not is_folder:
            return not (path.endswith(_STATELESS_ENDINGS) or ".tfevents." in path)
        if path.count("/") >= _MAX_FOLDER_DEPTH:
            return True
        try:
            members = self.folder.names(path).items()
        except CheckpointError:
            return True
        return any(self._may_hold_state(f"{path}/{name}", kind) for name, kind in members)

    def unread_notes(self, compared: Collection[str] = ()) -> list[Note]:
        """A note on the files beside the checkpoint, which a verdict on it does not cover."""
        others = [name for name in self.other_files() if name not in compared]
        if not others:
            return []
        data = [name for name in self.unread_data() if name not in compared]
        names = format_list(dict.fromkeys([*data, *others]), _MAX_LISTED)
        advice = "; pass a file's own path to check it" if data else ""
        message = f"did not read {names} in {self.folder.label}{advice}"
        return [Note("not_read", message, level="warning" if data else "info")]

    def unnamed_losses(self) -> dict[str, str]:
        """Files that are lost together with the list of what they held, each with a message."""
        if not self.catalog.broken:
            return {}
        named = {loss.file for loss in self.losses(self.names)}
        unnamed = ((file, why) for file, why in self.catalog.broken.items() if file not in named)
        return {file: f"{self.folder.where(file)} {why}" for file, why in unnamed}

    def require_whole(self) -> None:
        """Raises if a file is lost with its list of entries, as a copy would pass for complete."""
        if lost := self.unnamed_losses():
            raise DamageError(
                f"{format_list(lost.values(), 3)}, so {self.label} is not whole; restore it, or "
                "take what is left with --select '*'"
            )

    def stat_files(self) -> None:
        """Fetches every file's size, many at once, since on a network each is a round trip."""
        self.folder.require_unchanged()
        map_in_threads(self.folder.stat, self.files(), self.folder.small_read_threads)

    def fault(self, span: Span) -> str | None:
        """Why a span cannot be read, or None if its file has all its bytes."""
        if span.inline is not None or span.computed:
            return None
        if span.file in self.catalog.broken:
            return self.catalog.broken[span.file]
        if (found := self.folder.stat(span.file)) is None:
            return "is missing"
        return f"stops after {found.size:,} bytes" if found.size < span.stop else None

    def cover(self, tensor: Tensor, box: Box) -> tuple[list[PiecePart], list[Loss]]:
        """Covers a box with disjoint parts of readable pieces. Also returns what they leave out."""
        readable = []
        faulty = []
        for common, piece in tensor.intersecting(box):
            if fault := self.fault(piece.span):
                faulty.append(Loss(tensor.name, common, piece.span.file, fault))
            else:
                readable.append((common, piece))
        if tensor.grid is not None:
            return readable, faulty
        parts = []
        holes = [box] if box.size else []
        for common, piece in readable:
            taken, holes = _split_holes(holes, common)
            parts += [(part, piece) for part in taken]
        losses = []
        for loss in faulty:
            taken, holes = _split_holes(holes, loss.box or box)
            losses += [loss._replace(box=part) for part in taken]
        return parts, losses + [Loss(tensor.name, hole, None, "has no piece") for hole in holes]

    def losses(self, names: Iterable[str]) -> Iterator[Loss]:
        for name in names:
            entry = self.catalog.entries.get(name)
            if entry is None:
                file = self.catalog.lost[name]
                lacking = "lacks it" if self.folder.stat(file) else "is missing"
                yield Loss(name, None, file, self.catalog.broken.get(file, lacking))
            elif isinstance(entry, Tensor):
                for tensor in stored_inputs([entry]) if is_computed(entry) else [entry]:
                    if losses := self.cover(tensor, tensor.box)[1]:
                        yield from _merge_losses(losses)
            elif entry.archive and (fault := self.fault(entry.archive)):
                yield Loss(name, None, entry.archive.file, fault)

    def require_entries(self, names: Iterable[str]) -> None:
        """Raises if any part of these entries is lost."""
        if losses := list(self.losses(names)):
            raise self._error(losses)

    def require_boxes(self, wanted: Iterable[tuple[Tensor, Box]]) -> None:
        files = {piece.span.file for parts in self._cover_all(wanted) for _, piece in parts}
        self.folder.require_unchanged(files)

    def _cover_all(self, wanted: Iterable[tuple[Tensor, Box]]) -> list[list[PiecePart]]:
        covers = [self.cover(*each) for each in wanted]
        if lost := [loss for _, losses in covers if losses for loss in _merge_losses(losses)]:
            raise self._error(lost)
        return [parts for parts, _ in covers]

    def describe(self, losses: Sequence[Loss]) -> str:
        causes = dict.fromkeys(map(self.cause, losses))
        return f"{format_list(causes, 3)}, which loses {format_list(losses)}"

    def cause(self, loss: Loss) -> str:
        if loss.file is None:
            return f"the index of {self.label} leaves a hole"
        return f"{self.folder.where(loss.file)} {loss.cause}"

    def _error(self, losses: Sequence[Loss]) -> CheckpointError:
        return DamageError(
            f"{self.describe(losses)}; restore the files, or leave out what they held "
            "(`steplens checkpoint verify` lists it all)"
        )

    def parts(self, wanted: Sequence[tuple[Tensor, Box]]) -> list[list[PiecePart]]:
        """For each box, its parts, with the place of their bytes known."""
        covers = self._cover_all(wanted)
        if not any(piece.is_archive for parts in covers for _, piece in parts):
            return covers
        by_tensor = list(zip((t for t, _ in wanted), covers, strict=True))
        self.resolve_pieces((tensor, piece) for tensor, parts in by_tensor for _, piece in parts)
        return [[(box, self.resolve(t, piece)) for box, piece in parts] for t, parts in by_tensor]

    def resolve_tensors(self, tensors: Iterable[Tensor], is_thorough: bool = False) -> None:
        readable = ((t, piece) for t in tensors for piece in t.pieces if not self.fault(piece.span))
        self.resolve_pieces(readable, is_thorough)

    def readable_pieces(self, tensor: Tensor) -> list[Piece]:
        return [self.resolve(tensor, p) for p in tensor.pieces if not self.fault(p.span)]

    def checksums_of(self, tensors: Iterable[Tensor]) -> set[Checksum]:
        pieces = (piece for tensor in tensors for piece in self.readable_pieces(tensor))
        return {piece.checksum for piece in pieces if piece.checksum}

    def resolve_pieces(
        self, pieces: Iterable[tuple[Tensor, Piece]], is_thorough: bool = False
    ) -> None:
        """Finds the data inside the archives of DCP pieces, with reads that they share."""
        unseen = {
            (tensor.name, piece): (tensor, piece)
            for tensor, piece in pieces
            if piece.is_archive and (tensor.name, piece) not in self._resolved
        }
        if unseen:
            found = dcp.resolve_archives(self.folder, list(unseen.values()), is_thorough)
            self._resolved.update(zip(unseen, found, strict=True))

    def resolve(self, tensor: Tensor, piece: Piece) -> Piece:
        """The piece with the place of its data known, which for an archive takes a read."""
        if not piece.is_archive:
            return piece
        if found := self._resolved.get((tensor.name, piece)):
            return found
        self.resolve_pieces([(tensor, piece)])
        return self._resolved[tensor.name, piece]


def _split_holes(holes: list[Box], box: Box) -> tuple[list[Box], list[Box]]:
    """Divides holes into their parts inside the box, and the rest."""
    taken = [common for hole in holes if (common := hole.intersect(box))]
    return taken, [rest for hole in holes for rest in hole.without(box)]


def _merge_losses(losses: Iterable[Loss]) -> Iterator[Loss]:
    boxes: dict[Loss, list[Box]] = defaultdict(list)
    for loss in losses:
        boxes[loss._replace(box=None)] += filter(None, [loss.box])
    return (loss._replace(box=box) for loss, parts in boxes.items() for box in merge_boxes(parts))
