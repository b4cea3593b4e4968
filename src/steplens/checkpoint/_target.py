"""What a new checkpoint may replace: one checkpoint, and never its own source."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath

from steplens.checkpoint._errors import CheckpointError, UnreachableError
from steplens.checkpoint._readers import detect, orbax, safetensors
from steplens.checkpoint._source import COMPANION_ENDINGS, Source
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._storage.local import LocalFolder
from steplens.checkpoint._storage.remote import RemoteFolder
from steplens.checkpoint._writers.dcp import STAND_IN
from steplens.core.notes import listed
from steplens.fs import disk
from steplens.fs.objects import WORKPLACE
from steplens.fs.output import holds_any, require_movable, require_replaceable

_DCP_SHARD = re.compile(r"__\d+_\d+\.distcp")
_HEAD_BYTES = 16


def local_path(at: Folder) -> Path:
    """Through links, so that a link to a folder stays one."""
    return Path(os.path.realpath(at.root))


def writing(label: str, advice: str) -> AbstractContextManager[None]:
    return disk.writing(label, advice, CheckpointError)


def is_on_disk(at: Folder) -> bool:
    """Whether there is anything at a local path."""
    return isinstance(at, LocalFolder) and (_is_file(at) or bool(at.names()))


def require_free(at: Folder, files: Iterable[str] | None, overwrite: bool) -> None:
    """Raises unless `at` may be written. `files` are those to be written, or None for one file."""
    label = at.label
    path = None
    if isinstance(at, LocalFolder):
        path = local_path(at)
        disk.recover(path)
        require_movable(path, label, CheckpointError)
    # A folder remembers what it has seen, and this is asked again just before publishing.
    at = detect.current(at.beside(""))
    is_file = _is_file(at)
    if not is_file and not at.names().keys() - {WORKPLACE}:
        return
    if is_file != (files is None):
        kind = "file" if is_file else "folder"
        raise CheckpointError(f"{label} exists and is a {kind}; choose another output")
    if files is None:
        if not _is_safetensors_or_empty(at):
            raise CheckpointError(
                f"{label} exists and is not a safetensors file; choose another output"
            )
    elif strangers := _strangers(at, files):
        raise CheckpointError(
            f"{label} holds {listed(strangers)}, which would be lost; choose another output"
        )
    with writing(label, "try again"):
        require_replaceable(path, label, overwrite, CheckpointError)


def _is_file(at: Folder) -> bool:
    if isinstance(at, LocalFolder):
        with writing(at.label, "choose another output"):
            return Path(at.root).exists() and not Path(at.root).is_dir()
    return bool(at.beside("..").stat(posixpath.basename(at.root)))


def _is_safetensors_or_empty(at: Folder) -> bool:
    parent = at.beside("..")
    name = posixpath.basename(at.root)
    if isinstance(parent, LocalFolder):
        parent.trust(name)
    if (found := parent.stat(name)) is None:
        return False
    head = parent.read(name, 0, min(found.size, _HEAD_BYTES))
    return not head or safetensors.looks_like(head)


def _strangers(at: Folder, written: Iterable[str]) -> list[str]:
    """What is there, at any depth, that is neither written again nor part of the checkpoint."""
    names = [name for name in at.names() if name != WORKPLACE]
    if all(name.endswith(COMPANION_ENDINGS) for name in names):
        # With no weights beside them, a README or a configuration is the user's own.
        return names
    known = {*written, *_checkpoint_files(at), STAND_IN}
    folders = {str(parent) for name in known for parent in PurePosixPath(name).parents}

    def under(folder: str) -> Iterator[str]:
        for name, is_folder in at.names(folder).items():
            path = posixpath.join(folder, name)
            if is_folder and path in folders:
                yield from under(path)
            elif path != WORKPLACE and (is_folder or path not in known):
                yield path

    return list(under(""))


def _checkpoint_files(at: Folder) -> list[str]:
    try:
        folder, catalogue, _ = detect.read(at)
    except UnreachableError:
        raise
    except CheckpointError:
        return []
    if folder is not at:
        return []
    files = Source(folder, catalogue, at.label, True, False).files()
    if catalogue.format == "dcp":
        # A rank that had nothing to write leaves an empty shard, which no index names.
        return [*files, *filter(_DCP_SHARD.fullmatch, at.names())]
    if catalogue.format == "orbax":
        return [*files, *orbax.bookkeeping(at, catalogue)]
    is_one = catalogue.format == "safetensors" and safetensors.is_one_checkpoint(catalogue)
    return files if is_one else []


def require_apart(at: Folder, source: Source) -> None:
    def real(folder: Folder, name: str = "") -> Path:
        if isinstance(folder, RemoteFolder):
            # Without the scheme, which has several spellings.
            return Path("/", "://", folder.root.lstrip("/"), name)
        return Path(os.path.realpath(Path(folder.root, name)))

    target = real(at)
    is_inside = source.is_folder and target.is_relative_to(real(source.folder))
    held = [real(source.folder, name) for name in ("", *source.files())]
    with writing(at.label, "choose another output"):
        is_held = any(path.is_relative_to(target) for path in held) or holds_any(target, held)
    if is_inside or is_held:
        raise CheckpointError(
            f"writing {at.label} would change the source {source.label}; choose another output"
        )
