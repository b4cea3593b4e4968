"""URLs as places that can be named like paths, and shown without their credentials."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeAlias

from steplens.core.errors import SteplensError
from steplens.core.redaction import URL_START, strip_credentials

Options: TypeAlias = Mapping[str, Any] | None


class Stat(NamedTuple):
    size: int | None
    """None if a web server does not say."""
    version: str
    """Changes when the object does. Empty if the store has no such thing."""
    modified_ns: int


@dataclass(frozen=True)
class Url:
    """An object or a prefix. Nothing here touches the network."""

    given: str = field(repr=False)
    """As the user wrote it, so never to be shown."""
    parts: tuple[str, ...] = ()
    """The way from there to here."""
    options: Options = field(default=None, compare=False, repr=False)
    seen: Stat | None = field(default=None, compare=False)
    """The object, when it was listed."""
    session: str = field(default_factory=lambda: os.urandom(8).hex(), compare=False, repr=False)
    """Places that were reached from one URL share a connection."""

    def __str__(self) -> str:
        return self.under(strip_credentials(self.given)).encode(errors="replace").decode()

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return self._at((*self.parts, *str(name).split("/"))) if str(name) != "." else self

    def under(self, root: str) -> str:
        """This place, in a spelling in which the given one is `root`."""
        root = root.rstrip("/") if self.parts else root
        for part in self.parts:
            root = posixpath.dirname(root) if part == ".." else f"{root}/{part}"
        return root

    @property
    def identity(self) -> str:
        """For a digest. A query may be what tells two objects apart."""
        return f"{self}?{self.given.partition('?')[2]}"

    @property
    def is_web(self) -> bool:
        """A web server has single files, and may ignore a range."""
        return self.given.lower().startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return self.parts[-1] if self._is_below else posixpath.basename(str(self))

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return self._at(self.parts[:-1] if self._is_below else (*self.parts, ".."))

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    def relative_to(self, folder: "Url") -> PurePosixPath:
        return PurePosixPath(*self.parts[len(folder.parts) :])

    def resolve(self) -> Self:
        return self

    @property
    def _is_below(self) -> bool:
        return bool(self.parts) and self.parts[-1] != ".."

    def _at(self, parts: tuple[str, ...]) -> Self:
        return replace(self, parts=parts, seen=None)


Location: TypeAlias = Path | Url


def is_url(text: str) -> bool:
    return "://" in text and bool(re.match(URL_START, text)) and not text.startswith("file://")


def location(given: str | os.PathLike[str] | Url, options: Options = None) -> Location:
    if isinstance(given, Url):
        return given
    # The path objects of cloud libraries spell their URL, and may refuse to be a file's name.
    text = str(given) if is_url(str(given)) else os.fspath(given)
    return Url(text, options=options) if is_url(text) else local_path(text)


def local_path(given: str | os.PathLike[str]) -> Path:
    """Where no URL will do. Taken for a path, one would make a folder called `s3:`."""
    if is_url(text := os.fspath(given)):
        raise SteplensError(f"{strip_credentials(text)} is a URL; this must be a local path")
    return Path(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH111 (it never raises)


def relative(file: Location, folder: Location) -> PurePosixPath:
    if isinstance(file, Url) and isinstance(folder, Url):
        return file.relative_to(folder)
    assert isinstance(file, Path) and isinstance(folder, Path)
    return PurePosixPath(file.relative_to(folder).as_posix())


def absolute(file: Location) -> Location:
    """As another process must name it."""
    return file.absolute() if isinstance(file, Path) else file
