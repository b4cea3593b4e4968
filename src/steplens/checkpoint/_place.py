"""Where the ranks of a `save` write their files, and how those become the checkpoint."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._readers.dcp import file_of
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._storage.locations import folder_at
from steplens.checkpoint._storage.remote import RemoteFolder, reaching
from steplens.checkpoint._target import local_path, require_free, writing
from steplens.checkpoint._writers.dcp import STAND_IN, Dcp
from steplens.fs import disk, objects, stores

Fill = Callable[[IO[bytes]], object]
"""Writes one file from its start. It may be called again."""
Together = Callable[[Callable[[], Any]], list[Any]]
"""Runs a step on every rank, and returns each rank's result or raises on all."""

_ADVICE = "put that right and save again"


def write_checkpoint(
    at: Folder, blueprint: Dcp, overwrite: bool, rank: int, fill: Fill, together: Together
) -> None:
    """Every rank calls this with the `fill` for its own file. Rank 0 owns the draft."""
    check = partial(require_free, at, [*blueprint.shard_sizes, blueprint.index], overwrite)
    place = _InStore(at, blueprint) if isinstance(at, RemoteFolder) else _OnDisk(at, blueprint)

    def on_first(step: Callable[[], Any]) -> Any:
        return together(lambda: step() if rank == 0 else None)[0]

    with ExitStack() as cleanup:
        name = on_first(lambda: place.begin(check, cleanup))
        together(lambda: place.write(name, file_of(rank), fill))
        with ExitStack() as publishing:
            on_first(lambda: place.publish(name, check, publishing))
            if isinstance(place, _InStore):
                together(lambda: place.put_in_place(name, file_of(rank)))
                on_first(reaching()(publishing.close))


class _OnDisk:
    def __init__(self, at: Folder, blueprint: Dcp) -> None:
        self._label = at.label
        self._target = local_path(at)
        self._blueprint = blueprint

    def begin(self, check: disk.Check, cleanup: ExitStack) -> str:
        """Returns the name by which the other ranks find the draft."""
        check()
        with writing(self._label, _ADVICE):
            return cleanup.enter_context(disk.folder_draft(self._target)).parent.name

    def write(self, name: str, file_name: str, fill: Fill) -> None:
        with writing(self._label, _ADVICE):
            # A network file system may not show it yet. If it is not shared, `publish` says so.
            self._draft(name).mkdir(parents=True, exist_ok=True)
            with (self._draft(name) / file_name).open("wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())

    def publish(self, name: str, check: disk.Check, _: ExitStack) -> None:
        draft = self._draft(name)
        _require_complete(folder_at(draft), self._blueprint)
        self.write(name, self._blueprint.index, lambda file: file.write(self._blueprint.metadata))
        with writing(self._label, _ADVICE):
            disk.flush(draft)
            disk.publish(draft, self._target, check)

    def _draft(self, name: str) -> Path:
        return self._target.parent / name / disk.DRAFT


class _InStore:
    def __init__(self, at: RemoteFolder, blueprint: Dcp) -> None:
        self._at = at
        self._workplace = at.url / objects.WORKPLACE
        self._blueprint = blueprint

    def begin(self, check: disk.Check, cleanup: ExitStack) -> str:
        """Returns the name by which the other ranks find the draft."""
        check()
        self._stage = objects.Stage(self._at.url, is_folder=True)
        cleanup.callback(self._stage.close)
        return self._stage.token

    def write(self, name: str, file_name: str, fill: Fill) -> None:
        with reaching():
            stores.stream(self._workplace / name / file_name, fill)

    def publish(self, name: str, check: disk.Check, publishing: ExitStack) -> None:
        """Closing `publishing` ends it, once every rank has put its file in place."""
        blueprint = self._blueprint
        staged = self._stage.url
        _require_complete(RemoteFolder(staged), blueprint)
        files = [*blueprint.shard_sizes, blueprint.index]
        with reaching():
            stores.put(staged / blueprint.index, blueprint.metadata)
            stores.put(staged / STAND_IN, blueprint.metadata_under(f"{objects.WORKPLACE}/{name}/"))
            publishing.enter_context(
                self._stage.publishing(files, blueprint.index, check, STAND_IN)
            )

    def put_in_place(self, name: str, file_name: str) -> None:
        with reaching():
            objects.put_in_place(self._workplace / name, self._at.url, [file_name])


def _require_complete(written: Folder, blueprint: Dcp) -> None:
    for name, size in blueprint.shard_sizes.items():
        if (found := written.stat(name, fresh=True)) is None or found.size != size:
            raise CheckpointError(
                f"rank 0 cannot see all of {written.where(name)}; save to a folder that all "
                "ranks share"
            )
