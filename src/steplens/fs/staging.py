"""Outputs in an object store, where only one object at a time can be replaced in one step.

A folder is staged under its own prefix, and one small record then makes it the current one:

    NAME/.steplens.partial/TOKEN/...     one writer's files
    NAME/.steplens.partial/TOKEN.lock    that writer is publishing
    NAME/.steplens.partial/commit.json   the staged files are the output, until they are in place

Before the record is there the old files are untouched. From then on readers follow the record,
and the next writer finishes the copying if this one cannot. Failures are `StoreError`s.
"""

import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Annotated

import msgspec

from steplens.core.errors import SteplensError
from steplens.core.units import SECOND
from steplens.fs import disk, stores
from steplens.fs.disk import Check
from steplens.fs.failures import MissingError, StoreError
from steplens.fs.url import Url

WORKDIR = f".steplens{disk.PARTIAL_SUFFIX}"
COMMIT = "commit.json"
_LOCK_SUFFIX = ".lock"
# A lock from another machine counts until it has not been renewed for this long.
_LEASE_S = 120
_RENEW_EVERY_S = 15
_MAX_WAIT_S = 600
_FIRST_PAUSE_S = 0.05
_MAX_PAUSE_S = 5


class Commit(msgspec.Struct, frozen=True):
    """Says that the files staged under `token` are whole, and are the output now."""

    token: Annotated[str, msgspec.Meta(pattern=r"^\w+$")]
    files: list[str]
    index: str
    """The file without which the others are no output. It is put in place last."""
    stand_in: str | None
    """A staged file that can serve as the index while the others are copied."""
    stale: list[str]
    """The old output's files."""
    version: int = 1

    def is_staged(self, names: set[str]) -> bool:
        """Whether all its files are among `names`, which are paths from the output's folder."""
        return all(f"{WORKDIR}/{self.token}/{name}" in names for name in self.files)

    def __post_init__(self) -> None:
        for name in (*self.files, *self.stale, self.index, self.stand_in or self.index):
            if {"", ".", ".."} & set(name.split("/")):
                raise ValueError(f"{name!r} is not inside the folder")


def parse_commit(data: bytes) -> Commit | None:
    """Returns None for a record that was cut short, as one can be in a store with real folders."""
    try:
        return msgspec.json.decode(data, type=Commit)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class StagedOutput:
    """One writer's draft of the folder or object at `target`.

    Write its files under `url`, publish them, and in any case `close` it. With a `token`, it
    continues an earlier draft.
    """

    def __init__(self, target: Url, is_folder: bool, token: str | None = None) -> None:
        self.target = target
        beside = f".{target.name}{disk.PARTIAL_SUFFIX}"
        self._workdir = target / WORKDIR if is_folder else target.with_name(beside)
        self._owner = disk.new_token()
        self.token = token or self._owner
        self.url = self._workdir / self.token
        self._lock = self._workdir / f"{self._owner}{_LOCK_SUFFIX}"
        self._renewed_at = 0.0
        self._may_be_committed = False

    def publish_object(self, name: str, check: Check) -> None:
        """Replaces the object at the target with the staged file `name`."""
        with self._locked():
            check()
            stores.copy(self.url / name, self.target)

    @contextmanager
    def publishing(
        self, files: Iterable[str], index: str, check: Check, stand_in: str | None = None
    ) -> Iterator[list[str]]:
        """Replaces all that is under the target with the staged `files`.

        The block must `copy_staged` those that it is given, which any machine may do.
        """
        with self._locked():
            # Listed first, so that nothing is removed that the check did not see.
            names = self._names()
            check()
            stale = sorted(name for name in names if name.split("/")[0] != WORKDIR)
            commit = Commit(self.token, list(files), index, stand_in, stale)
            if not commit.is_staged(names):
                raise StoreError(f"files staged in {self.url} were removed; write it again")
            self._require_lock()
            self._may_be_committed = True
            stores.put(self._workdir / COMMIT, msgspec.json.encode(commit))
            with self._applying(commit) as others:
                yield others
            self._may_be_committed = False

    def finish_interrupted(self) -> str | None:
        """Completes a publication that was cut short, and returns its token."""
        if (commit := self._read_commit()) is None:
            return None
        with self._locked():
            return commit.token

    def clear(self) -> None:
        """Removes the staged files, unless they are the output by now."""
        commit = self._read_commit() if self._may_be_committed else None
        if commit is None or commit.token != self.token:
            stores.remove(self.url)
            stores.remove_if_empty(self._workdir)

    def close(self, keep: bool = False) -> None:
        """Cleans up, and never fails: what cannot be removed now goes with the next publication."""
        with suppress(SteplensError):
            if not keep:
                self.clear()
        disk.release_token(self._owner)

    def _names(self) -> set[str]:
        return {name for name, info in stores.list_descendants(self.target).items() if info}

    def _read_commit(self) -> Commit | None:
        if COMMIT in stores.list_children(self._workdir):
            with suppress(MissingError):
                return parse_commit(stores.get(self._workdir / COMMIT))
        return None

    @contextmanager
    def _applying(self, commit: Commit) -> Iterator[list[str]]:
        """Replaces the old files, and yields those that the block must copy into place.

        It is safe to repeat. Other programs see the old output, the new one or none, never a mix.
        """
        staged = self._workdir / commit.token
        index = self.target / commit.index
        if commit.stand_in:
            stores.copy(staged / commit.stand_in, index)
        else:
            stores.remove_object(index)
        stale = [name for name in commit.stale if name != commit.index]
        # Old indexes go before the files that they name.
        for is_index in (True, False):
            self._require_lock()
            names = [name for name in stale if _looks_like_index(name) == is_index]
            stores.map_requests(stores.remove_object, [self.target / name for name in names])
        yield [name for name in commit.files if name != commit.index]
        self._require_lock()
        if commit.stand_in != commit.index:
            stores.copy(staged / commit.index, index)
        for name in {name.rpartition("/")[0] for name in stale} - {""}:
            stores.remove_if_empty(self.target / name, self.target)
        stores.remove_object(self._workdir / COMMIT)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other writers from publishing, and clears up after those that have ended."""
        stop = Event()
        renewer = Thread(target=self._keep_renewing, args=(stop,), daemon=True)
        try:
            newest = self._acquire()
            renewer.start()
            if COMMIT in newest and (commit := self._read_commit()):
                self._finish(commit)
            self._sweep(newest)
            yield
        finally:
            stop.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(SteplensError):
                stores.remove_object(self._lock)

    def _finish(self, commit: Commit) -> None:
        staged = self._workdir / commit.token
        if not commit.is_staged(self._names()):
            # A request that its writer had given up on may still arrive, after the cleanup.
            stores.remove_object(self._workdir / COMMIT)
            return
        with self._applying(commit) as others:
            copy_staged(staged, self.target, others)
        if commit.token != self.token:
            stores.remove(staged)

    def _acquire(self) -> dict[str, int]:
        """Takes the lock. Returns when each entry of the workdir changed, in the store's ns.

        Each writer puts its lock and then looks for others, so of two at least one sees the other.
        That needs no conditional write, which not every store has.
        """
        deadline = time.monotonic() + _MAX_WAIT_S
        pause = _FIRST_PAUSE_S
        while True:
            self._renew()
            newest: dict[str, int] = {}
            for name, info in stores.list_descendants(self._workdir).items():
                top = name.split("/")[0]
                newest[top] = max(newest.get(top, 0), info.modified_ns if info else 0)
            locks = [n for n in newest if n.endswith(_LOCK_SUFFIX) and n != self._lock.name]
            rivals = [name for name in locks if not self._is_abandoned(name, newest, _LEASE_S)]
            if not rivals:
                return newest
            stores.remove_object(self._lock)
            if time.monotonic() > deadline:
                raise StoreError(
                    f"another writer is publishing {self.target}; wait for it, or if there is "
                    f"none, remove {self._workdir / rivals[0]}"
                )
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, _MAX_PAUSE_S)

    def _is_abandoned(self, name: str, newest: dict[str, int], max_idle_s: float) -> bool:
        if (in_use := disk.is_in_use(name.removesuffix(_LOCK_SUFFIX))) is not None:
            return not in_use
        return newest.get(self._lock.name, 0) - newest[name] > max_idle_s * SECOND

    def _sweep(self, newest: dict[str, int]) -> None:
        for name in newest.keys() - {COMMIT, self.token, self._lock.name}:
            max_idle_s = _LEASE_S if name.endswith(_LOCK_SUFFIX) else disk.MAX_IDLE_S
            if self._is_abandoned(name, newest, max_idle_s):
                stores.remove(self._workdir / name)

    def _renew(self) -> None:
        started = time.monotonic()
        stores.put(self._lock, b"\n")
        self._renewed_at = started

    def _keep_renewing(self, stop: Event) -> None:
        # A lock that has lapsed may be another's by now.
        while not stop.wait(_RENEW_EVERY_S) and time.monotonic() - self._renewed_at < _LEASE_S:
            with suppress(SteplensError):
                self._renew()

    def _require_lock(self) -> None:
        if time.monotonic() - self._renewed_at > _LEASE_S:
            raise StoreError(f"lost the lock on {self.target}, as the store was away; try again")


def copy_staged(
    staged: Url, target: Url, names: Sequence[str], on_done: Callable[[str], object] = str
) -> None:
    """Has the store copy staged files to the target, during `StagedOutput.publishing`."""

    def copy(name: str) -> None:
        stores.copy(staged / name, target / name)
        on_done(name)

    stores.map_requests(copy, names)


def _looks_like_index(name: str) -> bool:
    return bool(re.search(r"(metadata|\.index\.json)$", name, re.IGNORECASE))
