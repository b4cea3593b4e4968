"""Names for places: a local `Path`, or a `Url` that works like one and hides its credentials."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeAlias

from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.core.records import dataclass
from steplens.core.redaction import URL_START, strip_credentials
from steplens.core.versions import Self

StorageOptions: TypeAlias = Mapping[str, Any] | None


class FileStat(NamedTuple):
    size: int | None
    """None if a web server does not say."""
    version: str
    """Changes when the object does. Empty if the store has no such thing."""
    modified_ns: int


@dataclass(frozen=True)
class Url:
    """An object or a prefix. Nothing here touches the network."""

    given: str = field(repr=False)
    """The URL as the user wrote it. It may hold credentials, so it is never shown."""
    parts: tuple[str, ...] = ()
    """The path from the given URL to this place."""
    options: StorageOptions = field(default=None, compare=False, repr=False)
    info: FileStat | None = field(default=None, compare=False)
    """The object's size and version when it was listed."""
    session: str = field(default_factory=lambda: os.urandom(8).hex(), compare=False, repr=False)
    """Places that were reached from one URL share a connection."""

    def __str__(self) -> str:
        return valid_utf8(self.with_root(strip_credentials(self.given)))

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return self._at((*self.parts, *str(name).split("/"))) if str(name) != "." else self

    def with_root(self, root: str) -> str:
        """Returns this place's path, with `root` in place of the URL that the user gave."""
        root = root.rstrip("/") if self.parts else root
        for part in self.parts:
            root = posixpath.dirname(root) if part == ".." else f"{root}/{part}"
        return root

    @property
    def identity(self) -> str:
        """The text to hash. It includes the query, which may be what tells two objects apart."""
        return f"{self}?{self.given.partition('?')[2]}"

    @property
    def is_web(self) -> bool:
        """Whether it is on a web server, which has no listings and may ignore a range."""
        return self.given.lower().startswith(("http://", "https://"))

    @property
    def size(self) -> int:
        """The listed size in bytes, or 0 if it is unknown."""
        return (self.info and self.info.size) or 0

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

    def split_selector(self) -> tuple["Url", str]:
        """Splits `prefix@text` by its spelling alone. The text is empty if there is none."""
        if self.parts:
            return self.parent, self.name[1:] if self.name.startswith("@") else ""
        given, _, text = self.given.rpartition("@")
        # An @ before the host ends a user's name.
        is_selector = str(self).endswith(f"@{text}") and "/" in given.partition("://")[2]
        return Url(given.rstrip("/"), options=self.options), text if is_selector else ""

    def resolve(self) -> Self:
        return self

    @property
    def _is_below(self) -> bool:
        return bool(self.parts) and self.parts[-1] != ".."

    def _at(self, parts: tuple[str, ...]) -> Self:
        return replace(self, parts=parts, info=None)


Location: TypeAlias = Path | Url


def is_url(text: str) -> bool:
    return "://" in text and bool(re.match(URL_START, text)) and not text.startswith("file://")


def parse_location(given: str | os.PathLike[str] | Url, options: StorageOptions = None) -> Location:
    if isinstance(given, Url):
        return given
    # The path objects of cloud libraries spell their URL, and may refuse to be a file's name.
    text = str(given) if is_url(str(given)) else os.fspath(given)
    return Url(text, options=options) if is_url(text) else local_path(text)


def local_path(given: str | os.PathLike[str]) -> Path:
    """Returns a path, and refuses a URL, which as a path would make a folder called `s3:`."""
    if is_url(text := os.fspath(given)):
        raise SteplensError(f"{strip_credentials(text)} is a URL; this must be a local path")
    return Path(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH111 (it never raises)


def relative(file: Location, folder: Location) -> PurePosixPath:
    if isinstance(file, Url) and isinstance(folder, Url):
        return PurePosixPath(*file.parts[len(folder.parts) :])
    assert isinstance(file, Path) and isinstance(folder, Path)
    return PurePosixPath(file.relative_to(folder).as_posix())


def absolute(file: Location) -> Location:
    """Returns the location as a process in another working folder must name it."""
    return file.absolute() if isinstance(file, Path) else file
