"""A prefix in an object store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from steplens.checkpoint._errors import DamageError, UnreachableError
from steplens.checkpoint._storage.folder import Folder, Stat
from steplens.fs import stores
from steplens.fs.connections import connection
from steplens.fs.failures import StoreError
from steplens.fs.url import Url


class RemoteFolder(Folder):
    gap = 1 << 20
    threads = threads_for_small_reads = stores.REQUESTS_AT_ONCE

    def __init__(self, url: Url) -> None:
        self.location = self.url = url
        with reaching():
            super().__init__(connection(url)[1].rstrip("/"), str(url))

    def at(self, name: str) -> Url:
        return self.url / name if name else self.url

    def _beside(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.url.parent if name == ".." else self.at(name))

    @contextmanager
    def _accessing(self, name: str) -> Iterator[None]:
        with reaching():
            yield

    def _stat(self, name: str) -> Stat | None:
        found = stores.stat(self.at(name))
        return Stat(found.size, found.version) if found and found.size is not None else None

    def _names(self, under: str) -> list[tuple[str, bool]]:
        return [(name, not seen) for name, seen in stores.children(self.at(under)).items()]

    def _read_into(self, name: str, starts: Sequence[int], length: int, into: memoryview) -> None:
        for index, part in enumerate(stores.ranges(self.at(name), starts, length)):
            if len(part) != length:
                raise DamageError(
                    f"{self.where(name)} gave {len(part):,} bytes for a range of {length:,}; "
                    "it has changed, or its server cannot serve ranges"
                )
            into[index * length : (index + 1) * length] = part


@contextmanager
def reaching() -> Iterator[None]:
    """Callers of this package catch one family of errors."""
    try:
        yield
    except StoreError as error:
        raise UnreachableError(str(error)) from None
