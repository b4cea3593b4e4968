"""Files and folders that appear whole or not at all."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a hidden path beside `target`. What is made there replaces it on success."""
    draft = _beside(target)
    try:
        yield draft
        if draft.is_dir() and target.is_dir():
            # A folder cannot be renamed over a full one.
            old = target.rename(_beside(target))
            draft.rename(target)
            shutil.rmtree(old, ignore_errors=True)
        else:
            draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:80]}.{secrets.token_hex(6)}{PARTIAL_SUFFIX}")


def check_replaceable(
    path: Path, overwrite: bool, is_ours: Callable[[Path], bool], what: str
) -> None:
    """Before the long part. Nothing but a file of the same kind is ever replaced."""
    with writing(path):
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return
        if not (path.is_file() and is_ours(path)):
            raise SteplensError(f"{path} exists and is not {what}; choose another output")
    if not overwrite:
        raise SteplensError(f"{path} exists; choose another output, or pass --overwrite")


def write_whole(path: Path, data: bytes) -> int:
    with writing(path):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            return draft.write_bytes(data)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteplensError(f"cannot write {path}: {os_reason(error)}; choose another") from None
