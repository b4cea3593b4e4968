"""Files and folders that appear whole or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
