"""The output while it is being made: a hidden folder with a journal, and how it is handed over."""

import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from steplens.checkpoint import _target
from steplens.checkpoint._conversion.copying import reserve
from steplens.checkpoint._conversion.journal import Journal, Publishing
from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._storage.remote import RemoteFolder, reaching
from steplens.checkpoint._sweep import share_out
from steplens.checkpoint._writers.blueprint import Blueprint
from steplens.checkpoint._writers.dcp import STAND_IN, Dcp
from steplens.core.notes import Notes
from steplens.core.progress import Progress
from steplens.core.units import format_bytes
from steplens.fs import disk, objects, stores
from steplens.fs.url import Url

ADVICE = "put that right and run the same command, which goes on from where it stopped"
_BLOCK_BYTES = 512
_BYTES_UPLOADED_IN_ONE_PART = 16 << 20


def workplace_of(at: Folder) -> Path:
    """An object store cannot be written in place, so its draft is made on the local disk."""
    if not isinstance(at, RemoteFolder):
        return disk.resumable_workplace(_target.local_path(at))
    digest = hashlib.sha256(at.label.encode(errors="replace")).hexdigest()[:16]
    return disk.resumable_workplace(Path(tempfile.gettempdir(), f"steplens-{os.getuid()}-{digest}"))


class Draft:
    """Holds the workplace of one output for as long as it is `opened`."""

    def __init__(
        self,
        at: Folder,
        blueprint: Blueprint,
        sizes: Mapping[str, int],
        is_one_file: bool,
        fingerprint: str,
        journal: Journal,
    ) -> None:
        self.at = at
        self.sizes = sizes
        self.journal = journal
        self.folder = workplace_of(at) / disk.DRAFT
        self._blueprint = blueprint
        self._is_one_file = is_one_file
        self._fingerprint = fingerprint
        self._stage = None
        if isinstance(at, RemoteFolder):
            # The same for the run that resumes this one, and for no other writer.
            key = ascii((fingerprint, platform.node(), self.folder))
            token = hashlib.sha256(key.encode()).hexdigest()[:16]
            self._stage = objects.Stage(at.url, not is_one_file, token)

    @classmethod
    @contextmanager
    def opened(
        cls,
        at: Folder,
        blueprint: Blueprint,
        sizes: Mapping[str, int],
        is_one_file: bool,
        fingerprint: str,
    ) -> Iterator["Draft"]:
        workplace = workplace_of(at)
        with _target.writing(at.label, ADVICE), reaching():
            disk.make_parents(workplace)
            if not isinstance(at, RemoteFolder):
                disk.sweep(workplace.parent)
            workplace.mkdir(0o700, exist_ok=True)
            # Anyone can guess its name in a shared folder.
            if not disk.is_own(workplace) and os.path.lexists(workplace):
                raise CheckpointError(f"{workplace} belongs to someone else; have it removed")
            with closing(Journal(workplace / "journal.jsonl", at.label)) as journal:
                draft = cls(at, blueprint, sizes, is_one_file, fingerprint, journal)
                try:
                    yield draft
                finally:
                    if draft._stage:
                        draft._stage.close(keep=True)
                    with suppress(OSError):
                        disk.put_back(workplace)
                        if not any(map(Path.is_dir, workplace.iterdir())):
                            shutil.rmtree(workplace)

    def was_published(self) -> bool:
        """Whether the interrupted run that the journal is of got this very draft into place."""
        if self._stage:
            return self._stage.finish_interrupted() == self._stage.token
        target = _target.local_path(self.at)
        index = target if self._is_one_file else target / self._blueprint.index
        return index.is_file() and _stamp(index) == self.journal.stamp

    def begin(self, is_resumed: bool, notes: Notes) -> None:
        if not (is_resumed and self._is_as_left()):
            if self.folder.exists():
                notes.inform("restarted", "discarded an unfinished conversion that does not fit")
            self.discard()
            self.journal.restart(self._fingerprint)
        elif self.journal.stamp:
            # The index is written again, and will no longer be what was stamped.
            self.journal.add(Publishing())
        paths = {self.folder / name: size for name, size in self.sizes.items()}
        held = sum(path.stat().st_blocks * _BLOCK_BYTES for path in paths if path.exists())
        needed = sum(paths.values()) - held
        usage = shutil.disk_usage(self.folder.parent)
        # Some network file systems report no size at all.
        if usage.total and needed > usage.free:
            raise CheckpointError(
                f"{self.at.label} needs {format_bytes(needed)}, but {self.folder.parent.parent} "
                f"has {format_bytes(usage.free)} free; make room and run the same command"
            )
        for path, size in paths.items():
            reserve(path, size)

    def _is_as_left(self) -> bool:
        """After a swap, the draft's place holds the checkpoint that it replaced."""
        index = self.folder / self._blueprint.index
        return all(map(self.has, self.sizes)) and self.journal.stamp in ("", _stamp(index))

    @property
    def location(self) -> Path | Url:
        """Where it opens as a checkpoint."""
        return self.folder

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def flush(self) -> None:
        if not isinstance(self.at, RemoteFolder):
            files = [self.folder / name for name in self.sizes]
            for path in [*files, *{file.parent for file in files}]:
                disk.flush(path)

    def publish(self, check: disk.Check, sync: bool, progress: Progress) -> None:
        index = self.folder / self._blueprint.index
        if self._stage:
            self.journal.add(Publishing())
            self._fill_stage(self._stage, progress)
            self._publish_stage(self._stage, check, progress)
            return
        self.journal.add(Publishing(_stamp(index)))
        if sync:
            self.journal.flush()
        made = index if self._is_one_file else self.folder
        disk.publish(made, _target.local_path(self.at), check, sync)

    def _fill_stage(self, stage: objects.Stage, progress: Progress) -> None:
        progress.begin("Uploading", sum(self.sizes.values()))

        def upload(name: str) -> None:
            stores.upload(self.folder / name, stage.url / name)
            progress.advance(self.sizes[name])

        # The driver holds several parts of each large file in memory.
        is_small = max(self.sizes.values()) < _BYTES_UPLOADED_IN_ONE_PART
        threads = stores.REQUESTS_AT_ONCE if is_small else 1
        share_out(list(self.sizes), threads, int, lambda _, name: upload(name))

    def _publish_stage(self, stage: objects.Stage, check: disk.Check, progress: Progress) -> None:
        index = self._blueprint.index
        progress.begin("Publishing", sum(self.sizes.values()))
        if self._is_one_file:
            stage.publish_object(index, check)
            return
        # A file that holds all the tensors replaces another in one step.
        holders = {piece.span.file for tensor in self._blueprint.tensors for piece in tensor.pieces}
        stand_in = index if holders == {index} else None
        if isinstance(self._blueprint, Dcp):
            stand_in = STAND_IN
            prefix = f"{objects.WORKPLACE}/{stage.token}/"
            stores.put(stage.url / stand_in, self._blueprint.metadata_under(prefix))
        with stage.publishing(self.sizes, index, check, stand_in) as others:
            objects.put_in_place(
                stage.url, stage.target, others, lambda name: progress.advance(self.sizes[name])
            )

    def discard(self) -> None:
        """Removes the draft, and after publishing what it replaced."""
        self.journal.require_own()
        if self._stage:
            # The files of an interrupted run may be the output by now.
            self._stage.finish_interrupted()
            self._stage.clear()
        if not disk.empty_workplace(self.folder.parent):
            raise CheckpointError(
                f"{self.folder.parent} holds a checkpoint that an interrupted run moved aside; "
                "move it out, or remove it"
            )


def _stamp(file: Path) -> str:
    found = file.stat()
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"
