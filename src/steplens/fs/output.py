"""A path that the user named for a command to write, and the rule for what it may replace."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from steplens.core.errors import SteplensError
from steplens.fs import disk


@dataclass(frozen=True)
class OutputPath:
    """Replaces only an output of the same kind, only with `overwrite`, and never an input.

    Every failure, of the disk too, is a `SteplensError`.
    """

    path: Path
    kind: str
    """What messages call it, such as "a baseline"."""
    is_same_kind: Callable[[Path], bool]
    """Whether an existing file or folder, which is not empty, is such an output."""
    overwrite: bool
    inputs: Sequence[Path] = ()
    is_folder: bool = False

    @property
    def target(self) -> Path:
        """The path with links resolved, so that writing through a link leaves it a link."""
        return Path(os.path.realpath(self.path))

    def check(self) -> None:
        """Raises if the path may not be replaced. Call it before long work; writing repeats it."""
        target = self.target
        with disk.write_errors(self.path):
            disk.recover(target)
            if not os.path.lexists(target):
                return
            if holds_any(target, self.inputs):
                raise self._refusal("is, or holds, the input")
            if not (target.is_dir() if self.is_folder else target.is_file()):
                raise self._refusal(f"exists and is not {self.kind}")
            if self.is_folder:
                require_movable(target, self.path)
            if not (any(target.iterdir()) if self.is_folder else target.stat().st_size):
                return
            if not self.is_same_kind(target):
                problem = "holds more than" if self.is_folder else "exists and is not"
                raise self._refusal(f"{problem} {self.kind}")
            require_replaceable(target, self.path, self.overwrite)

    def write(self, data: bytes) -> int:
        """Writes the whole file, and returns its size in bytes."""
        with self.file() as file:
            return file.write(data)

    @contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        with disk.write_errors(self.path):
            disk.make_parents(self.target)
            with disk.new_file(self.target, self.check) as file:
                yield file

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with disk.write_errors(self.path), disk.new_folder(self.target, self.check) as folder:
            yield folder

    def _refusal(self, problem: str) -> SteplensError:
        return SteplensError(f"{self.path} {problem}; choose another output")


def holds_any(target: Path, paths: Iterable[Path]) -> bool:
    """Whether one of `paths` is `target` or lies in it, under any spelling, link or mount."""
    seen: set[Path] = set()
    for path in paths:
        real = Path(os.path.realpath(path))
        seen.update((real, *real.parents))
    return target.exists() and any(path.exists() and path.samefile(target) for path in seen)


def require_movable(
    target: Path, label: object, error_type: type[SteplensError] = SteplensError
) -> None:
    if os.path.ismount(target) or target == Path.cwd():
        raise error_type(
            f"{label} is a mount point or the working folder, so it cannot appear all at once; "
            "name a folder inside it"
        )


def require_replaceable(
    target: Path | None,
    label: object,
    overwrite: bool,
    error_type: type[SteplensError] = SteplensError,
) -> None:
    """Raises unless an existing output may be replaced. `target` is None if it is on no disk."""
    if not overwrite:
        raise error_type(f"{label} exists; choose another output, or pass --overwrite")
    # A rename would get round the protection, and so would root, as whom many jobs run.
    if target and target.exists() and not target.stat().st_mode & 0o222:
        raise error_type(f"{label} is read-only; choose another output, or make it writable")
